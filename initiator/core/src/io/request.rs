//! A request, and the child I/Os that carry it out.
//!
//! A request starts with one child. Whatever exceeds the limits of the path that a child is about
//! to take is split off only then, so each path gets commands within its own limits.

use std::sync::Arc;

use farblock_fabric::{Buf, SplitBuffer, Timestamp};
use farblock_nvme::nvm::{
    BlockRange, Control, CopyRange, CopyTo, DatasetManagement, DatasetRange, IoOpcode,
};
use farblock_nvme::{Command, Lba, Nsid, Status, reservation};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::operation::{BlockIo, Buffer, Completed, IoKind};
use crate::fencing::Lease;
use crate::session::{FlushGoal, Limits};
use crate::types::{Result, raw};

/// The most that one discard covers, so that it ends well within the command timeout.
const MAX_DISCARD_BYTES: u64 = 1 << 30;

pub(super) struct Request {
    pub token: u64,
    pub nsid: Nsid,
    pub kind: IoKind,
    block_shift: u8,
    /// How many of its children have not completed.
    pub children: u32,
    /// The last child's result, or the first error.
    pub outcome: Result<u64>,
    /// The caller's buffer, once it has been split.
    split_buffer: Option<SplitBuffer>,
    /// The state of a compare-and-write.
    pub fused: Option<Box<FusedPair>>,
}

/// The Compare and the Write of a compare-and-write. They share one [`ChildIo`].
#[derive(Default)]
pub(super) struct FusedPair {
    /// What is written. The child has what is compared.
    pub write_data: Option<Buf>,
    /// The status of the Compare and of the Write, where they have come.
    pub statuses: [Option<Status>; 2],
    /// How many of the two commands the connection still has.
    pub in_flight: u8,
    /// The result in the Write's CQE.
    pub result: u64,
}

/// The part of a request that has yet to be split, or that one command carries out.
#[derive(Default)]
pub(super) struct ChildIo {
    /// The key of its request.
    pub request: usize,
    offset: u64,
    length: u64,
    /// While the child is in flight, the connection has its buffer.
    pub buffer: Option<Buf>,
    /// When it was last sent. Zero if it never was.
    pub sent_at: Timestamp,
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
    /// The writes that it must make durable, if it is a flush.
    pub flush: Option<FlushGoal>,
}

impl ChildIo {
    /// A child without a range or data.
    pub fn of(request: usize) -> Self {
        Self { request, ..Self::default() }
    }
}

/// Whether a command that failed with this status was refused before it had any effect.
pub(super) fn did_nothing(status: Status) -> bool {
    let refusals = [Status::TRANSIENT_TRANSPORT_ERROR, Status::AUTHENTICATION_REQUIRED];
    status.is_path_error() || refusals.contains(&status.kind())
}

impl Request {
    /// Makes the request with this `key`, and its first child, of an operation that was checked.
    #[inline]
    pub fn new(
        key: usize,
        token: u64,
        nsid: Nsid,
        block_size: u32,
        operation: BlockIo,
    ) -> (Self, ChildIo) {
        let BlockIo { kind, offset, length, buffer } = operation;
        let mut buffer = buffer.map(|buffer| buffer.0);
        let (mut split_buffer, mut fused) = (None, None);
        if matches!(kind, IoKind::CompareAndWrite { .. })
            && let Some(mut rest) = buffer.take()
        {
            let whole = split_buffer.insert(SplitBuffer::new(&mut rest));
            buffer = Some(whole.cut(&mut rest, length as usize));
            fused = Some(Box::new(FusedPair { write_data: Some(rest), ..FusedPair::default() }));
        }
        let block_shift = block_size.trailing_zeros() as u8;
        let request = Self {
            token,
            nsid,
            kind,
            block_shift,
            children: 1,
            outcome: Ok(0),
            split_buffer,
            fused,
        };
        (request, ChildIo { offset, length, buffer, ..ChildIo::of(key) })
    }

    /// If `child` is too much for one command, splits as much as fits off its front.
    pub fn split(&mut self, child: &mut ChildIo, limits: &Limits) -> Option<ChildIo> {
        let blocks = |count: u32| u64::from(count) << self.block_shift;
        let within_nlb = |bytes: u64| bytes.clamp(blocks(1), blocks(BlockRange::MAX_BLOCKS));
        let max_bytes = match (&self.kind, &child.buffer) {
            (IoKind::Read | IoKind::Write { .. }, Some(buffer)) => {
                limits.mdts_bytes.min(buffer.contiguous_bytes() as u64)
            }
            (IoKind::WriteZeroes { .. }, _) => within_nlb(limits.write_zeroes_bytes),
            (IoKind::Verify, _) => within_nlb(limits.verify_bytes),
            (IoKind::Copy { .. }, _) => {
                blocks(self.copy_sources(child).iter().map(CopyRange::blocks).sum())
            }
            (IoKind::Discard, _) => blocks(limits.discard_blocks).min(MAX_DISCARD_BYTES),
            _ => return None,
        };
        if child.length <= max_bytes {
            return None;
        }
        let buffer = child.buffer.as_mut().map(|rest| {
            let whole = self.split_buffer.get_or_insert_with(|| SplitBuffer::new(rest));
            whole.cut(rest, max_bytes as usize)
        });
        let front = ChildIo {
            offset: child.offset,
            length: max_bytes,
            buffer,
            stuck_since: child.stuck_since.take(),
            retries: child.retries,
            lost_on: child.lost_on,
            ..ChildIo::of(child.request)
        };
        child.offset += max_bytes;
        child.length -= max_bytes;
        self.children += 1;
        Some(front)
    }

    /// The SQE of a child that fits one command. For a fused pair, that of the Write.
    pub fn sqe(&self, child: &ChildIo) -> Command {
        let nsid = self.nsid.0;
        let over_blocks = |opcode, control| self.block_sqe(opcode, child, control);
        let fua = |durable| Control::new().with_force_unit_access(durable);
        match self.kind {
            IoKind::Read => over_blocks(IoOpcode::READ, Control::new()),
            IoKind::Verify => over_blocks(IoOpcode::VERIFY, Control::new()),
            IoKind::Write { durable } | IoKind::CompareAndWrite { durable } => {
                over_blocks(IoOpcode::WRITE, fua(durable))
            }
            IoKind::WriteZeroes { deallocate } => {
                over_blocks(IoOpcode::WRITE_ZEROES, Control::new().with_deallocate(deallocate))
            }
            IoKind::Flush => Command::new(IoOpcode::FLUSH.0, nsid, [U32::ZERO; 6]),
            IoKind::Discard => {
                Command::new(IoOpcode::DATASET_MANAGEMENT.0, nsid, DatasetManagement::deallocate(1))
            }
            IoKind::Copy { durable, .. } => {
                let ranges = self.copy_sources(child).len();
                let to = CopyTo::new(self.blocks(child).0.into(), ranges, fua(durable));
                Command::new(IoOpcode::COPY.0, nsid, to)
            }
            IoKind::Reserve { action, persist } => action.encode(self.nsid, persist).0,
            IoKind::ReportReservations => {
                report_sqe(self.nsid, child.buffer.as_ref().map_or(0, |buffer| buffer.len()))
            }
            IoKind::Raw(command) => raw::sanitize(&command, self.nsid),
        }
    }

    pub fn block_sqe(&self, opcode: IoOpcode, child: &ChildIo, control: Control) -> Command {
        let (start, blocks) = self.blocks(child);
        Command::new(opcode.0, self.nsid.0, BlockRange::new(start.into(), blocks, control))
    }

    /// Shows `take` the data of a child's first command, if the kind [has a
    /// list](IoKind::has_list).
    pub fn with_list<T>(&self, child: &ChildIo, take: impl FnOnce(&[u8]) -> T) -> T {
        match self.kind {
            IoKind::Copy { .. } => take(self.copy_sources(child).as_bytes()),
            IoKind::Reserve { action, persist } => take(&action.encode(self.nsid, persist).1),
            _ => {
                let (start, blocks) = self.blocks(child);
                let (start, blocks) = (start.into(), blocks.into());
                take(DatasetRange { context: U32::ZERO, blocks, start }.as_bytes())
            }
        }
    }

    /// The source list of a child's first command, if the request is a copy.
    fn copy_sources(&self, child: &ChildIo) -> Vec<CopyRange> {
        let IoKind::Copy { sources, .. } = &self.kind else { return Vec::new() };
        sources.list(child.offset, child.length, self.block_shift)
    }

    /// A child's first block, and how many it has.
    fn blocks(&self, child: &ChildIo) -> (Lba, u32) {
        (Lba(child.offset >> self.block_shift), (child.length >> self.block_shift) as u32)
    }

    /// Takes in a child's outcome. For the last child, gives its buffer for [`Request::finish`].
    pub fn child_completed(
        &mut self,
        mut buffer: Option<Buf>,
        outcome: Result<u64>,
    ) -> Option<Option<Buf>> {
        if self.outcome.is_ok() {
            self.outcome = outcome;
        }
        if let Some(whole) = &mut self.split_buffer {
            let write_data = self.fused.as_mut().and_then(|pair| pair.write_data.take());
            for part in buffer.take().into_iter().chain(write_data) {
                whole.take_back(part);
            }
        }
        self.children -= 1;
        (self.children == 0).then_some(buffer)
    }

    pub fn finish(self, buffer: Option<Buf>) -> Completed {
        let buffer = self.split_buffer.map(SplitBuffer::finish).or(buffer).map(Buffer);
        Completed { token: self.token, result: self.outcome, buffer }
    }
}

/// A Reservation Report of so many bytes.
pub(super) fn report_sqe(nsid: Nsid, bytes: usize) -> Command {
    Command::new(IoOpcode::RESERVATION_REPORT.0, nsid.0, reservation::Report::new(bytes as u32))
}
