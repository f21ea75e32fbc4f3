//! The configuration that is being written, with a comment for each difference.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Result, bail};
use farblock_fabric::printable;
use farblock_nvme::auth::Key;

use crate::config;

#[derive(Default)]
pub struct ConfigWriter {
    pub text: String,
    /// The differences, which are comments in the text too.
    pub notes: Vec<String>,
    /// Whether tables and keys are written as comments.
    pub is_disabled: bool,
    /// The key that each key file is to hold.
    pub keys: BTreeMap<String, Key>,
    /// The owner of each value that the kernel lets several tables share, and Farblock does not.
    owners: BTreeMap<(&'static str, String), String>,
}

impl ConfigWriter {
    pub fn comment(&mut self, text: &str) {
        self.text += &format!("# {}\n", printable(text));
    }

    pub fn note(&mut self, text: String) {
        self.comment(&text);
        self.notes.push(text);
    }

    pub fn table(&mut self, name: &str) {
        self.text.push('\n');
        self.line(&format!("[[{name}]]"));
    }

    /// `value` is already TOML.
    pub fn key(&mut self, name: &str, value: impl Display) {
        self.line(&format!("{name} = {value}"));
    }

    pub fn string(&mut self, name: &str, value: impl Display) {
        self.key(name, config::string(&value.to_string()));
    }

    pub fn unique(&mut self, key: &'static str, value: impl ToString, owner: &str) -> Result<()> {
        let value = value.to_string();
        self.string(key, &value);
        if !self.is_disabled
            && let Some(other) = self.owners.insert((key, value.clone()), owner.to_owned())
        {
            bail!(
                "its {key} {value} is also that of {other}, and Farblock serves each once. Change \
                 or remove one of them in the file"
            );
        }
        Ok(())
    }

    /// Names `path` as the file for `key`, which is itself no part of the text.
    pub fn key_file(&mut self, name: &str, path: String, key: Key) {
        self.string(name, &path);
        self.keys.insert(path, key);
    }

    fn line(&mut self, line: &str) {
        self.text += &format!("{}{line}\n", if self.is_disabled { "# " } else { "" });
    }
}
