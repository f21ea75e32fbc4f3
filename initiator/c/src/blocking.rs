//! The calls that block. They take any byte range, and order overlapping writes.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Acquire;

use farblock_core::bindings::{self, Loan, Request, Transfer};
use farblock_core::{Error, blocking};
use libc::iovec;

use crate::arguments::{has_flag, lend, required, vector, vectors};
use crate::disk::Disk;
use crate::error::{Result, call};
use crate::{FARBLOCK_DURABLE, FARBLOCK_NO_DEALLOCATE};

impl Disk {
    fn transfer(&self, request: Request) -> Result<()> {
        self.run(|| Transfer::new(&self.namespace()?, vec![request]).wait())
    }

    fn call(
        &self,
        call: impl FnOnce(blocking::Namespace) -> std::result::Result<(), Error>,
    ) -> Result<()> {
        self.run(|| call(self.namespace()?.into()))
    }

    /// # Safety
    /// As for [`lend`].
    unsafe fn loan(&self, vectors: &[iovec], is_filled: bool) -> Result<Loan> {
        let has_dma_buf = self.shared.has_dma_buf.load(Acquire);
        let mut regions =
            self.run(|| Ok(has_dma_buf.then(|| bindings::regions(&self.shared.subsystem))))?;
        // SAFETY: the caller vouches for them.
        vectors.iter().map(|it| unsafe { lend(it, is_filled, regions.as_mut()) }).collect()
    }
}

/// Fills all of `buffer`. Once a blocking call has returned, nothing touches its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_read(
    disk: Option<&Disk>,
    offset: u64,
    buffer: *mut c_void,
    bytes: usize,
) -> c_int {
    // SAFETY: the caller vouches for the buffer.
    unsafe { farblock_readv(disk, offset, &vector(buffer, bytes), 1) }
}

/// Fills up to 1024 buffers of any sizes, one after the other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_readv(
    disk: Option<&Disk>,
    offset: u64,
    iov: *const iovec,
    count: c_int,
) -> c_int {
    call(|| {
        let disk = required(disk, "disk")?;
        // SAFETY: the caller's memory is valid until this returns.
        disk.transfer(Request::read_into(offset, unsafe { disk.loan(vectors(iov, count)?, true) }?))
    })
}

/// Writes all of `buffer`. `flags` is 0 or FARBLOCK_DURABLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_write(
    disk: Option<&Disk>,
    offset: u64,
    buffer: *const c_void,
    bytes: usize,
    flags: u32,
) -> c_int {
    // SAFETY: the caller vouches for the buffer.
    unsafe { farblock_writev(disk, offset, &vector(buffer, bytes), 1, flags) }
}

/// Writes up to 1024 buffers of any sizes, one after the other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_writev(
    disk: Option<&Disk>,
    offset: u64,
    iov: *const iovec,
    count: c_int,
    flags: u32,
) -> c_int {
    call(|| {
        let (disk, durable) = (required(disk, "disk")?, has_flag(flags, FARBLOCK_DURABLE)?);
        // SAFETY: the caller's memory is valid until this returns.
        let memory = unsafe { disk.loan(vectors(iov, count)?, false) }?;
        disk.transfer(Request::write(offset, memory, durable))
    })
}

/// Puts every write that has ended on stable media, those of the disk's queues too.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_flush(disk: Option<&Disk>) -> c_int {
    call(|| required(disk, "disk")?.transfer(Request::flush()))
}

/// Tells the target that the whole blocks within a range are unused. They may then hold anything.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_discard(disk: Option<&Disk>, offset: u64, bytes: u64) -> c_int {
    call(|| required(disk, "disk")?.call(|namespace| namespace.discard(offset, bytes)))
}

/// Makes a range read as zeroes. `flags` is 0 or FARBLOCK_NO_DEALLOCATE.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_write_zeroes(
    disk: Option<&Disk>,
    offset: u64,
    bytes: u64,
    flags: u32,
) -> c_int {
    call(|| {
        let deallocate = !has_flag(flags, FARBLOCK_NO_DEALLOCATE)?;
        required(disk, "disk")?.transfer(Request::write_zeroes(offset, bytes, deallocate))
    })
}

/// Writes `data` only if the blocks hold `expected`, with no other host's write in between. Both are
/// whole blocks of ordinary memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_compare_and_write(
    disk: Option<&Disk>,
    offset: u64,
    expected: *const c_void,
    data: *const c_void,
    bytes: usize,
) -> c_int {
    call(|| {
        // SAFETY: the caller's memory is valid until this returns.
        let [expected, data] = [expected, data].map(|start| unsafe {
            lend(&vector(start, bytes), false, None).map(|memory| memory.pointer().as_ref())
        });
        let (disk, expected, data) = (required(disk, "disk")?, expected?, data?);
        disk.call(|namespace| namespace.compare_and_write(offset, expected, data))
    })
}
