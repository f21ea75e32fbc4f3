//! Taking each disk operation of a request through the gate, to the disk and back.
//!
//! The gate is the last check before an operation starts: the host may still do it, no evicted
//! queue is still open, and no earlier write to the same bytes must land first.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use farblock_backend::{Errno, LEASE_LAPSED, LEASE_LOST, TOO_LATE};
use farblock_fabric::Buf;
use farblock_fabric::io::Io;
use farblock_nvme::Status;

use super::Queue;
use super::channel::GateResult;
use super::request::{Coordination, Request, Stage, Task};
use super::worker_context::WorkerContext;
use crate::commands::nvm::{Buffers, NvmCommand, NvmStep};
use crate::commands::{QueueContext, Response};
use crate::ids::RequestId;
use crate::mailbox::{Cause, Drain, Draining};
use crate::namespace::range_lock::{RangeLock, overlap};

/// How long after its arrival a large discard may still start, and a large Write Zeroes.
const DISCARD_START: Duration = Duration::from_secs(10);
const ZERO_START: Duration = Duration::from_secs(20);

/// After this long a discard skips the rest of its ranges, which the specification allows.
const DISCARD_END: Duration = Duration::from_secs(20);

const BOUND: &str = "only a bound queue's command to a namespace gets to the gate";

impl Queue {
    /// Starts a request's next disk operation, if the gate allows it.
    #[inline(always)]
    pub(super) fn submit(&mut self, cx: &mut WorkerContext<impl Io>, mut request: Box<Request>) {
        let (id, context) = (self.id(request.tag), self.state.context().expect(BOUND));
        match check_gate(cx, context, id, &mut request) {
            GateResult::Started => {
                request.since = cx.now;
                self.requests.park(request, Stage::OnDisk);
            }
            GateResult::Wait => {
                cx.gated.push(id);
                self.requests.park(request, Stage::AtGate);
            }
            GateResult::Again => self.submit_any(cx, request),
            GateResult::Respond(status, result) => {
                self.complete(cx, request, Response { status, result, data: None });
            }
        }
    }

    /// [`Self::submit`], for the callers that need no copy of their own.
    #[inline(never)]
    pub(super) fn submit_any(&mut self, cx: &mut WorkerContext<impl Io>, request: Box<Request>) {
        self.submit(cx, request);
    }

    /// Takes a request that waits at the gate to the gate again.
    pub(crate) fn retry_gate(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) {
        let request = self.requests.take(tag);
        self.submit_any(cx, request);
    }

    #[inline(always)]
    pub(crate) fn disk_done(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        result: Result<(), Errno>,
        buffer: Option<Buf>,
    ) {
        let (is_open, mut request) = (self.is_open(), self.requests.take(tag));
        let Request { task, buffers, coordination, since, arrived, .. } = &mut *request;
        let context = self.state.context().expect(BOUND);
        let (index, status) = match task {
            Task::Nvm(nvm) => {
                *nvm.buffer(buffers) = buffer;
                if is_open && result.is_ok() {
                    context.report_use(nvm.access_check(), nvm.changes_blocks(), cx.now);
                }
                let index = nvm.namespace.index;
                let was_compare = matches!(nvm.step, NvmStep::Compare { then_write: true });
                let mut status = None;
                if let Err(error @ (LEASE_LAPSED | LEASE_LOST)) = result {
                    // A fused Write must not be sent again if it may have been carried out.
                    let is_fused = coordination.as_ref().is_some_and(|it| it.second.is_some());
                    status = Some(match is_fused && !was_compare && error == LEASE_LOST {
                        true => Status::INTERRUPTED.permanent(),
                        false => Status::ANA_INACCESSIBLE,
                    });
                } else if result != Err(TOO_LATE) {
                    let nanos = [*arrived, *since].map(|it| cx.now.0.saturating_sub(it.0));
                    nvm.count(&context.tenant, cx.worker, result, nanos);
                    status = nvm.advance(cx.worker, result, buffers);
                }
                match coordination.as_deref_mut() {
                    Some(Coordination { second: Some(write), .. })
                        if was_compare && result.is_ok() =>
                    {
                        buffers.input = write.data.take()
                    }
                    Some(Coordination { second: None, guard, .. }) => *guard = None,
                    _ => {}
                }
                (index, status)
            }
            Task::Reservation(change) => {
                (change.namespace.index, change.written(cx, context, result))
            }
            _ => unreachable!("{BOUND}"),
        };
        cx.channels[index].running -= 1;
        *since = cx.now;
        let mut is_abandoned = !is_open;
        if let Some(coordination) = coordination {
            (coordination.drains, coordination.barrier) = Default::default();
            is_abandoned |= coordination.is_overdue;
            self.overdue -= usize::from(coordination.is_overdue);
            if coordination.is_stalled {
                cx.channels[index].stalled -= 1;
                cx.waker.wake_by_ref();
            }
        }
        let response = match (status, task) {
            _ if is_abandoned => return self.requests.release(request),
            (None, _) => return self.submit_any(cx, request),
            (Some(Status::SUCCESS), Task::Nvm(nvm)) => nvm.success(buffers),
            (Some(status), _) => status.into(),
        };
        self.complete(cx, request, response);
    }

    /// Puts the writes that a closing queue leaves running at the front of their write locks.
    /// What this gives tells when they have all completed.
    pub(super) fn orphan_writes(&mut self) -> Draining {
        let (drain, draining) = Drain::local();
        for request in self.requests.iter_mut() {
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
            context.epoch += 1;
        }
        for request in self.requests.iter_mut() {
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

/// The gate. Every disk operation of every request passes here.
#[inline(always)]
fn check_gate(
    cx: &mut WorkerContext<impl Io>,
    context: &QueueContext,
    id: RequestId,
    request: &mut Request,
) -> GateResult {
    let permitted = request.check_access(context, &cx.channels);
    let Request { task, command, buffers, coordination, arrived, .. } = request;
    let nvm = match task {
        Task::Nvm(nvm) => nvm,
        Task::Reservation(change) => return change.check_gate(cx, context, id, command, permitted),
        _ => unreachable!("{BOUND}"),
    };
    nvm.note_cache_epoch(cx.channels[nvm.namespace.index].cache_epoch);
    match nvm.step {
        NvmStep::Done => {
            return permitted.map_or_else(GateResult::end, |()| {
                GateResult::Respond(Status::SUCCESS, nvm.result())
            });
        }
        NvmStep::Confirm { .. } => return confirm_flush(cx, nvm, coordination, buffers),
        NvmStep::Discard { .. } | NvmStep::Zero { .. } if permitted.is_ok() => {
            if let Some(result) = check_bulk(nvm, coordination, cx.now.since(*arrived), &cx.waker) {
                return result;
            }
        }
        _ => {}
    }
    let namespace = nvm.namespace.index;
    let channel = &cx.channels[namespace];
    let disk = match (permitted, channel.disk) {
        (Err(status), _) => return GateResult::end(status),
        (Ok(()), Some(disk)) => disk,
        (Ok(()), None) => {
            nvm.skip();
            return GateResult::Again;
        }
    };
    // `cx.now` was read after the command arrived. So a controller that its host took for expired
    // when it sent the command has expired by then, however long this thread was paused.
    if !context.subsystem.controllers.is_open(cx.now) || channel.stalled > 0 {
        return GateResult::Wait;
    }
    let write_lock = &nvm.namespace.state.write_lock;
    let must_lock = match nvm.step {
        NvmStep::Compare { then_write: true } | NvmStep::Flush { .. } => true,
        _ if nvm.changes_blocks() => write_lock.overlaps(&nvm.bytes),
        // A read waits for an orphan too. The host never heard how that write ended, and must not
        // see the blocks change after it has read them.
        _ => write_lock.overlaps_orphan(&nvm.bytes),
    };
    if must_lock && !lock(cx, nvm, coordination.get_or_insert_default()) {
        return GateResult::Wait;
    }
    cx.start(id, &context.controller, (namespace, disk), nvm.operation(buffers));
    GateResult::Started
}

/// Enters a step in the lock that orders it. True once the step may start.
#[inline(never)]
fn lock(cx: &WorkerContext<impl Io>, nvm: &NvmCommand, coordination: &mut Coordination) -> bool {
    let Coordination { guard, bulk_guard, draining, .. } = coordination;
    let state = &nvm.namespace.state;
    if let NvmStep::Flush { .. } = nvm.step {
        (*guard, *bulk_guard) = (Some(state.flush_lock.enqueue(RangeLock::EVERYTHING)), None);
        return true;
    }
    let guard = guard.get_or_insert_with(|| state.write_lock.enqueue(nvm.bytes.clone()));
    let drain = || cx.drain(nvm.namespace.index, Cause::Bytes(nvm.bytes.clone()));
    guard.is_granted(&cx.waker)
        && (nvm.step != NvmStep::Compare { then_write: true }
            || draining.get_or_insert_with(drain).is_over())
}

/// Moves a flush on, once the flushes that ran beside it have ended.
#[inline(never)]
fn confirm_flush(
    cx: &WorkerContext<impl Io>,
    nvm: &mut NvmCommand,
    coordination: &mut Option<Box<Coordination>>,
    buffers: &mut Buffers,
) -> GateResult {
    let enqueue = || nvm.namespace.state.flush_lock.enqueue(RangeLock::EVERYTHING);
    if !coordination.get_or_insert_default().guard.get_or_insert_with(enqueue).is_granted(&cx.waker)
    {
        return GateResult::Wait;
    }
    *coordination = None;
    match nvm.advance(cx.worker, Ok(()), buffers) {
        None => GateResult::Again,
        Some(Status::SUCCESS) => GateResult::Respond(Status::SUCCESS, nvm.result()),
        Some(status) => GateResult::end(status),
    }
}

/// Decides on a discard or Write Zeroes that arrived `age` ago. `None` if its next step may go on.
///
/// A large one can keep a healthy drive busy for longer than a host waits. So a namespace runs one
/// at a time, and each one that starts also finishes. A command that gets the lock too late for
/// that fails with a path error, and its host sends it again.
#[inline(never)]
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
        Some(GateResult::end(Status::INTERNAL_PATH_ERROR))
    } else {
        None
    }
}
