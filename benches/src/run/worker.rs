//! One thread's loop: fill the queue, wait, count what came back.
//!
//! The clock is read once for each turn of the loop. That reading ends the latency of all that has
//! just completed and starts that of all that replaces it, so no time goes uncounted. Nothing is
//! allocated or shared for an I/O.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use farblock_fabric::Timestamp;
use fastrand::Rng;

use super::engine::{Done, Engine, NO_MEMORY, Operation};
use super::pace::Pace;
use super::progress::Gauge;
use super::{Failure, Outcome};
use crate::job::Job;
use crate::stats::{Stats, batch_class};
use crate::system::Usage;
use crate::workload::{Access, Direction, Workload};
use crate::{mark, verify};

/// How long each sample of the bandwidth is.
const SAMPLE: Duration = Duration::from_millis(500);

/// How long an idle thread may overlook a signal.
const NAP: Duration = Duration::from_millis(100);

pub struct Setup<'a> {
    pub job: &'a Job,
    /// One for each file.
    pub regions: &'a [Range<u64>],
    pub seed: u64,
    /// What marks the data of the first pass for `verify`.
    pub stamp: u64,
    pub stop: &'a AtomicBool,
    pub gauge: &'a Gauge,
}

/// Room for one I/O in flight. Its index is the I/O's token.
struct Slot<B> {
    file: usize,
    /// `None` for a flush.
    access: Option<Access>,
    since: Timestamp,
    /// One for each of the engine's pools.
    kept: Vec<Kept<B>>,
}

/// A buffer that is kept for the next I/O, which usually has the same size.
struct Kept<B> {
    buffer: Option<B>,
    /// It holds what this job writes: zeroes, or data with the benchmark's mark.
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
    pace: Option<Pace>,
    /// For each file.
    writes: Vec<u64>,
    /// The files that are to be flushed next.
    flushes_due: VecDeque<usize>,
    stats: Stats,
    failure: Option<Box<Failure>>,
    sampled_at: Timestamp,
    /// The bytes and I/Os of each direction at that time.
    sampled: [(u64, u64); 3],
}

impl<'a, E: Engine> Worker<'a, E> {
    pub fn new(mut engine: E, setup: Setup<'a>) -> Result<Self> {
        let (job, mut rng, now) = (setup.job, Rng::new(), Timestamp::now());
        let bytes = job.largest_block() as usize;
        let (mut slots, files) = (Vec::new(), setup.regions.len());
        for _ in 0..job.iodepth {
            let mut kept = Vec::new();
            for pool in 0..=engine.pool(files - 1) {
                let mut buffer = engine.buffer(pool, bytes).context(NO_MEMORY)?;
                if job.zero_buffers {
                    buffer.fill(0);
                } else {
                    rng.fill(&mut buffer);
                    mark::apply(&mut buffer);
                }
                kept.push(Kept { buffer: Some(buffer), is_prepared: true });
            }
            slots.push(Slot { file: 0, access: None, since: now, kept });
        }
        Ok(Self {
            engine,
            setup,
            rng,
            slots,
            free: (0..job.iodepth).rev().collect(),
            now,
            expect: Expect::Anything,
            pace: None,
            writes: vec![0; files],
            flushes_due: VecDeque::new(),
            stats: Stats::default(),
            failure: None,
            sampled_at: now,
            sampled: [(0, 0); 3],
        })
    }

    /// Does the whole job, once `start` has returned.
    pub fn run(mut self, start: impl FnOnce()) -> Outcome {
        let job = self.setup.job;
        let mut workload = Workload::new(job, self.setup.regions, self.setup.seed);
        start();
        let begin = Timestamp::now() + job.startdelay;
        while Timestamp::now() < begin && !self.is_stopped() {
            self.engine.wait(begin.min(Timestamp::now() + NAP));
        }
        if !job.ramp_time.is_zero() && !job.verify_only {
            let mut ramp = workload.clone();
            self.work(&mut ramp, u64::MAX, Timestamp::now() + job.ramp_time);
            // Repeating the ramp's offsets would find them cached, but `verify_only` counts on it.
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
            self.work(&mut workload, passes, deadline);
        }
        self.stats.runtime = Timestamp::now().since(begin);
        self.stats.usage.add(usage, Usage::of_this_thread());
        Outcome { stats: self.stats, failure: self.failure }
    }

    fn is_stopped(&self) -> bool {
        self.failure.is_some() || self.setup.stop.load(Relaxed)
    }

    /// Does up to `passes` passes without a break, and says how many I/Os that took.
    fn work(&mut self, workload: &mut Workload, mut passes: u64, deadline: Timestamp) -> u64 {
        let job = self.setup.job;
        let only_reads = job.pattern.directions == [Direction::Read];
        if job.verify_only && !only_reads {
            return u64::MAX;
        }
        self.expect = if job.verify && job.do_verify && only_reads {
            Expect::AnyRun
        } else {
            Expect::Anything
        };
        self.pace = Pace::new(job, Timestamp::now());
        let mut count = 0;
        self.phase(deadline, job.end_fsync && job.changes_data(), |forced| {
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
        let mut count = self.work(workload, 1, deadline);
        self.expect = if self.setup.job.verify_only { Expect::AnyRun } else { Expect::ThisPass };
        self.pace = None;
        self.phase(Timestamp::NEVER, false, |_| {
            loop {
                count = count.checked_sub(1)?;
                let access = replay.next(None)?;
                if access.direction != Direction::Read {
                    return Some(Access { direction: Direction::Read, ..access });
                }
            }
        });
        if self.setup.job.verify_only {
            // No writes have moved it on to the next pass.
            replay.rewind();
            *workload = replay;
        }
        self.setup.stamp = self.setup.stamp.wrapping_add(1);
    }

    /// Keeps the queue full until `source` runs dry or time is up, then lets it empty.
    fn phase(
        &mut self,
        deadline: Timestamp,
        ends_with_flush: bool,
        mut source: impl FnMut(Option<Direction>) -> Option<Access>,
    ) {
        let (begin, counts) = (Timestamp::now(), self.stats.flows.each_ref().map(|it| it.count()));
        (self.now, self.sampled_at) = (begin, begin);
        self.sampled = self.stats.flows.each_ref().map(|flow| (flow.bytes, flow.count()));
        let (mut open, mut last_flush) = (true, ends_with_flush);
        loop {
            open &= self.now < deadline && !self.is_stopped();
            let (mut limit, room) = (Timestamp::NEVER, self.free.len());
            while let Some(&token) = self.free.last() {
                let (file, access) = if let Some(file) = self.flushes_due.pop_front() {
                    (file, None)
                } else if open {
                    match self.pace.as_ref().map_or(Ok(None), |pace| pace.permit(self.now)) {
                        Ok(forced) => match source(forced) {
                            None => {
                                open = false;
                                continue;
                            }
                            Some(access) => (access.file, Some(access)),
                        },
                        Err(due) => {
                            limit = due.min(deadline).min(self.now + NAP);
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
            self.turn(limit, room - self.free.len());
        }
        for (flow, before) in self.stats.flows.iter_mut().zip(counts) {
            if flow.count() > before {
                flow.runtime += self.now.since(begin);
            }
        }
    }

    fn turn(&mut self, limit: Timestamp, submitted: usize) {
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
        if self.now.0 - self.sampled_at.0 >= SAMPLE.as_nanos() as u64 {
            self.sample();
        }
    }

    /// Starts an I/O, or without one a flush.
    fn issue(&mut self, token: usize, file: usize, access: Option<Access>) {
        let (job, pool) = (self.setup.job, self.engine.pool(file));
        let operation = match access {
            None => Operation::Flush,
            Some(access @ Access { direction, offset, length, .. }) => {
                self.pace.iter_mut().for_each(|pace| pace.count(access));
                if direction == Direction::Trim {
                    Operation::Trim { offset, length }
                } else {
                    // One of the wrong size goes back first, so that the pool has room.
                    let kept = &mut self.slots[token].kept[pool];
                    let fitting = kept.buffer.take().filter(|it| it.len() as u64 == length);
                    let is_prepared = kept.is_prepared && fitting.is_some();
                    kept.is_prepared = direction == Direction::Write;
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
        // Making and checking data takes too long to count as latency.
        let since = if job.verify || job.refill_buffers { Timestamp::now() } else { self.now };
        let slot = &mut self.slots[token];
        (slot.file, slot.access, slot.since) = (file, access, since);
        self.engine.submit(file, operation, token);
    }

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
            mark::apply(data);
        } else {
            if !is_prepared {
                mark::apply(data);
            }
            if job.scramble_buffers {
                // No two pages are alike, so a medium that removes duplicates gains nothing.
                data.chunks_mut(4096).for_each(|page| mark::scramble(page, self.rng.u64(..)));
            }
        }
    }

    fn complete(&mut self, Done { token, result, buffer }: Done<E::Buffer>) {
        let slot = &mut self.slots[token];
        let (file, access) = (slot.file, slot.access);
        let latency = self.now.0.saturating_sub(slot.since.0);
        if buffer.is_some() {
            slot.kept[self.engine.pool(file)].buffer = buffer;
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

    fn check(&mut self, token: usize, access: Access) {
        let kept = &self.slots[token].kept[self.engine.pool(access.file)];
        let data = kept.buffer.as_ref().expect("a read returns its buffer");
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

    #[cold]
    fn sample(&mut self) {
        let (seconds, gauge) = (self.now.since(self.sampled_at).as_secs_f64(), self.setup.gauge);
        for (index, flow) in self.stats.flows.iter_mut().enumerate() {
            let (bytes, count) = self.sampled[index];
            let rate = |amount: u64| (amount as f64 / seconds).round() as u64;
            let (bandwidth, iops) = (rate(flow.bytes - bytes), rate(flow.count() - count));
            if flow.count() > count {
                flow.kib_per_second.record(bandwidth / 1024);
                flow.ios_per_second.record(iops);
            }
            gauge.bytes_per_second[index].store(bandwidth, Relaxed);
            gauge.iops[index].store(iops, Relaxed);
            self.sampled[index] = (flow.bytes, flow.count());
        }
        gauge.bytes.store(self.sampled.iter().map(|flow| flow.0).sum(), Relaxed);
        self.sampled_at = self.now;
    }
}
