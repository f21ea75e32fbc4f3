//! A queue's view of one namespace, which all of its requests to that namespace share.

use std::cell::{Cell, OnceCell};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use farblock_fabric::Timestamp;
use farblock_nvme::{Nsid, Status};

use super::{SubsystemRef, Tenant};
use crate::namespace::{AccessType, Namespace};
use crate::stats::IoStats;

/// A namespace as it was when a command arrived. The gate checks what has changed since.
pub(crate) type NamespaceRef = Rc<NamespaceView>;

/// A copy of a namespace on the queue's own core, and what the queue has found out about it.
pub(crate) struct NamespaceView {
    namespace: Namespace,
    pub subsystem: SubsystemRef,
    /// Where the namespace is among those of `subsystem`.
    pub position: usize,
    /// For each [`AccessType`], the epoch in which the gate last allowed it.
    pub allowed_in: [Cell<u64>; 4],
    /// The epoch in which the queue has told the namespace's record of users of a write.
    pub write_reported_in: Cell<u64>,
    /// When it should next tell that record of a read.
    pub report_read_at: Cell<Timestamp>,
    host_stats: OnceCell<Arc<IoStats>>,
}

impl NamespaceView {
    pub(crate) fn new(subsystem: &SubsystemRef, position: usize) -> NamespaceRef {
        Rc::new(Self {
            namespace: subsystem.namespaces[position].clone(),
            subsystem: subsystem.clone(),
            position,
            allowed_in: Default::default(),
            write_reported_in: Cell::default(),
            report_read_at: Cell::default(),
            host_stats: OnceCell::new(),
        })
    }

    /// Where this worker counts for the namespace, and for what the queue's host does there.
    #[inline(always)]
    pub(crate) fn stats_for(&self, host: &Tenant, worker: usize) -> [&IoStats; 2] {
        [self.stats.of(worker), self.host_stats.get_or_init(|| host.stats.of(self.nsid(), worker))]
    }

    pub(crate) fn find(subsystem: &SubsystemRef, nsid: Nsid) -> Result<NamespaceRef, Status> {
        Ok(Self::new(subsystem, subsystem.position(nsid)?))
    }
}

impl Deref for NamespaceView {
    type Target = Namespace;

    #[inline]
    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

/// What a request needs of a namespace for its current step.
#[derive(Clone, Copy)]
pub(crate) struct AccessCheck<'a> {
    pub namespace: &'a NamespaceView,
    pub access_type: AccessType,
    /// The offset at which the step's bytes end.
    pub end: u64,
}
