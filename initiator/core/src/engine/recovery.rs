//! What happens when a command fails, a lane breaks or no path works.
//!
//! A command that the target has answered is over, so it can be sent again at once. One that a
//! broken lane leaves unanswered may still be carried out. A read is then sent again anyway; a
//! write is in doubt, and waits until its controller has been fenced.
//!
//! A compare-and-write or a change of reservations is sent again only if its answer proves that it
//! did nothing. Left unanswered, it waits for the same fence, and then its outcome is unknown.

use std::mem;
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_fabric::{ConnectionError, Timestamp, memlock};
use farblock_nvme::Status;

use super::lanes::{Choice, Need, Phase};
use super::request::Kind;
use super::{Engine, TICK};
use crate::control::last_error;
use crate::session::Order;
use crate::{Error, Policy};

/// How often a command is tried when the target fails it in a way that may pass, or misbehaves.
pub(super) const TRIES: u8 = 4;

/// The pause after the first failure. Each later one is four times as long.
const FIRST_PAUSE: Duration = Duration::from_millis(50);

fn may_pass(status: Status) -> bool {
    use Status as S;
    let passing = [
        S::DATA_TRANSFER_ERROR,
        S::INTERNAL_ERROR,
        S::ABORTED,
        S::QUEUE_DELETED,
        S::SEQUENCE_ERROR,
        S::INTERRUPTED,
        S::TRANSIENT_TRANSPORT_ERROR,
        S::NAMESPACE_NOT_READY,
    ];
    !status.do_not_retry() && passing.contains(&status.kind())
}

impl<I: Io> Engine<I> {
    pub(super) fn hold(&mut self, index: usize) {
        self.pieces[index].stuck_since.get_or_insert(self.now);
        self.held.push(index);
        self.tick_at = self.tick_at.min(self.now);
    }

    /// The target has answered a piece with an error, which may prove that it `did_nothing`.
    pub(super) fn refused(
        &mut self,
        index: usize,
        owner: usize,
        status: Status,
        did_nothing: bool,
    ) {
        if did_nothing && status.kind() == Status::AUTHENTICATION_REQUIRED {
            return self.challenged(index, owner, status);
        }
        let piece = &mut self.pieces[index];
        let request = &self.requests[piece.request];
        let repeatable =
            !matches!(request.kind, Kind::Raw(_)) && (did_nothing || !request.kind.runs_once());
        // The namespace may be gone from this path alone. If not, the next view says so.
        let missing = status.kind() == Status::INVALID_NAMESPACE;
        if status.is_path_error() || missing || status.kind() == Status::LBA_OUT_OF_RANGE {
            self.session.order(Order::Rescan);
        }
        if status.is_path_error() || missing {
            self.lanes.all[owner].shun(request.nsid, self.now);
            self.has_checks |= !self.claims.is_empty();
        }
        if repeatable && status.is_path_error() && !status.do_not_retry() {
            self.hold(index);
        } else if repeatable && (missing || may_pass(status)) && piece.strikes + 1 < TRIES {
            piece.not_before = self.now + FIRST_PAUSE * 4u32.pow(piece.strikes.into());
            piece.strikes += 1;
            self.hold(index);
        } else {
            self.settle(index, Err(self.failure(index, status)));
        }
    }

    pub(super) fn link_failed(&mut self, owner: usize, error: &ConnectionError) {
        let exchange = self.lanes.all[owner].exchange.as_ref();
        let refusal = exchange.and_then(|exchange| exchange.handshake.hung_up());
        if let (ConnectionError::Closed, Some(refusal)) = (error, refusal) {
            return self.refuse_lane(owner, &refusal);
        }
        match error {
            ConnectionError::Protocol(what) => self.fail_lane(owner, (*what).into(), true),
            ConnectionError::Violation(violation) => {
                self.fail_lane(owner, violation.to_string(), true)
            }
            other => self.fail_lane(owner, other.to_string(), false),
        }
    }

    /// A lane that carried commands takes its whole controller with it, since only a controller
    /// can be fenced.
    pub(super) fn fail_lane(&mut self, owner: usize, reason: String, misbehaved: bool) {
        let lane = &mut self.lanes.all[owner];
        let (was_connecting, association) = (lane.is_connecting(), lane.route.association.clone());
        lane.fault.get_or_insert((reason.clone(), misbehaved));
        lane.close(&mut self.io, &mut self.reports);
        if was_connecting {
            self.lanes.could_not_connect(reason, self.now);
        } else {
            self.session.lose(&association, reason, self.now);
        }
    }

    /// A lane has closed without an answer to a piece.
    pub(super) fn abandoned(&mut self, index: usize, owner: usize) {
        let (lane, piece) = (&self.lanes.all[owner], &mut self.pieces[index]);
        let (association, kind) = (&lane.route.association, &self.requests[piece.request].kind);
        piece.spent = kind.runs_once();
        piece.in_doubt = kind.changes_blocks().then(|| association.lease.clone());
        // Time spent waiting on one path is no outage if another works.
        let nsid = self.requests[piece.request].nsid;
        let elsewhere = self.view.routes.iter().any(|it| {
            it.path != lane.route.path && !it.association.is_lost() && it.serves.contains_key(&nsid)
        });
        // Nor does it count that the piece once waited for a lane to come up.
        piece.stuck_since.take_if(|_| elsewhere && piece.lost_on.is_none());
        piece.stuck_since.get_or_insert(if elsewhere { self.now } else { piece.sent_at });
        piece.lost_on = Some(lane.route.path);
        let misbehaviour = lane.fault.clone().filter(|fault| fault.1).map(|fault| fault.0);
        piece.strikes += u8::from(misbehaviour.is_some());
        match misbehaviour {
            _ if self.session.is_closed() => self.settle(index, Err(Error::Closed)),
            _ if piece.spent => self.hold(index),
            Some(what) if piece.strikes >= TRIES => self.settle(index, Err(Error::Protocol(what))),
            _ if matches!(kind, Kind::Raw(_)) => {
                let cause = association.loss.get().map_or("", |loss| &loss.0);
                let reason =
                    format!("{cause}. The raw command may or may not have been carried out");
                let error = Error::Unreachable { address: association.endpoint.into(), reason };
                self.settle(index, Err(error));
            }
            _ => self.hold(index),
        }
    }

    /// Brings the lanes and the held pieces up to date with the view and the time.
    pub(super) fn review(&mut self) {
        let closed = self.session.is_closed();
        for owner in 0..self.lanes.all.capacity() {
            let Some(lane) =
                self.lanes.all.get_mut(owner).filter(|lane| lane.phase != Phase::Closing)
            else {
                continue;
            };
            if closed || lane.route.association.is_lost() {
                lane.close(&mut self.io, &mut self.reports);
            } else if !lane.is_overdue(self.now) {
                self.follow_renewals(owner);
            } else if lane.is_starved() {
                self.fail_lane(owner, memlock::advice(), false);
            } else {
                if lane.phase == Phase::Live {
                    self.lanes.distrust(owner, self.now);
                }
                self.fail_lane(owner, "the target did not answer a command in time".into(), false);
            }
            self.take_reports(owner);
        }
        let settled =
            closed || self.lanes.open_missing(&mut self.io, &self.session, &self.view, self.now);
        let settled = closed || self.follow_claims() && settled;
        if closed {
            self.held.extend(self.pending.drain(..));
        }
        let mut held = mem::take(&mut self.held);
        // In reverse, so that they go back to the front of the line in their old order.
        while let Some(index) = held.pop() {
            match self.verdict(index) {
                Err(error) => self.settle(index, Err(error)),
                Ok(true) => self.pending.push_front(index),
                Ok(false) => self.held.push(index),
            }
        }
        self.held.reverse();
        let idle = settled
            && self.requests.is_empty()
            && !self.lanes.all.iter().any(|(_, it)| it.is_connecting() || it.exchange.is_some());
        self.tick_at = if idle { Timestamp::NEVER } else { self.now + TICK };
    }

    /// Whether a held piece can be sent now, or else why it has failed for good.
    fn verdict(&mut self, index: usize) -> Result<bool, Error> {
        let claim = self.has_claim(&self.requests[self.pieces[index].request]);
        let piece = &mut self.pieces[index];
        let request = &self.requests[piece.request];
        let nsid = request.nsid;
        if self.session.is_closed() {
            return Err(Error::Closed);
        }
        request.outcome.clone().and(claim)?;
        piece.in_doubt.take_if(|lease| lease.is_fenced());
        let options = &self.session.terms.options;
        if piece.spent {
            let waited = options.deadline.zip(piece.stuck_since);
            let too_late = waited.is_some_and(|(after, since)| self.now >= since + after);
            let is_over = too_late || piece.in_doubt.is_none();
            return if is_over { Err(Error::OutcomeUnknown) } else { Ok(false) };
        }
        let Some(namespace) = self.view.namespaces.get(&nsid) else {
            return Err(self.session.no_such_namespace(nsid));
        };
        let since =
            piece.stuck_since.into_iter().chain(namespace.down_since).min().unwrap_or(self.now);
        let fencing = piece.in_doubt.is_some()
            || request.kind.changes_blocks() && self.session.writes_are_barred();
        let need = Need {
            commands: request.kind.commands(),
            depth: options.depth,
            path: piece.only_path(nsid, &self.view),
        };
        let routed = !matches!(
            self.lanes.choose(nsid, need, Policy::Failover, None, self.now),
            Choice::Nowhere
        );
        let ready = routed && !fencing && self.now >= piece.not_before;
        // However short the deadline, a piece gets one try on a path that works.
        let untried = piece.sent_at == Timestamp::default()
            && (ready || !fencing && self.lanes.expects(nsid, self.now));
        match options.deadline {
            Some(after) if self.now >= since + after && !untried => {
                let reason = match &self.lanes.last_failure {
                    _ if routed && fencing => {
                        "an earlier write on a lost connection could still land".into()
                    }
                    _ if namespace.down_since.is_some() => last_error(&self.view),
                    Some(failure) if !routed => failure.clone(),
                    _ if routed || piece.sent_at > Timestamp::default() => {
                        "the target did not carry the command out".into()
                    }
                    _ => "the target has given this thread no I/O queue".into(),
                };
                Err(Error::Deadline { after, reason })
            }
            _ => Ok(ready),
        }
    }
}
