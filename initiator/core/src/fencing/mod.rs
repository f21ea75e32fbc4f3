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
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use farblock_fabric::Timestamp;
use farblock_fabric::fork::ProcessLocal;

pub(crate) use self::journal::{Journal, JournalWriter, RangeLock};
pub use self::lease::Lease;
use self::lease::WriteBarrier;
pub use self::runtime_folder::runtime_folder;
use crate::types::{NamespaceDigest, SHUTDOWN_TIMEOUT};

pub(crate) struct Fencing {
    pub barrier: Arc<WriteBarrier>,
    /// `None` for a caller without files, such as the simulator.
    pub journal: Option<Journal>,
    registry: Arc<Mutex<OrphanRegistry>>,
}

impl Fencing {
    /// `request_fence` has the session's admin thread fence a controller that is not its own.
    pub fn new(
        registry: Arc<Mutex<OrphanRegistry>>,
        request_fence: impl Fn(Arc<Lease>) + Send + Sync + 'static,
    ) -> Self {
        Self { barrier: Arc::new(WriteBarrier::new(request_fence)), journal: None, registry }
    }

    /// Call this before the namespaces are published, so that no write to them starts too soon.
    pub fn add_namespaces(&self, namespaces: HashSet<NamespaceDigest>, now: Timestamp) {
        let mut registry = self.registry.lock().unwrap();
        registry.sessions.retain(|(barrier, _)| barrier.strong_count() > 0);
        match registry.namespaces_of(&self.barrier) {
            Some(known) => known.extend(namespaces),
            None => registry.sessions.push((Arc::downgrade(&self.barrier), namespaces)),
        }
        registry.raise_barriers(now);
    }

    /// Call this before the application is told that a write on `lease` has failed.
    pub fn orphan(&self, lease: &Arc<Lease>, now: Timestamp) {
        let mut registry = self.registry.lock().unwrap();
        if self.barrier.raise(lease) {
            if let Some(journal) = &self.journal {
                journal.abandon(lease, now);
            }
            if let Some(namespaces) = registry.namespaces_of(&self.barrier).cloned() {
                let expiry = now + SHUTDOWN_TIMEOUT + lease.timeout;
                registry.orphans.push(Orphan { lease: lease.clone(), namespaces, expiry });
                registry.raise_barriers(now);
            }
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
    sessions: Vec<(Weak<WriteBarrier>, HashSet<NamespaceDigest>)>,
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

    fn namespaces_of(&mut self, barrier: &WriteBarrier) -> Option<&mut HashSet<NamespaceDigest>> {
        let session = self.sessions.iter_mut().find(|(known, _)| ptr::eq(known.as_ptr(), barrier));
        session.map(|(_, namespaces)| namespaces)
    }

    /// Makes each session wait for the orphans that share a namespace with it.
    fn raise_barriers(&mut self, now: Timestamp) {
        self.orphans.retain(|orphan| now < orphan.expiry && !orphan.lease.is_fenced());
        for Orphan { lease, namespaces, .. } in &self.orphans {
            let concerned = self.sessions.iter().filter(|(_, own)| !own.is_disjoint(namespaces));
            for barrier in concerned.filter_map(|(barrier, _)| barrier.upgrade()) {
                barrier.adopt(lease);
            }
        }
    }
}
