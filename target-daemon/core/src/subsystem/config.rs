//! The configuration that is being served, in the form that all workers share.
//!
//! A change publishes a new [`ConfigSnapshot`] with a higher epoch, and never alters one that a
//! worker has. A queue compares epochs before each command, and a drain then makes sure that every
//! queue has seen the change and that nothing it forbids is still running.
//!
//! What must outlast a change is shared between the old snapshot and the new: a subsystem's
//! controller table, and a namespace's state. Hosts change the latter too, with reservation
//! commands, so it is renewed by a drain of that one namespace. A new epoch would interrupt every
//! queue.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::time::UNIX_EPOCH;
use std::{io, mem};

use farblock_fabric::Endpoint;
use farblock_nvme::{Nqn, Nsid};
use uuid::Uuid;

use super::Subsystem;
use super::ana::{AnaState, AnaStates, Port};
use super::controller_table::ControllerTable;
use super::generated_keys::GeneratedKeys;
use super::id_history::IdHistories;
use super::id_history::file::HistoryFile;
use crate::export::{Access, Hosts, ListenerExport, NamespaceExport, Storage, SubsystemExport};
use crate::listen::auth_workers::AuthWorkers;
use crate::mailbox::{Cause, Draining, Mailboxes};
use crate::namespace::range_lock::RangeLock;
use crate::namespace::{AccessState, Namespace, NamespaceState};
use crate::settings::{Settings, Timeouts};
use crate::stats::{Incidents, WorkerStats};

/// What the workers of one target share: the newest configuration, and the way to reach each other.
pub struct SharedConfig {
    snapshot: Mutex<Arc<ConfigSnapshot>>,
    /// Held while the next snapshot is built, which workers must not wait for.
    publishing: Mutex<()>,
    /// The epoch of the newest snapshot. A queue compares it with its own before each command.
    epoch: AtomicU64,
    pub(crate) identity: [u8; 16],
    /// Names this process. Unlike `identity`, it is never inherited from an earlier one.
    pub(crate) instance: [u8; 16],
    pub(crate) timeouts: Timeouts,
    pub(crate) id_histories: Arc<IdHistories>,
    pub(crate) history_file: Option<Arc<HistoryFile>>,
    pub(crate) mailboxes: Arc<Mailboxes>,
    pub(crate) auth_workers: AuthWorkers,
    pub(crate) generated_keys: GeneratedKeys,
    pub(crate) incidents: Arc<Incidents>,
}

/// Everything that is served at one moment.
#[derive(Clone, Default)]
pub(crate) struct ConfigSnapshot {
    pub epoch: u64,
    /// Includes the discovery subsystem, which has no namespaces.
    pub subsystems: Arc<Subsystems>,
    pub hosts: Arc<Hosts>,
    pub ports: Vec<(Arc<Port>, AnaStates)>,
    /// The change count of the ANA log page. It rises whenever any host's page may have changed.
    pub ana_changes: u64,
    /// The other targets that the discovery log leads to.
    pub referrals: Vec<Endpoint>,
    /// The Discovery log's generation counter (GENCTR). It starts higher than in any earlier
    /// process.
    pub generation: u64,
    /// Subsystems whose NQNs start so may yet come, so hosts that ask for one are told to wait.
    pub awaited_prefix: Option<&'static str>,
    /// The state of each namespace, by [`Namespace::index`]. An index is free again once nothing
    /// refers to its state.
    pub slots: Arc<Vec<Slot>>,
}

/// The storage of the namespaces that a change has removed. Dropping this does not flush it.
pub struct RemovedStorage(pub(crate) Vec<(Namespace, Arc<Storage>)>);

type Subsystems = BTreeMap<Nqn, Arc<Subsystem>>;

/// The UUID and the state of the namespace that has an index, or had it last.
type Slot = (Uuid, Weak<NamespaceState>);

impl SharedConfig {
    /// Serves `exports`, which must be valid, with no listeners yet. `instance` tells hosts this
    /// process from every other. Fails if the thread that saves the NSID history cannot start.
    pub fn new(
        exports: Vec<SubsystemExport>,
        settings: &Settings,
        instance: [u8; 16],
        workers: usize,
    ) -> io::Result<Self> {
        let opened = settings.id_history.clone().map(HistoryFile::open).transpose()?;
        let (history_file, id_histories) = opened.unzip();
        let generation = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let shared = Self {
            publishing: Mutex::default(),
            snapshot: Arc::new(ConfigSnapshot { generation, ..ConfigSnapshot::default() }).into(),
            epoch: AtomicU64::new(0),
            identity: settings.identity,
            instance,
            timeouts: settings.timeouts(),
            id_histories: id_histories.unwrap_or_default(),
            history_file,
            mailboxes: Arc::new(Mailboxes::new(workers)),
            auth_workers: AuthWorkers::default(),
            generated_keys: GeneratedKeys::default(),
            incidents: Arc::default(),
        };
        shared.set_exports(exports, &[]);
        Ok(shared)
    }

    /// Does the arithmetic for one authentication message, if any is waiting, and says whether it
    /// did.
    pub fn run_auth_job(&self) -> bool {
        self.auth_workers.run_one(&self.mailboxes)
    }

    pub(crate) fn snapshot(&self) -> Arc<ConfigSnapshot> {
        self.snapshot.lock().unwrap().clone()
    }

    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Acquire)
    }

    pub(crate) fn publish(&self, change: impl FnOnce(&mut ConfigSnapshot)) {
        let _publishing = self.publishing.lock();
        let mut new = ConfigSnapshot::clone(&self.snapshot());
        change(&mut new);
        new.epoch += 1;
        let mut snapshot = self.snapshot.lock().unwrap();
        self.epoch.store(new.epoch, Release);
        *snapshot = Arc::new(new);
    }

    /// Removes the listeners at `outgoing`, and adds those in `added`.
    pub fn change_ports(&self, outgoing: &[Endpoint], added: &[(Endpoint, ListenerExport)]) {
        self.publish(|ConfigSnapshot { ports, generation, .. }| {
            ports.retain(|(port, _)| !outgoing.contains(&port.endpoint));
            for (endpoint, listener) in added {
                let id = (1..).find(|&id| ports.iter().all(|(port, _)| port.id != id));
                let mut states = AnaStates::all(AnaState::Optimized);
                listener.ana.iter().for_each(|(&group, &state)| states.set(group, state));
                let name = (!listener.is_discovery_only).then(|| listener.address.clone());
                let (endpoint, id, tls) = (*endpoint, id.unwrap_or_default(), listener.tls);
                let port = Port { endpoint, id, name, tls };
                ports.push((Arc::new(port), states));
            }
            *generation += 1;
        });
    }

    /// Sets the state of an ANA group at some listeners. `waker` is woken when the drain is over.
    pub fn set_ana_state(
        &self,
        listeners: &[Endpoint],
        group: u32,
        state: AnaState,
        waker: Waker,
    ) -> Draining {
        self.publish(|config| {
            let meant =
                config.ports.iter_mut().filter(|(port, _)| listeners.contains(&port.endpoint));
            meant.for_each(|(_, states)| states.set(group, state));
            config.ana_changes += 1;
        });
        let config = self.snapshot();
        let members = config.namespaces().filter(|it| it.export.ana_group == group);
        self.drain(members.map(|it| it.index).collect(), waker)
    }

    /// Serves `exports`, which must be valid, from now on, and removes each other subsystem that
    /// `is_removed` picks. Only one thread at a time may call this. `waker` is woken when the drain
    /// is over.
    pub fn reconfigure(
        &self,
        exports: Vec<SubsystemExport>,
        is_removed: impl Fn(&Nqn) -> bool,
        waker: Waker,
    ) -> (Draining, RemovedStorage) {
        let old = self.snapshot();
        let named = BTreeSet::from_iter(exports.iter().map(|it| it.nqn.clone()));
        let is_gone = |nqn: &&Nqn| is_removed(nqn) && !nqn.is_discovery() && !named.contains(nqn);
        let gone = Vec::from_iter(old.subsystems.keys().filter(is_gone).cloned());
        self.set_exports(exports, &gone);
        let (new, mut affected, mut removed) = (self.snapshot(), Vec::new(), Vec::new());
        for before in named.iter().chain(&gone).filter_map(|nqn| old.subsystems.get(nqn)) {
            let after = new.subsystems.get(&before.nqn);
            let keeps_hosts = after.is_some_and(|after| match &before.export.access {
                Access::AnyHost => after.export.access == Access::AnyHost,
                Access::Hosts(hosts) => match &after.export.access {
                    Access::AnyHost => true,
                    Access::Hosts(kept) => {
                        BTreeSet::from_iter(kept).is_superset(&hosts.iter().collect())
                    }
                },
            });
            let keeps_grants = after.is_some_and(|after| {
                after.export.grants == before.export.grants
                    && after.export.listeners == before.export.listeners
            });
            for namespace in &before.namespaces {
                let blocks = |it: &Namespace| it.export.geometry.blocks;
                let kept = after.and_then(|after| after.same_as(&namespace.export));
                if !(keeps_hosts && keeps_grants)
                    || kept.is_none_or(|kept| blocks(kept) < blocks(namespace))
                {
                    affected.push(namespace.index);
                }
                if kept.is_none() {
                    let storage = namespace.state.access.lock().unwrap().storage.take();
                    removed.extend(storage.map(|storage| (namespace.clone(), storage)));
                }
            }
        }
        (self.drain(affected, waker), RemovedStorage(removed))
    }

    pub(crate) fn drain(&self, namespaces: Vec<usize>, waker: Waker) -> Draining {
        self.mailboxes.drain(namespaces, Cause::Access { aborted: Vec::new() }, waker)
    }

    /// Builds only the subsystems that change, so that one among thousands costs little.
    fn set_exports(&self, mut exports: Vec<SubsystemExport>, gone: &[Nqn]) {
        self.id_histories.serve(&exports, gone);
        self.publish(|config| {
            if config.subsystems.is_empty() {
                let serial = self.identity[..10].iter().map(|byte| format!("{byte:02x}")).collect();
                exports.push(SubsystemExport::new(
                    Nqn::discovery(),
                    serial,
                    Access::AnyHost,
                    vec![],
                ));
            }
            let (all, slots) =
                (Arc::make_mut(&mut config.subsystems), Arc::make_mut(&mut config.slots));
            let mut slots = FreeSlots::new(slots, &exports);
            let (mut has_new_ana, mut has_new_discovery) = (!gone.is_empty(), !gone.is_empty());
            gone.iter().for_each(|nqn| _ = all.remove(nqn));
            for export in exports {
                let before = all.get(&export.nqn).map(Arc::as_ref);
                let new = self.subsystem(export, before, &mut slots);
                has_new_ana |=
                    before.map_or(!new.namespaces.is_empty(), |it| changes_ana(it, &new));
                has_new_discovery |= before.is_none_or(|it| changes_discovery(it, &new));
                all.insert(new.nqn.clone(), Arc::new(new));
            }
            config.ana_changes += u64::from(config.epoch > 0 && has_new_ana);
            config.generation += u64::from(has_new_discovery);
        });
    }

    fn subsystem(
        &self,
        mut export: SubsystemExport,
        before: Option<&Subsystem>,
        slots: &mut FreeSlots<'_>,
    ) -> Subsystem {
        let (nqn, mut namespaces) = (export.nqn.clone(), mem::take(&mut export.namespaces));
        namespaces.sort_by_key(|namespace| namespace.id);
        let id_history = self.id_histories.of(&nqn);
        let namespace = |mut export: NamespaceExport| {
            let storage = export.storage.take();
            if let Some(before) = before.and_then(|it| it.same_as(&export)) {
                return Namespace { export, ..before.clone() };
            }
            let (index, state) =
                slots.fill(export.uuid, AccessState::at_start(storage, export.absence));
            let stats = WorkerStats::new(self.mailboxes.len());
            let reused_since = id_history.reused_since(Nsid(export.id));
            Namespace { export, state, index, stats, reused_since }
        };
        let namespaces = namespaces.into_iter().map(namespace).collect();
        let (controllers, tenants) = match before {
            Some(before) => (before.controllers.clone(), before.tenants.clone()),
            None => {
                let table = ControllerTable::new(
                    self.mailboxes.clone(),
                    self.incidents.clone(),
                    export.controller_ids.clone(),
                );
                (Arc::new(table), Arc::default())
            }
        };
        let mut whole = Subsystem {
            nqn,
            export: Arc::new(export),
            namespaces,
            parts: BTreeMap::new(),
            controllers,
            tenants,
            id_generation: id_history.generation(),
            id_history,
        };
        for ids in whole.export.grants.values().filter_map(|it| it.namespaces.as_ref()) {
            if !whole.parts.contains_key(ids) {
                whole.parts.insert(ids.clone(), Arc::new(whole.part(ids)));
            }
        }
        whole
    }
}

impl ConfigSnapshot {
    pub(crate) fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.subsystems.values().flat_map(|subsystem| &subsystem.namespaces)
    }

    /// The ANA states of a listener. `None` if it has been removed.
    pub(crate) fn ana_states(&self, port: &Arc<Port>) -> Option<&AnaStates> {
        self.ports.iter().find(|(other, _)| Arc::ptr_eq(other, port)).map(|(_, states)| states)
    }

    /// The listener through which a connection has reached `local`.
    pub(crate) fn port(&self, local: Endpoint) -> Option<Arc<Port>> {
        let serving = self.ports.iter().map(|(port, _)| port).filter(|port| port.serves(local));
        serving.min_by_key(|port| port.endpoint.socket.ip().is_unspecified()).cloned()
    }
}

/// Gives out the indices of new namespaces.
struct FreeSlots<'a> {
    slots: &'a mut Vec<Slot>,
    /// No slot before this one is free.
    next: usize,
    /// A namespace that is removed and added again must wait for the writes that it had running.
    write_locks: BTreeMap<Uuid, Arc<RangeLock>>,
}

impl<'a> FreeSlots<'a> {
    fn new(slots: &'a mut Vec<Slot>, exports: &[SubsystemExport]) -> Self {
        let uuids =
            BTreeSet::from_iter(exports.iter().flat_map(|it| &it.namespaces).map(|it| it.uuid));
        let lock_of = |(uuid, state): &Slot| Some((*uuid, state.upgrade()?.write_lock.clone()));
        let write_locks =
            slots.iter().filter(|it| uuids.contains(&it.0)).filter_map(lock_of).collect();
        Self { slots, next: 0, write_locks }
    }

    fn fill(&mut self, uuid: Uuid, access: AccessState) -> (usize, Arc<NamespaceState>) {
        let write_lock = self.write_locks.get(&uuid).cloned().unwrap_or_default();
        let state = Arc::new(NamespaceState::new(access, write_lock));
        self.next +=
            self.slots[self.next..].iter().take_while(|it| it.1.strong_count() > 0).count();
        self.slots.resize_with(self.slots.len().max(self.next + 1), Slot::default);
        self.slots[self.next] = (uuid, Arc::downgrade(&state));
        (self.next, state)
    }
}

/// Whether any host's Discovery log page may differ. It lists the subsystems that the host may use, at
/// the listeners that its keys allow.
fn changes_discovery(old: &Subsystem, new: &Subsystem) -> bool {
    let [old, new] =
        [old, new].map(|it| (&it.export.access, &it.export.listeners, &it.export.grants));
    old != new
}

/// Whether any host's ANA log page differs. It lists only the namespaces that the host may see.
fn changes_ana(old: &Subsystem, new: &Subsystem) -> bool {
    let [old_indices, new_indices] = [old, new].map(|it| it.namespaces.iter().map(|it| it.index));
    !old_indices.eq(new_indices) || !old.limited_hosts().eq(new.limited_hosts())
}
