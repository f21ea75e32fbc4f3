//! Reading and writing the application's own memory.
//!
//! How the data travels is settled only when a command is sent, since a retry may take another path.
//!
//! | Memory | TCP | RDMA |
//! |---|---|---|
//! | Not registered | In place | Through a bounce buffer |
//! | Registered | In place | In place |
//! | A dma-buf | Refused | In place |

use farblock_fabric::host::HostEvent;
use farblock_fabric::io::{Event, Io};
use farblock_fabric::{Buf, CHUNK_BYTES, Purpose, Timestamp, Transport, UserSlice};
use farblock_nvme::Nsid;

use super::operation::{BlockIo, IoKind};
use super::queue::Token;
use super::request::Request;
use super::{Engine, TICK};
use crate::types::{Error, Memory, Result};

/// How many slices one operation may have. Linux has the same limit.
pub(crate) const MAX_PIECES: usize = 1024;

/// The most that one engine has in bounce buffers.
const MAX_BOUNCED_BYTES: usize = 8 << 20;

/// The size of a bounce buffer when the pool has nothing left but its memory for capsules.
const LAST_RESORT_BYTES: usize = 64 << 10;

/// The namespace, kind and offset of a read or a write.
type Access = (Nsid, IoKind, u64);

impl<I: Io> Engine<I> {
    /// Starts an operation. If it has `memory`, it reads or writes that, and keeps it until its end.
    pub(crate) fn start_with_memory(
        &mut self,
        nsid: Nsid,
        (operation, memory): (BlockIo, Vec<Memory>),
        token: u64,
    ) {
        if memory.is_empty() {
            return self.start(nsid, operation, token);
        }
        let access = (nsid, operation.kind, operation.offset);
        match self.enqueue_slices(access, memory.iter().map(Memory::slice), token) {
            Ok(Some(index)) => self.requests[index].parent(&mut self.parents).memory = memory,
            unsent => self.report(token, (unsent.map(|_| 0), None, memory)),
        }
    }

    /// Starts a read or a write of slices that the caller keeps valid.
    #[inline]
    pub(crate) fn start_with_slices(&mut self, access: Access, slices: &[UserSlice], token: u64) {
        if let [only] = *slices {
            let (nsid, kind, offset) = access;
            return self.start(nsid, BlockIo::of_user(kind, offset, only), token);
        }
        match self.enqueue_slices(access, slices.iter().copied(), token) {
            Ok(Some(_)) => {}
            unsent => self.complete_unsent(None, token, unsent.map(|_| 0)),
        }
    }

    /// Makes a request for each slice that is not empty, and gives the index of the last.
    fn enqueue_slices(
        &mut self,
        (nsid, kind, offset): Access,
        slices: impl ExactSizeIterator<Item = UserSlice> + Clone,
        token: u64,
    ) -> Result<Option<usize>> {
        if slices.len() > MAX_PIECES {
            let text = format!("an operation has at most {MAX_PIECES} pieces. Submit it in parts");
            return Err(Error::Unsupported(text));
        }
        let length = slices.clone().fold(0, |sum: u64, it| sum.saturating_add(it.len() as u64));
        let mut whole = BlockIo::without_data(kind, offset, length);
        let block_size = self.check(nsid, &mut whole)?;
        let mut end = offset;
        for length in slices.clone().map(|slice| slice.len() as u64) {
            if !length.is_multiple_of(block_size.into()) {
                return Err(Error::Unaligned { offset: end, length, block_size });
            }
            end += length;
        }
        let mut slices = slices.filter(|slice| !slice.is_empty());
        let Some(mut next) = slices.next() else { return Ok(None) };
        let rest = self.enqueue((nsid, block_size), whole, token);
        self.pending.pop_back();
        for following in slices {
            let mut front = self.requests[rest].split_off(next.len() as u64, &mut self.parents);
            front.user = Some(next);
            self.pending.push_back(self.requests.insert(front));
            next = following;
        }
        self.requests[rest].user = Some(next);
        self.pending.push_back(rest);
        Ok(Some(rest))
    }

    /// As [`Engine::send`], for a request with the application's memory.
    #[inline(never)]
    pub(super) fn send_user_memory(
        &mut self,
        mut index: usize,
        slot: usize,
        deadline: Timestamp,
    ) -> Option<usize> {
        let (association, request) =
            (&self.queues.all[slot].route.association, &self.requests[index]);
        let (all, is_read) = (request.user.expect("it has some"), !request.kind.needs_fence());
        assert!(!is_read || all.is_writable());
        let most = (association.limits.mdts_bytes as usize).min(CHUNK_BYTES);
        let (memory, _) = all.split_at(all.len().min(most));
        let is_rdma = association.endpoint.transport == Transport::Rdma;
        let region = is_rdma.then(|| self.region_of(memory, is_read)).flatten();
        let buffer = match region {
            None if memory.is_dma_buf() => {
                self.complete(index, Err(unreachable_dma_buf(is_rdma)));
                return Some(index);
            }
            None if is_rdma => self.bounce(memory, is_read)?,
            region => self.io.lend(memory, region),
        };
        if buffer.len() < all.len() {
            let front = self.requests[index].split_off(buffer.len() as u64, &mut self.parents);
            index = self.requests.insert(front);
        }
        let request = &mut self.requests[index];
        request.sent_at = self.now;
        let (token, sqe) =
            (Token::Request(index).into(), request.transfer_sqe().expect("it is one"));
        self.queues.all[slot].connection.submit(&mut self.io, token, sqe, Some(buffer), deadline);
        Some(index)
    }

    /// The index of the region through which a target can reach all of `memory`.
    #[inline]
    fn region_of(&mut self, memory: UserSlice, is_filled: bool) -> Option<u16> {
        let region = self.regions.find(memory.addresses().start)?;
        let covers = memory.addresses().end <= region.memory.addresses().end;
        (covers && (region.memory.is_writable() || !is_filled)).then_some(region.index)
    }

    /// A buffer for the front of `memory`. `None` until another has come back, or the pool has grown.
    fn bounce(&mut self, memory: UserSlice, is_read: bool) -> Option<Buf> {
        if self.bounced.bytes() + memory.len() > MAX_BOUNCED_BYTES {
            return None;
        }
        let buffer = self.io.allocate(Purpose::Transfer, memory.len()).or_else(|| {
            // The application may hold the whole pool, or requests that wait behind this one.
            let is_stuck = self.bounced.bytes() == 0 && !self.io.is_growing();
            let bytes = memory.len().min(LAST_RESORT_BYTES);
            is_stuck.then(|| self.io.allocate(Purpose::Capsule, bytes))?
        });
        let mut buffer = buffer?.charged_to(&self.bounced);
        if !is_read {
            memory.copy_to(&mut buffer);
        }
        Some(buffer)
    }

    /// Waits until no target can reach the application's memory through the queues, which have been
    /// told to close. Their teardown has deadlines of its own.
    pub(super) fn wait_for_user_memory(&mut self) {
        let is_closed = |event: &HostEvent| matches!(event, HostEvent::Closed);
        let is_lent = self.requests.iter().any(|request| request.user.is_some());
        self.queues.all.retain(|_, queue| {
            let is_rdma = queue.route.association.endpoint.transport == Transport::Rdma;
            is_lent && is_rdma && queue.connection.in_flight() > 0
        });
        while !self.queues.all.is_empty() {
            self.io.poll(self.io.now() + TICK);
            while let Some(event) = self.io.event() {
                if let Event::Connection(id, event) = event
                    && let Some(queue) = self.queues.all.get_mut(id as usize)
                {
                    self.events.clear();
                    queue.connection.handle(&mut self.io, event, &mut self.events);
                    if self.events.iter().any(is_closed) {
                        self.queues.all.remove(id as usize);
                    }
                }
            }
        }
    }
}

/// Takes the buffer of a request that has succeeded. What was read into a bounce buffer goes to its
/// place.
#[inline]
pub(super) fn take_data(request: &Request, buffer: Option<Buf>) {
    if let (IoKind::Read, Some(memory), Some(buffer)) = (&request.kind, request.user, buffer)
        && !buffer.is_lent()
    {
        memory.copy_from(&buffer);
    }
}

#[cold]
pub(crate) fn unreachable_dma_buf(is_rdma: bool) -> Error {
    Error::Unsupported(match is_rdma {
        true => "the dma-buf is not registered with this connection, or ends before the transfer \
                 does. Register it first"
            .into(),
        false => {
            "TCP cannot reach a dma-buf, since the processor moves its data. Use only rdma:// \
                  paths, or go through ordinary memory"
                .into()
        }
    })
}
