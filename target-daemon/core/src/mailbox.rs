//! How other threads reach a worker.

use std::mem;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use farblock_fabric::io::ConnId;

use crate::gate::Drain;
use crate::verifier::Verdict;

/// Where a queue lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub worker: usize,
    pub owner: ConnId,
    /// Tells it from earlier queues that the worker kept under the same owner.
    pub serial: u64,
}

pub(crate) enum Mail {
    /// Close this queue.
    Evict(Place),
    Drain(Arc<Drain>),
    /// For the request of this queue that has brought an authentication message.
    Verdict(Place, Box<Verdict>),
    /// Finish what has begun, close every queue, and end.
    Stop,
}

struct Mailbox {
    /// `None` once its worker has ended, so that no drain waits for it.
    mail: Mutex<Option<Vec<Mail>>>,
    waker: OnceLock<Waker>,
}

pub(crate) struct Mailboxes(Box<[Mailbox]>);

impl Mailboxes {
    pub(crate) fn new(workers: usize) -> Self {
        let empty = |_| Mailbox { mail: Some(Vec::new()).into(), waker: OnceLock::new() };
        Self((0..workers).map(empty).collect())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// A worker has started.
    pub(crate) fn open(&self, worker: usize, waker: Waker) {
        self.0[worker].waker.get_or_init(|| waker);
    }

    pub(crate) fn send(&self, worker: usize, mail: Mail) {
        if let Some(all) = &mut *self.0[worker].mail.lock().unwrap() {
            all.push(mail);
        }
        self.wake(worker);
    }

    pub(crate) fn send_all(&self, mail: impl Fn() -> Mail) {
        (0..self.0.len()).for_each(|worker| self.send(worker, mail()));
    }

    pub(crate) fn take(&self, worker: usize) -> Vec<Mail> {
        self.0[worker].mail.lock().unwrap().as_mut().map(mem::take).unwrap_or_default()
    }

    pub(crate) fn close(&self, worker: usize) {
        self.0[worker].mail.lock().unwrap().take();
    }

    pub(crate) fn wake(&self, worker: usize) {
        self.0[worker].waker.get().into_iter().for_each(Waker::wake_by_ref);
    }

    pub(crate) fn wake_all(&self) {
        (0..self.0.len()).for_each(|worker| self.wake(worker));
    }
}
