//! `farblockd`, the NVMe over Fabrics target. This is its command line, and `farblock_target`
//! does the work.

#![forbid(unsafe_code)]

mod cli;
mod top;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use farblock_fabric::{key_file, printable};
use farblock_target::config::Config;
use farblock_target::{daemon, display, log, reconcile};
use farblock_target_api::Outcome;

use crate::cli::{Changing, DaemonArgs, Role, Serve};

/// Exports drives and files with NVMe over Fabrics, on RDMA and TCP.
#[derive(Parser)]
#[command(name = "farblockd", version)]
enum Command {
    /// Export drives and files until SIGTERM or SIGINT
    #[command(override_usage = "\
        farblockd serve [OPTIONS] <PATH>... <--allow-host <NQN>...|--allow-any-host>\n       \
        farblockd serve [--keep-identifiers] --config <FILE>")]
    Serve(Serve),
    /// Check a configuration and its drives, and change nothing
    Check {
        /// The configuration file
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Print a configuration like one that nvmetcli saved for the kernel's target
    Import(farblock_target::import::Import),
    /// Show what a running daemon serves, and to whom
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        daemon: DaemonArgs,
    },
    /// Print whether a promotable subsystem is active, on standby, or absent
    Role(Role),
    /// Watch IOPS, throughput and latency, by namespace and by host
    Top(top::Top),
    #[command(flatten)]
    Change(Changing),
}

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
            let keep_identifiers = arguments.keep_identifiers;
            runtime.block_on(daemon::serve(arguments.into_config()?, keep_identifiers))
        }
        Command::Check { config } => check(&config),
        Command::Import(import) => import.run(),
        Command::Top(top) => runtime.block_on(top.run()),
        Command::Status { json, daemon } => runtime.block_on(status(json, &daemon)),
        Command::Role(role) => print(runtime.block_on(role.ask())?.as_bytes()),
        Command::Change(arguments) => runtime.block_on(change(arguments)),
    }
}

fn check(file: &Path) -> Result<()> {
    let config = Config::read(file)?;
    reconcile::check(&config)?;
    let namespaces = config.namespaces().count();
    let (listeners, subsystems) = (config.listeners.len(), config.subsystems.len());
    tracing::info!(
        "{} is valid: listeners {listeners}, subsystems {subsystems}, namespaces {namespaces}",
        file.display()
    );
    Ok(())
}

async fn status(as_json: bool, daemon: &DaemonArgs) -> Result<()> {
    let client = daemon.client()?;
    if as_json {
        print(&client.status_json().await?)
    } else {
        print(display::status(&client.status().await?).as_bytes())
    }
}

async fn change(arguments: Changing) -> Result<()> {
    let (change, common) = arguments.into_change().await?;
    let json = common.daemon.client()?.change_json(&change).await?;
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
