//! What a task's thread shares with the others.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use farblock_core::frontend::lock;

use super::Outcome;
use super::progress::Gauge;
use crate::disk::Task;
use crate::job::ExitWhat;
use crate::stats::Totals;

/// It has a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
pub struct Control {
    pub gauge: Gauge,
    /// Another task, or the steady state, has ended this one.
    pub must_end: AtomicBool,
    pub has_started: AtomicBool,
    pub has_ended: AtomicBool,
    /// When its ramp was over.
    pub measures_since: OnceLock<Instant>,
    /// Of all directions. They are at most a millisecond old.
    pub totals: Mutex<Totals>,
    /// The thread clears this once it has brought `outcome` up to date.
    pub wants_outcome: AtomicBool,
    pub outcome: Mutex<Option<Outcome>>,
}

/// Notes that the task with this index has ended, and ends those that it takes with it.
pub fn end(
    index: usize,
    outcome: Outcome,
    (tasks, controls): (&[Task], &[Control]),
    exitall: bool,
) {
    let Task { job, group, .. } = tasks[index];
    if exitall || job.ending.exitall_on_error && outcome.failure.is_some() {
        for (other, control) in tasks.iter().zip(controls) {
            let is_meant = match job.ending.exit_what {
                ExitWhat::Group => other.group == group,
                ExitWhat::Stonewall => control.has_started.load(Relaxed),
                // The next point of a sweep is a run of its own.
                ExitWhat::All => other.job.point == job.point,
            };
            control.must_end.fetch_or(is_meant, Relaxed);
        }
    }
    let own = &controls[index];
    own.gauge.finish();
    *lock(&own.outcome) = Some(outcome);
    own.has_ended.store(true, Relaxed);
}
