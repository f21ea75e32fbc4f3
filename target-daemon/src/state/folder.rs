//! The state folder's lock, and its files: versioned JSON, each replaced whole or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use farblock_backend::drive::{self, Extent, Refusal, User, Users};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;
use uuid::Uuid;

use crate::sys::durable::{create_folder, replace, sync_folder};

const FORMAT_VERSION: u64 = 1;

const LOCK: &str = "lock";
const ID_HISTORY: &str = "id-history";
pub const INTENT_LOG: &str = "change.json";
pub const HOSTS: &str = "hosts.json";
pub const TARGET: &str = "target.json";
/// The folder with all that is kept of pools and their volumes.
pub const POOLS: &str = "pools";
/// The daemon's own files in a state folder, and its own folders there.
pub const FILES: [&str; 5] = [LOCK, ID_HISTORY, INTENT_LOG, HOSTS, TARGET];
pub const SUBFOLDERS: [&str; 3] = ["drives", "reservations", "subsystems"];

/// A state folder that this process alone may change.
pub struct Folder {
    pub path: PathBuf,
    lock: File,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    contents: T,
}

impl Folder {
    /// Creates the folder if need be, and locks it. This waits for a dead daemon's lock to clear.
    pub fn lock(path: &Path) -> Result<Self> {
        let (lock, shown) = (path.join(LOCK), path.display());
        let remedy = "Give another with --state-dir or state_dir";
        create_folder(path)
            .and_then(|()| File::options().append(true).create(true).mode(0o600).open(&lock))
            .map_err(|error| anyhow!("cannot use the state folder {shown}: {error}. {remedy}"))?;
        match drive::lock(&lock, false, drive::LOCK_TIMEOUT) {
            Ok(lock) => Ok(Self { path: path.to_owned(), lock }),
            Err(Refusal::InUse(User::Locker { pid, name })) => bail!(
                "the state folder {shown} is in use by process {pid} ({name}), and each daemon \
                 needs its own. {remedy}"
            ),
            Err(refusal) => bail!("cannot lock the state folder {shown}: {refusal}"),
        }
    }

    /// The daemon that is running on the folder at `path`.
    pub fn owner<'a>(path: &Path, users: &'a Users) -> Option<&'a User> {
        let lock = Extent::at(path.join(LOCK))?;
        users.holders(&lock).next()
    }

    /// An identity that is the same for every daemon that locks this folder during this boot, and
    /// for no other.
    pub fn identity(&self) -> Result<[u8; 16]> {
        let boot_id = procfs::sys::kernel::random::boot_id();
        let boot_id = boot_id.context("cannot read the boot ID. Mount /proc")?;
        // Earlier releases hashed the newline too, and an upgrade must not change the identity.
        let mut name = format!("{}\n", boot_id.trim_end()).into_bytes();
        name.extend(fs::canonicalize(&self.path)?.as_os_str().as_bytes());
        // The lock's inode counts, since deleting that file lets a second daemon in. Device numbers
        // count, since containers can see different folders under one path and inode number.
        for metadata in [fs::metadata(&self.path)?, self.lock.metadata()?] {
            name.extend([metadata.dev(), metadata.ino()].map(u64::to_le_bytes).as_flattened());
        }
        Ok(Uuid::new_v5(&Uuid::NAMESPACE_OID, &name).into_bytes())
    }

    /// The file in which the target keeps what each namespace ID has stood for.
    pub fn id_history(&self) -> Option<Arc<File>> {
        let (path, mut options) = (self.path.join(ID_HISTORY), File::options());
        let opened = options.read(true).write(true).create(true).mode(0o600).open(&path);
        let opened = opened.and_then(|file| sync_folder(&self.path).map(|()| file.into()));
        let advice = "Give no namespace ID to other data until a start can";
        opened.inspect_err(|error| warn!("cannot open {}: {error}. {advice}", path.display())).ok()
    }

    /// Replaces each file with its record. All are durable when this returns.
    pub fn write(&self, files: impl IntoIterator<Item = (PathBuf, impl Serialize)>) -> Result<()> {
        let mut folders = BTreeSet::new();
        for (path, contents) in files {
            let versioned = Versioned { version: FORMAT_VERSION, contents };
            let mut bytes = serde_json::to_vec_pretty(&versioned)?;
            bytes.push(b'\n');
            let folder = path.parent().unwrap_or(&self.path);
            let written = create_folder(folder).and_then(|()| replace(&path, &bytes));
            written.map_err(|error| cannot_save(&path, error))?;
            folders.insert(folder.to_owned());
        }
        folders.iter().try_for_each(|it| sync_folder(it).map_err(|error| cannot_save(it, error)))
    }
}

fn cannot_save(path: &Path, error: io::Error) -> anyhow::Error {
    anyhow!("cannot save {}: {error}. Check its space and permissions", path.display())
}

/// What is wrong with each state file that cannot be read.
pub type Damage = BTreeMap<PathBuf, String>;

/// The contents of a state file, or `None` if there is no such file or it has been entered in
/// `damage`. One of a newer format is an error.
pub fn read<T: DeserializeOwned>(path: &Path, damage: &mut Damage) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Anything {}

    let (shown, mut version) = (path.display(), FORMAT_VERSION);
    let parsed = fs::read(path).and_then(|bytes| {
        version = serde_json::from_slice::<Versioned<Anything>>(&bytes)?.version;
        match version {
            FORMAT_VERSION => Ok(serde_json::from_slice::<Versioned<T>>(&bytes)?.contents),
            _ => Err(io::Error::other(format!("there is no version {version}"))),
        }
    });
    match parsed {
        Ok(contents) => return Ok(Some(contents)),
        Err(_) if version > FORMAT_VERSION => bail!(
            "the state file {shown} has format version {version}, which is newer than this \
             farblockd's {FORMAT_VERSION}. Upgrade farblockd"
        ),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(cause) => {
            damage.insert(path.to_owned(), format!("the state file {shown} is damaged ({cause})"));
        }
    }
    Ok(None)
}

pub fn read_all<T: DeserializeOwned>(
    folder: &Path,
    damage: &mut Damage,
) -> Result<BTreeMap<PathBuf, T>> {
    let unreadable = || format!("cannot read the state folder {}", folder.display());
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
        entries => entries.with_context(unreadable)?,
    };
    let mut files = BTreeMap::new();
    for entry in entries {
        let path = entry.with_context(unreadable)?.path();
        if path.extension().is_some_and(|extension| extension == "json") {
            files.extend(read(&path, damage)?.map(|contents| (path, contents)));
        }
    }
    Ok(files)
}
