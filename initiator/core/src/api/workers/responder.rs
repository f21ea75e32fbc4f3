//! How a job's outcome gets to the future that awaits it.
//!
//! Waking a task from another thread can cost a system call, and on a shared core two switches. So
//! a worker wakes a batch of tasks at once, and the first of them to run takes over waking the
//! rest, which on its own thread costs little. The worker goes on too, so none waits on another.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use farblock_fabric::fork::ProcessBound;

use crate::types::thread::{lock, thread_panicked};
use crate::types::{Error, Response, Result};

/// The tasks that one worker has answered and not yet woken.
#[derive(Default)]
pub(super) struct Wakeups(Mutex<VecDeque<Waker>>);

impl Wakeups {
    pub fn wake_all(&self) {
        let next = || lock(&self.0).pop_front();
        while let Some(waker) = next() {
            waker.wake();
        }
    }
}

#[derive(Default)]
struct Slot {
    outcome: Option<Result<Response>>,
    waker: Option<Waker>,
    /// The batch in which this task is the first to be woken.
    batch: Option<Arc<Wakeups>>,
}

/// The sending end of a future. Dropping it unused fails that future.
pub(crate) struct Responder(Option<Arc<Mutex<Slot>>>);

/// The future itself.
pub(crate) struct Receiver(ProcessBound<Arc<Mutex<Slot>>>);

impl Future for Receiver {
    type Output = Result<Response>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.0.is_inherited() {
            return Poll::Ready(Err(Error::Forked));
        }
        let mut slot = lock(&self.0);
        let Some(outcome) = slot.outcome.take() else {
            slot.waker = Some(context.waker().clone());
            return Poll::Pending;
        };
        let batch = slot.batch.take();
        drop(slot);
        batch.iter().for_each(|batch| batch.wake_all());
        Poll::Ready(outcome)
    }
}

impl Responder {
    pub fn new() -> (Self, Receiver) {
        let slot = Arc::<Mutex<Slot>>::default();
        (Self(Some(slot.clone())), Receiver(ProcessBound::new(slot)))
    }

    /// With `wakeups`, the caller must wake them all before it next waits.
    pub(super) fn send(&mut self, outcome: Result<Response>, wakeups: Option<&Arc<Wakeups>>) {
        let Some(shared) = self.0.take() else { return };
        let mut slot = lock(&shared);
        slot.outcome = Some(outcome);
        match (slot.waker.take(), wakeups) {
            (Some(waker), Some(wakeups)) => {
                let mut batch = lock(&wakeups.0);
                slot.batch = batch.is_empty().then(|| wakeups.clone());
                batch.push_back(waker);
            }
            (waker, _) => {
                drop(slot);
                waker.into_iter().for_each(Waker::wake);
            }
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.send(Err(thread_panicked()), None);
        }
    }
}
