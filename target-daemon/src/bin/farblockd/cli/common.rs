//! The flags that several subcommands share.
//!
//! These structs have no doc comments, because clap would put them in place of a subcommand's own.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use farblock_target::config::{Config, File, Locations};
use farblock_target_api::routes::VolumeQuery;
use farblock_target_api::volume::Pool;
use farblock_target_api::{Action, Change, Client, Flags};
use serde::de::DeserializeOwned;

use super::values::absolute;
use crate::output::{print, print_lines, print_outcome};

#[derive(Args)]
pub struct Common {
    /// Show what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub call: Call,
}

#[derive(Args)]
pub struct Call {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

#[derive(Args)]
pub struct DaemonArgs {
    /// Ask the daemon on this control socket
    #[arg(long, value_name = "SOCKET", value_parser = absolute())]
    control: Option<PathBuf>,
    /// Ask the daemon that was given this state folder
    #[arg(long, value_name = "DIR", value_parser = absolute())]
    state_dir: Option<PathBuf>,
    /// Ask the daemon that was given this configuration
    #[arg(long, value_name = "FILE", conflicts_with_all = ["control", "state_dir"])]
    config: Option<PathBuf>,
}

impl Common {
    /// Makes a change, and prints its outcome.
    pub async fn change(&self, action: Action, flags: Flags) -> Result<()> {
        let change = Change { action, flags: Flags { dry_run: self.dry_run, ..flags } };
        let json = self.call.daemon.client()?.change_json(&change).await?;
        print_outcome(&json, self.call.json, self.dry_run)
    }

    /// Gives these flags to each innermost subcommand of `command`.
    pub fn add_to(command: Command) -> Command {
        if command.has_subcommands() {
            return command.mut_subcommands(Self::add_to);
        }
        Self::augment_args(command)
    }

    /// Reads them from the innermost subcommand.
    pub fn read(matches: &ArgMatches) -> Result<Self, clap::Error> {
        match matches.subcommand() {
            Some((_, inner)) => Self::read(inner),
            None => Self::from_arg_matches(matches),
        }
    }
}

impl Call {
    /// Warns if a list of what this pool holds, or with `None` all pools, cannot be complete.
    pub async fn check_pools(&self, name: Option<&String>) -> Result<()> {
        let json = self.daemon.lenient_client()?.volumes_json(&VolumeQuery::Pools).await?;
        let mut pools: Vec<Pool> = serde_json::from_slice(&json)?;
        if let Some(name) = name {
            pools.retain(|it| it.name == *name);
            ensure!(!pools.is_empty(), "there is no pool {name:?}. See `farblockd pool list`");
        }
        for offline in pools.iter().filter(|it| it.offline.is_some()) {
            tracing::warn!("pool {} is offline, so what it holds is not listed", offline.name);
        }
        Ok(())
    }

    /// Asks for pools, volumes or snapshots, and prints the answer as it is or as `text` has it.
    pub async fn show<T: DeserializeOwned>(
        &self,
        query: VolumeQuery,
        text: fn(&T) -> Vec<String>,
    ) -> Result<()> {
        let json = self.daemon.lenient_client()?.volumes_json(&query).await?;
        if self.json { print(json) } else { print_lines(&text(&serde_json::from_slice(&json)?)) }
    }
}

impl DaemonArgs {
    pub fn client(&self) -> Result<Client> {
        if let Some(file) = &self.config {
            return Config::read(file)?.locations.control_socket().map(Client::new);
        }
        let locations =
            Locations { state_dir: self.state_dir.clone(), control_socket: self.control.clone() };
        let socket = locations.control_socket()?;
        if locations == Locations::default() && !socket.exists() {
            // A daemon that was told to use the usual state folder has its socket there.
            let usual = Locations { state_dir: Some(locations.state_dir()?), ..locations };
            let inside = usual.control_socket()?;
            return Ok(Client::new(if inside.exists() { inside } else { socket }));
        }
        Ok(Client::new(socket))
    }

    /// Only warns of a mistake in the configuration. The mistake may hide the socket's key and so
    /// lead to another daemon, so this is not for changes or for `role`.
    pub fn lenient_client(&self) -> Result<Client> {
        let Some(path) = &self.config else { return self.client() };
        let file = File::read(path)?;
        let socket = file.locations()?.control_socket()?;
        if let Err(mistake) = file.parse() {
            tracing::warn!("{mistake}");
        }
        Ok(Client::new(socket))
    }
}
