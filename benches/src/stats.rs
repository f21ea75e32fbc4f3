//! What a job counts while it runs.

use std::array;
use std::time::Duration;

use crate::system::Usage;

/// Each power of two has 2^6 buckets, as in fio, so a percentile is within 1% of the truth.
const PRECISION_BITS: u32 = 6;
const BUCKETS: usize = (65 - PRECISION_BITS as usize) << PRECISION_BITS;

#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    pub count: u64,
    pub min: u64,
    pub max: u64,
    sum: f64,
    squares: f64,
}

impl Summary {
    pub fn record(&mut self, value: u64) {
        let real = value as f64;
        self.merge(&Self { count: 1, min: value, max: value, sum: real, squares: real * real });
    }

    fn merge(&mut self, other: &Self) {
        if other.count > 0 {
            self.min = if self.count == 0 { other.min } else { self.min.min(other.min) };
            self.max = self.max.max(other.max);
            self.count += other.count;
            self.sum += other.sum;
            self.squares += other.squares;
        }
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.count.max(1) as f64
    }

    pub fn deviation(&self) -> f64 {
        let spread = (self.squares - self.sum * self.mean()).max(0.);
        (spread / self.count.saturating_sub(1).max(1) as f64).sqrt()
    }
}

/// Rates sampled over short intervals, with one summary for each job. Concurrent jobs add up.
#[derive(Clone, Debug, Default)]
pub struct Samples(pub Vec<Summary>);

impl Samples {
    pub fn record(&mut self, rate: u64) {
        self.0.resize(1, Summary::default());
        self.0[0].record(rate);
    }

    pub fn total(&self, part: impl Fn(&Summary) -> u64) -> u64 {
        self.0.iter().map(part).sum()
    }

    pub fn mean(&self) -> f64 {
        self.0.iter().fold(0., |sum, job| sum + job.mean())
    }

    pub fn deviation(&self) -> f64 {
        self.0.iter().fold(0., |sum, job| sum + job.deviation().powi(2)).sqrt()
    }
}

/// A histogram of latencies, in nanoseconds.
#[derive(Clone, Debug)]
pub struct Histogram {
    pub summary: Summary,
    counts: Vec<u64>,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { summary: Summary::default(), counts: vec![0; BUCKETS] }
    }
}

impl Histogram {
    pub fn record(&mut self, nanoseconds: u64) {
        let shift = (nanoseconds | 1).ilog2().saturating_sub(PRECISION_BITS);
        self.counts[((shift as usize) << PRECISION_BITS) + (nanoseconds >> shift) as usize] += 1;
        self.summary.record(nanoseconds);
    }

    fn merge(&mut self, other: &Self) {
        self.summary.merge(&other.summary);
        add(&mut self.counts, &other.counts);
    }

    /// The middle of each bucket that is in use, and its count.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        self.counts.iter().enumerate().filter(|(_, count)| **count > 0).map(|(index, &count)| {
            let shift = (index >> PRECISION_BITS).saturating_sub(1);
            let start = ((index - (shift << PRECISION_BITS)) as u64) << shift;
            ((start + (1 << shift) / 2).clamp(self.summary.min, self.summary.max), count)
        })
    }

    pub fn percentile(&self, percent: f64) -> u64 {
        let (rank, mut seen) = (percent * self.summary.count as f64 / 100., 0);
        let found = self.buckets().find(|(_, count)| {
            seen += count;
            seen as f64 >= rank
        });
        found.map_or(self.summary.max, |(value, _)| value)
    }
}

/// What some I/Os of one direction come to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub count: u64,
    pub bytes: u64,
    pub nanoseconds: f64,
}

impl Totals {
    pub fn plus(self, other: Self) -> Self {
        let (count, bytes) = (self.count + other.count, self.bytes + other.bytes);
        Self { count, bytes, nanoseconds: self.nanoseconds + other.nanoseconds }
    }

    pub fn since(self, earlier: Self) -> Self {
        let (count, bytes) = (self.count - earlier.count, self.bytes - earlier.bytes);
        Self { count, bytes, nanoseconds: self.nanoseconds - earlier.nanoseconds }
    }

    pub fn mean_latency(self) -> f64 {
        self.nanoseconds / self.count.max(1) as f64
    }
}

/// The I/O in each of some equal steps of time. The steps double whenever there are too many.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    doublings: u32,
    pub steps: Vec<[Totals; 3]>,
}

impl Timeline {
    const MAX_STEPS: u128 = 400;

    pub fn step(&self) -> Duration {
        Duration::from_millis(100 << self.doublings)
    }

    pub fn add(&mut self, at: Duration, totals: [Totals; 3]) {
        while at.as_millis() / self.step().as_millis() >= Self::MAX_STEPS {
            self.double();
        }
        let index = (at.as_millis() / self.step().as_millis()) as usize;
        self.steps.resize(self.steps.len().max(index + 1), Default::default());
        self.steps[index] = array::from_fn(|it| self.steps[index][it].plus(totals[it]));
    }

    fn double(&mut self) {
        let before = self.clone();
        (self.doublings, self.steps) = (self.doublings + 1, Vec::new());
        self.merge(&before);
    }

    fn merge(&mut self, other: &Self) {
        while self.doublings < other.doublings {
            self.double();
        }
        (0..).zip(&other.steps).for_each(|(index, it)| self.add(other.step() * index, *it));
    }
}

#[derive(Clone, Debug, Default)]
pub struct DirectionStats {
    pub bytes: u64,
    pub runtime: Duration,
    pub latencies: Histogram,
    pub kib_per_second: Samples,
    pub ios_per_second: Samples,
}

impl DirectionStats {
    pub fn count(&self) -> u64 {
        self.latencies.summary.count
    }

    pub fn totals(&self) -> Totals {
        Totals { count: self.count(), bytes: self.bytes, nanoseconds: self.latencies.summary.sum }
    }

    pub fn iops(&self) -> f64 {
        self.per_second(self.count())
    }

    pub fn bytes_per_second(&self) -> f64 {
        self.per_second(self.bytes)
    }

    pub fn runtime_ms(&self) -> u64 {
        self.runtime.as_nanos().div_ceil(1_000_000) as u64
    }

    fn per_second(&self, amount: u64) -> f64 {
        if self.runtime.is_zero() { 0. } else { amount as f64 / self.runtime.as_secs_f64() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub flows: [DirectionStats; 3],
    pub syncs: Histogram,
    /// I/Os by the queue depth at their submission: 1, 2 to 3, 4 to 7, and so on to 64 or more.
    pub depths: [u64; 7],
    /// Batches of submissions and of completions, by their [`batch_class`].
    pub submitted: [u64; 7],
    pub completed: [u64; 7],
    /// The sum of the threads' times.
    pub runtime: Duration,
    pub usage: Usage,
    pub timeline: Timeline,
    /// The depth that `latency_target` has found.
    pub found_depth: Option<usize>,
}

/// fio's class for a batch of `count` I/Os: 0, up to 4, up to 8, 16, 32 and 64, or more.
pub fn batch_class(count: usize) -> usize {
    if count == 0 { 0 } else { (count.next_power_of_two().ilog2() as usize).clamp(2, 7) - 1 }
}

impl Stats {
    /// Has each direction that is in use count as having run for the thread's whole time.
    pub fn give_each_direction_the_runtime(&mut self) {
        self.flows.iter_mut().filter(|it| it.count() > 0).for_each(|it| it.runtime = self.runtime);
    }

    /// Adds the statistics of a job that ran at the same time.
    pub fn merge(&mut self, other: &Self) {
        for (flow, other) in self.flows.iter_mut().zip(&other.flows) {
            flow.bytes += other.bytes;
            flow.runtime = flow.runtime.max(other.runtime);
            flow.latencies.merge(&other.latencies);
            flow.kib_per_second.0.extend(&other.kib_per_second.0);
            flow.ios_per_second.0.extend(&other.ios_per_second.0);
        }
        self.syncs.merge(&other.syncs);
        add(&mut self.depths, &other.depths);
        add(&mut self.submitted, &other.submitted);
        add(&mut self.completed, &other.completed);
        self.timeline.merge(&other.timeline);
        self.runtime += other.runtime;
        self.usage.add(Usage::default(), other.usage);
    }
}

fn add(sums: &mut [u64], more: &[u64]) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_latencies_agree_with_a_sorted_list() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut all: Vec<_> = (0..1000).map(|_| rng.u64(..) >> rng.u32(..64)).collect();
            let mut halves = [Histogram::default(), Histogram::default()];
            all.iter().for_each(|&value| halves[rng.usize(..2)].record(value));
            let [mut merged, other] = halves;
            merged.merge(&other);
            all.sort_unstable();
            for percent in [1, 50, 99, 100] {
                let exact = all[percent * 10 - 1];
                assert!(merged.percentile(percent as f64).abs_diff(exact) <= exact / 128);
            }
            assert_eq!((merged.summary.min, merged.summary.max), (all[0], all[999]));
        }
    }

    #[test]
    fn timelines_of_any_length_add_up_and_keep_their_gaps() {
        let one = [Totals { count: 1, ..Totals::default() }; 3];
        let (mut short, mut long) = (Timeline::default(), Timeline::default());
        (0..100).for_each(|at| short.add(Duration::from_millis(100 * at), one));
        (0..100).chain(900..1000).for_each(|at| long.add(Duration::from_millis(100 * at), one));
        short.merge(&long);
        let counts = Vec::from_iter(short.steps.iter().map(|step| step[0].count));
        assert_eq!(short.step().as_millis(), 400);
        assert_eq!(counts, [&[8; 25][..], &[0; 200], &[4; 25]].concat());
    }

    #[test]
    fn the_deviation_is_that_of_a_sample() {
        let mut summary = Summary::default();
        [10, 20, 30].into_iter().for_each(|value| summary.record(value));
        assert_eq!((summary.mean(), summary.deviation()), (20., 10.));
    }
}
