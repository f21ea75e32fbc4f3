//! The driver's table of one queue's requests, mapped into this process.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;

use super::abi::{Descriptor, MAX_DEPTH};

/// The bytes of the largest table, before any rounding.
const MOST_BYTES: usize = MAX_DEPTH * size_of::<Descriptor>();

pub(super) struct Descriptors {
    start: NonNull<Descriptor>,
    depth: u16,
}

impl Descriptors {
    /// Maps the table of `queue`, which is one of `queues`.
    pub fn map(device: &File, queue: u16, queues: u16, depth: u16) -> io::Result<Self> {
        let map_at = |offset: usize| {
            let (bytes, flags) = (Self::bytes(depth), MapFlags::SHARED | MapFlags::POPULATE);
            // SAFETY: the kernel picks the address, so nothing is replaced.
            let start = unsafe {
                mm::mmap(ptr::null_mut(), bytes, ProtFlags::READ, flags, device, offset as u64)?
            };
            Ok(Self { start: NonNull::new(start.cast()).ok_or(ErrorKind::OutOfMemory)?, depth })
        };
        map_queue(queue.into(), queues.into(), page_size(), map_at)
    }

    fn bytes(depth: u16) -> usize {
        (usize::from(depth) * size_of::<Descriptor>()).next_multiple_of(page_size())
    }

    /// The request of a tag whose command has completed. The driver wrote it before that
    /// completion, which the ring reads with acquire ordering, so this needs no fence.
    pub fn get(&self, tag: u16) -> Descriptor {
        assert!(tag < self.depth);
        // SAFETY: it lies within the mapping, and any bytes make a descriptor.
        unsafe { self.start.add(tag.into()).read_volatile() }
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and no reference into it exists.
        _ = unsafe { mm::munmap(self.start.as_ptr().cast(), Self::bytes(self.depth)) };
    }
}

/// The driver divides the offset by a stride to find the queue. Linux 6.13 and the stable kernels
/// of its time began to round that stride up to whole pages, which changes it if they have 64 KiB.
/// Wherever that matters, the older driver finds the last queue's new offset out of range.
fn map_queue<T>(
    queue: usize,
    queues: usize,
    page_bytes: usize,
    map_at: impl Fn(usize) -> io::Result<T>,
) -> io::Result<T> {
    let stride = MOST_BYTES.next_multiple_of(page_bytes);
    match map_at((queues - 1) * stride) {
        Ok(_) => map_at(queue * stride),
        Err(error) if error.kind() == ErrorKind::InvalidInput => {
            map_at((queue * MOST_BYTES).next_multiple_of(page_bytes))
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
