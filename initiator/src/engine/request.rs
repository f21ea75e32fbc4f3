//! An application's request, and the pieces in which it travels.
//!
//! A request starts as one piece. Whatever is too much for the path that it is about to take is
//! cut off then, so each path gets commands within its own limits.

use std::sync::Arc;

use farblock_fabric::{Buf, Lender, Moment};
use farblock_nvme::nvm::{BlockRange, Control, DatasetManagement, DatasetRange, IoOpcode};
use farblock_nvme::{Command, Direction};
use zerocopy::little_endian::U32;

use crate::lease::Lease;
use crate::polled::{Buffer, Completed, Operation};
use crate::session::Limits;
use crate::{Error, NamespaceInfo, raw};

/// The most that one discard covers, so that it ends well within a command's time.
const DISCARD_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Read,
    Write { durable: bool },
    Flush,
    Discard,
    WriteZeroes { deallocate: bool },
    Raw(Command),
}

impl Kind {
    /// Whether a late copy of it could undo a newer write.
    pub(super) fn changes_blocks(&self) -> bool {
        match self {
            Self::Read | Self::Flush => false,
            Self::Raw(command) => command.direction() != Direction::ToHost,
            _ => true,
        }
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
    lender: Option<Lender>,
}

pub(super) struct Piece {
    pub request: usize,
    pub offset: u64,
    pub length: u64,
    /// While it is in flight, its link has this.
    pub buffer: Option<Buf>,
    /// When it was last sent.
    pub sent_at: Moment,
    /// Since when things have gone wrong for it.
    pub stuck_since: Option<Moment>,
    /// How often the target has failed it, or misbehaved while it was in flight.
    pub strikes: u8,
    /// Not to be sent before then.
    pub not_before: Moment,
    /// The path that last left it unanswered.
    pub lost_on: Option<usize>,
    /// A lost controller that may still carry it out.
    pub in_doubt: Option<Arc<Lease>>,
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
        Operation::Raw { command, buffer } => (Kind::Raw(command), 0, 0, buffer),
    };
    let request =
        Request { token, nsid, kind, block_shift: 0, pieces: 1, outcome: Ok(0), lender: None };
    (request, Piece::new(place, offset, length, buffer.map(|buffer| buffer.0)))
}

impl Piece {
    fn new(request: usize, offset: u64, length: u64, buffer: Option<Buf>) -> Self {
        let never = Moment::default();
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
        }
    }
}

impl Request {
    /// Checks the whole request against its namespace. False if there is nothing to do.
    pub(super) fn check(
        &mut self,
        whole: &Piece,
        namespace: &NamespaceInfo,
    ) -> Result<bool, Error> {
        let (offset, length) = (whole.offset, whole.length);
        let (block_size, size) = (namespace.block_size, namespace.size_bytes);
        let lacks = |what| Err(Error::Unsupported(format!("the target cannot {what}")));
        self.block_shift = block_size.trailing_zeros() as u8;
        if let Kind::WriteZeroes { deallocate } = &mut self.kind {
            *deallocate &= namespace.zeroes_can_deallocate;
        }
        match self.kind {
            Kind::Flush => Ok(true),
            Kind::Raw(command) => {
                let data = whole.buffer.as_ref().map_or(0, |buffer| buffer.len());
                let fits = raw::can_carry(&command, data, namespace.max_transfer_bytes as usize);
                if fits { Ok(true) } else { lacks("take so much data with that command") }
            }
            _ if (offset | length) & u64::from(block_size - 1) != 0 => {
                Err(Error::Unaligned { offset, length, block_size })
            }
            _ if offset.checked_add(length).is_none_or(|end| end > size) => {
                Err(Error::OutOfRange { offset, length, size })
            }
            kind if kind.changes_blocks() && namespace.read_only => Err(Error::ReadOnly),
            Kind::Discard if !namespace.can_discard => lacks("discard"),
            Kind::WriteZeroes { .. } if !namespace.can_write_zeroes => {
                lacks("zero blocks by itself. Write zeroes instead")
            }
            _ => Ok(length > 0),
        }
    }

    /// If `piece` is too much for one command, takes as much as fits off its front.
    pub(super) fn cut(&mut self, piece: &mut Piece, limits: &Limits) -> Option<Piece> {
        let blocks = |count: u32| u64::from(count) << self.block_shift;
        let most = match (self.kind, &piece.buffer) {
            (Kind::Read | Kind::Write { .. }, Some(buffer)) => {
                limits.transfer.min(buffer.contiguous_bytes() as u64)
            }
            (Kind::WriteZeroes { .. }, _) => {
                limits.write_zeroes.clamp(blocks(1), blocks(BlockRange::MAX_BLOCKS))
            }
            (Kind::Discard, _) => blocks(limits.discard_blocks).min(DISCARD_BYTES),
            _ => return None,
        };
        if piece.length <= most {
            return None;
        }
        let buffer = piece.buffer.as_mut().map(|rest| {
            self.lender.get_or_insert_with(|| Lender::new(rest)).cut(rest, most as usize)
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

    pub(super) fn command(&self, piece: &Piece) -> Command {
        let DatasetRange { start, blocks, .. } = self.range(piece);
        let over_blocks = |opcode: IoOpcode, control| {
            Command::new(opcode.0, self.nsid, BlockRange::new(start.get(), blocks.get(), control))
        };
        match self.kind {
            Kind::Read => over_blocks(IoOpcode::READ, Control::new()),
            Kind::Write { durable } => {
                over_blocks(IoOpcode::WRITE, Control::new().with_force_unit_access(durable))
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
            Kind::Raw(command) => raw::cleaned(&command, self.nsid),
        }
    }

    /// The blocks of a piece, as a discard names them.
    pub(super) fn range(&self, piece: &Piece) -> DatasetRange {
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
        }
        self.pieces -= 1;
        (self.pieces == 0).then_some(buffer)
    }

    pub(super) fn finish(self, buffer: Option<Buf>) -> Completed {
        let buffer = self.lender.map(Lender::finish).or(buffer).map(Buffer);
        Completed { token: self.token, result: self.outcome, buffer }
    }
}
