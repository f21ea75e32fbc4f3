//! One command, from its SQE to its CQE.
//!
//! In order: `receive` parses it, `admit` reserves all of its memory at once, the connection
//! fetches its data, `execute` runs it, `submit` takes each disk operation through the gate, and
//! `complete` ends it. Every CQE, also that of an early refusal, leaves through `respond`.

use std::rc::Rc;

use farblock_fabric::io::Io;
use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_fabric::{Buf, ConnectionError, Purpose, Timestamp};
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
use crate::admission::Share;
use crate::aside::SetAside;
use crate::commands::Response;
use crate::commands::fabrics::auth;
use crate::commands::nvm::{Buffers, NvmCommand, NvmStep, reservation};
use crate::commands::queue_context::{QueueContext, QueueParams};
use crate::handles::RequestId;
use crate::pacing::Ticket;
use crate::subsystem::NamespaceRef;
use crate::subsystem::controller::{Controller, KEEP_ALIVE_STEP};

/// Up to this size, the data of a command that moves no blocks does not wait behind I/O for memory.
const SMALL_BYTES: usize = 16 << 10;

/// The most requests of one queue that have timed out and are still at a stalled drive.
const MAX_OVERDUE: usize = 1 << 14;

pub(super) struct Request {
    pub command: Command,
    pub task: Task,
    pub stage: Stage,
    pub buffers: Buffers,
    /// In-capsule data that could not keep its buffer.
    set_aside: Option<Box<SetAside>>,
    pub arrived: Timestamp,
    /// When the request entered its current stage.
    pub since: Timestamp,
    /// An NVM command has a ticket from when it is admitted.
    ticket: Option<Ticket>,
    /// `None` for all but a few requests.
    pub coordination: Option<Box<Coordination>>,
}

/// What a request is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    AwaitingMemory,
    /// The data that the host has been asked for, by R2T or RDMA READ.
    Fetching,
    AtGate,
    OnDisk,
    AwaitingEvent,
    AtAuthWorker,
}

impl Request {
    fn length(&self) -> usize {
        self.command.sgl.length() as usize
    }

    pub(super) fn second(&mut self) -> Option<&mut ReceivedCommand> {
        self.coordination.as_mut()?.second.as_mut()
    }

    /// The in-capsule data that has been set aside, for both commands of a fused pair.
    fn copies(&mut self) -> impl Iterator<Item = &mut SetAside> {
        let second = self.coordination.as_mut().and_then(|it| it.second.as_mut());
        let second = second.and_then(|half| half.set_aside.as_deref_mut());
        self.set_aside.as_deref_mut().into_iter().chain(second)
    }

    /// The sizes of the buffers that the request lacks: for the host's data, for the target's, and
    /// for the data of a fused Write.
    #[inline]
    fn lacks(&mut self) -> [usize; 3] {
        let (length, direction) = (self.length(), self.command.direction());
        let (takes, gives) = match &self.task {
            Task::Connect | Task::Reservation(_) => (true, 0),
            Task::Authenticate if direction == Direction::ToTarget => (true, 0),
            Task::Authenticate | Task::Admin | Task::Report(_) => {
                (false, if direction == Direction::ToHost { length } else { 0 })
            }
            Task::Hold(_) => (false, 0),
            Task::Nvm(nvm) => (direction == Direction::ToTarget, nvm.output_bytes()),
        };
        let second = self.second().is_some_and(|second| second.data.is_none());
        [
            usize::from(takes && self.buffers.input.is_none()) * length,
            gives,
            usize::from(second) * length,
        ]
    }

    fn purpose(&self) -> Purpose {
        let small = !matches!(self.task, Task::Nvm(_)) && self.length() <= SMALL_BYTES;
        if small { Purpose::Capsule } else { Purpose::Transfer }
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
            let (data, set_aside) =
                match data.map(|it| cx.admission.keep(it, cx.io.capacity(Purpose::Capsule))) {
                    Some(Err(copy)) => (None, Some(copy)),
                    kept => (kept.and_then(Result::ok), None),
                };
            (task, ReceivedCommand { command, is_filled: data.is_some(), data, set_aside })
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
            Ok((task, half)) => self.enter(cx, task, half, None),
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

    /// Makes a request of a parsed command, and admits it or makes it wait for memory.
    pub(super) fn enter(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        task: Task,
        half: ReceivedCommand,
        second: Option<ReceivedCommand>,
    ) {
        let tag = self.requests.insert(Request {
            command: half.command,
            task,
            stage: Stage::AwaitingMemory,
            buffers: Buffers { input: half.data, output: None },
            set_aside: half.set_aside,
            arrived: cx.now,
            since: cx.now,
            ticket: None,
            coordination: second.map(Coordination::with_second),
        }) as u16;
        let request = &mut self.requests[tag.into()];
        let sizes = request.lacks();
        request.set_aside.take_if(|_| sizes[0] == 0);
        // The gate checks access later. Checking now spares fetching data in vain, and covers the
        // commands that never reach the gate.
        let meets_gate = matches!(&request.task, Task::Nvm(nvm) if matches!(nvm.step, NvmStep::Read | NvmStep::Write));
        if (sizes[0] > 0 || !meets_gate)
            && let Err(status) = self.check_access(cx, tag)
        {
            return self.complete(cx, tag, status.into());
        }
        if sizes == [0; 3] && self.requests[tag.into()].task.nvm_namespace().is_none() {
            return self.proceed(cx, tag);
        }
        let (share, is_idle) = self.share(cx, tag);
        if share.first().is_some() || !self.admit_to(cx, tag, sizes, &share, is_idle) {
            let request = &mut self.requests[tag.into()];
            let namespace = request.task.nvm_namespace().map(|it| it.index);
            request
                .copies()
                .for_each(|copy| cx.admission.park(copy, (&self.shares, &self.aside), namespace));
            cx.admission.enqueue(&share, self.id(tag));
        }
    }

    /// What a request's memory counts against, and whether its drive has nothing to do.
    fn share(&self, cx: &mut WorkerContext<impl Io>, tag: u16) -> (Rc<Share>, bool) {
        let request = &self.requests[tag.into()];
        let index = request.task.nvm_namespace().map(|it| it.index);
        let drive = || Some(cx.channels[index?].access.drive);
        let pace = || Some(cx.pacer.pace(self.state.context()?.tenant.key, drive()?));
        let is_idle = index.is_none_or(|index| cx.channels[index].running == 0);
        (cx.admission.share(request.purpose(), &self.shares, index, pace), is_idle)
    }

    /// Gives a request all the memory that it lacks and starts it, or gives it none and returns
    /// false.
    pub(crate) fn admit(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) -> bool {
        let ((share, is_idle), sizes) = (self.share(cx, tag), self.requests[tag.into()].lacks());
        self.admit_to(cx, tag, sizes, &share, is_idle)
    }

    fn admit_to(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        sizes: [usize; 3],
        share: &Share,
        is_idle: bool,
    ) -> bool {
        let request = &mut self.requests[tag.into()];
        let (purpose, length) = (request.purpose(), request.length() as u64);
        if let (Some(pace), Some(namespace), Some(QueueContext { tenant, limits, .. })) =
            (&share.pace, request.task.nvm_namespace(), self.state.context())
        {
            let caps = [
                (&tenant.limiter, limits),
                (&namespace.state.limiter, &cx.channels[namespace.index].limits),
            ];
            if !cx.pacer.permits(pace, length, caps, cx.now) {
                return false;
            }
        }
        if sizes != [0; 3]
            && !cx.admission.allows(share, sizes.iter().sum(), cx.io.capacity(purpose), is_idle)
        {
            return false;
        }
        if request.copies().any(|copy| copy.data().is_none()) {
            self.log_dropped_data(tag);
            self.complete(cx, tag, Status::INTERNAL_PATH_ERROR.into());
            return true;
        }
        let mut buffers = [None, None, None];
        for (buffer, bytes) in buffers.iter_mut().zip(sizes).filter(|it| it.1 > 0) {
            let Some(room) = cx.io.allocate(purpose, bytes) else { return false };
            *buffer = Some(room.charged_to(&share.account));
        }
        let [input, output, second] = buffers;
        request.buffers.output = output;
        request.ticket = share.pace.as_ref().map(|pace| cx.pacer.start(pace, length, cx.now));
        if let Some(room) = second {
            request.second().expect("only a pair lacks that").give(room);
        }
        match (input, request.set_aside.take()) {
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
        true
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
        let Request { task, buffers, command, .. } = &mut self.requests[tag.into()];
        let outcome = match (task, self.state.context_mut()) {
            (Task::Nvm(nvm), Some(_)) => match nvm.begin(buffers) {
                Ok(()) => return self.submit(cx, tag),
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
