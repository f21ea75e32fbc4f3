//! The course of a job: its wait, its ramp, its passes, and the reads that verify them.

use std::sync::atomic::Ordering::Relaxed;
use std::{iter, mem};

use farblock_fabric::Timestamp;

use super::Outcome;
use super::depth_search::DepthSearch;
use super::worker::{Expect, Worker};
use crate::engine::{Engine, Failure};
use crate::job::{Direction, Pacing};
use crate::workload::{Access, Workload};

/// A workload, and how many passes are left of it.
struct Passes {
    workload: Workload,
    left: u64,
}

impl<E: Engine> Worker<'_, E> {
    /// Runs the whole job, once `start` has returned.
    pub fn run(mut self, start: impl FnOnce()) -> Outcome {
        let (job, awaited) = (self.setup.job, mem::take(&mut self.setup.awaited));
        let mut workload = Workload::new(job, self.setup.regions, self.setup.seed);
        start();
        let released = Timestamp::now();
        self.idle(released + job.startdelay, || false);
        self.idle(Timestamp::NEVER, || awaited.iter().all(|it| it.has_ended.load(Relaxed)));
        let delay = Timestamp::now().since(released);
        self.setup.control.has_started.store(true, Relaxed);
        if !job.ramp_time.is_zero() && !job.data.verify_only {
            self.ramp(&mut workload);
        }

        let begin = self.recorder.start(delay);
        let deadline = if job.runtime.is_zero() { Timestamp::NEVER } else { begin + job.runtime };
        let mut passes =
            Passes { workload, left: if job.time_based { u64::MAX } else { job.loops } };
        let reads_back = job.data.verifies() && job.data.do_verify;
        self.restart_rates();
        if reads_back && job.pattern.directions.contains(&Direction::Write) {
            while self.can_go_on(&passes, deadline) {
                self.verified_pass(&mut passes, deadline);
            }
        } else if !job.pacing.latency_target.is_zero() {
            self.search_depth(&mut passes, deadline);
        } else {
            self.transfer(&mut passes, (deadline, u64::MAX), job.ends_with_flush());
        }
        let failure = self.failure.or(self.engine.finish().err());
        let mut stats = self.recorder.finish();
        if reads_back && job.data.verify_backlog > 0 {
            // Writes and reads have taken turns all along, so each has had the whole time.
            stats.give_each_direction_the_runtime();
        }
        Outcome { stats, failure, steady_state: None }
    }

    fn can_go_on(&self, passes: &Passes, deadline: Timestamp) -> bool {
        passes.left > 0 && self.now < deadline && !self.is_stopped()
    }

    fn restart_rates(&mut self) {
        self.pacer.iter_mut().for_each(|pacer| pacer.restart(Timestamp::now()));
    }

    fn ramp(&mut self, workload: &mut Workload) {
        let (job, mut ramp) =
            (self.setup.job, Passes { workload: workload.clone(), left: u64::MAX });
        self.restart_rates();
        self.transfer(
            &mut ramp,
            (Timestamp::now() + job.ramp_time, u64::MAX),
            job.ends_with_flush(),
        );
        // Carry on from the ramp, whose offsets may be cached by now. With `verify`, start afresh
        // instead, so that a later `verify_only` run replays the same offsets.
        if !job.data.verifies() {
            ramp.workload.rewind();
            *workload = ramp.workload;
        }
        self.writes.fill((0, 0));
        self.setup.stamp = self.setup.stamp.wrapping_add(1);
    }

    /// Runs passes without draining the queue, until a time or a number of writes. Returns how many
    /// writes there were.
    fn transfer(
        &mut self,
        passes: &mut Passes,
        (deadline, most): (Timestamp, u64),
        flush: bool,
    ) -> u64 {
        let (job, Passes { workload, left }, mut writes) = (self.setup.job, passes, 0);
        let only_reads = job.pattern.directions == [Direction::Read];
        let checks = job.data.verifies() && job.data.do_verify && only_reads;
        self.expect = if checks { Expect::AnyRun } else { Expect::Anything };
        self.run_phase(deadline, flush, |forced| {
            if writes == most {
                return None;
            }
            let access = workload.next(forced).or_else(|| {
                *left -= 1;
                workload.rewind();
                if *left > 0 { workload.next(forced) } else { None }
            })?;
            writes += u64::from(access.direction != Direction::Read);
            Some(access)
        });
        writes
    }

    fn flush_if_asked(&mut self) {
        let pacer = self.pacer.take();
        self.run_phase(Timestamp::NEVER, self.setup.job.ends_with_flush(), |_| None);
        self.pacer = pacer;
    }

    /// Writes a pass, or as much as there is time for, and reads back all that was written.
    fn verified_pass(&mut self, passes: &mut Passes, deadline: Timestamp) {
        let (job, mut replay) = (self.setup.job, passes.workload.clone());
        let later = mem::replace(&mut passes.left, 1) - 1;
        if job.data.verify_only {
            self.read_back(&mut passes.workload, u64::MAX);
            passes.workload.rewind();
        } else if job.data.verify_backlog == 0 {
            self.restart_rates();
            let writes = self.transfer(passes, (deadline, u64::MAX), job.ends_with_flush());
            self.read_back(&mut replay, writes);
        } else {
            let (backlog, batch) = (job.data.verify_backlog, job.data.verify_backlog_batch);
            let mut unread = 0;
            while self.can_go_on(passes, deadline) {
                unread += self.transfer(passes, (deadline, backlog - unread), false);
                let count = if batch == 0 { unread } else { batch.min(unread) };
                self.read_back(&mut replay, count);
                unread -= count;
            }
            self.flush_if_asked();
            self.read_back(&mut replay, unread);
        }
        passes.left = later;
        self.setup.stamp = self.setup.stamp.wrapping_add(1);
    }

    /// Checks the next `writes` writes of `replay`, as fast as it can.
    fn read_back(&mut self, replay: &mut Workload, mut writes: u64) {
        self.expect =
            if self.setup.job.data.verify_only { Expect::AnyRun } else { Expect::ThisPass };
        let pacer = self.pacer.take();
        self.run_phase(Timestamp::NEVER, false, |_| {
            writes = writes.checked_sub(1)?;
            let write =
                iter::from_fn(|| replay.next(None)).find(|it| it.direction != Direction::Read)?;
            Some(Access { direction: Direction::Read, ..write })
        });
        self.pacer = pacer;
    }

    /// Tries a depth in each `latency_window`. The results are those of a last window at the best.
    fn search_depth(&mut self, passes: &mut Passes, deadline: Timestamp) {
        let Pacing { latency_target, latency_window, latency_percentile, .. } =
            self.setup.job.pacing;
        let (mut search, mut is_last) = (DepthSearch::new(self.setup.job.iodepth), false);
        // How many I/Os have met the target, and how many there were.
        let counts = |worker: &Self| {
            let buckets = worker.recorder.stats.flows.iter().flat_map(|it| it.latencies.buckets());
            buckets.fold((0, 0), |(met, all), (latency, count)| {
                (
                    met + count * u64::from(u128::from(latency) <= latency_target.as_nanos()),
                    all + count,
                )
            })
        };
        while self.can_go_on(passes, deadline) {
            let (before, depth) = (counts(self), search.depth);
            self.set_depth(depth);
            self.transfer(
                passes,
                (deadline.min(Timestamp::now() + latency_window), u64::MAX),
                false,
            );
            self.recorder.stats.found_depth = Some(depth);
            let after = counts(self);
            let percent =
                100. * after.0.saturating_sub(before.0) as f64 / (after.1 - before.1).max(1) as f64;
            let has_met_target = percent >= latency_percentile.unwrap_or(100.);
            if !has_met_target
                && depth == 1
                && latency_percentile.is_none_or(|it| it == 100.)
                && after.1 > before.1
            {
                let text = "an I/O took longer than latency_target, even at a depth of 1";
                self.failure.get_or_insert(Failure::new(libc::ETIMEDOUT, text));
            }
            if search.step(has_met_target) && self.can_go_on(passes, deadline) {
                if mem::replace(&mut is_last, true) {
                    break;
                }
                self.recorder.clear();
            }
        }
        self.flush_if_asked();
    }
}
