//! What a namespace's blocks are kept on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::MemoryDisk;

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
