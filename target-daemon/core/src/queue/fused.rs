//! Pairing a fused Compare with its Write, in the order of their capsules and before any data moves.
//! From there on they are one request.

use farblock_fabric::io::Io;
use farblock_fabric::{Buf, Timestamp};
use farblock_nvme::{Command, CommandFlags, Status};

use super::Queue;
use super::request::Task;
use crate::aside::SetAside;
use crate::commands::Answer;
use crate::commands::media::Step;
use crate::context::Context;

/// A command, and its data as far as that has come.
pub(super) struct Half {
    pub command: Command,
    /// Its data, or only the room for it.
    pub data: Option<Buf>,
    pub is_filled: bool,
    /// In-capsule data that could not keep its buffer.
    pub set_aside: Option<Box<SetAside>>,
}

impl Half {
    pub(super) fn give(&mut self, mut room: Buf) {
        if let Some(copy) = self.set_aside.take() {
            room.copy_from_slice(copy.data().expect("a request that lost data is not admitted"));
            self.is_filled = true;
        }
        self.data = Some(room);
    }
}

type Checked = Result<(Task, Half), Status>;

/// The first of a pair, which waits for the next command.
pub(super) struct FirstHalf {
    command: Command,
    checked: Checked,
    pub since: Timestamp,
}

impl Queue {
    /// Takes a command that is fused, or that follows a first half.
    pub(super) fn pair(&mut self, cx: &mut Context<impl Io>, command: Command, checked: Checked) {
        let fuse = command.flags.fuse();
        if let Some(first) = self.first_half.take_if(|_| fuse == CommandFlags::SECOND) {
            return self.fuse(cx, [first.command, command], first.checked, checked);
        }
        self.refuse_first_half(cx);
        let is_io = self.binding.as_ref().is_some_and(|binding| binding.queue_id != 0);
        match fuse {
            0 => self.take_on(cx, &command, checked),
            CommandFlags::FIRST if is_io => {
                self.first_half = Some(FirstHalf { command, checked, since: cx.now }.into())
            }
            CommandFlags::SECOND if is_io => {
                self.respond(cx, &command, Answer::refusal(Status::FUSED_PARTNER_MISSING))
            }
            _ => self.respond(cx, &command, Answer::refusal(Status::INVALID_FIELD)),
        }
    }

    pub(super) fn refuse_first_half(&mut self, cx: &mut Context<impl Io>) {
        if let Some(first) = self.first_half.take() {
            self.respond(cx, &first.command, Answer::refusal(Status::FUSED_PARTNER_MISSING));
        }
    }

    fn fuse(
        &mut self,
        cx: &mut Context<impl Io>,
        commands: [Command; 2],
        first: Checked,
        second: Checked,
    ) {
        let statuses = match (first, second) {
            (Ok((Task::Media(compare), first)), Ok((Task::Media(write), second))) => {
                match compare.fuse(write) {
                    Ok(job) => return self.enter(cx, Task::Media(job), first, Some(second)),
                    Err(status) => [status.permanent(); 2],
                }
            }
            (Ok(_), Ok(_)) => [Status::INVALID_FIELD.permanent(); 2],
            (Err(status), _) => [status, aborted_by(status)],
            (_, Err(status)) => [aborted_by(status), status],
        };
        self.respond_to_both(cx, commands, statuses);
    }

    /// Gives the answer to the half that the request has got to.
    pub(super) fn answer_pair(
        &mut self,
        cx: &mut Context<impl Io>,
        tag: u16,
        commands: [Command; 2],
        &Answer { status, result, .. }: &Answer,
    ) {
        let [first, second] = match &self.requests[tag.into()].task {
            Task::Media(job) if !matches!(job.step, Step::Compare { .. }) => {
                [Status::SUCCESS, status]
            }
            _ => [status, aborted_by(status)],
        };
        self.respond(cx, &commands[0], first.into());
        self.respond(cx, &commands[1], Answer { status: second, result, data: None });
    }

    fn respond_to_both(
        &mut self,
        cx: &mut Context<impl Io>,
        commands: [Command; 2],
        statuses: [Status; 2],
    ) {
        for (command, status) in commands.iter().zip(statuses) {
            self.respond(cx, command, status.into());
        }
    }
}

fn aborted_by(status: Status) -> Status {
    Status::FUSED_PARTNER_FAILED.with_do_not_retry(status.do_not_retry())
}
