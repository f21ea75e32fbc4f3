//! An allocator that counts.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The system's allocator, with a count of its allocations.
#[derive(Default)]
pub struct Counting(AtomicUsize);

impl Counting {
    /// One that has counted nothing.
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// How many there have been, on all threads.
    pub fn allocations(&self) -> usize {
        self.0.load(Relaxed)
    }
}

// SAFETY: everything is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}
