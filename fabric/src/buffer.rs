//! A piece of a pool, and how to lend it out in parts.

use std::fmt;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::rc::Rc;

use farblock_nvme::PAGE_BYTES;

use crate::pool::{Arena, CHUNK_BYTES};

/// Page-aligned, registered memory with one owner. Dropping it gives it back to its pool.
pub struct Buf {
    arena: Rc<Arena>,
    offset: usize,
    bytes: usize,
    /// What to free. Zero for a part that a [`Lender`] has lent.
    pages: usize,
}

impl Buf {
    /// # Safety
    /// The pages must be marked as used, for this buffer alone, and hold at least `bytes`.
    pub(crate) unsafe fn new(arena: Rc<Arena>, page: usize, pages: usize, bytes: usize) -> Self {
        Self { arena, offset: page * PAGE_BYTES, bytes, pages }
    }

    /// Keeps at most the first `bytes` bytes.
    pub fn truncate(&mut self, bytes: usize) {
        self.bytes = self.bytes.min(bytes);
    }

    /// The memory, for the kernel or a NIC to use while no slice of it exists.
    pub(crate) fn pointer(&self) -> NonNull<u8> {
        self.arena.mapping.pointer(self.offset..self.offset + self.bytes)
    }

    /// The chunk in which it starts.
    pub(crate) fn chunk(&self) -> usize {
        self.offset / CHUNK_BYTES
    }
}

impl Deref for Buf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped, and this buffer is its only owner.
        unsafe { NonNull::slice_from_raw_parts(self.pointer(), self.bytes).as_ref() }
    }
}

impl DerefMut for Buf {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped, and this buffer is its only owner.
        unsafe { NonNull::slice_from_raw_parts(self.pointer(), self.bytes).as_mut() }
    }
}

impl Drop for Buf {
    fn drop(&mut self) {
        self.arena.toggle(self.offset / PAGE_BYTES, self.pages);
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} bytes)", self.bytes)
    }
}

/// Lends a buffer out in consecutive parts, which may come back in any order.
///
/// If a part never comes back, the whole is never freed.
#[derive(Debug)]
pub struct Lender {
    /// The whole buffer. It frees nothing, and is not read, until it leaves.
    whole: Buf,
    pages: usize,
    lent_bytes: usize,
    returned_bytes: usize,
}

impl Lender {
    /// Takes charge of `whole`.
    pub fn new(mut whole: Buf) -> Self {
        Self { pages: mem::take(&mut whole.pages), whole, lent_bytes: 0, returned_bytes: 0 }
    }

    /// The next part: at most `bytes` bytes, all in one chunk. Empty once everything is lent.
    pub fn lend(&mut self, bytes: usize) -> Buf {
        let offset = self.whole.offset + self.lent_bytes;
        let bytes =
            bytes.min(self.whole.bytes - self.lent_bytes).min(CHUNK_BYTES - offset % CHUNK_BYTES);
        self.lent_bytes += bytes;
        Buf { arena: self.whole.arena.clone(), offset, bytes, pages: 0 }
    }

    /// Takes a part back. Panics if it is not one of this lender's.
    pub fn take_back(&mut self, part: Buf) {
        let start = self.whole.offset;
        assert!(Rc::ptr_eq(&part.arena, &self.whole.arena));
        assert!(start <= part.offset && part.offset + part.bytes <= start + self.lent_bytes);
        self.returned_bytes += part.bytes;
    }

    /// The whole buffer again. Panics while a part is out.
    pub fn finish(mut self) -> Buf {
        assert_eq!(self.returned_bytes, self.lent_bytes, "a part of the buffer is still in use");
        self.whole.pages = self.pages;
        self.whole
    }
}
