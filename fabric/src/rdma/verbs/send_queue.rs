//! The send queue of one pair.
//!
//! Work waits here until the next poll, and then goes to the device as one chain with one
//! doorbell. Only the chain's last request is signalled, and its last RDMA READ, whose data a disk
//! is waiting for. A completion retires everything of its own kind before it, but never across the
//! two kinds: Soft-iWARP completes a SEND while an earlier READ still waits for its data.

use std::collections::VecDeque;
use std::io;
use std::ptr::{self, NonNull};

use super::device::{Device, QpDomain};
use super::library::checked;
use super::objects::{Access, CapsuleSlots, MemoryRegion};
use super::{WrId, sys};
use crate::Buf;
use crate::transport::io::{RemoteBuffer, WorkRequest};

/// Room to build a chain of work requests in, kept so that posting allocates nothing.
#[derive(Default)]
pub(super) struct SendChain {
    requests: Vec<sys::ibv_send_wr>,
    segments: Vec<[sys::ibv_sge; 2]>,
}

/// What the device holds of one request.
struct Posted {
    /// The buffer's private region, if it has one. It must be dropped before the buffer.
    region: Option<Box<MemoryRegion>>,
    tag: Option<u16>,
    buffer: Option<Buf>,
}

impl Posted {
    fn new(work: WorkRequest, region: Option<Box<MemoryRegion>>) -> Self {
        let (tag, buffer) = match work {
            WorkRequest::Send { data, .. } => data.unzip(),
            WorkRequest::Read { tag, into, .. } => (Some(tag), Some(into)),
            WorkRequest::Write { from, .. } => (None, Some(from)),
        };
        Self { region, tag, buffer }
    }

    /// Deregisters the buffer, and gives it back if it has a tag.
    fn end(self) -> Option<(u16, Buf)> {
        drop(self.region);
        self.tag.zip(self.buffer)
    }
}

/// The work of one kind, which completes in order.
#[derive(Default)]
struct WorkList {
    waiting: VecDeque<WorkRequest>,
    posted: VecDeque<Posted>,
    /// The sequence number of the oldest posted request.
    oldest: u16,
}

pub(super) struct SendQueue {
    raw: NonNull<sys::ibv_qp>,
    pair: usize,
    qp_domain: QpDomain,
    /// A power of two, so that a sequence number picks the same slot when it wraps.
    entries: usize,
    inline_bytes: usize,
    capsules: CapsuleSlots,
    /// READs have their own list, so that responses pass those that wait for the READ limit.
    reads: WorkList,
    others: WorkList,
    reads_at_once: usize,
}

impl SendQueue {
    /// # Safety
    /// The queue pair must be alive whenever this posts, and be destroyed before this is dropped
    /// or cancelled.
    pub(super) unsafe fn new(
        qp_domain: QpDomain,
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
            capsules: CapsuleSlots::new(&qp_domain.domain, entries)?,
            qp_domain,
            reads: WorkList::default(),
            others: WorkList::default(),
            reads_at_once: reads.into(),
        })
    }

    fn list(&mut self, is_read: bool) -> &mut WorkList {
        if is_read { &mut self.reads } else { &mut self.others }
    }

    pub(super) fn push(&mut self, work: WorkRequest) {
        self.list(matches!(work, WorkRequest::Read { .. })).waiting.push_back(work);
    }

    pub(super) fn backlog(&self) -> usize {
        self.reads.waiting.len() + self.others.waiting.len()
    }

    fn posted(&self) -> usize {
        self.reads.posted.len() + self.others.posted.len()
    }

    /// A wrapping count of the retired requests. `None` if there is no work.
    pub(super) fn progress(&self) -> Option<u16> {
        (self.posted() + self.backlog() > 0)
            .then(|| self.reads.oldest.wrapping_add(self.others.oldest))
    }

    /// Posts as much as the device and the peer have room for.
    pub(super) fn post(&mut self, device: &Device, chain: &mut SendChain) -> io::Result<()> {
        chain.requests.clear();
        chain.segments.clear();
        while self.posted() + 1 < self.entries
            && self.reads.posted.len() < self.reads_at_once
            && let Some(read) = self.reads.waiting.pop_front()
        {
            self.append(read, device, chain)?;
        }
        signal_last(chain);
        while self.posted() + 1 < self.entries
            && let Some(work) = self.others.waiting.pop_front()
        {
            self.append(work, device, chain)?;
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

    fn append(
        &mut self,
        mut work: WorkRequest,
        device: &Device,
        chain: &mut SendChain,
    ) -> io::Result<()> {
        let region = match &mut work {
            WorkRequest::Read { into, .. } => {
                self.qp_domain.register_privately(into, Access::RemoteWrite)
            }
            WorkRequest::Write { from, .. } | WorkRequest::Send { data: Some((_, from)), .. } => {
                self.qp_domain.register_privately(from, Access::LocalRead)
            }
            WorkRequest::Send { data: None, .. } => Ok(None),
        };
        let region = match region {
            Ok(region) => region,
            Err(error) => {
                // The pair fails, and this is cancelled with the rest.
                self.push(work);
                return Err(error);
            }
        };
        let is_read = matches!(work, WorkRequest::Read { .. });
        let list = self.list(is_read);
        let sequence = list.oldest.wrapping_add(list.posted.len() as u16);
        let wr_id = WrId::Send { pair: self.pair, is_read, sequence }.encode();
        let mut request = sys::ibv_send_wr { wr_id, num_sge: 1, ..Default::default() };
        let mut remote = |opcode, buffer, RemoteBuffer { address, key }| {
            request.opcode = opcode;
            request.wr.rdma =
                sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr: address, rkey: key };
            [device.regions.segment(buffer, region.as_deref()); 2]
        };
        let segments = match &work {
            WorkRequest::Read { into, from, .. } => remote(sys::IBV_WR_RDMA_READ, into, *from),
            WorkRequest::Write { from, to } => remote(sys::IBV_WR_RDMA_WRITE, from, *to),
            WorkRequest::Send { capsule, data, invalidate } => {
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
                    (segments[1], request.num_sge) =
                        (device.regions.segment(data, region.as_deref()), 2);
                } else if capsule.len() <= self.inline_bytes {
                    request.send_flags = sys::IBV_SEND_INLINE;
                }
                segments
            }
        };
        chain.requests.push(request);
        chain.segments.push(segments);
        self.list(is_read).posted.push_back(Posted::new(work, region));
        Ok(())
    }

    /// Request `sequence` has succeeded, and so has every one of its kind before it.
    pub(super) fn retire(&mut self, is_read: bool, sequence: u16, mut done: impl FnMut(u16, Buf)) {
        let list = self.list(is_read);
        let count = usize::from(sequence.wrapping_sub(list.oldest)) + 1;
        list.oldest = sequence.wrapping_add(1);
        for (tag, buffer) in list.posted.drain(..count).filter_map(Posted::end) {
            done(tag, buffer);
        }
    }

    /// The tagged work that was never done.
    pub(super) fn cancel(self) -> impl Iterator<Item = (u16, Buf)> {
        let all = [self.reads, self.others].into_iter().flat_map(|list| {
            list.posted.into_iter().chain(list.waiting.into_iter().map(|it| Posted::new(it, None)))
        });
        all.filter_map(Posted::end)
    }
}

fn signal_last(chain: &mut SendChain) {
    if let Some(last) = chain.requests.last_mut() {
        last.send_flags |= sys::IBV_SEND_SIGNALED;
    }
}
