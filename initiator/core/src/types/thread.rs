//! Starting threads, outliving their panics, and what one thread's connections share.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use farblock_fabric::ReadBuffer;

use super::error::Error;

/// Starts a detached thread.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(|error| {
        Error::System(format!(
            "cannot start a thread: {error}. Use fewer queues, or raise the limit on processes"
        ))
    })
}

/// The error for an answer that will never come, since its thread has ended.
pub fn thread_panicked() -> Error {
    Error::System(
        "Farblock has panicked, and closed the connection. Please report this as a bug".into(),
    )
}

/// Locks a mutex whose holders leave it consistent even if they panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The calling thread's buffer for reading sockets. It holds nothing between two polls.
pub(crate) fn read_buffer() -> Rc<RefCell<ReadBuffer>> {
    thread_local!(static BUFFER: Cell<Weak<RefCell<ReadBuffer>>> = Cell::default());

    // A thread that is ending has lost its buffer, and gets a new one each time.
    let buffer = BUFFER.try_with(|it| it.take().upgrade()).ok().flatten().unwrap_or_default();
    _ = BUFFER.try_with(|it| it.set(Rc::downgrade(&buffer)));
    buffer
}
