//! One command, from its capsule to its response.
//!
//! In order: `receive` checks it, `admit` reserves all of its memory at once, the link fetches its
//! data, `execute` runs it, `submit` takes each disk operation through the gate, and `complete`
//! answers it. Every answer, an early refusal too, leaves through `respond`.

use std::rc::Rc;

use farblock_fabric::io::Io;
use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_fabric::{Buf, ConnectionError, Purpose, Timestamp};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ConnectData, FabricsType};
use farblock_nvme::log::ErrorEntry;
use farblock_nvme::nvm::{BlockRange, IoOpcode};
use farblock_nvme::{Command, CommandFlags, Completion, Direction, SglKind, Status};

use super::Queue;
use super::disk::Coordination;
use super::fused::Half;
use super::reserve::Reserving;
use crate::admission::Share;
use crate::aside::SetAside;
use crate::catalog::{Held, Namespace};
use crate::commands::connect::{Binding, Shape};
use crate::commands::media::{Buffers, Job, Step};
use crate::commands::{Answer, reserve};
use crate::context::{Context, RequestId};
use crate::controller::KEEP_ALIVE_STEP;
use crate::gate::{Claim, Need};
use crate::pacing::Ticket;

/// Up to this size, data that is not a medium's doesn't queue behind I/O for memory.
const SMALL_BYTES: usize = 16 << 10;

/// The most requests of one queue that have been answered and are still at a stalled drive.
const MOST_OVERDUE: usize = 1 << 14;

pub(super) struct Request {
    pub command: Command,
    pub task: Task,
    pub stage: Stage,
    pub buffers: Buffers,
    /// In-capsule data that could not keep its buffer.
    set_aside: Option<Box<SetAside>>,
    pub arrived: Timestamp,
    /// When it last moved on.
    pub since: Timestamp,
    /// A media command has one from when it is admitted.
    ticket: Option<Ticket>,
    /// `None` for all but a few.
    pub coordination: Option<Box<Coordination>>,
}

pub(super) enum Task {
    Connect,
    /// Authentication Send or Receive.
    Authenticate,
    Admin,
    Media(Job),
    Reserve(Box<Reserving>),
    /// A reservation report.
    Report(Held),
    Hold(Held),
}

/// What a request is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    AwaitingMemory,
    /// The host's data.
    Fetching,
    AtGate,
    OnDisk,
    AwaitingEvent,
    AtVerifier,
}

impl Task {
    #[inline]
    pub(super) fn claim(&self) -> Option<Claim<'_>> {
        match self {
            Self::Media(job) => job.claim(),
            Self::Reserve(it) => Some(Claim { namespace: &it.namespace, need: Need::Path, end: 0 }),
            Self::Report(namespace) => Some(Claim { namespace, need: Need::Path, end: 0 }),
            Self::Connect | Self::Authenticate | Self::Admin | Self::Hold(_) => None,
        }
    }

    /// The namespace whose medium it is for.
    #[inline]
    fn medium(&self) -> Option<&Namespace> {
        let Self::Media(job) = self else { return None };
        job.claim().map(|claim| claim.namespace)
    }
}

impl Request {
    fn length(&self) -> usize {
        self.command.sgl.length() as usize
    }

    pub(super) fn partner(&mut self) -> Option<&mut Half> {
        self.coordination.as_mut()?.partner.as_mut()
    }

    /// The in-capsule data that it has set aside, and its partner.
    fn copies(&mut self) -> impl Iterator<Item = &mut SetAside> {
        let partner = self.coordination.as_mut().and_then(|it| it.partner.as_mut());
        let second = partner.and_then(|half| half.set_aside.as_deref_mut());
        self.set_aside.as_deref_mut().into_iter().chain(second)
    }

    /// The sizes of the buffers that it lacks: for the host's data, for the target's, and for the
    /// data of a fused Write.
    #[inline]
    fn lacks(&mut self) -> [usize; 3] {
        let (length, direction) = (self.length(), self.command.direction());
        let (takes, gives) = match &self.task {
            Task::Connect | Task::Reserve(_) => (true, 0),
            Task::Authenticate if direction == Direction::ToTarget => (true, 0),
            Task::Authenticate | Task::Admin | Task::Report(_) => {
                (false, if direction == Direction::ToHost { length } else { 0 })
            }
            Task::Hold(_) => (false, 0),
            Task::Media(job) => (direction == Direction::ToTarget, job.output_bytes()),
        };
        let partner = self.partner().is_some_and(|partner| partner.data.is_none());
        [
            usize::from(takes && self.buffers.input.is_none()) * length,
            gives,
            usize::from(partner) * length,
        ]
    }

    fn purpose(&self) -> Purpose {
        let small = !matches!(self.task, Task::Media(_)) && self.length() <= SMALL_BYTES;
        if small { Purpose::Capsule } else { Purpose::Transfer }
    }
}

impl Queue {
    pub(super) fn id(&self, tag: u16) -> RequestId {
        RequestId { owner: self.place.owner, tag }
    }

    pub(super) fn receive(
        &mut self,
        cx: &mut Context<impl Io>,
        command: Command,
        data: Result<Option<Buf>, Status>,
    ) -> Result<(), ConnectionError> {
        let depth =
            self.shape.filter(|_| self.binding.is_some()).map_or(ADMIN_QUEUE_DEPTH, |it| it.depth);
        if self.requests.len() - self.overdue >= depth.into() {
            return Err(ConnectionError::Protocol("it sent more commands than its queue holds"));
        } else if self.overdue > MOST_OVERDUE {
            return Err(
                std::io::Error::other("too many of its commands are at stalled drives").into()
            );
        }
        if let Some(Binding { subsystem, controller, .. }) = &self.binding
            && cx.now >= self.feed_at
        {
            if !controller.feed(cx.now) {
                subsystem.roster.sweep(cx.now);
                return Err(ConnectionError::Closed);
            }
            self.feed_at = cx.now + KEEP_ALIVE_STEP;
        }
        if command.sgl.length() as usize > MAX_TRANSFER_BYTES {
            self.log_long_transfer(command.sgl.length());
        }
        let checked =
            data.and_then(|data| Ok((self.parse(&command).map_err(Status::permanent)?, data)));
        let checked = checked.map(|(task, data)| {
            let (data, set_aside) =
                match data.map(|it| cx.admission.keep(it, cx.io.capacity(Purpose::Capsule))) {
                    Some(Err(copy)) => (None, Some(copy)),
                    kept => (kept.and_then(Result::ok), None),
                };
            (task, Half { command, is_filled: data.is_some(), data, set_aside })
        });
        if command.flags.fuse() != 0 || self.first_half.is_some() {
            self.pair(cx, command, checked);
        } else {
            self.take_on(cx, &command, checked);
        }
        Ok(())
    }

    /// Starts or refuses a command that is not fused.
    pub(super) fn take_on(
        &mut self,
        cx: &mut Context<impl Io>,
        command: &Command,
        checked: Result<(Task, Half), Status>,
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
        let binding = match (&self.binding, command.fabrics_type()) {
            (_, Some(FabricsType::AUTH_SEND | FabricsType::AUTH_RECEIVE)) => {
                return super::authentication::check(command).map(|()| Task::Authenticate);
            }
            (None, _) if self.shape.is_some() => return Err(Status::AUTHENTICATION_REQUIRED),
            (None, Some(FabricsType::CONNECT)) if length == size_of::<ConnectData>() => {
                return Ok(Task::Connect);
            }
            (None, Some(FabricsType::CONNECT)) => return Err(Status::SGL_LENGTH_INVALID),
            (None, _) | (_, Some(FabricsType::CONNECT)) => return Err(Status::SEQUENCE_ERROR),
            (Some(binding), _) => binding,
        };
        let namespace = || Held::find(&binding.subsystem, command.nsid.get());
        match IoOpcode(command.opcode) {
            _ if binding.queue_id == 0 && length > MAX_TRANSFER_BYTES => Err(Status::INVALID_FIELD),
            _ if binding.queue_id == 0 => Ok(Task::Admin),
            IoOpcode::RESERVATION_REPORT => {
                reserve::check_report(command)?;
                namespace().map(Task::Report)
            }
            IoOpcode::HOLD if length != 0 => Err(Status::SGL_LENGTH_INVALID),
            IoOpcode::HOLD => namespace().map(Task::Hold),
            opcode if reserve::CHANGES.contains(&opcode) => {
                reserve::parse(command, &[], binding)?;
                namespace().map(|namespace| Task::Reserve(Reserving::new(namespace, None)))
            }
            _ => Job::parse(command, &binding.subsystem, &binding.controller).map(Task::Media),
        }
    }

    /// Makes a request of a command that has been checked, and admits it or lines it up.
    pub(super) fn enter(
        &mut self,
        cx: &mut Context<impl Io>,
        task: Task,
        half: Half,
        partner: Option<Half>,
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
            coordination: partner.map(Coordination::with_partner),
        }) as u16;
        let request = &mut self.requests[tag.into()];
        let sizes = request.lacks();
        request.set_aside.take_if(|_| sizes[0] == 0);
        // The gate asks later. Asking now spares fetching data in vain, and serves what needs no disk.
        let meets_gate = matches!(&request.task, Task::Media(job) if matches!(job.step, Step::Read | Step::Write));
        if (sizes[0] > 0 || !meets_gate)
            && let Err(status) = self.permits(cx, tag)
        {
            return self.complete(cx, tag, status.into());
        }
        if sizes == [0; 3] && self.requests[tag.into()].task.medium().is_none() {
            return self.proceed(cx, tag);
        }
        let (share, is_idle) = self.share(cx, tag);
        if share.first().is_some() || !self.admit_to(cx, tag, sizes, &share, is_idle) {
            let request = &mut self.requests[tag.into()];
            let namespace = request.task.medium().map(|it| it.index);
            request
                .copies()
                .for_each(|copy| cx.admission.park(copy, (&self.shares, &self.aside), namespace));
            cx.admission.enqueue(&share, self.id(tag));
        }
    }

    /// What a request's memory counts against, and whether its drive has nothing to do.
    fn share(&self, cx: &mut Context<impl Io>, tag: u16) -> (Rc<Share>, bool) {
        let request = &self.requests[tag.into()];
        let index = request.task.medium().map(|it| it.index);
        let drive = || Some(cx.views[index?].rules.drive);
        let pace = || Some(cx.pacer.pace(self.binding.as_ref()?.tenant.key, drive()?));
        let is_idle = index.is_none_or(|index| cx.views[index].running == 0);
        (cx.admission.share(request.purpose(), &self.shares, index, pace), is_idle)
    }

    /// If its turn has come, gives a request all the memory that it lacks and sets it going. Or else
    /// gives it none.
    pub(crate) fn admit(&mut self, cx: &mut Context<impl Io>, tag: u16) -> bool {
        let ((share, is_idle), sizes) = (self.share(cx, tag), self.requests[tag.into()].lacks());
        self.admit_to(cx, tag, sizes, &share, is_idle)
    }

    fn admit_to(
        &mut self,
        cx: &mut Context<impl Io>,
        tag: u16,
        sizes: [usize; 3],
        share: &Share,
        is_idle: bool,
    ) -> bool {
        let request = &mut self.requests[tag.into()];
        let (purpose, length) = (request.purpose(), request.length() as u64);
        if let (Some(pace), Some(namespace), Some(Binding { tenant, limits, .. })) =
            (&share.pace, request.task.medium(), &self.binding)
        {
            let caps = [
                (&tenant.limiter, limits),
                (&namespace.gate.limiter, &cx.views[namespace.index].limits),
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
            self.log_dropped_data();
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
            request.partner().expect("only a pair lacks that").give(room);
        }
        match (input, request.set_aside.take()) {
            (Some(mut into), Some(copy)) => {
                into.copy_from_slice(copy.data().expect("it has not been dropped"));
                self.fetched(cx, tag, Ok(into));
            }
            (Some(into), None) => {
                (request.stage, request.since) = (Stage::Fetching, cx.now);
                self.link.fetch(&mut cx.io, tag, &request.command, into);
            }
            (None, _) => self.proceed(cx, tag),
        }
        true
    }

    pub(super) fn fetched(
        &mut self,
        cx: &mut Context<impl Io>,
        tag: u16,
        data: Result<Buf, Status>,
    ) {
        let request = &mut self.requests[tag.into()];
        match (data, request.buffers.input.is_some(), request.partner()) {
            (Err(status), ..) => return self.complete(cx, tag, status.into()),
            (Ok(data), true, Some(partner)) => {
                (partner.data, partner.is_filled) = (Some(data), true)
            }
            (Ok(data), ..) => request.buffers.input = Some(data),
        }
        self.proceed(cx, tag);
    }

    /// Its own data is there. Fetches its partner's if need be, and otherwise runs it.
    fn proceed(&mut self, cx: &mut Context<impl Io>, tag: u16) {
        let request = &mut self.requests[tag.into()];
        request.since = cx.now;
        if let Some(Half { command, data, is_filled: false, .. }) = request.partner()
            && let Some(into) = data.take()
        {
            self.link.fetch(&mut cx.io, tag, command, into);
            request.stage = Stage::Fetching;
        } else {
            self.execute(cx, tag);
        }
    }

    pub(super) fn execute(&mut self, cx: &mut Context<impl Io>, tag: u16) {
        let Request { task, buffers, command, .. } = &mut self.requests[tag.into()];
        let outcome = match (task, &self.binding) {
            (Task::Media(job), Some(_)) => match job.begin(buffers) {
                Ok(()) => return self.submit(cx, tag),
                Err(status) => Err(status),
            },
            (Task::Reserve(reserving), Some(binding)) => {
                match reserve::parse(
                    command,
                    &buffers.input.take().expect("it has been fetched"),
                    binding,
                ) {
                    Ok(wish) => {
                        reserving.wish = Some(wish);
                        return self.submit(cx, tag);
                    }
                    Err(status) => Err(status),
                }
            }
            (Task::Report(namespace), Some(_)) => {
                let mut into = buffers.output.take().expect("a report has at least a dword");
                reserve::report(&namespace.gate.rules().reservations, &mut into);
                Ok(Some(Answer::success(0, Some(into))))
            }
            (Task::Hold(namespace), Some(binding)) => {
                self.holds.add(namespace, &cx.views[namespace.index].rules, &binding.controller);
                Ok(Some(Status::SUCCESS.into()))
            }
            (Task::Admin, Some(_)) => self.administer(cx, tag),
            (Task::Connect, None) if self.shape.is_none() => Ok(Some(self.connect(cx, tag))),
            (Task::Authenticate, _) => self.authenticate(cx, tag),
            _ => Err(Status::SEQUENCE_ERROR),
        };
        if let Some(answer) = outcome.unwrap_or_else(|status| Some(Answer::refusal(status))) {
            self.complete(cx, tag, answer);
        }
    }

    pub(super) fn complete(&mut self, cx: &mut Context<impl Io>, tag: u16, answer: Answer) {
        self.answer(cx, tag, answer);
        self.requests.remove(tag.into());
    }

    /// Answers a request's command, or both of its commands.
    pub(super) fn answer(&mut self, cx: &mut Context<impl Io>, tag: u16, answer: Answer) {
        let request = &mut self.requests[tag.into()];
        let command = request.command;
        match request.partner().map(|partner| partner.command) {
            None => self.respond(cx, &command, answer),
            Some(write) => self.answer_pair(cx, tag, [command, write], &answer),
        }
    }

    pub(super) fn respond(
        &mut self,
        cx: &mut Context<impl Io>,
        command: &Command,
        Answer { status, result, data }: Answer,
    ) {
        let mut completion = Completion::new(command.id.get(), status, result);
        let mut brief = false;
        if let Some(Shape { queue_id, depth, flow_control }) = self.shape {
            self.head = if self.head + 1 == depth { 0 } else { self.head + 1 };
            brief = !flow_control;
            completion.queue_id = queue_id.into();
            completion.queue_head = if brief { u16::MAX } else { self.head }.into();
            if !status.is_success()
                && let Some(binding) = &self.binding
            {
                binding.controller.note_error(error_entry(command, status, queue_id));
            }
        }
        self.link.respond(&mut cx.io, command, completion, data, brief);
    }
}

fn error_entry(command: &Command, status: Status, queue_id: u16) -> ErrorEntry {
    let mut entry = ErrorEntry::default();
    (entry.queue_id, entry.command_id, entry.nsid) = (queue_id.into(), command.id, command.nsid);
    (entry.status, entry.location) = ((status.into_bits() << 1).into(), u16::MAX.into());
    if queue_id != 0 {
        entry.block = command.arguments::<BlockRange>().start;
    }
    entry
}
