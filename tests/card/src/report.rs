//! Reporting breaches and faults, on standard error and in the log that the harness reads.

use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, Write};
use std::{env, process};

use crate::settings::SETTINGS;

/// Reports that the program has misused its card, and aborts it.
macro_rules! breach {
    ($($text:tt)+) => { $crate::report::abort(format_args!($($text)+)) };
}
pub(crate) use breach;

#[cold]
pub fn abort(text: Arguments) -> ! {
    report("breach", text);
    process::abort()
}

/// Reports that the card has refused a peer's request.
#[cold]
pub fn fault(text: Arguments) {
    report("fault", text);
}

/// Notes what the program has done, for a test to read.
pub fn journal(text: Arguments) {
    append("FARBLOCK_CARD_JOURNAL", &format!("{} {text}\n", process::id()));
}

/// The program makes a call that is a command to a real card's firmware, or can wait for a peer.
pub fn may_block(call: &str) {
    let name = rustix::thread::name().unwrap_or_default();
    let name = name.to_string_lossy();
    if SETTINGS.pollers.iter().any(|start| name.starts_with(start)) {
        breach!("{call} can block, and was called on the polling thread {name}");
    }
}

fn report(kind: &str, text: Arguments) {
    let program = env::current_exe().unwrap_or_default();
    let program = program.file_name().unwrap_or_default().display();
    let line = format!("RDMA card of {program} ({}): {kind}: {text}\n", process::id());
    // Each gets one write, so that the lines of several processes do not mix.
    _ = io::stderr().write_all(line.as_bytes());
    append("FARBLOCK_CARD_LOG", &line);
}

fn append(variable: &str, line: &str) {
    if let Some(path) = env::var_os(variable) {
        let log = File::options().append(true).create(true).open(path);
        _ = log.and_then(|mut log| log.write_all(line.as_bytes()));
    }
}
