//! The caps on one host or one namespace: commands in a second, and bytes in a second.
//!
//! Each of the two rates is a virtual clock, which a command advances by the time that it costs. The
//! command's turn is the time that the clocks showed. Only the first command of each flow books a
//! turn, so flows alternate and the clocks never run far ahead.
//!
//! A host with queues on many workers has many flows. So while turns are scarce, each host also has
//! a clock of its own, which gives it an equal part of them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use farblock_fabric::Timestamp;

use crate::export::Limits;

/// How far a clock may fall behind. A worker that was late by less than this catches up.
const BURST: Duration = Duration::from_millis(30);

#[derive(Default)]
pub(crate) struct RateLimiter(Mutex<Clocks>);

#[derive(Default)]
struct Clocks {
    /// The caps by which the clocks were advanced.
    limits: Limits,
    /// The clock for commands, and the clock for bytes.
    rates: [Timestamp; 2],
    /// The clocks of the hosts that have lately found turns scarce.
    hosts: BTreeMap<u64, Timestamp>,
    prune_at: Timestamp,
}

impl RateLimiter {
    /// Books a turn for a command of `host` that moves `bytes`, and says when that comes.
    pub(crate) fn book(&self, limits: &Limits, host: u64, bytes: u64, now: Timestamp) -> Timestamp {
        if *limits == Limits::NONE {
            return now;
        }
        let clocks = &mut *self.0.lock().unwrap();
        if clocks.limits != *limits {
            *clocks = Clocks { limits: *limits, ..Clocks::default() };
        }
        let earliest = Timestamp(now.0.saturating_sub(BURST.as_nanos() as u64));
        if now >= clocks.prune_at {
            clocks.hosts.retain(|_, clock| *clock > earliest);
            clocks.prune_at = now + BURST;
        }
        let costs = [(1, limits.iops), (bytes, limits.bytes_per_second)].map(|(amount, rate)| {
            let nanos = rate.map_or(0, |rate| (amount * 1_000_000_000).div_ceil(rate.get()));
            Duration::from_nanos(nanos)
        });
        let mut turn = earliest;
        for (clock, cost) in clocks.rates.iter_mut().zip(costs) {
            turn = turn.max(*clock);
            *clock = earliest.max(*clock) + cost;
        }
        let turns_are_scarce = turn + BURST / 2 > now;
        if turns_are_scarce {
            let others = clocks.hosts.len() - usize::from(clocks.hosts.contains_key(&host));
            let host_clock = clocks.hosts.entry(host).or_default();
            let start = (earliest + BURST / 2).max(*host_clock);
            *host_clock = start + costs[0].max(costs[1]) * (others as u32 + 1);
            turn = turn.max(start);
        }
        turn
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use proptest::prelude::*;

    use super::*;

    /// How many commands each host gets through in 10 s. A flow is a host, the size of its
    /// commands, and how many microseconds it rests after each.
    fn run(limits: Limits, flows: &[(u64, u64, u64)]) -> BTreeMap<u64, f64> {
        let (limiter, mut done) = (RateLimiter::default(), BTreeMap::new());
        let (start, end) = (Timestamp(1_000_000_000), Timestamp(11_000_000_000));
        let mut ready = vec![start; flows.len()];
        while let Some((now, &(host, bytes, rest))) =
            ready.iter_mut().zip(flows).filter(|it| *it.0 < end).min_by_key(|it| *it.0)
        {
            let turn = limiter.book(&limits, host, bytes, *now).max(*now);
            *done.entry(host).or_default() += f64::from(u8::from(turn < end));
            *now = turn + Duration::from_micros(rest);
        }
        done
    }

    fn limits(iops: u64, bytes_per_second: u64) -> Limits {
        Limits { iops: NonZeroU64::new(iops), bytes_per_second: NonZeroU64::new(bytes_per_second) }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn hosts_share_the_lower_cap_evenly_however_many_flows_they_have(
            iops in 200..3000u64, pages in 200..3000u64, counts in prop::collection::vec(1..6usize, 1..4),
        ) {
            let flows = (0..).zip(&counts).flat_map(|(host, &count)| vec![(host, 4096, 1); count]);
            let share = (iops.min(pages) * 10) as f64 / counts.len() as f64;
            for done in run(limits(iops, pages * 4096), &Vec::from_iter(flows)).into_values() {
                prop_assert!((done / share - 1.0).abs() < 0.03, "{done} of {share}");
            }
        }
    }

    #[test]
    fn a_bandwidth_cap_is_shared_by_bytes() {
        let done = run(limits(0, 8 << 20), &[(0, 4096, 1), (1, 128 << 10, 1)]);
        for bytes in [done[&0] * 4096.0, done[&1] * 131_072.0] {
            assert!((bytes / f64::from(40 << 20) - 1.0).abs() < 0.03, "{done:?}");
        }
    }

    #[test]
    fn what_one_host_leaves_goes_to_the_other() {
        let done = run(limits(5000, 0), &[(0, 4096, 1), (1, 4096, 2000)]);
        assert!(done[&1] > 4700.0 && (done[&0] + done[&1] - 50_000.0).abs() < 500.0, "{done:?}");
    }
}
