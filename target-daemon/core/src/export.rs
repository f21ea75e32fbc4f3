//! What a target serves, with every drive open and every identifier known.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::num::{NonZeroU16, NonZeroU64};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use farblock_backend::Backend;
use farblock_backend::drive::health::DriveHealth;
use farblock_fabric::{Address, Endpoint, NetworkOptions};
use farblock_nvme::Nqn;
use farblock_nvme::fabrics::MAX_CONTROLLER_ID;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use farblock_backend::Geometry;
pub use farblock_nvme::auth::{Group, Hash, Key, KeyError, Keys, Terms};
pub use farblock_nvme::tls::TlsKey;
pub use farblock_nvme::{KeyAge, KeySet};

pub use crate::reservations::store::{DamagedStore, ReservationStore};
use crate::subsystem::ana::AnaState;

/// An address at which hosts connect.
#[derive(Clone, Debug, PartialEq)]
pub struct ListenerExport {
    pub address: Address,
    /// The ANA groups that do not start there as optimized.
    pub ana: BTreeMap<u32, AnaState>,
    pub network: NetworkOptions,
    /// It serves no subsystem, and the discovery log does not list it.
    pub is_discovery_only: bool,
    /// Hosts must use TLS there, with a TLS key or by secure concatenation.
    pub tls: bool,
}

impl From<Address> for ListenerExport {
    fn from(address: Address) -> Self {
        let (ana, network, is_discovery_only, tls) = Default::default();
        Self { address, ana, network, is_discovery_only, tls }
    }
}

/// A set of namespaces, and the hosts that may use them.
#[derive(Clone, Debug)]
pub struct SubsystemExport {
    pub nqn: Nqn,
    /// The serial number (SN): at most 20 ASCII characters.
    pub serial: String,
    /// The model number (MN), if not `Farblock`: at most 40 ASCII characters.
    pub model: Option<String>,
    /// Who may connect.
    pub access: Access,
    /// The only listeners that serve it, by their configured addresses. `None` for all.
    pub listeners: Option<Vec<Address>>,
    pub namespaces: Vec<NamespaceExport>,
    /// The range of CNTLIDs. Targets that serve the same subsystem need ranges that do not overlap.
    pub controller_ids: RangeInclusive<u16>,
    pub host_limits: HostLimits,
    /// The grants of the hosts that must authenticate, or may not use the whole subsystem.
    pub grants: BTreeMap<Nqn, Grant>,
    /// The hashes and Diffie-Hellman groups that authentication may use.
    pub terms: Terms,
    /// The targets that take turns to serve it, if this is one of several.
    pub gateways: Option<Arc<dyn Gateways>>,
}

/// The gateways of one subsystem. Workers call these methods, so none may block.
pub trait Gateways: Debug + Send + Sync {
    /// What they all give in place of [`Settings::identity`](crate::Settings::identity).
    fn identity(&self) -> [u8; 16];

    /// Where hosts should connect, and a number that rises when that changes. Call
    /// [`Target::announce`](crate::Target::announce) after a change.
    fn paths(&self) -> (u64, Vec<GatewayPath>);

    /// Has another gateway end one of its controllers. It is asked until it gives an answer.
    fn fence(&self, request: FenceRequest) -> Option<Fenced>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatewayPath {
    pub endpoint: Endpoint,
    /// The PORTID, which differs among all listeners of all gateways.
    pub port_id: u16,
    pub tls: bool,
}

/// A host's Fence command.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FenceRequest {
    pub subsystem: String,
    pub controller_id: u16,
    pub token: u64,
    pub host: String,
    pub host_id: Uuid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fenced {
    /// The controller has ended, and so have its writes.
    Drained,
    /// It has ended, and its writes stay ahead of later ones.
    Draining,
    /// It is another host's.
    Denied,
}

impl SubsystemExport {
    /// Every valid CNTLID.
    pub const CONTROLLER_IDS: RangeInclusive<u16> = 1..=MAX_CONTROLLER_ID;

    pub fn new(nqn: Nqn, serial: String, access: Access, namespaces: Vec<NamespaceExport>) -> Self {
        let (controller_ids, host_limits) = (Self::CONTROLLER_IDS, HostLimits::default());
        let (model, listeners, grants, terms, gateways) = Default::default();
        Self {
            nqn,
            serial,
            model,
            access,
            listeners,
            namespaces,
            controller_ids,
            host_limits,
            grants,
            terms,
            gateways,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// Whoever can reach a listener.
    AnyHost,
    /// The hosts that give one of these NQNs.
    Hosts(Vec<Nqn>),
}

impl Access {
    pub fn allows(&self, host: &Nqn) -> bool {
        match self {
            Self::AnyHost => true,
            Self::Hosts(hosts) => hosts.contains(host),
        }
    }
}

/// The hosts that are defined for the whole target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hosts {
    pub by_nqn: BTreeMap<Nqn, HostExport>,
    /// No subsystem lets in a host that has no key there.
    pub require_keys: bool,
}

/// A host's definition. It grants nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostExport {
    /// What the log calls it.
    pub name: Option<String>,
    /// Its keys in every subsystem, of each kind that its [`Grant`] there lacks.
    pub keys: HostKeys,
    /// As [`Grant::suspended`], in every subsystem.
    pub suspended: Option<String>,
}

/// What a host proves on each of its queues. Over TLS, either kind is enough.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostKeys {
    pub dhchap: Option<Keys>,
    pub tls: Option<KeySet<TlsKey>>,
}

impl HostKeys {
    pub fn is_empty(&self) -> bool {
        self.dhchap.is_none() && self.tls.is_none()
    }

    /// Whether it has an old key of any kind.
    pub fn is_rotating(&self) -> bool {
        let mut dhchap = self.dhchap.iter().flat_map(|it| it.controller.iter().chain([&it.host]));
        dhchap.any(|it| it.old.is_some()) || self.tls.iter().any(|it| it.old.is_some())
    }
}

/// What one host must prove, and what it may then use. By default it needs the keys of its
/// [`HostExport`], if it has any, and may use everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub keys: HostKeys,
    /// The keys of its [`HostExport`] do not count here.
    pub allow_no_key: bool,
    /// The NSIDs of the only namespaces that the host sees.
    pub namespaces: Option<BTreeSet<u32>>,
    /// The host can change neither blocks nor reservations.
    pub read_only: bool,
    /// Why the host cannot connect for now. Its Connect fails with Controller Busy, so it tries
    /// again.
    pub suspended: Option<String>,
}

/// Caps on the speed of a namespace or a host. Reads and writes count together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub iops: Option<NonZeroU64>,
    pub bytes_per_second: Option<NonZeroU64>,
}

impl Limits {
    pub const NONE: Self = Self { iops: None, bytes_per_second: None };
}

/// Caps on what each host does with all of a subsystem's namespaces, through all of its
/// controllers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostLimits {
    /// The caps on each host, where `own` sets none.
    pub each: Limits,
    /// The caps of particular hosts.
    pub own: BTreeMap<Nqn, Limits>,
}

impl HostLimits {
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
pub struct NamespaceExport {
    /// The NSID, from 1 to [`NamespaceExport::MAX_ID`].
    pub id: u32,
    /// The namespace's name in logs: its path, or `memory`.
    pub label: String,
    pub uuid: Uuid,
    pub nguid: [u8; 16],
    /// Where the blocks are. `None` while this target does not have them.
    pub storage: Option<Storage>,
    /// Why `storage` is `None`, if it is.
    pub absence: Absence,
    pub geometry: Geometry,
    pub read_only: bool,
    /// When a write becomes durable.
    pub write_cache: WriteCache,
    /// The ANA group (ANAGRPID), whose state at each listener says whether the namespace can be
    /// used there.
    pub ana_group: u32,
    /// The caps on all hosts together.
    pub limits: Limits,
    /// The most commands that hosts may have under way together, while several of them are busy.
    pub max_depth: NonZeroU16,
}

impl NamespaceExport {
    pub const MAX_ID: u32 = 65_536;

    pub const MAX_ANA_GROUP: u32 = 128;

    /// About the most at which a host with 32 commands queued gets half of what a deeper one gets.
    /// Any less costs more throughput.
    pub const DEFAULT_MAX_DEPTH: NonZeroU16 = NonZeroU16::new(76).unwrap();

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
            max_depth: Self::DEFAULT_MAX_DEPTH,
        }
    }
}

/// Why a target does not have a namespace's storage, which decides what hosts see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Absence {
    /// Another target has the storage. The namespace's whole ANA group is inaccessible here.
    #[default]
    Standby,
    /// The drive is missing. The namespace is inaccessible in an ANA group of its own, so hosts
    /// wait for it.
    Offline,
    /// The drive has been missing for too long. The namespace is back in its ANA group, and its I/O
    /// fails.
    Failed,
}

/// What a target must have to itself to serve a namespace.
#[derive(Clone, Debug)]
pub struct Storage {
    pub backend: Arc<dyn Backend>,
    /// Where reservations are kept. Without a store they end with the target, and a host that asks
    /// for PTPL is refused, unless the blocks end with the target too.
    pub reservations: Option<ReservationStore>,
    /// The drives that the blocks lie on, whose health hosts are shown.
    pub drives: Vec<Arc<DriveHealth>>,
    /// Tells hosts whether the write cache has survived. It is random by default. Give the value of
    /// an earlier opening only if no write that was acknowledged since can have been lost. Never 0.
    pub cache_epoch: u64,
    /// The IDs of the hosts that were writers when a target last had this storage. A claim fails
    /// rather than lock one of them out.
    pub writers: Vec<Uuid>,
    /// How many bytes are allocated, if the storage is thin. Its owner keeps this up to date.
    pub used_bytes: Option<Arc<AtomicU64>>,
    /// Is told of lost writes, of the writers, and of a clean close.
    pub observer: Option<Arc<dyn StorageObserver>>,
}

impl Storage {
    /// Storage with a new cache epoch, and no store for its reservations.
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        let cache_epoch = Uuid::new_v4().as_u64_pair().1;
        let (reservations, drives, writers, used_bytes, observer) = Default::default();
        Self { backend, reservations, drives, cache_epoch, writers, used_bytes, observer }
    }

    pub(crate) fn tell(&self, event: impl FnOnce(&dyn StorageObserver)) {
        if let Some(observer) = &self.observer {
            event(observer.as_ref());
        }
    }
}

/// The events that the owner of a storage needs, to save [`Storage::cache_epoch`] and
/// [`Storage::writers`] for the next opening.
pub trait StorageObserver: Debug + Send + Sync {
    /// A flush has failed. A worker may call this, before it answers, so it must not block.
    fn lost_writes(&self);

    /// The current writers, which may not have changed. A worker may call this, so it must not
    /// block.
    fn note_writers(&self, hosts: &[Uuid]);

    /// Every write has completed and is on stable media, and none will follow. The storage is still
    /// locked.
    fn closed(&self);
}

/// When a write becomes durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WriteCache {
    /// Before the write completes.
    #[default]
    Through,
    /// At the next Flush, or before the write completes if it has FUA set.
    Back,
}
