//! Keeping a thread that strangers can give work to half of a core, after a first burst.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// How long a thread that has been idle may use a whole core.
const BURST: Duration = Duration::from_secs(1);

pub(crate) struct Budget {
    start: Instant,
    /// When the processor time used so far is paid off, at two seconds for each one used.
    paid_at: Duration,
}

impl Budget {
    pub(crate) fn new() -> Self {
        Self { start: Instant::now(), paid_at: Duration::ZERO }
    }

    /// Does `work`, and says how long the thread must then pause.
    pub(crate) fn charge(&mut self, work: impl FnOnce()) -> Duration {
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let before = used();
        work();
        self.spend(used() - before, self.start.elapsed())
    }

    fn spend(&mut self, work: Duration, now: Duration) -> Duration {
        self.paid_at = self.paid_at.max(now.saturating_sub(work)) + 2 * work;
        self.paid_at.saturating_sub(now + BURST)
    }
}

#[test]
fn endless_work_gets_one_burst_and_then_half_of_the_time() {
    let (work, idle) = (Duration::from_millis(10), Duration::from_secs(3600));
    let (mut budget, mut now, mut pauses) = (Budget::new(), idle, Vec::new());
    for _ in 0..1100 {
        now += work;
        pauses.push(budget.spend(work, now));
        now += pauses[pauses.len() - 1];
    }
    assert_eq!(pauses.iter().position(|it| !it.is_zero()), Some(100));
    assert_eq!(now - idle, Duration::from_secs(21));
}
