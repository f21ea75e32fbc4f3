//! A namespace in this process's memory.

#[expect(unsafe_code)]
mod disk;
mod stripes;

use std::io;

use farblock_fabric::Ring;

pub use self::disk::MemoryDisk;
use crate::backend::{Abilities, Backend};
use crate::channel::{
    Channel, CompletionPort, Completions, DiskCompletion, DiskOperation, DiskRequest, DiskResult,
};
use crate::in_flight::{InFlight, Step};
use crate::queued::{Action, Driver, QueuedChannel};

/// A worker zeroes up to this much itself. More is given back to the kernel, on a thread.
const MAX_INLINE_ZEROES: u64 = 1 << 20;

impl Backend for MemoryDisk {
    fn abilities(&self) -> Abilities {
        let max_bytes = Some(self.capacity() as u64);
        Abilities { discards_to_zeroes: true, is_persistent: false, max_bytes }
    }

    fn open_channel(&self, port: CompletionPort) -> Box<dyn Channel> {
        Box::new(MemoryChannel {
            disk: self.clone(),
            releases: QueuedChannel::new(self.clone(), port),
        })
    }

    fn bytes(&self) -> io::Result<u64> {
        Ok(self.size() as u64)
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        self.set_size(bytes as usize)
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }
}

struct MemoryChannel {
    disk: MemoryDisk,
    releases: QueuedChannel<MemoryDisk>,
}

impl Channel for MemoryChannel {
    fn submit(&mut self, request: DiskRequest, completions: &mut Completions) {
        let buffer = match request.operation {
            DiskOperation::Read { offset, mut buffer } => {
                self.disk.read(offset as usize, &mut buffer);
                Some(buffer)
            }
            DiskOperation::Write { offset, buffer, .. } => {
                self.disk.write(offset as usize, &buffer);
                Some(buffer)
            }
            DiskOperation::Flush => None,
            DiskOperation::Zero { offset, length, .. }
            | DiskOperation::Discard { offset, length } => {
                if length > MAX_INLINE_ZEROES {
                    return self.releases.submit(request, completions);
                }
                self.disk.zero(offset as usize..(offset + length) as usize);
                None
            }
        };
        completions.push_back(DiskCompletion { token: request.token, result: Ok(()), buffer });
    }

    fn start(&mut self, ring: &mut Ring, completions: &mut Completions) {
        self.releases.start(ring, completions);
    }

    fn thread_completed(&mut self, tag: u32, result: DiskResult, completions: &mut Completions) {
        self.releases.thread_completed(tag, result, completions);
    }

    fn is_idle(&self) -> bool {
        self.releases.is_idle()
    }
}

impl Driver for MemoryDisk {
    const DISCARD: Step = Step::PunchHole { must_zero: false };

    fn action(
        &mut self,
        &mut InFlight { offset, length, .. }: &mut InFlight,
        _: &mut Ring,
    ) -> Action {
        let disk = self.clone();
        Action::Blocking(Box::new(move || {
            disk.release(offset as usize..(offset + length) as usize);
            Ok(())
        }))
    }
}
