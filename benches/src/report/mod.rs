//! The results, grouped as fio groups them, as text, JSON or HTML.

mod chart;
pub mod html;
pub mod json;
pub mod text;

use time::OffsetDateTime;

use crate::disk::Task;
use crate::engine::Failure;
use crate::job::Direction;
use crate::run::Outcome;
use crate::stats::{DirectionStats, Stats};

/// The upper ends of fio's classes of latency, in each of nanoseconds, microseconds and
/// milliseconds. Two more follow the last: up to two seconds, and beyond.
const LATENCY_CLASSES: [u64; 10] = [2, 4, 10, 20, 50, 100, 250, 500, 750, 1000];
const DEPTH_CLASSES: [&str; 7] = ["1", "2", "4", "8", "16", "32", ">=64"];
const BATCH_CLASSES: [&str; 7] = ["0", "4", "8", "16", "32", "64", ">=64"];

pub struct Report<'a> {
    pub entries: Vec<Entry<'a>>,
    /// When the run ended, in the local zone.
    time: OffsetDateTime,
}

/// The results of one thread, or with `group_reporting` of a group, under its first job's name.
pub struct Entry<'a> {
    task: &'a Task<'a>,
    threads: usize,
    stats: Stats,
    pub failure: Option<Box<Failure>>,
}

impl<'a> Report<'a> {
    pub fn new(tasks: &'a [Task<'a>], outcomes: Vec<Outcome>) -> Self {
        let mut entries = Vec::<Entry>::new();
        for (task, Outcome { stats, failure }) in tasks.iter().zip(outcomes) {
            match entries.last_mut() {
                Some(entry) if task.job.group_reporting && entry.task.group == task.group => {
                    entry.threads += 1;
                    entry.stats.merge(&stats);
                    entry.failure = entry.failure.take().or(failure);
                }
                _ => entries.push(Entry { task, threads: 1, stats, failure }),
            }
        }
        Self { entries, time: OffsetDateTime::now_local().unwrap_or(OffsetDateTime::now_utc()) }
    }

    /// The statistics of one direction for each entry of a group, and their sum.
    fn group(&self, group: usize, direction: Direction) -> (Vec<&DirectionStats>, DirectionStats) {
        let members = self.entries.iter().filter(|entry| entry.task.group == group);
        let flows: Vec<_> =
            members.map(|it| it.flow(direction)).filter(|it| it.bytes > 0).collect();
        let bytes = flows.iter().map(|flow| flow.bytes).sum();
        let runtime = flows.iter().map(|flow| flow.runtime).max().unwrap_or_default();
        (flows, DirectionStats { bytes, runtime, ..DirectionStats::default() })
    }

    /// An entry's share of its group's bandwidth, in percent.
    fn share(&self, entry: &Entry, direction: Direction) -> f64 {
        let whole = self.group(entry.task.group, direction).1.bytes_per_second();
        percent(entry.flow(direction).kib_per_second.mean() * 1024., whole).min(100.)
    }
}

impl Entry<'_> {
    fn flow(&self, direction: Direction) -> &DirectionStats {
        &self.stats.flows[direction as usize]
    }

    fn active_flows(&self) -> impl Iterator<Item = (Direction, &DirectionStats)> {
        Direction::ALL.into_iter().zip(&self.stats.flows).filter(|(_, flow)| flow.count() > 0)
    }

    fn error(&self) -> i32 {
        self.failure.as_ref().map_or(0, |failure| failure.code)
    }

    /// User and system CPU time, in percent of the run time.
    fn cpu(&self) -> [f64; 2] {
        let Stats { usage, runtime, .. } = &self.stats;
        [usage.user, usage.system].map(|used| percent(used.as_secs_f64(), runtime.as_secs_f64()))
    }

    /// The percentage of the I/Os in each class of latency, for each of the three units.
    fn latency_classes(&self) -> [Vec<(String, f64)>; 3] {
        let ends = [1, 1_000, 1_000_000].iter().flat_map(|it| LATENCY_CLASSES.map(|end| end * it));
        let ends: Vec<_> = ends.chain([2_000_000_000]).collect();
        let mut counts = [0; 32];
        for (latency, count) in self.stats.flows.iter().flat_map(|it| it.latencies.buckets()) {
            counts[ends.partition_point(|&end| end <= latency)] += count;
        }
        let mut names = LATENCY_CLASSES.map(|end| end.to_string()).to_vec();
        names.extend(["2000".into(), ">=2000".into()]);
        let shares = percentages(counts);
        [0..10, 10..20, 20..32]
            .map(|unit| names.iter().cloned().zip(shares[unit].to_vec()).collect())
    }
}

fn percent(part: f64, whole: f64) -> f64 {
    if whole > 0. { 100. * part / whole } else { 0. }
}

fn percentages<const N: usize>(counts: [u64; N]) -> [f64; N] {
    counts.map(|count| percent(count as f64, counts.iter().sum::<u64>() as f64))
}
