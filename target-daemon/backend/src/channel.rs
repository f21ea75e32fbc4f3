//! One worker's I/O to one backend.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::task::Waker;

use farblock_fabric::{BlockingPool, Buf, ForeignCqe, Ring, Timestamp};
use rustix::io::Errno;

/// The result of an operation that missed its deadline. No storage gives this error.
pub const TOO_LATE: Errno = Errno::KEYEXPIRED;

/// What to do to the storage. Offsets and lengths are in bytes, and whole blocks.
#[derive(Debug)]
pub enum DiskOperation {
    /// Fill the buffer.
    Read {
        /// Where from.
        offset: u64,
        /// The destination, within one chunk.
        buffer: Buf,
    },
    /// Write the buffer.
    Write {
        /// Where to.
        offset: u64,
        /// The source, within one chunk.
        buffer: Buf,
        /// End only once the data is on stable media.
        durable: bool,
    },
    /// Put everything that has completed on stable media.
    Flush,
    /// Make a range read as zeroes.
    Zero {
        /// Where.
        offset: u64,
        /// How much.
        length: u64,
        /// Free its space if possible.
        deallocate: bool,
    },
    /// Free a range's space if possible. Its contents become unspecified.
    Discard {
        /// Where.
        offset: u64,
        /// How much.
        length: u64,
    },
}

/// An operation, as a worker submits it.
#[derive(Debug)]
pub struct DiskRequest {
    /// What to do.
    pub operation: DiskOperation,
    /// The caller's number for it.
    pub token: u64,
    /// No change of blocks goes to the storage after this. The operation then ends in
    /// [`TOO_LATE`], and part of it may have been done.
    pub deadline: Timestamp,
}

/// An operation that has ended.
#[derive(Debug)]
pub struct DiskCompletion {
    /// The token of its request.
    pub token: u64,
    /// Whether all of it was done.
    pub result: Result<(), Errno>,
    /// Its buffer, which the storage no longer uses.
    pub buffer: Option<Buf>,
}

/// The completions that a worker has yet to take.
pub type Completions = VecDeque<DiskCompletion>;

/// One worker's I/O to one backend. Operations run in any order, none blocks the worker, and each
/// ends in exactly one [`DiskCompletion`].
///
/// A channel that cannot end an operation at once gives it a tag. It then waits for a ring entry
/// that carries [`CompletionPort::ring_token`], or for a thread that calls
/// [`CompletionPort::post`].
pub trait Channel {
    /// Takes an operation.
    fn submit(&mut self, request: DiskRequest, completions: &mut Completions);

    /// Starts what is ready to start. This is called after any of the calls above or below, just
    /// before the ring's entries go to the kernel.
    fn start(&mut self, _ring: &mut Ring, _completions: &mut Completions) {}

    /// One of its ring entries has completed.
    fn ring_completed(&mut self, _cqe: ForeignCqe, _completions: &mut Completions) {}

    /// Another thread has posted a result.
    fn thread_completed(
        &mut self,
        tag: u32,
        result: Result<(), Errno>,
        completions: &mut Completions,
    );

    /// Whether all of its operations have ended.
    fn is_idle(&self) -> bool;
}

/// A result from another thread, with the ring token of its operation.
pub(crate) type Posted = (u64, Result<(), Errno>);

/// The way back to one channel, from the ring or from any thread.
#[derive(Clone)]
pub struct CompletionPort {
    pub(crate) channel: u32,
    pub(crate) max_transfers: usize,
    /// The worker's threads for steps that block.
    pub(crate) threads: BlockingPool,
    pub(crate) sender: Sender<Posted>,
    pub(crate) waker: Waker,
}

impl CompletionPort {
    /// The token for a ring entry of the operation with this tag.
    pub fn ring_token(&self, tag: u32) -> u64 {
        u64::from(self.channel) << 32 | u64::from(tag)
    }

    /// Reports a result. The worker may not see it before [`CompletionPort::wake`].
    pub fn post(&self, tag: u32, result: Result<(), Errno>) {
        _ = self.sender.send((self.ring_token(tag), result));
    }

    /// Wakes the worker, for all that has been posted.
    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }
}

/// The channel and the tag in a ring token.
pub(crate) fn split_token(token: u64) -> (usize, u32) {
    ((token >> 32) as usize, token as u32)
}
