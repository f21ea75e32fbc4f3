//! `farblockd`, the NVMe over Fabrics target as a program.
//!
//! A start runs through [`cli`] and [`config`] (what is wanted), [`drive`] and [`state`] (what is
//! there, and what hosts know it as), [`load`] (the two put together) and [`serve`]. From
//! then on [`control`] takes calls, and [`live`] carries them out.

#![forbid(unsafe_code)]

mod bounded;
mod cli;
mod config;
mod control;
mod drive;
mod import;
mod live;
mod load;
mod log;
mod metrics;
mod serve;
mod shell;
mod state;
mod systemd;
mod top;
mod user;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use farblock_fabric::{key_file, printable};

use crate::cli::Command;
use crate::config::Config;
use crate::control::calls::Outcome;
use crate::control::status::Status;

fn main() -> ExitCode {
    farblock_manual::write_if_asked(Command::command);
    // Before parsing, whose errors repeat the arguments.
    if let Err(error) = key_file::check_arguments(std::env::args_os()) {
        _ = writeln!(io::stderr(), "error: {error}");
        return ExitCode::from(2);
    }
    let command = Command::parse();
    log::start();
    let code = match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    };
    log::finish();
    code
}

fn run(command: Command) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match command {
        Command::Serve(arguments) => {
            let keeps_identifiers = arguments.keep_identifiers;
            runtime.block_on(serve::serve(arguments.into_config()?, keeps_identifiers))
        }
        Command::Check { config } => check(&config),
        Command::Import(import) => import.run(),
        Command::Top(top) => runtime.block_on(top.run()),
        Command::Status(arguments) => runtime.block_on(status(&arguments)),
        Command::Role(role) => print(runtime.block_on(role.ask())?.as_bytes()),
        Command::Change(arguments) => runtime.block_on(change(arguments)),
    }
}

fn check(file: &Path) -> Result<()> {
    let config = Config::read(file)?;
    load::check(&config)?;
    let namespaces = config.namespaces().count();
    let (listeners, subsystems) = (config.listeners.len(), config.subsystems.len());
    tracing::info!(
        "{} is valid: listeners {listeners}, subsystems {subsystems}, namespaces {namespaces}",
        file.display()
    );
    Ok(())
}

async fn status(arguments: &cli::Status) -> Result<()> {
    let json = control::fetch_status(&arguments.daemon.socket()?).await?;
    let status = Status::parse(&json)?;
    if arguments.json { print(&json) } else { print(status.to_string().as_bytes()) }
}

async fn change(arguments: cli::Changing) -> Result<()> {
    let (change, common) = arguments.into_change().await?;
    let json = control::change(&common.daemon.socket()?, &change).await?;
    if common.json {
        return print(&json);
    }
    let outcome: Outcome = serde_json::from_slice(&json).context("the answer is not an outcome")?;
    print(String::from_iter(outcome.changes.iter().map(|it| printable(it) + "\n")).as_bytes())?;
    outcome.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if outcome.changes.is_empty() {
        tracing::info!("there is nothing to change");
    } else if change.flags.dry_run {
        tracing::info!("this was a dry run, so nothing has changed");
    }
    Ok(())
}

fn print(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}
