//! TCP. Bytes that have been sent may still arrive after their sender has given up.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::net::SocketAddr;

use farblock_fabric::io::{Accepted, ConnId, ConnectionEvent, Incoming, SocketId, Sockets};
use farblock_fabric::{ConnectOptions, Endpoint, Timestamp, Transport};

use super::{Machine, ThreadId, Wire, World, peer_of};

#[derive(Default)]
struct End {
    owner: Option<(ThreadId, ConnId)>,
    /// On the way to the other end.
    outgoing: VecDeque<u8>,
    arrived: VecDeque<u8>,
    /// It sends no more.
    closed: bool,
    /// The other end knows that.
    close_delivered: bool,
    failure: Option<ErrorKind>,
}

pub(super) struct Stream {
    pub to: Endpoint,
    established: bool,
    /// How many bytes may be unread in each direction.
    window: usize,
    ends: [End; 2],
}

impl Stream {
    pub(super) fn is_in_use(&self) -> bool {
        !self.ends.iter().all(|end| end.closed && end.owner.is_none())
    }

    pub(super) fn has_cargo(&self, side: usize) -> bool {
        let End { outgoing, closed, close_delivered, .. } = &self.ends[side];
        !outgoing.is_empty() || *closed && !close_delivered || side == 0 && !self.established
    }

    pub(super) fn abandon(&mut self, thread: ThreadId) {
        for end in &mut self.ends {
            end.closed |= end.owner.take_if(|owner| owner.0 == thread).is_some();
        }
    }
}

/// A connection that no worker has yet. Dropping it closes it.
pub struct Unclaimed(pub(super) super::Shared, pub(super) Option<usize>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some(index) = self.1 {
            self.0.borrow_mut().streams[index].ends[1].closed = true;
        }
    }
}

impl World {
    pub(super) fn carry_bytes(&mut self, index: usize, side: usize) {
        let count = self.portion(self.streams[index].ends[side].outgoing.len());
        let stream = &mut self.streams[index];
        let [from, to] = stream.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        if !stream.established {
            stream.established = true;
            if self.listening && !from.closed {
                let (local, world) = (stream.to, self.this.upgrade().unwrap());
                let origin = Accepted::Tcp(Unclaimed(world, Some(index)));
                self.accepted.push_back(Incoming { local, peer: peer_of(local), origin });
            } else {
                (from.failure, to.closed) = (Some(ErrorKind::ConnectionRefused), true);
            }
        } else if count > 0 {
            to.arrived.extend(from.outgoing.drain(..count));
        } else {
            from.close_delivered = true;
        }
        self.notify(index, 0);
        self.notify(index, 1);
    }

    pub(super) fn reset_stream(&mut self, index: usize, side: usize) {
        let end = &mut self.streams[index].ends[side];
        (end.failure, end.closed) = (Some(ErrorKind::ConnectionReset), true);
        self.notify(index, side);
    }

    fn notify(&mut self, index: usize, side: usize) {
        let ends = &self.streams[index].ends;
        let hangup = ends[side].failure.is_some() || ends[1 - side].close_delivered;
        self.tell(ends[side].owner, ConnectionEvent::Socket { hangup });
    }
}

fn locate(SocketId(id): SocketId) -> (usize, usize) {
    (id / 2, id % 2)
}

impl Sockets for Machine {
    type Stream = Unclaimed;

    fn add_socket(&mut self, mut stream: Unclaimed, owner: ConnId) -> io::Result<SocketId> {
        let (index, world) = (stream.1.take().unwrap(), &mut *self.world.borrow_mut());
        world.streams[index].ends[1].owner = Some((self.id, owner));
        world.notify(index, 1);
        Ok(SocketId(2 * index + 1))
    }

    fn connect_socket(
        &mut self,
        socket: SocketAddr,
        _: ConnectOptions,
        owner: ConnId,
    ) -> io::Result<SocketId> {
        let world = &mut *self.world.borrow_mut();
        let (index, to) = (world.streams.len(), Endpoint { transport: Transport::Tcp, socket });
        let window = 1 << if world.splits { world.rng.u8(11..19) } else { 22 };
        let ends = [End { owner: Some((self.id, owner)), ..End::default() }, End::default()];
        world.streams.push(Stream { to, established: false, window, ends });
        world.wires.push((Wire::Stream(index), Timestamp::default()));
        Ok(SocketId(2 * index))
    }

    fn receive(&mut self, socket: SocketId, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let ((index, side), world) = (locate(socket), &mut *self.world.borrow_mut());
        let [own, other] = world.streams[index].ends.get_disjoint_mut([side, 1 - side]).unwrap();
        if let Some(failure) = own.failure {
            return Err(failure.into());
        }
        if own.arrived.is_empty() && !other.close_delivered {
            return Err(ErrorKind::WouldBlock.into());
        }
        own.arrived.make_contiguous();
        let count = into.iter_mut().map(|place| own.arrived.read(place).unwrap()).sum();
        if count > 0 {
            world.notify(index, 1 - side);
        }
        Ok(count)
    }

    fn send(&mut self, socket: SocketId, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let ((index, side), world) = (locate(socket), &mut *self.world.borrow_mut());
        let stream = &mut world.streams[index];
        let [own, other] = stream.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        if let Some(failure) = own.failure {
            return Err(failure.into());
        }
        let room = stream.window - own.outgoing.len() - other.arrived.len();
        if room == 0 || !stream.established {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(from.iter().fold(0, |count, piece| {
            let piece = &piece[..piece.len().min(room - count)];
            own.outgoing.extend(piece);
            count + piece.len()
        }))
    }

    fn close_socket(&mut self, socket: SocketId, abort: bool) {
        let ((index, side), world) = (locate(socket), &mut *self.world.borrow_mut());
        let end = &mut world.streams[index].ends[side];
        (end.owner, end.closed) = (None, true);
        if abort && world.rng.bool() {
            end.outgoing.truncate(world.rng.usize(..=end.outgoing.len()));
        }
    }
}
