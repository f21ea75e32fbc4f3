//! One queue of the device, on one thread and one ring.
//!
//! A tag is with the driver until its command completes with a request. The request gets a buffer
//! if it needs one, a write's data is copied in, and it goes to the target. The command that
//! commits its result also copies a read's data out, and hands the tag back.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{iter, process};

use anyhow::{Context, Result};
use farblock_core::polled::{Buffer, Completed, Operation, Queue, Subsystem};
use farblock_core::{Error, frontend};
use farblock_fabric::CHUNK_BYTES;

use crate::abi::operation::{self, DISCARD, FLUSH, READ, WRITE, WRITE_ZEROES};
use crate::abi::{Descriptor, DeviceInfo, Encoding, SECTOR_BYTES};
use crate::driver::{Driver, TagEvent};

/// How often to retry an exhausted buffer pool, if nothing else happens.
const BUFFER_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// A queue logs at most one failure in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// What a device's workers share.
pub struct Shared {
    pub nsid: u32,
    pub read_only: bool,
    pub info: DeviceInfo,
    pub encoding: Encoding,
    /// Whether any write that needs a flush has ever been acknowledged.
    pub has_written: AtomicBool,
}

/// Starts the thread of queue `index`, and returns once it has its polled queue and buffers. It
/// serves once it is sent the character device, and calls `stopped` when the device is stopped.
pub fn spawn(
    subsystem: &Subsystem,
    shared: &Arc<Shared>,
    index: u16,
    stopped: impl FnOnce() + Send + 'static,
) -> Result<(JoinHandle<()>, Sender<Arc<File>>)> {
    let (ready, is_ready) = mpsc::channel();
    let (starter, start) = mpsc::channel::<Arc<File>>();
    let (subsystem, shared) = (subsystem.clone(), shared.clone());
    let thread = thread::Builder::new().name("farblock-ublk".into()).spawn(move || {
        let queue = frontend::confirming_queue(&subsystem).map(with_resident_pool);
        _ = ready.send(queue.as_ref().map(drop).map_err(Clone::clone));
        if let (Ok(queue), Ok(device)) = (queue, start.recv()) {
            let mut worker = or_exit(|| Worker::new(queue, &shared, &device, index));
            or_exit(|| worker.run());
            stopped();
        }
    });
    let thread = thread.context("cannot start a thread. Use fewer queues")?;
    is_ready.recv()??;
    Ok((thread, starter))
}

/// Faults in the whole pool now, since there may be no free memory when writeback needs it.
fn with_resident_pool(mut queue: Queue) -> Queue {
    let mut chunks = Vec::from_iter(iter::from_fn(|| queue.buffer(CHUNK_BYTES)));
    chunks.iter_mut().for_each(|chunk| chunk.fill(0));
    queue
}

/// Exits if `step` fails. A device cannot work without one of its queues, but it can be recovered.
fn or_exit<T>(step: impl FnOnce() -> io::Result<T>) -> T {
    let outcome = panic::catch_unwind(AssertUnwindSafe(step));
    outcome.unwrap_or_else(|_| Err(io::Error::other("a bug"))).unwrap_or_else(|error| {
        tracing::error!("a queue has failed: {error}. Run `farblock connect` again");
        process::exit(1)
    })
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

struct Worker<'a> {
    driver: Driver<'a>,
    shared: &'a Shared,
    /// By tag.
    requests: Vec<Descriptor>,
    /// The tags that wait for a buffer, in order.
    awaiting_buffer: VecDeque<u16>,
    next_log_at: Instant,
}

impl<'a> Worker<'a> {
    fn new(queue: Queue, shared: &'a Shared, device: &'a File, index: u16) -> io::Result<Self> {
        let depth = shared.info.depth.into();
        Ok(Self {
            driver: Driver::new(queue, device, shared.encoding, &shared.info, index)?,
            shared,
            requests: vec![Descriptor::default(); depth],
            awaiting_buffer: VecDeque::with_capacity(depth),
            next_log_at: Instant::now(),
        })
    }

    /// Serves until the device is stopped.
    fn run(&mut self) -> io::Result<()> {
        let mut tags = self.shared.info.depth;
        (0..tags).for_each(|tag| self.driver.fetch(tag));
        while tags > 0 {
            let timeout = (!self.awaiting_buffer.is_empty()).then_some(BUFFER_RETRY_INTERVAL);
            self.driver.queue.wait(timeout);
            while let Some(event) = self.driver.next_event()? {
                match event {
                    TagEvent::Request(tag, request, data) => self.accept(tag, request, true, data),
                    TagEvent::NeedsData(tag, request) => self.accept(tag, request, false, None),
                    TagEvent::Aborted => tags -= 1,
                }
            }
            while let Some(completed) = self.driver.queue.completion() {
                self.finish(completed);
            }
            self.driver.submit_barrier();
            self.assign_buffers();
        }
        Ok(())
    }

    /// Starts on a tag's request. A write arrives twice: without its data, and then with it.
    fn accept(&mut self, tag: u16, request: Descriptor, has_data: bool, filled: Option<Buffer>) {
        self.requests[usize::from(tag)] = request;
        let (offset, length) = (request.first_sector.wrapping_mul(SECTOR_BYTES), request.bytes());
        let deallocate = !request.has(operation::NO_UNMAP);
        let operation = match (request.kind(), filled) {
            (READ, _) => return self.awaiting_buffer.push_back(tag),
            (WRITE, _) if !has_data => return self.awaiting_buffer.push_back(tag),
            (FLUSH, _) => Operation::Flush,
            _ if self.shared.read_only => return self.driver.commit(tag, -libc::EROFS),
            (WRITE, Some(mut buffer)) => {
                // When memory is short, the driver copies only the front, and resubmits the rest.
                frontend::truncate(&mut buffer, length as usize);
                Operation::Write { offset, buffer, durable: request.has(operation::FUA) }
            }
            (WRITE, None) => return self.driver.commit(tag, -libc::EIO),
            (DISCARD, _) => Operation::Discard { offset, length },
            (WRITE_ZEROES, _) => Operation::WriteZeroes { offset, length, deallocate },
            _ => return self.driver.commit(tag, -libc::EOPNOTSUPP),
        };
        self.driver.queue.submit(self.shared.nsid, operation, tag.into());
    }

    /// Gives buffers to the requests that wait, for as long as the pool has any.
    fn assign_buffers(&mut self) {
        while let Some(&tag) = self.awaiting_buffer.front() {
            let request = self.requests[usize::from(tag)];
            match (
                frontend::buffer(&mut self.driver.queue, request.bytes() as usize),
                request.kind(),
            ) {
                (Some(buffer), READ) => {
                    let offset = request.first_sector * SECTOR_BYTES;
                    let read = Operation::Read { offset, buffer };
                    self.driver.queue.submit(self.shared.nsid, read, tag.into());
                }
                (Some(buffer), _) => self.driver.get_data(tag, buffer),
                (None, _) => return,
            }
            self.awaiting_buffer.pop_front();
        }
    }

    fn finish(&mut self, Completed { token, result, buffer, .. }: Completed) {
        let (tag, request) = (token as u16, self.requests[token as usize]);
        match result {
            // A reservation refuses a flush as it does a write. That must not fail a mere reader.
            Err(Error::ReservationConflict)
                if request.kind() == FLUSH && !self.shared.has_written.load(SeqCst) => {}
            Err(error) => return self.fail(tag, error),
            Ok(_) => {}
        }
        match (request.kind(), buffer) {
            (READ, Some(buffer)) => self.driver.commit_read(tag, buffer),
            (DISCARD | WRITE_ZEROES, _) if request.has(operation::FUA) => {
                self.shared.has_written.store(true, SeqCst);
                self.requests[token as usize].operation = FLUSH.into();
                self.driver.queue.submit(self.shared.nsid, Operation::Flush, token);
            }
            (_, buffer) => {
                let is_volatile = request.changes_blocks() && !request.has(operation::FUA);
                // Load first, so that the cores do not contend for the cache line on every write.
                if is_volatile && !self.shared.has_written.load(SeqCst) {
                    self.shared.has_written.store(true, SeqCst);
                }
                self.driver.commit(tag, buffer.map_or(0, |buffer| buffer.len() as i32));
            }
        }
    }

    fn fail(&mut self, tag: u16, error: Error) {
        let request = self.requests[usize::from(tag)];
        if !matches!(error, Error::Closed) && Instant::now() >= self.next_log_at {
            self.next_log_at = Instant::now() + LOG_INTERVAL;
            match request.kind() {
                FLUSH => tracing::warn!("a flush failed: {error}"),
                _ => tracing::warn!("I/O at sector {} failed: {error}", request.first_sector),
            }
        }
        let is_fenced_off = frontend::is_fenced_off(&error);
        let errno = match (io::Error::from(error).kind(), request.kind()) {
            // As the kernel's own NVMe driver reports a reservation conflict.
            _ if is_fenced_off => libc::EBADE,
            (ErrorKind::StorageFull, _) => libc::ENOSPC,
            (ErrorKind::Unsupported, DISCARD | WRITE_ZEROES) => libc::EOPNOTSUPP,
            _ => libc::EIO,
        };
        self.driver.commit(tag, -errno);
    }
}
