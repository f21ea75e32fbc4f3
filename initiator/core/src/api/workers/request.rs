//! What a caller can ask of a worker.

use std::ops::Range;

use crate::io::IoKind;
use crate::types::{Bytes, Error, NamespaceInfo};

/// The most data in one operation of a worker. A queue always finds a buffer of this size in the
/// end.
pub const MAX_CHILD_IO_BYTES: usize = 1 << 20;

/// An operation whose data is on the heap. Reads and writes may have any size and alignment.
pub struct Request {
    pub(super) kind: IoKind,
    pub(super) offset: u64,
    pub(super) length: u64,
    /// What is sent. For a report or a raw command, also the room for what comes back.
    pub(super) data: Bytes,
}

impl Request {
    /// Reads any bytes.
    pub fn read(offset: u64, length: usize) -> Self {
        Self::new(IoKind::Read, offset, length as u64)
    }

    /// Writes any bytes. A `durable` write completes only once it is on stable media.
    pub fn write(offset: u64, data: Bytes, durable: bool) -> Self {
        Self::new(IoKind::Write { durable }, offset, data.len() as u64).with_data(data)
    }

    /// Zeroes any bytes. With `deallocate` the target may free their space.
    pub fn write_zeroes(offset: u64, length: u64, deallocate: bool) -> Self {
        Self::new(IoKind::WriteZeroes { deallocate }, offset, length)
    }

    /// Puts every completed write on stable media.
    pub fn flush() -> Self {
        Self::new(IoKind::Flush, 0, 0)
    }

    pub(crate) fn new(kind: IoKind, offset: u64, length: u64) -> Self {
        Self { kind, offset, length, data: Bytes::new() }
    }

    pub(crate) fn with_data(self, data: impl Into<Bytes>) -> Self {
        Self { data: data.into(), ..self }
    }

    /// Whether it is a read.
    pub fn is_read(&self) -> bool {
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

    /// The bytes that it reads or writes.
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
    pub(super) fn check(&self, namespace: &NamespaceInfo) -> Result<(), Error> {
        if !self.takes_any_bytes() && self.data.len() > MAX_CHILD_IO_BYTES {
            return Err(Error::Unsupported(match self.kind {
                IoKind::CompareAndWrite { .. } => format!(
                    "the target cannot compare and write more than {} bytes at once",
                    namespace.max_compare_and_write_bytes
                ),
                _ => "one command carries at most 1 MiB of data. Send it in parts".into(),
            }));
        }
        self.kind.check_access(self.offset, self.length, namespace)
    }
}
