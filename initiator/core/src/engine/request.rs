//! An application's request, and the pieces in which it travels.
//!
//! A request starts as one piece. Whatever is too much for the path that it is about to take is
//! cut off then, so each path gets commands within its own limits.

use std::sync::Arc;

use farblock_fabric::{Buf, SplitBuffer, Timestamp};
use farblock_nvme::nvm::{
    BlockRange, Control, CopyRange, CopyTo, DatasetManagement, DatasetRange, IoOpcode,
};
use farblock_nvme::reservation::Report;
use farblock_nvme::{Command, Direction};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::copy::Sources;
use super::pair::Pair;
use crate::lease::Lease;
use crate::polled::{Buffer, Completed, Operation};
use crate::reservation::Action;
use crate::session::{Due, Limits};
use crate::{Error, NamespaceInfo, raw};

/// The most that one discard covers, so that it ends well within a command's time.
const DISCARD_BYTES: u64 = 1 << 30;

#[derive(Debug)]
pub(super) enum Kind {
    Read,
    Write { durable: bool },
    Flush,
    Discard,
    WriteZeroes { deallocate: bool },
    CompareAndWrite(Pair),
    Copy { sources: Box<Sources>, durable: bool },
    Verify,
    Reserve { action: Action, persist: bool },
    Report,
    Raw(Command),
}

impl Kind {
    /// Whether a late copy of it could undo a newer write, or change who may make one.
    pub(super) fn changes_blocks(&self) -> bool {
        match self {
            Self::Read | Self::Flush | Self::Verify | Self::Report => false,
            Self::Raw(command) => command.direction() != Direction::ToHost,
            _ => true,
        }
    }

    /// If it writes, whether it asks for stable media.
    #[inline]
    pub(super) fn is_durable_write(&self) -> Option<bool> {
        match *self {
            Self::Write { durable }
            | Self::CompareAndWrite(Pair { durable, .. })
            | Self::Copy { durable, .. } => Some(durable),
            Self::WriteZeroes { .. } | Self::Discard => Some(false),
            _ => None,
        }
    }

    /// Whether it could do something else the second time.
    pub(super) fn runs_once(&self) -> bool {
        matches!(self, Self::CompareAndWrite(_) | Self::Reserve { .. })
    }

    /// How many entries of a queue a piece takes.
    pub(super) fn commands(&self) -> usize {
        if matches!(self, Self::CompareAndWrite(_)) { 2 } else { 1 }
    }

    /// Whether its commands' data is made by the engine, and is not the application's.
    pub(super) fn has_list(&self) -> bool {
        matches!(self, Self::Discard | Self::Copy { .. } | Self::Reserve { .. })
    }
}

pub(super) struct Request {
    pub token: u64,
    pub nsid: u32,
    pub kind: Kind,
    pub block_shift: u8,
    /// How many of its pieces are not over.
    pub pieces: u32,
    /// The last result, or the first error.
    pub outcome: Result<u64, Error>,
    /// The buffer, once it has been cut.
    lender: Option<SplitBuffer>,
}

pub(super) struct Piece {
    pub request: usize,
    pub offset: u64,
    pub length: u64,
    /// While it is in flight, its link has this.
    pub buffer: Option<Buf>,
    /// When it was last sent.
    pub sent_at: Timestamp,
    /// Since when things have gone wrong for it.
    pub stuck_since: Option<Timestamp>,
    /// How often the target has failed it, or misbehaved while it was in flight.
    pub strikes: u8,
    /// Not to be sent before then.
    pub not_before: Timestamp,
    /// The path that last left it unanswered.
    pub lost_on: Option<usize>,
    /// A lost controller that may still carry it out.
    pub in_doubt: Option<Arc<Lease>>,
    /// It may have been carried out and must not be twice, so it only waits for that fence.
    pub spent: bool,
    /// The writes that it must cover, if it is a flush.
    pub due: Option<Due>,
}

/// Splits an operation into its request and its first piece.
pub(super) fn open(token: u64, nsid: u32, operation: Operation, place: usize) -> (Request, Piece) {
    let (kind, offset, length, buffer) = match operation {
        Operation::Read { offset, buffer } => {
            (Kind::Read, offset, buffer.len() as u64, Some(buffer))
        }
        Operation::Write { offset, buffer, durable } => {
            (Kind::Write { durable }, offset, buffer.len() as u64, Some(buffer))
        }
        Operation::Flush => (Kind::Flush, 0, 0, None),
        Operation::Discard { offset, length } => (Kind::Discard, offset, length, None),
        Operation::WriteZeroes { offset, length, deallocate } => {
            (Kind::WriteZeroes { deallocate }, offset, length, None)
        }
        Operation::CompareAndWrite { offset, buffer, durable } => (
            Kind::CompareAndWrite(Pair::new(durable)),
            offset,
            buffer.len() as u64 / 2,
            Some(buffer),
        ),
        Operation::Copy { sources, offset, durable } => {
            let sources = Box::new(Sources::new(sources, offset));
            let length = sources.bytes();
            (Kind::Copy { sources, durable }, offset, length, None)
        }
        Operation::Verify { offset, length } => (Kind::Verify, offset, length, None),
        Operation::Reserve(action) => (Kind::Reserve { action, persist: false }, 0, 0, None),
        Operation::ReportReservations { buffer } => {
            (Kind::Report, 0, buffer.len() as u64, Some(buffer))
        }
        Operation::Raw { command, buffer } => (Kind::Raw(command), 0, 0, buffer),
    };
    let request =
        Request { token, nsid, kind, block_shift: 0, pieces: 1, outcome: Ok(0), lender: None };
    (request, Piece::new(place, offset, length, buffer.map(|buffer| buffer.0)))
}

impl Piece {
    pub(super) fn new(request: usize, offset: u64, length: u64, buffer: Option<Buf>) -> Self {
        let never = Timestamp::default();
        Self {
            request,
            offset,
            length,
            buffer,
            sent_at: never,
            stuck_since: None,
            strikes: 0,
            not_before: never,
            lost_on: None,
            in_doubt: None,
            spent: false,
            due: None,
        }
    }
}

impl Request {
    /// Checks the whole request against its namespace. False if there is nothing to do.
    pub(super) fn check(
        &mut self,
        whole: &mut Piece,
        namespace: &NamespaceInfo,
    ) -> Result<bool, Error> {
        let (offset, length) = (whole.offset, whole.length);
        let (block_size, size) = (namespace.block_size, namespace.size_bytes);
        let data = whole.buffer.as_ref().map_or(0, |buffer| buffer.len());
        let lacks = |what: &str| Err(Error::Unsupported(format!("the target cannot {what}")));
        let fits = |offset: u64, length: u64| match offset.checked_add(length) {
            _ if (offset | length) & u64::from(block_size - 1) != 0 => {
                Err(Error::Unaligned { offset, length, block_size })
            }
            Some(end) if end <= size => Ok(()),
            _ => Err(Error::OutOfRange { offset, length, size }),
        };
        self.block_shift = block_size.trailing_zeros() as u8;
        let most = namespace.max_transfer_bytes as usize;
        match &mut self.kind {
            Kind::Flush => return Ok(true),
            Kind::Raw(command) if raw::can_carry(command, data, most) => return Ok(true),
            Kind::Raw(_) => return lacks("take so much data with that command"),
            Kind::Reserve { .. } | Kind::Report if !namespace.can_reserve => {
                return lacks(
                    "reserve this namespace. Export it from a target that has reservations",
                );
            }
            Kind::Reserve { persist, .. } => {
                *persist = namespace.can_persist_reservations;
                return Ok(true);
            }
            Kind::Report if (1..=most).contains(&data) && data.is_multiple_of(4) => {
                return Ok(true);
            }
            Kind::Report => {
                return lacks(&format!("report {data} bytes. Use a multiple of 4, up to {most}"));
            }
            _ => fits(offset, length)?,
        }
        let most_compared = u64::from(namespace.max_compare_and_write_bytes);
        match &mut self.kind {
            kind if kind.changes_blocks() && namespace.read_only => return Err(Error::ReadOnly),
            Kind::Discard if !namespace.can_discard => return lacks("discard"),
            Kind::WriteZeroes { .. } if !namespace.can_write_zeroes => {
                return lacks("zero blocks by itself. Write zeroes instead");
            }
            Kind::WriteZeroes { deallocate } => *deallocate &= namespace.zeroes_can_deallocate,
            Kind::Verify if !namespace.can_verify => return lacks("verify. Read instead"),
            Kind::Copy { .. } if !namespace.can_copy => {
                return lacks("copy. Read and write instead");
            }
            Kind::Copy { sources, .. } => sources.check(namespace.copy_limits, fits)?,
            Kind::CompareAndWrite(_) if most_compared == 0 => return lacks("compare and write"),
            Kind::CompareAndWrite(_) if length > most_compared || !data.is_multiple_of(2) => {
                return lacks(&format!(
                    "compare and write that. Give two equal halves of at most {most_compared} bytes"
                ));
            }
            Kind::CompareAndWrite(pair) if length > 0 => {
                let mut new_data = whole.buffer.take().expect("it has data");
                let lender = self.lender.insert(SplitBuffer::new(&mut new_data));
                whole.buffer = Some(lender.cut(&mut new_data, data / 2));
                pair.new_data = Some(new_data);
            }
            _ => {}
        }
        Ok(length > 0)
    }

    /// If `piece` is too much for one command, takes as much as fits off its front.
    pub(super) fn cut(&mut self, piece: &mut Piece, limits: &Limits) -> Option<Piece> {
        let blocks = |count: u32| u64::from(count) << self.block_shift;
        let most = match (&self.kind, &piece.buffer) {
            (Kind::Read | Kind::Write { .. }, Some(buffer)) => {
                limits.transfer.min(buffer.contiguous_bytes() as u64)
            }
            (Kind::WriteZeroes { .. }, _) => {
                limits.write_zeroes.clamp(blocks(1), blocks(BlockRange::MAX_BLOCKS))
            }
            (Kind::Verify, _) => limits.verify.clamp(blocks(1), blocks(BlockRange::MAX_BLOCKS)),
            (Kind::Copy { .. }, _) => {
                blocks(self.sources(piece).iter().map(CopyRange::blocks).sum())
            }
            (Kind::Discard, _) => blocks(limits.discard_blocks).min(DISCARD_BYTES),
            _ => return None,
        };
        if piece.length <= most {
            return None;
        }
        let buffer = piece.buffer.as_mut().map(|rest| {
            self.lender.get_or_insert_with(|| SplitBuffer::new(rest)).cut(rest, most as usize)
        });
        let front = Piece {
            stuck_since: piece.stuck_since.take(),
            strikes: piece.strikes,
            lost_on: piece.lost_on,
            ..Piece::new(piece.request, piece.offset, most, buffer)
        };
        (piece.offset, piece.length) = (piece.offset + most, piece.length - most);
        self.pieces += 1;
        Some(front)
    }

    pub(super) fn over_blocks(&self, opcode: IoOpcode, piece: &Piece, control: Control) -> Command {
        let DatasetRange { start, blocks, .. } = self.range(piece);
        Command::new(opcode.0, self.nsid, BlockRange::new(start.get(), blocks.get(), control))
    }

    /// The command of a piece that has been cut. For a pair, its Write.
    pub(super) fn command(&self, piece: &Piece) -> Command {
        let over_blocks = |opcode, control| self.over_blocks(opcode, piece, control);
        let forced = |durable| Control::new().with_force_unit_access(durable);
        match self.kind {
            Kind::Read => over_blocks(IoOpcode::READ, Control::new()),
            Kind::Verify => over_blocks(IoOpcode::VERIFY, Control::new()),
            Kind::Write { durable } | Kind::CompareAndWrite(Pair { durable, .. }) => {
                over_blocks(IoOpcode::WRITE, forced(durable))
            }
            Kind::WriteZeroes { deallocate } => {
                over_blocks(IoOpcode::WRITE_ZEROES, Control::new().with_deallocate(deallocate))
            }
            Kind::Flush => Command::new(IoOpcode::FLUSH.0, self.nsid, [U32::ZERO; 6]),
            Kind::Discard => Command::new(
                IoOpcode::DATASET_MANAGEMENT.0,
                self.nsid,
                DatasetManagement::deallocate(1),
            ),
            Kind::Copy { durable, .. } => {
                let (start, ranges) = (piece.offset >> self.block_shift, self.sources(piece).len());
                Command::new(
                    IoOpcode::COPY.0,
                    self.nsid,
                    CopyTo::new(start, ranges, forced(durable)),
                )
            }
            Kind::Reserve { action, persist } => action.encode(self.nsid, persist).0,
            Kind::Report => {
                let arguments = Report::new(piece.length as u32);
                Command::new(IoOpcode::RESERVATION_REPORT.0, self.nsid, arguments)
            }
            Kind::Raw(command) => raw::cleaned(&command, self.nsid),
        }
    }

    /// Shows `take` the data of a piece's first command, if the kind [has a list](Kind::has_list).
    pub(super) fn with_list<T>(&self, piece: &Piece, take: impl FnOnce(&[u8]) -> T) -> T {
        match self.kind {
            Kind::Copy { .. } => take(self.sources(piece).as_bytes()),
            Kind::Reserve { action, persist } => take(&action.encode(self.nsid, persist).1),
            _ => take(self.range(piece).as_bytes()),
        }
    }

    /// The sources of a piece's first command, if it is a copy.
    fn sources(&self, piece: &Piece) -> Vec<CopyRange> {
        match &self.kind {
            Kind::Copy { sources, .. } => {
                sources.list(piece.offset, piece.length, self.block_shift)
            }
            _ => Vec::new(),
        }
    }

    /// The blocks of a piece, as a discard names them.
    fn range(&self, piece: &Piece) -> DatasetRange {
        let (start, blocks) =
            (piece.offset >> self.block_shift, (piece.length >> self.block_shift) as u32);
        DatasetRange { context: U32::ZERO, blocks: blocks.into(), start: start.into() }
    }

    /// One piece is over. If it was the last, gives back its buffer for [`Request::finish`].
    pub(super) fn settle(
        &mut self,
        mut buffer: Option<Buf>,
        outcome: Result<u64, Error>,
    ) -> Option<Option<Buf>> {
        if self.outcome.is_ok() {
            self.outcome = outcome;
        }
        if let Some(lender) = &mut self.lender {
            buffer.take().into_iter().for_each(|part| lender.take_back(part));
            if let Kind::CompareAndWrite(pair) = &mut self.kind {
                pair.new_data.take().into_iter().for_each(|part| lender.take_back(part));
            }
        }
        self.pieces -= 1;
        (self.pieces == 0).then_some(buffer)
    }

    pub(super) fn finish(self, buffer: Option<Buf>) -> Completed {
        let buffer = self.lender.map(SplitBuffer::finish).or(buffer).map(Buffer);
        Completed { token: self.token, result: self.outcome, buffer }
    }
}
