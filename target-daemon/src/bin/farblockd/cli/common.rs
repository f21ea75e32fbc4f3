//! The flags that several subcommands share.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use farblock_target::config::{Config, Locations};
use farblock_target_api::Client;

use super::values::absolute;

#[derive(Args)]
pub struct Common {
    /// Show what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

/// Which daemon is meant.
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

impl DaemonArgs {
    pub fn client(&self) -> Result<Client> {
        self.socket().map(Client::new)
    }

    fn socket(&self) -> Result<PathBuf> {
        if let Some(file) = &self.config {
            return Config::read(file)?.locations.control_socket();
        }
        let locations =
            Locations { state_dir: self.state_dir.clone(), control_socket: self.control.clone() };
        let socket = locations.control_socket()?;
        if locations == Locations::default() && !socket.exists() {
            // A daemon that was told to use the usual state folder has its socket there.
            let inside = Locations { state_dir: Some(locations.state_dir()?), ..locations }
                .control_socket()?;
            return Ok(if inside.exists() { inside } else { socket });
        }
        Ok(socket)
    }
}
