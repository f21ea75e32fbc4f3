//! Refusing to export the files that the daemon itself depends on. A host could read keys through
//! such a namespace, or rewrite who gets in and what each drive is known as.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use uuid::Uuid;

use crate::config::Config;
use crate::state::{FILES, SUBFOLDERS};
use crate::sys::durable::draft_of;

/// Refuses `path`, which need not exist, if it is one of the daemon's own files under any name.
/// Other files in the state folder pass, since an operator may keep volumes there.
pub fn check(path: &Path, config: &Config, state_dir: &Path) -> Result<()> {
    let Some(place) = Place::of(path) else { return Ok(()) };
    let what = if config.file.as_ref().is_some_and(|file| place.is(file)) {
        "the daemon's configuration file".to_owned()
    } else if let Some(file) = config.key_files().find(|file| place.is(file)) {
        format!("the key file {}", file.display())
    } else if place.is_state_file(state_dir) {
        format!("among the daemon's own files in the state folder {}", state_dir.display())
    } else {
        return Ok(());
    };
    bail!("it is {what}, which hosts must not reach. Give another path")
}

/// Whether a file in one of the state's subfolders is named as a record, a reservation store or the
/// draft of one is.
fn is_record(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.strip_suffix(".new").unwrap_or(&name);
    name.ends_with(".json") || Uuid::try_parse(name).is_ok()
}

/// A device and an inode number.
type Inode = (u64, u64);

fn inode(path: &Path) -> Option<Inode> {
    fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Where a regular file is or would be created, seen through links and bind mounts.
struct Place {
    real_path: PathBuf,
    folder: Inode,
    inode: Option<Inode>,
    has_hard_links: bool,
}

impl Place {
    fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok();
        if metadata.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            return None;
        }
        let real_path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        Some(Self {
            folder: inode(real_path.parent()?)?,
            inode: inode(path),
            has_hard_links: metadata.is_some_and(|metadata| metadata.nlink() > 1),
            real_path,
        })
    }

    fn is(&self, file: &Path) -> bool {
        self.inode.is_some() && self.inode == inode(file)
            || self.real_path.file_name() == file.file_name()
                && file.parent().and_then(inode) == Some(self.folder)
    }

    fn is_state_file(&self, state_dir: &Path) -> bool {
        let is_in = |folder: &Path| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let mut records = entries.map(|entry| entry.path()).filter(|path| is_record(path));
            inode(folder) == Some(self.folder) && is_record(&self.real_path)
                || self.is(folder)
                || self.has_hard_links && records.any(|record| self.is(&record))
        };
        let files = FILES.map(|name| state_dir.join(name));
        files.iter().any(|file| self.is(file) || self.is(&draft_of(file)))
            || SUBFOLDERS.iter().any(|name| is_in(&state_dir.join(name)))
    }
}
