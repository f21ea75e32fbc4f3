//! The send queue of one pair.
//!
//! Work waits here until the end of the turn, and then goes to the device as one chain with one
//! doorbell. Only the chain's last request is signalled, and its last RDMA READ, whose data a disk
//! is waiting for. A completion retires everything before it.

use std::collections::VecDeque;
use std::io;
use std::ptr::{self, NonNull};

use super::device::Device;
use super::library::checked;
use super::objects::Slots;
use super::{WorkId, sys};
use crate::Buf;
use crate::io::{Remote, Work};

/// Room to build a chain of work requests in, kept so that posting allocates nothing.
#[derive(Default)]
pub(super) struct SendChain {
    requests: Vec<sys::ibv_send_wr>,
    segments: Vec<[sys::ibv_sge; 2]>,
}

/// What the device holds of one request.
struct Posted {
    tag: Option<u16>,
    buffer: Option<Buf>,
    is_read: bool,
}

impl From<Work> for Posted {
    fn from(work: Work) -> Self {
        match work {
            Work::Send { data, .. } => {
                let (tag, buffer) = data.unzip();
                Self { tag, buffer, is_read: false }
            }
            Work::Read { tag, into, .. } => {
                Self { tag: Some(tag), buffer: Some(into), is_read: true }
            }
            Work::Write { from, .. } => Self { tag: None, buffer: Some(from), is_read: false },
        }
    }
}

/// Its queue pair must be destroyed before it is dropped or cancelled.
pub(super) struct SendQueue {
    raw: NonNull<sys::ibv_qp>,
    pair: usize,
    /// A power of two, so that a sequence number picks the same slot when it wraps.
    entries: usize,
    inline_bytes: usize,
    capsules: Slots,
    /// Reads wait apart, so that responses pass them while the host serves its fill.
    waiting_reads: VecDeque<Work>,
    waiting: VecDeque<Work>,
    reads_allowed: usize,
    posted: VecDeque<Posted>,
    /// The sequence number of the oldest posted request.
    oldest: u16,
}

impl SendQueue {
    pub(super) fn new(
        device: &Device,
        (raw, pair): (NonNull<sys::ibv_qp>, usize),
        entries: usize,
        inline_bytes: usize,
        reads: u8,
    ) -> io::Result<Self> {
        Ok(Self {
            raw,
            pair,
            entries,
            inline_bytes,
            capsules: Slots::new(&device.domain, entries)?,
            waiting_reads: VecDeque::new(),
            waiting: VecDeque::new(),
            reads_allowed: reads.into(),
            posted: VecDeque::new(),
            oldest: 0,
        })
    }

    pub(super) fn push(&mut self, work: Work) {
        match work {
            Work::Read { .. } => self.waiting_reads.push_back(work),
            _ => self.waiting.push_back(work),
        }
    }

    pub(super) fn backlog(&self) -> usize {
        self.waiting.len() + self.waiting_reads.len()
    }

    pub(super) fn oldest_posted(&self) -> Option<u16> {
        (!self.posted.is_empty() || self.backlog() > 0).then_some(self.oldest)
    }

    /// Posts as much as the device and the peer have room for.
    pub(super) fn ring(&mut self, device: &Device, chain: &mut SendChain) -> io::Result<()> {
        chain.requests.clear();
        chain.segments.clear();
        while self.posted.len() + 1 < self.entries
            && self.reads_allowed > 0
            && let Some(read) = self.waiting_reads.pop_front()
        {
            self.reads_allowed -= 1;
            self.append(read, device, chain);
        }
        signal_last(chain);
        while self.posted.len() + 1 < self.entries
            && let Some(work) = self.waiting.pop_front()
        {
            self.append(work, device, chain);
        }
        signal_last(chain);

        let mut first = ptr::null_mut();
        for (request, segments) in chain.requests.iter_mut().zip(&mut chain.segments).rev() {
            (request.sg_list, request.next) = (segments.as_mut_ptr(), first);
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        let post = device.context.operations().post_send.expect("every provider sends");
        // SAFETY: the chain is valid during the call. The slots and buffers that it names stay
        // here, untouched, until they are retired or the queue pair is destroyed.
        checked(unsafe { post(self.raw.as_ptr(), first, &mut ptr::null_mut()) })
    }

    fn append(&mut self, work: Work, device: &Device, chain: &mut SendChain) {
        let sequence = self.oldest.wrapping_add(self.posted.len() as u16);
        let wr_id = WorkId::Send { pair: self.pair, sequence }.encode();
        let mut request = sys::ibv_send_wr { wr_id, num_sge: 1, ..Default::default() };
        let mut remote = |opcode, buffer, Remote { address, key }| {
            request.opcode = opcode;
            request.wr.rdma =
                sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr: address, rkey: key };
            [device.keys.segment(buffer); 2]
        };
        let segments = match &work {
            Work::Read { into, from, .. } => remote(sys::IBV_WR_RDMA_READ, into, *from),
            Work::Write { from, to } => remote(sys::IBV_WR_RDMA_WRITE, from, *to),
            Work::Send { capsule, data, invalidate } => {
                let (slot, capsule) = (usize::from(sequence) & (self.entries - 1), capsule.bytes());
                // SAFETY: the request that last used this slot has been retired.
                let room = unsafe { self.capsules.slot(slot).as_mut() };
                room[..capsule.len()].copy_from_slice(capsule);
                let mut segments = [self.capsules.segment(slot, capsule.len()); 2];
                request.opcode = sys::IBV_WR_SEND;
                if let Some(key) = invalidate.filter(|_| device.can_invalidate()) {
                    request.opcode = sys::IBV_WR_SEND_WITH_INV;
                    request.__bindgen_anon_1.invalidate_rkey = key;
                }
                if let Some((_, data)) = data {
                    (segments[1], request.num_sge) = (device.keys.segment(data), 2);
                } else if capsule.len() <= self.inline_bytes {
                    request.send_flags = sys::IBV_SEND_INLINE;
                }
                segments
            }
        };
        chain.requests.push(request);
        chain.segments.push(segments);
        self.posted.push_back(work.into());
    }

    /// Request `sequence` has succeeded, and so has every one before it.
    pub(super) fn retire(&mut self, sequence: u16, mut done: impl FnMut(u16, Buf)) {
        let count = usize::from(sequence.wrapping_sub(self.oldest)) + 1;
        self.oldest = sequence.wrapping_add(1);
        for posted in self.posted.drain(..count) {
            self.reads_allowed += usize::from(posted.is_read);
            if let Some((tag, buffer)) = posted.tag.zip(posted.buffer) {
                done(tag, buffer);
            }
        }
    }

    /// The tagged work that was never done.
    pub(super) fn cancel(self) -> impl Iterator<Item = (u16, Buf)> {
        let waiting = self.waiting_reads.into_iter().chain(self.waiting).map(Posted::from);
        self.posted.into_iter().chain(waiting).filter_map(|posted| posted.tag.zip(posted.buffer))
    }
}

fn signal_last(chain: &mut SendChain) {
    if let Some(last) = chain.requests.last_mut() {
        last.send_flags |= sys::IBV_SEND_SIGNALED;
    }
}
