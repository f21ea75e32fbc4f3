//! One request of any size and alignment, and how it is cut into whole-block operations.

use std::borrow::Cow;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use async_lock::SemaphoreGuardArc;
use farblock_nvme::Direction;

use super::answer::{Answer, Wakeups};
use super::order::Claim;
use crate::polled::{Buffer, Operation, Queue};
use crate::{Bytes, Command, Error, NamespaceInfo, Response};

/// The most data in one piece. A queue can always find a buffer of this size in the end.
pub(crate) const PIECE_BYTES: usize = 1 << 20;

/// What to do. Offsets and lengths are in bytes, and need no alignment.
pub(crate) enum Request {
    Read { offset: u64, length: usize },
    Write { offset: u64, data: Bytes, durable: bool },
    WriteZeroes { offset: u64, length: u64, deallocate: bool },
    Discard { offset: u64, length: u64 },
    Flush,
    Raw { command: Command, data: Vec<u8> },
}

/// What a request yields. The data of a read in one piece is lent straight from the queue.
#[derive(Default)]
pub(crate) struct Reply<'a> {
    pub result: u64,
    pub data: Cow<'a, [u8]>,
}

/// It must not wait for another request.
type Callback = Box<dyn FnOnce(Result<Reply<'_>, Error>) + Send + Sync>;

/// Who is told, once and on any thread, when a request has ended.
pub(crate) enum Done {
    Callback(Callback),
    Future(Answer),
}

impl Done {
    pub fn call(callback: impl FnOnce(Result<Reply<'_>, Error>) + Send + Sync + 'static) -> Self {
        Self::Callback(Box::new(callback))
    }

    pub(super) fn tell(self, outcome: Result<Reply<'_>, Error>, wakeups: Option<&Arc<Wakeups>>) {
        let own = |Reply { result, data }: Reply<'_>| Response { result, data: data.into_owned() };
        match self {
            Self::Callback(callback) => callback(outcome),
            Self::Future(mut answer) => answer.give(outcome.map(own), wakeups),
        }
    }
}

/// A checked request on its way through a worker.
pub(super) struct Job {
    pub nsid: u32,
    pub claim: Option<Claim>,
    request: Request,
    block_size: u64,
    can_write_zeroes: bool,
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
    /// This is the read of a block that is then patched and written back.
    patch: bool,
}

/// What is to be done about a piece's completion.
pub(super) enum Step {
    /// Submit this in its place.
    Continue(Piece, Operation),
    /// Nothing: the piece is over. Its buffer is given if it holds all of the job's reply.
    Over(Option<Buffer>),
}

impl Request {
    /// The bytes concerned, if the namespace can take the request.
    pub(super) fn check(&self, namespace: &NamespaceInfo) -> Result<Range<u64>, Error> {
        let (offset, length) = match *self {
            Self::Raw { ref data, .. } if data.len() > PIECE_BYTES => {
                let text = "a raw command carries at most 1 MiB of data. Send it in parts";
                return Err(Error::Unsupported(text.into()));
            }
            Self::Flush | Self::Raw { .. } => (0, 0),
            Self::Read { offset, length } => (offset, length as u64),
            _ if namespace.read_only => return Err(Error::ReadOnly),
            Self::Write { offset, ref data, .. } => (offset, data.len() as u64),
            Self::WriteZeroes { offset, length, .. } | Self::Discard { offset, length } => {
                (offset, length)
            }
        };
        let (size, block) = (namespace.size_bytes, u64::from(namespace.block_size));
        let end = offset.checked_add(length).filter(|&end| end <= size);
        let end = end.ok_or(Error::OutOfRange { offset, length, size })?;
        Ok(match self {
            Self::Discard { .. } => offset.next_multiple_of(block)..end - end % block,
            _ => offset..end,
        })
    }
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
        let has_work = !bytes.is_empty() || matches!(request, Request::Flush | Request::Raw { .. });
        Self {
            nsid: namespace.id,
            claim: None,
            request,
            block_size: namespace.block_size.into(),
            can_write_zeroes: namespace.can_write_zeroes,
            rest: has_work.then_some(bytes),
            in_flight: 0,
            outcome: Ok(Reply::default()),
            done,
            _room: room,
        }
    }

    /// The whole blocks that the job may change. It must not have started.
    pub fn blocks_changed(&self) -> Option<Range<u64>> {
        match &self.request {
            Request::Read { .. } | Request::Flush => None,
            Request::Raw { command, .. } => {
                (command.direction() != Direction::ToHost).then_some(0..u64::MAX)
            }
            _ => self.rest.as_ref().map(|bytes| self.blocks_around(bytes)),
        }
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
        let piece = |length: u64, patch| Piece { bytes: rest.start..offset + length, patch };
        let mut buffer = |length: u64| queue.buffer(length.min(PIECE_BYTES as u64) as usize);
        Some(match self.request {
            Request::Flush => (piece(0, false), Operation::Flush),
            Request::Raw { command, ref data } => {
                let mut buffer =
                    if data.is_empty() { None } else { Some(buffer(data.len() as u64)?) };
                buffer.iter_mut().for_each(|buffer| buffer.copy_from_slice(data));
                (piece(0, false), Operation::Raw { command, buffer })
            }
            Request::Discard { .. } => {
                (piece(whole, false), Operation::Discard { offset, length: whole })
            }
            Request::Read { .. } => {
                let buffer = buffer(blocks.end - offset)?;
                (piece(buffer.len() as u64, false), Operation::Read { offset, buffer })
            }
            _ if offset < rest.start || whole == 0 => {
                let buffer = buffer(self.block_size)?;
                (piece(self.block_size, true), Operation::Read { offset, buffer })
            }
            Request::WriteZeroes { deallocate, .. } if self.can_write_zeroes => {
                (piece(whole, false), Operation::WriteZeroes { offset, length: whole, deallocate })
            }
            Request::Write { .. } | Request::WriteZeroes { .. } => {
                let buffer = buffer(whole)?;
                let piece = piece(buffer.len() as u64, false);
                let operation = self.write(&piece.bytes, buffer);
                (piece, operation)
            }
        })
    }

    /// Puts the new `bytes` in `buffer`, which holds the blocks around them, and writes it.
    fn write(&self, bytes: &Range<u64>, mut buffer: Buffer) -> Operation {
        let into = &mut buffer[self.within_blocks(bytes)];
        let durable = if let Request::Write { offset, data, durable } = &self.request {
            into.copy_from_slice(&data[(bytes.start - offset) as usize..][..into.len()]);
            *durable
        } else {
            into.fill(0);
            false
        };
        Operation::Write { offset: self.blocks_around(bytes).start, buffer, durable }
    }

    /// Takes in a piece's completion.
    pub fn step(&mut self, piece: Piece, ended: Result<(u64, Option<Buffer>), Error>) -> Step {
        let mut lent = None;
        match ended {
            Err(error) => self.fail(error),
            Ok(_) if self.outcome.is_err() => {}
            Ok((_, Some(buffer))) if piece.patch => {
                let operation = self.write(&piece.bytes, buffer);
                return Step::Continue(Piece { patch: false, ..piece }, operation);
            }
            Ok((result, buffer)) => match (&mut self.request, buffer) {
                (&mut Request::Read { offset, length }, Some(buffer)) => {
                    let data = &buffer[self.within_blocks(&piece.bytes)];
                    if data.len() == length {
                        lent = Some(buffer);
                    } else {
                        self.gather((piece.bytes.start - offset) as usize, data, length);
                    }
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
        self.claim = None;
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
