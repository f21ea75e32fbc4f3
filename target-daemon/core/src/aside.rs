//! In-capsule data whose command must wait, and that may not keep the buffer that it came in.
//!
//! It is copied to the heap, which needs no pinning, within a part of `buffer_memory` that the pool
//! does without. A host may have as much of that as is still free, and so may a namespace. Beyond it
//! a host overdraws, on an account that no other can use up. Only beyond that is data dropped. Its
//! command waits in line all the same, and is then refused with a path error, so that the host sends
//! it again when there is room and not at once.
//!
//! Over TCP it seldom comes to either, because a queue that has more than its part is left unread.

use std::cell::Cell;
use std::rc::Rc;

/// The least that a queue's part comes to. It keeps that queue's place in line from running empty.
pub(crate) const LEAST_PART: usize = 64 << 10;

/// How much a worker may set aside.
#[derive(Clone, Copy)]
pub struct Room {
    /// For all hosts together, within `buffer_memory`.
    pub shared: usize,
    /// For each, beyond that.
    pub overdraft: usize,
}

/// A running total of the bytes that are set aside.
pub(crate) type Total = Rc<Cell<usize>>;

/// What one queue has set aside.
pub(crate) struct Holder {
    bytes: Cell<usize>,
    /// How many of the worker's queues have some.
    holders: Total,
}

impl Holder {
    pub(crate) fn new(holders: &Total) -> Rc<Self> {
        Rc::new(Self { bytes: Cell::new(0), holders: holders.clone() })
    }

    /// The parts are equal. Otherwise a queue would refill the room that it frees, and the commands
    /// in another's socket would wait for too long.
    #[inline]
    pub(crate) fn has_its_part(&self, room: Room) -> bool {
        self.bytes.get() > LEAST_PART && self.bytes.get() * self.holders.get() > room.shared / 2
    }

    fn change(&self, change: impl FnOnce(usize) -> usize) {
        let before = self.bytes.replace(change(self.bytes.get()));
        self.holders
            .update(|count| count + usize::from(self.bytes.get() > 0) - usize::from(before > 0));
    }
}

pub(crate) struct SetAside {
    /// `None` once it has been dropped.
    data: Option<Box<[u8]>>,
    /// Where it counts, from when its command waits.
    totals: Vec<Total>,
    holder: Option<Rc<Holder>>,
}

impl SetAside {
    /// A copy that counts nowhere yet. A connection has two such at most: those of a fused pair.
    pub(crate) fn new(data: &[u8]) -> Box<Self> {
        let mut copy = Vec::new();
        let data = copy.try_reserve_exact(data.len()).ok().map(|()| {
            copy.extend_from_slice(data);
            copy.into()
        });
        Box::new(Self { data, totals: Vec::new(), holder: None })
    }

    pub(crate) fn data(&self) -> Option<&[u8]> {
        self.data.as_deref()
    }

    /// Counts it in the totals of the worker, its host and its namespace, or in its host's
    /// overdraft. Or else drops the data.
    pub(crate) fn park(
        &mut self,
        room: Room,
        shared: [&Total; 3],
        overdraft: &Total,
        queue: &Rc<Holder>,
    ) {
        let Some(length) = self.data().filter(|_| self.totals.is_empty()).map(<[u8]>::len) else {
            return;
        };
        let [all, host, namespace] = shared.map(|total| total.get());
        if host.max(namespace) + length <= room.shared - all {
            self.totals.extend(shared.map(Rc::clone));
        } else if overdraft.get() + length <= room.overdraft {
            self.totals.push(overdraft.clone());
        } else {
            self.data = None;
            return;
        }
        self.holder.insert(queue.clone()).change(|bytes| bytes + length);
        self.totals.iter().for_each(|total| total.update(|bytes| bytes + length));
    }
}

impl Drop for SetAside {
    fn drop(&mut self) {
        let length = self.data().map_or(0, <[u8]>::len);
        self.totals.iter().for_each(|total| total.update(|bytes| bytes - length));
        self.holder.iter().for_each(|it| it.change(|bytes| bytes - length));
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    #[test]
    fn each_host_and_each_namespace_leaves_as_much_as_it_takes() {
        let [all, one, other, first, second] = Default::default();
        let fill = |host, namespace| {
            Vec::from_iter(iter::from_fn(|| {
                let mut aside = SetAside::new(&[7; 10]);
                aside.park(
                    Room { shared: 1000, overdraft: 0 },
                    [&all, host, namespace],
                    &Total::default(),
                    &Holder::new(&Total::default()),
                );
                aside.data().is_some().then_some(aside)
            }))
        };
        let half = fill(&one, &first);
        assert_eq!((half.len(), half[49].data()), (50, Some(&[7; 10][..])));
        assert!(fill(&one, &second).is_empty() && fill(&other, &first).is_empty());
        assert_eq!(fill(&other, &second).len(), 25);
        drop(half);
        assert_eq!([all, one, other, first, second].map(|total| total.get()), [0; 5]);
    }

    #[test]
    fn a_host_that_has_overdrawn_all_it_may_costs_another_nothing() {
        let [shared, one, other, holders] = Default::default();
        let park = |host| {
            let mut aside = SetAside::new(&[7; 10]);
            aside.park(
                Room { shared: 0, overdraft: 20 },
                [&shared; 3],
                host,
                &Holder::new(&holders),
            );
            aside
        };
        let all = [&one, &one, &one, &other].map(park);
        assert_eq!(all.each_ref().map(|it| it.data().is_some()), [true, true, false, true]);
        assert_eq!([&one, &other, &holders].map(|total| total.get()), [20, 10, 3]);
        drop(all);
        assert_eq!([shared, one, other, holders].map(|total| total.get()), [0; 4]);
    }

    #[test]
    fn a_queues_part_shrinks_as_others_come_and_grows_as_they_go() {
        let (room, [all, host, namespace, holders]) =
            (Room { shared: 7 << 20, overdraft: 0 }, Default::default());
        let hold = |bytes| {
            let (queue, mut aside) = (Holder::new(&holders), SetAside::new(&vec![7; bytes]));
            aside.park(room, [&all, &host, &namespace], &Total::default(), &queue);
            (queue, aside)
        };
        let (first, others) = (hold(2 << 20), Vec::from_iter((0..99).map(|_| hold(512))));
        let shallow = hold(LEAST_PART);
        assert!(first.0.has_its_part(room) && !shallow.0.has_its_part(room));
        drop((others, shallow));
        assert!(!first.0.has_its_part(room));
    }
}
