//! A namespace, as all cores share it.
//!
//! Each worker has its own copy of the [`AccessState`], and takes a new one when it gets a drain.
//!
//! One range lock, the write lock, orders all writes that need an order. A fused compare-and-write
//! locks its bytes, and then drains the writes that had started before. A running write is put at
//! the front of the lock when its host may send it again: it has timed out, its queue has closed,
//! or a change has forbidden it. Any other write enters the lock only if an entry overlaps it,
//! which takes one atomic load to rule out while the lock is empty.

pub(crate) mod health;
pub(crate) mod holds;
pub(crate) mod range_lock;
#[cfg(test)]
mod tests;
pub(crate) mod usage;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use farblock_nvme::{Lba, Nsid, Status};

use self::holds::Holders;
use self::range_lock::RangeLock;
use self::usage::Usage;
use crate::export::{Absence, NamespaceExport, Storage, WriteCache};
use crate::reservations::Reservations;
use crate::stats::WorkerStats;
use crate::throttle::{DepthTable, RateLimiter};

/// How many ANA groups there are for offline namespaces, after those that can be configured.
const OFFLINE_GROUPS: u32 = 128;

/// ANAGRPMAX, the highest group that a host can see. A host sizes its buffer for the ANA log page
/// by it.
pub(crate) const MAX_REPORTED_GROUP: u32 = NamespaceExport::MAX_ANA_GROUP + OFFLINE_GROUPS;

/// A namespace in one snapshot of the configuration.
#[derive(Clone)]
pub(crate) struct Namespace {
    /// The namespace's description. Its `storage` has been moved to the [`AccessState`].
    pub export: NamespaceExport,
    pub state: Arc<NamespaceState>,
    /// The namespace's slot in each worker's table of channels.
    pub index: usize,
    pub stats: WorkerStats,
    /// The generation in which this NSID was last taken from another namespace, or 0.
    pub reused_since: u64,
}

impl Namespace {
    #[inline]
    pub(crate) fn nsid(&self) -> Nsid {
        Nsid(self.export.id)
    }

    /// The bytes of a range of blocks, if it lies inside the namespace.
    #[inline]
    pub(crate) fn locate(&self, Lba(start): Lba, blocks: u32) -> Result<Range<u64>, Status> {
        let geometry = &self.export.geometry;
        let end = start.checked_add(blocks.into()).filter(|&end| end <= geometry.blocks);
        let (end, block) = (end.ok_or(Status::LBA_OUT_OF_RANGE)?, u64::from(geometry.block_bytes));
        Ok(start * block..end * block)
    }

    /// The ANA group in which hosts see the namespace.
    pub(crate) fn reported_group(&self, access: &AccessState) -> u32 {
        match (&access.storage, access.absence) {
            (None, Absence::Offline) => offline_group(self.nsid()),
            _ => self.export.ana_group,
        }
    }

    #[inline]
    pub(crate) fn caches_writes(&self) -> bool {
        self.export.write_cache == WriteCache::Back && !self.export.read_only
    }
}

/// The part of a namespace that lasts from its addition to its removal, across snapshots.
#[derive(Default)]
pub(crate) struct NamespaceState {
    pub access: Mutex<AccessState>,
    /// Locked by fused compare-and-writes, and by running writes that must land before any later
    /// one.
    pub write_lock: Arc<RangeLock>,
    /// Lets one change of the reservations run at a time.
    pub reservation_lock: Arc<RangeLock>,
    /// Lists the running flushes. The kernel may report a loss to one in place of another.
    pub flush_lock: Arc<RangeLock>,
    /// Lets one large discard or Write Zeroes run at a time.
    pub bulk_lock: Arc<RangeLock>,
    pub rate_limiter: RateLimiter,
    pub depth_table: Arc<DepthTable>,
    pub usage: Usage,
    lost_writes: AtomicBool,
}

impl NamespaceState {
    pub(crate) fn new(access: AccessState, write_lock: Arc<RangeLock>) -> Self {
        let usage = Usage::default();
        access.storage.iter().for_each(|storage| usage.inherit(storage));
        Self { access: access.into(), usage, write_lock, ..Self::default() }
    }

    pub(crate) fn access(&self) -> AccessState {
        self.access.lock().unwrap().clone()
    }

    /// Records that a flush has failed. The kernel reports that once and then forgets the data, so
    /// every later flush must fail too.
    pub(crate) fn note_lost_writes(&self) {
        self.access().storage.inspect(|storage| storage.tell(|it| it.lost_writes()));
        self.lost_writes.store(true, Release);
    }

    pub(crate) fn has_lost_writes(&self) -> bool {
        self.lost_writes.load(Acquire)
    }
}

/// The ANA group of a namespace while it is offline. Two that share a group are both inaccessible.
fn offline_group(Nsid(nsid): Nsid) -> u32 {
    NamespaceExport::MAX_ANA_GROUP + 1 + (nsid - 1) % OFFLINE_GROUPS
}

/// A namespace's storage and reservations. Each worker has a copy, which a drain renews.
#[derive(Clone, Default)]
pub(crate) struct AccessState {
    pub storage: Option<Arc<Storage>>,
    /// Why there is no storage, if there is none.
    pub absence: Absence,
    /// No other target has had the storage since this one started, so activating it counts as a
    /// restart.
    is_first_owner: bool,
    pub reservations: Arc<Reservations>,
    pub holders: Arc<Holders>,
}

impl AccessState {
    /// The state of a namespace that has just been added.
    pub(crate) fn at_start(storage: Option<Storage>, absence: Absence) -> Self {
        let is_first_owner = storage.is_some() || absence != Absence::Standby;
        let mut access = Self { absence, is_first_owner, ..Self::default() };
        storage.into_iter().for_each(|storage| access.activate(storage));
        access
    }

    /// Takes `storage`, with the reservations that were in it when it was opened. Reservations
    /// without PTPL end at a restart, but survive a move from another target.
    pub(crate) fn activate(&mut self, storage: Storage) {
        let loaded = storage.reservations.as_ref().map(|store| store.loaded.clone());
        let is_restart = self.is_first_owner;
        self.set_reservations(loaded.filter(|it| it.persistent || !is_restart).unwrap_or_default());
        self.stand_by();
        self.storage = Some(storage.into());
    }

    /// From now on, being without storage means that another target has it.
    pub(crate) fn stand_by(&mut self) {
        (self.absence, self.is_first_owner) = (Absence::Standby, false);
    }

    pub(crate) fn set_reservations(&mut self, reservations: Reservations) {
        self.holders = self.holders.after(&reservations).into();
        self.reservations = reservations.into();
    }

    /// Whether another gateway may have taken over the storage that this one still has open.
    pub(crate) fn has_lapsed(&self) -> bool {
        self.storage.as_ref().is_some_and(|storage| !storage.backend.is_leased())
    }

    /// Whether reservations can last as long as the blocks do.
    pub(crate) fn can_persist(&self) -> bool {
        self.storage.as_ref().is_none_or(|storage| {
            storage.reservations.is_some() || !storage.backend.abilities().is_persistent
        })
    }
}

/// What a command needs of a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AccessType {
    Read,
    Write,
    /// Only that the namespace is accessible on this path. Reservations do not apply.
    Path,
    /// Only that this target has the storage.
    Storage,
}
