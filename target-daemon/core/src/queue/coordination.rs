//! The state that only a few requests have: a fused command, locks and drains.

use std::sync::Arc;

use farblock_fabric::Buf;
use farblock_nvme::{Command, Status};

use crate::admission::Spilled;
use crate::mailbox::drain::{Drain, Draining};
use crate::namespace::range_lock::RangeLockGuard;

/// How a request depends on other requests.
#[derive(Default)]
pub(super) struct Coordination {
    /// The Write that is fused to this Compare.
    pub second: Option<ReceivedCommand>,
    /// The request's entry in the write lock, or in the flush lock.
    pub guard: Option<RangeLockGuard>,
    /// The request's entry in the bulk lock.
    pub bulk_guard: Option<RangeLockGuard>,
    /// The drain that the request waits for.
    pub draining: Option<Draining>,
    /// The drains that wait for the request's disk operation.
    pub drains: Vec<Arc<Drain>>,
    /// Keeps later writes to the same bytes behind the request's disk operation.
    pub barrier: Option<RangeLockGuard>,
    /// Why the request must never start: its host was preempted, or its namespace was handed over.
    pub aborted: Option<Status>,
    /// The host has had its CQE, though the disk operation is still running.
    pub is_overdue: bool,
    /// The disk operation has run for so long that its drive counts as stalled.
    pub is_stalled: bool,
}

impl Coordination {
    pub(super) fn with_second(second: ReceivedCommand) -> Box<Self> {
        Box::new(Self { second: Some(second), ..Self::default() })
    }
}

/// An SQE, and its data if that has arrived.
pub(super) struct ReceivedCommand {
    pub command: Command,
    /// The data, or an empty buffer for it.
    pub data: Option<Buf>,
    pub is_filled: bool,
    /// In-capsule data that could not keep its buffer.
    pub spilled: Option<Box<Spilled>>,
}

impl ReceivedCommand {
    pub(super) fn give(&mut self, mut room: Buf) {
        if let Some(copy) = self.spilled.take() {
            room.copy_from_slice(copy.data().expect("a request that lost data is not admitted"));
            self.is_filled = true;
        }
        self.data = Some(room);
    }
}
