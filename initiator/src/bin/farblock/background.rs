//! Leaving a serving process behind.
//!
//! The command runs itself again, and waits. The copy connects and reports failures on the shared
//! standard error as usual. Once it serves, it says so through a pipe and lets go of the terminal.

use std::env;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{self, Command, Stdio};

use anyhow::{Context, bail};
use rustix::stdio::{dup2_stderr, dup2_stdout};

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
    if copy.stdout.take().is_some_and(|mut ready| ready.read_exact(&mut [0]).is_ok()) {
        return Ok(());
    }
    let status = copy.wait()?;
    match status.code() {
        // It has said why.
        Some(code @ (1 | 2)) => process::exit(code),
        _ => bail!("the serving process ended early ({status}). Run it in the foreground"),
    }
}

/// In the copy: lets the command return. The log goes to `log`, unless it goes to a file already.
pub fn detach(log: &Path) -> anyhow::Result<()> {
    rustix::process::setsid()?;
    env::set_current_dir("/")?;
    if !File::from(io::stderr().as_fd().try_clone_to_owned()?).metadata()?.is_file() {
        let file = File::create(log).with_context(|| format!("cannot make {}", log.display()))?;
        tracing::info!("process {} goes on logging in {}", process::id(), log.display());
        dup2_stderr(file)?;
    }
    io::stdout().write_all(b"\n")?;
    Ok(dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}
