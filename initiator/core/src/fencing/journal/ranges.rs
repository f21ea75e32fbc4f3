//! Locks on a namespace's bytes among the processes of a host, for a target that has no
//! compare-and-write.
//!
//! Locks on one shared file would let any user block every writer. So each process lists its own
//! ranges in a record that only it can write, and they take turns by Lamport's bakery algorithm. A
//! write lists its range with ticket 0, and goes ahead if no other range conflicts. Otherwise it
//! takes a ticket above those of the conflicting ranges, and waits until its own is the lowest.
//!
//! A slot that is read while it is being filled may be misread. That is harmless, since its owner
//! has yet to look at the reader's range. Ranges of one process are ordered by
//! `api/workers/order.rs`.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex};

use slab::Slab;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::record::{Credentials, PeerRecord, Record};
use super::watcher::PeerWatcher;

const SLOTS: usize = 1024;

/// The body is the number of slots that have ever been used, and then the slots.
const FIRST_SLOT: usize = size_of::<u64>();
pub(super) const BODY_BYTES: usize = FIRST_SLOT + SLOTS * size_of::<Slot>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    start: u64,
    /// 0 in a free slot.
    end: u64,
    is_exclusive: u64,
    ticket: u64,
}

impl Slot {
    fn conflicts_with(&self, other: &Self) -> bool {
        self.start.max(other.start) < self.end.min(other.end)
            && self.is_exclusive | other.is_exclusive != 0
    }
}

/// One session's ranges in one namespace.
pub(super) struct Ranges {
    pub record: Record,
    watcher: Arc<PeerWatcher>,
    credentials: Credentials,
    slots: Mutex<Slab<()>>,
}

/// A lock that is held or waited for. It is released on drop.
pub(crate) struct RangeLock {
    ranges: Arc<Ranges>,
    slot: Slot,
    /// The slot in which it is listed, once it is.
    index: Option<usize>,
}

impl Ranges {
    pub fn new(record: Record, watcher: Arc<PeerWatcher>, credentials: Credentials) -> Arc<Self> {
        Arc::new(Self { record, watcher, credentials, slots: Mutex::default() })
    }

    /// An exclusive lock conflicts with any other, and a shared one only with those.
    pub fn lock(self: &Arc<Self>, bytes: Range<u64>, is_exclusive: bool) -> RangeLock {
        let (start, end, is_exclusive) = (bytes.start, bytes.end, is_exclusive.into());
        let slot = Slot { start, end, is_exclusive, ticket: 0 };
        RangeLock { ranges: self.clone(), slot, index: None }
    }

    fn store(&self, index: usize, field: usize, value: u64) {
        self.record.store(FIRST_SLOT + index * size_of::<Slot>() + field, value);
    }

    /// Puts `slot` in a free place, if there is one.
    fn list(&self, slot: &Slot) -> Option<usize> {
        let mut slots = self.slots.lock().unwrap();
        let index = (slots.len() < SLOTS && self.record.hold()).then(|| slots.insert(()))?;
        self.record.word(0).for_each(|used| _ = used.fetch_max(index as u64 + 1, SeqCst));
        self.store(index, offset_of!(Slot, ticket), 0);
        self.store(index, offset_of!(Slot, is_exclusive), slot.is_exclusive);
        self.store(index, offset_of!(Slot, start), slot.start);
        self.store(index, offset_of!(Slot, end), slot.end);
        Some(index)
    }

    /// The ticket and the owner of each range of another process that conflicts with `slot`.
    fn conflicts(&self, slot: &Slot) -> Vec<(u64, u64)> {
        fence(SeqCst);
        let (peers, mut conflicts) = (self.watcher.peers(), Vec::new());
        for (name, record) in &peers.ranges {
            if name.topic == self.record.name.topic && record.is_trusted_by(&self.credentials) {
                let slots = slots_in(record).unwrap_or_default().into_iter();
                let conflicting = slots.filter(|other| other.conflicts_with(slot));
                conflicts.extend(conflicting.map(|other| (other.ticket, name.process)));
            }
        }
        conflicts
    }
}

fn slots_in(record: &PeerRecord) -> Option<Vec<Slot>> {
    let mut used = 0u64;
    record.read(0, used.as_mut_bytes()).ok()?;
    let mut slots = vec![Slot::new_zeroed(); used.min(SLOTS as u64) as usize];
    record.read(FIRST_SLOT, slots.as_mut_bytes()).ok().map(|()| slots)
}

impl RangeLock {
    /// Call it until it gives true, and then no more. The first call takes a place in the queue.
    pub fn try_acquire(&mut self) -> bool {
        let (ranges, slot) = (&self.ranges, &mut self.slot);
        if self.index.is_none() {
            self.index = ranges.list(slot);
            let Some(index) = self.index else { return false };
            let Some((highest, _)) = ranges.conflicts(slot).into_iter().max() else { return true };
            slot.ticket = highest.saturating_add(1);
            ranges.store(index, offset_of!(Slot, ticket), slot.ticket);
        }
        let own = (slot.ticket, ranges.record.name.process);
        ranges.conflicts(slot).into_iter().all(|other| own < other)
    }
}

impl Drop for RangeLock {
    fn drop(&mut self) {
        if let Some(index) = self.index {
            self.ranges.store(index, offset_of!(Slot, end), 0);
            self.ranges.slots.lock().unwrap().remove(index);
            self.ranges.record.release();
        }
    }
}
