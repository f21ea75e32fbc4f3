//! A queue's view of one namespace, which all of its requests to that namespace share.

use std::cell::Cell;
use std::ops::Deref;
use std::rc::Rc;

use farblock_fabric::Timestamp;
use farblock_nvme::{Nsid, Status};

use super::SubsystemRef;
use crate::namespace::{AccessType, Namespace};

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
        })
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
