//! The holes of the files that `read` and `write` are given.

use std::fs::File;
use std::io::{self, Seek, Write};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The unit in which zeroes become holes.
const HOLE_BYTES: usize = 4096;

/// What comes next in a file.
#[derive(Debug, PartialEq)]
pub enum Extent {
    /// So many bytes, or up to the end, must be read.
    Data(u64),
    /// So many bytes were zeroes, and have been passed over.
    Hole(u64),
}

/// Looks at a regular file from its position, which goes to `offset` of a disk. A hole counts only in
/// whole `block`s of that disk, and for at most `longest` bytes.
pub fn next_extent(mut file: &File, offset: u64, block: u64, longest: u64) -> io::Result<Extent> {
    let here = file.stream_position()?;
    let distance = |found| match found {
        Err(Errno::NXIO) => Ok(file.metadata()?.len().saturating_sub(here)),
        found => io::Result::Ok(found? - here),
    };
    let hole = distance(seek(file, SeekFrom::Data(here)))?.min(longest) / block * block;
    let extent = if hole > 0 && offset.is_multiple_of(block) {
        Extent::Hole(hole)
    } else {
        let data = distance(seek(file, SeekFrom::Hole(here)))?.max(1);
        Extent::Data((offset + data).next_multiple_of(block) - offset)
    };
    seek(
        file,
        SeekFrom::Start(if let Extent::Hole(bytes) = extent { here + bytes } else { here }),
    )?;
    Ok(extent)
}

/// Adds `data` at the end of a regular file, and leaves holes for its zeroes.
pub fn append(mut file: &File, mut data: &[u8]) -> io::Result<()> {
    let mut end = file.stream_position()?;
    while !data.is_empty() {
        let (first, rest) = data.split_at(data.len().min(HOLE_BYTES - end as usize % HOLE_BYTES));
        let is_hole = is_zero(first);
        let alike = rest.chunks(HOLE_BYTES).take_while(|block| is_zero(block) == is_hole);
        let run =
            data.split_off(..first.len() + alike.map(<[u8]>::len).sum::<usize>()).expect("it fits");
        end += run.len() as u64;
        if is_hole {
            // A seek alone would do nothing for a file that was opened to append, or at its end.
            file.set_len(end)?;
            seek(file, SeekFrom::Start(end))?;
        } else {
            file.write_all(run)?;
        }
    }
    Ok(())
}

fn is_zero(bytes: &[u8]) -> bool {
    *bytes == [0; HOLE_BYTES][..bytes.len()]
}
