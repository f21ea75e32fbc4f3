//! Keeps a job to its `rate` or `rate_iops`.

use std::time::Duration;

use farblock_fabric::Timestamp;

use crate::job::{Direction, Job};
use crate::workload::Access;

/// Each direction is scheduled from the start of the run, so a job that falls behind catches up.
pub struct RateLimit {
    start: Timestamp,
    bytes_per_second: [u64; 3],
    sent: [u64; 3],
    due: [Timestamp; 3],
    /// Whether a mixed job may issue the other direction while one is held back.
    may_switch: bool,
    /// With `rate_process=poisson`, the mean time between I/Os, in seconds.
    mean_gaps: Option<[f64; 3]>,
}

impl RateLimit {
    /// `None` if the job has no limit.
    pub fn new(job: &Job, start: Timestamp) -> Option<Self> {
        let bytes_per_second = Direction::ALL.map(|direction| {
            let [rate, iops] =
                [job.pacing.rate, job.pacing.rate_iops].map(|it| it[direction as usize]);
            if rate > 0 { rate } else { iops.saturating_mul(job.block_sizes(direction).least()) }
        });
        // `verify` replays the workload, so its directions must not depend on timing.
        let may_switch =
            job.pattern.is_mixed() && !job.data.verifies() && (1..100).contains(&job.read_percent);
        let gap = |it: Direction| {
            job.block_sizes(it).least() as f64 / bytes_per_second[it as usize] as f64
        };
        let mean_gaps = job.pacing.is_poisson.then(|| Direction::ALL.map(gap));
        let rate_limit =
            Self { start, bytes_per_second, sent: [0; 3], due: [start; 3], may_switch, mean_gaps };
        (bytes_per_second != [0; 3]).then_some(rate_limit)
    }

    /// If an I/O may start now, returns the direction that it must have, if any. Otherwise returns
    /// when to ask again.
    pub fn permit(&self, now: Timestamp) -> Result<Option<Direction>, Timestamp> {
        let [read, write, trim] = self.due;
        match read.max(write).max(trim) {
            latest if latest <= now => Ok(None),
            latest if !self.may_switch => Err(latest),
            _ if read <= now => Ok(Some(Direction::Read)),
            _ if write <= now => Ok(Some(Direction::Write)),
            _ => Err(read.min(write)),
        }
    }

    pub fn count(&mut self, access: Access) {
        let index = access.direction as usize;
        if self.bytes_per_second[index] == 0 {
            return;
        }
        if let Some(gaps) = self.mean_gaps {
            let seconds = -gaps[index] * (1. - fastrand::f64()).ln();
            self.due[index] = self.due[index] + Duration::from_secs_f64(seconds.abs());
        } else {
            self.sent[index] += access.length;
            let seconds = self.sent[index] as f64 / self.bytes_per_second[index] as f64;
            self.due[index] = self.start + Duration::from_secs_f64(seconds);
        }
    }
}
