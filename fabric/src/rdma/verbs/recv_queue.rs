//! Posted receives, of one queue pair or of a shared receive queue.
//!
//! A receive has a slot for its capsule and, on a target, a pool buffer for in-capsule data. When
//! data comes, that buffer leaves with its command and another takes its place, so a slow disk
//! never keeps a receive from being posted again.

use std::io;
use std::ptr::{self, NonNull};

use super::device::QpDomain;
use super::library::checked;
use super::objects::{Access, CapsuleSlots, MemoryRegion, SharedRecvQueue};
use super::{WrId, sys};
use crate::transport::io::{Capsule, RDMA_IN_CAPSULE_BYTES};
use crate::{Buf, Pool, Purpose};

enum Destination {
    Shared(SharedRecvQueue),
    QueuePair(NonNull<sys::ibv_qp>, usize),
}

/// One receive. Its work request is built once, and changes only when its buffer is replaced.
struct Receive {
    request: sys::ibv_recv_wr,
    /// The capsule's slot, and the buffer.
    segments: [sys::ibv_sge; 2],
    /// The buffer's private region, if it has one. It must be dropped before the buffer.
    region: Option<Box<MemoryRegion>>,
    buffer: Option<Buf>,
}

pub(super) struct RecvQueue {
    // This comes first: the memory below is in use until it is destroyed.
    destination: Destination,
    qp_domain: QpDomain,
    capsules: CapsuleSlots,
    takes_data: bool,
    entries: usize,
    /// The receives that are in use, posted or not, by slot.
    receives: Vec<Receive>,
    unposted: Vec<u32>,
}

impl RecvQueue {
    /// A shared receive queue, none of whose receives is in use yet.
    pub(super) fn shared(qp_domain: &QpDomain, entries: usize) -> io::Result<Self> {
        let queue = SharedRecvQueue::new(&qp_domain.domain, entries)?;
        Self::new(qp_domain, Destination::Shared(queue), entries, true)
    }

    /// The receives of the queue pair `raw`, which the reactor keeps at `qp_index`.
    ///
    /// # Safety
    /// That pair must be alive whenever this is refilled, and be destroyed before this is dropped.
    pub(super) unsafe fn of_qp(
        qp_domain: &QpDomain,
        (raw, qp_index): (NonNull<sys::ibv_qp>, usize),
        entries: usize,
        takes_data: bool,
    ) -> io::Result<Self> {
        let destination = Destination::QueuePair(raw, qp_index);
        let mut recv_queue = Self::new(qp_domain, destination, entries, takes_data)?;
        recv_queue.activate(entries);
        Ok(recv_queue)
    }

    fn new(
        qp_domain: &QpDomain,
        destination: Destination,
        entries: usize,
        takes_data: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            qp_domain: qp_domain.clone(),
            destination,
            capsules: CapsuleSlots::new(&qp_domain.domain, entries)?,
            takes_data,
            entries,
            receives: Vec::new(),
            unposted: Vec::with_capacity(entries),
        })
    }

    /// Its shared receive queue, or null.
    pub(super) fn queue(&self) -> *mut sys::ibv_srq {
        match &self.destination {
            Destination::Shared(queue) => queue.raw.as_ptr(),
            Destination::QueuePair(..) => ptr::null_mut(),
        }
    }

    pub(super) fn entries(&self) -> usize {
        self.entries
    }

    /// Raises the number of receives in use to `count`, as far as it has them.
    pub(super) fn activate(&mut self, count: usize) {
        for slot in self.receives.len() as u32..count.min(self.entries) as u32 {
            let id = match self.destination {
                Destination::Shared(_) => WrId::SharedReceive { slot },
                Destination::QueuePair(_, pair) => WrId::Receive { pair, slot },
            };
            let num_sge = 1 + i32::from(self.takes_data);
            self.receives.push(Receive {
                request: sys::ibv_recv_wr { wr_id: id.encode(), num_sge, ..Default::default() },
                segments: [self.capsules.segment(slot as usize, CapsuleSlots::BYTES); 2],
                region: None,
                buffer: None,
            });
            self.unposted.push(slot);
        }
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.unposted.is_empty()
    }

    /// Posts every unposted receive for which there is a buffer.
    pub(super) fn refill(&mut self, pool: &mut Pool) -> io::Result<()> {
        let (receives, mut first) = (self.receives.as_mut_ptr(), ptr::null_mut());
        while let Some(&slot) = self.unposted.last() {
            // SAFETY: `unposted` holds indices into `receives`, each of them once. Indexing the
            // vector would end the pointers that the chain already has into it.
            let receive = unsafe { &mut *receives.add(slot as usize) };
            if self.takes_data && receive.buffer.is_none() {
                let Some(mut buffer) = pool.take(Purpose::Capsule, RDMA_IN_CAPSULE_BYTES) else {
                    break;
                };
                let region = self.qp_domain.register_privately(&mut buffer, Access::LocalWrite)?;
                receive.segments[1] = self.qp_domain.segment(&buffer, region.as_deref());
                (receive.region, receive.buffer) = (region, Some(buffer));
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
            (self.qp_domain.domain.context.operations(), ptr::null_mut());
        // SAFETY: the chain is valid during the call. The slots and buffers that it names stay
        // here, untouched, until their completion or until the destination is destroyed.
        checked(unsafe {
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
        })
    }

    /// The message of `bytes` bytes whose receive has just completed.
    #[inline(always)]
    pub(super) fn take(&mut self, slot: u32, bytes: usize) -> (Capsule, Option<Buf>) {
        let receive = &mut self.receives[slot as usize];
        self.unposted.push(slot);
        let mut data = receive.buffer.take_if(|_| bytes > CapsuleSlots::BYTES);
        if let Some(data) = &mut data {
            receive.region = None;
            data.truncate(bytes - CapsuleSlots::BYTES);
        }
        // SAFETY: the receive has completed, so the device is done with its slot.
        let capsule = unsafe { self.capsules.slot(slot as usize).as_ref() };
        (Capsule::from_slot(capsule, bytes), data)
    }
}
