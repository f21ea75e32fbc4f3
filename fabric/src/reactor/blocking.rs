//! Work for which the ring has no entry. A thread does it, and the ring waits for that thread.

use std::io::{self, PipeReader};
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};
use std::thread;

use io_uring::{opcode, squeue, types};
use rustix::io::Errno;

pub(super) struct BlockingCall {
    /// The thread closes the other end once it has set the result.
    ended: PipeReader,
    result: Arc<OnceLock<Result<(), Errno>>>,
}

impl BlockingCall {
    /// Fails if the process has no descriptor or thread to spare.
    pub(super) fn start(
        work: impl FnOnce() -> Result<(), Errno> + Send + 'static,
    ) -> io::Result<Self> {
        let ((ended, running), result) = (io::pipe()?, Arc::<OnceLock<_>>::default());
        let shared = result.clone();
        thread::Builder::new().name("discard".into()).spawn(move || {
            shared.get_or_init(work);
            drop(running);
        })?;
        Ok(Self { ended, result })
    }

    /// An entry that completes when the work is over.
    pub(super) fn entry(&self) -> squeue::Entry {
        opcode::PollAdd::new(types::Fd(self.ended.as_raw_fd()), libc::POLLIN as u32).build()
    }

    /// `None` while it runs.
    pub(super) fn result(&self) -> Option<Result<(), Errno>> {
        self.result.get().copied()
    }
}
