//! One request of any size and alignment, and how it is cut into operations on whole blocks.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use farblock_nvme::Nsid;

use super::Placement;
use super::order::WritePermit;
use super::read_modify_write::ReadModifyWrite;
use super::responder::{Responder, Wakeups};
use crate::api::polled::Queue;
use crate::fencing::RangeLock;
use crate::io::{BlockIo, Buffer, IoKind};
use crate::types::{Bytes, Error, NamespaceInfo, Response, Result};

/// The most data in one operation of a worker. A queue always finds a buffer of this size in the
/// end.
pub const MAX_CHILD_IO_BYTES: usize = 1 << 20;

/// An operation whose data is on the heap. Reads and writes may have any size and alignment.
pub struct Request {
    pub(super) kind: IoKind,
    offset: u64,
    length: u64,
    /// What is sent. For a report or a raw command, also the room for what comes back.
    data: Bytes,
}

impl Request {
    /// Reads any bytes.
    pub fn read(offset: u64, length: usize) -> Self {
        Self::new(IoKind::Read, offset, length as u64)
    }

    /// Writes any bytes. A `durable` write completes only once it is on stable media.
    pub fn write(offset: u64, data: Bytes, durable: bool) -> Self {
        Self::new(IoKind::Write { durable }, offset, data.len() as u64).with_data(data)
    }

    /// Zeroes any bytes. With `deallocate` the target may free their space.
    pub fn write_zeroes(offset: u64, length: u64, deallocate: bool) -> Self {
        Self::new(IoKind::WriteZeroes { deallocate }, offset, length)
    }

    /// Puts every completed write on stable media.
    pub fn flush() -> Self {
        Self::new(IoKind::Flush, 0, 0)
    }

    pub(crate) fn new(kind: IoKind, offset: u64, length: u64) -> Self {
        Self { kind, offset, length, data: Bytes::new() }
    }

    pub(crate) fn with_data(self, data: impl Into<Bytes>) -> Self {
        Self { data: data.into(), ..self }
    }

    fn is_read(&self) -> bool {
        matches!(self.kind, IoKind::Read)
    }

    /// Whether it writes data or zeroes.
    pub fn is_write(&self) -> bool {
        matches!(self.kind, IoKind::Write { .. } | IoKind::WriteZeroes { .. })
    }

    /// Whether it is a flush.
    pub fn is_flush(&self) -> bool {
        matches!(self.kind, IoKind::Flush)
    }

    /// The bytes that it reads or writes.
    pub fn bytes(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.length)
    }

    /// Whether the worker fits it to whole blocks. Any other request goes to the engine as it is.
    fn takes_any_bytes(&self) -> bool {
        self.is_read() || self.is_write() || matches!(self.kind, IoKind::Discard | IoKind::Verify)
    }

    /// Whether it changes only part of some block, which is then read and written back.
    pub(super) fn has_partial_block(&self, block_size: u32) -> bool {
        self.is_write()
            && self.length > 0
            && !(self.offset | self.length).is_multiple_of(block_size.into())
    }

    /// Refuses what the engine cannot judge, since it sees a large request only in parts.
    pub(super) fn check(&self, namespace: &NamespaceInfo) -> Result<()> {
        if !self.takes_any_bytes() && self.data.len() > MAX_CHILD_IO_BYTES {
            return Err(Error::Unsupported(match self.kind {
                IoKind::CompareAndWrite { .. } => format!(
                    "the target cannot compare and write more than {} bytes at once",
                    namespace.max_compare_and_write_bytes
                ),
                _ => "one command carries at most 1 MiB of data. Send it in parts".into(),
            }));
        }
        self.kind.check_access(self.offset, self.length, namespace)
    }
}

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
    /// With the ID by which the request can be cancelled, if it has one.
    Callback(Option<u64>, Callback),
    Future(Responder),
}

impl Recipient {
    pub(super) fn tell(self, outcome: Result<Reply<'_>>, wakeups: Option<&Arc<Wakeups>>) {
        let own = |Reply { result, data }: Reply<'_>| Response { result, data: data.into_owned() };
        match self {
            Self::Callback(_, callback) => callback(outcome),
            Self::Future(mut responder) => responder.send(outcome.map(own), wakeups),
        }
    }
}

/// A checked request on its way through a worker.
pub(super) struct Job {
    pub nsid: Nsid,
    /// Its place among this process's writes.
    pub permit: Option<WritePermit>,
    /// Its place among the host's processes, on a target without compare-and-write.
    pub lock: Option<RangeLock>,
    request: Request,
    block_size: u64,
    can_write_zeroes: bool,
    can_compare_and_write: bool,
    /// The bytes that no part has taken yet. `None` once the last part has started.
    rest: Option<Range<u64>>,
    in_flight: usize,
    /// What the parts have yielded so far, or the first error.
    outcome: Result<Reply<'static>>,
    recipient: Recipient,
    pub placement: Placement,
}

/// The part of a job that one operation serves.
pub(super) struct Part {
    /// The bytes of the request, which may be less than the blocks transferred.
    bytes: Range<u64>,
    /// How far it has got, if it writes part of a block.
    rmw: Option<Box<ReadModifyWrite>>,
}

/// What is left of a part after its operation has completed.
pub(super) enum PartProgress {
    /// It goes on with this operation.
    Continues(Part, BlockIo),
    /// It is over. Its buffer is given if that holds all of the job's reply.
    Finished(Option<Buffer>),
}

impl Job {
    /// How many parts of one job run at once, so that a large job leaves room for others.
    const MAX_PARTS_IN_FLIGHT: usize = 16;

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
            permit: None,
            lock: None,
            request,
            block_size,
            can_write_zeroes: namespace.can_write_zeroes,
            can_compare_and_write: namespace.max_compare_and_write_bytes > 0,
            rest: has_work.then_some(bytes),
            in_flight: 0,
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

    pub fn has_id(&self, id: u64) -> bool {
        matches!(self.recipient, Recipient::Callback(own, _) if own == Some(id))
    }

    /// Roughly how much of a worker the job takes, counted in small requests.
    pub fn weight(&self) -> usize {
        match self.request.kind {
            IoKind::Read | IoKind::Write { .. } => 1 + (self.request.length / (32 << 10)) as usize,
            _ => 1,
        }
    }

    /// Whether [`Job::next_part`] may be called.
    pub fn can_start_part(&self) -> bool {
        self.rest.is_some() && self.in_flight < Self::MAX_PARTS_IN_FLIGHT
    }

    pub fn is_finished(&self) -> bool {
        self.rest.is_none() && self.in_flight == 0
    }

    /// Cuts the next part off, unless the queue has no buffer for it now.
    pub fn next_part(&mut self, queue: &mut Queue) -> Option<(Part, BlockIo)> {
        let rest = self.rest.clone()?;
        let (operation, rmw) = self.first_operation(&rest, queue)?;
        let end = rest.end.min(operation.offset + operation.length);
        self.rest = Some(end..rest.end).filter(|rest| !rest.is_empty());
        self.in_flight += 1;
        Some((Part { bytes: rest.start..end, rmw }, operation))
    }

    /// The operation for the front of `rest`.
    fn first_operation(
        &self,
        rest: &Range<u64>,
        queue: &mut Queue,
    ) -> Option<(BlockIo, Option<Box<ReadModifyWrite>>)> {
        let Request { kind, data, .. } = &self.request;
        let blocks = self.blocks_around(rest);
        let (offset, touched_bytes) = (blocks.start, blocks.end - blocks.start);
        let whole_bytes = rest.end - rest.end % self.block_size - offset;
        let without_data = |length| BlockIo { kind: kind.clone(), offset, length, buffer: None };
        let mut buffer =
            |bytes: u64| queue.engine.buffer(bytes.min(MAX_CHILD_IO_BYTES as u64) as usize);
        let operation = match kind {
            _ if !self.request.takes_any_bytes() => {
                let mut operation =
                    BlockIo { offset: rest.start, ..without_data(rest.end - rest.start) };
                if !data.is_empty() {
                    operation.buffer.insert(buffer(data.len() as u64)?).copy_from_slice(data);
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
                self.fill(&(offset..offset + buffer.len() as u64), &mut buffer);
                BlockIo::transfer(IoKind::Write { durable: self.is_durable() }, offset, buffer)
            }
        };
        Some((operation, None))
    }

    fn is_durable(&self) -> bool {
        self.request.kind.durability() == Some(true)
    }

    /// Puts the new `bytes` in `blocks`, which are the blocks around them.
    fn fill(&self, bytes: &Range<u64>, blocks: &mut [u8]) {
        let Request { kind, offset, data, .. } = &self.request;
        let into = &mut blocks[self.within_blocks(bytes)];
        match kind {
            IoKind::Write { .. } => {
                into.copy_from_slice(&data[(bytes.start - offset) as usize..][..into.len()]);
            }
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
                let modify = |block: &mut [u8]| self.fill(&part.bytes, block);
                match rmw.next(result, buffer, self.is_durable(), modify) {
                    Ok(Some(operation)) => return PartProgress::Continues(part, operation),
                    Ok(None) => {}
                    Err(error) => self.fail(error),
                }
            }
            (Err(error), None, _) => self.fail(error),
            (Ok(_), None, Some(buffer)) if self.request.is_read() => {
                if part.bytes == self.request.bytes() {
                    lent = Some(buffer);
                } else {
                    self.gather(&part.bytes, &buffer);
                }
            }
            (Ok(result), None, buffer) if !self.request.kind.has_range() => {
                let data = buffer.as_deref().unwrap_or_default().to_vec();
                self.outcome = Ok(Reply { result, data: data.into() });
            }
            _ => {}
        }
        self.in_flight -= 1;
        PartProgress::Finished(lent)
    }

    /// Copies some `bytes` of a read from the blocks around them to their place in the reply.
    fn gather(&mut self, bytes: &Range<u64>, blocks: &[u8]) {
        let part = &blocks[self.within_blocks(bytes)];
        let (at, length) = ((bytes.start - self.request.offset) as usize, self.request.length);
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
        (self.lock, self.permit) = (None, None);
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
