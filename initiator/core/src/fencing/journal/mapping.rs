//! A file as words in memory, so that changing one takes no system call.

use std::slice;
use std::sync::atomic::AtomicU64;

use memmap2::MmapRaw;

/// The words of a file that is mapped whole, and that no other user can write. It must have no
/// holes, or a store could find the file system full.
pub(super) fn words(mapping: &MmapRaw) -> &[AtomicU64] {
    let count = mapping.len() / size_of::<AtomicU64>();
    // SAFETY: they start on a page and stay mapped while borrowed, and atomics may change at any
    // time.
    unsafe { slice::from_raw_parts(mapping.as_mut_ptr().cast(), count) }
}
