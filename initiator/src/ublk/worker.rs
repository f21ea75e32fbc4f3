//! One queue of the device, on one thread and one ring.
//!
//! A tag is with the driver until its command completes with a request. The request gets a buffer
//! if it needs one, a write's data is copied in, and it goes to the target. The command that
//! commits its result also copies a read's data out, and hands the tag back.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use io_uring::{opcode, types};
use zerocopy::transmute;

use super::abi::operation::{self, DISCARD, FLUSH, READ, WRITE, WRITE_ZEROES};
use super::abi::{Descriptor, Encoding, QueueCommand, SECTOR_BYTES, Verb, outcome};
use super::descriptors::Descriptors;
use crate::Error;
use crate::polled::{Buffer, Completed, Operation, Queue};

/// Marks the token of a no-op, whose other bits count the commits that came before it.
const RECEIPT: u32 = 1 << 31;

/// The driver wants an address even with a read that failed, though it copies nothing then.
const NOWHERE: u64 = 1;

/// How often a pool that has run out is asked again, if nothing else happens.
const RETRY: Duration = Duration::from_millis(100);

/// How long a queue logs no more failures after one.
const QUIET: Duration = Duration::from_secs(5);

/// What a device's threads share.
pub(super) struct Shared {
    pub nsid: u32,
    pub read_only: bool,
    pub queues: u16,
    pub depth: u16,
    pub encoding: Encoding,
    /// A write has been acknowledged that no flush has covered.
    pub dirty: AtomicBool,
    /// There has ever been such a write.
    pub has_written: AtomicBool,
    /// A write has failed, and so may yet land.
    pub in_doubt: AtomicBool,
}

impl Descriptor {
    fn kind(&self) -> u8 {
        self.operation as u8
    }

    fn has(&self, flag: u32) -> bool {
        self.operation & flag != 0
    }

    fn bytes(&self) -> u64 {
        u64::from(self.sectors) * SECTOR_BYTES
    }

    fn changes_blocks(&self) -> bool {
        !matches!(self.kind(), READ | FLUSH)
    }
}

#[derive(Default)]
struct Slot {
    request: Descriptor,
    /// The driver is copying a write's data into this.
    filling: Option<Buffer>,
    /// This flush has cleared [`Shared::dirty`], and must set it again if it fails.
    cleans: bool,
}

pub(super) struct Worker<'a> {
    queue: Queue,
    shared: &'a Shared,
    device: &'a File,
    index: u16,
    descriptors: Descriptors,
    slots: Vec<Slot>,
    /// The tags that wait for a buffer, in order.
    starved: VecDeque<u16>,
    /// The buffers of reads whose commits the driver may not have seen yet, in order.
    spent: VecDeque<Buffer>,
    quiet_until: Instant,
}

impl<'a> Worker<'a> {
    pub fn new(queue: Queue, shared: &'a Shared, device: &'a File, index: u16) -> io::Result<Self> {
        let depth = shared.depth.into();
        Ok(Self {
            descriptors: Descriptors::map(device, index, shared.queues, shared.depth)?,
            queue,
            shared,
            device,
            index,
            slots: (0..depth).map(|_| Slot::default()).collect(),
            starved: VecDeque::with_capacity(depth),
            spent: VecDeque::with_capacity(depth),
            quiet_until: Instant::now(),
        })
    }

    /// Serves until the device is stopped. After an error the driver may still use the buffers,
    /// so the process must end without dropping them.
    pub fn run(&mut self) -> io::Result<()> {
        (0..self.shared.depth).for_each(|tag| self.send(Verb::Fetch, tag, 0, NOWHERE));
        let mut tags = self.shared.depth;
        while tags > 0 {
            self.queue.wait((!self.starved.is_empty()).then_some(RETRY));
            while let Some((token, result)) = self.queue.foreign_completion() {
                match result {
                    _ if token & RECEIPT != 0 => {
                        drop(self.spent.drain(..(token ^ RECEIPT) as usize))
                    }
                    outcome::REQUEST => self.accept(token as u16, true),
                    outcome::NEED_GET_DATA => self.accept(token as u16, false),
                    outcome::ABORT => tags -= 1,
                    error => return Err(io::Error::from_raw_os_error(-error)),
                }
            }
            let earlier = self.spent.len();
            while let Some(completed) = self.queue.completion() {
                self.finish(completed);
            }
            self.ask_for_receipt(self.spent.len() - earlier);
            self.feed();
        }
        Ok(())
    }

    fn send(&mut self, verb: Verb, tag: u16, result: i32, address: u64) {
        let command = QueueCommand { queue: self.index, tag, result, address };
        let (file, code) = (types::Fd(self.device.as_raw_fd()), self.shared.encoding.opcode(verb));
        let entry = opcode::UringCmd16::new(file, code).cmd(transmute!(command)).build();
        // SAFETY: the driver fills a write's buffer before this completes, and `filling` holds it
        // until then. It empties a read's as it takes this in, and `spent` holds that until then.
        unsafe { self.queue.reactor().push_foreign(entry, tag.into()) }
    }

    /// A commit completes only with the tag's next request, which may never come. The ring takes
    /// entries in order, so a no-op behind some commits tells that their buffers are free.
    fn ask_for_receipt(&mut self, commits: usize) {
        if commits > 0 {
            let (entry, token) = (opcode::Nop::new().build(), RECEIPT | commits as u32);
            // SAFETY: a no-op names no memory.
            unsafe { self.queue.reactor().push_foreign(entry, token) }
        }
    }

    /// Takes in a tag's request. A write comes twice: without its data, and then with it.
    fn accept(&mut self, tag: u16, has_data: bool) {
        let (request, slot) = (self.descriptors.get(tag), &mut self.slots[usize::from(tag)]);
        let filled = mem::replace(slot, Slot { request, ..Slot::default() }).filling;
        let (offset, length) = (request.first_sector.wrapping_mul(SECTOR_BYTES), request.bytes());
        let operation = match (request.kind(), filled) {
            (READ, _) => return self.starved.push_back(tag),
            (WRITE, _) if !has_data => return self.starved.push_back(tag),
            (FLUSH, _) => {
                slot.cleans = self.shared.dirty.swap(false, SeqCst);
                Operation::Flush
            }
            _ if self.shared.read_only => return self.commit(tag, -libc::EROFS),
            (WRITE, Some(mut buffer)) => {
                // Short of memory, the driver copies only the front, and brings the rest again.
                buffer.0.truncate(length as usize);
                Operation::Write { offset, buffer, durable: request.has(operation::FUA) }
            }
            (WRITE, None) => return self.commit(tag, -libc::EIO),
            (DISCARD, _) => Operation::Discard { offset, length },
            (WRITE_ZEROES, _) => Operation::WriteZeroes {
                offset,
                length,
                deallocate: !request.has(operation::NO_UNMAP),
            },
            _ => return self.commit(tag, -libc::EOPNOTSUPP),
        };
        self.queue.submit(self.shared.nsid, operation, tag.into());
    }

    /// Gives buffers to the requests that wait, for as long as the pool has any.
    fn feed(&mut self) {
        while let Some(&tag) = self.starved.front() {
            let request = self.slots[usize::from(tag)].request;
            match (self.queue.buffer(request.bytes() as usize), request.kind()) {
                (Some(buffer), READ) => {
                    let offset = request.first_sector * SECTOR_BYTES;
                    self.queue.submit(
                        self.shared.nsid,
                        Operation::Read { offset, buffer },
                        tag.into(),
                    );
                }
                (Some(mut buffer), _) => {
                    let address = buffer.as_mut_ptr() as u64;
                    self.slots[usize::from(tag)].filling = Some(buffer);
                    self.send(Verb::GetData, tag, 0, address);
                }
                (None, _) => return,
            }
            self.starved.pop_front();
        }
    }

    fn finish(&mut self, Completed { token, result, buffer }: Completed) {
        let (tag, slot) = (token as u16, &mut self.slots[token as usize]);
        let request = slot.request;
        match result {
            // A reservation refuses a flush as it does a write, which must not fail a mere reader.
            Err(Error::ReservationConflict)
                if request.kind() == FLUSH && !self.shared.has_written.load(SeqCst) => {}
            Err(error) => return self.fail(tag, error),
            Ok(_) => {}
        }
        match (request.kind(), buffer) {
            (READ, Some(buffer)) => {
                self.send(Verb::CommitAndFetch, tag, buffer.len() as i32, buffer.as_ptr() as u64);
                self.spent.push_back(buffer);
            }
            (DISCARD | WRITE_ZEROES, _) if request.has(operation::FUA) => {
                self.shared.has_written.store(true, SeqCst);
                slot.request.operation = FLUSH.into();
                self.queue.submit(self.shared.nsid, Operation::Flush, token);
            }
            (_, buffer) => {
                let is_volatile = request.changes_blocks() && !request.has(operation::FUA);
                // Read first, so that the cores don't take the flag from each other on every write.
                if is_volatile && !self.shared.dirty.load(SeqCst) {
                    self.shared.has_written.store(true, SeqCst);
                    self.shared.dirty.store(true, SeqCst);
                }
                self.commit(tag, buffer.map_or(0, |buffer| buffer.len() as i32));
            }
        }
    }

    fn fail(&mut self, tag: u16, error: Error) {
        let Slot { request, cleans, .. } = self.slots[usize::from(tag)];
        self.shared.dirty.fetch_or(cleans, SeqCst);
        self.shared.in_doubt.fetch_or(request.changes_blocks(), SeqCst);
        if !matches!(error, Error::Closed) && Instant::now() >= self.quiet_until {
            self.quiet_until = Instant::now() + QUIET;
            match request.kind() {
                FLUSH => tracing::warn!("a flush failed: {error}"),
                _ => tracing::warn!("I/O at sector {} failed: {error}", request.first_sector),
            }
        }
        let is_fenced_off = error.is_fenced_off();
        let errno = match (io::Error::from(error).kind(), request.kind()) {
            // What the kernel's own NVMe driver gives.
            _ if is_fenced_off => libc::EBADE,
            (ErrorKind::StorageFull, _) => libc::ENOSPC,
            (ErrorKind::Unsupported, DISCARD | WRITE_ZEROES) => libc::EOPNOTSUPP,
            _ => libc::EIO,
        };
        self.commit(tag, -errno);
    }

    /// Ends a request that has no data for the driver.
    fn commit(&mut self, tag: u16, result: i32) {
        self.send(Verb::CommitAndFetch, tag, result, NOWHERE);
    }
}
