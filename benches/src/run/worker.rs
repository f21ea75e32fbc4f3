//! One thread's loop: fill the queue, wait, and count the completions.
//!
//! The clock is read once for each iteration. That reading ends the latency of the I/Os that have
//! just completed and starts that of their replacements, so no time goes uncounted. An I/O
//! allocates nothing, and touches no shared memory. `phases` says what the loop runs, and when.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use farblock_fabric::Timestamp;

use super::control::Control;
use super::flow::Share;
use super::log::Log;
use super::pacer::Pacer;
use super::recorder::Recorder;
use crate::contents::{Contents, WorkingSet};
use crate::engine::{Done, Engine, Failure, NO_MEMORY, Operation};
use crate::job::{Direction, Job};
use crate::stats::batch_class;
use crate::workload::Access;

/// The longest that an idle thread sleeps before it checks whether it must end.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

pub struct Setup<'a> {
    pub job: &'a Job,
    /// One for each file.
    pub regions: &'a [Range<u64>],
    pub seed: u64,
    /// The `verify` stamp of the first pass.
    pub stamp: u64,
    pub working_sets: Vec<WorkingSet>,
    /// A signal has ended the run.
    pub stop: &'a AtomicBool,
    pub control: &'a Control,
    /// The tasks that must end before this one starts.
    pub awaited: Vec<&'a Control>,
    pub share: Option<Share<'a>>,
    pub log: Option<Log<'a>>,
    /// It must answer [`Control::wants_outcome`] even while its I/O is stalled.
    pub is_watched: bool,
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
pub(super) enum Expect {
    Anything,
    AnyRun,
    ThisPass,
}

pub struct Worker<'a, E: Engine> {
    pub(super) engine: E,
    pub(super) setup: Setup<'a>,
    contents: Contents<'a>,
    slots: Vec<Slot<E::Buffer>>,
    free: Vec<usize>,
    /// How many of the slots are in use.
    depth: usize,
    pub(super) now: Timestamp,
    pub(super) expect: Expect,
    pub(super) pacer: Option<Box<Pacer<'a>>>,
    /// How many writes each file has had, and how many bytes since fio would have closed it.
    pub(super) writes: Vec<(u64, u64)>,
    flushes_due: VecDeque<usize>,
    pub(super) recorder: Recorder<'a>,
    pub(super) failure: Option<Box<Failure>>,
}

impl<'a, E: Engine> Worker<'a, E> {
    pub fn new(mut engine: E, mut setup: Setup<'a>) -> Result<Self> {
        let (job, now) = (setup.job, Timestamp::now());
        let mut contents = Contents::new(&job.data, setup.working_sets.clone());
        let bytes = Some(job.largest_buffer() as usize).filter(|bytes| *bytes > 0);
        let (mut slots, files) = (Vec::new(), setup.regions.len());
        for _ in 0..job.iodepth {
            let mut cached = Vec::new();
            for pool in 0..=engine.pool(files - 1) {
                let mut buffer =
                    bytes.map(|it| engine.buffer(pool, it).context(NO_MEMORY)).transpose()?;
                buffer.iter_mut().for_each(|buffer| contents.prepare(buffer));
                cached.push(CachedBuffer { buffer, is_prepared: true });
            }
            slots.push(Slot { file: 0, access: None, since: now, cached });
        }
        Ok(Self {
            engine,
            contents,
            slots,
            free: (0..job.iodepth).rev().collect(),
            depth: job.iodepth,
            now,
            expect: Expect::Anything,
            pacer: Pacer::new(job, setup.share.take()),
            writes: vec![(0, 0); files],
            flushes_due: VecDeque::new(),
            recorder: Recorder::new(setup.control, setup.log.take()),
            failure: None,
            setup,
        })
    }

    pub(super) fn is_stopped(&self) -> bool {
        let Setup { stop, control, .. } = self.setup;
        self.failure.is_some() || stop.load(Relaxed) || control.must_end.load(Relaxed)
    }

    /// Does no I/O until `end`, or until `is_over`.
    pub(super) fn idle(&mut self, end: Timestamp, is_over: impl Fn() -> bool) {
        while Timestamp::now() < end && !is_over() && !self.is_stopped() {
            self.engine.wait(end.min(Timestamp::now() + CHECK_INTERVAL));
        }
    }

    /// No I/O may be in flight.
    pub(super) fn set_depth(&mut self, depth: usize) {
        (self.free, self.depth) = ((0..depth).rev().collect(), depth);
    }

    fn in_flight(&self) -> usize {
        self.depth - self.free.len()
    }

    /// Keeps the queue full until `source` is exhausted or time is up, and then drains it.
    pub(super) fn run_phase(
        &mut self,
        deadline: Timestamp,
        ends_with_flush: bool,
        mut source: impl FnMut(Option<Direction>) -> Option<Access>,
    ) {
        let counts = self.recorder.stats.flows.each_ref().map(|it| it.count());
        let (begin, mut open, mut last_flush) = (Timestamp::now(), true, ends_with_flush);
        self.now = begin;
        loop {
            open &= self.now < deadline && !self.is_stopped();
            let (mut limit, room) = (Timestamp::NEVER, self.free.len());
            while let Some(&token) = self.free.last() {
                let (file, access) = if let Some(file) = self.flushes_due.pop_front() {
                    (file, None)
                } else if open {
                    let (now, in_flight) = (self.now, self.in_flight());
                    let permit =
                        self.pacer.as_mut().map_or(Ok(None), |it| it.permit(now, in_flight));
                    match permit.map(&mut source) {
                        Ok(Some(access)) => (access.file, Some(access)),
                        Ok(None) => {
                            open = false;
                            continue;
                        }
                        Err(due) => {
                            limit = due.min(deadline).min(self.now + CHECK_INTERVAL);
                            break;
                        }
                    }
                } else if last_flush && self.in_flight() == 0 {
                    last_flush = false;
                    self.flushes_due.extend(0..self.writes.len());
                    continue;
                } else {
                    break;
                };
                self.free.pop();
                self.issue(token, file, access);
            }
            if !open && self.in_flight() == 0 {
                break;
            }
            if self.setup.is_watched {
                limit = limit.min(self.now + CHECK_INTERVAL);
            }
            self.poll(limit, room - self.free.len());
        }
        for (flow, before) in self.recorder.stats.flows.iter_mut().zip(counts) {
            if flow.count() > before {
                flow.runtime += self.now.since(begin);
            }
        }
    }

    fn poll(&mut self, limit: Timestamp, submitted: usize) {
        let class = self.in_flight().max(1).ilog2().min(6) as usize;
        self.engine.wait(limit);
        self.now = Timestamp::now();
        self.recorder.advance(self.now);
        let mut completed = 0;
        while let Some(done) = self.engine.completion() {
            self.complete(done);
            completed += 1;
        }
        let stats = &mut self.recorder.stats;
        stats.depths[class] += submitted as u64;
        stats.submitted[batch_class(submitted)] += u64::from(submitted > 0);
        stats.completed[batch_class(completed)] += u64::from(completed > 0);
    }

    /// Submits `access`, or a flush if that is `None`.
    #[inline(always)]
    fn issue(&mut self, token: usize, file: usize, access: Option<Access>) {
        let (job, pool) = (self.setup.job, self.engine.pool(file));
        let operation = match access {
            None => Operation::Flush,
            Some(access @ Access { direction, offset, length, .. }) => {
                let in_flight = self.in_flight();
                self.pacer.iter_mut().for_each(|pacer| pacer.issue(access, in_flight));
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
        let since = if self.contents.is_slow { Timestamp::now() } else { self.now };
        let slot = &mut self.slots[token];
        (slot.file, slot.access, slot.since) = (file, access, since);
        self.engine.submit(file, operation, token);
    }

    #[inline(always)]
    fn prepare_write(&mut self, data: &mut [u8], access: Access, is_prepared: bool) {
        let (job, (writes, bytes)) = (self.setup.job, &mut self.writes[access.file]);
        // fio closes a file each time that it comes to its end.
        let region = &self.setup.regions[access.file];
        let has_closed = job.fsync_on_close && *bytes >= region.end - region.start;
        (*writes, *bytes) = (*writes + 1, if has_closed { 0 } else { *bytes } + access.length);
        let is_due = |every: u64| every > 0 && writes.is_multiple_of(every);
        if has_closed || is_due(job.fsync) || is_due(job.fdatasync) {
            self.flushes_due.push_back(access.file);
        }
        self.contents.fill(data, (access.offset, self.setup.stamp), is_prepared);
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
            (Ok(()), None) => self.recorder.stats.syncs.record(latency),
            (Ok(()), Some(access)) => {
                self.recorder.record(self.now, access, latency);
                if let Some(pacer) = &mut self.pacer
                    && let Err(too_slow) = pacer.complete(self.now, access, latency)
                {
                    self.failure.get_or_insert(too_slow);
                }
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
        let (layout, offset) = (self.contents.layout.expect("the job verifies"), access.offset);
        if let Err(mismatch) = layout.check(data, offset, stamp) {
            let mut failure = Failure::of_file(access.file, libc::EILSEQ, mismatch);
            let expected = || layout.expected(data, offset, stamp).flatten().collect();
            failure.dump =
                self.setup.job.data.verify_dump.then(|| (offset, [data.to_vec(), expected()]));
            self.failure.get_or_insert(failure);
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
