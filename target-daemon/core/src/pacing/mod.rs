//! When a command may go ahead, for the sake of other hosts and of the operator's caps.
//!
//! The first in each of admission's lines must pass three things, and holds no transfer memory until
//! it has. Its host's window must have room: the [`arbiter`] narrows that while a host's depth gets
//! it more than its share. Then its turn must come at the host's [`limiter`], and at the namespace's.
//!
//! With no caps, an I/O pays a few additions on its own core for all this.

mod arbiter;
mod limiter;
mod search;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use farblock_backend::Backend;
use farblock_fabric::Timestamp;

use self::arbiter::{FlowId, Usage};
use crate::export::Limits;

pub(crate) use self::arbiter::Arbiter;
pub(crate) use self::limiter::Limiter;

/// The weight of a command of 4 KiB. Each further byte adds one.
const UNIT: u64 = 32 << 10;

/// A window turns over no faster than this. Otherwise it would not hold back a host whose commands
/// take no time but the core's.
const TURNOVER: Duration = Duration::from_micros(100);

/// How often a busy worker tells the arbiter what it has done.
const REPORT_PERIOD: Duration = Duration::from_millis(1);

/// A worker that waits for a limiter sleeps at least this long, so that it doesn't spin.
const SHORTEST_WAIT: Duration = Duration::from_micros(500);

/// Tells drives apart. Files count as their file system, and all memory as one drive.
pub(crate) fn drive_of(backend: &dyn Backend) -> u64 {
    let stat = backend.descriptor().and_then(|file| rustix::fs::fstat(file).ok());
    stat.map_or(0, |stat| if stat.st_rdev == 0 { stat.st_dev } else { stat.st_rdev })
}

/// Those on a command's host, and on its namespace.
type Caps<'a> = [(&'a Limiter, &'a Limits); 2];

/// One host's commands to one drive, on one worker. Amounts are weights.
#[derive(Default)]
struct Flow {
    id: FlowId,
    /// What has gone ahead and is not over, and how much may.
    load: Cell<u64>,
    window: Cell<u64>,
    /// When the window has turned over far enough for the next command.
    next_at: Cell<Timestamp>,
    /// Since the last report.
    peak: Cell<u64>,
    done: Cell<u64>,
    was_held: Cell<bool>,
    is_listed: Cell<bool>,
}

/// A command's part of its flow's load.
pub(crate) struct Ticket {
    flow: Rc<Flow>,
    weight: u64,
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        self.flow.load.update(|load| load - self.weight);
        self.flow.done.update(|done| done + self.weight);
    }
}

/// How far the first in one line has got.
pub(crate) struct Pace {
    flow: Rc<Flow>,
    /// At how many limiters it has booked a turn, under which caps, and when the last turn comes.
    booked: Cell<usize>,
    limits: Cell<[Limits; 2]>,
    turn_at: Cell<Timestamp>,
    is_held: Cell<bool>,
}

impl Pace {
    /// Whether its line is waiting for this, and not for memory.
    pub(crate) fn is_held(&self) -> bool {
        self.is_held.get()
    }
}

/// One worker's flows.
pub(crate) struct Pacer {
    worker: usize,
    flows: BTreeMap<FlowId, Weak<Flow>>,
    /// Those that have something to report.
    listed: Vec<Rc<Flow>>,
    report_at: Timestamp,
    /// When the first of the lines that wait for the clock should be tried again.
    pub wake_at: Timestamp,
}

fn weight(bytes: u64) -> u64 {
    bytes + UNIT - 4096
}

impl Pacer {
    pub(crate) fn new(worker: usize) -> Self {
        let (flows, listed, report_at) = Default::default();
        Self { worker, flows, listed, report_at, wake_at: Timestamp::NEVER }
    }

    pub(crate) fn pace(&mut self, host: u64, drive: u64) -> Pace {
        let id = FlowId { drive, host, worker: self.worker };
        let flow = self.flows.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let flow = Rc::new(Flow { id, window: u64::MAX.into(), ..Flow::default() });
            if self.flows.len().is_power_of_two() {
                self.flows.retain(|_, flow| flow.strong_count() > 0);
            }
            self.flows.insert(id, Rc::downgrade(&flow));
            flow
        });
        let (booked, limits, turn_at, is_held) = Default::default();
        Pace { flow, booked, limits, turn_at, is_held }
    }

    /// Whether a command that moves `bytes` may go ahead.
    #[inline]
    pub(crate) fn permits(
        &mut self,
        pace: &Pace,
        bytes: u64,
        caps: Caps<'_>,
        now: Timestamp,
    ) -> bool {
        let permits = (pace.flow.window.get() == u64::MAX || self.has_room(&pace.flow, bytes, now))
            && (caps.iter().all(|cap| *cap.1 == Limits::NONE)
                || self.has_turn(pace, bytes, caps, now));
        pace.is_held.set(!permits);
        permits
    }

    fn has_room(&mut self, flow: &Flow, bytes: u64, now: Timestamp) -> bool {
        let (load, next_at) = (flow.load.get(), flow.next_at.get());
        if next_at > now + TURNOVER {
            // Until there is room for a whole batch.
            self.wake_at = self.wake_at.min(next_at);
        } else if load == 0 || load + weight(bytes) / 2 <= flow.window.get() {
            return true;
        }
        flow.was_held.set(true);
        false
    }

    fn has_turn(&mut self, pace: &Pace, bytes: u64, caps: Caps<'_>, now: Timestamp) -> bool {
        let limits = caps.map(|cap| *cap.1);
        if pace.limits.replace(limits) != limits {
            pace.booked.set(0);
            pace.turn_at.set(now);
        }
        while pace.turn_at.get() <= now {
            let Some(&(limiter, limits)) = caps.get(pace.booked.get()) else { return true };
            pace.turn_at.set(limiter.book(limits, pace.flow.id.host, bytes, now));
            pace.booked.update(|booked| booked + 1);
        }
        self.wake_at = self.wake_at.min(pace.turn_at.get().max(now + SHORTEST_WAIT));
        false
    }

    /// The command that was permitted goes ahead.
    #[inline]
    pub(crate) fn start(&mut self, pace: &Pace, bytes: u64, now: Timestamp) -> Ticket {
        let (flow, weight) = (pace.flow.clone(), weight(bytes));
        pace.booked.set(0);
        let window = flow.window.get();
        if window != u64::MAX {
            let (turnover, earliest) = (
                TURNOVER.as_nanos() as u64,
                now.0.saturating_sub(REPORT_PERIOD.as_nanos() as u64 / 2),
            );
            flow.next_at.update(|at| {
                Timestamp(at.0.max(earliest) + turnover * weight / window.max(UNIT / 8))
            });
        }
        flow.load.update(|load| load + weight);
        flow.peak.update(|peak| peak.max(flow.load.get()));
        if !flow.is_listed.replace(true) {
            self.listed.push(flow.clone());
        }
        Ticket { flow, weight }
    }

    /// Now and then, tells the arbiter what the flows have done, and takes their windows from it.
    pub(crate) fn report(&mut self, arbiter: &Arbiter, now: Timestamp) {
        if now < self.report_at || self.listed.is_empty() {
            return;
        }
        let Some(mut books) = arbiter.try_open(now) else { return };
        self.report_at = now + REPORT_PERIOD;
        self.listed.retain(|flow| {
            let peak = flow.peak.replace(flow.load.get());
            let usage = Usage { done: flow.done.take(), peak, was_held: flow.was_held.take() };
            flow.is_listed.set(usage.peak > 0);
            flow.window.set(if usage.peak > 0 {
                books.enter(flow.id, usage, now)
            } else {
                u64::MAX
            });
            flow.is_listed.get()
        });
    }
}
