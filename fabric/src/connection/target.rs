//! The target's end of one queue: commands come in, data is fetched, responses go out.

use std::collections::VecDeque;
use std::io;

use farblock_nvme::{Command, Completion, Status};

use crate::rdma::target as rdma;
use crate::tcp::target as tcp;
use crate::transport::io::{Accepted, ConnId, ConnectionEvent, Incoming, Io, QpEvent};
pub use crate::transport::target::{MAX_DEPTH, MAX_TRANSFER_BYTES, PollState, TargetEvent};
use crate::{Buf, ConnectionError, ReadBuffer};

/// The most data that a command's capsule can have, on any connection. TCP takes that much.
pub const MAX_IN_CAPSULE_BYTES: usize = tcp::IN_CAPSULE_BYTES;

/// One connection, on either transport.
pub struct Connection(Inner);

enum Inner {
    Tcp(Box<tcp::Connection>),
    Rdma(rdma::Connection),
    Closing,
}

impl Connection {
    pub fn accept<I: Io>(io: &mut I, incoming: Incoming<I>, conn: ConnId) -> io::Result<Self> {
        Ok(Self(match incoming.origin {
            Accepted::Tcp(stream) => {
                Inner::Tcp(tcp::Connection::new(io.add_socket(stream, conn)?).into())
            }
            Accepted::Rdma(request, data) => {
                Inner::Rdma(rdma::Connection::accept(io, request, &data, conn)?)
            }
        }))
    }

    /// How much data the host may put in a command's capsule.
    pub fn in_capsule_bytes(&self, io: &impl Io) -> usize {
        match &self.0 {
            Inner::Rdma(connection) => io.in_capsule_bytes(connection.pair),
            _ => tcp::IN_CAPSULE_BYTES,
        }
    }

    /// Whether the connection was set up for a queue of this ID and at least this depth.
    pub fn matches_queue(&self, queue_id: u16, depth: u16) -> bool {
        match &self.0 {
            Inner::Rdma(connection) => connection.matches_queue(queue_id, depth),
            _ => true,
        }
    }

    /// If the event is an RDMA message with a command, gives that where it lies, and takes its data.
    /// [`Self::handle`] would give a copy.
    #[inline(always)]
    pub fn command(event: &mut ConnectionEvent) -> Option<(&Command, Result<Option<Buf>, Status>)> {
        match event {
            ConnectionEvent::QueuePair(QpEvent::Received(capsule, data)) => {
                rdma::command(capsule, data)
            }
            _ => None,
        }
    }

    /// What an event of the connection means, if anything. TCP's bytes are read in [`Self::poll`].
    pub fn handle(&mut self, event: ConnectionEvent) -> Option<TargetEvent> {
        match (&mut self.0, event) {
            (Inner::Rdma(_), ConnectionEvent::QueuePair(event)) => rdma::translate(event),
            (Inner::Tcp(connection), ConnectionEvent::Socket { hangup }) => {
                connection.notify(hangup);
                None
            }
            (Inner::Closing, ConnectionEvent::QueuePair(QpEvent::Closed)) => {
                Some(TargetEvent::Closed)
            }
            _ => None,
        }
    }

    /// Stops reading commands, or starts again. RDMA cannot stop. TCP keeps reading while data for
    /// an R2T may lie behind the commands, and once the host has hung up.
    #[inline]
    pub fn pause_reading(&mut self, is_paused: bool) {
        if let Inner::Tcp(connection) = &mut self.0 {
            connection.pause_reading(is_paused);
        }
    }

    /// Reads some of what the host has sent.
    #[inline]
    pub fn poll(
        &mut self,
        io: &mut impl Io,
        read_buffer: &mut ReadBuffer,
        events: &mut VecDeque<TargetEvent>,
    ) -> PollState {
        match &mut self.0 {
            Inner::Tcp(connection) => connection.poll(io, read_buffer, events),
            _ => PollState::Idle,
        }
    }

    /// Fills `into` with the data of `command`. `tag` is below [`MAX_DEPTH`], and not in use.
    #[inline]
    pub fn fetch(&mut self, io: &mut impl Io, tag: u16, command: &Command, into: Buf) {
        match &mut self.0 {
            Inner::Tcp(connection) => connection.fetch(tag, command, into),
            Inner::Rdma(connection) => connection.fetch(io, tag, command, into),
            Inner::Closing => {}
        }
    }

    /// Answers `command`, with its data first. With `success_flag`, TCP may set SUCCESS in the
    /// C2HData PDU in place of a response capsule.
    #[inline(always)]
    pub fn respond(
        &mut self,
        io: &mut impl Io,
        command: &Command,
        completion: Completion,
        data: Option<Buf>,
        success_flag: bool,
    ) {
        match &mut self.0 {
            Inner::Tcp(connection) => connection.respond(completion, data, success_flag),
            Inner::Rdma(connection) => connection.respond(io, command, completion, data),
            Inner::Closing => {}
        }
    }

    /// Sends what has been queued. Fails if more responses are waiting than a host that keeps to
    /// its queue depth can cause.
    #[inline]
    pub fn flush(&mut self, io: &mut impl Io) -> Result<(), ConnectionError> {
        let overrun = match &mut self.0 {
            Inner::Tcp(connection) => connection.flush(io).map(|()| connection.is_overrun())?,
            Inner::Rdma(connection) => connection.is_overrun(io),
            Inner::Closing => false,
        };
        if overrun {
            Err(ConnectionError::Protocol("it sends commands and takes no responses"))
        } else {
            Ok(())
        }
    }

    /// A number that changes whenever the host takes or sends some of the data that is in transit.
    /// `None` if none is.
    pub fn progress(&self, io: &impl Io) -> Option<u64> {
        match &self.0 {
            Inner::Tcp(connection) => connection.progress(),
            Inner::Rdma(connection) => io.progress(connection.pair),
            Inner::Closing => None,
        }
    }

    /// Ends the connection. No fetch will finish, and [`TargetEvent::Closed`] follows.
    pub fn close(&mut self, io: &mut impl Io, events: &mut VecDeque<TargetEvent>) {
        match std::mem::replace(&mut self.0, Inner::Closing) {
            Inner::Tcp(connection) => {
                connection.close(io);
                events.push_back(TargetEvent::Closed);
            }
            Inner::Rdma(connection) => io.disconnect(connection.pair),
            Inner::Closing => {}
        }
    }
}
