//! One command, from its SQE to its CQE.
//!
//! In order: `receive` parses it, `admit` gives it its turn and its memory, the connection
//! fetches its data, `execute` runs it, `submit` takes each disk operation through the gate, and
//! `complete` ends it. Every CQE, also that of an early refusal, leaves through `respond`.

use farblock_fabric::io::Io;
use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_fabric::{Buf, ConnectionError, Timestamp};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ConnectData, FabricsType};
use farblock_nvme::log::ErrorEntry;
use farblock_nvme::nvm::{BlockRange, IoOpcode};
use farblock_nvme::{Command, CommandFlags, Completion, Direction, Nsid, Qid, SglKind, Status};

use super::Queue;
use super::coordination::{Coordination, ReceivedCommand};
use super::error::{CommandName, QueueError};
use super::reservation::ReservationChange;
use super::task::Task;
use super::worker_context::WorkerContext;
use crate::admission::{DepthSlots, Spilled};
use crate::commands::Response;
use crate::commands::fabrics::auth;
use crate::commands::nvm::{Buffers, NvmCommand, NvmStep, reservation};
use crate::commands::queue_context::{QueueContext, QueueParams};
use crate::handles::RequestId;
use crate::subsystem::NamespaceRef;
use crate::subsystem::controller::{Controller, KEEP_ALIVE_STEP};

/// The most requests of one queue that have timed out and are still at a stalled drive.
const MAX_OVERDUE: usize = 1 << 14;

pub(super) struct Request {
    pub command: Command,
    pub task: Task,
    pub stage: Stage,
    pub buffers: Buffers,
    /// In-capsule data that could not keep its buffer.
    pub spilled: Option<Box<Spilled>>,
    pub arrived: Timestamp,
    /// When the request entered its current stage.
    pub since: Timestamp,
    /// What an admitted NVM command holds of its namespace's `max_depth`.
    pub slots: Option<DepthSlots>,
    /// `None` for all but a few requests.
    pub coordination: Option<Box<Coordination>>,
}

/// What a request is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Memory, a cap or `max_depth`.
    AwaitingAdmission,
    /// The data that the host has been asked for, by R2T or RDMA READ.
    Fetching,
    AtGate,
    OnDisk,
    AwaitingEvent,
    AtAuthWorker,
}

impl Request {
    pub(super) fn second(&mut self) -> Option<&mut ReceivedCommand> {
        self.coordination.as_mut()?.second.as_mut()
    }
}

impl Queue {
    pub(super) fn id(&self, tag: u16) -> RequestId {
        RequestId { conn_id: self.handle.conn_id, tag }
    }

    pub(super) fn receive(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        command: Command,
        data: Result<Option<Buf>, Status>,
    ) -> Result<(), QueueError> {
        let depth = self.state.context().map_or(ADMIN_QUEUE_DEPTH, |it| it.params.depth);
        if self.requests.len() - self.overdue >= depth.into() {
            return Err(QueueError::Overflow(depth, CommandName::of(&command)));
        } else if self.overdue > MAX_OVERDUE {
            return Err(QueueError::TooManyOverdue(CommandName::of(&command)));
        }
        if let Some(QueueContext { subsystem, controller, keep_alive_reset_at, .. }) =
            self.state.context_mut()
            && cx.now >= *keep_alive_reset_at
        {
            if !controller.reset_keep_alive(cx.now) {
                subsystem.controllers.expire_controllers(cx.now);
                return Err(ConnectionError::Closed.into());
            }
            *keep_alive_reset_at = cx.now + KEEP_ALIVE_STEP;
        }
        let checked =
            data.and_then(|data| Ok((self.parse(&command).map_err(Status::permanent)?, data)));
        if command.sgl.length() as usize > MAX_TRANSFER_BYTES
            && let Err(status) = checked
        {
            self.log_long_transfer(&command, status);
        }
        let checked = checked.map(|(task, data)| {
            let (data, spilled) = match data.map(|data| cx.admission.keep(&cx.io, data)) {
                Some(Err(copy)) => (None, Some(copy)),
                kept => (kept.and_then(Result::ok), None),
            };
            (task, ReceivedCommand { command, is_filled: data.is_some(), data, spilled })
        });
        if command.flags.fuse() != 0 || self.first_fused.is_some() {
            self.receive_fused(cx, command, checked);
        } else {
            self.start_or_refuse(cx, &command, checked);
        }
        Ok(())
    }

    /// Starts or refuses a command that is not fused.
    pub(super) fn start_or_refuse(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        command: &Command,
        checked: Result<(Task, ReceivedCommand), Status>,
    ) {
        match checked {
            Ok((task, received)) => self.enter(cx, task, received, None),
            Err(status) => self.respond(cx, command, status.into()),
        }
    }

    fn parse(&self, command: &Command) -> Result<Task, Status> {
        let length = command.sgl.length() as usize;
        if command.flags.pointer_kind() != CommandFlags::SGL {
            return Err(Status::INVALID_FIELD);
        }
        if command.sgl.kind == SglKind::IN_CAPSULE
            && length > 0
            && command.direction() != Direction::ToTarget
        {
            return Err(Status::SGL_TYPE_INVALID);
        }
        let context = match (self.state.context(), command.fabrics_type()) {
            (_, Some(FabricsType::AUTH_SEND | FabricsType::AUTH_RECEIVE)) => {
                return auth::check(command).map(|()| Task::Authenticate);
            }
            (None, _) if self.state.params().is_some() => {
                return Err(Status::AUTHENTICATION_REQUIRED);
            }
            (None, Some(FabricsType::CONNECT)) if length == size_of::<ConnectData>() => {
                return Ok(Task::Connect);
            }
            (None, Some(FabricsType::CONNECT)) => return Err(Status::SGL_LENGTH_INVALID),
            (None, _) | (_, Some(FabricsType::CONNECT)) => return Err(Status::SEQUENCE_ERROR),
            (Some(context), _) => context,
        };
        let namespace = || NamespaceRef::find(&context.subsystem, Nsid::from(command.nsid));
        match IoOpcode(command.opcode) {
            _ if context.is_admin() && length > MAX_TRANSFER_BYTES => Err(Status::INVALID_FIELD),
            _ if context.is_admin() => Ok(Task::Admin),
            IoOpcode::RESERVATION_REPORT => {
                reservation::check_report(command)?;
                namespace().map(Task::Report)
            }
            IoOpcode::HOLD if length != 0 => Err(Status::SGL_LENGTH_INVALID),
            IoOpcode::HOLD => namespace().map(Task::Hold),
            opcode if reservation::CHANGES.contains(&opcode) => {
                reservation::parse(command, &[], context)?;
                namespace()
                    .map(|namespace| Task::Reservation(ReservationChange::new(namespace, None)))
            }
            _ => NvmCommand::parse(command, &context.subsystem, &context.controller).map(Task::Nvm),
        }
    }

    /// Makes a request of a parsed command, and admits it or makes it wait.
    pub(super) fn enter(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        task: Task,
        received: ReceivedCommand,
        second: Option<ReceivedCommand>,
    ) {
        let tag = self.requests.insert(Request {
            command: received.command,
            task,
            stage: Stage::AwaitingAdmission,
            buffers: Buffers { input: received.data, output: None },
            spilled: received.spilled,
            arrived: cx.now,
            since: cx.now,
            slots: None,
            coordination: second.map(Coordination::with_second),
        }) as u16;
        let request = &mut self.requests[tag.into()];
        let sizes = request.missing_buffers();
        let needs_input = sizes[0] > 0;
        request.spilled.take_if(|_| !needs_input);
        // The gate checks access later. Checking now spares fetching data in vain, and covers the
        // commands that never reach the gate.
        let meets_gate = matches!(
            request.task,
            Task::Nvm(NvmCommand { step: NvmStep::Read | NvmStep::Write, .. })
        );
        if (needs_input || !meets_gate)
            && let Err(status) = self.check_access(cx, tag)
        {
            return self.complete(cx, tag, status.into());
        }
        if sizes == [0; 3] && self.requests[tag.into()].task.nvm_namespace().is_none() {
            return self.proceed(cx, tag);
        }
        self.admit_or_enqueue(cx, tag, sizes);
    }

    pub(super) fn fetched(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        data: Result<Buf, Status>,
    ) {
        let request = &mut self.requests[tag.into()];
        match (data, request.buffers.input.is_some(), request.second()) {
            (Err(status), ..) => return self.complete(cx, tag, status.into()),
            (Ok(data), true, Some(second)) => (second.data, second.is_filled) = (Some(data), true),
            (Ok(data), ..) => request.buffers.input = Some(data),
        }
        self.proceed(cx, tag);
    }

    /// Fetches the data of a fused Write if that is still missing, and otherwise runs the request.
    pub(super) fn proceed(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) {
        let request = &mut self.requests[tag.into()];
        request.since = cx.now;
        if let Some(ReceivedCommand { command, data, is_filled: false, .. }) = request.second()
            && let Some(into) = data.take()
        {
            self.connection.fetch(&mut cx.io, tag, command, into);
            request.stage = Stage::Fetching;
        } else {
            self.execute(cx, tag);
        }
    }

    pub(super) fn execute(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) {
        let Request { task, buffers, command, slots, .. } = &mut self.requests[tag.into()];
        let outcome = match (task, self.state.context_mut()) {
            (Task::Nvm(nvm), Some(_)) => match nvm.begin(buffers) {
                Ok(()) => {
                    // A large discard can take many seconds, and must not block its host's reads.
                    slots.take_if(|_| nvm.is_bulk);
                    return self.submit(cx, tag);
                }
                Err(status) => Err(status),
            },
            (Task::Reservation(change), Some(context)) => {
                match reservation::parse(
                    command,
                    &buffers.input.take().expect("it has been fetched"),
                    context,
                ) {
                    Ok(action) => {
                        change.action = Some(action);
                        return self.submit(cx, tag);
                    }
                    Err(status) => Err(status),
                }
            }
            (Task::Report(namespace), Some(_)) => {
                let mut into = buffers.output.take().expect("a report has at least a dword");
                reservation::report(&namespace.state.access().reservations, &mut into);
                Ok(Some(Response::success(0, Some(into))))
            }
            (Task::Hold(namespace), Some(context)) => {
                context.holds.add(
                    namespace,
                    &cx.channels[namespace.index].access,
                    &context.controller.holds,
                );
                Ok(Some(Status::SUCCESS.into()))
            }
            (Task::Admin, Some(_)) => self.execute_admin(cx, tag),
            (Task::Connect, None) => Ok(Some(self.connect(cx, tag))),
            (Task::Authenticate, _) => self.authenticate(cx, tag),
            _ => Err(Status::SEQUENCE_ERROR),
        };
        if let Some(response) = outcome.unwrap_or_else(|status| Some(Response::refusal(status))) {
            self.complete(cx, tag, response);
        }
    }

    pub(super) fn complete(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        response: Response,
    ) {
        self.send_response(cx, tag, response);
        self.requests.remove(tag.into());
    }

    /// Sends the CQE of a request, or both CQEs of a fused pair.
    pub(super) fn send_response(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        response: Response,
    ) {
        let request = &mut self.requests[tag.into()];
        let command = request.command;
        match request.second().map(|second| second.command) {
            None => self.respond(cx, &command, response),
            Some(write) => self.respond_fused(cx, tag, [command, write], &response),
        }
    }

    pub(super) fn respond(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        command: &Command,
        Response { status, result, data }: Response,
    ) {
        let mut cqe = Completion::new(command.id.get(), status, result);
        let mut may_omit_cqe = false;
        if let Some(QueueParams { queue_id, depth, flow_control }) = self.state.params() {
            self.sq_head = if self.sq_head + 1 == depth { 0 } else { self.sq_head + 1 };
            may_omit_cqe = !flow_control;
            cqe.queue_id = queue_id.into();
            cqe.queue_head = if may_omit_cqe { u16::MAX } else { self.sq_head }.into();
            if !status.is_success()
                && let Some(context) = self.state.context()
            {
                note_error(&context.controller, command, status, queue_id);
            }
        }
        self.connection.respond(&mut cx.io, command, cqe, data, may_omit_cqe);
    }
}

/// Enters a failed command in its controller's Error Information log page, and in the debug log.
#[cold]
fn note_error(controller: &Controller, command: &Command, status: Status, queue_id: Qid) {
    let (name, id) = (CommandName::of(command), controller.id);
    tracing::debug!("on queue {queue_id} of controller {id}, {name} fails: {status}");
    let mut entry = ErrorEntry::default();
    (entry.queue_id, entry.command_id, entry.nsid) = (queue_id.into(), command.id, command.nsid);
    (entry.status, entry.location) = ((status.into_bits() << 1).into(), u16::MAX.into());
    if queue_id != Qid::ADMIN {
        entry.block = command.arguments::<BlockRange>().start;
    }
    controller.note_error(entry);
}
