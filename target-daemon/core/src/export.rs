//! What a target serves, with every drive open and every identifier known.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use farblock_fabric::{Disk, Medium, MemoryDisk, Passthrough};
use farblock_nvme::Nqn;
pub use farblock_nvme::auth::{Group, Hash, Key, KeyError, Keys, Terms};
use farblock_nvme::fabrics::MAX_CONTROLLER_ID;
use uuid::Uuid;

pub use crate::health::DriveHealth;
pub use crate::reservations::{DamagedStore, ReservationStore};

/// A set of namespaces, and the hosts that may use them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubsystemExport {
    /// Its name.
    pub nqn: Nqn,
    /// Its serial number: at most 20 ASCII characters.
    pub serial: String,
    /// Its model name, if not `Farblock`: at most 40 ASCII characters.
    pub model: Option<String>,
    /// Who may connect.
    pub access: Access,
    /// Its namespaces, in any order, each with its own ID.
    pub namespaces: Vec<NamespaceExport>,
    /// The IDs that its controllers get. Targets that serve one subsystem need ranges of their own.
    pub controller_ids: RangeInclusive<u16>,
    /// The caps on its hosts.
    pub host_limits: HostLimits,
    /// For the hosts that must prove a key, or may not use all of it.
    pub grants: BTreeMap<Nqn, Grant>,
    /// The hashes and groups with which they prove it.
    pub terms: Terms,
}

impl SubsystemExport {
    /// Every ID that a controller can have.
    pub const CONTROLLER_IDS: RangeInclusive<u16> = 1..=MAX_CONTROLLER_ID;

    /// A subsystem that this target alone serves.
    pub fn new(nqn: Nqn, serial: String, access: Access, namespaces: Vec<NamespaceExport>) -> Self {
        let (controller_ids, host_limits) = (Self::CONTROLLER_IDS, HostLimits::default());
        let (model, grants, terms) = Default::default();
        Self { nqn, serial, model, access, namespaces, controller_ids, host_limits, grants, terms }
    }
}

/// Which hosts may connect to a subsystem.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// Whoever can reach a listener.
    AnyHost,
    /// Those that give one of these names.
    Hosts(Vec<Nqn>),
}

impl Access {
    /// Whether `host` may connect.
    pub fn allows(&self, host: &Nqn) -> bool {
        match self {
            Self::AnyHost => true,
            Self::Hosts(hosts) => hosts.contains(host),
        }
    }
}

/// What one host must prove, and what it may then use. By default nothing, and everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// Each of its queues must prove the host's key before it can do anything.
    pub keys: Option<Keys>,
    /// The only namespaces that exist for it, by their IDs.
    pub namespaces: Option<BTreeSet<u32>>,
    /// It can change neither blocks nor reservations.
    pub read_only: bool,
    /// Why it cannot connect for now. It is refused in a way that makes it try again.
    pub suspended: Option<String>,
}

/// Caps on the speed of a namespace or a host. Reads and writes count together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most commands in a second.
    pub iops: Option<NonZeroU64>,
    /// The most data in a second.
    pub bytes_per_second: Option<NonZeroU64>,
}

impl Limits {
    /// No cap at all.
    pub const NONE: Self = Self { iops: None, bytes_per_second: None };
}

/// Caps on what each host does with all of a subsystem's namespaces, through all of its controllers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostLimits {
    /// For each host, as far as it has none of its own.
    pub each: Limits,
    /// Some hosts' own.
    pub own: BTreeMap<Nqn, Limits>,
}

impl HostLimits {
    /// What holds for `host`.
    pub fn of(&self, host: &Nqn) -> Limits {
        let own = self.own.get(host).unwrap_or(&Limits::NONE);
        Limits {
            iops: own.iops.or(self.each.iops),
            bytes_per_second: own.bytes_per_second.or(self.each.bytes_per_second),
        }
    }
}

/// One drive, file or piece of memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NamespaceExport {
    /// Its ID, from 1 to [`NamespaceExport::MAX_ID`].
    pub id: u32,
    /// What to call it in logs: its path, or `memory`.
    pub label: String,
    /// Its UUID.
    pub uuid: Uuid,
    /// Its NGUID, or zeroes for none.
    pub nguid: [u8; 16],
    /// Where its blocks are. `None` while this target does not have them.
    pub storage: Option<Storage>,
    /// Why not, if it starts without them.
    pub absence: Absence,
    /// Its size and granularity.
    pub geometry: Geometry,
    /// Whether writes are refused.
    pub read_only: bool,
    /// When a write becomes durable.
    pub write_cache: WriteCache,
    /// The group whose state, at each listener, says whether it can be used there.
    pub ana_group: u32,
    /// The caps on all hosts together.
    pub limits: Limits,
}

impl NamespaceExport {
    /// The highest namespace ID.
    pub const MAX_ID: u32 = 65_536;

    /// The highest ANA group.
    pub const MAX_ANA_GROUP: u32 = 128;

    /// A writable, write-through namespace in ANA group 1, whose NGUID is its UUID.
    pub fn new(id: u32, uuid: Uuid, storage: Option<Storage>, geometry: Geometry) -> Self {
        Self {
            id,
            label: format!("namespace {id}"),
            uuid,
            nguid: uuid.into_bytes(),
            storage,
            absence: Absence::Standby,
            geometry,
            read_only: false,
            write_cache: WriteCache::Through,
            ana_group: 1,
            limits: Limits::NONE,
        }
    }
}

/// Why a target does not have a namespace's storage, which decides what hosts see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Absence {
    /// Another target has it. Its whole ANA group is inaccessible here.
    #[default]
    Standby,
    /// Its drive is missing. It is inaccessible in an ANA group of its own, so hosts wait for it.
    Offline,
    /// Its drive has been missing for too long. It is back in its ANA group, and its I/O fails.
    Failed,
}

/// What a target must have to itself to serve a namespace.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Storage {
    /// The blocks.
    pub medium: Medium,
    /// Where reservations are kept. Without this they end with the target, and a host that asks
    /// for more is refused, unless the blocks end with the target too.
    pub reservations: Option<ReservationStore>,
    /// The drives that the blocks lie on, whose health hosts are shown.
    pub drives: Vec<Arc<DriveHealth>>,
    /// Tells hosts whether the write cache has survived. It is random by default. Give the value of
    /// an earlier opening only if no write that was acknowledged since can have been lost. Never 0.
    pub cache_epoch: u64,
    /// The IDs of the hosts that were writers when a target last had it. No claim locks one of them out.
    pub writers: Vec<Uuid>,
    /// Whether every block that a discard frees then reads as zeroes.
    pub discards_to_zeroes: bool,
    /// Is told what becomes of the writes.
    pub observer: Option<Arc<dyn StorageObserver>>,
}

impl Storage {
    pub(crate) fn tell(&self, event: impl FnOnce(&dyn StorageObserver)) {
        if let Some(observer) = &self.observer {
            event(observer.as_ref());
        }
    }
}

/// Learns what it needs to know to keep [`Storage::cache_epoch`] and [`Storage::writers`].
pub trait StorageObserver: Debug + Send + Sync {
    /// A flush has failed. A worker may call this, before it answers, so it must not block.
    fn lost_writes(&self);

    /// These are the writers now, perhaps as before. A worker may call this, so it must not block.
    fn note_writers(&self, hosts: &[Uuid]);

    /// Every write is over and on stable media, and none will follow. The storage is still claimed.
    fn closed(&self);
}

impl From<Medium> for Storage {
    fn from(medium: Medium) -> Self {
        let cache_epoch = Uuid::new_v4().as_u64_pair().1;
        let discards_to_zeroes = medium.discards_to_zeroes();
        Self {
            medium,
            discards_to_zeroes,
            reservations: None,
            drives: Vec::new(),
            cache_epoch,
            writers: Vec::new(),
            observer: None,
        }
    }
}

/// The size and granularity of a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Geometry {
    /// The size of a block: a power of two, 512 or more, that the medium can do I/O in.
    pub block_bytes: u32,
    /// How many blocks there are.
    pub blocks: u64,
    /// The smallest write that the medium needs no read for. A multiple of the block.
    pub physical_block_bytes: u32,
    /// The medium's best size for large writes, or 0 if it names none.
    pub optimal_write_bytes: u32,
    /// The unit in which the medium frees space, or 0 if it can't.
    pub discard_bytes: u32,
}

impl Geometry {
    /// The whole blocks in `bytes`, on a medium that prefers no other size.
    pub fn plain(block_bytes: u32, bytes: u64) -> Self {
        Self {
            block_bytes,
            blocks: bytes / u64::from(block_bytes.max(1)),
            physical_block_bytes: block_bytes,
            optimal_write_bytes: 0,
            discard_bytes: block_bytes,
        }
    }

    /// The size of the namespace.
    pub fn bytes(&self) -> u64 {
        self.blocks * u64::from(self.block_bytes)
    }
}

/// When a write becomes durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WriteCache {
    /// Before it completes.
    #[default]
    Through,
    /// At the next Flush, or before it completes if it has FUA set.
    Back,
}
