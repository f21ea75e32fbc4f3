//! An NVMe queue pair, which is one connection. One worker owns it, and all else in this folder.
//!
//! A queue is accepted, bound to a controller in `connect`, watched for timeouts, and closed. It is
//! dropped once its last disk operation has completed. `lifecycle` follows one command through it.

mod admin;
mod connect;
mod disk;
mod lifecycle;
mod request;
mod reservation;
pub(crate) mod worker_context;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use farblock_fabric::io::{Incoming, Io};
use farblock_fabric::target::{Connection, TargetEvent};
use farblock_fabric::{ConnectionError, Endpoint, Timestamp};
use farblock_nvme::{Command, Qid, Status};
use slab::Slab;

use self::connect::QueueState;
use self::request::{FirstFused, Request, Stage, Task, describe};
use self::worker_context::WorkerContext;
use crate::admission::QueueAccounts;
use crate::commands::fabrics::auth::AuthSession;
use crate::commands::nvm::NvmStep;
use crate::commands::{QueueContext, Response};
use crate::ids::QueueHandle;
use crate::listen::limits::ConnectionPermit;
use crate::subsystem::ana::Port;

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
    requests: Slab<Request>,
    /// How many of `requests` have timed out and been completed, but are still at a drive.
    overdue: usize,
    first_fused: Option<Box<FirstFused>>,
    /// The head of the submission queue (SQHD).
    sq_head: u16,
    /// The connection's progress through its transfers at the last tick, and when that last
    /// changed.
    stall: Option<(u64, Timestamp)>,
    phase: Phase,
    /// The queue is on its worker's list of queues to poll and flush.
    pub listed: bool,
}

struct Endpoints {
    local: Endpoint,
    port: Arc<Port>,
    peer: Endpoint,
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
        permit: ConnectionPermit,
        handle: QueueHandle,
    ) -> io::Result<Self> {
        Ok(Self {
            ends: Endpoints {
                local: incoming.local,
                port: cx.config.port(incoming.local).ok_or(io::ErrorKind::AddrNotAvailable)?,
                peer: incoming.peer,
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
            requests: Slab::new(),
            sq_head: 0,
            stall: None,
            phase: Phase::Open,
            listed: false,
        })
    }

    fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining)
    }

    /// Whether the connection has closed and no disk operation is left.
    pub(crate) fn is_gone(&self) -> bool {
        self.phase == Phase::Closed && self.requests.is_empty()
    }

    pub(crate) fn has_request(&self, tag: u16) -> bool {
        self.requests.contains(tag.into())
    }

    pub(crate) fn handle_events(&mut self, cx: &mut WorkerContext<impl Io>) {
        while let Some(event) = cx.events.pop_front() {
            self.refresh(cx);
            match event {
                TargetEvent::Closed => self.phase = Phase::Closed,
                TargetEvent::Command(command, data) if self.phase == Phase::Open => {
                    if let Err(error) = self.receive(cx, command, data) {
                        self.fail(cx, &error);
                    }
                }
                TargetEvent::Data(tag, data) if self.is_open() => self.fetched(cx, tag, data),
                TargetEvent::Failed(error) => self.fail(cx, &error.into()),
                TargetEvent::Command(..) | TargetEvent::Data(..) => {}
            }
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
            true => self.state.reconfigure(&cx.config, &self.permit, self.auth.as_deref()),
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

    pub(crate) fn fail(&mut self, cx: &mut WorkerContext<impl Io>, error: &QueueError) {
        let has_left = matches!(error, QueueError::Connection(ConnectionError::Closed));
        if self.is_open() && !self.log_unfinished_auth(has_left) && !has_left {
            self.log_close(error);
        }
        self.close(cx);
    }

    fn log_close(&self, reason: &dyn Display) {
        let peer = self.ends.peer;
        let Some(QueueContext { subsystem, controller, params, .. }) = self.state.context() else {
            return tracing::warn!(%peer, %reason, "closing a connection from {peer}: {reason}");
        };
        let (host, subsystem) = (&controller.host.nqn, &subsystem.nqn);
        let (controller, queue) = (controller.id.0, params.queue_id.0);
        tracing::warn!(
            %host, %peer, %subsystem, controller, queue, %reason,
            "closing a connection from {peer} ({host}, queue {queue} of controller {controller}): \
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
        let command = describe(command);
        tracing::warn!(
            %host, %peer, %subsystem, controller = controller.id.0, queue, %command, %status,
            "{host} at {peer} {reason}. On queue {queue}, {command} fails: {status}"
        );
    }

    /// Breaks the connection and drops every request that has not reached the disk.
    pub(crate) fn close(&mut self, cx: &mut WorkerContext<impl Io>) {
        if !self.is_open() {
            return;
        }
        self.phase = Phase::Closing;
        self.requests.retain(|_, request| request.stage == Stage::OnDisk);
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
                let (host, subsystem, controller) =
                    (&controller.host.nqn, &subsystem.nqn, controller.id.0);
                tracing::info!(
                    %host, %subsystem, controller,
                    "controller {controller} of {host} has left {subsystem}"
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

/// Once a queue's transfers have stood still for this long, its commands no longer count towards
/// `max_depth`. Otherwise a dead path would use up the depth that its host needs on its other
/// paths.
const STALL_RELEASES_DEPTH: Duration = Duration::from_millis(500);

// What a queue does when its host or a drive takes too long.
impl Queue {
    /// Checks the queue's deadlines, and reports asynchronous events.
    pub(crate) fn tick(&mut self, cx: &mut WorkerContext<impl Io>) {
        if !self.is_open() {
            return;
        }
        if let Err(error) = self.check_host(cx) {
            return self.fail(cx, &error);
        } else if self.has_failed_auth(cx.now) {
            return self.close(cx);
        }
        let is_late = |first: &mut Box<FirstFused>| cx.now > first.since + cx.shared.timeouts.drive;
        if let Some(first) = self.first_fused.take_if(is_late) {
            self.respond(cx, &first.command, Response::refusal(Status::FUSED_PARTNER_MISSING));
        }
        if !self.requests.is_empty() {
            self.time_out_requests(cx);
            if self.has_stalled(cx.now) {
                self.requests.iter_mut().for_each(|(_, request)| request.slots = None);
            }
        }
        let busy = self.requests.iter().any(|(_, request)| request.stage != Stage::AwaitingEvent);
        if self.phase == Phase::Draining && !busy && self.stall.is_none() {
            // Closing the admin queue would close the controller's I/O queues too.
            let holds_others = self.state.context().is_some_and(|context| {
                context.is_admin()
                    && context.subsystem.controllers.io_queues(&context.controller) > 0
            });
            if !holds_others {
                return self.close(cx);
            }
        }
        if let Some(context) = self.state.context().filter(|context| context.is_admin()) {
            if context.controller.expiry() <= cx.now {
                context.subsystem.controllers.expire_controllers(cx.now);
            }
            self.complete_async_events(cx);
        }
    }

    /// Since when the host has made no progress with a transfer that is under way.
    pub(crate) fn stalled_since(&self) -> Option<Timestamp> {
        self.stall.filter(|_| self.is_open()).map(|(_, since)| since)
    }

    fn has_stalled(&self, now: Timestamp) -> bool {
        self.stalled_since().is_some_and(|since| now > since + STALL_RELEASES_DEPTH)
    }

    fn check_host(&mut self, cx: &WorkerContext<impl Io>) -> Result<(), QueueError> {
        let timeout = cx.shared.timeouts.host;
        let is_late = |since: Timestamp| cx.now > since + timeout;
        let progress = self.connection.progress(&cx.io);
        self.stall =
            progress.map(|at| self.stall.filter(|stall| stall.0 == at).unwrap_or((at, cx.now)));
        let mut fetching = self.requests.iter().filter(|(_, it)| it.stage == Stage::Fetching);
        if self.state.context().is_none() && is_late(self.ends.opened) {
            Err(QueueError::ConnectTimeout(timeout))
        } else if let Some((_, request)) = fetching.find(|(_, it)| is_late(it.since)) {
            Err(QueueError::DataTimeout(timeout, describe(&request.command)))
        } else if self.stall.is_some_and(|(_, since)| is_late(since)) {
            Err(QueueError::Stalled(timeout))
        } else {
            Ok(())
        }
    }

    /// Fails the commands that have waited too long, and those that wait for a stalled drive. A
    /// path error makes the host send them again, perhaps elsewhere, and frees their slots in its
    /// queue meanwhile.
    ///
    /// The worker must then take the failed requests off its waiting lists, before their tags are
    /// used again.
    fn time_out_requests(&mut self, cx: &mut WorkerContext<impl Io>) {
        let timeout = cx.shared.timeouts.drive;
        for tag in 0..self.requests.capacity() as u16 {
            let Some(request) = self.requests.get_mut(tag.into()) else { continue };
            let namespace = request.task.access_check().map(|check| check.namespace);
            let is_late = cx.now > request.arrived + timeout;
            let is_stalled = namespace.is_some_and(|it| cx.channels[it.index].stalled > 0);
            // A reservation change or a fused Write must not be sent again if it may have been
            // carried out.
            let may_have_run = match &request.task {
                Task::Reservation(change) => change.has_begun(),
                Task::Nvm(nvm) if request.command.flags.fuse() != 0 => {
                    nvm.step == NvmStep::Write && request.stage == Stage::OnDisk
                }
                _ => false,
            };
            let status = match may_have_run {
                true => Status::INTERRUPTED.permanent(),
                false => Status::INTERNAL_PATH_ERROR,
            };
            let must_fail = is_late || is_stalled && matches!(request.task, Task::Nvm(_));
            match (request.stage, namespace) {
                (Stage::AwaitingAdmission | Stage::AtGate, _) if must_fail => {
                    self.complete(cx, tag, status.into());
                }
                (Stage::OnDisk, Some(namespace)) if is_late => {
                    // A command can be late without any one of its operations being slow.
                    let stalls = cx.now > request.since + timeout
                        && !request.coordination.as_ref().is_some_and(|it| it.is_stalled);
                    if stalls && !is_stalled {
                        tracing::error!(
                            "{} has not finished an operation in {} s, so hosts are told to try \
                             again until it does. Check the drive, and the kernel's log",
                            namespace.export.label,
                            timeout.as_secs_f64()
                        );
                    }
                    cx.channels[namespace.index].stalled += usize::from(stalls);
                    request.lock_running_write();
                    let coordination = request.coordination.get_or_insert_default();
                    coordination.is_stalled |= stalls;
                    if !mem::replace(&mut coordination.is_overdue, true) {
                        self.overdue += 1;
                        self.send_response(cx, tag, status.into());
                    }
                }
                _ => {}
            }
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
