//! One thread's queue, its buffers, and what goes in and comes out.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::task::Waker;
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_fabric::{Buf, Reactor, Timestamp};

use super::Subsystem;
use crate::engine::Engine;
use crate::reservation::Action;
use crate::{Command, Error};

/// Memory from a [`Queue`], for use with that queue alone. Dropping it gives it back.
#[derive(Debug)]
pub struct Buffer(pub(crate) Buf);

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// What to do to a namespace. Offsets and lengths are in bytes, and must be whole blocks.
///
/// Operations that are under way at the same time take effect in any order.
#[derive(Debug)]
#[non_exhaustive]
pub enum Operation {
    /// Fill a buffer.
    Read {
        /// Where from.
        offset: u64,
        /// The destination.
        buffer: Buffer,
    },
    /// Write a buffer.
    Write {
        /// Where to.
        offset: u64,
        /// The source.
        buffer: Buffer,
        /// Complete only once the data is on stable media.
        durable: bool,
    },
    /// Put every write that has completed on stable media. It ends in [`Error::WritesLost`] if the
    /// target may have lost one.
    Flush,
    /// Say that a range is no longer needed. Its contents become unspecified.
    Discard {
        /// Where.
        offset: u64,
        /// How much.
        length: u64,
    },
    /// Make a range read as zeroes.
    WriteZeroes {
        /// Where.
        offset: u64,
        /// How much.
        length: u64,
        /// Let the target free its space.
        deallocate: bool,
    },
    /// Write blocks only if they hold what is expected, with no other host's write in between.
    ///
    /// It covers at most [`max_compare_and_write_bytes`][most], and never takes effect twice. It
    /// may end in [`Error::Miscompare`] or [`Error::OutcomeUnknown`].
    ///
    /// [most]: crate::NamespaceInfo::max_compare_and_write_bytes
    CompareAndWrite {
        /// Where.
        offset: u64,
        /// Its first half is what must be there, and its second half is what is written.
        buffer: Buffer,
        /// Complete only once the data is on stable media.
        durable: bool,
    },
    /// Have the target copy ranges of the namespace, one after the other, to one place in it.
    Copy {
        /// Where from. None may overlap the destination.
        sources: Vec<Range<u64>>,
        /// Where to.
        offset: u64,
        /// Complete only once the copy is on stable media.
        durable: bool,
    },
    /// Have the target check that a range can be read.
    Verify {
        /// Where.
        offset: u64,
        /// How much.
        length: u64,
    },
    /// Change the namespace's reservations.
    Reserve(Action),
    /// Fill a buffer for [`Report::decode`](crate::reservation::Report::decode).
    ReportReservations {
        /// The destination: 64 bytes, and 64 more for each registrant.
        buffer: Buffer,
    },
    /// Any I/O command. It is neither split nor sent twice.
    Raw {
        /// Its opcode and dwords. The queue fills in the rest.
        command: Command,
        /// Its data, which is sent or filled as the opcode says.
        buffer: Option<Buffer>,
    },
}

/// An operation that is over. Nothing touches its buffer any more.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completed {
    /// What it was submitted with.
    pub token: u64,
    /// How it ended. The number is the result of a raw command.
    pub result: Result<u64, Error>,
    /// Its buffer, if it had one.
    pub buffer: Option<Buffer>,
}

/// One thread's way to a [`Subsystem`], with an I/O queue on each path.
///
/// Nothing is sent or received except in [`Queue::poll`] and [`Queue::wait`].
pub struct Queue {
    pub(crate) engine: Engine<Reactor>,
    subsystem: Subsystem,
}

impl Queue {
    /// How many operations may be under way at once.
    pub const CAPACITY: usize = 4096;

    pub(super) fn new(engine: Engine<Reactor>, subsystem: Subsystem) -> Self {
        Self { engine, subsystem }
    }

    /// Makes its writes end as [`Options::write_cache`](crate::Options::write_cache) says.
    pub(crate) fn confirming(mut self) -> Self {
        self.engine.confirm_writes();
        self
    }

    /// A page-aligned buffer of `bytes` bytes, with unspecified contents. `None` while the pool
    /// has no room: see [`Options::buffer_memory`](crate::Options::buffer_memory). Under a low
    /// memlock limit, RDMA may leave it as little as 1 MiB.
    pub fn buffer(&mut self, bytes: usize) -> Option<Buffer> {
        self.engine.buffer(bytes)
    }

    /// Queues an operation. It ends in one [`Completed`] with this `token`, even if it is invalid.
    pub fn submit(&mut self, nsid: u32, operation: Operation, token: u64) {
        let foreign = match &operation {
            Operation::Read { buffer, .. }
            | Operation::Write { buffer, .. }
            | Operation::CompareAndWrite { buffer, .. }
            | Operation::ReportReservations { buffer }
            | Operation::Raw { buffer: Some(buffer), .. } => !self.engine.io.owns(&buffer.0),
            _ => false,
        };
        if foreign {
            let error =
                Error::Unsupported("the buffer is another queue's. Use this queue's own".into());
            return self.engine.reject(operation, token, error);
        }
        self.engine.submit(nsid, operation, token);
    }

    /// Sends no more of an operation. It ends in `error` once no command of it is in flight.
    pub(crate) fn cancel(&mut self, token: u64, error: &Error) {
        self.engine.cancel(token, error);
    }

    /// Sends and receives what it can without waiting.
    pub fn poll(&mut self) {
        self.engine.turn(Timestamp::default());
    }

    /// Sends and receives until a completion is ready, the [waker](Queue::waker) is used, or
    /// `limit` has passed. It may also return early. It spins briefly before it sleeps.
    pub fn wait(&mut self, limit: Option<Duration>) {
        self.engine.wait(limit.map_or(Timestamp::NEVER, |limit| Timestamp::now() + limit));
    }

    /// The next operation that is over.
    pub fn completion(&mut self) -> Option<Completed> {
        self.engine.completion()
    }

    /// Lets any thread end the current [`Queue::wait`], or else the next.
    pub fn waker(&self) -> Waker {
        self.engine.io.waker()
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.subsystem).finish()
    }
}
