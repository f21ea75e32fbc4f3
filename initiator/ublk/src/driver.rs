//! One queue's interface to the ublk driver: its descriptor table, its commands, and the buffers
//! that the driver is using.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::AsRawFd;

use farblock_core::frontend;
use farblock_core::polled::{Buffer, Queue};
use io_uring::{opcode, types};
use memmap2::{MmapOptions, MmapRaw};
use rustix::param::page_size;
use zerocopy::transmute;

use crate::abi::{
    Command, Descriptor, DeviceInfo, Encoding, MAX_DEPTH, QueueCommand, SECTOR_BYTES, outcome,
};

/// Set in the token of a barrier, whose other bits count the commits that came before it.
const BARRIER: u32 = 1 << 31;

/// The driver wants an address even when it copies nothing. Nothing can be mapped at this one.
const NO_BUFFER: u64 = 1;

/// The size of the largest descriptor table, before any rounding.
const MAX_TABLE_BYTES: usize = MAX_DEPTH * size_of::<Descriptor>();

/// What the driver has returned a tag with.
pub enum TagEvent {
    /// A request, with its data if that was asked for.
    Request(u16, Descriptor, Option<Buffer>),
    /// A write whose data must be asked for.
    NeedsData(u16, Descriptor),
    /// The device has been stopped.
    Aborted,
}

/// The device must have the feature NEED_GET_DATA, with which the driver writes only to a buffer
/// that it has just been given.
pub struct Driver<'a> {
    /// Its ring carries the driver's commands.
    pub queue: Queue,
    device: &'a File,
    index: u16,
    encoding: Encoding,
    /// By tag: its [`Descriptor`], which the driver writes.
    descriptors: MmapRaw,
    /// By tag: the buffer that the driver is copying a write's data into.
    filling: Vec<Option<Buffer>>,
    /// The buffers of committed reads that the driver may not have copied yet, oldest first.
    committed: VecDeque<Buffer>,
    /// How many of those have no barrier behind them yet.
    since_barrier: u32,
}

impl<'a> Driver<'a> {
    pub fn new(
        queue: Queue,
        device: &'a File,
        encoding: Encoding,
        info: &DeviceInfo,
        index: u16,
    ) -> io::Result<Self> {
        let depth = usize::from(info.depth);
        let bytes = (depth * size_of::<Descriptor>()).next_multiple_of(page_size());
        let map_at = |offset: usize| {
            MmapOptions::new().offset(offset as u64).len(bytes).populate().map_raw_read_only(device)
        };
        Ok(Self {
            queue,
            device,
            index,
            encoding,
            descriptors: map_queue(index.into(), info.queues.into(), page_size(), map_at)?,
            filling: (0..depth).map(|_| None).collect(),
            committed: VecDeque::with_capacity(depth),
            since_barrier: 0,
        })
    }

    /// Hands a tag to the driver for the first time.
    pub fn fetch(&mut self, tag: u16) {
        // SAFETY: it names no memory.
        unsafe { self.send(Command::Fetch, tag, 0, NO_BUFFER) }
    }

    /// Asks for the data of a tag's write.
    pub fn get_data(&mut self, tag: u16, mut buffer: Buffer) {
        let bytes = u64::from(self.descriptor(tag).sectors) * SECTOR_BYTES;
        let (address, filling) = (buffer.as_mut_ptr() as u64, &mut self.filling[usize::from(tag)]);
        assert!(filling.is_none() && bytes <= buffer.len() as u64);
        *filling = Some(buffer);
        // SAFETY: the data fits, and `filling` keeps the buffer until this has completed.
        unsafe { self.send(Command::GetData, tag, 0, address) }
    }

    /// Ends a request that has no data for the driver.
    pub fn commit(&mut self, tag: u16, result: i32) {
        // SAFETY: it names no memory.
        unsafe { self.send(Command::CommitAndFetch, tag, result, NO_BUFFER) }
    }

    /// Ends a read that has succeeded.
    pub fn commit_read(&mut self, tag: u16, data: Buffer) {
        let (bytes, address) = (data.len() as i32, data.as_ptr() as u64);
        self.committed.push_back(data);
        self.since_barrier += 1;
        // SAFETY: the driver reads `bytes` while it takes in this command, and `committed` keeps
        // the buffer until a barrier shows that it has.
        unsafe { self.send(Command::CommitAndFetch, tag, bytes, address) }
    }

    /// Submits a no-op behind the latest commits. A commit completes only with its tag's next
    /// request, which may never come. But the ring takes entries in order, so the no-op's
    /// completion shows that their buffers are free.
    pub fn submit_barrier(&mut self) {
        if self.since_barrier > 0 {
            let token = BARRIER | mem::take(&mut self.since_barrier);
            let ring = frontend::reactor(&mut self.queue).ring();
            // SAFETY: a no-op names no memory.
            unsafe { ring.push_foreign(opcode::Nop::new().build(), token.into()) }
        }
    }

    /// The next tag that the driver has returned.
    pub fn next_event(&mut self) -> io::Result<Option<TagEvent>> {
        while let Some((token, result)) = frontend::foreign_completion(&mut self.queue) {
            if token & BARRIER != 0 {
                self.committed.drain(..(token ^ BARRIER) as usize);
                continue;
            }
            let (tag, slot) = (token as u16, token as usize);
            return Ok(Some(match result {
                outcome::REQUEST => {
                    TagEvent::Request(tag, self.descriptor(tag), self.filling[slot].take())
                }
                outcome::NEED_GET_DATA => TagEvent::NeedsData(tag, self.descriptor(tag)),
                outcome::ABORT => {
                    self.filling[slot] = None;
                    TagEvent::Aborted
                }
                error => return Err(io::Error::from_raw_os_error(-error)),
            }));
        }
        Ok(None)
    }

    /// The request of a tag whose command has completed. The driver wrote it before that
    /// completion, which the ring reads with acquire ordering, so this needs no fence.
    fn descriptor(&self, tag: u16) -> Descriptor {
        assert!(usize::from(tag) < self.filling.len());
        // SAFETY: the mapping is aligned and has a descriptor for each tag. Any bytes make one.
        unsafe { self.descriptors.as_ptr().cast::<Descriptor>().add(tag.into()).read_volatile() }
    }

    /// # Safety
    /// The memory at `address` must be the driver's for as long as `command` uses it.
    unsafe fn send(&mut self, command: Command, tag: u16, result: i32, address: u64) {
        let payload = QueueCommand { queue: self.index, tag, result, address };
        let (file, code) = (types::Fd(self.device.as_raw_fd()), self.encoding.opcode(command));
        let entry = opcode::UringCmd16::new(file, code).cmd(transmute!(payload)).build();
        // SAFETY: the caller vouches for the memory.
        unsafe { frontend::reactor(&mut self.queue).ring().push_foreign(entry, tag.into()) }
    }
}

impl Drop for Driver<'_> {
    /// Leaks the buffers that the driver has not given back, since it may still use them.
    fn drop(&mut self) {
        self.filling.drain(..).flatten().chain(self.committed.drain(..)).for_each(mem::forget);
    }
}

/// Maps a queue's table, whichever stride the driver divides the offset by. Linux 6.13 and the
/// stable kernels of its time began to round the stride up to whole pages, which changes it for 64
/// KiB pages. Wherever that matters, an older driver rejects the last queue's new offset.
fn map_queue<T>(
    queue: usize,
    queues: usize,
    page_bytes: usize,
    map_at: impl Fn(usize) -> io::Result<T>,
) -> io::Result<T> {
    let stride = MAX_TABLE_BYTES.next_multiple_of(page_bytes);
    match map_at((queues - 1) * stride) {
        Ok(_) => map_at(queue * stride),
        Err(error) if error.kind() == ErrorKind::InvalidInput => {
            map_at((queue * MAX_TABLE_BYTES).next_multiple_of(page_bytes))
        }
        Err(error) => Err(error),
    }
}

#[test]
fn each_queue_gets_its_own_table_from_either_driver_with_any_pages() {
    let drivers = [(4 << 10, 98_304), (16 << 10, 98_304), (64 << 10, 98_304), (64 << 10, 131_072)];
    for (page_bytes, stride) in drivers {
        for queues in 1..=200 {
            let driver = |offset: usize| match offset / stride {
                queue if queue < queues && offset.is_multiple_of(page_bytes) => Ok(queue),
                _ => Err(io::Error::from_raw_os_error(libc::EINVAL)),
            };
            for queue in 0..queues {
                let mapped = map_queue(queue, queues, page_bytes, driver).ok();
                assert_eq!(mapped, Some(queue), "{queues} queues, {page_bytes}, {stride}");
            }
        }
    }
}
