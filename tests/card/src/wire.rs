//! The shared memory of one connection: in each direction, a ring of requests and one of responses.
//!
//! They are apart so that a request which waits for a receive holds up no response. Both ends run
//! this code, so neither doubts what the other has written.

use std::cell::UnsafeCell;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::io;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::net::{self, SendFlags, Shutdown};

/// The most bytes of data in one packet. A SEND must fit in one.
pub const MAX_PAYLOAD: usize = 32 << 10;

/// The socket message that wakes the peer's thread.
pub const DOORBELL: [u8; 1] = [0];

const RING_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(u8)]
pub enum Opcode {
    #[default]
    Send,
    SendWithInvalidate,
    Write,
    Read,
    ReadResponse,
    Ack,
    /// The oldest request is refused. The header's key is the status of its completion.
    Nak,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Header {
    pub opcode: Opcode,
    pub wants_ack: bool,
    /// The bytes of data that follow in this packet.
    pub payload: u16,
    pub key: u32,
    pub address: u64,
    /// The length of the whole message, and this packet's place in it.
    pub length: u32,
    pub offset: u32,
}

impl Header {
    pub fn ends_message(&self) -> bool {
        self.offset + u32::from(self.payload) == self.length
    }
}

/// Packets start on cache lines.
const fn packet_bytes(payload: usize) -> usize {
    (size_of::<Header>() + payload).next_multiple_of(64)
}

/// How far ahead a writer takes the ring's lines from the reader's core. Waiting for them at each
/// doorbell would cost either end a sixth of its time, which no real card does.
const PREFETCH_BYTES: usize = 4096;

#[inline]
fn prefetch_for_writing(_line: *mut Header) {
    // SAFETY: a prefetch changes no memory, and cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}

/// A value that shares no cache line, nor a prefetched pair of them.
#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C)]
struct Ring {
    written: Apart<AtomicUsize>,
    read: Apart<AtomicUsize>,
    /// A packet that starts near the end runs on into the extra bytes, instead of wrapping.
    bytes: UnsafeCell<[u8; RING_BYTES + packet_bytes(MAX_PAYLOAD)]>,
}

impl Ring {
    fn at(&self, position: usize) -> *mut Header {
        self.bytes.get().cast::<u8>().wrapping_add(position % RING_BYTES).cast()
    }
}

/// One end's state, and what that end writes. Zeroes are its initial value.
#[repr(C)]
struct End {
    wants_doorbell: AtomicBool,
    /// Its queue pair has failed or gone, and answers nothing more.
    has_stopped: AtomicBool,
    requests: Ring,
    responses: Ring,
}

/// A mapping of a connection's file.
pub struct Mapping(NonNull<[End; 2]>);

// SAFETY: any thread may use and unmap it.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Also gives the file, for the peer to map.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create("farblock-card", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, size_of::<[End; 2]>() as u64)?;
        Ok((Self::of(&file)?, file))
    }

    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let (bytes, rights) = (size_of::<[End; 2]>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap(ptr::null_mut(), bytes, rights, MapFlags::SHARED, file, 0) }?;
        Ok(Self(NonNull::new(start.cast()).unwrap()))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: only the wire that owns it points into it.
        _ = unsafe { munmap(self.0.as_ptr().cast(), size_of::<[End; 2]>()) };
    }
}

pub struct Writer {
    ring: &'static Ring,
    written: usize,
    published: usize,
    /// How far it could write when it last looked at the reader's position.
    limit: usize,
}

impl Writer {
    #[inline]
    pub fn has_room(&mut self, payload: usize) -> bool {
        let end = self.written + packet_bytes(payload);
        if end > self.limit {
            self.limit = self.ring.read.0.load(Acquire) + RING_BYTES;
        }
        end <= self.limit
    }

    /// Adds a packet if there is room, and gives its payload to be filled.
    #[inline]
    pub fn push(&mut self, header: Header) -> Option<&mut [u8]> {
        let payload = usize::from(header.payload);
        assert!(payload <= MAX_PAYLOAD);
        if !self.has_room(payload) {
            return None;
        }
        let packet = self.ring.at(self.written);
        self.written += packet_bytes(payload);
        prefetch_for_writing(self.ring.at(self.written + PREFETCH_BYTES));
        // SAFETY: the reader is done with these bytes, and sees them again only once published.
        unsafe {
            packet.write(header);
            Some(slice::from_raw_parts_mut(packet.add(1).cast(), payload))
        }
    }
}

pub struct Reader {
    ring: &'static Ring,
    read: usize,
    published: usize,
    /// The writer's position when it last looked.
    limit: usize,
}

impl Reader {
    /// Looks for new packets, and says whether any is waiting.
    #[inline]
    pub fn refresh(&mut self) -> bool {
        self.limit = self.ring.written.0.load(Acquire);
        self.read != self.limit
    }

    /// The oldest of the packets that [`Self::refresh`] found.
    #[inline]
    pub fn peek(&self) -> Option<(Header, &[u8])> {
        let packet = self.ring.at(self.read);
        // SAFETY: the writer has published a packet here, and leaves it alone until it is read.
        (self.read != self.limit).then(|| unsafe {
            let header = packet.read();
            (header, slice::from_raw_parts(packet.add(1).cast(), header.payload.into()))
        })
    }

    #[inline]
    pub fn pop(&mut self, header: Header) {
        self.read += packet_bytes(header.payload.into());
    }
}

/// Which end asked for the connection.
#[derive(Clone, Copy)]
pub enum Side {
    Active,
    Passive,
}

/// One end of a connection. Its references last only as long as its mapping, and never leave it.
pub struct Wire {
    pub requests_out: Writer,
    pub responses_in: Reader,
    pub requests_in: Reader,
    pub responses_out: Writer,
    own: &'static End,
    peer: &'static End,
    socket: Arc<OwnedFd>,
    _mapping: Mapping,
}

// SAFETY: the rings' positions keep the two ends apart, whichever threads run them.
unsafe impl Send for Wire {}

impl Wire {
    pub fn new(mapping: Mapping, side: Side, socket: Arc<OwnedFd>) -> Self {
        // SAFETY: the wire keeps the mapping, all of which is atomic or in cells.
        let ends = unsafe { mapping.0.as_ref() };
        let (own, peer) = (&ends[side as usize], &ends[1 - side as usize]);
        let writer = |ring| Writer { ring, written: 0, published: 0, limit: RING_BYTES };
        let reader = |ring| Reader { ring, read: 0, published: 0, limit: 0 };
        Self {
            requests_out: writer(&own.requests),
            responses_in: reader(&peer.responses),
            requests_in: reader(&peer.requests),
            responses_out: writer(&own.responses),
            own,
            peer,
            socket,
            _mapping: mapping,
        }
    }

    /// Shows the peer what has been written and read, and wakes it if it has asked for that.
    #[inline]
    pub fn publish(&mut self) {
        let mut moved = false;
        let mut show = |shared: &AtomicUsize, published: &mut usize, position| {
            if *published != position {
                shared.store(position, Release);
                (*published, moved) = (position, true);
            }
        };
        for writer in [&mut self.responses_out, &mut self.requests_out] {
            show(&writer.ring.written.0, &mut writer.published, writer.written);
        }
        for reader in [&mut self.responses_in, &mut self.requests_in] {
            show(&reader.ring.read.0, &mut reader.published, reader.read);
        }
        if moved {
            // With the fence in `ask_for_doorbell`: the peer sees the news, or this sees its wish.
            fence(SeqCst);
            if self.peer.wants_doorbell.load(Relaxed)
                && self.peer.wants_doorbell.swap(false, Relaxed)
            {
                self.ring_doorbell();
            }
        }
    }

    /// The peer will wake the card's thread at its next news. Look for earlier news after this.
    pub fn ask_for_doorbell(&self) {
        self.own.wants_doorbell.store(true, Relaxed);
        fence(SeqCst);
    }

    /// It fails only if the peer has gone, or has doorbells waiting already.
    #[cold]
    fn ring_doorbell(&self) {
        _ = net::send(&self.socket, &DOORBELL, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Tells the peer that this end answers nothing more.
    pub fn stop(&self) {
        self.own.has_stopped.store(true, Release);
        self.ring_doorbell();
    }

    /// Ends the connection for both connection managers.
    pub fn hang_up(&self) {
        _ = net::shutdown(&self.socket, Shutdown::Both);
    }

    /// Stops the peer's end for it, since a process that was killed could not.
    pub fn lose_peer(&self) {
        self.peer.has_stopped.store(true, Release);
    }

    pub fn peer_has_stopped(&self) -> bool {
        self.peer.has_stopped.load(Acquire)
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn packets_come_out_whole_and_in_order_however_the_ring_wraps(
        steps in proptest::collection::vec((0..=MAX_PAYLOAD, proptest::bool::weighted(0.3)), 0..60),
    ) {
        let (mapping, file) = Mapping::create().unwrap();
        let file = Arc::new(file);
        let mut from = Wire::new(mapping, Side::Active, file.clone());
        let mut to = Wire::new(Mapping::of(&file).unwrap(), Side::Passive, file);
        let mut model = std::collections::VecDeque::new();
        for (mark, (bytes, also_reads)) in (1..).zip(steps) {
            let header = Header { payload: bytes as u16, ..Default::default() };
            let used: usize = model.iter().map(|data: &Vec<u8>| packet_bytes(data.len())).sum();
            let payload = from.requests_out.push(header);
            assert_eq!(payload.is_some(), used + packet_bytes(bytes) <= RING_BYTES);
            if let Some(payload) = payload {
                model.push_back(vec![mark; bytes]);
                payload.copy_from_slice(model.back().unwrap());
            }
            from.publish();
            if also_reads && to.requests_in.refresh() {
                let (header, payload) = to.requests_in.peek().unwrap();
                assert!(payload == model.pop_front().unwrap());
                to.requests_in.pop(header);
                to.publish();
            }
            assert_eq!(to.requests_in.refresh(), !model.is_empty());
        }
    }
}
