//! What a namespace's blocks are kept on.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::kernel::NVME_IOCTL_ID;
use crate::mapping::Mapping;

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
    /// Asks the device which namespace it is. Its blocks are the drive's own, not the export's.
    pub fn new(descriptor: OwnedFd, block_bytes: u32, transfer_bytes: u32) -> io::Result<Self> {
        // SAFETY: this request takes no argument, and answers with its return value.
        let nsid = unsafe { libc::ioctl(descriptor.as_raw_fd(), NVME_IOCTL_ID as _, 0) };
        let nsid = u32::try_from(nsid).map_err(|_| io::Error::last_os_error())?;
        let block_bytes = block_bytes.max(512);
        let transfer_bytes = (transfer_bytes / block_bytes).max(1) * block_bytes;
        Ok(Self { descriptor, nsid, block_bytes, transfer_bytes })
    }

    /// The namespace's ID on its drive.
    pub fn nsid(&self) -> u32 {
        self.nsid
    }
}

/// Memory that every worker reads and writes as it would a disk.
///
/// As on a disk, overlapping accesses that run at the same time leave or see some mix of the bytes
/// involved. No reference into the memory is ever made, so the compiler assumes nothing about it.
#[derive(Clone, Debug)]
pub struct MemoryDisk(Arc<Mapping>);

impl MemoryDisk {
    /// `bytes` zeroes. Memory is taken from the kernel as it is written.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let mapping = Mapping::new(bytes)?;
        mapping.use_huge_pages(false);
        Ok(Self(mapping.into()))
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Copies out from `offset`. Panics past the end.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let from = self.pointer(offset..offset + into.len());
        // SAFETY: the range was checked, and no slice can point into the mapping.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), into.as_mut_ptr(), into.len()) }
    }

    /// Copies in at `offset`. Panics past the end.
    pub fn write(&self, offset: usize, from: &[u8]) {
        let into = self.pointer(offset..offset + from.len());
        // SAFETY: the range was checked, and no slice can point into the mapping.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), into.as_ptr(), from.len()) }
    }

    /// Sets `range` to zeroes. Panics past the end.
    pub fn zero(&self, range: Range<usize>) {
        // SAFETY: the range is checked, and no slice can point into the mapping.
        unsafe { self.pointer(range.clone()).write_bytes(0, range.len()) }
    }

    /// The same, and gives the memory of its whole pages back to the kernel.
    pub fn release(&self, range: Range<usize>) {
        let page = rustix::param::page_size();
        let start = range.start.next_multiple_of(page).min(range.end);
        let end = (range.end / page * page).max(start);
        self.zero(range.start..start);
        self.zero(end..range.end);
        // SAFETY: no reference into this memory is ever made.
        unsafe { self.0.release(start..end) }
    }

    pub(crate) fn pointer(&self, range: Range<usize>) -> NonNull<u8> {
        self.0.pointer(range)
    }
}
