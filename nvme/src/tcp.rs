//! The headers of NVMe/TCP's protocol data units (PDUs).

use std::fmt;
use std::mem::offset_of;

use zerocopy::little_endian::{U16, U32};

use crate::{Command, Completion};

/// The size of a header digest or a data digest.
pub const DIGEST_BYTES: usize = 4;

/// The data that fits in the capsule of any admin or Fabrics command, whatever IOCCSZ says.
pub const ADMIN_IN_CAPSULE_BYTES: usize = 8192;

/// The size of the longest header.
pub const MAX_HEADER_BYTES: usize = size_of::<Initialize>();

codes! {
    /// The type of a PDU.
    pub struct PduKind {
        /// ICReq: [`Initialize`].
        INITIALIZE_REQUEST = 0,
        /// ICResp: [`Initialize`].
        INITIALIZE_RESPONSE = 1,
        /// H2CTermReq: [`Terminate`].
        HOST_TERMINATE = 2,
        /// C2HTermReq: [`Terminate`].
        TARGET_TERMINATE = 3,
        /// CapsuleCmd: [`CommandPdu`].
        COMMAND = 4,
        /// CapsuleResp: [`ResponsePdu`].
        RESPONSE = 5,
        /// H2CData: [`Transfer`].
        HOST_DATA = 6,
        /// C2HData: [`Transfer`].
        TARGET_DATA = 7,
        /// R2T: [`Transfer`].
        READY_TO_TRANSFER = 9,
    }
}

impl PduKind {
    /// The size of this type's header. `None` for an unknown type.
    pub fn header_bytes(self) -> Option<usize> {
        Some(match self {
            Self::INITIALIZE_REQUEST | Self::INITIALIZE_RESPONSE => size_of::<Initialize>(),
            Self::HOST_TERMINATE | Self::TARGET_TERMINATE => size_of::<Terminate>(),
            Self::COMMAND => size_of::<CommandPdu>(),
            Self::RESPONSE => size_of::<ResponsePdu>(),
            Self::HOST_DATA | Self::TARGET_DATA | Self::READY_TO_TRANSFER => size_of::<Transfer>(),
            _ => return None,
        })
    }

    /// Whether this type has digests on a connection that uses them.
    pub fn takes_digests(self) -> bool {
        self.0 >= Self::COMMAND.0
    }

    fn takes_data(self) -> bool {
        use PduKind as K;
        matches!(
            self,
            K::COMMAND | K::HOST_DATA | K::TARGET_DATA | K::HOST_TERMINATE | K::TARGET_TERMINATE
        )
    }
}

bits! {
    /// The flags of a PDU.
    pub struct PduFlags: u8 {
        /// HDGSTF: a digest follows the header.
        pub header_digest: bool,
        /// DDGSTF: a digest follows the data.
        pub data_digest: bool,
        /// LAST_PDU: this is the last data of its transfer.
        pub last: bool,
        /// SUCCESS: the command succeeded, and no response follows.
        pub success: bool,
        #[bits(4)]
        __: u8,
    }
}

bits! {
    /// The digests that a connection uses.
    pub struct Digests: u8 {
        /// Of headers.
        pub header: bool,
        /// Of data.
        pub data: bool,
        #[bits(6)]
        __: u8,
    }
}

wire! {
    /// CH: the start of every PDU.
    pub struct Common: 8 {
        /// Its type.
        pub kind: PduKind,
        /// Its flags.
        pub flags: PduFlags,
        /// HLEN.
        header_bytes: u8,
        /// PDO.
        data_offset: u8,
        /// PLEN.
        total_bytes: U32,
    }
}

/// The parts of a PDU, in the order in which they travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// Bytes of header.
    pub header: usize,
    /// Whether a digest follows the header.
    pub header_digest: bool,
    /// Bytes of padding before the data.
    pub padding: usize,
    /// Bytes of data.
    pub data: usize,
    /// Whether a digest follows the data.
    pub data_digest: bool,
}

impl Layout {
    /// Lays out a PDU whose data starts at a multiple of `alignment`, which is 4 to 128.
    ///
    /// # Panics
    /// If `kind` is unknown.
    pub fn new(kind: PduKind, data: usize, digests: Digests, alignment: usize) -> Self {
        let mut layout = Self {
            header: kind.header_bytes().expect("a known type of PDU"),
            header_digest: kind.takes_digests() && digests.header(),
            padding: 0,
            data,
            data_digest: kind.takes_digests() && digests.data() && data > 0,
        };
        if data > 0 && kind.takes_digests() && alignment > 4 {
            let end = layout.header_end();
            layout.padding = end.next_multiple_of(alignment) - end;
        }
        layout
    }

    /// Where the header and its digest end.
    pub fn header_end(&self) -> usize {
        self.header + usize::from(self.header_digest) * DIGEST_BYTES
    }

    fn total(&self) -> usize {
        self.header_end() + self.padding + self.data + usize::from(self.data_digest) * DIGEST_BYTES
    }
}

impl Common {
    /// The start of a PDU with this layout.
    pub fn new(kind: PduKind, flags: PduFlags, layout: &Layout) -> Self {
        let has_offset = layout.data > 0 && kind.takes_digests();
        Self {
            kind,
            flags: flags
                .with_header_digest(layout.header_digest)
                .with_data_digest(layout.data_digest),
            header_bytes: layout.header as u8,
            data_offset: if has_offset { (layout.header_end() + layout.padding) as u8 } else { 0 },
            total_bytes: (layout.total() as u32).into(),
        }
    }

    /// Checks the lengths and flags against each other and the connection's digests.
    pub fn layout(&self, digests: Digests) -> Result<Layout, Violation> {
        let bad = Violation::field;
        let header = self.kind.header_bytes().ok_or(bad(offset_of!(Self, kind)))?;
        if usize::from(self.header_bytes) != header {
            return Err(bad(offset_of!(Self, header_bytes)));
        }
        let mut layout = Layout::new(self.kind, 0, digests, 4);
        if self.flags.header_digest() != layout.header_digest {
            return Err(bad(offset_of!(Self, flags)));
        }
        let bad_length = bad(offset_of!(Self, total_bytes));
        let rest = (self.total_bytes.get() as usize).checked_sub(layout.header_end());
        let rest = rest.ok_or(bad_length)?;
        if rest == 0 {
            return Ok(layout);
        }
        if !self.kind.takes_data() {
            return Err(bad_length);
        }
        if self.kind.takes_digests() {
            let padding = usize::from(self.data_offset).checked_sub(layout.header_end());
            layout.padding = padding.ok_or(bad(offset_of!(Self, data_offset)))?;
            layout.data_digest = digests.data();
        }
        if self.flags.data_digest() != layout.data_digest {
            return Err(bad(offset_of!(Self, flags)));
        }
        let data = (self.total_bytes.get() as usize).checked_sub(layout.total());
        layout.data = data.filter(|&data| data > 0).ok_or(bad_length)?;
        Ok(layout)
    }
}

wire! {
    /// The first PDU in each direction.
    pub struct Initialize: 128 {
        /// The common header.
        pub common: Common,
        /// PFV: 0.
        pub version: U16,
        /// HPDA or CPDA: the sender wants data aligned to this many dwords, 0's based.
        pub alignment_less_one: u8,
        /// DGST: the digests that are asked for, or granted.
        pub digests: Digests,
        /// MAXR2T or MAXH2CDATA: from a host, R2Ts at once for each command, 0's based. From a
        /// target, the most data in one H2CData PDU.
        pub limit: U32,
        reserved: [u8; 112],
    }
}

impl Initialize {
    /// The alignment that the sender wants, in bytes, once the version has been checked.
    pub fn alignment(&self) -> Result<usize, Violation> {
        if self.version != 0 {
            Err(Violation::new(Fatal::UNSUPPORTED, offset_of!(Self, version)))
        } else if self.alignment_less_one > 31 {
            Err(Violation::field(offset_of!(Self, alignment_less_one)))
        } else {
            Ok((usize::from(self.alignment_less_one) + 1) * 4)
        }
    }
}

wire! {
    /// A command, which its data may follow.
    pub struct CommandPdu: 72 {
        /// The common header.
        pub common: Common,
        /// The SQE.
        pub command: Command,
    }
}

wire! {
    /// A completion.
    pub struct ResponsePdu: 24 {
        /// The common header.
        pub common: Common,
        /// The CQE.
        pub completion: Completion,
    }
}

wire! {
    /// Part of a command's data, or a request for it.
    pub struct Transfer: 24 {
        /// The common header.
        pub common: Common,
        /// CCCID: the command.
        pub command_id: U16,
        /// TTAG: the target's number for its R2T.
        pub tag: U16,
        /// DATAO or R2TO: where in the command's data this part starts.
        pub offset: U32,
        /// DATAL or R2TL: its size.
        pub length: U32,
        reserved: [u8; 4],
    }
}

impl Transfer {
    /// `length` bytes at `offset`. Its start is left for the sender to fill in.
    pub fn new(command_id: u16, tag: u16, offset: usize, length: usize) -> Self {
        Self {
            command_id: command_id.into(),
            tag: tag.into(),
            offset: (offset as u32).into(),
            length: (length as u32).into(),
            ..Self::default()
        }
    }
}

wire! {
    /// The last PDU of a connection that broke the rules. The offending header follows.
    pub struct Terminate: 24 {
        /// The common header.
        pub common: Common,
        /// FES: which rule.
        pub fatal: Fatal,
        reserved_9: u8,
        /// FEI: the offset of the offending field.
        pub field: U32,
        reserved_14: [u8; 10],
    }
}

codes! {
    /// The kinds of violation that end a connection.
    pub struct Fatal {
        /// A header has an invalid field.
        HEADER_FIELD = 1,
        /// The PDU was not expected.
        SEQUENCE = 2,
        /// A header doesn't match its digest.
        HEADER_DIGEST = 3,
        /// Data lies outside what was asked for.
        OUT_OF_RANGE = 4,
        /// There is more data than allowed.
        LIMIT_EXCEEDED = 5,
        /// A parameter is not supported.
        UNSUPPORTED = 6,
    }
}

/// A breach of the protocol that ends a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation {
    /// Its kind.
    pub fatal: Fatal,
    /// The offset of the offending field, where the kind has one.
    pub field: u32,
}

impl Violation {
    fn new(fatal: Fatal, offset: usize) -> Self {
        Self { fatal, field: offset as u32 }
    }

    /// The header's field at `offset` is invalid.
    pub fn field(offset: usize) -> Self {
        Self::new(Fatal::HEADER_FIELD, offset)
    }
}

impl From<Fatal> for Violation {
    fn from(fatal: Fatal) -> Self {
        Self::new(fatal, 0)
    }
}

impl From<Violation> for Terminate {
    fn from(Violation { fatal, field }: Violation) -> Self {
        Self { fatal, field: field.into(), ..Self::default() }
    }
}

impl From<Terminate> for Violation {
    fn from(terminate: Terminate) -> Self {
        Self { fatal: terminate.fatal, field: terminate.field.get() }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fatal, field } = *self;
        match fatal {
            Fatal::HEADER_FIELD => write!(f, "invalid field at byte {field} of a PDU header"),
            Fatal::SEQUENCE => f.write_str("a PDU out of sequence"),
            Fatal::HEADER_DIGEST => f.write_str("wrong header digest"),
            Fatal::OUT_OF_RANGE => f.write_str("data outside the requested range"),
            Fatal::LIMIT_EXCEEDED => f.write_str("too much data in one PDU"),
            Fatal::UNSUPPORTED => write!(f, "unsupported parameter at byte {field} of a PDU"),
            Fatal(other) => write!(f, "fatal error {other}"),
        }
    }
}
