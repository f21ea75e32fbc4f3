//! One command, from its capsule to its response.
//!
//! In order: `receive` checks it, `admit` reserves all of its memory at once, the link fetches its
//! data, `execute` runs it, `submit` takes each disk operation through the gate, and `complete`
//! answers it. Every answer, an early refusal too, leaves through `respond`.

use farblock_fabric::io::{Errno, Io};
use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_fabric::{Buf, LinkError, Moment, Purpose};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ConnectData, Connected, FabricsType};
use farblock_nvme::log::ErrorEntry;
use farblock_nvme::nvm::BlockRange;
use farblock_nvme::{Command, CommandFlags, Completion, Direction, SglKind, Status};
use zerocopy::FromBytes;

use super::Queue;
use crate::commands::Answer;
use crate::commands::admin::{EVENT_REQUESTS, Outcome, Scene};
use crate::commands::connect::{Binding, Caller, connect};
use crate::commands::media::{Buffers, Job};
use crate::context::{Context, RequestId};
use crate::controller::KEEP_ALIVE_STEP;

/// Up to this size, the data of an admin command doesn't queue behind I/O for memory.
const SMALL_ADMIN_BYTES: usize = 16 << 10;

pub(super) struct Request {
    command: Command,
    pub task: Task,
    pub stage: Stage,
    buffers: Buffers,
    /// In-capsule data that could not keep its buffer.
    set_aside: Option<Box<[u8]>>,
    /// When it last moved on.
    pub since: Moment,
}

pub(super) enum Task {
    Connect,
    Admin,
    Media(Job),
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
}

impl Request {
    fn length(&self) -> usize {
        self.command.sgl.length() as usize
    }

    /// Whether it lacks a buffer for the host's data, and one for the target's.
    fn lacks(&self) -> (bool, bool) {
        let direction = if self.length() == 0 { Direction::None } else { self.command.direction() };
        let (takes, gives) = match &self.task {
            Task::Connect => (true, false),
            Task::Admin => (false, direction == Direction::ToHost),
            Task::Media(job) => (direction == Direction::ToTarget, job.needs_output()),
        };
        (takes && self.buffers.input.is_none(), gives)
    }

    fn purpose(&self) -> Purpose {
        let small = !matches!(self.task, Task::Media(_)) && self.length() <= SMALL_ADMIN_BYTES;
        if small { Purpose::Capsule } else { Purpose::Transfer }
    }
}

impl Queue {
    fn id(&self, tag: u16) -> RequestId {
        RequestId { owner: self.place.owner, tag }
    }

    pub(super) fn receive(
        &mut self,
        cx: &mut Context<impl Io>,
        command: Command,
        data: Result<Option<Buf>, Status>,
    ) -> Result<(), LinkError> {
        let depth = self.binding.as_ref().map_or(ADMIN_QUEUE_DEPTH, |binding| binding.depth);
        if self.requests.len() >= depth.into() {
            return Err(LinkError::Misbehaved("it sent more commands than its queue holds"));
        }
        if let Some(Binding { subsystem, controller, .. }) = &self.binding
            && cx.now >= self.feed_at
        {
            if !controller.feed(cx.now) {
                subsystem.roster.sweep(cx.now);
                return Err(LinkError::Closed);
            }
            self.feed_at = cx.now + KEEP_ALIVE_STEP;
        }
        let checked =
            data.and_then(|input| Ok((input, self.parse(&command).map_err(Status::permanent)?)));
        let (input, task) = match checked {
            Ok(checked) => checked,
            Err(status) => {
                self.respond(cx, &command, status.into());
                return Ok(());
            }
        };
        let (input, set_aside) =
            match input.map(|data| cx.admission.keep(data, cx.io.capacity(Purpose::Capsule))) {
                Some(Err(copy)) => (None, Some(copy)),
                kept => (kept.and_then(Result::ok), None),
            };
        let (buffers, stage) = (Buffers { input, output: None }, Stage::AwaitingMemory);
        let request = Request { command, task, stage, buffers, set_aside, since: cx.now };
        let purpose = request.purpose();
        let share = cx.admission.share_for(purpose, &self.share);
        let has_turn = share.first().is_none() || request.lacks() == (false, false);
        let tag = self.requests.insert(request) as u16;
        if !(has_turn && self.admit(cx, tag)) {
            let share = cx.admission.share_for(purpose, &self.share).clone();
            cx.admission.enqueue(&share, self.id(tag));
        }
        Ok(())
    }

    fn parse(&self, command: &Command) -> Result<Task, Status> {
        let length = command.sgl.length() as usize;
        if command.flags.pointer_kind() != CommandFlags::SGL || command.flags.fuse() != 0 {
            return Err(Status::INVALID_FIELD);
        }
        if command.sgl.kind == SglKind::IN_CAPSULE
            && length > 0
            && command.direction() != Direction::ToTarget
        {
            return Err(Status::SGL_TYPE_INVALID);
        }
        match (&self.binding, command.fabrics_type()) {
            (None, Some(FabricsType::CONNECT)) if length == size_of::<ConnectData>() => {
                Ok(Task::Connect)
            }
            (None, Some(FabricsType::CONNECT)) => Err(Status::SGL_LENGTH_INVALID),
            (None, _) | (_, Some(FabricsType::CONNECT)) => Err(Status::SEQUENCE_ERROR),
            (Some(Binding { queue_id: 0, .. }), _) if length > MAX_TRANSFER_BYTES => {
                Err(Status::INVALID_FIELD)
            }
            (Some(Binding { queue_id: 0, .. }), _) => Ok(Task::Admin),
            (Some(binding), _) => {
                Job::parse(command, &binding.subsystem, &binding.controller).map(Task::Media)
            }
        }
    }

    /// Gives a request all the memory that it lacks and sets it going, or else gives it none.
    pub(crate) fn admit(&mut self, cx: &mut Context<impl Io>, tag: u16) -> bool {
        let request = &mut self.requests[tag.into()];
        let (input, output) = request.lacks();
        let (purpose, length) = (request.purpose(), request.length());
        let share = cx.admission.share_for(purpose, &self.share);
        let bytes = length * (usize::from(input) + usize::from(output));
        let limited = purpose == Purpose::Transfer && bytes > 0;
        if limited && !cx.admission.allows(share, bytes, cx.io.capacity(purpose)) {
            return false;
        }
        let mut allocate = |wanted: bool| match wanted {
            true => cx.io.allocate(purpose, length).map(|it| Some(it.charged_to(&share.account))),
            false => Some(None),
        };
        let Some((input, output)) =
            allocate(input).and_then(|input| Some((input, allocate(output)?)))
        else {
            return false;
        };
        request.buffers.output = output;
        match (input, request.set_aside.take()) {
            (Some(mut into), Some(data)) => {
                into.copy_from_slice(&data);
                self.fetched(cx, tag, Ok(into));
            }
            (Some(into), None) => {
                (request.stage, request.since) = (Stage::Fetching, cx.now);
                self.link.fetch(&mut cx.io, tag, &request.command, into);
            }
            (None, _) => self.execute(cx, tag),
        }
        true
    }

    pub(super) fn fetched(
        &mut self,
        cx: &mut Context<impl Io>,
        tag: u16,
        data: Result<Buf, Status>,
    ) {
        match data {
            Ok(data) => {
                self.requests[tag.into()].buffers.input = Some(data);
                self.execute(cx, tag);
            }
            Err(status) => self.complete(cx, tag, status.into()),
        }
    }

    fn execute(&mut self, cx: &mut Context<impl Io>, tag: u16) {
        let Request { task, buffers, .. } = &mut self.requests[tag.into()];
        let answer = match (task, &self.binding) {
            (Task::Media(job), Some(binding)) => match job.begin(&binding.subsystem, buffers) {
                None => return self.submit(cx, tag),
                answer => answer,
            },
            (Task::Admin, Some(_)) => {
                self.administer(cx, tag).unwrap_or_else(|status| Some(Answer::refusal(status)))
            }
            (Task::Connect, None) => Some(self.bind(cx, tag)),
            _ => Some(Answer::refusal(Status::SEQUENCE_ERROR)),
        };
        if let Some(answer) = answer {
            self.complete(cx, tag, answer);
        }
    }

    fn bind(&mut self, cx: &mut Context<impl Io>, tag: u16) -> Answer {
        let Request { command, buffers, .. } = &self.requests[tag.into()];
        let Ok(data) = ConnectData::ref_from_bytes(buffers.input.as_deref().unwrap_or_default())
        else {
            return Answer::refusal(Status::SGL_LENGTH_INVALID);
        };
        let caller = Caller { link: &self.link, peer: self.peer, place: self.place };
        match connect(command.arguments(), data, caller, &cx.catalog, cx.now) {
            Ok(binding) => {
                let connected = Connected::new().with_controller_id(binding.controller.id);
                self.share = cx.admission.share_of(&binding.controller.host.nqn);
                self.binding = Some(binding);
                Answer::success(connected.value().into(), None)
            }
            Err(refusal) => refusal,
        }
    }

    /// Runs an admin command. `None` if it is answered later.
    fn administer(
        &mut self,
        cx: &mut Context<impl Io>,
        tag: u16,
    ) -> Result<Option<Answer>, Status> {
        let binding = self.binding.as_ref().ok_or(Status::SEQUENCE_ERROR)?;
        let scene = Scene { binding, catalog: &cx.catalog, local: self.local, now: cx.now };
        let waiting: Vec<_> = self.event_requests().collect();
        let request = &mut self.requests[tag.into()];
        let result = match self.admin.execute(&request.command, scene)? {
            Outcome::Data(data) => {
                let buffer =
                    request.buffers.output.take().filter(|buffer| buffer.len() == data.len());
                let mut buffer = buffer.ok_or(Status::SGL_LENGTH_INVALID)?;
                buffer.copy_from_slice(&data);
                return Ok(Some(Answer::success(0, Some(buffer))));
            }
            Outcome::Done(_) if request.buffers.output.is_some() => {
                return Err(Status::SGL_LENGTH_INVALID);
            }
            Outcome::Done(result) => result,
            Outcome::Flush => {
                request.task = Task::Media(Job::flush_all(&binding.subsystem));
                self.execute(cx, tag);
                return Ok(None);
            }
            Outcome::AwaitEvent if waiting.len() == EVENT_REQUESTS => {
                return Err(Status::EVENT_LIMIT_EXCEEDED);
            }
            Outcome::AwaitEvent => {
                request.stage = Stage::AwaitingEvent;
                return Ok(None);
            }
            Outcome::AbortEventRequest(id) => {
                match waiting.iter().find(|waiting| waiting.1 == id) {
                    Some(&(aborted, _)) => {
                        self.complete(cx, aborted, Status::ABORTED.into());
                        0
                    }
                    None => 1,
                }
            }
            Outcome::Reset => {
                self.requests.retain(|_, request| request.stage != Stage::AwaitingEvent);
                0
            }
        };
        Ok(Some(Answer::success(result, None)))
    }

    /// The tag and command ID of each event request that is waiting.
    pub(super) fn event_requests(&self) -> impl Iterator<Item = (u16, u16)> {
        let waiting =
            self.requests.iter().filter(|(_, request)| request.stage == Stage::AwaitingEvent);
        waiting.map(|(tag, request)| (tag as u16, request.command.id.get()))
    }

    /// Starts a request's next disk operation, if the gate allows it.
    pub(crate) fn submit(&mut self, cx: &mut Context<impl Io>, tag: u16) {
        let id = self.id(tag);
        let (
            Request { task: Task::Media(job), stage, buffers, .. },
            Some(Binding { subsystem, .. }),
        ) = (&mut self.requests[tag.into()], &self.binding)
        else {
            unreachable!("only a media command of a bound queue is submitted");
        };
        // This thread may have been paused since its turn began.
        let now = if job.changes_blocks() { cx.io.now() } else { cx.now };
        if subsystem.roster.admits(&job.extent(subsystem), now) {
            *stage = Stage::OnDisk;
            cx.io.start(
                cx.disks[job.namespace(subsystem).index],
                job.operation(buffers),
                id.token(),
            );
        } else {
            *stage = Stage::AtGate;
            cx.gated.push(id);
        }
    }

    pub(crate) fn disk_done(
        &mut self,
        cx: &mut Context<impl Io>,
        tag: u16,
        outcome: (Result<(), Errno>, Option<Buf>),
    ) {
        let is_open = self.is_open();
        let (Request { task: Task::Media(job), buffers, .. }, Some(Binding { subsystem, .. })) =
            (&mut self.requests[tag.into()], &self.binding)
        else {
            unreachable!("only a media command of a bound queue is submitted");
        };
        match job.advance(subsystem, cx.worker, outcome, buffers) {
            _ if !is_open => {
                self.requests.remove(tag.into());
                subsystem.roster.landed(self.place, tag, cx.now);
            }
            Some(answer) => self.complete(cx, tag, answer),
            None => {
                self.requests[tag.into()].since = cx.now;
                self.submit(cx, tag);
            }
        }
    }

    pub(super) fn complete(&mut self, cx: &mut Context<impl Io>, tag: u16, answer: Answer) {
        let Request { command, .. } = self.requests.remove(tag.into());
        self.respond(cx, &command, answer);
    }

    fn respond(
        &mut self,
        cx: &mut Context<impl Io>,
        command: &Command,
        Answer { status, result, data }: Answer,
    ) {
        let mut completion = Completion::new(command.id.get(), status, result);
        let mut brief = false;
        if let Some(binding) = &self.binding {
            self.head = if self.head + 1 == binding.depth { 0 } else { self.head + 1 };
            brief = !binding.flow_control;
            completion.queue_id = binding.queue_id.into();
            completion.queue_head = if brief { u16::MAX } else { self.head }.into();
            if !status.is_success() {
                binding.controller.note_error(error_entry(command, status, binding.queue_id));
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
