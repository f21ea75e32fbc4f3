//! An [`Io`] that has one TCP connection to itself, and moves its bytes in awkward amounts.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::iter::Cycle;
use std::net::SocketAddr;
use std::task::Waker;
use std::vec;

use farblock_fabric::io::*;
use farblock_fabric::{Buf, CHUNK_BYTES, ConnectOptions, Pool, PoolSize, Purpose, Timestamp};

const HOST: SocketId = SocketId(0);
const TARGET: SocketId = SocketId(1);

pub struct Pipes {
    pub pool: Pool,
    /// What each end has sent and the other has not read.
    streams: [VecDeque<u8>; 2],
    closed: [bool; 2],
    amounts: Cycle<vec::IntoIter<usize>>,
    /// Bytes so far, in both directions.
    pub sent: usize,
    /// Which of them to change, and how.
    pub damage: Option<(usize, u8)>,
}

impl Pipes {
    /// Each call moves at most the next of `amounts`.
    pub fn new(amounts: Vec<usize>) -> Self {
        let size = PoolSize { transfer_bytes: 16 * CHUNK_BYTES, capsule_bytes: CHUNK_BYTES };
        let (pool, amounts) = (Pool::new(size).unwrap(), amounts.into_iter().cycle());
        Self {
            pool,
            streams: Default::default(),
            closed: [false; 2],
            amounts,
            sent: 0,
            damage: None,
        }
    }

    pub fn is_quiet(&self) -> bool {
        (0..2).all(|end| self.streams[end].is_empty() || self.closed[1 - end])
    }
}

impl Sockets for Pipes {
    type Stream = ();

    fn add_socket(&mut self, (): (), _: ConnId) -> io::Result<SocketId> {
        Ok(TARGET)
    }

    fn connect_socket(
        &mut self,
        _: SocketAddr,
        _: ConnectOptions,
        _: ConnId,
    ) -> io::Result<SocketId> {
        Ok(HOST)
    }

    fn receive(&mut self, socket: SocketId, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let stream = &mut self.streams[1 - socket.0];
        if stream.is_empty() && !self.closed[1 - socket.0] {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let places = into.iter_mut().flat_map(|slice| slice.iter_mut());
        let places = places.take(self.amounts.next().unwrap().min(stream.len()));
        Ok(places.map(|place| *place = stream.pop_front().unwrap()).count())
    }

    fn send(&mut self, socket: SocketId, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let (stream, before) = (&mut self.streams[socket.0], self.sent);
        if stream.len() > 100_000 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        for byte in from.iter().flat_map(|slice| slice.iter()).take(self.amounts.next().unwrap()) {
            stream
                .push_back(byte ^ self.damage.filter(|it| it.0 == self.sent).map_or(0, |it| it.1));
            self.sent += 1;
        }
        Ok(self.sent - before)
    }

    fn close_socket(&mut self, socket: SocketId, _: bool) {
        self.closed[socket.0] = true;
    }
}

impl Io for Pipes {
    fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        loop {
            match self.pool.take(purpose, bytes) {
                None => _ = self.pool.grow(purpose)?,
                buffer => return buffer,
            }
        }
    }

    fn lend(&mut self, memory: farblock_fabric::UserSlice, region: Option<u16>) -> Buf {
        self.pool.lend(memory, region)
    }

    fn capacity(&self, purpose: Purpose) -> usize {
        self.pool.limit_bytes(purpose)
    }

    fn now(&self) -> Timestamp {
        Timestamp::default()
    }

    fn poll(&mut self, _: Timestamp) {}

    fn event(&mut self) -> Option<Event> {
        None
    }

    fn waker(&self) -> Waker {
        Waker::noop().clone()
    }
}

#[rustfmt::skip]
impl Verbs for Pipes {
    type Request = ();
    fn accept(&mut self, (): (), _: u16, _: &[u8], _: ConnId) -> QpId { unreachable!() }
    fn reject(&mut self, (): (), _: &[u8]) { unreachable!() }
    fn connect(&mut self, _: SocketAddr, _: ConnectOptions, _: u16, _: &[u8], _: ConnId) -> QpId { unreachable!() }
    fn post(&mut self, _: QpId, _: WorkRequest) { unreachable!() }
    fn backlog(&self, _: QpId) -> usize { unreachable!() }
    fn progress(&self, _: QpId) -> Option<u64> { unreachable!() }
    fn remote_buffer(&self, _: QpId, _: &Buf) -> RemoteBuffer { unreachable!() }
    fn disconnect(&mut self, _: QpId) { unreachable!() }
}
