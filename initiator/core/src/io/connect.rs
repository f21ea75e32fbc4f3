//! What follows an I/O queue's Connect: authentication, which is repeated whenever the target or
//! the application asks.
//!
//! A queue takes no new commands while it authenticates.

use std::sync::atomic::Ordering::Acquire;

use farblock_fabric::io::Io;
use farblock_fabric::tls::TlsError;
use farblock_nvme::fabrics::Connected;
use farblock_nvme::{Completion, Status};

use super::queue::{QueueState, Token};
use super::{Engine, TICK};
use crate::auth::{self, AuthError, Handshake};
use crate::types::COMMAND_TIMEOUT;

impl<I: Io> Engine<I> {
    pub(super) fn connect_completed(&mut self, slot: usize, cqe: Completion) {
        let (queue, status) = (&self.queues.all[slot], cqe.status());
        let connected = Connected::from_value(cqe.result.get() as u32);
        let credentials = &queue.route.association.credentials;
        match auth::is_required(&self.session.params, (queue.qid(), credentials), connected) {
            _ if !status.is_success() => {
                let reason = format!("the target refused its Connect: {status}");
                // The controller's key for TLS came from one that the target has dropped since.
                if status.kind() == Status::AUTHENTICATION_REQUIRED && credentials.psk.is_some() {
                    self.session.mark_lost(&queue.route.association, reason.clone(), self.now);
                }
                self.fail_queue(slot, reason);
            }
            _ if queue.state != QueueState::Connecting => {}
            Ok(true) => self.authenticate(slot),
            Ok(false) => self.go_live(slot),
            Err(error) => self.authentication_failed(slot, &error),
        }
    }

    fn go_live(&mut self, slot: usize) {
        self.queues.all[slot].state = QueueState::Live;
        self.queues.connect_error = None;
        self.next_tick = self.now;
    }

    /// Starts a handshake, unless one is under way.
    pub(super) fn authenticate(&mut self, slot: usize) {
        let queue = &mut self.queues.all[slot];
        if queue.handshake.is_none() && queue.state != QueueState::Closing {
            // On a live queue, requests wait for the handshake as they would for a command.
            let timeout =
                if queue.is_connecting() { COMMAND_TIMEOUT } else { self.command_timeout };
            let own = (queue.qid(), &queue.route.association.credentials);
            let handshake = Handshake::start(&self.session.params, own, false, self.io.waker());
            queue.handshake = Some((handshake.into(), self.now + timeout));
            queue.reauthentications = queue.route.association.reauthentications.load(Acquire);
            self.next_tick = self.next_tick.min(self.now + TICK);
        }
    }

    /// Authenticates again if the application has asked for that, and the target ever did.
    pub(super) fn reauthenticate_if_asked(&mut self, slot: usize) {
        let queue = &self.queues.all[slot];
        let asked = queue.route.association.reauthentications.load(Acquire);
        if queue.reauthentications != asked && queue.authenticated_at.is_some() {
            self.authenticate(slot);
        }
    }

    /// Moves a queue's handshake on. True if that has ended it.
    pub(super) fn poll_handshake(&mut self, slot: usize) -> bool {
        let queue = &mut self.queues.all[slot];
        let Some((handshake, _)) = &mut queue.handshake else { return false };
        match handshake.poll(&mut self.io, &mut queue.connection, Token::Authentication.into()) {
            None => return false,
            Some(Ok(_)) => {
                self.now = self.io.now();
                queue.handshake = None;
                queue.authenticated_at = Some(self.now);
                self.go_live(slot);
            }
            Some(Err(error)) => self.authentication_failed(slot, &error),
        }
        true
    }

    pub(super) fn authentication_failed(&mut self, slot: usize, error: &AuthError) {
        let was_connecting = self.queues.all[slot].is_connecting();
        if error.is_dhchap_mismatch() {
            self.queues.all[slot].route.association.credentials.dhchap.switch();
        }
        self.fail_queue(slot, format!("cannot authenticate: {error}"));
        if was_connecting {
            self.queues.back_off_after_auth_failure(self.now);
        }
    }

    /// A target that no longer takes a controller's key for TLS takes no more of its queues, so the
    /// path needs a new controller. A target at its limits hangs up too, which is no such refusal.
    pub(super) fn tls_failed(&mut self, slot: usize, error: &TlsError) {
        let association = self.queues.all[slot].route.association.clone();
        let reason = AuthError::from(error.clone()).to_string();
        self.fail_queue(slot, reason.clone());
        if *error != TlsError::HungUp
            || association.credentials.are_outdated(&self.session.params.options)
        {
            self.session.mark_lost(&association, reason, self.now);
        }
    }
}
