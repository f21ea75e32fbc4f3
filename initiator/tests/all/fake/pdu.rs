//! PDUs that a test can still change before they are sent.

use std::io::Read;
use std::net::TcpStream;

use crc32c::crc32c;
use farblock_nvme::tcp::{Common, Digests, Layout, PduFlags, PduKind, ResponsePdu, Transfer};
use farblock_nvme::{Completion, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone)]
pub struct Pdu {
    pub kind: PduKind,
    pub flags: PduFlags,
    pub data: Vec<u8>,
    /// A byte to spoil once the digests are in place, counted from the start, round and round.
    pub spoil: Option<usize>,
    /// The connection is closed after so many of its bytes.
    pub cut_after: Option<usize>,
    header: Vec<u8>,
}

impl Pdu {
    pub fn new(kind: PduKind, header: impl IntoBytes + Immutable, data: Vec<u8>) -> Self {
        let (flags, header) =
            (PduFlags::new().with_last(!data.is_empty()), header.as_bytes().into());
        Self { kind, flags, data, spoil: None, cut_after: None, header }
    }

    pub fn response(id: u16, status: Status, result: u64) -> Self {
        let completion = Completion::new(id, status, result);
        Self::new(PduKind::RESPONSE, ResponsePdu { completion, ..Default::default() }, vec![])
    }

    pub fn data(id: u16, offset: usize, data: Vec<u8>) -> Self {
        Self::new(PduKind::TARGET_DATA, Transfer::new(id, 0, offset, data.len()), data)
    }

    pub fn ready(id: u16, offset: usize, length: usize) -> Self {
        Self::new(PduKind::READY_TO_TRANSFER, Transfer::new(id, 7, offset, length), vec![])
    }

    pub fn header<H: FromBytes>(&self) -> H {
        H::read_from_bytes(&self.header).unwrap()
    }

    /// The kind of its status, if it is a response.
    pub fn status(&self) -> Option<Status> {
        (self.kind == PduKind::RESPONSE)
            .then(|| self.header::<ResponsePdu>().completion.status().kind())
    }

    pub(super) fn encode(&self, digests: Digests) -> Vec<u8> {
        let layout = Layout::new(self.kind, self.data.len(), digests, 4);
        let common = Common::new(self.kind, self.flags, &layout);
        let mut bytes = [common.as_bytes(), &self.header[size_of::<Common>()..]].concat();
        if layout.header_digest {
            bytes.extend(crc32c(&bytes).to_le_bytes());
        }
        bytes.extend(&self.data);
        if layout.data_digest {
            bytes.extend(crc32c(&self.data).to_le_bytes());
        }
        let length = bytes.len();
        self.spoil.into_iter().for_each(|at| bytes[at % length] ^= 1);
        bytes.truncate(self.cut_after.unwrap_or(length));
        bytes
    }

    /// `None` once the connection is over.
    pub(super) fn receive(mut stream: &TcpStream, digests: Digests) -> Option<Self> {
        let mut take = |length| {
            let mut bytes = vec![0; length];
            stream.read_exact(&mut bytes).ok().map(|()| bytes)
        };
        let mut header = take(size_of::<Common>())?;
        let common = Common::read_from_bytes(&header).unwrap();
        let layout = common.layout(digests).unwrap();
        header.extend(take(layout.header - header.len())?);
        take(layout.header_end() - layout.header + layout.padding)?;
        let data = take(layout.data)?;
        take(usize::from(layout.data_digest) * 4)?;
        Some(Self { header, ..Self::new(common.kind, (), data) })
    }
}
