//! One command, from its SQE to its CQE.
//!
//! In order: `receive` parses it, `admit` gives it its turn and its memory, the connection
//! fetches its data, `execute` runs it, `submit` takes each disk operation through the gate, and
//! `complete` ends it. Every CQE, also that of an early refusal, leaves through `respond`.

use std::rc::Rc;

use farblock_fabric::io::Io;
use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_fabric::{Buf, ConnectionError, Size};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ConnectData, FabricsType};
use farblock_nvme::log::ErrorEntry;
use farblock_nvme::nvm::{BlockRange, IoOpcode};
use farblock_nvme::{Command, CommandFlags, Completion, Direction, Nsid, Qid, SglKind, Status};

use super::connect::QueueState;
use super::request::{
    Checked, Coordination, FirstFused, ReceivedCommand, Request, Stage, Task, describe,
};
use super::reservation::ReservationChange;
use super::worker_context::WorkerContext;
use super::{Queue, QueueError};
use crate::admission::{Admitted, Flow, Needs, PacedCommand};
use crate::commands::fabrics::auth;
use crate::commands::nvm::{Buffers, NvmCommand, NvmStep, reservation};
use crate::commands::{QueueParams, Response};
use crate::ids::RequestId;
use crate::subsystem::NamespaceRef;
use crate::subsystem::controller::{Controller, KEEP_ALIVE_STEP};

/// The most requests of one queue that have timed out and are still at a stalled drive.
const MAX_OVERDUE: usize = 1 << 14;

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
            return Err(QueueError::Overflow(depth, describe(&command)));
        } else if self.overdue > MAX_OVERDUE {
            return Err(QueueError::TooManyOverdue(describe(&command)));
        }
        if let Some(context) = self.state.context_mut()
            && cx.now >= context.keep_alive_reset_at
        {
            if !context.controller.reset_keep_alive(cx.now) {
                context.subsystem.controllers.expire_controllers(cx.now);
                return Err(ConnectionError::Closed.into());
            }
            context.keep_alive_reset_at = cx.now + KEEP_ALIVE_STEP;
        }
        let checked =
            data.and_then(|data| Ok((self.parse(&command).map_err(Status::permanent)?, data)));
        if command.sgl.length() as usize > MAX_TRANSFER_BYTES
            && let Err(status) = checked
        {
            let (bytes, mdts) = (command.sgl.length(), Size(MAX_TRANSFER_BYTES as u64));
            let reason = format!("has sent a command for {bytes} bytes, and the limit is {mdts}");
            self.log_failed_command(&command, status, &reason);
        }
        let checked = checked.map(|(task, data)| {
            let (data, spilled) = match data.map(|data| cx.admission.keep(&cx.io, data)) {
                Some(Err(copy)) => (None, Some(copy)),
                kept => (kept.and_then(Result::ok), None),
            };
            (task, ReceivedCommand { command, is_filled: data.is_some(), data, spilled })
        });
        // The commands of a fused pair must come in consecutive capsules.
        let fuse = command.flags.fuse();
        if let Some(first) = self.first_fused.take() {
            if fuse == CommandFlags::SECOND {
                self.enter_fused(cx, *first, command, checked);
                return Ok(());
            }
            self.respond(cx, &first.command, Response::refusal(Status::FUSED_PARTNER_MISSING));
        }
        let is_io = || matches!(self.state, QueueState::Io(_));
        match fuse {
            0 => match checked {
                Ok((task, received)) => self.enter(cx, task, received, None),
                Err(status) => self.respond(cx, &command, status.into()),
            },
            CommandFlags::FIRST if is_io() => {
                self.first_fused = Some(FirstFused { command, checked, since: cx.now }.into())
            }
            CommandFlags::SECOND if is_io() => {
                self.respond(cx, &command, Response::refusal(Status::FUSED_PARTNER_MISSING))
            }
            _ => self.respond(cx, &command, Response::refusal(Status::INVALID_FIELD)),
        }
        Ok(())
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
                Ok(Task::Reservation(ReservationChange::new(namespace()?, None)))
            }
            _ => NvmCommand::parse(command, &context.subsystem, &context.controller).map(Task::Nvm),
        }
    }

    /// Makes one request of a fused Compare and its Write, before any data moves.
    fn enter_fused(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        first: FirstFused,
        command: Command,
        checked: Checked,
    ) {
        let statuses = match (first.checked, checked) {
            (Ok((Task::Nvm(compare), first)), Ok((Task::Nvm(write), second))) => {
                match compare.fuse(write) {
                    Ok(nvm) => return self.enter(cx, Task::Nvm(nvm), first, Some(second)),
                    Err(status) => [status.permanent(); 2],
                }
            }
            (Ok(_), Ok(_)) => [Status::INVALID_FIELD.permanent(); 2],
            (Err(status), _) => [status, aborted_by(status)],
            (_, Err(status)) => [aborted_by(status), status],
        };
        self.respond(cx, &first.command, statuses[0].into());
        self.respond(cx, &command, statuses[1].into());
    }

    /// Makes a request of a parsed command, and admits it or makes it wait.
    fn enter(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        task: Task,
        received: ReceivedCommand,
        second: Option<ReceivedCommand>,
    ) {
        let with_second = |it| Box::new(Coordination { second: Some(it), ..Default::default() });
        let tag = self.requests.insert(Request {
            command: received.command,
            task,
            stage: Stage::AwaitingAdmission,
            buffers: Buffers { input: received.data, output: None },
            spilled: received.spilled,
            arrived: cx.now,
            since: cx.now,
            slots: None,
            coordination: second.map(with_second),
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
        let flow = self.flow(cx, tag);
        if flow.first().is_some() || !self.try_admit(cx, tag, sizes, &flow) {
            let (id, request) = (self.id(tag), &mut self.requests[tag.into()]);
            cx.admission.enqueue(&self.accounts, &flow, id, request.all_spilled());
        }
    }

    /// Starts a request whose turn has come. False if it must go on waiting.
    pub(crate) fn admit(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) -> bool {
        let flow = self.flow(cx, tag);
        let sizes = self.requests[tag.into()].missing_buffers();
        self.try_admit(cx, tag, sizes, &flow)
    }

    fn flow(&self, cx: &mut WorkerContext<impl Io>, tag: u16) -> Rc<Flow> {
        let request = &self.requests[tag.into()];
        let index = request.task.nvm_namespace().map(|namespace| namespace.index);
        cx.admission.flow(&self.accounts, request.purpose(), index)
    }

    fn try_admit(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        sizes: [usize; 3],
        flow: &Flow,
    ) -> bool {
        let has_lost_data = self.requests[tag.into()].all_spilled().any(|it| it.data().is_none());
        let request = &self.requests[tag.into()];
        let mut needs = Needs { sizes, drive_is_idle: true, has_lost_data, paced: None };
        if let Some(namespace) = request.task.nvm_namespace()
            && let Some(context) = self.state.context()
        {
            let channel = &cx.channels[namespace.index];
            needs.drive_is_idle = channel.running == 0;
            needs.paced = Some(PacedCommand {
                bytes: request.length() as u64,
                host: context.tenant.key,
                caps: [
                    (&context.tenant.rate_limiter, &context.limits),
                    (&namespace.state.rate_limiter, &channel.limits),
                ],
                depth_table: &namespace.state.depth_table,
                max_depth: channel.max_depth.filter(|_| !self.has_stalled(cx.now)),
            });
        }
        let Some(admitted) = cx.admission.admit(&mut cx.io, flow, &needs, cx.now) else {
            return false;
        };
        if has_lost_data {
            let reason = "must send a command again, because there was no room for its data while \
                          it waited. Raise buffer_memory, or lower the host's queue size";
            self.log_failed_command(&request.command, Status::INTERNAL_PATH_ERROR, reason);
            self.complete(cx, tag, Status::INTERNAL_PATH_ERROR.into());
        } else {
            self.start_admitted(cx, tag, admitted);
        }
        true
    }

    /// Gives a request its buffers, and gets its data from the spill or from the host.
    #[inline]
    fn start_admitted(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16, admitted: Admitted) {
        let request = &mut self.requests[tag.into()];
        let [input, output, second] = admitted.buffers;
        request.buffers.output = output;
        request.slots = admitted.slots;
        if let Some(buffer) = second {
            request.second().expect("only a fused pair lacks a third buffer").give(buffer);
        }
        match (input, request.spilled.take()) {
            (Some(mut into), Some(copy)) => {
                into.copy_from_slice(copy.data().expect("it has not been dropped"));
                self.fetched(cx, tag, Ok(into));
            }
            (Some(into), None) => {
                (request.stage, request.since) = (Stage::Fetching, cx.now);
                self.connection.fetch(&mut cx.io, tag, &request.command, into);
            }
            (None, _) => self.proceed(cx, tag),
        }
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
    fn proceed(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) {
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
                let keys = buffers.input.take().expect("it has been fetched");
                match reservation::parse(command, &keys, context) {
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
                let access = &cx.channels[namespace.index].access;
                context.holds.add(namespace, access, &context.controller.holds);
                Ok(Some(Status::SUCCESS.into()))
            }
            (Task::Admin, Some(_)) => self.execute_admin(cx, tag),
            (Task::Connect, None) => Ok(Some(self.connect(cx, tag))),
            (Task::Authenticate, _) => match command.direction() {
                Direction::ToTarget => self.auth_send(cx, tag).map(|()| None),
                _ => self.auth_receive(tag, cx.now).map(Some),
            },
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
        let Some(write) = request.second().map(|second| second.command) else {
            return self.respond(cx, &command, response);
        };
        // The status goes to the command that the request had reached.
        let Response { status, result, .. } = response;
        let [first, second] = match &request.task {
            Task::Nvm(nvm) if !matches!(nvm.step, NvmStep::Compare { .. }) => {
                [Status::SUCCESS, status]
            }
            _ => [status, aborted_by(status)],
        };
        self.respond(cx, &command, first.into());
        self.respond(cx, &write, Response { status: second, result, data: None });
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

fn aborted_by(status: Status) -> Status {
    Status::FUSED_PARTNER_FAILED.with_do_not_retry(status.do_not_retry())
}

/// Enters a failed command in its controller's Error Information log page, and in the debug log.
#[cold]
fn note_error(controller: &Controller, command: &Command, status: Status, queue_id: Qid) {
    let id = controller.id;
    tracing::debug!(
        "on queue {queue_id} of controller {id}, {} fails: {status}",
        describe(command)
    );
    let mut entry = ErrorEntry::default();
    (entry.queue_id, entry.command_id, entry.nsid) = (queue_id.into(), command.id, command.nsid);
    (entry.status, entry.location) = ((status.into_bits() << 1).into(), u16::MAX.into());
    if queue_id != Qid::ADMIN {
        entry.block = command.arguments::<BlockRange>().start;
    }
    controller.note_error(entry);
}
