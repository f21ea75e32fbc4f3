//! The configuration file's bytes: reading them, and replacing them whole or not at all.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::table::ConfigError;
use super::{Config, Edit, edit, parse};
use crate::bounded;

/// What a file held, or is to hold.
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

    /// This file, which is valid, after `edits`.
    pub fn edited(&self, edits: &[Edit]) -> Result<Self> {
        let bytes = edit::apply(str::from_utf8(&self.bytes)?, edits)?.into_bytes();
        bounded::check(&bytes).with_context(|| format!("cannot add to {}", self.path.display()))?;
        Ok(Self { path: self.path.clone(), bytes })
    }

    /// Takes the place of `old`, with its owner and mode. A link to it stays a link. What this gives
    /// is the folder, which must be synced for the change to be durable.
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
        let replace = || {
            self.write_like(&real, &draft).map_err(failed)?;
            let is_untouched = bounded::read(&real).map_err(failed)? == old.bytes;
            ensure!(is_untouched, "{} has just been edited. Try again", self.path.display());
            fs::rename(&draft, &real).map_err(failed)
        };
        replace().map(|()| Some(folder)).inspect_err(|_| _ = fs::remove_file(&draft))
    }

    fn write_like(&self, model: &Path, draft: &Path) -> io::Result<()> {
        let model = fs::metadata(model)?;
        _ = fs::remove_file(draft);
        let mut file = fs::File::options().write(true).create_new(true).mode(0o600).open(draft)?;
        file.write_all(&self.bytes)?;
        let own = file.metadata()?;
        if (own.uid(), own.gid()) != (model.uid(), model.gid()) {
            fchown(&file, Some(model.uid()), Some(model.gid())).map_err(|error| {
                io::Error::other(format!(
                    "its user and group are not the daemon's, and cannot be kept: {error}"
                ))
            })?;
        }
        file.set_permissions(model.permissions())?;
        file.sync_all()
    }
}
