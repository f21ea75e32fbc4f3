//! The options by which a job waits for others, ends them, or ends early.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::given::{Given, Unsupported};

/// Which jobs a job takes with it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ExitWhat {
    #[default]
    Group,
    Stonewall,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Iops,
    Bandwidth,
    Latency,
}

/// The value of `steadystate`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Criterion {
    pub metric: Metric,
    /// It limits the slope, and not the largest deviation from the mean.
    pub is_slope: bool,
    pub limit: f64,
    /// The limit is a percentage of the mean.
    pub is_percent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SteadyState {
    pub criterion: Criterion,
    pub duration: Duration,
    pub ramp_time: Duration,
    pub interval: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Ending {
    pub wait_for: Option<String>,
    /// In any job, it holds for all.
    pub exitall: bool,
    pub exitall_on_error: bool,
    pub exit_what: ExitWhat,
    criterion: Option<Criterion>,
    duration: Duration,
    ramp_time: Duration,
    interval: Option<Duration>,
}

impl Ending {
    pub(super) fn apply(&mut self, name: &str, given: Given) -> Result<()> {
        match name {
            "wait_for" => self.wait_for = Some(given.text()?.into()),
            "exitall" => self.exitall = given.switch()?,
            "exitall_on_error" => self.exitall_on_error = given.switch()?,
            "exit_what" => {
                self.exit_what = match given.text()? {
                    "group" => ExitWhat::Group,
                    "stonewall" => ExitWhat::Stonewall,
                    "all" => ExitWhat::All,
                    _ => bail!("give group, stonewall or all"),
                }
            }
            "steadystate" => self.criterion = Some(Criterion::parse(given)?),
            "steadystate_duration" => self.duration = given.seconds()?,
            "steadystate_ramp_time" => self.ramp_time = given.seconds()?,
            "steadystate_check_interval" => self.interval = Some(given.seconds()?),
            _ => bail!(Unsupported),
        }
        Ok(())
    }

    pub fn steady_state(&self) -> Option<SteadyState> {
        let Self { criterion, duration, ramp_time, interval, .. } = *self;
        let interval = interval.unwrap_or(Duration::from_secs(1));
        (!duration.is_zero()).then_some(SteadyState {
            criterion: criterion?,
            duration,
            ramp_time,
            interval,
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        let Some(SteadyState { duration, interval, .. }) = self.steady_state() else {
            return Ok(());
        };
        ensure!(interval.as_millis() >= 100, "make steadystate_check_interval 100ms or more");
        ensure!(
            duration.as_micros().is_multiple_of(interval.as_micros()),
            "make steadystate_duration a multiple of steadystate_check_interval"
        );
        Ok(())
    }
}

const METRICS: [(Metric, &str); 3] =
    [(Metric::Iops, "iops"), (Metric::Bandwidth, "bw"), (Metric::Latency, "lat")];

impl Metric {
    pub fn name(self) -> &'static str {
        METRICS[self as usize].1
    }
}

impl Criterion {
    fn parse(given: Given) -> Result<Self> {
        let form =
            "give iops, bw or lat, with or without _slope, and a limit, as in iops_slope:0.1%";
        let (name, limit) = given.text()?.split_once(':').context(form)?;
        let (name, is_slope) = name.strip_suffix("_slope").map_or((name, false), |it| (it, true));
        let metric = METRICS.iter().find(|it| it.1 == name).context(form)?.0;
        let real = |text: &str| text.parse().ok().filter(|it: &f64| it.is_finite()).context(form);
        let (limit, is_percent) = match (limit.strip_suffix('%'), metric) {
            (Some(percent), _) => (real(percent)?, true),
            (None, Metric::Iops) => (real(limit)?, false),
            (None, Metric::Bandwidth) => (given.units.number(limit)? as f64, false),
            (None, Metric::Latency) => bail!("give a limit on latency as a percentage"),
        };
        Ok(Self { metric, is_slope, limit, is_percent })
    }

    pub fn unit(&self) -> &'static str {
        if self.is_percent { "%" } else { "" }
    }
}

impl fmt::Display for Criterion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slope = if self.is_slope { "_slope" } else { "" };
        write!(f, "{}{slope}:{:.6}{}", self.metric.name(), self.limit, self.unit())
    }
}
