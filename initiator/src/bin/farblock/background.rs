//! Leaving a serving process behind.
//!
//! The command runs itself again, and waits. The copy connects and reports failures on the shared
//! standard error as usual. Once it serves, it says so through a pipe and lets go of the terminal.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::{env, thread};

use anyhow::{Context, bail};
use rustix::stdio::{dup2_stderr, dup2_stdout};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Set in the copy.
const MARK: &str = "FARBLOCK_IN_BACKGROUND";

pub fn is_the_copy() -> bool {
    env::var_os(MARK).is_some()
}

/// Starts the copy, and returns once it serves.
pub fn start() -> anyhow::Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(MARK, "1").stdin(Stdio::null()).stdout(Stdio::piped());
    let mut copy = command.spawn().context("cannot start the serving process")?;
    if let Some(Ok(line)) = copy.stdout.take().and_then(|it| BufReader::new(it).lines().next()) {
        return if line.is_empty() { Ok(()) } else { Ok(writeln!(io::stdout(), "{line}")?) };
    }
    let status = copy.wait()?;
    match status.code() {
        // It has said why.
        Some(code @ (1 | 2)) => process::exit(code),
        _ => bail!("the serving process ended early ({status}). Run it in the foreground"),
    }
}

/// In the copy: lets the command return, and print `line` unless that is empty. The log goes to
/// `log`, unless it goes to a file already.
pub fn detach(log: &Path, line: &str) -> anyhow::Result<()> {
    rustix::process::setsid()?;
    env::set_current_dir("/")?;
    if !File::from(io::stderr().as_fd().try_clone_to_owned()?).metadata()?.is_file() {
        let file = File::create(log).with_context(|| format!("cannot make {}", log.display()))?;
        tracing::info!("process {} goes on logging in {}", process::id(), log.display());
        dup2_stderr(file)?;
    }
    writeln!(io::stdout(), "{line}")?;
    Ok(dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}

/// Calls `end` on each signal that asks a serving process to end.
pub fn on_signals(end: impl Fn() + Send + 'static) -> io::Result<()> {
    // Under `nohup`, a hang-up stays ignored.
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    let hang_up = (ignored & 1 << (SIGHUP - 1) == 0).then_some(SIGHUP);
    let mut signals = Signals::new([SIGINT, SIGTERM].into_iter().chain(hang_up))?;
    let forward = move || signals.forever().for_each(|_| end());
    thread::Builder::new().name("farblock-signal".into()).spawn(forward).map(drop)
}
