//! The NVM commands that read or change blocks. Each is a short series of steps, with at most one
//! disk operation running at a time.

pub(crate) mod parse;
pub(crate) mod reservation;

use std::ops::Range;

use farblock_backend::{DiskOperation, Errno};
use farblock_fabric::Buf;
use farblock_nvme::Status;
use farblock_nvme::nvm::{CopyRange, DatasetRange};
use zerocopy::FromBytes;

use self::parse::MAX_UNBUFFERED_BYTES;
use super::Response;
use crate::namespace::range_lock::overlap;
use crate::namespace::{AccessType, Namespace};
use crate::subsystem::SubsystemRef;
use crate::subsystem::Tenant;
use crate::subsystem::view::{AccessCheck, NamespaceRef, NamespaceView};

/// How much Verify and Copy read at a time.
const PORTION_BYTES: u64 = 256 << 10;

/// Roughly how many bytes one discard operation covers.
const DISCARD_PORTION_BYTES: u64 = 128 << 20;

/// A discard or Write Zeroes of more than this is a bulk command, of which a namespace runs one at
/// a time.
const BULK_BYTES: u64 = 1 << 20;

/// A parsed NVM command, and how far it has got.
pub(crate) struct NvmCommand {
    pub namespace: NamespaceRef,
    pub step: NvmStep,
    pub access_type: AccessType,
    /// The bytes of the namespace that the current step works on.
    pub bytes: Range<u64>,
    /// The command's changes must be on stable media before it completes, as with FUA.
    durable: bool,
    /// The cache epoch that the CQE reports: `Some(0)` until it is known, and `None` if the command
    /// reports none.
    cache_epoch: Option<u64>,
    /// The command is a discard or Write Zeroes of more than [`BULK_BYTES`].
    pub is_bulk: bool,
    /// At least one step has completed.
    pub has_begun: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NvmStep {
    Read,
    Write,
    Compare {
        then_write: bool,
    },
    Verify {
        end: u64,
    },
    CopyIn(CopyProgress),
    CopyOut(CopyProgress),
    Zero {
        deallocate: bool,
    },
    /// Discarding part of range number `range`, of the command's `count` ranges.
    Discard {
        range: usize,
        count: usize,
    },
    /// Flushing one namespace. Those after it, up to position `end`, follow if they have a cache.
    Flush {
        end: usize,
    },
    /// The flush has succeeded, and waits for the flushes that ran beside it. The kernel reports a
    /// loss to only one of them.
    Confirm {
        end: usize,
    },
    Done,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CopyProgress {
    /// The source range that is being copied, the number of ranges, and the bytes of it that are
    /// done.
    source: u16,
    count: u16,
    done: u32,
    /// The destination offset of the next byte.
    to: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Buffers {
    /// The data that the host sent.
    pub input: Option<Buf>,
    /// The buffer that the target fills.
    pub output: Option<Buf>,
}

impl NvmCommand {
    #[inline(always)]
    fn new(namespace: NamespaceRef, step: NvmStep, access_type: AccessType, durable: bool) -> Self {
        let (bytes, cache_epoch, is_bulk, has_begun) = Default::default();
        Self { namespace, step, access_type, bytes, durable, cache_epoch, is_bulk, has_begun }
    }

    /// A flush of every namespace. It changes no data, so neither reservations nor ANA states
    /// forbid it. `None` if no namespace has a cache.
    pub(crate) fn flush_all(subsystem: &SubsystemRef) -> Option<Self> {
        let end = subsystem.namespaces.len();
        let first = first_with_cache(subsystem, 0..end)?;
        Some(Self::new(first, NvmStep::Flush { end }, AccessType::Storage, true))
    }

    fn flush(namespace: NamespaceRef) -> Self {
        let end = namespace.position + 1;
        let step = if namespace.caches_writes() { NvmStep::Flush { end } } else { NvmStep::Done };
        Self { cache_epoch: Some(0), ..Self::new(namespace, step, AccessType::Write, true) }
    }

    /// Records the cache epoch of the storage that the first step works on. Later calls do nothing.
    #[inline]
    pub(crate) fn note_cache_epoch(&mut self, epoch: u64) {
        if self.cache_epoch == Some(0) {
            self.cache_epoch = Some(epoch);
        }
    }

    /// The response once the command has succeeded. Only a Read's has data.
    #[inline(always)]
    pub(crate) fn success(&self, buffers: &mut Buffers) -> Response {
        let data = buffers.output.take_if(|_| matches!(self.step, NvmStep::Read));
        Response::success(self.result(), data)
    }

    /// Dwords 0 and 1 of the CQE of a command that has succeeded.
    #[inline]
    pub(crate) fn result(&self) -> u64 {
        self.cache_epoch.unwrap_or(0)
    }

    /// Moves a flush of several namespaces on to the next one.
    pub(crate) fn skip(&mut self) {
        let (NvmStep::Flush { end } | NvmStep::Confirm { end }) = self.step else {
            unreachable!("only a flush covers several namespaces")
        };
        match first_with_cache(&self.namespace.subsystem, self.namespace.position + 1..end) {
            Some(next) => (self.namespace, self.step) = (next, NvmStep::Flush { end }),
            None => self.step = NvmStep::Done,
        }
    }

    #[inline]
    fn length(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    /// The size of the buffer that the command reads blocks into.
    #[inline]
    pub(crate) fn output_bytes(&self) -> usize {
        match self.step {
            NvmStep::Read | NvmStep::Compare { .. } => self.length() as usize,
            NvmStep::Verify { .. } => self.length().min(PORTION_BYTES) as usize,
            NvmStep::CopyIn(_) => PORTION_BYTES as usize,
            _ => 0,
        }
    }

    #[inline(always)]
    pub(crate) fn is_write(&self) -> bool {
        self.access_type == AccessType::Write
            && !matches!(self.step, NvmStep::Flush { .. } | NvmStep::Confirm { .. } | NvmStep::Done)
    }

    #[inline]
    pub(crate) fn changes_blocks(&self) -> bool {
        matches!(
            self.step,
            NvmStep::Write | NvmStep::CopyOut(_) | NvmStep::Zero { .. } | NvmStep::Discard { .. }
        )
    }

    /// What the current step needs.
    #[inline(always)]
    pub(crate) fn access_check(&self) -> AccessCheck<'_> {
        AccessCheck {
            namespace: &self.namespace,
            access_type: self.access_type,
            end: self.bytes.end,
        }
    }

    /// Checks the ranges in the host's data, now that it has arrived, and finds the first step.
    #[inline]
    pub(crate) fn begin(&mut self, buffers: &Buffers) -> Result<(), Status> {
        if self.is_transfer() { Ok(()) } else { self.find_first_step(buffers) }
    }

    /// Whether the current step is the one operation of a Read or a Write.
    #[inline]
    pub(crate) fn is_transfer(&self) -> bool {
        matches!(self.step, NvmStep::Read | NvmStep::Write)
    }

    #[inline(never)]
    fn find_first_step(&mut self, buffers: &Buffers) -> Result<(), Status> {
        match self.step {
            NvmStep::Discard { count, .. } => {
                let mut length = 0u64;
                for index in 0..count {
                    let bytes = discarded(&self.namespace, buffers, index)?;
                    length = length.saturating_add(bytes.end - bytes.start);
                }
                self.is_bulk = length > BULK_BYTES;
                self.next_discard(buffers, NvmStep::Done);
            }
            NvmStep::Zero { .. } => self.is_bulk = self.length() > BULK_BYTES,
            NvmStep::CopyIn(copying) => {
                let namespace = &*self.namespace;
                let sources = (0..copying.count).map(|index| source(namespace, buffers, index));
                let lengths = sources.clone().map(|it| it.map(|bytes| bytes.end - bytes.start));
                let length = lengths.sum::<Result<u64, _>>()?;
                let destination = copying.to..copying.to + length;
                if length > MAX_UNBUFFERED_BYTES as u64 {
                    return Err(Status::SIZE_LIMIT_EXCEEDED);
                } else if destination.end > namespace.export.geometry.bytes() {
                    return Err(Status::LBA_OUT_OF_RANGE);
                } else if sources.flatten().any(|source| overlap(&source, &destination)) {
                    return Err(Status::OVERLAPPING_RANGES);
                }
                self.next_copy(buffers, copying);
            }
            NvmStep::Verify { end } => self.next_verify(self.bytes.start, end),
            _ => {}
        }
        Ok(())
    }

    fn next_discard(&mut self, buffers: &Buffers, otherwise: NvmStep) {
        let NvmStep::Discard { range, count } = self.step else { return };
        let portion = discard_portion(self.namespace.export.geometry.discard_bytes.max(1).into());
        let found = (range..count).find_map(|index| {
            let whole = discarded(&self.namespace, buffers, index).ok()?;
            let start = if index == range { whole.start.max(self.bytes.end) } else { whole.start };
            let end = whole.end.min((start + 1).next_multiple_of(portion));
            (start < end).then_some((NvmStep::Discard { range: index, count }, start..end))
        });
        (self.step, self.bytes) = found.unwrap_or((otherwise, 0..0));
    }

    pub(crate) fn end_discard(&mut self) {
        (self.step, self.bytes) = (self.settling_step(), 0..0);
    }

    /// The step after a discard or Write Zeroes: a flush, if the command must be durable.
    fn settling_step(&self) -> NvmStep {
        if self.durable {
            NvmStep::Flush { end: self.namespace.position + 1 }
        } else {
            NvmStep::Done
        }
    }

    fn next_copy(&mut self, buffers: &Buffers, from: CopyProgress) {
        let found = (from.source..from.count).find_map(|index| {
            let done = if index == from.source { from.done } else { 0 };
            let whole = source(&self.namespace, buffers, index).ok()?;
            let start = Some(whole.start + u64::from(done)).filter(|&start| start < whole.end)?;
            let step = NvmStep::CopyIn(CopyProgress { source: index, done, ..from });
            Some((step, start..whole.end.min(start + PORTION_BYTES)))
        });
        (self.step, self.bytes) = found.unwrap_or((NvmStep::Done, 0..0));
    }

    fn next_verify(&mut self, start: u64, end: u64) {
        self.bytes = start..end.min(start + PORTION_BYTES);
        self.step = if start < end { NvmStep::Verify { end } } else { NvmStep::Done };
    }

    /// Where the buffer of the current step is kept.
    #[inline]
    pub(crate) fn buffer<'a>(&self, buffers: &'a mut Buffers) -> &'a mut Option<Buf> {
        if matches!(self.step, NvmStep::Write) { &mut buffers.input } else { &mut buffers.output }
    }

    #[inline(always)]
    fn take_buffer(&self, buffers: &mut Buffers) -> Buf {
        let mut buffer =
            self.buffer(buffers).take().expect("a request is admitted with all of its buffers");
        buffer.resize(self.length() as usize);
        buffer
    }

    #[inline(always)]
    pub(crate) fn operation(&self, buffers: &mut Buffers) -> DiskOperation {
        let (offset, length) = (self.bytes.start, self.length());
        match self.step {
            NvmStep::Read
            | NvmStep::Compare { .. }
            | NvmStep::Verify { .. }
            | NvmStep::CopyIn(_) => {
                DiskOperation::Read { offset, buffer: self.take_buffer(buffers) }
            }
            NvmStep::Write | NvmStep::CopyOut(_) => DiskOperation::Write {
                offset,
                buffer: self.take_buffer(buffers),
                durable: self.durable,
            },
            NvmStep::Zero { deallocate } => DiskOperation::Zero { offset, length, deallocate },
            NvmStep::Discard { .. } => DiskOperation::Discard { offset, length },
            NvmStep::Flush { .. } => DiskOperation::Flush,
            NvmStep::Confirm { .. } | NvmStep::Done => unreachable!("these steps need no disk"),
        }
    }

    /// Counts the step that has just completed, with the time since the command arrived and since
    /// the step began.
    #[inline]
    pub(crate) fn count(
        &self,
        host: &Tenant,
        worker: usize,
        result: Result<(), Errno>,
        [nanos, drive_nanos]: [u64; 2],
    ) {
        let (length, stats) = (self.length(), || self.namespace.stats_for(host, worker));
        let is_write = match (result, self.step) {
            (Err(_), _) => return stats().iter().for_each(|it| it.media_errors.add(1)),
            (_, NvmStep::Read | NvmStep::Compare { .. }) => false,
            (_, NvmStep::Write) => true,
            _ => return,
        };
        for it in stats() {
            if is_write { &it.writes } else { &it.reads }.add(length, nanos);
            it.drive_nanos.add(drive_nanos);
        }
    }

    /// Moves on from a step that has completed and returned its buffer. Gives the status if the
    /// command is finished.
    #[inline(always)]
    pub(crate) fn advance(
        &mut self,
        worker: usize,
        result: Result<(), Errno>,
        buffers: &Buffers,
    ) -> Option<Status> {
        if let Err(error) = result {
            return Some(self.fail(error, self.namespace.stats.of(worker).media_errors.get()));
        } else if self.is_transfer() {
            return Some(Status::SUCCESS);
        }
        match self.next_step(buffers) {
            Ok(()) => (self.step == NvmStep::Done).then_some(Status::SUCCESS),
            Err(status) => Some(status.permanent()),
        }
    }

    /// Moves a command that can have several steps on to the next.
    #[inline(never)]
    fn next_step(&mut self, buffers: &Buffers) -> Result<(), Status> {
        let length = self.length();
        self.has_begun = true;
        match self.step {
            NvmStep::Compare { .. } if buffers.output.as_deref() != buffers.input.as_deref() => {
                return Err(Status::COMPARE_FAILURE);
            }
            NvmStep::Compare { then_write: true } => self.step = NvmStep::Write,
            NvmStep::Compare { .. } => self.step = NvmStep::Done,
            NvmStep::Verify { end } => self.next_verify(self.bytes.end, end),
            NvmStep::CopyIn(copying) => {
                (self.step, self.bytes) =
                    (NvmStep::CopyOut(copying), copying.to..copying.to + length)
            }
            NvmStep::CopyOut(copying) => {
                let (done, to) = (copying.done + length as u32, self.bytes.end);
                self.next_copy(buffers, CopyProgress { done, to, ..copying });
            }
            NvmStep::Zero { .. } => (self.step, self.bytes) = (self.settling_step(), 0..0),
            NvmStep::Discard { .. } => self.next_discard(buffers, self.settling_step()),
            NvmStep::Flush { end } => self.step = NvmStep::Confirm { end },
            NvmStep::Confirm { .. } if self.namespace.state.has_lost_writes() => {
                return Err(Status::WRITE_FAULT);
            }
            NvmStep::Confirm { .. } => self.skip(),
            NvmStep::Read | NvmStep::Write | NvmStep::Done => {}
        }
        Ok(())
    }

    /// Turns an errno into an NVMe status. No other place does.
    #[cold]
    fn fail(&self, error: Errno, count: u64) -> Status {
        let namespace = &*self.namespace;
        let action = match self.step {
            NvmStep::Flush { .. } => "flush",
            NvmStep::Discard { .. } => "discard",
            _ if self.changes_blocks() => "write",
            _ => "read",
        };
        // A durable write syncs too, so the kernel may report the loss of other writes to it.
        let synced = matches!(self.step, NvmStep::Flush { .. })
            || matches!(self.step, NvmStep::Write | NvmStep::CopyOut(_))
                && self.durable
                && error == Errno::IO;
        if synced && namespace.caches_writes() {
            namespace.state.note_lost_writes();
        }
        if count.is_power_of_two() {
            let (label, offset) = (&namespace.export.label, self.bytes.start);
            tracing::error!(
                "cannot {action} {label} at byte {offset}: {error}. Check the drive and its free \
                 space"
            );
        }
        match error {
            Errno::NOMEM | Errno::AGAIN | Errno::CANCELED => Status::INTERNAL_ERROR,
            Errno::NOSPC | Errno::DQUOT | Errno::FBIG => Status::CAPACITY_EXCEEDED.permanent(),
            _ if self.output_bytes() > 0 => Status::UNRECOVERED_READ_ERROR.permanent(),
            Errno::ROFS | Errno::PERM => Status::WRITE_PROTECTED.permanent(),
            _ => Status::WRITE_FAULT.permanent(),
        }
    }
}

/// A view of the first namespace at `positions` that has a volatile cache.
fn first_with_cache(subsystem: &SubsystemRef, mut positions: Range<usize>) -> Option<NamespaceRef> {
    let first = positions.find(|&position| subsystem.namespaces[position].caches_writes())?;
    Some(NamespaceView::new(subsystem, first))
}

/// How many bytes to discard at a time on a drive that frees space in units of `unit`.
///
/// Portions are whole units, because the drive would keep a unit that two portions shared. Linux
/// 6.1 splits off the start of a discard as if the unit were a power of two. So a portion is also a
/// multiple of that power, unless this would make it too large.
fn discard_portion(unit: u64) -> u64 {
    let both = (unit >> unit.trailing_zeros()) * unit.next_power_of_two();
    DISCARD_PORTION_BYTES.next_multiple_of(if both <= DISCARD_PORTION_BYTES { both } else { unit })
}

fn listed<T: FromBytes>(buffers: &Buffers, index: usize) -> Result<T, Status> {
    let rest = buffers.input.as_deref().and_then(|list| list.get(index * size_of::<T>()..));
    let read = T::read_from_prefix(rest.unwrap_or_default());
    read.map(|(entry, _)| entry).map_err(|_| Status::SGL_LENGTH_INVALID)
}

/// The bytes of one range of a Dataset Management command.
fn discarded(namespace: &Namespace, buffers: &Buffers, index: usize) -> Result<Range<u64>, Status> {
    let range: DatasetRange = listed(buffers, index)?;
    namespace.locate(range.start.into(), range.blocks.get())
}

/// The bytes of one source range of a Copy.
fn source(namespace: &Namespace, buffers: &Buffers, index: u16) -> Result<Range<u64>, Status> {
    let range: CopyRange = listed(buffers, index.into())?;
    namespace.locate(range.start.into(), range.blocks())
}
