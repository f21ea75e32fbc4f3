//! Reporting breaches and faults, on standard error and in the log that the harness reads.

use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, Write};
use std::{env, process};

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

fn report(kind: &str, text: Arguments) {
    let program = env::current_exe().unwrap_or_default();
    let program = program.file_name().unwrap_or_default().display();
    let line = format!("RDMA card of {program} ({}): {kind}: {text}\n", process::id());
    // Each gets one write, so that the lines of several processes do not mix.
    _ = io::stderr().write_all(line.as_bytes());
    if let Some(path) = env::var_os("FARBLOCK_CARD_LOG") {
        let log = File::options().append(true).create(true).open(path);
        _ = log.and_then(|mut log| log.write_all(line.as_bytes()));
    }
}
