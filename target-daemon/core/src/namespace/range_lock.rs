//! A line in which each waits only for the earlier ones on the same bytes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::Waker;

#[derive(Default)]
pub(crate) struct RangeLock {
    /// Anybody is in it. While nobody is, this is all that an I/O reads.
    busy: AtomicBool,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    last_number: u64,
    all: VecDeque<Entry>,
}

struct Entry {
    number: u64,
    bytes: Range<u64>,
    /// Its worker, if that has found it waiting.
    waker: Option<Waker>,
}

/// A place in a line, which is given up on drop.
pub(crate) struct RangeLockGuard {
    lock: Arc<RangeLock>,
    number: u64,
}

pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

impl RangeLock {
    /// For a line in which each waits for all.
    pub(crate) const EVERYTHING: Range<u64> = 0..u64::MAX;

    /// Whether anybody in the line has some of these bytes.
    pub(crate) fn overlaps(&self, bytes: &Range<u64>) -> bool {
        self.busy.load(SeqCst)
            && self.entries.lock().unwrap().all.iter().any(|it| overlap(&it.bytes, bytes))
    }

    pub(crate) fn enqueue(self: &Arc<Self>, bytes: Range<u64>) -> RangeLockGuard {
        self.enter(bytes, VecDeque::push_back)
    }

    /// For a write that is on its way already.
    pub(crate) fn insert_front(self: &Arc<Self>, bytes: Range<u64>) -> RangeLockGuard {
        self.enter(bytes, VecDeque::push_front)
    }

    fn enter(
        self: &Arc<Self>,
        bytes: Range<u64>,
        push: fn(&mut VecDeque<Entry>, Entry),
    ) -> RangeLockGuard {
        let Entries { last_number, all } = &mut *self.entries.lock().unwrap();
        *last_number += 1;
        push(all, Entry { number: *last_number, bytes, waker: None });
        self.busy.store(true, SeqCst);
        RangeLockGuard { lock: self.clone(), number: *last_number }
    }
}

impl Entries {
    fn position(&self, guard: &RangeLockGuard) -> usize {
        self.all.iter().position(|it| it.number == guard.number).expect("a turn has its entry")
    }

    fn is_first(&self, position: usize) -> bool {
        !self.all.range(..position).any(|it| overlap(&it.bytes, &self.all[position].bytes))
    }
}

impl RangeLockGuard {
    /// Whether it has come. If not, `waker` is used when it does.
    pub(crate) fn is_granted(&self, waker: &Waker) -> bool {
        let mut entries = self.lock.entries.lock().unwrap();
        let position = entries.position(self);
        let is_first = entries.is_first(position);
        entries.all[position].waker = (!is_first).then(|| waker.clone());
        is_first
    }
}

impl Drop for RangeLockGuard {
    fn drop(&mut self) {
        let mut entries = self.lock.entries.lock().unwrap();
        let own = entries.position(self);
        entries.all.remove(own);
        self.lock.busy.store(!entries.all.is_empty(), SeqCst);
        for position in own..entries.all.len() {
            if entries.all[position].waker.is_some() && entries.is_first(position) {
                entries.all[position].waker.take().into_iter().for_each(Waker::wake);
            }
        }
    }
}

#[cfg(test)]
mod tests {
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
    }
}
