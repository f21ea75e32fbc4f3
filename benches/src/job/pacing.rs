//! The options that hold a job's I/O back, or fail it for being slow.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::given::{Given, Unsupported};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pacing {
    pub rate: [u64; 3],
    pub rate_iops: [u64; 3],
    pub is_poisson: bool,
    pub rate_min: [u64; 3],
    pub rate_iops_min: [u64; 3],
    pub rate_cycle: Option<Duration>,
    pub max_latency: Duration,
    pub iodepth_low: usize,

    pub thinktime: Duration,
    pub thinktime_spin: Duration,
    pub thinktime_blocks: u64,
    /// `thinktime_blocks` counts I/Os as they start, and not as they end.
    pub thinks_by_issue: bool,

    pub flow: u64,
    pub flow_id: u64,
    pub flow_sleep: Duration,

    pub latency_target: Duration,
    pub latency_window: Duration,
    pub latency_percentile: Option<f64>,
}

impl Pacing {
    pub(super) fn apply(&mut self, name: &str, given: Given) -> Result<()> {
        let either = |first: &str, second: &str| {
            ensure!([first, second].contains(&given.text()?), "give {first} or {second}");
            Ok(given.text()? == second)
        };
        match name {
            "rate" => given.each_direction(&mut self.rate)?,
            "rate_iops" => given.each_direction(&mut self.rate_iops)?,
            "rate_process" => self.is_poisson = either("linear", "poisson")?,
            "rate_min" => given.each_direction(&mut self.rate_min)?,
            "rate_iops_min" => given.each_direction(&mut self.rate_iops_min)?,
            "rate_cycle" => self.rate_cycle = Some(given.milliseconds()?),
            "max_latency" => self.max_latency = given.microseconds()?,
            "iodepth_low" => self.iodepth_low = given.within(0..=u32::MAX.into())? as usize,
            "thinktime" => self.thinktime = given.microseconds()?,
            "thinktime_spin" => self.thinktime_spin = given.microseconds()?,
            "thinktime_blocks" => self.thinktime_blocks = given.within(0..=u32::MAX.into())?,
            "thinktime_blocks_type" => self.thinks_by_issue = either("complete", "issue")?,
            "flow" => self.flow = given.within(0..=1000)?,
            "flow_id" => self.flow_id = given.number()?,
            "flow_sleep" => {
                self.flow_sleep = Duration::from_micros(given.within(0..=u32::MAX.into())?)
            }
            "latency_target" => self.latency_target = given.microseconds()?,
            "latency_window" => self.latency_window = given.microseconds()?,
            "latency_percentile" => {
                let percent = given.text()?.parse().ok().filter(|it| (0.0..=100.).contains(it));
                self.latency_percentile = Some(percent.context("give from 0 to 100")?);
            }
            // Submission never blocks here, which is what fio needs other threads for.
            "io_submit_mode" => _ = either("inline", "offload")?,
            _ => bail!(Unsupported),
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        let rates = [self.rate, self.rate_min];
        let counts = [self.rate_iops, self.rate_iops_min];
        ensure!(
            (0..3).all(|at| [rates, counts].iter().any(|kind| kind.iter().all(|it| it[at] == 0))),
            "rate and rate_iops limit the same I/O. Give only one"
        );
        ensure!(
            [rates, counts]
                .iter()
                .all(|[most, least]| (0..3).all(|at| most[at] == 0 || least[at] <= most[at])),
            "the least rate is above the greatest. Lower rate_min or rate_iops_min"
        );
        ensure!(
            self.latency_target.is_zero() || !self.latency_window.is_zero(),
            "latency_target needs a latency_window"
        );
        Ok(())
    }
}
