//! Anonymous memory, straight from the kernel, and a disk that is made of it.

mod stripes;

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock};
use std::{fs, io};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

use self::stripes::{RUN_BYTES, Stripe, UNIT_BYTES, cut};

/// The largest huge page that is used. Large mappings are aligned to it.
const HUGE_PAGE_BYTES: usize = 2 << 20;

static HUGE_PAGES_SUIT: LazyLock<bool> = LazyLock::new(|| {
    let size = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
    huge_pages_suit(size.ok().and_then(|text| text.trim().parse().ok()), page_size())
});

/// The first touch of a huge page takes all of it, which is 512 MiB on Arm with 64 KiB pages.
/// Where the kernel doesn't name their size, it is known only for 4 KiB pages.
fn huge_pages_suit(huge_bytes: Option<usize>, page_bytes: usize) -> bool {
    huge_bytes.map_or(page_bytes == 4096, |bytes| bytes <= HUGE_PAGE_BYTES)
}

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
        let wanted = wanted && *HUGE_PAGES_SUIT;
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

    /// Gives `range` back to the kernel. It must be whole pages, or more would be lost.
    ///
    /// # Safety
    /// They become zeroes, so no reference into them may exist.
    pub(crate) unsafe fn release(&self, range: Range<usize>) {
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

type Copier = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
type Filler = unsafe extern "C" fn(*mut c_void, c_int, usize) -> *mut c_void;

/// The C library's copy and fill, hidden from the compiler. It takes for granted that no other
/// thread touches what its own are given, but of an unknown function it can assume nothing.
fn opaque_functions() -> (Copier, Filler) {
    static FUNCTIONS: (Copier, Filler) = (libc::memcpy, libc::memset);
    // SAFETY: this reads a static that never changes.
    unsafe { (&raw const FUNCTIONS).read_volatile() }
}

/// Memory that every worker reads and writes as it would a disk.
///
/// As on a disk, overlapping accesses that run at the same time leave or see some mix of their
/// blocks, each of which is whole. Rust code never touches the memory, so the compiler assumes nothing about it.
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
        let (copy, _) = opaque_functions();
        for unit in cut(offset..offset + into.len(), UNIT_BYTES) {
            let (from, into) = (self.0.pointer(unit.clone()), &mut into[unit.start - offset..]);
            self.stripe(unit.start).read(|| {
                // SAFETY: the unit lies within both, and no slice can point into the mapping.
                unsafe { copy(into.as_mut_ptr().cast(), from.as_ptr().cast(), unit.len()) };
            });
        }
    }

    /// Copies in at `offset`. Panics past the end.
    pub fn write(&self, offset: usize, from: &[u8]) {
        let (copy, _) = opaque_functions();
        for unit in cut(offset..offset + from.len(), UNIT_BYTES) {
            let (into, from) = (self.0.pointer(unit.clone()), &from[unit.start - offset..]);
            let _writing = self.stripe(unit.start).write();
            // SAFETY: the unit lies within both, and no slice can point into the mapping.
            unsafe { copy(into.as_ptr().cast(), from.as_ptr().cast(), unit.len()) };
        }
    }

    /// Sets `range` to zeroes. Panics past the end.
    pub fn zero(&self, range: Range<usize>) {
        let (_, fill) = opaque_functions();
        for unit in cut(range, UNIT_BYTES) {
            let start = self.0.pointer(unit.clone());
            let _writing = self.stripe(unit.start).write();
            // SAFETY: the range was checked, and no slice can point into the mapping.
            unsafe { fill(start.as_ptr().cast(), 0, unit.len()) };
        }
    }

    /// The same, and gives the memory of its whole pages back to the kernel.
    pub fn release(&self, range: Range<usize>) {
        assert!(range.end <= self.size());
        let start = range.start.next_multiple_of(page_size()).min(range.end);
        let end = (range.end - range.end % page_size()).max(start);
        self.zero(range.start..start);
        self.zero(end..range.end);
        for run in cut(start..end, RUN_BYTES).filter(|run| !run.is_empty()) {
            let units = cut(run.clone(), UNIT_BYTES);
            let _writing = Vec::from_iter(units.map(|unit| self.stripe(unit.start).write()));
            // SAFETY: no reference into this memory is ever made.
            unsafe { self.0.release(run) }
        }
    }

    fn stripe(&self, offset: usize) -> &'static Stripe {
        Stripe::of(self.0.start.addr().get(), offset)
    }
}

#[test]
fn a_block_is_whole_whatever_writes_zeroes_and_releases_it_meanwhile() {
    use std::time::{Duration, Instant};

    const BLOCK: usize = 64 << 10;
    let (disk, end) =
        (&MemoryDisk::new(2 * BLOCK).unwrap(), Instant::now() + Duration::from_secs(1));
    let changes: [&(dyn Fn() + Sync); 4] = [
        &|| disk.write(BLOCK, &[1; BLOCK]),
        &|| disk.write(0, &[2; 2 * BLOCK]),
        &|| disk.zero(BLOCK..2 * BLOCK),
        &|| disk.release(0..2 * BLOCK),
    ];
    std::thread::scope(|scope| {
        for change in changes {
            scope.spawn(move || {
                let mut block = vec![0; BLOCK];
                while Instant::now() < end {
                    change();
                    disk.read(BLOCK, &mut block);
                    assert!(block[1..] == block[..BLOCK - 1], "a block is torn");
                }
            });
        }
    });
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
