//! What a worker lends to whichever queue it is serving, such as its copy of each namespace.

use std::collections::VecDeque;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::task::Waker;

use farblock_backend::{ChannelId, Channels, DiskOperation};
use farblock_fabric::io::Io;
use farblock_fabric::target::TargetEvent;
use farblock_fabric::{Purpose, Timestamp};
use farblock_nvme::Status;

use crate::admission::Admission;
use crate::commands::{QueueContext, Response};
use crate::export::{Absence, Limits};
use crate::ids::RequestId;
use crate::mailbox::{Cause, Draining};
use crate::namespace::{AccessCheck, AccessState, AccessType, Namespace, NamespaceState};
use crate::subsystem::ana::AnaState;
use crate::subsystem::config::{ConfigSnapshot, SharedConfig};

/// How many reads and writes each worker gives the kernel at once, for each drive.
const TRANSFERS_AT_ONCE: usize = 256;

pub(crate) struct WorkerContext<I> {
    pub io: I,
    /// The backends' channels, through which all of this worker's disk I/O goes.
    pub disks: Channels,
    pub worker: usize,
    pub shared: Arc<SharedConfig>,
    /// The newest configuration that this worker has seen.
    pub config: Arc<ConfigSnapshot>,
    /// One channel for each namespace, by its index.
    pub channels: Vec<NamespaceChannel>,
    pub waker: Waker,
    /// The time of the worker's last clock reading.
    pub now: Timestamp,
    pub admission: Admission,
    /// The requests that wait at the gate. They are checked again whenever the worker is woken.
    pub gated: Vec<RequestId>,
    /// What the connection that is being served has produced, and its queue has yet to handle.
    pub events: VecDeque<TargetEvent>,
}

impl<I: Io> WorkerContext<I> {
    pub(crate) fn new(
        io: I,
        worker: usize,
        shared: Arc<SharedConfig>,
        host_spill_bytes: usize,
    ) -> Self {
        let mut cx = Self {
            disks: Channels::new(io.waker(), TRANSFERS_AT_ONCE),
            worker,
            shared,
            config: Arc::default(),
            channels: Vec::new(),
            waker: io.waker(),
            now: io.now(),
            admission: Admission::new(worker, host_spill_bytes, io.capacity(Purpose::Capsule)),
            gated: Vec::new(),
            events: VecDeque::new(),
            io,
        };
        cx.refresh();
        cx
    }

    pub(crate) fn refresh(&mut self) {
        if self.config.epoch == self.shared.epoch() {
            return;
        }
        let old = std::mem::replace(&mut self.config, self.shared.snapshot());
        if Arc::ptr_eq(&old.subsystems, &self.config.subsystems) {
            return;
        }
        let mut namespaces = vec![None; self.config.slots.len()];
        self.config.namespaces().for_each(|it| namespaces[it.index] = Some(it));
        self.channels.resize_with(namespaces.len(), NamespaceChannel::default);
        for (channel, namespace) in self.channels.iter_mut().zip(namespaces) {
            channel.follow(&mut self.disks, namespace);
        }
        // A `max_depth` or a namespace's index may have changed.
        self.admission.pacer.reset();
    }

    /// Sends every worker a drain of one namespace. This worker is woken when it is over.
    pub(super) fn drain(&self, namespace: usize, cause: Cause) -> Draining {
        self.shared.mailboxes.drain(vec![namespace], cause, self.waker.clone())
    }

    /// Takes requests off the waiting lists.
    pub(crate) fn forget(&mut self, is_gone: impl Fn(&RequestId) -> bool) {
        self.admission.forget(&is_gone);
        self.gated.retain(|id| !is_gone(id));
    }
}

/// One worker's copy of a namespace's state, and its handles for I/O to that namespace.
#[derive(Default)]
pub(crate) struct NamespaceChannel {
    /// `None` once the namespace has been removed.
    state: Option<Arc<NamespaceState>>,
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
    fn follow(&mut self, disks: &mut Channels, namespace: Option<&Namespace>) {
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
    }

    /// Whether the storage, the ANA state, the reservations and the queue's holds allow a command.
    #[inline]
    pub(crate) fn check_access(
        &self,
        context: &QueueContext,
        check: AccessCheck<'_>,
    ) -> Result<(), Status> {
        let AccessCheck { namespace, access_type, end } = check;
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
            _ if end > self.bytes => Err(Status::LBA_OUT_OF_RANGE.permanent()),
            AccessType::Storage => Ok(()),
            _ if is_inaccessible() => Err(Status::ANA_INACCESSIBLE),
            AccessType::Read | AccessType::Write if !allows(access_type == AccessType::Write) => {
                Err(Status::RESERVATION_CONFLICT.permanent())
            }
            _ => context.holds.check(check, host, &self.access),
        }
    }
}

/// What the gate, the last check before a disk operation, decides for a request.
pub(super) enum GateResult {
    Start(ChannelId, DiskOperation),
    /// The request must wait. The worker is woken when it is worth checking again.
    Wait,
    /// The step needed no disk operation, so check the next one.
    Again,
    Respond(Response),
}
