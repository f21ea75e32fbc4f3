//! A regular file.

use std::fs::File;
use std::io;
use std::sync::Arc;

use farblock_fabric::Ring;

use crate::backend::{Abilities, Backend};
use crate::buffered;
use crate::channel::{Channel, CompletionPort};
use crate::in_flight::{InFlight, Step};
use crate::queued::{Action, Driver};

#[derive(Clone, Debug)]
pub(crate) struct RegularFile(pub Arc<File>);

impl Backend for RegularFile {
    fn abilities(&self) -> Abilities {
        Abilities {
            discards_to_zeroes: true,
            is_persistent: true,
            max_bytes: Some(i64::MAX as u64),
        }
    }

    fn open_channel(&self, port: CompletionPort) -> Box<dyn Channel> {
        buffered::channel_for(&self.0, self.clone(), port)
    }

    fn bytes(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        self.0.set_len(bytes)?;
        self.0.sync_all()
    }

    fn flush(&self) -> io::Result<()> {
        self.0.sync_data()
    }

    fn descriptor(&self) -> Option<&Arc<File>> {
        Some(&self.0)
    }

    fn regular_file(&self) -> Option<&Arc<File>> {
        Some(&self.0)
    }
}

impl Driver for RegularFile {
    const DISCARD: Step = Step::PunchHole { must_zero: false };

    #[inline(always)]
    fn action(&mut self, operation: &mut InFlight, ring: &mut Ring) -> Action {
        Action::Entry(operation.entry(&self.0, ring))
    }
}
