//! The target's end of one queue: commands come in, data is fetched, responses go out.

mod rdma;
mod tcp;

use std::collections::VecDeque;
use std::io;

use farblock_nvme::{Command, Completion, Sgl, SglKind, Status};

use crate::io::{Accepted, ConnId, ConnectionEvent, Incoming, Io, RDMA_IN_CAPSULE_BYTES};
use crate::{Buf, ConnectionError, ReadBuffer, Transport};

/// The most data that one command moves.
pub const MAX_TRANSFER_BYTES: usize = crate::CHUNK_BYTES;

/// The most entries in one queue.
pub const MAX_DEPTH: u16 = 256;

/// How much data may come in a command's capsule.
pub fn in_capsule_bytes(transport: Transport) -> usize {
    match transport {
        Transport::Rdma => RDMA_IN_CAPSULE_BYTES,
        Transport::Tcp => tcp::IN_CAPSULE_BYTES,
    }
}

/// What a link has for the core.
#[derive(Debug)]
pub enum TargetEvent {
    /// A command, with its in-capsule data, or with the reason why its descriptor or its data
    /// is unusable.
    Command(Command, Result<Option<Buf>, Status>),
    /// The data that was fetched under this tag, or the reason why it is unusable.
    Data(u16, Result<Buf, Status>),
    /// The connection is broken, and should be closed.
    Failed(ConnectionError),
    /// It is closed, and holds no buffer. This is the last arrival.
    Closed,
}

/// Whether a link needs to be polled again with no event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollState {
    /// No.
    Idle,
    /// At once.
    Ready,
    /// When a buffer has been freed.
    NoBuffer,
}

/// One connection, on either transport.
pub struct Connection(Kind);

enum Kind {
    Tcp(Box<tcp::Connection>),
    Rdma(rdma::Connection),
    Closing,
}

impl Connection {
    /// Takes a connection that a listener has accepted.
    pub fn accept<I: Io>(io: &mut I, incoming: Incoming<I>, owner: ConnId) -> io::Result<Self> {
        Ok(Self(match incoming.origin {
            Accepted::Tcp(stream) => {
                Kind::Tcp(tcp::Connection::new(io.add_socket(stream, owner)?).into())
            }
            Accepted::Rdma(request, data) => {
                Kind::Rdma(rdma::Connection::accept(io, request, &data, owner)?)
            }
        }))
    }

    /// Whether the connection was set up for a queue of this ID and at least this depth.
    pub fn matches_queue(&self, queue_id: u16, depth: u16) -> bool {
        match &self.0 {
            Kind::Rdma(link) => link.matches_queue(queue_id, depth),
            _ => true,
        }
    }

    /// Takes in an event of this link's owner.
    pub fn handle(&mut self, event: ConnectionEvent, arrivals: &mut VecDeque<TargetEvent>) {
        match (&mut self.0, event) {
            (Kind::Tcp(link), ConnectionEvent::Socket { hangup }) => link.notify(hangup),
            (Kind::Rdma(_), ConnectionEvent::QueuePair(event)) => {
                arrivals.extend(rdma::translate(event))
            }
            (Kind::Closing, ConnectionEvent::QueuePair(crate::io::QpEvent::Closed)) => {
                arrivals.push_back(TargetEvent::Closed);
            }
            _ => {}
        }
    }

    /// Stops taking commands, or starts again. RDMA cannot, and TCP reads on while data that it has
    /// asked for may lie behind them, or once the host has hung up.
    #[inline]
    pub fn pause_reading(&mut self, is_held: bool) {
        if let Kind::Tcp(link) = &mut self.0 {
            link.pause_reading(is_held);
        }
    }

    /// Reads some of what the host has sent.
    pub fn poll(
        &mut self,
        io: &mut impl Io,
        scratch: &mut ReadBuffer,
        arrivals: &mut VecDeque<TargetEvent>,
    ) -> PollState {
        match &mut self.0 {
            Kind::Tcp(link) => link.poll(io, scratch, arrivals),
            _ => PollState::Idle,
        }
    }

    /// Fills `into` with the data of `command`. `tag` is below [`MAX_DEPTH`], and not in use.
    pub fn fetch(&mut self, io: &mut impl Io, tag: u16, command: &Command, into: Buf) {
        match &mut self.0 {
            Kind::Tcp(link) => link.fetch(tag, command, into),
            Kind::Rdma(link) => link.fetch(io, tag, command, into),
            Kind::Closing => {}
        }
    }

    /// Answers `command`, with its data first. With `brief`, a success that has data and no result
    /// may go without a response capsule.
    pub fn respond(
        &mut self,
        io: &mut impl Io,
        command: &Command,
        completion: Completion,
        data: Option<Buf>,
        brief: bool,
    ) {
        match &mut self.0 {
            Kind::Tcp(link) => link.respond(completion, data, brief),
            Kind::Rdma(link) => link.respond(io, command, completion, data),
            Kind::Closing => {}
        }
    }

    /// Sends what has been queued. It is an error if more is stuck than a host that keeps to its
    /// queue's depth can cause.
    pub fn flush(&mut self, io: &mut impl Io) -> Result<(), ConnectionError> {
        let overrun = match &mut self.0 {
            Kind::Tcp(link) => link.flush(io).map(|()| link.is_overrun())?,
            Kind::Rdma(link) => link.is_overrun(io),
            Kind::Closing => false,
        };
        if overrun {
            Err(ConnectionError::Protocol("it sends commands and takes no responses"))
        } else {
            Ok(())
        }
    }

    /// While the link has data on its way to or from the host: a number that changes whenever the
    /// host does its part.
    pub fn progress(&self, io: &impl Io) -> Option<u64> {
        match &self.0 {
            Kind::Tcp(link) => link.progress(),
            Kind::Rdma(link) => link.progress(io),
            Kind::Closing => None,
        }
    }

    /// Ends the connection. No fetch will finish, and [`TargetEvent::Closed`] follows.
    pub fn close(&mut self, io: &mut impl Io, arrivals: &mut VecDeque<TargetEvent>) {
        match std::mem::replace(&mut self.0, Kind::Closing) {
            Kind::Tcp(link) => {
                link.close(io);
                arrivals.push_back(TargetEvent::Closed);
            }
            Kind::Rdma(link) => link.close(io),
            Kind::Closing => {}
        }
    }
}

/// Checks a descriptor against the data that came with it. `apart` are the kinds with which this
/// transport names data that travels apart from the command.
fn in_capsule_data(sgl: &Sgl, data: Option<Buf>, apart: &[SglKind]) -> Result<Option<Buf>, Status> {
    let (length, carried) = (sgl.length() as usize, data.as_ref().map_or(0, |data| data.len()));
    let fault = match sgl.kind {
        _ if length == 0 && carried == 0 => return Ok(None),
        SglKind::IN_CAPSULE if sgl.address != 0 => Status::SGL_OFFSET_INVALID,
        SglKind::IN_CAPSULE if length == carried => return Ok(data),
        SglKind::IN_CAPSULE => Status::SGL_LENGTH_INVALID,
        kind if apart.contains(&kind) && carried == 0 => return Ok(None),
        _ => Status::SGL_TYPE_INVALID,
    };
    Err(fault.permanent())
}
