//! Memory that several threads read and write in whole blocks.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use farblock_fabric::Mapping;
use rustix::param::page_size;

use super::stripes::{RUN_BYTES, Stripe, UNIT_BYTES, cut};

type Copier = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
type Filler = unsafe extern "C" fn(*mut c_void, c_int, usize) -> *mut c_void;

/// The C library's memcpy and memset, hidden from the compiler. It assumes that no other thread
/// touches the memory of its built-in ones, but can assume nothing of an unknown function.
fn opaque_functions() -> (Copier, Filler) {
    static FUNCTIONS: (Copier, Filler) = (libc::memcpy, libc::memset);
    // SAFETY: this reads a static that never changes.
    unsafe { (&raw const FUNCTIONS).read_volatile() }
}

/// Memory that every worker reads and writes as it would a disk.
///
/// As on a disk, overlapping accesses that run at the same time leave or see some mix of their
/// blocks, each of which is whole. Rust code never touches the memory, so the compiler assumes
/// nothing about it.
#[derive(Clone, Debug)]
pub struct MemoryDisk {
    mapping: Arc<Mapping>,
    size: Arc<AtomicUsize>,
}

impl MemoryDisk {
    /// `bytes` zeroes. Memory is taken from the kernel as it is written.
    pub fn new(bytes: usize) -> io::Result<Self> {
        Self::with_capacity(bytes, bytes)
    }

    /// The same, with address space to grow to `capacity`.
    pub fn with_capacity(bytes: usize, capacity: usize) -> io::Result<Self> {
        let mapping = Mapping::new(capacity.max(bytes))?;
        mapping.use_huge_pages(false);
        Ok(Self { mapping: mapping.into(), size: Arc::new(bytes.into()) })
    }

    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    pub(super) fn capacity(&self) -> usize {
        self.mapping.bytes()
    }

    pub(super) fn set_size(&self, bytes: usize) -> io::Result<()> {
        if bytes > self.capacity() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let before = self.size.swap(bytes, Relaxed);
        if bytes < before {
            self.release(bytes..before);
        }
        Ok(())
    }

    /// Copies out from `offset`. Panics past the end.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let (copy, _) = opaque_functions();
        for unit in cut(offset..offset + into.len(), UNIT_BYTES) {
            let (from, into) =
                (self.mapping.pointer(unit.clone()), &mut into[unit.start - offset..]);
            self.stripe(unit.start).read(|| {
                // SAFETY: the unit lies within both, and no slice can point into the mapping.
                unsafe { copy(into.as_mut_ptr().cast(), from.as_ptr().cast(), unit.len()) };
            });
        }
    }

    /// Copies in at `offset`. Panics past the end.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) {
        let (copy, _) = opaque_functions();
        for unit in cut(offset..offset + from.len(), UNIT_BYTES) {
            let (into, from) = (self.mapping.pointer(unit.clone()), &from[unit.start - offset..]);
            let _writing = self.stripe(unit.start).write();
            // SAFETY: the unit lies within both, and no slice can point into the mapping.
            unsafe { copy(into.as_ptr().cast(), from.as_ptr().cast(), unit.len()) };
        }
    }

    /// Sets `range` to zeroes. Panics past the end.
    pub fn zero(&self, range: Range<usize>) {
        let (_, fill) = opaque_functions();
        for unit in cut(range, UNIT_BYTES) {
            let start = self.mapping.pointer(unit.clone());
            let _writing = self.stripe(unit.start).write();
            // SAFETY: the range was checked, and no slice can point into the mapping.
            unsafe { fill(start.as_ptr().cast(), 0, unit.len()) };
        }
    }

    /// The same, and gives the memory of its whole pages back to the kernel.
    pub fn release(&self, range: Range<usize>) {
        assert!(range.end <= self.capacity());
        let start = range.start.next_multiple_of(page_size()).min(range.end);
        let end = (range.end - range.end % page_size()).max(start);
        self.zero(range.start..start);
        self.zero(end..range.end);
        for run in cut(start..end, RUN_BYTES) {
            let units = cut(run.clone(), UNIT_BYTES);
            let _writing = Vec::from_iter(units.map(|unit| self.stripe(unit.start).write()));
            // SAFETY: no reference into this memory is ever made.
            unsafe { self.mapping.release(run) }
        }
    }

    #[inline]
    fn stripe(&self, offset: usize) -> &'static Stripe {
        Stripe::of(self.mapping.pointer(0..0).addr().get(), offset)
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
