//! One worker's copy of a namespace's state, and the gate's check of a command against it.

use std::num::NonZeroU16;
use std::sync::Arc;

use farblock_backend::{ChannelId, Channels};
use farblock_nvme::Status;

use crate::commands::QueueContext;
use crate::export::{Absence, Limits};
use crate::namespace::{AccessState, AccessType, Namespace, NamespaceState};
use crate::subsystem::ana::AnaState;
use crate::subsystem::view::AccessCheck;

#[derive(Default)]
pub(crate) struct NamespaceChannel {
    /// `None` once the namespace has been removed.
    state: Option<Arc<NamespaceState>>,
    /// Rises whenever the channel changes, which ends what queues remember of the gate's checks.
    epoch: u64,
    bytes: u64,
    pub limits: Limits,
    pub max_depth: Option<NonZeroU16>,
    pub access: AccessState,
    pub disk: Option<ChannelId>,
    /// The storage's cache epoch, or 0 without storage.
    pub cache_epoch: u64,
    /// The handle of the reservation store, which is opened on first use.
    pub store: Option<ChannelId>,
    /// How many of this worker's operations on the namespace are running, and how many of those
    /// have run for longer than the drive timeout. While any has, the worker starts no more.
    pub running: usize,
    pub stalled: usize,
}

impl NamespaceChannel {
    /// Takes up the current version of the namespace, or its removal.
    pub(super) fn follow(&mut self, disks: &mut Channels, namespace: Option<&Namespace>) {
        self.state = namespace.map(|it| it.state.clone());
        if let Some(Namespace { export, .. }) = namespace {
            (self.bytes, self.limits) = (export.geometry.bytes(), export.limits);
            self.max_depth = Some(export.max_depth);
        }
        self.refresh(disks);
    }

    pub(crate) fn refresh(&mut self, disks: &mut Channels) {
        let access = self.state.as_ref().map(|state| state.access()).unwrap_or_default();
        if access.storage.as_ref().map(Arc::as_ptr) != self.access.storage.as_ref().map(Arc::as_ptr)
        {
            for disk in [self.disk.take(), self.store.take()].into_iter().flatten() {
                disks.close(disk);
            }
            self.disk = access.storage.as_ref().map(|storage| disks.open(&*storage.backend));
        }
        self.cache_epoch = access.storage.as_ref().map_or(0, |storage| storage.cache_epoch);
        self.access = access;
        self.epoch += 1;
    }

    /// Whether the storage, the ANA state, the reservations and the queue's holds allow a command.
    /// The queue remembers a yes for as long as none of them changes.
    #[inline(always)]
    pub(crate) fn check_access(
        &self,
        context: &QueueContext,
        check: AccessCheck<'_>,
    ) -> Result<(), Status> {
        // Both epochs only rise, so their sum changes whenever either does.
        let epoch = self.epoch + context.epoch;
        let allowed_in = &check.namespace.allowed_in[check.access_type as usize];
        if allowed_in.get() != epoch || check.end > self.bytes {
            self.check_afresh(context, check.namespace, check.access_type, check.end)?;
            allowed_in.set(epoch);
        }
        Ok(())
    }

    #[cold]
    fn check_afresh(
        &self,
        context: &QueueContext,
        namespace: &Namespace,
        access_type: AccessType,
        end: u64,
    ) -> Result<(), Status> {
        let (host, group) = (&context.controller.host.id, namespace.export.ana_group);
        let is_inaccessible = || context.ana_states.get(group) == AnaState::Inaccessible;
        let allows = |writes| self.access.reservations.allows(host, writes);
        match access_type {
            _ if self.disk.is_none() => Err(match self.state {
                Some(_) if self.access.absence == Absence::Failed && !is_inaccessible() => {
                    Status::NAMESPACE_NOT_READY.permanent()
                }
                Some(_) => Status::ANA_INACCESSIBLE,
                None => Status::INVALID_NAMESPACE.permanent(),
            }),
            _ if self.access.has_lapsed() => Err(Status::ANA_INACCESSIBLE),
            _ if end > self.bytes => Err(Status::LBA_OUT_OF_RANGE.permanent()),
            AccessType::Storage => Ok(()),
            _ if is_inaccessible() => Err(Status::ANA_INACCESSIBLE),
            AccessType::Read | AccessType::Write if !allows(access_type == AccessType::Write) => {
                Err(Status::RESERVATION_CONFLICT.permanent())
            }
            _ => context.holds.check(namespace, access_type, host, &self.access),
        }
    }
}

/// What the gate, the last check before a disk operation, decides for a request.
pub(super) enum GateResult {
    /// Its operation has gone to the disk.
    Started,
    /// The request must wait. The worker is woken when it is worth checking again.
    Wait,
    /// The step needed no disk operation, so check the next one.
    Again,
    /// The command is over, with this status and this result.
    Respond(Status, u64),
}

impl GateResult {
    pub(super) fn end(status: Status) -> Self {
        Self::Respond(status, 0)
    }
}
