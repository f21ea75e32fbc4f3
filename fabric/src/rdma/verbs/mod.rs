//! RDMA through rdma-core's classic verbs, which every provider has.
//!
//! This file is the data path: refill receives, ring doorbells, poll. `lifecycle` makes and
//! destroys connections. Nothing here knows what a capsule means.

#[expect(unsafe_code)]
mod cm;
mod device;
#[expect(unsafe_code)]
mod library;
mod lifecycle;
mod listener;
#[expect(unsafe_code)]
mod objects;
#[expect(unsafe_code)]
mod queue_pair;
#[expect(unsafe_code)]
mod recv_queue;
#[expect(unsafe_code)]
mod send_queue;
pub mod survey;
#[allow(warnings, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys;

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, mem};

use slab::Slab;

use self::device::Device;
pub use self::listener::ConnectRequest;
pub(crate) use self::listener::Listener;
use self::queue_pair::{QueuePair, State};
use crate::system::ring::{Cqe, Ring};
use crate::transport::io::{Event, QpId, RemoteBuffer, WorkRequest};
use crate::{Buf, ConnectionError, Pool, Role, Timestamp};

/// The most completions that one poll takes from a queue.
const POLL_BATCH: usize = 160;

/// A work request's `wr_id`. A failed completion has no other field that identifies it.
#[derive(Clone, Copy)]
enum WrId {
    Send { pair: usize, is_read: bool, sequence: u16 },
    Receive { pair: usize, slot: u32 },
    SharedReceive { slot: u32 },
}

impl WrId {
    #[inline]
    fn encode(self) -> u64 {
        let (kind, pair, number) = match self {
            Self::Send { pair, is_read: false, sequence } => (0, pair, sequence.into()),
            Self::Send { pair, is_read: true, sequence } => (3, pair, sequence.into()),
            Self::Receive { pair, slot } => (1, pair, slot),
            Self::SharedReceive { slot } => (2, 0, slot),
        };
        (pair as u64) << 34 | kind << 32 | u64::from(number)
    }

    #[inline]
    fn decode(id: u64) -> Self {
        let (pair, number) = ((id >> 34) as usize, id as u32);
        match (id >> 32) % 4 {
            kind @ (0 | 3) => Self::Send { pair, is_read: kind == 3, sequence: number as u16 },
            1 => Self::Receive { pair, slot: number },
            _ => Self::SharedReceive { slot: number },
        }
    }
}

pub(crate) struct Rdma {
    pairs: Slab<QueuePair>,
    devices: Slab<Device>,
    devices_opened: usize,
    cm_channel: Option<Arc<cm::EventChannel>>,
    role: Role,
    /// The queue pairs that have something to post.
    pending: Vec<usize>,
    /// Disconnected pairs, and when to destroy each.
    closing: Vec<(Timestamp, usize)>,
    /// Something has completed since the last doorbells, so there may be more to post.
    had_completions: bool,
    completions: Vec<sys::ibv_wc>,
}

impl Rdma {
    pub(crate) fn new(role: Role) -> Self {
        Self {
            pairs: Slab::new(),
            devices: Slab::new(),
            devices_opened: 0,
            cm_channel: None,
            role,
            pending: Vec::new(),
            closing: Vec::new(),
            had_completions: false,
            completions: vec![sys::ibv_wc::default(); POLL_BATCH],
        }
    }

    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        !self.pairs.is_empty()
    }

    #[inline]
    pub(crate) fn had_completions(&self) -> bool {
        self.had_completions
    }

    pub(crate) fn register(&mut self, pool: &Pool, chunk: usize) -> io::Result<()> {
        self.devices.iter_mut().try_for_each(|(_, device)| device.register(pool, chunk))
    }

    pub(crate) fn deregister(&mut self, chunk: usize) {
        self.devices.iter_mut().for_each(|(_, device)| device.deregister(chunk));
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, QpId(qp_index): QpId, work: WorkRequest) {
        let pair = &mut self.pairs[qp_index];
        pair.queues.as_mut().expect("an established pair").sends.push(work);
        if !mem::replace(&mut pair.pending, true) {
            self.pending.push(qp_index);
        }
    }

    #[inline]
    pub(crate) fn backlog(&self, QpId(qp_index): QpId) -> usize {
        self.pairs[qp_index].queues.as_ref().map_or(0, |queues| queues.sends.backlog())
    }

    pub(crate) fn progress(&self, QpId(qp_index): QpId) -> Option<u64> {
        self.pairs[qp_index].queues.as_ref()?.sends.progress().map(u64::from)
    }

    #[inline]
    pub(crate) fn remote_buffer(&self, QpId(qp_index): QpId, buffer: &Buf) -> RemoteBuffer {
        self.pairs[qp_index].qp_domain.as_ref().expect("an established pair").remote(buffer)
    }

    fn mark_pending(&mut self, qp_index: usize) {
        if !mem::replace(&mut self.pairs[qp_index].pending, true) {
            self.pending.push(qp_index);
        }
    }

    /// Posts the receives that have been used. False if the pool was short of buffers for that.
    pub(crate) fn refill(&mut self, pool: &mut Pool, events: &mut VecDeque<Event>) -> bool {
        let mut all_full = true;
        for (_, device) in &mut self.devices {
            let Some(srq) = device.srq.as_mut().filter(|srq| !srq.is_full()) else { continue };
            let posted = srq.refill(pool);
            all_full &= srq.is_full();
            if let Err(error) = posted {
                fail_all(device, &mut self.pairs, &error, events);
            }
        }
        for &qp_index in &self.pending {
            let pair = &mut self.pairs[qp_index];
            if pair.state != State::Broken
                && let Some(queue_pair::Queues { recv_queue: Some(recv_queue), .. }) =
                    &mut pair.queues
            {
                let posted = recv_queue.refill(pool);
                all_full &= recv_queue.is_full();
                posted.unwrap_or_else(|error| pair.fail(error, events));
            }
        }
        all_full
    }

    /// Hands each pair's work to its device.
    pub(crate) fn ring_doorbells(&mut self, events: &mut VecDeque<Event>) {
        self.had_completions = false;
        self.pending.retain(|&qp_index| {
            let pair = &mut self.pairs[qp_index];
            if let Some(queues) = pair.queues.as_mut().filter(|_| pair.state != State::Broken) {
                // A response lets the peer send again, so its receive must be back in place first.
                if queues.recv_queue.as_ref().is_some_and(|recv_queue| !recv_queue.is_full()) {
                    return true;
                }
                queues.sends.post().unwrap_or_else(|error| pair.fail(error, events));
            }
            pair.pending = false;
            false
        });
    }

    /// Takes one batch from every completion queue, less the events that are `left_over` from the
    /// last poll. So a peer that sends faster than it is served runs out of receives.
    #[inline]
    pub(crate) fn poll(&mut self, left_over: usize, events: &mut VecDeque<Event>) {
        let most = POLL_BATCH.saturating_sub(left_over).max(1);
        for device in 0..self.devices.capacity() {
            for queue in 0..self.devices.get(device).map_or(0, |device| device.queues.len()) {
                self.poll_queue(device, queue, most, events);
            }
        }
    }

    fn poll_queue(
        &mut self,
        device: usize,
        queue: usize,
        most: usize,
        events: &mut VecDeque<Event>,
    ) -> usize {
        let polled = self.devices[device].queues[queue].poll(&mut self.completions[..most]);
        let count = polled.unwrap_or_else(|error| {
            fail_all(&self.devices[device], &mut self.pairs, &error, events);
            0
        });
        self.had_completions |= count > 0;
        let device = &mut self.devices[device];
        for completion in &self.completions[..count] {
            let id = WrId::decode(completion.wr_id);
            let qp_index = match id {
                WrId::Send { pair, .. } | WrId::Receive { pair, .. } => Some(pair),
                WrId::SharedReceive { .. } => device.pairs.get(&completion.qp_num).copied(),
            };
            let pair = qp_index.and_then(|index| Some((index, self.pairs.get_mut(index)?)));
            match (pair, received_bytes(completion)) {
                (Some((qp_index, pair)), Ok(bytes)) if pair.state != State::Broken => {
                    let has_more = pair.completed(id, bytes, device.srq.as_mut(), events);
                    if has_more && !mem::replace(&mut pair.pending, true) {
                        self.pending.push(qp_index);
                    }
                }
                (pair, outcome) => {
                    if let (WrId::SharedReceive { slot }, Some(srq)) = (id, &mut device.srq) {
                        srq.take(slot, 0);
                    }
                    if let (Some((_, pair)), Err(status)) = (pair, outcome) {
                        pair.fail(describe(status), events);
                    }
                }
            }
        }
        count
    }

    /// Asks the devices to wake this thread. True if it must take another step before it sleeps.
    pub(crate) fn arm(&mut self) -> bool {
        let mut again = mem::take(&mut self.had_completions);
        let queues = self.devices.iter_mut().flat_map(|(_, device)| &mut device.queues);
        for queue in queues.filter(|queue| !queue.armed) {
            queue.arm();
            again = true;
        }
        again
    }

    pub(crate) fn channel_ready(&mut self, cqe: Cqe, ring: &mut Ring) {
        let mut devices = self.devices.iter_mut().map(|(_, device)| device);
        let Some(device) = devices.find(|device| device.serial == cqe.user_data.1) else { return };
        while let Some(queue) = device.channel.fired() {
            device.queues[queue].armed = false;
        }
        if !cqe.more {
            ring.watch(device.channel.fd(), libc::POLLIN, cqe.user_data);
        }
    }
}

/// How many bytes a receive holds, or why a request has failed.
#[inline]
fn received_bytes(completion: &sys::ibv_wc) -> Result<usize, sys::ibv_wc_status> {
    match (completion.status, completion.opcode) {
        (sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV) => Ok(completion.byte_len as usize),
        // An RDMA WRITE with immediate data uses up a receive and gives a length, but its bytes go
        // elsewhere. The receive's buffer still holds its last user's.
        (sys::IBV_WC_SUCCESS, _) => Ok(0),
        (status, _) => Err(status),
    }
}

fn fail_all(
    device: &Device,
    pairs: &mut Slab<QueuePair>,
    error: &io::Error,
    events: &mut VecDeque<Event>,
) {
    for &qp_index in device.pairs.values() {
        let text = format!("the RDMA device has failed: {error}");
        pairs[qp_index].fail(io::Error::other(text), events);
    }
}

fn describe(status: sys::ibv_wc_status) -> ConnectionError {
    match status {
        sys::IBV_WC_WR_FLUSH_ERR => ConnectionError::Closed,
        sys::IBV_WC_LOC_LEN_ERR => ConnectionError::Protocol("it sent a message that is too long"),
        sys::IBV_WC_REM_ACCESS_ERR => ConnectionError::Protocol("it gave a bad key or address"),
        sys::IBV_WC_RETRY_EXC_ERR => io::Error::other("the peer has stopped answering").into(),
        other => io::Error::other(format!("an RDMA request failed with status {other}")).into(),
    }
}

#[test]
fn only_a_send_puts_bytes_in_a_receive() {
    let received_bytes =
        |opcode| received_bytes(&sys::ibv_wc { opcode, byte_len: 4160, ..Default::default() });
    assert_eq!(
        [sys::IBV_WC_RECV, sys::IBV_WC_RECV_RDMA_WITH_IMM].map(received_bytes),
        [Ok(4160), Ok(0)]
    );
}
