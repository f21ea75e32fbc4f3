//! One thread's memory for data in transit.
//!
//! The address space is reserved at once and taken into use a chunk at a time, so that the owner
//! can register each chunk with the ring and the NICs. Buffers are runs of pages. One that no free
//! list has is taken first-fit from a bitmap, which leaves the last chunks empty so that they can
//! be given back.
//!
//! A page here is NVMe's, of 4 KiB. The machine's may be larger, so the kernel is only ever told of
//! whole words of the bitmap, which stand for 256 KiB.

use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use farblock_nvme::PAGE_BYTES;

use super::buffer::{
    Arena, Buf, CHUNK_BYTES, Purpose, WORD_BYTES, WORD_PAGES, Word, is_free, mask,
};
use super::mapping::{HUGE_PAGE_BYTES, Mapping};
use super::user::UserSlice;

const CHUNK_WORDS: usize = CHUNK_BYTES / WORD_BYTES;
const HUGE_PAGE_WORDS: usize = HUGE_PAGE_BYTES / WORD_BYTES;

/// How far each part of a pool may grow.
#[derive(Clone, Copy, Debug)]
pub struct PoolSize {
    /// For [`Purpose::Transfer`]. Rounded down to whole chunks.
    pub transfer_bytes: usize,
    /// For [`Purpose::Capsule`]. Rounded up to a multiple of 256 KiB.
    pub capsule_bytes: usize,
}

impl PoolSize {
    fn words(self) -> [usize; 2] {
        [self.transfer_bytes / CHUNK_BYTES * CHUNK_WORDS, self.capsule_bytes.div_ceil(WORD_BYTES)]
    }
}

/// One purpose's words of the bitmap.
#[derive(Debug)]
struct Part {
    active: Range<usize>,
    /// How far `active` may grow, and where the part's address space ends.
    limit: usize,
    end: usize,
}

pub struct Pool {
    arena: Rc<Arena>,
    parts: [Part; 2],
}

impl Pool {
    /// Reserves the address space. No chunk is active yet.
    pub fn new(size: PoolSize) -> io::Result<Self> {
        let [boundary, capsule_words] = size.words();
        let words = boundary + capsule_words;
        let arena = Arena::new(words)?;
        arena.use_huge_pages(true);
        let mut pool = Self {
            arena,
            parts: [
                Part { active: 0..0, limit: boundary, end: boundary },
                Part { active: boundary..boundary, limit: words, end: words },
            ],
        };
        pool.lower_limits(size);
        Ok(pool)
    }

    /// A pool asks for huge pages unless it is told otherwise.
    pub fn use_huge_pages(&self, wanted: bool) {
        self.arena.use_huge_pages(wanted);
    }

    /// A buffer from the active chunks, holding whatever its last user left.
    #[inline]
    pub fn take(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        self.arena.reuse(purpose, bytes).or_else(|| self.take_unlisted(purpose, bytes))
    }

    /// See [`Io::lend`](crate::io::Io::lend).
    #[inline]
    pub fn lend(&self, memory: UserSlice, region: Option<u16>) -> Buf {
        self.arena.lend(memory, region)
    }

    #[inline(never)]
    fn take_unlisted(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        self.search(purpose, bytes).or_else(|| {
            self.arena.empty_free_lists(purpose);
            self.search(purpose, bytes)
        })
    }

    fn search(&self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        let active = self.parts[purpose as usize].active.clone();
        let words = &self.arena.used()[active.clone()];
        let mut pages = bytes.div_ceil(PAGE_BYTES).max(1);
        let found = if pages == 1 {
            find_one(words)
        } else if pages <= WORD_PAGES {
            find_in_a_word(words, pages)
        } else {
            pages = pages.next_multiple_of(WORD_PAGES);
            find_whole_words(words, pages / WORD_PAGES)
        };
        Some(self.arena.allocate(purpose, active.start * WORD_PAGES + found?, pages, bytes))
    }

    /// The chunks that [`Pool::grow`] would activate, in order.
    pub(crate) fn inactive_chunks(&self, purpose: Purpose) -> impl Iterator<Item = usize> {
        let Part { active, limit, .. } = &self.parts[purpose as usize];
        (active.end..*limit).step_by(CHUNK_WORDS).map(|word| word / CHUNK_WORDS)
    }

    /// Activates one more chunk, and returns its number. `None` at the limit.
    pub fn grow(&mut self, purpose: Purpose) -> Option<usize> {
        let Part { active, limit, .. } = &mut self.parts[purpose as usize];
        let chunk = (active.end < *limit).then_some(active.end / CHUNK_WORDS)?;
        active.end = (active.end + CHUNK_WORDS).min(*limit);
        Some(chunk)
    }

    /// Deactivates the last active chunk if it is empty, and returns its number. The owner must
    /// drop its registrations.
    ///
    /// Its memory goes back to the kernel once all of its huge page is inactive. Giving back half
    /// of one would split it, and the range would get small pages from then on.
    pub fn shrink(&mut self, purpose: Purpose) -> Option<usize> {
        self.arena.empty_free_lists(purpose);
        let Part { active, end, .. } = &mut self.parts[purpose as usize];
        let chunk = active.clone().last()? / CHUNK_WORDS;
        let start = chunk * CHUNK_WORDS;
        is_free(&self.arena.used()[start..active.end]).then(|| active.end = start)?;
        if start.is_multiple_of(HUGE_PAGE_WORDS) || start == active.start {
            self.arena.release(start..(start + 1).next_multiple_of(HUGE_PAGE_WORDS).min(*end));
        }
        Some(chunk)
    }

    pub(crate) fn active_bytes(&self, purpose: Purpose) -> usize {
        self.parts[purpose as usize].active.len() * WORD_BYTES
    }

    /// Lowers the limits to `size`. Active chunks stay active.
    pub(crate) fn lower_limits(&mut self, size: PoolSize) {
        for (purpose, words) in [Purpose::Transfer, Purpose::Capsule].into_iter().zip(size.words())
        {
            let Part { active, limit, .. } = &mut self.parts[purpose as usize];
            *limit = (active.start + words).min(*limit);
            // Short buffers must not settle all over a part, or the longest would find no room.
            self.arena.list_only_below(purpose, active.start.midpoint(*limit));
        }
    }

    pub(crate) fn exceeds_limit(&self, purpose: Purpose) -> bool {
        let part = &self.parts[purpose as usize];
        part.active.end > part.limit
    }

    #[inline]
    pub fn owns(&self, buffer: &Buf) -> bool {
        buffer.is_from(&self.arena)
    }

    #[inline]
    pub fn limit_bytes(&self, purpose: Purpose) -> usize {
        let part = &self.parts[purpose as usize];
        (part.limit - part.active.start) * WORD_BYTES
    }

    /// The memory that buffers hold. Finding that out empties the free lists.
    pub fn used_bytes(&self) -> usize {
        self.arena.empty_free_lists(Purpose::Transfer);
        self.arena.empty_free_lists(Purpose::Capsule);
        self.arena.used().iter().map(|word| word.get().count_ones() as usize * PAGE_BYTES).sum()
    }

    pub(crate) fn mapping(&self) -> &Arc<Mapping> {
        &self.arena.mapping
    }

    pub(crate) fn chunk_count(&self) -> usize {
        self.arena.used().len().div_ceil(CHUNK_WORDS)
    }

    pub(crate) fn active_chunks(&self) -> impl Iterator<Item = usize> {
        let starts = self.parts.iter().flat_map(|part| part.active.clone().step_by(CHUNK_WORDS));
        starts.map(|word| word / CHUNK_WORDS)
    }

    pub(crate) fn chunk(&self, chunk: usize) -> NonNull<[u8]> {
        self.arena
            .pointer(chunk * CHUNK_WORDS..((chunk + 1) * CHUNK_WORDS).min(self.arena.used().len()))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.arena.close();
    }
}

fn find_one(words: &[Word]) -> Option<usize> {
    let index = words.iter().position(|word| word.get() != u64::MAX)?;
    Some(index * WORD_PAGES + words[index].get().trailing_ones() as usize)
}

/// The first free run of `pages` pages that starts at a multiple of their next power of two.
fn find_in_a_word(words: &[Word], pages: usize) -> Option<usize> {
    let step = pages.next_power_of_two();
    words.iter().map(Word::get).enumerate().find_map(|(index, word)| {
        let lowest = (word.trailing_ones() as usize).next_multiple_of(step);
        let bit =
            (lowest..WORD_PAGES).step_by(step).find(|bit| word & (mask(pages) << bit) == 0)?;
        Some(index * WORD_PAGES + bit)
    })
}

fn find_whole_words(words: &[Word], count: usize) -> Option<usize> {
    let step = count.next_power_of_two().min(CHUNK_WORDS);
    words.windows(count).step_by(step).position(is_free).map(|run| run * step * WORD_PAGES)
}
