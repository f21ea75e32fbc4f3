//! Samples a thread's bandwidth and IOPS, for its statistics and for the progress line.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farblock_fabric::Timestamp;

use super::progress::Gauge;
use crate::stats::Stats;

const INTERVAL: Duration = Duration::from_millis(500);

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
