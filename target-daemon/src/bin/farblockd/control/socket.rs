//! The control socket's file.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::drive;

/// The longest path that fits in a socket address.
const MAX_ADDRESS_BYTES: usize = 107;
const BACKLOG: i32 = 4096;

/// Nothing listens on this socket.
#[derive(Debug, thiserror::Error)]
#[error(
    "no daemon is running at {}. Start one, or give the --control, --state-dir or --config that it \
     was started with",
    .0.display()
)]
pub struct NoDaemon(PathBuf);

/// A listening socket, whose file goes when it does.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
    /// Kept so that [`is_bound`] can follow it.
    _name: ShortPath,
}

impl Socket {
    /// Listens at `path`, in place of a dead daemon's socket if there is one.
    pub fn bind(path: &Path) -> Result<Self> {
        Self::try_bind(path).map_err(|cause| {
            let path = path.display();
            anyhow!(
                "cannot use the control socket {path}: {cause}. Give another with --control or \
                 control_socket"
            )
        })
    }

    fn try_bind(path: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                bail!("something that is not a socket has that name");
            }
            if is_live(path)? {
                bail!("a running process is listening on it");
            }
            fs::remove_file(path)?;
        }
        let socket = unbound()?;
        // The file is born with this mode, so there is no moment at which others may connect.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        let name = ShortPath::to(path)?;
        net::bind(&socket, &SocketAddrUnix::new(&name.path)?)?;
        net::listen(&socket, BACKLOG)?;
        let inode = fs::symlink_metadata(path)?.ino();
        Ok(Self { listener: socket.into(), path: path.to_owned(), inode, _name: name })
    }

    /// The socket, for the current runtime.
    pub fn listener(&self) -> io::Result<tokio::net::UnixListener> {
        tokio::net::UnixListener::from_std(self.listener.try_clone()?)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            _ = fs::remove_file(&self.path);
        }
    }
}

pub async fn connect(path: &Path) -> Result<tokio::net::UnixStream> {
    let connect = async { tokio::net::UnixStream::connect(&ShortPath::to(path)?.path).await };
    let shown = path.display();
    connect.await.map_err(|error| match error.kind() {
        // A cluster manager would take it for a daemon that serves nothing.
        ErrorKind::NotFound if is_bound(path) => {
            anyhow!("a daemon is running, but its socket {shown} has been removed. Restart it")
        }
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => NoDaemon(path.to_owned()).into(),
        ErrorKind::WouldBlock => anyhow!("too many clients are waiting at {shown}. Try again"),
        ErrorKind::PermissionDenied => {
            anyhow!("permission denied for {shown}. Run this as the daemon's user")
        }
        _ => anyhow!("cannot connect to {shown}: {error}"),
    })
}

/// Whether a socket still has this name, which the kernel remembers after its file has gone.
fn is_bound(path: &Path) -> bool {
    let sockets = fs::read("/proc/net/unix").unwrap_or_default();
    let sockets = String::from_utf8_lossy(&sockets);
    let mut names =
        sockets.lines().filter_map(|line| Some(Path::new(&line[line.find(" /")? + 1..])));
    names.any(|bound| bound.file_name() == path.file_name() && real(bound) == real(path))
}

/// Where a path leads, or led before it or its folders were deleted.
fn real(path: &Path) -> PathBuf {
    let once_open = || {
        let link = fs::read_link(path).ok()?;
        Some(OsStr::from_bytes(link.as_os_str().as_bytes().strip_suffix(b" (deleted)")?).into())
    };
    let by_folder = || Some(real(path.parent()?).join(path.file_name()?));
    path.canonicalize().ok().or_else(once_open).or_else(by_folder).unwrap_or_else(|| path.into())
}

fn unbound() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

fn is_live(path: &Path) -> io::Result<bool> {
    let probe = unbound()?;
    match net::connect(&probe, &SocketAddrUnix::new(&ShortPath::to(path)?.path)?) {
        // A killed daemon's socket takes connections until the process is quite gone.
        Ok(()) => {
            let peer = tokio::net::UnixStream::from_std(probe.into())?.peer_cred()?;
            Ok(!peer.pid().is_some_and(|pid| pid > 0 && drive::is_dying(pid.unsigned_abs())))
        }
        Err(Errno::AGAIN) => Ok(true),
        Err(Errno::CONNREFUSED) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// A name for a socket that fits in an address, however deep its folder is. Other processes can
/// follow it too, while it lives.
struct ShortPath {
    path: PathBuf,
    _folder: Option<File>,
}

impl ShortPath {
    fn to(path: &Path) -> io::Result<Self> {
        match (path.parent(), path.file_name()) {
            (Some(folder), Some(name)) if path.as_os_str().len() > MAX_ADDRESS_BYTES => {
                let folder = File::open(folder)?;
                let open = fs::canonicalize("/proc/self/fd")?;
                let path = open.join(folder.as_raw_fd().to_string()).join(name);
                Ok(Self { path, _folder: Some(folder) })
            }
            _ => Ok(Self { path: path.to_owned(), _folder: None }),
        }
    }
}
