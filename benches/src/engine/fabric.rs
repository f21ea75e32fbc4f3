//! The engine for namespaces: the initiator's polled queues.

use std::{mem, thread};

use anyhow::Result;
use farblock::polled::{self, Queue, Subsystem};
use farblock_fabric::Timestamp;

use super::{Done, Engine, Failure, Operation};

struct Namespace {
    queue: Queue,
    nsid: u32,
    in_flight: usize,
}

/// Each namespace has its own queue and buffer pool.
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
