//! The data that `verify` writes, and its check.
//!
//! Each sector is computed from its offset and a stamp, which identifies the run and the pass. So a
//! reader may use any block size, overlapping writes of one pass agree, and a damaged, misplaced or
//! stale sector shows its first wrong byte. A sector starts with three copies of its stamp, so that
//! a later run can recover the stamp even if one copy is damaged.

use std::array;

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

fn sector(offset: u64, stamp: u64) -> [[u8; 8]; SECTOR_BYTES / 8] {
    array::from_fn(|index| {
        let word = ((offset + 8 * index as u64) ^ stamp.wrapping_mul(ODD)).wrapping_mul(ODD);
        if index < 3 { stamp } else { word ^ (word >> 32) }.to_le_bytes()
    })
}

pub fn fill(data: &mut [u8], offset: u64, stamp: u64) {
    for (bytes, at) in data.chunks_exact_mut(SECTOR_BYTES).zip((offset..).step_by(SECTOR_BYTES)) {
        bytes.copy_from_slice(sector(at, stamp).as_flattened());
    }
}

/// Checks data that was read at `offset`. Without a `stamp`, the data of any run is accepted.
pub fn check(data: &[u8], offset: u64, stamp: Option<u64>) -> Result<(), Mismatch> {
    for (bytes, at) in data.chunks_exact(SECTOR_BYTES).zip((offset..).step_by(SECTOR_BYTES)) {
        let [a, b, c] = array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
        let expected = sector(at, stamp.unwrap_or((a & b) | (a & c) | (b & c)));
        let expected = expected.as_flattened();
        if bytes != expected {
            let index = bytes.iter().zip(expected).take_while(|(a, b)| a == b).count();
            let offset = at + index as u64;
            return Err(Mismatch { offset, expected: expected[index], found: bytes[index] });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(offset: u64, stamp: u64) -> Vec<u8> {
        let mut data = vec![0; 1024];
        fill(&mut data, offset, stamp);
        data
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
