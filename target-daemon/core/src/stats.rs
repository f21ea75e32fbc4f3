//! I/O statistics. Each worker adds to its own, and any thread sums them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use farblock_nvme::Nsid;

const BUCKETS: usize = 22;
const FIRST_BOUND_NANOS: u64 = 16_000;

#[derive(Clone)]
pub(crate) struct WorkerStats(Arc<[IoStats]>);

/// One worker's counts, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct IoStats {
    pub reads: Transfers,
    pub writes: Transfers,
    pub media_errors: Count,
    pub wait_nanos: Count,
    pub drive_nanos: Count,
}

/// One host's counts in one subsystem, for each namespace and worker that it has used.
#[derive(Default)]
pub(crate) struct HostStats(Mutex<BTreeMap<(Nsid, usize), Arc<IoStats>>>);

impl HostStats {
    #[cold]
    pub(crate) fn of(&self, nsid: Nsid, worker: usize) -> Arc<IoStats> {
        self.0.lock().unwrap().entry((nsid, worker)).or_default().clone()
    }

    pub(crate) fn counters(&self) -> HostCounters {
        let (all, mut counters) = (self.0.lock().unwrap().clone(), HostCounters::default());
        for ((nsid, _), stats) in all {
            counters.total.add(&stats);
            counters.namespaces.entry(nsid.0).or_default().add(&stats);
        }
        counters
    }
}

/// What a host has done since it connected.
#[derive(Clone, Debug, Default)]
pub struct HostCounters {
    pub total: Counters,
    /// For each NSID that it has read or written.
    pub namespaces: BTreeMap<u32, Counters>,
}

/// A way in which a host does not get in, or does not stay.
#[derive(Clone, Copy, Debug)]
pub enum Incident {
    /// A connection or a Connect is refused.
    Refusal,
    FailedAuthentication,
    ExpiredKeepAlive,
    /// A host's discovery log lists nothing.
    EmptyDiscovery,
}

/// How often each [`Incident`] has happened.
#[derive(Default)]
pub(crate) struct Incidents([AtomicU64; 4]);

impl Incidents {
    pub(crate) fn count(&self, incident: Incident) {
        self.0[incident as usize].fetch_add(1, Relaxed);
    }

    pub(crate) fn get(&self, incident: Incident) -> u64 {
        self.0[incident as usize].load(Relaxed)
    }
}

#[derive(Default)]
pub(crate) struct Transfers {
    bytes: Count,
    nanos: Count,
    by_latency: [Count; BUCKETS],
}

/// A count that one thread adds to, and any thread reads.
#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Transfers {
    #[inline]
    pub(crate) fn add(&self, bytes: u64, nanos: u64) {
        let bucket = u64::BITS - (nanos.saturating_sub(1) / FIRST_BOUND_NANOS).leading_zeros();
        self.by_latency[(bucket as usize).min(BUCKETS - 1)].add(1);
        self.bytes.add(bytes);
        self.nanos.add(nanos);
    }

    fn add_to(&self, commands: &mut u64, bytes: &mut u64, latency: &mut Latency) {
        for (sum, count) in latency.counts.iter_mut().zip(self.by_latency.iter().map(Count::get)) {
            (*sum, *commands) = (*sum + count, *commands + count);
        }
        *bytes += self.bytes.get();
        latency.total += Duration::from_nanos(self.nanos.get());
    }
}

impl WorkerStats {
    pub(crate) fn new(workers: usize) -> Self {
        Self((0..workers).map(|_| IoStats::default()).collect())
    }

    #[inline]
    pub(crate) fn of(&self, worker: usize) -> &IoStats {
        &self.0[worker]
    }
}

/// What a namespace has done since it was added, or a host since it connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub reads: u64,
    pub writes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// Operations that the medium failed.
    pub media_errors: u64,
    pub read_latency: Latency,
    pub write_latency: Latency,
    /// How long reads and writes have waited for a cap, for `max_depth` or for memory.
    pub wait_time: Duration,
    /// How long they have been at the drive.
    pub drive_time: Duration,
}

impl Counters {
    pub(crate) fn sum<'a>(all: impl IntoIterator<Item = &'a WorkerStats>) -> Self {
        let mut it = Self::default();
        all.into_iter().flat_map(|stats| stats.0.iter()).for_each(|stats| it.add(stats));
        it
    }

    fn add(&mut self, stats: &IoStats) {
        stats.reads.add_to(&mut self.reads, &mut self.bytes_read, &mut self.read_latency);
        stats.writes.add_to(&mut self.writes, &mut self.bytes_written, &mut self.write_latency);
        self.media_errors += stats.media_errors.get();
        self.wait_time += Duration::from_nanos(stats.wait_nanos.get());
        self.drive_time += Duration::from_nanos(stats.drive_nanos.get());
    }
}

/// How long commands took, from their arrival until the medium had finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    counts: [u64; BUCKETS],
    total: Duration,
}

impl Latency {
    /// The longest time in each bucket but the last, which has no bound.
    pub fn bounds() -> impl Iterator<Item = Duration> {
        (0..BUCKETS - 1).map(|bucket| Duration::from_nanos(FIRST_BOUND_NANOS << bucket))
    }

    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    pub fn total(&self) -> Duration {
        self.total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_counts_in_the_first_bucket_whose_bound_it_does_not_pass() {
        let bounds = Vec::from_iter(Latency::bounds().map(|bound| bound.as_nanos() as u64));
        for nanos in bounds.iter().flat_map(|&it| [it - 1, it, it + 1]).chain([0, u64::MAX]) {
            let stats = WorkerStats::new(2);
            stats.of(1).writes.add(512, nanos);
            let Counters { writes, bytes_written, write_latency, .. } = Counters::sum([&stats]);
            let bucket = bounds.iter().position(|&it| nanos <= it).unwrap_or(bounds.len());
            assert_eq!((writes, bytes_written, write_latency.counts()[bucket]), (1, 512, 1));
            assert_eq!(write_latency.total(), Duration::from_nanos(nanos));
        }
    }
}
