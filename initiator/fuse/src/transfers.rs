//! The FUSE operations that need the target. Each becomes a job for a worker, which replies.

use std::sync::Arc;

use farblock_core::Bytes;
use farblock_core::frontend::{self, Reply, Request};
use rustix::io::Errno;

use crate::abi::{self, FallocateIn, FlushIn, InHeader, TransferIn};
use crate::file::File;
use crate::filesystem::{Filesystem, WRITABLE, arguments};
use crate::inodes::Inode;
use crate::pending::Responder;
use crate::writeback::check_writable;

/// Who has made a request.
enum Origin {
    /// A thread. A write also has the owner of its table of descriptors, if the kernel gives that.
    Thread(Option<u64>),
    /// A thread whose read fills the page cache.
    PageCache,
    /// The kernel, writing back a mapped page under `--cache`.
    Writeback,
}

/// A request of the kernel's. An operation that gives `Ok` has seen to its reply.
pub struct Transfer<'a> {
    pub filesystem: &'a Filesystem,
    /// The index of the worker that runs it.
    pub worker: usize,
    pub header: &'a InHeader,
}

impl Transfer<'_> {
    pub fn read(self, body: &[u8]) -> Result<(), Errno> {
        let (read @ TransferIn { offset, size, flags, .. }, _) = arguments(body)?;
        let build = |left: u64| {
            let length = left.min(size.into()) as usize;
            Ok((length > 0).then_some(Request::read(offset, length)))
        };
        if read.owner().is_some() || self.filesystem.settings.cache {
            return self.submit(Origin::Thread(None), offset, build);
        }
        // A program that never calls msync would not learn of a writeback that fails.
        let is_writable = flags as i32 & libc::O_ACCMODE != libc::O_RDONLY;
        if is_writable && self.filesystem.device.has_shared_mappings {
            let file = self.file().ok_or(Errno::IO)?;
            check_writable(&file.namespace).map_err(|error| file.report(&error))?;
        }
        self.submit(Origin::PageCache, offset, build)
    }

    /// As on a block device, a write is cut short at the end, and fails beyond it.
    pub fn write(self, body: &[u8]) -> Result<(), Errno> {
        let (write @ TransferIn { offset, flags, .. }, data) = arguments(body)?;
        let is_cached = write.transfer_flags & abi::FUSE_WRITE_CACHE != 0;
        if is_cached && !self.filesystem.settings.cache {
            return self.write_back(offset, data);
        }
        let origin = if is_cached { Origin::Writeback } else { Origin::Thread(write.owner()) };
        self.submit(origin, offset, |left| {
            if left == 0 {
                return Err(Errno::NOSPC);
            }
            let data = Bytes::copy_from_slice(&data[..left.min(data.len() as u64) as usize]);
            // O_SYNC includes this bit. The kernel sends no fsync after a direct write.
            Ok(Some(Request::write(offset, data, flags as i32 & libc::O_DSYNC != 0)))
        })
    }

    fn write_back(self, offset: u64, data: &[u8]) -> Result<(), Errno> {
        let (file, pending) = (self.file().ok_or(Errno::IO)?, self.filesystem.pending.clone());
        let (key, _) = pending.insert(None, self.responder(Some(data.len() as u32)), None)?;
        file.write_back((offset, data.into()), move |outcome| pending.complete(key, outcome));
        Ok(())
    }

    pub fn flush(self) -> Result<(), Errno> {
        self.submit(Origin::Thread(None), 0, |_| Ok(Some(Request::flush())))
    }

    /// Comes at each `close`, which returns its error. Only a process that has written flushes: a
    /// child closes an inherited descriptor at `exec`, and must not wait for the target.
    pub fn close(self, body: &[u8]) -> Result<(), Errno> {
        let (FlushIn { fh, lock_owner, .. }, _) = arguments(body)?;
        if fh == WRITABLE && self.file().is_some_and(|file| file.is_dirty_for(lock_owner)) {
            return self.flush();
        }
        self.responder(None).send(Ok(Reply::default()));
        Ok(())
    }

    /// A hole must read as zeroes, which a discard does not promise. So punching one writes zeroes.
    pub fn fallocate(self, body: &[u8]) -> Result<(), Errno> {
        let (FallocateIn { offset, length, mode, .. }, _) = arguments(body)?;
        self.submit(Origin::Thread(None), offset, |left| {
            if length > left && mode & libc::FALLOC_FL_KEEP_SIZE == 0 {
                return Err(Errno::NOSPC);
            }
            let length = length.min(left);
            let deallocate = match mode & !libc::FALLOC_FL_KEEP_SIZE {
                0 => return Ok(None),
                libc::FALLOC_FL_PUNCH_HOLE => true,
                libc::FALLOC_FL_ZERO_RANGE => false,
                _ => return Err(Errno::OPNOTSUPP),
            };
            Ok((length > 0).then_some(Request::write_zeroes(offset, length, deallocate)))
        })
    }

    fn file(&self) -> Option<Arc<File>> {
        self.filesystem.inodes.file(Inode(self.header.nodeid))
    }

    fn responder(&self, written: Option<u32>) -> Responder {
        Responder { device: self.filesystem.device.clone(), unique: self.header.unique, written }
    }

    /// Submits the request that `build` makes, given how many bytes the file has from `offset` on.
    /// If it makes none, the reply is sent at once.
    fn submit(
        self,
        origin: Origin,
        offset: u64,
        build: impl FnOnce(u64) -> Result<Option<Request>, Errno>,
    ) -> Result<(), Errno> {
        let Filesystem { device, pending, .. } = self.filesystem;
        let file = self.file().ok_or(Errno::IO)?;
        let info = file.namespace.info().map_err(|error| file.report(&error))?;
        let Some(request) = build(info.size_bytes.saturating_sub(offset))? else {
            self.responder(None).send(Ok(Reply::default()));
            return Ok(());
        };
        let (bytes, caller) = (request.bytes(), Some(self.header.pid));
        let (thread, owner, invalidator) = match origin {
            Origin::Thread(owner) => (caller, owner, None),
            Origin::PageCache => {
                let invalidator = file.page_cache.invalidator(device);
                (caller, None, Some((file.clone(), invalidator.map_err(|it| file.report(&it))?)))
            }
            Origin::Writeback => (None, None, None),
        };
        let is_write = self.header.opcode == abi::FUSE_WRITE;
        let responder = self.responder(is_write.then_some((bytes.end - bytes.start) as u32));
        let written = request.is_write().then(|| file.clone());
        let (key, id) = pending.insert(thread, responder, written.clone())?;
        let must_wait = invalidator.is_some() && file.page_cache.is_behind();
        let (request, requests) = ((request, self.worker), pending.clone());
        let done = move |outcome: Result<Reply<'_>, Errno>| {
            if let Some(file) = written {
                file.add_writer(owner);
            }
            if let (Some((file, invalidator)), Ok(reply)) = (invalidator, &outcome) {
                // The pages are locked until the reply, which wakes that thread with the reader.
                _ = invalidator.send(file.page_cache.fill(bytes, &reply.data));
            }
            requests.complete(key, outcome);
        };
        if must_wait {
            let started = frontend::spawn("farblock-pages", move || {
                file.page_cache.wait_for_invalidation();
                file.submit(request, Some(id), done);
            });
            started.unwrap_or_else(|_| pending.complete(key, Err(Errno::NOMEM)));
        } else {
            file.submit(request, Some(id), done);
        }
        Ok(())
    }
}
