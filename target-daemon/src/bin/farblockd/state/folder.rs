//! The state folder's lock, and its files: versioned JSON, each replaced whole or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::drive::{self, Extent, Refusal, User, Users};

const FORMAT_VERSION: u64 = 1;
const LOCK: &str = "lock";

/// A state folder that this process alone may change.
pub struct Folder {
    path: PathBuf,
    lock: File,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    contents: T,
}

impl Folder {
    /// Creates the folder if need be, and waits for a dead owner to let go of it.
    pub fn lock(path: &Path) -> Result<Self> {
        let (lock, shown) = (path.join(LOCK), path.display());
        let remedy = "Give another with --state-dir or state_dir";
        create_folder(path)
            .and_then(|()| File::options().append(true).create(true).mode(0o600).open(&lock))
            .map_err(|error| anyhow!("cannot use the state folder {shown}: {error}. {remedy}"))?;
        match drive::claim(&lock, false, drive::PATIENCE) {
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

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The same for every daemon that locks this folder during this boot, and for no other.
    pub fn identity(&self) -> Result<[u8; 16]> {
        const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
        let mut name = fs::read(BOOT_ID).context(format!("cannot read {BOOT_ID}. Mount /proc"))?;
        name.extend(fs::canonicalize(&self.path)?.as_os_str().as_bytes());
        // The lock's own inode too, since deleting that file lets a second daemon in. The device,
        // since containers can see different folders under one path and inode number.
        for metadata in [fs::metadata(&self.path)?, self.lock.metadata()?] {
            name.extend([metadata.dev(), metadata.ino()].map(u64::to_le_bytes).as_flattened());
        }
        Ok(Uuid::new_v5(&Uuid::NAMESPACE_OID, &name).into_bytes())
    }

    /// The file in which the target keeps what each namespace ID has stood for.
    pub fn id_history(&self) -> Option<Arc<File>> {
        let (path, mut options) = (self.path.join("id-history"), File::options());
        let opened = options.read(true).write(true).create(true).mode(0o600).open(&path);
        let opened = opened.and_then(|file| sync(&self.path).map(|()| file.into()));
        let warn = |error: &io::Error| {
            tracing::warn!(
                "cannot open {}: {error}. Give no namespace ID to other data until a start can",
                path.display()
            );
        };
        opened.inspect_err(warn).ok()
    }

    /// Replaces each file. All are durable when this returns.
    pub fn write(&self, files: &[(PathBuf, Vec<u8>)]) -> Result<()> {
        let failed = |path: &Path, error| {
            anyhow!("cannot save {}: {error}. Check its space and permissions", path.display())
        };
        let mut folders = BTreeSet::new();
        for (path, bytes) in files {
            let folder = path.parent().unwrap_or(&self.path);
            folders.insert(folder);
            create_folder(folder)
                .and_then(|()| replace(path, bytes))
                .map_err(|e| failed(path, e))?;
        }
        folders.into_iter().try_for_each(|folder| sync(folder).map_err(|e| failed(folder, e)))
    }
}

pub fn encode(contents: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec_pretty(&Versioned { version: FORMAT_VERSION, contents })?;
    bytes.push(b'\n');
    Ok(bytes)
}

/// Why each file that cannot be read is of no use.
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

/// Every whole state file in `folder`, with its path.
pub fn read_all<T: DeserializeOwned>(
    folder: &Path,
    damage: &mut Damage,
) -> Result<Vec<(PathBuf, T)>> {
    let unreadable = || format!("cannot read the state folder {}", folder.display());
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(unreadable)?,
    };
    let mut files = Vec::new();
    for entry in entries {
        let path = entry.with_context(unreadable)?.path();
        if path.extension().is_some_and(|extension| extension == "json") {
            files.extend(read(&path, damage)?.map(|contents| (path, contents)));
        }
    }
    Ok(files)
}

/// Makes one file, whole and durably.
pub fn create(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    replace(path, bytes).and_then(|()| sync(folder))
}

/// Deletes a file durably, if it is there.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.and_then(|()| sync(path.parent().unwrap_or(path))),
    }
}

/// Makes a file hold `bytes` again, or with `None` be gone again.
pub fn restore(path: &Path, bytes: Option<&[u8]>) -> io::Result<()> {
    bytes.map_or_else(|| remove(path), |bytes| create(path, bytes))
}

/// Where a file's new contents are written before they replace it.
pub fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("new")
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = draft_of(path);
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let written = file.write_all(bytes).and_then(|()| file.sync_all());
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}

/// Creates `folder` and its missing parents, durably and for their owner only.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_folder(parent)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    sync(parent)
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}
