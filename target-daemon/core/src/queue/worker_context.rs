//! What a worker lends to whichever queue it is serving.

use std::collections::VecDeque;

use std::sync::Arc;
use std::task::Waker;

use farblock_backend::{ChannelId, Channels, DiskOperation, DiskRequest};
use farblock_fabric::io::Io;
use farblock_fabric::target::TargetEvent;
use farblock_fabric::{Purpose, Timestamp};

use super::channel::NamespaceChannel;
use crate::admission::Admission;
use crate::ids::RequestId;
use crate::mailbox::{Cause, Draining};
use crate::subsystem::config::{ConfigSnapshot, SharedConfig};
use crate::subsystem::controller::Controller;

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
    /// The time, read once for each batch of events: after they arrived, and before any is handled.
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

    /// Starts an operation that the gate has let through, for a queue of `controller`.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        id: RequestId,
        controller: &Controller,
        (namespace, disk): (usize, ChannelId),
        operation: DiskOperation,
    ) {
        self.channels[namespace].running += 1;
        // The process may be paused before the kernel has the operation, and the controller may
        // expire meanwhile.
        let (token, deadline) = (id.token(), controller.expiry());
        self.disks.submit(disk, DiskRequest { operation, token, deadline });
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
