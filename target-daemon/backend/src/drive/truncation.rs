//! Noticing that a file was truncated, even if it has its old size again, as after `cp` onto it.
//!
//! Linux drops a process's private copy of a file's page when the file is truncated below that
//! page. Writes and punched holes leave the copy alone. So a mark in a private copy of the last
//! page lasts exactly until a truncation. Only the kernel touches the page: where this process
//! would get SIGBUS, a system call gets EFAULT.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

/// Linux allows a process 65,530 mappings by default, and memory needs some of them.
const MAX_WATCHES: usize = 32_768;

static WATCHES: AtomicUsize = AtomicUsize::new(0);

/// A mark on the last page of a file. It keeps the file open, with its locks.
#[derive(Debug)]
pub struct TruncationWatch {
    address: usize,
    mark: [u8; 16],
}

impl TruncationWatch {
    /// Watches the first `bytes` of `file`. `mark` must be something that the file never holds.
    pub fn new(file: impl AsFd, bytes: u64, mark: [u8; 16]) -> io::Result<Self> {
        if WATCHES.load(Relaxed) >= MAX_WATCHES {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let page = page_size();
        let offset = bytes.saturating_sub(1) / page as u64 * page as u64;
        let (null, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap(null, page, access, MapFlags::PRIVATE, &file, offset)? };
        WATCHES.fetch_add(1, Relaxed);
        let watch = Self { address: start.expose_provenance(), mark };
        // SAFETY: this advice changes no contents. It only stops the kernel from reading ahead.
        unsafe { mm::madvise(start, page, Advice::Random)? };
        let local = libc::iovec { iov_base: mark.as_ptr().cast_mut().cast(), iov_len: mark.len() };
        // SAFETY: this reads `mark`, and writes to the mapping, which nothing refers to.
        if unsafe { libc::process_vm_writev(libc::getpid(), &local, 1, &watch.page(), 1, 0) } < 0 {
            return Err(io::Error::last_os_error());
        }
        // Direct I/O would otherwise have a cached page to get rid of.
        let length = NonZeroU64::new(page as u64);
        _ = rustix::fs::fadvise(&file, offset, length, rustix::fs::Advice::DontNeed);
        Ok(watch)
    }

    /// Whether the file has lost its last page at any time since this was made.
    pub fn is_truncated(&self) -> bool {
        let mut found = [0_u8; 16];
        let local = libc::iovec { iov_base: found.as_mut_ptr().cast(), iov_len: found.len() };
        // SAFETY: this reads the mapping, and writes to `found`, which has that length.
        match unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &self.page(), 1, 0) } {
            0.. => found != self.mark,
            _ => io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT),
        }
    }

    fn page(&self) -> libc::iovec {
        let iov_base = std::ptr::with_exposed_provenance_mut(self.address);
        libc::iovec { iov_base, iov_len: self.mark.len() }
    }
}

impl Drop for TruncationWatch {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing refers to it.
        _ = unsafe { mm::munmap(self.page().iov_base, page_size()) };
        WATCHES.fetch_sub(1, Relaxed);
    }
}
