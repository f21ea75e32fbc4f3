//! One request of any size and alignment, and how it is cut into operations on whole blocks.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use farblock_fabric::UserSlice;
use farblock_nvme::Nsid;

use super::Placement;
use super::order::WritePermit;
use super::read_modify_write::ReadModifyWrite;
use super::request::Request;
use super::responder::{Responder, Wakeups};
use crate::api::polled::Queue;
use crate::fencing::RangeLock;
use crate::io::{BlockIo, Buffer, IoKind};
use crate::types::{Error, Loan, NamespaceInfo, Response, Result};

/// The most data in one operation of a worker. A queue always finds a buffer of this size in the
/// end.
pub const MAX_CHILD_IO_BYTES: usize = 1 << 20;

/// The most that one operation copies where the caller's memory is not in whole blocks.
const MAX_UNALIGNED_BYTES: u64 = 64 << 10;

/// What a request yields. The data of a read of one part is lent straight from the queue's buffer.
#[derive(Default)]
pub struct Reply<'a> {
    /// Dwords 0 and 1 of the CQE, for a raw command.
    pub result: u64,
    /// The data that was read.
    pub data: Cow<'a, [u8]>,
}

/// A callback must not wait for another request.
type Callback = Box<dyn FnOnce(Result<Reply<'_>>) + Send + Sync>;

/// Who is told, once and on any thread, when a request has ended.
pub(crate) enum Recipient {
    Callback(Callback),
    Future(Responder),
}

impl Recipient {
    pub(super) fn tell(self, outcome: Result<Reply<'_>>, wakeups: Option<&Arc<Wakeups>>) {
        let own = |Reply { result, data }: Reply<'_>| Response { result, data: data.into_owned() };
        match self {
            Self::Callback(callback) => callback(outcome),
            Self::Future(mut responder) => responder.send(outcome.map(own), wakeups),
        }
    }
}

/// A checked request on its way through a worker.
pub(super) struct Job {
    pub nsid: Nsid,
    /// What it can be cancelled by.
    pub id: Option<u64>,
    /// Its place among this process's writes.
    pub permit: Option<WritePermit>,
    /// Its place among the host's processes, on a target without compare-and-write.
    pub lock: Option<RangeLock>,
    /// It is dropped before the recipient, which then takes its memory back.
    request: Request,
    block_size: u64,
    can_write_zeroes: bool,
    can_compare_and_write: bool,
    /// The bytes of the current range that no part has taken yet. `None` once the last part has
    /// started.
    rest: Option<Range<u64>>,
    /// How many bytes the parts have taken, of all ranges.
    taken: u64,
    in_flight: usize,
    bytes_in_flight: u64,
    /// What the parts have yielded so far, or the first error.
    outcome: Result<Reply<'static>>,
    recipient: Recipient,
    pub placement: Placement,
}

/// The part of a job that one operation serves.
pub(super) struct Part {
    /// The bytes of the request, which may be less than the blocks transferred.
    bytes: Range<u64>,
    /// Where those lie in the request's data.
    at: usize,
    /// How far it has got, if it writes part of a block.
    rmw: Option<Box<ReadModifyWrite>>,
}

impl Part {
    /// What it counts towards its job's limit.
    fn load(&self) -> u64 {
        (self.bytes.end - self.bytes.start).min(MAX_CHILD_IO_BYTES as u64)
    }
}

/// What is left of a part after its operation has completed.
pub(super) enum PartProgress {
    /// It goes on with this operation.
    Continues(Part, BlockIo),
    /// It is over. Its buffer is given if that holds all of the job's reply.
    Finished(Option<Buffer>),
}

impl Job {
    /// How much of one job runs at once, so that a large job leaves room for others.
    const MAX_PARTS_IN_FLIGHT: usize = 256;
    const MAX_BYTES_IN_FLIGHT: u64 = 16 << 20;

    /// The request has passed [`Request::check`].
    pub fn new(
        request: Request,
        namespace: &NamespaceInfo,
        placement: Placement,
        recipient: Recipient,
    ) -> Self {
        let (block_size, mut bytes) = (u64::from(namespace.block_size), request.bytes());
        if matches!(request.kind, IoKind::Discard) {
            bytes = bytes.start.next_multiple_of(block_size)..bytes.end - bytes.end % block_size;
        }
        let has_work = !bytes.is_empty() || !request.takes_any_bytes();
        Self {
            nsid: Nsid(namespace.id),
            id: None,
            permit: None,
            lock: None,
            request,
            block_size,
            can_write_zeroes: namespace.can_write_zeroes,
            can_compare_and_write: namespace.max_compare_and_write_bytes > 0,
            rest: has_work.then_some(bytes),
            taken: 0,
            in_flight: 0,
            bytes_in_flight: 0,
            outcome: Ok(Reply::default()),
            recipient,
            placement,
        }
    }

    /// The whole blocks on which the job is ordered as a write. It must not have started.
    pub fn blocks_changed(&self) -> Option<Range<u64>> {
        match &self.request.kind {
            kind if !kind.needs_fence() => None,
            kind if !kind.has_range() => Some(0..u64::MAX),
            // A copy's sources must stay as they are too, since it may be sent again.
            IoKind::Copy { sources, .. } => Some(sources.span()),
            _ => self.rest.as_ref().map(|bytes| self.blocks_around(bytes)),
        }
    }

    /// Roughly how much of a worker the job takes, counted in small requests.
    pub fn weight(&self) -> usize {
        let Request { kind, length, memory, .. } = &self.request;
        match kind {
            IoKind::Read | IoKind::Write { .. } => {
                1 + memory.len().max(*length as usize) / (32 << 10)
            }
            _ => 1,
        }
    }

    /// Whether [`Job::next_part`] may be called.
    pub fn can_start_part(&self) -> bool {
        self.rest.is_some()
            && self.in_flight < Self::MAX_PARTS_IN_FLIGHT
            && self.bytes_in_flight < Self::MAX_BYTES_IN_FLIGHT
    }

    pub fn is_finished(&self) -> bool {
        self.rest.is_none() && self.in_flight == 0
    }

    /// Cuts the next part off, unless the queue has no buffer for it now.
    pub fn next_part(&mut self, queue: &mut Queue) -> Option<(Part, BlockIo)> {
        let rest = self.rest.clone()?;
        let (operation, rmw) = self.first_operation(&rest, queue)?;
        let end = rest.end.min(operation.offset + operation.length);
        let next_range = || self.request.more.pop().map(|(offset, length)| offset..offset + length);
        self.rest = Some(end..rest.end).filter(|rest| !rest.is_empty()).or_else(next_range);
        let part = Part { bytes: rest.start..end, at: self.taken as usize, rmw };
        self.taken += end - rest.start;
        self.in_flight += 1;
        self.bytes_in_flight += part.load();
        Some((part, operation))
    }

    /// The operation for the front of `rest`.
    fn first_operation(
        &self,
        rest: &Range<u64>,
        queue: &mut Queue,
    ) -> Option<(BlockIo, Option<Box<ReadModifyWrite>>)> {
        let Request { kind, memory, .. } = &self.request;
        if let Some(slice) = self.slice_in_place(rest) {
            return Some((BlockIo::of_user(kind.clone(), rest.start, slice), None));
        }
        let blocks = self.blocks_around(rest);
        let (offset, touched_bytes) = (blocks.start, blocks.end - blocks.start);
        let whole_bytes = rest.end - rest.end % self.block_size - offset;
        let without_data = |length| BlockIo::without_data(kind.clone(), offset, length);
        let most = match memory.is_empty() {
            true => MAX_CHILD_IO_BYTES as u64,
            false => MAX_UNALIGNED_BYTES.max(self.block_size),
        };
        let mut buffer = |bytes: u64| queue.engine.buffer(bytes.min(most) as usize);
        let operation = match kind {
            _ if !self.request.takes_any_bytes() => {
                let mut operation =
                    BlockIo { offset: rest.start, ..without_data(rest.end - rest.start) };
                if !memory.is_empty() {
                    memory.copy_to(0, operation.buffer.insert(queue.engine.buffer(memory.len())?));
                }
                operation
            }
            IoKind::Read => BlockIo::transfer(IoKind::Read, offset, buffer(touched_bytes)?),
            IoKind::Verify | IoKind::Discard => without_data(touched_bytes),
            _ if offset < rest.start || whole_bytes == 0 => {
                let (block_size, is_atomic) =
                    (self.block_size as usize, self.can_compare_and_write);
                let (rmw, read) = ReadModifyWrite::start(offset, block_size, is_atomic, queue)?;
                return Some((read, Some(rmw.into())));
            }
            IoKind::WriteZeroes { .. } if self.can_write_zeroes => without_data(whole_bytes),
            _ => {
                let mut buffer = buffer(whole_bytes)?;
                self.fill(self.taken as usize, &mut buffer);
                BlockIo::transfer(IoKind::Write { durable: self.is_durable() }, offset, buffer)
            }
        };
        Some((operation, None))
    }

    /// The caller's memory for whole blocks at the front of `rest`, if the engine should have that
    /// as it is.
    #[inline]
    fn slice_in_place(&self, rest: &Range<u64>) -> Option<UserSlice> {
        let (Request { kind, memory, .. }, partial) = (&self.request, self.block_size - 1);
        let length = rest.end - rest.start;
        let is_worth_it = match kind {
            // One command and a short copy cost less than two commands.
            IoKind::Read => length & partial == 0 || length > MAX_UNALIGNED_BYTES,
            kind => matches!(kind, IoKind::Write { .. }),
        };
        if !is_worth_it || memory.is_empty() || rest.start & partial != 0 {
            return None;
        }
        let slice = memory.slice_from(self.taken as usize);
        let bytes = length.min(slice.len().min(MAX_CHILD_IO_BYTES) as u64) & !partial;
        (bytes > 0).then(|| slice.split_at(bytes as usize).0)
    }

    fn is_durable(&self) -> bool {
        self.request.kind.durability() == Some(true)
    }

    /// Fills `into` with what is to be written, from byte `at` of that.
    fn fill(&self, at: usize, into: &mut [u8]) {
        match self.request.kind {
            IoKind::Write { .. } => self.request.memory.copy_to(at, into),
            _ => into.fill(0),
        }
    }

    /// Takes in the completion of a part's operation.
    pub fn part_completed(
        &mut self,
        mut part: Part,
        result: Result<u64>,
        buffer: Option<Buffer>,
    ) -> PartProgress {
        let mut lent = None;
        match (result, &mut part.rmw, buffer) {
            _ if self.outcome.is_err() => {}
            (result, Some(rmw), buffer) => {
                let modify = |block: &mut [u8]| {
                    self.fill(part.at, &mut block[self.within_blocks(&part.bytes)])
                };
                match rmw.next(result, buffer, self.is_durable(), modify) {
                    Ok(Some(operation)) => return PartProgress::Continues(part, operation),
                    Ok(None) => {}
                    Err(error) => self.fail(error),
                }
            }
            (Err(error), None, _) => self.fail(error),
            (Ok(_), None, Some(buffer)) if self.request.is_read() => {
                let data = &buffer[self.within_blocks(&part.bytes)];
                if !self.request.memory.is_empty() {
                    self.request.memory.copy_from(part.at, data);
                } else if part.bytes == self.request.bytes() {
                    lent = Some(buffer);
                } else {
                    self.gather(part.at, data);
                }
            }
            (Ok(result), None, buffer) if !self.request.kind.has_range() => {
                let data = buffer.as_deref().unwrap_or_default().to_vec();
                self.outcome = Ok(Reply { result, data: data.into() });
            }
            _ => {}
        }
        self.in_flight -= 1;
        self.bytes_in_flight -= part.load();
        PartProgress::Finished(lent)
    }

    /// Copies part of a read to its place in the reply.
    fn gather(&mut self, at: usize, part: &[u8]) {
        let length = self.request.length;
        let Ok(reply) = &mut self.outcome else { return };
        let data = reply.data.to_mut();
        if data.try_reserve_exact(length as usize - data.len()).is_err() {
            let text = format!("there is no memory for a read of {length} bytes. Read in parts");
            return self.fail(Error::System(text));
        }
        data.resize(data.len().max(at + part.len()), 0);
        data[at..][..part.len()].copy_from_slice(part);
    }

    /// Starts no more parts, and keeps the first error.
    pub fn fail(&mut self, error: Error) {
        self.rest = None;
        if self.outcome.is_ok() {
            self.outcome = Err(error);
        }
    }

    /// Gives the outcome to the recipient. `lent` is from the last [`PartProgress::Finished`].
    pub fn finish(mut self, lent: Option<Buffer>, wakeups: &Arc<Wakeups>) {
        (self.lock, self.permit, self.request.memory) = (None, None, Loan::default());
        let outcome = match &lent {
            Some(buffer) => {
                let data = &buffer[self.within_blocks(&self.request.bytes())];
                Ok(Reply { result: 0, data: data.into() })
            }
            None => self.outcome,
        };
        self.recipient.tell(outcome, Some(wakeups));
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
