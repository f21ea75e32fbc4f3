//! The real target without its threads: the simulator decides which worker runs, and when.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::Waker;

use farblock_fabric::Endpoint;
use farblock_fabric::io::{Incoming, Io};
use farblock_target_core::export::SubsystemExport;
use farblock_target_core::parts::{
    ConnectionLimits, Descriptors, NewConnection, SharedConfig, Worker,
};
use farblock_target_core::{AnaState, Settings};

/// So little that queues are sometimes left unread, and data is sometimes dropped.
const HOST_SPILL_BYTES: usize = 80 << 10;

/// The real workers, each on an [`Io`] whose polls never wait.
pub struct Target<I: Io> {
    shared: Arc<SharedConfig>,
    limits: Arc<ConnectionLimits>,
    workers: Vec<(Worker<I>, Sender<NewConnection<I>>, Waker)>,
}

impl<I: Io> Target<I> {
    /// One worker on each of `machines`.
    pub fn new(
        exports: Vec<SubsystemExport>,
        identity: [u8; 16],
        listeners: &[Endpoint],
        machines: Vec<I>,
    ) -> Self {
        Self::with_instance(exports, identity, identity, listeners, machines)
    }

    /// Like [`Target::new`], with an instance that differs from the identity.
    pub fn with_instance(
        exports: Vec<SubsystemExport>,
        identity: [u8; 16],
        instance: [u8; 16],
        listeners: &[Endpoint],
        machines: Vec<I>,
    ) -> Self {
        let settings = Settings { identity, ..Settings::default() };
        let shared = SharedConfig::new(exports, &settings, instance, machines.len());
        let shared = Arc::new(shared.expect("without a history file it starts no thread"));
        shared.change_ports(
            &[],
            &Vec::from_iter(
                listeners.iter().map(|&it| (it, farblock_fabric::Address::from(it).into())),
            ),
        );
        let workers = machines.into_iter().enumerate().map(|(index, io)| {
            let (sender, incoming) = mpsc::channel();
            let waker = io.waker();
            (Worker::new(io, index, shared.clone(), incoming, HOST_SPILL_BYTES), sender, waker)
        });
        Self { workers: workers.collect(), shared, limits: ConnectionLimits::new(None, None) }
    }

    /// Hands a new connection to a worker.
    pub fn deal(&self, worker: usize, incoming: Incoming<I>) {
        let descriptors = Descriptors { limit: usize::MAX, own: None };
        if let Ok(permit) = self.limits.admit(incoming.peer.socket.ip(), descriptors) {
            let (_, sender, waker) = &self.workers[worker];
            _ = sender.send((incoming, permit));
            waker.wake_by_ref();
        }
    }

    /// Sets the state of an ANA group at a listener. The result says when that has drained.
    pub fn set_ana_state(
        &self,
        listener: Endpoint,
        group: u32,
        state: AnaState,
    ) -> Box<dyn Fn() -> bool> {
        let draining = self.shared.set_ana_state(&[listener], group, state, Waker::noop().clone());
        Box::new(move || draining.is_over())
    }

    /// Serves `exports` from now on.
    pub fn reconfigure(&self, exports: Vec<SubsystemExport>) {
        self.shared.reconfigure(exports, |_| true, Waker::noop().clone());
    }

    /// Runs one round of a worker's loop, and then any authentication that it has asked for.
    pub fn turn(&mut self, worker: usize) {
        self.workers[worker].0.poll();
        while self.shared.run_auth_job() {}
    }
}
