//! A call that is under way.

use std::mem;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use farblock_core::Error;
use farblock_core::bindings::{Transfer, contain};
use farblock_core::polled::Subsystem;
use futures_lite::FutureExt;
use futures_lite::future::Boxed;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::error::failed;
use crate::memory::Held;
use crate::notifier::Notifier;

/// How often a call that blocks lets Python run its signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Makes the result of a call, once the GIL is held.
type Answer = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

enum State {
    /// Dropping it waits until nothing touches the call's memory.
    Transfer(Transfer, Option<Py<PyAny>>),
    /// A call that changes nothing. Dropping it leaves it to end by itself.
    Future(Boxed<Result<Answer, Error>>),
    Ended(Result<Answer, Error>),
}

/// It starts at its first `wait` or `poll`.
#[pyclass(module = "farblock._native")]
pub struct Pending {
    /// It is dropped before `memory`. Python lets one thread in at a time, so it is never locked.
    state: Mutex<State>,
    memory: Vec<Held>,
    subsystem: Option<Subsystem>,
}

fn answer<T: for<'py> IntoPyObject<'py> + Send + 'static>(value: T) -> Answer {
    Box::new(|py| value.into_py_any(py))
}

impl Pending {
    /// A transfer on `memory`, whose result is `result`.
    pub fn transfer(
        subsystem: &Subsystem,
        (transfer, memory): (Transfer, Vec<Held>),
        result: Option<Py<PyAny>>,
    ) -> Self {
        let state = State::Transfer(transfer, result).into();
        Self { state, memory, subsystem: Some(subsystem.clone()) }
    }

    pub fn future<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        subsystem: Option<&Subsystem>,
        future: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Self {
        let state = State::Future(async { future.await.map(answer) }.boxed()).into();
        Self { state, memory: Vec::new(), subsystem: subsystem.cloned() }
    }

    fn state(&mut self) -> &mut State {
        self.state.get_mut().expect("it is never locked")
    }

    /// True once it has ended. It needs no GIL.
    fn advance(&mut self, waker: &Waker) -> bool {
        let (subsystem, context) = (self.subsystem.as_ref(), &mut Context::from_waker(waker));
        let state = self.state.get_mut().expect("it is never locked");
        if matches!(state, State::Ended(_)) {
            return true;
        }
        let mut poll = || match state {
            State::Transfer(transfer, result) => {
                transfer.poll(context).map_ok(|()| answer(result.take()))
            }
            State::Future(future) => future.poll(context),
            State::Ended(_) => unreachable!("it has just been checked"),
        };
        let polled = match subsystem {
            Some(subsystem) => {
                contain(subsystem, || Ok(poll())).unwrap_or_else(|it| Poll::Ready(Err(it)))
            }
            None => poll(),
        };
        polled.map(|outcome| *state = State::Ended(outcome)).is_ready()
    }

    /// Blocks until it has ended, or for `limit`. True if it has ended.
    fn block(&mut self, limit: Duration) -> bool {
        let (waker, deadline) =
            (Arc::new(Unpark(thread::current())).into(), Instant::now() + limit);
        while !self.advance(&waker) {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { return false };
            thread::park_timeout(left);
        }
        true
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[pymethods]
impl Pending {
    /// Blocks without the GIL, and gives the result. An exception from a signal handler cancels the
    /// call, and is raised once nothing touches the call's memory.
    fn wait(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        while !py.detach(|| self.block(SIGNAL_INTERVAL)) {
            if let Err(interruption) = py.check_signals() {
                self.abandon(py);
                return Err(interruption);
            }
        }
        self.memory.clear();
        match mem::replace(self.state(), State::Ended(Err(Error::Cancelled))) {
            State::Ended(Ok(answer)) => answer(py),
            State::Ended(Err(error)) => Err(failed(self.subsystem.as_ref(), &error)),
            _ => unreachable!("it has ended"),
        }
    }

    /// True once `wait` would not block. Until then, `notifier` gives `token` when to ask again.
    fn poll(&mut self, notifier: &Notifier, token: u64) -> bool {
        let has_ended = self.advance(&notifier.waker(token));
        if has_ended {
            self.memory.clear();
        }
        has_ended
    }

    /// Cancels it, and blocks until nothing touches its memory.
    fn abandon(&mut self, py: Python<'_>) {
        py.detach(|| *self.state() = State::Ended(Err(Error::Cancelled)));
        self.memory.clear();
    }

    /// Has it end soon.
    fn cancel(&mut self) {
        match self.state() {
            State::Transfer(transfer, _) => transfer.cancel(),
            state => *state = State::Ended(Err(Error::Cancelled)),
        }
    }
}
