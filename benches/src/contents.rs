//! Fills the buffers that a job writes.

use fastrand::Rng;

use crate::job::{Data, Verify};
use crate::verify::{self, Layout, SECTOR_BYTES};
use crate::watermark;

/// The first writes of one thread, which later ones repeat under `dedupe_mode=working_set`.
#[derive(Clone, Copy)]
pub struct WorkingSet {
    /// Write number N of that thread has this seed plus N.
    pub seed: u64,
    pub writes: u64,
}

pub struct Contents<'a> {
    options: &'a Data,
    /// `None` unless it verifies.
    pub layout: Option<Layout<'a>>,
    /// Making and checking the data takes so long that it must not count as latency.
    pub is_slow: bool,
    rng: Rng,
    /// That of the last write that was no duplicate.
    seed: u64,
    working_sets: Vec<WorkingSet>,
}

impl<'a> Contents<'a> {
    /// The thread's own working set comes first, and then those that it shares.
    pub fn new(options: &'a Data, working_sets: Vec<WorkingSet>) -> Self {
        let pattern = &options.verify_pattern[..];
        let layout = match options.verify() {
            Verify::Off => None,
            Verify::Pattern => Some(Layout::Pattern(pattern)),
            Verify::Checksum if pattern.is_empty() => Some(Layout::Generated),
            Verify::Checksum => Some(Layout::Stamped(pattern)),
        };
        let is_slow = layout.is_some() || options.refill_buffers || options.is_reducible();
        Self { options, layout, is_slow, rng: Rng::new(), seed: working_sets[0].seed, working_sets }
    }

    /// Makes a buffer fit to be written, as far as that does not depend on the write.
    pub fn prepare(&mut self, data: &mut [u8]) {
        if !self.options.buffer_pattern.is_empty() || self.options.zero_buffers {
            self.fill_with_pattern(data);
        } else {
            self.rng.fill(data);
            watermark::apply(data);
        }
    }

    fn fill_with_pattern(&self, data: &mut [u8]) {
        match &self.options.buffer_pattern[..] {
            [] => data.fill(0),
            pattern => verify::repeat(pattern, 0, data),
        }
    }

    /// Fills the buffer of one write. `stamp` is for `verify`.
    #[inline(always)]
    pub fn fill(&mut self, data: &mut [u8], (offset, stamp): (u64, u64), is_prepared: bool) {
        let Data { zero_buffers, refill_buffers, scramble_buffers, .. } = *self.options;
        if let Some(layout) = self.layout {
            layout.fill(data, offset, stamp);
        } else if self.options.is_reducible() {
            self.fill_reducible(data);
        } else if zero_buffers || !self.options.buffer_pattern.is_empty() {
            if !is_prepared {
                self.fill_with_pattern(data);
            }
        } else if refill_buffers {
            self.prepare(data);
        } else {
            if !is_prepared {
                watermark::apply(data);
            }
            if scramble_buffers {
                // Every page differs, so that a deduplicating disk gains nothing.
                let pages = data.chunks_mut(4096).filter(|page| page.len() >= SECTOR_BYTES);
                pages.for_each(|page| watermark::scramble(page, self.rng.u64(..)));
            }
        }
    }

    /// Each chunk starts with random bytes, and the rest of it is the pattern or zeroes.
    fn fill_reducible(&mut self, data: &mut [u8]) {
        let mut rng = Rng::with_seed(self.next_seed());
        let (chunk, percent) =
            (self.options.compress_chunk as usize, self.options.compress_percentage);
        let chunk = if chunk == 0 { data.len() } else { chunk.min(data.len()) };
        let random = chunk * (100 - percent as usize) / 100;
        self.fill_with_pattern(data);
        for part in data.chunks_mut(chunk) {
            let random = random.min(part.len());
            rng.fill(&mut part[..random]);
        }
        // A sector without random bytes is known by its pattern.
        for (index, sector) in data.chunks_exact_mut(SECTOR_BYTES).enumerate() {
            let within = index * SECTOR_BYTES % chunk;
            if random > 0 && (within < random || within + SECTOR_BYTES > chunk) {
                // The first word may have the only random bytes.
                watermark::apply_at(sector, 8);
            }
        }
    }

    fn next_seed(&mut self) -> u64 {
        if self.rng.u64(..100) >= self.options.dedupe_percentage {
            self.seed = self.seed.wrapping_add(1);
        } else if self.options.dedupes_working_set {
            let set = self.working_sets[self.rng.usize(..self.working_sets.len())];
            return set.seed.wrapping_add(self.rng.u64(1..=set.writes.max(1)));
        }
        self.seed
    }
}
