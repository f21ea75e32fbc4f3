//! The worker: one core's event loop. It owns its queues for life, and its I/O writes no memory
//! that other cores use.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use farblock_backend::DiskCompletion;
use farblock_fabric::io::{ConnId, Event, Io, MESSAGE_BATCH};
use farblock_fabric::target::{Connection, MAX_IN_CAPSULE_BYTES, PollState};
use farblock_fabric::{Purpose, ReadBuffer, Timestamp};
use slab::Slab;

use crate::ids::{QueueHandle, RequestId};
use crate::listen::acceptor::NewConnection;
use crate::mailbox::{Cause, Drain, Message};
use crate::queue::worker_context::WorkerContext;
use crate::queue::{Queue, QueueError};
use crate::subsystem::config::SharedConfig;

/// How often deadlines are checked, and how often while stopping.
const TICK: Duration = Duration::from_millis(250);
const STOPPING_TICK: Duration = Duration::from_millis(10);

/// How long a transfer may stand still while other hosts wait for memory.
const STALL_UNDER_PRESSURE: Duration = Duration::from_secs(3);

/// Commands that wait for the next round keep their data in buffers that no budget counts. From this
/// size on, the pool's part for capsules has room to spare for them.
const BATCHING_CAPSULE_BYTES: usize = 16 << 20;

/// How long hosts have to finish their commands when the target stops.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The event loop of one core, on any [`Io`].
pub struct Worker<I: Io> {
    cx: WorkerContext<I>,
    incoming: Receiver<NewConnection<I>>,
    /// The worker's queues, by [`ConnId`].
    queues: Slab<Queue>,
    queues_accepted: u64,
    /// Every queue has seen at least this epoch of the configuration.
    epoch: u64,
    /// The queues to poll and flush in this round or the next.
    listed: VecDeque<ConnId>,
    /// The queues that could not read their next capsule for want of a buffer.
    starved: VecDeque<ConnId>,
    tick_at: Timestamp,
    /// Set once the target is stopping: when to close the queues that are still open.
    stop_by: Option<Timestamp>,
    read_buffer: ReadBuffer,
}

impl<I: Io> Worker<I> {
    /// Worker number `index` of `shared`. Whoever sends a connection to `incoming` must then wake
    /// `io`. Each host may have `host_spill_bytes` of in-capsule data waiting on the heap.
    pub fn new(
        io: I,
        index: usize,
        shared: Arc<SharedConfig>,
        incoming: Receiver<NewConnection<I>>,
        host_spill_bytes: usize,
    ) -> Self {
        shared.mailboxes.open(index, io.waker());
        let mut worker = Self {
            cx: WorkerContext::new(io, index, shared, host_spill_bytes),
            incoming,
            queues: Slab::new(),
            queues_accepted: 0,
            epoch: 0,
            listed: VecDeque::new(),
            starved: VecDeque::new(),
            tick_at: Timestamp::NEVER,
            stop_by: None,
            read_buffer: ReadBuffer::default(),
        };
        worker.read_messages();
        worker
    }

    /// Serves until the worker has been told to stop and every disk operation has completed.
    pub(crate) fn run(mut self) {
        while self.stop_by.is_none() || !self.queues.is_empty() {
            self.poll();
        }
        self.cx.shared.mailboxes.close(self.cx.worker);
    }

    /// One round of the loop: waits in [`Io::poll`] until there is work, and does that work.
    pub fn poll(&mut self) {
        let due = self.tick_at.min(self.cx.admission.pacer.wake_at);
        let deadline = if self.listed.is_empty() { due } else { Timestamp::default() };
        self.cx.disks.poll(&mut self.cx.io, deadline);
        self.cx.now = self.cx.io.now();
        self.take_events();
        if self.cx.now >= self.tick_at {
            self.tick();
        }
        for _ in 0..self.listed.len() {
            let conn_id = self.listed.pop_front().expect("only this loop takes from the list");
            self.serve(conn_id);
        }
        self.admit_waiting();
    }

    /// Handles events, up to a batch of commands. A tick must not take what has arrived for late, so
    /// all of them come before one.
    fn take_events(&mut self) {
        let takes_all = self.cx.now >= self.tick_at
            || self.cx.io.capacity(Purpose::Capsule) < BATCHING_CAPSULE_BYTES;
        let mut commands_left = if takes_all { usize::MAX } else { MESSAGE_BATCH };
        loop {
            while let Some(DiskCompletion { token, result, buffer }) = self.cx.disks.completion() {
                let RequestId { conn_id, tag } = RequestId::from_token(token);
                self.visit(conn_id, |queue, cx| queue.disk_done(cx, tag, result, buffer));
            }
            if commands_left == 0 {
                return;
            }
            let mut event = self.cx.io.event();
            if let Some(Event::Connection(conn_id, event)) = &mut event
                && let Some((command, data)) = Connection::command(event)
            {
                self.visit(*conn_id, |queue, cx| queue.handle_command(cx, command, data));
                commands_left -= 1;
                continue;
            }
            match event {
                Some(Event::Connection(conn_id, event)) => {
                    self.visit(conn_id, |queue, cx| {
                        cx.events.extend(queue.connection.handle(event))
                    });
                }
                Some(Event::Woken) => self.read_messages(),
                Some(Event::Freed) => {}
                None => return,
            }
        }
    }

    /// Runs `action` on a queue, has the queue handle the resulting events, and lists it for a
    /// flush.
    #[inline(always)]
    fn visit(&mut self, conn_id: ConnId, action: impl FnOnce(&mut Queue, &mut WorkerContext<I>)) {
        let Some(queue) = self.queues.get_mut(conn_id as usize) else { return };
        action(queue, &mut self.cx);
        queue.handle_events(&mut self.cx);
        if !mem::replace(&mut queue.listed, true) {
            self.listed.push_back(conn_id);
        }
    }

    /// Reads from a listed queue, completes what can be completed at once, and sends the responses.
    fn serve(&mut self, conn_id: ConnId) {
        let queue = &mut self.queues[conn_id as usize];
        queue.connection.pause_reading(self.cx.admission.should_pause(&queue.accounts));
        let poll_state =
            queue.connection.poll(&mut self.cx.io, &mut self.read_buffer, &mut self.cx.events);
        if !self.cx.events.is_empty() {
            self.cx.now = self.cx.io.now();
            queue.handle_events(&mut self.cx);
        }
        if self.cx.disks.has_completions() {
            self.cx.now = self.cx.io.now();
            self.take_events();
        }
        let queue = &mut self.queues[conn_id as usize];
        if let Err(error) = queue.connection.flush(&mut self.cx.io) {
            queue.fail(&mut self.cx, &error.into());
            queue.handle_events(&mut self.cx);
        }
        queue.listed = poll_state == PollState::Ready;
        if queue.is_gone() {
            self.queues.remove(conn_id as usize);
        } else if queue.listed {
            self.listed.push_back(conn_id);
        } else if poll_state == PollState::NoBuffer && !self.starved.contains(&conn_id) {
            self.starved.push_back(conn_id);
        }
    }

    /// Serves the waiting flows in turn, until none of them can start another request.
    fn admit_waiting(&mut self) {
        let largest = MAX_IN_CAPSULE_BYTES;
        if !self.starved.is_empty() && self.cx.io.allocate(Purpose::Capsule, largest).is_some() {
            while let Some(conn_id) = self.starved.pop_front() {
                self.visit(conn_id, |_, _| ());
            }
        }
        self.cx.admission.pacer.report(self.cx.now);
        let mut refusals = 0;
        while refusals < self.cx.admission.waiting_flows()
            && let Some(RequestId { conn_id, tag }) = self.cx.admission.next()
        {
            let admitted = self.queues[conn_id as usize].admit(&mut self.cx, tag);
            self.cx.admission.end_turn(admitted);
            refusals = if admitted { 0 } else { refusals + 1 };
            if admitted {
                self.visit(conn_id, |_, _| ());
            }
        }
    }

    /// While hosts wait for memory, closes the queues that have stalled a transfer for too long.
    fn relieve_pressure(&mut self) {
        let now = self.cx.now;
        let has_stalled =
            |queue: &Queue, span| queue.stalled_since().is_some_and(|it| now > it + span);
        let is_stalled =
            |id: RequestId| has_stalled(&self.queues[id.conn_id as usize], Duration::ZERO);
        if !self.cx.admission.is_under_pressure(is_stalled) {
            return;
        }
        let error = QueueError::StalledUnderPressure(STALL_UNDER_PRESSURE);
        for conn_id in 0..self.queues.capacity() {
            if self.queues.get(conn_id).is_some_and(|it| has_stalled(it, STALL_UNDER_PRESSURE)) {
                self.visit(conn_id as ConnId, |queue, cx| queue.fail(cx, &error));
            }
        }
    }

    #[inline(never)]
    fn read_messages(&mut self) {
        for message in self.cx.shared.mailboxes.take(self.cx.worker) {
            match message {
                Message::Evict(handle) => self.visit(handle.conn_id, |queue, cx| {
                    if queue.handle == handle {
                        queue.close(cx);
                    }
                }),
                Message::Drain(drain) => self.drain(&drain),
                Message::AuthResult(handle, result) => self.visit(handle.conn_id, |queue, cx| {
                    if queue.handle == handle {
                        queue.auth_job_done(cx, *result);
                    }
                }),
                Message::Stop => {
                    (self.stop_by, self.tick_at) = (Some(self.cx.now + DRAIN_TIMEOUT), self.cx.now);
                    self.queues.iter_mut().for_each(|(_, queue)| queue.drain());
                }
            }
        }
        while self.stop_by.is_none()
            && let Ok(incoming) = self.incoming.try_recv()
        {
            self.accept(incoming);
        }
        for RequestId { conn_id, tag } in mem::take(&mut self.cx.gated) {
            self.visit(conn_id, |queue, cx| queue.retry_gate(cx, tag));
        }
    }

    fn drain(&mut self, drain: &Arc<Drain>) {
        let is_idle = |&index: &usize| self.cx.channels.get(index).is_none_or(|it| it.running == 0);
        if let Cause::Access { .. } = drain.cause {
            self.refresh();
            for &index in &drain.namespaces {
                self.cx.channels[index].refresh(&mut self.cx.disks);
            }
            // The change may call for asynchronous events, which the tick sends.
            self.tick_at = self.tick_at.min(self.cx.now);
        } else if drain.namespaces.iter().all(is_idle) {
            return;
        }
        self.queues.iter_mut().for_each(|(_, queue)| queue.join_drain(&self.cx, drain));
    }

    fn refresh(&mut self) {
        self.cx.refresh();
        if mem::replace(&mut self.epoch, self.cx.config.epoch) != self.epoch {
            for conn_id in 0..self.queues.capacity() as ConnId {
                self.visit(conn_id, |queue, cx| queue.refresh(cx));
            }
        }
    }

    fn accept(&mut self, (incoming, permit): NewConnection<I>) {
        self.cx.refresh();
        self.queues_accepted += 1;
        let (conn_id, peer) = (self.queues.vacant_key() as ConnId, incoming.peer);
        let handle = QueueHandle { worker: self.cx.worker, conn_id, serial: self.queues_accepted };
        match Queue::accept(&mut self.cx, incoming, permit, handle) {
            Ok(queue) => {
                self.queues.insert(queue);
                self.tick_at = self.tick_at.min(self.cx.now + TICK);
            }
            Err(reason) => {
                tracing::warn!(%peer, %reason, "refused a connection from {peer}: {reason}")
            }
        }
    }

    #[inline(never)]
    fn tick(&mut self) {
        let now = self.cx.now;
        let out_of_time = self.stop_by.is_some_and(|stop_by| now >= stop_by);
        for conn_id in 0..self.queues.capacity() as ConnId {
            self.visit(conn_id, |queue, cx| match out_of_time {
                true => queue.close(cx),
                false => queue.tick(cx),
            });
        }
        // One pass for all requests that have timed out. A pass for each would be quadratic.
        self.cx.forget(|id| !self.queues[id.conn_id as usize].has_request(id.tag));
        self.relieve_pressure();
        let interval = if self.stop_by.is_some() { STOPPING_TICK } else { TICK };
        self.tick_at = if self.queues.is_empty() { Timestamp::NEVER } else { now + interval };
    }
}
