//! One thread's queue.

use std::fmt;
use std::task::Waker;
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_fabric::{CHUNK_BYTES, Reactor, Timestamp, memlock};
use farblock_nvme::Nsid;

use super::subsystem::{Subsystem, reactor};
use crate::io::{BlockIo, Buffer, Completed, Engine, MAX_REQUESTS, Operation};
use crate::types::Error;

/// What a thread pins besides its transfers, with pages of 4 KiB: its capsules, its ring and its
/// queue pairs.
const PINNED_OVERHEAD_BYTES: usize = 512 << 10;

/// The transfers that each of `queues` may pin, with a queue pair on each of `paths`. The admin
/// thread has a chunk too.
fn pinned_share(limit: usize, queues: usize, paths: usize, page_bytes: usize) -> usize {
    let overhead = PINNED_OVERHEAD_BYTES + memlock::rounding_bytes(paths, page_bytes);
    let for_queues = limit.saturating_sub(CHUNK_BYTES + overhead);
    (for_queues / queues).saturating_sub(overhead).max(CHUNK_BYTES)
}

impl Subsystem {
    /// A queue for the calling thread. It connects to each path as it is polled.
    pub fn queue(&self) -> Result<Queue, Error> {
        let options = &self.session().params.options;
        let paths = self.session().addresses.len();
        // RDMA pins its buffers, so the queues that are expected share what may be pinned.
        let share = memlock::limit().map_or(usize::MAX, |limit| {
            pinned_share(limit as usize, options.queues, paths, rustix::param::page_size())
        });
        let reactor = reactor(options.buffer_memory, share)?;
        Ok(Queue { engine: Engine::new(reactor, self.session().clone()), subsystem: self.clone() })
    }

    /// A queue whose writes complete as [`Options::write_cache`](crate::Options::write_cache) says.
    pub(crate) fn confirming_queue(&self) -> Result<Queue, Error> {
        let mut queue = self.queue()?;
        queue.engine.confirm_writes();
        Ok(queue)
    }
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
    pub const CAPACITY: usize = MAX_REQUESTS;

    /// A page-aligned buffer of `bytes` bytes, with unspecified contents. `None` while the pool
    /// has no room: see [`Options::buffer_memory`](crate::Options::buffer_memory). Under a low
    /// memlock limit, RDMA may leave it as little as 1 MiB.
    pub fn buffer(&mut self, bytes: usize) -> Option<Buffer> {
        self.engine.buffer(bytes)
    }

    /// Queues an operation. It ends in one [`Completed`] with this `token`, even if it is invalid.
    pub fn submit(&mut self, nsid: u32, operation: Operation, token: u64) {
        let operation = BlockIo::from(operation);
        if operation.buffer.as_ref().is_some_and(|buffer| !self.engine.io.owns(&buffer.0)) {
            let error =
                Error::Unsupported("the buffer is another queue's. Use this queue's own".into());
            return self.engine.complete_unsent(operation, token, Err(error));
        }
        self.engine.start(Nsid(nsid), operation, token);
    }

    /// Sends and receives what it can without waiting.
    pub fn poll(&mut self) {
        self.engine.poll(Timestamp::default());
    }

    /// Sends and receives until a completion is ready, the [waker](Queue::waker) is used, or
    /// `limit` has passed. It may also return early. It spins briefly before it sleeps.
    pub fn wait(&mut self, limit: Option<Duration>) {
        let deadline = limit.map_or(Timestamp::NEVER, |limit| Timestamp::now() + limit);
        while !self.engine.wait_once(deadline) {}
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

#[test]
fn full_pools_leave_room_for_the_queue_pairs_with_any_pages() {
    use super::subsystem::CAPSULE_BYTES;

    for page in [4 << 10, 16 << 10, 64 << 10] {
        for (limit, queues, paths) in [(8 << 20, 1, 1), (8 << 20, 1, 4), (64 << 20, 4, 8)] {
            // Capsules to send and to receive, and a NIC's queues, at the default depth.
            let pair: usize =
                [8usize << 10, 8 << 10, 12 << 10].map(|it| it.next_multiple_of(page)).iter().sum();
            let pool = pinned_share(limit, queues, paths, page) / CHUNK_BYTES * CHUNK_BYTES;
            let pinned =
                queues * pool + CHUNK_BYTES + (queues + 1) * (CAPSULE_BYTES + paths * pair);
            assert!(pinned <= limit, "{pinned} bytes with {paths} paths and pages of {page}");
            assert!(pinned > limit / 2, "only {pinned} bytes of {limit} are used");
        }
    }
}
