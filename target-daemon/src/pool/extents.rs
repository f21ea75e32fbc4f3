//! Where two files may differ, as the file system's own maps show.

use std::fs::File;
use std::io;
use std::ops::Range;

use fiemap::{Fiemap, FiemapExtentFlags as Flags};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::{Changes, push_range};

/// Nothing may write to either file meanwhile.
pub fn changes(base: Option<&File>, file: &File) -> io::Result<Changes> {
    // Blocks are in the maps only once they have been placed.
    [base, Some(file)].into_iter().flatten().try_for_each(File::sync_data)?;
    let data = data_ranges(file)?;
    let Some(base) = base else { return Ok(Changes { data, holes: Vec::new() }) };
    let holes = subtract(&data_ranges(base)?, &data);
    Ok(Changes {
        data: subtract(&data, &common(&shared_extents(base), &shared_extents(file))),
        holes,
    })
}

/// The first byte of data at or after `offset`.
pub fn next_data(file: &File, offset: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(None),
        start => Ok(Some(start?)),
    }
}

fn data_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (mut ranges, mut end) = (Vec::new(), 0);
    while let Some(start) = next_data(file, end)? {
        end = seek(file, SeekFrom::Hole(start))?;
        ranges.push(start..end);
    }
    Ok(ranges)
}

/// A range of a file, and what to add to its offsets to get those on the disk.
type Extent = (Range<u64>, u64);

/// The plain extents that another file has too. An extent that is missing here only counts as
/// changed, so a file system without FIEMAP is still compared correctly.
fn shared_extents(file: &File) -> Vec<Extent> {
    let is_plain = |flags: Flags| flags.difference(Flags::LAST).bits() == Flags::SHARED.bits();
    let extents = Fiemap::new(file).map_while(Result::ok).filter(|it| is_plain(it.fe_flags));
    let extent =
        |start: u64, length, physical: u64| (start..start + length, physical.wrapping_sub(start));
    extents.map(|it| extent(it.fe_logical, it.fe_length, it.fe_physical)).collect()
}

/// Where both files have the same blocks.
fn common(mut left: &[Extent], mut right: &[Extent]) -> Vec<Range<u64>> {
    let mut ranges = Vec::new();
    while let ([(a, a_shift), ..], [(b, b_shift), ..]) = (left, right) {
        if a_shift == b_shift {
            push_range(&mut ranges, a.start.max(b.start)..a.end.min(b.end));
        }
        if a.end <= b.end { left = &left[1..] } else { right = &right[1..] }
    }
    ranges
}

fn subtract(ranges: &[Range<u64>], taken: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut left = Vec::new();
    for range in ranges {
        let (first, mut start) = (taken.partition_point(|it| it.end <= range.start), range.start);
        for gap in taken[first..].iter().take_while(|it| it.start < range.end) {
            push_range(&mut left, start..gap.start);
            start = gap.end;
        }
        push_range(&mut left, start..range.end);
    }
    left
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A file as a model: each byte is in a hole, or on the disk with some shift.
    fn extents(bytes: &[Option<u64>]) -> Vec<Extent> {
        let mut end = 0;
        let extent = |run: &[Option<u64>]| {
            end += run.len() as u64;
            Some((end - run.len() as u64..end, run[0]?))
        };
        bytes.chunk_by(PartialEq::eq).filter_map(extent).collect()
    }

    proptest! {
        #[test]
        fn a_byte_counts_as_changed_exactly_when_it_is_on_other_blocks_than_the_bases(
            pairs in prop::collection::vec([prop::option::of(0..2_u64), prop::option::of(0..2_u64)], 0..40),
        ) {
            let [base, file] = [0, 1].map(|side| extents(&Vec::from_iter(pairs.iter().map(|it| it[side]))));
            let data = Vec::from_iter(file.iter().map(|it| it.0.clone()));
            let changed = subtract(&data, &common(&base, &file));
            for (at, [old, new]) in (0..).zip(pairs) {
                prop_assert_eq!(changed.iter().any(|it| it.contains(&at)), new.is_some() && new != old);
            }
        }
    }
}
