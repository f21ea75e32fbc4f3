//! What can be asked of the engine, what comes back, and whether a namespace can take it.

use std::ops::Range;
use std::sync::Arc;

use derive_more::{Deref, DerefMut};
use farblock_fabric::{Buf, UserSlice};
use farblock_nvme::Direction;

use super::copy::CopySources;
use crate::types::reservation::Action;
use crate::types::{Command, Error, Memory, NamespaceInfo, Result, raw};

/// Memory from a [`Queue`](crate::polled::Queue), for use with that queue alone. Dropping it gives
/// it back.
#[derive(Debug, Deref, DerefMut)]
#[deref(forward)]
#[deref_mut(forward)]
pub struct Buffer(pub(crate) Buf);

/// What to do to a namespace. Offsets and lengths are in bytes, and must be whole blocks.
///
/// Operations that are under way at the same time take effect in any order.
#[derive(Debug)]
#[non_exhaustive]
pub enum Operation {
    /// Fill a buffer.
    Read {
        /// Where from.
        offset: u64,
        /// The destination.
        buffer: Buffer,
    },
    /// Write a buffer.
    Write {
        /// Where to.
        offset: u64,
        /// The source.
        buffer: Buffer,
        /// Complete only once the data is on stable media.
        durable: bool,
    },
    /// Fill the application's own memory, one piece after the other. Each is whole blocks. Over
    /// RDMA, what is not [registered](crate::polled::Subsystem::register) is copied.
    ReadInto {
        /// Where from.
        offset: u64,
        /// The destination: at most [`MAX_PIECES`](crate::polled::Queue::MAX_PIECES).
        memory: Vec<Memory>,
    },
    /// Write the application's own memory, in the same way.
    WriteFrom {
        /// Where to.
        offset: u64,
        /// The source.
        memory: Vec<Memory>,
        /// Complete only once the data is on stable media.
        durable: bool,
    },
    /// Put every write that has completed on stable media. It ends in [`Error::WritesLost`] if the
    /// target may have lost one.
    Flush,
    /// Say that a range is no longer needed. Its contents become unspecified.
    Discard {
        /// Where.
        offset: u64,
        /// How much.
        length: u64,
    },
    /// Make a range read as zeroes.
    WriteZeroes {
        /// Where.
        offset: u64,
        /// How much.
        length: u64,
        /// Let the target free its space.
        deallocate: bool,
    },
    /// Write blocks only if they hold what is expected, with no other host's write in between.
    ///
    /// It covers at most [`max_compare_and_write_bytes`][most], and never takes effect twice. It
    /// may end in [`Error::Miscompare`] or [`Error::OutcomeUnknown`].
    ///
    /// [most]: crate::NamespaceInfo::max_compare_and_write_bytes
    CompareAndWrite {
        /// Where.
        offset: u64,
        /// Its first half is what must be there, and its second half is what is written.
        buffer: Buffer,
        /// Complete only once the data is on stable media.
        durable: bool,
    },
    /// Have the target copy ranges of the namespace, one after the other, to one place in it.
    Copy {
        /// Where from. None may overlap the destination.
        sources: Vec<Range<u64>>,
        /// Where to.
        offset: u64,
        /// Complete only once the copy is on stable media.
        durable: bool,
    },
    /// Have the target check that a range can be read.
    Verify {
        /// Where.
        offset: u64,
        /// How much.
        length: u64,
    },
    /// Change the namespace's reservations.
    Reserve(Action),
    /// Fill a buffer for [`Report::decode`](crate::reservation::Report::decode).
    ReportReservations {
        /// The destination: 64 bytes, and 64 more for each registrant.
        buffer: Buffer,
    },
    /// Any I/O command. It is neither split nor sent twice.
    Raw {
        /// Its opcode and dwords. The queue fills in the rest.
        command: Command,
        /// Its data, which is sent or filled as the opcode says.
        buffer: Option<Buffer>,
    },
}

/// An operation that is over. Nothing touches its buffer any more.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completed {
    /// What it was submitted with.
    pub token: u64,
    /// How it ended. The number is the result of a raw command.
    pub result: Result<u64>,
    /// Its buffer, if it had one.
    pub buffer: Option<Buffer>,
    /// Its pieces of the application's memory, if it had any.
    pub memory: Vec<Memory>,
}

/// What an operation does. Every layer of the crate uses this, and adds an offset, a length and
/// data. The data of a compare-and-write is what is compared, followed by what is written.
#[derive(Clone, Debug, Default)]
pub(crate) enum IoKind {
    #[default]
    Read,
    Write {
        durable: bool,
    },
    Flush,
    Discard,
    WriteZeroes {
        deallocate: bool,
    },
    CompareAndWrite {
        durable: bool,
    },
    Copy {
        sources: Arc<CopySources>,
        durable: bool,
    },
    Verify,
    Reserve {
        action: Action,
        persist: bool,
    },
    ReportReservations,
    Raw(Box<Command>),
}

impl IoKind {
    /// A copy of `sources` to `offset`, and its length.
    pub fn copy(sources: Vec<Range<u64>>, offset: u64, durable: bool) -> (Self, u64) {
        let sources = Arc::new(CopySources::new(sources, offset));
        let length = sources.bytes();
        (Self::Copy { sources, durable }, length)
    }

    /// Whether it could undo a newer write if it ran late, or change who may write.
    #[inline]
    pub fn needs_fence(&self) -> bool {
        match self {
            Self::Read | Self::Flush | Self::Verify | Self::ReportReservations => false,
            Self::Raw(command) => command.direction() != Direction::ToHost,
            _ => true,
        }
    }

    /// If it writes blocks, whether it asks for stable media (FUA).
    #[inline]
    pub fn durability(&self) -> Option<bool> {
        match *self {
            Self::Write { durable }
            | Self::CompareAndWrite { durable }
            | Self::Copy { durable, .. } => Some(durable),
            Self::WriteZeroes { .. } | Self::Discard => Some(false),
            _ => None,
        }
    }

    /// Whether it concerns a range of blocks, and so does nothing if that is empty.
    #[inline]
    pub fn has_range(&self) -> bool {
        !matches!(
            self,
            Self::Flush | Self::Reserve { .. } | Self::ReportReservations | Self::Raw(_)
        )
    }

    /// Whether it could have another effect the second time.
    pub(super) fn must_not_repeat(&self) -> bool {
        matches!(self, Self::CompareAndWrite { .. } | Self::Reserve { .. })
    }

    /// Whether its commands carry a list that the engine makes, in place of the caller's data.
    #[inline]
    pub(super) fn has_list(&self) -> bool {
        matches!(self, Self::Discard | Self::Copy { .. } | Self::Reserve { .. })
    }

    /// Refuses a write to a read-only namespace, and a range that passes the end.
    #[inline(always)]
    pub fn check_access(&self, offset: u64, length: u64, namespace: &NamespaceInfo) -> Result<()> {
        let size = namespace.size_bytes;
        if namespace.read_only && self.durability().is_some() {
            Err(Error::ReadOnly)
        } else if offset.checked_add(length).is_none_or(|end| end > size) {
            Err(Error::OutOfRange { offset, length, size })
        } else {
            Ok(())
        }
    }
}

/// An [`Operation`] as the engine takes it. The offset and the length are in bytes.
pub(crate) struct BlockIo {
    pub kind: IoKind,
    pub offset: u64,
    pub length: u64,
    pub buffer: Option<Buffer>,
    /// The application's own memory, in place of a buffer.
    pub user: Option<UserSlice>,
}

impl Operation {
    /// What the engine takes, and the memory that the operation keeps until it has ended.
    pub(crate) fn into_parts(self) -> (BlockIo, Vec<Memory>) {
        use Operation as Op;
        let without_data = BlockIo::without_data;
        let without_range = |kind, buffer| BlockIo { buffer, ..without_data(kind, 0, 0) };
        let operation = match self {
            Op::ReadInto { offset, memory } => {
                return (without_data(IoKind::Read, offset, 0), memory);
            }
            Op::WriteFrom { offset, memory, durable } => {
                return (without_data(IoKind::Write { durable }, offset, 0), memory);
            }
            Op::Read { offset, buffer } => BlockIo::transfer(IoKind::Read, offset, buffer),
            Op::Write { offset, buffer, durable } => {
                BlockIo::transfer(IoKind::Write { durable }, offset, buffer)
            }
            Op::CompareAndWrite { offset, buffer, durable } => {
                let (kind, length) = (IoKind::CompareAndWrite { durable }, buffer.len() as u64 / 2);
                BlockIo { length, ..BlockIo::transfer(kind, offset, buffer) }
            }
            Op::Discard { offset, length } => without_data(IoKind::Discard, offset, length),
            Op::Verify { offset, length } => without_data(IoKind::Verify, offset, length),
            Op::WriteZeroes { offset, length, deallocate } => {
                without_data(IoKind::WriteZeroes { deallocate }, offset, length)
            }
            Op::Copy { sources, offset, durable } => {
                let (kind, length) = IoKind::copy(sources, offset, durable);
                without_data(kind, offset, length)
            }
            Op::Flush => without_range(IoKind::Flush, None),
            Op::Reserve(action) => without_range(IoKind::Reserve { action, persist: false }, None),
            Op::ReportReservations { buffer } => {
                without_range(IoKind::ReportReservations, Some(buffer))
            }
            Op::Raw { command, buffer } => without_range(IoKind::Raw(command.into()), buffer),
        };
        (operation, Vec::new())
    }
}

impl BlockIo {
    #[inline(always)]
    pub fn without_data(kind: IoKind, offset: u64, length: u64) -> Self {
        Self { kind, offset, length, buffer: None, user: None }
    }

    /// A read or write of all of `memory`.
    #[inline(always)]
    pub fn of_user(kind: IoKind, offset: u64, memory: UserSlice) -> Self {
        Self { kind, offset, length: memory.len() as u64, buffer: None, user: Some(memory) }
    }

    /// A read or write of all of `buffer`.
    #[inline(always)]
    pub fn transfer(kind: IoKind, offset: u64, buffer: Buffer) -> Self {
        Self { kind, offset, length: buffer.0.len() as u64, buffer: Some(buffer), user: None }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.length == 0 && self.kind.has_range()
    }

    /// Refuses what the namespace cannot do, and fits the rest to what it can.
    #[inline(always)]
    pub(super) fn check(&mut self, namespace: &NamespaceInfo) -> Result<()> {
        check_blocks(&self.kind, self.offset, self.length, namespace)?;
        match self.kind {
            IoKind::Read | IoKind::Write { .. } => Ok(()),
            _ => self.check_abilities(namespace),
        }
    }

    #[inline(never)]
    fn check_abilities(&mut self, namespace: &NamespaceInfo) -> Result<()> {
        let cannot = |what: &str| Err(Error::Unsupported(format!("the target cannot {what}")));
        let data_bytes = self.buffer.as_ref().map_or(0, |buffer| buffer.len());
        let mdts = namespace.max_transfer_bytes as usize;
        let max_compared = u64::from(namespace.max_compare_and_write_bytes);
        match &mut self.kind {
            IoKind::Discard if !namespace.can_discard => cannot("discard"),
            IoKind::Verify if !namespace.can_verify => cannot("verify. Read instead"),
            IoKind::WriteZeroes { .. } if !namespace.can_write_zeroes => {
                cannot("zero blocks by itself. Write zeroes instead")
            }
            IoKind::WriteZeroes { deallocate } => {
                *deallocate &= namespace.zeroes_can_deallocate;
                Ok(())
            }
            IoKind::Copy { .. } if !namespace.can_copy => cannot("copy. Read and write instead"),
            IoKind::Copy { sources, .. } => Arc::make_mut(sources)
                .check(namespace.copy_limits, |offset, length| {
                    check_blocks(&IoKind::Read, offset, length, namespace)
                }),
            IoKind::CompareAndWrite { .. } if max_compared == 0 => cannot("compare and write"),
            IoKind::CompareAndWrite { .. }
                if self.length > max_compared || !data_bytes.is_multiple_of(2) =>
            {
                cannot(&format!(
                    "compare and write that. Give two equal halves of at most {max_compared} bytes"
                ))
            }
            IoKind::Reserve { .. } | IoKind::ReportReservations if !namespace.can_reserve => {
                cannot("reserve this namespace. Export it from a target that has reservations")
            }
            IoKind::Reserve { persist, .. } => {
                *persist = namespace.can_persist_reservations;
                Ok(())
            }
            IoKind::ReportReservations
                if !(1..=mdts).contains(&data_bytes) || !data_bytes.is_multiple_of(4) =>
            {
                cannot(&format!("report {data_bytes} bytes. Use a multiple of 4, up to {mdts}"))
            }
            IoKind::Raw(command) if !raw::can_carry(command, data_bytes, mdts) => {
                cannot("take so much data with that command")
            }
            _ => Ok(()),
        }
    }
}

#[inline(always)]
fn check_blocks(kind: &IoKind, offset: u64, length: u64, namespace: &NamespaceInfo) -> Result<()> {
    let block_size = namespace.block_size;
    if (offset | length) & u64::from(block_size - 1) != 0 {
        return Err(Error::Unaligned { offset, length, block_size });
    }
    kind.check_access(offset, length, namespace)
}
