//! Which caches may hold acknowledged writes that no flush has covered.
//!
//! A flush proves something only of the cache that it reaches. `farblockd` names that cache in each
//! answer, by an epoch that lasts for as long as nothing is lost. Of another target's cache, all
//! that is known is that it lasts as long as the controller. So a flush succeeds only if it has
//! reached every cache that has such writes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};

use super::Association;

/// Where an acknowledged write waits to become durable.
#[derive(Clone)]
pub(crate) enum Cache {
    /// A `farblockd`'s, whichever path leads to it.
    Epoch(u64),
    /// Another target's, behind this controller of the path with this number.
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
pub(crate) struct Writes {
    pub nsid: u32,
    pub cache: Cache,
    generation: AtomicU64,
    /// The last generation that had a write, and the last that a flush has covered.
    written: AtomicU64,
    flushed: AtomicU64,
}

impl Writes {
    /// A flush of another target's cache has failed, which that target may never say again.
    /// `farblockd` keeps saying so, or starts another epoch.
    pub(crate) fn lose_unflushed(&self) {
        if matches!(self.cache, Cache::Controller(..)) && !self.is_flushed() {
            self.written.store(LOST, SeqCst);
        }
    }

    fn is_flushed(&self) -> bool {
        self.written.load(SeqCst) <= self.flushed.load(SeqCst)
    }
}

/// The writes that one flush must cover in one cache.
pub(crate) struct Due {
    pub writes: Arc<Writes>,
    generation: u64,
}

impl Due {
    pub(crate) fn cache(&self) -> &Cache {
        &self.writes.cache
    }

    /// A flush has covered them, this one or another.
    pub(crate) fn is_met(&self) -> bool {
        self.writes.flushed.load(SeqCst) >= self.generation
            && self.writes.written.load(SeqCst) != LOST
    }
}

/// Saves the epochs of the caches that may have writes, for a process that takes over. It gets 0
/// for a cache that no other process can reach.
pub(crate) type Journal = Box<dyn Fn(Vec<u64>) + Send + Sync>;

/// The writes of one session.
#[derive(Default)]
pub(crate) struct Unflushed {
    all: Mutex<Vec<Arc<Writes>>>,
    pub journal: OnceLock<Journal>,
    /// What the journal has.
    saved: Mutex<Vec<u64>>,
}

impl Unflushed {
    /// Where to count a namespace's writes to a cache.
    pub(crate) fn writes(&self, nsid: u32, cache: Cache) -> Arc<Writes> {
        let mut all = self.all.lock().unwrap();
        if let Some(known) = all.iter().find(|it| it.nsid == nsid && it.cache == cache) {
            return known.clone();
        }
        all.retain(|it| !it.is_flushed() || Arc::strong_count(it) > 1);
        let [generation, written, flushed] = [1, 0, 0].map(AtomicU64::new);
        let new = Arc::new(Writes { nsid, cache, generation, written, flushed });
        all.push(new.clone());
        new
    }

    /// Call this before a write is acknowledged. Most calls only read.
    #[inline]
    pub(crate) fn add(&self, writes: &Writes) {
        let generation = writes.generation.load(SeqCst);
        if writes.written.load(SeqCst) < generation {
            writes.written.fetch_max(generation, SeqCst);
            self.save();
        }
    }

    /// A flush has reached that cache.
    pub(crate) fn meet(&self, due: &Due) {
        due.writes.flushed.fetch_max(due.generation, SeqCst);
        self.save();
    }

    /// An epoch stays on record while it is in use, so that flushes on `farblockd` cost no saving.
    fn save(&self) {
        let Some(journal) = self.journal.get() else { return };
        let mut saved = self.saved.lock().unwrap();
        let caches =
            Vec::from_iter(self.all.lock().unwrap().iter().filter_map(|it| match it.cache {
                Cache::Epoch(epoch) => Some(epoch),
                Cache::Controller(..) => (!it.is_flushed()).then_some(0),
            }));
        if *saved != caches {
            saved.clone_from(&caches);
            journal(caches);
        }
    }

    /// What a flush that starts now must cover.
    pub(crate) fn due(&self, nsid: u32) -> Vec<Due> {
        let all = self.all.lock().unwrap();
        let open = all.iter().filter(|it| it.nsid == nsid && !it.is_flushed());
        open.map(|it| Due { writes: it.clone(), generation: it.generation.fetch_add(1, SeqCst) })
            .collect()
    }

    /// Whether any acknowledged write to the namespace may be volatile, or lost.
    pub(crate) fn any(&self, nsid: u32) -> bool {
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
            let mut flushes = Vec::<(usize, Vec<Due>)>::new();
            for (now, (step, epoch, which)) in steps.into_iter().enumerate() {
                if step == 0 {
                    unflushed.add(&unflushed.writes(1, Cache::Epoch(epoch)));
                    volatile.push((now, epoch));
                } else if step == 1 || flushes.is_empty() {
                    flushes.push((now, unflushed.due(1)));
                } else {
                    let (started, due) = flushes.remove(which.index(flushes.len()));
                    due.iter().filter(|it| *it.cache() == Cache::Epoch(epoch)).for_each(|it| unflushed.meet(it));
                    volatile.retain(|&(written, at)| at != epoch || written > started);
                    let leaves_some = volatile.iter().any(|&(written, _)| written < started);
                    prop_assert!(!leaves_some || !due.iter().all(Due::is_met));
                }
                prop_assert_eq!(unflushed.any(1), !volatile.is_empty());
                prop_assert!(!unflushed.any(2));
            }
        }
    }
}
