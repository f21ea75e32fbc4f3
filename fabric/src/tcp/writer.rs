//! From PDUs to bytes: everything that one poll produces leaves in one system call.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use farblock_nvme::tcp::{Common, Layout, PduFlags, PduKind, Terminate, Violation};
use zerocopy::{Immutable, IntoBytes};

use super::pdu::{Framing, digest};
use crate::transport::io::{Io, SocketId};
use crate::{Buf, ConnectionError};

/// The most pieces in one system call.
const VECTORS: usize = 128;

/// Sent headers are dropped once they take this much, even if more are still waiting.
const COMPACT_BYTES: usize = 32 << 10;

/// Data that is sent without a copy. `Store` is what holds it, unless the payload itself does.
pub(crate) trait Payload {
    type Store: ?Sized;

    fn bytes<'a>(&'a self, store: &'a Self::Store) -> &'a [u8];
}

impl Payload for Buf {
    type Store = ();

    fn bytes<'a>(&'a self, (): &'a ()) -> &'a [u8] {
        self
    }
}

pub(crate) struct Writer<P> {
    pub framing: Framing,
    /// Headers, digests and padding, back to back.
    headers: Vec<u8>,
    headers_sent: usize,
    /// Each payload, with the position in `headers` where it goes.
    payloads: VecDeque<(usize, P)>,
    /// How much of the first payload has gone.
    payload_sent: usize,
    /// Bytes since the start of the stream.
    queued: u64,
    sent: u64,
    is_blocked: bool,
}

impl<P> Default for Writer<P> {
    fn default() -> Self {
        Self {
            framing: Framing::default(),
            headers: Vec::new(),
            headers_sent: 0,
            payloads: VecDeque::new(),
            payload_sent: 0,
            queued: 0,
            sent: 0,
            is_blocked: false,
        }
    }
}

impl<P: Payload> Writer<P> {
    /// The socket has changed.
    pub(crate) fn notify(&mut self) {
        self.is_blocked = false;
    }

    /// Where in the stream the last queued PDU ends.
    pub(crate) fn queued(&self) -> u64 {
        self.queued
    }

    /// How much of the stream the socket has taken.
    pub(crate) fn sent(&self) -> u64 {
        self.sent
    }

    pub(crate) fn header_bytes_waiting(&self) -> usize {
        self.headers.len() - self.headers_sent
    }

    /// Queues a PDU without data. The start of `header` is filled in here.
    pub(crate) fn push(&mut self, kind: PduKind, header: &(impl IntoBytes + Immutable)) {
        self.push_header(kind, PduFlags::new(), header.as_bytes(), 0);
    }

    pub(crate) fn push_with(
        &mut self,
        kind: PduKind,
        flags: PduFlags,
        header: &(impl IntoBytes + Immutable),
        payload: P,
        store: &P::Store,
    ) {
        let data = payload.bytes(store);
        let layout = self.push_header(kind, flags, header.as_bytes(), data.len());
        let position = self.headers.len();
        if layout.data_digest {
            self.headers.extend_from_slice(&digest(data));
        }
        self.queued += (data.len() + self.headers.len() - position) as u64;
        self.payloads.push_back((position, payload));
    }

    pub(crate) fn push_terminate(&mut self, kind: PduKind, violation: Violation, offender: &[u8]) {
        let header = Terminate::from(violation);
        self.push_header(kind, PduFlags::new(), header.as_bytes(), offender.len());
        self.headers.extend_from_slice(offender);
        self.queued += offender.len() as u64;
    }

    fn push_header(
        &mut self,
        kind: PduKind,
        flags: PduFlags,
        header: &[u8],
        data: usize,
    ) -> Layout {
        let layout = Layout::new(kind, data, self.framing.digests, self.framing.alignment);
        let start = self.headers.len();
        self.headers.extend_from_slice(Common::new(kind, flags, &layout).as_bytes());
        self.headers.extend_from_slice(&header[size_of::<Common>()..]);
        if layout.header_digest {
            self.headers.extend_from_slice(&digest(&self.headers[start..]));
        }
        self.headers.resize(self.headers.len() + layout.padding, 0);
        self.queued += (self.headers.len() - start) as u64;
        layout
    }

    /// Sends until nothing is left or the socket is full.
    pub(crate) fn flush(
        &mut self,
        io: &mut impl Io,
        socket: SocketId,
        store: &P::Store,
    ) -> Result<(), ConnectionError> {
        while !self.is_blocked && self.sent < self.queued {
            let mut vectors = [IoSlice::new(&[]); VECTORS];
            let mut count = 0;
            for (vector, piece) in vectors.iter_mut().zip(self.pieces(store)) {
                (*vector, count) = (IoSlice::new(piece), count + 1);
            }
            match io.send(socket, &vectors[..count]) {
                Ok(taken) => self.advance(taken, store),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_blocked = true,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// What is waiting, in order.
    fn pieces<'a>(&'a self, store: &'a P::Store) -> impl Iterator<Item = &'a [u8]> {
        let (mut from, mut skip) = (self.headers_sent, self.payload_sent);
        let tail = &self.headers[self.payloads.back().map_or(from, |&(position, _)| position)..];
        let pairs = self.payloads.iter().flat_map(move |(position, payload)| {
            let pair = [&self.headers[from..*position], &payload.bytes(store)[skip..]];
            (from, skip) = (*position, 0);
            pair
        });
        pairs.chain([tail]).filter(|piece| !piece.is_empty())
    }

    fn advance(&mut self, mut taken: usize, store: &P::Store) {
        self.sent += taken as u64;
        while let Some((position, payload)) = self.payloads.front()
            && taken > position - self.headers_sent
        {
            taken -= position - self.headers_sent;
            self.headers_sent = *position;
            let left = payload.bytes(store).len() - self.payload_sent;
            if taken < left {
                self.payload_sent += taken;
                return;
            }
            (taken, self.payload_sent) = (taken - left, 0);
            self.payloads.pop_front();
        }
        self.headers_sent += taken;
        if self.headers_sent == self.headers.len() || self.headers_sent >= COMPACT_BYTES {
            self.headers.drain(..self.headers_sent);
            self.payloads.iter_mut().for_each(|(position, _)| *position -= self.headers_sent);
            self.headers_sent = 0;
        }
    }
}
