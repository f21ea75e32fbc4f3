//! The settings that name a host's key files, in either kind of table.

use std::path::PathBuf;

use farblock_target_core::export::Key;

use super::table::{Field, Result, Table};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyFiles {
    pub dhchap: Option<PathBuf>,
    /// There is none without `dhchap`.
    pub controller: Option<PathBuf>,
    pub tls: Option<PathBuf>,
}

impl KeyFiles {
    pub const SETTINGS: [&str; 3] =
        ["dhchap_key_file", "dhchap_controller_key_file", "tls_key_file"];

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// Each file, with the name of its setting.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let files = Self::SETTINGS.into_iter().zip([&self.dhchap, &self.controller, &self.tls]);
        files.filter_map(|(setting, file)| Some((setting, file.as_ref()?)))
    }
}

pub(super) fn key_files(table: &Table<'_>) -> Result<KeyFiles> {
    let dhchap = table.optional("dhchap_key_file", key_file)?;
    let controller = table.optional("dhchap_controller_key_file", |field| {
        let alone =
            "a controller key needs a key for the host. Add `dhchap_key_file`, or remove both";
        if dhchap.is_some() { key_file(field) } else { Err(field.error(alone)) }
    })?;
    Ok(KeyFiles { dhchap, controller, tls: table.optional("tls_key_file", key_file)? })
}

fn key_file(field: Field<'_>) -> Result<PathBuf> {
    if Key::is_in(field.text()?) {
        return Err(field.error("give the name of a file that has the key, not the key itself"));
    }
    field.path()
}
