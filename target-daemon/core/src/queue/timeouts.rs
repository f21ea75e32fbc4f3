//! What a queue does when its host or a drive takes too long.

use std::mem;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_fabric::io::Io;
use farblock_nvme::Status;

use super::fused::FirstFused;
use super::request::{Request, Stage, Task, describe};
use super::worker_context::WorkerContext;
use super::{Phase, Queue, QueueError};
use crate::commands::Response;
use crate::commands::nvm::NvmStep;

/// Once a queue's transfers have stood still for this long, its commands no longer count towards
/// `max_depth`. Otherwise a dead path would use up the depth that its host needs on its other
/// paths.
const STALL_RELEASES_DEPTH: Duration = Duration::from_millis(500);

impl Queue {
    /// Checks the queue's deadlines, and reports asynchronous events.
    pub(crate) fn tick(&mut self, cx: &mut WorkerContext<impl Io>) {
        if !self.is_open() {
            return;
        }
        if let Err(error) = self.check_host(cx) {
            return self.fail(cx, &error);
        } else if self.has_failed_auth(cx.now) {
            return self.close(cx);
        }
        let is_late = |it: &Request| cx.now > it.since + cx.shared.timeouts.drive;
        let is_late = |first: &mut FirstFused| self.requests.get(first.tag).is_some_and(is_late);
        if let Some(first) = self.first_fused.take_if(is_late) {
            self.complete_parked(cx, first.tag, Response::refusal(Status::FUSED_PARTNER_MISSING));
        }
        if !self.requests.is_empty() {
            self.time_out_requests(cx);
        }
        self.is_stalled = self.stalled_since().is_some_and(|it| cx.now > it + STALL_RELEASES_DEPTH);
        if self.is_stalled {
            self.requests.iter_mut().for_each(|request| request.slots = None);
        }
        let is_idle = |stage| matches!(stage, Stage::AwaitingEvent | Stage::AwaitingPartner);
        let busy = self.requests.iter().any(|request| !is_idle(request.stage));
        if self.phase == Phase::Draining && !busy && self.stall.is_none() {
            // Closing the admin queue would close the controller's I/O queues too.
            let holds_others = self.state.context().is_some_and(|context| {
                context.is_admin()
                    && context.subsystem.controllers.io_queues(&context.controller) > 0
            });
            if !holds_others {
                return self.close(cx);
            }
        }
        if let Some(context) = self.state.context().filter(|context| context.is_admin()) {
            if context.controller.expiry() <= cx.now {
                context.subsystem.controllers.expire_controllers(cx.now);
            }
            self.complete_async_events(cx);
        }
    }

    /// Since when the host has made no progress with a transfer that is under way.
    #[inline]
    pub(crate) fn stalled_since(&self) -> Option<Timestamp> {
        self.stall.filter(|_| self.is_open()).map(|(_, since)| since)
    }

    fn check_host(&mut self, cx: &WorkerContext<impl Io>) -> Result<(), QueueError> {
        let timeout = cx.shared.timeouts.host;
        let is_late = |since: Timestamp| cx.now > since + timeout;
        let progress = self.connection.progress(&cx.io);
        self.stall =
            progress.map(|at| self.stall.filter(|stall| stall.0 == at).unwrap_or((at, cx.now)));
        let mut fetching = self.requests.iter().filter(|it| it.stage == Stage::Fetching);
        let is_let_in = self.state.context().is_some_and(|it| !it.controller.lacks_tls());
        if !is_let_in && is_late(self.ends.opened) {
            Err(QueueError::ConnectTimeout(timeout))
        } else if let Some(request) = fetching.find(|it| is_late(it.since)) {
            Err(QueueError::DataTimeout(timeout, describe(&request.command)))
        } else if self.stall.is_some_and(|(_, since)| is_late(since)) {
            Err(QueueError::Stalled(timeout))
        } else {
            Ok(())
        }
    }

    /// Fails the commands that have waited too long, and those that wait for a stalled drive. A
    /// path error makes the host send them again, perhaps elsewhere, and frees their slots in its
    /// queue meanwhile.
    ///
    /// The worker must then take the failed requests off its waiting lists, before their tags are
    /// used again.
    fn time_out_requests(&mut self, cx: &mut WorkerContext<impl Io>) {
        let timeout = cx.shared.timeouts.drive;
        for tag in self.requests.tags() {
            let Some(request) = self.requests.get_mut(tag) else { continue };
            let namespace = request.task.access_check().map(|check| check.namespace);
            let is_late = cx.now > request.arrived + timeout;
            let is_stalled = namespace.is_some_and(|it| cx.channels[it.index].stalled > 0);
            // A reservation change or a fused Write must not be sent again if it may have been
            // carried out.
            let may_have_run = match &request.task {
                Task::Reservation(change) => change.has_begun(),
                Task::Nvm(nvm) if request.command.flags.fuse() != 0 => {
                    nvm.step == NvmStep::Write && request.stage == Stage::OnDisk
                }
                _ => false,
            };
            let status = match may_have_run {
                true => Status::INTERRUPTED.permanent(),
                false => Status::INTERNAL_PATH_ERROR,
            };
            // A gateway that is cut off from its storage sends the host to its successor at once.
            let has_lapsed = namespace.is_some_and(|it| cx.channels[it.index].access.has_lapsed());
            let is_late = is_late || has_lapsed && !may_have_run;
            let must_fail = is_late || is_stalled && matches!(request.task, Task::Nvm(_));
            match (request.stage, namespace) {
                (Stage::AwaitingAdmission | Stage::AtGate, _) if must_fail => {
                    self.complete_parked(cx, tag, status.into());
                }
                (Stage::OnDisk, Some(namespace)) if is_late => {
                    // A command can be late without any one of its operations being slow.
                    let stalls = cx.now > request.since + timeout
                        && !request.coordination.as_ref().is_some_and(|it| it.is_stalled);
                    if stalls && !is_stalled {
                        tracing::error!(
                            "{} has not finished an operation in {} s, so hosts are told to try \
                             again until it does. Check the drive, and the kernel's log",
                            namespace.export.label,
                            timeout.as_secs_f64()
                        );
                    }
                    cx.channels[namespace.index].stalled += usize::from(stalls);
                    request.lock_running_write();
                    let coordination = request.coordination.get_or_insert_default();
                    coordination.is_stalled |= stalls;
                    if !mem::replace(&mut coordination.is_overdue, true) {
                        self.overdue += 1;
                        let request = self.requests.take(tag);
                        self.send_response(cx, &request, status.into());
                        self.requests.park(request, Stage::OnDisk);
                    }
                }
                _ => {}
            }
        }
    }
}
