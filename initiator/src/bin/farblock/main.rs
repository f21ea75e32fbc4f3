//! The `farblock` command.

#![forbid(unsafe_code)]

mod attach;
mod commands;
mod doctor;
mod flags;
mod log;
mod nvme_cli;
mod output;
mod sysfs;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use farblock_fabric::key_file;

use crate::commands::Command;
use crate::flags::UsageError;

fn main() -> ExitCode {
    farblock_manual::write_if_asked(Command::command);
    // Checked before parsing, whose errors would echo a key that was given as an argument.
    if let Err(error) = key_file::check_arguments(std::env::args_os()) {
        _ = writeln!(io::stderr(), "error: {error}");
        return ExitCode::from(2);
    }
    let command = Command::try_parse().unwrap_or_else(|error| nvme_cli::explain(error).exit());
    log::start(matches!(command, Command::Mount(_) | Command::Connect(_)));
    farblock_fabric::memlock::raise_limits();
    let Err(error) = command.run() else { return ExitCode::SUCCESS };
    // A broken pipe, as from `head`, needs no message.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) {
        _ = writeln!(io::stderr(), "error: {error:#}");
    }
    if error.is::<UsageError>() { ExitCode::from(2) } else { ExitCode::FAILURE }
}
