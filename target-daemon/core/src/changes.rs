//! Changes to a running target. Each holds on every core, with nothing that it forbids still on its
//! way to a drive, once its drain is over.

use std::collections::HashSet;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::Nqn;

use crate::ana::AnaState;
use crate::catalog::{Catalog, Namespace, Subsystem};
use crate::checks::{check, check_group, check_namespace};
use crate::export::{Absence, Access, Storage, SubsystemExport};
use crate::gate::{Cause, Draining};
use crate::queue::DRIVE_PATIENCE;
use crate::target::{Target, flush};

pub(crate) const STILL_RUNNING: &str =
    "a drive has not finished its earlier operations. Check the kernel's log";

/// Why a running target cannot be changed as asked. The message says what holds now.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ChangeError(pub(crate) String);

impl Catalog {
    /// Sets the state of a group at the listeners that `is_meant`.
    pub(crate) fn set_ana(
        &self,
        is_meant: impl Fn(Endpoint) -> bool,
        group: u32,
        state: AnaState,
        waker: Waker,
    ) -> Draining {
        let contents = self.contents();
        contents
            .ports
            .iter()
            .filter(|port| is_meant(port.endpoint))
            .for_each(|port| port.set_state(group, state));
        let members = contents.namespaces().filter(|it| it.export.ana_group == group);
        self.announce(members.map(|it| it.index).collect(), waker)
    }

    /// Also gives the namespaces that have been removed, with their storage.
    pub(crate) fn reconfigure(
        &self,
        exports: Vec<SubsystemExport>,
        waker: Waker,
    ) -> (Draining, Vec<(Namespace, Arc<Storage>)>) {
        let old = self.contents();
        self.set_exports(exports);
        let (new, mut affected, mut removed) = (self.contents(), Vec::new(), Vec::new());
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
                    let storage = namespace.gate.rules.lock().unwrap().storage.take();
                    removed.extend(storage.map(|storage| (namespace.clone(), storage)));
                }
            }
        }
        if changes_ana {
            self.ana_changes.fetch_add(1, SeqCst);
        }
        (self.drain(affected, waker), removed)
    }

    fn announce(&self, namespaces: Vec<usize>, waker: Waker) -> Draining {
        self.ana_changes.fetch_add(1, SeqCst);
        self.drain(namespaces, waker)
    }

    pub(crate) fn drain(&self, namespaces: Vec<usize>, waker: Waker) -> Draining {
        Draining::start(&self.mailboxes, namespaces, Cause::Rules { aborted: Vec::new() }, waker)
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Starts a drain, and says whether it ended in time.
pub(crate) fn await_drain(start: impl FnOnce(Waker) -> Draining) -> bool {
    await_drain_for(DRIVE_PATIENCE, start)
}

fn await_drain_for(patience: Duration, start: impl FnOnce(Waker) -> Draining) -> bool {
    let (draining, deadline) =
        (start(Arc::new(Unpark(thread::current())).into()), Instant::now() + patience);
    while !draining.is_over() && Instant::now() < deadline {
        thread::park_timeout(deadline.saturating_duration_since(Instant::now()));
    }
    draining.is_over()
}

impl Target {
    /// Refuses what [`Target::reconfigure`] would, and changes nothing.
    pub fn check(&self, exports: &[SubsystemExport]) -> Result<(), ChangeError> {
        check(exports, &self.catalog.contents()).map_err(ChangeError)
    }

    /// Serves `exports` from now on, and tells the hosts. Those that have lost their place are
    /// disconnected, and no other I/O pauses.
    ///
    /// A namespace that has the ID and UUID of one that is served is that one. It keeps its storage,
    /// and only its label, size and limits can change.
    ///
    /// This blocks until nothing that the change forbids is running, and the namespaces that it
    /// removes are flushed. An error that [`Target::check`] would not have given means that the
    /// change holds, but a drive has failed at that.
    pub fn reconfigure(&self, exports: Vec<SubsystemExport>) -> Result<(), ChangeError> {
        let (_changing, mut removed) = (self.changing.lock(), Vec::new());
        self.check(&exports)?;
        let drained = await_drain(|waker| {
            let draining;
            (draining, removed) = self.catalog.reconfigure(exports, waker);
            draining
        });
        let flushed = flush(removed, drained)
            .map_err(|faults| format!("{faults}. Recent writes may be lost"));
        flushed.and(drained.then_some(()).ok_or(STILL_RUNNING.to_owned())).map_err(ChangeError)
    }

    /// Makes the discovery log lead to these other targets, and tells the hosts that watch it. This
    /// target may be among them, so that a whole cluster can share one list.
    pub fn refer(&self, targets: &[Endpoint]) {
        let (_changing, mut seen) = (self.changing.lock(), HashSet::new());
        let targets = Vec::from_iter(targets.iter().copied().filter(|&it| seen.insert(it)));
        if targets != self.catalog.contents().referrals {
            self.catalog.set_referrals(targets);
            self.catalog.drain(Vec::new(), Waker::noop().clone());
        }
    }

    /// Closes every connection of a host to a subsystem, and says how many controllers it had. It
    /// may come back, with the key that it has now. None of its writes starts after this has returned.
    pub fn disconnect(&self, subsystem: &Nqn, host: &Nqn) -> Result<usize, ChangeError> {
        let count = self.subsystem(subsystem)?.roster.expel(host, Timestamp::now());
        match self.is_responsive(DRIVE_PATIENCE) {
            true => Ok(count),
            false => Err(ChangeError("a worker has not yet closed its connections".into())),
        }
    }

    /// Whether every worker takes a turn within `patience`, as a watchdog would ask.
    pub fn is_responsive(&self, patience: Duration) -> bool {
        let mailboxes = &self.catalog.mailboxes;
        await_drain_for(patience, |waker| {
            Draining::start(mailboxes, Vec::new(), Cause::Bytes(0..0), waker)
        })
    }

    /// The state of a group at a listener, as it was set. `None` if there is no such thing.
    pub fn ana_state(&self, listener: Endpoint, group: u32) -> Option<AnaState> {
        check_group(group).ok()?;
        self.catalog
            .contents()
            .ports
            .iter()
            .find(|port| port.endpoint == listener)
            .map(|port| port.state(group))
    }

    /// Sets the state of a group at some listeners, and tells their hosts. Blocks until no operation
    /// that the new state forbids is still running, for 25 s at most.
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
        let is_meant = |endpoint| listeners.contains(&endpoint);
        match await_drain(|waker| self.catalog.set_ana(is_meant, group, state, waker)) {
            true => Ok(()),
            false => Err(ChangeError(format!(
                "group {group} is {state} now, but a drive has not finished its earlier operations. \
                 Check the kernel's log, and ask again"
            ))),
        }
    }

    /// Whether this target has the storage of a namespace.
    pub fn is_active(&self, subsystem: &Nqn, nsid: u32) -> bool {
        self.namespace(subsystem, nsid).is_ok_and(|it| it.gate.rules().storage.is_some())
    }

    /// Gives a namespace its storage, with the reservations that are in that.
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
        namespace.gate.usage.inherit(&storage);
        namespace.gate.rules.lock().unwrap().activate(storage);
        self.enforce(slice::from_ref(namespace));
        Ok(())
    }

    /// Takes a namespace's storage away, so that another target can have it. Once this has
    /// succeeded, all of its writes are on stable media and this target has closed it. No command
    /// that had come by then starts, even if the storage is given back. A namespace that is offline
    /// goes on standby too.
    pub fn deactivate(&self, subsystem: &Nqn, nsid: u32) -> Result<(), ChangeError> {
        let (_changing, namespace) = (self.changing.lock(), self.namespace(subsystem, nsid)?);
        self.release(slice::from_ref(&namespace), &namespace.export.label)
    }

    /// The same for every namespace of a subsystem, all at once. If this fails, the target keeps
    /// them all.
    pub fn deactivate_all(&self, subsystem: &Nqn) -> Result<(), ChangeError> {
        let (_changing, found) = (self.changing.lock(), self.subsystem(subsystem)?);
        self.release(&found.namespaces, &format!("a drive of {subsystem}"))
    }

    /// `name` stands for whichever of the drives stalls.
    fn release(&self, namespaces: &[Namespace], name: &str) -> Result<(), ChangeError> {
        self.release_storage(namespaces, name)?;
        let is_offline = |it: &&Namespace| it.gate.rules().absence != Absence::Standby;
        let offline = Vec::from_iter(namespaces.iter().filter(is_offline).cloned());
        if !offline.is_empty() {
            offline.iter().for_each(|it| it.gate.rules.lock().unwrap().stand_by());
            self.enforce(&offline);
        }
        Ok(())
    }

    fn release_storage(&self, namespaces: &[Namespace], name: &str) -> Result<(), ChangeError> {
        let take =
            |it: &Namespace| Some((it.clone(), it.gate.rules.lock().unwrap().storage.take()?));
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
                namespace.gate.rules.lock().unwrap().storage = Some(storage);
            }
            self.enforce(namespaces);
            ChangeError(format!(
                "{fault}, so this target keeps it. Check the kernel's log. To move it anyway, stop \
                 this target"
            ))
        })
    }

    /// Tells workers and hosts that storage has come or gone. False if the drain did not end in time.
    pub(crate) fn enforce(&self, namespaces: &[Namespace]) -> bool {
        let indices = namespaces.iter().map(|it| it.index).collect();
        await_drain(|waker| self.catalog.announce(indices, waker))
    }

    fn subsystem(&self, nqn: &Nqn) -> Result<Arc<Subsystem>, ChangeError> {
        let found = self.catalog.contents().subsystems.get(nqn).cloned();
        found.ok_or_else(|| ChangeError(format!("there is no subsystem {nqn}")))
    }

    pub(crate) fn namespace(&self, subsystem: &Nqn, nsid: u32) -> Result<Namespace, ChangeError> {
        let found = self.catalog.contents().namespace(subsystem, nsid).cloned();
        found.ok_or_else(|| ChangeError(format!("there is no namespace {nsid} of {subsystem}")))
    }
}

#[cfg(test)]
mod tests;
