//! Connect, Authentication Send and Authentication Receive, which move a queue from state to state.
//!
//! A queue whose host has a key runs no other command until it has authenticated. It may
//! authenticate again later, and goes on serving meanwhile. One failure closes the queue.

use std::sync::Arc;

use farblock_fabric::Timestamp;
use farblock_fabric::io::Io;
use farblock_nvme::auth::{Names, Progress};
use farblock_nvme::fabrics::{ConnectData, Connected};
use farblock_nvme::{Direction, Status};
use zerocopy::FromBytes;

use super::Queue;
use super::request::{Request, Stage};
use super::state::QueueState;
use super::worker_context::WorkerContext;
use crate::commands::Response;
use crate::commands::fabrics::auth::{AUTH_TIMEOUT, AuthSession, AuthStage, explain};
use crate::commands::fabrics::connect::{ConnectOrigin, PendingConnect, connect};
use crate::listen::auth_workers::{AuthJob, AuthParams};
use crate::mailbox::AuthResult;
use crate::subsystem::config::ConfigSnapshot;

impl Queue {
    pub(super) fn connect(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) -> Response {
        if !matches!(self.state, QueueState::New) {
            return Response::refusal(Status::SEQUENCE_ERROR);
        }
        let Request { command, buffers, .. } = &self.requests[tag.into()];
        let Ok(data) = ConnectData::ref_from_bytes(buffers.input.as_deref().unwrap_or_default())
        else {
            return Response::refusal(Status::SGL_LENGTH_INVALID);
        };
        let origin = ConnectOrigin {
            connection: &self.connection,
            port: self.ends.port.clone(),
            peer: self.ends.peer,
            handle: self.handle,
            permit: &self.permit,
        };
        let pending = match connect(command.arguments(), data, origin, &cx.config, cx.now) {
            Ok(pending) => pending,
            Err(refusal) => return refusal,
        };
        let controller = &pending.controller;
        let keys = cx.config.subsystems[&pending.subsystem].keys_of(&controller.host.nqn);
        let connected =
            Connected::new().with_controller_id(controller.id.0).with_authenticate(keys.is_some());
        if connected.authenticate() {
            self.state = QueueState::Authenticating(Box::new(pending));
        } else if let Err(refusal) = self.bind(cx, pending, None) {
            return refusal;
        }
        Response::success(connected.value().into(), None)
    }

    fn bind(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        pending: PendingConnect,
        proof: Option<&str>,
    ) -> Result<(), Response> {
        let context =
            pending.accept(&cx.config, proof, &mut self.permit, self.ends.local, cx.now)?;
        self.accounts = cx.admission.open_accounts(&self.permit.peer);
        self.state = match context.is_admin() {
            true => QueueState::Admin(context, Box::default()),
            false => QueueState::Io(context),
        };
        Ok(())
    }

    /// Runs an Authentication Send or Receive. `None` if it completes later.
    pub(super) fn authenticate(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
    ) -> Result<Option<Response>, Status> {
        match self.requests[tag.into()].command.direction() {
            Direction::ToTarget => self.auth_send(cx, tag).map(|()| None),
            _ => self.auth_receive(tag, cx.now).map(Some),
        }
    }

    fn auth_send(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) -> Result<(), Status> {
        let mut auth = match self.auth.take() {
            Some(auth) => auth,
            None => self.start_auth(&cx.config, cx.now).ok_or(Status::SEQUENCE_ERROR)?,
        };
        let (exchange, params) = (auth.take_exchange(), Arc::downgrade(&auth.params));
        self.auth = Some(auth);
        let (exchange, request) =
            (exchange.ok_or(Status::SEQUENCE_ERROR)?, &mut self.requests[tag.into()]);
        let message = request.buffers.input.take().expect("it has been fetched").to_vec();
        request.stage = Stage::AtAuthWorker;
        let (from, has_priority) =
            (self.ends.peer.socket.ip(), self.has_authenticated_admin_queue());
        cx.shared.auth_workers.submit(
            AuthJob { handle: self.handle, tag, params, exchange, message },
            from,
            has_priority,
        );
        Ok(())
    }

    /// Whether the queue asks to join a controller that has authenticated from the same address.
    fn has_authenticated_admin_queue(&self) -> bool {
        self.state.pending().map(|it| &it.controller).is_some_and(|it| {
            it.is_authenticated.get() == Some(&true)
                && it.host.peer.socket.ip() == self.ends.peer.socket.ip()
        })
    }

    /// Starts an exchange. `None` unless the queue has connected as a host that has a key.
    fn start_auth(&self, config: &ConfigSnapshot, now: Timestamp) -> Option<Box<AuthSession>> {
        let (subsystem, controller) = self.state.association()?;
        let (whole, host) = (config.subsystems.get(subsystem)?, &controller.host.nqn);
        let (keys, terms) = (whole.keys_of(host)?.clone(), whole.terms.clone());
        let names = Names { host: host.clone(), subsystem: subsystem.clone() };
        let (params, stage) =
            (Arc::new(AuthParams { names, keys, terms }), AuthStage::Awaiting(Default::default()));
        Some(Box::new(AuthSession { params, stage, response: None, deadline: now + AUTH_TIMEOUT }))
    }

    fn auth_receive(&mut self, tag: u16, now: Timestamp) -> Result<Response, Status> {
        let mut into = self.requests[tag.into()].buffers.output.take().expect("it has a length");
        let due = &mut self.auth.as_mut().ok_or(Status::SEQUENCE_ERROR)?.response;
        if due.as_ref().ok_or(Status::SEQUENCE_ERROR)?.len() > into.len() {
            return Err(Status::SGL_LENGTH_INVALID);
        }
        let mut response = due.take().unwrap_or_default();
        response.resize(into.len(), 0);
        into.copy_from_slice(&response);
        if let Some(auth) = self.auth.as_mut().filter(|it| matches!(it.stage, AuthStage::Failed)) {
            auth.fail(None, now);
        }
        self.auth.take_if(|it| it.is_over());
        Ok(Response::success(0, Some(into)))
    }

    /// Completes an Authentication Send whose message an authentication thread has dealt with.
    pub(crate) fn auth_job_done(&mut self, cx: &mut WorkerContext<impl Io>, result: AuthResult) {
        // The key may have been changed meanwhile, and the old one must not pass.
        self.refresh(cx);
        let Some(mut auth) = self.auth.take() else { return };
        let (AuthResult { tag, exchange, outcome }, mut response) =
            (result, Response::success(0, None));
        match outcome {
            Ok(Progress { answer: response, is_complete: false }) => {
                (auth.stage, auth.response) = (AuthStage::Awaiting(exchange), response)
            }
            Ok(Progress { answer: last, is_complete: true }) => {
                let (hash, group) = exchange.chosen().expect("it has been challenged");
                let how = if last.is_none() { "mutually authenticated" } else { "authenticated" };
                (auth.stage, auth.response) = (AuthStage::Passed, last);
                if let Some(pending) = self.state.take_pending() {
                    let proof = format!("{how} with {hash} and {group}");
                    if let Err(refusal) = self.bind(cx, *pending, Some(&proof)) {
                        response = refusal;
                        auth.fail(None, cx.now);
                    }
                }
            }
            Err(failure) => {
                self.log_refusal(&format!("authentication has failed: {}", explain(failure)));
                auth.fail(exchange.failure(failure), cx.now);
            }
        }
        self.auth = Some(auth).filter(|it| !it.is_over());
        self.complete(cx, tag, response);
    }

    /// Whether authentication has failed, and the host has had time to hear of it. Also forgets an
    /// exchange that the host of a bound queue has abandoned.
    pub(super) fn has_failed_auth(&mut self, now: Timestamp) -> bool {
        let is_bound = self.state.context().is_some();
        let is_idle =
            |it: &AuthSession| matches!(it.stage, AuthStage::Awaiting(_) | AuthStage::Passed);
        self.auth.take_if(|it| is_bound && now > it.deadline && is_idle(it));
        self.auth
            .as_ref()
            .is_some_and(|it| matches!(it.stage, AuthStage::Failed) && now > it.deadline)
    }

    /// Logs why a closing queue was never let in, if that is because of authentication. Says
    /// whether it is.
    pub(super) fn log_unfinished_auth(&self, has_left: bool) -> bool {
        match self.auth.as_ref().map(|it| &it.stage) {
            Some(AuthStage::Failed) => {}
            _ if self.state.pending().is_none() => return false,
            // A host that has authenticated may well open a queue and then find that it needs none.
            _ if has_left && self.has_authenticated_admin_queue() => {}
            None => self.log_refusal("it must authenticate, and has not tried. Give it its key"),
            Some(_) => self.log_refusal("it has not finished authenticating"),
        }
        true
    }

    fn log_refusal(&self, reason: &str) {
        let (Some((subsystem, controller)), peer) = (self.state.association(), self.ends.peer)
        else {
            return;
        };
        let host = &controller.host.nqn;
        tracing::warn!(%host, %peer, %subsystem, reason, "refused {host} at {peer}: {reason}");
    }
}
