//! How long to look for more work before sleeping.
//!
//! Spinning pays only if work comes before it ends. So the span grows whenever a little more would
//! have saved a sleep, and shrinks whenever no span would have.
//!
//! It does harm if another thread wants the core, perhaps the very one whose work is awaited. So a
//! spin that lasts offers the core once, and if the offer is taken, there is no spinning for a while.

use std::time::Duration;
use std::{hint, thread};

use crate::Timestamp;

/// Beyond this, a wake-up adds little to the wait.
pub(super) const LONGEST_SPIN: Duration = Duration::from_micros(200);

/// About what a sleep and a wake-up cost.
const SHORTEST_SPIN: Duration = Duration::from_micros(25);

/// For each moment that another thread was given, how many pass without spinning.
const RESTRAINT: u32 = 32;

#[derive(Default)]
pub(super) struct Spin {
    pub span: Duration,
    offered_at: Timestamp,
    shared_until: Timestamp,
}

impl Spin {
    pub(super) fn never() -> Self {
        Self { shared_until: Timestamp::NEVER, ..Self::default() }
    }

    pub(super) fn is_allowed(&self, now: Timestamp) -> bool {
        now >= self.shared_until
    }

    /// Passes a moment in a spin that has lasted `idle`.
    pub(super) fn pause(&mut self, now: Timestamp, idle: Duration) {
        if idle < SHORTEST_SPIN || now.since(self.offered_at) <= idle {
            return hint::spin_loop();
        }
        thread::yield_now();
        let after = Timestamp::now();
        self.offered_at = after;
        let given = after.since(now);
        if given > SHORTEST_SPIN {
            self.shared_until = after + (given * RESTRAINT).min(Duration::from_secs(1));
        }
    }

    /// The thread has slept, and work has come this long after it ran out.
    pub(super) fn woke_after(&mut self, idle: Duration) {
        self.span = if idle <= LONGEST_SPIN {
            (self.span * 2).clamp(SHORTEST_SPIN, LONGEST_SPIN)
        } else {
            Some(self.span / 2).filter(|&span| span >= SHORTEST_SPIN).unwrap_or_default()
        };
    }
}

#[test]
fn the_span_comes_to_cover_short_gaps_and_to_nothing_for_long_ones() {
    let mut spin = Spin::default();
    for (micros, covered) in [(10, true), (1000, false), (150, true), (201, false), (200, true)] {
        let gap = Duration::from_micros(micros);
        for _ in 0..4 {
            if gap > spin.span {
                spin.woke_after(gap);
            }
        }
        assert!(if covered { spin.span >= gap } else { spin.span.is_zero() }, "{micros}");
    }
}
