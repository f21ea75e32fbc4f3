//! Drives with a volatile cache. Operations run in any order, a few blocks at a time.

use std::ops::Range;
use std::time::Duration;

use farblock_fabric::io::{DiskId, DiskOperation, Disks, Errno, Event};
use farblock_fabric::{Medium, MemoryDisk, Moment};

use super::{Machine, ThreadId, World};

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

/// One drive.
pub struct Drive {
    /// What reads find.
    pub cached: Vec<Sector>,
    stable: Vec<Sector>,
    /// For each block, the write that it holds, by the order of their starts, until it is stable.
    dirty: Vec<Option<u64>>,
    /// Of 256 operations, how many fail.
    pub failing: u8,
    /// Of 256 operations, how many are slow, and how slow at most.
    pub slow: (u8, Duration),
    /// If it is set, all that has landed since it was last emptied.
    pub landings: Option<Vec<Landing>>,
    started: u64,
}

impl Drive {
    /// So many blocks of zeroes.
    pub fn new(blocks: usize) -> Self {
        Self {
            cached: vec![[0; BLOCK]; blocks],
            stable: vec![[0; BLOCK]; blocks],
            dirty: vec![None; blocks],
            failing: 0,
            slow: (0, Duration::ZERO),
            landings: None,
            started: 0,
        }
    }

    fn land(&mut self, block: usize, data: Sector, write: u64) {
        (self.cached[block], self.dirty[block]) = (data, Some(write));
        self.landings.iter_mut().for_each(|landings| landings.push(Landing { block, data }));
    }

    fn settle(&mut self, block: usize) {
        (self.stable[block], self.dirty[block]) = (self.cached[block], None);
    }
}

pub(super) struct Operation {
    pub not_before: Moment,
    thread: ThreadId,
    token: u64,
    drive: usize,
    number: u64,
    what: DiskOperation,
    /// The blocks that are left to do.
    blocks: Range<usize>,
    /// For a flush: the blocks whose writes had ended when it began, and those writes.
    owed: Vec<(usize, u64)>,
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
        for drive in &mut self.drives {
            for block in 0..drive.cached.len() {
                if drive.dirty[block].is_some() && self.rng.u8(..4) > 0 {
                    drive.cached[block] = drive.stable[block];
                }
                drive.settle(block);
            }
        }
    }

    pub(super) fn advance_operation(&mut self, index: usize) {
        let count = self.portion(self.operations[index].blocks.len());
        let operation = &mut self.operations[index];
        if count == 0 || operation.fails && self.rng.bool() {
            return self.end_operation(index);
        }
        let drive = &mut self.drives[operation.drive];
        for block in operation.blocks.by_ref().take(count) {
            let within = |offset: &u64| block * BLOCK - *offset as usize;
            match &mut operation.what {
                DiskOperation::Read { offset, buffer } => {
                    buffer[within(offset)..][..BLOCK].copy_from_slice(&drive.cached[block]);
                }
                DiskOperation::Write { offset, buffer, durable } => {
                    let data = buffer[within(offset)..][..BLOCK].try_into().unwrap();
                    drive.land(block, data, operation.number);
                    if *durable && !operation.fails {
                        drive.settle(block);
                    }
                }
                _ => drive.land(block, [0; BLOCK], operation.number),
            }
        }
    }

    fn end_operation(&mut self, index: usize) {
        let Operation { thread, token, drive, what, owed, fails, .. } =
            self.operations.remove(index);
        let drive = &mut self.drives[drive];
        for (block, write) in owed {
            if !fails {
                drive.settle(block);
            } else if drive.dirty[block] == Some(write) {
                // As Linux does: the data stays readable, and no later flush writes it.
                drive.dirty[block] = Some(LOST);
            }
        }
        let buffer = match what {
            DiskOperation::Read { buffer, .. } | DiskOperation::Write { buffer, .. } => {
                Some(buffer)
            }
            _ => None,
        };
        buffer.iter().for_each(|buffer| self.touch("disk", buffer));
        let result = if fails { Err(Errno::IO) } else { Ok(()) };
        self.deliver(thread, Event::Disk { token, result, buffer });
    }
}

/// In place of a write that a failed flush has dropped.
const LOST: u64 = 0;

/// What stands for the drive with this index. Only its size is looked at.
pub fn medium(drive: usize) -> Medium {
    Medium::Memory(MemoryDisk::new(MEDIUM_BYTES + drive).expect("address space"))
}

const MEDIUM_BYTES: usize = 8 << 20;

impl Disks for Machine {
    fn attach(&mut self, medium: &Medium) -> DiskId {
        let Medium::Memory(memory) = medium else { panic!("not a simulated medium") };
        DiskId(memory.size() - MEDIUM_BYTES)
    }

    fn detach(&mut self, _: DiskId) {}

    fn start_before(&mut self, DiskId(index): DiskId, what: DiskOperation, token: u64, _: Moment) {
        let World { drives, operations, rng, now, .. } = &mut *self.world.borrow_mut();
        let drive = &mut drives[index];
        let (offset, length) = match &what {
            DiskOperation::Read { offset, buffer }
            | DiskOperation::Write { offset, buffer, .. } => (*offset as usize, buffer.len()),
            DiskOperation::Zero { offset, length, .. }
            | DiskOperation::Discard { offset, length } => (*offset as usize, *length as usize),
            DiskOperation::Flush => (0, 0),
        };
        let mut owed = Vec::new();
        if let DiskOperation::Flush = what {
            let runs =
                |write| operations.iter().any(|(_, it)| (it.drive, it.number) == (index, write));
            let dirty = drive.dirty.iter().enumerate().filter_map(|(at, it)| Some((at, (*it)?)));
            owed.extend(dirty.filter(|&(_, write)| write != LOST && !runs(write)));
        }
        let is_slow = drive.slow.0 > 0 && rng.u8(..) < drive.slow.0;
        drive.started += 1;
        operations.insert(Operation {
            not_before: if is_slow { *now + drive.slow.1.mul_f64(rng.f64()) } else { *now },
            thread: self.id,
            token,
            drive: index,
            number: drive.started,
            what,
            blocks: offset / BLOCK..(offset + length) / BLOCK,
            owed,
            fails: drive.failing > 0 && rng.u8(..) < drive.failing,
        });
    }
}
