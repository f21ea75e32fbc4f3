//! The path of a control socket, which may be too long for a socket address, or deleted.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The longest path that fits in `sun_path`.
const MAX_ADDRESS_BYTES: usize = 107;

/// A path to a socket that fits in a socket address, however deep its folder is. A long path is
/// replaced by one through `/proc/PID/fd`, which other processes can follow while this value lives.
pub struct ShortPath {
    path: PathBuf,
    _folder: Option<File>,
}

impl ShortPath {
    /// A short path to `path`, whose folder must exist.
    pub fn to(path: &Path) -> io::Result<Self> {
        match (path.parent(), path.file_name()) {
            (Some(folder), Some(name)) if path.as_os_str().len() > MAX_ADDRESS_BYTES => {
                let folder = File::open(folder)?;
                let descriptors = fs::canonicalize("/proc/self/fd")?;
                let path = descriptors.join(folder.as_raw_fd().to_string()).join(name);
                Ok(Self { path, _folder: Some(folder) })
            }
            _ => Ok(Self { path: path.to_owned(), _folder: None }),
        }
    }

    pub fn as_path(&self) -> &Path {
        &self.path
    }
}

/// Whether a socket is bound to `path`. The kernel remembers that after the file is deleted.
pub(crate) fn is_bound(path: &Path) -> bool {
    let sockets = fs::read("/proc/net/unix").unwrap_or_default();
    let sockets = String::from_utf8_lossy(&sockets);
    let mut names =
        sockets.lines().filter_map(|line| Some(Path::new(&line[line.find(" /")? + 1..])));
    names.any(|bound| bound.file_name() == path.file_name() && resolve(bound) == resolve(path))
}

/// Where a path leads, or where it led before it or its folders were deleted.
fn resolve(path: &Path) -> PathBuf {
    let deleted = || {
        let link = fs::read_link(path).ok()?;
        Some(OsStr::from_bytes(link.as_os_str().as_bytes().strip_suffix(b" (deleted)")?).into())
    };
    let by_folder = || Some(resolve(path.parent()?).join(path.file_name()?));
    path.canonicalize().ok().or_else(deleted).or_else(by_folder).unwrap_or_else(|| path.into())
}
