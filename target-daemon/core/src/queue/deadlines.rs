//! What a queue does when its host or a drive takes too long.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_fabric::target::TargetEvent;
use farblock_fabric::{ConnectionError, Timestamp};
use farblock_nvme::Status;

use super::request::{Stage, Task};
use super::{Phase, Queue};
use crate::commands::media::Step;
use crate::context::Context;

/// How long a host has to connect, to deliver data that it was asked for, or to take any of what
/// is waiting for it.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// How long after its arrival a command is answered. After 30 s its host would reset the whole
/// controller, and with it the I/O of every other namespace.
pub(crate) const DRIVE_PATIENCE: Duration = Duration::from_secs(25);

impl Queue {
    /// Does what depends on the time.
    pub(crate) fn tick(&mut self, cx: &mut Context<impl Io>, arrivals: &mut VecDeque<TargetEvent>) {
        if !self.is_open() {
            return;
        }
        if let Err(error) = self.check_host(cx) {
            return self.fail(cx, &error, arrivals);
        } else if self.has_failed_trial(cx.now) {
            return self.close(cx, arrivals);
        }
        if self.first_half.as_ref().is_some_and(|first| cx.now > first.since + DRIVE_PATIENCE) {
            self.refuse_first_half(cx);
        }
        if !self.requests.is_empty() {
            self.give_up_on_drives(cx);
        }
        let busy = self.requests.iter().any(|(_, request)| request.stage != Stage::AwaitingEvent);
        if self.phase == Phase::Draining && !busy && self.stall.is_none() {
            // The admin queue would take its controller's other queues with it.
            let holds_others = self.binding.as_ref().is_some_and(|binding| {
                binding.queue_id == 0 && binding.subsystem.roster.io_queues(&binding.controller) > 0
            });
            if !holds_others {
                return self.close(cx, arrivals);
            }
        }
        if let Some(binding) = self.binding.as_ref().filter(|binding| binding.queue_id == 0) {
            if binding.controller.expiry() <= cx.now {
                binding.subsystem.roster.sweep(cx.now);
            }
            self.give_events(cx);
        }
    }

    /// Since when its host has done nothing about a transfer that is under way.
    pub(crate) fn stalled_since(&self) -> Option<Timestamp> {
        self.stall.filter(|_| self.is_open()).map(|(_, since)| since)
    }

    fn check_host(&mut self, cx: &Context<impl Io>) -> Result<(), ConnectionError> {
        let now = cx.now;
        let overdue = |since: Timestamp| now > since + PATIENCE;
        self.stall = self
            .link
            .progress(&cx.io)
            .map(|at| self.stall.filter(|stall| stall.0 == at).unwrap_or((at, now)));
        if self.binding.is_none() && overdue(self.opened) {
            Err(ConnectionError::Protocol("it did not connect to a subsystem within 30 s"))
        } else if self
            .requests
            .iter()
            .any(|(_, it)| it.stage == Stage::Fetching && overdue(it.since))
        {
            Err(ConnectionError::Protocol("it did not deliver a command's data within 30 s"))
        } else if self.stall.is_some_and(|(_, since)| overdue(since)) {
            Err(ConnectionError::Protocol("it stalled for 30 s in the middle of a transfer"))
        } else {
            Ok(())
        }
    }

    /// Answers the commands that have waited too long, and those that wait for a drive at which
    /// another has. A path error makes a host send them again, or elsewhere, and frees their places
    /// in its queue meanwhile.
    fn give_up_on_drives(&mut self, cx: &mut Context<impl Io>) {
        for tag in 0..self.requests.capacity() as u16 {
            let Some(request) = self.requests.get_mut(tag.into()) else { continue };
            let namespace = request.task.claim().map(|claim| claim.namespace);
            let is_late = cx.now > request.arrived + DRIVE_PATIENCE;
            let is_stalled = namespace.is_some_and(|it| cx.views[it.index].stalled > 0);
            // These must not be sent again if they may have been carried out.
            let (status, is_media) = match &request.task {
                Task::Reserve(reserving) if reserving.has_begun() => {
                    (Status::INTERRUPTED.permanent(), false)
                }
                Task::Media(job)
                    if job.step == Step::Write
                        && request.stage == Stage::OnDisk
                        && request.command.flags.fuse() != 0 =>
                {
                    (Status::INTERRUPTED.permanent(), true)
                }
                task => (Status::INTERNAL_PATH_ERROR, matches!(task, Task::Media(_))),
            };
            match (request.stage, namespace) {
                (Stage::AwaitingMemory | Stage::AtGate, _) if is_late || is_stalled && is_media => {
                    let id = self.id(tag);
                    cx.forget(|other| *other == id);
                    self.complete(cx, tag, status.into());
                }
                (Stage::OnDisk, Some(namespace)) if is_late => {
                    // A command can be late without any one of its operations being slow.
                    let stalls = cx.now > request.since + DRIVE_PATIENCE
                        && !request.coordination.as_ref().is_some_and(|it| it.is_stalled);
                    if stalls && !is_stalled {
                        tracing::error!(
                            "{} has not finished an operation in {} s, so hosts are told to try \
                             again until it does. Check the drive, and the kernel's log",
                            namespace.export.label,
                            DRIVE_PATIENCE.as_secs()
                        );
                    }
                    cx.views[namespace.index].stalled += usize::from(stalls);
                    request.hold_blocks();
                    let coordination = request.coordination.get_or_insert_default();
                    coordination.is_stalled |= stalls;
                    if !mem::replace(&mut coordination.is_overdue, true) {
                        self.overdue += 1;
                        self.answer(cx, tag, status.into());
                    }
                }
                _ => {}
            }
        }
    }
}
