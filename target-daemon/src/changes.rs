//! Changes to a running target. Each holds on every core, with nothing that it forbids still on its
//! way to a drive, once its drain is over.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use farblock_fabric::Endpoint;
use farblock_nvme::Nqn;

use crate::ana::AnaState;
use crate::catalog::{Catalog, Namespace};
use crate::export::{NamespaceExport, Storage};
use crate::gate::{Cause, Draining, Rules};
use crate::queue::DRIVE_PATIENCE;
use crate::target::{Target, check_namespace, flush};

/// Why a running target cannot be changed as asked. The message says what holds now.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ChangeError(String);

impl Catalog {
    /// Sets the state of a group at the listeners that `is_meant`.
    pub(crate) fn set_ana(
        &self,
        is_meant: impl Fn(Endpoint) -> bool,
        group: u32,
        state: AnaState,
        waker: Waker,
    ) -> Draining {
        let ports = self.ports.read().unwrap();
        ports
            .iter()
            .filter(|port| is_meant(port.endpoint))
            .for_each(|port| port.set_state(group, state));
        let members = self.namespaces.iter().filter(|it| it.export.ana_group == group);
        self.announce(members.map(|it| it.index).collect(), waker)
    }

    fn announce(&self, namespaces: Vec<usize>, waker: Waker) -> Draining {
        self.ana_changes.fetch_add(1, SeqCst);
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
fn await_drain(start: impl FnOnce(Waker) -> Draining) -> bool {
    let (draining, deadline) =
        (start(Arc::new(Unpark(thread::current())).into()), Instant::now() + DRIVE_PATIENCE);
    while !draining.is_over() && Instant::now() < deadline {
        thread::park_timeout(deadline.saturating_duration_since(Instant::now()));
    }
    draining.is_over()
}

impl Target {
    /// The state of a group at a listener, as it was set. `None` if there is no such thing.
    pub fn ana_state(&self, listener: Endpoint, group: u32) -> Option<AnaState> {
        check_group(group).ok()?;
        let ports = self.catalog.ports.read().unwrap();
        ports.iter().find(|port| port.endpoint == listener).map(|port| port.state(group))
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
        let (namespace, _changing) = (self.namespace(subsystem, nsid)?, self.changing.lock());
        let refuse = |fault| Err(ChangeError(format!("namespace {nsid} of {subsystem} {fault}")));
        if let Err(fault) = check_namespace(&namespace.export, Some(&storage)) {
            return refuse(fault);
        } else if self.is_active(subsystem, nsid) {
            return refuse("has its storage already");
        }
        self.set_rules(namespace, |rules| *rules = Rules::new(Some(storage), false));
        Ok(())
    }

    /// Takes a namespace's storage away, so that another target can have it. Once this has
    /// succeeded, all of its writes are on stable media and this target has closed it.
    pub fn deactivate(&self, subsystem: &Nqn, nsid: u32) -> Result<(), ChangeError> {
        let (namespace, _changing) = (self.namespace(subsystem, nsid)?, self.changing.lock());
        let Some(storage) = namespace.gate.rules().storage else { return Ok(()) };
        let label = &namespace.export.label;
        let outcome = match self.set_rules(namespace, |rules| rules.storage = None) {
            true => flush(vec![(namespace.clone(), storage.clone())]),
            false => Err(format!("{label} has not finished its operations")),
        };
        outcome.map_err(|fault| {
            self.set_rules(namespace, |rules| rules.storage = Some(storage));
            ChangeError(format!("{fault}, so this target keeps it. Check the kernel's log. To move it anyway, stop this target"))
        })
    }

    fn set_rules(&self, namespace: &Namespace, change: impl FnOnce(&mut Rules)) -> bool {
        change(&mut namespace.gate.rules.lock().unwrap());
        await_drain(|waker| self.catalog.announce(vec![namespace.index], waker))
    }

    fn namespace(&self, subsystem: &Nqn, nsid: u32) -> Result<&Arc<Namespace>, ChangeError> {
        let found = self.catalog.subsystems.get(subsystem);
        let found = found.and_then(|it| Some(&it.namespaces[it.position(nsid).ok()?]));
        found.ok_or_else(|| ChangeError(format!("there is no namespace {nsid} of {subsystem}")))
    }
}

pub(crate) fn check_group(group: u32) -> Result<(), String> {
    match group {
        1..=NamespaceExport::MAX_ANA_GROUP => Ok(()),
        _ => {
            Err(format!("ANA groups go from 1 to {}, not {group}", NamespaceExport::MAX_ANA_GROUP))
        }
    }
}
