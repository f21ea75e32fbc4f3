//! Fused pairs: a Compare and a Write that come in consecutive capsules, and become one request.

use std::mem;

use farblock_fabric::io::Io;
use farblock_nvme::{Command, CommandFlags, Status};

use super::Queue;
use super::connect::QueueState;
use super::request::{FusedWrite, Request, Stage, Task};
use super::worker_context::WorkerContext;
use crate::commands::Response;
use crate::commands::nvm::NvmStep;

/// The first command of a pair, which waits for the next capsule.
pub(super) struct FirstFused {
    pub tag: u16,
    /// The status with which it must fail, if it is invalid.
    parsed: Result<(), Status>,
}

impl Queue {
    /// Joins a request with its partner, if it is fused, and then enters it. A request that comes
    /// between the two commands of a pair fails the first.
    pub(super) fn pair_or_enter(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        request: Box<Request>,
        parsed: Result<(), Status>,
    ) {
        let fuse = request.command.flags.fuse();
        if let Some(first) = self.first_fused.take() {
            if fuse == CommandFlags::SECOND {
                return self.join_pair(cx, first, request, parsed);
            }
            self.complete_parked(cx, first.tag, Response::refusal(Status::FUSED_PARTNER_MISSING));
        }
        let is_io = matches!(self.state, QueueState::Io(_));
        let status = match (fuse, parsed) {
            (0, Ok(())) => return self.enter_any(cx, request),
            (0, Err(status)) => status,
            (CommandFlags::FIRST, _) if is_io => {
                self.first_fused = Some(FirstFused { tag: request.tag, parsed });
                return self.requests.park(request, Stage::AwaitingPartner);
            }
            (CommandFlags::SECOND, _) if is_io => Status::FUSED_PARTNER_MISSING.permanent(),
            _ => Status::INVALID_FIELD.permanent(),
        };
        self.complete(cx, request, status.into());
    }

    /// Moves the Write into its Compare's request, before any data moves.
    fn join_pair(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        first: FirstFused,
        mut second: Box<Request>,
        parsed: Result<(), Status>,
    ) {
        let mut request = self.requests.take(first.tag);
        let tasks = [mem::take(&mut request.task), mem::take(&mut second.task)];
        let fused = match (first.parsed, parsed, tasks) {
            (Err(status), ..) => Err([status, aborted_by(status)]),
            (_, Err(status), _) => Err([aborted_by(status), status]),
            (_, _, [Task::Nvm(compare), Task::Nvm(write)]) => {
                compare.fuse(write).map_err(|status| [status.permanent(); 2])
            }
            _ => Err([Status::INVALID_FIELD.permanent(); 2]),
        };
        let nvm = match fused {
            Ok(nvm) => nvm,
            Err(statuses) => {
                self.complete(cx, request, statuses[0].into());
                return self.complete(cx, second, statuses[1].into());
            }
        };
        let (data, spilled) = (second.buffers.input.take(), second.spilled.take());
        let write =
            FusedWrite { command: second.command, is_filled: data.is_some(), data, spilled };
        self.requests.release(second);
        (request.task, request.arrived, request.since) = (Task::Nvm(nvm), cx.now, cx.now);
        request.coordination.get_or_insert_default().second = Some(write);
        self.enter_any(cx, request);
    }

    /// Sends both CQEs of a pair. The status goes to the command that the request had reached.
    #[cold]
    pub(super) fn respond_to_pair(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        [compare, write]: [&Command; 2],
        task: &Task,
        Response { status, result, .. }: Response,
    ) {
        let [first, second] = match task {
            Task::Nvm(nvm) if !matches!(nvm.step, NvmStep::Compare { .. }) => {
                [Status::SUCCESS, status]
            }
            _ => [status, aborted_by(status)],
        };
        for (command, status, result) in [(compare, first, 0), (write, second, result)] {
            self.respond(cx, command, Response { status, result, data: None });
        }
    }
}

fn aborted_by(status: Status) -> Status {
    Status::FUSED_PARTNER_FAILED.with_do_not_retry(status.do_not_retry())
}
