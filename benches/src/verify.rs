//! The data that `verify` writes, and its check.
//!
//! Each sector is computed from its offset and a stamp, which identifies the run and the pass. So a
//! reader may use any block size, overlapping writes of one pass agree, and a damaged, misplaced or
//! stale sector shows its first wrong byte. A sector starts with three copies of its stamp, so that
//! a later run can recover the stamp even if one copy is damaged.

use std::array;

use crate::watermark;

pub const SECTOR_BYTES: usize = 512;

const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

/// The first wrong byte.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("verify failed at offset {offset}: expected {expected:#04x}, found {found:#04x}")]
pub struct Mismatch {
    pub offset: u64,
    expected: u8,
    found: u8,
}

/// What the sectors hold.
#[derive(Clone, Copy, Debug)]
pub enum Layout<'a> {
    Generated,
    /// The first four words of that, a word that makes a watermark, and then the pattern.
    Stamped(&'a [u8]),
    /// The pattern alone, from the start of each block.
    Pattern(&'a [u8]),
}

impl Layout<'_> {
    /// The sector that is `within` bytes into the block at `block`.
    #[inline]
    fn sector(self, (block, within): (u64, usize), stamp: u64) -> [u8; SECTOR_BYTES] {
        let (mut sector, offset) = ([0; SECTOR_BYTES], block + within as u64);
        for (index, bytes) in sector.as_chunks_mut().0.iter_mut().enumerate() {
            let word = ((offset + 8 * index as u64) ^ stamp.wrapping_mul(ODD)).wrapping_mul(ODD);
            *bytes = if index < 3 { stamp } else { word ^ (word >> 32) }.to_le_bytes();
        }
        match self {
            Self::Generated => {}
            Self::Stamped(pattern) => {
                repeat(pattern, 32, &mut sector[32..]);
                watermark::apply_at(&mut sector, 32);
            }
            Self::Pattern(pattern) => repeat(pattern, within, &mut sector),
        }
        sector
    }

    pub fn fill(self, data: &mut [u8], offset: u64, stamp: u64) {
        for (index, bytes) in data.as_chunks_mut().0.iter_mut().enumerate() {
            *bytes = self.sector((offset, index * SECTOR_BYTES), stamp);
        }
    }

    /// What each sector of `data` should be. Without a `stamp`, the data of any run is accepted.
    pub fn expected(
        self,
        data: &[u8],
        offset: u64,
        stamp: Option<u64>,
    ) -> impl Iterator<Item = [u8; SECTOR_BYTES]> {
        data.chunks_exact(SECTOR_BYTES).enumerate().map(move |(index, bytes)| {
            let [a, b, c] = array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
            self.sector(
                (offset, index * SECTOR_BYTES),
                stamp.unwrap_or((a & b) | (a & c) | (b & c)),
            )
        })
    }

    /// Checks data that was read at `offset`.
    pub fn check(self, data: &[u8], offset: u64, stamp: Option<u64>) -> Result<(), Mismatch> {
        let sectors = data.chunks_exact(SECTOR_BYTES).zip((offset..).step_by(SECTOR_BYTES));
        for ((bytes, at), expected) in sectors.zip(self.expected(data, offset, stamp)) {
            if bytes != expected {
                let index = bytes.iter().zip(expected).take_while(|(a, b)| **a == *b).count();
                let offset = at + index as u64;
                return Err(Mismatch { offset, expected: expected[index], found: bytes[index] });
            }
        }
        Ok(())
    }
}

/// Fills `into` with the repeated pattern, from its byte `skipped` on.
pub fn repeat(pattern: &[u8], skipped: usize, into: &mut [u8]) {
    let mut filled = pattern.len().min(into.len());
    for (index, byte) in into[..filled].iter_mut().enumerate() {
        *byte = pattern[(skipped + index) % pattern.len()];
    }
    while filled < into.len() {
        let more = filled.min(into.len() - filled);
        into.copy_within(..more, filled);
        filled += more;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(offset: u64, stamp: u64) -> Vec<u8> {
        let mut data = vec![0; 1024];
        Layout::Generated.fill(&mut data, offset, stamp);
        data
    }

    fn check(data: &[u8], offset: u64, stamp: Option<u64>) -> Result<(), Mismatch> {
        Layout::Generated.check(data, offset, stamp)
    }

    #[test]
    fn a_pattern_with_a_checksum_still_shows_a_stale_or_misplaced_sector() {
        let (layout, mut data) = (Layout::Stamped(b"abc"), [0; 512]);
        layout.fill(&mut data, 4096, 1);
        assert_eq!((&data[42..48], layout.check(&data, 4096, None)), (&b"abcabc"[..], Ok(())));
        assert!(
            layout.check(&data, 4096, Some(2)).is_err() && layout.check(&data, 0, None).is_err()
        );
        assert_eq!(watermark::find_foreign(&data, 0, &[]), None);
    }

    #[test]
    fn any_changed_bit_is_found_at_its_own_byte() {
        let good = written(8192, 77);
        for stamp in [None, Some(77)] {
            assert_eq!(check(&good, 8192, stamp), Ok(()));
            for bit in 0..good.len() * 8 {
                let mut data = good.clone();
                data[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(check(&data, 8192, stamp).unwrap_err().offset, 8192 + bit as u64 / 8);
            }
        }
    }

    #[test]
    fn stale_misplaced_and_blank_sectors_fail() {
        assert!(check(&written(0, 1), 0, Some(2)).is_err());
        assert!(check(&written(512, 1), 0, None).is_err());
        assert!(check(&[0; 512], 0, None).is_err());
    }
}
