//! The record of one controller that writes to one namespace.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_nvme::Nsid;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::record::{PeerRecord, Record};
use crate::fencing::lease::Lease;
use crate::types::SHUTDOWN_TIMEOUT;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Body {
    /// How many of the owner's queues may have a write in flight.
    busy_queues: u64,
    /// The owner has sent the controller nothing after this moment.
    silent_from: u64,
    timeout_ms: u64,
    cntlid: u64,
    name: [u8; 32],
}

impl Body {
    pub fn new(lease: &Lease, is_busy: bool, now: Timestamp) -> Self {
        Self {
            busy_queues: is_busy.into(),
            silent_from: silent_from(lease, now),
            timeout_ms: lease.timeout.as_millis() as u64,
            cntlid: lease.cntlid.0.into(),
            name: transmute!(lease.name),
        }
    }
}

/// The admin thread renews a record at each keep-alive, and half the lease's timeout is longer than
/// the time between two of those.
fn silent_from(lease: &Lease, now: Timestamp) -> u64 {
    (now + lease.timeout / 2).0
}

/// The controller in an abandoned record, if one of its writes could still land.
pub(super) fn orphan_in(record: &PeerRecord, now: Timestamp) -> Option<Arc<Lease>> {
    let mut body = Body::new_zeroed();
    record.read(0, body.as_mut_bytes()).ok()?;
    let timeout = Duration::from_millis(body.timeout_ms);
    // A dead process's connections may close a little later than its files.
    let expiry = Timestamp(body.silent_from).min(now + SHUTDOWN_TIMEOUT) + timeout;
    let (cntlid, name) = (body.cntlid as u16, transmute!(body.name));
    (body.busy_queues > 0 && now < expiry)
        .then(|| Lease::with_expiry(cntlid.into(), name, timeout, Some(expiry)))
}

pub(super) struct LeaseRecord {
    pub lease: Arc<Lease>,
    pub nsid: Nsid,
    /// `None` if no folder would take it.
    pub record: Option<Record>,
}

impl LeaseRecord {
    pub fn renew(&self, now: Timestamp) {
        if let Some(record) = &self.record {
            record.store(offset_of!(Body, silent_from), silent_from(&self.lease, now));
        }
    }

    /// Counts a queue that is about to write. False if the session has ended, and the record with
    /// it.
    pub fn enter(&self) -> bool {
        let Some(record) = &self.record else { return true };
        let is_held = record.hold();
        if is_held {
            record.word(offset_of!(Body, busy_queues)).for_each(|it| _ = it.fetch_add(1, SeqCst));
        }
        is_held
    }

    /// Stops counting a queue, all of whose writes are over.
    pub fn leave(&self) {
        if let Some(record) = &self.record {
            record.word(offset_of!(Body, busy_queues)).for_each(|it| _ = it.fetch_sub(1, SeqCst));
            record.release();
        }
    }
}
