//! The configuration that is being written, with a comment for each difference.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Result, bail};
use farblock_fabric::printable;
use farblock_nvme::Nqn;
use farblock_nvme::auth::Key;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::config;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b':').remove(b'_');

#[derive(Default)]
pub struct ConfigWriter {
    pub text: String,
    /// The differences, which are comments in the text too.
    pub notes: Vec<String>,
    /// Whether tables and keys are written as comments.
    pub is_disabled: bool,
    /// The folder for key files.
    pub key_dir: Option<String>,
    /// The key that each file there is to hold.
    pub keys: BTreeMap<String, Key>,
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

    /// Names a file for the key of a host. The key itself is no part of the text.
    pub fn key_file(&mut self, name: &str, (host, ending): (&Nqn, &str), key: Key) -> Result<()> {
        let Some(folder) = &self.key_dir else {
            bail!("the host {host} has a key, which belongs in a file. Say where with --key-dir");
        };
        let path = format!("{folder}/{}.{ending}", utf8_percent_encode(host.as_str(), ESCAPED));
        self.string(name, &path);
        self.keys.insert(path, key);
        Ok(())
    }

    fn line(&mut self, line: &str) {
        self.text += &format!("{}{line}\n", if self.is_disabled { "# " } else { "" });
    }
}
