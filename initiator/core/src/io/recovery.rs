//! What happens when a command fails, a queue breaks or no path works.
//!
//! A command that the target has completed is over, so it can be sent again at once. One that a
//! broken queue leaves unanswered may still be carried out. A read is then sent again anyway. A
//! write is in doubt, and waits until its controller has been fenced.
//!
//! A compare-and-write or a change of reservations is sent again only if its status proves that it
//! did nothing. Left unanswered, it waits for the same fence, and then its outcome is unknown.

use std::mem;
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_fabric::{ConnectionError, Timestamp, memlock};
use farblock_nvme::Status;
use farblock_nvme::nvm::IoOpcode;

use super::multipath::Choice;
use super::operation::IoKind;
use super::queue::QueueState;
use super::{Engine, TICK};
use crate::session::ControlMessage;
use crate::types::{Error, Policy, Result};

/// How often a command is tried when the target fails it with a transient status, or breaks the
/// protocol while it is in flight.
const MAX_TRIES: u8 = 4;

/// The delay before the first retry. Each later one is four times as long.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);

fn is_transient(status: Status) -> bool {
    const TRANSIENT: [Status; 8] = [
        Status::DATA_TRANSFER_ERROR,
        Status::INTERNAL_ERROR,
        Status::ABORTED,
        Status::QUEUE_DELETED,
        Status::SEQUENCE_ERROR,
        Status::INTERRUPTED,
        Status::TRANSIENT_TRANSPORT_ERROR,
        Status::NAMESPACE_NOT_READY,
    ];
    !status.do_not_retry() && TRANSIENT.contains(&status.kind())
}

impl<I: Io> Engine<I> {
    /// Sets a request aside until a tick finds that it can be sent.
    #[cold]
    pub(super) fn hold(&mut self, index: usize) {
        self.requests[index].recovery().stuck_since.get_or_insert(self.now);
        self.held.push(index);
        self.next_tick = self.next_tick.min(self.now);
    }

    /// Sends no more of the operations whose tokens are `chosen`. Each ends in [`Error::Cancelled`]
    /// once none of its commands is in flight. A queue that has one after `grace` is closed.
    pub(crate) fn cancel(&mut self, chosen: impl Fn(u64) -> bool, grace: Option<Duration>) {
        let abort_at = grace.map_or(Timestamp::NEVER, |grace| self.io.now() + grace);
        for request in self.requests.iter_mut().filter(|it| chosen(it.token)) {
            let parent = request.parent(&mut self.parents);
            parent.outcome = parent.outcome.clone().and(Err(Error::Cancelled));
            parent.abort_at = parent.abort_at.min(abort_at);
        }
        // They must not wait behind a request for which no queue has room.
        let is_chosen = |&index: &usize| chosen(self.requests[index].token);
        self.held.extend(self.pending.iter().copied().filter(is_chosen));
        self.pending.retain(|index| !is_chosen(index));
        (self.has_aborts, self.next_tick) = (self.has_aborts || grace.is_some(), self.now);
    }

    /// The target has failed a request, with a status that may prove that it `did_nothing`.
    #[cold]
    pub(super) fn request_failed(
        &mut self,
        index: usize,
        slot: usize,
        status: Status,
        did_nothing: bool,
    ) {
        if did_nothing && status.kind() == Status::AUTHENTICATION_REQUIRED {
            return self.retry_after_authentication(index, slot, status);
        }
        let request = &mut self.requests[index];
        let may_repeat = !matches!(request.kind, IoKind::Raw(_))
            && (did_nothing || !request.kind.must_not_repeat());
        // The namespace may be gone from this path alone. If not, the next snapshot says so.
        let is_missing = status.kind() == Status::INVALID_NAMESPACE;
        if status.is_path_error() || is_missing || status.kind() == Status::LBA_OUT_OF_RANGE {
            self.session.send(ControlMessage::Rescan);
        }
        if status.is_path_error() || is_missing {
            self.queues.all[slot].avoid_for_namespace(request.nsid, self.now);
            self.has_claim_checks |= !self.claims.is_empty();
        }
        let (may_pass, recovery) = (is_missing || is_transient(status), request.recovery());
        if may_repeat && status.is_path_error() && !status.do_not_retry() {
            self.hold(index);
        } else if may_repeat && may_pass && recovery.retries + 1 < MAX_TRIES {
            recovery.retry_at = self.now + FIRST_RETRY_DELAY * 4u32.pow(recovery.retries.into());
            recovery.retries += 1;
            self.hold(index);
        } else {
            self.complete(index, Err(self.error_for(index, status)));
        }
    }

    fn retry_after_authentication(&mut self, index: usize, slot: usize, status: Status) {
        let request = &mut self.requests[index];
        request.recovery().retries += 1;
        if request.recovery().retries >= MAX_TRIES {
            return self.complete(index, Err(Error::Status(status)));
        }
        // A request that was sent before the last handshake ended is no reason for another.
        if self.queues.all[slot].authenticated_at.is_none_or(|at| request.sent_at >= at) {
            self.authenticate(slot);
        }
        self.pending.push_back(index);
    }

    #[cold]
    pub(super) fn connection_failed(&mut self, slot: usize, error: &ConnectionError) {
        let queue = &mut self.queues.all[slot];
        if let Some(error) = queue.handshake.as_ref().and_then(|it| it.0.explain(error)) {
            return self.authentication_failed(slot, &error);
        }
        let violation = match error {
            ConnectionError::Protocol(what) => (*what).to_owned(),
            ConnectionError::UnknownCid(cid) => {
                format!("it named CID {cid}, which is not in flight")
            }
            ConnectionError::Violation(violation) => violation.to_string(),
            ConnectionError::Tls(error) => return self.tls_failed(slot, error),
            other => return self.fail_queue(slot, other.to_string()),
        };
        if queue.state != QueueState::Closing {
            queue.protocol_error = Some(violation.clone());
        }
        self.fail_queue(slot, violation);
    }

    /// Closes a queue. One that has carried commands takes its whole controller with it, since only
    /// a controller can be fenced.
    pub(super) fn fail_queue(&mut self, slot: usize, reason: String) {
        let queue = &mut self.queues.all[slot];
        let was_connecting = queue.is_connecting();
        queue.close(&mut self.io, &mut self.events);
        if was_connecting {
            self.queues.connect_failed(reason, self.now);
        } else {
            self.session.mark_lost(&queue.route.association, reason, self.now);
        }
    }

    /// A queue has closed before the target completed a request.
    #[cold]
    pub(super) fn request_abandoned(&mut self, index: usize, slot: usize) {
        let (queue, request) = (&self.queues.all[slot], &mut self.requests[index]);
        let (association, nsid) = (&queue.route.association, request.nsid);
        let recovery = request.recovery.get_or_insert_default();
        recovery.may_have_run = request.kind.must_not_repeat();
        recovery.in_doubt = request.kind.needs_fence().then(|| association.lease.clone());
        // If another path works, the deadline counts neither the time spent on this one, nor an
        // earlier wait for a queue to come up.
        let has_other_path = self.snapshot.routes.iter().any(|it| {
            it.path != queue.route.path
                && !it.association.is_lost()
                && it.serves.contains_key(&nsid)
        });
        recovery.stuck_since.take_if(|_| has_other_path && recovery.lost_on.is_none());
        recovery.stuck_since.get_or_insert(if has_other_path { self.now } else { request.sent_at });
        recovery.lost_on = Some(queue.route.path);
        recovery.retries += u8::from(queue.protocol_error.is_some());
        let error = match &queue.protocol_error {
            _ if self.session.is_closed() => self.session.closed_error(),
            _ if recovery.may_have_run => return self.hold(index),
            Some(what) if recovery.retries >= MAX_TRIES => {
                let opcode = IoOpcode(request.sqe().opcode);
                Error::Protocol(format!("{what}, during {opcode:?} of namespace {nsid} on {queue}"))
            }
            _ if matches!(request.kind, IoKind::Raw(_)) => {
                let cause = association.loss.get().map_or("", |loss| &loss.reason);
                let reason =
                    format!("{cause}. The raw command may or may not have been carried out");
                Error::Unreachable { address: association.endpoint.into(), reason }
            }
            _ => return self.hold(index),
        };
        self.complete(index, Err(error));
    }

    /// Brings the queues and the held requests up to date with the snapshot and the time.
    #[inline(never)]
    pub(super) fn tick(&mut self) {
        let is_closed = self.session.is_closed();
        for slot in 0..self.queues.all.capacity() {
            self.check_queue(slot, is_closed);
        }
        self.queues.all.iter_mut().for_each(|(_, queue)| queue.report_counters());
        let mut is_idle = true;
        if is_closed {
            self.held.extend(self.pending.drain(..));
        } else {
            is_idle =
                self.queues.open_missing(&mut self.io, &self.session, &self.snapshot, self.now);
            self.start_claim_checks();
            is_idle &= !self.has_claim_checks;
        }
        // In reverse, so that they go back to the front of `pending` in their old order.
        for index in mem::take(&mut self.held).into_iter().rev() {
            match self.can_resend(index) {
                Err(error) => self.complete(index, Err(error)),
                Ok(true) => self.pending.push_front(index),
                Ok(false) => self.held.push(index),
            }
        }
        self.held.reverse();
        self.has_aborts &= !self.parents.is_empty();
        is_idle &= self.requests.is_empty()
            && !self.queues.all.iter().any(|(_, it)| it.is_connecting() || it.handshake.is_some());
        self.next_tick = if is_idle { Timestamp::NEVER } else { self.now + TICK };
    }

    /// Closes the queue in a slot if its controller is gone, or it has timed out.
    fn check_queue(&mut self, slot: usize, is_closed: bool) {
        let queue = self.queues.all.get_mut(slot).filter(|it| it.state != QueueState::Closing);
        let Some(queue) = queue else { return };
        let is_overdue = |index: usize| {
            let parent = self.requests[index].parent;
            parent.is_some_and(|key| self.parents[key as usize].abort_at <= self.now)
        };
        if is_closed || queue.route.association.is_lost() {
            queue.close(&mut self.io, &mut self.events);
        } else if self.has_aborts && queue.requests().any(is_overdue) {
            self.fail_queue(slot, "the target did not answer a command that was cancelled".into());
        } else if !queue.has_timed_out(self.now) {
            self.reauthenticate_if_asked(slot);
        } else if queue.is_ready_for_connect() {
            self.fail_queue(slot, memlock::advice());
        } else {
            if queue.state == QueueState::Live {
                self.queues.mark_degraded(slot, self.now);
            }
            self.fail_queue(slot, "the target did not answer a command in time".into());
        }
        self.handle_events(slot);
    }

    /// Whether a held request can be sent now, or else why it has failed for good.
    fn can_resend(&mut self, index: usize) -> Result<bool> {
        if self.session.is_closed() {
            return Err(self.session.closed_error());
        }
        let request = &self.requests[index];
        if let Some(error) = self.failure_of(request) {
            return Err(error.clone());
        } else if let Some(loss) = self.lost_claim(request) {
            return Err(Error::ClaimLost(loss.into()));
        }
        self.requests[index].recovery().in_doubt.take_if(|lease| lease.is_fenced());
        let request = &self.requests[index];
        let (nsid, recovery) =
            (request.nsid, request.recovery.as_ref().expect("it has just got one"));
        let deadline = self.session.params.options.deadline;
        if recovery.may_have_run {
            let waited = deadline.zip(recovery.stuck_since);
            let is_late = waited.is_some_and(|(after, since)| self.now >= since + after);
            let is_over = is_late || recovery.in_doubt.is_none();
            return if is_over { Err(Error::OutcomeUnknown) } else { Ok(false) };
        }
        let Some(namespace) = self.snapshot.namespaces.get(&nsid) else {
            return Err(self.session.no_such_namespace(nsid));
        };
        let since =
            recovery.stuck_since.into_iter().chain(namespace.down_since).min().unwrap_or(self.now);
        let awaits_fence = recovery.in_doubt.is_some()
            || request.kind.needs_fence() && self.session.fencing.barrier.is_up();
        let choice =
            self.queues.choose(self.requirements(request), Policy::Failover, None, self.now);
        let has_path = !matches!(choice, Choice::NoPath);
        let is_ready = has_path && !awaits_fence && self.now >= recovery.retry_at;
        let was_sent = request.sent_at > Timestamp::default();
        // However short the deadline, a request gets one try on a path that works.
        let gets_first_try = !was_sent
            && (is_ready || !awaits_fence && self.queues.expects_queue_for(nsid, self.now));
        match deadline {
            Some(after) if self.now >= since + after && !gets_first_try => {
                let reason = match &self.queues.connect_error {
                    _ if has_path && awaits_fence => {
                        "an earlier write on a lost connection could still land".into()
                    }
                    _ if namespace.down_since.is_some() => self.snapshot.describe_paths(),
                    Some(error) if !has_path => error.clone(),
                    _ if has_path || was_sent => "the target did not carry the command out".into(),
                    _ => "the target has given this thread no I/O queue".into(),
                };
                Err(Error::Deadline { after, reason })
            }
            _ => Ok(is_ready),
        }
    }
}
