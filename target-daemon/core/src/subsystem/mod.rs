//! Subsystems and their controllers, as all cores share them.

pub(crate) mod ana;
pub(crate) mod config;
pub(crate) mod controller;
pub(crate) mod controller_table;
pub(crate) mod generated_keys;
pub(crate) mod id_history;
pub(crate) mod keys;
pub(crate) mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::slice;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};

use farblock_fabric::Timestamp;
use farblock_nvme::{Nqn, Nsid, Status};

use self::ana::{AnaState, AnaStates};
use self::controller::Controller;
use self::controller_table::ControllerTable;
use self::id_history::IdHistory;
use crate::export::{Absence, NamespaceExport, SubsystemExport};
use crate::ids::HostKey;
use crate::namespace::Namespace;
use crate::stats::HostStats;
use crate::throttle::RateLimiter;

pub(crate) struct Subsystem {
    pub nqn: Nqn,
    /// The description. Its `namespaces` have been moved to the next field.
    pub export: Arc<SubsystemExport>,
    /// Sorted by NSID.
    pub namespaces: Vec<Namespace>,
    /// The subsystem as seen by the hosts that are limited to each set of NSIDs.
    parts: BTreeMap<BTreeSet<u32>, Arc<Subsystem>>,
    pub controllers: Arc<ControllerTable>,
    pub tenants: Arc<Tenants>,
    pub id_history: Arc<IdHistory>,
    /// The generation of `id_history` that these namespaces belong to.
    pub id_generation: u64,
}

/// A queue's reference to its subsystem. Cloning the `Rc` touches no memory that other
/// cores use.
pub(crate) type SubsystemRef = Rc<Arc<Subsystem>>;

impl Subsystem {
    /// A copy with only these namespaces.
    fn part(&self, ids: &BTreeSet<u32>) -> Self {
        let namespaces = ids.iter().filter_map(|&id| self.namespace(Nsid(id)).ok());
        Self {
            nqn: self.nqn.clone(),
            export: self.export.clone(),
            namespaces: namespaces.cloned().collect(),
            parts: BTreeMap::new(),
            controllers: self.controllers.clone(),
            tenants: self.tenants.clone(),
            id_history: self.id_history.clone(),
            id_generation: self.id_generation,
        }
    }

    /// The subsystem as seen by a controller of `host` that has scanned this generation of NSIDs.
    /// No command can name a namespace outside it. Also gives the NSIDs that stay hidden until the
    /// next scan, each with the generation that the controller lacks.
    pub(crate) fn seen_by(
        self: &Arc<Self>,
        host: &Nqn,
        scanned: u64,
    ) -> (SubsystemRef, Vec<(Nsid, u64)>) {
        let ids = self.export.grants.get(host).and_then(|it| it.namespaces.as_ref());
        let granted = ids.map_or(self, |ids| &self.parts[ids]);
        let all = granted.namespaces.iter().map(|it| (it.nsid(), it.reused_since));
        let hidden = Vec::from_iter(all.clone().filter(|&(_, since)| since > scanned));
        if hidden.is_empty() {
            return (Rc::new(granted.clone()), hidden);
        }
        let shown = all.filter(|&(_, since)| since <= scanned).map(|(id, _)| id.0).collect();
        (Rc::new(Arc::new(granted.part(&shown))), hidden)
    }

    /// The hosts that see only some namespaces, each with the NSIDs that it sees.
    pub(crate) fn limited_hosts(&self) -> impl Iterator<Item = (&Nqn, &BTreeSet<u32>)> {
        self.export.grants.iter().filter_map(|(host, it)| Some((host, it.namespaces.as_ref()?)))
    }

    /// The position of a namespace in [`Subsystem::namespaces`].
    pub(crate) fn position(&self, nsid: Nsid) -> Result<usize, Status> {
        let found = self.namespaces.binary_search_by_key(&nsid, Namespace::nsid);
        found.map_err(|_| Status::INVALID_NAMESPACE)
    }

    pub(crate) fn namespace(&self, nsid: Nsid) -> Result<&Namespace, Status> {
        self.position(nsid).map(|position| &self.namespaces[position])
    }

    /// The namespace with the NSID and UUID of `export`, whose other fields may differ.
    pub(crate) fn same_as(&self, export: &NamespaceExport) -> Option<&Namespace> {
        self.namespace(Nsid(export.id)).ok().filter(|it| it.export.uuid == export.uuid)
    }

    /// The namespace with this NSID, or all of them for FFFFFFFFh.
    pub(crate) fn namespaces_named(&self, nsid: Nsid) -> Result<&[Namespace], Status> {
        match nsid {
            Nsid::ALL => Ok(&self.namespaces),
            _ => self.namespace(nsid).map(slice::from_ref),
        }
    }

    /// The NSIDs of the namespaces that `other` lacks, or has in another size.
    pub(crate) fn not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Nsid> + 'a {
        let shape = |it: &Namespace| (it.index, it.export.geometry);
        let differs =
            move |own: &&Namespace| other.namespace(own.nsid()).map(shape) != Ok(shape(own));
        self.namespaces.iter().filter(differs).map(|it| it.nsid())
    }

    /// The state and the NSIDs of each ANA group. A group is inaccessible while another target has
    /// any of its namespaces.
    pub(crate) fn ana_groups(&self, states: &AnaStates) -> BTreeMap<u32, (AnaState, Vec<Nsid>)> {
        let mut groups = BTreeMap::new();
        for namespace in &self.namespaces {
            let access = namespace.state.access();
            let usual = states.get(namespace.export.ana_group);
            let (state, ids) =
                groups.entry(namespace.reported_group(&access)).or_insert((usual, Vec::new()));
            ids.push(namespace.nsid());
            if access.storage.is_none() && access.absence != Absence::Failed || access.has_lapsed()
            {
                *state = AnaState::Inaccessible;
            }
        }
        groups
    }

    /// The host that stands in the way of a Claim by `claimant`. For the reservation holder, that
    /// can only be a clone of itself: another controller with its host ID and a hold.
    pub(crate) fn other_writer(
        &self,
        namespace: &Namespace,
        claimant: &Controller,
        now: Timestamp,
    ) -> Option<HostKey> {
        let (access, id) = (namespace.state.access(), &claimant.host.id);
        if !access.reservations.is_holder(id) {
            let mut connected = self.controllers.connected_hosts(now).into_iter();
            return connected.find(|host| host.0 != *id && namespace.state.usage.has_written(host));
        }
        let is_clone = |other: &Arc<Controller>| {
            other.token != claimant.token
                && other.host.id == *id
                && other.is_live(now)
                && other.holds.lock().unwrap().has_intact(namespace, id, &access)
        };
        let mut all = self.controllers.list().into_iter().map(|(controller, _)| controller);
        all.find(is_clone).map(|clone| clone.host.key())
    }

    /// A host has shut a controller down with CC.SHN.
    pub(crate) fn note_shutdown(&self, controller: &Controller, now: Timestamp) {
        controller.is_shut_down.store(true, SeqCst);
        let was_last = !self.controllers.connected_hosts(now).contains(&controller.host.key());
        for namespace in &self.namespaces {
            namespace.state.usage.note_shutdown(&controller.host, was_last);
        }
    }

    pub(crate) fn has_write_cache(&self) -> bool {
        self.namespaces.iter().any(Namespace::caches_writes)
    }
}

/// What all of one host's controllers of one subsystem have in common.
pub(crate) struct Tenant {
    /// A hash of the host's NQN, by which `throttle` tells hosts apart.
    pub key: u64,
    pub stats: HostStats,
    /// Enforces the host's caps.
    pub rate_limiter: RateLimiter,
}

/// The hosts that are connected to one subsystem.
#[derive(Default)]
pub(crate) struct Tenants {
    all: Mutex<BTreeMap<Nqn, Weak<Tenant>>>,
}

impl Tenants {
    /// The tenant for `host`, which lasts as long as any of the host's queues.
    pub(crate) fn of(&self, host: &Nqn) -> Arc<Tenant> {
        let mut all = self.all.lock().unwrap();
        all.get(host).and_then(Weak::upgrade).unwrap_or_else(|| {
            let mut hasher = DefaultHasher::new();
            host.hash(&mut hasher);
            let (key, stats) = (hasher.finish(), HostStats::default());
            let tenant = Arc::new(Tenant { key, stats, rate_limiter: RateLimiter::default() });
            all.retain(|_, tenant| tenant.strong_count() > 0);
            all.insert(host.clone(), Arc::downgrade(&tenant));
            tenant
        })
    }

    pub(crate) fn list(&self) -> Vec<(Nqn, Arc<Tenant>)> {
        let all = self.all.lock().unwrap();
        all.iter().filter_map(|(host, tenant)| Some((host.clone(), tenant.upgrade()?))).collect()
    }
}
