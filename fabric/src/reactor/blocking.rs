//! Work for which the ring has no entry. A thread does it, and the ring waits for that thread.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::thread;

use io_uring::{opcode, squeue, types};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

/// The most calls of one reactor at once. Each takes a thread and a descriptor.
const MOST_CALLS: usize = 16;

/// Which of a reactor's operations may make calls.
#[derive(Default)]
pub(super) struct CallLimit {
    allowed: Vec<usize>,
    waiting: VecDeque<usize>,
}

impl CallLimit {
    /// Whether this operation may. If not, [`CallLimit::leave`] gives it once it may.
    pub(super) fn enter(&mut self, operation: usize) -> bool {
        if self.allowed.contains(&operation) {
            return true;
        }
        let has_room = self.allowed.len() < MOST_CALLS;
        if has_room {
            self.allowed.push(operation);
        } else {
            self.waiting.push_back(operation);
        }
        has_room
    }

    /// An operation is over. Gives the one that takes its place.
    #[inline]
    pub(super) fn leave(&mut self, operation: usize) -> Option<usize> {
        let position = self.allowed.iter().position(|&allowed| allowed == operation)?;
        self.allowed.swap_remove(position);
        self.waiting.pop_front().inspect(|&next| self.allowed.push(next))
    }
}

pub(super) struct BlockingCall(Arc<Outcome>);

struct Outcome {
    result: OnceLock<Result<(), Errno>>,
    /// Readable once the result is set.
    ended: OwnedFd,
}

impl BlockingCall {
    /// Fails if the process has no descriptor or thread to spare.
    pub(super) fn start(
        work: impl FnOnce() -> Result<(), Errno> + Send + 'static,
    ) -> io::Result<Self> {
        let ended = eventfd(0, EventfdFlags::CLOEXEC)?;
        let outcome = Arc::new(Outcome { result: OnceLock::new(), ended });
        let shared = outcome.clone();
        thread::Builder::new().name("discard".into()).spawn(move || {
            shared.result.get_or_init(work);
            _ = rustix::io::write(&shared.ended, &1u64.to_ne_bytes());
        })?;
        Ok(Self(outcome))
    }

    /// An entry that completes when the work is over.
    pub(super) fn entry(&self) -> squeue::Entry {
        opcode::PollAdd::new(types::Fd(self.0.ended.as_raw_fd()), libc::POLLIN as u32).build()
    }

    /// `None` while it runs.
    pub(super) fn result(&self) -> Option<Result<(), Errno>> {
        self.0.result.get().copied()
    }
}
