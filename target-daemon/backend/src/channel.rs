//! One worker's I/O to one backend.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::task::Waker;

use farblock_fabric::{BlockingPool, Buf, ForeignCqe, Ring, Timestamp};
use rustix::io::Errno;

/// The result of an operation that missed its deadline. No storage gives this error.
pub const TOO_LATE: Errno = Errno::KEYEXPIRED;
/// The result of an operation that did not start, since another target may have the storage.
pub const LEASE_LAPSED: Errno = Errno::KEYREJECTED;
/// The same for an operation that had started, and may have been carried out.
pub const LEASE_LOST: Errno = Errno::KEYREVOKED;

/// What to do to the storage. Offsets and lengths are in bytes, and whole blocks.
#[derive(Debug)]
pub enum DiskOperation {
    Read {
        offset: u64,
        /// The destination, within one chunk.
        buffer: Buf,
    },
    Write {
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
        offset: u64,
        length: u64,
        /// Free its space if possible.
        deallocate: bool,
    },
    /// Free a range's space if possible. Its contents become unspecified.
    Discard { offset: u64, length: u64 },
}

#[derive(Debug)]
pub struct DiskRequest {
    pub operation: DiskOperation,
    pub token: u64,
    /// No change of blocks goes to the storage after this. The operation then ends in
    /// [`TOO_LATE`], and part of it may have been done. A channel that does all of an operation
    /// within [`Channel::submit`] leaves that check to the caller.
    pub deadline: Timestamp,
}

#[derive(Debug)]
pub struct DiskCompletion {
    pub token: u64,
    pub result: DiskResult,
    /// Its buffer, which the storage no longer uses.
    pub buffer: Option<Buf>,
}

pub type DiskResult = Result<(), Errno>;
pub type Completions = VecDeque<DiskCompletion>;

/// One worker's I/O to one backend. Operations run in any order, none blocks the worker, and each
/// ends in exactly one [`DiskCompletion`].
///
/// A channel that cannot end an operation at once gives it a tag. It then waits for a ring entry
/// that carries [`CompletionPort::ring_token`], or for a thread that calls
/// [`CompletionPort::post`].
pub trait Channel {
    fn submit(&mut self, request: DiskRequest, completions: &mut Completions);

    /// Starts what is ready to start. This is called after any of the calls above or below, just
    /// before the ring's entries go to the kernel.
    fn start(&mut self, _ring: &mut Ring, _completions: &mut Completions) {}

    /// One of its ring entries has completed.
    fn ring_completed(&mut self, _cqe: ForeignCqe, _completions: &mut Completions) {}

    /// Another thread has posted a result.
    fn thread_completed(&mut self, tag: u32, result: DiskResult, completions: &mut Completions);

    fn is_idle(&self) -> bool;
}

/// A result from another thread, with the ring token of its operation.
pub(crate) type Posted = (u64, DiskResult);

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
    #[inline]
    pub fn ring_token(&self, tag: u32) -> u64 {
        u64::from(self.channel) << 32 | u64::from(tag)
    }

    /// Reports a result. The worker may not see it before [`CompletionPort::wake`].
    pub fn post(&self, tag: u32, result: DiskResult) {
        _ = self.sender.send((self.ring_token(tag), result));
    }

    /// Wakes the worker, for all that has been posted.
    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }
}

#[inline]
pub(crate) fn split_token(token: u64) -> (usize, u32) {
    ((token >> 32) as usize, token as u32)
}
