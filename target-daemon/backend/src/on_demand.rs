//! A small file that is written seldom, and is open only during each write.
//!
//! Thousands of volumes each have a reservation store, and most never use it. So it takes no
//! descriptor, and need not exist before its first write. Each write runs on a thread of this
//! process, and so cannot outlive the lock on the folder that holds the file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use farblock_fabric::Ring;
use rustix::io::Errno;

use crate::backend::{Abilities, Backend};
use crate::channel::{Channel, CompletionPort, DiskResult};
use crate::in_flight::{InFlight, Step};
use crate::queued::{Action, Driver, QueuedChannel};

/// Storage that takes only writes, each of which is durable.
#[derive(Clone, derive_more::Debug)]
pub struct OnDemandFile {
    #[debug(skip)]
    open: Arc<dyn Fn() -> io::Result<File> + Send + Sync>,
    bytes: u64,
}

impl OnDemandFile {
    /// `open` gives the file for writing, with a size of `bytes`. It may block.
    pub fn new(bytes: u64, open: impl Fn() -> io::Result<File> + Send + Sync + 'static) -> Self {
        Self { open: Arc::new(open), bytes }
    }
}

impl Backend for OnDemandFile {
    fn abilities(&self) -> Abilities {
        Abilities { discards_to_zeroes: false, is_persistent: true, max_bytes: None }
    }

    fn open_channel(&self, port: CompletionPort) -> Box<dyn Channel> {
        Box::new(QueuedChannel::new(self.clone(), port))
    }

    fn bytes(&self) -> io::Result<u64> {
        Ok(self.bytes)
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }
}

impl Driver for OnDemandFile {
    const DISCARD: Step = Step::DiscardIoctl;

    fn action(&mut self, operation: &mut InFlight, _: &mut Ring) -> Action {
        let (Step::Write { .. }, Some(buffer)) = (operation.step, &operation.buffer) else {
            return Action::Blocking(Box::new(|| Err(Errno::OPNOTSUPP)));
        };
        let (open, offset, bytes) = (self.open.clone(), operation.offset, buffer.to_vec());
        let write = move || {
            let file = open()?;
            file.write_all_at(&bytes, offset).and_then(|()| file.sync_data())
        };
        let errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::IO);
        Action::Blocking(Box::new(move || write().map_err(errno)))
    }

    fn completed(&mut self, _: &mut InFlight, result: i32) -> Option<DiskResult> {
        Some(if result < 0 { Err(Errno::from_raw_os_error(-result)) } else { Ok(()) })
    }
}
