//! Samples each thread's rates, for its statistics and for the line that shows how a run is going.

use std::io::{self, Write};
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use farblock_fabric::Timestamp;

use crate::disk::Task;
use crate::job::Direction;
use crate::stats::Stats;
use crate::{numbers, system};

const INTERVAL: Duration = Duration::from_millis(500);

/// A thread's latest rates and total. It updates them twice a second, not for each I/O.
#[derive(Default)]
pub struct Gauge {
    bytes_per_second: [AtomicU64; 3],
    iops: [AtomicU64; 3],
    bytes: AtomicU64,
}

impl Gauge {
    pub fn finish(&self) {
        self.iops.iter().chain(&self.bytes_per_second).for_each(|rate| rate.store(0, Relaxed));
        self.bytes.store(u64::MAX, Relaxed);
    }
}

pub struct Sampler {
    since: Timestamp,
    /// The bytes and I/Os of each direction at that time.
    totals: [(u64, u64); 3],
}

impl Sampler {
    pub fn new(since: Timestamp, stats: &Stats) -> Self {
        Self { since, totals: stats.flows.each_ref().map(|flow| (flow.bytes, flow.count())) }
    }

    /// Takes a sample if one is due.
    pub fn poll(&mut self, now: Timestamp, stats: &mut Stats, gauge: &Gauge) {
        if now.0 - self.since.0 < INTERVAL.as_nanos() as u64 {
            return;
        }
        let seconds = now.since(self.since).as_secs_f64();
        let rate = |amount: u64| (amount as f64 / seconds).round() as u64;
        for (index, flow) in stats.flows.iter_mut().enumerate() {
            let (bytes, count) = self.totals[index];
            let (bandwidth, iops) = (rate(flow.bytes - bytes), rate(flow.count() - count));
            if flow.count() > count {
                flow.kib_per_second.record(bandwidth / 1024);
                flow.ios_per_second.record(iops);
            }
            gauge.bytes_per_second[index].store(bandwidth, Relaxed);
            gauge.iops[index].store(iops, Relaxed);
        }
        gauge.bytes.store(stats.flows.iter().map(|flow| flow.bytes).sum(), Relaxed);
        *self = Self::new(now, stats);
    }
}

pub struct ProgressLine<'a> {
    tasks: &'a [Task<'a>],
    gauges: Vec<&'a Gauge>,
    start: Instant,
    seen: Vec<u64>,
    width: usize,
}

impl<'a> ProgressLine<'a> {
    pub fn new(tasks: &'a [Task<'a>], gauges: Vec<&'a Gauge>) -> Self {
        Self { tasks, seen: vec![0; gauges.len()], gauges, start: Instant::now(), width: 0 }
    }

    pub fn draw(&mut self) {
        let elapsed = self.start.elapsed().as_secs_f64();
        let parts = self.tasks.iter().zip(&self.gauges).map(|(task, it)| done(task, it, elapsed));
        let done = parts.fold(1., f64::min);
        // The last column would wrap on some terminals.
        let room = system::terminal_columns().map_or(usize::MAX, |columns| columns - 1);
        let parts = [
            format!("Jobs: {}: [{:.1}%]", self.tasks.len(), 100. * done),
            if done > 0. { eta((elapsed / done - elapsed).round() as u64) } else { String::new() },
        ];
        let text = fit(parts, rates(&self.gauges, &mut self.seen), room);
        self.width = self.width.max(text.len()).min(room);
        _ = write!(io::stderr(), "{text:0$}\r", self.width);
    }

    pub fn erase(&mut self) {
        if self.width > 0 {
            _ = write!(io::stderr(), "{:1$}\r", "", mem::take(&mut self.width));
        }
    }
}

/// Formats the bandwidth and the IOPS. A stalled thread does not update its gauge, so gauges that
/// have not moved are left out.
fn rates(gauges: &[&Gauge], seen: &mut [u64]) -> [String; 2] {
    let mut moving = Vec::<&Gauge>::new();
    for (&gauge, seen) in gauges.iter().zip(seen) {
        let bytes = gauge.bytes.load(Relaxed);
        moving.extend((mem::replace(seen, bytes) != bytes).then_some(gauge));
    }
    let (mut bandwidths, mut iops) = (Vec::new(), Vec::new());
    for direction in Direction::ALL {
        let sum = |of: fn(&Gauge) -> &[AtomicU64; 3]| -> u64 {
            moving.iter().map(|gauge| of(gauge)[direction as usize].load(Relaxed)).sum()
        };
        let (letter, bytes) = (&direction.name()[..1], sum(|gauge| &gauge.bytes_per_second));
        if bytes > 0 {
            bandwidths.push(format!("{letter}={}B/s", numbers::binary(bytes as f64)));
            iops.push(format!("{letter}={}", numbers::decimal(sum(|it| &it.iops) as f64)));
        }
    }
    match iops.is_empty() {
        true => Default::default(),
        false => [format!("[{}]", bandwidths.join(",")), format!("[{} IOPS]", iops.join(","))],
    }
}

fn eta(seconds: u64) -> String {
    let hours = if seconds < 3600 { String::new() } else { format!("{:02}h:", seconds / 3600) };
    format!("[eta {hours}{:02}m:{:02}s]", seconds / 60 % 60, seconds % 60)
}

/// Fits the line into `room` columns, since a wrapped line cannot be redrawn. The bandwidth is
/// dropped first, and then the end is cut off.
fn fit([head, eta]: [String; 2], [bandwidth, iops]: [String; 2], room: usize) -> String {
    let mut text = format!("{head}{bandwidth}{iops}{eta}");
    if text.len() > room {
        text = format!("{head}{iops}{eta}");
    }
    text.truncate(room);
    text
}

/// The fraction of a task that is done, by time or by bytes, whichever is greater.
fn done(Task { job, regions, .. }: &Task, gauge: &Gauge, elapsed: f64) -> f64 {
    let time =
        [job.startdelay, job.ramp_time, job.runtime].map(|it| it.as_secs_f64()).iter().sum::<f64>();
    let by_time = if job.runtime.is_zero() { 0. } else { elapsed / time };
    let size = regions.iter().map(|it| it.end - it.start).fold(0, u64::saturating_add);
    let twice = job.pattern.writes_after_trim() || (job.data.verifies() && job.changes_data());
    let passes = job.loops as f64 * if twice { 2. } else { 1. };
    let counted = job.number_ios.saturating_mul(job.largest_block());
    let pass = job.pass_bytes(size);
    let total = if counted > 0 { pass.min(counted) } else { pass } as f64 * passes;
    if job.time_based { by_time } else { by_time.max(gauge.bytes.load(Relaxed) as f64 / total) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_has_stalled_shows_no_rate() {
        let (gauges, mut seen) = ([&Gauge::default()], [0]);
        gauges[0].bytes_per_second[1].store(8192, Relaxed);
        gauges[0].iops[1].store(2, Relaxed);
        gauges[0].bytes.store(4096, Relaxed);
        assert_eq!(rates(&gauges, &mut seen), ["[w=8192B/s]", "[w=2 IOPS]"]);
        assert_eq!(rates(&gauges, &mut seen), ["", ""]);
    }

    #[test]
    fn the_line_fits_its_terminal() {
        let line = |room| fit(["J".into(), eta(3723)], ["[B/s]".into(), "[IOPS]".into()], room);
        assert_eq!(line(29), "J[B/s][IOPS][eta 01h:02m:03s]");
        assert_eq!(line(28), "J[IOPS][eta 01h:02m:03s]");
        assert_eq!(line(7), "J[IOPS]");
    }
}
