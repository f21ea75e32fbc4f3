//! `farblock key`.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Subcommand, ValueEnum};
use farblock_fabric::key_file;
use farblock_nvme::auth::{Hash, Key};

#[derive(Subcommand)]
pub enum Command {
    /// Make a random DH-HMAC-CHAP key, in nvme-cli's format
    Generate {
        /// A new file for it, which only you can read [default: standard output]
        file: Option<PathBuf>,
        /// Have both ends hash the key with its owner's NQN before they use it
        #[arg(long, value_enum, value_name = "HASH", default_value_t)]
        transform: Transform,
    },
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Transform {
    #[default]
    None,
    Sha256,
    Sha384,
    Sha512,
}

pub fn run(Command::Generate { file, transform }: Command) -> Result<()> {
    let key = Key::generate(match transform {
        Transform::None => None,
        Transform::Sha256 => Some(Hash::Sha256),
        Transform::Sha384 => Some(Hash::Sha384),
        Transform::Sha512 => Some(Hash::Sha512),
    });
    let Some(file) = file.filter(|file| file != Path::new("-")) else {
        return Ok(writeln!(io::stdout(), "{}", key.reveal())?);
    };
    let name = file.display();
    match key_file::create(&file, &key) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} exists, and is left as it is. Name a new file, and move that into place")
        }
        made => made.with_context(|| format!("cannot make {name}")),
    }
}
