//! One command, from its SQE to its CQE.
//!
//! In order: `receive` parses it, `admit` gives it its turn and its memory, the connection
//! fetches its data, `proceed` runs it, `submit` takes each disk operation through the gate, and
//! `complete` ends it. Every CQE leaves through `respond`.
//!
//! The steps of a Read or a Write are inlined into one another, so that the compiler drops the
//! branches that only other commands take. The code that they run is the same as those commands'.

use farblock_fabric::io::Io;
use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_fabric::{Buf, ConnectionError, Size, Timestamp};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ConnectData, FabricsType};
use farblock_nvme::log::ErrorEntry;
use farblock_nvme::nvm::{BlockRange, IoOpcode};
use farblock_nvme::{Command, CommandFlags, Completion, Direction, Nsid, Qid, Status};

use super::connect::QueueState;
use super::request::{FusedWrite, Next, Request, Stage, Task, describe};
use super::reservation::ReservationChange;
use super::worker_context::WorkerContext;
use super::{Queue, QueueError};
use crate::admission::{Admitted, Flow, Needs, PacedCommand};
use crate::commands::fabrics::auth;
use crate::commands::nvm::parse::Blocks;
use crate::commands::nvm::{NvmCommand, NvmStep, reservation};
use crate::commands::{QueueParams, Response};
use crate::ids::RequestId;
use crate::namespace::AccessType;
use crate::subsystem::controller::{Controller, KEEP_ALIVE_STEP};

/// The most requests of one queue that have timed out and are still at a stalled drive.
const MAX_OVERDUE: usize = 1 << 14;

impl Queue {
    #[inline]
    pub(super) fn id(&self, tag: u16) -> RequestId {
        RequestId { conn_id: self.handle.conn_id, tag }
    }

    /// Makes a request of a command, parses it, and sends it on its way.
    #[inline(never)]
    pub(super) fn receive(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        command: &Command,
        data: Result<Option<Buf>, Status>,
    ) {
        let context = self.state.context();
        let depth = context.map_or(ADMIN_QUEUE_DEPTH, |it| it.params.depth);
        if self.requests.len() - self.overdue >= depth.into() {
            return self.fail(cx, &QueueError::Overflow(depth, describe(command)));
        } else if self.overdue > MAX_OVERDUE {
            return self.fail(cx, &QueueError::TooManyOverdue(describe(command)));
        } else if context.is_some_and(|it| cx.now >= it.keep_alive_reset_at)
            && !self.reset_keep_alive(cx.now)
        {
            return self.fail(cx, &ConnectionError::Closed.into());
        }
        let request = self.requests.open(command, cx.now);
        let is_fused = self.first_fused.is_some() || command.flags.fuse() != 0;
        match IoOpcode(command.opcode) {
            IoOpcode::READ if !is_fused => {
                self.receive_transfer(
                    cx,
                    request,
                    command,
                    data,
                    (NvmStep::Read, AccessType::Read),
                );
            }
            IoOpcode::WRITE if !is_fused => {
                self.receive_transfer(
                    cx,
                    request,
                    command,
                    data,
                    (NvmStep::Write, AccessType::Write),
                );
            }
            _ => self.receive_other(cx, request, data),
        }
    }

    #[inline(always)]
    fn receive_transfer(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        mut request: Box<Request>,
        command: &Command,
        data: Result<Option<Buf>, Status>,
        (step, access_type): (NvmStep, AccessType),
    ) {
        let QueueState::Io(context) = &mut self.state else {
            return self.receive_other(cx, request, data);
        };
        let parsed = match check_data(command, data) {
            Ok(data) => Blocks::of_transfer(command, context)
                .map(|blocks| (blocks, data))
                .map_err(Status::permanent),
            Err(status) => Err(status),
        };
        match parsed {
            Ok((blocks, data)) => {
                request.keep(cx, data);
                request.set_task(Task::Nvm(blocks.command(step, access_type)));
                self.enter(cx, request);
            }
            Err(status) => {
                self.log_if_too_long(command, status);
                self.complete(cx, request, status.into());
            }
        }
    }

    /// Takes any command but an I/O queue's Read or Write that stands alone.
    #[inline(never)]
    fn receive_other(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        mut request: Box<Request>,
        data: Result<Option<Buf>, Status>,
    ) {
        let command = request.command;
        let parsed = check_data(&command, data).and_then(|data| {
            request.set_task(parse(&mut self.state, &command).map_err(Status::permanent)?);
            request.keep(cx, data);
            Ok(())
        });
        if let Err(status) = parsed {
            self.log_if_too_long(&command, status);
        }
        self.pair_or_enter(cx, request, parsed);
    }

    /// Restarts the controller's keep-alive timer. False if KATO has already run out.
    #[cold]
    fn reset_keep_alive(&mut self, now: Timestamp) -> bool {
        let context = self.state.context_mut().expect("only a bound queue has a timer");
        context.keep_alive_reset_at = now + KEEP_ALIVE_STEP;
        let is_alive = context.controller.reset_keep_alive(now);
        if !is_alive {
            context.subsystem.controllers.expire_controllers(now);
        }
        is_alive
    }

    #[cold]
    fn log_if_too_long(&self, command: &Command, status: Status) {
        let (bytes, mdts) = (command.sgl.length(), Size(MAX_TRANSFER_BYTES as u64));
        if u64::from(bytes) > mdts.0 {
            let reason = format!("has sent a command for {bytes} bytes, and the limit is {mdts}");
            self.log_failed_command(command, status, &reason);
        }
    }

    /// Admits a request that has been parsed, or makes it wait.
    #[inline(always)]
    fn enter(&mut self, cx: &mut WorkerContext<impl Io>, mut request: Box<Request>) {
        let sizes = request.missing_buffers();
        let needs_input = sizes[0] > 0;
        // The gate checks access later. Checking now spares fetching data in vain, and covers the
        // commands that never reach the gate.
        let meets_gate = matches!(&request.task, Task::Nvm(nvm) if nvm.is_transfer());
        if (needs_input || !meets_gate)
            && let Some(context) = self.state.context()
            && let Err(status) = request.check_access(context, &cx.channels)
        {
            return self.complete(cx, request, status.into());
        }
        let namespace = request.task.nvm_namespace().map(|namespace| namespace.index);
        if namespace.is_none() && sizes == [0; 3] {
            return self.proceed(cx, request);
        }
        let flow = cx.admission.flow(&self.accounts, request.purpose(), namespace);
        if !flow.has_waiting() && self.try_admit(cx, &mut request, sizes, &flow) {
            self.start_admitted(cx, request, needs_input);
        } else {
            cx.admission.enqueue(
                &self.accounts,
                &flow,
                self.id(request.tag),
                request.all_spilled(),
            );
            self.requests.park(request, Stage::AwaitingAdmission);
        }
    }

    /// [`Self::enter`], for the callers that need no copy of their own.
    #[inline(never)]
    pub(super) fn enter_any(&mut self, cx: &mut WorkerContext<impl Io>, mut request: Box<Request>) {
        let needs_input = request.missing_buffers()[0] > 0;
        request.spilled.take_if(|_| !needs_input);
        self.enter(cx, request);
    }

    /// Starts a request whose turn has come. False if it must go on waiting.
    pub(crate) fn admit(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) -> bool {
        let mut request = self.requests.take(tag);
        let namespace = request.task.nvm_namespace().map(|namespace| namespace.index);
        let flow = cx.admission.flow(&self.accounts, request.purpose(), namespace);
        let sizes = request.missing_buffers();
        if !self.try_admit(cx, &mut request, sizes, &flow) {
            self.requests.park(request, Stage::AwaitingAdmission);
            return false;
        }
        if let (Task::Nvm(nvm), Some(context)) = (&request.task, self.state.context())
            && nvm.is_transfer()
        {
            let nanos = cx.now.0.saturating_sub(request.arrived.0);
            let stats = nvm.namespace.stats_for(&context.tenant, cx.worker);
            stats.iter().for_each(|it| it.wait_nanos.add(nanos));
        }
        self.start_admitted(cx, request, sizes[0] > 0);
        true
    }

    /// Gives a request its turn and the buffers of these `sizes`, or else nothing.
    #[inline(always)]
    fn try_admit(
        &self,
        cx: &mut WorkerContext<impl Io>,
        request: &mut Request,
        sizes: [usize; 3],
        flow: &Flow,
    ) -> bool {
        let has_lost_data = request.has_lost_data();
        let mut needs = Needs { sizes, drive_is_idle: true, has_lost_data, paced: None };
        if let Some(namespace) = request.task.nvm_namespace()
            && let Some(context) = self.state.context()
        {
            let channel = &cx.channels[namespace.index];
            needs.drive_is_idle = channel.running == 0;
            needs.paced = Some(PacedCommand {
                bytes: request.length() as u64,
                tenant: &context.tenant,
                namespace: &namespace.state,
                limits: [&context.limits, &channel.limits],
                max_depth: channel.max_depth.filter(|_| !self.is_stalled),
            });
        }
        let Some(Admitted { buffers: [input, output, second], slots }) =
            cx.admission.admit(&mut cx.io, flow, needs, cx.now)
        else {
            return false;
        };
        (request.buffers.output, request.slots) = (output, slots);
        if input.is_some() {
            request.buffers.input = input;
        }
        if let Some(buffer) = second.filter(|_| !has_lost_data) {
            request.second().expect("only a fused pair lacks a third buffer").give(buffer);
        }
        true
    }

    /// Gets an admitted request's data, if it `needs_input`: from the spill, or from the host.
    #[inline(always)]
    fn start_admitted(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        mut request: Box<Request>,
        needs_input: bool,
    ) {
        if request.has_lost_data() {
            return self.refuse_for_lost_data(cx, request);
        }
        if let Some(mut into) = request.buffers.input.take_if(|_| needs_input) {
            let Some(copy) = request.spilled.take() else {
                request.since = cx.now;
                self.connection.fetch(&mut cx.io, request.tag, &request.command, into);
                return self.requests.park(request, Stage::Fetching);
            };
            into.copy_from_slice(copy.data().expect("it has not been dropped"));
            request.buffers.input = Some(into);
        }
        self.proceed(cx, request);
    }

    #[cold]
    fn refuse_for_lost_data(&mut self, cx: &mut WorkerContext<impl Io>, request: Box<Request>) {
        let reason = "must send a command again, because there was no room for its data while \
                      it waited. Raise buffer_memory, or lower the host's queue size";
        self.log_failed_command(&request.command, Status::INTERNAL_PATH_ERROR, reason);
        self.complete(cx, request, Status::INTERNAL_PATH_ERROR.into());
    }

    pub(super) fn fetched(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        data: Result<Buf, Status>,
    ) {
        let mut request = self.requests.take(tag);
        match (data, request.buffers.input.is_some(), request.second()) {
            (Err(status), ..) => return self.complete(cx, request, status.into()),
            (Ok(data), true, Some(second)) => (second.data, second.is_filled) = (Some(data), true),
            (Ok(data), ..) => request.buffers.input = Some(data),
        }
        self.proceed(cx, request);
    }

    /// Fetches the data of a fused Write if that is still missing, and otherwise runs the request.
    #[inline(always)]
    fn proceed(&mut self, cx: &mut WorkerContext<impl Io>, mut request: Box<Request>) {
        let tag = request.tag;
        request.since = cx.now;
        if let Some(FusedWrite { command, data, is_filled: false, .. }) = request.second()
            && let Some(into) = data.take()
        {
            self.connection.fetch(&mut cx.io, tag, command, into);
            return self.requests.park(request, Stage::Fetching);
        }
        let Request { task: Task::Nvm(nvm), buffers, slots, .. } = &mut *request else {
            return self.execute_other(cx, request);
        };
        if let Err(status) = nvm.begin(buffers) {
            return self.complete(cx, request, Response::refusal(status));
        } else if nvm.is_bulk {
            // A large discard can take many seconds, and must not block its host's reads.
            *slots = None;
        }
        self.submit(cx, request);
    }

    /// Runs a command that works on no blocks.
    #[inline(never)]
    fn execute_other(&mut self, cx: &mut WorkerContext<impl Io>, mut request: Box<Request>) {
        let Request { task, buffers, command, .. } = &mut *request;
        let next = match (task, self.state.context_mut()) {
            (Task::None, Some(_)) => Ok(Next::Respond(Status::SUCCESS.into())),
            (Task::Reservation(change), Some(context)) => {
                let keys = buffers.input.take().expect("it has been fetched");
                reservation::parse(command, &keys, context).map(|action| {
                    change.action = Some(action);
                    Next::Submit
                })
            }
            (Task::Report(namespace), _) if namespace.state.access().has_lapsed() => {
                Ok(Next::Respond(Status::ANA_INACCESSIBLE.into()))
            }
            (Task::Report(namespace), Some(_)) => {
                let mut into = buffers.output.take().expect("a report has at least a dword");
                reservation::report(&namespace.state.access().reservations, &mut into);
                Ok(Next::Respond(Response::success(0, Some(into))))
            }
            (Task::Hold(namespace), Some(context)) => {
                let access = &cx.channels[namespace.index].access;
                context.holds.add(namespace, access, &context.controller.holds);
                context.epoch += 1;
                Ok(Next::Respond(Status::SUCCESS.into()))
            }
            (Task::Admin, Some(_)) => self.execute_admin(cx, &mut request),
            (Task::Connect, None) => Ok(Next::Respond(self.connect(cx, &request))),
            (Task::Authenticate, _) => match command.direction() {
                Direction::ToTarget => {
                    self.auth_send(cx, &mut request).map(|()| Next::Wait(Stage::AtAuthWorker))
                }
                _ => self.auth_receive(&mut request, cx.now).map(Next::Respond),
            },
            _ => Err(Status::SEQUENCE_ERROR),
        };
        match next.unwrap_or_else(|status| Next::Respond(Response::refusal(status))) {
            Next::Respond(response) => self.complete(cx, request, response),
            Next::Submit => self.submit_any(cx, request),
            Next::Wait(stage) => self.requests.park(request, stage),
        }
    }

    /// Answers a request, and releases it.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        request: Box<Request>,
        response: Response,
    ) {
        self.finish(cx, request, response.status, response.result, response.data);
    }

    /// Takes the response in pieces, which go in registers.
    #[inline(never)]
    fn finish(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        request: Box<Request>,
        status: Status,
        result: u64,
        data: Option<Buf>,
    ) {
        self.send_response(cx, &request, Response { status, result, data });
        self.requests.release(request);
    }

    pub(super) fn complete_parked(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        response: Response,
    ) {
        let request = self.requests.take(tag);
        self.complete(cx, request, response);
    }

    /// Sends the CQE of a request, or both CQEs of a fused pair.
    #[inline(always)]
    pub(super) fn send_response(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        request: &Request,
        response: Response,
    ) {
        match request.coordination.as_ref().and_then(|it| it.second.as_ref()) {
            None => self.respond(cx, &request.command, response),
            Some(write) => self.respond_to_pair(
                cx,
                [&request.command, &write.command],
                &request.task,
                response,
            ),
        }
    }

    #[inline(always)]
    pub(super) fn respond(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        command: &Command,
        Response { status, result, data }: Response,
    ) {
        let (mut queue, mut head, mut may_omit_cqe) = (Qid::ADMIN, 0, false);
        if let Some(QueueParams { queue_id, depth, flow_control }) = self.state.params() {
            self.sq_head = if self.sq_head + 1 == depth { 0 } else { self.sq_head + 1 };
            (queue, may_omit_cqe) = (queue_id, !flow_control);
            head = if may_omit_cqe { u16::MAX } else { self.sq_head };
            if !status.is_success()
                && let Some(context) = self.state.context()
            {
                note_error(&context.controller, command, status, queue_id);
            }
        }
        let cqe = Completion::on_queue(command.id.get(), status, result, queue.0, head);
        self.connection.respond(&mut cx.io, command, cqe, data, may_omit_cqe);
    }
}

/// The checks on a command's data pointer that do not depend on its opcode.
#[inline(always)]
fn check_data(command: &Command, data: Result<Option<Buf>, Status>) -> Result<Option<Buf>, Status> {
    match data? {
        _ if command.flags.pointer_kind() != CommandFlags::SGL => {
            Err(Status::INVALID_FIELD.permanent())
        }
        Some(_) if command.direction() != Direction::ToTarget => {
            Err(Status::SGL_TYPE_INVALID.permanent())
        }
        data => Ok(data),
    }
}

fn parse(state: &mut QueueState, command: &Command) -> Result<Task, Status> {
    let length = command.sgl.length() as usize;
    let has_connected = state.params().is_some();
    let context = match (state.context_mut(), command.fabrics_type()) {
        (_, Some(FabricsType::AUTH_SEND | FabricsType::AUTH_RECEIVE)) => {
            return auth::check(command).map(|()| Task::Authenticate);
        }
        (None, _) if has_connected => return Err(Status::AUTHENTICATION_REQUIRED),
        (None, Some(FabricsType::CONNECT)) if length == size_of::<ConnectData>() => {
            return Ok(Task::Connect);
        }
        (None, Some(FabricsType::CONNECT)) => return Err(Status::SGL_LENGTH_INVALID),
        (None, _) | (_, Some(FabricsType::CONNECT)) => return Err(Status::SEQUENCE_ERROR),
        (Some(context), _) => context,
    };
    let nsid = Nsid::from(command.nsid);
    match IoOpcode(command.opcode) {
        _ if context.is_admin() && length > MAX_TRANSFER_BYTES => Err(Status::INVALID_FIELD),
        _ if context.is_admin() => Ok(Task::Admin),
        IoOpcode::RESERVATION_REPORT => {
            reservation::check_report(command)?;
            context.namespace(nsid).map(Task::Report)
        }
        IoOpcode::HOLD if length != 0 => Err(Status::SGL_LENGTH_INVALID),
        IoOpcode::HOLD => context.namespace(nsid).map(Task::Hold),
        opcode if reservation::CHANGES.contains(&opcode) => {
            reservation::parse(command, &[], context)?;
            Ok(Task::Reservation(ReservationChange::new(context.namespace(nsid)?, None)))
        }
        IoOpcode::FLUSH if nsid == Nsid::ALL && length == 0 => {
            Ok(NvmCommand::flush_all(&context.subsystem).map_or(Task::None, Task::Nvm))
        }
        _ => NvmCommand::parse(command, context).map(Task::Nvm),
    }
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
