//! Keeping a lost write from landing on top of a later one.
//!
//! Each controller has a [`Lease`], which ends when the controller is fenced. A write that was
//! reported as failed while its lease lasts is an orphan: it can still land. A [`WriteBarrier`]
//! then holds a session's later writes until the admin thread has fenced that controller. The other
//! sessions of the process learn of an orphan from the [`OrphanRegistry`], and other processes from
//! the [`Journal`].

mod journal;
mod lease;
mod runtime_folder;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use farblock_fabric::Timestamp;
use farblock_fabric::fork::ProcessLocal;
use slab::Slab;

pub(crate) use self::journal::{Journal, JournalWriter, RangeLock};
pub use self::lease::Lease;
use self::lease::WriteBarrier;
pub use self::runtime_folder::runtime_folder;
use crate::types::thread::lock;
use crate::types::{NamespaceDigest, SHUTDOWN_TIMEOUT};

pub(crate) struct Fencing {
    pub barrier: Arc<WriteBarrier>,
    /// `None` for a caller without files, such as the simulator.
    pub journal: Option<Journal>,
    registry: Arc<Mutex<OrphanRegistry>>,
    /// Its session's key there.
    key: usize,
}

impl Drop for Fencing {
    fn drop(&mut self) {
        let entry = lock(&self.registry).sessions.remove(self.key);
        drop(entry);
    }
}

impl Fencing {
    /// `request_fence` has the session's admin thread fence a controller that is not its own.
    pub fn new(
        registry: Arc<Mutex<OrphanRegistry>>,
        request_fence: impl Fn(Arc<Lease>) + Send + Sync + 'static,
    ) -> Self {
        let barrier = Arc::new(WriteBarrier::new(request_fence));
        let key = lock(&registry).sessions.insert((barrier.clone(), HashSet::new()));
        Self { barrier, journal: None, registry, key }
    }

    /// Call this before the namespaces are published, so that no write to them starts too soon.
    pub fn add_namespaces(&self, namespaces: HashSet<NamespaceDigest>, now: Timestamp) {
        let mut registry = self.registry.lock().unwrap();
        registry.orphans.retain(|orphan| now < orphan.expiry && !orphan.lease.is_fenced());
        registry.sessions[self.key].1.extend(namespaces);
        let known = &registry.sessions[self.key].1;
        for orphan in registry.orphans.iter().filter(|it| !it.namespaces.is_disjoint(known)) {
            self.barrier.adopt(&orphan.lease);
        }
    }

    /// Call this before the application is told that a write on `lease` has failed.
    pub fn orphan(&self, lease: &Arc<Lease>, now: Timestamp) {
        let mut registry = self.registry.lock().unwrap();
        if self.barrier.raise(lease) {
            if let Some(journal) = &self.journal {
                journal.abandon(lease, now);
            }
            let namespaces = registry.sessions[self.key].1.clone();
            for (_, (barrier, own)) in &registry.sessions {
                if !own.is_disjoint(&namespaces) {
                    barrier.adopt(lease);
                }
            }
            let expiry = now + SHUTDOWN_TIMEOUT + lease.timeout;
            registry.orphans.push(Orphan { lease: lease.clone(), namespaces, expiry });
        }
    }
}

/// The sessions of one process, and the controllers whose failed writes can still land.
///
/// A program that is told of a failure often connects again and writes the same blocks. So such a
/// write's controller holds back every session that has one of the same namespaces, old or new.
#[derive(Default)]
pub struct OrphanRegistry {
    /// Each session's barrier, with all the namespaces that the session has ever had.
    sessions: Slab<(Arc<WriteBarrier>, HashSet<NamespaceDigest>)>,
    orphans: Vec<Orphan>,
}

struct Orphan {
    lease: Arc<Lease>,
    namespaces: HashSet<NamespaceDigest>,
    /// When it is harmless, even if no session is left to fence it.
    expiry: Timestamp,
}

impl OrphanRegistry {
    pub(crate) fn of_this_process() -> Arc<Mutex<Self>> {
        static REGISTRY: ProcessLocal<Arc<Mutex<OrphanRegistry>>> = ProcessLocal::new(Arc::default);
        REGISTRY.clone()
    }
}
