//! Which caches may hold acknowledged writes that no flush has covered.
//!
//! A flush proves something only of the cache that it reaches. `farblockd` names that cache in each
//! CQE, by an epoch that lasts for as long as nothing is lost. Of another target's cache, all
//! that is known is that it lasts as long as the controller. So a flush succeeds only if it has
//! reached every cache that has such writes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};

use farblock_nvme::Nsid;

use super::snapshot::Association;

/// Where an acknowledged write waits to become durable.
#[derive(Clone)]
pub(crate) enum Cache {
    /// The cache of a `farblockd`, whichever path leads to it.
    Epoch(u64),
    /// The cache of another target, behind this controller of the path with this number.
    Controller(usize, Arc<Association>),
}

impl PartialEq for Cache {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Epoch(own), Self::Epoch(other)) => own == other,
            (Self::Controller(_, own), Self::Controller(_, other)) => Arc::ptr_eq(own, other),
            _ => false,
        }
    }
}

/// A generation that no flush reaches.
const LOST: u64 = u64::MAX;

/// One namespace's writes in one cache. Each flush that starts begins a new generation of them.
pub(crate) struct CacheWrites {
    pub nsid: Nsid,
    pub cache: Cache,
    generation: AtomicU64,
    /// The last generation that had a write, and the last that a flush has covered.
    written: AtomicU64,
    flushed: AtomicU64,
}

impl CacheWrites {
    /// Notes that a Flush has failed. A target other than `farblockd` may report that only once, so
    /// no later Flush counts. `farblockd` keeps reporting it, or starts another epoch.
    pub(crate) fn mark_lost(&self) {
        if matches!(self.cache, Cache::Controller(..)) && !self.is_flushed() {
            self.written.store(LOST, SeqCst);
        }
    }

    fn is_flushed(&self) -> bool {
        self.written.load(SeqCst) <= self.flushed.load(SeqCst)
    }
}

/// The writes that one flush must cover in one cache.
pub(crate) struct FlushGoal {
    pub writes: Arc<CacheWrites>,
    generation: u64,
}

impl FlushGoal {
    pub(crate) fn cache(&self) -> &Cache {
        &self.writes.cache
    }

    /// Whether a flush, this one or another, has covered the writes.
    pub(crate) fn is_met(&self) -> bool {
        self.writes.flushed.load(SeqCst) >= self.generation
            && self.writes.written.load(SeqCst) != LOST
    }
}

/// Saves the epochs of the caches that may have writes, for a process that takes over. It gets 0
/// for a cache that no other process can reach.
pub(crate) type SaveEpochs = Box<dyn Fn(Vec<u64>) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Unflushed {
    all: Mutex<Vec<Arc<CacheWrites>>>,
    pub save_epochs: OnceLock<SaveEpochs>,
    /// The epochs that were saved last.
    saved: Mutex<Vec<u64>>,
}

impl Unflushed {
    /// Where to count a namespace's writes to a cache.
    pub(crate) fn writes(&self, nsid: Nsid, cache: Cache) -> Arc<CacheWrites> {
        let mut all = self.all.lock().unwrap();
        if let Some(known) = all.iter().find(|it| it.nsid == nsid && it.cache == cache) {
            return known.clone();
        }
        all.retain(|it| !it.is_flushed() || Arc::strong_count(it) > 1);
        let [generation, written, flushed] = [1, 0, 0].map(AtomicU64::new);
        let new = Arc::new(CacheWrites { nsid, cache, generation, written, flushed });
        all.push(new.clone());
        new
    }

    /// Counts a write, before it is acknowledged. Most calls change nothing.
    #[inline]
    pub(crate) fn add(&self, writes: &CacheWrites) {
        let generation = writes.generation.load(SeqCst);
        if writes.written.load(SeqCst) < generation {
            writes.written.fetch_max(generation, SeqCst);
            self.save();
        }
    }

    /// Notes that a Flush has reached the goal's cache.
    pub(crate) fn mark_flushed(&self, goal: &FlushGoal) {
        goal.writes.flushed.fetch_max(goal.generation, SeqCst);
        self.save();
    }

    /// An epoch stays saved while it is in use, so that a flush on `farblockd` costs no file write.
    fn save(&self) {
        let Some(save_epochs) = self.save_epochs.get() else { return };
        let mut saved = self.saved.lock().unwrap();
        let caches =
            Vec::from_iter(self.all.lock().unwrap().iter().filter_map(|it| match it.cache {
                Cache::Epoch(epoch) => Some(epoch),
                Cache::Controller(..) => (!it.is_flushed()).then_some(0),
            }));
        if *saved != caches {
            saved.clone_from(&caches);
            save_epochs(caches);
        }
    }

    /// What a flush that starts now must cover.
    pub(crate) fn start_flush(&self, nsid: Nsid) -> Vec<FlushGoal> {
        let all = self.all.lock().unwrap();
        let open = all.iter().filter(|it| it.nsid == nsid && !it.is_flushed());
        open.map(|it| FlushGoal {
            writes: it.clone(),
            generation: it.generation.fetch_add(1, SeqCst),
        })
        .collect()
    }

    /// Whether any acknowledged write to the namespace may be volatile, or lost.
    pub(crate) fn any(&self, nsid: Nsid) -> bool {
        self.all.lock().unwrap().iter().any(|it| it.nsid == nsid && !it.is_flushed())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    proptest! {
        /// Each step writes to one of three caches, starts a flush, or ends one at a cache.
        #[test]
        fn a_flush_covers_the_writes_to_its_cache_that_came_before_it(
            steps in prop::collection::vec((0..3u8, 1..4u64, any::<Index>()), 1..60),
        ) {
            let (unflushed, mut volatile) = (Unflushed::default(), Vec::new());
            let mut flushes = Vec::<(usize, Vec<FlushGoal>)>::new();
            for (now, (step, epoch, which)) in steps.into_iter().enumerate() {
                if step == 0 {
                    unflushed.add(&unflushed.writes(Nsid(1), Cache::Epoch(epoch)));
                    volatile.push((now, epoch));
                } else if step == 1 || flushes.is_empty() {
                    flushes.push((now, unflushed.start_flush(Nsid(1))));
                } else {
                    let (started, goal) = flushes.remove(which.index(flushes.len()));
                    goal.iter().filter(|it| *it.cache() == Cache::Epoch(epoch)).for_each(|it| unflushed.mark_flushed(it));
                    volatile.retain(|&(written, at)| at != epoch || written > started);
                    let leaves_some = volatile.iter().any(|&(written, _)| written < started);
                    prop_assert!(!leaves_some || !goal.iter().all(FlushGoal::is_met));
                }
                prop_assert_eq!(unflushed.any(Nsid(1)), !volatile.is_empty());
                prop_assert!(!unflushed.any(Nsid(2)));
            }
        }
    }
}
