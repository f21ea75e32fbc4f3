//! Posted receives, of one queue pair or of a shared receive queue.
//!
//! A receive has a slot for its capsule and, if it is shared, a pool buffer for in-capsule data. When
//! data comes, that buffer leaves with its command and another takes its place, so a slow disk
//! never keeps a receive from being posted again. A pair's own receives take no data: a buffer for
//! each would let a few dozen queues use up the pool.

use std::io;
use std::ptr;
use std::sync::Arc;

use super::device::{Device, QpDomain};
use super::library::checked;
use super::objects::{CapsuleSlots, Handle, SharedRecvQueue};
use super::resources::Resources;
use super::{WrId, sys};
use crate::transport::io::{Capsule, RDMA_IN_CAPSULE_BYTES};
use crate::{Buf, Pool, Purpose};

enum Destination {
    Shared(Arc<SharedRecvQueue>),
    QueuePair(Handle<sys::ibv_qp>, usize),
}

/// One receive. Its work request is built once, and changes only when its buffer is replaced.
struct Receive {
    request: sys::ibv_recv_wr,
    /// The capsule's slot, and the buffer.
    segments: [sys::ibv_sge; 2],
    buffer: Option<Buf>,
}

pub(super) struct RecvQueue {
    destination: Destination,
    qp_domain: QpDomain,
    capsules: CapsuleSlots,
    /// The receives that are in use, posted or not, by slot.
    receives: Vec<Receive>,
    unposted: Vec<u32>,
}

impl RecvQueue {
    /// The device's shared receive queue, if it has one. None of its receives is in use yet.
    pub(super) fn shared(device: &Device) -> Option<Self> {
        let (queue, capsules) = device.srq.clone()?;
        Some(Self::new(device.common.clone()?, Destination::Shared(queue), capsules))
    }

    /// The own receives of a queue pair, if it has any. The reactor keeps it at `index`.
    ///
    /// # Safety
    /// That pair must be alive whenever this is refilled.
    pub(super) unsafe fn of_qp(resources: &Resources, index: usize) -> Option<Self> {
        let (destination, capsules) =
            (Destination::QueuePair(resources.qp, index), resources.receive_slots.clone()?);
        let mut recv_queue = Self::new(resources.qp_domain.clone(), destination, capsules);
        recv_queue.activate(usize::MAX);
        Some(recv_queue)
    }

    fn new(qp_domain: QpDomain, destination: Destination, capsules: CapsuleSlots) -> Self {
        let unposted = Vec::with_capacity(capsules.count());
        Self { qp_domain, destination, capsules, receives: Vec::new(), unposted }
    }

    /// Raises the number of receives in use to `count`, as far as it has them.
    pub(super) fn activate(&mut self, count: usize) {
        for slot in self.receives.len() as u32..count.min(self.capsules.count()) as u32 {
            let (id, num_sge) = match self.destination {
                Destination::Shared(_) => (WrId::SharedReceive { slot }, 2),
                Destination::QueuePair(_, pair) => (WrId::Receive { pair, slot }, 1),
            };
            self.receives.push(Receive {
                request: sys::ibv_recv_wr { wr_id: id.encode(), num_sge, ..Default::default() },
                segments: [self.capsules.segment(slot as usize, CapsuleSlots::BYTES); 2],
                buffer: None,
            });
            self.unposted.push(slot);
        }
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.unposted.is_empty()
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.unposted.len() == self.receives.len()
    }

    /// Posts every unposted receive. A shared one needs a buffer from `pool`.
    #[inline]
    pub(super) fn refill(&mut self, mut pool: Option<&mut Pool>) -> io::Result<()> {
        let (receives, mut first) = (self.receives.as_mut_ptr(), ptr::null_mut());
        while let Some(&slot) = self.unposted.last() {
            // SAFETY: `unposted` holds indices into `receives`, each of them once. Indexing the
            // vector would end the pointers that the chain already has into it.
            let receive = unsafe { &mut *receives.add(slot as usize) };
            if let Some(pool) = pool.as_mut().filter(|_| receive.buffer.is_none()) {
                let Some(buffer) = pool.take(Purpose::Capsule, RDMA_IN_CAPSULE_BYTES) else {
                    break;
                };
                receive.segments[1] = self.qp_domain.segment(&buffer);
                receive.buffer = Some(buffer);
            }
            self.unposted.pop();
            (receive.request.sg_list, receive.request.next) =
                (receive.segments.as_mut_ptr(), first);
            first = &raw mut receive.request;
        }
        if first.is_null() {
            return Ok(());
        }
        let (operations, mut refused) =
            (self.qp_domain.domain.adapter.context.operations(), ptr::null_mut());
        // SAFETY: the chain is valid during the call. The slots and buffers that it names stay
        // here, untouched, until their completion or until the destination is destroyed.
        let posted = checked(unsafe {
            match &self.destination {
                Destination::Shared(queue) => {
                    let post = operations.post_srq_recv.expect("this provider shares receives");
                    post(queue.raw.as_ptr(), first, &mut refused)
                }
                Destination::QueuePair(pair, _) => {
                    let post = operations.post_recv.expect("every provider receives");
                    post(pair.as_ptr(), first, &mut refused)
                }
            }
        });
        // SAFETY: a provider that refuses a chain points to the first link that it has not taken.
        while let Some(request) = unsafe { refused.as_ref() }.filter(|_| posted.is_err()) {
            self.unposted.push(request.wr_id as u32);
            refused = request.next;
        }
        posted
    }

    /// Takes back a receive that holds no message.
    pub(super) fn flushed(&mut self, slot: u32) {
        self.unposted.push(slot);
    }

    /// The message of `bytes` bytes whose receive has just completed.
    #[inline(always)]
    pub(super) fn take(&mut self, slot: u32, bytes: usize) -> (Capsule, Option<Buf>) {
        let receive = &mut self.receives[slot as usize];
        self.unposted.push(slot);
        let mut data = receive.buffer.take_if(|_| bytes > CapsuleSlots::BYTES);
        if let Some(data) = &mut data {
            data.truncate(bytes - CapsuleSlots::BYTES);
        }
        // SAFETY: the receive has completed, so the device is done with its slot.
        let capsule = unsafe { self.capsules.slot(slot as usize).as_ref() };
        (Capsule::from_slot(capsule, bytes), data)
    }
}
