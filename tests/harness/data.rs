//! Making data, and looking at it where it is stored.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

const ALIGNMENT: usize = 4096;

/// Bytes that look random, and are the same for the same seed.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut random = Random::new(seed);
    let mut bytes = vec![0; length.next_multiple_of(8)];
    bytes.as_chunks_mut().0.fill_with(|| random.word().to_le_bytes());
    bytes.truncate(length);
    bytes
}

/// A seeded source of numbers (SplitMix64).
pub struct Random(u64);

impl Random {
    /// The sequence of this seed.
    pub fn new(seed: u64) -> Self {
        // Scrambled, so that no small seed's sequence is a shifted copy of another's.
        Self(Self(seed).word())
    }

    /// The next 64 bits.
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A number from 0 up to, but not including, `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.word() as usize % limit
    }
}

/// Expects equal bytes, and tells where they first differ instead of printing them all.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
        let end = found.len().min(at + 16);
        panic!("at byte {at}: found {:02x?}, not {:02x?}", &found[at..end], &expected[at..end]);
    }
}

/// A drive or file, used with O_DIRECT so that no cache can answer for it.
///
/// It takes no lock, so it can look at a drive that is being served.
pub struct Direct(File);

impl Direct {
    /// Opens `path` for reading and writing.
    #[track_caller]
    pub fn open(path: &str) -> Self {
        let file =
            OpenOptions::new().read(true).write(true).custom_flags(libc::O_DIRECT).open(path);
        Self(file.unwrap_or_else(|error| panic!("{path}: {error}")))
    }

    /// Reads whole blocks.
    #[track_caller]
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        self.try_read(offset, length).unwrap()
    }

    /// Writes whole blocks.
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.try_write(offset, bytes).unwrap();
    }

    /// Expects to find these whole blocks at `offset`.
    #[track_caller]
    pub fn assert_holds(&self, offset: usize, bytes: &[u8]) {
        assert_same(&self.read(offset, bytes.len()), bytes);
    }

    /// Reads whole blocks, where that may fail.
    pub fn try_read(&self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        let mut space = Vec::new();
        let buffer = aligned(&mut space, length);
        self.0.read_exact_at(buffer, offset as u64)?;
        Ok(buffer.to_vec())
    }

    /// Writes whole blocks, where that may fail.
    pub fn try_write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let mut space = Vec::new();
        let buffer = aligned(&mut space, bytes.len());
        buffer.copy_from_slice(bytes);
        self.0.write_all_at(buffer, offset as u64)
    }
}

fn aligned(space: &mut Vec<u8>, length: usize) -> &mut [u8] {
    *space = vec![0; length + ALIGNMENT];
    let start = space.as_ptr().align_offset(ALIGNMENT);
    &mut space[start..][..length]
}
