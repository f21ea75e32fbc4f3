//! The seam between protocol logic and the machine.
//!
//! Protocol code is generic over [`Io`]. It starts operations, calls [`Io::poll`], and takes
//! [`Event`]s. A [`Buf`] that is passed in belongs to the implementation until an event returns it
//! or the operation is over, so nothing above the seam can touch memory that a device is using.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::task::Waker;

pub use rustix::io::Errno;

use crate::{Buf, ConnectionError, Endpoint, Medium, Purpose, Timestamp};

/// One thread's view of the machine.
pub trait Io: Sockets + Verbs + Disks {
    /// The time, read afresh.
    fn now(&self) -> Timestamp;

    /// A buffer that every disk and NIC of this thread can use. `None` while there is no room.
    fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf>;

    /// The most memory that there can be for one purpose.
    fn capacity(&self, purpose: Purpose) -> usize;

    /// Submits what was started and collects events. If there are none, waits for one until
    /// `deadline`, which may be in the past.
    fn poll(&mut self, deadline: Timestamp);

    /// The next event.
    fn event(&mut self) -> Option<Event>;

    /// Lets any thread cause [`Event::Woken`].
    fn waker(&self) -> Waker;
}

/// Something that has happened.
#[derive(Debug)]
pub enum Event {
    /// The waker was used.
    Woken,
    /// Buffers may have been dropped, by work that has no event of its own.
    Freed,
    /// To the connection of this owner.
    Connection(ConnId, ConnectionEvent),
    /// An entry from [`Reactor::push_foreign`](crate::Reactor::push_foreign) has completed.
    Foreign {
        /// What it was pushed with.
        token: u32,
        /// Its result, or an error number negated.
        result: i32,
    },
    /// A disk operation is over.
    Disk {
        /// What it was started with.
        token: u64,
        /// Whether all of it was done.
        result: Result<(), Errno>,
        /// Its buffer.
        buffer: Option<Buf>,
    },
}

/// The caller's name for a connection.
pub type ConnId = u32;

/// Something that has happened to a connection.
#[derive(Debug)]
pub enum ConnectionEvent {
    /// Its socket may be readable or writable. This can be spurious, and can follow the close.
    Socket {
        /// The stream is ending, so a short read doesn't mean that there is no more to learn.
        hangup: bool,
    },
    /// To its queue pair.
    QueuePair(QpEvent),
}

/// A connection that a listener has taken, on its way to a worker.
pub struct Incoming<I: Io> {
    /// The address that the host reached.
    pub local: Endpoint,
    /// The host.
    pub peer: Endpoint,
    /// The connection itself.
    pub origin: Accepted<I>,
}

/// What a listener hands over.
pub enum Accepted<I: Io> {
    /// An established stream.
    Tcp(I::Stream),
    /// A request that awaits its answer, with its private data.
    Rdma(I::Request, Vec<u8>),
}

/// A socket of this thread.
#[derive(Clone, Copy, Debug)]
pub struct SocketId(pub usize);

/// Byte streams that never block. An event comes when one changes, not for as long as it is ready.
pub trait Sockets {
    /// A connection that belongs to no thread yet.
    type Stream;

    /// Takes over an accepted connection.
    fn add_socket(&mut self, stream: Self::Stream, owner: ConnId) -> io::Result<SocketId>;

    /// Starts to connect. Sending would block until that is done, and fails if it failed.
    fn connect_socket(&mut self, to: SocketAddr, owner: ConnId) -> io::Result<SocketId>;

    /// Reads what has arrived. Zero bytes is the end of the stream.
    fn receive(&mut self, socket: SocketId, into: &mut [IoSliceMut<'_>]) -> io::Result<usize>;

    /// Writes what fits.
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

    /// Accepts, ready for `depth` commands at once.
    fn accept(
        &mut self,
        request: Self::Request,
        depth: u16,
        private_data: &[u8],
        owner: ConnId,
    ) -> io::Result<QpId>;

    /// Refuses.
    fn reject(&mut self, request: Self::Request, private_data: &[u8]);

    /// Starts to connect, ready for `depth` responses at once.
    fn connect(
        &mut self,
        to: SocketAddr,
        depth: u16,
        private_data: &[u8],
        owner: ConnId,
    ) -> io::Result<QpId>;

    /// Queues work. Writes and sends keep their order, and so do reads.
    fn post(&mut self, pair: QpId, work: WorkRequest);

    /// How much work is waiting for room in the send queue.
    fn backlog(&self, pair: QpId) -> usize;

    /// While the device has work of this pair's: a number that changes whenever some is done.
    fn progress(&self, pair: QpId) -> Option<u64>;

    /// How the peer of an established pair can reach `buffer`, which lies within one chunk.
    fn remote_buffer(&self, pair: QpId, buffer: &Buf) -> RemoteBuffer;

    /// Ends the connection. [`QpEvent::Closed`] follows.
    fn disconnect(&mut self, pair: QpId);
}

/// The data that fits behind a command in an RDMA target's receive.
pub const RDMA_IN_CAPSULE_BYTES: usize = 4096;

/// Memory at the other end.
#[derive(Clone, Copy, Debug)]
pub struct RemoteBuffer {
    /// Where it starts.
    pub address: u64,
    /// Its remote key.
    pub key: u32,
}

/// A command or a completion, as a message carries it.
#[derive(Clone, Copy, Debug)]
pub struct Capsule {
    bytes: [u8; Self::MAX_BYTES],
    length: u8,
}

impl Capsule {
    /// The size of a command.
    pub const MAX_BYTES: usize = 64;

    /// A copy of `from`, which has at most [`Capsule::MAX_BYTES`] bytes.
    pub fn new(from: &[u8]) -> Self {
        let mut bytes = [0; Self::MAX_BYTES];
        bytes[..from.len()].copy_from_slice(from);
        Self { bytes, length: from.len() as u8 }
    }

    /// Its contents.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}

/// One work request. Every buffer lies within one chunk.
#[derive(Debug)]
pub enum WorkRequest {
    /// SEND.
    Send {
        /// The start of the message.
        capsule: Capsule,
        /// The rest of it, and the tag with which it comes back.
        data: Option<(u16, Buf)>,
        /// A key of the peer's to invalidate, where the device can.
        invalidate: Option<u32>,
    },
    /// RDMA READ.
    Read {
        /// The tag with which the buffer comes back.
        tag: u16,
        /// The destination.
        into: Buf,
        /// The source.
        from: RemoteBuffer,
    },
    /// RDMA WRITE. The buffer is dropped afterwards.
    Write {
        /// The source.
        from: Buf,
        /// The destination.
        to: RemoteBuffer,
    },
}

/// Something that has happened to a queue pair.
#[derive(Debug)]
pub enum QpEvent {
    /// The connection that was asked for is up.
    Established,
    /// A message, and whatever followed its capsule.
    Received(Capsule, Option<Buf>),
    /// The tagged work is done.
    Done(u16, Buf),
    /// The connection is broken, and should be disconnected.
    Failed(ConnectionError),
    /// The tagged work will not be done, or not all of it.
    Cancelled(u16, Buf),
    /// The pair is gone, and its peer can reach no memory through it. This is its last event.
    Closed,
}

/// A medium that this thread uses.
#[derive(Clone, Copy, Debug)]
pub struct DiskId(pub usize);

/// Block I/O. Operations run in any order, and none blocks the caller.
pub trait Disks {
    /// Makes a medium usable from this thread.
    fn attach(&mut self, medium: &Medium) -> DiskId;

    /// Starts an operation, which ends in one [`Event::Disk`].
    fn start(&mut self, disk: DiskId, operation: DiskOperation, token: u64) {
        self.start_before(disk, operation, token, Timestamp::NEVER);
    }

    /// The same, but one that changes blocks ends in [`TOO_LATE`] rather than go to the kernel after
    /// `deadline`. Part of it may have been done by then.
    fn start_before(
        &mut self,
        disk: DiskId,
        operation: DiskOperation,
        token: u64,
        deadline: Timestamp,
    );

    /// Lets go of a medium, as soon as its operations are over.
    fn detach(&mut self, disk: DiskId);
}

/// See [`Disks::start_before`]. No medium gives this error.
pub const TOO_LATE: Errno = Errno::KEYEXPIRED;

/// What to do to a medium. Offsets and lengths are in bytes, and whole blocks.
#[derive(Debug)]
pub enum DiskOperation {
    /// Fill the buffer.
    Read {
        /// Where from.
        offset: u64,
        /// The destination, within one chunk.
        buffer: Buf,
    },
    /// Write the buffer.
    Write {
        /// Where to.
        offset: u64,
        /// The source, within one chunk.
        buffer: Buf,
        /// End only once the data is on stable media.
        durable: bool,
    },
    /// Put everything that has ended on stable media.
    Flush,
    /// Make a range read as zeroes.
    Zero {
        /// Where.
        offset: u64,
        /// How much.
        length: u64,
        /// Free its space if possible.
        deallocate: bool,
    },
    /// Free a range's space if possible. Its contents become unspecified.
    Discard {
        /// Where.
        offset: u64,
        /// How much.
        length: u64,
    },
}
