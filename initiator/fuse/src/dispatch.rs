//! Turns a FUSE read, write or flush into a job for the initiator, and its outcome into the reply.

use std::sync::{Arc, OnceLock};

use farblock_core::frontend::Request;
use fuser::{Errno, INodeNo, LockOwner, Notifier, ReplyEmpty};

use crate::inodes::InodeTable;
use crate::pending::{PendingRequests, Responder};

/// Who has made a request.
#[derive(Clone, Copy)]
pub enum Origin {
    /// A thread. A write also has the owner of its table of descriptors, if the kernel gives that.
    Thread(u32, Option<LockOwner>),
    /// A thread whose read fills the page cache.
    PageCache(u32),
    /// The kernel, writing back a mapped page.
    Writeback,
}

pub struct Dispatcher {
    pub inodes: Arc<InodeTable>,
    pub pending: Arc<PendingRequests>,
    /// Set before the first request arrives.
    pub notifier: Arc<OnceLock<Notifier>>,
}

impl Dispatcher {
    pub fn flush(&self, thread: u32, inode: INodeNo, reply: ReplyEmpty) {
        let (origin, responder) = (Origin::Thread(thread, None), Responder::Empty(reply));
        self.submit(origin, (inode, 0), responder, |_| Ok(Some(Request::flush())));
    }

    /// Submits the request that `build` makes, given how many bytes the file has from `offset` on.
    /// If it makes none, the reply is sent at once.
    pub fn submit(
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
                invalidator.invalidate(bytes);
            }
            pending.complete(key, outcome);
        });
    }
}
