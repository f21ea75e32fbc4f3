//! A block device.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Ring;
use rustix::fs::{SeekFrom, major, seek};
use rustix::io::Errno;

use crate::backend::{Abilities, Backend};
use crate::channel::{Channel, CompletionPort};
use crate::drive::with_timeout;
use crate::in_flight::{InFlight, Step};
use crate::queued::{Action, Driver};
use crate::{buffered, ioctls};

const LOOP_MAJOR: u32 = 7;
/// How long a drive has to say what its discarded blocks read as.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub(crate) struct BlockDevice {
    pub file: Arc<File>,
    discards_to_zeroes: bool,
}

impl BlockDevice {
    pub(crate) fn new(file: File) -> Self {
        let file = Arc::new(file);
        Self { discards_to_zeroes: discards_to_zeroes(file.clone()), file }
    }
}

/// Linux does not say whether a discarded block reads as zeroes. A loop device punches holes, and
/// an NVMe drive says so in DLFEAT.
fn discards_to_zeroes(file: Arc<File>) -> bool {
    if file.metadata().is_ok_and(|metadata| major(metadata.rdev()) == LOOP_MAJOR) {
        return true;
    }
    let identify = move || ioctls::identify(file.as_fd(), ioctls::namespace_id(file.as_fd())?);
    let namespace = with_timeout(IDENTIFY_TIMEOUT, identify).and_then(Result::ok);
    namespace.is_some_and(|namespace| namespace.deallocation.reads_as() == 1)
}

impl Backend for BlockDevice {
    fn abilities(&self) -> Abilities {
        Abilities {
            discards_to_zeroes: self.discards_to_zeroes,
            is_persistent: true,
            max_bytes: None,
        }
    }

    fn open_channel(&self, port: CompletionPort) -> Box<dyn Channel> {
        buffered::channel_for(&self.file, self.clone(), port)
    }

    fn bytes(&self) -> io::Result<u64> {
        Ok(seek(&self.file, SeekFrom::End(0))?)
    }

    fn flush(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn descriptor(&self) -> Option<&Arc<File>> {
        Some(&self.file)
    }
}

impl Driver for BlockDevice {
    const DISCARD: Step = Step::DiscardCommand;

    #[inline(always)]
    fn action(&mut self, operation: &mut InFlight, ring: &mut Ring) -> Action {
        if operation.step != Step::DiscardIoctl {
            return Action::Entry(operation.entry(&self.file, ring));
        }
        let (file, offset, length) = (self.file.clone(), operation.offset, operation.length);
        Action::Blocking(Box::new(move || ioctls::discard(file.as_fd(), offset, length)))
    }

    #[inline]
    fn completed(&mut self, operation: &mut InFlight, result: i32) -> Option<Result<(), Errno>> {
        let result = operation.advance(result)?;
        // Linux gives ENOSPC for a write past a device's end, and a removed drive ends at 0.
        let is_gone = result == Err(Errno::NOSPC)
            && self.bytes().is_ok_and(|end| end < operation.offset + operation.length);
        Some(if is_gone { Err(Errno::NODEV) } else { result })
    }
}
