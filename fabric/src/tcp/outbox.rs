//! From PDUs to bytes: everything that one turn produces leaves in one system call.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use farblock_nvme::tcp::{Common, Layout, PduFlags, PduKind, Terminate, Violation};
use zerocopy::{Immutable, IntoBytes};

use super::{Framing, digest};
use crate::io::{Io, SocketId};
use crate::{Buf, ConnectionError};

/// The most pieces in one system call.
const VECTORS: usize = 128;

/// Sent text is cleared away when there is this much, even if more is still waiting.
const COMPACT_BYTES: usize = 32 << 10;

/// Data that is sent from where it lies, which it may need `Home` to find.
pub(crate) trait Payload {
    type Home: ?Sized;

    fn bytes<'a>(&'a self, home: &'a Self::Home) -> &'a [u8];
}

impl Payload for Buf {
    type Home = ();

    fn bytes<'a>(&'a self, (): &'a ()) -> &'a [u8] {
        self
    }
}

pub(crate) struct Outbox<P> {
    pub framing: Framing,
    /// Headers, digests and padding, back to back.
    text: Vec<u8>,
    text_sent: usize,
    /// Each payload, with the place in `text` where it goes.
    payloads: VecDeque<(usize, P)>,
    /// How much of the first payload has gone.
    payload_sent: usize,
    /// Bytes since the start of the stream.
    queued: u64,
    sent: u64,
    writable: bool,
}

impl<P: Payload> Outbox<P> {
    pub(crate) fn new() -> Self {
        Self {
            framing: Framing::default(),
            text: Vec::new(),
            text_sent: 0,
            payloads: VecDeque::new(),
            payload_sent: 0,
            queued: 0,
            sent: 0,
            writable: true,
        }
    }

    /// The socket has changed.
    pub(crate) fn notify(&mut self) {
        self.writable = true;
    }

    /// Where in the stream the last queued PDU ends.
    pub(crate) fn queued(&self) -> u64 {
        self.queued
    }

    /// How much of the stream the socket has taken.
    pub(crate) fn sent(&self) -> u64 {
        self.sent
    }

    /// How many bytes of headers are waiting.
    pub(crate) fn text_waiting(&self) -> usize {
        self.text.len() - self.text_sent
    }

    /// Queues a PDU without data. The start of `header` is filled in here.
    pub(crate) fn push(&mut self, kind: PduKind, header: &(impl IntoBytes + Immutable)) {
        self.push_header(kind, PduFlags::new(), header.as_bytes(), 0);
    }

    /// Queues a PDU with data.
    pub(crate) fn push_with(
        &mut self,
        kind: PduKind,
        flags: PduFlags,
        header: &(impl IntoBytes + Immutable),
        payload: P,
        home: &P::Home,
    ) {
        let data = payload.bytes(home);
        let layout = self.push_header(kind, flags, header.as_bytes(), data.len());
        let place = self.text.len();
        if layout.data_digest {
            self.text.extend_from_slice(&digest(data));
        }
        self.queued += (data.len() + self.text.len() - place) as u64;
        self.payloads.push_back((place, payload));
    }

    /// Queues a complaint that quotes the offending header.
    pub(crate) fn push_terminate(&mut self, kind: PduKind, violation: Violation, offender: &[u8]) {
        let header = Terminate::from(violation);
        self.push_header(kind, PduFlags::new(), header.as_bytes(), offender.len());
        self.text.extend_from_slice(offender);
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
        let start = self.text.len();
        self.text.extend_from_slice(Common::new(kind, flags, &layout).as_bytes());
        self.text.extend_from_slice(&header[size_of::<Common>()..]);
        if layout.header_digest {
            self.text.extend_from_slice(&digest(&self.text[start..]));
        }
        self.text.resize(self.text.len() + layout.padding, 0);
        self.queued += (self.text.len() - start) as u64;
        layout
    }

    /// Sends until nothing is left or the socket is full.
    pub(crate) fn flush(
        &mut self,
        io: &mut impl Io,
        socket: SocketId,
        home: &P::Home,
    ) -> Result<(), ConnectionError> {
        while self.writable && self.sent < self.queued {
            let mut vectors = [IoSlice::new(&[]); VECTORS];
            let mut count = 0;
            for (vector, piece) in vectors.iter_mut().zip(self.pieces(home)) {
                (*vector, count) = (IoSlice::new(piece), count + 1);
            }
            match io.send(socket, &vectors[..count]) {
                Ok(taken) => self.advance(taken, home),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.writable = false,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// What is waiting, in order.
    fn pieces<'a>(&'a self, home: &'a P::Home) -> impl Iterator<Item = &'a [u8]> {
        let (mut from, mut skip) = (self.text_sent, self.payload_sent);
        let tail = &self.text[self.payloads.back().map_or(from, |&(place, _)| place)..];
        let pairs = self.payloads.iter().flat_map(move |(place, payload)| {
            let pair = [&self.text[from..*place], &payload.bytes(home)[skip..]];
            (from, skip) = (*place, 0);
            pair
        });
        pairs.chain([tail]).filter(|piece| !piece.is_empty())
    }

    fn advance(&mut self, mut taken: usize, home: &P::Home) {
        self.sent += taken as u64;
        while let Some((place, payload)) = self.payloads.front()
            && taken > place - self.text_sent
        {
            taken -= place - self.text_sent;
            self.text_sent = *place;
            let left = payload.bytes(home).len() - self.payload_sent;
            if taken < left {
                self.payload_sent += taken;
                return;
            }
            (taken, self.payload_sent) = (taken - left, 0);
            self.payloads.pop_front();
        }
        self.text_sent += taken;
        if self.text_sent == self.text.len() || self.text_sent >= COMPACT_BYTES {
            self.text.drain(..self.text_sent);
            self.payloads.iter_mut().for_each(|(place, _)| *place -= self.text_sent);
            self.text_sent = 0;
        }
    }
}
