//! NVMe/TCP's framing, written apart from the code under test, on a simulated connection.

use std::io::{ErrorKind, IoSlice, IoSliceMut};

use farblock_fabric::io::{SocketId, Sockets};
use farblock_nvme::tcp::PduKind;
use farblock_sim::world::Machine;
use zerocopy::FromBytes;

/// The bits that stand for the digests, both in a PDU's flags and in ICReq.
const HEADER_DIGEST: u8 = 1;
const DATA_DIGEST: u8 = 2;

/// One PDU, without its digests.
#[derive(Clone, Debug)]
pub struct Pdu {
    pub header: Vec<u8>,
    pub data: Vec<u8>,
    pub digests: u8,
    padding: usize,
}

impl Pdu {
    /// Fills in the first eight bytes of `header`, and keeps its other flags.
    pub fn new(kind: PduKind, header: &[u8], data: Vec<u8>, digests: u8) -> Self {
        let digests = digests & if data.is_empty() { HEADER_DIGEST } else { 3 };
        let start = header.len() + 4 * usize::from(digests & HEADER_DIGEST);
        let total = start + data.len() + 2 * usize::from(digests & DATA_DIGEST);
        let offset = if data.is_empty() { 0 } else { start as u8 };
        let common = [kind.0, header[1] & !3 | digests, header.len() as u8, offset];
        let header = [&common, &(total as u32).to_le_bytes(), &header[8..]].concat();
        Self { header, data, digests, padding: 0 }
    }

    pub fn kind(&self) -> PduKind {
        PduKind(self.header[0])
    }

    pub fn read<T: FromBytes>(&self) -> T {
        T::read_from_bytes(&self.header).expect("a header has the size of its type")
    }

    pub fn encode(&self) -> Vec<u8> {
        let digest = |bit: u8, of: &[u8]| match self.digests & bit {
            0 => Vec::new(),
            _ => crc32c::crc32c(of).to_le_bytes().into(),
        };
        let (first, last) = (digest(HEADER_DIGEST, &self.header), digest(DATA_DIGEST, &self.data));
        [&self.header[..], &first, &vec![0; self.padding], &self.data, &last].concat()
    }

    /// The first PDU of `bytes` and its length, if it is all there. It must be well formed.
    fn decode(bytes: &[u8]) -> Option<(Self, usize)> {
        let &[kind, flags, header_bytes, offset, ref total @ ..] = bytes.first_chunk::<8>()?;
        let bytes = bytes.get(..u32::from_le_bytes(*total) as usize)?;
        let (digests, header) = (flags & 3, bytes[..header_bytes.into()].to_vec());
        let expected = match kind {
            0 | 1 => 128,
            4 => 72,
            _ => 24,
        };
        assert_eq!(header.len(), expected, "the header of a PDU of type {kind}");
        let header_end = header.len() + 4 * usize::from(digests & HEADER_DIGEST);
        let start = if offset == 0 { header_end } else { offset.into() };
        let data = bytes[start..bytes.len() - 2 * usize::from(digests & DATA_DIGEST)].to_vec();
        let pdu = Self { header, data, digests, padding: start - header_end };
        assert!(pdu.encode() == bytes, "wrong digests or padding after {:x?}", pdu.header);
        Some((pdu, bytes.len()))
    }
}

/// The fuzzer's end of a connection.
pub struct Pipe {
    socket: SocketId,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    pub is_closed: bool,
    /// It takes nothing of what it is sent.
    pub is_deaf: bool,
}

impl Pipe {
    pub fn new(socket: SocketId) -> Self {
        let (outgoing, incoming) = Default::default();
        Self { socket, outgoing, incoming, is_closed: false, is_deaf: false }
    }

    pub fn send(&mut self, bytes: &[u8]) {
        if !self.is_closed {
            self.outgoing.extend(bytes);
        }
    }

    /// Sends as much as the connection takes.
    pub fn flush(&mut self, machine: &mut Machine) {
        if !self.is_closed && !self.outgoing.is_empty() {
            let sent = machine.send(self.socket, &[IoSlice::new(&self.outgoing)]).unwrap_or(0);
            self.outgoing.drain(..sent);
        }
    }

    /// The PDUs that have arrived whole.
    pub fn receive(&mut self, machine: &mut Machine) -> Vec<Pdu> {
        while !self.is_closed && !self.is_deaf {
            let mut page = [0; 4096];
            match machine.receive(self.socket, &mut [IoSliceMut::new(&mut page)]) {
                Ok(count @ 1..) => self.incoming.extend(&page[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                _ => self.close(machine),
            }
        }
        let (mut pdus, mut taken) = (Vec::new(), 0);
        while let Some((pdu, length)) = Pdu::decode(&self.incoming[taken..]) {
            pdus.push(pdu);
            taken += length;
        }
        self.incoming.drain(..taken);
        pdus
    }

    pub fn close(&mut self, machine: &mut Machine) {
        self.flush(machine);
        if !std::mem::replace(&mut self.is_closed, true) {
            machine.close_socket(self.socket, false);
        }
    }
}
