//! Subsystems and their controllers, as all cores share them.

pub(crate) mod ana;
pub(crate) mod config;
pub(crate) mod controller;
pub(crate) mod controller_table;
pub(crate) mod id_history;
pub(crate) mod tenant;
mod users;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, RangeInclusive};
use std::rc::Rc;
use std::sync::Arc;

use farblock_nvme::auth::{Keys, Terms};
use farblock_nvme::{Nqn, Nsid, Status};

use self::ana::{AnaState, AnaStates};
use self::controller_table::ControllerTable;
use self::id_history::IdHistory;
use self::tenant::Tenants;
use crate::export::{Absence, Access, Grant, HostLimits, NamespaceExport};
use crate::namespace::Namespace;

pub(crate) struct Subsystem {
    pub nqn: Nqn,
    pub serial: String,
    pub model: Option<String>,
    pub access: Access,
    pub controller_ids: RangeInclusive<u16>,
    pub host_limits: HostLimits,
    pub grants: BTreeMap<Nqn, Grant>,
    pub terms: Terms,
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

/// A queue's reference to its subsystem. A request clones the `Rc`, which touches no memory that
/// other cores use.
pub(crate) type SubsystemRef = Rc<Arc<Subsystem>>;

impl Subsystem {
    /// A copy with only these namespaces, and without the hosts and their grants.
    fn part(&self, ids: &BTreeSet<u32>) -> Self {
        let (host_limits, grants, terms, parts) = Default::default();
        Self {
            nqn: self.nqn.clone(),
            serial: self.serial.clone(),
            model: self.model.clone(),
            access: Access::Hosts(Vec::new()),
            controller_ids: self.controller_ids.clone(),
            host_limits,
            grants,
            terms,
            namespaces: ids
                .iter()
                .filter_map(|&id| self.namespace(Nsid(id)).ok().cloned())
                .collect(),
            parts,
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
        let ids = self.grants.get(host).and_then(|it| it.namespaces.as_ref());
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
        self.grants.iter().filter_map(|(host, it)| Some((host, it.namespaces.as_ref()?)))
    }

    pub(crate) fn keys_of(&self, host: &Nqn) -> Option<&Keys> {
        self.grants.get(host)?.keys.as_ref()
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
        Ok(if nsid == Nsid::ALL {
            &self.namespaces
        } else {
            &self.namespaces[self.position(nsid)?..][..1]
        })
    }

    /// The NSIDs of the namespaces that `other` lacks, or has in another size.
    pub(crate) fn not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Nsid> + 'a {
        let differs = |own: &&Namespace| {
            other
                .namespace(own.nsid())
                .ok()
                .is_none_or(|it| (it.index, it.export.geometry) != (own.index, own.export.geometry))
        };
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
            if access.storage.is_none() && access.absence != Absence::Failed {
                *state = AnaState::Inaccessible;
            }
        }
        groups
    }

    pub(crate) fn has_write_cache(&self) -> bool {
        self.namespaces.iter().any(Namespace::caches_writes)
    }
}

/// A namespace as it was when a command arrived. The gate checks what has changed since.
#[derive(Clone)]
pub(crate) struct NamespaceRef {
    pub subsystem: SubsystemRef,
    pub position: usize,
}

impl NamespaceRef {
    #[inline]
    pub(crate) fn find(subsystem: &SubsystemRef, nsid: Nsid) -> Result<Self, Status> {
        Ok(Self { position: subsystem.position(nsid)?, subsystem: subsystem.clone() })
    }
}

impl Deref for NamespaceRef {
    type Target = Namespace;

    #[inline]
    fn deref(&self) -> &Namespace {
        &self.subsystem.namespaces[self.position]
    }
}
