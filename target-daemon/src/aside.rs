//! In-capsule data whose command must wait, and that may not keep the buffer that it came in.
//!
//! It is copied to the heap, which needs no pinning, within a part of `buffer_memory` that the pool
//! does without. A host may have as much of that as is still free, and so may a namespace. Beyond it
//! the data is dropped. Its command waits in line all the same, and is then refused with a path
//! error, so that the host sends it again when there is room and not at once.

use std::cell::Cell;
use std::rc::Rc;

/// A running total of the bytes that are set aside.
pub(crate) type Total = Rc<Cell<usize>>;

pub(crate) struct SetAside {
    /// `None` once it has been dropped.
    data: Option<Box<[u8]>>,
    /// Where it counts, from when its command waits.
    totals: Option<[Total; 3]>,
}

impl SetAside {
    /// A copy that counts nowhere yet. A connection has two such at most: those of a fused pair.
    pub(crate) fn new(data: &[u8]) -> Box<Self> {
        let mut copy = Vec::new();
        let data = copy.try_reserve_exact(data.len()).ok().map(|()| {
            copy.extend_from_slice(data);
            copy.into()
        });
        Box::new(Self { data, totals: None })
    }

    pub(crate) fn data(&self) -> Option<&[u8]> {
        self.data.as_deref()
    }

    /// Counts it against the worker's `capacity`, or else drops the data.
    pub(crate) fn park(&mut self, capacity: usize, totals: [&Total; 3]) {
        if let (Some(data), None) = (&self.data, &self.totals) {
            let [all, host, namespace] = totals.map(|total| total.get());
            if host.max(namespace) + data.len() <= capacity - all {
                totals.iter().for_each(|total| total.update(|bytes| bytes + data.len()));
                self.totals = Some(totals.map(Rc::clone));
            } else {
                self.data = None;
            }
        }
    }
}

impl Drop for SetAside {
    fn drop(&mut self) {
        let length = self.data().map_or(0, <[u8]>::len);
        self.totals.iter().flatten().for_each(|total| total.update(|bytes| bytes - length));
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
                aside.park(1000, [&all, host, namespace]);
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
}
