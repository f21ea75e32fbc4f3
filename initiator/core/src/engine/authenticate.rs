//! Authenticating a lane: after its Connect, and again whenever the target or the application asks.
//!
//! A lane takes no new commands meanwhile. Those that the target has turned away did nothing, so
//! they go back in line.

use std::sync::atomic::Ordering::Acquire;

use farblock_fabric::io::Io;
use farblock_fabric::{Buf, Purpose, Timestamp};
use farblock_nvme::fabrics::Connected;
use farblock_nvme::{Command, Completion, Status};

use super::lanes::Phase;
use super::recovery::TRIES;
use super::{Engine, TICK};
use crate::Error;
use crate::auth::{self, Handshake, Refusal, Step};
use crate::session::COMMAND_TIMEOUT;

/// The token of a handshake's commands.
pub(super) const AUTHENTICATE: u64 = u64::MAX - 2;

/// An exchange that is under way on a lane.
pub(super) struct Exchange {
    pub handshake: Handshake,
    pub deadline: Timestamp,
    /// A command that waits for room or for memory.
    unsent: Option<(Command, Vec<u8>)>,
}

impl<I: Io> Engine<I> {
    /// The target has answered a lane's Connect.
    pub(super) fn bound(&mut self, owner: usize, answer: Completion) {
        let (lane, status) = (&self.lanes.all[owner], answer.status());
        let connected = Connected::from_value(answer.result.get() as u32);
        match auth::is_due(&self.session.terms, lane.queue_id(), connected) {
            _ if !status.is_success() => {
                self.fail_lane(owner, format!("the target refused it: {status}"), false)
            }
            _ if lane.phase != Phase::Binding => {}
            Ok(true) => self.authenticate(owner),
            Ok(false) => self.go_live(owner),
            Err(refusal) => self.refuse_lane(owner, &refusal),
        }
    }

    fn go_live(&mut self, owner: usize) {
        self.lanes.all[owner].phase = Phase::Live;
        (self.lanes.last_failure, self.tick_at) = (None, self.now);
    }

    /// Starts an exchange, unless one is under way.
    pub(super) fn authenticate(&mut self, owner: usize) {
        let lane = &mut self.lanes.all[owner];
        if lane.exchange.is_none() && lane.phase != Phase::Closing {
            // On a live lane, requests wait for it as they would for a command.
            let limit = if lane.is_connecting() { COMMAND_TIMEOUT } else { self.command_timeout };
            let handshake = Handshake::start(&self.session.terms, lane.queue_id(), self.io.waker());
            let exchange = Exchange { handshake, deadline: self.now + limit, unsent: None };
            lane.exchange = Some(exchange.into());
            lane.renewals = lane.route.association.renewals.load(Acquire);
            self.tick_at = self.tick_at.min(self.now + TICK);
        }
    }

    /// Authenticates again if the application has asked for that, and the target ever did.
    pub(super) fn follow_renewals(&mut self, owner: usize) {
        let lane = &self.lanes.all[owner];
        let is_asked = lane.renewals != lane.route.association.renewals.load(Acquire);
        if is_asked && lane.authenticated_at.is_some() {
            self.authenticate(owner);
        }
    }

    /// The target wants authentication before it carries a piece out.
    pub(super) fn challenged(&mut self, index: usize, owner: usize, status: Status) {
        let piece = &mut self.pieces[index];
        piece.strikes += 1;
        if piece.strikes >= TRIES {
            return self.settle(index, Err(Error::Status(status)));
        }
        // The answer to a piece that was sent before the last exchange is old news.
        if self.lanes.all[owner].authenticated_at.is_none_or(|at| piece.sent_at >= at) {
            self.authenticate(owner);
        }
        self.pending.push_back(index);
    }

    /// Moves a lane's exchange on. True if that has ended it.
    pub(super) fn carry_exchange(&mut self, owner: usize) -> bool {
        let lane = &mut self.lanes.all[owner];
        let Some(exchange) = &mut lane.exchange else { return false };
        match exchange.handshake.step() {
            None => {}
            Some(Step::Submit(command, data)) => exchange.unsent = Some((command, data)),
            Some(Step::Over(Ok(()))) => {
                self.now = self.io.now();
                (lane.exchange, lane.authenticated_at) = (None, Some(self.now));
                self.go_live(owner);
                return true;
            }
            Some(Step::Over(Err(refusal))) => {
                self.refuse_lane(owner, &refusal);
                return true;
            }
        }
        if let Some((command, data)) = &exchange.unsent
            && lane.link.has_room()
            && let Some(mut buffer) = self.io.allocate(Purpose::Capsule, data.len())
        {
            buffer.copy_from_slice(data);
            lane.link.submit(&mut self.io, AUTHENTICATE, *command, Some(buffer), Timestamp::NEVER);
            exchange.unsent = None;
        }
        false
    }

    pub(super) fn exchange_answered(&mut self, owner: usize, status: Status, data: Option<Buf>) {
        if let Some(exchange) = &self.lanes.all[owner].exchange {
            exchange.handshake.answer(status, data.as_deref().unwrap_or_default().into());
        }
    }

    pub(super) fn refuse_lane(&mut self, owner: usize, refusal: &Refusal) {
        let was_connecting = self.lanes.all[owner].is_connecting();
        self.fail_lane(owner, format!("cannot authenticate: {refusal}"), false);
        if was_connecting {
            self.lanes.back_off(self.now);
        }
    }
}
