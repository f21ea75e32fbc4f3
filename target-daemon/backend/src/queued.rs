//! The channel of every backend that uses the ring: it bounds how many operations run at once,
//! checks their deadlines, and takes each through its steps.

use std::collections::VecDeque;
use std::mem;

use farblock_fabric::{ForeignCqe, Ring, Timestamp};
use io_uring::squeue::Entry128;
use rustix::io::Errno;
use slab::Slab;

use crate::channel::{
    Channel, CompletionPort, Completions, DiskCompletion, DiskRequest, DiskResult, TOO_LATE,
    split_token,
};
use crate::in_flight::{InFlight, Step};

pub(crate) enum Action {
    /// By a ring entry. It names no memory but the operation's buffer, or memory that is static.
    Entry(Entry128),
    /// On another thread, because the ring has no entry for it.
    Blocking(Box<dyn FnOnce() -> DiskResult + Send>),
}

/// What differs among the backends that use the ring.
pub(crate) trait Driver {
    /// The first way to discard that it tries.
    const DISCARD: Step;
    /// How many steps that hold a thread may run at once.
    const MAX_SLOW_STEPS: usize = 8;

    fn action(&mut self, operation: &mut InFlight, ring: &mut Ring) -> Action;

    /// Takes the result of an action, as a CQE gives it. `None` if the operation needs another.
    #[inline]
    fn completed(&mut self, operation: &mut InFlight, result: i32) -> Option<DiskResult> {
        operation.advance(result)
    }
}

/// A limit on the running steps of one kind, and the operations that wait for it.
struct Limit {
    free: usize,
    waiting: VecDeque<usize>,
}

pub(crate) struct QueuedChannel<D> {
    driver: D,
    port: CompletionPort,
    /// By tag.
    operations: Slab<InFlight>,
    /// For reads and writes, and for slow steps.
    limits: [Limit; 2],
    /// The operations whose next step starts in the next poll.
    ready: VecDeque<usize>,
}

impl<D: Driver> QueuedChannel<D> {
    pub(crate) fn new(driver: D, port: CompletionPort) -> Self {
        let limits = [port.max_transfers, D::MAX_SLOW_STEPS]
            .map(|free| Limit { free, waiting: VecDeque::new() });
        Self { driver, port, operations: Slab::new(), limits, ready: VecDeque::new() }
    }

    #[inline(always)]
    fn acquire(&mut self, tag: usize, is_slow: bool) {
        let limit = &mut self.limits[usize::from(is_slow)];
        if limit.free == 0 {
            limit.waiting.push_back(tag);
        } else {
            limit.free -= 1;
            self.ready.push_back(tag);
        }
    }

    #[inline(always)]
    fn release(&mut self, is_slow: bool) {
        let limit = &mut self.limits[usize::from(is_slow)];
        match limit.waiting.pop_front() {
            Some(next) => self.ready.push_back(next),
            None => limit.free += 1,
        }
    }

    #[cold]
    fn spawn(&mut self, tag: usize, work: Box<dyn FnOnce() -> DiskResult + Send>) -> DiskResult {
        let (port, deadline) = (self.port.clone(), self.operations[tag].deadline);
        let run = move || {
            // `work` is dropped before the post either way, so it never keeps the storage locked.
            let result = Some(work).filter(|_| Timestamp::now() < deadline).map(|work| work());
            port.post(tag as u32, result.unwrap_or(Err(TOO_LATE)));
            port.wake();
        };
        self.port.threads.run(Box::new(run)).map_err(|_| Errno::AGAIN)?;
        self.operations[tag].is_on_thread = true;
        Ok(())
    }

    #[inline(always)]
    fn step_completed(&mut self, tag: usize, result: i32, completions: &mut Completions) {
        let operation = &mut self.operations[tag];
        let was_slow = operation.step.is_slow();
        match self.driver.completed(operation, result) {
            Some(result) => self.finish(tag, was_slow, result, completions),
            None if operation.step.is_slow() == was_slow => self.ready.push_back(tag),
            None => {
                self.release(was_slow);
                self.acquire(tag, !was_slow);
            }
        }
    }

    #[inline(always)]
    fn finish(
        &mut self,
        tag: usize,
        is_slow: bool,
        result: DiskResult,
        completions: &mut Completions,
    ) {
        self.release(is_slow);
        let InFlight { token, buffer, .. } = self.operations.remove(tag);
        completions.push_back(DiskCompletion { token, result, buffer });
    }
}

impl<D: Driver> Channel for QueuedChannel<D> {
    fn submit(&mut self, request: DiskRequest, _: &mut Completions) {
        let operation = InFlight::new(request, D::DISCARD);
        let is_slow = operation.step.is_slow();
        let tag = self.operations.insert(operation);
        self.acquire(tag, is_slow);
    }

    /// The caller submits the entries at once, so almost no time passes between the check of a
    /// deadline and the kernel.
    fn start(&mut self, ring: &mut Ring, completions: &mut Completions) {
        let mut now = None;
        while let Some(tag) = self.ready.pop_front() {
            if ring.is_full() {
                ring.submit();
                now = None;
            }
            let operation = &mut self.operations[tag];
            let step = operation.step;
            if step.changes_blocks()
                && *now.get_or_insert_with(Timestamp::now) >= operation.deadline
            {
                self.finish(tag, step.is_slow(), Err(TOO_LATE), completions);
                continue;
            }
            match self.driver.action(operation, ring) {
                // SAFETY: `self.operations` keeps the buffer until the CQE, and is leaked if this
                // channel is dropped before then.
                Action::Entry(entry) => unsafe {
                    ring.push_foreign(entry, self.port.ring_token(tag as u32));
                },
                Action::Blocking(work) => {
                    if let Err(error) = self.spawn(tag, work) {
                        self.finish(tag, step.is_slow(), Err(error), completions);
                    }
                }
            }
        }
    }

    fn ring_completed(&mut self, cqe: ForeignCqe, completions: &mut Completions) {
        self.step_completed(split_token(cqe.token()).1 as usize, cqe.result(), completions);
    }

    fn thread_completed(&mut self, tag: u32, result: DiskResult, completions: &mut Completions) {
        assert!(mem::take(&mut self.operations[tag as usize].is_on_thread));
        let result = result.map_or_else(|error| -error.raw_os_error(), |()| 0);
        self.step_completed(tag as usize, result, completions);
    }

    fn is_idle(&self) -> bool {
        self.operations.is_empty()
    }
}

impl<D> Drop for QueuedChannel<D> {
    fn drop(&mut self) {
        if !self.operations.is_empty() {
            // A drive may still use these buffers, however long after the ring is closed.
            mem::forget(mem::take(&mut self.operations));
        }
    }
}
