//! One thread's loop: fill the queue, wait, and count the completions.
//!
//! The clock is read once for each iteration. That reading ends the latency of the I/Os that have
//! just completed and starts that of their replacements, so no time goes uncounted. An I/O
//! allocates nothing, and touches no shared memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use farblock_fabric::Timestamp;
use fastrand::Rng;

use super::progress::{Gauge, Sampler};
use super::rate_limit::RateLimit;
use crate::engine::{Done, Engine, Failure, NO_MEMORY, Operation};
use crate::job::{Direction, Job};
use crate::stats::{Stats, batch_class};
use crate::system::Usage;
use crate::workload::{Access, Workload};
use crate::{verify, watermark};

/// The longest that an idle thread sleeps before it checks for a signal.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Setup<'a> {
    pub job: &'a Job,
    /// One for each file.
    pub regions: &'a [Range<u64>],
    pub seed: u64,
    /// The `verify` stamp of the first pass.
    pub stamp: u64,
    pub stop: &'a AtomicBool,
    pub gauge: &'a Gauge,
}

#[derive(Default)]
pub struct Outcome {
    pub stats: Stats,
    pub failure: Option<Box<Failure>>,
}

/// Room for one I/O in flight. Its index is the I/O's token.
struct Slot<B> {
    file: usize,
    /// `None` for a flush.
    access: Option<Access>,
    since: Timestamp,
    /// One for each of the engine's buffer pools.
    cached: Vec<CachedBuffer<B>>,
}

/// A buffer that is kept for the next I/O, which usually has the same size.
struct CachedBuffer<B> {
    buffer: Option<B>,
    /// It already holds what this job writes: zeroes, or watermarked data.
    is_prepared: bool,
}

/// What the reads of a phase must find.
#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Anything,
    AnyRun,
    ThisPass,
}

pub struct Worker<'a, E: Engine> {
    engine: E,
    setup: Setup<'a>,
    rng: Rng,
    slots: Vec<Slot<E::Buffer>>,
    free: Vec<usize>,
    now: Timestamp,
    expect: Expect,
    rate_limit: Option<RateLimit>,
    writes: Vec<u64>,
    flushes_due: VecDeque<usize>,
    stats: Stats,
    failure: Option<Box<Failure>>,
}

impl<'a, E: Engine> Worker<'a, E> {
    pub fn new(mut engine: E, setup: Setup<'a>) -> Result<Self> {
        let (job, mut rng, now) = (setup.job, Rng::new(), Timestamp::now());
        let bytes = job.largest_block() as usize;
        let (mut slots, files) = (Vec::new(), setup.regions.len());
        for _ in 0..job.iodepth {
            let mut cached = Vec::new();
            for pool in 0..=engine.pool(files - 1) {
                let mut buffer = engine.buffer(pool, bytes).context(NO_MEMORY)?;
                if job.zero_buffers {
                    buffer.fill(0);
                } else {
                    rng.fill(&mut buffer);
                    watermark::apply(&mut buffer);
                }
                cached.push(CachedBuffer { buffer: Some(buffer), is_prepared: true });
            }
            slots.push(Slot { file: 0, access: None, since: now, cached });
        }
        Ok(Self {
            engine,
            setup,
            rng,
            slots,
            free: (0..job.iodepth).rev().collect(),
            now,
            expect: Expect::Anything,
            rate_limit: None,
            writes: vec![0; files],
            flushes_due: VecDeque::new(),
            stats: Stats::default(),
            failure: None,
        })
    }

    /// Runs the whole job, once `start` has returned.
    pub fn run(mut self, start: impl FnOnce()) -> Outcome {
        let job = self.setup.job;
        let mut workload = Workload::new(job, self.setup.regions, self.setup.seed);
        start();
        let begin = Timestamp::now() + job.startdelay;
        while Timestamp::now() < begin && !self.is_stopped() {
            self.engine.wait(begin.min(Timestamp::now() + SIGNAL_CHECK_INTERVAL));
        }
        if !job.ramp_time.is_zero() && !job.verify_only {
            let mut ramp = workload.clone();
            self.run_passes(&mut ramp, u64::MAX, Timestamp::now() + job.ramp_time);
            // Carry on from the ramp, whose offsets may be cached by now. With `verify`, start
            // afresh instead, so that a later `verify_only` run replays the same offsets.
            if !job.verify {
                ramp.rewind();
                workload = ramp;
            }
            self.stats = Stats::default();
            self.writes.fill(0);
            self.setup.stamp = self.setup.stamp.wrapping_add(1);
        }

        let (usage, begin) = (Usage::of_this_thread(), Timestamp::now());
        let deadline = if job.runtime.is_zero() { Timestamp::NEVER } else { begin + job.runtime };
        let passes = if job.time_based { u64::MAX } else { job.loops };
        if job.verify && job.do_verify && job.pattern.directions.contains(&Direction::Write) {
            for _ in 0..passes {
                self.verified_pass(&mut workload, deadline);
                if self.now >= deadline || self.is_stopped() {
                    break;
                }
            }
        } else {
            self.run_passes(&mut workload, passes, deadline);
        }
        self.stats.runtime = Timestamp::now().since(begin);
        self.stats.usage.add(usage, Usage::of_this_thread());
        Outcome { stats: self.stats, failure: self.failure }
    }

    fn is_stopped(&self) -> bool {
        self.failure.is_some() || self.setup.stop.load(Relaxed)
    }

    /// Runs up to `passes` passes without draining the queue, and returns the number of I/Os.
    fn run_passes(&mut self, workload: &mut Workload, mut passes: u64, deadline: Timestamp) -> u64 {
        let job = self.setup.job;
        let only_reads = job.pattern.directions == [Direction::Read];
        if job.verify_only && !only_reads {
            return u64::MAX;
        }
        let checks = job.verify && job.do_verify && only_reads;
        self.expect = if checks { Expect::AnyRun } else { Expect::Anything };
        self.rate_limit = RateLimit::new(job, Timestamp::now());
        let mut count = 0;
        self.run_phase(deadline, job.end_fsync && job.changes_data(), |forced| {
            let access = workload.next(forced).or_else(|| {
                passes -= 1;
                workload.rewind();
                if passes > 0 { workload.next(forced) } else { None }
            });
            count += u64::from(access.is_some());
            access
        });
        count
    }

    /// Writes a pass, or as much as there is time for, and reads back all that was written.
    fn verified_pass(&mut self, workload: &mut Workload, deadline: Timestamp) {
        let mut replay = workload.clone();
        let mut count = self.run_passes(workload, 1, deadline);
        self.expect = if self.setup.job.verify_only { Expect::AnyRun } else { Expect::ThisPass };
        self.rate_limit = None;
        self.run_phase(Timestamp::NEVER, false, |_| {
            loop {
                count = count.checked_sub(1)?;
                let access = replay.next(None)?;
                if access.direction != Direction::Read {
                    return Some(Access { direction: Direction::Read, ..access });
                }
            }
        });
        if self.setup.job.verify_only {
            // `workload` issued no writes, so it must be advanced to the next pass here.
            replay.rewind();
            *workload = replay;
        }
        self.setup.stamp = self.setup.stamp.wrapping_add(1);
    }

    /// Keeps the queue full until `source` is exhausted or time is up, and then drains it.
    fn run_phase(
        &mut self,
        deadline: Timestamp,
        ends_with_flush: bool,
        mut source: impl FnMut(Option<Direction>) -> Option<Access>,
    ) {
        let (begin, counts) = (Timestamp::now(), self.stats.flows.each_ref().map(|it| it.count()));
        self.now = begin;
        let mut sampler = Sampler::new(begin, &self.stats);
        let (mut open, mut last_flush) = (true, ends_with_flush);
        loop {
            open &= self.now < deadline && !self.is_stopped();
            let (mut limit, room) = (Timestamp::NEVER, self.free.len());
            while let Some(&token) = self.free.last() {
                let (file, access) = if let Some(file) = self.flushes_due.pop_front() {
                    (file, None)
                } else if open {
                    let permit =
                        self.rate_limit.as_ref().map_or(Ok(None), |it| it.permit(self.now));
                    match permit.map(&mut source) {
                        Ok(Some(access)) => (access.file, Some(access)),
                        Ok(None) => {
                            open = false;
                            continue;
                        }
                        Err(due) => {
                            limit = due.min(deadline).min(self.now + SIGNAL_CHECK_INTERVAL);
                            break;
                        }
                    }
                } else if last_flush && self.free.len() == self.slots.len() {
                    last_flush = false;
                    self.flushes_due.extend(0..self.writes.len());
                    continue;
                } else {
                    break;
                };
                self.free.pop();
                self.issue(token, file, access);
            }
            if !open && self.free.len() == self.slots.len() {
                break;
            }
            self.poll(limit, room - self.free.len());
            sampler.poll(self.now, &mut self.stats, self.setup.gauge);
        }
        for (flow, before) in self.stats.flows.iter_mut().zip(counts) {
            if flow.count() > before {
                flow.runtime += self.now.since(begin);
            }
        }
    }

    fn poll(&mut self, limit: Timestamp, submitted: usize) {
        let depth = self.slots.len() - self.free.len();
        self.stats.depths[depth.max(1).ilog2().min(6) as usize] += submitted as u64;
        self.engine.wait(limit);
        self.now = Timestamp::now();
        let mut completed = 0;
        while let Some(done) = self.engine.completion() {
            self.complete(done);
            completed += 1;
        }
        self.stats.submitted[batch_class(submitted)] += u64::from(submitted > 0);
        self.stats.completed[batch_class(completed)] += u64::from(completed > 0);
    }

    /// Submits `access`, or a flush if that is `None`.
    #[inline(always)]
    fn issue(&mut self, token: usize, file: usize, access: Option<Access>) {
        let (job, pool) = (self.setup.job, self.engine.pool(file));
        let operation = match access {
            None => Operation::Flush,
            Some(access @ Access { direction, offset, length, .. }) => {
                self.rate_limit.iter_mut().for_each(|rate_limit| rate_limit.count(access));
                if direction == Direction::Trim {
                    Operation::Trim { offset, length }
                } else {
                    // A buffer of the wrong size is freed first, so that the pool has room.
                    let cached = &mut self.slots[token].cached[pool];
                    let fitting = cached.buffer.take().filter(|it| it.len() as u64 == length);
                    let is_prepared = cached.is_prepared && fitting.is_some();
                    cached.is_prepared = direction == Direction::Write;
                    let Some(mut buffer) =
                        fitting.or_else(|| self.engine.buffer(pool, length as usize))
                    else {
                        self.failure.get_or_insert(Failure::new(libc::ENOMEM, NO_MEMORY));
                        return self.free.push(token);
                    };
                    if direction == Direction::Read {
                        Operation::Read { offset, buffer }
                    } else {
                        self.prepare_write(&mut buffer, access, is_prepared);
                        Operation::Write { offset, buffer, durable: job.sync }
                    }
                }
            }
        };
        // Generating and checking data is slow, and must not count as latency.
        let since = if job.verify || job.refill_buffers { Timestamp::now() } else { self.now };
        let slot = &mut self.slots[token];
        (slot.file, slot.access, slot.since) = (file, access, since);
        self.engine.submit(file, operation, token);
    }

    #[inline(always)]
    fn prepare_write(&mut self, data: &mut [u8], access: Access, is_prepared: bool) {
        let (job, writes) = (self.setup.job, &mut self.writes[access.file]);
        *writes += 1;
        let is_due = |every: u64| every > 0 && writes.is_multiple_of(every);
        if is_due(job.fsync) || is_due(job.fdatasync) {
            self.flushes_due.push_back(access.file);
        }
        if job.verify {
            verify::fill(data, access.offset, self.setup.stamp);
        } else if job.zero_buffers {
            if !is_prepared {
                data.fill(0);
            }
        } else if job.refill_buffers {
            self.rng.fill(data);
            watermark::apply(data);
        } else {
            if !is_prepared {
                watermark::apply(data);
            }
            if job.scramble_buffers {
                // Every page differs, so that a deduplicating disk gains nothing.
                data.chunks_mut(4096).for_each(|page| watermark::scramble(page, self.rng.u64(..)));
            }
        }
    }

    fn complete(&mut self, Done { token, result, buffer }: Done<E::Buffer>) {
        let slot = &mut self.slots[token];
        let (file, access) = (slot.file, slot.access);
        let latency = self.now.0.saturating_sub(slot.since.0);
        if buffer.is_some() {
            slot.cached[self.engine.pool(file)].buffer = buffer;
        }
        match (result, access) {
            (Err(cause), _) => self.fail(*cause, file, access),
            (Ok(()), None) => self.stats.syncs.record(latency),
            (Ok(()), Some(access)) => {
                let flow = &mut self.stats.flows[access.direction as usize];
                flow.bytes += access.length;
                flow.latencies.record(latency);
                match access.direction {
                    Direction::Read if self.expect != Expect::Anything => self.check(token, access),
                    // Sent any sooner, the write could overtake the trim.
                    Direction::Trim if self.setup.job.pattern.writes_after_trim() => {
                        let write = Access { direction: Direction::Write, ..access };
                        return self.issue(token, file, Some(write));
                    }
                    _ => {}
                }
            }
        }
        self.free.push(token);
    }

    #[inline(never)]
    fn check(&mut self, token: usize, access: Access) {
        let cached = &self.slots[token].cached[self.engine.pool(access.file)];
        let data = cached.buffer.as_ref().expect("a read returns its buffer");
        let stamp = (self.expect == Expect::ThisPass).then_some(self.setup.stamp);
        if let Err(mismatch) = verify::check(data, access.offset, stamp) {
            self.failure.get_or_insert(Failure::of_file(access.file, libc::EILSEQ, mismatch));
        }
    }

    #[cold]
    fn fail(&mut self, Failure { code, text, .. }: Failure, file: usize, access: Option<Access>) {
        let text = match access {
            Some(Access { direction, offset, length, .. }) => {
                format!("{} failed at offset {offset}, length {length}: {text}", direction.name())
            }
            None => format!("flush failed: {text}"),
        };
        self.failure.get_or_insert(Failure::of_file(file, code, text));
    }
}
