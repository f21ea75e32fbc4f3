//! One core's loop. It owns its queues for life, and shares nothing per I/O with other cores.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use farblock_fabric::io::{ConnId, Event, Io};
use farblock_fabric::target::{PollState, TargetEvent, in_capsule_bytes};
use farblock_fabric::{ConnectionError, Purpose, ReadBuffer, Timestamp, Transport};
use slab::Slab;

use crate::acceptor::Newcomer;
use crate::aside::Room;
use crate::catalog::Catalog;
use crate::context::{Context, RequestId};
use crate::gate::{Cause, Drain};
use crate::mailbox::{Mail, Place};
use crate::queue::Queue;

/// How often deadlines are checked, and how often while stopping.
const TICK: Duration = Duration::from_millis(250);
const STOPPING_TICK: Duration = Duration::from_millis(10);

/// How long a transfer may stand still while other hosts wait for memory.
const STALL_UNDER_PRESSURE: Duration = Duration::from_secs(3);

/// How long hosts have to finish their commands when the target stops.
const GRACE: Duration = Duration::from_secs(10);

pub(crate) struct Worker<I: Io> {
    cx: Context<I>,
    incoming: Receiver<Newcomer<I>>,
    /// By owner.
    queues: Slab<Queue>,
    queues_accepted: u64,
    /// No queue goes by older contents than these.
    version: u64,
    /// The queues to poll and flush in this turn or the next.
    listed: VecDeque<ConnId>,
    /// The queues whose next command has data for which there was no room.
    starved: VecDeque<ConnId>,
    tick_at: Timestamp,
    /// When to close whatever is still open.
    stop_by: Option<Timestamp>,
    scratch: ReadBuffer,
    arrivals: VecDeque<TargetEvent>,
}

impl<I: Io> Worker<I> {
    pub(crate) fn new(
        io: I,
        index: usize,
        catalog: Arc<Catalog>,
        incoming: Receiver<Newcomer<I>>,
        room: Room,
    ) -> Self {
        catalog.mailboxes.open(index, io.waker());
        let mut worker = Self {
            cx: Context::new(io, index, catalog, room),
            incoming,
            queues: Slab::new(),
            queues_accepted: 0,
            version: 0,
            listed: VecDeque::new(),
            starved: VecDeque::new(),
            tick_at: Timestamp::NEVER,
            stop_by: None,
            scratch: ReadBuffer::default(),
            arrivals: VecDeque::new(),
        };
        worker.read_mail();
        worker
    }

    /// Serves until it has been told to stop and every disk operation is over.
    pub(crate) fn run(mut self) {
        while self.stop_by.is_none() || !self.queues.is_empty() {
            self.turn();
        }
        self.cx.catalog.mailboxes.close(self.cx.worker);
    }

    pub(crate) fn turn(&mut self) {
        let due = self.tick_at.min(self.cx.pacer.wake_at);
        self.cx.io.poll(if self.listed.is_empty() { due } else { Timestamp::default() });
        self.cx.now = self.cx.io.now();
        self.take_events();
        if self.cx.now >= self.tick_at {
            self.tick();
        }
        for _ in 0..self.listed.len() {
            let owner = self.listed.pop_front().expect("only this loop takes from the list");
            self.serve(owner);
        }
        self.cx.pacer.report(&self.cx.catalog.arbiter, self.cx.now);
        self.admit_waiting();
    }

    fn take_events(&mut self) {
        while let Some(event) = self.cx.io.event() {
            match event {
                Event::Woken => self.read_mail(),
                Event::Freed | Event::Foreign { .. } => {}
                Event::Connection(owner, event) => {
                    self.visit(owner, |queue, _, arrivals| queue.link.handle(event, arrivals))
                }
                Event::Disk { token, result, buffer } => {
                    let RequestId { owner, tag } = RequestId::from_token(token);
                    self.visit(owner, |queue, cx, _| queue.disk_done(cx, tag, result, buffer));
                }
            }
        }
    }

    /// Does something to a queue, lets it act on what came of that, and lists it.
    fn visit(
        &mut self,
        owner: ConnId,
        action: impl FnOnce(&mut Queue, &mut Context<I>, &mut VecDeque<TargetEvent>),
    ) {
        let Some(queue) = self.queues.get_mut(owner as usize) else { return };
        action(queue, &mut self.cx, &mut self.arrivals);
        queue.take(&mut self.cx, &mut self.arrivals);
        if !mem::replace(&mut queue.listed, true) {
            self.listed.push_back(owner);
        }
    }

    /// Reads from a listed queue, answers what can be answered at once, and sends.
    fn serve(&mut self, owner: ConnId) {
        let queue = &mut self.queues[owner as usize];
        queue.link.pause_reading(queue.aside.has_its_part(self.cx.admission.room));
        let appetite = queue.link.poll(&mut self.cx.io, &mut self.scratch, &mut self.arrivals);
        queue.take(&mut self.cx, &mut self.arrivals);
        self.cx.now = self.cx.io.now();
        self.take_events();
        let queue = &mut self.queues[owner as usize];
        if let Err(error) = queue.link.flush(&mut self.cx.io) {
            queue.fail(&mut self.cx, &error, &mut self.arrivals);
            queue.take(&mut self.cx, &mut self.arrivals);
        }
        queue.listed = appetite == PollState::Ready;
        if queue.is_gone() {
            self.queues.remove(owner as usize);
        } else if queue.listed {
            self.listed.push_back(owner);
        } else if appetite == PollState::NoBuffer && !self.starved.contains(&owner) {
            self.starved.push_back(owner);
        }
    }

    /// Gives the memory and the room that this turn has freed to whoever has waited longest.
    fn admit_waiting(&mut self) {
        let largest = in_capsule_bytes(Transport::Tcp);
        if !self.starved.is_empty() && self.cx.io.allocate(Purpose::Capsule, largest).is_some() {
            while let Some(owner) = self.starved.pop_front() {
                self.visit(owner, |_, _, _| ());
            }
        }
        self.cx.pacer.wake_at = Timestamp::NEVER;
        let mut refusals = 0;
        while refusals < self.cx.admission.lines()
            && let Some(RequestId { owner, tag }) = self.cx.admission.next()
        {
            let admitted = self.queues[owner as usize].admit(&mut self.cx, tag);
            self.cx.admission.rotate(admitted);
            refusals = if admitted { 0 } else { refusals + 1 };
            if admitted {
                self.visit(owner, |_, _, _| ());
            }
        }
    }

    /// While hosts wait for memory, takes it from those that have been stalled for too long.
    fn relieve_pressure(&mut self) {
        let (now, capacity) = (self.cx.now, self.cx.io.capacity(Purpose::Transfer));
        let has_stalled =
            |queue: &Queue, span| queue.stalled_since().is_some_and(|it| now > it + span);
        let is_stalled =
            |id: RequestId| has_stalled(&self.queues[id.owner as usize], Duration::ZERO);
        if !self.cx.admission.is_under_pressure(capacity, is_stalled) {
            return;
        }
        let error = ConnectionError::Protocol("it stalled for 3 s while others waited for buffers");
        for owner in 0..self.queues.capacity() {
            if self.queues.get(owner).is_some_and(|it| has_stalled(it, STALL_UNDER_PRESSURE)) {
                self.visit(owner as ConnId, |queue, cx, arrivals| queue.fail(cx, &error, arrivals));
            }
        }
    }

    fn read_mail(&mut self) {
        for mail in self.cx.catalog.mailboxes.take(self.cx.worker) {
            match mail {
                Mail::Evict(place) => self.visit(place.owner, |queue, cx, arrivals| {
                    if queue.place == place {
                        queue.close(cx, arrivals);
                    }
                }),
                Mail::Drain(drain) => self.drain(&drain),
                Mail::Verdict(place, verdict) => self.visit(place.owner, |queue, cx, arrivals| {
                    if queue.place == place {
                        queue.hear(cx, *verdict, arrivals);
                    }
                }),
                Mail::Stop => {
                    (self.stop_by, self.tick_at) = (Some(self.cx.now + GRACE), self.cx.now);
                    self.queues.iter_mut().for_each(|(_, queue)| queue.drain());
                }
            }
        }
        while self.stop_by.is_none()
            && let Ok(incoming) = self.incoming.try_recv()
        {
            self.accept(incoming);
        }
        for RequestId { owner, tag } in mem::take(&mut self.cx.gated) {
            self.visit(owner, |queue, cx, _| queue.submit(cx, tag));
        }
    }

    fn drain(&mut self, drain: &Arc<Drain>) {
        if let Cause::Rules { .. } = drain.cause {
            self.catch_up();
            self.cx.refresh(&drain.namespaces);
            // Hosts may be owed events.
            self.tick_at = self.tick_at.min(self.cx.now);
        } else if drain
            .namespaces
            .iter()
            .all(|&index| self.cx.views.get(index).is_none_or(|it| it.running == 0))
        {
            return;
        }
        self.queues.iter_mut().for_each(|(_, queue)| queue.enlist(&self.cx, drain));
    }

    /// Makes every queue go by the newest contents.
    fn catch_up(&mut self) {
        self.cx.catch_up();
        if mem::replace(&mut self.version, self.cx.contents.version) != self.version {
            for owner in 0..self.queues.capacity() as ConnId {
                self.visit(owner, |queue, cx, arrivals| queue.catch_up(cx, arrivals));
            }
        }
    }

    fn accept(&mut self, (incoming, seat): Newcomer<I>) {
        self.cx.catch_up();
        self.queues_accepted += 1;
        let (owner, peer) = (self.queues.vacant_key() as ConnId, incoming.peer);
        let place = Place { worker: self.cx.worker, owner, serial: self.queues_accepted };
        match Queue::accept(&mut self.cx, incoming, seat, place) {
            Ok(queue) => {
                self.queues.insert(queue);
                self.tick_at = self.tick_at.min(self.cx.now + TICK);
            }
            Err(reason) => {
                tracing::warn!(%peer, %reason, "refused a connection from {peer}: {reason}")
            }
        }
    }

    fn tick(&mut self) {
        let now = self.cx.now;
        let out_of_time = self.stop_by.is_some_and(|stop_by| now >= stop_by);
        for owner in 0..self.queues.capacity() as ConnId {
            self.visit(owner, |queue, cx, arrivals| match out_of_time {
                true => queue.close(cx, arrivals),
                false => queue.tick(cx, arrivals),
            });
        }
        self.relieve_pressure();
        let interval = if self.stop_by.is_some() { STOPPING_TICK } else { TICK };
        self.tick_at = if self.queues.is_empty() { Timestamp::NEVER } else { now + interval };
    }
}
