//! How long to look for more work before sleeping.
//!
//! Spinning pays only if work comes before it ends. So the span grows whenever a little more would
//! have saved a sleep, and shrinks whenever no span would have.
//!
//! It does harm if another thread wants the core, perhaps the very one whose work is awaited. So a
//! long spin yields the core once, and if another thread takes it, spinning stops for a while.

use std::time::Duration;
use std::{hint, thread};

use crate::Timestamp;

/// Beyond this, a wake-up adds little to the wait.
pub(crate) const LONGEST_SPIN: Duration = Duration::from_micros(200);

/// About what a sleep and a wake-up cost.
const SHORTEST_SPIN: Duration = Duration::from_micros(25);

/// Spinning stops for this many times as long as another thread kept the core.
const BACKOFF_FACTOR: u32 = 32;

#[derive(Default)]
pub struct Spin {
    span: Duration,
    yielded_at: Timestamp,
    suspended_until: Timestamp,
}

impl Spin {
    pub(crate) fn never() -> Self {
        Self { suspended_until: Timestamp::NEVER, ..Self::default() }
    }

    pub(crate) fn is_allowed(&self, now: Timestamp) -> bool {
        now >= self.suspended_until
    }

    /// Whether a thread that has had no work since `idle_since` should spin on.
    pub fn goes_on(&self, now: Timestamp, idle_since: Timestamp) -> bool {
        now.since(idle_since) < self.span && self.is_allowed(now)
    }

    /// One iteration of a spin that has lasted `idle`. Gives the time, afresh if it has yielded.
    pub fn pause(&mut self, now: Timestamp, idle: Duration) -> Timestamp {
        if idle < SHORTEST_SPIN || now.since(self.yielded_at) <= idle {
            hint::spin_loop();
            return now;
        }
        thread::yield_now();
        let after = Timestamp::now();
        self.yielded_at = after;
        let lost = after.since(now);
        if lost > SHORTEST_SPIN {
            self.suspended_until = after + (lost * BACKOFF_FACTOR).min(Duration::from_secs(1));
        }
        after
    }

    /// The thread has slept, and work came after it had been idle for `idle`.
    pub fn woke_after(&mut self, idle: Duration) {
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
