//! The configuration file's bytes: reading them, and replacing them whole or not at all.

use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::table::ConfigError;
use super::{Config, Edit, Locations, edit, parse};
use crate::sys::bounded;
use crate::sys::durable::Draft;

/// The contents of a configuration file, as they were read or are to be written.
#[derive(Clone)]
pub struct File {
    path: PathBuf,
    bytes: Vec<u8>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let unreadable = || format!("cannot read the configuration {}", path.display());
        let bytes = bounded::read(path).with_context(unreadable)?;
        Ok(Self { path: path::absolute(path).with_context(unreadable)?, bytes })
    }

    pub fn is_blank(&self) -> bool {
        self.bytes.trim_ascii().is_empty()
    }

    pub fn parse(&self) -> Result<Config, ConfigError> {
        parse::parse(&self.bytes, &self.path)
    }

    /// Where the daemon keeps its files, even if there is a mistake elsewhere.
    pub fn locations(&self) -> Result<Locations, ConfigError> {
        parse::parse_locations(&self.bytes, &self.path)
    }

    /// The contents after `edits`. They must be valid before.
    pub fn edited(&self, edits: &[Edit]) -> Result<Self> {
        let bytes = edit::apply(str::from_utf8(&self.bytes)?, edits)?.into_bytes();
        bounded::check(&bytes).with_context(|| format!("cannot add to {}", self.path.display()))?;
        Ok(Self { path: self.path.clone(), bytes })
    }

    /// Replaces `old` on disk, keeping its owner and mode, and any symbolic link to it. Gives the
    /// folder, which the caller must sync to make that durable.
    pub fn replace(&self, old: &Self) -> Result<Option<fs::File>> {
        if self.bytes == old.bytes {
            return Ok(None);
        }
        let failed = |error| {
            anyhow!(
                "cannot save {}: {error}. The daemon must be able to write to its folder. Or else \
                 edit it yourself, and run `farblockd reload`",
                self.path.display()
            )
        };
        let real = fs::canonicalize(&self.path).map_err(failed)?;
        let folder = fs::File::open(real.parent().unwrap_or(&real)).map_err(failed)?;
        let name = real.file_name().unwrap_or_default().to_string_lossy();
        let draft = real.with_file_name(format!(".{name}.new"));
        let like = fs::metadata(&real).map_err(failed)?;
        let draft = Draft::write(draft, &self.bytes, Some(&like)).map_err(failed)?;
        let is_untouched = bounded::read(&real).map_err(failed)? == old.bytes;
        ensure!(is_untouched, "{} has just been edited. Try again", self.path.display());
        draft.replace(&real).map_err(failed)?;
        Ok(Some(folder))
    }
}
