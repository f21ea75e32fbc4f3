//! `flow`: jobs that run side by side keep their numbers of I/Os in proportion to their weights.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The jobs with one `flow_id`.
#[derive(Default)]
pub struct Flow {
    weight: AtomicU64,
    count: AtomicU64,
}

/// One thread's part in a flow. Dropping it lets the others go on.
pub struct Share<'a> {
    flow: &'a Flow,
    weight: u64,
    count: u64,
}

impl Flow {
    pub fn join(&self, weight: u64) -> Share<'_> {
        self.weight.fetch_add(weight, Relaxed);
        Share { flow: self, weight, count: 0 }
    }
}

impl Share<'_> {
    pub fn is_ahead(&self) -> bool {
        let (weight, count) = (self.flow.weight.load(Relaxed), self.flow.count.load(Relaxed));
        u128::from(self.count) * u128::from(weight) > u128::from(count) * u128::from(self.weight)
    }

    pub fn count(&mut self) {
        self.count += 1;
        self.flow.count.fetch_add(1, Relaxed);
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.flow.weight.fetch_sub(self.weight, Relaxed);
        self.flow.count.fetch_sub(self.count, Relaxed);
    }
}
