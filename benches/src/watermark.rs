//! A watermark on all that the benchmark writes, which tells a later run what it may overwrite.
//!
//! The 64 words of a watermarked sector add up to a constant. So the watermark moves with the data,
//! leaves it as random as it was, and is gone once another program changes a byte of the sector.
//! The data of `verify` needs no watermark, since it can be recognised by itself.

use crate::verify::{Layout, SECTOR_BYTES};

const SUM: u64 = u64::from_le_bytes(*b"FarBench");

fn sum(sector: &[u8]) -> u64 {
    let words = sector.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    words.fold(0, u64::wrapping_add)
}

fn add(word: &mut [u8], amount: u64) {
    let word = word.first_chunk_mut().expect("a sector has whole words");
    *word = u64::from_le_bytes(*word).wrapping_add(amount).to_le_bytes();
}

/// Watermarks each whole sector, by changing its first word.
pub fn apply(data: &mut [u8]) {
    data.chunks_exact_mut(SECTOR_BYTES).for_each(|sector| apply_at(sector, 0));
}

/// Watermarks one sector, by changing the word at this byte.
pub fn apply_at(sector: &mut [u8], at: usize) {
    let missing = SUM.wrapping_sub(sum(sector));
    add(&mut sector[at..], missing);
}

/// Changes the first two words of `data` by `noise`, in a way that keeps the watermark.
pub fn scramble(data: &mut [u8], noise: u64) {
    add(data, noise);
    add(&mut data[8..], noise.wrapping_neg());
}

/// The offset of the first sector that is neither blank nor written by the benchmark. `data` was
/// read at `offset`. A sector that only repeats one of `patterns` counts as blank.
pub fn find_foreign(data: &[u8], offset: u64, patterns: &[&[u8]]) -> Option<u64> {
    let repeats = |sector: &[u8], pattern: &[u8]| {
        let (first, twice) = (&sector[..pattern.len()], pattern.repeat(2));
        sector.starts_with(&sector[pattern.len()..])
            && twice.windows(first.len()).any(|it| it == first)
    };
    let is_foreign = |&(sector, at): &(&[u8], u64)| {
        // Erased flash may read as ones.
        let is_blank =
            [[0; SECTOR_BYTES], [0xff; SECTOR_BYTES]].iter().any(|it| it.starts_with(sector));
        let is_own = || {
            sum(sector) == SUM
                || patterns.iter().any(|pattern| repeats(sector, pattern))
                || Layout::Generated.check(sector, at, None).is_ok()
        };
        !(is_blank || sector.len() == SECTOR_BYTES && is_own())
    };
    let mut sectors = data.chunks(SECTOR_BYTES).zip((offset..).step_by(SECTOR_BYTES));
    sectors.find(is_foreign).map(|(_, at)| at)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn own_data_is_known_until_one_byte_of_it_changes(
            seed: u64,
            with_verify: bool,
            at in 0..2048usize,
            change in 1..=255u8,
        ) {
            let (mut rng, mut data) = (fastrand::Rng::with_seed(seed), vec![0; 2048]);
            rng.fill(&mut data);
            prop_assert_eq!(find_foreign(&data, 4096, &[]), Some(4096));
            if with_verify {
                Layout::Generated.fill(&mut data, 4096, seed);
            } else {
                apply(&mut data);
                scramble(&mut data, rng.u64(..));
            }
            prop_assert_eq!(find_foreign(&data, 4096, &[]), None);
            data[at] ^= change;
            prop_assert_eq!(find_foreign(&data, 4096, &[]), Some(4096 + at as u64 / 512 * 512));
        }
    }

    #[test]
    fn part_of_a_sector_must_be_blank() {
        assert_eq!(find_foreign(&[[0xff; 512], [0; 512]].concat()[..700], 0, &[]), None);
        assert_eq!(find_foreign(b"short", 512, &[]), Some(512));
    }
}
