//! Waiting for something to happen.

use std::thread;
use std::time::{Duration, Instant};

/// How long any one step may take. It only ends hangs, so it allows for a busy, emulated machine.
pub const DEADLINE: Duration = Duration::from_secs(180);

/// Waits until `happened` is true. `what` completes the sentence "gave up waiting for".
#[track_caller]
pub fn wait_until(what: &str, mut happened: impl FnMut() -> bool) {
    wait_for(what, || happened().then_some(()));
}

/// Waits until `look` finds something.
#[track_caller]
pub fn wait_for<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    let Some(found) = poll(DEADLINE, look) else { panic!("gave up waiting for {what}") };
    found
}

/// Calls `look`, less and less often, until it finds something or `limit` has passed.
pub(crate) fn poll<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let found = look();
        if found.is_some() || start.elapsed() > limit {
            return found;
        }
        let pause = start.elapsed() / 8;
        thread::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
}
