//! Ends jobs once their rate has settled.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use farblock_core::frontend::lock;

use super::control::Control;
use crate::job::{Criterion, Metric, SteadyState};
use crate::stats::Totals;

/// The last measurements, and what they show.
#[derive(Clone, Debug)]
pub struct Window {
    pub options: SteadyState,
    /// Each is indexed by [`Metric`].
    pub samples: VecDeque<[f64; 3]>,
    pub is_attained: bool,
    /// What is compared with the limit.
    pub criterion: f64,
    /// The largest deviation from the mean, or the slope for each interval.
    pub measure: f64,
}

impl Window {
    fn new(options: SteadyState) -> Self {
        Self { options, samples: VecDeque::new(), is_attained: false, criterion: 0., measure: 0. }
    }

    pub fn values(&self, metric: Metric) -> impl Iterator<Item = f64> {
        self.samples.iter().map(move |sample| sample[metric as usize])
    }

    pub fn mean(&self, metric: Metric) -> f64 {
        self.values(metric).sum::<f64>() / self.samples.len().max(1) as f64
    }

    fn add(&mut self, sample: [f64; 3]) {
        let SteadyState { criterion, duration, interval, .. } = self.options;
        let (Criterion { metric, .. }, count) =
            (criterion, duration.as_micros() / interval.as_micros());
        self.samples.push_back(sample);
        self.samples.drain(..self.samples.len().saturating_sub(count as usize));
        if self.samples.len() < count as usize {
            return;
        }
        let (mean, middle) = (self.mean(metric), (count - 1) as f64 / 2.);
        let points = || (0..).map(|x| f64::from(x) - middle).zip(self.values(metric));
        self.measure = match criterion.is_slope {
            true => {
                let squares: f64 = points().map(|(x, _)| x * x).sum();
                points().map(|(x, y)| x * (y - mean)).sum::<f64>() / squares
            }
            false => points().map(|(_, y)| (y - mean).abs()).fold(0., f64::max),
        };
        self.criterion =
            if criterion.is_percent { 100. * self.measure / mean } else { self.measure };
        self.is_attained = self.criterion.abs() < criterion.limit;
    }
}

/// Watches one thread, or with `group_reporting` all of a group.
pub struct Watch {
    /// The indices of their tasks.
    pub members: Range<usize>,
    pub window: Window,
    /// When the next measurement is due, and the time and totals of the last.
    last: Option<(Instant, Instant, Totals)>,
}

impl Watch {
    pub fn new(members: Range<usize>, options: SteadyState) -> Self {
        Self { members, window: Window::new(options), last: None }
    }

    pub fn poll(&mut self, now: Instant, controls: &[Control]) {
        let members = &controls[self.members.clone()];
        let SteadyState { ramp_time, interval, .. } = self.window.options;
        let first = || members.iter().filter_map(|it| it.measures_since.get()).min();
        let due = self.last.map(|it| it.0).or_else(|| first().map(|&start| start + ramp_time));
        let is_over =
            self.window.is_attained || members.iter().all(|it| it.has_ended.load(Relaxed));
        let Some(due) = due.filter(|due| *due <= now && !is_over) else { return };
        let totals =
            members.iter().map(|it| *lock(&it.totals)).fold(Totals::default(), Totals::plus);
        let next = (due + interval).max(now + interval / 2);
        if let Some((_, then, before)) = self.last.replace((next, now, totals)) {
            let (new, seconds) = (totals.since(before), (now - then).as_secs_f64());
            self.window.add([
                new.count as f64 / seconds,
                new.bytes as f64 / seconds,
                new.mean_latency(),
            ]);
        }
        if self.window.is_attained {
            members.iter().for_each(|it| it.must_end.store(true, Relaxed));
        }
    }
}

#[test]
fn only_a_full_window_within_the_limit_is_steady() {
    for (criterion, rates, steady_after) in [
        ("iops:10", &[100., 200., 205., 195.][..], Some(4)),
        ("iops:5%", &[100., 100., 110., 120.], None),
        ("iops_slope:1%", &[400., 300., 200., 300.], Some(4)),
        ("iops_slope:9", &[30., 20., 10., 0.], None),
        ("iops:5%", &[0., 0., 0., 0.], None),
    ] {
        let job = crate::job::tests::job(&format!("ss={criterion} ss_dur=3"));
        let mut window = Window::new(job.ending.steady_state().unwrap());
        let found = rates.iter().position(|&rate| {
            window.add([rate, 0., 0.]);
            window.is_attained
        });
        assert_eq!(found.map(|it| it + 1), steady_after, "{criterion}");
    }
}
