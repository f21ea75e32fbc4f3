//! What a caller asks of the workers.

use std::iter;
use std::ops::Range;

use super::job::MAX_CHILD_IO_BYTES;
use crate::io::IoKind;
use crate::reservation::Action;
use crate::types::{Bytes, Error, Loan, NamespaceInfo, Result};

/// An operation on the caller's memory. Reads and writes may have any size and alignment.
pub struct Request {
    pub(super) kind: IoKind,
    pub(super) offset: u64,
    pub(super) length: u64,
    /// The offsets and lengths of a read's other ranges, the last one first.
    pub(super) more: Vec<(u64, u64)>,
    /// What is sent, or where a read goes. A read without any has its data in its reply. For a
    /// report or a raw command, it is as long as what comes back.
    pub(super) memory: Loan,
}

impl Request {
    /// Reads any bytes.
    pub fn read(offset: u64, length: usize) -> Self {
        Self::new(IoKind::Read, offset, length as u64)
    }

    /// Fills all of `memory`.
    pub fn read_into(offset: u64, memory: Loan) -> Self {
        let length = memory.len();
        Self { memory, ..Self::read(offset, length) }
    }

    /// Fills `memory` with these offsets and lengths, one after the other.
    pub fn read_ranges(mut ranges: Vec<(u64, u64)>, memory: Loan) -> Result<Self> {
        let total = ranges.iter().fold(0, |sum: u64, range| sum.saturating_add(range.1));
        if total != memory.len() as u64 {
            let room = memory.len();
            let text =
                format!("the ranges have {total} bytes and the memory {room}. Make them equal");
            return Err(Error::Unsupported(text));
        }
        ranges.retain(|&(_, length)| length > 0);
        ranges.reverse();
        let (offset, length) = ranges.pop().unwrap_or_default();
        Ok(Self { more: ranges, memory, ..Self::new(IoKind::Read, offset, length) })
    }

    /// Writes any bytes. A `durable` write completes only once it is on stable media.
    pub fn write(offset: u64, memory: impl Into<Loan>, durable: bool) -> Self {
        let memory = memory.into();
        let length = memory.len() as u64;
        Self { memory, ..Self::new(IoKind::Write { durable }, offset, length) }
    }

    /// Zeroes any bytes. With `deallocate` the target may free their space.
    pub fn write_zeroes(offset: u64, length: u64, deallocate: bool) -> Self {
        Self::new(IoKind::WriteZeroes { deallocate }, offset, length)
    }

    /// Discards the whole blocks within any bytes.
    pub fn discard(offset: u64, length: u64) -> Self {
        Self::new(IoKind::Discard, offset, length)
    }

    /// Puts every completed write on stable media.
    pub fn flush() -> Self {
        Self::new(IoKind::Flush, 0, 0)
    }

    /// Writes `data` if the same blocks hold `expected`.
    pub fn compare_and_write(offset: u64, expected: &[u8], data: &[u8]) -> Result<Self> {
        if expected.len() != data.len() || data.is_empty() {
            let text = "what is compared and what is written differ in length, or are empty. Give \
                        the same number of blocks for both";
            return Err(Error::Unsupported(text.into()));
        }
        let kind = IoKind::CompareAndWrite { durable: false };
        Ok(Self::new(kind, offset, data.len() as u64).with_data([expected, data].concat()))
    }

    /// Changes a registration or the reservation.
    pub fn reserve(action: Action) -> Self {
        Self::new(IoKind::Reserve { action, persist: false }, 0, 0)
    }

    pub(crate) fn new(kind: IoKind, offset: u64, length: u64) -> Self {
        Self { kind, offset, length, more: Vec::new(), memory: Loan::default() }
    }

    pub(crate) fn with_data(self, data: impl Into<Bytes>) -> Self {
        Self { memory: data.into().into(), ..self }
    }

    pub(super) fn is_read(&self) -> bool {
        matches!(self.kind, IoKind::Read)
    }

    /// Whether it writes data or zeroes.
    pub fn is_write(&self) -> bool {
        matches!(self.kind, IoKind::Write { .. } | IoKind::WriteZeroes { .. })
    }

    /// Whether it is a flush.
    pub fn is_flush(&self) -> bool {
        matches!(self.kind, IoKind::Flush)
    }

    /// The bytes that it reads or writes, if they are one range.
    pub fn bytes(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.length)
    }

    /// Whether the worker fits it to whole blocks. Any other request goes to the engine as it is.
    pub(super) fn takes_any_bytes(&self) -> bool {
        self.is_read() || self.is_write() || matches!(self.kind, IoKind::Discard | IoKind::Verify)
    }

    /// Whether it changes only part of some block, which is then read and written back.
    pub(super) fn has_partial_block(&self, block_size: u32) -> bool {
        self.is_write()
            && self.length > 0
            && !(self.offset | self.length).is_multiple_of(block_size.into())
    }

    /// Refuses what the engine cannot judge, since it sees a large request only in parts.
    pub(super) fn check(&self, namespace: &NamespaceInfo) -> Result<()> {
        if !self.takes_any_bytes() && self.memory.len() > MAX_CHILD_IO_BYTES {
            return Err(Error::Unsupported(match self.kind {
                IoKind::CompareAndWrite { .. } => format!(
                    "the target cannot compare and write more than {} bytes at once",
                    namespace.max_compare_and_write_bytes
                ),
                _ => "one command carries at most 1 MiB of data. Send it in parts".into(),
            }));
        }
        let ranges = iter::once((self.offset, self.length)).chain(self.more.iter().rev().copied());
        for (offset, length) in ranges.clone() {
            self.kind.check_access(offset, length, namespace)?;
        }
        // Part of a block would have to be copied.
        if self.memory.slices().any(|slice| slice.is_dma_buf()) {
            let block_size = namespace.block_size;
            let slices = self.memory.slices().map(|slice| (self.offset, slice.len() as u64));
            let is_partial = |it: &(u64, u64)| !(it.0 | it.1).is_multiple_of(block_size.into());
            if let Some((offset, length)) = ranges.chain(slices).find(is_partial) {
                return Err(Error::Unaligned { offset, length, block_size });
            }
        }
        Ok(())
    }
}
