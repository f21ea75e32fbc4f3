//! From bytes to PDUs.
//!
//! Small PDUs are read many at a time into a buffer that all connections of a thread
//! share, so an idle connection holds no buffer. Large data is read straight into its place.

use std::io::{self, IoSliceMut};
use std::mem;
use std::rc::Rc;

use farblock_nvme::tcp::{
    Common, DIGEST_BYTES, Digests, Fatal, Layout, MAX_HEADER_BYTES, Terminate,
};
use zerocopy::FromBytes;

use super::pdu::{Header, digest, is_terminate};
use crate::transport::io::{Io, SocketId};
use crate::{Account, ConnectionError};

const SCRATCH_BYTES: usize = 128 << 10;

/// From this size on, a system call costs less than a copy.
const LARGE_BYTES: usize = 32 << 10;

/// How much is read ahead while large data is coming, since what is read ahead gets copied.
const PEEK_BYTES: usize = 1 << 10;

/// One thread's room for bytes that have been read and not yet parsed.
pub struct ReadBuffer {
    bytes: Box<[u8]>,
    /// The buffers of the capsules that have partly come.
    pub(crate) unfinished: Rc<Account>,
}

impl Default for ReadBuffer {
    fn default() -> Self {
        Self { bytes: vec![0; SCRATCH_BYTES].into(), unfinished: Account::new(&[]) }
    }
}

/// One end's rules for the PDUs that it receives.
pub(crate) trait Sink {
    /// The digests that the next PDU must have.
    fn digests(&self) -> Digests;

    /// A PDU begins. False if there is no room for its data yet; it is then offered again.
    fn begin(&mut self, io: &mut impl Io, header: Header<'_>) -> Result<bool, ConnectionError>;

    /// The place for all of its data, if it has any.
    fn data(&mut self) -> &mut [u8];

    /// The PDU ends. It is not `intact` if its data doesn't match its digest.
    fn end(&mut self, intact: bool) -> Result<(), ConnectionError>;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Part {
    #[default]
    Common,
    Header,
    Padding,
    Data,
    DataDigest,
}

pub(crate) struct Reader {
    part: Part,
    /// How much of the current part has come.
    filled: usize,
    layout: Layout,
    header: [u8; MAX_HEADER_BYTES + DIGEST_BYTES],
    data_digest: [u8; DIGEST_BYTES],
    /// The last PDU with data was large, so the next may be.
    expect_large: bool,
    /// Bytes that had been read when the sink ran out of buffers.
    unparsed: Option<Vec<u8>>,
    readable: bool,
    hangup: bool,
}

impl Reader {
    pub(crate) fn new() -> Self {
        Self {
            part: Part::Common,
            filled: 0,
            layout: Layout::default(),
            header: [0; _],
            data_digest: [0; _],
            expect_large: false,
            unparsed: None,
            readable: false,
            hangup: false,
        }
    }

    /// The socket has changed.
    pub(crate) fn notify(&mut self, hangup: bool) {
        self.readable = true;
        self.hangup |= hangup;
    }

    /// Whether [`Reader::read`] has more to do at once.
    pub(crate) fn is_ready(&self) -> bool {
        self.readable && self.unparsed.is_none()
    }

    pub(crate) fn has_hangup(&self) -> bool {
        self.hangup
    }

    /// How many bytes of the current part of a PDU have come.
    pub(crate) fn filled(&self) -> usize {
        self.filled
    }

    /// Whether it waits for the sink to have room.
    pub(crate) fn lacks_buffer(&self) -> bool {
        self.unparsed.is_some()
    }

    /// Whether it has stopped in the middle of a PDU's data, and so has a buffer tied up.
    pub(crate) fn is_in_data(&self) -> bool {
        !matches!(self.part, Part::Common | Part::Header)
    }

    /// As much of the last header as is known, to quote in a termination request.
    pub(crate) fn last_header(&self) -> &[u8] {
        &self.header
            [..if self.part == Part::Common { size_of::<Common>() } else { self.layout.header }]
    }

    /// Reads once, so that connections take turns, and parses all that came.
    pub(crate) fn read(
        &mut self,
        io: &mut impl Io,
        socket: SocketId,
        ReadBuffer { bytes: read_buffer, .. }: &mut ReadBuffer,
        sink: &mut impl Sink,
    ) -> Result<(), ConnectionError> {
        if let Some(unparsed) = self.unparsed.take() {
            return self.parse(io, &unparsed, sink);
        }
        if !self.readable {
            return Ok(());
        }
        let ahead = &mut read_buffer[..if self.expect_large { PEEK_BYTES } else { SCRATCH_BYTES }];
        let direct =
            if self.part == Part::Data { &mut sink.data()[self.filled..] } else { &mut [] };
        let (direct_room, room) = (direct.len(), direct.len() + ahead.len());
        let mut places = [IoSliceMut::new(direct), IoSliceMut::new(ahead)];
        let count = match io.receive(socket, &mut places[usize::from(direct_room == 0)..]) {
            Ok(0) => return Err(ConnectionError::Closed),
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.readable = false;
                return Ok(());
            }
            Err(error) => return Err(error.into()),
        };
        self.readable = count == room || self.hangup;
        self.filled += count.min(direct_room);
        // If the read-ahead is full and no large data was due, small PDUs have started again.
        self.expect_large &= direct_room > 0 || count < room;
        self.parse(io, &read_buffer[..count.saturating_sub(direct_room)], sink)
    }

    fn parse(
        &mut self,
        io: &mut impl Io,
        mut bytes: &[u8],
        sink: &mut impl Sink,
    ) -> Result<(), ConnectionError> {
        loop {
            let whole = match self.part {
                Part::Common => {
                    fill(&mut self.header[..size_of::<Common>()], &mut self.filled, &mut bytes)
                }
                Part::Header => {
                    fill(&mut self.header[..self.layout.header_end()], &mut self.filled, &mut bytes)
                }
                Part::Padding => {
                    fill(&mut [0; 256][..self.layout.padding], &mut self.filled, &mut bytes)
                }
                Part::Data => fill(sink.data(), &mut self.filled, &mut bytes),
                Part::DataDigest => fill(&mut self.data_digest, &mut self.filled, &mut bytes),
            };
            if !whole {
                return Ok(());
            }
            self.part = match self.part {
                Part::Common => {
                    self.layout = self.common().layout(sink.digests())?;
                    self.part = Part::Header;
                    continue;
                }
                Part::Header if !sink.begin(io, self.checked_header()?)? => {
                    self.unparsed = Some(bytes.into());
                    return Ok(());
                }
                Part::Header if self.layout.padding > 0 => Part::Padding,
                Part::Header | Part::Padding if self.layout.data > 0 => {
                    self.expect_large = self.layout.data >= LARGE_BYTES;
                    Part::Data
                }
                Part::Data if self.layout.data_digest => Part::DataDigest,
                last => {
                    let intact =
                        last != Part::DataDigest || digest(sink.data()) == self.data_digest;
                    sink.end(intact)?;
                    Part::Common
                }
            };
            self.filled = 0;
        }
    }

    fn common(&self) -> Common {
        Common::read_from_prefix(&self.header).expect("a header has a start").0
    }

    fn checked_header(&self) -> Result<Header<'_>, ConnectionError> {
        let (bytes, rest) = self.header.split_at(self.layout.header);
        if self.layout.header_digest && digest(bytes) != rest[..DIGEST_BYTES] {
            return Err(Fatal::HEADER_DIGEST.into());
        }
        let header = Header { common: self.common(), layout: self.layout, bytes };
        if is_terminate(header.common.kind) {
            return Err(ConnectionError::Terminated(header.read::<Terminate>().into()));
        }
        Ok(header)
    }
}

/// Moves bytes from the front of `from` to the unfilled end of `into`. True once that is full.
fn fill(into: &mut [u8], filled: &mut usize, from: &mut &[u8]) -> bool {
    let count = from.len().min(into.len() - *filled);
    let (taken, rest) = mem::take(from).split_at(count);
    into[*filled..][..count].copy_from_slice(taken);
    (*filled, *from) = (*filled + count, rest);
    *filled == into.len()
}
