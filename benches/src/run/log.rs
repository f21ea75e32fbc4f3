//! Logs over time, in fio's format. A task's thread gathers the samples, and another writes them.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::mem;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::job::{Direction, LogKind, Logs};
use crate::stats::Totals;
use crate::workload::Access;

const BATCH: usize = 4096;

pub struct Sample {
    /// Since the job began to measure.
    at: Duration,
    direction: Direction,
    /// The time in which its I/O was done: an interval, or the latency of a single I/O.
    span: Duration,
    totals: Totals,
    /// That of a single I/O.
    offset: Option<u64>,
}

pub struct Batch {
    origin: SystemTime,
    samples: Vec<Sample>,
}

pub struct Log<'a> {
    send: Box<dyn Fn(Batch) + 'a>,
    batch: Batch,
    average: Duration,
    /// The start of the current interval, and its I/O so far.
    interval: (Duration, [Totals; 3]),
}

impl<'a> Log<'a> {
    pub fn new(options: &Logs, send: impl Fn(Batch) + 'a) -> Self {
        let batch = Batch { origin: SystemTime::now(), samples: Vec::new() };
        Self { send: Box::new(send), batch, average: options.average, interval: Default::default() }
    }

    pub fn start(&mut self) {
        self.batch.origin = SystemTime::now();
    }

    /// When the current interval ends, if it logs averages.
    pub fn interval_end(&self) -> Option<Duration> {
        (!self.average.is_zero()).then_some(self.interval.0 + self.average)
    }

    /// Takes one I/O that has just ended.
    pub fn add_one(&mut self, at: Duration, access: Access, latency: u64) {
        if self.average.is_zero() {
            let Access { direction, offset, length, .. } = access;
            let totals = Totals { count: 1, bytes: length, nanoseconds: latency as f64 };
            let span = Duration::from_nanos(latency);
            self.push(Sample { at, direction, span, totals, offset: Some(offset) });
        }
    }

    /// Takes I/O of the current interval, and moves on to the interval of `now`.
    pub fn add_many(&mut self, totals: [Totals; 3], now: Duration) {
        let Some(end) = self.interval_end() else { return };
        self.interval.1.iter_mut().zip(totals).for_each(|(sum, more)| *sum = sum.plus(more));
        if now >= end {
            self.close_interval(end);
            self.interval.0 =
                now - Duration::from_nanos((now.as_nanos() % self.average.as_nanos()) as u64);
        }
    }

    /// As in fio, an interval without I/O has no line.
    fn close_interval(&mut self, at: Duration) {
        let span = at - self.interval.0;
        for (direction, totals) in Direction::ALL.into_iter().zip(mem::take(&mut self.interval.1)) {
            if totals.count > 0 {
                self.push(Sample { at, direction, span, totals, offset: None });
            }
        }
        self.send_batch();
    }

    fn push(&mut self, sample: Sample) {
        self.batch.samples.push(sample);
        if self.batch.samples.len() == BATCH {
            self.send_batch();
        }
    }

    fn send_batch(&mut self) {
        let samples = mem::take(&mut self.batch.samples);
        if !samples.is_empty() {
            (self.send)(Batch { origin: self.batch.origin, samples });
        }
    }

    /// A last interval that is very short gives no rate worth plotting, and is left out.
    pub fn finish(&mut self, now: Duration) {
        if self.interval.0.is_zero() || now - self.interval.0 >= self.average / 2 {
            self.close_interval(now);
        }
        self.send_batch();
    }
}

impl Batch {
    pub fn append_to(&self, path: &Path, kind: LogKind, options: &Logs) -> io::Result<()> {
        let mut file = BufWriter::new(File::options().append(true).open(path)?);
        let origin = self.origin.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        for &Sample { at, direction, span, totals, offset } in &self.samples {
            let per_second = |amount: u64| amount as f64 / span.as_secs_f64().max(1e-9);
            let value = match kind {
                LogKind::Bandwidth => per_second(totals.bytes) / 1024.,
                LogKind::Iops if offset.is_some() => 1.,
                LogKind::Iops => per_second(totals.count),
                LogKind::Latency => totals.mean_latency(),
                LogKind::SubmissionLatency => break,
            };
            let time = if options.has_unix_times { origin + at } else { at }.as_millis();
            let (direction, bytes) = (direction as u8, offset.map_or(0, |_| totals.bytes));
            write!(file, "{time}, {value:.0}, {direction}, {bytes}, ")?;
            if options.has_offsets {
                write!(file, "{}, ", offset.unwrap_or(0))?;
            }
            // The priority.
            writeln!(file, "0")?;
        }
        file.flush()
    }
}
