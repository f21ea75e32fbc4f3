//! The send queue of one pair.
//!
//! Work is written straight into a chain of work requests, which goes to the device with one
//! doorbell at the next poll. Work for which the device or the peer has no room waits in a list.
//!
//! A completion retires everything of its own kind before it, but never across the two kinds,
//! RDMA READs and others: Soft-iWARP completes a SEND while an earlier READ still waits for its
//! data. So the chain's last request of each kind is signalled. So is one in every
//! [`SIGNAL_BYTES`], and in every quarter of what may be posted, which makes room for more work
//! while the rest is still on the wire.

use std::collections::VecDeque;
use std::{io, mem, ptr};

use super::device::QpDomain;
use super::library::checked;
use super::objects::{CapsuleSlots, Handle};
use super::resources::Resources;
use super::staging::PIECE_BYTES;
use super::{WrId, sys};
use crate::Buf;
use crate::transport::io::{RemoteBuffer, WorkRequest};

const SIGNAL_BYTES: usize = 128 << 10;

/// One link of the chain. It is built once, and each use sets only the fields that differ.
#[derive(Default)]
struct Link {
    request: sys::ibv_send_wr,
    segments: [sys::ibv_sge; 2],
}

/// A buffer that the device has.
struct Held {
    sequence: u16,
    tag: Option<u16>,
    buffer: Buf,
}

/// The work of one kind, which completes in order.
#[derive(Default)]
struct WorkList {
    waiting: VecDeque<WorkRequest>,
    held: VecDeque<Held>,
    /// The sequence numbers of the oldest request that has not been retired, and of the next.
    oldest: u16,
    next: u16,
    /// The number of the first request that the device has not been given.
    given: u16,
    /// How many may be posted at once.
    limit: u16,
    /// How much may be posted without a signal, and what the shortest request counts towards that.
    signal_bytes: usize,
    min_bytes: usize,
    unsignalled_bytes: usize,
    /// Its last link in the chain.
    last: Option<usize>,
}

impl WorkList {
    fn new(limit: u16, signal_bytes: usize) -> Self {
        let min_bytes = signal_bytes.div_ceil(limit.div_ceil(4).max(1).into());
        Self { limit, signal_bytes, min_bytes, ..Self::default() }
    }

    #[inline]
    fn posted(&self) -> u16 {
        self.next.wrapping_sub(self.oldest)
    }

    /// Counts a request that moves `bytes`, and says whether it must be signalled.
    #[inline(always)]
    fn must_signal(&mut self, bytes: usize) -> bool {
        self.unsignalled_bytes += bytes.max(self.min_bytes);
        let is_due = self.unsignalled_bytes >= self.signal_bytes;
        if is_due {
            self.unsignalled_bytes = 0;
        }
        is_due
    }
}

pub(super) struct SendQueue {
    raw: Handle<sys::ibv_qp>,
    pair: usize,
    qp_domain: QpDomain,
    /// A power of two, so that a sequence number picks the same slot when it wraps.
    entries: u16,
    inline_bytes: usize,
    can_invalidate: bool,
    pub has_invalidated: bool,
    capsules: CapsuleSlots,
    chain: Vec<Link>,
    /// How many links of `chain` wait for the doorbell.
    chained: usize,
    /// How many more requests may be posted.
    room: u16,
    /// The others, and the READs. Responses thus pass the READs that wait for the READ limit.
    lists: [WorkList; 2],
}

impl SendQueue {
    /// The queue of the pair that the reactor keeps at `pair`. One that `is_staged` has little memory
    /// to post, and so signals each piece.
    ///
    /// # Safety
    /// The queue pair must be alive whenever this posts. It must have been flushed or destroyed when
    /// this is cancelled, and stopped when this is dropped.
    pub(super) unsafe fn new(resources: &Resources, pair: usize, is_staged: bool) -> Self {
        let entries = resources.send_slots.count() as u16;
        let signal_bytes = if is_staged { PIECE_BYTES } else { SIGNAL_BYTES };
        let limits = [entries, entries.min(resources.reads.into())];
        Self {
            raw: resources.qp,
            pair,
            entries,
            inline_bytes: resources.inline_bytes,
            can_invalidate: resources.device.adapter.can_invalidate(),
            has_invalidated: false,
            capsules: resources.send_slots.clone(),
            qp_domain: resources.qp_domain.clone(),
            chain: Vec::new(),
            chained: 0,
            room: entries - 1,
            lists: limits.map(|limit| WorkList::new(limit, signal_bytes)),
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, work: WorkRequest) {
        let is_read = matches!(work, WorkRequest::Read { .. });
        let is_first = self.lists[usize::from(is_read)].waiting.is_empty();
        if is_first && self.has_room(is_read) {
            self.append(work);
        } else {
            self.lists[usize::from(is_read)].waiting.push_back(work);
        }
    }

    #[inline]
    pub(super) fn has_room(&self, is_read: bool) -> bool {
        let [_, reads] = &self.lists;
        self.room > 0 && (!is_read || reads.posted() < reads.limit)
    }

    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.lists.iter().map(|list| list.waiting.len()).sum()
    }

    /// A wrapping count of the retired requests. `None` if there is no work.
    pub(super) fn progress(&self) -> Option<u16> {
        let [others, reads] = &self.lists;
        let has_work = self.room + 1 < self.entries || self.backlog() > 0;
        has_work.then(|| others.oldest.wrapping_add(reads.oldest))
    }

    /// Rings the doorbell for as much as the device and the peer have room for.
    pub(super) fn post(&mut self) -> io::Result<()> {
        if self.backlog() > 0 {
            self.append_waiting();
        }
        for list in &mut self.lists {
            if let Some(last) = list.last.take() {
                self.chain[last].request.send_flags |= sys::IBV_SEND_SIGNALED;
                list.unsignalled_bytes = 0;
            }
        }
        let mut first = ptr::null_mut();
        for Link { request, segments } in
            self.chain[..mem::take(&mut self.chained)].iter_mut().rev()
        {
            (request.sg_list, request.next) = (segments.as_mut_ptr(), first);
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        let operations = self.qp_domain.domain.adapter.context.operations();
        let (post, mut refused) =
            (operations.post_send.expect("every provider sends"), ptr::null_mut());
        // SAFETY: the chain is valid during the call. The slots and buffers that it names stay
        // here, untouched, until they are retired or the queue pair is destroyed.
        let posted = checked(unsafe { post(self.raw.as_ptr(), first, &mut refused) });
        // A chain that was refused only in part is counted as given, so the flush may time out.
        if posted.is_ok() || refused != first {
            self.lists.iter_mut().for_each(|list| list.given = list.next);
        }
        posted
    }

    #[inline(never)]
    fn append_waiting(&mut self) {
        for is_read in [true, false] {
            while self.has_room(is_read)
                && let Some(work) = self.lists[usize::from(is_read)].waiting.pop_front()
            {
                self.append(work);
            }
        }
    }

    /// Adds work to the chain. There must be room for it.
    #[inline(always)]
    fn append(&mut self, work: WorkRequest) {
        if self.chained == self.chain.len() {
            self.add_link();
        }
        let is_read = matches!(work, WorkRequest::Read { .. });
        let list = &mut self.lists[usize::from(is_read)];
        let (Link { request, segments }, sequence) = (&mut self.chain[self.chained], list.next);
        (list.last, list.next) = (Some(self.chained), sequence.wrapping_add(1));
        self.chained += 1;
        self.room -= 1;
        request.wr_id = WrId::Send { pair: self.pair, is_read, sequence }.encode();
        (request.num_sge, request.send_flags) = (1, 0);
        let mut bytes = 0;
        let data = match work {
            WorkRequest::Read { tag, into, from } => {
                (request.opcode, request.wr.rdma) = (sys::IBV_WR_RDMA_READ, from.into());
                Some((0, Some(tag), into))
            }
            WorkRequest::Write { from, to } => {
                (request.opcode, request.wr.rdma) = (sys::IBV_WR_RDMA_WRITE, to.into());
                Some((0, None, from))
            }
            WorkRequest::Send { capsule, data, invalidate } => {
                let (slot, capsule) = (usize::from(sequence & (self.entries - 1)), capsule.bytes());
                // SAFETY: the request that last used this slot has been retired.
                let room = unsafe { self.capsules.slot(slot).as_mut() };
                room[..capsule.len()].copy_from_slice(capsule);
                segments[0] = self.capsules.segment(slot, capsule.len());
                request.opcode = sys::IBV_WR_SEND;
                if let Some(key) = invalidate.filter(|_| self.can_invalidate) {
                    request.opcode = sys::IBV_WR_SEND_WITH_INV;
                    request.__bindgen_anon_1.invalidate_rkey = key;
                    self.has_invalidated = true;
                }
                if data.is_none() && capsule.len() <= self.inline_bytes {
                    request.send_flags = sys::IBV_SEND_INLINE;
                }
                data.map(|(tag, data)| (1, Some(tag), data))
            }
        };
        if let Some((position, tag, buffer)) = data {
            segments[position] = self.qp_domain.segment(&buffer);
            (request.num_sge, bytes) = (position as i32 + 1, buffer.len());
            list.held.push_back(Held { sequence, tag, buffer });
        }
        if list.must_signal(bytes) {
            request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
    }

    #[cold]
    fn add_link(&mut self) {
        self.chain.push(Link::default());
    }

    /// Request `sequence` has succeeded, and so has every one of its kind before it.
    #[inline]
    pub(super) fn retire(&mut self, is_read: bool, sequence: u16, mut done: impl FnMut(u16, Buf)) {
        let list = &mut self.lists[usize::from(is_read)];
        let oldest = mem::replace(&mut list.oldest, sequence.wrapping_add(1));
        self.room += list.oldest.wrapping_sub(oldest);
        let is_retired =
            |it: &Held| it.sequence.wrapping_sub(oldest) <= sequence.wrapping_sub(oldest);
        while let Some(held) = list.held.pop_front_if(|held| is_retired(held)) {
            if let Some(tag) = held.tag {
                done(tag, held.buffer);
            }
        }
    }

    /// Request `sequence` has failed or been flushed. Its buffer stays until [`Self::cancel`].
    pub(super) fn flushed(&mut self, is_read: bool, sequence: u16) {
        self.lists[usize::from(is_read)].oldest = sequence.wrapping_add(1);
    }

    /// Whether every request that the device was given has ended.
    pub(super) fn is_flushed(&self) -> bool {
        self.lists.iter().all(|list| list.oldest == list.given)
    }

    /// Takes the tagged work that was never done, and drops the rest.
    pub(super) fn cancel(&mut self) -> impl Iterator<Item = (u16, Buf)> {
        let tagged = |work| match work {
            WorkRequest::Send { data, .. } => data,
            WorkRequest::Read { tag, into, .. } => Some((tag, into)),
            WorkRequest::Write { .. } => None,
        };
        self.lists.iter_mut().flat_map(move |WorkList { held, waiting, .. }| {
            let held = held.drain(..).filter_map(|held| Some((held.tag?, held.buffer)));
            held.chain(waiting.drain(..).filter_map(tagged))
        })
    }
}

impl From<RemoteBuffer> for sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 {
    #[inline]
    fn from(RemoteBuffer { address, key }: RemoteBuffer) -> Self {
        Self { remote_addr: address, rkey: key }
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn a_signal_comes_within_a_quarter_of_the_limit_and_within_128_kib(
        limit in 1..=128u16,
        sizes in proptest::collection::vec((0..=20u32, 0..2usize), 200),
    ) {
        let (mut list, mut count, mut moved) = (WorkList::new(limit, SIGNAL_BYTES), 0, 0);
        for bytes in sizes.into_iter().map(|(shift, factor)| factor << shift) {
            (count, moved) = (count + 1, moved + bytes);
            if list.must_signal(bytes) {
                (count, moved) = (0, 0);
            }
            assert!(count < limit.div_ceil(4) && moved < 128 << 10, "{count} move {moved} bytes");
        }
    }
}

#[test]
fn short_requests_share_a_signal() {
    let mut list = WorkList::new(128, SIGNAL_BYTES);
    assert_eq!((0..320).filter(|_| list.must_signal(4096)).count(), 10);
}
