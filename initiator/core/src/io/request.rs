//! A request, which is what one command carries out, and its SQE.
//!
//! An operation starts as one request. Whatever exceeds the limits of the path that a request is
//! about to take is split off only then, so each path gets commands within its own limits. Only an
//! operation that is split, fused or cancelled has a [`Parent`], and only a request that has met
//! trouble has a [`Recovery`].

use std::mem;
use std::sync::Arc;

use farblock_fabric::{Buf, SplitBuffer, Timestamp, UserSlice};
use farblock_nvme::nvm::{
    BlockRange, Control, CopyRange, CopyTo, DatasetManagement, DatasetRange, IoOpcode,
};
use farblock_nvme::{Command, Lba, Nsid, Status, reservation};
use slab::Slab;
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::operation::{BlockIo, IoKind};
use crate::fencing::Lease;
use crate::session::{FlushGoal, Limits};
use crate::types::{Memory, PathCounters, Result, raw};

/// The most that one discard covers, so that it ends well within the command timeout.
const MAX_DISCARD_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub(super) struct Request {
    /// False for a free slot of the table.
    pub is_in_use: bool,
    /// The token of its operation.
    pub token: u64,
    pub nsid: Nsid,
    pub kind: IoKind,
    block_shift: u8,
    offset: u64,
    length: u64,
    /// While the request is in flight, the connection has its buffer.
    pub buffer: Option<Buf>,
    /// The application's memory that it reads or writes. It then has a buffer only in flight.
    pub user: Option<UserSlice>,
    /// When it was last sent. Zero if it never was.
    pub sent_at: Timestamp,
    /// The key of its parent.
    pub parent: Option<u32>,
    pub recovery: Option<Box<Recovery>>,
    /// The state of a compare-and-write.
    pub fused: Option<Box<FusedPair>>,
    /// The writes that it must make durable, if it is a flush.
    pub flush: Option<Box<FlushGoal>>,
}

/// An operation that has been split or cancelled, or whose buffer a fused pair shares.
pub(super) struct Parent {
    /// How many of its requests have not completed.
    pub children: u32,
    /// The last request's result, or the first error.
    pub outcome: Result<u64>,
    /// The caller's buffer, once it has been split.
    split_buffer: Option<SplitBuffer>,
    /// What its requests' memory belongs to, if the engine has to keep that.
    pub memory: Vec<Memory>,
    /// It has been cancelled, and a queue that still has a command of it then is closed.
    pub abort_at: Timestamp,
}

/// The Compare and the Write of a compare-and-write. They share one [`Request`].
#[derive(Default)]
pub(super) struct FusedPair {
    /// What is written. The request has what is compared.
    pub write_data: Option<Buf>,
    /// The status of the Compare and of the Write, where they have come.
    pub statuses: [Option<Status>; 2],
    /// How many of the two commands the connection still has.
    pub in_flight: u8,
    /// The result in the Write's CQE.
    pub result: u64,
}

/// What has gone wrong with a request so far.
#[derive(Default)]
pub(super) struct Recovery {
    /// Since when it has been failing or waiting for a path. Its deadline counts from then.
    pub stuck_since: Option<Timestamp>,
    /// How often the target has failed it, or broken the protocol while it was in flight.
    pub retries: u8,
    /// It is not sent again before then.
    pub retry_at: Timestamp,
    /// The path that last left it unanswered.
    pub lost_on: Option<usize>,
    /// A lost controller that may still carry it out.
    pub in_doubt: Option<Arc<Lease>>,
    /// It may have run and must not run twice, so it only waits for that controller's fence.
    pub may_have_run: bool,
}

/// Whether a command that failed with this status was refused before it had any effect.
pub(super) fn did_nothing(status: Status) -> bool {
    let refusals = [Status::TRANSIENT_TRANSPORT_ERROR, Status::AUTHENTICATION_REQUIRED];
    status.is_path_error() || refusals.contains(&status.kind())
}

impl Request {
    /// Counts a request whose command has succeeded.
    #[inline(always)]
    pub fn count(&self, counters: &mut PathCounters, now: Timestamp) {
        let (commands, bytes) = match self.kind {
            IoKind::Read => (&mut counters.reads, &mut counters.bytes_read),
            IoKind::Write { .. } => (&mut counters.writes, &mut counters.bytes_written),
            _ => return,
        };
        (*commands, *bytes) = (*commands + 1, *bytes + self.length);
        counters.nanos += now.0.saturating_sub(self.sent_at.0);
    }

    /// Makes a slot that has just been opened the request for all of a checked operation.
    #[inline(always)]
    pub fn fill(&mut self, token: u64, nsid: Nsid, block_size: u32, operation: BlockIo) {
        let BlockIo { kind, offset, length, buffer, user } = operation;
        (self.token, self.nsid, self.offset, self.length) = (token, nsid, offset, length);
        self.block_shift = block_size.trailing_zeros() as u8;
        self.sent_at = Timestamp::default();
        (self.buffer, self.user) = (buffer.map(|buffer| buffer.0), user);
        // Only a read or a write leaves its kind in a free slot, and that owns nothing.
        mem::forget(mem::replace(&mut self.kind, kind));
    }

    /// Whether it is all of a read or a write, and has met no trouble.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        matches!(self.kind, IoKind::Read | IoKind::Write { .. })
            && self.parent.is_none()
            && self.recovery.is_none()
    }

    pub fn recovery(&mut self) -> &mut Recovery {
        self.recovery.get_or_insert_default()
    }

    /// The path that last left it unanswered.
    #[inline]
    pub fn lost_on(&self) -> Option<usize> {
        self.recovery.as_ref()?.lost_on
    }

    /// Its parent, which is made if it has none.
    pub fn parent<'a>(&mut self, parents: &'a mut Slab<Parent>) -> &'a mut Parent {
        let new = || parents.insert(Parent::new());
        let key = self.parent.map(|key| key as usize).unwrap_or_else(new);
        self.parent = Some(key as u32);
        &mut parents[key]
    }

    /// Another request of the same operation, for the first `length` bytes of this one.
    pub fn split_off(&mut self, length: u64, parents: &mut Slab<Parent>) -> Self {
        let parent = self.parent(parents);
        parent.children += 1;
        let buffer = self.buffer.as_mut().map(|rest| parent.cut(rest, length));
        let recovery = self.recovery.as_mut().map(|it| {
            let (stuck_since, retries, lost_on) = (it.stuck_since.take(), it.retries, it.lost_on);
            Box::new(Recovery { stuck_since, retries, lost_on, ..Recovery::default() })
        });
        let (kind, sent_at) = (self.kind.clone(), Timestamp::default());
        let user;
        (user, self.user) = self.user.map(|all| all.split_at(length as usize)).unzip();
        let (fused, flush) = (None, None);
        let front = Self { kind, length, buffer, user, sent_at, recovery, fused, flush, ..*self };
        self.offset += length;
        self.length -= length;
        front
    }

    /// Divides the buffer of a compare-and-write between its two commands.
    pub fn prepare_fused(&mut self, parents: &mut Slab<Parent>) {
        let mut write_data = self.buffer.take();
        let parent = self.parent(parents);
        self.buffer = write_data.as_mut().map(|rest| parent.cut(rest, self.length));
        self.fused = Some(Box::new(FusedPair { write_data, ..FusedPair::default() }));
    }

    /// How much of the request one command takes, if that is not all of it.
    #[inline(always)]
    pub fn split_point(&self, limits: &Limits) -> Option<u64> {
        let max_bytes = match (&self.kind, &self.buffer) {
            (IoKind::Read | IoKind::Write { .. }, Some(buffer)) => {
                limits.mdts_bytes.min(buffer.contiguous_bytes() as u64)
            }
            _ => self.max_unbuffered_bytes(limits),
        };
        (self.length > max_bytes).then_some(max_bytes)
    }

    #[inline(never)]
    fn max_unbuffered_bytes(&self, limits: &Limits) -> u64 {
        let blocks = |count: u32| u64::from(count) << self.block_shift;
        let within_nlb = |bytes: u64| bytes.clamp(blocks(1), blocks(BlockRange::MAX_BLOCKS));
        match self.kind {
            IoKind::WriteZeroes { .. } => within_nlb(limits.write_zeroes_bytes),
            IoKind::Verify => within_nlb(limits.verify_bytes),
            IoKind::Copy { .. } => blocks(self.copy_sources().iter().map(CopyRange::blocks).sum()),
            IoKind::Discard => blocks(limits.discard_blocks).min(MAX_DISCARD_BYTES),
            _ => u64::MAX,
        }
    }

    /// The SQE of a read or a write that fits one command. `None` for any other request.
    #[inline(always)]
    pub fn transfer_sqe(&self) -> Option<Command> {
        let (opcode, durable) = match self.kind {
            IoKind::Read => (IoOpcode::READ, false),
            IoKind::Write { durable } => (IoOpcode::WRITE, durable),
            _ => return None,
        };
        Some(self.block_sqe(opcode, Control::new().with_force_unit_access(durable)))
    }

    /// The SQE of a request that fits one command. For a fused pair, that of the Write.
    pub fn sqe(&self) -> Command {
        let nsid = self.nsid.0;
        let over_blocks = |opcode, control| self.block_sqe(opcode, control);
        let fua = |durable| Control::new().with_force_unit_access(durable);
        match self.kind {
            IoKind::Read | IoKind::Write { .. } => self.transfer_sqe().expect("it is a transfer"),
            IoKind::Verify => over_blocks(IoOpcode::VERIFY, Control::new()),
            IoKind::CompareAndWrite { durable } => over_blocks(IoOpcode::WRITE, fua(durable)),
            IoKind::WriteZeroes { deallocate } => {
                over_blocks(IoOpcode::WRITE_ZEROES, Control::new().with_deallocate(deallocate))
            }
            IoKind::Flush => Command::new(IoOpcode::FLUSH.0, nsid, [U32::ZERO; 6]),
            IoKind::Discard => {
                Command::new(IoOpcode::DATASET_MANAGEMENT.0, nsid, DatasetManagement::deallocate(1))
            }
            IoKind::Copy { durable, .. } => {
                let ranges = self.copy_sources().len();
                let to = CopyTo::new(self.blocks().0.into(), ranges, fua(durable));
                Command::new(IoOpcode::COPY.0, nsid, to)
            }
            IoKind::Reserve { action, persist } => action.encode(self.nsid, persist).0,
            IoKind::ReportReservations => {
                report_sqe(self.nsid, self.buffer.as_ref().map_or(0, |buffer| buffer.len()))
            }
            IoKind::Raw(ref command) => raw::sanitize(command, self.nsid),
        }
    }

    #[inline(always)]
    pub fn block_sqe(&self, opcode: IoOpcode, control: Control) -> Command {
        let (start, blocks) = self.blocks();
        Command::new(opcode.0, self.nsid.0, BlockRange::new(start.into(), blocks, control))
    }

    /// Shows `take` the data of the request's first command, if the kind [has a
    /// list](IoKind::has_list).
    pub fn with_list<T>(&self, take: impl FnOnce(&[u8]) -> T) -> T {
        match self.kind {
            IoKind::Copy { .. } => take(self.copy_sources().as_bytes()),
            IoKind::Reserve { action, persist } => take(&action.encode(self.nsid, persist).1),
            _ => {
                let (start, blocks) = self.blocks();
                let (start, blocks) = (start.into(), blocks.into());
                take(DatasetRange { context: U32::ZERO, blocks, start }.as_bytes())
            }
        }
    }

    /// The source list of the request's first command, if it is a copy.
    fn copy_sources(&self) -> Vec<CopyRange> {
        let IoKind::Copy { sources, .. } = &self.kind else { return Vec::new() };
        sources.list(self.offset, self.length, self.block_shift)
    }

    /// The request's first block, and how many it has.
    #[inline]
    fn blocks(&self) -> (Lba, u32) {
        (Lba(self.offset >> self.block_shift), (self.length >> self.block_shift) as u32)
    }
}

impl Parent {
    fn new() -> Self {
        let (split_buffer, memory, abort_at) = (None, Vec::new(), Timestamp::NEVER);
        Self { children: 1, outcome: Ok(0), split_buffer, memory, abort_at }
    }

    fn cut(&mut self, rest: &mut Buf, bytes: u64) -> Buf {
        self.split_buffer.get_or_insert_with(|| SplitBuffer::new(rest)).cut(rest, bytes as usize)
    }

    /// Takes in a request's outcome, and its parts of a split buffer. True for the last request.
    pub fn child_completed(&mut self, child: &mut Request, outcome: Result<u64>) -> bool {
        if self.outcome.is_ok() {
            self.outcome = outcome;
        }
        if let Some(whole) = &mut self.split_buffer {
            let write_data = child.fused.as_mut().and_then(|pair| pair.write_data.take());
            for part in child.buffer.take().into_iter().chain(write_data) {
                whole.take_back(part);
            }
        }
        self.children -= 1;
        self.children == 0
    }

    /// The operation's outcome, buffer and memory, given the `buffer` of its last request.
    pub fn finish(self, buffer: Option<Buf>) -> (Result<u64>, Option<Buf>, Vec<Memory>) {
        (self.outcome, self.split_buffer.map(SplitBuffer::finish).or(buffer), self.memory)
    }
}

/// A Reservation Report of so many bytes.
pub(super) fn report_sqe(nsid: Nsid, bytes: usize) -> Command {
    Command::new(IoOpcode::RESERVATION_REPORT.0, nsid.0, reservation::Report::new(bytes as u32))
}
