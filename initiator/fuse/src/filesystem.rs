//! The FUSE operations. Those that need the target go on in `transfers`.

use std::ffi::CStr;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use farblock_core::{NamespaceInfo, frontend};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Settings;
use crate::abi::{self, Attr, AttrOut, Dirent, EntryOut, InHeader, Kstatfs, OpenIn, OpenOut};
use crate::abi::{FUSE_ROOT_ID, ReleaseIn, SetattrIn, TransferIn};
use crate::device::Device;
use crate::file::File;
use crate::inodes::{Inode, InodeTable};
use crate::pending::PendingRequests;
use crate::transfers::Transfer;

/// The block size that `statfs` reports. A loop device discards in multiples of it.
const STATFS_BYTES: u32 = 4096;

/// The block size that `stat` reports. Tools such as `cmp` read in this size, without readahead.
const PREFERRED_IO_BYTES: u32 = 128 << 10;

/// The handle of a file that is open for writing. All others have 0.
pub const WRITABLE: u64 = 1;

pub struct Filesystem {
    pub device: Arc<Device>,
    pub inodes: Arc<InodeTable>,
    pub pending: Arc<PendingRequests>,
    pub settings: Settings,
    pub mounted_at: SystemTime,
}

/// A request's arguments, and the bytes that follow them.
pub fn arguments<T: FromBytes>(body: &[u8]) -> Result<(T, &[u8]), Errno> {
    T::read_from_prefix(body).map_err(|_| Errno::INVAL)
}

fn encode(reply: impl IntoBytes + Immutable) -> Vec<u8> {
    reply.as_bytes().into()
}

fn seconds_and_nanos(time: SystemTime) -> (u64, u32) {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    (since.as_secs(), since.subsec_nanos())
}

impl Filesystem {
    /// Answers a request, or starts it on the worker with this index.
    pub fn serve(&self, worker: usize, header: &InHeader, body: &[u8]) {
        let transfer = Transfer { filesystem: self, worker, header };
        let started = match header.opcode {
            abi::FUSE_READ => transfer.read(body),
            abi::FUSE_WRITE => transfer.write(body),
            abi::FUSE_FSYNC => transfer.flush(),
            abi::FUSE_FLUSH => transfer.close(body),
            abi::FUSE_FALLOCATE => transfer.fallocate(body),
            // These take no reply.
            abi::FUSE_FORGET | abi::FUSE_BATCH_FORGET => Ok(()),
            _ => self.answer(header, body).map(|it| self.device.reply(header.unique, Ok(&it))),
        };
        started.unwrap_or_else(|errno| self.device.reply(header.unique, Err(errno)));
    }

    fn answer(&self, header: &InHeader, body: &[u8]) -> Result<Vec<u8>, Errno> {
        let (inode, with_attributes) =
            (Inode(header.nodeid), |attr| encode(AttrOut { attr, ..Default::default() }));
        match header.opcode {
            abi::FUSE_LOOKUP => self.lookup(body).map(encode),
            abi::FUSE_GETATTR => self.attributes(inode).map(with_attributes),
            abi::FUSE_SETATTR => self.setattr(inode, arguments(body)?.0).map(with_attributes),
            abi::FUSE_OPEN => self.open(inode, arguments(body)?.0).map(encode),
            abi::FUSE_RELEASE => Ok(self.release(inode, arguments(body)?.0)),
            abi::FUSE_STATFS => Ok(encode(self.statfs())),
            abi::FUSE_OPENDIR => Ok(encode(OpenOut::default())),
            abi::FUSE_READDIR => Ok(self.readdir(arguments(body)?.0)),
            abi::FUSE_RELEASEDIR | abi::FUSE_DESTROY => Ok(Vec::new()),
            // Namespaces are created and removed only on the target.
            abi::FUSE_MKNOD | abi::FUSE_MKDIR | abi::FUSE_SYMLINK | abi::FUSE_LINK => {
                Err(Errno::PERM)
            }
            abi::FUSE_UNLINK | abi::FUSE_RENAME | abi::FUSE_RENAME2 => Err(Errno::PERM),
            _ => Err(Errno::NOSYS),
        }
    }

    fn is_read_only(&self, namespace: &NamespaceInfo) -> bool {
        self.settings.read_only || namespace.read_only
    }

    fn attributes(&self, inode: Inode) -> Result<Attr, Errno> {
        let (atime, atimensec) = seconds_and_nanos(self.mounted_at);
        let modified_at = |time| {
            let (mtime, mtimensec) = seconds_and_nanos(time);
            let (ino, Settings { uid, gid, .. }) = (inode.0, self.settings);
            let times = Attr { atime, atimensec, mtime, mtimensec, ..Attr::default() };
            Attr { ino, uid, gid, ctime: mtime, ctimensec: mtimensec, ..times }
        };
        if inode.0 == FUSE_ROOT_ID {
            let mode = libc::S_IFDIR | 0o555;
            return Ok(Attr {
                mode,
                nlink: 2,
                blksize: STATFS_BYTES,
                ..modified_at(self.mounted_at)
            });
        }
        let namespace = self.inodes.info(inode).ok_or(Errno::NOENT)?;
        let forbidden = if self.is_read_only(&namespace) { 0o222 } else { 0 };
        Ok(Attr {
            size: namespace.size_bytes,
            blocks: namespace.size_bytes / 512,
            mode: libc::S_IFREG | u32::from(self.settings.mode & !forbidden),
            nlink: 1,
            blksize: PREFERRED_IO_BYTES,
            ..modified_at(self.inodes.file(inode).ok_or(Errno::NOENT)?.modified())
        })
    }

    /// Another host or process may have written at any time, without notice. So a lookup sets the
    /// file's modification time to now. An `fstat` on an open file leaves that time alone.
    fn lookup(&self, name: &[u8]) -> Result<EntryOut, Errno> {
        let name = CStr::from_bytes_until_nul(name).ok().and_then(|name| name.to_str().ok());
        let inode = name.and_then(|name| self.inodes.lookup(name)).ok_or(Errno::NOENT)?;
        self.inodes.file(inode).ok_or(Errno::NOENT)?.touch();
        Ok(EntryOut { nodeid: inode.0, attr: self.attributes(inode)?, ..Default::default() })
    }

    /// Changes nothing. Times are accepted and ignored, since a namespace has none.
    fn setattr(&self, inode: Inode, wanted: SetattrIn) -> Result<Attr, Errno> {
        let (current, asks_for) = (self.attributes(inode)?, |field| wanted.valid & field != 0);
        if asks_for(abi::FATTR_SIZE) && wanted.size != current.size {
            let name = self.inodes.file(inode).map(|file| file.name.clone()).unwrap_or_default();
            tracing::warn!(
                "{name}: refused to change the size from {} to {} bytes, since a namespace's size \
                 is set on the target. Write without truncating, as `dd conv=notrunc` does",
                current.size,
                wanted.size
            );
            Err(Errno::PERM)
        } else if asks_for(abi::FATTR_MODE) && (wanted.mode ^ current.mode) & 0o7777 != 0
            || asks_for(abi::FATTR_UID) && wanted.uid != current.uid
            || asks_for(abi::FATTR_GID) && wanted.gid != current.gid
        {
            tracing::warn!(
                "refused to change ownership or mode. Mount with --uid, --gid or --mode"
            );
            Err(Errno::PERM)
        } else {
            Ok(current)
        }
    }

    /// A file's offset in the folder is its inode number, so a listing that is read in parts stays
    /// right while other files come and go.
    fn readdir(&self, TransferIn { offset: after, size, .. }: TransferIn) -> Vec<u8> {
        let dots = [(1, "."), (2, "..")];
        let dots = dots.map(|(off, name)| (FUSE_ROOT_ID, off, libc::DT_DIR, name.to_owned()));
        let files =
            self.inodes.list(after).map(|(Inode(ino), name)| (ino, ino, libc::DT_REG, name));
        let mut listing = Vec::new();
        for (ino, off, kind, name) in dots.into_iter().chain(files).filter(|it| it.1 > after) {
            let end = listing.len() + size_of::<Dirent>() + name.len().next_multiple_of(8);
            if end > size as usize {
                break;
            }
            let entry = Dirent { ino, off, namelen: name.len() as u32, kind: kind.into() };
            listing.extend([entry.as_bytes(), name.as_bytes()].concat());
            listing.resize(end, 0);
        }
        listing
    }

    fn statfs(&self) -> Kstatfs {
        let infos = self.inodes.list(0).filter_map(|(inode, _)| self.inodes.info(inode));
        let sizes = Vec::from_iter(infos.map(|info| info.size_bytes / u64::from(STATFS_BYTES)));
        Kstatfs {
            blocks: sizes.iter().copied().fold(0, u64::saturating_add),
            files: sizes.len() as u64,
            bsize: STATFS_BYTES,
            frsize: STATFS_BYTES,
            namelen: 255,
            ..Default::default()
        }
    }

    fn open(&self, inode: Inode, OpenIn { flags, .. }: OpenIn) -> Result<OpenOut, Errno> {
        let namespace = self.inodes.info(inode).ok_or(Errno::NOENT)?;
        let is_writable = flags as i32 & libc::O_ACCMODE != libc::O_RDONLY;
        if is_writable && self.is_read_only(&namespace) {
            return Err(Errno::ROFS);
        } else if !self.inodes.open(inode) {
            return Err(Errno::NOENT);
        }
        if is_writable {
            self.inodes.file(inode).inspect(|file| file.page_cache.open_writable());
        }
        let mut open_flags = 0;
        if !self.settings.cache {
            open_flags = abi::FOPEN_DIRECT_IO | abi::FOPEN_PARALLEL_DIRECT_WRITES;
            let flushes =
                |it: &File| frontend::flushes_each_write(frontend::subsystem_of(&it.namespace));
            let is_durable =
                !namespace.write_cache || self.inodes.file(inode).is_some_and(|it| flushes(&it));
            // Without NOFLUSH, `close` waits for every write to the file, and no signal ends that.
            if !is_writable || is_durable {
                open_flags |= abi::FOPEN_NOFLUSH;
            }
        }
        Ok(OpenOut { fh: if is_writable { WRITABLE } else { 0 }, open_flags, padding: 0 })
    }

    fn release(&self, inode: Inode, ReleaseIn { fh, .. }: ReleaseIn) -> Vec<u8> {
        // A mapping may have written after the close, or the target gained a cache after the open.
        if let Some(file) = self.inodes.file(inode).filter(|_| fh == WRITABLE) {
            file.page_cache.release_writable();
            if file.is_dirty() {
                file.start_flush();
            }
        }
        self.inodes.release(inode);
        Vec::new()
    }
}
