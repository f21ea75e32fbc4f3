//! The commands that reach a medium. Each is a short series of disk operations, one at a time.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use farblock_fabric::Buf;
use farblock_fabric::io::{DiskOperation, Errno};
use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_nvme::nvm::{BlockRange, DatasetManagement, DatasetRange, IoOpcode};
use farblock_nvme::{ALL_NAMESPACES, Command, Status};
use zerocopy::FromBytes;

use super::Answer;
use crate::catalog::{Namespace, Subsystem};
use crate::controller::Controller;
use crate::roster::Extent;

/// A command that has been checked.
#[derive(Debug)]
pub(crate) struct Job {
    /// Where its namespace is among the subsystem's.
    position: usize,
    step: Step,
    /// What the step works on.
    bytes: Range<u64>,
    /// What it changes must be on stable media before it ends.
    durable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Read,
    Write,
    Compare,
    Zero {
        deallocate: bool,
    },
    /// The ranges from `next` up to `count` are still to come.
    Discard {
        next: usize,
        count: usize,
    },
    /// The namespaces up to `end` that have a cache are still to come.
    Flush {
        end: usize,
    },
    /// Makes the command's own zeroing or discarding durable.
    Sync,
    Done,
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
    /// Checks all that can be checked before any data moves.
    pub(crate) fn parse(
        command: &Command,
        subsystem: &Subsystem,
        controller: &Controller,
    ) -> Result<Self, Status> {
        let (opcode, nsid, data) =
            (IoOpcode(command.opcode), command.nsid.get(), command.sgl.length() as usize);
        let blocks: BlockRange = command.arguments();
        let step = match opcode {
            IoOpcode::FLUSH if data != 0 => return Err(Status::SGL_LENGTH_INVALID),
            IoOpcode::FLUSH if nsid == ALL_NAMESPACES => return Ok(Self::flush_all(subsystem)),
            IoOpcode::FLUSH => {
                return subsystem.position(nsid).map(|at| Self::flush(subsystem, at..at + 1));
            }
            IoOpcode::READ => Step::Read,
            IoOpcode::WRITE => Step::Write,
            IoOpcode::COMPARE => Step::Compare,
            IoOpcode::WRITE_ZEROES => Step::Zero { deallocate: blocks.control.deallocate() },
            IoOpcode::DATASET_MANAGEMENT => {
                Step::Discard { next: 0, count: command.arguments::<DatasetManagement>().ranges() }
            }
            _ => return Err(Status::INVALID_OPCODE),
        };
        let position = subsystem.position(nsid)?;
        let namespace = &subsystem.namespaces[position];
        let durable = !namespace.caches_writes() || controller.write_through.load(Relaxed);
        let mut job = Self { position, step, bytes: 0..0, durable };
        let fits = if let Step::Discard { count, .. } = step {
            if !command.arguments::<DatasetManagement>().attributes.deallocate() {
                job.step = Step::Done;
            }
            // Linux sends a whole page, however few ranges it holds.
            data >= count * size_of::<DatasetRange>()
        } else {
            job.bytes = namespace.locate(blocks.start.get(), blocks.blocks())?;
            job.durable |= blocks.control.force_unit_access();
            data as u64 == if opcode == IoOpcode::WRITE_ZEROES { 0 } else { job.length() }
        };
        if job.changes_blocks() && namespace.export.read_only {
            Err(Status::WRITE_PROTECTED)
        } else if data > MAX_TRANSFER_BYTES {
            Err(Status::INVALID_FIELD)
        } else if !fits {
            Err(Status::SGL_LENGTH_INVALID)
        } else {
            Ok(job)
        }
    }

    pub(crate) fn flush_all(subsystem: &Subsystem) -> Self {
        Self::flush(subsystem, 0..subsystem.namespaces.len())
    }

    fn flush(subsystem: &Subsystem, mut positions: Range<usize>) -> Self {
        let end = positions.end;
        let first = positions.find(|&position| subsystem.namespaces[position].caches_writes());
        let (position, step) = first.map_or((0, Step::Done), |first| (first, Step::Flush { end }));
        Self { position, step, bytes: 0..0, durable: true }
    }

    fn length(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    /// Whether it reads the medium into a buffer.
    pub(crate) fn needs_output(&self) -> bool {
        matches!(self.step, Step::Read | Step::Compare)
    }

    /// Whether its current step does.
    pub(crate) fn changes_blocks(&self) -> bool {
        matches!(self.step, Step::Write | Step::Zero { .. } | Step::Discard { .. })
    }

    pub(crate) fn namespace<'a>(&self, subsystem: &'a Subsystem) -> &'a Namespace {
        &subsystem.namespaces[self.position]
    }

    /// What its current step works on.
    pub(crate) fn extent(&self, subsystem: &Subsystem) -> Extent {
        Extent { nsid: self.namespace(subsystem).export.id, bytes: self.bytes.clone() }
    }

    /// Its data has come. Returns the answer if no disk operation is needed.
    pub(crate) fn begin(&mut self, subsystem: &Subsystem, buffers: &Buffers) -> Option<Answer> {
        if let Step::Discard { count, .. } = self.step {
            let namespace = self.namespace(subsystem);
            if let Some(status) =
                (0..count).find_map(|index| range(namespace, buffers, index).err())
            {
                return Some(Answer::refusal(status));
            }
            self.next_range(namespace, buffers, Step::Done);
        }
        (self.step == Step::Done).then(|| Status::SUCCESS.into())
    }

    fn next_range(&mut self, namespace: &Namespace, buffers: &Buffers, otherwise: Step) {
        let Step::Discard { next, count } = self.step else { return };
        let found = (next..count).find_map(|index| {
            let bytes = range(namespace, buffers, index).ok().filter(|bytes| !bytes.is_empty())?;
            Some((Step::Discard { next: index + 1, count }, bytes))
        });
        (self.step, self.bytes) = found.unwrap_or((otherwise, 0..0));
    }

    /// The disk operation of its current step.
    pub(crate) fn operation(&self, buffers: &mut Buffers) -> DiskOperation {
        let (offset, length) = (self.bytes.start, self.length());
        let admitted = "a request is admitted with all of its buffers";
        match self.step {
            Step::Read | Step::Compare => {
                DiskOperation::Read { offset, buffer: buffers.output.take().expect(admitted) }
            }
            Step::Write => {
                let buffer = buffers.input.take().expect(admitted);
                DiskOperation::Write { offset, buffer, durable: self.durable }
            }
            Step::Zero { deallocate } => DiskOperation::Zero { offset, length, deallocate },
            Step::Discard { .. } => DiskOperation::Discard { offset, length },
            Step::Flush { .. } | Step::Sync | Step::Done => DiskOperation::Flush,
        }
    }

    /// That operation is over, and has given `buffer` back. Returns the answer if it was the last.
    pub(crate) fn advance(
        &mut self,
        subsystem: &Subsystem,
        worker: usize,
        (result, buffer): (Result<(), Errno>, Option<Buf>),
        buffers: &Buffers,
    ) -> Option<Answer> {
        let namespace = self.namespace(subsystem);
        let tally = &namespace.tallies[worker];
        if let Err(error) = result {
            return Some(self.fail(namespace, error, tally.media_errors.add(1)));
        }
        let settle = if self.durable { Step::Sync } else { Step::Done };
        match self.step {
            Step::Read | Step::Compare => {
                tally.reads.add(1);
                tally.bytes_read.add(self.length());
                return Some(match self.step {
                    Step::Read => Answer::success(0, buffer),
                    _ if buffer.as_deref() == buffers.input.as_deref() => Status::SUCCESS.into(),
                    _ => Answer::refusal(Status::COMPARE_FAILURE),
                });
            }
            Step::Write => {
                tally.writes.add(1);
                tally.bytes_written.add(self.length());
                self.step = Step::Done;
            }
            Step::Zero { .. } => (self.step, self.bytes) = (settle, 0..0),
            Step::Discard { .. } => self.next_range(namespace, buffers, settle),
            Step::Flush { .. } if namespace.has_lost_writes() => {
                return Some(Answer::refusal(Status::WRITE_FAULT));
            }
            Step::Flush { end } => *self = Self::flush(subsystem, self.position + 1..end),
            Step::Sync | Step::Done => self.step = Step::Done,
        }
        (self.step == Step::Done).then(|| Status::SUCCESS.into())
    }

    /// The one place where an error of the medium becomes a status.
    fn fail(&self, namespace: &Namespace, error: Errno, count: u64) -> Answer {
        // A durable write syncs too, and so can be the one to hear of other writes that were lost.
        let synced = matches!(self.step, Step::Flush { .. } | Step::Sync)
            || self.step == Step::Write && self.durable && error == Errno::IO;
        if synced && namespace.caches_writes() {
            namespace.note_lost_writes();
        }
        if count.is_power_of_two() {
            let action = match self.step {
                Step::Read | Step::Compare => "read",
                Step::Write | Step::Zero { .. } => "write",
                Step::Discard { .. } => "discard",
                Step::Flush { .. } | Step::Sync | Step::Done => "flush",
            };
            let (label, offset) = (&namespace.export.label, self.bytes.start);
            tracing::error!(
                "cannot {action} {label} at byte {offset}: {error}. Check the drive and its free space"
            );
        }
        match error {
            Errno::NOMEM | Errno::AGAIN | Errno::CANCELED => Status::INTERNAL_ERROR.into(),
            Errno::NOSPC | Errno::DQUOT | Errno::FBIG => Answer::refusal(Status::CAPACITY_EXCEEDED),
            _ if self.needs_output() => Answer::refusal(Status::UNRECOVERED_READ_ERROR),
            Errno::ROFS | Errno::PERM => Answer::refusal(Status::WRITE_PROTECTED),
            _ => Answer::refusal(Status::WRITE_FAULT),
        }
    }
}

/// The bytes of one range of a Dataset Management command.
fn range(namespace: &Namespace, buffers: &Buffers, index: usize) -> Result<Range<u64>, Status> {
    let list =
        buffers.input.as_deref().and_then(|list| list.get(index * size_of::<DatasetRange>()..));
    let (range, _) = DatasetRange::read_from_prefix(list.unwrap_or_default())
        .map_err(|_| Status::SGL_LENGTH_INVALID)?;
    namespace.locate(range.start.get(), range.blocks.get())
}
