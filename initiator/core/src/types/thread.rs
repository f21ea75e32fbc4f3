//! Starting threads, and outliving their panics.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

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
