//! The host's end of one queue: commands go out with their buffers, and come back with them.
//!
//! A buffer comes back only when nothing can touch it any more: with its response, once all of it
//! has been sent, or when the connection has been destroyed.

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;

use farblock_nvme::Command;
use farblock_nvme::tls::Psk;

use crate::rdma::host as rdma;
use crate::tcp::host as tcp;
use crate::tcp::tls::TlsError;
pub use crate::transport::host::{Answer, HostEvent, MAX_DEPTH, QueueSpec};
use crate::transport::io::{ConnId, ConnectionEvent, Io, QpEvent};
use crate::transport::slots::Slots;
use crate::{Buf, ConnectionError, Endpoint, ReadBuffer, Timestamp, Transport};

/// One connection, on either transport.
pub struct Connection {
    inner: Inner,
    slots: Slots,
    ready: bool,
}

enum Inner {
    Tcp(Box<tcp::Connection>),
    Rdma(rdma::Connection),
    Closing,
}

impl Connection {
    /// With `psk`, nothing is sent before a TLS handshake with that key.
    pub fn connect(
        io: &mut impl Io,
        to: Endpoint,
        spec: QueueSpec,
        psk: Option<&Psk>,
        conn: ConnId,
    ) -> Result<Self, ConnectionError> {
        let inner = match to.transport {
            Transport::Tcp => {
                let socket = io.connect_socket(to.socket, spec.options, conn)?;
                let started = psk.map_or(Ok(()), |psk| io.start_tls(socket, psk));
                started.inspect_err(|_| io.close_socket(socket, true))?;
                Inner::Tcp(tcp::Connection::new(socket, spec).into())
            }
            Transport::Rdma if psk.is_some() => return Err(TlsError::NotTls.into()),
            Transport::Rdma => Inner::Rdma(rdma::Connection::connect(io, to.socket, spec, conn)),
        };
        Ok(Self { inner, slots: Slots::new(spec.depth - 1), ready: false })
    }

    /// The address of this end, while it is connected.
    pub fn source(&self, io: &impl Io) -> Option<SocketAddr> {
        match &self.inner {
            Inner::Tcp(connection) => io.socket_source(connection.socket),
            Inner::Rdma(connection) => io.pair_source(connection.pair),
            Inner::Closing => None,
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.has_room_for(1)
    }

    /// Whether so many commands can be submitted. They reach the target in the order of their
    /// submission.
    #[inline]
    pub fn has_room_for(&self, commands: usize) -> bool {
        self.ready && self.slots.free() >= commands
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.slots.in_use()
    }

    pub fn deadline(&self) -> Timestamp {
        self.slots.deadline()
    }

    /// The tokens of the commands in flight.
    pub fn tokens(&self) -> impl Iterator<Item = u64> {
        self.slots.tokens()
    }

    /// Queues a command, giving it a CID and an SGL. There must be room. The buffer lies
    /// within one chunk, and is sent or filled as the opcode says.
    #[inline(always)]
    pub fn submit(
        &mut self,
        io: &mut impl Io,
        token: u64,
        mut command: Command,
        buffer: Option<Buf>,
        deadline: Timestamp,
    ) {
        let buffer = buffer.filter(|buffer| !buffer.is_empty());
        let index = self.slots.open(token, &mut command, buffer, deadline);
        match &mut self.inner {
            Inner::Tcp(connection) => connection.submit(command, index, &mut self.slots),
            Inner::Rdma(connection) => connection.submit(io, command, index, &mut self.slots),
            Inner::Closing => unreachable!("a closing connection has no room"),
        }
    }

    pub fn handle(
        &mut self,
        io: &mut impl Io,
        mut event: ConnectionEvent,
        events: &mut VecDeque<HostEvent>,
    ) {
        let answer = self.answer(io, &mut event, events);
        events.extend(answer.map(HostEvent::from));
    }

    /// As [`Self::handle`], but an answer that the event brings is returned and not queued. What is
    /// left in `event` means nothing.
    #[inline(always)]
    pub fn answer(
        &mut self,
        io: &mut impl Io,
        event: &mut ConnectionEvent,
        events: &mut VecDeque<HostEvent>,
    ) -> Option<Answer> {
        use ConnectionEvent::{QueuePair, Socket};
        let is_open = matches!(self.inner, Inner::Rdma(_));
        if is_open && let QueuePair(QpEvent::Received(capsule, _)) = event {
            match rdma::received(capsule, &mut self.slots) {
                Ok(answer) => return answer,
                Err(error) => self.fail(io, error, events),
            }
            return None;
        }
        match mem::replace(event, Socket { hangup: false }) {
            Socket { hangup } => {
                if let Inner::Tcp(connection) = &mut self.inner {
                    connection.notify(hangup);
                }
            }
            QueuePair(QpEvent::Done(index, buffer) | QpEvent::Cancelled(index, buffer)) => {
                self.slots[index].buffer = Some(buffer);
                return self.slots.sent(index);
            }
            QueuePair(QpEvent::Established) if is_open => {
                self.ready = true;
                events.push_back(HostEvent::Ready);
            }
            QueuePair(QpEvent::Failed(error)) if is_open => self.fail(io, error, events),
            QueuePair(QpEvent::Closed) => self.slots.abandon_all(events),
            QueuePair(_) => {}
        }
        None
    }

    /// Whether [`Self::poll`] can have anything to do. An RDMA connection needs only its events.
    #[inline]
    pub fn needs_polling(&self) -> bool {
        matches!(self.inner, Inner::Tcp(_))
    }

    /// Sends what has been queued and reads some of what has come. True if there is more to do at
    /// once.
    #[inline]
    pub fn poll(
        &mut self,
        io: &mut impl Io,
        read_buffer: &mut ReadBuffer,
        events: &mut VecDeque<HostEvent>,
    ) -> bool {
        let Inner::Tcp(connection) = &mut self.inner else { return false };
        let polled = connection.poll(io, read_buffer, &mut self.slots, events);
        self.ready = connection.is_initialized();
        polled.unwrap_or_else(|error| {
            self.fail(io, error, events);
            false
        })
    }

    #[cold]
    fn fail(&mut self, io: &mut impl Io, error: ConnectionError, events: &mut VecDeque<HostEvent>) {
        events.push_back(HostEvent::Failed(error));
        self.close(io, events);
    }

    /// Ends the connection, and drops what has not been sent. [`HostEvent::Closed`] follows.
    pub fn close(&mut self, io: &mut impl Io, events: &mut VecDeque<HostEvent>) {
        self.ready = false;
        match mem::replace(&mut self.inner, Inner::Closing) {
            Inner::Tcp(connection) => {
                io.close_socket(connection.socket, self.slots.in_use() > 0);
                self.slots.abandon_all(events);
            }
            Inner::Rdma(connection) => io.disconnect(connection.pair),
            Inner::Closing => {}
        }
    }
}
