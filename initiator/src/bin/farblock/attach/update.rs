//! New paths and keys for a mount or device that is in use.

use std::path::{self, PathBuf};

use anyhow::{Result, ensure};
use farblock::{DhchapKey, Host, Location, Options};
use farblock_core::frontend;
use serde::{Deserialize, Serialize};

use crate::flags::Connection;

/// What `--update` sends to a serving process.
#[derive(Serialize, Deserialize)]
pub struct Update {
    locations: Vec<String>,
    host_nqn: String,
    key_file: Option<PathBuf>,
    controller_key_file: Option<PathBuf>,
}

impl Update {
    pub fn new(locations: &[impl ToString], connection: &Connection) -> Result<Self> {
        let mut files = connection.key_files().map(path::absolute);
        Ok(Self {
            locations: locations.iter().map(ToString::to_string).collect(),
            host_nqn: connection.host().map_or_else(Host::of_this_machine, Ok)?.nqn().to_string(),
            key_file: files.next().transpose()?,
            controller_key_file: files.next().transpose()?,
        })
    }

    /// Gives its keys to the connections that were made with `options`, and has `relocate` change
    /// their paths. The keys come first, since the new paths may need them.
    pub fn apply(
        self,
        options: &Options,
        relocate: impl FnOnce(&[Location]) -> Result<()>,
    ) -> Result<()> {
        let host = frontend::host(options)?;
        ensure!(
            host.nqn().as_str() == self.host_nqn,
            "it is connected as {}, which cannot change. Give that with --host-nqn",
            host.nqn()
        );
        let locations =
            self.locations.iter().map(|it| it.parse()).collect::<Result<Vec<_>, _>>()?;
        let mut keys = Options::new();
        if let Some(file) = &self.key_file {
            keys = keys.dhchap_key(DhchapKey::from_file(file)?);
        }
        if let Some(file) = &self.controller_key_file {
            keys = keys.dhchap_controller_key(DhchapKey::from_file(file)?);
        }
        frontend::with_keys(options, &keys, || relocate(&locations))
    }
}
