//! A deadline for a system call that a dead drive can block for ever.

use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

/// Does `work` on a new thread. `None` if it has not finished in time.
///
/// A drive that `work` owns stays locked until it has finished, so none of its writes lands under
/// the drive's next owner.
pub fn with_timeout<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Option<io::Result<T>> {
    let (done, outcome) = mpsc::channel();
    match thread::Builder::new().name("drive".into()).spawn(move || _ = done.send(work())) {
        Ok(_) => outcome.recv_timeout(timeout).ok(),
        Err(error) => Some(Err(error)),
    }
}
