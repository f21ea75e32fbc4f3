//! The command and the completion, which every command set shares.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::fabrics::{self, FabricsType};
use crate::{Sgl, Status};

wire! {
    /// SQE: a submission queue entry.
    pub struct Command: 64 {
        /// OPC: what to do. Its meaning depends on the kind of queue.
        pub opcode: u8,
        /// Fusing, and the kind of data pointer.
        pub flags: CommandFlags,
        /// CID: the host's number for this command. Opaque to the target.
        pub id: U16,
        /// NSID: the namespace. In a Fabrics command its first byte is the command's type.
        pub nsid: U32,
        /// Dwords 2 and 3.
        pub dwords_2_3: [U32; 2],
        metadata: U64,
        /// DPTR, as SGL1: where the data is.
        pub sgl: Sgl,
        /// CDW10 to CDW15: dwords 10 to 15. [`Command::arguments`] gives them names.
        pub dwords: [U32; 6],
    }
}

bits! {
    /// The second byte of a command.
    pub struct CommandFlags: u8 {
        /// FUSE: 1 and 2 mark the halves of a fused pair.
        #[bits(2)]
        pub fuse: u8,
        #[bits(4)]
        __: u8,
        /// PSDT. Fabrics demand [`CommandFlags::SGL`].
        #[bits(2)]
        pub pointer_kind: u8,
    }
}

impl CommandFlags {
    /// The `pointer_kind` of a scatter-gather list.
    pub const SGL: u8 = 1;
    /// The `fuse` of a pair's Compare.
    pub const FIRST: u8 = 1;
    /// The `fuse` of its Write, which must come next on the queue.
    pub const SECOND: u8 = 2;
}

/// A named layout of dwords 10 to 15.
pub trait Arguments: FromBytes + IntoBytes + Immutable {}

arguments!([U32; 6]);

/// Which way a command's data travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The command has no data.
    None,
    /// From host to target.
    ToTarget,
    /// From target to host.
    ToHost,
    /// Both ways, which no fabric can carry.
    Both,
}

impl Command {
    /// A command with no ID and no data yet: the transport fills those in.
    pub fn new(opcode: u8, nsid: u32, arguments: impl Arguments) -> Self {
        let mut command = Self {
            opcode,
            flags: CommandFlags::new().with_pointer_kind(CommandFlags::SGL),
            nsid: nsid.into(),
            ..Self::default()
        };
        command.dwords.as_mut_bytes().copy_from_slice(arguments.as_bytes());
        command
    }

    /// Dwords 10 to 15, read in the given layout.
    #[inline]
    pub fn arguments<A: Arguments>(&self) -> A {
        A::read_from_bytes(self.dwords.as_bytes()).expect("arguments are 24 bytes")
    }

    /// The type of this command, if it is a Fabrics command.
    #[inline]
    pub fn fabrics_type(&self) -> Option<FabricsType> {
        (self.opcode == fabrics::OPCODE).then(|| FabricsType(self.nsid.to_bytes()[0]))
    }

    /// Which way the data travels, as the opcode encodes it.
    #[inline]
    pub fn direction(&self) -> Direction {
        match self.fabrics_type().map_or(self.opcode, |kind| kind.0) % 4 {
            0 => Direction::None,
            1 => Direction::ToTarget,
            2 => Direction::ToHost,
            _ => Direction::Both,
        }
    }
}

wire! {
    /// CQE: a completion queue entry.
    pub struct Completion: 16 {
        /// Dwords 0 and 1, whose meaning depends on the command.
        pub result: U64,
        /// SQHD: how far the target has consumed the submission queue.
        pub queue_head: U16,
        /// SQID: the queue that carried the command.
        pub queue_id: U16,
        /// CID: the ID of the command.
        pub id: U16,
        status_and_phase: U16,
    }
}

impl Completion {
    /// The answer to command `id`.
    pub fn new(id: u16, status: Status, result: u64) -> Self {
        Self::on_queue(id, status, result, 0, 0)
    }

    /// The same, with SQID and SQHD.
    #[inline]
    pub fn on_queue(id: u16, status: Status, result: u64, queue_id: u16, queue_head: u16) -> Self {
        // A processor stalls when it reads as one word what it has just written in pieces.
        let fields = [status.into_bits() << 1, id, queue_id, queue_head];
        let rest = fields.into_iter().fold(0, |rest, field| rest << 16 | u64::from(field));
        zerocopy::transmute!([U64::new(result), U64::new(rest)])
    }

    /// How the command ended.
    #[inline]
    pub fn status(&self) -> Status {
        Status::from_bits(self.status_and_phase.get() >> 1)
    }
}
