//! A target without threads, for the simulator. This module is not part of the library's API.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use farblock_fabric::io::{Incoming, Io};

use crate::catalog::Catalog;
use crate::export::SubsystemExport;
use crate::worker::Worker;

/// The real workers, each on an [`Io`] whose turns never wait.
pub struct Target<I: Io> {
    catalog: Arc<Catalog>,
    workers: Vec<(Worker<I>, Sender<Incoming<I>>)>,
}

impl<I: Io> Target<I> {
    /// One worker on each of `machines`.
    pub fn new(exports: Vec<SubsystemExport>, identity: [u8; 16], machines: Vec<I>) -> Self {
        let catalog = Arc::new(Catalog::new(exports, identity, machines.len()));
        let workers = machines.into_iter().enumerate().map(|(index, io)| {
            let (sender, incoming) = mpsc::channel();
            (Worker::new(io, index, catalog.clone(), incoming), sender)
        });
        Self { workers: workers.collect(), catalog }
    }

    /// Hands a new connection to a worker.
    pub fn deal(&self, worker: usize, incoming: Incoming<I>) {
        _ = self.workers[worker].1.send(incoming);
        self.catalog.mailboxes.wake(worker);
    }

    /// Gives a worker one turn.
    pub fn turn(&mut self, worker: usize) {
        self.workers[worker].0.turn();
    }
}
