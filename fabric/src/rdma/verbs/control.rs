//! The way from a reactor to its control thread, and back.
//!
//! Every call but posting and polling can block: on a card it is a command to the firmware. So the
//! reactor has them made, in order, by a thread that exists only while there are some to make.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::time::Duration;

use super::adapter::AdapterEvent;
use super::cm::EventChannel;
use super::device::{OpenDevice, PoolMap};
use super::manager::{Connection, Manager};
use super::resources::Resources;
use crate::{BlockingPool, ConnectionError, Role};

/// What has come of the control thread's work. A `usize` is the reactor's index of a queue pair.
pub(super) enum Outcome {
    /// The reactor must watch this, and have its events read.
    Channel(Arc<EventChannel>),
    /// The pair exists. Once it has its receives, it can be started.
    Created(usize, Arc<Resources>),
    Established(usize),
    Failed(usize, ConnectionError),
    /// With whether the device has agreed to stop.
    Stopped(usize, bool),
    /// What is left of the connection must go back to [`Manager::finish`].
    Destroyed(usize, Option<Box<Connection>>),
    /// The device has no pair left. It must go back to be dropped.
    Unused(OpenDevice),
    /// So many chunks have been registered, and this is why no more were.
    Registered(usize, io::Result<()>),
    /// With the serial number of the reactor's device.
    Adapter(usize, AdapterEvent),
    /// Where panics unwind, the reactor's owner must hear of one. Teardown is still served.
    Panicked,
}

/// The outcomes that a reactor has yet to take.
pub(super) struct Outbox {
    outcomes: Mutex<VecDeque<Outcome>>,
    arrived: Condvar,
    waker: Waker,
}

impl Outbox {
    pub(super) fn push(&self, outcome: Outcome) {
        self.outcomes.lock().unwrap().push_back(outcome);
        self.arrived.notify_one();
        self.waker.wake_by_ref();
    }
}

#[derive(Clone)]
pub(super) struct Control {
    thread: BlockingPool,
    /// Only the jobs on `thread` lock it.
    manager: Arc<Mutex<Manager>>,
    outbox: Arc<Outbox>,
}

impl Control {
    /// `waker` is woken whenever there is an outcome.
    pub(super) fn new(role: Role, pool: PoolMap, waker: Waker) -> Self {
        let outbox =
            Arc::new(Outbox { outcomes: Mutex::default(), arrived: Condvar::new(), waker });
        let manager = Arc::new(Manager::new(role, pool, outbox.clone()).into());
        Self { thread: BlockingPool::new("rdma-control", 1), manager, outbox }
    }

    /// Runs `job` after the earlier ones. In a process that is out of threads, it runs it here.
    pub(super) fn run(&self, job: impl FnOnce(&mut Manager) + Send + 'static) {
        let (manager, outbox) = (self.manager.clone(), self.outbox.clone());
        let job = move || {
            let manager = &mut manager.lock().unwrap();
            if catch_unwind(AssertUnwindSafe(|| job(manager))).is_err() {
                outbox.push(Outcome::Panicked);
            }
        };
        self.thread.run(Box::new(job)).unwrap_or_else(|job| job());
    }

    pub(super) fn next_outcome(&self) -> Option<Outcome> {
        self.outbox.outcomes.lock().unwrap().pop_front()
    }

    /// Waits until there is an outcome. False if none has come within `limit`.
    pub(super) fn wait(&self, limit: Duration) -> bool {
        let outcomes = self.outbox.outcomes.lock().unwrap();
        let waited = self.outbox.arrived.wait_timeout_while(outcomes, limit, |it| it.is_empty());
        !waited.unwrap().0.is_empty()
    }

    /// Drops the manager, and the outcomes that were never taken, on the control thread.
    pub(super) fn close(self) {
        _ = self.thread.clone().run(Box::new(move || drop(self)));
    }
}
