//! Pairing a fused Compare with its Write, in the order of their capsules and before any data
//! moves. From then on the two are one request.

use farblock_fabric::Timestamp;
use farblock_fabric::io::Io;
use farblock_nvme::{Command, CommandFlags, Status};

use super::Queue;
use super::coordination::ReceivedCommand;
use super::state::QueueState;
use super::task::Task;
use super::worker_context::WorkerContext;
use crate::commands::Response;
use crate::commands::nvm::NvmStep;

type Checked = Result<(Task, ReceivedCommand), Status>;

/// The first command of a fused pair, which waits for the second.
pub(super) struct FirstFused {
    command: Command,
    checked: Checked,
    pub since: Timestamp,
}

impl Queue {
    /// Takes a command that has FUSE set, or that follows the first command of a pair.
    pub(super) fn receive_fused(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        command: Command,
        checked: Checked,
    ) {
        let fuse = command.flags.fuse();
        if let Some(first) = self.first_fused.take_if(|_| fuse == CommandFlags::SECOND) {
            return self.fuse(cx, [first.command, command], first.checked, checked);
        }
        self.refuse_first_fused(cx);
        let is_io = matches!(self.state, QueueState::Io(_));
        match fuse {
            0 => self.start_or_refuse(cx, &command, checked),
            CommandFlags::FIRST if is_io => {
                self.first_fused = Some(FirstFused { command, checked, since: cx.now }.into())
            }
            CommandFlags::SECOND if is_io => {
                self.respond(cx, &command, Response::refusal(Status::FUSED_PARTNER_MISSING))
            }
            _ => self.respond(cx, &command, Response::refusal(Status::INVALID_FIELD)),
        }
    }

    pub(super) fn refuse_first_fused(&mut self, cx: &mut WorkerContext<impl Io>) {
        if let Some(first) = self.first_fused.take() {
            self.respond(cx, &first.command, Response::refusal(Status::FUSED_PARTNER_MISSING));
        }
    }

    fn fuse(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        commands: [Command; 2],
        first: Checked,
        second: Checked,
    ) {
        let statuses = match (first, second) {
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
        self.respond_to_both(cx, commands, statuses);
    }

    /// Completes both commands of a pair. The status goes to the one that the request had reached.
    pub(super) fn respond_fused(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        commands: [Command; 2],
        &Response { status, result, .. }: &Response,
    ) {
        let [first, second] = match &self.requests[tag.into()].task {
            Task::Nvm(nvm) if !matches!(nvm.step, NvmStep::Compare { .. }) => {
                [Status::SUCCESS, status]
            }
            _ => [status, aborted_by(status)],
        };
        self.respond(cx, &commands[0], first.into());
        self.respond(cx, &commands[1], Response { status: second, result, data: None });
    }

    fn respond_to_both(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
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
