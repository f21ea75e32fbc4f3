//! Making a range of a file or thin device read as zeroes, and freeing its space.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};

use crate::ioctls;

const PIECE_BYTES: u64 = 1 << 20;

/// A thin pool frees nothing smaller.
const MIN_DISCARD_BYTES: u64 = 64 << 10;

/// `file` must be open for reading and writing, without O_DIRECT.
pub fn zero(file: &File, range: Range<u64>) -> io::Result<()> {
    if range.is_empty() {
        return Ok(());
    } else if file.metadata()?.is_file() {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if fallocate(file, mode, range.start, range.end - range.start).is_ok() {
            return Ok(());
        }
    } else if range.end - range.start >= MIN_DISCARD_BYTES {
        // A discard promises nothing of the contents, so they are read back. It may zero cached
        // pages where the device keeps its bytes, so the cache must go first.
        _ = ioctls::discard(file.as_fd(), range.start, range.end - range.start);
        file.sync_data()?;
        fadvise(file, 0, None, Advice::DontNeed)?;
    }
    let mut buffer = vec![0; PIECE_BYTES.min(range.end - range.start) as usize];
    for offset in range.clone().step_by(PIECE_BYTES as usize) {
        let piece = &mut buffer[..PIECE_BYTES.min(range.end - offset) as usize];
        file.read_exact_at(piece, offset)?;
        if !is_zero(piece) {
            piece.fill(0);
            file.write_all_at(piece, offset)?;
        }
    }
    Ok(())
}

pub fn is_zero(bytes: &[u8]) -> bool {
    // This compares with `memcmp`, which is far quicker than a loop over the bytes.
    bytes.split_first().is_none_or(|(&first, rest)| first == 0 && rest == &bytes[..rest.len()])
}
