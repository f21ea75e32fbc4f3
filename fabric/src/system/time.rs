//! Time as a plain number, so that protocol code can be given a simulated clock.

use std::ops::Add;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds since the machine started. It keeps counting while a process or the machine is
/// paused, and every process on the machine reads the same value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub fn now() -> Self {
        let time = clock_gettime(ClockId::Boottime);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    /// How long after `earlier` this is. Zero if it is before.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// Reads a time as people write it: a number of seconds, or one with a unit, as in `500ms` or `5m`.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    // In upper case, an M would be a month.
    let lower = text.trim().to_lowercase();
    let time = match lower.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&lower).ok(),
    };
    time.ok_or_else(|| format!("{text:?} is not a time. Give seconds, or a unit as in 500ms or 5m"))
}
