//! The I/O engines: the initiator's polled queue for namespaces, and io_uring for local files.

use std::fmt::Display;
use std::ops::DerefMut;
use std::sync::Arc;
use std::{mem, thread};

use anyhow::{Context, Result, bail};
use farblock::polled::{self, Queue, Subsystem};
use farblock_backend::{Backend, ChannelId, Channels, DiskCompletion, DiskOperation, DiskRequest};
use farblock_fabric::io::Io;
use farblock_fabric::{Buf, CHUNK_BYTES, PoolSize, Purpose, Reactor, Role, Timestamp};

use crate::job::Job;

pub const NO_MEMORY: &str =
    "there is no buffer memory for iodepth times bs. Lower them, or for RDMA raise `ulimit -l`";

/// A pool size that always has room for a job's buffers, however their sizes are mixed.
pub fn memory_for(job: &Job) -> usize {
    job.iodepth * (job.largest_block() as usize).next_power_of_two().max(4096) + 2 * CHUNK_BYTES
}

pub enum Operation<B> {
    Read { offset: u64, buffer: B },
    Write { offset: u64, buffer: B, durable: bool },
    Trim { offset: u64, length: u64 },
    Flush,
}

#[derive(Clone, Debug)]
pub struct Failure {
    /// An `errno`, which is how fio reports it.
    pub code: i32,
    pub text: String,
    /// The index of the job's file that failed, if the failure concerns one.
    pub file: Option<usize>,
}

impl Failure {
    #[cold]
    pub fn new(code: i32, text: impl Display) -> Box<Self> {
        Box::new(Self { code, text: text.to_string(), file: None })
    }

    #[cold]
    pub fn of_file(file: usize, code: i32, text: impl Display) -> Box<Self> {
        Box::new(Self { code, text: text.to_string(), file: Some(file) })
    }
}

pub struct Done<B> {
    pub token: usize,
    pub result: Result<(), Box<Failure>>,
    pub buffer: Option<B>,
}

pub trait Engine {
    type Buffer: DerefMut<Target = [u8]>;

    /// The index of the buffer pool that a file uses.
    fn pool(&self, _file: usize) -> usize {
        0
    }

    fn buffer(&mut self, pool: usize, bytes: usize) -> Option<Self::Buffer>;

    fn submit(&mut self, file: usize, operation: Operation<Self::Buffer>, token: usize);

    /// Starts what was submitted, and waits for a completion, until `limit` at most. It may return
    /// without one.
    fn wait(&mut self, limit: Timestamp);

    fn completion(&mut self) -> Option<Done<Self::Buffer>>;

    /// Reads synchronously. No other I/O may be in flight.
    fn read_now(&mut self, file: usize, offset: u64, bytes: usize) -> Result<Vec<u8>> {
        let buffer = self.buffer(self.pool(file), bytes).context(NO_MEMORY)?;
        self.submit(file, Operation::Read { offset, buffer }, 0);
        loop {
            self.wait(Timestamp::NEVER);
            match self.completion() {
                Some(Done { result: Err(failure), .. }) => bail!(failure.text),
                Some(done) => return Ok(done.buffer.expect("a read returns its buffer").to_vec()),
                None => {}
            }
        }
    }
}

struct Namespace {
    queue: Queue,
    nsid: u32,
    in_flight: usize,
}

/// The engine for namespaces. Each has its own queue and buffer pool.
pub struct Fabric {
    namespaces: Vec<Namespace>,
    /// An I/O has completed since the queues were last polled.
    has_completed: bool,
}

impl Fabric {
    pub fn new<'a>(namespaces: impl IntoIterator<Item = (&'a Subsystem, u32)>) -> Result<Self> {
        let open = |(subsystem, nsid): (&Subsystem, u32)| {
            Ok(Namespace { queue: subsystem.queue()?, nsid, in_flight: 0 })
        };
        let namespaces = namespaces.into_iter().map(open).collect::<Result<_>>()?;
        Ok(Self { namespaces, has_completed: true })
    }
}

impl Engine for Fabric {
    type Buffer = polled::Buffer;

    fn pool(&self, file: usize) -> usize {
        file
    }

    fn buffer(&mut self, pool: usize, bytes: usize) -> Option<Self::Buffer> {
        self.namespaces[pool].queue.buffer(bytes)
    }

    #[inline(always)]
    fn submit(&mut self, file: usize, operation: Operation<Self::Buffer>, token: usize) {
        use polled::Operation::*;
        let operation = match operation {
            Operation::Read { offset, buffer } => Read { offset, buffer },
            Operation::Write { offset, buffer, durable } => Write { offset, buffer, durable },
            Operation::Trim { offset, length } => Discard { offset, length },
            Operation::Flush => Flush,
        };
        let Namespace { queue, nsid, in_flight } = &mut self.namespaces[file];
        queue.submit(*nsid, operation, token as u64);
        *in_flight += 1;
    }

    fn wait(&mut self, limit: Timestamp) {
        let mut busy = self.namespaces.iter_mut().filter(|it| it.in_flight > 0);
        let span = || (limit != Timestamp::NEVER).then(|| limit.since(Timestamp::now()));
        match (busy.next(), busy.next()) {
            (None, _) => self.namespaces[0].queue.wait(span()),
            (Some(only), None) => only.queue.wait(span()),
            // A thread can sleep on only one queue, and that would add to the others' latency.
            (Some(first), Some(second)) => {
                if !mem::take(&mut self.has_completed) {
                    thread::yield_now();
                }
                [first, second].into_iter().chain(busy).for_each(|it| it.queue.poll());
            }
        }
    }

    #[inline(always)]
    fn completion(&mut self) -> Option<Done<Self::Buffer>> {
        for namespace in &mut self.namespaces {
            if let Some(done) = namespace.queue.completion() {
                (namespace.in_flight, self.has_completed) = (namespace.in_flight - 1, true);
                let result = done.result.map(drop).map_err(|error| Failure::new(libc::EIO, error));
                return Some(Done { token: done.token as usize, result, buffer: done.buffer });
            }
        }
        None
    }
}

/// The engine for local files. It batches, waits and allocates as fio does, since each of those
/// changes the result.
pub struct Ring {
    reactor: Reactor,
    channels: Channels,
    disks: Vec<ChannelId>,
    batch: usize,
    unsubmitted: usize,
}

impl Ring {
    pub fn new(backends: &[Arc<dyn Backend>], job: &Job) -> Result<Self> {
        let size = PoolSize { transfer_bytes: memory_for(job), capsule_bytes: 0 };
        let mut reactor = Reactor::new(Role::Target, size, size)?.without_spinning();
        if !job.fixedbufs {
            reactor = reactor.with_plain_memory();
        }
        let mut channels = Channels::new(reactor.waker(), usize::MAX);
        let disks = backends.iter().map(|backend| channels.open(&**backend)).collect();
        Ok(Self { channels, disks, reactor, batch: job.iodepth_batch, unsubmitted: 0 })
    }
}

impl Engine for Ring {
    type Buffer = Buf;

    fn buffer(&mut self, _pool: usize, bytes: usize) -> Option<Buf> {
        self.reactor.allocate(Purpose::Transfer, bytes)
    }

    #[inline(always)]
    fn submit(&mut self, file: usize, operation: Operation<Buf>, token: usize) {
        use DiskOperation::*;
        let operation = match operation {
            Operation::Read { offset, buffer } => Read { offset, buffer },
            Operation::Write { offset, buffer, durable } => Write { offset, buffer, durable },
            Operation::Trim { offset, length } => Discard { offset, length },
            Operation::Flush => Flush,
        };
        let request = DiskRequest { operation, token: token as u64, deadline: Timestamp::NEVER };
        self.channels.submit(self.disks[file], request);
        self.unsubmitted += 1;
        if self.unsubmitted == self.batch {
            self.wait(Timestamp::default());
        }
    }

    fn wait(&mut self, limit: Timestamp) {
        self.unsubmitted = 0;
        self.channels.poll(&mut self.reactor, limit);
        while self.reactor.event().is_some() {}
    }

    #[inline(always)]
    fn completion(&mut self) -> Option<Done<Buf>> {
        let DiskCompletion { token, result, buffer } = self.channels.completion()?;
        let result = result.map_err(|error| Failure::new(error.raw_os_error(), error));
        Some(Done { token: token as usize, result, buffer })
    }
}
