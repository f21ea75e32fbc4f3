//! The commands that reach a medium. Each is a short series of disk operations, one at a time.

mod parse;

use std::ops::Range;

use farblock_fabric::Buf;
use farblock_fabric::io::{DiskOperation, Errno};
use farblock_nvme::Status;
use farblock_nvme::nvm::{CopyRange, DatasetRange};
use zerocopy::FromBytes;

pub(crate) use self::parse::{DISCARD_BYTES, FUSED_BLOCKS, SWEEP_BYTES};
use super::Answer;
use crate::catalog::{Held, Namespace, Snapshot};
use crate::gate::{Claim, Need, overlap};
use crate::roster::Extent;
use crate::tally::Tally;

/// How much Verify and Copy read at a time.
const PORTION_BYTES: u64 = 256 << 10;

/// About how much a drive is given to discard at a time.
const DISCARD_PORTION_BYTES: u64 = 128 << 20;

/// A discard or zeroing of more than this is large.
const SMALL_SWEEP_BYTES: u64 = 1 << 20;

/// A command that has been checked.
pub(crate) struct Job {
    pub namespace: Held,
    pub step: Step,
    pub need: Need,
    /// What the step works on.
    pub bytes: Range<u64>,
    /// What it changes must be on stable media before it ends.
    durable: bool,
    /// The result of its success. `None` if that is 0, and otherwise the cache epoch, once known.
    cache_epoch: Option<u64>,
    /// It is a large discard or zeroing.
    pub is_large: bool,
    /// One of its steps is over.
    pub has_begun: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Read,
    Write,
    Compare {
        then_write: bool,
    },
    Verify {
        end: u64,
    },
    CopyIn(Copying),
    CopyOut(Copying),
    Zero {
        deallocate: bool,
    },
    /// The rest of this range is still to come, and the later ones up to `count`.
    Discard {
        range: usize,
        count: usize,
    },
    /// The namespaces up to `end` that have a cache are still to come.
    Flush {
        end: usize,
    },
    /// That flush has succeeded, which counts only if those beside it do too.
    Confirm {
        end: usize,
    },
    Done,
}

/// How far a Copy has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Copying {
    /// The source that is being copied, of how many, and how much of it has been.
    source: u16,
    count: u16,
    done: u32,
    /// Where the next byte goes.
    to: u64,
}

/// A request's memory.
#[derive(Debug, Default)]
pub(crate) struct Buffers {
    /// What the host sent.
    pub input: Option<Buf>,
    /// What the target fills.
    pub output: Option<Buf>,
}

impl Job {
    fn new(namespace: Held, step: Step, need: Need, durable: bool) -> Self {
        let (bytes, cache_epoch, is_large, has_begun) = Default::default();
        Self { namespace, step, need, bytes, durable, cache_epoch, is_large, has_begun }
    }

    /// It changes no data, so no reservation or path keeps a host from it.
    pub(crate) fn flush_all(subsystem: &Snapshot) -> Self {
        Self::flush(subsystem, 0..subsystem.namespaces.len(), Need::Storage)
    }

    fn flush(subsystem: &Snapshot, mut positions: Range<usize>, need: Need) -> Self {
        let Range { start, end } = positions;
        let first = positions.find(|&position| subsystem.namespaces[position].caches_writes());
        let (position, step) =
            first.map_or((start, Step::Done), |first| (first, Step::Flush { end }));
        let namespace = Held { subsystem: subsystem.clone(), position };
        let cache_epoch = (need == Need::Write).then_some(0);
        Self { cache_epoch, ..Self::new(namespace, step, need, true) }
    }

    /// Its current step works on storage with this epoch. The first step's is the one that counts.
    #[inline]
    pub(crate) fn note_cache_epoch(&mut self, epoch: u64) {
        if self.cache_epoch == Some(0) {
            self.cache_epoch = Some(epoch);
        }
    }

    pub(crate) fn success(&self) -> Answer {
        Answer::success(self.cache_epoch.unwrap_or(0), None)
    }

    /// Leaves out the namespace that a flush of all has come to.
    pub(crate) fn skip(&mut self) {
        let next = match self.step {
            Step::Flush { end } | Step::Confirm { end } => {
                Self::flush(&self.namespace.subsystem, self.namespace.position + 1..end, self.need)
            }
            _ => unreachable!("only a flush covers several namespaces"),
        };
        *self = Self { cache_epoch: self.cache_epoch, ..next };
    }

    fn length(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    /// The size of the buffer that it reads the medium into.
    pub(crate) fn output_bytes(&self) -> usize {
        match self.step {
            Step::Read | Step::Compare { .. } => self.length() as usize,
            Step::Verify { .. } => self.length().min(PORTION_BYTES) as usize,
            Step::CopyIn(_) => PORTION_BYTES as usize,
            _ => 0,
        }
    }

    /// Whether any of its steps changes blocks.
    pub(crate) fn is_write(&self) -> bool {
        self.need == Need::Write
            && !matches!(self.step, Step::Flush { .. } | Step::Confirm { .. } | Step::Done)
    }

    /// Whether its current step does.
    pub(crate) fn changes_blocks(&self) -> bool {
        matches!(
            self.step,
            Step::Write | Step::CopyOut(_) | Step::Zero { .. } | Step::Discard { .. }
        )
    }

    /// `None` for a flush of all that has nothing left to do.
    #[inline]
    pub(crate) fn claim(&self) -> Option<Claim<'_>> {
        let claim = || Claim { namespace: &self.namespace, need: self.need, end: self.bytes.end };
        (self.need != Need::Storage || self.step != Step::Done).then(claim)
    }

    /// What its current step works on.
    pub(crate) fn extent(&self) -> Extent {
        Extent { nsid: self.namespace.export.id, bytes: self.bytes.clone() }
    }

    /// Its data has come. Checks the ranges in that, and finds the first step.
    pub(crate) fn begin(&mut self, buffers: &Buffers) -> Result<(), Status> {
        match self.step {
            Step::Discard { count, .. } => {
                let namespace = &*self.namespace;
                let length = (0..count).try_fold(0, |sum: u64, index| {
                    discarded(namespace, buffers, index)
                        .map(|it| sum.saturating_add(it.end - it.start))
                })?;
                self.is_large = length > SMALL_SWEEP_BYTES;
                self.next_discard(buffers, Step::Done);
            }
            Step::Zero { .. } => self.is_large = self.length() > SMALL_SWEEP_BYTES,
            Step::CopyIn(copying) => {
                let namespace = &*self.namespace;
                let sources = (0..copying.count).map(|index| source(namespace, buffers, index));
                let length = sources
                    .clone()
                    .map(|it| it.map(|it| it.end - it.start))
                    .sum::<Result<u64, _>>()?;
                let destination = copying.to..copying.to + length;
                if length > SWEEP_BYTES as u64 {
                    return Err(Status::SIZE_LIMIT_EXCEEDED);
                } else if destination.end > namespace.export.geometry.bytes() {
                    return Err(Status::LBA_OUT_OF_RANGE);
                } else if sources.flatten().any(|source| overlap(&source, &destination)) {
                    return Err(Status::OVERLAPPING_RANGES);
                }
                self.next_copy(buffers, copying);
            }
            Step::Verify { end } => self.next_verify(self.bytes.start, end),
            _ => {}
        }
        Ok(())
    }

    fn next_discard(&mut self, buffers: &Buffers, otherwise: Step) {
        let Step::Discard { range, count } = self.step else { return };
        let portion = discard_portion(self.namespace.export.geometry.discard_bytes.max(1).into());
        let found = (range..count).find_map(|index| {
            let whole = discarded(&self.namespace, buffers, index).ok()?;
            let start = if index == range { whole.start.max(self.bytes.end) } else { whole.start };
            let end = whole.end.min((start + 1).next_multiple_of(portion));
            (start < end).then_some((Step::Discard { range: index, count }, start..end))
        });
        (self.step, self.bytes) = found.unwrap_or((otherwise, 0..0));
    }

    /// Leaves out what a discard has yet to do.
    pub(crate) fn end_discard(&mut self) {
        (self.step, self.bytes) = (self.settling_step(), 0..0);
    }

    /// What follows a discard or zeroing.
    fn settling_step(&self) -> Step {
        if self.durable { Step::Flush { end: self.namespace.position + 1 } } else { Step::Done }
    }

    fn next_copy(&mut self, buffers: &Buffers, from: Copying) {
        let found = (from.source..from.count).find_map(|index| {
            let done = if index == from.source { from.done } else { 0 };
            let whole = source(&self.namespace, buffers, index).ok()?;
            let start = Some(whole.start + u64::from(done)).filter(|&start| start < whole.end)?;
            let step = Step::CopyIn(Copying { source: index, done, ..from });
            Some((step, start..whole.end.min(start + PORTION_BYTES)))
        });
        (self.step, self.bytes) = found.unwrap_or((Step::Done, 0..0));
    }

    fn next_verify(&mut self, start: u64, end: u64) {
        self.bytes = start..end.min(start + PORTION_BYTES);
        self.step = if start < end { Step::Verify { end } } else { Step::Done };
    }

    /// Where the buffer of its current step is kept.
    pub(crate) fn buffer<'a>(&self, buffers: &'a mut Buffers) -> &'a mut Option<Buf> {
        if self.step == Step::Write { &mut buffers.input } else { &mut buffers.output }
    }

    /// The disk operation of its current step.
    pub(crate) fn operation(&self, buffers: &mut Buffers) -> DiskOperation {
        let (offset, length) = (self.bytes.start, self.length());
        let mut buffer = || {
            let mut buffer =
                self.buffer(buffers).take().expect("a request is admitted with all of its buffers");
            buffer.resize(length as usize);
            buffer
        };
        match self.step {
            Step::Read | Step::Compare { .. } | Step::Verify { .. } | Step::CopyIn(_) => {
                DiskOperation::Read { offset, buffer: buffer() }
            }
            Step::Write | Step::CopyOut(_) => {
                DiskOperation::Write { offset, buffer: buffer(), durable: self.durable }
            }
            Step::Zero { deallocate } => DiskOperation::Zero { offset, length, deallocate },
            Step::Discard { .. } => DiskOperation::Discard { offset, length },
            Step::Flush { .. } => DiskOperation::Flush,
            Step::Confirm { .. } | Step::Done => unreachable!("these steps need no disk"),
        }
    }

    /// Adds the step that has just ended to `tally`, with the time since the command came.
    #[inline]
    pub(crate) fn count(&self, tally: &Tally, result: Result<(), Errno>, nanos: u64) {
        match (result, self.step) {
            (Err(_), _) => tally.media_errors.add(1),
            (_, Step::Read | Step::Compare { .. }) => tally.reads.add(self.length(), nanos),
            (_, Step::Write) => tally.writes.add(self.length(), nanos),
            _ => {}
        }
    }

    /// The step is over, and its buffer is back. Returns the answer if the command has ended.
    pub(crate) fn advance(
        &mut self,
        worker: usize,
        result: Result<(), Errno>,
        buffers: &mut Buffers,
    ) -> Option<Answer> {
        if let Err(error) = result {
            return Some(self.fail(error, self.namespace.tallies.of(worker).media_errors.get()));
        }
        let length = self.length();
        self.has_begun = true;
        match self.step {
            Step::Read | Step::Compare { .. } => {
                self.step = match self.step {
                    Step::Read => return Some(Answer::success(0, buffers.output.take())),
                    _ if buffers.output.as_deref() != buffers.input.as_deref() => {
                        return Some(Answer::refusal(Status::COMPARE_FAILURE));
                    }
                    Step::Compare { then_write: true } => Step::Write,
                    _ => Step::Done,
                };
            }
            Step::Write => self.step = Step::Done,
            Step::Verify { end } => self.next_verify(self.bytes.end, end),
            Step::CopyIn(copying) => {
                (self.step, self.bytes) = (Step::CopyOut(copying), copying.to..copying.to + length)
            }
            Step::CopyOut(copying) => {
                let (done, to) = (copying.done + length as u32, self.bytes.end);
                self.next_copy(buffers, Copying { done, to, ..copying });
            }
            Step::Zero { .. } => (self.step, self.bytes) = (self.settling_step(), 0..0),
            Step::Discard { .. } => self.next_discard(buffers, self.settling_step()),
            Step::Flush { end } => self.step = Step::Confirm { end },
            Step::Confirm { .. } if self.namespace.gate.has_lost_writes() => {
                return Some(Answer::refusal(Status::WRITE_FAULT));
            }
            Step::Confirm { .. } => self.skip(),
            Step::Done => {}
        }
        (self.step == Step::Done).then(|| self.success())
    }

    /// The one place where an error of the medium becomes a status.
    fn fail(&self, error: Errno, count: u64) -> Answer {
        let namespace = &*self.namespace;
        // Linux says "no space" of a write past a device's end, and a removed drive ends at 0.
        let is_gone = error == Errno::NOSPC && namespace.has_shrunk();
        let error = if is_gone { Errno::NODEV } else { error };
        let action = match self.step {
            Step::Flush { .. } => "flush",
            Step::Discard { .. } => "discard",
            _ if self.changes_blocks() => "write",
            _ => "read",
        };
        // A durable write syncs too, and so can be the one to hear of other writes that were lost.
        let synced = matches!(self.step, Step::Flush { .. })
            || matches!(self.step, Step::Write | Step::CopyOut(_))
                && self.durable
                && error == Errno::IO;
        if synced && namespace.caches_writes() {
            namespace.gate.note_lost_writes();
        }
        if count.is_power_of_two() {
            let (label, offset) = (&namespace.export.label, self.bytes.start);
            tracing::error!(
                "cannot {action} {label} at byte {offset}: {error}. Check the drive and its free \
                 space"
            );
        }
        match error {
            Errno::NOMEM | Errno::AGAIN | Errno::CANCELED => Status::INTERNAL_ERROR.into(),
            Errno::NOSPC | Errno::DQUOT | Errno::FBIG => Answer::refusal(Status::CAPACITY_EXCEEDED),
            _ if self.output_bytes() > 0 => Answer::refusal(Status::UNRECOVERED_READ_ERROR),
            Errno::ROFS | Errno::PERM => Answer::refusal(Status::WRITE_PROTECTED),
            _ => Answer::refusal(Status::WRITE_FAULT),
        }
    }
}

/// How much a drive that frees space in units of `unit` is given to discard at a time. It would keep
/// a unit that two portions shared. Linux 6.1 splits off the start of a portion as if units were a
/// power of two, so portions start at multiples of that too, where that leaves them small.
fn discard_portion(unit: u64) -> u64 {
    let both = (unit >> unit.trailing_zeros()) * unit.next_power_of_two();
    DISCARD_PORTION_BYTES.next_multiple_of(if both <= DISCARD_PORTION_BYTES { both } else { unit })
}

fn listed<T: FromBytes>(buffers: &Buffers, index: usize) -> Result<T, Status> {
    let rest = buffers.input.as_deref().and_then(|list| list.get(index * size_of::<T>()..));
    T::read_from_prefix(rest.unwrap_or_default())
        .map(|it| it.0)
        .map_err(|_| Status::SGL_LENGTH_INVALID)
}

/// The bytes of one range of a Dataset Management command.
fn discarded(namespace: &Namespace, buffers: &Buffers, index: usize) -> Result<Range<u64>, Status> {
    let range: DatasetRange = listed(buffers, index)?;
    namespace.locate(range.start.get(), range.blocks.get())
}

/// The bytes of one source of a Copy.
fn source(namespace: &Namespace, buffers: &Buffers, index: u16) -> Result<Range<u64>, Status> {
    let range: CopyRange = listed(buffers, index.into())?;
    namespace.locate(range.start.get(), range.blocks())
}
