//! An application's own memory, which it lends for a transfer.

use std::ops::Range;
use std::ptr::NonNull;

/// A run of bytes that is no pool's.
#[derive(Clone, Copy, Debug)]
pub struct UserSlice {
    start: NonNull<u8>,
    bytes: usize,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    ReadOnly,
    Writable,
    /// Its addresses only stand for memory that a device can reach.
    DmaBuf,
}

// SAFETY: whoever makes one lends the memory to any thread.
unsafe impl Send for UserSlice {}
// SAFETY: as above.
unsafe impl Sync for UserSlice {}

impl UserSlice {
    /// Memory that a transfer may read or fill.
    ///
    /// # Safety
    /// It must stay valid, and no reference to it may be used, until every operation that is given
    /// any of it has ended.
    #[inline]
    pub unsafe fn writable(memory: NonNull<[u8]>) -> Self {
        Self { start: memory.cast(), bytes: memory.len(), kind: Kind::Writable }
    }

    /// Memory that a transfer may only read.
    ///
    /// # Safety
    /// It must stay valid until every operation that is given any of it has ended.
    #[inline]
    pub unsafe fn read_only(memory: NonNull<[u8]>) -> Self {
        Self { start: memory.cast(), bytes: memory.len(), kind: Kind::ReadOnly }
    }

    /// Addresses that stand for a dma-buf. The processor never follows them.
    pub fn dma_buf(addresses: NonNull<[u8]>) -> Self {
        Self { start: addresses.cast(), bytes: addresses.len(), kind: Kind::DmaBuf }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.kind != Kind::ReadOnly
    }

    #[inline]
    pub fn is_dma_buf(&self) -> bool {
        self.kind == Kind::DmaBuf
    }

    #[inline]
    pub fn pointer(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.bytes)
    }

    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get() + self.bytes
    }

    /// Its first `bytes` bytes, and the rest.
    #[inline]
    pub fn split_at(self, bytes: usize) -> (Self, Self) {
        assert!(bytes <= self.bytes);
        let start = self.start.map_addr(|start| start.saturating_add(bytes));
        (Self { bytes, ..self }, Self { start, bytes: self.bytes - bytes, ..self })
    }

    /// Both as one, if `next` follows it.
    ///
    /// # Safety
    /// They must have been split from one slice.
    pub unsafe fn join(self, next: Self) -> Option<Self> {
        let bytes = self.bytes + next.bytes;
        (self.addresses().end == next.addresses().start).then_some(Self { bytes, ..self })
    }

    /// Fills `into` from its start.
    #[inline]
    pub fn copy_to(&self, into: &mut [u8]) {
        assert!(!self.is_dma_buf() && into.len() <= self.bytes);
        // SAFETY: the memory is on loan, and so is not that of `into`.
        unsafe { self.start.as_ptr().copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) }
    }

    /// Puts `from` at its start.
    #[inline]
    pub fn copy_from(&self, from: &[u8]) {
        assert!(self.kind == Kind::Writable && from.len() <= self.bytes);
        // SAFETY: the memory is on loan, and so is not that of `from`.
        unsafe { self.start.as_ptr().copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }
}
