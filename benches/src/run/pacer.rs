//! Says when a job's next I/O may start, and whether the job is too slow.

use std::time::Duration;

use farblock_fabric::Timestamp;

use super::flow::Share;
use super::rate_limit::RateLimit;
use crate::engine::Failure;
use crate::job::{Direction, Job, Pacing};
use crate::workload::Access;

/// How long a job runs before `rate_min` applies, as in fio.
const SETTLING_TIME: Duration = Duration::from_secs(2);

pub struct Pacer<'a> {
    job: &'a Job,
    rate_limit: Option<RateLimit>,
    share: Option<Share<'a>>,
    pause: Option<Pause>,
    /// The queue has been full, and is not yet down to `iodepth_low`.
    is_draining: bool,
    /// The I/Os that count towards `thinktime_blocks`: so far, and at the last pause.
    blocks: (u64, u64),
    settled_at: Timestamp,
    /// For `rate_min`, when each direction's cycle began, and its bytes and I/Os since.
    cycles: [Option<(Timestamp, u64, u64)>; 3],
}

/// It starts once no I/O is in flight.
struct Pause {
    length: Duration,
    /// The part of it for which the thread stays busy.
    spin: Duration,
    since: Option<Timestamp>,
}

impl<'a> Pacer<'a> {
    /// `None` if nothing holds the job back.
    pub fn new(job: &'a Job, share: Option<Share<'a>>) -> Option<Box<Self>> {
        let pacer = Self {
            job,
            rate_limit: None,
            share,
            pause: None,
            is_draining: false,
            blocks: (0, 0),
            settled_at: Timestamp::NEVER,
            cycles: [None; 3],
        };
        (job.pacing != Pacing::default()).then(|| pacer.into())
    }

    /// Starts the rates afresh, so that they do not make up for the time before.
    pub fn restart(&mut self, now: Timestamp) {
        self.rate_limit = RateLimit::new(self.job, now);
        (self.settled_at, self.cycles) = (now + SETTLING_TIME, [None; 3]);
    }

    /// If an I/O may start now, returns the direction that it must have, if any. Otherwise returns
    /// when to ask again, unless an I/O ends first.
    pub fn permit(
        &mut self,
        now: Timestamp,
        in_flight: usize,
    ) -> Result<Option<Direction>, Timestamp> {
        let flow_sleep = self.job.pacing.flow_sleep;
        self.wait_out_pause(now, in_flight)?;
        self.is_draining &= in_flight > self.job.pacing.iodepth_low;
        if self.is_draining {
            return Err(Timestamp::NEVER);
        }
        if self.share.as_ref().is_some_and(Share::is_ahead) {
            let pause = Pause { length: flow_sleep, spin: Duration::ZERO, since: None };
            self.pause = (!flow_sleep.is_zero()).then_some(pause);
            return Err(now);
        }
        self.rate_limit.as_ref().map_or(Ok(None), |it| it.permit(now))
    }

    fn wait_out_pause(&mut self, now: Timestamp, in_flight: usize) -> Result<(), Timestamp> {
        let Some(Pause { length, spin, since }) = &mut self.pause else { return Ok(()) };
        if in_flight > 0 {
            return Err(Timestamp::NEVER);
        }
        let since = *since.get_or_insert(now);
        if now < since + *length {
            return Err(if now < since + *spin { now } else { since + *length });
        }
        self.pause = None;
        Ok(())
    }

    /// As in fio, the I/Os that end while a pause drains the queue count towards the next pause.
    fn count_block(&mut self, counts: bool) {
        let Pacing { thinktime, thinktime_spin, thinktime_blocks, .. } = self.job.pacing;
        self.blocks.0 += u64::from(counts);
        let is_due = self.blocks.0 >= self.blocks.1 + thinktime_blocks.max(1);
        if is_due && !thinktime.is_zero() && self.pause.is_none() {
            self.blocks.1 = self.blocks.0;
            self.pause = Some(Pause { length: thinktime, spin: thinktime_spin, since: None });
        }
    }

    /// Takes an I/O that has started, and is among those `in_flight`.
    pub fn issue(&mut self, access: Access, in_flight: usize) {
        self.rate_limit.iter_mut().for_each(|rate_limit| rate_limit.count(access));
        self.share.iter_mut().for_each(Share::count);
        self.count_block(self.job.pacing.thinks_by_issue);
        self.is_draining |= self.job.pacing.iodepth_low > 0 && in_flight == self.job.iodepth;
    }

    pub fn complete(
        &mut self,
        now: Timestamp,
        access: Access,
        latency: u64,
    ) -> Result<(), Box<Failure>> {
        let (pacing, index) = (&self.job.pacing, access.direction as usize);
        self.count_block(!pacing.thinks_by_issue);
        let latency = Duration::from_nanos(latency);
        if !pacing.max_latency.is_zero() && latency > pacing.max_latency {
            let text = format!("an I/O took {latency:.1?}, which is over max_latency");
            return Err(Failure::new(libc::ETIMEDOUT, text));
        }
        if now < self.settled_at {
            return Ok(());
        }
        let Some((since, bytes, count)) = &mut self.cycles[index] else {
            self.cycles[index] = Some((now, 0, 0));
            return Ok(());
        };
        (*bytes, *count) = (*bytes + access.length, *count + 1);
        let span = now.since(*since);
        if span <= pacing.rate_cycle.unwrap_or(Duration::from_secs(1)) {
            return Ok(());
        }
        for (name, least, done) in
            [("rate_min", pacing.rate_min, *bytes), ("rate_iops_min", pacing.rate_iops_min, *count)]
        {
            let (rate, least) = (done as f64 / span.as_secs_f64(), least[index]);
            if rate < least as f64 {
                let text = format!("{name}={least} was not met: the rate was {rate:.0}");
                return Err(Failure::new(libc::EIO, text));
            }
        }
        self.cycles[index] = Some((now, 0, 0));
        Ok(())
    }
}
