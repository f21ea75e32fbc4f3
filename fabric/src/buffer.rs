//! A piece of a pool, and how to lend it out in parts.

use std::cell::Cell;
use std::fmt;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::rc::Rc;

use farblock_nvme::PAGE_BYTES;

use crate::pool::{Arena, CHUNK_BYTES};

/// A running total of the memory of some buffers, wherever they are.
#[derive(Debug)]
pub struct Account {
    bytes: Cell<usize>,
    parents: Box<[Rc<Self>]>,
}

impl Account {
    /// An empty account. Whatever it holds, each of `parents` holds too.
    pub fn new(parents: &[&Rc<Self>]) -> Rc<Self> {
        Rc::new(Self { bytes: Cell::new(0), parents: parents.iter().copied().cloned().collect() })
    }

    /// The total.
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    fn add(&self, bytes: isize) {
        self.bytes.set(self.bytes.get().wrapping_add_signed(bytes));
        self.parents.iter().for_each(|parent| parent.add(bytes));
    }
}

/// Registered memory with one owner. Dropping it gives it back to its pool.
///
/// It is taken aligned to 4 KiB, and to the machine's page if it is at least that long.
pub struct Buf {
    arena: Rc<Arena>,
    offset: usize,
    bytes: usize,
    /// What to free. Zero for a part that a [`Lender`] has lent.
    pages: usize,
    account: Option<Rc<Account>>,
}

impl Buf {
    /// # Safety
    /// The pages must be marked as used, for this buffer alone, and hold at least `bytes`.
    pub(crate) unsafe fn new(arena: Rc<Arena>, page: usize, pages: usize, bytes: usize) -> Self {
        Self { arena, offset: page * PAGE_BYTES, bytes, pages, account: None }
    }

    /// Counts this buffer against `account` until it is dropped.
    pub fn charged_to(mut self, account: &Rc<Account>) -> Self {
        self.refund();
        account.add((self.pages * PAGE_BYTES) as isize);
        self.account = Some(account.clone());
        self
    }

    fn refund(&mut self) {
        self.account
            .take()
            .into_iter()
            .for_each(|it| it.add(-((self.pages * PAGE_BYTES) as isize)));
    }

    /// Keeps at most the first `bytes` bytes.
    pub fn truncate(&mut self, bytes: usize) {
        self.bytes = self.bytes.min(bytes);
    }

    /// Shortens it, or lengthens it again. Panics beyond the pages that it was taken with.
    pub fn resize(&mut self, bytes: usize) {
        assert!(bytes <= self.pages * PAGE_BYTES);
        self.bytes = bytes;
    }

    /// Whether it lies in `arena`.
    pub(crate) fn is_from(&self, arena: &Rc<Arena>) -> bool {
        Rc::ptr_eq(&self.arena, arena)
    }

    /// How much of it, from the start, one transfer can cover.
    pub fn contiguous_bytes(&self) -> usize {
        self.bytes.min(CHUNK_BYTES - self.offset % CHUNK_BYTES)
    }

    /// A second handle to its first `bytes` bytes. Only one of the two may be used for them.
    fn view(&self, bytes: usize) -> Self {
        Self { arena: self.arena.clone(), offset: self.offset, bytes, pages: 0, account: None }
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
        self.refund();
        self.arena.toggle(self.offset / PAGE_BYTES, self.pages);
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} bytes)", self.bytes)
    }
}

/// Lends a buffer out in parts, which may come back in any order.
///
/// If a part never comes back, the whole is never freed.
#[derive(Debug)]
pub struct Lender {
    /// The whole buffer. It frees nothing, and is not read, until it leaves.
    whole: Buf,
    pages: usize,
    returned_bytes: usize,
}

impl Lender {
    /// Takes charge of `buffer`, which becomes the first part that is lent.
    pub fn new(buffer: &mut Buf) -> Self {
        buffer.refund();
        Self {
            pages: mem::take(&mut buffer.pages),
            whole: buffer.view(buffer.bytes),
            returned_bytes: 0,
        }
    }

    /// Makes the first `bytes` bytes of `part` a part of their own.
    pub fn cut(&self, part: &mut Buf, bytes: usize) -> Buf {
        self.check(part);
        assert!(bytes <= part.bytes);
        let front = part.view(bytes);
        (part.offset, part.bytes) = (part.offset + bytes, part.bytes - bytes);
        front
    }

    /// Takes a part back.
    pub fn take_back(&mut self, part: Buf) {
        self.check(&part);
        self.returned_bytes += part.bytes;
    }

    fn check(&self, part: &Buf) {
        let (start, end) = (self.whole.offset, self.whole.offset + self.whole.bytes);
        let inside = start <= part.offset && part.offset + part.bytes <= end;
        assert!(
            inside && part.pages == 0 && Rc::ptr_eq(&part.arena, &self.whole.arena),
            "a part of another buffer"
        );
    }

    /// The whole buffer again. Panics while a part is out.
    pub fn finish(mut self) -> Buf {
        assert_eq!(self.returned_bytes, self.whole.bytes, "a part of the buffer is still in use");
        self.whole.pages = self.pages;
        self.whole
    }
}
