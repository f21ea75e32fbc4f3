//! One request of any size and alignment, and how it is cut into whole-block operations.

use std::borrow::Cow;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use async_lock::SemaphoreGuardArc;
use farblock_nvme::Direction;

use super::answer::{Answer, Wakeups};
use super::order::Claim;
use super::patch::Patch;
use super::request::Request;
use crate::journal::RangeLock;
use crate::polled::{Buffer, Operation, Queue};
use crate::{Error, NamespaceInfo, Response};

/// The most data in one piece. A queue can always find a buffer of this size in the end.
pub const MAX_CHILD_IO_BYTES: usize = 1 << 20;

/// What a request yields. The data of a read in one piece is lent straight from the queue.
#[derive(Default)]
pub struct Reply<'a> {
    /// Dwords 0 and 1 of the CQE, for a raw command.
    pub result: u64,
    /// The data that was read.
    pub data: Cow<'a, [u8]>,
}

/// It must not wait for another request.
type Callback = Box<dyn FnOnce(Result<Reply<'_>, Error>) + Send + Sync>;

/// Who is told, once and on any thread, when a request has ended.
pub(crate) enum Done {
    /// With the number by which [`Workers::cancel`](super::Workers::cancel) knows it, if any.
    Callback(Option<u64>, Callback),
    Future(Answer),
}

impl Done {
    pub(super) fn tell(self, outcome: Result<Reply<'_>, Error>, wakeups: Option<&Arc<Wakeups>>) {
        let own = |Reply { result, data }: Reply<'_>| Response { result, data: data.into_owned() };
        match self {
            Self::Callback(_, callback) => callback(outcome),
            Self::Future(mut answer) => answer.give(outcome.map(own), wakeups),
        }
    }
}

/// A checked request on its way through a worker.
pub(super) struct Job {
    pub nsid: u32,
    pub claim: Option<Claim>,
    /// Its turn among the host's processes, on a target without compare-and-write.
    pub lock: Option<RangeLock>,
    request: Request,
    block_size: u64,
    can_write_zeroes: bool,
    can_compare_and_write: bool,
    /// The bytes that no piece has taken yet, until the last piece is out.
    rest: Option<Range<u64>>,
    in_flight: usize,
    /// What the pieces have yielded so far, or the first error.
    outcome: Result<Reply<'static>, Error>,
    done: Done,
    _room: SemaphoreGuardArc,
}

/// The part of a job that one operation serves.
pub(super) struct Piece {
    /// The bytes of the request, which may be less than the blocks transferred.
    bytes: Range<u64>,
    /// How far it has got, if it writes part of a block.
    patch: Option<Box<Patch>>,
}

/// What is to be done about a piece's completion.
pub(super) enum Step {
    /// Submit this in its place.
    Continue(Piece, Operation),
    /// Nothing: the piece is over. Its buffer is given if it holds all of the job's reply.
    Over(Option<Buffer>),
}

impl Job {
    /// How many pieces of one job run at once, so that a large job leaves room for others.
    const PARALLEL: usize = 16;

    /// `bytes` is what [`Request::check`] gave.
    pub fn new(
        request: Request,
        bytes: Range<u64>,
        namespace: &NamespaceInfo,
        room: SemaphoreGuardArc,
        done: Done,
    ) -> Self {
        let has_work = !bytes.is_empty() || request.is_one_operation();
        Self {
            nsid: namespace.id,
            claim: None,
            lock: None,
            request,
            block_size: namespace.block_size.into(),
            can_write_zeroes: namespace.can_write_zeroes,
            can_compare_and_write: namespace.max_compare_and_write_bytes > 0,
            rest: has_work.then_some(bytes),
            in_flight: 0,
            outcome: Ok(Reply::default()),
            done,
            _room: room,
        }
    }

    /// The whole blocks that the job is ordered on, as a write. It must not have started.
    pub fn blocks_changed(&self) -> Option<Range<u64>> {
        let blocks = self.rest.as_ref().map(|bytes| self.blocks_around(bytes));
        match &self.request {
            Request::Read { .. } | Request::Verify { .. } => None,
            Request::Flush | Request::Report { .. } => None,
            Request::Raw { command, .. } if command.direction() == Direction::ToHost => None,
            Request::Raw { .. } | Request::Reserve(_) => Some(0..u64::MAX),
            // Its sources must stay as they are too, since it may be sent again.
            Request::Copy { sources, .. } => {
                let all = sources.iter().filter(|it| !it.is_empty()).cloned().chain(blocks);
                all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
            }
            _ => blocks,
        }
    }

    pub fn has_id(&self, id: u64) -> bool {
        matches!(self.done, Done::Callback(own, _) if own == Some(id))
    }

    /// Roughly how much of a worker the job takes, in small requests.
    pub fn weight(&self) -> usize {
        let bytes = match &self.request {
            Request::Read { length, .. } => *length,
            Request::Write { data, .. } => data.len(),
            _ => 0,
        };
        1 + bytes / (32 << 10)
    }

    /// Whether [`Job::next_piece`] may be called.
    pub fn has_piece(&self) -> bool {
        self.rest.is_some() && self.in_flight < Self::PARALLEL
    }

    pub fn is_over(&self) -> bool {
        self.rest.is_none() && self.in_flight == 0
    }

    /// Cuts the next piece off, unless the queue has no buffer for it now.
    pub fn next_piece(&mut self, queue: &mut Queue) -> Option<(Piece, Operation)> {
        let rest = self.rest.clone()?;
        let (mut piece, operation) = self.cut(rest.clone(), queue)?;
        piece.bytes.end = piece.bytes.end.min(rest.end);
        self.rest = Some(piece.bytes.end..rest.end).filter(|rest| !rest.is_empty());
        self.in_flight += 1;
        Some((piece, operation))
    }

    fn cut(&self, rest: Range<u64>, queue: &mut Queue) -> Option<(Piece, Operation)> {
        let blocks = self.blocks_around(&rest);
        let (offset, whole) = (blocks.start, rest.end - rest.end % self.block_size - blocks.start);
        let piece = |length: u64| Piece { bytes: rest.start..offset + length, patch: None };
        let all = piece(blocks.end - offset);
        let mut buffer = |length: u64| queue.buffer(length.min(MAX_CHILD_IO_BYTES as u64) as usize);
        let mut holding = |data: &[u8]| {
            let mut buffer = buffer(data.len() as u64)?;
            buffer.copy_from_slice(data);
            Some(buffer)
        };
        Some(match self.request {
            Request::Flush => (all, Operation::Flush),
            Request::Reserve(action) => (all, Operation::Reserve(action)),
            Request::Raw { command, ref data } => {
                let buffer = if data.is_empty() { None } else { Some(holding(data)?) };
                (all, Operation::Raw { command, buffer })
            }
            Request::CompareAndWrite { offset, ref halves } => (
                all,
                Operation::CompareAndWrite { offset, buffer: holding(halves)?, durable: false },
            ),
            Request::Report { length } => {
                (all, Operation::ReportReservations { buffer: buffer(length as u64)? })
            }
            Request::Copy { ref sources, offset } => {
                (all, Operation::Copy { sources: sources.clone(), offset, durable: false })
            }
            Request::Verify { .. } => {
                (all, Operation::Verify { offset, length: blocks.end - offset })
            }
            Request::Discard { .. } => (piece(whole), Operation::Discard { offset, length: whole }),
            Request::Read { .. } => {
                let buffer = buffer(blocks.end - offset)?;
                (piece(buffer.len() as u64), Operation::Read { offset, buffer })
            }
            _ if offset < rest.start || whole == 0 => {
                let (block_size, atomic) = (self.block_size as usize, self.can_compare_and_write);
                let (patch, read) = Patch::start(offset, block_size, atomic, queue)?;
                (Piece { patch: Some(patch.into()), ..piece(self.block_size) }, read)
            }
            Request::WriteZeroes { deallocate, .. } if self.can_write_zeroes => {
                (piece(whole), Operation::WriteZeroes { offset, length: whole, deallocate })
            }
            Request::Write { .. } | Request::WriteZeroes { .. } => {
                let mut buffer = buffer(whole)?;
                let piece = piece(buffer.len() as u64);
                self.fill(&piece.bytes, &mut buffer);
                (piece, Operation::Write { offset, buffer, durable: self.is_durable() })
            }
        })
    }

    fn is_durable(&self) -> bool {
        matches!(self.request, Request::Write { durable: true, .. })
    }

    /// Puts the new `bytes` in `blocks`, which are the blocks around them.
    fn fill(&self, bytes: &Range<u64>, blocks: &mut [u8]) {
        let into = &mut blocks[self.within_blocks(bytes)];
        match &self.request {
            Request::Write { offset, data, .. } => {
                into.copy_from_slice(&data[(bytes.start - offset) as usize..][..into.len()]);
            }
            _ => into.fill(0),
        }
    }

    /// Takes in a piece's completion.
    pub fn step(
        &mut self,
        mut piece: Piece,
        ended: Result<u64, Error>,
        buffer: Option<Buffer>,
    ) -> Step {
        let mut lent = None;
        match (ended, &mut piece.patch) {
            _ if self.outcome.is_err() => {}
            (ended, Some(patch)) => {
                let change = |block: &mut [u8]| self.fill(&piece.bytes, block);
                match patch.step(ended, buffer, self.is_durable(), change) {
                    Ok(Some(operation)) => return Step::Continue(piece, operation),
                    Ok(None) => {}
                    Err(error) => self.fail(error),
                }
            }
            (Err(error), None) => self.fail(error),
            (Ok(result), None) => match (&mut self.request, buffer) {
                (&mut Request::Read { offset, length }, Some(buffer)) => {
                    let data = &buffer[self.within_blocks(&piece.bytes)];
                    if data.len() == length {
                        lent = Some(buffer);
                    } else {
                        self.gather((piece.bytes.start - offset) as usize, data, length);
                    }
                }
                (Request::Report { .. }, Some(buffer)) => {
                    self.outcome = Ok(Reply { result, data: buffer.to_vec().into() });
                }
                (Request::Raw { data, .. }, buffer) => {
                    buffer.iter().for_each(|buffer| data.copy_from_slice(buffer));
                    self.outcome = Ok(Reply { result, data: mem::take(data).into() });
                }
                _ => {}
            },
        }
        self.in_flight -= 1;
        Step::Over(lent)
    }

    /// Copies one piece of a read of `length` bytes to its place.
    fn gather(&mut self, at: usize, piece: &[u8], length: usize) {
        let Ok(reply) = &mut self.outcome else { return };
        let data = reply.data.to_mut();
        if data.try_reserve_exact(length - data.len()).is_err() {
            let text = format!("there is no memory for a read of {length} bytes. Read in parts");
            return self.fail(Error::System(text));
        }
        data.resize(data.len().max(at + piece.len()), 0);
        data[at..][..piece.len()].copy_from_slice(piece);
    }

    /// Starts no more pieces, and keeps the first error.
    pub fn fail(&mut self, error: Error) {
        self.rest = None;
        if self.outcome.is_ok() {
            self.outcome = Err(error);
        }
    }

    /// Gives the outcome to the job's owner. `lent` is from the last [`Step::Over`].
    pub fn finish(mut self, lent: Option<Buffer>, wakeups: &Arc<Wakeups>) {
        (self.lock, self.claim) = (None, None);
        match (&self.request, lent) {
            (&Request::Read { offset, length }, Some(buffer)) => {
                let data = &buffer[self.within_blocks(&(offset..offset + length as u64))];
                self.done.tell(Ok(Reply { result: 0, data: data.into() }), Some(wakeups));
            }
            _ => self.done.tell(self.outcome, Some(wakeups)),
        }
    }

    fn blocks_around(&self, bytes: &Range<u64>) -> Range<u64> {
        bytes.start - bytes.start % self.block_size..bytes.end.next_multiple_of(self.block_size)
    }

    /// Where `bytes` lie in a buffer that holds the blocks around them.
    fn within_blocks(&self, bytes: &Range<u64>) -> Range<usize> {
        let start = (bytes.start % self.block_size) as usize;
        start..start + (bytes.end - bytes.start) as usize
    }
}
