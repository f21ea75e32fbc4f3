//! Taking each disk operation of a request through the gate, to the disk and back.
//!
//! The gate is the last check before an operation starts: the host may still do it, no evicted
//! queue is still open, and no earlier write to the same bytes must land first.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use farblock_backend::{DiskRequest, Errno, TOO_LATE};
use farblock_fabric::Buf;
use farblock_fabric::io::Io;
use farblock_nvme::Status;

use super::Queue;
use super::channel::GateResult;
use super::request::{Coordination, Request, Stage, Task};
use super::worker_context::WorkerContext;
use crate::commands::nvm::{NvmCommand, NvmStep};
use crate::commands::{QueueContext, Response};
use crate::mailbox::{Cause, Drain, Draining};
use crate::namespace::range_lock::{RangeLock, overlap};
use crate::namespace::{AccessCheck, AccessType};

/// How long after its arrival a large discard may still start, and a large Write Zeroes.
const DISCARD_START: Duration = Duration::from_secs(10);
const ZERO_START: Duration = Duration::from_secs(20);

/// After this long a discard skips the rest of its ranges, which the specification allows.
const DISCARD_END: Duration = Duration::from_secs(20);

const BOUND: &str = "only a bound queue's command to a namespace gets to the gate";

impl Queue {
    /// Whether the host's grant, the ANA state, the reservations and the queue's holds allow a
    /// request, and it has not been aborted.
    pub(super) fn check_access(&self, cx: &WorkerContext<impl Io>, tag: u16) -> Result<(), Status> {
        let (request, Some(context)) = (&self.requests[tag.into()], self.state.context()) else {
            return Ok(());
        };
        request.task.check_grant(context)?;
        match request.task.access_check() {
            None | Some(AccessCheck { access_type: AccessType::Storage, .. }) => return Ok(()),
            Some(check) => cx.channels[check.namespace.index].check_access(context, check)?,
        }
        request.coordination.as_ref().and_then(|it| it.aborted).map_or(Ok(()), Err)
    }

    /// Starts a request's next disk operation, if the gate allows it.
    pub(crate) fn submit(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) {
        let result = self.check_gate(cx, tag);
        let (id, request) = (self.id(tag), &mut self.requests[tag.into()]);
        match result {
            GateResult::Start(disk, operation) => {
                let QueueContext { controller, .. } = self.state.context().expect(BOUND);
                cx.channels[request.task.access_check().expect(BOUND).namespace.index].running += 1;
                (request.stage, request.since) = (Stage::OnDisk, cx.now);
                // The process may be paused before the kernel has the operation, and the controller
                // may expire meanwhile.
                let (token, deadline) = (id.token(), controller.expiry());
                cx.disks.submit(disk, DiskRequest { operation, token, deadline });
            }
            GateResult::Wait => {
                request.stage = Stage::AtGate;
                cx.gated.push(id);
            }
            GateResult::Again => self.submit(cx, tag),
            GateResult::Respond(response) => self.complete(cx, tag, response),
        }
    }

    fn check_gate(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) -> GateResult {
        let permitted = self.check_access(cx, tag);
        let Request { task, command, buffers, coordination, arrived, .. } =
            &mut self.requests[tag.into()];
        let context = self.state.context().expect(BOUND);
        let nvm = match task {
            Task::Nvm(nvm) => nvm,
            Task::Reservation(change) => return change.check_gate(cx, context, command, permitted),
            _ => unreachable!("{BOUND}"),
        };
        if let Some(index) = nvm.access_check().map(|check| check.namespace.index) {
            nvm.note_cache_epoch(cx.channels[index].cache_epoch);
        }
        if nvm.step == NvmStep::Done {
            return GateResult::Respond(permitted.map_or_else(Response::from, |()| nvm.success()));
        }
        if matches!(nvm.step, NvmStep::Discard { .. } | NvmStep::Zero { .. })
            && permitted.is_ok()
            && let Some(result) = check_bulk(nvm, coordination, cx.now.since(*arrived), &cx.waker)
        {
            return result;
        }
        let namespace = &*nvm.namespace;
        let (state, channel) = (&namespace.state, &cx.channels[namespace.index]);
        let mut has_lock = |lock: &Arc<RangeLock>, bytes| {
            let guard = &mut coordination.get_or_insert_default().guard;
            guard.get_or_insert_with(|| lock.enqueue(bytes)).is_granted(&cx.waker)
        };
        if let NvmStep::Confirm { .. } = nvm.step {
            if !has_lock(&state.flush_lock, RangeLock::EVERYTHING) {
                return GateResult::Wait;
            }
            *coordination = None;
            let response = nvm.advance(cx.worker, Ok(()), buffers);
            return response.map_or(GateResult::Again, GateResult::Respond);
        }
        let disk = match (permitted, channel.disk) {
            (Err(status), _) => return GateResult::Respond(status.into()),
            (Ok(()), Some(disk)) => disk,
            (Ok(()), None) => {
                nvm.skip();
                return GateResult::Again;
            }
        };
        // This thread may have been paused since `cx.now` was read.
        let now = if nvm.changes_blocks() { cx.io.now() } else { cx.now };
        if !context.subsystem.controllers.is_open(now) || channel.stalled > 0 {
            return GateResult::Wait;
        }
        match nvm.step {
            NvmStep::Compare { then_write: true } => {
                if !has_lock(&state.write_lock, nvm.bytes.clone()) {
                    return GateResult::Wait;
                }
                let drain = || cx.drain(namespace.index, Cause::Bytes(nvm.bytes.clone()));
                let draining =
                    coordination.get_or_insert_default().draining.get_or_insert_with(drain);
                if !draining.is_over() {
                    return GateResult::Wait;
                }
            }
            NvmStep::Flush { .. } => {
                let it = coordination.get_or_insert_default();
                (it.guard, it.bulk_guard) =
                    (Some(state.flush_lock.enqueue(RangeLock::EVERYTHING)), None);
            }
            _ => {
                // A read waits for an orphan too. The host never heard how that write ended, and
                // must not see the blocks change after it has read them.
                let must_lock = match nvm.changes_blocks() {
                    true => state.write_lock.overlaps(&nvm.bytes),
                    false => state.write_lock.overlaps_orphan(&nvm.bytes),
                };
                if must_lock && !has_lock(&state.write_lock, nvm.bytes.clone()) {
                    return GateResult::Wait;
                }
            }
        }
        GateResult::Start(disk, nvm.operation(buffers))
    }

    pub(crate) fn disk_done(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        result: Result<(), Errno>,
        buffer: Option<Buf>,
    ) {
        let is_open = self.is_open();
        let Request { task, buffers, coordination, since, arrived, .. } =
            &mut self.requests[tag.into()];
        let context = self.state.context_mut().expect(BOUND);
        let index = task.access_check().expect(BOUND).namespace.index;
        cx.channels[index].running -= 1;
        let response = match task {
            Task::Nvm(nvm) => {
                *nvm.buffer(buffers) = buffer;
                if is_open && result.is_ok() {
                    let check = nvm.access_check().expect(BOUND);
                    context.report_use(check, nvm.changes_blocks(), cx.now);
                }
                let has_compared =
                    result.is_ok() && nvm.step == NvmStep::Compare { then_write: true };
                let response = (result != Err(TOO_LATE)).then(|| {
                    let nanos = cx.now.0.saturating_sub(arrived.0);
                    nvm.count(context.tenant.stats.of(cx.worker), result, nanos);
                    nvm.count(nvm.namespace.stats.of(cx.worker), result, nanos);
                    nvm.advance(cx.worker, result, buffers)
                });
                match coordination.as_deref_mut() {
                    Some(Coordination { second: Some(write), .. }) if has_compared => {
                        buffers.input = write.data.take()
                    }
                    Some(Coordination { second: None, guard, .. }) => *guard = None,
                    _ => {}
                }
                response.flatten()
            }
            Task::Reservation(change) => change.written(cx, context, result),
            _ => unreachable!("{BOUND}"),
        };
        let (is_overdue, is_stalled) = coordination.as_mut().map_or((false, false), |it| {
            (it.drains, it.barrier) = Default::default();
            (it.is_overdue, it.is_stalled)
        });
        *since = cx.now;
        self.overdue -= usize::from(is_overdue);
        if is_stalled {
            cx.channels[index].stalled -= 1;
            cx.waker.wake_by_ref();
        }
        match response {
            _ if !is_open || is_overdue => _ = self.requests.remove(tag.into()),
            Some(response) => self.complete(cx, tag, response),
            None => self.submit(cx, tag),
        }
    }

    /// Puts the writes that a closing queue leaves running at the front of their write locks.
    /// What this gives tells when they have all completed.
    pub(super) fn orphan_writes(&mut self) -> Draining {
        let (drain, draining) = Drain::local();
        for (_, request) in &mut self.requests {
            // If it hangs, it must not count against the host's depth after a reconnection.
            request.slots = None;
            if let Task::Nvm(nvm) = &request.task
                && nvm.changes_blocks()
            {
                let coordination = request.coordination.get_or_insert_default();
                let write_lock = &nvm.namespace.state.write_lock;
                coordination.barrier = Some(write_lock.insert_orphan(nvm.bytes.clone()));
                coordination.drains.push(drain.clone());
            }
        }
        draining
    }

    /// Makes `drain` wait for the operations that it affects, and aborts what it aborts.
    pub(crate) fn join_drain(&mut self, cx: &WorkerContext<impl Io>, drain: &Arc<Drain>) {
        let Some(context) = self.state.context_mut() else { return };
        if let Cause::Access { .. } = drain.cause {
            context.forget_reported_use();
        }
        for (_, request) in &mut self.requests {
            let check = request.task.access_check();
            let Some(check) = check.filter(|it| drain.namespaces.contains(&it.namespace.index))
            else {
                continue;
            };
            let is_affected = match (&drain.cause, &request.task) {
                (Cause::Bytes(bytes), Task::Nvm(nvm)) => {
                    nvm.changes_blocks() && overlap(bytes, &nvm.bytes)
                }
                (Cause::Bytes(_), _) => false,
                (Cause::Access { aborted }, _) if aborted.contains(&context.controller.host.id) => {
                    request.coordination.get_or_insert_default().aborted =
                        Some(Status::PREEMPTED.permanent());
                    true
                }
                // The host may send the command again to the other target, and follow it with newer
                // writes. So the command must not start here even if the storage comes back.
                (Cause::Access { .. }, _) if cx.channels[check.namespace.index].disk.is_none() => {
                    let aborted = &mut request.coordination.get_or_insert_default().aborted;
                    aborted.get_or_insert(Status::ANA_INACCESSIBLE);
                    true
                }
                (Cause::Access { .. }, _) => {
                    context.is_revoked
                        || request.task.check_grant(context).is_err()
                        || cx.channels[check.namespace.index].check_access(context, check).is_err()
                }
            };
            if is_affected && request.stage == Stage::OnDisk {
                // A stalled operation must not keep the drain of every command that has given up
                // waiting.
                let drains = &mut request.coordination.get_or_insert_default().drains;
                drains.retain(|drain| drain.is_awaited());
                drains.push(drain.clone());
                // The drain's sender may give up waiting, and writes to these blocks must stay in
                // order even then.
                if let Cause::Access { .. } = drain.cause {
                    request.lock_running_write();
                }
            }
        }
    }
}

/// Decides on a discard or Write Zeroes that arrived `age` ago. `None` if its next step may go on.
///
/// A large one can keep a healthy drive busy for longer than a host waits. So a namespace runs one
/// at a time, and each one that starts also finishes. A command that gets the lock too late for
/// that fails with a path error, and its host sends it again.
fn check_bulk(
    nvm: &mut NvmCommand,
    coordination: &mut Option<Box<Coordination>>,
    age: Duration,
    waker: &Waker,
) -> Option<GateResult> {
    let is_discard = matches!(nvm.step, NvmStep::Discard { .. });
    if is_discard && nvm.has_begun && age > DISCARD_END {
        tracing::warn!(
            "{} has not discarded all of a command's blocks in {} s, so the rest keep their space. \
             Let the host discard less at a time",
            nvm.namespace.export.label,
            DISCARD_END.as_secs()
        );
        nvm.end_discard();
        return Some(GateResult::Again);
    } else if nvm.has_begun || !nvm.is_bulk {
        return None;
    }
    let guard = &mut coordination.get_or_insert_default().bulk_guard;
    let guard =
        guard.get_or_insert_with(|| nvm.namespace.state.bulk_lock.enqueue(RangeLock::EVERYTHING));
    if !guard.is_granted(waker) {
        Some(GateResult::Wait)
    } else if age > if is_discard { DISCARD_START } else { ZERO_START } {
        Some(GateResult::Respond(Status::INTERNAL_PATH_ERROR.into()))
    } else {
        None
    }
}
