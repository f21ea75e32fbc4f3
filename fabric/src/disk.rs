//! What a namespace's blocks are kept on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::{MemoryDisk, calls};

/// The major number of loop devices.
const LOOP_MAJOR: u32 = 7;

/// How long a drive has to say what its discarded blocks read as.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(2);

/// Where a namespace's blocks are.
#[derive(Clone, Debug)]
pub enum Medium {
    /// A block device. The descriptor holds the exclusive claim.
    Device(Disk),
    /// A regular file. The descriptor holds the exclusive claim.
    File(Disk),
    /// This process's memory.
    Memory(MemoryDisk),
}

impl Medium {
    /// Whether every block that a discard frees is known to read as zeroes. Of block devices, Linux
    /// tells that only of those that pass NVMe's commands on to a drive, which this then asks.
    pub fn discards_to_zeroes(&self) -> bool {
        let Self::Device(disk) = self else { return true };
        if rustix::fs::fstat(disk).is_ok_and(|it| rustix::fs::major(it.st_rdev) == LOOP_MAJOR) {
            return true;
        }
        let (disk, (answer, answered)) = (disk.clone(), mpsc::channel());
        let ask = move || {
            let namespace = calls::namespace_id(disk.as_fd())
                .and_then(|nsid| calls::identify(disk.as_fd(), nsid));
            drop(disk);
            _ = answer.send(namespace.is_ok_and(|it| it.deallocation.reads_as() == 1));
        };
        thread::Builder::new().name("identify".into()).spawn(ask).is_ok()
            && answered.recv_timeout(IDENTIFY_TIMEOUT) == Ok(true)
    }
}

/// An open block device or file, which every worker shares.
#[derive(Clone, Debug)]
pub struct Disk {
    descriptor: Arc<OwnedFd>,
    pub(crate) passthrough: Option<Arc<Passthrough>>,
}

impl Disk {
    /// Reads and writes this NVMe block device through its character device.
    pub fn with_passthrough(self, passthrough: Passthrough) -> Self {
        Self { passthrough: Some(passthrough.into()), ..self }
    }
}

impl From<OwnedFd> for Disk {
    fn from(descriptor: OwnedFd) -> Self {
        Self { descriptor: descriptor.into(), passthrough: None }
    }
}

impl AsFd for Disk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// The character device of an NVMe namespace, such as `/dev/ng0n1`, and the drive's limits.
#[derive(Debug)]
pub struct Passthrough {
    pub(crate) descriptor: OwnedFd,
    pub(crate) nsid: u32,
    pub(crate) block_bytes: u32,
    /// The most that one command moves: whole blocks, and at least one.
    pub(crate) transfer_bytes: u32,
}

impl Passthrough {
    /// The namespace's ID on its drive.
    pub fn nsid(&self) -> u32 {
        self.nsid
    }
}
