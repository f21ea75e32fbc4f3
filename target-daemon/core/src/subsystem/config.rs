//! The configuration that is being served, in the form that all workers share.
//!
//! A change publishes a new [`ConfigSnapshot`] with a higher epoch, and never alters one that a
//! worker has. What must outlast a change is shared between the old snapshot and the new: a
//! subsystem's controller table, and a namespace's state.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::time::UNIX_EPOCH;

use farblock_fabric::Endpoint;
use farblock_nvme::{Nqn, Nsid};
use uuid::Uuid;

use super::Subsystem;
use super::ana::{AnaState, Port};
use super::controller_table::ControllerTable;
use super::id_history::IdHistories;
use super::tenant::Tenants;
use crate::export::{Access, NamespaceExport, Storage, SubsystemExport};
use crate::listen::auth_workers::AuthWorkers;
use crate::mailbox::Mailboxes;
use crate::mailbox::drain::{Cause, Draining};
use crate::namespace::access::AccessState;
use crate::namespace::range_lock::RangeLock;
use crate::namespace::{Namespace, NamespaceState};
use crate::pacing::Arbiter;
use crate::settings::{Settings, Timeouts};
use crate::stats::WorkerStats;

pub(crate) struct SharedConfig {
    config: Mutex<Arc<ConfigSnapshot>>,
    /// The epoch of the newest snapshot. A queue compares it with its own before each command.
    epoch: AtomicU64,
    /// Rises whenever an ANA log may have changed.
    pub ana_changes: AtomicU64,
    pub identity: [u8; 16],
    /// Names this process. Unlike `identity`, it is never inherited from an earlier one.
    pub instance: [u8; 16],
    pub timeouts: Timeouts,
    id_histories: Arc<IdHistories>,
    pub mailboxes: Arc<Mailboxes>,
    pub arbiter: Arbiter,
    pub auth_workers: AuthWorkers,
}

/// Everything that is served at one moment.
#[derive(Clone, Default)]
pub(crate) struct ConfigSnapshot {
    pub epoch: u64,
    /// Includes the discovery subsystem, which has no namespaces.
    pub subsystems: BTreeMap<Nqn, Arc<Subsystem>>,
    pub ports: Vec<Arc<Port>>,
    /// The other targets that the discovery log leads to.
    pub referrals: Vec<Endpoint>,
    /// The Discovery log's generation counter (GENCTR). It starts higher than in any earlier
    /// process.
    pub generation: u64,
    /// The state of each namespace, by [`Namespace::index`]. An index is free again once nothing
    /// refers to its state.
    pub slots: Vec<Slot>,
}

/// The UUID and the state of the namespace that has an index, or had it last.
type Slot = (Uuid, Weak<NamespaceState>);

impl SharedConfig {
    pub(crate) fn new(
        exports: Vec<SubsystemExport>,
        settings: &Settings,
        instance: [u8; 16],
        id_histories: Arc<IdHistories>,
        workers: usize,
    ) -> Self {
        let generation = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let shared = Self {
            config: Arc::new(ConfigSnapshot { generation, ..ConfigSnapshot::default() }).into(),
            epoch: AtomicU64::new(0),
            ana_changes: AtomicU64::new(0),
            identity: settings.identity,
            instance,
            timeouts: settings.timeouts(),
            id_histories,
            mailboxes: Arc::new(Mailboxes::new(workers)),
            arbiter: Arbiter::default(),
            auth_workers: AuthWorkers::default(),
        };
        shared.set_exports(exports);
        shared
    }

    pub(crate) fn snapshot(&self) -> Arc<ConfigSnapshot> {
        self.config.lock().unwrap().clone()
    }

    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Acquire)
    }

    fn publish(&self, change: impl FnOnce(&mut ConfigSnapshot)) {
        let mut new = ConfigSnapshot::clone(&self.snapshot());
        change(&mut new);
        new.epoch += 1;
        let mut config = self.config.lock().unwrap();
        self.epoch.store(new.epoch, Release);
        *config = Arc::new(new);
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
        self.publish(|config| {
            let old = std::mem::take(&mut config.subsystems);
            // A namespace that is removed and added again must wait for the writes that it had running.
            let lock_of = |(uuid, state): &Slot| Some((*uuid, state.upgrade()?.write_lock.clone()));
            let write_locks = BTreeMap::from_iter(config.slots.iter().filter_map(lock_of));
            for export in exports.into_iter().chain([discovery]) {
                let before = old.get(&export.nqn).map(Arc::as_ref);
                let new = self.subsystem(export, before, &mut config.slots, &write_locks);
                config.subsystems.insert(new.nqn.clone(), Arc::new(new));
            }
            let (old, new) = (old.values(), config.subsystems.values());
            let is_same =
                old.map(|it| (&it.nqn, &it.access)).eq(new.map(|it| (&it.nqn, &it.access)));
            config.generation += u64::from(!is_same);
        });
    }

    fn subsystem(
        &self,
        export: SubsystemExport,
        before: Option<&Subsystem>,
        slots: &mut Vec<Slot>,
        write_locks: &BTreeMap<Uuid, Arc<RangeLock>>,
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
            let write_lock = write_locks.get(&export.uuid).cloned().unwrap_or_default();
            let access = AccessState::at_start(storage, export.absence);
            let state = Arc::new(NamespaceState::new(access, write_lock));
            let free = slots.iter().position(|(_, state)| state.strong_count() == 0);
            let index = free.unwrap_or(slots.len());
            slots.resize_with(slots.len().max(index + 1), Slot::default);
            slots[index] = (export.uuid, Arc::downgrade(&state));
            let stats = WorkerStats::new(self.mailboxes.len());
            Namespace {
                reused_since: id_history.reused_since(Nsid(export.id)),
                export,
                state,
                index,
                stats,
            }
        };
        let namespaces = namespaces.into_iter().map(namespace).collect();
        let (controllers, tenants) = match before {
            Some(before) => (before.controllers.clone(), before.tenants.clone()),
            None => (
                Arc::new(ControllerTable::new(self.mailboxes.clone(), controller_ids.clone())),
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
            controllers,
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

impl ConfigSnapshot {
    pub(crate) fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.subsystems.values().flat_map(|subsystem| &subsystem.namespaces)
    }

    pub(crate) fn namespace(&self, subsystem: &Nqn, nsid: Nsid) -> Option<&Namespace> {
        self.subsystems.get(subsystem)?.namespace(nsid).ok()
    }

    /// The listener through which a connection has reached `local`.
    pub(crate) fn port(&self, local: Endpoint) -> Option<Arc<Port>> {
        let serving = self.ports.iter().filter(|port| port.serves(local));
        serving.min_by_key(|port| port.endpoint.socket.ip().is_unspecified()).cloned()
    }
}

impl SharedConfig {
    /// Sets the state of a group at the listeners that `is_meant`.
    pub(crate) fn set_ana(
        &self,
        is_meant: impl Fn(Endpoint) -> bool,
        group: u32,
        state: AnaState,
        waker: Waker,
    ) -> Draining {
        let config = self.snapshot();
        config
            .ports
            .iter()
            .filter(|port| is_meant(port.endpoint))
            .for_each(|port| port.set_state(group, state));
        let members = config.namespaces().filter(|it| it.export.ana_group == group);
        self.announce(members.map(|it| it.index).collect(), waker)
    }

    /// Also gives the namespaces that have been removed, with their storage.
    pub(crate) fn reconfigure(
        &self,
        exports: Vec<SubsystemExport>,
        waker: Waker,
    ) -> (Draining, Vec<(Namespace, Arc<Storage>)>) {
        let old = self.snapshot();
        self.set_exports(exports);
        let (new, mut affected, mut removed) = (self.snapshot(), Vec::new(), Vec::new());
        let mut changes_ana =
            !old.namespaces().map(|it| it.index).eq(new.namespaces().map(|it| it.index));
        for before in old.subsystems.values() {
            let after = new.subsystems.get(&before.nqn);
            let keeps_hosts = after.is_some_and(|after| match &before.access {
                Access::AnyHost => after.access == Access::AnyHost,
                Access::Hosts(hosts) => hosts.iter().all(|host| after.access.allows(host)),
            });
            let keeps_grants = after.is_some_and(|after| after.grants == before.grants);
            // A host's ANA log lists only the namespaces that it may see.
            changes_ana |=
                after.is_some_and(|after| !after.limited_hosts().eq(before.limited_hosts()));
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
        if changes_ana {
            self.ana_changes.fetch_add(1, SeqCst);
        }
        (self.drain(affected, waker), removed)
    }

    pub(crate) fn announce(&self, namespaces: Vec<usize>, waker: Waker) -> Draining {
        self.ana_changes.fetch_add(1, SeqCst);
        self.drain(namespaces, waker)
    }

    pub(crate) fn drain(&self, namespaces: Vec<usize>, waker: Waker) -> Draining {
        self.mailboxes.drain(namespaces, Cause::Access { aborted: Vec::new() }, waker)
    }
}
