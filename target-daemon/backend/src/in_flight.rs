//! One operation on a descriptor, and the ring entry for each of its steps.
//!
//! An operation can take several steps in turn. A short transfer is resumed, and if the storage
//! lacks one way of zeroing or discarding, the next is tried.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use farblock_fabric::{Buf, Mapping, Ring, Timestamp};
use io_uring::{opcode, squeue, types};
use rustix::io::Errno;

use crate::channel::{DiskOperation, DiskRequest};
use crate::kernel::BLOCK_URING_CMD_DISCARD;

/// How much is written at a time where the storage has no quicker way to zero.
const ZEROES_BYTES: usize = 1 << 20;

static ZEROES: LazyLock<Mapping> =
    LazyLock::new(|| Mapping::new(ZEROES_BYTES).expect("1 MiB of address space is free"));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Read,
    Write {
        durable: bool,
    },
    Sync,
    DiscardCommand,
    /// BLKDISCARD, the only way to discard on a block device before Linux 6.12.
    DiscardIoctl,
    PunchHole {
        must_zero: bool,
    },
    ZeroRange,
    WriteZeroes,
}

impl Step {
    pub(crate) fn changes_blocks(self) -> bool {
        !matches!(self, Self::Read | Self::Sync)
    }

    /// Whether it always holds a thread while it runs.
    pub(crate) fn is_slow(self) -> bool {
        !matches!(self, Self::Read | Self::Write { .. })
    }
}

pub(crate) struct InFlight {
    pub token: u64,
    pub deadline: Timestamp,
    pub step: Step,
    /// The range that is still to be done.
    pub offset: u64,
    pub length: u64,
    pub buffer: Option<Buf>,
    pub is_on_thread: bool,
    pub passthrough: PassthroughState,
}

/// Whether an operation goes past the block layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PassthroughState {
    Allowed,
    /// An NVMe command for so many bytes is running.
    Running(u32),
    /// A command has failed, so the block device does the rest.
    Failed,
}

/// The memory of a read or write that is still to be transferred.
pub(crate) struct Transfer {
    pub memory: *mut u8,
    pub bytes: u32,
    /// The index of the registered buffer that contains it.
    pub fixed_buffer: Option<u16>,
}

impl InFlight {
    #[inline(always)]
    pub(crate) fn new(
        DiskRequest { operation, token, deadline }: DiskRequest,
        discard: Step,
    ) -> Self {
        let (step, offset, length, buffer) = match operation {
            DiskOperation::Read { offset, buffer } => {
                (Step::Read, offset, buffer.len() as u64, Some(buffer))
            }
            DiskOperation::Write { offset, buffer, durable } => {
                (Step::Write { durable }, offset, buffer.len() as u64, Some(buffer))
            }
            DiskOperation::Flush => (Step::Sync, 0, 0, None),
            DiskOperation::Zero { offset, length, deallocate: true } => {
                (Step::PunchHole { must_zero: true }, offset, length, None)
            }
            DiskOperation::Zero { offset, length, .. } => (Step::ZeroRange, offset, length, None),
            DiskOperation::Discard { offset, length } => (discard, offset, length, None),
        };
        let (is_on_thread, passthrough) = (false, PassthroughState::Allowed);
        Self { token, deadline, step, offset, length, buffer, is_on_thread, passthrough }
    }

    /// Takes the result of a step, as a CQE gives it. `None` if the operation needs another.
    #[inline(always)]
    pub(crate) fn advance(&mut self, result: i32) -> Option<Result<(), Errno>> {
        let moves_data = matches!(self.step, Step::Read | Step::Write { .. } | Step::WriteZeroes);
        match result {
            // The file has been truncated.
            0 if moves_data => Some(Err(Errno::IO)),
            0 => Some(Ok(())),
            1.. => {
                self.offset += result as u64;
                self.length -= result as u64;
                (self.length == 0).then_some(Ok(()))
            }
            _ => self.fall_back(Errno::from_raw_os_error(-result)),
        }
    }

    /// Chooses the step that follows a failed one. Gives the result if there is none.
    #[cold]
    fn fall_back(&mut self, error: Errno) -> Option<Result<(), Errno>> {
        let is_unsupported = matches!(error, Errno::OPNOTSUPP | Errno::NOTTY | Errno::INVAL);
        self.step = match self.step {
            step if error == Errno::INTR && step != Step::Sync => step,
            Step::DiscardCommand if is_unsupported => Step::DiscardIoctl,
            Step::DiscardIoctl if is_unsupported => Step::PunchHole { must_zero: false },
            Step::PunchHole { must_zero: false } if is_unsupported => return Some(Ok(())),
            Step::PunchHole { must_zero: true } if is_unsupported => Step::ZeroRange,
            Step::ZeroRange if is_unsupported => Step::WriteZeroes,
            _ => return Some(Err(error)),
        };
        None
    }

    /// `None` unless the step is a read or a write.
    #[inline(always)]
    pub(crate) fn transfer(&self, ring: &Ring) -> Option<Transfer> {
        let buffer = self.buffer.as_ref().filter(|_| !self.step.is_slow())?;
        Some(Transfer {
            memory: buffer.pointer().as_ptr().wrapping_add(buffer.len() - self.length as usize),
            bytes: self.length as u32,
            fixed_buffer: ring.fixed_buffer(buffer),
        })
    }

    /// The ring entry that does the step on `file`.
    #[inline(always)]
    pub(crate) fn entry(&self, file: &File, ring: &Ring) -> squeue::Entry128 {
        let (fd, offset) = (types::Fd(file.as_raw_fd()), self.offset);
        let Some(Transfer { memory, bytes, fixed_buffer }) = self.transfer(ring) else {
            return self.slow_entry(fd).into();
        };
        let flags = if self.step == (Step::Write { durable: true }) { libc::RWF_DSYNC } else { 0 };
        let entry = match (self.step, fixed_buffer) {
            (Step::Read, Some(index)) => {
                opcode::ReadFixed::new(fd, memory, bytes, index).offset(offset).build()
            }
            (Step::Read, None) => opcode::Read::new(fd, memory, bytes).offset(offset).build(),
            (_, Some(index)) => opcode::WriteFixed::new(fd, memory, bytes, index)
                .offset(offset)
                .rw_flags(flags)
                .build(),
            (_, None) => {
                opcode::Write::new(fd, memory, bytes).offset(offset).rw_flags(flags).build()
            }
        };
        entry.into()
    }

    /// The entry of a step that moves no buffer.
    #[inline(never)]
    fn slow_entry(&self, fd: types::Fd) -> squeue::Entry {
        let (offset, length) = (self.offset, self.length);
        let fallocate = |mode| {
            let mode = mode | libc::FALLOC_FL_KEEP_SIZE;
            opcode::Fallocate::new(fd, length).offset(offset).mode(mode).build()
        };
        match self.step {
            Step::Sync => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
            Step::DiscardCommand => opcode::UringCmd16::new(fd, BLOCK_URING_CMD_DISCARD)
                .addr(Some(offset))
                .cmd(zerocopy::transmute!([length, 0]))
                .build()
                .flags(squeue::Flags::ASYNC),
            Step::PunchHole { .. } => fallocate(libc::FALLOC_FL_PUNCH_HOLE),
            Step::ZeroRange => fallocate(libc::FALLOC_FL_ZERO_RANGE),
            Step::WriteZeroes => {
                let bytes = length.min(ZEROES_BYTES as u64) as u32;
                let zeroes = ZEROES.pointer(0..ZEROES_BYTES).as_ptr();
                opcode::Write::new(fd, zeroes, bytes).offset(offset).build()
            }
            step => unreachable!("{step:?} has no ring entry"),
        }
    }
}
