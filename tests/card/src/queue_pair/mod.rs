//! A reliably connected queue pair: its states, and how it fails.

mod payload;
mod receives;
mod requester;
mod responder;
mod work_queue;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::payload::Payload;
pub use self::receives::{ReceiveQueue, Receives};
use self::requester::Requester;
pub use self::responder::{HAS_HELD_READ, HOLDS_READS};
use self::responder::{Responder, Stop};
use crate::completions::{Completion, Completions, Frees, PairId};
use crate::device::Device;
use crate::events::Subject;
use crate::memory::Protection;
use crate::report::breach;
use crate::settings::SETTINGS;
use crate::wire::{Header, Opcode, Wire};
use crate::{sys, waker};

/// What the connection manager has settled for one end of a connection.
pub struct Terms {
    /// How many RDMA READs it may have in flight.
    pub max_reads: u8,
    /// The peer's RNR retries. The card treats any count but 0 as endless.
    pub rnr_retry_count: u8,
    pub payload: Payload,
}

enum State {
    Unconnected,
    Connected(Wire),
    /// It has failed, and flushes its requests at this time.
    Failed(Instant),
    /// It flushes any new request too.
    Flushed,
}

pub struct QueuePair {
    pub id: PairId,
    device: &'static Device,
    subject: Subject,
    state: State,
    requester: Requester,
    responder: Responder,
    shares_receives: bool,
    checks: bool,
    /// A request of the peer's is waiting to be tried again.
    is_not_ready: bool,
    /// Since when requests have been waiting for a peer that has stopped.
    retrying_since: Option<Instant>,
    /// Its connection is being closed gracefully.
    pub is_closing: bool,
    /// The shared receive that it had taken when it failed.
    held_receive: Option<Completion>,
}

impl QueuePair {
    pub fn new(
        id: PairId,
        (device, subject): (&'static Device, Subject),
        protection: Protection,
        receives: Arc<ReceiveQueue>,
        wanted: &sys::ibv_qp_init_attr,
    ) -> Self {
        Self {
            id,
            device,
            subject,
            state: State::Unconnected,
            checks: protection.checks,
            requester: Requester::new(id, protection.clone(), wanted),
            responder: Responder::new(id, protection, receives),
            shares_receives: !wanted.srq.is_null(),
            is_not_ready: false,
            retrying_since: None,
            is_closing: false,
            held_receive: None,
        }
    }

    /// False if it has failed already.
    pub fn connect(&mut self, wire: Wire, terms: Terms) -> bool {
        if !matches!(self.state, State::Unconnected) {
            return false;
        }
        (self.requester.max_reads, self.requester.payload) = (terms.max_reads, terms.payload);
        self.responder.retries_rnr = SETTINGS.profile.retries_rnr && terms.rnr_retry_count > 0;
        self.state = State::Connected(wire);
        waker::wake();
        true
    }

    #[inline]
    pub fn post_send<'a>(
        &mut self,
        requests: impl Iterator<Item = (&'a sys::ibv_send_wr, &'a [sys::ibv_sge])>,
        completions: &mut Completions,
    ) {
        match &mut self.state {
            State::Unconnected => breach!("a send was posted before its queue pair was connected"),
            State::Connected(wire) if !self.checks => {
                let (requester, out) = (&mut self.requester, &mut wire.requests_out);
                for (request, segments) in requests {
                    if !requester.post_directly(request, segments, out, completions) {
                        requester.post(request, segments);
                    }
                }
                requester.transmit(out, completions);
                wire.publish();
            }
            _ => {
                requests.for_each(|(request, segments)| self.requester.post(request, segments));
                // The data is read after this call: at the next poll, or by the card's thread.
                waker::wake();
            }
        }
    }

    /// Moves whatever packets can be moved, or flushes if that is due.
    #[inline]
    pub fn progress(&mut self, completions: &mut Completions) {
        match &mut self.state {
            State::Connected(wire) => {
                // Requests come first, so that the responses sent before them are seen too.
                let has_requests = wire.requests_in.refresh();
                if wire.responses_in.refresh() || has_requests || self.requester.has_unsent() {
                    self.exchange(completions);
                }
            }
            State::Unconnected => {}
            State::Failed(_) | State::Flushed => self.flush(completions),
        }
    }

    fn exchange(&mut self, completions: &mut Completions) {
        let State::Connected(wire) = &mut self.state else { return };
        if !self.requester.take_responses(&mut wire.responses_in, completions) {
            return self.fail();
        }
        self.requester.transmit(&mut wire.requests_out, completions);
        let served =
            self.responder.serve(&mut wire.requests_in, &mut wire.responses_out, completions);
        self.is_not_ready = matches!(served, Err(Stop::NotReady));
        let Err(Stop::Refused(status)) = served else { return wire.publish() };
        wire.responses_out.push(Header { opcode: Opcode::Nak, key: status, ..Default::default() });
        wire.publish();
        let event = match status {
            sys::IBV_WC_REM_ACCESS_ERR => sys::IBV_EVENT_QP_ACCESS_ERR,
            _ => sys::IBV_EVENT_QP_FATAL,
        };
        self.device.raise(self.subject, event);
        self.fail();
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed(_) | State::Flushed)
    }

    /// The program asks for the error state. False if the card refuses.
    pub fn stop(&mut self) -> bool {
        let is_refused = self.is_closing && SETTINGS.profile.is_strict_about_states;
        if !is_refused {
            self.fail();
        }
        !is_refused
    }

    /// Ends its oldest request with `status`, and fails.
    pub fn fail_with(&mut self, status: sys::ibv_wc_status, completions: &mut Completions) {
        self.requester.fail_oldest(status, completions);
        self.fail();
    }

    /// It is being destroyed. True if it has requests that were never flushed.
    pub fn abandon(&mut self) -> bool {
        let held = self.held_receive.take().map(|receive| self.free(receive.frees));
        let has_receives =
            !self.shares_receives && !self.responder.receives.lock().unwrap().is_empty();
        held.is_some() || has_receives || !self.requester.is_idle()
    }

    /// Enters the error state, in which it touches no more of the program's memory.
    #[cold]
    pub fn fail(&mut self) {
        match &self.state {
            State::Connected(wire) if SETTINGS.profile.fails_with_connection => wire.hang_up(),
            State::Connected(wire) => wire.stop(),
            State::Unconnected => {}
            State::Failed(_) | State::Flushed => return,
        }
        if SETTINGS.profile.holds_shared_receive && self.shares_receives {
            let mut receives = self.responder.receives.lock().unwrap();
            self.held_receive = (!receives.is_empty())
                .then(|| receives.complete(self.id, sys::IBV_WC_WR_FLUSH_ERR));
        }
        let delay = if self.checks { SETTINGS.profile.flush_delay } else { Duration::ZERO };
        self.state = State::Failed(Instant::now() + delay);
        waker::wake();
    }

    #[cold]
    fn flush(&mut self, completions: &mut Completions) {
        if let State::Failed(due) = self.state {
            if Instant::now() < due {
                return;
            }
            self.state = State::Flushed;
            self.held_receive.take().into_iter().for_each(|receive| completions.push(receive));
            if self.shares_receives && SETTINGS.profile.reports_last_wqe {
                self.device.raise(self.subject, sys::IBV_EVENT_QP_LAST_WQE_REACHED);
            }
        }
        while !self.requester.is_idle() {
            self.requester.fail_oldest(sys::IBV_WC_WR_FLUSH_ERR, completions);
        }
        let mut receives = self.responder.receives.lock().unwrap();
        while !self.shares_receives && !receives.is_empty() {
            completions.push(receives.complete(self.id, sys::IBV_WC_WR_FLUSH_ERR));
        }
    }

    /// The connection manager has lost the connection.
    pub fn disconnected(&mut self, completions: &mut Completions) {
        self.is_closing = false;
        // The peer's last packets came before that.
        self.progress(completions);
        match &self.state {
            State::Connected(_) if SETTINGS.profile.fails_with_connection => self.fail(),
            State::Connected(wire) => wire.lose_peer(),
            _ => {}
        }
    }

    pub fn ask_for_doorbell(&self) {
        if let State::Connected(wire) = &self.state {
            wire.ask_for_doorbell();
        }
    }

    /// Does what depends on time. True if the card's thread must call this again soon.
    pub fn check_timers(&mut self, completions: &mut Completions) -> bool {
        match &self.state {
            State::Connected(wire) if wire.peer_has_stopped() && !self.requester.is_idle() => {
                let since = self.retrying_since.get_or_insert_with(Instant::now);
                if since.elapsed() > SETTINGS.profile.retry_timeout {
                    self.fail_with(sys::IBV_WC_RETRY_EXC_ERR, completions);
                }
                true
            }
            State::Connected(_) => self.is_not_ready,
            State::Failed(_) => true,
            State::Unconnected | State::Flushed => false,
        }
    }

    /// One of its completions has left the completion queue.
    #[inline]
    pub fn free(&mut self, what: Frees) {
        match what {
            Frees::Nothing => {}
            Frees::Receive => self.responder.receives.lock().unwrap().free_slot(),
            Frees::Sends(count) => self.requester.free_slots(count),
        }
    }
}
