//! Running the admin commands, some of which concern the queue's other requests.

use farblock_fabric::io::Io;
use farblock_nvme::{Cid, Status};

use super::Queue;
use super::connect::QueueState;
use super::request::{Next, Request, Stage, Task};
use super::reservation::ReservationChange;
use super::worker_context::WorkerContext;
use crate::commands::Response;
use crate::commands::admin::{AdminContext, MAX_ASYNC_EVENT_REQUESTS, Outcome};
use crate::commands::nvm::NvmCommand;
use crate::reservations::Action;

impl Queue {
    /// Runs an admin command.
    pub(super) fn execute_admin(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        request: &mut Request,
    ) -> Result<Next, Status> {
        let QueueState::Admin(context, admin) = &mut self.state else {
            return Err(Status::SEQUENCE_ERROR);
        };
        let admin_cx = AdminContext {
            context,
            shared: &cx.shared,
            config: &cx.config,
            local: self.ends.local,
            in_capsule_bytes: self.connection.in_capsule_bytes(&cx.io),
            now: cx.now,
        };
        let result = match admin.execute(&request.command, admin_cx)? {
            Outcome::Data(data) => {
                let buffer =
                    request.buffers.output.take().filter(|buffer| buffer.len() == data.len());
                let mut buffer = buffer.ok_or(Status::SGL_LENGTH_INVALID)?;
                buffer.copy_from_slice(&data);
                return Ok(Next::Respond(Response::success(0, Some(buffer))));
            }
            Outcome::Done(_) if request.buffers.output.is_some() => {
                return Err(Status::SGL_LENGTH_INVALID);
            }
            Outcome::Done(result) => result,
            Outcome::Flush => match NvmCommand::flush_all(&context.subsystem) {
                Some(flush) => {
                    request.task = Task::Nvm(flush);
                    return Ok(Next::Submit);
                }
                None => 0,
            },
            Outcome::Persist(namespace, persist) => {
                let action = Some((Action::Nothing, Some(persist)));
                request.task = Task::Reservation(ReservationChange::new(namespace, action));
                return Ok(Next::Submit);
            }
            Outcome::AwaitEvent => {
                if self.event_requests().count() == MAX_ASYNC_EVENT_REQUESTS {
                    return Err(Status::EVENT_LIMIT_EXCEEDED);
                }
                return Ok(Next::Wait(Stage::AwaitingEvent));
            }
            Outcome::AbortEventRequest(id) => {
                let waiting = self.event_requests().find(|waiting| waiting.1 == id);
                if let Some((aborted, _)) = waiting {
                    self.complete_parked(cx, aborted, Status::ABORTED.into());
                }
                waiting.is_none().into()
            }
            Outcome::Reset => {
                self.requests.retain(|request| request.stage != Stage::AwaitingEvent);
                0
            }
        };
        Ok(Next::Respond(Response::success(result, None)))
    }

    /// The tag and CID of each outstanding Asynchronous Event Request.
    fn event_requests(&self) -> impl Iterator<Item = (u16, Cid)> {
        let waiting = self.requests.iter().filter(|request| request.stage == Stage::AwaitingEvent);
        waiting.map(|request| (request.tag, request.command.id.into()))
    }

    /// Completes one Asynchronous Event Request for each event that is due.
    pub(super) fn complete_async_events(&mut self, cx: &mut WorkerContext<impl Io>) {
        loop {
            let Some((tag, _)) = self.event_requests().next() else { return };
            let QueueState::Admin(context, admin) = &mut self.state else { return };
            let Some(event) = admin.take_event(context, &cx.config) else { return };
            self.complete_parked(cx, tag, Response::success(event.value().into(), None));
        }
    }
}
