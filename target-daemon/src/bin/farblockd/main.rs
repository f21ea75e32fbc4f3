//! `farblockd`, the NVMe over Fabrics target. This is its command line, and `farblock_target`
//! does the work.

#![forbid(unsafe_code)]

mod cli;
mod output;
mod top;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use farblock_fabric::key_file;
use farblock_target::config::Config;
use farblock_target::{daemon, display, log, reconcile};
use farblock_target_api::{Flags, Nqn};

use crate::cli::changes::Changing;
use crate::cli::common::{Call, Common};
use crate::output::print;

/// Exports drives and files with NVMe over Fabrics, on RDMA and TCP.
#[derive(Parser)]
#[command(name = "farblockd", version)]
enum Command {
    /// Export drives and files until SIGTERM or SIGINT
    #[command(override_usage = "\
        farblockd serve [OPTIONS] <PATH>... <--allow-host <NQN>...|--allow-any-host>\n       \
        farblockd serve [--keep-identifiers] --config <FILE>")]
    Serve(cli::serve::Serve),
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
        /// Describe every subsystem and volume in full
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        call: Call,
    },
    /// Add, list or remove the pools that volumes are carved from
    #[command(subcommand)]
    Pool(cli::pool::Pool),
    /// Create, change, back up or delete a volume
    #[command(subcommand)]
    Volume(cli::volume::Volume),
    /// Take, list or delete snapshots of volumes
    #[command(subcommand)]
    Snapshot(cli::snapshot::Snapshot),
    /// Define hosts and their keys, let them use subsystems, or shut them out
    #[command(subcommand)]
    Host(cli::host::Host),
    /// Print whether a promotable subsystem is active, on standby, or absent
    Role {
        /// The subsystem [default: the only one that is promotable]
        nqn: Option<Nqn>,
        #[command(flatten)]
        call: Call,
    },
    /// Watch IOPS, throughput and latency, by namespace and by host
    Top(top::Top),
    #[command(flatten)]
    Change(Changing),
}

/// The command line, on which every change takes the flags of [`Common`].
fn command_line() -> clap::Command {
    Command::command().mut_subcommands(|command| {
        if Changing::has_subcommand(command.get_name()) { Common::add_to(command) } else { command }
    })
}

fn main() -> ExitCode {
    farblock_manual::write_if_asked(command_line);
    // Before parsing, whose errors repeat the arguments.
    if let Err(error) = key_file::check_arguments(std::env::args_os()) {
        _ = writeln!(io::stderr(), "error: {error}");
        return ExitCode::from(2);
    }
    let matches = command_line().get_matches();
    log::start();
    let outcome = run(&matches).inspect_err(|error| tracing::error!("{error:#}"));
    log::finish();
    _ = io::stdout().flush();
    // With no exit handlers: those of Ceph's libraries free what their threads may still be using.
    signal_hook::low_level::exit(outcome.is_err().into())
}

fn run(matches: &ArgMatches) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match Command::from_arg_matches(matches)? {
        Command::Serve(arguments) => {
            let keep_identifiers = arguments.keep_identifiers;
            runtime.block_on(daemon::serve(arguments.into_config()?, keep_identifiers))
        }
        Command::Check { config } => check(&config),
        Command::Import(import) => import.run(),
        Command::Top(top) => runtime.block_on(top.run()),
        Command::Status { all, call } => runtime.block_on(status(&call, all)),
        Command::Pool(pool) => runtime.block_on(pool.run()),
        Command::Volume(volume) => runtime.block_on(volume.run()),
        Command::Snapshot(snapshot) => runtime.block_on(snapshot.run()),
        Command::Host(host) => runtime.block_on(host.run()),
        Command::Role { nqn, call } => print(runtime.block_on(cli::role::ask(nqn, &call))?),
        Command::Change(arguments) => runtime.block_on(change(arguments, Common::read(matches)?)),
    }
}

fn check(file: &Path) -> Result<()> {
    let config = Config::read(file)?;
    reconcile::check(&config)?;
    let namespaces = config.namespaces().count();
    let (listeners, subsystems) = (config.listeners.len(), config.subsystems.len());
    let pools = if config.pools.is_empty() {
        String::new()
    } else {
        format!(", pools {}", config.pools.len())
    };
    tracing::info!(
        "{} is valid: listeners {listeners}, subsystems {subsystems}, namespaces {namespaces}{pools}",
        file.display()
    );
    Ok(())
}

async fn status(call: &Call, in_full: bool) -> Result<()> {
    let client = call.daemon.lenient_client()?;
    if call.json {
        return print(client.status_json().await?);
    }
    print(display::status(&client.status().await?, in_full))
}

async fn change(arguments: Changing, common: Common) -> Result<()> {
    let mut flags = Flags::default();
    let action = arguments.into_action(&mut flags, &common.call.daemon).await?;
    common.change(action, flags).await
}
