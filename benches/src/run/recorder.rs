//! Keeps a thread's statistics, and passes them on to its logs and to the main thread.

use std::array;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farblock_core::frontend::lock;
use farblock_fabric::Timestamp;

use super::Outcome;
use super::control::Control;
use super::log::Log;
use super::progress::Sampler;
use crate::stats::{Stats, Totals};
use crate::system::Usage;
use crate::workload::Access;

/// How often it looks at the statistics.
const TICK: Duration = Duration::from_millis(1);

pub struct Recorder<'a> {
    pub stats: Stats,
    control: &'a Control,
    log: Option<Log<'a>>,
    sampler: Sampler,
    /// When it began to measure. Until then, a ramp's I/O shows only in the progress line.
    origin: Option<Timestamp>,
    /// When `stats` were last cleared.
    since: (Timestamp, Usage),
    /// The time and the totals of the last tick.
    last: (Timestamp, [Totals; 3]),
    due: Timestamp,
    /// Where the origin is on the timeline.
    delay: Duration,
}

impl<'a> Recorder<'a> {
    pub fn new(control: &'a Control, log: Option<Log<'a>>) -> Self {
        let (now, stats) = (Timestamp::now(), Stats::default());
        let (sampler, since) = (Sampler::new(now, &stats), (now, Usage::default()));
        let (last, delay) = ((now, Default::default()), Duration::ZERO);
        Self { stats, control, log, sampler, origin: None, since, last, due: now, delay }
    }

    /// Begins to measure, `delay` later than a job without a `startdelay`.
    pub fn start(&mut self, delay: Duration) -> Timestamp {
        self.clear();
        (self.origin, self.delay) = (Some(self.since.0), delay);
        self.log.iter_mut().for_each(Log::start);
        _ = self.control.measures_since.set(Instant::now());
        self.since.0
    }

    /// Forgets all but the timeline.
    pub fn clear(&mut self) {
        let now = Timestamp::now();
        self.tick(now);
        self.stats = Stats { timeline: self.stats.timeline.clone(), ..Stats::default() };
        (self.since, self.last) = ((now, Usage::of_this_thread()), (now, Default::default()));
        (self.sampler, self.due) = (Sampler::new(now, &self.stats), now);
    }

    /// Call this before the I/Os that have ended at `now` are recorded.
    #[inline(always)]
    pub fn advance(&mut self, now: Timestamp) {
        if now >= self.due {
            self.tick(now);
        }
    }

    #[inline(always)]
    pub fn record(&mut self, now: Timestamp, access: Access, latency: u64) {
        let flow = &mut self.stats.flows[access.direction as usize];
        flow.bytes += access.length;
        flow.latencies.record(latency);
        if let (Some(log), Some(origin)) = (&mut self.log, self.origin) {
            log.add_one(now.since(origin), access, latency);
        }
    }

    #[inline(never)]
    fn tick(&mut self, now: Timestamp) {
        let (totals, (then, before)) =
            (self.stats.flows.each_ref().map(|it| it.totals()), self.last);
        (self.last, self.due) = ((now, totals), now + TICK);
        self.sampler.poll(now, &mut self.stats, &self.control.gauge);
        if let Some(origin) = self.origin {
            let new = array::from_fn(|it| totals[it].since(before[it]));
            self.stats.timeline.add(then.since(origin) + self.delay, new);
            let mut shared = lock(&self.control.totals);
            *shared = new.into_iter().fold(*shared, Totals::plus);
            drop(shared);
            if let Some(log) = &mut self.log {
                log.add_many(new, now.since(origin));
                self.due = log.interval_end().map_or(self.due, |end| self.due.min(origin + end));
            }
        }
        if self.control.wants_outcome.load(Relaxed) {
            let mut stats = self.so_far(now);
            stats.give_each_direction_the_runtime();
            *lock(&self.control.outcome) = Some(Outcome { stats, ..Outcome::default() });
            self.control.wants_outcome.store(false, Relaxed);
        }
    }

    fn so_far(&self, now: Timestamp) -> Stats {
        let mut stats = Stats { runtime: now.since(self.since.0), ..self.stats.clone() };
        stats.usage.add(self.since.1, Usage::of_this_thread());
        stats
    }

    pub fn finish(mut self) -> Stats {
        let now = Timestamp::now();
        self.tick(now);
        if let Some(origin) = self.origin {
            self.stats.timeline.add(now.since(origin) + self.delay, Default::default());
            self.log.iter_mut().for_each(|log| log.finish(now.since(origin)));
        }
        self.so_far(now)
    }
}
