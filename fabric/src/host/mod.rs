//! The host's end of one queue: commands go out with their buffers, and come back with them.
//!
//! A buffer comes back only when nothing can touch it any more: with its response, once all of it
//! has been sent, or when the connection has been destroyed.

mod rdma;
mod slots;
mod tcp;

use std::collections::VecDeque;

use farblock_nvme::tcp::Digests;
use farblock_nvme::{Command, Completion};

use self::slots::Slots;
use crate::io::{ConnId, ConnectionEvent, Io, QpEvent};
use crate::{Buf, ConnectionError, Endpoint, ReadBuffer, Timestamp, Transport};

/// The most entries in one queue.
pub const MAX_DEPTH: u16 = 1024;

/// Which queue a connection is for.
#[derive(Clone, Copy, Debug)]
pub struct QueueSpec {
    /// 0 for the admin queue.
    pub queue_id: u16,
    /// The controller of an I/O queue.
    pub controller_id: u16,
    /// Its entries, from 2 to [`MAX_DEPTH`]. One fewer commands can be in flight.
    pub depth: u16,
    /// How much data the target takes in an I/O command's capsule.
    pub in_capsule_bytes: usize,
    /// What TCP is to use.
    pub digests: Digests,
}

/// What a link has for its user.
#[derive(Debug)]
pub enum HostEvent {
    /// The transport is up, and the Connect command can be sent.
    Ready,
    /// The target has answered the command that was submitted with this token.
    Completed(u64, Completion, Option<Buf>),
    /// The connection is broken, and has been closed.
    Failed(ConnectionError),
    /// The connection closed without an answer to this command. It may yet take effect.
    Abandoned(u64, Option<Buf>),
    /// Every buffer is back. This is the last report.
    Closed,
}

/// One connection, on either transport.
pub struct Connection {
    kind: Kind,
    slots: Slots,
    ready: bool,
}

enum Kind {
    Tcp(Box<tcp::Connection>),
    Rdma(rdma::Connection),
    Closing,
}

impl Connection {
    /// Starts to connect.
    pub fn connect(
        io: &mut impl Io,
        to: Endpoint,
        spec: QueueSpec,
        owner: ConnId,
    ) -> Result<Self, ConnectionError> {
        let kind = match to.transport {
            Transport::Tcp => {
                Kind::Tcp(tcp::Connection::new(io.connect_socket(to.socket, owner)?, spec).into())
            }
            Transport::Rdma => Kind::Rdma(rdma::Connection::connect(io, to.socket, spec, owner)?),
        };
        Ok(Self { kind, slots: Slots::new(spec.depth - 1), ready: false })
    }

    /// Whether a command can be submitted.
    pub fn has_room(&self) -> bool {
        self.has_room_for(1)
    }

    /// Whether so many can. They reach the target in the order of their submission.
    pub fn has_room_for(&self, commands: usize) -> bool {
        self.ready && self.slots.free() >= commands
    }

    /// How many commands await their answers.
    pub fn in_flight(&self) -> usize {
        self.slots.in_use()
    }

    /// The earliest deadline of a command in flight.
    pub fn deadline(&self) -> Timestamp {
        self.slots.deadline()
    }

    /// Queues a command, giving it an ID and a descriptor. There must be room. The buffer lies
    /// within one chunk, and is sent or filled as the opcode says.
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
        match &mut self.kind {
            Kind::Tcp(link) => link.submit(command, index, &mut self.slots),
            Kind::Rdma(link) => link.submit(io, command, index, &mut self.slots),
            Kind::Closing => unreachable!("a closing link has no room"),
        }
    }

    /// Takes in an event of this link's owner.
    pub fn handle(
        &mut self,
        io: &mut impl Io,
        event: ConnectionEvent,
        reports: &mut VecDeque<HostEvent>,
    ) {
        let event = match (&mut self.kind, event) {
            (Kind::Tcp(link), ConnectionEvent::Socket { hangup }) => return link.notify(hangup),
            (Kind::Tcp(_), _) | (_, ConnectionEvent::Socket { .. }) => return,
            (_, ConnectionEvent::QueuePair(event)) => event,
        };
        let open = matches!(self.kind, Kind::Rdma(_));
        match event {
            QpEvent::Established if open => {
                self.ready = true;
                reports.push_back(HostEvent::Ready);
            }
            QpEvent::Received(capsule, _) if open => {
                let received = rdma::received(&capsule, &mut self.slots, reports);
                self.check(io, received, reports);
            }
            QpEvent::Done(index, buffer) | QpEvent::Cancelled(index, buffer) => {
                self.slots[index].buffer = Some(buffer);
                self.slots.sent(index, reports);
            }
            QpEvent::Failed(error) if open => self.check(io, Err(error), reports),
            QpEvent::Closed => self.slots.abandon_all(reports),
            _ => {}
        }
    }

    /// Sends what has been queued and reads some of what has come. True if there is more to do at
    /// once.
    pub fn poll(
        &mut self,
        io: &mut impl Io,
        scratch: &mut ReadBuffer,
        reports: &mut VecDeque<HostEvent>,
    ) -> bool {
        let Kind::Tcp(link) = &mut self.kind else { return false };
        let polled = link.poll(io, scratch, &mut self.slots, reports);
        self.ready = link.is_initialized();
        let more = matches!(polled, Ok(true));
        self.check(io, polled.map(drop), reports);
        more
    }

    fn check(
        &mut self,
        io: &mut impl Io,
        outcome: Result<(), ConnectionError>,
        reports: &mut VecDeque<HostEvent>,
    ) {
        if let Err(error) = outcome {
            reports.push_back(HostEvent::Failed(error));
            self.close(io, reports);
        }
    }

    /// Ends the connection, and drops what has not been sent. [`HostEvent::Closed`] follows.
    pub fn close(&mut self, io: &mut impl Io, reports: &mut VecDeque<HostEvent>) {
        self.ready = false;
        match std::mem::replace(&mut self.kind, Kind::Closing) {
            Kind::Tcp(link) => {
                link.close(io, self.slots.in_use() > 0);
                self.slots.abandon_all(reports);
            }
            Kind::Rdma(link) => link.close(io),
            Kind::Closing => {}
        }
    }
}
