//! Drives with a volatile cache. Operations run in any order, a few blocks at a time.

use std::ops::Range;
use std::time::Duration;

use farblock_backend::{DiskCompletion, DiskOperation, DiskRequest, Errno};
use farblock_fabric::Timestamp;
use farblock_fabric::io::Event;

use super::backend::Reply;
use super::{ThreadId, World};

/// The bytes in a block.
pub const BLOCK: usize = 512;

/// What a block holds.
pub type Sector = [u8; BLOCK];

/// One block of a write has reached a drive's cache.
pub struct Landing {
    /// Where.
    pub block: usize,
    /// What.
    pub data: Sector,
}

#[derive(Clone, Copy)]
struct Version {
    data: Sector,
    /// How many landings on its block it comes after, or is.
    number: usize,
}

#[derive(Clone, Copy)]
struct Block {
    cached: Version,
    stable: Version,
    landings: usize,
    /// A write that has ended is not stable yet.
    is_owed: bool,
    /// A flush has failed, and no later one will write it.
    is_forgotten: bool,
}

impl Block {
    fn settle(&mut self) {
        (self.stable, self.is_owed, self.is_forgotten) = (self.cached, false, false);
    }
}

/// One drive.
pub struct Drive {
    blocks: Vec<Block>,
    /// Of 256 operations, how many fail.
    pub failing: u8,
    /// Of 256 operations, how many are slow, and how slow at most.
    pub slow: (u8, Duration),
    /// A failed flush drops what it was to write, as Linux's page cache does.
    pub forgets: bool,
    /// If it is set, all that has landed since it was last emptied.
    pub landings: Option<Vec<Landing>>,
    /// When the next operation can start, and the time between two starts.
    next_start: Timestamp,
    interval: Duration,
    /// The time from an operation's start to its end.
    service_time: Duration,
}

impl Drive {
    /// So many blocks of zeroes.
    pub fn new(blocks: usize) -> Self {
        Self::holding(&vec![0; blocks * BLOCK])
    }

    /// These bytes.
    pub fn holding(bytes: &[u8]) -> Self {
        let blocks = bytes.as_chunks().0.iter().map(|&data| {
            let first = Version { data, number: 0 };
            Block { cached: first, stable: first, landings: 0, is_owed: false, is_forgotten: false }
        });
        Self {
            blocks: blocks.collect(),
            failing: 0,
            slow: (0, Duration::ZERO),
            forgets: false,
            landings: None,
            next_start: Timestamp::default(),
            interval: Duration::ZERO,
            service_time: Duration::ZERO,
        }
    }

    /// Makes it a pipeline that takes `service_time` for each operation and is full with `depth` of
    /// them. The rest wait.
    pub fn with_pipeline(self, depth: u32, service_time: Duration) -> Self {
        Self { interval: service_time / depth, service_time, ..self }
    }

    /// Queues an operation for the pipeline, and says when it is done.
    fn schedule(&mut self, now: Timestamp) -> Timestamp {
        let start = now.max(self.next_start);
        self.next_start = start + self.interval;
        start + self.service_time
    }

    /// Flushes it, and gives its bytes.
    pub fn sync_and_read(&mut self) -> Vec<u8> {
        self.blocks.iter_mut().for_each(Block::settle);
        Vec::from_iter(self.blocks.iter().map(|block| block.cached.data)).into_flattened()
    }

    /// For each block, which of the landings on it is there now, counting from 1.
    pub fn versions(&self) -> impl Iterator<Item = usize> {
        self.blocks.iter().map(|block| block.cached.number)
    }

    fn land(&mut self, block: usize, data: Sector) {
        let it = &mut self.blocks[block];
        it.landings += 1;
        (it.cached, it.is_forgotten) = (Version { data, number: it.landings }, false);
        self.landings.iter_mut().for_each(|landings| landings.push(Landing { block, data }));
    }
}

pub(super) struct Operation {
    pub not_before: Timestamp,
    thread: ThreadId,
    reply: Reply,
    token: u64,
    drive: usize,
    what: DiskOperation,
    blocks: Range<usize>,
    /// The first of them that is left to do.
    next: usize,
    /// For a flush: the blocks whose writes had ended when it began.
    owed: Vec<usize>,
    fails: bool,
}

impl World {
    /// Whether any disk operation is under way.
    pub fn disks_are_busy(&self) -> bool {
        !self.operations.is_empty()
    }

    /// The drives lose power: their operations end, and each cached block may be lost.
    pub fn lose_power(&mut self) {
        self.operations.clear();
        for block in self.drives.iter_mut().flat_map(|drive| &mut drive.blocks) {
            if block.cached.number != block.stable.number && self.rng.u8(..4) > 0 {
                block.cached = block.stable;
            }
            block.settle();
        }
    }

    pub(super) fn advance_operation(&mut self, index: usize) {
        let count = self.portion(self.operations[index].blocks.end - self.operations[index].next);
        let operation = &mut self.operations[index];
        if count == 0 || operation.fails && self.rng.bool() {
            return self.end_operation(index);
        }
        let drive = &mut self.drives[operation.drive];
        operation.next += count;
        for block in operation.next - count..operation.next {
            let within = (block - operation.blocks.start) * BLOCK;
            match &mut operation.what {
                DiskOperation::Read { buffer, .. } => {
                    buffer[within..][..BLOCK].copy_from_slice(&drive.blocks[block].cached.data);
                }
                DiskOperation::Write { buffer, .. } => {
                    drive.land(block, buffer[within..][..BLOCK].try_into().unwrap())
                }
                _ => drive.land(block, [0; BLOCK]),
            }
        }
    }

    fn end_operation(&mut self, index: usize) {
        let Operation { thread, reply, token, drive, what, blocks, owed, fails, .. } =
            self.operations.remove(index);
        let Drive { blocks: all, forgets, .. } = &mut self.drives[drive];
        for block in owed {
            match &mut all[block] {
                block if fails => block.is_forgotten |= *forgets,
                block if !block.is_forgotten => block.settle(),
                _ => {}
            }
        }
        match what {
            DiskOperation::Read { .. } => {}
            DiskOperation::Write { durable: true, .. } if !fails => {
                all[blocks].iter_mut().for_each(Block::settle)
            }
            _ => all[blocks].iter_mut().for_each(|block| block.is_owed = true),
        }
        let buffer = match what {
            DiskOperation::Read { buffer, .. } | DiskOperation::Write { buffer, .. } => {
                Some(buffer)
            }
            _ => None,
        };
        buffer.iter().for_each(|buffer| self.touch("disk", buffer));
        let result = if fails { Err(Errno::IO) } else { Ok(()) };
        if self.threads[thread.0].alive {
            reply.send(DiskCompletion { token, result, buffer });
            // A wake-up would also make the worker retry what waits, and so hide a missing one.
            self.deliver(thread, Event::Freed);
        }
    }
}

impl World {
    pub(super) fn start_operation(
        &mut self,
        thread: ThreadId,
        index: usize,
        request: DiskRequest,
        reply: Reply,
    ) {
        let DiskRequest { operation: what, token, .. } = request;
        let World { drives, operations, rng, now, .. } = self;
        let drive = &mut drives[index];
        let done_at = drive.schedule(*now);
        let (offset, length) = match &what {
            DiskOperation::Read { offset, buffer }
            | DiskOperation::Write { offset, buffer, .. } => (*offset as usize, buffer.len()),
            DiskOperation::Zero { offset, length, .. }
            | DiskOperation::Discard { offset, length } => (*offset as usize, *length as usize),
            DiskOperation::Flush => (0, 0),
        };
        let mut owed = Vec::new();
        if let DiskOperation::Flush = what {
            owed.extend((0..drive.blocks.len()).filter(|&block| drive.blocks[block].is_owed));
        }
        let is_slow = drive.slow.0 > 0 && rng.u8(..) < drive.slow.0;
        operations.insert(Operation {
            not_before: if is_slow { done_at + drive.slow.1.mul_f64(rng.f64()) } else { done_at },
            thread,
            reply,
            token,
            drive: index,
            what,
            blocks: offset / BLOCK..(offset + length) / BLOCK,
            next: offset / BLOCK,
            owed,
            fails: drive.failing > 0 && rng.u8(..) < drive.failing,
        });
    }
}
