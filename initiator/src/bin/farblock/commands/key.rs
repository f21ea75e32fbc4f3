//! `farblock key`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Subcommand, ValueEnum};
use farblock_fabric::key_file;
use farblock_nvme::auth::{Hash, Key, KeyError};
use farblock_nvme::tls::TlsKey;
use farblock_nvme::{KeyKind, KeySet};
use tempfile::NamedTempFile;

use crate::flags::UsageError;

#[derive(Subcommand)]
pub enum Command {
    /// Make a random key for DH-HMAC-CHAP or TLS, in nvme-cli's format
    Generate {
        /// A new file for it, which only you can read [default: standard output]
        file: Option<PathBuf>,
        /// Make a key for TLS
        #[arg(long)]
        tls: bool,
        /// Have both ends hash the key with its owner's NQN before they use it [default: none, or
        /// sha256 for TLS]
        #[arg(long, visible_alias = "hash", value_enum, value_name = "HASH")]
        transform: Option<Transform>,
    },
    /// Add a new key to a file, and keep its old key valid beside it
    Rotate {
        /// A key's file
        file: PathBuf,
    },
    /// Take the old key out of a file, once nothing uses it
    Retire {
        /// A file that `rotate` has changed
        file: PathBuf,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Transform {
    None,
    Sha256,
    Sha384,
    Sha512,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Generate { file, tls, transform } => {
            let hash = transform.map(|transform| match transform {
                Transform::None => None,
                Transform::Sha256 => Some(Hash::Sha256),
                Transform::Sha384 => Some(Hash::Sha384),
                Transform::Sha512 => Some(Hash::Sha512),
            });
            match hash.unwrap_or(Some(Hash::Sha256)) {
                _ if !tls => save(&Key::generate(hash.flatten()), file),
                Some(hash @ (Hash::Sha256 | Hash::Sha384)) => save(&TlsKey::generate(hash), file),
                _ => Err(UsageError("a TLS key takes sha256 or sha384".into()).into()),
            }
        }
        Command::Rotate { file } => AnyKeys::read(&file)?.rotate(&file),
        Command::Retire { file } => AnyKeys::read(&file)?.retire(&file),
    }
}

fn save(key: &impl KeyKind, file: Option<PathBuf>) -> Result<()> {
    let Some(file) = file.filter(|file| file != Path::new("-")) else {
        return Ok(writeln!(io::stdout(), "{}", key.text())?);
    };
    let name = file.display();
    match key_file::create(&file, key) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!(
            "{name} exists, and is left as it is. Name a new file, or give it a new key with \
             `farblock key rotate`"
        ),
        made => made.with_context(|| format!("cannot make {name}")),
    }
}

/// The lines that a file of either kind of key has, and may get.
struct AnyKeys {
    current: String,
    successor: String,
    has_old: bool,
}

impl AnyKeys {
    fn read(file: &Path) -> Result<Self> {
        match key_file::read::<Key>(file) {
            Err(error) if error.cause == Some(KeyError::Tls) => {
                Ok(Self::of(key_file::read::<TlsKey>(file)?.keys))
            }
            read => Ok(Self::of(read?.keys)),
        }
    }

    fn of<K: KeyKind>(KeySet { current, old }: KeySet<K>) -> Self {
        let successor = current.successor().text();
        Self { current: current.text(), successor, has_old: old.is_some() }
    }

    fn rotate(self, file: &Path) -> Result<()> {
        let name = file.display();
        ensure!(
            !self.has_old,
            "{name} is in a rotation already, and is left as it is. Finish that with `farblock key \
             retire`"
        );
        replace(file, &format!("{}\n{}\n", self.successor, self.current))?;
        tracing::info!(
            "{name} has a new key above the old one. Copy it to each machine that uses it"
        );
        Ok(())
    }

    fn retire(self, file: &Path) -> Result<()> {
        if self.has_old {
            replace(file, &format!("{}\n", self.current))?;
        }
        tracing::info!("{} has only its newest key", file.display());
        Ok(())
    }
}

/// Changes a file's text all at once, and keeps its owner and its mode.
fn replace(file: &Path, text: &str) -> Result<()> {
    let write = || {
        let file = fs::canonicalize(file)?;
        let (folder, old) = (file.parent().unwrap_or(&file), fs::metadata(&file)?);
        let mut draft = NamedTempFile::new_in(folder)?;
        draft.write_all(text.as_bytes())?;
        fchown(&draft, Some(old.uid()), Some(old.gid()))?;
        draft.as_file().set_permissions(old.permissions())?;
        draft.as_file().sync_all()?;
        draft.persist(&file)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot change {}", file.display()))
}
