//! Keeping a lost write from landing on top of a later one.
//!
//! Each controller has a [`Lease`], which ends when the controller is fenced. A write that was
//! reported as failed while its lease lasts is an orphan: it can still land. A [`WriteBarrier`]
//! then holds a session's later writes until the admin thread has fenced that controller. The other
//! sessions of the process learn of an orphan from the [`OrphanRegistry`], and other processes from
//! the [`Journal`].

mod barrier;
mod journal;
mod lease;
mod orphans;
mod runtime_folder;

use std::sync::{Arc, Mutex};

use farblock_fabric::Timestamp;

use self::barrier::WriteBarrier;
pub(crate) use self::journal::{Journal, JournalWriter, RangeLock};
pub use self::lease::Lease;
pub use self::orphans::OrphanRegistry;
pub use self::runtime_folder::runtime_folder;
use crate::types::NamespaceDigest;

/// One session's part in fencing.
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
    pub fn add_namespaces(
        &self,
        namespaces: impl Iterator<Item = NamespaceDigest>,
        now: Timestamp,
    ) {
        self.registry.lock().unwrap().add_namespaces(&self.barrier, namespaces, now);
    }

    /// Call this before the application is told that a write on `lease` has failed.
    pub fn orphan(&self, lease: &Arc<Lease>, now: Timestamp) {
        let mut registry = self.registry.lock().unwrap();
        if self.barrier.raise(lease) {
            if let Some(journal) = &self.journal {
                journal.abandon(lease, now);
            }
            registry.add_orphan(&self.barrier, lease, now);
        }
    }
}
