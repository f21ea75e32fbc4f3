//! The results, grouped as fio groups them, as text, terse lines, JSON or HTML.

mod chart;
mod figures;
pub mod html;
mod json;
mod plots;
mod terse;
pub mod text;

use std::io::{self, Write};

use anyhow::{Result, bail};
use time::OffsetDateTime;

pub use self::figures::Earlier;
use crate::disk::Task;
use crate::engine::Failure;
use crate::job::Direction;
use crate::run::Outcome;
use crate::run::steady_state::Window;
use crate::stats::{DirectionStats, Stats};
use crate::system;

/// The upper ends of fio's classes of latency, in each of nanoseconds, microseconds and
/// milliseconds. Two more follow the last: up to two seconds, and beyond.
const LATENCY_CLASSES: [u64; 10] = [2, 4, 10, 20, 50, 100, 250, 500, 750, 1000];
const DEPTH_CLASSES: [&str; 7] = ["1", "2", "4", "8", "16", "32", ">=64"];
const BATCH_CLASSES: [&str; 7] = ["0", "4", "8", "16", "32", "64", ">=64"];

/// What goes to the output.
pub struct Formats {
    pub text: bool,
    pub terse: bool,
    pub terse_version: u8,
    json: bool,
    /// `json+`, which has the histograms.
    bins: bool,
    /// `--idle-prof`.
    pub idleness_of_each_cpu: Option<bool>,
}

impl Default for Formats {
    fn default() -> Self {
        let (terse, json, bins, idleness_of_each_cpu) = Default::default();
        Self { text: true, terse, terse_version: 3, json, bins, idleness_of_each_cpu }
    }
}

impl Formats {
    /// Takes the value of `--output-format`.
    pub fn choose(&mut self, names: &str) -> Result<()> {
        (self.text, self.terse, self.json, self.bins) = Default::default();
        for name in names.split(',') {
            match name {
                "normal" => self.text = true,
                "terse" | "minimal" | "csv" => self.terse = true,
                "json" => self.json = true,
                "json+" => (self.json, self.bins) = (true, true),
                _ => bail!("the formats are normal, terse, json and json+"),
            }
        }
        Ok(())
    }

    pub fn write(&self, f: &mut dyn Write, report: &Report) -> io::Result<()> {
        let idleness = match self.idleness_of_each_cpu {
            None => &[],
            Some(false) => &report.idleness[..report.idleness.len().min(1)],
            Some(true) => &report.idleness[..],
        };
        if self.terse {
            terse::results(f, report, self.terse_version)?;
        }
        if self.json {
            writeln!(f, "{}", json::of(report, self.bins, idleness))?;
        }
        if self.text {
            text::results(f, report, idleness)?;
        }
        f.flush()
    }
}

pub struct Report<'a> {
    pub entries: Vec<Entry<'a>>,
    /// When the run ended, in the local zone.
    time: OffsetDateTime,
    /// The percentage of the run for which all CPUs together were idle, and then each.
    idleness: Vec<f64>,
}

/// The results of one thread, or with `group_reporting` of a group, under its first job's name.
pub struct Entry<'a> {
    task: &'a Task<'a>,
    threads: usize,
    stats: Stats,
    pub failure: Option<Box<Failure>>,
    steady_state: Option<Window>,
}

impl<'a> Report<'a> {
    /// `cpu_times` are those from before the run.
    pub fn new(tasks: &'a [Task<'a>], outcomes: Vec<Outcome>, cpu_times: &[(u64, u64)]) -> Self {
        let mut entries = Vec::<Entry>::new();
        for (task, Outcome { stats, failure, steady_state }) in tasks.iter().zip(outcomes) {
            match entries.last_mut() {
                Some(entry) if task.job.group_reporting && entry.task.group == task.group => {
                    entry.threads += 1;
                    entry.stats.merge(&stats);
                    entry.failure = entry.failure.take().or(failure);
                }
                _ => entries.push(Entry { task, threads: 1, stats, failure, steady_state }),
            }
        }
        let idle = |(now, then): ((u64, u64), &(u64, u64))| {
            percent(now.0 as f64 - then.0 as f64, now.1 as f64 - then.1 as f64)
        };
        let idleness = system::cpu_times().into_iter().zip(cpu_times).map(idle).collect();
        let time = OffsetDateTime::now_local().unwrap_or(OffsetDateTime::now_utc());
        Self { entries, time, idleness }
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

    /// `latency_target` in nanoseconds, `latency_window` in microseconds, `latency_percentile`, and
    /// the depth that met them.
    fn latency_goal(&self) -> (u64, u64, f64, usize) {
        let Task { job, .. } = self.task;
        let (target, window) = (
            job.pacing.latency_target.as_nanos() as u64,
            job.pacing.latency_window.as_micros() as u64,
        );
        let depth = self.stats.found_depth.unwrap_or(job.iodepth);
        (target, window, job.pacing.latency_percentile.unwrap_or(100.), depth)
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
