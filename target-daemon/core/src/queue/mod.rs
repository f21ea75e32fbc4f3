//! An NVMe queue pair, which is one connection. One worker owns it, and all else in this folder.
//!
//! A queue is accepted, bound to a controller in `connect`, watched in `timeouts`, and closed. It is
//! dropped once its last disk operation has completed. `lifecycle` follows one command through it.

mod admin;
mod channel;
mod connect;
mod disk;
mod fused;
mod lifecycle;
mod request;
mod reservation;
mod table;
mod timeouts;
pub(crate) mod worker_context;

use std::fmt::Display;
use std::io;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::io::{Incoming, Io};
use farblock_fabric::target::{Connection, TargetEvent};
use farblock_fabric::{Buf, ConnectionError, Endpoint, Timestamp};
use farblock_nvme::{Command, Qid, Status};

use self::connect::QueueState;
use self::fused::FirstFused;
use self::request::{Stage, describe};
use self::table::RequestTable;
use self::worker_context::WorkerContext;
use crate::admission::QueueAccounts;
use crate::commands::QueueContext;
use crate::commands::fabrics::auth::AuthSession;
use crate::ids::{Host, QueueHandle};
use crate::listen::limits::ConnectionPermit;
use crate::stats::Incident;
use crate::subsystem::ana::Port;
use crate::subsystem::keys::TlsPeer;

pub(crate) struct Queue {
    pub connection: Connection,
    pub handle: QueueHandle,
    ends: Endpoints,
    state: QueueState,
    /// The exchange that is in progress, whether the queue's first or a later one.
    auth: Option<Box<AuthSession>>,
    /// The epoch of the configuration that the queue last saw.
    epoch: u64,
    /// Counts the connection against its address, and against its host once that has been let in.
    permit: ConnectionPermit,
    pub accounts: QueueAccounts,
    /// The commands in progress, by tag.
    requests: RequestTable,
    /// How many of `requests` have timed out and been completed, but are still at a drive.
    overdue: usize,
    first_fused: Option<FirstFused>,
    /// The head of the submission queue (SQHD).
    sq_head: u16,
    /// The connection's progress through its transfers at the last tick, and when that last
    /// changed.
    stall: Option<(u64, Timestamp)>,
    /// That was so long before the last tick that its commands do not count towards `max_depth`.
    is_stalled: bool,
    phase: Phase,
    /// The queue is on its worker's list of queues to poll and flush.
    pub listed: bool,
}

struct Endpoints {
    local: Endpoint,
    port: Arc<Port>,
    peer: Endpoint,
    /// `None` in plain text.
    tls: Option<Arc<TlsPeer>>,
    opened: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Open,
    /// The target is stopping. The queue finishes its requests and ignores new ones, which the host
    /// will send again elsewhere.
    Draining,
    Closing,
    Closed,
}

impl Queue {
    pub(crate) fn accept<I: Io>(
        cx: &mut WorkerContext<I>,
        incoming: Incoming<I>,
        mut permit: ConnectionPermit,
        handle: QueueHandle,
    ) -> io::Result<Self> {
        Ok(Self {
            ends: Endpoints {
                local: incoming.local,
                port: cx.config.port(incoming.local).ok_or(io::ErrorKind::AddrNotAvailable)?,
                peer: incoming.peer,
                tls: permit.tls.take(),
                opened: cx.now,
            },
            connection: Connection::accept(&mut cx.io, incoming, handle.conn_id)?,
            handle,
            state: QueueState::New,
            auth: None,
            epoch: cx.config.epoch,
            accounts: cx.admission.open_accounts(&permit.peer),
            permit,
            overdue: 0,
            first_fused: None,
            requests: RequestTable::default(),
            sq_head: 0,
            stall: None,
            is_stalled: false,
            phase: Phase::Open,
            listed: false,
        })
    }

    #[inline]
    fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining)
    }

    /// Whether the connection has closed and no disk operation is left.
    #[inline]
    pub(crate) fn is_gone(&self) -> bool {
        self.phase == Phase::Closed && self.requests.is_empty()
    }

    pub(crate) fn has_request(&self, tag: u16) -> bool {
        self.requests.get(tag).is_some()
    }

    /// Handles what the connection has left in `cx.events`.
    #[inline]
    pub(crate) fn handle_events(&mut self, cx: &mut WorkerContext<impl Io>) {
        if !cx.events.is_empty() {
            self.handle_each_event(cx);
        }
    }

    #[inline(never)]
    fn handle_each_event(&mut self, cx: &mut WorkerContext<impl Io>) {
        while let Some(event) = cx.events.pop_front() {
            self.handle_event(cx, event);
        }
    }

    /// Takes a command that has arrived, unless the queue is closing or draining.
    #[inline(always)]
    pub(crate) fn handle_command(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        command: &Command,
        data: Result<Option<Buf>, Status>,
    ) {
        self.refresh(cx);
        if self.phase == Phase::Open {
            self.receive(cx, command, data);
        }
    }

    fn handle_event(&mut self, cx: &mut WorkerContext<impl Io>, event: TargetEvent) {
        match event {
            TargetEvent::Command(ref command, data) => self.handle_command(cx, command, data),
            TargetEvent::Data(tag, data) => {
                self.refresh(cx);
                if self.is_open() {
                    self.fetched(cx, tag, data);
                }
            }
            TargetEvent::Closed => self.phase = Phase::Closed,
            TargetEvent::Failed(error) => self.fail(cx, &error.into()),
        }
    }

    /// Takes up the newest configuration, and closes the queue if that no longer allows it.
    ///
    /// This runs before every command. So a host that has heard of a namespace from one worker
    /// finds it on all.
    #[inline]
    pub(crate) fn refresh(&mut self, cx: &mut WorkerContext<impl Io>) {
        if self.epoch != cx.shared.epoch()
            || self.state.context().is_some_and(QueueContext::is_behind)
        {
            self.reconfigure(cx);
        }
    }

    #[cold]
    fn reconfigure(&mut self, cx: &mut WorkerContext<impl Io>) {
        cx.refresh();
        self.epoch = cx.config.epoch;
        let outcome = match cx.config.ana_states(&self.ends.port).is_some() {
            true => {
                self.state.reconfigure(&cx.config, &self.ends, &self.permit, self.auth.as_deref())
            }
            false => Err("its listener has been removed"),
        };
        let Err(reason) = outcome else { return };
        if let Some(context) = self.state.context_mut() {
            context.is_revoked = true;
        }
        if self.is_open() && self.state.params().is_some_and(|it| it.queue_id == Qid::ADMIN) {
            self.log_close(&reason);
        }
        self.close(cx);
    }

    #[cold]
    pub(crate) fn fail(&mut self, cx: &mut WorkerContext<impl Io>, error: &QueueError) {
        let has_left = matches!(error, QueueError::Connection(ConnectionError::Closed));
        let lacks_memory = matches!(
            error,
            QueueError::Connection(ConnectionError::Io(it)) if it.kind() == ErrorKind::OutOfMemory
        );
        if !self.is_open() || self.log_unfinished_auth(&cx.shared.incidents, has_left) {
        } else if lacks_memory && self.state.params().is_none() {
            let peer = self.ends.peer;
            cx.shared.incidents.count(Incident::Refusal);
            tracing::warn!(%peer, reason = %error, "refused a connection from {peer}: {error}");
        } else if !has_left {
            self.log_close(error);
        }
        self.close(cx);
    }

    fn log_close(&self, reason: &dyn Display) {
        let peer = self.ends.peer;
        let Some(QueueContext { subsystem, controller, params, .. }) = self.state.context() else {
            return tracing::warn!(%peer, %reason, "closing a connection from {peer}: {reason}");
        };
        let (host, name, subsystem) = (&controller.host.nqn, &controller.host.name, &subsystem.nqn);
        let (controller, queue) = (controller.id.0, params.queue_id.0);
        tracing::warn!(
            %host, %peer, %subsystem, controller, queue, %reason,
            "closing a connection from {peer} ({name}, queue {queue} of controller {controller}): \
             {reason}"
        );
    }

    /// Warns of a command that fails with `status` for a reason that the operator can remove.
    #[cold]
    fn log_failed_command(&self, command: &Command, status: Status, reason: &str) {
        let (Some((subsystem, controller)), Some(params)) =
            (self.state.association(), self.state.params())
        else {
            return;
        };
        let (host, peer, queue) = (&controller.host.nqn, self.ends.peer, params.queue_id.0);
        let (name, command) = (&controller.host.name, describe(command));
        tracing::warn!(
            %host, %peer, %subsystem, controller = controller.id.0, queue, %command, %status,
            "{name} at {peer} {reason}. On queue {queue}, {command} fails: {status}"
        );
    }

    /// Breaks the connection and drops every request that has not reached the disk.
    pub(crate) fn close(&mut self, cx: &mut WorkerContext<impl Io>) {
        if !self.is_open() {
            return;
        }
        self.phase = Phase::Closing;
        self.requests.retain(|request| request.stage == Stage::OnDisk);
        (self.first_fused, self.auth) = (None, None);
        self.state.take_pending().inspect(|it| it.withdraw(cx.now));
        cx.forget(|id| id.conn_id == self.handle.conn_id);
        // The gate must know of the running writes before the host sees the close and sends them
        // again.
        let orphans = self.orphan_writes();
        if let Some(QueueContext { subsystem, controller, params, .. }) = self.state.context() {
            let queue = (params.queue_id, self.handle);
            subsystem.controllers.leave(controller, queue, Some(orphans), cx.now);
            if params.queue_id == Qid::ADMIN && !subsystem.nqn.is_discovery() {
                let Host { nqn: host, name, .. } = &*controller.host;
                let (subsystem, controller) = (&subsystem.nqn, controller.id.0);
                tracing::info!(
                    %host, %subsystem, controller,
                    "controller {controller} of {name} has left {subsystem}"
                );
            }
        }
        self.connection.close(&mut cx.io, &mut cx.events);
    }

    pub(crate) fn drain(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Draining;
        }
    }
}

/// Why a queue is closed, in words for the log. The log line adds the host, controller and queue.
#[derive(Debug, thiserror::Error)]
pub(crate) enum QueueError {
    #[error(transparent)]
    Connection(#[from] ConnectionError),
    #[error(
        "the peer broke the protocol: it sent more commands than its queue holds, which is {0}. \
         The last was {1}"
    )]
    Overflow(u16, String),
    #[error("too many of its commands are at stalled drives. The last was {0}")]
    TooManyOverdue(String),
    #[error("it did not connect to a subsystem within {} s", .0.as_secs_f64())]
    ConnectTimeout(Duration),
    #[error("it did not deliver a command's data within {} s. That was {}", .0.as_secs_f64(), .1)]
    DataTimeout(Duration, String),
    #[error("it stalled for {} s in the middle of a transfer", .0.as_secs_f64())]
    Stalled(Duration),
    #[error("it stalled for {} s while others waited for buffers", .0.as_secs_f64())]
    StalledUnderPressure(Duration),
}
