//! Running Connect and the admin commands, some of which concern the queue's other requests.

use farblock_fabric::io::Io;
use farblock_nvme::Status;
use farblock_nvme::fabrics::{ConnectData, Connected};
use zerocopy::FromBytes;

use super::Queue;
use super::request::{Request, Stage, Task};
use super::reserve::Reserving;
use crate::commands::Answer;
use crate::commands::admin::{EVENT_REQUESTS, Outcome, Scene};
use crate::commands::connect::{Application, Caller, connect};
use crate::commands::media::Job;
use crate::context::Context;
use crate::reservations::Action;

impl Queue {
    pub(super) fn connect(&mut self, cx: &mut Context<impl Io>, tag: u16) -> Answer {
        let Request { command, buffers, .. } = &self.requests[tag.into()];
        let Ok(data) = ConnectData::ref_from_bytes(buffers.input.as_deref().unwrap_or_default())
        else {
            return Answer::refusal(Status::SGL_LENGTH_INVALID);
        };
        let caller = Caller {
            link: &self.link,
            port: self.port.clone(),
            peer: self.peer,
            place: self.place,
            seat: &self.seat,
        };
        let application = match connect(command.arguments(), data, caller, &cx.contents, cx.now) {
            Ok(application) => application,
            Err(refusal) => return refusal,
        };
        let (shape, controller) = (application.shape, &application.controller);
        let keys = cx.contents.subsystems[&application.subsystem].keys_of(&controller.host.nqn);
        let connected =
            Connected::new().with_controller_id(controller.id).with_authenticate(keys.is_some());
        if connected.authenticate() {
            self.application = Some(Box::new(application));
        } else if let Err(refusal) = self.bind(cx, application, None) {
            return refusal;
        }
        self.shape = Some(shape);
        Answer::success(connected.value().into(), None)
    }

    pub(super) fn bind(
        &mut self,
        cx: &mut Context<impl Io>,
        application: Application,
        proof: Option<&str>,
    ) -> Result<(), Answer> {
        let subsystem = &cx.contents.subsystems[&application.subsystem];
        let binding = application.accept(subsystem, proof, &mut self.seat, self.local, cx.now)?;
        self.shares = cx.admission.shares_of(&self.seat.party);
        self.binding = Some(binding);
        Ok(())
    }

    /// Runs an admin command. `None` if it is answered later.
    pub(super) fn administer(
        &mut self,
        cx: &mut Context<impl Io>,
        tag: u16,
    ) -> Result<Option<Answer>, Status> {
        let binding = self.binding.as_ref().ok_or(Status::SEQUENCE_ERROR)?;
        let scene = Scene {
            binding,
            catalog: &cx.catalog,
            contents: &cx.contents,
            local: self.local,
            now: cx.now,
        };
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
            Outcome::Persist(namespace, persist) => {
                request.task = Task::Reserve(Reserving::new(
                    namespace,
                    Some((Action::Nothing, Some(persist))),
                ));
                self.submit(cx, tag);
                return Ok(None);
            }
            Outcome::AwaitEvent => {
                if self.event_requests().count() == EVENT_REQUESTS {
                    return Err(Status::EVENT_LIMIT_EXCEEDED);
                }
                self.requests[tag.into()].stage = Stage::AwaitingEvent;
                return Ok(None);
            }
            Outcome::AbortEventRequest(id) => {
                let waiting = self.event_requests().find(|waiting| waiting.1 == id);
                match waiting {
                    Some((aborted, _)) => {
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
    fn event_requests(&self) -> impl Iterator<Item = (u16, u16)> {
        let waiting =
            self.requests.iter().filter(|(_, request)| request.stage == Stage::AwaitingEvent);
        waiting.map(|(tag, request)| (tag as u16, request.command.id.get()))
    }

    /// Answers the event requests for which there are events.
    pub(super) fn give_events(&mut self, cx: &mut Context<impl Io>) {
        loop {
            let Some((tag, _)) = self.event_requests().next() else { return };
            let binding = self.binding.as_ref().expect("it has taken an admin command");
            let Some(event) = self.admin.take_event(binding, &cx.catalog, &cx.contents) else {
                return;
            };
            self.complete(cx, tag, Answer::success(event.value().into(), None));
        }
    }
}
