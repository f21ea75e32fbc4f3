//! Holds a flow to its part of the namespace's `max_depth`, and to the host's and namespace's caps.
//!
//! A command that passes pays a few additions on its own core, and takes a lock only under a cap.

use std::cell::Cell;
use std::num::NonZeroU16;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Timestamp;

use crate::export::Limits;
use crate::namespace::NamespaceState;
use crate::subsystem::Tenant;
use crate::throttle::{DepthTable, FlowId, REPORT_PERIOD, UNLIMITED};

/// A command counts towards `max_depth` once for each this many bytes of its data.
const BYTES_PER_SLOT: u64 = 32 << 10;

/// No command counts for more than this, so that a host can transfer one long command's data while
/// the drive works on another.
const MAX_SLOTS: u64 = 8;

/// A worker that waits for a cap sleeps at least this long, so that it does not spin.
const MIN_SLEEP: Duration = Duration::from_micros(500);

/// A command to a namespace's blocks, and the limits that apply to it.
#[derive(Clone, Copy)]
pub(crate) struct PacedCommand<'a> {
    pub bytes: u64,
    pub tenant: &'a Tenant,
    pub namespace: &'a NamespaceState,
    /// The host's caps, then the namespace's.
    pub limits: [&'a Limits; 2],
    /// `None` if the command does not count towards it.
    pub max_depth: Option<NonZeroU16>,
}

#[derive(Default)]
pub(super) struct Pace {
    /// How many slots its commands hold.
    depth: Cell<u32>,
    /// How many they may hold. `None` while the flow is not in the namespace's table.
    window: Cell<Option<u32>>,
    /// The greatest depth since the last report, or [`UNLIMITED`] if the window was too small.
    demand: Cell<u32>,
    /// At how many of the two caps the flow's first command has booked a turn.
    bookings: Cell<usize>,
    /// The caps under which it did so.
    booked_under: Cell<[Limits; 2]>,
    /// When the last of those turns comes.
    turn_at: Cell<Timestamp>,
}

/// A command's part of its flow's depth, which it holds until this is dropped.
pub(crate) struct DepthSlots {
    pace: Rc<Pace>,
    count: u32,
}

impl Drop for DepthSlots {
    #[inline]
    fn drop(&mut self) {
        self.pace.depth.update(|depth| depth - self.count);
    }
}

/// A flow that is in its namespace's table.
struct BusyFlow {
    id: FlowId,
    pace: Rc<Pace>,
    table: Arc<DepthTable>,
    max_depth: NonZeroU16,
}

impl BusyFlow {
    fn report(&self, now: Timestamp) {
        let demand = self.pace.demand.replace(self.pace.depth.get());
        self.pace.window.set(Some(self.table.report(self.id, demand, self.max_depth, now)));
    }
}

impl Drop for BusyFlow {
    fn drop(&mut self) {
        self.table.remove(self.id);
        self.pace.window.set(None);
    }
}

pub(crate) struct Pacer {
    worker: usize,
    busy: Vec<BusyFlow>,
    report_at: Timestamp,
    /// When the worker must turn again, for a report or for a command's turn at a cap.
    pub wake_at: Timestamp,
}

impl Pacer {
    pub(super) fn new(worker: usize) -> Self {
        Self {
            worker,
            busy: Vec::new(),
            report_at: Timestamp::default(),
            wake_at: Timestamp::NEVER,
        }
    }

    #[inline(always)]
    pub(super) fn permits(
        &mut self,
        pace: &Pace,
        command: &PacedCommand<'_>,
        now: Timestamp,
    ) -> bool {
        let is_full = pace.window.get().is_some_and(|window| pace.depth.get() >= window);
        if is_full && command.max_depth.is_some() {
            pace.demand.set(UNLIMITED);
            return false;
        }
        let PacedCommand { bytes, tenant, namespace, limits, .. } = *command;
        (*limits[0] == Limits::NONE && *limits[1] == Limits::NONE)
            || self.has_turn(pace, (tenant, namespace), limits.map(|it| *it), bytes, now)
    }

    /// Books a turn at each cap, the second once the first has come. True when both have.
    #[inline(never)]
    fn has_turn(
        &mut self,
        pace: &Pace,
        (tenant, namespace): (&Tenant, &NamespaceState),
        limits: [Limits; 2],
        bytes: u64,
        now: Timestamp,
    ) -> bool {
        let caps = [(&tenant.rate_limiter, &limits[0]), (&namespace.rate_limiter, &limits[1])];
        if pace.booked_under.replace(limits) != limits {
            pace.bookings.set(0);
            pace.turn_at.set(now);
        }
        while pace.turn_at.get() <= now {
            let Some(&(limiter, limits)) = caps.get(pace.bookings.get()) else {
                return true;
            };
            pace.turn_at.set(limiter.book(limits, tenant.key, bytes, now));
            pace.bookings.update(|bookings| bookings + 1);
        }
        self.wake_at = self.wake_at.min(pace.turn_at.get().max(now + MIN_SLEEP));
        false
    }

    #[inline(always)]
    pub(super) fn start(
        &mut self,
        pace: &Rc<Pace>,
        command: &PacedCommand<'_>,
        now: Timestamp,
    ) -> Option<DepthSlots> {
        pace.bookings.set(0);
        let max_depth = command.max_depth?;
        let count = (command.bytes.saturating_sub(1) / BYTES_PER_SLOT + 1).min(MAX_SLOTS) as u32;
        pace.depth.update(|depth| depth + count);
        pace.demand.update(|demand| demand.max(pace.depth.get()));
        if pace.window.get().is_none() {
            self.add_busy(pace, command.tenant, command.namespace, max_depth, now);
        }
        Some(DepthSlots { pace: pace.clone(), count })
    }

    #[cold]
    fn add_busy(
        &mut self,
        pace: &Rc<Pace>,
        tenant: &Tenant,
        namespace: &NamespaceState,
        max_depth: NonZeroU16,
        now: Timestamp,
    ) {
        let id = FlowId { host: tenant.key, worker: self.worker };
        let flow =
            BusyFlow { id, pace: pace.clone(), table: namespace.depth_table.clone(), max_depth };
        flow.report(now);
        self.busy.push(flow);
    }

    /// Renews the windows if that is due, and sets `wake_at` afresh. Each round begins with this.
    pub(crate) fn report(&mut self, now: Timestamp) {
        // A flow that has gone idle must leave its table on time, or it would limit other hosts.
        // Any other flow has a command under way, whose end wakes the worker.
        let mut may_be_idle = !self.busy.is_empty();
        if may_be_idle && now >= self.report_at {
            self.report_at = now + REPORT_PERIOD;
            self.busy.retain(|flow| flow.pace.demand.get() > 0);
            self.busy.iter().for_each(|flow| flow.report(now));
            may_be_idle = self.busy.iter().any(|flow| flow.pace.depth.get() == 0);
        }
        self.wake_at = if may_be_idle { self.report_at } else { Timestamp::NEVER };
    }

    /// Takes every flow out of its table. Its next command puts it back, under the newest limits.
    pub(crate) fn reset(&mut self) {
        self.busy.clear();
    }
}
