//! The answers to the kernel's requests.

use std::ffi::OsStr;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo,
    InitFlags, KernelConfig, LockOwner, Notifier, OpenAccMode, OpenFlags, Owner, RenameFlags,
    ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs,
    ReplyWrite, TimeOrNow, WriteFlags,
};

use super::Settings;
use super::callers::{Answer, Callers};
use super::files::{File, Files};
use farblock_core::frontend::{self, MAX_CHILD_IO_BYTES, Request};
use farblock_core::{Bytes, NamespaceInfo};

/// The kernel keeps no name or size, since the target may change them at any time.
const TTL: Duration = Duration::ZERO;

/// How many asynchronous requests the kernel may have outstanding.
const BACKGROUND_REQUESTS: u16 = 512;

/// The block that `statfs` counts in. A loop device discards in multiples of it.
const STATFS_BYTES: u32 = 4096;

/// What `stat` suggests. Tools such as `cmp` read in this size, and nothing reads ahead for them.
const PREFERRED_IO_BYTES: u32 = 128 << 10;

/// The handle of a file that is open for writing. All others have 0.
const WRITABLE: FileHandle = FileHandle(1);

/// Who has made a request.
#[derive(Clone, Copy)]
enum Origin {
    Thread(u32),
    /// A thread that writes, and its table of descriptors if the kernel says which that is.
    Writer(u32, Option<LockOwner>),
    /// A thread, whose read is to fill the page cache.
    PageCache(u32),
    /// The kernel, which is writing a mapped page back.
    Kernel,
}

pub(super) struct Filesystem {
    files: Arc<Files>,
    callers: Arc<Callers>,
    settings: Settings,
    mounted_at: SystemTime,
    /// It is set before the first request.
    pub kernel: Arc<OnceLock<Notifier>>,
}

impl Filesystem {
    pub fn new(files: Arc<Files>, callers: Arc<Callers>, settings: Settings) -> Self {
        Self { files, callers, settings, mounted_at: SystemTime::now(), kernel: Arc::default() }
    }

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
        let namespace = self.files.info(ino).ok_or(Errno::ENOENT)?;
        let forbidden = if self.is_read_only(&namespace) { 0o222 } else { 0 };
        let modified = self.files.open(ino).ok_or(Errno::ENOENT)?.modified();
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

    /// Runs the request that `plan` makes from the bytes that the file has from `offset` on.
    fn start(
        &self,
        origin: Origin,
        (inode, offset): (INodeNo, u64),
        mut answer: Answer,
        plan: impl FnOnce(u64) -> Result<Option<Request>, Errno>,
    ) {
        let Some(file) = self.files.open(inode) else { return answer.send(Err(Errno::EIO)) };
        let namespace = file.namespace.info().map_err(|error| file.report(&error));
        let request = match namespace.and_then(|info| plan(info.size_bytes.saturating_sub(offset)))
        {
            Ok(Some(request)) => request,
            ended => return answer.send(ended.map(|_| Default::default())),
        };
        let bytes = request.bytes();
        if let Answer::Written(_, written) = &mut answer {
            *written = (bytes.end - bytes.start) as u32;
        }
        let (thread, kernel) = match origin {
            Origin::Thread(thread) | Origin::Writer(thread, _) => (Some(thread), None),
            Origin::PageCache(thread) => (Some(thread), self.kernel.get()),
            Origin::Kernel => (None, None),
        };
        let cached = match kernel.map(|kernel| file.invalidator(kernel)) {
            Some(Err(errno)) => return answer.send(Err(errno)),
            Some(Ok(invalidator)) if request.is_read() => Some((invalidator, bytes)),
            _ => None,
        };
        let changed = request.is_write().then(|| file.clone());
        if let Some((key, id)) = self.callers.admit(thread, answer, changed.clone()) {
            let callers = self.callers.clone();
            file.submit(request, Some(id), move |outcome| {
                if let Some(file) = changed {
                    file.add_writer(if let Origin::Writer(_, owner) = origin {
                        owner
                    } else {
                        None
                    });
                }
                if let Some((invalidator, bytes)) = cached {
                    invalidator.invalidate(bytes);
                }
                callers.answer(key, outcome);
            });
        }
    }
}

impl fuser::Filesystem for Filesystem {
    fn init(&mut self, _: &fuser::Request, config: &mut KernelConfig) -> io::Result<()> {
        // Without ATOMIC_O_TRUNC, an open with O_TRUNC comes to `setattr` and fails there.
        let wanted = InitFlags::FUSE_ASYNC_DIO | InitFlags::FUSE_PARALLEL_DIROPS;
        let accepted = config.add_capabilities(wanted & config.capabilities()).is_ok()
            && config.set_max_write(MAX_CHILD_IO_BYTES as u32).is_ok()
            && config.set_max_background(BACKGROUND_REQUESTS).is_ok();
        accepted.then_some(()).ok_or_else(|| io::Error::other("FUSE refused the mount's limits"))
    }

    /// Nothing says when another host or process has written, before the mount or since. So whoever
    /// comes by the name finds the file modified just now. An open file's times hold still meanwhile.
    fn lookup(&self, _: &fuser::Request, _parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let inode = name.to_str().and_then(|name| self.files.find(name)).ok_or(Errno::ENOENT);
        if let Some(file) = inode.ok().and_then(|inode| self.files.open(inode)) {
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
        let now = match self.attributes(inode) {
            Ok(attributes) => attributes,
            Err(errno) => return reply.error(errno),
        };
        if let Some(size) = size.filter(|&size| size != now.size) {
            let name = self.files.open(inode).map(|file| file.name.clone()).unwrap_or_default();
            tracing::warn!(
                "{name}: refused to change the size from {} to {size} bytes, since a namespace's \
                 size is set on the target. Write without truncating, as `dd conv=notrunc` does",
                now.size
            );
            reply.error(Errno::EPERM);
        } else if mode.is_some_and(|mode| mode & 0o7777 != u32::from(now.perm))
            || uid.is_some_and(|uid| uid != now.uid)
            || gid.is_some_and(|gid| gid != now.gid)
        {
            tracing::warn!(
                "refused to change ownership or mode. Mount with --uid, --gid or --mode"
            );
            reply.error(Errno::EPERM);
        } else {
            reply.attr(&TTL, &now);
        }
    }

    fn readdir(
        &self,
        _: &fuser::Request,
        folder: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        // A file's place is its inode, so a listing in parts is right even if others come and go.
        let dots =
            [(1, "."), (2, "..")].map(|(at, name)| (folder, at, FileType::Directory, name.into()));
        let files = self.files.list().map(|(ino, name)| (ino, ino.0, FileType::RegularFile, name));
        for (inode, place, kind, name) in dots.into_iter().chain(files) {
            if place > after && reply.add(inode, place, kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn statfs(&self, _: &fuser::Request, _: INodeNo, reply: ReplyStatfs) {
        let namespaces = self.files.list().filter_map(|(inode, _)| self.files.info(inode));
        let blocks =
            Vec::from_iter(namespaces.map(|info| info.size_bytes / u64::from(STATFS_BYTES)));
        let total = blocks.iter().copied().fold(0, u64::saturating_add);
        reply.statfs(total, 0, 0, blocks.len() as u64, 0, STATFS_BYTES, 255, STATFS_BYTES);
    }

    fn open(
        &self,
        _: &fuser::Request,
        inode: INodeNo,
        flags: OpenFlags,
        _: bool,
        reply: ReplyOpen,
    ) {
        let Some(namespace) = self.files.info(inode) else { return reply.error(Errno::ENOENT) };
        let is_writable = flags.acc_mode() != OpenAccMode::O_RDONLY;
        if is_writable && self.is_read_only(&namespace) {
            return reply.error(Errno::EROFS);
        }
        if !self.files.hold(inode) {
            return reply.error(Errno::ENOENT);
        }
        let mut flags = FopenFlags::empty();
        if !self.settings.cache {
            flags = FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES;
            // Without it, closing the file waits for every write to it, and no signal ends that.
            let is_durable = !namespace.write_cache
                || self.files.open(inode).is_some_and(|it| {
                    frontend::flushes_each_write(frontend::subsystem_of(&it.namespace))
                });
            flags.set(FopenFlags::FOPEN_NOFLUSH, !is_writable || is_durable);
        }
        reply.opened(if is_writable { WRITABLE } else { FileHandle(0) }, flags);
    }

    /// It comes at each `close`, which gives its error. A child that merely inherited the
    /// descriptor closes it too, at `exec`, and must not wait for the target.
    fn flush(
        &self,
        caller: &fuser::Request,
        inode: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        if handle != WRITABLE || self.files.open(inode).is_none_or(|file| !file.is_dirty_for(owner))
        {
            return reply.ok();
        }
        self.start(Origin::Thread(caller.pid()), (inode, 0), Answer::Empty(reply), |_| {
            Ok(Some(Request::flush()))
        });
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
        // A mapping may have written since the close, or the target have gained a cache since the open.
        let file = self.files.open(inode).filter(|file| handle == WRITABLE && file.is_dirty());
        file.into_iter().for_each(File::start_flush);
        self.files.release(inode);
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
            _ => Origin::Thread(caller.pid()),
        };
        self.start(origin, (inode, offset), Answer::Data(reply), |left| {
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
        let is_kernel = kind.contains(WriteFlags::FUSE_WRITE_CACHE);
        let origin = if is_kernel { Origin::Kernel } else { Origin::Writer(caller.pid(), owner) };
        self.start(origin, (inode, offset), Answer::Written(reply, 0), |left| {
            if left == 0 {
                return Err(Errno::ENOSPC);
            }
            let data = Bytes::copy_from_slice(&data[..left.min(data.len() as u64) as usize]);
            // O_SYNC includes this bit. The kernel sends no fsync after a direct write.
            Ok(Some(Request::write(offset, data, flags.0 & libc::O_DSYNC != 0)))
        });
    }

    fn fsync(
        &self,
        caller: &fuser::Request,
        inode: INodeNo,
        _: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.start(Origin::Thread(caller.pid()), (inode, 0), Answer::Empty(reply), |_| {
            Ok(Some(Request::flush()))
        });
    }

    /// A hole must read as zeroes, which a discard does not promise. So both kinds write zeroes.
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
        self.start(
            Origin::Writer(caller.pid(), None),
            (inode, offset),
            Answer::Empty(reply),
            |left| {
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
            },
        );
    }

    // Files come and go on the target alone.

    fn mknod(
        &self,
        _: &fuser::Request,
        _: INodeNo,
        _: &OsStr,
        _mode: u32,
        _umask: u32,
        _device: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        reply.error(Errno::EPERM);
    }

    fn mkdir(
        &self,
        _: &fuser::Request,
        _: INodeNo,
        _: &OsStr,
        _mode: u32,
        _umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        reply.error(Errno::EPERM);
    }

    fn unlink(&self, _: &fuser::Request, _: INodeNo, _: &OsStr, reply: ReplyEmpty) {
        reply.error(Errno::EPERM);
    }

    fn rename(
        &self,
        _: &fuser::Request,
        _: INodeNo,
        _: &OsStr,
        _: INodeNo,
        _: &OsStr,
        _: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        reply.error(Errno::EPERM);
    }
}
