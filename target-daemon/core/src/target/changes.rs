//! Changes to a running target. Once a change's drain is over, the change holds on every core, and
//! nothing that it forbids is still on its way to a drive.

use std::collections::HashSet;
use std::slice;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::{Nqn, Nsid};

use super::checks::{check_exports, check_group, check_namespace};
use super::flush::flush;
use super::{ChangeError, Target};
use crate::export::{Absence, Hosts, Storage, SubsystemExport};
use crate::mailbox::{Cause, Draining};
use crate::namespace::Namespace;
use crate::subsystem::Subsystem;
use crate::subsystem::ana::AnaState;
use crate::subsystem::config::RemovedStorage;

pub(crate) const STILL_RUNNING: &str =
    "a drive has not finished its earlier operations. Check the kernel's log, or `ceph status`";

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// A waker that ends this thread's wait in [`park_until`].
pub(super) fn unparker() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

/// Waits until `is_done`, and says whether that came before `deadline`.
pub(super) fn park_until(deadline: Instant, is_done: impl Fn() -> bool) -> bool {
    while !is_done() && Instant::now() < deadline {
        thread::park_timeout(deadline.saturating_duration_since(Instant::now()));
    }
    is_done()
}

/// Starts a drain, and says whether it ended within `timeout`.
pub(super) fn await_drain(timeout: Duration, start: impl FnOnce(Waker) -> Draining) -> bool {
    let draining = start(unparker());
    park_until(Instant::now() + timeout, || draining.is_over())
}

impl Target {
    /// Refuses what [`Target::reconfigure`] would, and changes nothing.
    pub fn check(&self, exports: &[SubsystemExport]) -> Result<(), ChangeError> {
        check_exports(exports, &self.shared.snapshot()).map_err(ChangeError)
    }

    /// Serves `exports` from now on, removes each other subsystem that `is_removed` picks, and
    /// tells the hosts. Hosts that are no longer allowed are disconnected, and no other I/O pauses.
    ///
    /// A namespace with the NSID and UUID of one that is being served is the same namespace. It
    /// keeps its storage, and only its label, size and limits can change.
    ///
    /// This blocks until nothing that the change forbids is running, and the namespaces that it
    /// removes are flushed. An error that [`Target::check`] would not have given means that the
    /// change holds, but a drive has failed to finish or to flush.
    pub fn reconfigure(
        &self,
        exports: Vec<SubsystemExport>,
        is_removed: impl Fn(&Nqn) -> bool,
    ) -> Result<(), ChangeError> {
        let (_changing, mut removed) = (self.changing.lock(), Vec::new());
        self.check(&exports)?;
        let drained = await_drain(self.shared.timeouts.drive, |waker| {
            let draining;
            (draining, RemovedStorage(removed)) =
                self.shared.reconfigure(exports, is_removed, waker);
            draining
        });
        let flushed = flush(removed, drained)
            .map_err(|faults| format!("{faults}. Recent writes may be lost"));
        flushed.and(drained.then_some(()).ok_or(STILL_RUNNING.to_owned())).map_err(ChangeError)
    }

    /// Replaces the hosts' definitions. A host that has proved a key stays connected, even if that
    /// key is gone. One that now needs a key and has proved none is disconnected, and this blocks
    /// until none of its operations is running. The change holds even if that fails.
    pub fn set_hosts(&self, hosts: Hosts) -> Result<(), ChangeError> {
        let (_changing, old) = (self.changing.lock(), self.shared.snapshot());
        if *old.hosts == hosts {
            return Ok(());
        }
        self.shared.publish(|it| (it.hosts, it.generation) = (hosts.into(), it.generation + 1));
        let in_use = old.subsystems.values().filter(|it| !it.controllers.list().is_empty());
        let affected = in_use.flat_map(|it| &it.namespaces).map(|it| it.index).collect();
        let drained = await_drain(self.shared.timeouts.drive, |it| self.shared.drain(affected, it));
        drained.then_some(()).ok_or(ChangeError(STILL_RUNNING.into()))
    }

    /// Drops what is kept of a removed subsystem whose NQN will never be used again.
    pub fn forget(&self, subsystem: &Nqn) {
        self.shared.id_histories.forget(subsystem);
    }

    /// Tells hosts to try again, instead of refusing them, if they ask for an unknown subsystem
    /// whose NQN starts with `prefix`.
    pub fn await_subsystems(&self, prefix: Option<&'static str>) {
        let _changing = self.changing.lock();
        if prefix != self.shared.snapshot().awaited_prefix {
            self.shared.publish(|config| config.awaited_prefix = prefix);
        }
    }

    /// Makes the discovery log lead to these other targets, and tells the hosts that watch it. This
    /// target may be among them, so that a whole cluster can share one list.
    pub fn refer(&self, targets: &[Endpoint]) {
        let (_changing, mut seen) = (self.changing.lock(), HashSet::new());
        let targets = Vec::from_iter(targets.iter().copied().filter(|&it| seen.insert(it)));
        if targets != self.shared.snapshot().referrals {
            self.shared.publish(|it| (it.referrals, it.generation) = (targets, it.generation + 1));
            self.shared.drain(Vec::new(), Waker::noop().clone());
        }
    }

    /// Closes every connection of a host to a subsystem, and says how many controllers it had. It
    /// may come back, with the key that it has now. None of its writes starts after this has
    /// returned.
    pub fn disconnect(&self, subsystem: &Nqn, host: &Nqn) -> Result<usize, ChangeError> {
        let count = self.subsystem(subsystem)?.controllers.disconnect(Some(host), Timestamp::now());
        match self.is_responsive(self.shared.timeouts.drive) {
            true => Ok(count),
            false => Err(ChangeError("a worker has not yet closed its connections".into())),
        }
    }

    /// Whether every worker answers a message within `timeout`. A watchdog asks this.
    pub fn is_responsive(&self, timeout: Duration) -> bool {
        let mailboxes = &self.shared.mailboxes;
        await_drain(timeout, |waker| mailboxes.drain(Vec::new(), Cause::Bytes(0..0), waker))
    }

    /// The state of an ANA group at a listener, as it was set. `None` if either does not exist.
    pub fn ana_state(&self, listener: Endpoint, group: u32) -> Option<AnaState> {
        check_group(group).ok()?;
        let config = self.shared.snapshot();
        let (_, states) = config.ports.iter().find(|(port, _)| port.endpoint == listener)?;
        Some(states.get(group))
    }

    /// Sets the state of an ANA group at some listeners, and tells their hosts. Blocks until no
    /// operation that the new state forbids is still running, or until the drive timeout.
    pub fn set_ana_state(
        &self,
        listeners: &[Endpoint],
        group: u32,
        state: AnaState,
    ) -> Result<(), ChangeError> {
        check_group(group).map_err(ChangeError)?;
        if let Some(unknown) = listeners.iter().find(|&&it| self.ana_state(it, group).is_none()) {
            return Err(ChangeError(format!("the target does not listen on {unknown}")));
        }
        let start = |waker| self.shared.set_ana_state(listeners, group, state, waker);
        match await_drain(self.shared.timeouts.drive, start) {
            true => Ok(()),
            false => Err(ChangeError(format!(
                "group {group} is {state} now, but a drive has not finished its earlier operations. \
                 Check the kernel's log, and ask again"
            ))),
        }
    }

    /// Whether this target has the storage of a namespace.
    pub fn is_active(&self, subsystem: &Nqn, nsid: u32) -> bool {
        self.namespace(subsystem, nsid).is_ok_and(|it| it.state.access().storage.is_some())
    }

    /// Gives a namespace its storage, with the reservations that are stored there.
    pub fn activate(
        &self,
        subsystem: &Nqn,
        nsid: u32,
        storage: Storage,
    ) -> Result<(), ChangeError> {
        let (_changing, namespace) = (self.changing.lock(), &self.namespace(subsystem, nsid)?);
        let refuse = |fault| Err(ChangeError(format!("namespace {nsid} of {subsystem} {fault}")));
        if let Err(fault) = check_namespace(&namespace.export, Some(&storage)) {
            return refuse(fault);
        } else if self.is_active(subsystem, nsid) {
            return refuse("has its storage already");
        }
        namespace.state.usage.inherit(&storage);
        namespace.state.access.lock().unwrap().activate(storage);
        self.enforce(slice::from_ref(namespace));
        Ok(())
    }

    /// Takes a namespace's storage away, so that another target can have it. Once this has
    /// succeeded, all of its writes are on stable media and this target has closed it. No command
    /// that had arrived by then starts, even if the storage is given back. A namespace that is
    /// offline goes on standby too.
    pub fn deactivate(&self, subsystem: &Nqn, nsid: u32) -> Result<(), ChangeError> {
        let (_changing, namespace) = (self.changing.lock(), self.namespace(subsystem, nsid)?);
        self.release(slice::from_ref(&namespace), &namespace.export.label)
    }

    /// Deactivates every namespace of a subsystem at once. If this fails, the target keeps them
    /// all.
    pub fn deactivate_all(&self, subsystem: &Nqn) -> Result<(), ChangeError> {
        let (_changing, found) = (self.changing.lock(), self.subsystem(subsystem)?);
        self.release(&found.namespaces, &format!("a drive of {subsystem}"))
    }

    /// Puts namespaces on standby. `name` is what the error calls a drive that stalls.
    fn release(&self, namespaces: &[Namespace], name: &str) -> Result<(), ChangeError> {
        self.release_storage(namespaces, name)?;
        let is_offline = |it: &&Namespace| it.state.access().absence != Absence::Standby;
        let offline = Vec::from_iter(namespaces.iter().filter(is_offline).cloned());
        if !offline.is_empty() {
            offline.iter().for_each(|it| it.state.access.lock().unwrap().stand_by());
            self.enforce(&offline);
        }
        Ok(())
    }

    fn release_storage(&self, namespaces: &[Namespace], name: &str) -> Result<(), ChangeError> {
        let take =
            |it: &Namespace| Some((it.clone(), it.state.access.lock().unwrap().storage.take()?));
        let taken = Vec::from_iter(namespaces.iter().filter_map(take));
        if taken.is_empty() {
            return Ok(());
        }
        let outcome = match self.enforce(namespaces) {
            true => flush(taken.clone(), false),
            false => Err(format!("{name} has not finished its operations")),
        };
        if outcome.is_ok() {
            taken.iter().for_each(|(_, storage)| storage.tell(|it| it.closed()));
        }
        outcome.map_err(|fault| {
            for (namespace, storage) in taken {
                namespace.state.access.lock().unwrap().storage = Some(storage);
            }
            self.enforce(namespaces);
            ChangeError(format!(
                "{fault}, so this target keeps it. Check the kernel's log. To move it anyway, stop \
                 this target"
            ))
        })
    }

    /// Why a namespace has no storage. `None` if it has, or if there is no such namespace.
    pub fn absence(&self, subsystem: &Nqn, nsid: u32) -> Option<Absence> {
        let access = self.namespace(subsystem, nsid).ok()?.state.access();
        access.storage.is_none().then_some(access.absence)
    }

    /// Makes a namespace [`Absence::Offline`], and returns the storage that it had, unflushed. That
    /// storage has the current reservations, and can be given to [`Target::activate`] again.
    ///
    /// No operation starts after this has returned. It waits for the running ones until the drive
    /// timeout, and fails only if there is no such namespace.
    pub fn take_offline(&self, subsystem: &Nqn, nsid: u32) -> Result<Option<Storage>, ChangeError> {
        let (_changing, namespace) = (self.changing.lock(), self.namespace(subsystem, nsid)?);
        let taken = {
            let mut access = namespace.state.access.lock().unwrap();
            access.absence = Absence::Offline;
            access.storage.take()
        };
        self.enforce(slice::from_ref(&namespace));
        Ok(taken.map(|shared| {
            let mut storage = Storage::clone(&shared);
            if let Some(store) = &mut storage.reservations {
                store.loaded.clone_from(&namespace.state.access().reservations);
            }
            storage
        }))
    }

    /// Makes an offline namespace [`Absence::Failed`].
    pub fn fail_offline(&self, subsystem: &Nqn, nsid: u32) -> Result<(), ChangeError> {
        let (_changing, namespace) = (self.changing.lock(), self.namespace(subsystem, nsid)?);
        if !matches!(self.absence(subsystem, nsid), Some(Absence::Offline | Absence::Failed)) {
            return Err(ChangeError(format!("namespace {nsid} of {subsystem} is not offline")));
        }
        namespace.state.access.lock().unwrap().absence = Absence::Failed;
        self.enforce(slice::from_ref(&namespace));
        Ok(())
    }

    /// Tells workers and hosts that storage has come or gone. False if the drain did not end in
    /// time.
    fn enforce(&self, namespaces: &[Namespace]) -> bool {
        let indices = namespaces.iter().map(|it| it.index).collect();
        self.shared.publish(|config| config.ana_changes += 1);
        await_drain(self.shared.timeouts.drive, |waker| self.shared.drain(indices, waker))
    }

    pub(super) fn subsystem(&self, nqn: &Nqn) -> Result<Arc<Subsystem>, ChangeError> {
        let found = self.shared.snapshot().subsystems.get(nqn).cloned();
        found.ok_or_else(|| ChangeError(format!("there is no subsystem {nqn}")))
    }

    pub(crate) fn namespace(&self, subsystem: &Nqn, nsid: u32) -> Result<Namespace, ChangeError> {
        let found = self.subsystem(subsystem).ok();
        let found = found.and_then(|it| it.namespace(Nsid(nsid)).ok().cloned());
        found.ok_or_else(|| ChangeError(format!("there is no namespace {nsid} of {subsystem}")))
    }
}
