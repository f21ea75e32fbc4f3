//! Divides a namespace's `max_depth` among the hosts that compete for it.
//!
//! A saturated drive serves each host in proportion to the commands that the host has there. So
//! while several hosts are busy, each gets an equal part of `max_depth`, and what one does not need
//! goes to the others. A host's part is divided among its workers in the same way.
//!
//! Workers do not come here for each command, which would have all cores write one cache line. Each
//! busy flow reports its demand once in a [`REPORT_PERIOD`], and gets a window that its worker
//! enforces alone.

use std::num::NonZeroU16;
use std::sync::Mutex;
use std::time::Duration;

use farblock_fabric::Timestamp;

/// How often a busy flow reports, and how often the hosts' parts are worked out.
pub(crate) const REPORT_PERIOD: Duration = Duration::from_millis(5);

/// The window of a host that has no competitor, and the demand of a flow whose window was too small.
pub(crate) const UNLIMITED: u32 = u32::MAX;

/// One host's commands on one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FlowId {
    pub host: u64,
    pub worker: usize,
}

/// The busy flows of one namespace.
#[derive(Default)]
pub(crate) struct DepthTable(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// Each flow's demand, sorted by flow. A map would allocate as flows come and go.
    demands: Vec<(FlowId, u32)>,
    /// The most that one host may have under way.
    host_window: u32,
    divide_at: Timestamp,
    scratch: Vec<u32>,
}

impl DepthTable {
    /// Records the depth that a flow has lately needed, and returns the depth that it may have.
    pub(crate) fn report(
        &self,
        id: FlowId,
        demand: u32,
        max_depth: NonZeroU16,
        now: Timestamp,
    ) -> u32 {
        let Table { demands, host_window, divide_at, scratch } = &mut *self.0.lock().unwrap();
        match demands.binary_search_by_key(&id, |(flow, _)| *flow) {
            Ok(index) => demands[index].1 = demand,
            Err(index) => demands.insert(index, (id, demand)),
        }
        if demands[0].0.host == demands[demands.len() - 1].0.host {
            *divide_at = now;
            return UNLIMITED;
        }
        if now >= *divide_at {
            let hosts = demands.chunk_by(|(a, _), (b, _)| a.host == b.host);
            let totals =
                hosts.map(|flows| flows.iter().map(|it| it.1).fold(0, u32::saturating_add));
            *host_window = fair_share(max_depth.get().into(), totals, scratch);
            *divide_at = now + REPORT_PERIOD;
        }
        let first = demands.partition_point(|(flow, _)| flow.host < id.host);
        let own_flows = demands[first..].iter().take_while(|(flow, _)| flow.host == id.host);
        fair_share(*host_window, own_flows.map(|it| it.1), scratch)
    }

    pub(crate) fn remove(&self, id: FlowId) {
        self.0.lock().unwrap().demands.retain(|(flow, _)| *flow != id);
    }
}

/// The most that one of `demands` gets when `total` is divided max-min fairly. It is rounded up and
/// is at least 1, so that nothing is left unused and nobody is shut out.
fn fair_share(total: u32, demands: impl Iterator<Item = u32>, sorted: &mut Vec<u32>) -> u32 {
    sorted.clear();
    sorted.extend(demands);
    sorted.sort_unstable();
    let (mut left, mut share) = (total, total);
    for (index, &demand) in sorted.iter().enumerate() {
        share = left.div_ceil((sorted.len() - index) as u32);
        if demand >= share {
            break;
        }
        left -= demand;
    }
    share.max(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MAX_DEPTH: NonZeroU16 = NonZeroU16::new(40).unwrap();

    /// The windows of flows that keep reporting. Each is a host, a worker and a demand.
    fn windows<const N: usize>(table: &DepthTable, flows: [(u64, usize, u32); N]) -> [u32; N] {
        let round = |now| {
            flows.map(|(host, worker, demand)| {
                table.report(FlowId { host, worker }, demand, MAX_DEPTH, now)
            })
        };
        round(Timestamp(0));
        round(Timestamp(0) + REPORT_PERIOD)
    }

    #[test]
    fn a_host_is_limited_only_while_another_is_busy() {
        let (table, flows) = (DepthTable::default(), [(1, 0, 500), (1, 1, 500)]);
        assert_eq!(windows(&table, flows), [UNLIMITED; 2]);
        assert_eq!(windows(&table, [(2, 0, 500)]), [20]);
        assert_eq!(windows(&table, flows), [10, 10]);
        table.remove(FlowId { host: 2, worker: 0 });
        assert_eq!(windows(&table, flows), [UNLIMITED; 2]);
    }

    #[test]
    fn what_a_host_or_one_of_its_workers_does_not_need_goes_to_the_others() {
        let flows = [(1, 0, 4), (2, 0, UNLIMITED), (3, 0, UNLIMITED), (3, 1, 1)];
        assert_eq!(windows(&DepthTable::default(), flows), [18, 18, 17, 17]);
    }

    proptest! {
        #[test]
        fn the_fair_share_is_what_serving_demands_in_turn_would_give(
            total in 1..200u32, demands in prop::collection::vec(1..100u32, 1..12),
        ) {
            let share = fair_share(total, demands.iter().copied(), &mut Vec::new());
            let (mut served, mut left) = (vec![0; demands.len()], total.min(demands.iter().sum()));
            for turn in (0..demands.len()).cycle() {
                if left == 0 {
                    break;
                } else if served[turn] < demands[turn] {
                    served[turn] += 1;
                    left -= 1;
                }
            }
            for (&demand, served) in demands.iter().zip(served) {
                prop_assert!((served..=served + 1).contains(&demand.min(share)));
            }
        }
    }
}
