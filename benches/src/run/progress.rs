//! The line that shows how a run is going.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::place::Task;
use crate::report::numbers;
use crate::workload::Direction;

/// What a thread last said of itself. It does so twice a second, not for each I/O.
#[derive(Default)]
pub struct Gauge {
    pub bytes_per_second: [AtomicU64; 3],
    pub iops: [AtomicU64; 3],
    pub bytes: AtomicU64,
}

pub struct Line<'a> {
    tasks: &'a [Task<'a>],
    gauges: &'a [Gauge],
    start: Instant,
    width: usize,
}

impl<'a> Line<'a> {
    pub fn new(tasks: &'a [Task<'a>], gauges: &'a [Gauge]) -> Self {
        Self { tasks, gauges, start: Instant::now(), width: 0 }
    }

    pub fn draw(&mut self) {
        let elapsed = self.start.elapsed().as_secs_f64();
        let parts = self.tasks.iter().zip(self.gauges).map(|(task, it)| done(task, it, elapsed));
        let done = parts.fold(1., f64::min);
        let (mut rates, mut iops) = (Vec::new(), Vec::new());
        for direction in Direction::ALL {
            let sum = |of: fn(&Gauge) -> &[AtomicU64; 3]| -> u64 {
                self.gauges.iter().map(|gauge| of(gauge)[direction as usize].load(Relaxed)).sum()
            };
            let (letter, bytes) = (&direction.name()[..1], sum(|gauge| &gauge.bytes_per_second));
            if bytes > 0 {
                rates.push(format!("{letter}={}B/s", numbers::binary(bytes as f64)));
                iops.push(format!("{letter}={}", numbers::decimal(sum(|it| &it.iops) as f64)));
            }
        }
        let mut text = format!("Jobs: {}: [{:.1}%]", self.tasks.len(), 100. * done);
        if !rates.is_empty() {
            text += &format!("[{}][{} IOPS]", rates.join(","), iops.join(","));
        }
        if done > 0. {
            let left = (elapsed / done - elapsed).round() as u64;
            text += &format!("[eta {:02}m:{:02}s]", left / 60, left % 60);
        }
        self.width = self.width.max(text.len());
        _ = write!(io::stderr(), "{text:0$}\r", self.width);
    }
}

/// The part of a task that is done, by whichever of its limits is nearer.
fn done(Task { job, region, .. }: &Task, gauge: &Gauge, elapsed: f64) -> f64 {
    let time =
        [job.startdelay, job.ramp_time, job.runtime].map(|it| it.as_secs_f64()).iter().sum::<f64>();
    let by_time = if job.runtime.is_zero() { 0. } else { elapsed / time };
    let size = region.end - region.start;
    let twice = job.pattern.writes_after_trim() || (job.verify && job.changes_data());
    let passes = job.loops as f64 * if twice { 2. } else { 1. };
    let total = job.io_size.map_or(size, |amount| amount.of(size)) as f64 * passes;
    if job.time_based { by_time } else { by_time.max(gauge.bytes.load(Relaxed) as f64 / total) }
}

impl Drop for Line<'_> {
    fn drop(&mut self) {
        if self.width > 0 {
            _ = write!(io::stderr(), "{:1$}\r", "", self.width);
        }
    }
}
