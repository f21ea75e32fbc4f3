//! The control socket's file.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use farblock_backend::drive;
use farblock_target_api::socket::ShortPath;
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const BACKLOG: i32 = 4096;

/// A listening socket, whose file is deleted when this is dropped.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
    /// Kept so that a client can tell a deleted socket from a dead daemon.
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
            ensure!(
                existing.file_type().is_socket(),
                "something that is not a socket has that name"
            );
            ensure!(!is_live(path)?, "a running process is listening on it");
            fs::remove_file(path)?;
        }
        let socket = unbound()?;
        // The file is created with this mode, so there is no moment at which others may connect.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        let name = ShortPath::to(path)?;
        net::bind(&socket, &SocketAddrUnix::new(name.as_path())?)?;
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

fn unbound() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

fn is_live(path: &Path) -> io::Result<bool> {
    let probe = unbound()?;
    match net::connect(&probe, &SocketAddrUnix::new(ShortPath::to(path)?.as_path())?) {
        // A killed daemon's socket accepts connections until the process has fully exited.
        Ok(()) => {
            let peer = tokio::net::UnixStream::from_std(probe.into())?.peer_cred()?;
            Ok(!peer.pid().is_some_and(|pid| pid > 0 && drive::is_dying(pid.unsigned_abs())))
        }
        Err(Errno::AGAIN) => Ok(true),
        Err(Errno::CONNREFUSED) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}
