//! Anonymous memory, straight from the kernel.

use std::ops::Range;
use std::ptr::NonNull;
use std::{fs, io};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

/// The largest huge page that is used. Large mappings are aligned to it.
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

fn huge_page_bytes() -> Option<usize> {
    let text = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
    text.ok()?.trim().parse().ok()
}

/// Whether huge pages are small enough to use. The first touch of one allocates
/// all of it, which is 512 MiB on Arm with 64 KiB pages.
/// Where the kernel doesn't name their size, it is known only for 4 KiB pages.
fn huge_pages_suit(huge_bytes: Option<usize>, page_bytes: usize) -> bool {
    huge_bytes.map_or(page_bytes == 4096, |bytes| bytes <= HUGE_PAGE_BYTES)
}

/// Page-aligned memory that reads as zeroes at first and costs nothing until it is touched.
#[derive(Debug)]
pub struct Mapping {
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
    pub fn new(bytes: usize) -> io::Result<Self> {
        Self::with_access(bytes, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// Addresses alone, which no memory will have while this lives.
    pub(crate) fn inaccessible(bytes: usize) -> io::Result<Self> {
        Self::with_access(bytes, ProtFlags::empty())
    }

    fn with_access(bytes: usize, access: ProtFlags) -> io::Result<Self> {
        let slack = if bytes >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 0 };
        let reserved_bytes = bytes.checked_add(slack).ok_or(io::ErrorKind::OutOfMemory)?;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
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
    pub fn use_huge_pages(&self, wanted: bool) {
        self.advise_huge_pages(self.bytes, wanted);
    }

    /// The same for the first huge page alone.
    pub(crate) fn start_with_huge_page(&self, wanted: bool) {
        self.advise_huge_pages(self.bytes.min(HUGE_PAGE_BYTES), wanted);
    }

    fn advise_huge_pages(&self, bytes: usize, wanted: bool) {
        let wanted = wanted && huge_pages_suit(huge_page_bytes(), page_size());
        let advice = if wanted { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        // SAFETY: this advice changes no contents. A kernel without huge pages refuses it.
        _ = unsafe { mm::madvise(self.start.as_ptr().cast(), bytes, advice) };
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The start of `range`, which must lie inside the mapping.
    #[inline]
    pub fn pointer(&self, range: Range<usize>) -> NonNull<u8> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        // SAFETY: just checked to be inside the mapping.
        unsafe { self.start.add(range.start) }
    }

    /// Gives `range` back to the kernel. It must be whole pages, or more would be lost.
    ///
    /// # Safety
    /// They become zeroes, so no reference into them may exist.
    pub unsafe fn release(&self, range: Range<usize>) {
        assert!([range.start, range.end].iter().all(|it| it.is_multiple_of(page_size())));
        let start = self.pointer(range.clone()).as_ptr().cast();
        // SAFETY: the range is ours, and the caller vouches that it is unused.
        _ = unsafe { mm::madvise(start, range.len(), Advice::LinuxDontNeed) };
    }
}

#[cfg(asan)]
unsafe extern "C" {
    fn __asan_poison_memory_region(start: *const u8, bytes: usize);
    fn __asan_unpoison_memory_region(start: *const u8, bytes: usize);
}

/// AddressSanitizer knows nothing of how a mapping is parcelled out, and sees only what this
/// process's own instructions do. Zeroes in unused pages show what the kernel or a device does.
#[cfg(asan)]
impl Mapping {
    /// Lets what is mapped here next start clean. It touches a byte for every eight, so it is not
    /// for a memory disk's vast address space.
    pub(crate) fn forget_poison(&self) {
        // SAFETY: the range is ours.
        unsafe { __asan_unpoison_memory_region(self.start.as_ptr(), self.bytes) }
    }

    /// # Safety
    /// `range` becomes zeroes, so no reference into it may exist.
    pub(crate) unsafe fn poison(&self, range: Range<usize>) {
        let start = self.pointer(range.clone());
        // SAFETY: the range is ours, and the caller vouches that it is unused.
        unsafe {
            start.write_bytes(0, range.len());
            __asan_poison_memory_region(start.as_ptr(), range.len());
        }
    }

    /// # Safety
    /// No reference into `range` may exist.
    pub(crate) unsafe fn unpoison(&self, range: Range<usize>) {
        let memory = NonNull::slice_from_raw_parts(self.pointer(range.clone()), range.len());
        // SAFETY: the range is ours, and the caller vouches that it is unused.
        let memory = unsafe {
            __asan_unpoison_memory_region(memory.as_ptr().cast(), range.len());
            memory.as_ref()
        };
        if memory.chunks(4096).any(|page| *page != [0; 4096][..page.len()]) {
            eprintln!("the kernel or a device has written to a free buffer at {memory:p}");
            std::process::abort();
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and whoever uses it keeps `self` alive.
        _ = unsafe { mm::munmap(self.reserved.as_ptr().cast(), self.reserved_bytes) };
    }
}

#[test]
fn huge_pages_far_larger_than_a_chunk_are_refused() {
    // x86-64, and Power with the radix MMU.
    assert!(huge_pages_suit(Some(2 << 20), 4 << 10) && huge_pages_suit(Some(2 << 20), 64 << 10));
    // Power with the hash MMU, and Arm.
    assert!(!huge_pages_suit(Some(16 << 20), 64 << 10));
    assert!(!huge_pages_suit(Some(512 << 20), 64 << 10));
    assert!(huge_pages_suit(None, 4 << 10) && !huge_pages_suit(None, 64 << 10));
}
