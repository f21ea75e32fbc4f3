//! Keeps a job to its `rate` or `rate_iops`.

use std::time::Duration;

use farblock_fabric::Timestamp;

use crate::job::Job;
use crate::workload::{Access, Direction};

/// Each direction has a timetable from the start, so a job that falls behind catches up.
pub struct Pace {
    start: Timestamp,
    bytes_per_second: [u64; 3],
    sent: [u64; 3],
    due: [Timestamp; 3],
    /// Whether a mix may do the other direction while one has to wait.
    may_switch: bool,
}

impl Pace {
    /// `None` if the job has no limit.
    pub fn new(job: &Job, start: Timestamp) -> Option<Self> {
        let bytes_per_second = Direction::ALL.map(|direction| match job.rate[direction as usize] {
            0 => {
                job.rate_iops[direction as usize].saturating_mul(job.block_sizes(direction).least())
            }
            rate => rate,
        });
        // `verify` must be able to repeat the choices.
        let may_switch =
            job.pattern.is_mixed() && !job.verify && (1..100).contains(&job.read_percent);
        let pace = Self { start, bytes_per_second, sent: [0; 3], due: [start; 3], may_switch };
        (bytes_per_second != [0; 3]).then_some(pace)
    }

    /// The direction that the next I/O must take, if any, or else when to ask again.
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
