//! Block I/O through the ring.
//!
//! One operation can take several entries in turn: a short transfer is resumed, and a way of
//! zeroing or discarding that the medium lacks gives way to the next.
//!
//! An NVMe drive may be read and written by passthrough. What fails that way is tried once more
//! through the block device, which knows which errors pass and has other paths.
//!
//! A file that goes through the page cache needs more care. The kernel tells each open file of a
//! failed write-back once, in whichever sync comes first, and then forgets the data. So each reactor
//! syncs through a file of its own, one sync at a time, and fails every sync after a failed one.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use io_uring::{opcode, squeue, types};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;

use super::Reactor;
use super::ring::{Label, Reaped, Source};
use crate::io::{DiskId, DiskOperation, Disks, Event};
use crate::mapping::Mapping;
use crate::{Buf, Disk, Medium, MemoryDisk, Passthrough};

/// How many operations that hold a kernel thread may run at once on one medium.
const SLOW_OPERATIONS: usize = 8;

/// How much is written at a time where a medium has no quicker way to zero.
pub(super) const ZEROES_BYTES: usize = 1 << 20;

/// The most memory that one entry releases. Its length has 32 bits.
const RELEASE_BYTES: u64 = 1 << 30;

const BLOCK_URING_CMD_DISCARD: u32 = rustix::ioctl::opcode::none(0x12, 0) as u32;

/// What a reactor knows of a medium that is not open with O_DIRECT.
struct Cached {
    /// `None` if it cannot be opened again, as without /proc.
    own_file: Option<File>,
    sync_error: Option<Errno>,
}

impl Cached {
    fn of(medium: &Medium) -> Option<Self> {
        let (Medium::Device(disk) | Medium::File(disk)) = medium else { return None };
        (!fcntl_getfl(disk).is_ok_and(|flags| flags.contains(OFlags::DIRECT))).then(|| Self {
            own_file: File::open(format!("/proc/self/fd/{}", disk.as_fd().as_raw_fd())).ok(),
            sync_error: None,
        })
    }
}

pub(super) struct Attached {
    medium: Medium,
    cached: Option<Cached>,
    passthrough: Option<Arc<Passthrough>>,
    slow_running: usize,
    slow_waiting: VecDeque<usize>,
}

/// The kind of entry that an operation needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Read,
    Write { durable: bool },
    Sync,
    DiscardCommand,
    PunchHole { must_zero: bool },
    ZeroRange,
    WriteZeroes,
    ReleaseMemory,
}

impl Step {
    fn is_slow(self) -> bool {
        !matches!(self, Self::Read | Self::Write { .. })
    }
}

pub(super) struct Running {
    disk: usize,
    token: u64,
    step: Step,
    /// What is left to do.
    offset: u64,
    length: u64,
    buffer: Option<Buf>,
    /// How much its entry moves, if that is a passthrough command.
    passing: Option<u32>,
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
    /// Takes in the result of an entry. `None` if the operation needs another.
    fn advance(&mut self, result: i32) -> Option<Result<(), Errno>> {
        let moves_data = matches!(self.step, Step::Read | Step::Write { .. } | Step::WriteZeroes);
        match result {
            // The file has been cut short under us.
            0 if moves_data => return Some(Err(Errno::IO)),
            0 if self.step == Step::ReleaseMemory && self.length > RELEASE_BYTES => {
                (self.offset, self.length) =
                    (self.offset + RELEASE_BYTES, self.length - RELEASE_BYTES);
                return None;
            }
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
            Step::DiscardCommand if lacking => Step::PunchHole { must_zero: false },
            Step::PunchHole { must_zero: false } if lacking => return Some(Ok(())),
            Step::PunchHole { must_zero: true } if lacking => Step::ZeroRange,
            Step::ZeroRange if lacking => Step::WriteZeroes,
            _ => return Some(Err(error)),
        };
        None
    }

    fn transfer(&self, fixed: &[bool]) -> Option<Transfer> {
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

    fn entry(&self, attached: &Attached, fixed: &[bool], zeroes: &Mapping) -> squeue::Entry {
        let (offset, length) = (self.offset, self.length);
        let fd = match &attached.medium {
            Medium::Device(disk) | Medium::File(disk) => types::Fd(disk.as_fd().as_raw_fd()),
            Medium::Memory(memory) => {
                let start = memory.pointer(offset as usize..(offset + length) as usize);
                let advice = libc::MADV_DONTNEED;
                return opcode::Madvise::new(
                    start.as_ptr().cast(),
                    length.min(RELEASE_BYTES) as _,
                    advice,
                )
                .build();
            }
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

/// Does at once whatever takes no longer than a copy. True if whole pages are left to release.
fn on_memory(memory: &MemoryDisk, running: &mut Running) -> bool {
    let (start, end) = (running.offset as usize, (running.offset + running.length) as usize);
    match (running.step, &mut running.buffer) {
        (Step::Read, Some(buffer)) => memory.read(start, buffer),
        (_, Some(buffer)) => memory.write(start, buffer),
        (Step::Sync, _) => {}
        _ if end - start <= ZEROES_BYTES => memory.zero(start..end),
        _ => {
            let page = rustix::param::page_size();
            let pages = start.next_multiple_of(page)..end - end % page;
            memory.zero(start..pages.start);
            memory.zero(pages.end..end);
            running.step = Step::ReleaseMemory;
            (running.offset, running.length) = (pages.start as u64, pages.len() as u64);
            return true;
        }
    }
    false
}

fn bypassed(error: io::Error) {
    tracing::warn!("cannot use NVMe passthrough, so the block device serves instead: {error}");
}

impl Disks for Reactor {
    fn attach(&mut self, medium: &Medium) -> DiskId {
        let (cached, medium, slow_waiting) = (Cached::of(medium), medium.clone(), VecDeque::new());
        let passthrough = match &medium {
            // A command keeps only the character device open, and can outlive this process. The
            // ring outlives the command, so the ring must keep the block device's claim.
            Medium::Device(disk @ Disk { passthrough: Some(passthrough), .. }) => self
                .ring
                .keep_open(disk.as_fd())
                .map_err(bypassed)
                .ok()
                .map(|()| passthrough.clone()),
            _ => None,
        };
        DiskId(self.disks.insert(Attached {
            medium,
            cached,
            passthrough,
            slow_running: 0,
            slow_waiting,
        }))
    }

    fn start(&mut self, DiskId(disk): DiskId, operation: DiskOperation, token: u64) {
        let attached = &mut self.disks[disk];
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
            DiskOperation::Discard { offset, length } => match attached.medium {
                Medium::Device(_) => (Step::DiscardCommand, offset, length, None),
                _ => (Step::PunchHole { must_zero: false }, offset, length, None),
            },
        };
        let mut running = Running { disk, token, step, offset, length, buffer, passing: None };
        if let Medium::Memory(memory) = &attached.medium
            && !on_memory(memory, &mut running)
        {
            let buffer = running.buffer;
            return self.events.push_back(Event::Disk { token, result: Ok(()), buffer });
        }
        let index = self.running.insert(running);
        self.begin(index);
    }
}

impl Reactor {
    /// Issues an operation, or lines it up if its medium is running its fill of slow ones.
    fn begin(&mut self, index: usize) {
        let Running { disk, step, .. } = self.running[index];
        let attached = &mut self.disks[disk];
        if step.is_slow() {
            if attached.slow_running == if attached.cached.is_some() { 1 } else { SLOW_OPERATIONS }
            {
                return attached.slow_waiting.push_back(index);
            }
            attached.slow_running += 1;
        }
        self.issue(index);
    }

    fn issue(&mut self, index: usize) {
        self.issue_by(index, true);
    }

    fn issue_by(&mut self, index: usize, may_pass: bool) {
        let running = &mut self.running[index];
        let attached = &self.disks[running.disk];
        let entry = if let Some(passthrough) = attached.passthrough.as_ref().filter(|_| may_pass)
            && let Some(transfer) = running.transfer(&self.fixed)
        {
            running.passing = Some(passthrough.portion(transfer.bytes));
            passthrough.entry(transfer)
        } else {
            running.entry(attached, &self.fixed, &self.zeroes).into()
        };
        // SAFETY: `self.running` keeps the buffer, and `self.disks` the medium, until the
        // completion. A reactor that is dropped before then leaks them, and `self.zeroes`.
        unsafe { self.ring.push(entry, Label(Source::Disk, index)) }
    }

    pub(super) fn disk_completed(&mut self, Reaped { label: Label(_, index), result, .. }: Reaped) {
        let running = &mut self.running[index];
        let result = match (running.passing.take(), result) {
            (None, _) => result,
            (Some(bytes), 0) => bytes as i32,
            (Some(_), _) => {
                let refusals = [libc::EACCES, libc::EPERM, libc::ENOTTY, libc::EOPNOTSUPP];
                if refusals.contains(&-result)
                    && self.disks[running.disk].passthrough.take().is_some()
                {
                    bypassed(io::Error::from_raw_os_error(-result));
                }
                return self.issue_by(index, false);
            }
        };
        let Some(mut result) = running.advance(result) else { return self.issue(index) };
        match (running.step, &mut self.disks[running.disk].cached) {
            (Step::Write { durable: true }, Some(_)) if result.is_ok() => {
                running.step = Step::Sync;
                return self.begin(index);
            }
            (Step::Sync, Some(Cached { sync_error, .. })) => {
                *sync_error = sync_error.or(result.err());
                result = sync_error.map_or(Ok(()), Err);
            }
            _ => {}
        }
        let Running { disk, token, step, buffer, .. } = self.running.remove(index);
        self.events.push_back(Event::Disk { token, result, buffer });
        if step.is_slow() {
            match self.disks[disk].slow_waiting.pop_front() {
                Some(next) => self.issue(next),
                None => self.disks[disk].slow_running -= 1,
            }
        }
    }
}
