//! What a namespace's blocks are kept on.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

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
pub struct Disk(Arc<OwnedFd>);

impl From<OwnedFd> for Disk {
    fn from(descriptor: OwnedFd) -> Self {
        Self(Arc::new(descriptor))
    }
}

impl AsFd for Disk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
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
        Ok(Self(Mapping::new(bytes)?.with_huge_pages(false).into()))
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

    pub(crate) fn pointer(&self, range: Range<usize>) -> NonNull<u8> {
        self.0.pointer(range)
    }
}
