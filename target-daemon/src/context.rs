//! What a worker lends to whichever queue it is serving.

use std::sync::Arc;

use farblock_fabric::Moment;
use farblock_fabric::io::{DiskId, Io, Owner};

use crate::admission::Admission;
use crate::catalog::Catalog;

/// A request among all those of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId {
    pub owner: Owner,
    pub tag: u16,
}

impl RequestId {
    pub(crate) fn token(self) -> u64 {
        u64::from(self.owner) << 16 | u64::from(self.tag)
    }

    pub(crate) fn from_token(token: u64) -> Self {
        Self { owner: (token >> 16) as Owner, tag: token as u16 }
    }
}

pub(crate) struct Context<I> {
    pub io: I,
    pub worker: usize,
    pub catalog: Arc<Catalog>,
    /// By the index of each namespace.
    pub disks: Vec<DiskId>,
    /// When this turn began.
    pub now: Moment,
    pub admission: Admission,
    /// The requests that the gate is holding.
    pub gated: Vec<RequestId>,
}

impl<I: Io> Context<I> {
    pub(crate) fn new(mut io: I, worker: usize, catalog: Arc<Catalog>) -> Self {
        let disks = catalog.namespaces.iter().map(|namespace| io.attach(&namespace.export.medium));
        let disks = disks.collect();
        Self {
            now: io.now(),
            io,
            worker,
            catalog,
            disks,
            admission: Admission::new(),
            gated: Vec::new(),
        }
    }

    /// Takes a queue's requests off the waiting lists.
    pub(crate) fn forget(&mut self, owner: Owner) {
        self.admission.forget(owner);
        self.gated.retain(|id| id.owner != owner);
    }
}
