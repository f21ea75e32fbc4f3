//! Posted receives, of one queue pair or of a shared receive queue.
//!
//! A receive has a slot for its capsule and, on a target, a pool buffer for in-capsule data. When
//! data comes, that buffer leaves with its command and another takes its place, so a slow disk
//! never keeps a receive from being posted again.

use std::io;
use std::ptr::{self, NonNull};

use super::device::{Device, Keys};
use super::library::checked;
use super::objects::{Context, Slots};
use super::{WorkId, sys};
use crate::io::{Capsule, RDMA_IN_CAPSULE_BYTES};
use crate::{Buf, Pool, Purpose};

/// Where receives are posted. It must be destroyed before the inbox is dropped.
#[derive(Clone, Copy)]
pub(super) enum Destination {
    Shared(NonNull<sys::ibv_srq>),
    Pair(NonNull<sys::ibv_qp>, usize),
}

/// Room to build a chain of receives in, kept so that posting allocates nothing.
#[derive(Default)]
pub(super) struct ReceiveChain {
    requests: Vec<sys::ibv_recv_wr>,
    segments: Vec<[sys::ibv_sge; 2]>,
}

pub(super) struct Inbox {
    context: Context,
    destination: Destination,
    capsules: Slots,
    takes_data: bool,
    data: Vec<Option<Buf>>,
    /// The receives that are not posted.
    vacant: Vec<u32>,
    /// How many receives are in use, posted or not.
    active: usize,
}

impl Inbox {
    pub(super) fn new(
        device: &Device,
        destination: Destination,
        entries: usize,
        takes_data: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            context: device.context,
            destination,
            capsules: Slots::new(&device.domain, entries)?,
            takes_data,
            data: (0..entries).map(|_| None).collect(),
            vacant: Vec::with_capacity(entries),
            active: 0,
        })
    }

    pub(super) fn entries(&self) -> usize {
        self.data.len()
    }

    /// Takes receives into use until there are `count`, or all that it has.
    pub(super) fn activate(&mut self, count: usize) {
        let count = count.clamp(self.active, self.entries());
        self.vacant.extend(self.active as u32..count as u32);
        self.active = count;
    }

    pub(super) fn is_full(&self) -> bool {
        self.vacant.is_empty()
    }

    /// Posts every vacant receive for which there is a buffer.
    pub(super) fn refill(
        &mut self,
        pool: &mut Pool,
        keys: &Keys,
        ReceiveChain { requests, segments }: &mut ReceiveChain,
    ) -> io::Result<()> {
        requests.clear();
        segments.clear();
        while let Some(&slot) = self.vacant.last() {
            let data = &mut self.data[slot as usize];
            if self.takes_data && data.is_none() {
                *data = pool.take(Purpose::Capsule, RDMA_IN_CAPSULE_BYTES);
                if data.is_none() {
                    break;
                }
            }
            self.vacant.pop();
            let capsule = self.capsules.segment(slot as usize, Slots::BYTES);
            segments.push([capsule, data.as_ref().map_or(capsule, |data| keys.segment(data))]);
            let id = match self.destination {
                Destination::Shared(_) => WorkId::SharedReceive { slot },
                Destination::Pair(_, pair) => WorkId::Receive { pair, slot },
            };
            let num_sge = 1 + i32::from(self.takes_data);
            requests.push(sys::ibv_recv_wr { wr_id: id.encode(), num_sge, ..Default::default() });
        }
        let mut first = ptr::null_mut();
        for (request, segments) in requests.iter_mut().zip(segments) {
            (request.sg_list, request.next) = (segments.as_mut_ptr(), first);
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        let (operations, mut refused) = (self.context.operations(), ptr::null_mut());
        // SAFETY: the chain is valid during the call. The slots and buffers that it names stay
        // here, untouched, until their completion or until the destination is destroyed.
        checked(unsafe {
            match self.destination {
                Destination::Shared(queue) => {
                    let post = operations.post_srq_recv.expect("this provider shares receives");
                    post(queue.as_ptr(), first, &mut refused)
                }
                Destination::Pair(pair, _) => {
                    let post = operations.post_recv.expect("every provider receives");
                    post(pair.as_ptr(), first, &mut refused)
                }
            }
        })
    }

    /// The message of `bytes` bytes whose receive has just completed.
    pub(super) fn take(&mut self, slot: u32, bytes: usize) -> (Capsule, Option<Buf>) {
        self.vacant.push(slot);
        // SAFETY: the receive has completed, so the device is done with its slot.
        let capsule = unsafe { self.capsules.slot(slot as usize).as_ref() };
        let mut data = self.data[slot as usize].take_if(|_| bytes > Slots::BYTES);
        if let Some(data) = &mut data {
            data.truncate(bytes - Slots::BYTES);
        }
        (Capsule::new(&capsule[..bytes.min(Slots::BYTES)]), data)
    }
}
