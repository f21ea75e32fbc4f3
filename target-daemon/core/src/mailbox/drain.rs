//! Waiting until a change holds on every core.
//!
//! Whoever makes a change sends every worker a [`Drain`]. The worker takes up the change, and keeps
//! the drain until the disk operations that the change affects have completed. So when the last
//! copy of the drain is gone, nothing that the change forbids is still on its way to a drive.

use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};
use std::task::Waker;

use crate::host::HostId;

/// Which disk operations a [`Drain`] waits for.
pub(crate) enum Cause {
    /// The operations that change these bytes.
    Bytes(Range<u64>),
    /// The operations that are no longer allowed, those of revoked queues, and all those of the
    /// hosts in `aborted`, whose commands are aborted too.
    Access { aborted: Vec<HostId> },
}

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
