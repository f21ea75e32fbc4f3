//! A small store that is written seldom, with blocking calls.
//!
//! Thousands of volumes each have a reservation store, and most never use it. So it takes no
//! descriptor, and need not exist before its first write. Each write runs on a thread of this
//! process, and so cannot outlive the lock on the folder that holds a store's file.

use std::io;
use std::sync::Arc;

use farblock_fabric::Ring;
use rustix::io::Errno;

use crate::backend::{Abilities, Backend};
use crate::channel::{Channel, CompletionPort, DiskResult};
use crate::in_flight::{InFlight, Step};
use crate::queued::{Action, Driver, QueuedChannel};

/// Storage that takes only writes, each of which is durable.
#[derive(Clone, derive_more::Debug)]
pub struct OnDemandStore {
    #[debug(skip)]
    write: Arc<DurableWrite>,
    bytes: u64,
}

type DurableWrite = dyn Fn(&[u8], u64) -> io::Result<()> + Send + Sync;

impl OnDemandStore {
    /// `write` puts bytes at an offset below `bytes`, durably. It may block.
    pub fn new(
        bytes: u64,
        write: impl Fn(&[u8], u64) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { write: Arc::new(write), bytes }
    }
}

impl Backend for OnDemandStore {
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

impl Driver for OnDemandStore {
    const DISCARD: Step = Step::DiscardIoctl;

    fn action(&mut self, operation: &mut InFlight, _: &mut Ring) -> Action {
        let (Step::Write { .. }, Some(buffer)) = (operation.step, &operation.buffer) else {
            return Action::Blocking(Box::new(|| Err(Errno::OPNOTSUPP)));
        };
        let (write, offset, bytes) = (self.write.clone(), operation.offset, buffer.to_vec());
        let errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::IO);
        Action::Blocking(Box::new(move || write(&bytes, offset).map_err(errno)))
    }

    fn completed(&mut self, _: &mut InFlight, result: i32) -> Option<DiskResult> {
        Some(if result < 0 { Err(Errno::from_raw_os_error(-result)) } else { Ok(()) })
    }
}
