//! Which hosts use a namespace: those that have written to it, and those that have just read it.
//!
//! A host is a writer from its first write until the controllers that wrote have been shut down. A
//! controller that is lost instead leaves its host a writer, since that will reconnect, until the
//! host shuts down its last one. So does one of the target that had the storage before, across a
//! restart or a failover. Only a host that is connected counts.
//!
//! A queue reports its first write, and a read now and then. [`Reported`] keeps all other I/O away
//! from the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_nvme::Nqn;
use uuid::Uuid;

use crate::catalog::{Namespace, Subsystem};
use crate::controller::{Controller, Host};
use crate::export::{Storage, StorageObserver};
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
pub(crate) struct Usage(Mutex<Users>);

#[derive(Default)]
struct Users {
    hosts: BTreeMap<HostKey, Use>,
    /// The writers that came with the storage.
    inherited: BTreeSet<HostId>,
    /// Keeps the writers for the next target.
    observer: Option<Weak<dyn StorageObserver>>,
}

impl Users {
    fn report(&self) {
        let Some(observer) = self.observer.as_ref().and_then(Weak::upgrade) else { return };
        let own = self.hosts.iter().filter(|(_, it)| it.has_written()).map(|(host, _)| host.0);
        // A host that has written here is the likelier to be connected still.
        let own = BTreeSet::from_iter(own);
        let all = own.iter().chain(self.inherited.difference(&own));
        observer.note_writers(&Vec::from_iter(all.map(|&id| Uuid::from_bytes(id))));
    }
}

#[derive(Default)]
struct Use {
    /// The controllers that have written, and have not been shut down.
    writers: Vec<Weak<Controller>>,
    /// There were more of those, which have been lost.
    has_lost_writer: bool,
    read_at: Option<Timestamp>,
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

fn connected(roster: &Roster, now: Timestamp) -> BTreeSet<HostKey> {
    let controllers = roster.list().into_iter().map(|(controller, _)| controller);
    controllers.filter(|it| it.is_live(now)).map(|it| key(&it.host)).collect()
}

impl Usage {
    pub(crate) fn inherit(&self, storage: &Storage) {
        let mut users = self.0.lock().unwrap();
        users.inherited = storage.writers.iter().map(|it| it.into_bytes()).collect();
        users.observer = storage.observer.as_ref().map(Arc::downgrade);
    }

    fn update(&self, host: &Host, roster: &Roster, now: Timestamp, change: impl FnOnce(&mut Use)) {
        let (mut users, key) = (self.0.lock().unwrap(), key(host));
        if (users.hosts.len() + 1).is_multiple_of(MOST_HOSTS) && !users.hosts.contains_key(&key) {
            let connected = connected(roster, now);
            users.hosts.retain(|host, _| connected.contains(host));
        }
        let own = users.hosts.entry(key).or_default();
        let had_written = own.has_written();
        change(own);
        if own.has_written() != had_written {
            users.report();
        }
    }

    /// These hosts are no longer writers.
    pub(crate) fn forget_writers(&self, is_meant: impl Fn(&HostId) -> bool) {
        let mut users = self.0.lock().unwrap();
        let meant = users.hosts.iter_mut().filter(|(host, _)| is_meant(&host.0));
        meant.for_each(|(_, it)| it.stop_writing());
        users.inherited.retain(|id| !is_meant(id));
        users.report();
    }
}

impl Subsystem {
    /// The connected hosts that have written to a namespace, or have just read it.
    pub(crate) fn users(&self, namespace: &Namespace, now: Timestamp) -> Vec<HostKey> {
        let has_read = |it: &Use| it.read_at.is_some_and(|at| now < at + READER_LIFETIME);
        self.writers_and(namespace, now, has_read)
    }

    /// The connected hosts that have written to a namespace.
    pub(crate) fn writers(&self, namespace: &Namespace, now: Timestamp) -> Vec<HostKey> {
        self.writers_and(namespace, now, |_| false)
    }

    /// The host that stands in the way of a Claim by `claimant`. For the holder, that can only be a
    /// copy of itself: another controller with its host ID and a hold.
    pub(crate) fn other_writer(
        &self,
        namespace: &Namespace,
        claimant: &Controller,
        now: Timestamp,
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

    fn writers_and(
        &self,
        namespace: &Namespace,
        now: Timestamp,
        is_meant: impl Fn(&Use) -> bool,
    ) -> Vec<HostKey> {
        let mut connected = connected(&self.roster, now);
        let users = namespace.gate.usage.0.lock().unwrap();
        connected.retain(|host| {
            users.inherited.contains(&host.0)
                || users.hosts.get(host).is_some_and(|it| it.has_written() || is_meant(it))
        });
        connected.into_iter().collect()
    }

    /// A host has shut a controller down in order.
    pub(crate) fn note_shutdown(&self, controller: &Controller, now: Timestamp) {
        controller.is_shut_down.store(true, SeqCst);
        let host = key(&controller.host);
        let was_last = !connected(&self.roster, now).contains(&host);
        for namespace in &self.namespaces {
            let mut users = namespace.gate.usage.0.lock().unwrap();
            if was_last {
                users.hosts.remove(&host);
                users.inherited.remove(&host.0);
            } else if let Some(it) = users.hosts.get_mut(&host) {
                it.writers.retain(|writer| !ptr::eq(writer.as_ptr(), controller));
            }
            users.report();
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
    next_read_at: Timestamp,
}

impl Reported {
    pub(crate) fn clear(&mut self) {
        self.0.values_mut().for_each(|reports| *reports = Reports::default());
    }

    /// A read has succeeded.
    #[inline]
    pub(crate) fn read(&mut self, namespace: &Namespace, user: User<'_>, now: Timestamp) {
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
        now: Timestamp,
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
