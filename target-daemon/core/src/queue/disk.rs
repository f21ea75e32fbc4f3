//! Taking each disk operation of a request through the gate, to the disk and back.

use std::sync::Arc;

use farblock_fabric::Buf;
use farblock_fabric::io::{DiskId, DiskOperation, Errno, Io, TOO_LATE};
use farblock_nvme::Status;

use super::fused::Half;
use super::request::{Request, Stage, Task};
use super::{Queue, sweeps};
use crate::commands::Answer;
use crate::commands::connect::Binding;
use crate::commands::media::Step;
use crate::context::Context;
use crate::gate::{Cause, Claim, Drain, Draining, Line, Need, Turn, overlap};
use crate::usage::User;

/// What a request has to do with other requests.
#[derive(Default)]
pub(super) struct Coordination {
    /// The Write that is fused to it.
    pub partner: Option<Half>,
    /// Its place in the line that its step needs.
    pub turn: Option<Turn>,
    /// Its place among the namespace's large discards and zeroings.
    pub sweep: Option<Turn>,
    /// What it waits for.
    pub draining: Option<Draining>,
    /// What waits for its disk operation.
    pub drains: Vec<Arc<Drain>>,
    /// Keeps later writes behind that operation.
    pub barrier: Option<Turn>,
    /// Why it can never start: its host has been preempted, or its namespace was handed over.
    pub aborted: Option<Status>,
    /// It has been answered, though its operation is still running.
    pub is_overdue: bool,
    /// That operation has taken so long that its drive counts as stalled.
    pub is_stalled: bool,
}

impl Coordination {
    pub(super) fn with_partner(partner: Half) -> Box<Self> {
        Box::new(Self { partner: Some(partner), ..Self::default() })
    }
}

/// What the gate says.
pub(super) enum Verdict {
    Start(DiskId, DiskOperation),
    /// The worker will be woken.
    Wait,
    /// The step needed no disk.
    Again,
    Answer(Answer),
}

impl Request {
    /// Keeps every later write to the blocks of its running operation behind that.
    pub(super) fn hold_blocks(&mut self) {
        if let Task::Media(job) = &self.task
            && job.changes_blocks()
        {
            let barrier = || job.namespace.gate.writes.cut_in(job.bytes.clone());
            self.coordination.get_or_insert_default().barrier.get_or_insert_with(barrier);
        }
    }
}

impl Queue {
    /// Whether its host's grant, the path, the reservations and this queue's holds allow a request,
    /// and it has not been aborted.
    pub(super) fn permits(&self, cx: &Context<impl Io>, tag: u16) -> Result<(), Status> {
        let (request, Some(binding)) = (&self.requests[tag.into()], &self.binding) else {
            return Ok(());
        };
        request.task.is_granted(binding)?;
        match request.task.claim() {
            None | Some(Claim { need: Need::Storage, .. }) => return Ok(()),
            Some(claim) => {
                let view = &cx.views[claim.namespace.index];
                view.permits(&binding.controller, claim)?;
                self.holds.permit(claim, &binding.controller.host.id, &view.rules)?;
            }
        }
        request.coordination.as_ref().and_then(|it| it.aborted).map_or(Ok(()), Err)
    }

    /// Starts a request's next disk operation, if the gate allows it.
    pub(crate) fn submit(&mut self, cx: &mut Context<impl Io>, tag: u16) {
        let verdict = match self.requests[tag.into()].task {
            Task::Reserve(_) => self.judge_reservation(cx, tag),
            _ => self.judge(cx, tag),
        };
        let (id, request) = (self.id(tag), &mut self.requests[tag.into()]);
        match verdict {
            Verdict::Start(disk, operation) => {
                let Binding { controller, .. } = self.binding.as_ref().expect(BOUND);
                cx.views[request.task.claim().expect(BOUND).namespace.index].running += 1;
                (request.stage, request.since) = (Stage::OnDisk, cx.now);
                // The process may be paused before the kernel has the operation.
                cx.io.start_before(disk, operation, id.token(), controller.expiry());
            }
            Verdict::Wait => {
                request.stage = Stage::AtGate;
                cx.gated.push(id);
            }
            Verdict::Again => self.submit(cx, tag),
            Verdict::Answer(answer) => self.complete(cx, tag, answer),
        }
    }

    fn judge(&mut self, cx: &mut Context<impl Io>, tag: u16) -> Verdict {
        let permitted = self.permits(cx, tag);
        let (
            Request { task: Task::Media(job), buffers, coordination, arrived, .. },
            Some(Binding { subsystem, .. }),
        ) = (&mut self.requests[tag.into()], &self.binding)
        else {
            unreachable!("{BOUND}");
        };
        if let Some(index) = job.claim().map(|claim| claim.namespace.index) {
            job.note_cache_epoch(cx.views[index].cache_epoch);
        }
        if job.step == Step::Done {
            return Verdict::Answer(permitted.map_or_else(Answer::from, |()| job.success()));
        }
        if matches!(job.step, Step::Discard { .. } | Step::Zero { .. })
            && permitted.is_ok()
            && let Some(verdict) =
                sweeps::judge(job, coordination, cx.now.since(*arrived), &cx.waker)
        {
            return verdict;
        }
        let namespace = &*job.namespace;
        let (gate, view) = (&namespace.gate, &cx.views[namespace.index]);
        let mut has_turn = |line: &Arc<Line>, bytes| {
            let turn = &mut coordination.get_or_insert_default().turn;
            turn.get_or_insert_with(|| line.join(bytes)).has_come(&cx.waker)
        };
        if let Step::Confirm { .. } = job.step {
            if !has_turn(&gate.flushes, Line::EVERYTHING) {
                return Verdict::Wait;
            }
            *coordination = None;
            return job.advance(cx.worker, Ok(()), buffers).map_or(Verdict::Again, Verdict::Answer);
        }
        let disk = match (permitted, view.disk) {
            (Err(status), _) => return Verdict::Answer(status.into()),
            (Ok(()), Some(disk)) => disk,
            (Ok(()), None) => {
                job.skip();
                return Verdict::Again;
            }
        };
        // This thread may have been paused since its turn began.
        let now = if job.changes_blocks() { cx.io.now() } else { cx.now };
        if !subsystem.roster.admits(&job.extent(), now) || view.stalled > 0 {
            return Verdict::Wait;
        }
        match job.step {
            Step::Compare { then_write: true } => {
                if !has_turn(&gate.writes, job.bytes.clone()) {
                    return Verdict::Wait;
                }
                let draining =
                    coordination.get_or_insert_default().draining.get_or_insert_with(|| {
                        let (namespaces, cause) =
                            (vec![namespace.index], Cause::Bytes(job.bytes.clone()));
                        Draining::start(&cx.catalog.mailboxes, namespaces, cause, cx.waker.clone())
                    });
                if !draining.is_over() {
                    return Verdict::Wait;
                }
            }
            Step::Flush { .. } => {
                let it = coordination.get_or_insert_default();
                (it.turn, it.sweep) = (Some(gate.flushes.join(Line::EVERYTHING)), None);
            }
            _ if job.changes_blocks()
                && gate.writes.covers(&job.bytes)
                && !has_turn(&gate.writes, job.bytes.clone()) =>
            {
                return Verdict::Wait;
            }
            _ => {}
        }
        Verdict::Start(disk, job.operation(buffers))
    }

    pub(crate) fn disk_done(
        &mut self,
        cx: &mut Context<impl Io>,
        tag: u16,
        result: Result<(), Errno>,
        buffer: Option<Buf>,
    ) {
        let is_open = self.is_open();
        if is_open && result.is_ok() {
            self.report_use(cx, tag);
        }
        let Request { task, buffers, coordination, since, arrived, .. } =
            &mut self.requests[tag.into()];
        let binding @ Binding { subsystem, tenant, .. } = self.binding.as_ref().expect(BOUND);
        let index = task.claim().expect(BOUND).namespace.index;
        cx.views[index].running -= 1;
        let answer = match task {
            Task::Media(job) => {
                *job.buffer(buffers) = buffer;
                let has_compared = result.is_ok() && job.step == Step::Compare { then_write: true };
                let answer = (result != Err(TOO_LATE)).then(|| {
                    let nanos = cx.now.0.saturating_sub(arrived.0);
                    job.count(tenant.tallies.of(cx.worker), result, nanos);
                    job.count(job.namespace.tallies.of(cx.worker), result, nanos);
                    job.advance(cx.worker, result, buffers)
                });
                match coordination.as_deref_mut() {
                    Some(Coordination { partner: Some(write), .. }) if has_compared => {
                        buffers.input = write.data.take()
                    }
                    Some(Coordination { partner: None, turn, .. }) => *turn = None,
                    _ => {}
                }
                answer.flatten()
            }
            Task::Reserve(reserving) => reserving.written(cx, binding, result),
            _ => unreachable!("{BOUND}"),
        };
        let (is_overdue, is_stalled) = coordination.as_mut().map_or((false, false), |it| {
            (it.drains, it.barrier) = Default::default();
            (it.is_overdue, it.is_stalled)
        });
        *since = cx.now;
        self.overdue -= usize::from(is_overdue);
        if is_stalled {
            cx.views[index].stalled -= 1;
            cx.waker.wake_by_ref();
        }
        match answer {
            _ if !is_open => {
                self.requests.remove(tag.into());
                subsystem.roster.landed(self.place, tag, cx.now);
            }
            _ if is_overdue => _ = self.requests.remove(tag.into()),
            Some(answer) => self.complete(cx, tag, answer),
            None => self.submit(cx, tag),
        }
    }

    /// Counts its host among the users of the namespace on which a request's operation has succeeded.
    #[inline]
    fn report_use(&mut self, cx: &Context<impl Io>, tag: u16) {
        let Task::Media(job) = &self.requests[tag.into()].task else { return };
        let Binding { subsystem, controller, .. } = self.binding.as_ref().expect(BOUND);
        let (claim, host) = (job.claim().expect(BOUND), &controller.host.id);
        let user = User { controller, roster: &subsystem.roster };
        if job.changes_blocks() {
            self.reported.write(claim.namespace, user, cx.now, || {
                let rules = claim.namespace.gate.rules();
                rules.reservations.allows(host, true)
                    && self.holds.permit(claim, host, &rules).is_ok()
            });
        } else if claim.need == Need::Read {
            self.reported.read(claim.namespace, user, cx.now);
        }
    }

    /// Makes `drain` wait for the operations that it affects, and aborts what it aborts.
    pub(crate) fn enlist(&mut self, cx: &Context<impl Io>, drain: &Arc<Drain>) {
        let Some(binding @ Binding { controller, .. }) = &self.binding else { return };
        if let Cause::Rules { .. } = drain.cause {
            self.reported.clear();
        }
        for (_, request) in &mut self.requests {
            let claim = request.task.claim();
            let Some(claim) = claim.filter(|it| drain.namespaces.contains(&it.namespace.index))
            else {
                continue;
            };
            let is_affected = match (&drain.cause, &request.task) {
                (Cause::Bytes(bytes), Task::Media(job)) => {
                    job.changes_blocks() && overlap(bytes, &job.bytes)
                }
                (Cause::Bytes(_), _) => false,
                (Cause::Rules { aborted }, _) if aborted.contains(&controller.host.id) => {
                    request.coordination.get_or_insert_default().aborted =
                        Some(Status::PREEMPTED.permanent());
                    true
                }
                // Its host may send it again to the other target, and follow it with newer writes.
                // So it must not start even if the namespace comes back.
                (Cause::Rules { .. }, _) if cx.views[claim.namespace.index].disk.is_none() => {
                    let aborted = &mut request.coordination.get_or_insert_default().aborted;
                    aborted.get_or_insert(Status::ANA_INACCESSIBLE);
                    true
                }
                (Cause::Rules { .. }, _) => {
                    let view = &cx.views[claim.namespace.index];
                    self.is_expelled
                        || request.task.is_granted(binding).is_err()
                        || view.permits(controller, claim).is_err()
                        || self.holds.permit(claim, &controller.host.id, &view.rules).is_err()
                }
            };
            if is_affected && request.stage == Stage::OnDisk {
                // A stalled operation must not collect one for each command that has given up on it.
                let drains = &mut request.coordination.get_or_insert_default().drains;
                drains.retain(|drain| drain.is_awaited());
                drains.push(drain.clone());
                // Whoever waits for the drain may give up, and these blocks must then stay in order.
                if let Cause::Rules { .. } = drain.cause {
                    request.hold_blocks();
                }
            }
        }
    }
}

const BOUND: &str = "only a bound queue's command to a namespace gets to the gate";
