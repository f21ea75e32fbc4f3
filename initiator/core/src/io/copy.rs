//! The source ranges of a copy, and which of them go into one Copy command.

use std::ops::Range;

use farblock_nvme::nvm::CopyRange;

use crate::types::{CopyLimits, Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct CopySources {
    /// For each source that is not empty, the offset that it is copied to, and its bytes.
    ranges: Vec<(u64, Range<u64>)>,
    destination: Range<u64>,
    limits: CopyLimits,
}

impl CopySources {
    /// A destination whose end overflows gets the greatest offset, which lies in no namespace.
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

    /// The smallest range that holds the sources and the destination.
    pub fn span(&self) -> Range<u64> {
        let sources = self.ranges.iter().map(|(_, source)| source).filter(|it| !it.is_empty());
        sources.fold(self.destination.clone(), |span, source| {
            span.start.min(source.start)..span.end.max(source.end)
        })
    }

    /// Checks each source, also with `check_range`, and keeps the limits for [`Self::list`].
    pub(super) fn check(
        &mut self,
        limits: CopyLimits,
        check_range: impl Fn(u64, u64) -> Result<()>,
    ) -> Result<()> {
        self.limits = limits;
        self.ranges.iter().try_for_each(|(_, source)| {
            let refuse = |why| Err(Error::Unsupported(format!("the source {source:?} {why}")));
            if source.is_empty() {
                return refuse("ends before it starts. Swap its ends");
            }
            check_range(source.start, source.end - source.start)?;
            if source.start < self.destination.end && self.destination.start < source.end {
                return refuse("overlaps the destination of the copy. Read and write it instead");
            }
            Ok(())
        })
    }

    /// The source list of one command that fills as much as it can of the `length` bytes at `to`.
    pub(super) fn list(&self, mut to: u64, length: u64, block_shift: u8) -> Vec<CopyRange> {
        let end = to + length.min(self.limits.total_bytes);
        let mut list = Vec::new();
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
