//! Which hosts use a namespace: those that have written to it, and those that have just read it.
//!
//! A host is a writer from its first write until the controllers that wrote have been shut down. If
//! such a controller is lost instead, the host will reconnect, so it stays a writer until it shuts
//! down its last controller. The same goes for the writers of the target that had the storage
//! before a restart or a failover. Only a host that is connected counts.
//!
//! A queue reports its first write, and a read now and then. Its other I/O never takes the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use farblock_fabric::Timestamp;
use uuid::Uuid;

use crate::export::{Storage, StorageObserver};
use crate::ids::{Host, HostId, HostKey};

/// How long a host counts as a user after a read.
const READER_LIFETIME: Duration = Duration::from_secs(30);

/// With this many hosts on record for a namespace, those that are not connected are forgotten.
const MAX_HOSTS: usize = 1024;

#[derive(Default)]
pub(crate) struct Usage(Mutex<Users>);

#[derive(Default)]
struct Users {
    hosts: BTreeMap<HostKey, HostUse>,
    /// The writers that the storage's previous target recorded.
    inherited: BTreeSet<HostId>,
    /// Saves the writers for the next target.
    observer: Option<Weak<dyn StorageObserver>>,
}

impl Users {
    fn report(&self) {
        let Some(observer) = self.observer.as_ref().and_then(Weak::upgrade) else { return };
        let own = self.hosts.iter().filter(|(_, it)| it.has_written()).map(|(host, _)| host.0);
        // Hosts that have written here come first, because they are likelier to be connected still.
        let own = BTreeSet::from_iter(own);
        let all = own.iter().chain(self.inherited.difference(&own));
        observer.note_writers(&Vec::from_iter(all.map(|&id| Uuid::from_bytes(id))));
    }
}

#[derive(Default)]
struct HostUse {
    /// The controllers that have written, and have not been shut down. Each controller has its own
    /// `Arc<Host>`, which stands for it here.
    writers: Vec<Weak<Host>>,
    /// A controller that wrote has been lost without a shutdown.
    has_lost_writer: bool,
    read_at: Option<Timestamp>,
}

impl HostUse {
    fn has_written(&self) -> bool {
        self.has_lost_writer || !self.writers.is_empty()
    }

    fn stop_writing(&mut self) {
        (self.writers, self.has_lost_writer) = Default::default();
    }
}

impl Usage {
    pub(crate) fn inherit(&self, storage: &Storage) {
        let mut users = self.0.lock().unwrap();
        users.inherited = storage.writers.iter().map(|it| it.into_bytes()).collect();
        users.observer = storage.observer.as_ref().map(Arc::downgrade);
    }

    /// `connected` lists the connected hosts. It is called only when the record is full.
    fn update(
        &self,
        host: &Host,
        connected: impl FnOnce() -> BTreeSet<HostKey>,
        change: impl FnOnce(&mut HostUse),
    ) {
        let (mut users, key) = (self.0.lock().unwrap(), host.key());
        if (users.hosts.len() + 1).is_multiple_of(MAX_HOSTS) && !users.hosts.contains_key(&key) {
            let connected = connected();
            users.hosts.retain(|host, _| connected.contains(host));
        }
        let own = users.hosts.entry(key).or_default();
        let had_written = own.has_written();
        change(own);
        if own.has_written() != had_written {
            users.report();
        }
    }

    pub(crate) fn note_read(
        &self,
        host: &Host,
        connected: impl FnOnce() -> BTreeSet<HostKey>,
        now: Timestamp,
    ) {
        self.update(host, connected, |it| it.read_at = it.read_at.max(Some(now)));
    }

    /// Records the controller of `host` as a writer if `may_write`, and says whether it did.
    /// `may_write` runs under the lock, which whoever ends a host's writing takes afterwards.
    pub(crate) fn note_write(
        &self,
        host: &Arc<Host>,
        connected: impl FnOnce() -> BTreeSet<HostKey>,
        may_write: impl FnOnce() -> bool,
    ) -> bool {
        let mut is_writer = false;
        self.update(host, connected, |it| {
            is_writer = may_write();
            let own = Arc::downgrade(host);
            if is_writer && !it.writers.iter().any(|writer| writer.ptr_eq(&own)) {
                let lost = it.writers.extract_if(.., |writer| writer.strong_count() == 0).count();
                it.has_lost_writer |= lost > 0;
                it.writers.push(own);
            }
        });
        is_writer
    }

    /// The controller of `host` has been shut down. `was_last` if the host has no other.
    pub(crate) fn note_shutdown(&self, host: &Arc<Host>, was_last: bool) {
        let mut users = self.0.lock().unwrap();
        if was_last {
            users.hosts.remove(&host.key());
            users.inherited.remove(&host.id);
        } else if let Some(it) = users.hosts.get_mut(&host.key()) {
            it.writers.retain(|writer| !ptr::eq(writer.as_ptr(), Arc::as_ptr(host)));
        }
        users.report();
    }

    pub(crate) fn has_written(&self, host: &HostKey) -> bool {
        let users = self.0.lock().unwrap();
        users.inherited.contains(&host.0) || users.hosts.get(host).is_some_and(HostUse::has_written)
    }

    pub(crate) fn has_just_read(&self, host: &HostKey, now: Timestamp) -> bool {
        let read_at = self.0.lock().unwrap().hosts.get(host).and_then(|it| it.read_at);
        read_at.is_some_and(|at| now < at + READER_LIFETIME)
    }

    /// Stops counting the hosts that `is_meant` picks as writers.
    pub(crate) fn forget_writers(&self, is_meant: impl Fn(&HostId) -> bool) {
        let mut users = self.0.lock().unwrap();
        let meant = users.hosts.iter_mut().filter(|(host, _)| is_meant(&host.0));
        meant.for_each(|(_, it)| it.stop_writing());
        users.inherited.retain(|id| !is_meant(id));
        users.report();
    }
}
