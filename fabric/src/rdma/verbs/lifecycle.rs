//! The reactor's side of making and destroying connections. The control thread makes the calls.
//!
//! Teardown has four steps:
//!
//! 1. The queue pair is stopped, so that the device flushes its requests.
//! 2. Once all are flushed, its buffers go back to their owners, and it is reported closed.
//! 3. Once the device has also given back the shared receives that the pair took, it is destroyed.
//! 4. Its completion queue is emptied, and only then may another pair have its index.
//!
//! Some devices never flush, or never say that they are done with shared receives. So step 3 has a
//! deadline, and step 2 then follows it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::Duration;
use std::{io, mem};

use farblock_nvme::rdma::{Reject, Rejection};
use zerocopy::IntoBytes;

use super::adapter::{AdapterEvent, Scope};
use super::control::{Control, Outcome};
use super::device::PoolMap;
use super::manager::{Manager, Terms};
use super::queue_pair::{QueuePair, State};
use super::resources::Resources;
use super::staging::Staging;
use super::{ConnectRequest, POLL_BATCH, PolledDevice, Rdma, mark_pending};
use crate::system::ring::{Cqe, Ring, Source, UserData};
use crate::transport::io::{ConnId, Event, QpId, RDMA_IN_CAPSULE_BYTES};
use crate::{ConnectOptions, Pool, Purpose, Timestamp, memlock};

/// How long a stopped pair has to flush, and to give its shared receives back.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// How long it has to flush where a completion that comes later would crash the provider.
const LONG_FLUSH_TIMEOUT: Duration = Duration::from_secs(60);

/// The longest that a caller waits for the control thread.
const CONTROL_TIMEOUT: Duration = Duration::from_secs(10);

impl Rdma {
    /// Whether it has ever had a connection. From then on the pool changes only through it.
    #[inline]
    pub(crate) fn is_started(&self) -> bool {
        self.control.is_some()
    }

    /// `waker` is woken whenever [`Self::take_outcomes`] has something to do.
    pub(crate) fn start(&mut self, pool: &Pool, waker: Waker) {
        // Of the memory for capsules, requests may hold a quarter and TCP's partial capsules a
        // thirty-second. With these five eighths, some is always left to receive a keep-alive.
        let receive_budget = pool.limit_bytes(Purpose::Capsule) / RDMA_IN_CAPSULE_BYTES * 5 / 8;
        let (mapping, chunks) = (pool.mapping().clone(), pool.active_chunks().collect());
        let pool = PoolMap { mapping, chunks, receive_budget, regions: self.regions.clone() };
        self.completions.resize(super::POLL_BATCH, Default::default());
        self.control = Some(Control::new(self.role, pool, waker));
    }

    pub(super) fn run(&self, job: impl FnOnce(&mut Manager) + Send + 'static) {
        self.control.as_ref().expect("it has been started").run(job);
    }

    /// Starts to register chunks. [`Self::take_outcomes`] tells how that went.
    pub(crate) fn register(&self, chunks: Vec<usize>) {
        self.run(move |manager| manager.register(&chunks));
    }

    pub(crate) fn deregister(&self, chunk: usize) {
        self.control.iter().for_each(|it| it.run(move |manager| manager.deregister(chunk)));
    }

    pub(crate) fn connect(
        &mut self,
        (to, options): (SocketAddr, ConnectOptions),
        depth: u16,
        private_data: &[u8],
        conn: ConnId,
    ) -> QpId {
        let index = self.pairs.insert(QueuePair::new(conn, depth));
        let terms = Terms { depth, private_data: private_data.into(), staging: None };
        self.run(move |manager| manager.connect(index, to, options, terms));
        QpId(index)
    }

    pub(crate) fn accept(
        &mut self,
        request: ConnectRequest,
        (depth, private_data): (u16, &[u8]),
        conn: ConnId,
        events: &mut VecDeque<Event>,
    ) -> QpId {
        let index = self.pairs.insert(QueuePair::new(conn, depth));
        match request.is_iwarp().then(Staging::new).transpose() {
            Ok(staging) => {
                let memory = staging.as_ref().map(Staging::memory);
                let terms = Terms { depth, private_data: private_data.into(), staging: memory };
                self.pairs[index].staging = staging.map(Box::new);
                self.requests.push_back((index, request, terms));
                self.adopt_next();
            }
            Err(error) => {
                self.reject(request, Reject::from(Rejection::NO_RESOURCES).as_bytes());
                self.pairs[index].fail(error, events);
            }
        }
        QpId(index)
    }

    pub(crate) fn reject(&self, request: ConnectRequest, private_data: &[u8]) {
        let private_data = private_data.to_vec();
        self.run(move |_| request.id.reject(&private_data));
    }

    /// The control thread has one request at a time, so that its other work never waits behind a
    /// storm of them.
    fn adopt_next(&mut self) {
        if self.adopting.is_none()
            && let Some((index, request, terms)) = self.requests.pop_front()
        {
            self.adopting = Some(index);
            self.run(move |manager| manager.adopt(index, request, terms));
        }
    }

    /// Connects or accepts the pairs that have just been made. Their receives must have been posted.
    #[inline]
    pub(crate) fn start_new_pairs(&mut self) {
        while let Some(index) = self.unstarted.pop() {
            if self.pairs[index].state == State::Connecting {
                self.run(move |manager| manager.start(index));
            }
        }
    }

    pub(crate) fn cm_channel_ready(&self, cqe: Cqe, ring: &mut Ring) {
        self.run(Manager::read_events);
        if let Some(channel) = self.cm_channel.as_ref().filter(|_| !cqe.more) {
            ring.watch(channel.fd(), libc::POLLIN, cqe.user_data);
        }
    }

    /// Waits until the control thread has an outcome. False if it does not answer.
    pub(crate) fn wait_for_outcome(&self) -> bool {
        self.control.as_ref().is_some_and(|control| control.wait(CONTROL_TIMEOUT))
    }

    /// Acts on what the control thread has done. Gives the outcome of a registration, if one has
    /// ended: how many chunks it added, and why not all.
    #[cold]
    pub(crate) fn take_outcomes(
        &mut self,
        ring: &mut Ring,
        events: &mut VecDeque<Event>,
    ) -> Option<(usize, io::Result<()>)> {
        let mut registered = None;
        while let Some(outcome) = self.control.as_ref()?.next_outcome() {
            if let Outcome::Created(index, _) | Outcome::Failed(index, _) = outcome {
                self.adopting.take_if(|adopting| *adopting == index);
            }
            match outcome {
                Outcome::Channel(channel) => {
                    ring.watch(channel.fd(), libc::POLLIN, UserData(Source::ConnectionManager, 0));
                    self.cm_channel = Some(channel);
                }
                Outcome::Created(index, resources) => self.created(index, resources, ring, events),
                Outcome::Established(index) => self.pairs[index].establish(self.role, events),
                Outcome::Failed(index, error) => self.pairs[index].fail(error, events),
                Outcome::Stopped(index, has_stopped) => self.stopped(index, has_stopped),
                Outcome::Destroyed(index, connection) => {
                    self.destroyed(index, events);
                    self.run(|manager| connection.into_iter().for_each(|it| manager.finish(*it)));
                }
                Outcome::Unused(open) => {
                    self.forget_device(open.device.serial, ring);
                    self.run(|_| drop(open));
                }
                Outcome::Registered(count, outcome) => registered = Some((count, outcome)),
                Outcome::Adapter(serial, event) => self.adapter_event(serial, event, events),
                Outcome::Panicked => panic!("the RDMA control thread has panicked"),
            }
        }
        self.adopt_next();
        registered
    }

    fn device_key(&self, serial: usize) -> Option<usize> {
        self.devices.iter().find(|(_, it)| it.shared.serial == serial).map(|(key, _)| key)
    }

    fn created(
        &mut self,
        index: usize,
        resources: Arc<Resources>,
        ring: &mut Ring,
        events: &mut VecDeque<Event>,
    ) {
        let shared = &resources.device;
        let key = self.device_key(shared.serial).unwrap_or_else(|| {
            let user_data = UserData(Source::CompletionChannel, shared.serial);
            ring.watch(shared.channel.fd(), libc::POLLIN, user_data);
            // The kernel must have the descriptor before it can be closed and reused.
            ring.submit();
            self.devices.insert(PolledDevice::new(shared.clone()))
        });
        let pair = &mut self.pairs[index];
        self.devices[key].add(index, pair.depth, &resources);
        pair.equip(index, key, resources);
        if self.devices[key].has_failed {
            pair.fail(io::Error::other("the RDMA device has failed"), events);
        }
        mark_pending(&mut self.pending, index, pair);
        self.unstarted.push(index);
    }

    fn forget_device(&mut self, serial: usize, ring: &mut Ring) {
        if let Some(key) = self.device_key(serial) {
            ring.unwatch(UserData(Source::CompletionChannel, serial));
            self.devices.remove(key);
        }
    }

    fn adapter_event(&mut self, serial: usize, event: AdapterEvent, events: &mut VecDeque<Event>) {
        if let AdapterEvent::Failed(Scope::Device, _) = event {
            self.run(move |manager| manager.retire(serial));
        }
        let Some(key) = self.device_key(serial) else { return };
        self.devices[key].has_failed |= matches!(event, AdapterEvent::Failed(Scope::Device, _));
        let pairs = &self.devices[key].pairs;
        match event {
            AdapterEvent::LastReceive(number) => {
                let Some(&index) = pairs.get(&number) else { return };
                self.pairs[index].has_last_receive = true;
                self.changed.push(index);
            }
            AdapterEvent::Failed(scope, reason) => {
                let indices = match scope {
                    Scope::QueuePair(number) => Vec::from_iter(pairs.get(&number).copied()),
                    Scope::Port(_) | Scope::Device => pairs.values().copied().collect(),
                };
                // A completion may say more about the cause.
                (0..self.devices[key].queues.len())
                    .for_each(|queue| self.drain(key, queue, events));
                for index in indices {
                    let pair = &mut self.pairs[index];
                    let port = pair.queues.as_ref().map(|queues| queues.resources.port);
                    if !matches!(scope, Scope::Port(down) if Some(down) != port) {
                        pair.fail(io::Error::other(reason.clone()), events);
                    }
                }
            }
        }
    }

    pub(crate) fn disconnect(&mut self, QpId(index): QpId) {
        self.pairs[index].state = State::Stopping;
        if let Some(position) = self.requests.iter().position(|request| request.0 == index) {
            let (_, request, _) = self.requests.remove(position).expect("it has just been found");
            self.reject(request, Reject::from(Rejection::NO_RESOURCES).as_bytes());
        }
        self.run(move |manager| manager.stop(index));
    }

    fn stopped(&mut self, index: usize, has_stopped: bool) {
        let pair = &mut self.pairs[index];
        let deadline = Timestamp::now() + FLUSH_TIMEOUT;
        pair.state = State::Flushing { has_stopped, is_overdue: false };
        pair.deadline = deadline;
        self.deadlines.insert((deadline, index));
        self.changed.push(index);
    }

    /// When [`Rdma::advance_teardowns`] next has something to do.
    pub(crate) fn deadline(&self) -> Timestamp {
        let timed = self.deadlines.first().map_or(Timestamp::NEVER, |&(deadline, _)| deadline);
        if self.changed.is_empty() { timed } else { Timestamp::default() }
    }

    #[inline]
    pub(crate) fn advance_teardowns(&mut self, events: &mut VecDeque<Event>) {
        while let Some(&(_, index)) = self.deadlines.first().filter(|it| it.0 <= Timestamp::now()) {
            self.flush_timed_out(index, events);
        }
        while let Some(index) = self.changed.pop() {
            self.advance_teardown(index, events);
        }
    }

    #[cold]
    fn advance_teardown(&mut self, index: usize, events: &mut VecDeque<Event>) {
        let Some(pair) = self.pairs.get_mut(index) else { return };
        if let State::Flushing { has_stopped, is_overdue } = pair.state
            && pair.is_flushed()
        {
            if has_stopped {
                pair.close(events);
            }
            if is_overdue || !pair.may_hold_shared_receives() {
                self.destroy(index, events);
            }
        }
    }

    #[cold]
    fn flush_timed_out(&mut self, index: usize, events: &mut VecDeque<Event>) {
        let pair = &mut self.pairs[index];
        let can_flush = pair.queues.as_ref().is_some_and(|it| !self.devices[it.device].has_failed);
        let must_flush = can_flush && !pair.is_flushed() && pair.keeps_stale_completions();
        match &mut pair.state {
            State::Flushing { is_overdue: is_overdue @ false, .. } if must_flush => {
                *is_overdue = true;
                self.deadlines.remove(&(pair.deadline, index));
                pair.deadline = pair.deadline + LONG_FLUSH_TIMEOUT;
                self.deadlines.insert((pair.deadline, index));
            }
            _ => self.destroy(index, events),
        }
    }

    fn destroy(&mut self, index: usize, events: &mut VecDeque<Event>) {
        self.drain_pair(index, events);
        let pair = &mut self.pairs[index];
        pair.state = State::Destroying;
        self.deadlines.remove(&(pair.deadline, index));
        if let Some(queues) = &pair.queues {
            self.devices[queues.device].remove(queues.resources.number, pair.depth);
        }
        self.run(move |manager| manager.destroy(index));
    }

    fn destroyed(&mut self, index: usize, events: &mut VecDeque<Event>) {
        self.drain_pair(index, events);
        self.pairs.remove(index).close(events);
        self.pending.retain(|&other| other != index);
        self.unstarted.retain(|&other| other != index);
        self.changed.retain(|&other| other != index);
    }

    fn drain_pair(&mut self, index: usize, events: &mut VecDeque<Event>) {
        if let Some(queues) = &self.pairs[index].queues {
            let (device, own) = (queues.device, &queues.resources.reservation.queue);
            let all = &self.devices[device].queues;
            let queue = all.iter().position(|it| Arc::ptr_eq(&it.queue, own));
            self.drain(device, queue.expect("a device polls its pairs' queues"), events);
        }
    }

    /// Empties a completion queue. That ends, because nothing is posted meanwhile.
    fn drain(&mut self, device: usize, queue: usize, events: &mut VecDeque<Event>) {
        while self.poll_queue(device, queue, POLL_BATCH, events) == POLL_BATCH {}
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        let Some(control) = self.control.take() else { return };
        let ((done, stopped), requests) = (mpsc::channel::<()>(), mem::take(&mut self.requests));
        control.run(move |manager| {
            manager.stop_all();
            drop((done, requests));
        });
        // The buffers below may still be posted, and the next reactor may need the pinned memory.
        let is_posted = self.pairs.iter().any(|(_, pair)| !pair.is_closed);
        if !self.shares_thread && (is_posted || memlock::limit().is_some()) {
            _ = stopped.recv_timeout(CONTROL_TIMEOUT);
        }
        self.pairs.clear();
        self.devices.clear();
        self.cm_channel = None;
        control.close();
    }
}
