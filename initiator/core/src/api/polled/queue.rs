//! One thread's queue.

use std::fmt;
use std::os::fd::OwnedFd;
use std::task::Waker;
use std::time::Duration;

use farblock_fabric::fork::ProcessBound;
use farblock_fabric::io::Io;
use farblock_fabric::{CHUNK_BYTES, Pool, PoolSize, Purpose, Reactor, Timestamp};
use farblock_nvme::Nsid;

use super::Subsystem;
use crate::io::{
    BlockIo, Buffer, Completed, Engine, IoKind, MAX_OPERATIONS, MAX_PIECES, Operation,
};
use crate::types::{Error, Result};

/// One thread's way to a [`Subsystem`], with an I/O queue on each path.
///
/// Nothing is sent or received except in [`Queue::poll`], [`Queue::wait`] and [`Queue::arm`].
/// Dropping it waits until no target can reach the memory of its operations. In a forked child,
/// every operation ends in [`Error::Forked`].
pub struct Queue {
    pub(crate) engine: ProcessBound<Engine<Reactor>>,
    pub(crate) subsystem: Subsystem,
}

impl Queue {
    /// How many operations may be under way at once.
    pub const CAPACITY: usize = MAX_OPERATIONS;

    /// How many pieces of [`Memory`](crate::Memory) one operation may have.
    pub const MAX_PIECES: usize = MAX_PIECES;

    /// A page-aligned buffer of `bytes` bytes, with unspecified contents. `None` while the pool
    /// has no room: see [`Options::buffer_memory`](crate::Options::buffer_memory). Under a low
    /// memlock limit, RDMA may leave it as little as 1 MiB.
    ///
    /// When the pool has to grow, this waits until the RDMA device has registered the new memory.
    pub fn buffer(&mut self, bytes: usize) -> Option<Buffer> {
        if self.engine.is_inherited() {
            return unpooled_buffer(bytes);
        }
        self.engine.io.allocate_waiting(Purpose::Transfer, bytes).map(Buffer)
    }

    /// Queues an operation. It ends in one [`Completed`] with this `token`, even if it is invalid.
    #[inline(always)]
    pub fn submit(&mut self, nsid: u32, operation: Operation, token: u64) {
        // Reads and writes each get a copy of the code, without the branches of other operations.
        match operation {
            Operation::Read { offset, buffer } if self.can_use(&buffer) => {
                let read = BlockIo::transfer(IoKind::Read, offset, buffer);
                self.engine.start(Nsid(nsid), read, token);
            }
            Operation::Write { offset, buffer, durable } if self.can_use(&buffer) => {
                let write = BlockIo::transfer(IoKind::Write { durable }, offset, buffer);
                self.engine.start(Nsid(nsid), write, token);
            }
            other => self.submit_other(nsid, other, token),
        }
    }

    #[inline(always)]
    fn can_use(&self, buffer: &Buffer) -> bool {
        !self.engine.is_inherited() && self.engine.io.owns(&buffer.0)
    }

    #[inline(never)]
    fn submit_other(&mut self, nsid: u32, operation: Operation, token: u64) {
        let (operation, memory) = operation.into_parts();
        let error = match &operation.buffer {
            _ if self.engine.is_inherited() => Error::Forked,
            Some(buffer) if !self.can_use(buffer) => {
                Error::Unsupported("the buffer is another queue's. Use this queue's own".into())
            }
            _ => return self.engine.start_with_memory(Nsid(nsid), (operation, memory), token),
        };
        self.engine.report(token, (Err(error), operation.buffer.map(|it| it.0), memory));
    }

    /// Sends what it can, and receives a batch of what has come, without waiting.
    pub fn poll(&mut self) {
        if self.is_own() {
            self.engine.poll(Timestamp::default());
        }
    }

    /// Sends and receives until a completion is ready, the [waker](Queue::waker) is used, or
    /// `limit` has passed. It may also return early. It spins briefly before it sleeps.
    pub fn wait(&mut self, limit: Option<Duration>) {
        let deadline = deadline_after(limit);
        while self.is_own() && !self.engine.wait_once(deadline) {}
    }

    /// A descriptor for `epoll`, `poll` or another ring. After [`Queue::arm`], it becomes readable
    /// when the queue has something to do. Never read from it.
    ///
    /// # Errors
    /// [`Error::System`] if the process is out of descriptors, and [`Error::Forked`].
    pub fn descriptor(&mut self) -> Result<OwnedFd> {
        self.subsystem.own_session()?;
        let descriptor = self.engine.io.ring().alarm().and_then(OwnedFd::try_clone);
        descriptor.map_err(|error| Error::System(format!("cannot make a descriptor: {error}")))
    }

    /// Sends and receives as [`Queue::poll`] does, and then has the [descriptor](Queue::descriptor)
    /// become readable when [`Queue::wait`] would go on: at once, if a completion is ready.
    ///
    /// Call it last before each wait for the descriptor. That wait needs no timeout.
    pub fn arm(&mut self) {
        if self.is_own() {
            self.engine.io.ring().clear_alarm();
            let until = self.prepare_to_sleep(None);
            self.engine.io.ring().set_alarm(until);
        }
    }

    /// Polls once. Where [`Queue::wait`] would sleep, it says until when the caller may wait for the
    /// reactor's notifier instead.
    pub(crate) fn prepare_to_sleep(&mut self, limit: Option<Duration>) -> Timestamp {
        self.engine.io.defer_sleep();
        self.engine.wait_once(deadline_after(limit));
        self.engine.io.take_deferred_sleep()
    }

    /// False in a forked child, where it fails the operations that the parent had under way.
    #[inline]
    fn is_own(&mut self) -> bool {
        if self.engine.is_inherited() {
            self.engine.fail_inherited();
        }
        !self.engine.is_inherited()
    }

    /// The next operation that is over.
    #[inline(always)]
    pub fn completion(&mut self) -> Option<Completed> {
        self.engine.completion()
    }

    /// Lets any thread end the current [`Queue::wait`], or else the next.
    pub fn waker(&self) -> Waker {
        self.engine.io.waker()
    }
}

fn deadline_after(limit: Option<Duration>) -> Timestamp {
    limit.map_or(Timestamp::NEVER, |limit| Timestamp::now() + limit)
}

/// For a forked child, which must get as far as the error of its operation.
#[cold]
fn unpooled_buffer(bytes: usize) -> Option<Buffer> {
    let transfer_bytes = bytes.max(1).checked_next_multiple_of(CHUNK_BYTES)?;
    let mut pool = Pool::new(PoolSize { transfer_bytes, capsule_bytes: 0 }).ok()?;
    while pool.grow(Purpose::Transfer).is_some() {}
    pool.take(Purpose::Transfer, bytes).map(Buffer)
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.subsystem).finish()
    }
}
