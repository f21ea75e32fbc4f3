//! Keeps this process's overlapping writes in the order in which they were started.
//!
//! A write to part of a block reads the block and writes it back, which would undo any write that
//! landed in between. And a write whose future was dropped must not land on top of a later one. So
//! every write gets a permit for its blocks, which is granted once the earlier permits for them are
//! gone. A permit waits only for earlier ones, so there is no deadlock and no starvation.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use farblock_fabric::fork::ProcessLocal;
use slab::Slab;

use crate::types::thread::lock;
use crate::types::{NamespaceDigest, NamespaceInfo, Nqn};

#[derive(Default)]
pub(crate) struct WriteOrder(Mutex<Permits>);

/// A place in the order, which is given up on drop.
pub(super) struct WritePermit {
    order: Arc<WriteOrder>,
    key: usize,
    granted_at_once: bool,
}

type OnGranted = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Permits {
    entries: Slab<Entry>,
    /// The bytes of each entry, by key. They are kept apart so that the search is a dense scan.
    ranges: Vec<Range<u64>>,
    filter: Filter,
}

/// Counts `ranges` by a hash of their pages, so that most small writes need no search.
struct Filter {
    counts: Box<[u32; Self::SLOTS]>,
    /// How many ranges are too long to be counted by page.
    long: usize,
}

impl Default for Filter {
    fn default() -> Self {
        Self { counts: Box::new([0; _]), long: 0 }
    }
}

impl Filter {
    const SLOTS: usize = 2039;
    const PAGE_BYTES: u64 = 4096;
    const MAX_PAGES: u64 = 16;

    /// `None` for a long range. There is a prime number of slots, so that strides spread out.
    fn slots(bytes: &Range<u64>) -> Option<impl Iterator<Item = usize> + use<>> {
        let pages = bytes.start / Self::PAGE_BYTES..bytes.end.div_ceil(Self::PAGE_BYTES);
        let is_short = pages.end - pages.start <= Self::MAX_PAGES;
        is_short.then(|| pages.map(|page| (page % Self::SLOTS as u64) as usize))
    }

    /// Counts a range, and says whether it may overlap one that is counted already.
    fn add(&mut self, bytes: &Range<u64>) -> bool {
        let Some(slots) = Self::slots(bytes) else {
            self.long += 1;
            return true;
        };
        slots.fold(self.long > 0, |is_shared, slot| {
            self.counts[slot] += 1;
            is_shared || self.counts[slot] > 1
        })
    }

    /// Stops counting a range, and empties it.
    fn remove(&mut self, bytes: &mut Range<u64>) {
        match Self::slots(&mem::take(bytes)) {
            Some(slots) => slots.for_each(|slot| self.counts[slot] -= 1),
            None => self.long -= 1,
        }
    }
}

#[derive(Default)]
struct Entry {
    /// How many earlier permits this one waits for.
    blockers: usize,
    /// The later permits that wait for this one.
    followers: Vec<usize>,
    on_granted: Option<OnGranted>,
    /// It was dropped while waiting. It stays until its turn, so that its followers keep theirs.
    abandoned: bool,
}

impl WriteOrder {
    /// The order that every connection of this process to the namespace shares.
    pub fn of(nqn: Nqn, namespace: &NamespaceInfo) -> Arc<Self> {
        static ALL: ProcessLocal<Mutex<HashMap<NamespaceDigest, Weak<WriteOrder>>>> =
            ProcessLocal::new(Mutex::default);

        let digest = NamespaceDigest::of(&nqn, namespace);
        let mut all = lock(&ALL);
        all.get(&digest).and_then(Weak::upgrade).unwrap_or_else(|| {
            let order = Arc::default();
            // Only when the table is full, so that each namespace bears a constant cost.
            if all.len() == all.capacity() {
                all.retain(|_, order| order.strong_count() > 0);
                let live = all.len();
                all.reserve(live);
            }
            all.insert(digest, Arc::downgrade(&order));
            order
        })
    }

    /// Takes the next place for `bytes`.
    pub(super) fn enqueue(self: &Arc<Self>, bytes: Range<u64>) -> WritePermit {
        let Permits { entries, ranges, filter } = &mut *lock(&self.0);
        let key = entries.vacant_key();
        let mut blockers = 0;
        let searched = if filter.add(&bytes) { &mut ranges[..] } else { &mut [] };
        for (earlier, range) in searched.iter_mut().enumerate() {
            if range.start.max(bytes.start) < range.end.min(bytes.end) {
                blockers += 1;
                entries[earlier].followers.push(key);
                if bytes.start <= range.start && range.end <= bytes.end {
                    // Whoever would wait for that permit will wait for this one.
                    filter.remove(range);
                }
            }
        }
        entries.insert(Entry { blockers, ..Entry::default() });
        ranges.resize(ranges.len().max(key + 1), 0..0);
        ranges[key] = bytes;
        WritePermit { order: self.clone(), key, granted_at_once: blockers == 0 }
    }
}

impl WritePermit {
    /// Whether the permit is granted. If not, what `callback` makes is called, on any thread, once
    /// it is.
    pub fn granted_or<F: FnOnce() + Send + 'static>(&self, callback: impl FnOnce() -> F) -> bool {
        self.granted_at_once || {
            let entry = &mut lock(&self.order.0).entries[self.key];
            if entry.blockers > 0 {
                entry.on_granted = Some(Box::new(callback()));
            }
            entry.blockers == 0
        }
    }
}

impl Drop for WritePermit {
    fn drop(&mut self) {
        let callbacks = lock(&self.order.0).release(self.key);
        callbacks.into_iter().for_each(|callback| callback());
    }
}

impl Permits {
    fn release(&mut self, key: usize) -> Vec<OnGranted> {
        let (mut callbacks, mut abandoned) = (Vec::new(), Vec::new());
        let entry = &mut self.entries[key];
        (entry.abandoned, entry.on_granted) = (true, None);
        let mut next = (entry.blockers == 0).then_some(key);
        while let Some(key) = next {
            self.filter.remove(&mut self.ranges[key]);
            for key in self.entries.remove(key).followers {
                let follower = &mut self.entries[key];
                follower.blockers -= 1;
                if follower.blockers == 0 {
                    callbacks.extend(mem::take(&mut follower.on_granted));
                    abandoned.extend(follower.abandoned.then_some(key));
                }
            }
            next = abandoned.pop();
        }
        if self.entries.is_empty() {
            // One burst must not lengthen every later scan.
            self.entries.clear();
            self.ranges.clear();
        }
        callbacks
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::SeqCst;

    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    struct Modelled {
        bytes: Range<u64>,
        permit: Option<WritePermit>,
        granted: Arc<AtomicBool>,
    }

    /// The plain rule: a permit is granted when no earlier one that is still there overlaps it.
    fn is_first(model: &[Modelled], index: usize) -> bool {
        let bytes = &model[index].bytes;
        !model[..index].iter().any(|earlier| earlier.bytes.clone().any(|at| bytes.contains(&at)))
    }

    proptest! {
        #[test]
        fn permits_are_granted_exactly_when_the_earlier_overlapping_ones_are_gone(
            steps in prop::collection::vec((0..16u64, 0..6u64, any::<Option<Index>>()), 1..80),
            unit in prop::sample::select(vec![1, 1000, 4096, 20_000, 4096 * 2039]),
        ) {
            let order = Arc::<WriteOrder>::default();
            let mut model = Vec::<Modelled>::new();
            for (start, length, dropped) in steps {
                if let Some(dropped) = dropped.filter(|_| !model.is_empty()) {
                    dropped.get_mut(&mut model).permit = None;
                } else {
                    let (bytes, granted) = (start..start + length, Arc::<AtomicBool>::default());
                    let (permit, flag) = (order.enqueue(bytes.start * unit..bytes.end * unit), granted.clone());
                    granted.store(permit.granted_or(|| move || flag.store(true, SeqCst)), SeqCst);
                    model.push(Modelled { bytes, permit: Some(permit), granted });
                }
                while let Some(gone) =
                    (0..model.len()).find(|&at| model[at].permit.is_none() && is_first(&model, at))
                {
                    model.remove(gone);
                }
                for (index, entry) in model.iter().enumerate() {
                    prop_assert_eq!(entry.granted.load(SeqCst), is_first(&model, index));
                }
            }
            drop(model);
            let Permits { entries, filter, .. } = &*lock(&order.0);
            prop_assert!(entries.is_empty() && filter.long == 0 && *filter.counts == [0; _]);
        }
    }
}
