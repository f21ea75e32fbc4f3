//! What a caller can ask of a worker, and whether a namespace can take it.

use std::ops::Range;

use super::MAX_CHILD_IO_BYTES;
use crate::reservation::Action;
use crate::{Bytes, Command, Error, NamespaceInfo};

/// Offsets and lengths are in bytes. Only a copy and a compare-and-write need whole blocks.
#[expect(missing_docs, reason = "front ends use the methods")]
pub enum Request {
    Read {
        offset: u64,
        length: usize,
    },
    Write {
        offset: u64,
        data: Bytes,
        durable: bool,
    },
    WriteZeroes {
        offset: u64,
        length: u64,
        deallocate: bool,
    },
    Discard {
        offset: u64,
        length: u64,
    },
    Flush,
    /// The first half of `halves` is what must be there.
    CompareAndWrite {
        offset: u64,
        halves: Vec<u8>,
    },
    Copy {
        sources: Vec<Range<u64>>,
        offset: u64,
    },
    Verify {
        offset: u64,
        length: u64,
    },
    Reserve(Action),
    /// At most so many bytes of the report on reservations.
    Report {
        length: usize,
    },
    Raw {
        command: Command,
        data: Vec<u8>,
    },
}

impl Request {
    /// Reads any bytes.
    pub fn read(offset: u64, length: usize) -> Self {
        Self::Read { offset, length }
    }

    /// Writes any bytes. A `durable` write completes only once it is on stable media.
    pub fn write(offset: u64, data: Bytes, durable: bool) -> Self {
        Self::Write { offset, data, durable }
    }

    /// Zeroes any bytes. With `deallocate` the target may free their space.
    pub fn write_zeroes(offset: u64, length: u64, deallocate: bool) -> Self {
        Self::WriteZeroes { offset, length, deallocate }
    }

    /// Puts every completed write on stable media.
    pub fn flush() -> Self {
        Self::Flush
    }

    /// Whether it is a read.
    pub fn is_read(&self) -> bool {
        matches!(self, Self::Read { .. })
    }

    /// Whether it writes data or zeroes.
    pub fn is_write(&self) -> bool {
        matches!(self, Self::Write { .. } | Self::WriteZeroes { .. })
    }

    /// Whether it is a flush.
    pub fn is_flush(&self) -> bool {
        matches!(self, Self::Flush)
    }

    /// The bytes that it reads or writes.
    pub fn bytes(&self) -> Range<u64> {
        let (offset, length) = match *self {
            Self::Read { offset, length } => (offset, length as u64),
            Self::Write { offset, ref data, .. } => (offset, data.len() as u64),
            Self::WriteZeroes { offset, length, .. } => (offset, length),
            _ => (0, 0),
        };
        offset..offset.saturating_add(length)
    }

    /// Whether it goes to the queue as it is, to be judged there.
    pub(super) fn is_one_operation(&self) -> bool {
        use Request::*;
        !matches!(
            self,
            Read { .. } | Write { .. } | WriteZeroes { .. } | Discard { .. } | Verify { .. }
        )
    }

    /// Whether it changes only part of some block, which is then read and written back.
    pub(super) fn has_partial_block(&self, block_size: u32) -> bool {
        let (offset, length) = match *self {
            Self::Write { offset, ref data, .. } => (offset, data.len() as u64),
            Self::WriteZeroes { offset, length, .. } => (offset, length),
            _ => return false,
        };
        length > 0 && !(offset | length).is_multiple_of(block_size.into())
    }

    /// The bytes concerned, if the namespace can take the request.
    pub(super) fn check(&self, namespace: &NamespaceInfo) -> Result<Range<u64>, Error> {
        let most_compared = namespace.max_compare_and_write_bytes as usize;
        let refuse = |text: &str| Err(Error::Unsupported(text.into()));
        let (offset, length) = match *self {
            Self::Raw { ref data, .. } if data.len() > MAX_CHILD_IO_BYTES => {
                return refuse("a raw command carries at most 1 MiB of data. Send it in parts");
            }
            Self::Flush | Self::Raw { .. } | Self::Reserve(_) | Self::Report { .. } => (0, 0),
            Self::Read { offset, length } => (offset, length as u64),
            Self::Verify { offset, length } => (offset, length),
            _ if namespace.read_only => return Err(Error::ReadOnly),
            Self::Write { offset, ref data, .. } => (offset, data.len() as u64),
            Self::WriteZeroes { offset, length, .. } | Self::Discard { offset, length } => {
                (offset, length)
            }
            Self::CompareAndWrite { .. } if most_compared == 0 => {
                return refuse("the target cannot compare and write");
            }
            Self::CompareAndWrite { offset, ref halves } => match halves.len() / 2 {
                length if (1..=most_compared).contains(&length) => (offset, length as u64),
                _ => {
                    return refuse(&format!(
                        "the target cannot compare and write that. Give from one block to \
                         {most_compared} bytes"
                    ));
                }
            },
            Self::Copy { ref sources, offset } => {
                let lengths = sources.iter().map(|it| it.end.saturating_sub(it.start));
                (offset, lengths.fold(0, u64::saturating_add))
            }
        };
        let (size, block) = (namespace.size_bytes, u64::from(namespace.block_size));
        let end = offset.checked_add(length).filter(|&end| end <= size);
        let end = end.ok_or(Error::OutOfRange { offset, length, size })?;
        Ok(match self {
            Self::Discard { .. } => offset.next_multiple_of(block)..end - end % block,
            _ => offset..end,
        })
    }
}
