//! Connect, Authentication Send and Authentication Receive, which move a queue from state to state.
//!
//! A queue whose host has a key runs no other command until it has authenticated. It may
//! authenticate again later, and goes on serving meanwhile. One failure closes the queue.

use std::sync::Arc;

use farblock_fabric::Timestamp;
use farblock_fabric::io::Io;
use farblock_nvme::auth::{Concatenation, ControllerExchange, Names, Progress};
use farblock_nvme::fabrics::{Connect, ConnectData, Connected};
use farblock_nvme::{Nqn, Qid, Status};
use zerocopy::FromBytes;

use super::request::Request;
use super::worker_context::WorkerContext;
use super::{Endpoints, Queue};
use crate::commands::admin::AdminState;
use crate::commands::fabrics::auth::{AUTH_TIMEOUT, AuthSession, AuthStage, explain};
use crate::commands::fabrics::connect::{
    ConnectOrigin, PendingConnect, Proof, connect, has_short_name,
};
use crate::commands::{QueueContext, QueueParams, Response};
use crate::listen::auth_workers::{AuthJob, AuthParams};
use crate::listen::limits::ConnectionPermit;
use crate::mailbox::AuthResult;
use crate::stats::{Incident, Incidents};
use crate::subsystem::config::ConfigSnapshot;
use crate::subsystem::controller::Controller;
use crate::subsystem::keys::{Demand, ProvedKey};

#[derive(Default)]
#[repr(u8)]
pub(super) enum QueueState {
    /// The queue takes only Connect.
    #[default]
    New,
    /// Connect has completed with ATR set. The queue takes only the authentication commands.
    Authenticating(Box<PendingConnect>),
    /// Connect has completed with ATR set, but the queue will never be let in.
    Refused(QueueParams),
    Admin(QueueContext, Box<AdminState>),
    Io(QueueContext),
}

impl QueueState {
    /// `None` until the queue has been let in.
    #[inline]
    pub(super) fn context(&self) -> Option<&QueueContext> {
        match self {
            Self::Admin(context, _) | Self::Io(context) => Some(context),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn context_mut(&mut self) -> Option<&mut QueueContext> {
        match self {
            Self::Admin(context, _) | Self::Io(context) => Some(context),
            _ => None,
        }
    }

    /// `None` until Connect has succeeded.
    #[inline]
    pub(super) fn params(&self) -> Option<QueueParams> {
        match self {
            Self::New => None,
            Self::Authenticating(pending) => Some(pending.params),
            Self::Refused(params) => Some(*params),
            Self::Admin(context, _) | Self::Io(context) => Some(context.params),
        }
    }

    pub(super) fn pending(&self) -> Option<&PendingConnect> {
        if let Self::Authenticating(pending) = self { Some(pending) } else { None }
    }

    /// Takes the Connect that waits for authentication, and leaves the queue refused.
    pub(super) fn take_pending(&mut self) -> Option<Box<PendingConnect>> {
        let refused = Self::Refused(self.pending()?.params);
        match std::mem::replace(self, refused) {
            Self::Authenticating(pending) => Some(pending),
            _ => None,
        }
    }

    /// The subsystem and the controller that the queue belongs to, or has asked for.
    pub(super) fn association(&self) -> Option<(&Nqn, &Controller)> {
        let asked = self.pending().map(|it| (&it.subsystem, &*it.controller));
        self.context().map(|it| (&it.subsystem.nqn, &*it.controller)).or(asked)
    }

    /// Takes up a new configuration. The error says why the queue must close instead.
    pub(super) fn reconfigure(
        &mut self,
        config: &ConfigSnapshot,
        ends: &Endpoints,
        permit: &ConnectionPermit,
        auth: Option<&AuthSession>,
    ) -> Result<(), &'static str> {
        if let Some(context) = self.context_mut() {
            context.follow_ana(config);
        }
        let (subsystem, controllers, controller) = match &*self {
            Self::New | Self::Refused(_) => return Ok(()),
            Self::Authenticating(it) => (&it.subsystem, &it.controllers, &it.controller),
            Self::Admin(it, _) | Self::Io(it) => {
                (&it.subsystem.nqn, &it.subsystem.controllers, &it.controller)
            }
        };
        let new =
            config.subsystems.get(subsystem).filter(|it| Arc::ptr_eq(&it.controllers, controllers));
        let (new, host) = (new.ok_or("its subsystem has been removed")?, &controller.host.nqn);
        let port = &ends.port;
        if !new.export.access.allows(host) {
            return Err("it is no longer allowed to use the subsystem");
        } else if !port.offers(&new.export) {
            return Err("its listener no longer serves the subsystem");
        }
        // A connection that has TLS stays open when its key is replaced.
        if ends.tls.is_some() && config.lacks_required_key(new, host) {
            return Err("it no longer has a key, and require_keys is set");
        }
        let demand = if ends.tls.is_some() {
            Demand::Nothing
        } else {
            config.demand(new, host, port.tls)?
        };
        if self.context().is_some()
            && demand == Demand::Authentication
            && !permit.is_authenticated()
        {
            return Err("it has been given a key, which it must reconnect to prove");
        } else if auth.is_some_and(|it| Some(&it.params.keys) != config.keys_of(new, host).dhchap)
            || self.pending().is_some_and(|it| it.demand != demand)
        {
            return Err("its key has changed while it was authenticating");
        }
        match self {
            Self::Io(context) | Self::Admin(context, _) if context.is_current(config) => {}
            Self::Io(context) => context.follow(new),
            Self::Admin(context, admin) => {
                let (old, was_read_only) = (context.subsystem.clone(), context.read_only);
                context.follow(new);
                let (new, changed) = (&context.subsystem, &mut admin.changed_namespaces);
                if new.namespaces.len() > context.max_namespaces {
                    return Err("it must reconnect to learn of so many namespaces");
                }
                changed.extend(old.not_in(new).chain(new.not_in(&old)));
                if context.read_only != was_read_only {
                    changed.extend(new.namespaces.iter().map(|it| it.nsid()));
                }
            }
            _ => {}
        }
        Ok(())
    }
}

impl Queue {
    pub(super) fn connect(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        request: &Request,
    ) -> Response {
        if !matches!(self.state, QueueState::New) {
            return Response::refusal(Status::SEQUENCE_ERROR);
        }
        let Request { command, buffers, .. } = request;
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
            tls: self.ends.tls.as_deref(),
        };
        let pending = match connect(command.arguments(), data, origin, &cx.config, cx.now) {
            Ok(pending) => pending,
            Err(refusal) if has_short_name(data, &cx.config) => return refusal.1,
            Err(refusal) => {
                let queue_id = command.arguments::<Connect>().queue_id.into();
                cx.shared.incidents.count(Incident::Refusal);
                let name = Nqn::from_wire(&data.host).map(|nqn| cx.config.name_of(&nqn));
                let name = name.unwrap_or_else(|_| data.host.to_string());
                return refusal.log((&data.host, &name), &data.subsystem, self.ends.peer, queue_id);
            }
        };
        let connected = Connected::new()
            .with_controller_id(pending.controller.id.0)
            .with_authenticate(pending.demand != Demand::Nothing)
            .with_secure(pending.demand == Demand::Concatenation);
        let proof = self.ends.tls.as_ref().map(|it| Proof {
            key: it.key.clone(),
            is_encrypted: true,
            description: "over TLS".into(),
        });
        if connected.authenticate() {
            self.state = QueueState::Authenticating(Box::new(pending));
        } else if let Err(refusal) = self.bind(cx, pending, proof) {
            return refusal;
        }
        Response::success(connected.value().into(), None)
    }

    fn bind(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        pending: PendingConnect,
        proof: Option<Proof>,
    ) -> Result<(), Response> {
        let bound = pending.bind(&cx.config, proof, &mut self.permit, self.ends.local, cx.now);
        let context = bound.map_err(|refusal| {
            pending.withdraw(cx.now);
            cx.shared.incidents.count(Incident::Refusal);
            let PendingConnect { controller, subsystem, params, .. } = &pending;
            refusal.log(
                (&controller.host.nqn, &controller.host.name),
                subsystem,
                self.ends.peer,
                params.queue_id,
            )
        })?;
        self.accounts = cx.admission.open_accounts(&self.permit.peer);
        self.state = match context.is_admin() {
            true => QueueState::Admin(context, Box::default()),
            false => QueueState::Io(context),
        };
        Ok(())
    }

    /// Starts an Authentication Send, which [`Queue::auth_job_done`] completes.
    pub(super) fn auth_send(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        request: &mut Request,
    ) -> Result<(), Status> {
        let mut auth = match self.auth.take() {
            Some(auth) => auth,
            None => self.start_auth(&cx.config, cx.now).ok_or(Status::SEQUENCE_ERROR)?,
        };
        let (exchange, params) = (auth.take_exchange(), Arc::downgrade(&auth.params));
        self.auth = Some(auth);
        let exchange = exchange.ok_or(Status::SEQUENCE_ERROR)?;
        let message = request.buffers.input.take().expect("it has been fetched").to_vec();
        let job = AuthJob { handle: self.handle, tag: request.tag, params, exchange, message };
        let has_priority = self.has_authenticated_admin_queue();
        cx.shared.auth_workers.submit(job, self.ends.peer.socket.ip(), has_priority);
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
        let is_admin = self.state.params()?.queue_id == Qid::ADMIN;
        let concatenation = match &self.ends.tls {
            Some(_) if is_admin => Concatenation::Renewable,
            None if self.ends.port.tls => Concatenation::Required,
            None if subsystem.is_discovery() => return None,
            _ => Concatenation::Refused,
        };
        let (keys, terms) =
            (config.keys_of(whole, host).dhchap?.clone(), whole.export.terms.clone());
        let names = Names { host: host.clone(), subsystem: subsystem.clone() };
        let params = Arc::new(AuthParams { names, keys, terms });
        let stage = AuthStage::Awaiting(ControllerExchange::new(concatenation));
        Some(Box::new(AuthSession { params, stage, response: None, deadline: now + AUTH_TIMEOUT }))
    }

    pub(super) fn auth_receive(
        &mut self,
        request: &mut Request,
        now: Timestamp,
    ) -> Result<Response, Status> {
        let mut into = request.buffers.output.take().expect("it has a length");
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
        let AuthResult { tag, exchange, outcome } = result;
        let mut response = Response::success(0, None);
        match outcome {
            Ok(Progress { answer: response, is_complete: false }) => {
                (auth.stage, auth.response) = (AuthStage::Awaiting(exchange), response)
            }
            Ok(Progress { answer: last, is_complete: true }) => {
                let (hash, group) = exchange.chosen().expect("it has been challenged");
                let how = if last.is_none() { "mutually authenticated" } else { "authenticated" };
                (auth.stage, auth.response) = (AuthStage::Passed, last);
                let (key, psk) = exchange.proved().expect("it is complete").clone();
                let mut description = format!("{how} with {hash} and {group}");
                if let Some(psk) = psk {
                    let generated = cx.shared.generated_keys.add(psk, key.clone(), cx.now);
                    // An admin queue that has TLS keeps the new key for the I/O queues to come.
                    self.ends.tls = self.ends.tls.take().and(Some(generated));
                    description += " to make a key for TLS";
                }
                let key = ProvedKey::Dhchap(key);
                if let Some(pending) = self.state.take_pending() {
                    let proof = Proof { key, is_encrypted: false, description };
                    if let Err(refusal) = self.bind(cx, *pending, Some(proof)) {
                        response = refusal;
                        auth.fail(None, cx.now);
                    }
                } else if let QueueState::Admin(context, _) = &self.state {
                    *context.controller.key.lock().unwrap() = Some(key);
                }
            }
            Err(failure) => {
                self.log_refusal(
                    &cx.shared.incidents,
                    &format!("authentication has failed: {}", explain(failure)),
                );
                auth.fail(exchange.failure(failure), cx.now);
            }
        }
        self.auth = Some(auth).filter(|it| !it.is_over());
        self.complete_parked(cx, tag, response);
    }

    /// Whether authentication has failed, and the host has had time to hear of it. Also forgets an
    /// exchange that the host of a bound queue has abandoned.
    pub(super) fn has_failed_auth(&mut self, now: Timestamp) -> bool {
        let is_bound = self.state.context().is_some();
        let Some(auth) = self.auth.as_ref().filter(|it| now > it.deadline) else { return false };
        match auth.stage {
            AuthStage::Failed => return true,
            AuthStage::Awaiting(_) | AuthStage::Passed if is_bound => self.auth = None,
            _ => {}
        }
        false
    }

    /// Logs why a closing queue was never let in, if that is because of authentication. Says
    /// whether it is.
    pub(super) fn log_unfinished_auth(&self, incidents: &Incidents, has_left: bool) -> bool {
        match self.auth.as_ref().map(|it| &it.stage) {
            Some(AuthStage::Failed) => {}
            _ if self.state.pending().is_none() => return false,
            // A host that has authenticated may well open a queue and then find that it needs none.
            _ if has_left && self.has_authenticated_admin_queue() => {}
            None if self.ends.port.tls => self.log_refusal(
                incidents,
                "its listener requires TLS, and it has begun in plain text. Give it a TLS key, or \
                 its DH-HMAC-CHAP key and --concat",
            ),
            None => self
                .log_refusal(incidents, "it must authenticate, and has not tried. Give it its key"),
            Some(_) => self.log_refusal(incidents, "it has not finished authenticating"),
        }
        true
    }

    fn log_refusal(&self, incidents: &Incidents, reason: &str) {
        let Some((subsystem, controller)) = self.state.association() else { return };
        let (host, name, peer) = (&controller.host.nqn, &controller.host.name, self.ends.peer);
        incidents.count(Incident::FailedAuthentication);
        tracing::warn!(%host, %peer, %subsystem, reason, "refused {name} at {peer}: {reason}");
    }
}
