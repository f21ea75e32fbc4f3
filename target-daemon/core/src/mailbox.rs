//! How other threads reach a worker. Any thread may send, and only the worker receives.

use std::mem;
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;

use farblock_nvme::auth::{ControllerExchange, Failure, Progress};

use crate::ids::{HostId, QueueHandle};

pub(crate) enum Message {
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

/// Which disk operations a [`Drain`] waits for.
pub(crate) enum Cause {
    /// The operations that change these bytes.
    Bytes(Range<u64>),
    /// The operations that are no longer allowed, those of revoked queues, and all those of the
    /// hosts in `aborted`, whose commands are aborted too.
    Access { aborted: Vec<HostId> },
}

/// Tells when a change holds on every core.
///
/// Whoever makes a change sends every worker a drain. The worker takes up the change, and keeps the
/// drain until the disk operations that the change affects have completed. So when the last copy of
/// the drain is gone, nothing that the change forbids is still on its way to a drive.
pub(crate) struct Drain {
    /// The namespaces concerned, by their indices.
    pub namespaces: Vec<usize>,
    pub cause: Cause,
    waker: Waker,
}

impl Drain {
    /// `waker` is woken when the last copy of the drain is dropped.
    pub(crate) fn new(namespaces: Vec<usize>, cause: Cause, waker: Waker) -> (Arc<Self>, Draining) {
        let drain = Arc::new(Self { namespaces, cause, waker });
        let draining = Draining(Arc::downgrade(&drain));
        (drain, draining)
    }

    /// A drain that is sent to no worker. Its maker hands it to the operations to wait for.
    pub(crate) fn local() -> (Arc<Self>, Draining) {
        Self::new(Vec::new(), Cause::Bytes(0..0), Waker::noop().clone())
    }

    /// Whether the sender still waits for the drain.
    pub(crate) fn is_awaited(self: &Arc<Self>) -> bool {
        Arc::weak_count(self) > 0
    }
}

impl Drop for Drain {
    fn drop(&mut self) {
        self.waker.wake_by_ref();
    }
}

/// A drain as its sender sees it.
pub struct Draining(Weak<Drain>);

impl Draining {
    /// Whether the change holds on every worker, with nothing that it forbids still running.
    pub fn is_over(&self) -> bool {
        let is_over = self.0.strong_count() == 0;
        // What the workers did before they dropped the drain happens before the caller's next step.
        fence(Acquire);
        is_over
    }
}
