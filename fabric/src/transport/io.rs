//! The interface between protocol code and the machine.
//!
//! Protocol code is generic over [`Io`]. It starts operations, calls [`Io::poll`], and takes
//! [`Event`]s. A [`Buf`] that is passed in belongs to the implementation until an event returns it
//! or the operation is over, so protocol code cannot touch memory that a device is using.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::task::Waker;

use farblock_nvme::tls::Psk;

use super::address::Endpoint;
use super::error::ConnectionError;
use crate::{Buf, ConnectOptions, ForeignCqe, Purpose, Ring, Timestamp, UserSlice};

/// How many RDMA messages a caller should serve between two polls. What answers them then leaves
/// before the next are served, so that the two ends of a deep queue work at the same time.
pub const MESSAGE_BATCH: usize = 32;

/// One thread's view of the machine.
pub trait Io: Sockets + Verbs {
    /// The time, read afresh.
    fn now(&self) -> Timestamp;

    /// When a poll last stopped waiting. A poll that does not wait leaves it as it was.
    fn waited_until(&self) -> Timestamp {
        self.now()
    }

    /// A buffer that every disk and NIC of this thread can use. `None` while there is no room.
    fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf>;

    /// A buffer that stands for at most a chunk of an application's memory. A socket can use it, and
    /// so can a NIC if it lies in the [`Region`](crate::Region) with this index.
    fn lend(&mut self, memory: UserSlice, region: Option<u16>) -> Buf;

    /// Whether memory is being added. [`Event::Woken`] follows, and then `allocate` may succeed.
    fn is_growing(&self) -> bool {
        false
    }

    /// The most memory that there can be for one purpose.
    fn capacity(&self, purpose: Purpose) -> usize;

    /// Submits what was started and collects events. If there are none, waits for one until
    /// `deadline`, which may be in the past.
    fn poll(&mut self, deadline: Timestamp);

    /// The same, and lets `submit` put entries of its own on the ring just before they go to the
    /// kernel. It returns true if the caller has work to do, and this then does not wait. An
    /// implementation without a ring never calls it.
    fn poll_with(&mut self, deadline: Timestamp, _submit: impl FnOnce(&mut Ring) -> bool) {
        self.poll(deadline);
    }

    /// The next event. Those that the caller leaves stay in order, and a poll then does not wait.
    fn event(&mut self) -> Option<Event>;

    /// The next entry from [`Ring::push_foreign`] that has completed. Like an event, one ends a
    /// poll's wait.
    fn foreign_completion(&mut self) -> Option<ForeignCqe> {
        None
    }

    /// Lets any thread cause [`Event::Woken`].
    fn waker(&self) -> Waker;
}

#[derive(Debug)]
pub enum Event {
    Woken,
    /// Buffers may have been dropped, by work that has no event of its own.
    Freed,
    Connection(ConnId, ConnectionEvent),
}

/// The caller's number for a connection.
pub type ConnId = u32;

#[derive(Debug)]
pub enum ConnectionEvent {
    /// Its socket may be readable or writable. This can be spurious, and can follow the close.
    Socket {
        /// The stream is ending, so a short read doesn't mean that there is no more to learn.
        hangup: bool,
    },
    QueuePair(QpEvent),
}

/// A connection that a listener has taken, on its way to a worker.
pub struct Incoming<I: Io> {
    /// The address that the host reached.
    pub local: Endpoint,
    /// The host.
    pub peer: Endpoint,
    pub origin: Accepted<I>,
}

/// The transport's part of an accepted connection.
pub enum Accepted<I: Io> {
    Tcp(I::Stream),
    /// A request that awaits its answer, with its private data.
    Rdma(I::Request, Vec<u8>),
}

/// A socket of this thread.
#[derive(Clone, Copy, Debug)]
pub struct SocketId(pub usize);

/// Byte streams that never block. An event comes when one changes, not for as long as it is ready.
pub trait Sockets {
    type Stream;

    fn add_socket(&mut self, stream: Self::Stream, conn: ConnId) -> io::Result<SocketId>;

    /// Starts to connect. Sending would block until that is done, and fails if it failed.
    fn connect_socket(
        &mut self,
        to: SocketAddr,
        options: ConnectOptions,
        conn: ConnId,
    ) -> io::Result<SocketId>;

    /// Encrypts a socket that is connecting. Sending would block until the handshake is over too.
    fn start_tls(&mut self, _socket: SocketId, _psk: &Psk) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The address of this end, if the implementation has such a thing.
    fn socket_source(&self, _socket: SocketId) -> Option<SocketAddr> {
        None
    }

    /// Reads what has arrived. Zero bytes is the end of the stream.
    fn receive(&mut self, socket: SocketId, into: &mut [IoSliceMut<'_>]) -> io::Result<usize>;

    /// Writes what fits. The rest must be at the start of the next call's bytes.
    fn send(&mut self, socket: SocketId, from: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Closes it. With `abort`, what has not left this machine never will.
    fn close_socket(&mut self, socket: SocketId, abort: bool);
}

/// A queue pair of this thread.
#[derive(Clone, Copy, Debug)]
pub struct QpId(pub usize);

/// Reliable RDMA connections.
pub trait Verbs {
    /// A request to connect that belongs to no thread yet.
    type Request;

    /// Starts to accept, ready for `depth` commands at once.
    fn accept(
        &mut self,
        request: Self::Request,
        depth: u16,
        private_data: &[u8],
        conn: ConnId,
    ) -> QpId;

    fn reject(&mut self, request: Self::Request, private_data: &[u8]);

    /// Starts to connect, ready for `depth` responses at once.
    fn connect(
        &mut self,
        to: SocketAddr,
        options: ConnectOptions,
        depth: u16,
        private_data: &[u8],
        conn: ConnId,
    ) -> QpId;

    /// The address of this end, if the implementation has such a thing.
    fn pair_source(&self, _pair: QpId) -> Option<SocketAddr> {
        None
    }

    /// How much data fits behind a command in the receives of a target's pair.
    fn in_capsule_bytes(&self, _pair: QpId) -> usize {
        RDMA_IN_CAPSULE_BYTES
    }

    /// Queues work. Writes and sends keep their order, and so do reads.
    fn post(&mut self, pair: QpId, work: WorkRequest);

    /// How much work is waiting for room in the send queue.
    fn backlog(&self, pair: QpId) -> usize;

    /// A number that changes whenever a work request of this pair completes. `None` if it has none.
    fn progress(&self, pair: QpId) -> Option<u64>;

    /// The address and rkey by which the peer reaches `buffer`, which lies within one chunk.
    fn remote_buffer(&self, pair: QpId, buffer: &Buf) -> RemoteBuffer;

    /// Ends the connection. [`QpEvent::Closed`] follows.
    fn disconnect(&mut self, pair: QpId);
}

/// The data that fits behind a command in an RDMA target's shared receive.
pub const RDMA_IN_CAPSULE_BYTES: usize = 4096;

/// Memory at the other end.
#[derive(Clone, Copy, Debug)]
pub struct RemoteBuffer {
    pub address: u64,
    pub key: u32,
}

/// The SQE or CQE at the start of an RDMA message.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub struct Capsule {
    bytes: [u8; Self::MAX_BYTES],
    length: u8,
}

impl Capsule {
    /// The size of a command.
    pub const MAX_BYTES: usize = 64;

    #[inline]
    pub fn new(from: &[u8]) -> Self {
        let mut bytes = [0; Self::MAX_BYTES];
        bytes[..from.len()].copy_from_slice(from);
        Self { bytes, length: from.len() as u8 }
    }

    /// The first `length` bytes of a receive's slot. Copying all of it is quicker than a part.
    #[inline]
    pub(crate) fn from_slot(slot: &[u8; Self::MAX_BYTES], length: usize) -> Self {
        Self { bytes: *slot, length: length.min(Self::MAX_BYTES) as u8 }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}

/// One work request. Every buffer lies within one chunk.
#[derive(Debug)]
pub enum WorkRequest {
    Send {
        capsule: Capsule,
        /// The rest of it, and the tag with which it comes back.
        data: Option<(u16, Buf)>,
        /// A key of the peer's to invalidate, where the device can.
        invalidate: Option<u32>,
    },
    Read {
        /// The tag with which the buffer comes back.
        tag: u16,
        into: Buf,
        from: RemoteBuffer,
    },
    /// RDMA WRITE. The buffer is dropped afterwards.
    Write { from: Buf, to: RemoteBuffer },
}

#[derive(Debug)]
#[repr(u64)]
pub enum QpEvent {
    /// The connection that was asked for is up.
    Established,
    /// A message, and whatever followed its capsule.
    Received(Capsule, Option<Buf>),
    Done(u16, Buf),
    /// The connection is broken, and should be disconnected.
    Failed(ConnectionError),
    /// The tagged work will not be done, or not all of it.
    Cancelled(u16, Buf),
    /// The pair is gone, and its peer can reach no memory through it. This is its last event.
    Closed,
}
