//! New paths and keys for a mount or device that is in use.

use std::collections::BTreeSet;
use std::path::{self, PathBuf};

use anyhow::{Result, bail};
use clap::CommandFactory;
use clap::parser::ValueSource;
use farblock::{DhchapKey, Location, Options, TlsKey};
use farblock_core::frontend;
use serde::{Deserialize, Serialize};

use crate::commands::Command;
use crate::flags::Connection;

/// The flags that an update may have although the attachment was made without them.
const FREE_FLAGS: [&str; 7] = [
    "update",
    "background",
    "name",
    "dhchap-key-file",
    "dhchap-controller-key-file",
    "tls-key-file",
    "concat",
];

/// What `--update` sends to a serving process.
#[derive(Serialize, Deserialize)]
pub struct Update {
    locations: Vec<String>,
    key_file: Option<PathBuf>,
    controller_key_file: Option<PathBuf>,
    tls_key_file: Option<PathBuf>,
    #[serde(default)]
    concat: bool,
    other_flags: BTreeSet<String>,
}

impl Update {
    pub fn new(locations: &[Location], connection: &Connection) -> Result<Self> {
        let absolute = |file: &Option<PathBuf>| file.as_ref().map(path::absolute).transpose();
        Ok(Self {
            locations: locations.iter().map(ToString::to_string).collect(),
            key_file: absolute(&connection.dhchap_key_file)?,
            controller_key_file: absolute(&connection.dhchap_controller_key_file)?,
            tls_key_file: absolute(&connection.tls_key_file)?,
            concat: connection.concat,
            other_flags: fixed_flags(),
        })
    }

    /// Gives its keys to the connections that were made with `options`, and has `relocate` change
    /// their paths. The keys come first, since the new paths may need them.
    pub fn apply(
        self,
        options: &Options,
        relocate: impl FnOnce(&[Location]) -> Result<()>,
    ) -> Result<()> {
        if let Some(flag) = self.other_flags.difference(&fixed_flags()).next() {
            bail!("it was not attached with {flag}, and only its paths and keys can change");
        }
        let locations =
            self.locations.iter().map(|it| it.parse()).collect::<Result<Vec<_>, _>>()?;
        let mut keys = Options::new().secure_concatenation(self.concat);
        if let Some(file) = &self.key_file {
            keys = keys.dhchap_key(DhchapKey::from_file(file)?);
        }
        if let Some(file) = &self.controller_key_file {
            keys = keys.dhchap_controller_key(DhchapKey::from_file(file)?);
        }
        if let Some(file) = &self.tls_key_file {
            keys = keys.tls_key(TlsKey::from_file(file)?);
        }
        frontend::with_keys(options, &keys, || relocate(&locations))
    }
}

/// The other flags on this process's command line, each with its value.
fn fixed_flags() -> BTreeSet<String> {
    let mut program = Command::command();
    let matches = program.get_matches_mut();
    let (name, given) = matches.subcommand().expect("it has been parsed before");
    let describe = |flag: &clap::Arg| {
        let (id, long) =
            (flag.get_id().as_str(), flag.get_long().filter(|it| !FREE_FLAGS.contains(it))?);
        let values = given
            .get_raw(id)
            .filter(|_| given.value_source(id) == Some(ValueSource::CommandLine))?;
        let values = values.filter(|_| flag.get_action().takes_values());
        Some(values.fold(format!("--{long}"), |text, value| format!("{text} {}", value.display())))
    };
    program
        .find_subcommand(name)
        .into_iter()
        .flat_map(|it| it.get_arguments())
        .filter_map(describe)
        .collect()
}
