//! A fair lock on ranges of bytes, for requests that must not block their worker.
//!
//! An entry is granted once no earlier entry overlaps it. A write that is already running cannot be
//! made to wait, so it goes in at the front, and entries that had been granted may have to wait
//! again. A holder therefore asks before each operation that it starts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::Waker;

#[derive(Default)]
pub(crate) struct RangeLock {
    /// How many entries there are. While there is none, this is all that a write reads.
    len: AtomicUsize,
    /// How many of them are orphaned writes. While there is none, this is all that a read reads.
    orphans: AtomicUsize,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// In order. Running writes have negative keys, and no key is used twice.
    all: BTreeMap<i64, Entry>,
    inserted: i64,
}

struct Entry {
    bytes: Range<u64>,
    is_orphan: bool,
    /// The earlier entry that this one waits for, and the waker of its worker.
    waiting: Option<(i64, Waker)>,
    /// The later entries that wait for this one. Only these are looked at when it leaves.
    waiters: BTreeSet<i64>,
}

/// An entry in a [`RangeLock`], granted or not. Dropping it removes the entry.
pub(crate) struct RangeLockGuard {
    lock: Arc<RangeLock>,
    key: i64,
}

pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

impl RangeLock {
    /// The range of an entry that waits for all earlier ones.
    pub(crate) const EVERYTHING: Range<u64> = 0..u64::MAX;

    #[inline]
    pub(crate) fn overlaps(&self, bytes: &Range<u64>) -> bool {
        self.len.load(SeqCst) > 0 && self.any(|entry| overlap(&entry.bytes, bytes))
    }

    #[inline]
    pub(crate) fn overlaps_orphan(&self, bytes: &Range<u64>) -> bool {
        self.orphans.load(SeqCst) > 0
            && self.any(|entry| entry.is_orphan && overlap(&entry.bytes, bytes))
    }

    #[cold]
    fn any(&self, is_meant: impl FnMut(&Entry) -> bool) -> bool {
        self.entries.lock().unwrap().all.values().any(is_meant)
    }

    /// Adds an entry behind all others.
    pub(crate) fn enqueue(self: &Arc<Self>, bytes: Range<u64>) -> RangeLockGuard {
        self.insert(bytes, 1, false)
    }

    /// Adds an entry ahead of all others, for a write that is already running.
    pub(crate) fn insert_front(self: &Arc<Self>, bytes: Range<u64>) -> RangeLockGuard {
        self.insert(bytes, -1, false)
    }

    /// Adds an entry ahead of all others, for a running write whose queue has closed.
    pub(crate) fn insert_orphan(self: &Arc<Self>, bytes: Range<u64>) -> RangeLockGuard {
        self.insert(bytes, -1, true)
    }

    fn insert(self: &Arc<Self>, bytes: Range<u64>, sign: i64, is_orphan: bool) -> RangeLockGuard {
        let mut entries = self.entries.lock().unwrap();
        entries.inserted += 1;
        let key = sign * entries.inserted;
        let entry = Entry { bytes, is_orphan, waiting: None, waiters: BTreeSet::new() };
        entries.all.insert(key, entry);
        self.len.fetch_add(1, SeqCst);
        self.orphans.fetch_add(is_orphan.into(), SeqCst);
        RangeLockGuard { lock: self.clone(), key }
    }
}

impl Entries {
    fn get(&mut self, key: i64) -> &mut Entry {
        self.all.get_mut(&key).expect("an entry stays until its guard is dropped")
    }

    /// Makes an entry wait for the nearest earlier one that overlaps it. False if there is none.
    fn wait(&mut self, key: i64, waker: &Waker) -> bool {
        let bytes = self.get(key).bytes.clone();
        let mut earlier = self.all.range_mut(..key).rev();
        let found = earlier.find(|(_, entry)| overlap(&entry.bytes, &bytes));
        let Some((&blocker, entry)) = found else { return false };
        entry.waiters.insert(key);
        self.get(key).waiting = Some((blocker, waker.clone()));
        true
    }
}

impl RangeLockGuard {
    /// Whether no earlier entry overlaps this one. Otherwise `waker` is woken once that is so.
    pub(crate) fn is_granted(&self, waker: &Waker) -> bool {
        let mut entries = self.lock.entries.lock().unwrap();
        entries.get(self.key).waiting.is_none() && !entries.wait(self.key, waker)
    }
}

impl Drop for RangeLockGuard {
    fn drop(&mut self) {
        let mut entries = self.lock.entries.lock().unwrap();
        let entry = entries.all.remove(&self.key).expect("only its guard removes an entry");
        self.lock.len.fetch_sub(1, SeqCst);
        self.lock.orphans.fetch_sub(entry.is_orphan.into(), SeqCst);
        if let Some((blocker, _)) = entry.waiting {
            entries.get(blocker).waiters.remove(&self.key);
        }
        for key in entry.waiters {
            let (_, waker) = entries.get(key).waiting.take().expect("a waiter has a waker");
            if !entries.wait(key, &waker) {
                waker.wake();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::task::Wake;

    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    #[derive(Default)]
    struct Flag(AtomicBool);

    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(256))]

        #[test]
        fn a_waiter_is_woken_exactly_when_the_earlier_overlapping_ones_are_gone(
            steps in prop::collection::vec((0..12u64, 1..5u64, any::<Option<Index>>()), 1..60),
        ) {
            let (lock, mut model) = (Arc::<RangeLock>::default(), Vec::<(Range<u64>, RangeLockGuard, Arc<Flag>)>::new());
            for (start, length, dropped) in steps {
                let bytes = start..start + length;
                let shares = |a: &Range<u64>, b: &Range<u64>| a.clone().any(|at| b.contains(&at));
                prop_assert_eq!(lock.overlaps(&bytes), model.iter().any(|it| shares(&it.0, &bytes)));
                if let Some(dropped) = dropped.filter(|_| !model.is_empty()) {
                    model.remove(dropped.index(model.len()));
                } else {
                    let (guard, flag) = (lock.enqueue(bytes.clone()), Arc::<Flag>::default());
                    flag.0.store(guard.is_granted(&flag.clone().into()), SeqCst);
                    model.push((bytes, guard, flag));
                }
                for (index, (bytes, _, flag)) in model.iter().enumerate() {
                    let is_first = !model[..index].iter().any(|it| shares(&it.0, bytes));
                    prop_assert_eq!(flag.0.load(SeqCst), is_first);
                }
            }
        }

        #[test]
        fn a_running_write_comes_before_every_entry_and_only_an_orphan_holds_reads(
            steps in prop::collection::vec((0..12u64, 1..5u64, 0..5u8, any::<Index>()), 1..60),
        ) {
            let lock = Arc::<RangeLock>::default();
            let mut model = Vec::<(Range<u64>, bool, RangeLockGuard, Option<Arc<Flag>>)>::new();
            let shares = |a: &Range<u64>, b: &Range<u64>| a.clone().any(|at| b.contains(&at));
            for (start, length, kind, index) in steps {
                let bytes = start..start + length;
                let has_orphan = model.iter().any(|it| it.1 && shares(&it.0, &bytes));
                prop_assert_eq!(lock.overlaps_orphan(&bytes), has_orphan);
                match kind {
                    0 => model.push((bytes.clone(), false, lock.enqueue(bytes), None)),
                    1 => model.insert(0, (bytes.clone(), false, lock.insert_front(bytes), None)),
                    2 => model.insert(0, (bytes.clone(), true, lock.insert_orphan(bytes), None)),
                    _ if model.is_empty() => {}
                    _ => drop(model.remove(index.index(model.len()))),
                }
                for index in 0..model.len() {
                    let is_first = !model[..index].iter().any(|it| shares(&it.0, &model[index].0));
                    let (_, _, guard, waiting) = &mut model[index];
                    if let Some(flag) = waiting {
                        prop_assert_eq!(flag.0.load(SeqCst), is_first);
                    }
                    let flag = waiting.take().unwrap_or_default();
                    prop_assert_eq!(guard.is_granted(&flag.clone().into()), is_first);
                    *waiting = Some(flag).filter(|_| !is_first);
                }
            }
        }
    }

    /// Were each step linear in the entries, this would take tens of billions of comparisons.
    #[test]
    fn the_writes_of_a_stalled_drive_complete_in_any_order_at_little_cost_each() {
        let (lock, flag) = (Arc::<RangeLock>::default(), Arc::<Flag>::default());
        let mut writes = Vec::from_iter((0..200_000).map(|at| lock.insert_front(at..at + 1)));
        let claim = lock.enqueue(RangeLock::EVERYTHING);
        assert!(!claim.is_granted(&flag.clone().into()));
        while !writes.is_empty() {
            assert!(!flag.0.load(SeqCst));
            writes.swap_remove(writes.len() * 7919 / 10_007);
        }
        assert!(flag.0.load(SeqCst) && claim.is_granted(Waker::noop()));
    }
}
