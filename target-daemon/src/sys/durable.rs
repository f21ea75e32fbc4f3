//! Creating, replacing and deleting files so that a crash leaves the old contents or the new.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

/// A file's new contents, on stable media under another name. Dropping it deletes the draft.
///
/// Drafts have fixed names and not random ones, so crashes leave at most one for each file.
pub struct Draft {
    path: PathBuf,
}

impl Draft {
    /// Writes a draft at `path`, with the owner and mode of `like`, or else private to this user.
    pub fn write(path: PathBuf, bytes: &[u8], like: Option<&Metadata>) -> io::Result<Self> {
        _ = fs::remove_file(&path);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let draft = Self { path };
        file.write_all(bytes)?;
        if let Some(like) = like {
            let own = file.metadata()?;
            if (own.uid(), own.gid()) != (like.uid(), like.gid()) {
                fchown(&file, Some(like.uid()), Some(like.gid())).map_err(|error| {
                    io::Error::other(format!(
                        "its user and group are not the daemon's, and cannot be kept: {error}"
                    ))
                })?;
            }
            file.set_permissions(like.permissions())?;
        }
        file.sync_all()?;
        Ok(draft)
    }

    /// Puts the draft in the place of `file`. That is durable once the folder has been synced.
    pub fn replace(mut self, file: &Path) -> io::Result<()> {
        fs::rename(&self.path, file)?;
        self.path.clear();
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

pub fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("new")
}

/// Creates or replaces a private file. That is durable once the folder has been synced.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    Draft::write(draft_of(path), bytes, None)?.replace(path)
}

/// Creates or replaces a private file, durably.
pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace(path, bytes)?;
    sync_folder(path.parent().unwrap_or(path))
}

pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.and_then(|()| sync_folder(path.parent().unwrap_or(path))),
    }
}

/// Creates `folder` and its missing parents, durably and private to this user.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_folder(parent)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    sync_folder(parent)
}

pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_draft_takes_the_mode_that_is_asked_for_and_follows_no_link() {
        let dir = tempfile::tempdir().unwrap();
        let [file, other] = ["file", "other"].map(|name| dir.path().join(name));
        let mode = || fs::metadata(&file).unwrap().mode() & 0o777;
        fs::write(&other, "other").unwrap();
        symlink(&other, draft_of(&file)).unwrap();
        write(&file, b"first").unwrap();
        assert_eq!((mode(), fs::read(&other).unwrap()), (0o600, b"other".into()));

        fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
        let like = fs::metadata(&file).unwrap();
        let draft = |bytes| Draft::write(draft_of(&file), bytes, Some(&like)).unwrap();
        draft(b"second").replace(&file).unwrap();
        drop(draft(b"third"));
        assert_eq!((mode(), fs::read(&file).unwrap()), (0o640, b"second".into()));
        assert!(!draft_of(&file).exists());
    }
}
