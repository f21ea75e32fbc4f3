//! The slots of a send or receive queue.

use crate::report::breach;
use crate::sys::ibv_sge;

/// Work requests are numbered from 0, in the order in which they are posted.
pub struct WorkQueue<T> {
    name: &'static str,
    capacity: usize,
    max_segments: usize,
    /// Each request and its count of segments. The length is a power of two.
    slots: Box<[(T, usize)]>,
    segments: Box<[ibv_sge]>,
    /// The number of the next request.
    pub posted: usize,
    /// The requests before this one have given up their slots.
    pub freed: usize,
}

impl<T: Clone + Default> WorkQueue<T> {
    pub fn new(name: &'static str, capacity: u32, max_segments: u32) -> Self {
        let (capacity, max_segments) = (capacity as usize, max_segments as usize);
        let count = capacity.next_power_of_two();
        let slots = vec![Default::default(); count].into();
        let segments = vec![ibv_sge::default(); count * max_segments].into();
        Self { name, capacity, max_segments, slots, segments, posted: 0, freed: 0 }
    }

    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn slot_of(&self, number: usize) -> usize {
        number & (self.slots.len() - 1)
    }

    /// Counts one more request as posted, and gives its slot.
    #[inline]
    pub fn take_slot(&mut self) -> usize {
        if self.posted - self.freed == self.capacity {
            breach!(
                "a {} queue of {} entries has overflowed. An entry is in use until its \
                 completion, or a later one, is polled",
                self.name,
                self.capacity
            );
        }
        self.posted += 1;
        self.slot_of(self.posted - 1)
    }

    #[inline(always)]
    pub fn push(&mut self, request: T, segments: &[ibv_sge]) {
        let max_segments = self.max_segments;
        if segments.len() > max_segments {
            let (name, count) = (self.name, segments.len());
            breach!("a {name} has {count} segments, but its queue takes {}", self.max_segments);
        }
        let slot = self.take_slot();
        self.slots[slot] = (request, segments.len());
        // For so few, a call to `memcpy` would cost more than the copy.
        match (&mut self.segments[slot * max_segments..], segments) {
            ([to, ..], [only]) => *to = *only,
            ([to, next, ..], [first, second]) => (*to, *next) = (*first, *second),
            (room, _) => room[..segments.len()].copy_from_slice(segments),
        }
    }

    #[inline]
    pub fn get(&self, number: usize) -> (&T, &[ibv_sge]) {
        let slot = self.slot_of(number);
        let (request, count) = &self.slots[slot];
        (request, &self.segments[slot * self.max_segments..][..*count])
    }
}
