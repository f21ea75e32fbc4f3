//! What a worker lends to whichever queue it is serving.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use farblock_backend::Channels;
use farblock_fabric::io::Io;
use farblock_fabric::target::TargetEvent;
use farblock_fabric::{Purpose, Timestamp};

use super::channel::NamespaceChannel;
use crate::admission::Admission;
use crate::handles::RequestId;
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
    /// Wakes this worker.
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
        let (now, waker, admission) = (
            io.now(),
            io.waker(),
            Admission::new(worker, host_spill_bytes, io.capacity(Purpose::Capsule)),
        );
        let (config, channels, gated, events) = Default::default();
        let disks = Channels::new(waker.clone(), TRANSFERS_AT_ONCE);
        let mut cx = Self {
            io,
            disks,
            worker,
            shared,
            config,
            channels,
            waker,
            now,
            admission,
            gated,
            events,
        };
        cx.refresh();
        cx
    }

    /// Takes up the newest configuration.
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
        self.channels
            .iter_mut()
            .zip(namespaces)
            .for_each(|(channel, it)| channel.follow(&mut self.disks, it));
        self.admission.reconfigure();
    }

    /// Takes up the newest access state of the namespaces with these indices.
    pub(crate) fn refresh_channels(&mut self, namespaces: &[usize]) {
        for &index in namespaces {
            self.channels[index].refresh(&mut self.disks);
        }
    }

    /// Takes requests off the waiting lists.
    pub(crate) fn forget(&mut self, is_gone: impl Fn(&RequestId) -> bool) {
        self.admission.forget(&is_gone);
        self.gated.retain(|id| !is_gone(id));
    }
}
