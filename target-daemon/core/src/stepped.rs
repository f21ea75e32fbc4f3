//! A target without threads, for the simulator. This module is not part of the library's API.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::Waker;

use farblock_fabric::Endpoint;
use farblock_fabric::io::{Incoming, Io};

use crate::acceptor::Newcomer;
use crate::ana::{AnaState, Port};
use crate::aside::{LEAST_PART, Room};
use crate::catalog::Catalog;
use crate::census::{Census, Descriptors};
use crate::export::SubsystemExport;
use crate::worker::Worker;

/// Little, so that queues are sometimes left unread, and data is sometimes dropped.
const ROOM: Room = Room { shared: 16 << 10, overdraft: LEAST_PART + (16 << 10) };

/// The real workers, each on an [`Io`] whose turns never wait.
pub struct Target<I: Io> {
    catalog: Arc<Catalog>,
    census: Arc<Census>,
    workers: Vec<(Worker<I>, Sender<Newcomer<I>>)>,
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
        let catalog =
            Arc::new(Catalog::new(exports, [identity, instance], Arc::default(), machines.len()));
        catalog.set_ports(
            listeners.iter().zip(1..).map(|(&it, id)| Arc::new(Port::new(it, id))).collect(),
        );
        let workers = machines.into_iter().enumerate().map(|(index, io)| {
            let (sender, incoming) = mpsc::channel();
            (Worker::new(io, index, catalog.clone(), incoming, ROOM), sender)
        });
        Self { workers: workers.collect(), catalog, census: Census::new(None, None) }
    }

    /// Hands a new connection to a worker.
    pub fn deal(&self, worker: usize, incoming: Incoming<I>) {
        if let Ok(seat) = self.census.admit(incoming.peer.socket.ip(), Descriptors::AMPLE) {
            _ = self.workers[worker].1.send((incoming, seat));
            self.catalog.mailboxes.wake(worker);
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
            self.catalog.set_ana(|it| it == listener, group, state, Waker::noop().clone());
        Box::new(move || draining.is_over())
    }

    /// Serves `exports` from now on.
    pub fn reconfigure(&self, exports: Vec<SubsystemExport>) {
        self.catalog.reconfigure(exports, Waker::noop().clone());
    }

    /// Gives a worker one turn.
    pub fn turn(&mut self, worker: usize) {
        self.workers[worker].0.turn();
        while self.catalog.verifier.work(&self.catalog.mailboxes) {}
    }
}
