//! Finding the window at which hosts get even shares, if there is one that wastes nothing.
//!
//! A drive or core that is saturated serves each host in proportion to its depth, and equal windows
//! make that even. One that isn't would only be left idle by them. No latency tells the two apart on
//! every drive, so this tries it: a trial swings the window a little below and above its level. If
//! the hosts that are behind gain more from the narrower one than the total loses, the level falls.
//! Otherwise it rises, until it holds nobody back and is dropped. Near even shares it seldom swings.

use std::collections::BTreeMap;
use std::time::Duration;

use farblock_fabric::Moment;

use super::UNIT;
use super::arbiter::Usage;

/// The window in the narrow phases of a trial and in the wide ones, as parts of the level.
const SWING: [f64; 2] = [0.8, 1.25];

const PHASES: u32 = 6;

/// A phase lasts until the window has turned over a few times, or this long.
const LONGEST_PHASE: Duration = Duration::from_millis(500);

/// A host is behind if it gets less than this part of what the first gets.
const EVEN: f64 = 0.93;

/// While every host gets this part, a few trials in a row just follow the shares.
const NEARLY_EVEN: f64 = 0.8;
const STEADY_TRIALS: u32 = 4;

/// A trial costs a deep host some speed. So after each vain search the rest is twice as long.
const RESTS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(4)];

pub(super) struct Search {
    /// `None` while nobody is held back.
    level: Option<f64>,
    /// Above zero if recent trials have favoured the narrower window.
    evidence: f64,
    /// How many trials are to go without a swing.
    steady_for: u32,
    trial: Trial,
    rest: Duration,
    rest_until: Moment,
}

#[derive(Default)]
struct Trial {
    phase: u32,
    phase_began: Moment,
    done_in_phase: u64,
    /// For narrow phases and for wide ones: the best total rate, since a stall says nothing of the
    /// window, and each host's work.
    best: [f64; 2],
    done: BTreeMap<u64, [f64; 2]>,
    /// How often the window has held each host back.
    held: BTreeMap<u64, u64>,
    /// The most that one host had under way.
    peak: u64,
}

impl Search {
    pub(super) fn new(now: Moment) -> Self {
        let trial = Trial { phase_began: now, ..Trial::default() };
        Self { level: None, evidence: 0.0, steady_for: 0, trial, rest: RESTS[0], rest_until: now }
    }

    /// Takes in what each host has done since the last call, and gives the window for each.
    pub(super) fn observe(
        &mut self,
        hosts: impl Iterator<Item = (u64, Usage)>,
        now: Moment,
    ) -> Option<u64> {
        let (side, trial) = (self.trial.phase as usize % 2, &mut self.trial);
        for (host, Usage { done, peak, held }) in hosts.filter(|it| it.1.done > 0) {
            trial.done.entry(host).or_default()[side] += done as f64;
            *trial.held.entry(host).or_default() += held;
            (trial.done_in_phase, trial.peak) = (trial.done_in_phase + done, trial.peak.max(peak));
        }
        let (span, enough) = (now.since(trial.phase_began), 3 * trial.peak + 16 * UNIT);
        if span > Duration::ZERO && (trial.done_in_phase >= enough || span >= LONGEST_PHASE) {
            trial.best[side] =
                trial.best[side].max(trial.done_in_phase as f64 / span.as_secs_f64());
            (trial.phase, trial.phase_began, trial.done_in_phase) = (trial.phase + 1, now, 0);
        }
        if trial.phase == if self.level.is_some() { PHASES } else { 1 } {
            let over = std::mem::replace(trial, Trial { phase_began: now, ..Trial::default() });
            self.level = self.next_level(&over, now);
        }
        let swing = if self.steady_for == 0 { SWING[self.trial.phase as usize % 2] } else { 1.0 };
        self.level.map(|level| (level * swing) as u64)
    }

    fn next_level(&mut self, trial: &Trial, now: Moment) -> Option<f64> {
        let totals = trial.done.values().map(|done| done[0] + done[1]);
        let first = totals.clone().fold(0.0, f64::max);
        let is_behind = |total: f64| total < EVEN * first;
        let is_uneven = totals.clone().any(|total| total < NEARLY_EVEN * first);
        let next = totals.filter(|&total| is_behind(total)).reduce(f64::max);
        let Some(level) = self.level.filter(|_| trial.done.len() > 1) else {
            (self.evidence, self.steady_for) = (0.0, 0);
            return (is_uneven && now >= self.rest_until).then_some(trial.peak as f64 * 0.6);
        };
        // What the host that is held back most gets, of what the first gets.
        let deepest = trial
            .held
            .iter()
            .max_by_key(|it| it.1)
            .map_or(1.0, |(host, _)| trial.done[host].iter().sum::<f64>() / first);
        let (has_swung, mut verdict) = (self.steady_for == 0, 0.0);
        if has_swung {
            let total = ((1.0 + trial.best[0]) / (1.0 + trial.best[1])).ln();
            let gain = next
                .filter(|_| deepest >= EVEN)
                .map_or(0.1, |_| trial.shift(is_behind) + total - 0.02);
            verdict = (gain + total).clamp(-0.3, 0.3);
            self.evidence = 0.8 * self.evidence + 0.2 * verdict;
        }
        self.steady_for = match self.steady_for {
            _ if is_uneven || self.evidence <= 0.0 => 0,
            0 => STEADY_TRIALS,
            left => left - 1,
        };
        let level = level
            * match next {
                _ if self.evidence <= 0.0 => 1.3,
                _ if deepest < EVEN => 1.1,
                None => 1.02,
                Some(_) if verdict < 0.0 => 1.0,
                Some(next) => (next / first).max(if has_swung { 0.5 } else { NEARLY_EVEN }),
            };
        if self.evidence > 0.1 {
            self.rest = RESTS[0];
        }
        if level * SWING[0] < trial.peak as f64 {
            return Some(level.max(UNIT as f64));
        }
        (self.rest_until, self.rest) = (now + self.rest, (2 * self.rest).min(RESTS[1]));
        (self.evidence, self.steady_for) = (0.0, 0);
        None
    }
}

impl Trial {
    /// How much more of the work some hosts had in the narrow phases, as a logarithm. They are chosen
    /// by their work.
    fn shift(&self, is_chosen: impl Fn(f64) -> bool) -> f64 {
        let part = |side: usize| {
            let chosen = self.done.values().filter(|done| is_chosen(done[0] + done[1]));
            let add = |sum, done: &[f64; 2]| sum + done[side];
            chosen.fold(UNIT as f64, add) / self.done.values().fold(UNIT as f64, add)
        };
        (part(0) / part(1)).ln()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each host's commands a second, on a drive that takes 100 µs for each of `lanes` at once. A
    /// host is a depth, and the most that it asks for. `noise` scales the drive's speed.
    fn run(lanes: f64, hosts: &[(f64, f64)], noise: &[f64]) -> Vec<f64> {
        let (mut search, mut window) = (Search::new(Moment(0)), None);
        let mut means = vec![0.0; hosts.len()];
        for (step, noise) in (1..=2000).zip(noise.iter().cycle()) {
            let limit =
                window.map_or(f64::MAX, |it: u64| (it as f64 / UNIT as f64).round().max(1.0));
            let depths = Vec::from_iter(hosts.iter().map(|host| host.0.min(limit)));
            let latency = 100e-6 * (depths.iter().sum::<f64>() / lanes).max(1.0) / noise;
            let rates = depths.iter().zip(hosts).map(|(depth, host)| (depth / latency).min(host.1));
            let usage = |(rate, host): (f64, &(f64, f64))| Usage {
                done: (rate * 0.008 * UNIT as f64) as u64,
                peak: host.0.min(limit) as u64 * UNIT,
                held: (host.0 - limit).max(0.0) as u64,
            };
            let usages = (0..).zip(rates.clone().zip(hosts).map(usage));
            window = search.observe(usages, Moment(step * 8_000_000));
            means.iter_mut().zip(rates).for_each(|(mean, rate)| *mean += rate / 2000.0);
        }
        means
    }

    fn noise() -> impl Strategy<Value = Vec<f64>> {
        prop::collection::vec(0.88..1.12, 499)
    }

    proptest! {
        #![proptest_config(crate::seeded(32))]

        #[test]
        fn a_saturated_drive_is_shared_evenly_and_stays_saturated(
            shallow in 4..64u32, deep in 128..1024u32, lanes in 1..5u32, noise in noise(),
        ) {
            let rates = run(lanes.into(), &[(shallow.into(), f64::MAX), (deep.into(), f64::MAX)], &noise);
            let total = rates[0] + rates[1];
            prop_assert!(rates[0] > 0.8 * rates[1], "{rates:?}");
            prop_assert!(total > 0.95 * 10_000.0 * f64::from(lanes), "{rates:?}");
        }

        #[test]
        fn a_deep_host_keeps_its_speed_while_the_drive_has_room(shallow in 1..32u32, noise in noise()) {
            let rates = run(1000.0, &[(shallow.into(), f64::MAX), (128.0, f64::MAX)], &noise);
            prop_assert!(rates[1] > 0.95 * 128.0 * 10_000.0, "{rates:?}");
        }

        #[test]
        fn a_host_that_asks_for_little_costs_the_other_little(asked in 100..3000u32, noise in noise()) {
            let rates = run(64.0, &[(1.0, asked.into()), (128.0, f64::MAX)], &noise);
            prop_assert!(rates[1] > 0.93 * 64.0 * 10_000.0, "{rates:?}");
        }
    }
}
