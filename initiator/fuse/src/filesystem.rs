//! The FUSE operations. A read, write or flush becomes a job for the initiator's workers.

use std::ffi::OsStr;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use farblock_core::frontend::{self, MAX_CHILD_IO_BYTES, Request};
use farblock_core::{Bytes, NamespaceInfo};
use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo,
    InitFlags, KernelConfig, LockOwner, Notifier, OpenAccMode, OpenFlags, Owner, RenameFlags,
    ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs,
    ReplyWrite, TimeOrNow, WriteFlags,
};
use rustix::process::{getgid, getuid};

use crate::file::File;
use crate::inodes::InodeTable;
use crate::pending::{PendingRequests, Responder};

/// The kernel caches no name or size, since the target may change them at any time.
const TTL: Duration = Duration::ZERO;

/// How many asynchronous requests the kernel may have outstanding.
const MAX_BACKGROUND: u16 = 512;

/// The block size that `statfs` reports. A loop device discards in multiples of it.
const STATFS_BYTES: u32 = 4096;

/// The block size that `stat` reports. Tools such as `cmp` read in this size, without readahead.
const PREFERRED_IO_BYTES: u32 = 128 << 10;

/// The handle of a file that is open for writing. All others have 0.
const WRITABLE: FileHandle = FileHandle(1);

/// The flags that say how the files appear.
#[derive(Clone, Copy, clap::Args)]
pub struct Settings {
    /// Refuse writes
    #[arg(long)]
    pub(crate) read_only: bool,
    /// The files' owner [default: you]
    #[arg(long, default_value_t = getuid().as_raw(), hide_default_value = true)]
    uid: u32,
    /// The files' group [default: yours]
    #[arg(long, default_value_t = getgid().as_raw(), hide_default_value = true)]
    gid: u32,
    /// The files' permissions, in octal
    #[arg(long, default_value = "600", value_parser = mode)]
    mode: u16,
    /// Let other users in, as far as the permissions allow
    #[arg(long)]
    pub(crate) allow_other: bool,
    /// Let the kernel cache reads and map the files. Other hosts' writes may then go unseen
    #[arg(long)]
    cache: bool,
}

fn mode(text: &str) -> Result<u16, &'static str> {
    let mode = u16::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o777);
    mode.ok_or("give three octal digits, as in 640")
}

/// Who has made a request.
enum Origin {
    /// A thread. A write also has the owner of its table of descriptors, if the kernel gives that.
    Thread(u32, Option<LockOwner>),
    /// A thread whose read fills the page cache.
    PageCache(u32),
    /// The kernel, writing back a mapped page.
    Writeback,
}

pub struct Filesystem {
    pub inodes: Arc<InodeTable>,
    pub pending: Arc<PendingRequests>,
    /// Set before the first request arrives.
    pub notifier: Arc<OnceLock<Notifier>>,
    pub settings: Settings,
    pub mounted_at: SystemTime,
}

impl Filesystem {
    fn is_read_only(&self, namespace: &NamespaceInfo) -> bool {
        self.settings.read_only || namespace.read_only
    }

    fn attributes(&self, ino: INodeNo) -> Result<FileAttr, Errno> {
        let folder = FileAttr {
            ino,
            size: 0,
            blocks: 0,
            atime: self.mounted_at,
            mtime: self.mounted_at,
            ctime: self.mounted_at,
            crtime: self.mounted_at,
            kind: FileType::Directory,
            perm: 0o555,
            nlink: 2,
            uid: self.settings.uid,
            gid: self.settings.gid,
            rdev: 0,
            blksize: STATFS_BYTES,
            flags: 0,
        };
        if ino == INodeNo::ROOT {
            return Ok(folder);
        }
        let namespace = self.inodes.info(ino).ok_or(Errno::ENOENT)?;
        let forbidden = if self.is_read_only(&namespace) { 0o222 } else { 0 };
        let modified = self.inodes.file(ino).ok_or(Errno::ENOENT)?.modified();
        Ok(FileAttr {
            mtime: modified,
            ctime: modified,
            size: namespace.size_bytes,
            blocks: namespace.size_bytes / 512,
            kind: FileType::RegularFile,
            perm: self.settings.mode & !forbidden,
            nlink: 1,
            blksize: PREFERRED_IO_BYTES,
            ..folder
        })
    }

    fn submit_flush(&self, thread: u32, inode: INodeNo, reply: ReplyEmpty) {
        let (origin, responder) = (Origin::Thread(thread, None), Responder::Empty(reply));
        self.submit(origin, (inode, 0), responder, |_| Ok(Some(Request::flush())));
    }

    /// Submits the request that `build` makes, given how many bytes the file has from `offset` on.
    /// If it makes none, the reply is sent at once.
    fn submit(
        &self,
        origin: Origin,
        (inode, offset): (INodeNo, u64),
        mut responder: Responder,
        build: impl FnOnce(u64) -> Result<Option<Request>, Errno>,
    ) {
        let Some(file) = self.inodes.file(inode) else { return responder.send(Err(Errno::EIO)) };
        let info = file.namespace.info().map_err(|error| file.report(&error));
        let request = match info.and_then(|info| build(info.size_bytes.saturating_sub(offset))) {
            Ok(Some(request)) => request,
            ended => return responder.send(ended.map(|_| Default::default())),
        };
        let bytes = request.bytes();
        if let Responder::Written(_, length) = &mut responder {
            *length = (bytes.end - bytes.start) as u32;
        }
        let (thread, owner, notifier) = match origin {
            Origin::Thread(thread, owner) => (Some(thread), owner, None),
            Origin::PageCache(thread) => (Some(thread), None, self.notifier.get()),
            Origin::Writeback => (None, None, None),
        };
        let invalidator = match notifier.map(|notifier| file.invalidator(notifier)).transpose() {
            Ok(invalidator) => invalidator,
            Err(errno) => return responder.send(Err(errno)),
        };
        let written = request.is_write().then(|| file.clone());
        let Some((key, id)) = self.pending.insert(thread, responder, written.clone()) else {
            return;
        };
        let pending = self.pending.clone();
        file.submit(request, Some(id), move |outcome| {
            if let Some(file) = written {
                file.add_writer(owner);
            }
            if let Some(invalidator) = invalidator {
                // The pages are locked until the reply, which wakes that thread with the reader.
                _ = invalidator.send(bytes);
            }
            pending.complete(key, outcome);
        });
    }
}

/// Defines operations that fail with EPERM.
macro_rules! refuse {
    ($($name:ident($($argument:ty),*) -> $reply:ty;)*) => {$(
        fn $name(&self, _: &fuser::Request, $(_: $argument,)* reply: $reply) {
            reply.error(Errno::EPERM);
        }
    )*};
}

impl fuser::Filesystem for Filesystem {
    fn init(&mut self, _: &fuser::Request, config: &mut KernelConfig) -> io::Result<()> {
        // ATOMIC_O_TRUNC is left out, so that an open with O_TRUNC comes to `setattr` and fails.
        let flags = InitFlags::FUSE_ASYNC_DIO | InitFlags::FUSE_PARALLEL_DIROPS;
        let accepted = config.add_capabilities(flags & config.capabilities()).is_ok()
            && config.set_max_write(MAX_CHILD_IO_BYTES as u32).is_ok()
            && config.set_max_background(MAX_BACKGROUND).is_ok();
        accepted.then_some(()).ok_or_else(|| io::Error::other("FUSE refused the mount's limits"))
    }

    /// Another host or process may have written at any time, without notice. So a lookup sets the
    /// file's modification time to now. An `fstat` on an open file leaves that time alone.
    fn lookup(&self, _: &fuser::Request, _parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let inode = name.to_str().and_then(|name| self.inodes.lookup(name)).ok_or(Errno::ENOENT);
        if let Some(file) = inode.ok().and_then(|inode| self.inodes.file(inode)) {
            file.touch();
        }
        match inode.and_then(|inode| self.attributes(inode)) {
            Ok(attributes) => reply.entry(&TTL, &attributes, Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn getattr(&self, _: &fuser::Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(inode) {
            Ok(attributes) => reply.attr(&TTL, &attributes),
            Err(errno) => reply.error(errno),
        }
    }

    /// Changes nothing. Times are accepted and ignored, since a namespace has none.
    fn setattr(
        &self,
        _: &fuser::Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _accessed: Option<TimeOrNow>,
        _modified: Option<TimeOrNow>,
        _changed: Option<SystemTime>,
        _: Option<FileHandle>,
        _created: Option<SystemTime>,
        _status_changed: Option<SystemTime>,
        _backed_up: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let current = match self.attributes(inode) {
            Ok(attributes) => attributes,
            Err(errno) => return reply.error(errno),
        };
        if let Some(size) = size.filter(|&size| size != current.size) {
            let name = self.inodes.file(inode).map(|file| file.name.clone()).unwrap_or_default();
            tracing::warn!(
                "{name}: refused to change the size from {} to {size} bytes, since a namespace's \
                 size is set on the target. Write without truncating, as `dd conv=notrunc` does",
                current.size
            );
            reply.error(Errno::EPERM);
        } else if mode.is_some_and(|mode| mode & 0o7777 != u32::from(current.perm))
            || uid.is_some_and(|uid| uid != current.uid)
            || gid.is_some_and(|gid| gid != current.gid)
        {
            tracing::warn!(
                "refused to change ownership or mode. Mount with --uid, --gid or --mode"
            );
            reply.error(Errno::EPERM);
        } else {
            reply.attr(&TTL, &current);
        }
    }

    /// A file's offset in the folder is its inode number, so a listing that is read in parts stays
    /// right while other files come and go.
    fn readdir(
        &self,
        _: &fuser::Request,
        folder: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        let dots =
            [(1, "."), (2, "..")].map(|(at, name)| (folder, at, FileType::Directory, name.into()));
        let files = self.inodes.list().map(|(ino, name)| (ino, ino.0, FileType::RegularFile, name));
        for (inode, offset, kind, name) in dots.into_iter().chain(files) {
            if offset > after && reply.add(inode, offset, kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn statfs(&self, _: &fuser::Request, _: INodeNo, reply: ReplyStatfs) {
        let infos = self.inodes.list().filter_map(|(inode, _)| self.inodes.info(inode));
        let blocks = Vec::from_iter(infos.map(|info| info.size_bytes / u64::from(STATFS_BYTES)));
        let total = blocks.iter().copied().fold(0, u64::saturating_add);
        reply.statfs(total, 0, 0, blocks.len() as u64, 0, STATFS_BYTES, 255, STATFS_BYTES);
    }

    fn open(&self, _: &fuser::Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let Some(namespace) = self.inodes.info(ino) else { return reply.error(Errno::ENOENT) };
        let is_writable = flags.acc_mode() != OpenAccMode::O_RDONLY;
        if is_writable && self.is_read_only(&namespace) {
            return reply.error(Errno::EROFS);
        }
        if !self.inodes.open(ino) {
            return reply.error(Errno::ENOENT);
        }
        let mut flags = FopenFlags::empty();
        if !self.settings.cache {
            flags = FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES;
            let flushes =
                |it: &File| frontend::flushes_each_write(frontend::subsystem_of(&it.namespace));
            let is_durable =
                !namespace.write_cache || self.inodes.file(ino).is_some_and(|it| flushes(&it));
            // Without NOFLUSH, `close` waits for every write to the file, and no signal ends that.
            flags.set(FopenFlags::FOPEN_NOFLUSH, !is_writable || is_durable);
        }
        reply.opened(if is_writable { WRITABLE } else { FileHandle(0) }, flags);
    }

    /// Called at each `close`, which returns its error. Only a process that has written flushes: a
    /// child closes an inherited descriptor at `exec`, and must not wait for the target.
    fn flush(
        &self,
        caller: &fuser::Request,
        inode: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        if handle == WRITABLE && self.inodes.file(inode).is_some_and(|it| it.is_dirty_for(owner)) {
            self.submit_flush(caller.pid(), inode, reply);
        } else {
            reply.ok();
        }
    }

    fn release(
        &self,
        _: &fuser::Request,
        inode: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        // A mapping may have written after the close, or the target gained a cache after the open.
        let file = self.inodes.file(inode).filter(|file| handle == WRITABLE && file.is_dirty());
        file.into_iter().for_each(File::start_flush);
        self.inodes.release(inode);
        reply.ok();
    }

    fn read(
        &self,
        caller: &fuser::Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // Only a direct read has an owner.
        let origin = match owner {
            None if !self.settings.cache => Origin::PageCache(caller.pid()),
            _ => Origin::Thread(caller.pid(), None),
        };
        self.submit(origin, (inode, offset), Responder::Data(reply), |left| {
            let length = left.min(length.into()) as usize;
            Ok((length > 0).then_some(Request::read(offset, length)))
        });
    }

    /// As on a block device, a write is cut short at the end, and fails beyond it.
    fn write(
        &self,
        caller: &fuser::Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        kind: WriteFlags,
        flags: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let is_cached = kind.contains(WriteFlags::FUSE_WRITE_CACHE);
        let origin =
            if is_cached { Origin::Writeback } else { Origin::Thread(caller.pid(), owner) };
        self.submit(origin, (inode, offset), Responder::Written(reply, 0), |left| {
            if left == 0 {
                return Err(Errno::ENOSPC);
            }
            let data = Bytes::copy_from_slice(&data[..left.min(data.len() as u64) as usize]);
            // O_SYNC includes this bit. The kernel sends no fsync after a direct write.
            Ok(Some(Request::write(offset, data, flags.0 & libc::O_DSYNC != 0)))
        });
    }

    fn fsync(&self, by: &fuser::Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.submit_flush(by.pid(), ino, reply);
    }

    /// A hole must read as zeroes, which a discard does not promise. So punching one writes zeroes.
    fn fallocate(
        &self,
        caller: &fuser::Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let origin = Origin::Thread(caller.pid(), None);
        self.submit(origin, (inode, offset), Responder::Empty(reply), |left| {
            if length > left && mode & libc::FALLOC_FL_KEEP_SIZE == 0 {
                return Err(Errno::ENOSPC);
            }
            let length = length.min(left);
            let deallocate = match mode & !libc::FALLOC_FL_KEEP_SIZE {
                0 => return Ok(None),
                libc::FALLOC_FL_PUNCH_HOLE => true,
                libc::FALLOC_FL_ZERO_RANGE => false,
                _ => return Err(Errno::EOPNOTSUPP),
            };
            Ok((length > 0).then_some(Request::write_zeroes(offset, length, deallocate)))
        });
    }

    // Namespaces are created and removed only on the target.
    refuse! {
        mknod(INodeNo, &OsStr, u32, u32, u32, Owner) -> ReplyEntry;
        mkdir(INodeNo, &OsStr, u32, u32, Owner) -> ReplyEntry;
        unlink(INodeNo, &OsStr) -> ReplyEmpty;
        rename(INodeNo, &OsStr, INodeNo, &OsStr, RenameFlags, Option<Owner>) -> ReplyEmpty;
    }
}
