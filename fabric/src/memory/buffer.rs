//! Buffers, which are pieces of a pool, and splitting one into parts.
//!
//! No two buffers overlap, and that rests on this file alone: the pool only chooses pages, and
//! [`Arena::allocate`] checks that they are free.
//!
//! A buffer is one pointer to its descriptor, so it costs next to nothing to pass along. A short
//! buffer that is dropped keeps its pages and goes on a free list, where the next I/O of its size
//! finds it without a search.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::{array, fmt, io, iter, mem};

use farblock_nvme::PAGE_BYTES;

use super::mapping::Mapping;
use super::user::UserSlice;

/// The unit of growth and registration. A buffer of at most this size lies within one chunk, and a
/// larger one starts at the start of a chunk.
pub const CHUNK_BYTES: usize = 1 << 20;

pub(crate) const WORD_PAGES: usize = u64::BITS as usize;
pub(crate) const WORD_BYTES: usize = WORD_PAGES * PAGE_BYTES;

/// Buffers of up to this many pages have free lists.
const LISTED_PAGES: usize = 16;

/// What a buffer is for. Each purpose has its own part of the pool, so neither starves the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Data that is transferred only once a buffer has been allocated for it.
    Transfer,
    /// Small data that must always find room, such as what arrives with a command.
    Capsule,
}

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

/// A descriptor that only [`Buf::drop`] and [`Arena::close`] free, so that moving one costs nothing.
type Owned = ManuallyDrop<Box<Descriptor>>;

/// A stack of descriptors that no buffer has.
#[derive(Default)]
struct FreeList(Cell<Option<Owned>>);

impl FreeList {
    #[inline]
    fn push(&self, mut descriptor: Owned) {
        descriptor.next = self.0.take();
        self.0.set(Some(descriptor));
    }

    #[inline]
    fn pop(&self) -> Option<Owned> {
        let mut descriptor = self.0.take()?;
        self.0.set(descriptor.next.take());
        Some(descriptor)
    }
}

/// A pool's memory and its bitmap, which live as long as the pool or any of its buffers.
pub(crate) struct Arena {
    /// A device that has some of it registered keeps it too.
    pub mapping: Arc<Mapping>,
    used: Box<[Word]>,
    /// By purpose, and by the number of pages that each descriptor keeps.
    free_lists: [[FreeList; LISTED_PAGES + 1]; 2],
    /// By purpose, the offset from which pages go straight back to the bitmap.
    listed_below: [Cell<usize>; 2],
    /// The pool is gone. The lists now stay empty, because a descriptor keeps its arena alive.
    is_closed: Cell<bool>,
}

impl Arena {
    pub(crate) fn new(words: usize) -> io::Result<Rc<Self>> {
        let bytes = words.checked_mul(WORD_BYTES).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Rc::new(Self {
            mapping: Mapping::new(bytes)?.into(),
            used: vec![Word::default(); words].into(),
            free_lists: Default::default(),
            listed_below: Default::default(),
            is_closed: Cell::new(false),
        }))
    }

    /// Keeps the buffers from this word of the bitmap on off the free lists.
    pub(crate) fn list_only_below(&self, purpose: Purpose, word: usize) {
        self.listed_below[purpose as usize].set(word * WORD_BYTES);
        self.empty_free_lists(purpose);
    }

    pub(crate) fn close(&self) {
        self.is_closed.set(true);
        let listed = self.free_lists.iter().flatten().flat_map(|list| iter::from_fn(|| list.pop()));
        listed.map(ManuallyDrop::into_inner).for_each(drop);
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

    /// A buffer of `bytes` bytes from the free list for its size.
    #[inline(always)]
    pub(crate) fn reuse(&self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        let pages = bytes.saturating_sub(1) / PAGE_BYTES + 1;
        let mut descriptor = self.free_lists[purpose as usize].get(pages)?.pop()?;
        descriptor.bytes = bytes;
        Some(Buf::new(descriptor))
    }

    /// Frees the pages that the free lists keep, so that buffers of any size can have them.
    pub(crate) fn empty_free_lists(&self, purpose: Purpose) {
        let [without_pages, lists @ ..] = &self.free_lists[purpose as usize];
        for list in lists {
            while let Some(mut descriptor) = list.pop() {
                descriptor.free_pages();
                without_pages.push(descriptor);
            }
        }
    }

    /// A buffer of `bytes` bytes, in a run of free pages that lies within one word or covers whole
    /// words.
    pub(crate) fn allocate(
        self: &Rc<Self>,
        purpose: Purpose,
        first_page: usize,
        pages: usize,
        bytes: usize,
    ) -> Buf {
        let bit = first_page % WORD_PAGES;
        assert!(bit + pages <= WORD_PAGES || bit == 0 && pages.is_multiple_of(WORD_PAGES));
        assert!(bytes <= pages * PAGE_BYTES);
        for (word, bits) in self.bits(first_page, pages) {
            assert!(word.get() & bits == 0, "these pages are in use");
            word.set(word.get() | bits);
        }
        self.describe(purpose, first_page * PAGE_BYTES, pages, bytes)
    }

    fn describe(
        self: &Rc<Self>,
        purpose: Purpose,
        offset: usize,
        pages: usize,
        bytes: usize,
    ) -> Buf {
        let start = self.mapping.pointer(offset..offset + bytes.max(pages * PAGE_BYTES));
        let (arena, account, origin, next) = (self.clone(), None, Origin::Pool, None);
        let new = Descriptor { start, bytes, offset, pages, purpose, origin, account, arena, next };
        Buf::new(match self.free_lists[purpose as usize][0].pop() {
            Some(mut spare) => {
                **spare = new;
                spare
            }
            None => ManuallyDrop::new(Box::new(new)),
        })
    }

    /// A buffer that stands for `memory`, of at most a chunk, in the region with this index.
    #[inline]
    pub(crate) fn lend(self: &Rc<Self>, memory: UserSlice, region: Option<u16>) -> Buf {
        assert!(memory.len() <= CHUNK_BYTES);
        let mut buffer = self.describe(Purpose::Transfer, 0, 0, 0);
        (buffer.0.start, buffer.0.bytes) = (memory.pointer().cast(), memory.len());
        buffer.0.origin = match (region, memory.is_dma_buf()) {
            (None, false) => Origin::User,
            (Some(index), false) => Origin::Region(index),
            (index, true) => Origin::DmaBuf(index.expect("a dma-buf is always registered")),
        };
        buffer
    }

    fn bits(&self, first_page: usize, pages: usize) -> impl Iterator<Item = (&Cell<u64>, u64)> {
        let words = &self.used[first_page / WORD_PAGES..][..pages.div_ceil(WORD_PAGES)];
        words
            .iter()
            .map(move |it| (&it.0, mask(pages.min(WORD_PAGES)) << (first_page % WORD_PAGES)))
    }

    /// Gives the memory of some words back to the kernel. No buffer may have any of it.
    pub(crate) fn release(&self, words: Range<usize>) {
        assert!(is_free(&self.used[words.clone()]), "these pages are in use");
        // SAFETY: no buffer has any of these pages.
        unsafe { self.mapping.release(words.start * WORD_BYTES..words.end * WORD_BYTES) }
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
    /// Its parents, their parents and so on.
    ancestors: [Option<Rc<Self>>; 3],
}

impl Account {
    /// An empty account. Whatever it holds, each of `parents` holds too.
    pub fn new(parents: &[&Rc<Self>]) -> Rc<Self> {
        let mut all =
            parents.iter().flat_map(|&parent| parent.ancestors.iter().flatten().chain([parent]));
        let ancestors = array::from_fn(|_| all.next().cloned());
        assert!(all.next().is_none(), "an account has at most three ancestors");
        Rc::new(Self { bytes: Cell::new(0), ancestors })
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// Counts memory that is not a [`Buf`]'s. The caller subtracts it again.
    #[inline]
    pub fn add(&self, bytes: isize) {
        self.bytes.set(self.bytes.get().wrapping_add_signed(bytes));
        for ancestor in self.ancestors.iter().flatten() {
            ancestor.bytes.set(ancestor.bytes.get().wrapping_add_signed(bytes));
        }
    }
}

/// Whose memory a buffer is. A number is the index of a [`Region`](crate::Region).
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Pool,
    /// An application's, which no device knows.
    User,
    Region(u16),
    DmaBuf(u16),
}

/// Where a buffer lies, and what happens to it when it is dropped.
struct Descriptor {
    start: NonNull<u8>,
    bytes: usize,
    /// Where `start` lies in the arena.
    offset: usize,
    /// How many pages it owns. Zero for a part of a [`SplitBuffer`], and for an application's memory.
    pages: usize,
    purpose: Purpose,
    origin: Origin,
    account: Option<Rc<Account>>,
    arena: Rc<Arena>,
    /// The next one on its free list.
    next: Option<Owned>,
}

impl Descriptor {
    #[inline]
    fn refund(&mut self) {
        if let Some(account) = self.account.take() {
            account.add(-((self.pages * PAGE_BYTES) as isize));
        }
    }

    #[inline(never)]
    fn free_pages(&mut self) {
        for (word, bits) in self.arena.bits(self.offset / PAGE_BYTES, mem::take(&mut self.pages)) {
            word.set(word.get() & !bits);
        }
    }

    #[cfg(asan)]
    fn owned_range(&self) -> Range<usize> {
        self.offset..self.offset + self.pages * PAGE_BYTES
    }
}

/// Registered memory with one owner. Dropping it gives it back to its pool.
///
/// It is taken aligned to 4 KiB, and to the machine's page if it is at least that long.
///
/// A host's RDMA peers can change its bytes at any time, as another process can those of a mapped
/// file. So a value that must not change between two reads, such as a length, is copied first.
pub struct Buf(Owned);

impl Buf {
    #[inline]
    fn new(descriptor: Owned) -> Self {
        // SAFETY: no buffer has had these pages since they were poisoned.
        #[cfg(asan)]
        unsafe {
            descriptor.arena.mapping.unpoison(descriptor.owned_range());
        }
        Self(descriptor)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.bytes
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.bytes == 0
    }

    /// Whether it stands for an application's memory.
    #[inline]
    pub fn is_lent(&self) -> bool {
        self.0.origin != Origin::Pool
    }

    /// Whether only a device can touch it.
    #[inline]
    pub(crate) fn is_dma_buf(&self) -> bool {
        matches!(self.0.origin, Origin::DmaBuf(_))
    }

    /// The index of the region in which it lies, unless that is a chunk.
    #[inline]
    pub(crate) fn region(&self) -> Option<usize> {
        match self.0.origin {
            Origin::Pool => None,
            Origin::Region(index) | Origin::DmaBuf(index) => Some(index.into()),
            Origin::User => unreachable!("a device is given only registered memory"),
        }
    }

    /// Counts this buffer against `account` until it is dropped.
    #[inline(always)]
    pub fn charged_to(mut self, account: &Rc<Account>) -> Self {
        self.0.refund();
        account.add((self.0.pages * PAGE_BYTES) as isize);
        self.0.account = Some(account.clone());
        self
    }

    #[inline]
    pub fn truncate(&mut self, bytes: usize) {
        self.0.bytes = self.0.bytes.min(bytes);
    }

    /// Shortens it, or lengthens it with zeroes. Panics beyond the pages that it was taken with.
    #[inline(always)]
    pub fn resize(&mut self, bytes: usize) {
        assert!(bytes <= self.0.pages * PAGE_BYTES);
        let kept = mem::replace(&mut self.0.bytes, bytes);
        if kept < bytes {
            self[kept..].fill(0);
        }
    }

    #[inline]
    pub(crate) fn is_from(&self, arena: &Rc<Arena>) -> bool {
        Rc::ptr_eq(&self.0.arena, arena)
    }

    /// How many of its first bytes lie within one chunk, and so fit in one transfer.
    #[inline]
    pub fn contiguous_bytes(&self) -> usize {
        self.0.bytes.min(CHUNK_BYTES - self.0.offset % CHUNK_BYTES)
    }

    /// A second handle to its first `bytes` bytes. Only one of the two may be used for them.
    fn view(&self, bytes: usize) -> Self {
        self.0.arena.describe(self.0.purpose, self.0.offset, 0, bytes)
    }

    /// The memory, for the kernel or a NIC to use while no slice of it exists.
    #[inline]
    pub fn pointer(&self) -> NonNull<u8> {
        self.0.start
    }

    #[inline]
    pub(crate) fn chunk(&self) -> usize {
        self.0.offset / CHUNK_BYTES
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        assert!(!self.is_dma_buf());
        // SAFETY: the range is mapped, and this buffer is its only owner.
        unsafe { NonNull::slice_from_raw_parts(self.0.start, self.0.bytes).as_ref() }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        assert!(!self.is_dma_buf());
        // SAFETY: the range is mapped, and this buffer is its only owner.
        unsafe { NonNull::slice_from_raw_parts(self.0.start, self.0.bytes).as_mut() }
    }
}

impl Drop for Buf {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        let mut descriptor = unsafe { ManuallyDrop::take(&mut self.0) };
        descriptor.refund();
        // SAFETY: it was the only owner of these pages.
        #[cfg(asan)]
        unsafe {
            descriptor.arena.mapping.poison(descriptor.owned_range());
        }
        let listed_below = descriptor.arena.listed_below[descriptor.purpose as usize].get();
        if descriptor.pages > LISTED_PAGES || descriptor.offset >= listed_below {
            descriptor.free_pages();
        }
        if !descriptor.arena.is_closed.get() {
            let arena = descriptor.arena.clone();
            arena.free_lists[descriptor.purpose as usize][descriptor.pages]
                .push(ManuallyDrop::new(descriptor));
        }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} bytes)", self.len())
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
        assert!(!buffer.is_lent());
        buffer.0.refund();
        Self {
            pages: mem::take(&mut buffer.0.pages),
            whole: buffer.view(buffer.len()),
            returned_bytes: 0,
        }
    }

    /// Makes the first `bytes` bytes of `part` a part of their own.
    pub fn cut(&self, part: &mut Buf, bytes: usize) -> Buf {
        self.check(part);
        assert!(bytes <= part.len());
        let (front, rest) = (part.view(bytes), &mut part.0);
        rest.offset += bytes;
        rest.bytes -= bytes;
        rest.start = rest.arena.mapping.pointer(rest.offset..rest.offset + rest.bytes);
        front
    }

    pub fn take_back(&mut self, part: Buf) {
        self.check(&part);
        self.returned_bytes += part.len();
    }

    fn check(&self, Buf(part): &Buf) {
        let whole = &self.whole.0;
        let inside =
            whole.offset <= part.offset && part.offset + part.bytes <= whole.offset + whole.bytes;
        assert!(
            inside && part.pages == 0 && Rc::ptr_eq(&part.arena, &whole.arena),
            "a part of another buffer"
        );
    }

    /// The whole buffer again. Panics while a part is out.
    pub fn finish(mut self) -> Buf {
        assert_eq!(self.returned_bytes, self.whole.0.bytes, "a part of the buffer is still in use");
        self.whole.0.pages = self.pages;
        self.whole
    }
}
