//! One connection, as its reactor has it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::recv_queue::RecvQueue;
use super::resources::Resources;
use super::send_queue::SendQueue;
use super::staging::Staging;
use super::{WrId, sys};
use crate::transport::io::{ConnId, ConnectionEvent, Event, QpEvent, WorkRequest};
use crate::{ConnectionError, Role, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Established,
    /// It has failed, and raises no more events until it is closed.
    Broken,
    /// It has been disconnected, and the control thread has yet to stop it.
    Stopping,
    Flushing {
        /// The device has agreed to stop.
        has_stopped: bool,
        is_overdue: bool,
    },
    Destroying,
}

pub(super) struct QueuePair {
    /// `None` until the control thread has made the pair.
    pub queues: Option<Queues>,
    /// Where its data waits, if the pool is not registered in its domain.
    pub staging: Option<Box<Staging>>,
    pub conn: ConnId,
    pub state: State,
    pub depth: u16,
    /// It is on the list of pairs that have something to post.
    pub pending: bool,
    /// When it is destroyed even if it has not flushed.
    pub deadline: Timestamp,
    /// The device has said that it takes no more shared receives (LAST_WQE_REACHED).
    pub has_last_receive: bool,
    /// Its owner has had its last event.
    pub is_closed: bool,
}

pub(super) struct Queues {
    /// The key of its device in the reactor.
    pub device: usize,
    pub sends: SendQueue,
    /// `None` if it uses the device's SRQ.
    pub recv_queue: Option<RecvQueue>,
    pub resources: Arc<Resources>,
}

impl QueuePair {
    pub(super) fn new(conn: ConnId, depth: u16) -> Self {
        Self {
            queues: None,
            staging: None,
            conn,
            state: State::Connecting,
            depth,
            pending: false,
            deadline: Timestamp::NEVER,
            has_last_receive: false,
            is_closed: false,
        }
    }

    /// Gives it its queues. `index` and `device` are where the reactor keeps it and its device.
    pub(super) fn equip(&mut self, index: usize, device: usize, resources: Arc<Resources>) {
        // SAFETY: only a pair that is usable posts, and it is destroyed only once it is not. `close`
        // cancels its work only once the device is done with that.
        let (sends, recv_queue) = unsafe {
            (
                SendQueue::new(&resources, index, self.staging.is_some()),
                RecvQueue::of_qp(&resources, index),
            )
        };
        self.queues = Some(Queues { device, sends, recv_queue, resources });
    }

    #[inline]
    pub(super) fn is_usable(&self) -> bool {
        matches!(self.state, State::Connecting | State::Established)
    }

    pub(super) fn event(&self, event: QpEvent) -> Event {
        Event::Connection(self.conn, ConnectionEvent::QueuePair(event))
    }

    pub(super) fn establish(&mut self, role: Role, events: &mut VecDeque<Event>) {
        if self.state == State::Connecting {
            self.state = State::Established;
            events.extend((role == Role::Host).then(|| self.event(QpEvent::Established)));
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, error: impl Into<ConnectionError>, events: &mut VecDeque<Event>) {
        if self.is_usable() {
            self.state = State::Broken;
            events.push_back(self.event(QpEvent::Failed(error.into())));
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, work: WorkRequest) {
        match &mut self.staging {
            None => self.queues.as_mut().expect("an established pair").sends.push(work),
            Some(staging) => staging.push(work),
        }
    }

    /// How much work waits for room in the send queue.
    #[inline]
    pub(super) fn backlog(&self) -> usize {
        match &self.staging {
            None => self.queues.as_ref().map_or(0, |queues| queues.sends.backlog()),
            Some(staging) => staging.backlog(),
        }
    }

    /// Posts the receives that have been used, and then the work that there is room for. A response
    /// lets the peer send again, so its receive must be back in place first.
    #[inline]
    pub(super) fn post(&mut self) -> io::Result<()> {
        let is_usable = self.is_usable();
        let Some(queues) = self.queues.as_mut().filter(|_| is_usable) else { return Ok(()) };
        if let Some(recv_queue) = &mut queues.recv_queue {
            recv_queue.refill(None)?;
        }
        if let Some(staging) = &mut self.staging {
            staging.feed(&mut queues.sends);
        }
        let posted = queues.sends.post();
        posted.inspect_err(|_| self.suspect_invalidation())
    }

    /// The device has refused a request, which may have been a SEND_WITH_INV.
    #[cold]
    fn suspect_invalidation(&self) {
        if let Some(queues) = self.queues.as_ref().filter(|it| it.sends.has_invalidated) {
            queues.resources.device.adapter.stop_invalidating();
        }
    }

    /// Handles a work request that has succeeded. True if the pair now has more to post.
    #[inline(always)]
    pub(super) fn completed(
        &mut self,
        id: WrId,
        bytes: usize,
        srq: Option<&mut RecvQueue>,
        events: &mut VecDeque<Event>,
    ) -> bool {
        let (conn, Some(queues)) = (self.conn, &mut self.queues) else { return false };
        let mut emit =
            |event| events.push_back(Event::Connection(conn, ConnectionEvent::QueuePair(event)));
        match id {
            WrId::Send { is_read, sequence, .. } => {
                queues.sends.retire(is_read, sequence, |tag, buffer| match &mut self.staging {
                    None => emit(QpEvent::Done(tag, buffer)),
                    Some(staging) => staging.arrived(&buffer).into_iter().for_each(&mut emit),
                });
                self.backlog() > 0
            }
            WrId::Receive { slot, .. } | WrId::SharedReceive { slot } => {
                let recv_queue = queues.recv_queue.as_mut().or(srq).expect("a pair has receives");
                let (capsule, data) = recv_queue.take(slot, bytes);
                emit(QpEvent::Received(capsule, data));
                queues.recv_queue.is_some()
            }
        }
    }

    /// Counts a request that has failed, or has ended after the pair did.
    #[cold]
    pub(super) fn flushed(&mut self, id: WrId, status: sys::ibv_wc_status) {
        if status == sys::IBV_WC_LOC_QP_OP_ERR {
            self.suspect_invalidation();
        }
        match (id, &mut self.queues) {
            (WrId::Send { is_read, sequence, .. }, Some(queues)) => {
                queues.sends.flushed(is_read, sequence);
            }
            (WrId::Receive { slot, .. }, Some(Queues { recv_queue: Some(own), .. })) => {
                own.flushed(slot);
            }
            _ => {}
        }
    }

    /// Whether every request that the device was given has ended.
    pub(super) fn is_flushed(&self) -> bool {
        self.queues.as_ref().is_none_or(|Queues { sends, recv_queue, .. }| {
            sends.is_flushed() && recv_queue.as_ref().is_none_or(RecvQueue::is_flushed)
        })
    }

    pub(super) fn may_hold_shared_receives(&self) -> bool {
        !self.has_last_receive && self.queues.as_ref().is_some_and(|it| it.recv_queue.is_none())
    }

    pub(super) fn keeps_stale_completions(&self) -> bool {
        self.queues.as_ref().is_some_and(|it| it.resources.device.adapter.keeps_stale_completions())
    }

    /// Gives its owner the buffers back, and its last event. The device must be done with them.
    pub(super) fn close(&mut self, events: &mut VecDeque<Event>) {
        if std::mem::replace(&mut self.is_closed, true) {
            return;
        }
        let own = Vec::from_iter(self.queues.iter_mut().flat_map(|it| it.sends.cancel()));
        let cancelled = self.staging.take().map_or(own, |staging| staging.cancel());
        events
            .extend(cancelled.into_iter().map(|(tag, it)| self.event(QpEvent::Cancelled(tag, it))));
        events.push_back(self.event(QpEvent::Closed));
    }
}
