//! RDMA through rdma-core's classic verbs, which every provider has.
//!
//! Nothing here knows what a capsule means.
//!
//! | Thread | Files | Job |
//! |---|---|---|
//! | The reactor's | This one, `queue_pair`, `send_queue`, `recv_queue`, `staging` | Refill receives, ring doorbells, poll |
//! | | `lifecycle` | Ask for everything else, and act on the outcome |
//! | Its control thread | `control`, `manager`, `device`, `resources` | Every call that can block |
//! | The application's | `regions` | Register its own memory |
//! | The reaper | `cm` | The calls that can wait for a peer |
//! | One for the process | `adapter` | Asynchronous events, and the removal of devices |

mod adapter;
#[expect(unsafe_code)]
mod cm;
#[expect(unsafe_code)]
mod context;
mod control;
mod device;
#[expect(unsafe_code)]
mod library;
mod lifecycle;
mod listener;
mod manager;
#[expect(unsafe_code)]
mod objects;
#[expect(unsafe_code)]
mod queue_pair;
#[expect(unsafe_code)]
mod recv_queue;
pub(crate) mod regions;
#[expect(unsafe_code)]
mod resources;
#[expect(unsafe_code)]
mod send_queue;
mod staging;
pub mod survey;
#[allow(warnings, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys;

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::{io, mem};

use rustc_hash::FxHashMap;
use slab::Slab;

use self::control::Control;
use self::device::Device;
pub use self::listener::ConnectRequest;
pub(crate) use self::listener::Listener;
use self::manager::Terms;
use self::objects::CompletionQueue;
use self::queue_pair::{QueuePair, State};
use self::recv_queue::RecvQueue;
use self::resources::Resources;
use crate::system::ring::{Cqe, Ring};
use crate::transport::io::{Event, QpId, RDMA_IN_CAPSULE_BYTES, RemoteBuffer, WorkRequest};
use crate::{Buf, ConnectionError, Pool, Regions, Role, Timestamp};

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

/// A device, as the reactor polls it.
struct PolledDevice {
    shared: Arc<Device>,
    /// The reactor's index of each queue pair, by its QP number.
    pairs: FxHashMap<u32, usize>,
    /// The sum of their depths.
    depth: usize,
    srq: Option<RecvQueue>,
    queues: Vec<PolledQueue>,
    /// It flushes nothing any more.
    has_failed: bool,
}

struct PolledQueue {
    queue: Arc<CompletionQueue>,
    is_armed: bool,
}

impl PolledDevice {
    fn new(shared: Arc<Device>) -> Self {
        let (srq, pairs) = (RecvQueue::shared(&shared), FxHashMap::default());
        Self { shared, pairs, depth: 0, srq, queues: Vec::new(), has_failed: false }
    }

    fn add(&mut self, index: usize, depth: u16, resources: &Resources) {
        let queue = &resources.reservation.queue;
        if !self.queues.iter().any(|it| Arc::ptr_eq(&it.queue, queue)) {
            self.queues.push(PolledQueue { queue: queue.clone(), is_armed: false });
        }
        self.pairs.insert(resources.number, index);
        self.depth += usize::from(depth);
        self.srq.iter_mut().for_each(|srq| srq.activate(self.depth));
    }

    fn remove(&mut self, number: u32, depth: u16) {
        self.pairs.remove(&number);
        self.depth -= usize::from(depth);
    }

    #[cold]
    fn fail_all(
        &self,
        pairs: &mut Slab<QueuePair>,
        error: &io::Error,
        events: &mut VecDeque<Event>,
    ) {
        for &index in self.pairs.values() {
            let text = format!("the RDMA device {} has failed: {error}", self.shared.adapter.name);
            pairs[index].fail(io::Error::other(text), events);
        }
    }
}

pub(crate) struct Rdma {
    pairs: Slab<QueuePair>,
    devices: Slab<PolledDevice>,
    role: Role,
    /// Dropping it must not hold the thread up, and none of its buffers outlives it.
    pub shares_thread: bool,
    pub regions: Option<Arc<Regions>>,
    /// The queue pairs that have something to post.
    pending: Vec<usize>,
    /// Something has completed since the last doorbells, so there may be more to post.
    had_completions: bool,
    /// Empty until the first use of RDMA.
    completions: Vec<sys::ibv_wc>,
    control: Option<Control>,
    cm_channel: Option<Arc<cm::EventChannel>>,
    /// The requests to connect that wait for the control thread, and the pair that it is making.
    requests: VecDeque<(usize, ConnectRequest, Terms)>,
    adopting: Option<usize>,
    /// The pairs that have been made, and wait for their receives to be posted.
    unstarted: Vec<usize>,
    /// The pairs whose teardown may be able to go on.
    changed: Vec<usize>,
    /// The pairs that are being flushed, and when to give up on each.
    deadlines: BTreeSet<(Timestamp, usize)>,
}

impl Rdma {
    pub(crate) fn new(role: Role) -> Self {
        Self {
            pairs: Slab::new(),
            devices: Slab::new(),
            role,
            shares_thread: false,
            regions: None,
            pending: Vec::new(),
            had_completions: false,
            completions: Vec::new(),
            control: None,
            cm_channel: None,
            requests: VecDeque::new(),
            adopting: None,
            unstarted: Vec::new(),
            changed: Vec::new(),
            deadlines: BTreeSet::new(),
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

    #[inline(always)]
    pub(crate) fn post(&mut self, QpId(index): QpId, work: WorkRequest) {
        let pair = &mut self.pairs[index];
        pair.push(work);
        mark_pending(&mut self.pending, index, pair);
    }

    #[inline]
    pub(crate) fn backlog(&self, QpId(index): QpId) -> usize {
        self.pairs[index].backlog()
    }

    pub(crate) fn progress(&self, QpId(index): QpId) -> Option<u64> {
        self.pairs[index].queues.as_ref()?.sends.progress().map(u64::from)
    }

    #[inline]
    fn resources(&self, QpId(index): QpId) -> Option<&Resources> {
        Some(&self.pairs[index].queues.as_ref()?.resources)
    }

    #[inline]
    pub(crate) fn remote_buffer(&self, pair: QpId, buffer: &Buf) -> RemoteBuffer {
        self.resources(pair).expect("an established pair").qp_domain.remote(buffer)
    }

    pub(crate) fn source(&self, pair: QpId) -> Option<SocketAddr> {
        Some(self.resources(pair)?.source)
    }

    pub(crate) fn in_capsule_bytes(&self, pair: QpId) -> usize {
        let is_shared = self.resources(pair).is_some_and(|it| it.receive_slots.is_none());
        if is_shared { RDMA_IN_CAPSULE_BYTES } else { 0 }
    }

    /// Posts the shared receives that have been used. False if the pool was short of buffers.
    #[inline]
    pub(crate) fn refill(&mut self, pool: &mut Pool, events: &mut VecDeque<Event>) -> bool {
        let mut all_full = true;
        for (_, device) in &mut self.devices {
            let Some(srq) = device.srq.as_mut().filter(|srq| !srq.is_full()) else { continue };
            match srq.refill(Some(pool)) {
                Ok(()) => all_full &= srq.is_full(),
                Err(error) => device.fail_all(&mut self.pairs, &error, events),
            }
        }
        all_full
    }

    /// Hands each pair's work to its device.
    pub(crate) fn ring_doorbells(&mut self, events: &mut VecDeque<Event>) {
        self.had_completions = false;
        for index in self.pending.drain(..) {
            let pair = &mut self.pairs[index];
            pair.pending = false;
            pair.post().unwrap_or_else(|error| pair.fail(refused(&error), events));
        }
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
        let polled = self.devices[device].queues[queue].queue.poll(&mut self.completions[..most]);
        let count = polled.unwrap_or_else(|error| {
            self.devices[device].fail_all(&mut self.pairs, &error, events);
            0
        });
        self.had_completions |= count > 0;
        let device = &mut self.devices[device];
        for completion in &self.completions[..count] {
            let id = WrId::decode(completion.wr_id);
            let index = match id {
                WrId::Send { pair, .. } | WrId::Receive { pair, .. } => Some(pair),
                WrId::SharedReceive { .. } => device.pairs.get(&completion.qp_num).copied(),
            };
            let pair = index.and_then(|index| Some((index, self.pairs.get_mut(index)?)));
            match (pair, received_bytes(completion)) {
                (Some((index, pair)), Some(bytes)) if pair.is_usable() => {
                    if pair.state == State::Connecting {
                        early_message(pair, index, self.role, self.control.as_ref(), events);
                    }
                    if pair.completed(id, bytes, device.srq.as_mut(), events) {
                        mark_pending(&mut self.pending, index, pair);
                    }
                }
                (pair, _) => {
                    if let (WrId::SharedReceive { slot }, Some(srq)) = (id, &mut device.srq) {
                        srq.flushed(slot);
                    }
                    let Some((index, pair)) = pair else { continue };
                    pair.flushed(id, completion.status);
                    let is_flush = completion.status == sys::IBV_WC_WR_FLUSH_ERR;
                    match pair.is_usable() {
                        // A rejection flushes the pair before the connection manager says why.
                        true if is_flush && pair.state == State::Connecting => {}
                        true => pair.fail(describe(completion), events),
                        false => self.changed.push(index),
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
        for queue in queues.filter(|it| !it.is_armed) {
            queue.queue.arm();
            (queue.is_armed, again) = (true, true);
        }
        again
    }

    pub(crate) fn channel_ready(&mut self, cqe: Cqe, ring: &mut Ring) {
        let mut devices = self.devices.iter_mut().map(|(_, device)| device);
        let Some(device) = devices.find(|device| device.shared.serial == cqe.user_data.1) else {
            return;
        };
        while let Some(number) = device.shared.channel.fired() {
            device.queues.iter_mut().for_each(|it| it.is_armed &= it.queue.number != number);
        }
        if !cqe.more {
            ring.watch(device.shared.channel.fd(), libc::POLLIN, cqe.user_data);
        }
    }
}

#[inline(always)]
fn mark_pending(pending: &mut Vec<usize>, index: usize, pair: &mut QueuePair) {
    if !mem::replace(&mut pair.pending, true) {
        pending.push(index);
    }
}

/// A message has overtaken the connection manager's word that the connection is up.
#[cold]
fn early_message(
    pair: &mut QueuePair,
    index: usize,
    role: Role,
    control: Option<&Control>,
    events: &mut VecDeque<Event>,
) {
    pair.establish(role, events);
    if let Some(control) = control.filter(|_| role == Role::Target) {
        control.run(move |manager| manager.notify_established(index));
    }
}

/// How many bytes a receive holds. `None` if the request has failed.
#[inline]
fn received_bytes(completion: &sys::ibv_wc) -> Option<usize> {
    match (completion.status, completion.opcode) {
        (sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV) => Some(completion.byte_len as usize),
        // An RDMA WRITE with immediate data uses up a receive and gives a length, but its bytes go
        // elsewhere. The receive's buffer still holds its last user's.
        (sys::IBV_WC_SUCCESS, _) => Some(0),
        _ => None,
    }
}

#[cold]
fn refused(error: &io::Error) -> io::Error {
    io::Error::other(format!("the RDMA device has refused a request: {error}"))
}

#[cold]
fn describe(&sys::ibv_wc { status, vendor_err, .. }: &sys::ibv_wc) -> ConnectionError {
    let what = match status {
        sys::IBV_WC_WR_FLUSH_ERR => return ConnectionError::Closed,
        sys::IBV_WC_LOC_LEN_ERR => {
            return ConnectionError::Protocol("it sent a message that is too long");
        }
        sys::IBV_WC_REM_ACCESS_ERR => {
            return ConnectionError::Protocol("it gave a bad key or address");
        }
        sys::IBV_WC_RETRY_EXC_ERR => "the peer has stopped answering",
        _ => "an RDMA request has failed",
    };
    let status = library::status_name(status);
    io::Error::other(format!("{what} ({status}, vendor error {vendor_err:#x})")).into()
}

#[test]
fn only_a_send_puts_bytes_in_a_receive() {
    let received_bytes =
        |opcode| received_bytes(&sys::ibv_wc { opcode, byte_len: 4160, ..Default::default() });
    assert_eq!(
        [sys::IBV_WC_RECV, sys::IBV_WC_RECV_RDMA_WITH_IMM].map(received_bytes),
        [Some(4160), Some(0)]
    );
}
