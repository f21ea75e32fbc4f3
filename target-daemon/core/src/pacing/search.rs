//! Finding the window at which hosts get even shares, if there is one that is worth its cost.
//!
//! A drive or core that is saturated serves each host in proportion to its depth, and a window on the
//! leaders makes that even. One that isn't would only be left idle by it. No latency tells the two
//! apart on every drive, so this tries it: a trial swings the window a little below and above its
//! level. If the other hosts gain more from the narrower one than the total loses, the level follows
//! their shares. Otherwise it rises, until it holds nobody back and is dropped.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use farblock_fabric::Timestamp;

use super::arbiter::Usage;
use super::{TURNOVER, UNIT};

/// The window in the narrow phases of a trial and in the wide ones, as parts of the level.
const SWING: [f64; 2] = [0.8, 1.25];

/// A trial has this many phases, or fewer pairs of them if those take this long.
const PHASES: u32 = 6;
const LONG_TRIAL: Duration = Duration::from_millis(150);

/// A phase lasts until the window has turned over a few times, or this long.
const LONGEST_PHASE: Duration = Duration::from_millis(500);

/// A host is behind if it gets less than this part of what the first gets.
const EVEN: f64 = 0.85;

/// A trial costs a deep host some speed. So after each vain search the rest is twice as long.
const RESTS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(4)];

pub(super) struct Search {
    /// The hosts that have a window. The level means nothing while there are none.
    leaders: BTreeSet<u64>,
    level: f64,
    /// Above zero if recent trials have favoured the narrower window.
    evidence: f64,
    trial: Trial,
    rest: Duration,
    rest_until: Timestamp,
}

#[derive(Default)]
struct Trial {
    began: Timestamp,
    phase: u32,
    phase_began: Timestamp,
    done_in_phase: u64,
    /// For narrow phases and for wide ones: the best total rate, since a stall says nothing of the
    /// window, and each host's work.
    best: [f64; 2],
    done: BTreeMap<u64, [f64; 2]>,
    held: BTreeSet<u64>,
    /// The most that one host had under way.
    peak: u64,
}

impl Search {
    pub(super) fn new(now: Timestamp) -> Self {
        let (leaders, level, evidence) = Default::default();
        Self { leaders, level, evidence, trial: Trial::new(now), rest: RESTS[0], rest_until: now }
    }

    pub(super) fn window(&self, host: u64) -> Option<u64> {
        self.leaders.contains(&host).then(|| (self.level * SWING[self.trial.side()]) as u64)
    }

    /// Takes in what each host has done since the last call.
    pub(super) fn observe(&mut self, hosts: impl Iterator<Item = (u64, Usage)>, now: Timestamp) {
        self.trial.observe(hosts, now);
        let Trial { phase, began, phase_began, .. } = self.trial;
        let is_long = phase.is_multiple_of(2) && phase_began.since(began) >= LONG_TRIAL;
        if is_long || phase == if self.leaders.is_empty() { 1 } else { PHASES } {
            let over = std::mem::replace(&mut self.trial, Trial::new(now));
            if self.leaders.is_empty() { self.begin(&over, now) } else { self.conclude(&over, now) }
        }
    }

    fn begin(&mut self, trial: &Trial, now: Timestamp) {
        let ahead = trial.ahead();
        if ahead.len() < trial.done.len() && now >= self.rest_until {
            let unhindered = (trial.peak as f64).max(trial.best[0] * TURNOVER.as_secs_f64());
            (self.leaders, self.level, self.evidence) = (ahead, unhindered * 0.6, 0.0);
        }
    }

    fn conclude(&mut self, trial: &Trial, now: Timestamp) {
        self.leaders.retain(|host| trial.held.contains(host));
        let is_other = |host: &u64| !self.leaders.contains(host);
        let (leader, other) = (trial.most(|host| !is_other(host)), trial.most(is_other));
        if leader == 0.0 || other == 0.0 {
            self.leaders.clear();
            (self.rest_until, self.rest) = (now + self.rest, (2 * self.rest).min(RESTS[1]));
            return;
        }
        // These are logarithms of how the narrow phases compare with the wide ones.
        let total = ((1.0 + trial.best[0]) / (1.0 + trial.best[1])).ln();
        let others = trial.shift(is_other) + total;
        let verdict = (others + total - 0.02).clamp(-0.3, 0.3);
        self.evidence = 0.85 * self.evidence + 0.15 * verdict;
        self.level *= if self.evidence <= 0.0 {
            (1.02 - 8.0 * self.evidence).min(1.4)
        } else {
            (other / leader).clamp(if verdict > 0.0 { 0.5 } else { 0.95 }, 1.3)
        };
        self.level = self.level.max(UNIT as f64);
        if self.evidence > 0.05 {
            self.rest = RESTS[0];
        }
        // One that has caught up with the leaders must be held with them, for the sake of a third.
        let ahead = trial.ahead();
        if trial.most(|host| !ahead.contains(host) && !self.leaders.contains(host)) > other / 50.0 {
            self.leaders.extend(ahead);
        }
    }
}

impl Trial {
    fn new(now: Timestamp) -> Self {
        Self { began: now, phase_began: now, ..Self::default() }
    }

    fn side(&self) -> usize {
        self.phase as usize % 2
    }

    fn observe(&mut self, hosts: impl Iterator<Item = (u64, Usage)>, now: Timestamp) {
        let side = self.side();
        for (host, Usage { done, peak, was_held }) in hosts.filter(|it| it.1.done > 0) {
            self.done.entry(host).or_default()[side] += done as f64;
            self.held.extend(was_held.then_some(host));
            (self.done_in_phase, self.peak) = (self.done_in_phase + done, self.peak.max(peak));
        }
        let (span, enough) = (now.since(self.phase_began), 3 * self.peak + 16 * UNIT);
        if span > Duration::ZERO && (self.done_in_phase >= enough || span >= LONGEST_PHASE) {
            self.best[side] = self.best[side].max(self.done_in_phase as f64 / span.as_secs_f64());
            (self.phase, self.phase_began, self.done_in_phase) = (self.phase + 1, now, 0);
        }
    }

    /// The most that one of some hosts has done.
    fn most(&self, is_chosen: impl Fn(&u64) -> bool) -> f64 {
        let chosen = self.done.iter().filter(|it| is_chosen(it.0));
        chosen.map(|(_, done)| done[0] + done[1]).fold(0.0, f64::max)
    }

    /// The hosts that are not behind.
    fn ahead(&self) -> BTreeSet<u64> {
        let least = EVEN * self.most(|_| true);
        self.done.iter().filter(|(_, done)| done[0] + done[1] >= least).map(|it| *it.0).collect()
    }

    /// How much more of the work some hosts had in the narrow phases, as a logarithm.
    fn shift(&self, is_chosen: impl Fn(&u64) -> bool) -> f64 {
        let part = |side: usize| {
            let add = |sum, (_, done): (_, &[f64; 2])| sum + done[side];
            let chosen = self.done.iter().filter(|it| is_chosen(it.0));
            chosen.fold(UNIT as f64, add) / self.done.iter().fold(UNIT as f64, add)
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
        let (mut search, mut means) = (Search::new(Timestamp(0)), vec![0.0; hosts.len()]);
        for (step, noise) in (1..=2000).zip(noise.iter().cycle()) {
            let limit =
                |host| search.window(host).map(|it| (it as f64 / UNIT as f64).round().max(1.0));
            let depths = Vec::from_iter(
                (0..).zip(hosts).map(|(id, it)| it.0.min(limit(id).unwrap_or(it.0))),
            );
            let latency = 100e-6 * (depths.iter().sum::<f64>() / lanes).max(1.0) / noise;
            let rates = Vec::from_iter(
                depths.iter().zip(hosts).map(|(depth, host)| (depth / latency).min(host.1)),
            );
            let usage = |host: usize| Usage {
                done: (rates[host] * 0.008 * UNIT as f64) as u64,
                peak: depths[host] as u64 * UNIT,
                was_held: depths[host] < hosts[host].0,
            };
            search.observe(
                (0..hosts.len()).map(|host| (host as u64, usage(host))),
                Timestamp(step * 8_000_000),
            );
            means.iter_mut().zip(rates).for_each(|(mean, rate)| *mean += rate / 2000.0);
        }
        means
    }

    fn noise() -> impl Strategy<Value = Vec<f64>> {
        prop::collection::vec(0.88..1.12, 499)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn a_saturated_drive_is_shared_evenly_and_stays_saturated(
            shallow in 4..64u32, deep in 128..1024u32, lanes in 1..5u32, noise in noise(),
        ) {
            let hosts = [(shallow.into(), f64::MAX), (deep.into(), f64::MAX)];
            let rates = run(lanes.into(), &hosts, &noise);
            let total = rates[0] + rates[1];
            prop_assert!(rates[0] > 0.8 * rates[1], "{rates:?}");
            prop_assert!(total > 0.95 * 10_000.0 * f64::from(lanes), "{rates:?}");
        }

        #[test]
        fn three_hosts_share_evenly_beside_one_that_asks_for_little(noise in noise()) {
            let hosts = [(8.0, f64::MAX), (32.0, f64::MAX), (128.0, f64::MAX), (1.0, 50.0)];
            let rates = run(4.0, &hosts, &noise);
            prop_assert!(rates[0] > 0.8 * rates[1].max(rates[2]), "{rates:?}");
        }

        #[test]
        fn a_deep_host_keeps_its_speed_while_the_drive_has_room(
            shallow in 1..32u32, noise in noise(),
        ) {
            let rates = run(1000.0, &[(shallow.into(), f64::MAX), (128.0, f64::MAX)], &noise);
            prop_assert!(rates[1] > 0.95 * 128.0 * 10_000.0, "{rates:?}");
        }

        #[test]
        fn a_host_that_asks_for_little_costs_the_other_little(
            asked in 100..3000u32, noise in noise(),
        ) {
            let rates = run(64.0, &[(1.0, asked.into()), (128.0, f64::MAX)], &noise);
            prop_assert!(rates[1] > 0.93 * 64.0 * 10_000.0, "{rates:?}");
        }
    }
}
