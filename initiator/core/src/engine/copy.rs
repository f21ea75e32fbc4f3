//! A copy's sources, and which of them go into one command.

use std::ops::Range;

use farblock_nvme::nvm::CopyRange;

use crate::Error;
use crate::info::CopyLimits;

#[derive(Debug)]
pub(super) struct Sources {
    /// Each that is not empty, after the offset that it is copied to.
    ranges: Vec<(u64, Range<u64>)>,
    destination: Range<u64>,
    limits: CopyLimits,
}

impl Sources {
    /// A sum that overflows is left at the greatest offset, which lies in no namespace.
    pub(super) fn new(sources: Vec<Range<u64>>, offset: u64) -> Self {
        let mut end = offset;
        let place = |source: Range<u64>| {
            let to = end;
            end = end.saturating_add(source.end.saturating_sub(source.start));
            (to, source)
        };
        let ranges = sources.into_iter().filter(|it| it.start != it.end).map(place).collect();
        let limits = CopyLimits { ranges: 1, range_bytes: 0, total_bytes: 0 };
        Self { ranges, destination: offset..end, limits }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.destination.end - self.destination.start
    }

    /// `fits` judges an offset and a length.
    pub(super) fn check(
        &mut self,
        limits: CopyLimits,
        fits: impl Fn(u64, u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.limits = limits;
        self.ranges.iter().try_for_each(|(_, source)| {
            let refuse = |why| Err(Error::Unsupported(format!("the source {source:?} {why}")));
            if source.is_empty() {
                return refuse("ends before it starts. Swap its ends");
            }
            fits(source.start, source.end - source.start)?;
            if source.start < self.destination.end && self.destination.start < source.end {
                return refuse("overlaps the destination of the copy. Read and write it instead");
            }
            Ok(())
        })
    }

    /// The list of one command, for as much of the `length` bytes at `to` as that can fill.
    pub(super) fn list(&self, mut to: u64, length: u64, block_shift: u8) -> Vec<CopyRange> {
        let (end, mut list) = (to + length.min(self.limits.total_bytes), Vec::new());
        while to < end && list.len() < self.limits.ranges {
            let (place, source) = &self.ranges[self.ranges.partition_point(|it| it.0 <= to) - 1];
            let from = source.start + (to - place);
            let bytes = (source.end - from).min(end - to).min(self.limits.range_bytes);
            list.push(CopyRange::new(from >> block_shift, (bytes >> block_shift) as u32));
            to += bytes;
        }
        list
    }
}
