//! Anonymous memory, straight from the kernel.

use std::io;
use std::ops::Range;
use std::ptr::NonNull;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// The size of a transparent huge page on most machines. Large mappings are aligned to it.
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Page-aligned memory that reads as zeroes at first and costs nothing until it is touched.
#[derive(Debug)]
pub(crate) struct Mapping {
    reserved: NonNull<u8>,
    reserved_bytes: usize,
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: a mapping hands out only raw pointers, and any thread may unmap it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn new(bytes: usize) -> io::Result<Self> {
        let slack = if bytes >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 0 };
        let reserved_bytes = bytes.checked_add(slack).ok_or(io::ErrorKind::OutOfMemory)?;
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let reserved =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), reserved_bytes, access, flags)? };
        let reserved = NonNull::new(reserved.cast::<u8>()).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the offset is less than the slack that was mapped for it.
        let start = unsafe { reserved.add(reserved.align_offset(slack.max(1))) };
        Ok(Self { reserved, reserved_bytes, start, bytes })
    }

    /// Asks for huge pages, or for none. The first touch of one clears all of it, which suits only
    /// memory that is soon used whole.
    pub(crate) fn use_huge_pages(&self, wanted: bool) {
        let advice = if wanted { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        // SAFETY: this advice changes no contents. A kernel without huge pages refuses it.
        _ = unsafe { mm::madvise(self.start.as_ptr().cast(), self.bytes, advice) };
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes
    }

    /// The start of `range`, which must lie inside the mapping.
    pub(crate) fn pointer(&self, range: Range<usize>) -> NonNull<u8> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        // SAFETY: just checked to be inside the mapping.
        unsafe { self.start.add(range.start) }
    }

    /// Gives the pages of `range` back to the kernel.
    ///
    /// # Safety
    /// They become zeroes, so no reference into them may exist.
    pub(crate) unsafe fn release(&self, range: Range<usize>) {
        let start = self.pointer(range.clone()).as_ptr().cast();
        // SAFETY: the range is ours, and the caller vouches that it is unused.
        _ = unsafe { mm::madvise(start, range.len(), Advice::LinuxDontNeed) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and whoever uses it keeps `self` alive.
        _ = unsafe { mm::munmap(self.reserved.as_ptr().cast(), self.reserved_bytes) };
    }
}
