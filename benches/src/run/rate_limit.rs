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
}

impl RateLimit {
    /// `None` if the job has no limit.
    pub fn new(job: &Job, start: Timestamp) -> Option<Self> {
        let bytes_per_second = Direction::ALL.map(|direction| {
            let (rate, iops) = (job.rate[direction as usize], job.rate_iops[direction as usize]);
            if rate > 0 { rate } else { iops.saturating_mul(job.block_sizes(direction).least()) }
        });
        // `verify` replays the workload, so its directions must not depend on timing.
        let may_switch =
            job.pattern.is_mixed() && !job.verify && (1..100).contains(&job.read_percent);
        let rate_limit =
            Self { start, bytes_per_second, sent: [0; 3], due: [start; 3], may_switch };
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
        if self.bytes_per_second[index] > 0 {
            self.sent[index] += access.length;
            let seconds = self.sent[index] as f64 / self.bytes_per_second[index] as f64;
            self.due[index] = self.start + Duration::from_secs_f64(seconds);
        }
    }
}
