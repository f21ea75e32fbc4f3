//! A target without threads, for the simulator. This module is not part of the library's API.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::Waker;

use farblock_fabric::Endpoint;
use farblock_fabric::io::{Incoming, Io};

use crate::aside::{LEAST_PART, Room};
use crate::export::SubsystemExport;
use crate::listen::acceptor::NewConnection;
use crate::listen::limits::{ConnectionLimits, Descriptors};
use crate::settings::Settings;
use crate::subsystem::ana::{AnaState, Port};
use crate::subsystem::config::SharedConfig;
use crate::worker::Worker;

/// Little, so that queues are sometimes left unread, and data is sometimes dropped.
const ROOM: Room = Room { shared: 16 << 10, overdraft: LEAST_PART + (16 << 10) };

/// The real workers, each on an [`Io`] whose turns never wait.
pub struct Target<I: Io> {
    shared: Arc<SharedConfig>,
    limits: Arc<ConnectionLimits>,
    workers: Vec<(Worker<I>, Sender<NewConnection<I>>)>,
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

    /// The same with an instance that is not its identity.
    pub fn with_instance(
        exports: Vec<SubsystemExport>,
        identity: [u8; 16],
        instance: [u8; 16],
        listeners: &[Endpoint],
        machines: Vec<I>,
    ) -> Self {
        let shared = Arc::new(SharedConfig::new(
            exports,
            &Settings { identity, ..Settings::default() },
            instance,
            Arc::default(),
            machines.len(),
        ));
        shared.set_ports(
            listeners.iter().zip(1..).map(|(&it, id)| Arc::new(Port::new(it, id))).collect(),
        );
        let workers = machines.into_iter().enumerate().map(|(index, io)| {
            let (sender, incoming) = mpsc::channel();
            (Worker::new(io, index, shared.clone(), incoming, ROOM), sender)
        });
        Self { workers: workers.collect(), shared, limits: ConnectionLimits::new(None, None) }
    }

    /// Hands a new connection to a worker.
    pub fn deal(&self, worker: usize, incoming: Incoming<I>) {
        if let Ok(permit) = self.limits.admit(incoming.peer.socket.ip(), Descriptors::AMPLE) {
            _ = self.workers[worker].1.send((incoming, permit));
            self.shared.mailboxes.wake(worker);
        }
    }

    /// Sets the state of a group at a listener. What this gives says when that has drained.
    pub fn set_ana_state(
        &self,
        listener: Endpoint,
        group: u32,
        state: AnaState,
    ) -> Box<dyn Fn() -> bool> {
        let draining =
            self.shared.set_ana(|it| it == listener, group, state, Waker::noop().clone());
        Box::new(move || draining.is_over())
    }

    /// Serves `exports` from now on.
    pub fn reconfigure(&self, exports: Vec<SubsystemExport>) {
        self.shared.reconfigure(exports, Waker::noop().clone());
    }

    /// Gives a worker one turn.
    pub fn turn(&mut self, worker: usize) {
        self.workers[worker].0.turn();
        while self.shared.auth_workers.run_one(&self.shared.mailboxes) {}
    }
}
