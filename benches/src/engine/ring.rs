//! The engine for local files: io_uring.

use std::sync::Arc;

use anyhow::Result;
use farblock_backend::{Backend, ChannelId, Channels, DiskCompletion, DiskOperation, DiskRequest};
use farblock_fabric::io::Io;
use farblock_fabric::{Buf, PoolSize, Purpose, Reactor, Role, Timestamp};

use super::{Done, Engine, Failure, Operation, memory_for};
use crate::job::Job;

/// It batches, waits and allocates as fio does, since each of those changes the result.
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
