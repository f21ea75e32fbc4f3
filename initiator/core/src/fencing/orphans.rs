//! Writes that were reported as failed and can still land, across all sessions of this process.
//!
//! A program that is told of a failure often connects again and writes the same blocks. So such a
//! write's controller holds back every session that has one of the same namespaces, old or new.

use std::collections::HashSet;
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use farblock_fabric::Timestamp;

use super::barrier::WriteBarrier;
use super::lease::Lease;
use crate::types::{NamespaceDigest, SHUTDOWN_TIMEOUT};

/// The sessions of one process, and the controllers whose failed writes can still land.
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
        static REGISTRY: LazyLock<Arc<Mutex<OrphanRegistry>>> = LazyLock::new(Arc::default);
        REGISTRY.clone()
    }

    pub(super) fn add_namespaces(
        &mut self,
        barrier: &Arc<WriteBarrier>,
        namespaces: impl Iterator<Item = NamespaceDigest>,
        now: Timestamp,
    ) {
        self.sessions.retain(|(barrier, _)| barrier.strong_count() > 0);
        let index = self.find(barrier).unwrap_or_else(|| {
            self.sessions.push((Arc::downgrade(barrier), HashSet::new()));
            self.sessions.len() - 1
        });
        self.sessions[index].1.extend(namespaces);
        self.raise_barriers(now);
    }

    /// `lease` is a controller of the session that has `barrier`.
    pub(super) fn add_orphan(
        &mut self,
        barrier: &WriteBarrier,
        lease: &Arc<Lease>,
        now: Timestamp,
    ) {
        if let Some(index) = self.find(barrier) {
            let namespaces = self.sessions[index].1.clone();
            let expiry = now + SHUTDOWN_TIMEOUT + lease.timeout;
            self.orphans.push(Orphan { lease: lease.clone(), namespaces, expiry });
            self.raise_barriers(now);
        }
    }

    fn find(&self, barrier: &WriteBarrier) -> Option<usize> {
        self.sessions.iter().position(|(known, _)| ptr::eq(known.as_ptr(), barrier))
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
