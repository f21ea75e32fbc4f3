//! Reports on standard output.

use std::io::{self, Write};

use anyhow::{Context, Result};
use farblock_fabric::printable;
use farblock_target_api::Outcome;

pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(bytes.as_ref()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn print_lines(lines: &[String]) -> Result<()> {
    print(String::from_iter(lines.iter().map(|line| printable(line) + "\n")))
}

/// Prints the daemon's answer to a change, as it is or as text.
pub fn print_outcome(json: &[u8], as_json: bool, dry_run: bool) -> Result<()> {
    if as_json {
        return print(json);
    }
    let outcome: Outcome = serde_json::from_slice(json).context("the answer is not an outcome")?;
    print_lines(&outcome.changes)?;
    outcome.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if outcome.changes.is_empty() {
        tracing::info!("there is nothing to change");
    } else if dry_run {
        tracing::info!("this was a dry run, so nothing has changed");
    }
    Ok(())
}
