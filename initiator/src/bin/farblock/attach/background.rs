//! Running a mount or a device in the background.
//!
//! The command runs itself again as a child, and waits. The child connects, and reports failures on
//! the shared standard error. Once it is serving, it says so through a pipe and detaches.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use procfs::process::Process;
use rustix::stdio::{dup2_stderr, dup2_stdout};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const CHILD_VARIABLE: &str = "FARBLOCK_IN_BACKGROUND";

pub fn is_child() -> bool {
    env::var_os(CHILD_VARIABLE).is_some()
}

/// Starts the child, and returns once it is serving.
pub fn start() -> Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(CHILD_VARIABLE, "1");
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = command.spawn().context("cannot start the serving process")?;
    if let Some(Ok(line)) = child.stdout.take().and_then(|it| BufReader::new(it).lines().next()) {
        return if line.is_empty() { Ok(()) } else { Ok(writeln!(io::stdout(), "{line}")?) };
    }
    let status = child.wait()?;
    match status.code() {
        // The child has already printed its error.
        Some(code @ (1 | 2)) => process::exit(code),
        _ => bail!("the serving process ended early ({status}). Run it in the foreground"),
    }
}

/// Called in the child: lets the parent print `line`, unless that is empty, and exit. Standard
/// error is redirected to `log`, unless it is a file already.
pub fn detach(log: &Path, line: &str) -> Result<()> {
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

/// Calls `stop` on SIGINT, SIGTERM and SIGHUP.
pub fn on_signals(stop: impl Fn() + Send + 'static) -> io::Result<()> {
    // Under `nohup`, SIGHUP stays ignored.
    let ignored = Process::myself().and_then(|it| it.status()).map_or(0, |status| status.sigign);
    let hang_up = (ignored & 1 << (SIGHUP - 1) == 0).then_some(SIGHUP);
    let mut signals = Signals::new([SIGINT, SIGTERM].into_iter().chain(hang_up))?;
    let forward = move || signals.forever().for_each(|_| stop());
    thread::Builder::new().name("farblock-signal".into()).spawn(forward).map(drop)
}
