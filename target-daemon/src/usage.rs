//! Which hosts use a namespace: those that have written to it, and those that have just read it.
//!
//! A host is a writer from its first write until the controllers that wrote have been shut down. A
//! controller that is lost instead leaves its host a writer, since that will reconnect, until the
//! host shuts down its last one. A restart of the target loses every controller. Only a host that
//! is connected counts.
//!
//! A queue reports its first write, and a read now and then. [`Reported`] keeps all other I/O away
//! from the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use farblock_fabric::Moment;
use farblock_nvme::Nqn;
use uuid::Uuid;

use crate::catalog::{Namespace, Subsystem};
use crate::controller::{Controller, Host};
use crate::id_history::IdHistory;
use crate::reservations::HostId;
use crate::roster::Roster;

/// How long a host counts as a user after a read.
const READER_LIFETIME: Duration = Duration::from_secs(30);

/// A queue reports a read of a namespace at most this often.
const READ_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// With this many hosts on record for a namespace, those that are not connected are forgotten.
const MOST_HOSTS: usize = 1024;

pub(crate) type HostKey = (HostId, Nqn);

/// The users of one namespace.
#[derive(Default)]
pub(crate) struct Usage {
    hosts: Mutex<BTreeMap<HostKey, Use>>,
    namespace: Uuid,
    /// Keeps the writers across restarts.
    history: Arc<IdHistory>,
}

#[derive(Default)]
struct Use {
    /// The controllers that have written, and have not been shut down.
    writers: Vec<Weak<Controller>>,
    /// There were more of those, which have been lost.
    has_lost_writer: bool,
    read_at: Option<Moment>,
}

impl Use {
    fn has_written(&self) -> bool {
        self.has_lost_writer || !self.writers.is_empty()
    }

    fn stop_writing(&mut self) {
        (self.writers, self.has_lost_writer) = Default::default();
    }
}

fn key(host: &Host) -> HostKey {
    (host.id, host.nqn.clone())
}

fn connected(roster: &Roster, now: Moment) -> BTreeSet<HostKey> {
    let controllers = roster.list().into_iter().map(|(controller, _)| controller);
    controllers.filter(|it| it.is_live(now)).map(|it| key(&it.host)).collect()
}

impl Usage {
    pub(crate) fn new(namespace: Uuid, history: Arc<IdHistory>) -> Self {
        let lost = |host| (host, Use { has_lost_writer: true, ..Use::default() });
        let hosts = Mutex::new(history.writers(namespace).into_iter().map(lost).collect());
        Self { hosts, namespace, history }
    }

    fn record_writers(&self, hosts: &BTreeMap<HostKey, Use>) {
        let writers = hosts.iter().filter(|(_, it)| it.has_written());
        self.history.set_writers(self.namespace, writers.map(|(host, _)| host.clone()).collect());
    }

    fn update(&self, host: &Host, roster: &Roster, now: Moment, change: impl FnOnce(&mut Use)) {
        let (mut hosts, key) = (self.hosts.lock().unwrap(), key(host));
        if (hosts.len() + 1).is_multiple_of(MOST_HOSTS) && !hosts.contains_key(&key) {
            let connected = connected(roster, now);
            hosts.retain(|host, _| connected.contains(host));
        }
        let own = hosts.entry(key).or_default();
        let had_written = own.has_written();
        change(own);
        if own.has_written() != had_written {
            self.record_writers(&hosts);
        }
    }

    /// These hosts are no longer writers.
    pub(crate) fn forget_writers(&self, is_meant: impl Fn(&HostId) -> bool) {
        let mut hosts = self.hosts.lock().unwrap();
        hosts
            .iter_mut()
            .filter(|(host, _)| is_meant(&host.0))
            .for_each(|(_, it)| it.stop_writing());
        self.record_writers(&hosts);
    }
}

impl Subsystem {
    /// The connected hosts that have written to a namespace, or have just read it.
    pub(crate) fn users(&self, namespace: &Namespace, now: Moment) -> Vec<HostKey> {
        let has_read = |it: &Use| it.read_at.is_some_and(|at| now < at + READER_LIFETIME);
        self.hosts_of(namespace, now, |it| it.has_written() || has_read(it))
    }

    /// The connected hosts that have written to a namespace.
    pub(crate) fn writers(&self, namespace: &Namespace, now: Moment) -> Vec<HostKey> {
        self.hosts_of(namespace, now, Use::has_written)
    }

    /// The host that stands in the way of a Claim by `claimant`. For the holder, that can only be a
    /// copy of itself: another controller with its host ID and a hold.
    pub(crate) fn other_writer(
        &self,
        namespace: &Namespace,
        claimant: &Controller,
        now: Moment,
    ) -> Option<HostKey> {
        let (rules, id) = (namespace.gate.rules(), &claimant.host.id);
        if !rules.reservations.is_holder(id) {
            return self.writers(namespace, now).into_iter().find(|host| host.0 != *id);
        }
        let is_copy = |other: &Arc<Controller>| {
            other.token != claimant.token
                && other.host.id == *id
                && other.is_live(now)
                && other.holds.lock().unwrap().has_intact(namespace, id, &rules)
        };
        let mut controllers = self.roster.list().into_iter().map(|(controller, _)| controller);
        controllers.find(is_copy).map(|copy| key(&copy.host))
    }

    fn hosts_of(
        &self,
        namespace: &Namespace,
        now: Moment,
        is_meant: impl Fn(&Use) -> bool,
    ) -> Vec<HostKey> {
        let connected = connected(&self.roster, now);
        let hosts = namespace.gate.usage.hosts.lock().unwrap();
        let meant = hosts.iter().filter(|(host, it)| is_meant(it) && connected.contains(*host));
        meant.map(|(host, _)| host.clone()).collect()
    }

    /// A host has shut a controller down in order.
    pub(crate) fn note_shutdown(&self, controller: &Controller, now: Moment) {
        controller.is_shut_down.store(true, SeqCst);
        let host = key(&controller.host);
        let was_last = !connected(&self.roster, now).contains(&host);
        for namespace in &self.namespaces {
            let mut hosts = namespace.gate.usage.hosts.lock().unwrap();
            let Some(own) = hosts.get_mut(&host) else { continue };
            own.writers.retain(|writer| !ptr::eq(writer.as_ptr(), controller));
            if was_last {
                hosts.remove(&host);
            }
            namespace.gate.usage.record_writers(&hosts);
        }
    }
}

/// What one queue has reported, by the index of each namespace. It must be cleared whenever the
/// namespaces or their rules change.
#[derive(Default)]
pub(crate) struct Reported(BTreeMap<usize, Reports>);

#[derive(Default)]
struct Reports {
    has_written: bool,
    next_read_at: Moment,
}

impl Reported {
    pub(crate) fn clear(&mut self) {
        self.0.values_mut().for_each(|reports| *reports = Reports::default());
    }

    /// A read has succeeded.
    #[inline]
    pub(crate) fn read(&mut self, namespace: &Namespace, user: User<'_>, now: Moment) {
        let reports = self.0.entry(namespace.index).or_default();
        if now >= reports.next_read_at {
            reports.next_read_at = now + READ_REPORT_INTERVAL;
            let note = |it: &mut Use| it.read_at = it.read_at.max(Some(now));
            namespace.gate.usage.update(&user.controller.host, user.roster, now, note);
        }
    }

    /// A write has succeeded. It does not count if its host has been locked out since it started,
    /// which `may_write` tells by the newest rules.
    #[inline]
    pub(crate) fn write(
        &mut self,
        namespace: &Namespace,
        User { controller, roster }: User<'_>,
        now: Moment,
        may_write: impl FnOnce() -> bool,
    ) {
        let reports = self.0.entry(namespace.index).or_default();
        if reports.has_written {
            return;
        }
        namespace.gate.usage.update(&controller.host, roster, now, |it| {
            // Asked under the lock, which whoever ends a host's writing takes afterwards.
            reports.has_written = may_write() && !controller.is_shut_down.load(SeqCst);
            let own = Arc::downgrade(controller);
            if reports.has_written && !it.writers.iter().any(|writer| writer.ptr_eq(&own)) {
                let lost = it.writers.extract_if(.., |writer| writer.strong_count() == 0).count();
                it.has_lost_writer |= lost > 0;
                it.writers.push(own);
            }
        });
    }
}

/// Whose I/O is reported.
#[derive(Clone, Copy)]
pub(crate) struct User<'a> {
    pub controller: &'a Arc<Controller>,
    pub roster: &'a Roster,
}
