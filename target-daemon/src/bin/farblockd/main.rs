//! `farblockd`, the NVMe over Fabrics target as a program.
//!
//! A start runs through [`cli`] and [`config`] (what is wanted), [`drive`] and [`state`] (what is
//! there, and what hosts know it as), [`load`] (the two put together) and [`serve`].

mod cli;
mod config;
mod control;
mod drive;
mod import;
mod load;
mod log;
mod roles;
mod serve;
mod state;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::cli::Command;
use crate::config::Config;
use crate::control::AnaChange;
use crate::control::status::Status;
use crate::drive::Users;
use crate::load::Plan;
use crate::state::Folder;

fn main() -> ExitCode {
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
        Command::Serve(arguments) => runtime.block_on(serve::serve(arguments.into_config()?)),
        Command::Check { config } => check(&config),
        Command::Import(import) => import.run(),
        Command::Status(arguments) => runtime.block_on(status(&arguments)),
        Command::Ana(cli::Ana { state, group, listener, daemon }) => {
            let (state, listener) = (state.to_string(), listener.map(|it| it.to_string()));
            runtime.block_on(control::set_ana(
                &daemon.socket()?,
                &AnaChange { group, state, listener },
            ))
        }
    }
}

fn check(file: &Path) -> Result<()> {
    let config = Config::read(file)?;
    let (state_dir, users) = (config.places.state_dir()?, Users::survey());
    // The daemon that this configuration would replace is no obstacle.
    Plan::new(&config, &users, Folder::owner(&state_dir, &users))?.check(&state_dir)?;
    let namespaces: usize = config.subsystems.iter().map(|it| it.namespaces.len()).sum();
    let (listeners, subsystems) = (config.listeners.len(), config.subsystems.len());
    tracing::info!(
        "{} is valid: listeners {listeners}, subsystems {subsystems}, namespaces {namespaces}",
        file.display()
    );
    Ok(())
}

async fn status(arguments: &cli::Status) -> Result<()> {
    let json = control::fetch_status(&arguments.daemon.socket()?).await?;
    let status: Status = serde_json::from_slice(&json).context("the answer is not a status")?;
    let written = match arguments.json {
        true => io::stdout().write_all(&json),
        false => write!(io::stdout(), "{status}"),
    };
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}
