//! The I/O engines: the initiator's polled queue for namespaces, and io_uring for local files.

mod fabric;
mod page_cache;
mod ring;

use std::fmt::Display;
use std::ops::DerefMut;

use anyhow::{Context, Result, anyhow};
use farblock_fabric::{CHUNK_BYTES, Timestamp};

pub use self::fabric::Fabric;
pub use self::page_cache::PageCache;
pub use self::ring::Ring;
use crate::job::Job;

pub const NO_MEMORY: &str =
    "there is no buffer memory for iodepth times bs. Lower them, or for RDMA raise `ulimit -l`";

/// A pool size that always has room for a job's buffers, however their sizes are mixed.
pub fn memory_for(job: &Job) -> usize {
    job.iodepth * (job.largest_buffer() as usize).next_power_of_two().max(4096) + 2 * CHUNK_BYTES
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
    /// For `verify_dump`: a block's offset, what it held, and what it should have.
    pub dump: Option<(u64, [Vec<u8>; 2])>,
}

impl Failure {
    #[cold]
    pub fn new(code: i32, text: impl Display) -> Box<Self> {
        Box::new(Self { code, text: text.to_string(), file: None, dump: None })
    }

    #[cold]
    pub fn of_file(file: usize, code: i32, text: impl Display) -> Box<Self> {
        Box::new(Self { code, text: text.to_string(), file: Some(file), dump: None })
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

    /// Completes what is left once a job has no more I/O.
    fn finish(&mut self) -> Result<(), Box<Failure>> {
        Ok(())
    }

    /// Does one operation synchronously. No other may be in flight.
    fn run_now(&mut self, file: usize, operation: Operation<Self::Buffer>) -> Done<Self::Buffer> {
        self.submit(file, operation, 0);
        loop {
            self.wait(Timestamp::NEVER);
            if let Some(done) = self.completion() {
                return done;
            }
        }
    }

    fn read_now(&mut self, file: usize, offset: u64, bytes: usize) -> Result<Vec<u8>> {
        let buffer = self.buffer(self.pool(file), bytes).context(NO_MEMORY)?;
        let Done { result, buffer, .. } = self.run_now(file, Operation::Read { offset, buffer });
        result.map_err(|failure| anyhow!(failure.text))?;
        Ok(buffer.expect("a read returns its buffer").to_vec())
    }
}
