//! A file as words in memory, so that changing one takes no system call.

use std::fs::File;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::{io, slice};

use rustix::mm::{self, MapFlags, ProtFlags};

pub(super) struct Mapping {
    start: NonNull<AtomicU64>,
    words: usize,
}

// SAFETY: it gives out only atomics, and any thread may unmap it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps all of a file that no other user can write. It must have no holes, or a store could
    /// find the file system full.
    pub fn of(file: &File) -> io::Result<Self> {
        let (bytes, access) = (file.metadata()?.len() as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0)? };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, words: bytes / size_of::<AtomicU64>() })
    }
}

impl Deref for Mapping {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: they are aligned and mapped until the drop, and atomics may change at any time.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.words) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: no reference into it outlives `self`.
        _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.words * size_of::<AtomicU64>()) };
    }
}
