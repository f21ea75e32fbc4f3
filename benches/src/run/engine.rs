//! The two ways to a medium: the initiator's polled queue, and io_uring.

use std::ops::DerefMut;

use anyhow::{Context, Result, bail};
use farblock::polled::{self, Queue, Subsystem};
use farblock_fabric::io::{DiskId, DiskOperation, Disks, Event, Io};
use farblock_fabric::{Buf, CHUNK_BYTES, Medium, Moment, PoolSize, Purpose, Reactor, Role};

use super::Failure;
use crate::job::Job;

pub const NO_MEMORY: &str =
    "there is no buffer memory for iodepth times bs. Lower them, or for RDMA raise `ulimit -l`";

/// A pool that always has room for a job's buffers, however their sizes are mixed.
pub fn memory_for(job: &Job) -> usize {
    job.iodepth * (job.largest_block() as usize).next_power_of_two().max(4096) + 2 * CHUNK_BYTES
}

pub enum Operation<B> {
    Read { offset: u64, buffer: B },
    Write { offset: u64, buffer: B, durable: bool },
    Trim { offset: u64, length: u64 },
    Flush,
}

pub struct Done<B> {
    pub token: usize,
    pub result: Result<(), Box<Failure>>,
    pub buffer: Option<B>,
}

pub trait Engine {
    type Buffer: DerefMut<Target = [u8]>;

    fn buffer(&mut self, bytes: usize) -> Option<Self::Buffer>;

    fn submit(&mut self, operation: Operation<Self::Buffer>, token: usize);

    /// Starts what was submitted, and waits for a completion, until `limit` at most.
    fn wait(&mut self, limit: Moment);

    fn completion(&mut self) -> Option<Done<Self::Buffer>>;

    /// Reads while nothing else is under way.
    fn read_now(&mut self, offset: u64, bytes: usize) -> Result<Vec<u8>> {
        let buffer = self.buffer(bytes).context(NO_MEMORY)?;
        self.submit(Operation::Read { offset, buffer }, 0);
        loop {
            self.wait(Moment::NEVER);
            match self.completion() {
                Some(Done { result: Err(failure), .. }) => bail!(failure.text),
                Some(done) => return Ok(done.buffer.expect("a read returns its buffer").to_vec()),
                None => {}
            }
        }
    }
}

pub struct Fabric {
    queue: Queue,
    nsid: u32,
}

impl Fabric {
    pub fn new(subsystem: &Subsystem, nsid: u32) -> Result<Self> {
        Ok(Self { queue: subsystem.queue()?, nsid })
    }
}

impl Engine for Fabric {
    type Buffer = polled::Buffer;

    fn buffer(&mut self, bytes: usize) -> Option<Self::Buffer> {
        self.queue.buffer(bytes)
    }

    fn submit(&mut self, operation: Operation<Self::Buffer>, token: usize) {
        use polled::Operation::*;
        let operation = match operation {
            Operation::Read { offset, buffer } => Read { offset, buffer },
            Operation::Write { offset, buffer, durable } => Write { offset, buffer, durable },
            Operation::Trim { offset, length } => Discard { offset, length },
            Operation::Flush => Flush,
        };
        self.queue.submit(self.nsid, operation, token as u64);
    }

    fn wait(&mut self, limit: Moment) {
        self.queue.wait((limit != Moment::NEVER).then(|| limit.since(Moment::now())));
    }

    fn completion(&mut self) -> Option<Done<Self::Buffer>> {
        let done = self.queue.completion()?;
        let result = done.result.map(drop).map_err(|error| Failure::new(libc::EIO, error));
        Some(Done { token: done.token as usize, result, buffer: done.buffer })
    }
}

/// It submits and waits as fio does, with the same kind of memory: all three change the result.
pub struct Ring {
    reactor: Reactor,
    disk: DiskId,
    batch: usize,
    unsubmitted: usize,
}

impl Ring {
    pub fn new(medium: &Medium, job: &Job) -> Result<Self> {
        let size = PoolSize { transfer_bytes: memory_for(job), capsule_bytes: 0 };
        let mut reactor = Reactor::new(Role::Target, size, size)?.without_spinning();
        if !job.fixedbufs {
            reactor = reactor.with_plain_memory();
        }
        Ok(Self { disk: reactor.attach(medium), reactor, batch: job.iodepth_batch, unsubmitted: 0 })
    }
}

impl Engine for Ring {
    type Buffer = Buf;

    fn buffer(&mut self, bytes: usize) -> Option<Buf> {
        self.reactor.allocate(Purpose::Transfer, bytes)
    }

    fn submit(&mut self, operation: Operation<Buf>, token: usize) {
        use DiskOperation::*;
        let operation = match operation {
            Operation::Read { offset, buffer } => Read { offset, buffer },
            Operation::Write { offset, buffer, durable } => Write { offset, buffer, durable },
            Operation::Trim { offset, length } => Discard { offset, length },
            Operation::Flush => Flush,
        };
        self.reactor.start(self.disk, operation, token as u64);
        self.unsubmitted += 1;
        if self.unsubmitted == self.batch {
            self.wait(Moment::default());
        }
    }

    fn wait(&mut self, limit: Moment) {
        self.unsubmitted = 0;
        self.reactor.turn(limit);
    }

    fn completion(&mut self) -> Option<Done<Buf>> {
        loop {
            if let Event::Disk { token, result, buffer } = self.reactor.event()? {
                let result = result.map_err(|error| Failure::new(error.raw_os_error(), error));
                return Some(Done { token: token as usize, result, buffer });
            }
        }
    }
}
