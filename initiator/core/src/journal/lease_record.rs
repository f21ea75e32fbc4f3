//! The record of one controller that writes to one namespace.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use farblock_fabric::Timestamp;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::record::{PeerRecord, Record};
use crate::control::FAREWELL;
use crate::lease::Lease;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Body {
    /// How many of the owner's queues may have a write in flight.
    busy_queues: u64,
    /// The owner has sent the controller nothing after this moment.
    silent_from: u64,
    bound_ms: u64,
    controller_id: u64,
    name: [u8; 32],
}

impl Body {
    pub fn new(lease: &Lease, is_busy: bool, now: Timestamp) -> Self {
        Self {
            busy_queues: is_busy.into(),
            silent_from: silent_from(lease, now),
            bound_ms: lease.timeout.as_millis() as u64,
            controller_id: lease.cntlid.0.into(),
            name: transmute!(lease.name),
        }
    }
}

/// The control thread renews a record at each keep-alive, and half the bound is longer than the
/// time between two of those.
fn silent_from(lease: &Lease, now: Timestamp) -> u64 {
    (now + lease.timeout / 2).0
}

/// The controller in an abandoned record, if one of its writes could still land.
pub(super) fn orphan_in(record: &PeerRecord, now: Timestamp) -> Option<Arc<Lease>> {
    let mut body = Body::new_zeroed();
    record.read(0, body.as_mut_bytes()).ok()?;
    let bound = Duration::from_millis(body.bound_ms);
    // A dead process's connections may close a little later than its files.
    let expiry = Timestamp(body.silent_from).min(now + FAREWELL) + bound;
    let (controller_id, name) = (body.controller_id as u16, transmute!(body.name));
    (body.busy_queues > 0 && now < expiry)
        .then(|| Lease::with_expiry(controller_id.into(), name, bound, Some(expiry)))
}

pub(super) struct LeaseRecord {
    pub lease: Arc<Lease>,
    pub nsid: u32,
    /// `None` if no folder would take it.
    pub record: Option<Record>,
}

impl LeaseRecord {
    pub fn renew(&self, now: Timestamp) {
        if let Some(record) = &self.record {
            record.store(offset_of!(Body, silent_from), silent_from(&self.lease, now));
        }
    }

    /// A queue is about to write. False if the session has ended, and the record with it.
    pub fn enter(&self) -> bool {
        let Some(record) = &self.record else { return true };
        let is_held = record.hold();
        if is_held {
            record.word(offset_of!(Body, busy_queues)).for_each(|it| _ = it.fetch_add(1, SeqCst));
        }
        is_held
    }

    /// All of that queue's writes are over.
    pub fn leave(&self) {
        if let Some(record) = &self.record {
            record.word(offset_of!(Body, busy_queues)).for_each(|it| _ = it.fetch_sub(1, SeqCst));
            record.release();
        }
    }
}
