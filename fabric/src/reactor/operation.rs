//! One disk operation, and the ring entries that it takes.
//!
//! It can take several in turn: a short transfer is resumed, and a way of zeroing or discarding
//! that the medium lacks gives way to the next.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use io_uring::{opcode, squeue, types};
use rustix::io::Errno;

use super::blocking::BlockingCall;
use super::disks::Attached;
use crate::io::{DiskOperation, TOO_LATE};
use crate::kernel::BLOCK_URING_CMD_DISCARD;
use crate::mapping::Mapping;
use crate::{Buf, Medium, MemoryDisk, Timestamp, calls};

/// How much is written at a time where a medium has no quicker way to zero.
pub(super) const ZEROES_BYTES: usize = 1 << 20;

/// The kind of entry that an operation needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Read,
    Write {
        durable: bool,
    },
    Sync,
    DiscardCommand,
    /// The only way to discard on a block device before Linux 6.12.
    DiscardIoctl,
    PunchHole {
        must_zero: bool,
    },
    ZeroRange,
    WriteZeroes,
    ReleaseMemory,
}

impl Step {
    pub(super) fn changes_blocks(self) -> bool {
        !matches!(self, Self::Read | Self::Sync)
    }

    /// Whether the ring has no entry for it.
    pub(super) fn needs_call(self) -> bool {
        matches!(self, Self::DiscardIoctl | Self::ReleaseMemory)
    }

    /// Whether it always holds a thread of the kernel's.
    pub(super) fn is_slow(self) -> bool {
        !matches!(self, Self::Read | Self::Write { .. })
    }
}

pub(super) struct Running {
    pub disk: usize,
    pub token: u64,
    pub deadline: Timestamp,
    pub step: Step,
    /// What is left to do.
    offset: u64,
    length: u64,
    pub buffer: Option<Buf>,
    /// How much its entry moves, if that is a passthrough command.
    pub passing: Option<u32>,
    /// Such a command has failed.
    pub passing_failed: bool,
    /// What its entry waits for, if a thread does the work.
    pub call: Option<BlockingCall>,
}

/// What is left of a read or write.
pub(super) struct Transfer {
    pub writes: bool,
    pub durable: bool,
    pub offset: u64,
    pub memory: *mut u8,
    pub bytes: u32,
    /// The ring's number for that memory.
    pub registered: Option<u16>,
}

impl Running {
    pub(super) fn new(
        operation: DiskOperation,
        (disk, medium): (usize, &Medium),
        token: u64,
        deadline: Timestamp,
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
            DiskOperation::Discard { offset, length } => match medium {
                Medium::Device(_) => (Step::DiscardCommand, offset, length, None),
                _ => (Step::PunchHole { must_zero: false }, offset, length, None),
            },
        };
        Self {
            disk,
            token,
            deadline,
            step,
            offset,
            length,
            buffer,
            passing: None,
            passing_failed: false,
            call: None,
        }
    }

    /// Takes in the result of an entry. `None` if the operation needs another.
    pub(super) fn advance(&mut self, mut result: i32) -> Option<Result<(), Errno>> {
        if let Some(call) = &self.call {
            result = call.result()?.map_or_else(|error| -error.raw_os_error(), |()| 0);
            self.call = None;
        }
        let moves_data = matches!(self.step, Step::Read | Step::Write { .. } | Step::WriteZeroes);
        match result {
            // The file has been cut short under us.
            0 if moves_data => return Some(Err(Errno::IO)),
            0 => return Some(Ok(())),
            1.. => {
                self.offset += result as u64;
                self.length -= result as u64;
                return (self.length == 0).then_some(Ok(()));
            }
            _ => {}
        }
        let error = Errno::from_raw_os_error(-result);
        let lacking = matches!(error, Errno::OPNOTSUPP | Errno::NOTTY | Errno::INVAL);
        self.step = match self.step {
            step if error == Errno::INTR && step != Step::Sync => step,
            Step::DiscardCommand if lacking => Step::DiscardIoctl,
            Step::DiscardIoctl if lacking => Step::PunchHole { must_zero: false },
            Step::PunchHole { must_zero: false } if lacking => return Some(Ok(())),
            Step::PunchHole { must_zero: true } if lacking => Step::ZeroRange,
            Step::ZeroRange if lacking => Step::WriteZeroes,
            _ => return Some(Err(error)),
        };
        None
    }

    /// Starts a thread for its step, if the ring has no entry for that.
    pub(super) fn start_call(&mut self, medium: &Medium) -> io::Result<()> {
        if !self.step.needs_call() {
            return Ok(());
        }
        let (offset, length, deadline) = (self.offset, self.length, self.deadline);
        let medium = medium.clone();
        let call = BlockingCall::start(move || match medium {
            _ if Timestamp::now() >= deadline => Err(TOO_LATE),
            Medium::Device(disk) | Medium::File(disk) => {
                calls::discard(disk.as_fd(), offset, length)
            }
            Medium::Memory(memory) => {
                memory.release(offset as usize..(offset + length) as usize);
                Ok(())
            }
        });
        self.call = Some(call?);
        Ok(())
    }

    pub(super) fn transfer(&self, fixed: &[bool]) -> Option<Transfer> {
        let buffer = self.buffer.as_ref().filter(|_| self.step != Step::Sync)?;
        Some(Transfer {
            writes: self.step != Step::Read,
            durable: self.step == Step::Write { durable: true },
            offset: self.offset,
            memory: buffer.pointer().as_ptr().wrapping_add(buffer.len() - self.length as usize),
            bytes: self.length as u32,
            registered: fixed[buffer.chunk()].then_some(buffer.chunk() as u16),
        })
    }

    pub(super) fn entry(
        &self,
        attached: &Attached,
        fixed: &[bool],
        zeroes: &Mapping,
    ) -> squeue::Entry {
        let (offset, length) = (self.offset, self.length);
        let fd = match (&self.call, &attached.medium) {
            (Some(call), _) => return call.entry(),
            (_, Medium::Device(disk) | Medium::File(disk)) => types::Fd(disk.as_fd().as_raw_fd()),
            (_, Medium::Memory(_)) => unreachable!("only a thread's work on memory needs an entry"),
        };
        let allocate = |mode| {
            let mode = mode | libc::FALLOC_FL_KEEP_SIZE;
            opcode::Fallocate::new(fd, length).offset(offset).mode(mode).build()
        };
        match (self.step, self.transfer(fixed)) {
            (Step::Sync, _) => {
                let own = attached.cached.as_ref().and_then(|cached| cached.own_file.as_ref());
                let fd = own.map_or(fd, |own| types::Fd(own.as_raw_fd()));
                opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build()
            }
            (_, Some(transfer)) => {
                Transfer { durable: transfer.durable && attached.cached.is_none(), ..transfer }
                    .entry(fd)
            }
            (Step::DiscardCommand, _) => opcode::UringCmd16::new(fd, BLOCK_URING_CMD_DISCARD)
                .addr(Some(offset))
                .cmd(zerocopy::transmute!([length, 0]))
                .build()
                .flags(squeue::Flags::ASYNC),
            (Step::PunchHole { .. }, _) => allocate(libc::FALLOC_FL_PUNCH_HOLE),
            (Step::ZeroRange, _) => allocate(libc::FALLOC_FL_ZERO_RANGE),
            _ => {
                let length = length.min(ZEROES_BYTES as u64) as u32;
                let from = zeroes.pointer(0..ZEROES_BYTES).as_ptr();
                opcode::Write::new(fd, from, length).offset(offset).build()
            }
        }
    }
}

impl Transfer {
    fn entry(self, fd: types::Fd) -> squeue::Entry {
        let Self { writes, durable, offset, memory, bytes, registered } = self;
        let flags = if durable { libc::RWF_DSYNC } else { 0 };
        match (writes, registered) {
            (false, Some(index)) => {
                opcode::ReadFixed::new(fd, memory, bytes, index).offset(offset).build()
            }
            (false, None) => opcode::Read::new(fd, memory, bytes).offset(offset).build(),
            (true, Some(index)) => opcode::WriteFixed::new(fd, memory, bytes, index)
                .offset(offset)
                .rw_flags(flags)
                .build(),
            (true, None) => {
                opcode::Write::new(fd, memory, bytes).offset(offset).rw_flags(flags).build()
            }
        }
    }
}

/// Does at once whatever takes no longer than a copy. True if it is too large for that.
pub(super) fn on_memory(memory: &MemoryDisk, running: &mut Running) -> bool {
    let (start, end) = (running.offset as usize, (running.offset + running.length) as usize);
    match (running.step, &mut running.buffer) {
        (Step::Read, Some(buffer)) => memory.read(start, buffer),
        (_, Some(buffer)) => memory.write(start, buffer),
        (Step::Sync, _) => {}
        _ if end - start <= ZEROES_BYTES => memory.zero(start..end),
        _ => {
            running.step = Step::ReleaseMemory;
            return true;
        }
    }
    false
}
