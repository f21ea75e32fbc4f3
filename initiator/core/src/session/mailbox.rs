//! How other threads reach the admin thread.

use std::mem;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use crate::fencing::Lease;
use crate::types::{Address, Command, Error, Result};

pub(crate) enum ControlMessage {
    /// Every controller of this path is out of I/O queues.
    MoreQueues(usize),
    /// The target has said something that does not fit the snapshot.
    Rescan,
    /// The application wants every queue to authenticate again.
    Reauthenticate,
    /// The key files have been read again, and may have newer keys than some controllers use.
    UseNewKeys,
    /// These are the paths from now on. New ones go last.
    SetPaths(Vec<Address>),
    /// Another session or process has lost this controller.
    Fence(Arc<Lease>),
    /// An application's own admin command, and its data.
    RawCommand(Command, Vec<u8>, AdminCallback),
}

type AdminOutcome = Result<(u64, Vec<u8>)>;

/// Takes a raw admin command's result and data. If it is dropped unused, it gets [`Error::Closed`].
pub(crate) struct AdminCallback(Option<Box<dyn FnOnce(AdminOutcome) + Send>>);

impl AdminCallback {
    pub fn new(callback: impl FnOnce(AdminOutcome) + Send + 'static) -> Self {
        Self(Some(Box::new(callback)))
    }

    pub fn call(&mut self, outcome: AdminOutcome) {
        if let Some(callback) = self.0.take() {
            callback(outcome);
        }
    }
}

impl Drop for AdminCallback {
    fn drop(&mut self) {
        self.call(Err(Error::Closed));
    }
}

pub(crate) struct Mailbox {
    /// `None` once the admin thread has ended.
    messages: Mutex<Option<Vec<ControlMessage>>>,
    pub waker: OnceLock<Waker>,
}

impl Mailbox {
    pub(super) fn new() -> Self {
        Self { messages: Mutex::new(Some(Vec::new())), waker: OnceLock::new() }
    }

    pub(super) fn send(&self, message: ControlMessage) {
        let mut messages = self.messages.lock().unwrap();
        if let Some(messages) = &mut *messages {
            messages.push(message);
            return self.wake();
        }
        // Dropping a message can call the application, which must not find the mailbox locked.
        drop(messages);
        drop(message);
    }

    pub(super) fn wake(&self) {
        if let Some(waker) = self.waker.get() {
            waker.wake_by_ref();
        }
    }

    pub fn take(&self) -> Vec<ControlMessage> {
        self.messages.lock().unwrap().as_mut().map(mem::take).unwrap_or_default()
    }

    /// Drops the messages that are left, and all later ones.
    pub fn close(&self) {
        let left = self.messages.lock().unwrap().take();
        drop(left);
    }
}
