//! A file or device that is not open with O_DIRECT, and so goes through the page cache.
//!
//! The kernel reports a failed write-back once to each open file, in whichever sync comes first,
//! and then forgets the data. So each channel syncs through an open file of its own, one sync at a
//! time, and fails every sync after a failed one. That file must be open before the failure, which
//! is why workers open their channels at once and not at the first I/O.

use std::fs::File;
use std::mem;
use std::os::fd::AsRawFd;

use farblock_fabric::Ring;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;

use crate::channel::{Channel, CompletionPort};
use crate::in_flight::{InFlight, Step};
use crate::queued::{Action, Driver, QueuedChannel};

/// A channel on `driver`, with the care that the page cache needs if `file` uses it.
pub(crate) fn channel_for(
    file: &File,
    driver: impl Driver + 'static,
    port: CompletionPort,
) -> Box<dyn Channel> {
    if fcntl_getfl(file).is_ok_and(|flags| flags.contains(OFlags::DIRECT)) {
        return Box::new(QueuedChannel::new(driver, port));
    }
    let own_file = File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok();
    Box::new(QueuedChannel::new(Buffered { inner: driver, own_file, sync_error: None }, port))
}

struct Buffered<D> {
    inner: D,
    /// `None` if the file cannot be opened again, as without /proc.
    own_file: Option<File>,
    sync_error: Option<Errno>,
}

impl<D: Driver> Driver for Buffered<D> {
    const DISCARD: Step = D::DISCARD;
    const MAX_SLOW_STEPS: usize = 1;

    fn action(&mut self, operation: &mut InFlight, ring: &mut Ring) -> Action {
        match (operation.step, &self.own_file) {
            (Step::Sync, Some(own_file)) => Action::Entry(operation.entry(own_file, ring)),
            // RWF_DSYNC would sync through the shared file, so a sync of our own follows instead.
            (Step::Write { durable: true }, _) => {
                let step = mem::replace(&mut operation.step, Step::Write { durable: false });
                let action = self.inner.action(operation, ring);
                operation.step = step;
                action
            }
            _ => self.inner.action(operation, ring),
        }
    }

    fn completed(&mut self, operation: &mut InFlight, result: i32) -> Option<Result<(), Errno>> {
        match (self.inner.completed(operation, result)?, operation.step) {
            (Ok(()), Step::Write { durable: true }) => {
                operation.step = Step::Sync;
                None
            }
            (result, Step::Sync) => {
                self.sync_error = self.sync_error.or(result.err());
                Some(self.sync_error.map_or(Ok(()), Err))
            }
            (result, _) => Some(result),
        }
    }
}
