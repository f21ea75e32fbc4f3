//! Requests on memory that is only borrowed, for the blocking API and the bindings.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_lite::FutureExt;
use futures_lite::future::{Boxed, block_on};

use super::Namespace;
use super::workers::{Placement, Receiver, Recipient, Request, Responder};
use crate::types::{Error, Result};

/// How many of its requests run at once.
const WINDOW: usize = 256;

/// How long a target has to answer the commands of a cancelled transfer. Only closing its connection
/// gets the memory back from a target that does not.
const CANCEL_GRACE: Duration = Duration::from_secs(1);

/// A future that starts some requests in their order, and ends when all have, with the first error.
///
/// Once it has ended or has been dropped, nothing touches their memory. So dropping it cancels them,
/// and blocks until they are over.
pub struct Transfer {
    namespace: Namespace,
    id: u64,
    waiting: VecDeque<Request>,
    admission: Option<Boxed<Result<Placement>>>,
    running: VecDeque<Receiver>,
    outcome: Result<()>,
}

impl Transfer {
    /// It starts when it is first polled. If any request is invalid, none does.
    pub fn new(namespace: &Namespace, requests: Vec<Request>) -> Self {
        // A mount numbers its own requests from 1.
        static NEXT_ID: AtomicU64 = AtomicU64::new(1 << 63);
        let (namespace, id) = (namespace.clone(), NEXT_ID.fetch_add(1, Relaxed));
        let checked = match &requests[..] {
            [_] => Ok(()),
            several => several.iter().try_for_each(|request| namespace.check(request)),
        };
        let (waiting, running) = (requests.into(), VecDeque::new());
        let mut transfer =
            Self { namespace, id, waiting, admission: None, running, outcome: Ok(()) };
        checked.unwrap_or_else(|error| transfer.fail(error));
        transfer
    }

    /// Has it end soon, in [`Error::Cancelled`]. It must be polled again after this.
    pub fn cancel(&mut self) {
        if !self.running.is_empty() {
            self.namespace.workers.cancel(self.id, Some(CANCEL_GRACE));
        }
        self.fail(Error::Cancelled);
    }

    /// Blocks until it has ended.
    pub fn wait(self) -> Result<()> {
        block_on(self)
    }

    /// Starts no more requests, and keeps the first error.
    fn fail(&mut self, error: Error) {
        (self.waiting, self.admission) = (VecDeque::new(), None);
        self.outcome = self.outcome.clone().and(Err(error));
    }

    /// Starts as many requests as may run.
    fn start(&mut self, context: &mut Context<'_>) {
        while !self.waiting.is_empty() && self.running.len() < WINDOW {
            let admission = self.admission.get_or_insert_with(|| {
                let workers = self.namespace.workers.clone();
                async move { workers.admit().await }.boxed()
            });
            let Poll::Ready(admitted) = admission.poll(context) else { return };
            self.admission = None;
            let placement = match admitted {
                Ok(placement) => placement,
                Err(error) => return self.fail(error),
            };
            let (request, (responder, receiver)) = (self.waiting.pop_front(), Responder::new());
            let request = (request.expect("one is waiting"), Some(self.id));
            self.running.push_back(receiver);
            self.namespace.submit(request, placement, Recipient::Future(responder));
        }
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        loop {
            self.start(context);
            let Some(oldest) = self.running.front_mut() else {
                let is_over = self.waiting.is_empty();
                return if is_over { Poll::Ready(self.outcome.clone()) } else { Poll::Pending };
            };
            let outcome = ready!(oldest.poll(context));
            self.running.pop_front();
            outcome.map(drop).unwrap_or_else(|error| self.fail(error));
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if !self.running.is_empty() {
            self.cancel();
            _ = block_on(self);
        }
    }
}
