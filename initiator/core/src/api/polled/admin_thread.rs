//! The thread that runs a subsystem's admin task: one of its own, or one that many share.
//!
//! Each task has its own reactor either way, because an RDMA target can reach all of a reactor's
//! buffers, and a silent target keeps the buffers of its commands.

use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread::{self, ThreadId};

use farblock_fabric::{CHUNK_BYTES, Reactor, Timestamp};

use super::{Subsystem, reactor};
use crate::admin::{Executor, run_admin};
use crate::api::shared_thread::{Activity, PollSet, SharedThread};
use crate::fencing::Journal;
use crate::session::Session;
use crate::types::thread::spawn;
use crate::types::{Address, Nqn, Options, Result};

const NAME: &str = "farblock-admin";

/// An admin task on its way to its thread.
pub(super) struct NewTask {
    pub session: Arc<Session>,
    /// Takes the outcome of the first connection, and is dropped when the task has ended.
    pub report: SyncSender<Result<ThreadId>>,
}

impl NewTask {
    pub fn run_on_own_thread(self) -> Result<()> {
        spawn(NAME, || {
            if let Some(mut task) = self.build(reactor(Reactor::new, CHUNK_BYTES, CHUNK_BYTES)) {
                while task.contain(Task::poll) != Activity::Ended {}
            }
        })
    }

    fn build(self, reactor: Result<Reactor>) -> Option<Task> {
        let Self { session, report } = self;
        let reactor = reactor.map_err(|error| report.send(Err(error))).ok()?;
        let sender = report.clone();
        let connected = move |it: Result<()>| _ = sender.send(it.map(|()| thread::current().id()));
        let executor =
            run_admin(reactor.with_regions(session.regions.clone()), session.clone(), connected);
        Some(Task { executor, session, _report: report })
    }
}

struct Task {
    executor: Executor<'static, Reactor, ()>,
    session: Arc<Session>,
    /// It comes last, since whoever waits for the end expects the connections to be closed.
    _report: SyncSender<Result<ThreadId>>,
}

impl Task {
    /// Runs `step`. A panic there ends this task and no other.
    fn contain(&mut self, step: fn(&mut Self) -> Activity) -> Activity {
        let session = self.session.clone();
        session.contain(|| step(self)).unwrap_or_else(|_| {
            session.mailbox.close();
            Activity::Ended
        })
    }

    /// Polls once, and sleeps in the reactor if there is nothing to do.
    fn poll(&mut self) -> Activity {
        let journal = self.session.fencing.journal.iter();
        if self.executor.poll().is_some() {
            journal.for_each(Journal::retire);
            return Activity::Ended;
        }
        journal.for_each(Journal::renew);
        Activity::Busy
    }

    /// Polls once, and leaves the sleep to the caller.
    fn poll_without_waiting(&mut self) -> Activity {
        // An answer that came while the thread was elsewhere must not be taken for late.
        self.executor.receive();
        self.session.fencing.journal.iter().for_each(Journal::renew);
        self.executor.with_io(Reactor::defer_sleep);
        let activity = self.poll();
        let until = self.executor.with_io(Reactor::take_deferred_sleep);
        if until > Timestamp::now() { Activity::Asleep(until) } else { activity }
    }
}

/// One admin thread for any number of subsystems. It ends once this and they are gone.
pub struct AdminThread(pub(super) SharedThread<NewTask>);

impl AdminThread {
    /// Starts it, with no subsystem.
    pub fn start() -> Result<Self> {
        SharedThread::start(NAME, run).map(Self)
    }

    /// Connects to the subsystem that has exactly this NQN. Dropping the result does not wait for
    /// the target.
    pub fn connect(
        &self,
        addresses: &[Address],
        nqn: &Nqn,
        options: &Options,
    ) -> Result<Subsystem> {
        Subsystem::start(addresses, nqn, options, &[], Some(self))
    }
}

fn run(mut tasks: PollSet<Task, NewTask>) {
    while !tasks.is_finished() {
        tasks.wait();
        if let Some(new) = tasks.message() {
            let watched = reactor(Reactor::sharing_its_thread, CHUNK_BYTES, CHUNK_BYTES)
                .and_then(|it| tasks.watch_next(it.notifier()).map(|()| it.without_spinning()));
            if let Some(task) = new.build(watched) {
                tasks.insert(task);
            }
        }
        tasks.poll(Timestamp::now(), |task, _| task.contain(Task::poll_without_waiting));
    }
}
