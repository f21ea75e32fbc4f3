//! How other threads reach a worker. Any thread may send, and only the worker receives.

pub(crate) mod drain;

use std::mem;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use farblock_nvme::auth::{ControllerExchange, Failure, Progress};

use self::drain::{Cause, Drain, Draining};
use crate::handles::QueueHandle;

pub(crate) enum Message {
    /// Close this queue.
    Evict(QueueHandle),
    Drain(Arc<Drain>),
    /// The outcome of this queue's Authentication Send.
    AuthResult(QueueHandle, Box<AuthResult>),
    /// Finish the commands that have begun, close every queue, and exit.
    Stop,
}

/// What an authentication thread has made of a host's message.
pub(crate) struct AuthResult {
    pub tag: u16,
    pub exchange: ControllerExchange,
    pub outcome: Result<Progress, Failure>,
}

struct Mailbox {
    /// `None` once the worker has exited, so that no drain waits for it.
    messages: Mutex<Option<Vec<Message>>>,
    waker: OnceLock<Waker>,
}

pub(crate) struct Mailboxes(Box<[Mailbox]>);

impl Mailboxes {
    pub(crate) fn new(workers: usize) -> Self {
        let empty = |_| Mailbox { messages: Some(Vec::new()).into(), waker: OnceLock::new() };
        Self((0..workers).map(empty).collect())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Registers the waker of a worker that has started.
    pub(crate) fn open(&self, worker: usize, waker: Waker) {
        self.0[worker].waker.get_or_init(|| waker);
    }

    pub(crate) fn send(&self, worker: usize, message: Message) {
        if let Some(all) = &mut *self.0[worker].messages.lock().unwrap() {
            all.push(message);
        }
        self.wake(worker);
    }

    pub(crate) fn send_all(&self, message: impl Fn() -> Message) {
        (0..self.0.len()).for_each(|worker| self.send(worker, message()));
    }

    /// Sends a drain to every worker. `waker` is woken when it is over.
    pub(crate) fn drain(&self, namespaces: Vec<usize>, cause: Cause, waker: Waker) -> Draining {
        let (drain, draining) = Drain::new(namespaces, cause, waker);
        self.send_all(|| Message::Drain(drain.clone()));
        draining
    }

    pub(crate) fn take(&self, worker: usize) -> Vec<Message> {
        self.0[worker].messages.lock().unwrap().as_mut().map(mem::take).unwrap_or_default()
    }

    pub(crate) fn close(&self, worker: usize) {
        self.0[worker].messages.lock().unwrap().take();
    }

    pub(crate) fn wake(&self, worker: usize) {
        self.0[worker].waker.get().into_iter().for_each(Waker::wake_by_ref);
    }

    pub(crate) fn wake_all(&self) {
        (0..self.0.len()).for_each(|worker| self.wake(worker));
    }
}
