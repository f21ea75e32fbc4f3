//! How other threads reach a worker.

use std::mem;
use std::sync::{Mutex, OnceLock};
use std::task::Waker;

use farblock_fabric::io::Owner;

/// Where a queue lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub worker: usize,
    pub owner: Owner,
    /// Tells it from earlier queues that the worker kept under the same owner.
    pub serial: u64,
}

pub(crate) enum Mail {
    /// Close this queue.
    Evict(Place),
    /// Finish what has begun, close every queue, and end.
    Stop,
}

#[derive(Default)]
struct Mailbox {
    mail: Mutex<Vec<Mail>>,
    waker: OnceLock<Waker>,
}

pub(crate) struct Mailboxes(Box<[Mailbox]>);

impl Mailboxes {
    pub(crate) fn new(workers: usize) -> Self {
        Self((0..workers).map(|_| Mailbox::default()).collect())
    }

    /// A worker has started.
    pub(crate) fn open(&self, worker: usize, waker: Waker) {
        self.0[worker].waker.get_or_init(|| waker);
    }

    pub(crate) fn send(&self, worker: usize, mail: Mail) {
        self.0[worker].mail.lock().unwrap().push(mail);
        self.wake(worker);
    }

    pub(crate) fn take(&self, worker: usize) -> Vec<Mail> {
        mem::take(&mut self.0[worker].mail.lock().unwrap())
    }

    pub(crate) fn wake(&self, worker: usize) {
        self.0[worker].waker.get().into_iter().for_each(Waker::wake_by_ref);
    }

    pub(crate) fn wake_all(&self) {
        (0..self.0.len()).for_each(|worker| self.wake(worker));
    }
}
