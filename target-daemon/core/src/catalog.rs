//! What is served, in the form that every worker shares.
//!
//! A change publishes new [`Contents`], and alters none that a worker has. What must outlast a
//! change is shared between the old and the new: a subsystem's roster, and a namespace's gate.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, Range, RangeInclusive};
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::UNIX_EPOCH;

use farblock_fabric::Endpoint;
use farblock_nvme::{ALL_NAMESPACES, Nqn, Status};

use crate::ana::{AnaState, Port, offline_group};
use crate::export::{
    Absence, Access, Grant, HostLimits, Keys, Medium, NamespaceExport, SubsystemExport, Terms,
    WriteCache,
};
use crate::gate::{Gate, Rules};
use crate::id_history::{IdHistories, IdHistory};
use crate::mailbox::Mailboxes;
use crate::pacing::Arbiter;
use crate::roster::Roster;
use crate::tally::Tallies;
use crate::tenant::Tenants;
use crate::verifier::Verifier;

pub(crate) struct Catalog {
    contents: Mutex<Arc<Contents>>,
    /// That of the contents.
    version: AtomicU64,
    /// Rises whenever an ANA log may have changed.
    pub ana_changes: AtomicU64,
    pub identity: [u8; 16],
    /// Unlike the identity, this is never that of another process.
    pub instance: [u8; 16],
    id_histories: Arc<IdHistories>,
    pub mailboxes: Arc<Mailboxes>,
    pub arbiter: Arbiter,
    pub verifier: Verifier,
}

/// All that is served at one moment.
#[derive(Clone, Default)]
pub(crate) struct Contents {
    pub version: u64,
    /// The discovery service is among them, with no namespaces.
    pub subsystems: BTreeMap<Nqn, Arc<Subsystem>>,
    pub ports: Vec<Arc<Port>>,
    /// The other targets that the discovery log leads to.
    pub referrals: Vec<Endpoint>,
    /// That of the discovery log. It starts higher than under any earlier process.
    pub generation: u64,
    /// By [`Namespace::index`], which is free again once nothing refers to its namespace.
    pub slots: Vec<Weak<Gate>>,
}

impl Catalog {
    pub(crate) fn new(
        exports: Vec<SubsystemExport>,
        [identity, instance]: [[u8; 16]; 2],
        id_histories: Arc<IdHistories>,
        workers: usize,
    ) -> Self {
        let generation = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let catalog = Self {
            contents: Arc::new(Contents { generation, ..Contents::default() }).into(),
            version: AtomicU64::new(0),
            ana_changes: AtomicU64::new(0),
            identity,
            instance,
            id_histories,
            mailboxes: Arc::new(Mailboxes::new(workers)),
            arbiter: Arbiter::default(),
            verifier: Verifier::default(),
        };
        catalog.set_exports(exports);
        catalog
    }

    pub(crate) fn contents(&self) -> Arc<Contents> {
        self.contents.lock().unwrap().clone()
    }

    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    fn publish(&self, change: impl FnOnce(&mut Contents)) {
        let mut new = Contents::clone(&self.contents());
        change(&mut new);
        new.version += 1;
        let mut contents = self.contents.lock().unwrap();
        self.version.store(new.version, Release);
        *contents = Arc::new(new);
    }

    /// Only one thread at a time may change the catalog.
    pub(crate) fn set_ports(&self, ports: Vec<Arc<Port>>) {
        self.publish(|it| (it.ports, it.generation) = (ports, it.generation + 1));
    }

    /// Only one thread at a time may change the catalog.
    pub(crate) fn set_referrals(&self, referrals: Vec<Endpoint>) {
        self.publish(|it| (it.referrals, it.generation) = (referrals, it.generation + 1));
    }

    /// Only one thread at a time may change the catalog.
    pub(crate) fn set_exports(&self, exports: Vec<SubsystemExport>) {
        let serial = self.identity[..10].iter().map(|byte| format!("{byte:02x}")).collect();
        let discovery = SubsystemExport::new(Nqn::discovery(), serial, Access::AnyHost, Vec::new());
        self.id_histories.serve(&exports);
        self.publish(|contents| {
            let old = std::mem::take(&mut contents.subsystems);
            for export in exports.into_iter().chain([discovery]) {
                let before = old.get(&export.nqn).map(Arc::as_ref);
                let new = self.subsystem(export, before, &mut contents.slots);
                contents.subsystems.insert(new.nqn.clone(), Arc::new(new));
            }
            let (old, new) = (old.values(), contents.subsystems.values());
            let is_same =
                old.map(|it| (&it.nqn, &it.access)).eq(new.map(|it| (&it.nqn, &it.access)));
            contents.generation += u64::from(!is_same);
        });
    }

    fn subsystem(
        &self,
        export: SubsystemExport,
        before: Option<&Subsystem>,
        slots: &mut Vec<Weak<Gate>>,
    ) -> Subsystem {
        let SubsystemExport {
            nqn,
            serial,
            model,
            access,
            mut namespaces,
            controller_ids,
            host_limits,
            grants,
            terms,
        } = export;
        namespaces.sort_by_key(|namespace| namespace.id);
        let id_history = self.id_histories.of(&nqn);
        let namespace = |mut export: NamespaceExport| {
            let storage = export.storage.take();
            if let Some(before) = before.and_then(|it| it.same_as(&export)) {
                return Namespace { export, ..before.clone() };
            }
            let gate = Arc::new(Gate::new(Rules::at_start(storage, export.absence)));
            let index =
                slots.iter().position(|slot| slot.strong_count() == 0).unwrap_or_else(|| {
                    slots.push(Weak::new());
                    slots.len() - 1
                });
            slots[index] = Arc::downgrade(&gate);
            let tallies = Tallies::new(self.mailboxes.len());
            Namespace {
                reused_since: id_history.reused_since(export.id),
                export,
                gate,
                index,
                tallies,
            }
        };
        let namespaces = namespaces.into_iter().map(namespace).collect();
        let (roster, tenants) = match before {
            Some(before) => (before.roster.clone(), before.tenants.clone()),
            None => (
                Arc::new(Roster::new(self.mailboxes.clone(), controller_ids.clone())),
                Arc::new(Tenants::new(self.mailboxes.len())),
            ),
        };
        let mut whole = Subsystem {
            nqn,
            serial,
            model,
            access,
            controller_ids,
            host_limits,
            grants,
            terms,
            namespaces,
            parts: BTreeMap::new(),
            roster,
            tenants,
            id_generation: id_history.generation(),
            id_history,
        };
        for ids in whole.grants.values().filter_map(|it| it.namespaces.as_ref()) {
            if !whole.parts.contains_key(ids) {
                whole.parts.insert(ids.clone(), Arc::new(whole.part(ids)));
            }
        }
        whole
    }
}

impl Contents {
    pub(crate) fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.subsystems.values().flat_map(|subsystem| &subsystem.namespaces)
    }

    pub(crate) fn namespace(&self, subsystem: &Nqn, nsid: u32) -> Option<&Namespace> {
        self.subsystems.get(subsystem)?.namespace(nsid).ok()
    }

    /// The listener through which a connection has reached `local`.
    pub(crate) fn port(&self, local: Endpoint) -> Option<Arc<Port>> {
        let serving = self.ports.iter().filter(|port| port.serves(local));
        serving.min_by_key(|port| port.endpoint.socket.ip().is_unspecified()).cloned()
    }
}

pub(crate) struct Subsystem {
    pub nqn: Nqn,
    pub serial: String,
    pub model: Option<String>,
    pub access: Access,
    pub controller_ids: RangeInclusive<u16>,
    pub host_limits: HostLimits,
    pub grants: BTreeMap<Nqn, Grant>,
    pub terms: Terms,
    /// In the order of their IDs.
    pub namespaces: Vec<Namespace>,
    /// What it is to the hosts that are limited to these IDs.
    parts: BTreeMap<BTreeSet<u32>, Arc<Subsystem>>,
    pub roster: Arc<Roster>,
    pub tenants: Arc<Tenants>,
    pub id_history: Arc<IdHistory>,
    /// The generation of that history in which it has these namespaces.
    pub id_generation: u64,
}

/// A subsystem as one queue knows it. A request shares it without touching another core's memory.
pub(crate) type Snapshot = Rc<Arc<Subsystem>>;

impl Subsystem {
    /// The same with only these namespaces, and nothing about who may come in.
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
            namespaces: ids.iter().filter_map(|&id| self.namespace(id).ok().cloned()).collect(),
            parts,
            roster: self.roster.clone(),
            tenants: self.tenants.clone(),
            id_history: self.id_history.clone(),
            id_generation: self.id_generation,
        }
    }

    /// What it is to a controller of `host` that has scanned this generation of its IDs. No command
    /// can name a namespace outside this. Also gives those that are left out until the next scan,
    /// each with the generation that the controller lacks.
    pub(crate) fn seen_by(
        self: &Arc<Self>,
        host: &Nqn,
        scanned: u64,
    ) -> (Snapshot, Vec<(u32, u64)>) {
        let ids = self.grants.get(host).and_then(|it| it.namespaces.as_ref());
        let granted = ids.map_or(self, |ids| &self.parts[ids]);
        let all = granted.namespaces.iter().map(|it| (it.export.id, it.reused_since));
        let hidden = Vec::from_iter(all.clone().filter(|&(_, since)| since > scanned));
        if hidden.is_empty() {
            return (Rc::new(granted.clone()), hidden);
        }
        let shown = all.filter(|&(_, since)| since <= scanned).map(|(id, _)| id).collect();
        (Rc::new(Arc::new(granted.part(&shown))), hidden)
    }

    /// The hosts that see only some of its namespaces, with the IDs of those.
    pub(crate) fn limited_hosts(&self) -> impl Iterator<Item = (&Nqn, &BTreeSet<u32>)> {
        self.grants.iter().filter_map(|(host, it)| Some((host, it.namespaces.as_ref()?)))
    }

    pub(crate) fn keys_of(&self, host: &Nqn) -> Option<&Keys> {
        self.grants.get(host)?.keys.as_ref()
    }

    /// Where in [`Subsystem::namespaces`] the one with this ID is.
    pub(crate) fn position(&self, nsid: u32) -> Result<usize, Status> {
        let found = self.namespaces.binary_search_by_key(&nsid, |namespace| namespace.export.id);
        found.map_err(|_| Status::INVALID_NAMESPACE)
    }

    pub(crate) fn namespace(&self, nsid: u32) -> Result<&Namespace, Status> {
        self.position(nsid).map(|position| &self.namespaces[position])
    }

    /// The one that `export` describes too, perhaps before or after a change.
    pub(crate) fn same_as(&self, export: &NamespaceExport) -> Option<&Namespace> {
        self.namespace(export.id).ok().filter(|it| it.export.uuid == export.uuid)
    }

    /// The one with this ID, or all.
    pub(crate) fn namespaces_named(&self, nsid: u32) -> Result<&[Namespace], Status> {
        Ok(if nsid == ALL_NAMESPACES {
            &self.namespaces
        } else {
            &self.namespaces[self.position(nsid)?..][..1]
        })
    }

    /// The IDs of its namespaces that `other` lacks, or has in another size.
    pub(crate) fn not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = u32> + 'a {
        let differs = |own: &&Namespace| {
            other
                .namespace(own.export.id)
                .ok()
                .is_none_or(|it| (it.index, it.export.geometry) != (own.index, own.export.geometry))
        };
        self.namespaces.iter().filter(differs).map(|it| it.export.id)
    }

    /// The state and the namespace IDs of each group, at `port`. A group is inaccessible while
    /// another target has any of its namespaces.
    pub(crate) fn ana_groups(&self, port: &Port) -> BTreeMap<u32, (AnaState, Vec<u32>)> {
        let mut groups = BTreeMap::new();
        for namespace in &self.namespaces {
            let rules = namespace.gate.rules();
            let usual = port.state(namespace.export.ana_group);
            let (state, ids) =
                groups.entry(namespace.reported_group(&rules)).or_insert((usual, Vec::new()));
            ids.push(namespace.export.id);
            if rules.storage.is_none() && rules.absence != Absence::Failed {
                *state = AnaState::Inaccessible;
            }
        }
        groups
    }

    pub(crate) fn has_write_cache(&self) -> bool {
        self.namespaces.iter().any(Namespace::caches_writes)
    }
}

#[derive(Clone)]
pub(crate) struct Namespace {
    /// Its storage is in the gate.
    pub export: NamespaceExport,
    pub gate: Arc<Gate>,
    /// Its place among each worker's views.
    pub index: usize,
    pub tallies: Tallies,
    /// The generation in which another namespace last had its ID taken away, or 0.
    pub reused_since: u64,
}

impl Namespace {
    /// The bytes of a run of blocks, if it lies inside.
    pub(crate) fn locate(&self, start: u64, blocks: u32) -> Result<Range<u64>, Status> {
        let geometry = &self.export.geometry;
        let end = start.checked_add(blocks.into()).filter(|&end| end <= geometry.blocks);
        let (end, block) = (end.ok_or(Status::LBA_OUT_OF_RANGE)?, u64::from(geometry.block_bytes));
        Ok(start * block..end * block)
    }

    /// The ANA group in which hosts see it under these rules.
    pub(crate) fn reported_group(&self, rules: &Rules) -> u32 {
        match (&rules.storage, rules.absence) {
            (None, Absence::Offline) => offline_group(self.export.id),
            _ => self.export.ana_group,
        }
    }

    pub(crate) fn caches_writes(&self) -> bool {
        self.export.write_cache == WriteCache::Back && !self.export.read_only
    }

    /// Whether its device has become too small for it.
    pub(crate) fn has_shrunk(&self) -> bool {
        self.gate.rules().storage.is_some_and(|storage| match &storage.medium {
            Medium::Device(disk) => rustix::fs::seek(disk, rustix::fs::SeekFrom::End(0))
                .is_ok_and(|end| end < self.export.geometry.bytes()),
            _ => false,
        })
    }
}

/// A namespace as it was when a command came for it. The gate knows what has changed since.
#[derive(Clone)]
pub(crate) struct Held {
    pub subsystem: Snapshot,
    pub position: usize,
}

impl Held {
    #[inline]
    pub(crate) fn find(subsystem: &Snapshot, nsid: u32) -> Result<Self, Status> {
        Ok(Self { position: subsystem.position(nsid)?, subsystem: subsystem.clone() })
    }
}

impl Deref for Held {
    type Target = Namespace;

    #[inline]
    fn deref(&self) -> &Namespace {
        &self.subsystem.namespaces[self.position]
    }
}
