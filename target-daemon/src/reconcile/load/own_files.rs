//! Refusing to export the files that the daemon itself depends on. A host could read keys through
//! such a namespace, or rewrite who gets in and what each drive is known as.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use uuid::Uuid;

use crate::config::{Config, PoolSource};
use crate::pool;
use crate::state::{FILES, POOLS, SUBFOLDERS};
use crate::sys::durable::draft_of;

/// A device and an inode number.
type Inode = (u64, u64);

/// How a file is known through links and bind mounts.
#[derive(PartialEq, Eq, Hash)]
enum Place {
    Existing(Inode),
    /// By its folder and its name, since it need not exist.
    Named(Inode, OsString),
}

pub struct OwnFiles {
    state_dir: PathBuf,
    /// What each single file is, in words.
    files: HashMap<Place, String>,
    /// The name of each pool, by its folder.
    pools: HashMap<Inode, String>,
    /// The inodes of the state's records, which are listed only for a file that has hard links.
    records: OnceCell<HashSet<Inode>>,
}

impl OwnFiles {
    pub fn new(config: &Config, state_dir: &Path) -> Self {
        let mut files = HashMap::new();
        let mut add =
            |path: &Path, what: String| files.extend(places(path).map(|it| (it, what.clone())));
        for path in FILES.into_iter().chain(SUBFOLDERS).chain([POOLS]).map(|it| state_dir.join(it))
        {
            add(&path, in_state(state_dir));
            add(&draft_of(&path), in_state(state_dir));
        }
        config.key_files().for_each(|file| add(file, format!("the key file {}", file.display())));
        config.file.iter().for_each(|file| add(file, "the daemon's configuration file".to_owned()));
        let pools = config.pools.iter().filter_map(|pool| match &pool.source {
            PoolSource::Directory(folder) => Some((inode(folder)?, pool.name.clone())),
            PoolSource::Lvm { .. } | PoolSource::Rbd { .. } => None,
        });
        Self {
            state_dir: state_dir.to_owned(),
            files,
            pools: pools.collect(),
            records: OnceCell::new(),
        }
    }

    /// Refuses `path`, which need not exist, if it is one of the daemon's own files under any name.
    /// Other files in the state folder or a pool's pass, since an operator may keep data there.
    pub fn check(&self, path: &Path) -> Result<()> {
        let metadata = fs::metadata(path).ok();
        if metadata.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            return Ok(());
        }
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let [folder, outer] = [1, 2].map(|levels| path.ancestors().nth(levels).and_then(inode));
        let is_subfolder = |name, folder: Option<Inode>| {
            folder.is_some() && inode(&self.state_dir.join(name)) == folder
        };
        let is_in_state = || {
            is_record(&path)
                && (SUBFOLDERS.into_iter().any(|it| is_subfolder(it, folder))
                    || is_subfolder(POOLS, outer))
                || metadata.is_some_and(|it| {
                    it.nlink() > 1 && self.records().contains(&(it.dev(), it.ino()))
                })
        };
        let what = if let Some(what) = places(&path).find_map(|place| self.files.get(&place)) {
            what.clone()
        } else if let Some(pool) =
            folder.and_then(|it| self.pools.get(&it)).filter(|_| pool::is_own_file(&path))
        {
            format!("one of the files of pool {pool}")
        } else if is_in_state() {
            in_state(&self.state_dir)
        } else {
            return Ok(());
        };
        bail!("it is {what}, which hosts must not reach. Give another path")
    }

    fn records(&self) -> &HashSet<Inode> {
        self.records.get_or_init(|| {
            let entries = SUBFOLDERS
                .iter()
                .flat_map(|it| fs::read_dir(self.state_dir.join(it)))
                .flatten()
                .flatten();
            entries
                .map(|entry| entry.path())
                .filter(|it| is_record(it))
                .filter_map(|it| inode(&it))
                .collect()
        })
    }
}

fn in_state(state_dir: &Path) -> String {
    format!("among the daemon's own files in the state folder {}", state_dir.display())
}

/// Whether a file in one of the state's subfolders is named as a record, a reservation store or the
/// draft of one is.
fn is_record(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.strip_suffix(".new").unwrap_or(&name);
    name.ends_with(".json") || Uuid::try_parse(name).is_ok()
}

fn inode(path: &Path) -> Option<Inode> {
    fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

fn places(path: &Path) -> impl Iterator<Item = Place> {
    let named = path.parent().and_then(inode).zip(path.file_name());
    let named = named.map(|(folder, name)| Place::Named(folder, name.to_owned()));
    inode(path).map(Place::Existing).into_iter().chain(named)
}
