//! Buffers, which are pieces of a pool, and splitting one into parts.
//!
//! No two buffers overlap, and that rests on this file alone: the pool only chooses pages, and
//! [`Arena::allocate`] checks that they are free.

use std::cell::Cell;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::rc::Rc;
use std::{fmt, io, mem};

use farblock_nvme::PAGE_BYTES;

use super::mapping::Mapping;

/// The unit of growth and registration. A buffer of at most this size lies within one chunk, and a
/// larger one starts at the start of a chunk.
pub const CHUNK_BYTES: usize = 1 << 20;

pub(crate) const WORD_PAGES: usize = u64::BITS as usize;
pub(crate) const WORD_BYTES: usize = WORD_PAGES * PAGE_BYTES;

/// A word of a bitmap, with a bit set for each page that a buffer has. Only this file changes it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Word(Cell<u64>);

impl Word {
    pub(crate) fn get(&self) -> u64 {
        self.0.get()
    }
}

pub(crate) fn is_free(words: &[Word]) -> bool {
    words.iter().all(|word| word.get() == 0)
}

pub(crate) fn mask(pages: usize) -> u64 {
    u64::MAX >> (WORD_PAGES - pages)
}

/// A pool's memory and its bitmap, which live as long as the pool or any of its buffers.
#[derive(Debug)]
pub(crate) struct Arena {
    mapping: Mapping,
    used: Box<[Word]>,
}

impl Arena {
    pub(crate) fn new(words: usize) -> io::Result<Rc<Self>> {
        let bytes = words.checked_mul(WORD_BYTES).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Rc::new(Self {
            mapping: Mapping::new(bytes)?,
            used: vec![Word::default(); words].into(),
        }))
    }

    pub(crate) fn use_huge_pages(&self, wanted: bool) {
        self.mapping.use_huge_pages(wanted);
    }

    pub(crate) fn used(&self) -> &[Word] {
        &self.used
    }

    /// The memory that a range of bitmap words covers.
    pub(crate) fn pointer(&self, words: Range<usize>) -> NonNull<[u8]> {
        let range = words.start * WORD_BYTES..words.end * WORD_BYTES;
        NonNull::slice_from_raw_parts(self.mapping.pointer(range.clone()), range.len())
    }

    /// A buffer of `bytes` bytes, in a run of free pages that lies within one word or covers whole
    /// words.
    pub(crate) fn allocate(self: &Rc<Self>, first_page: usize, pages: usize, bytes: usize) -> Buf {
        let bit = first_page % WORD_PAGES;
        assert!(bit + pages <= WORD_PAGES || bit == 0 && pages.is_multiple_of(WORD_PAGES));
        assert!(bytes <= pages * PAGE_BYTES);
        for (word, bits) in self.bits(first_page, pages) {
            assert!(word.get() & bits == 0, "these pages are in use");
            word.set(word.get() | bits);
        }
        let offset = first_page * PAGE_BYTES;
        // SAFETY: these pages were free, so no reference into them exists.
        #[cfg(asan)]
        unsafe {
            self.mapping.unpoison(offset..offset + pages * PAGE_BYTES);
        }
        Buf { arena: self.clone(), offset, bytes, pages, account: None }
    }

    fn bits(&self, first_page: usize, pages: usize) -> impl Iterator<Item = (&Cell<u64>, u64)> {
        let words = &self.used[first_page / WORD_PAGES..][..pages.div_ceil(WORD_PAGES)];
        words
            .iter()
            .map(move |it| (&it.0, mask(pages.min(WORD_PAGES)) << (first_page % WORD_PAGES)))
    }

    /// Gives the memory of some words back to the kernel. False if a buffer has any of it.
    pub(crate) fn release(&self, words: Range<usize>) -> bool {
        let free = is_free(&self.used[words.clone()]);
        if free {
            // SAFETY: no buffer has any of these pages.
            unsafe { self.mapping.release(words.start * WORD_BYTES..words.end * WORD_BYTES) }
        }
        free
    }
}

#[cfg(asan)]
impl Drop for Arena {
    fn drop(&mut self) {
        self.mapping.forget_poison();
    }
}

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

    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// Counts memory that is not a [`Buf`]'s. The caller subtracts it again.
    pub fn add(&self, bytes: isize) {
        self.bytes.set(self.bytes.get().wrapping_add_signed(bytes));
        self.parents.iter().for_each(|parent| parent.add(bytes));
    }
}

/// Registered memory with one owner. Dropping it gives it back to its pool.
///
/// It is taken aligned to 4 KiB, and to the machine's page if it is at least that long.
///
/// A host's RDMA peers can change its bytes at any time, as another process can those of a mapped
/// file. So a value that must not change between two reads, such as a length, is copied first.
pub struct Buf {
    arena: Rc<Arena>,
    offset: usize,
    bytes: usize,
    /// How many pages to free on drop. Zero for a part of a [`SplitBuffer`].
    pages: usize,
    account: Option<Rc<Account>>,
}

impl Buf {
    /// Counts this buffer against `account` until it is dropped.
    pub fn charged_to(mut self, account: &Rc<Account>) -> Self {
        self.refund();
        account.add((self.pages * PAGE_BYTES) as isize);
        self.account = Some(account.clone());
        self
    }

    fn refund(&mut self) {
        if let Some(account) = self.account.take() {
            account.add(-((self.pages * PAGE_BYTES) as isize));
        }
    }

    pub fn truncate(&mut self, bytes: usize) {
        self.bytes = self.bytes.min(bytes);
    }

    /// Shortens it, or lengthens it with zeroes. Panics beyond the pages that it was taken with.
    pub fn resize(&mut self, bytes: usize) {
        assert!(bytes <= self.pages * PAGE_BYTES);
        let kept = mem::replace(&mut self.bytes, bytes);
        if kept < bytes {
            self[kept..].fill(0);
        }
    }

    pub(crate) fn is_from(&self, arena: &Rc<Arena>) -> bool {
        Rc::ptr_eq(&self.arena, arena)
    }

    /// How many of its first bytes lie within one chunk, and so fit in one transfer.
    pub fn contiguous_bytes(&self) -> usize {
        self.bytes.min(CHUNK_BYTES - self.offset % CHUNK_BYTES)
    }

    /// A second handle to its first `bytes` bytes. Only one of the two may be used for them.
    fn view(&self, bytes: usize) -> Self {
        Self { arena: self.arena.clone(), offset: self.offset, bytes, pages: 0, account: None }
    }

    /// The memory, for the kernel or a NIC to use while no slice of it exists.
    pub fn pointer(&self) -> NonNull<u8> {
        self.arena.mapping.pointer(self.offset..self.offset + self.bytes)
    }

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
        for (word, bits) in self.arena.bits(self.offset / PAGE_BYTES, self.pages) {
            word.set(word.get() & !bits);
        }
        // SAFETY: it was the only owner of these pages.
        #[cfg(asan)]
        unsafe {
            self.arena.mapping.poison(self.offset..self.offset + self.pages * PAGE_BYTES);
        }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} bytes)", self.bytes)
    }
}

/// A buffer that has been split into parts, which may come back in any order.
///
/// If a part never comes back, the whole is never freed.
#[derive(Debug)]
pub struct SplitBuffer {
    /// The whole buffer. Until `finish` returns it, it is not read and frees nothing.
    whole: Buf,
    pages: usize,
    returned_bytes: usize,
}

impl SplitBuffer {
    /// Takes over the pages of `buffer`, which becomes the first part.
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
