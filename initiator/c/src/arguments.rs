//! Checking what a C caller has passed.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::slice;

use farblock_core::bindings::{RegionCache, UserSlice};
use farblock_core::polled::Queue;
use libc::iovec;

use crate::error::{Failure, Result};

#[inline]
pub fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Failure::invalid(format!("{name} is NULL")))
}

/// Whether `flags` has the one flag that the call takes.
#[inline]
pub fn has_flag(flags: u32, only: u32) -> Result<bool> {
    match flags & !only {
        0 => Ok(flags != 0),
        unknown => Err(Failure::invalid(format!("this call does not take the flags {unknown:#x}"))),
    }
}

/// # Safety
/// It must be null or a C string.
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    let pointer = required(NonNull::new(pointer.cast_mut()), name)?;
    // SAFETY: the caller vouches for it.
    let text = unsafe { CStr::from_ptr(pointer.as_ptr()) }.to_str();
    text.map_err(|_| Failure::invalid(format!("{name} is not UTF-8")))
}

#[inline]
pub fn vector(start: *const c_void, bytes: usize) -> iovec {
    iovec { iov_base: start.cast_mut(), iov_len: bytes }
}

/// # Safety
/// Unless it is null, it must point to `count` vectors.
#[inline]
pub unsafe fn vectors<'a>(first: *const iovec, count: c_int) -> Result<&'a [iovec]> {
    match usize::try_from(count) {
        Ok(0) => Ok(&[]),
        Ok(count @ ..=Queue::MAX_PIECES) => {
            let first = required(NonNull::new(first.cast_mut()), "the list of vectors")?;
            // SAFETY: the caller vouches for it.
            Ok(unsafe { slice::from_raw_parts(first.as_ptr(), count) })
        }
        _ => Err(Failure::invalid(format!("give from 0 to {} vectors", Queue::MAX_PIECES))),
    }
}

/// The memory that a vector names. `regions` is given if it may be a dma-buf's.
///
/// # Safety
/// It must stay valid, and if it `is_filled` writable, until its request has ended.
#[inline]
pub unsafe fn lend(
    &iovec { iov_base, iov_len }: &iovec,
    is_filled: bool,
    regions: Option<&mut RegionCache>,
) -> Result<UserSlice> {
    let start =
        if iov_len == 0 { Some(NonNull::dangling()) } else { NonNull::new(iov_base.cast()) };
    let memory = NonNull::slice_from_raw_parts(required(start, "the buffer")?, iov_len);
    if iov_len > isize::MAX as usize || iov_base.addr().checked_add(iov_len).is_none() {
        return Err(Failure::invalid(format!("no buffer has {iov_len} bytes")));
    }
    let region = regions.and_then(|regions| regions.find(iov_base.addr()));
    // SAFETY: the caller vouches for it.
    Ok(unsafe {
        match region {
            Some(region) if region.memory.is_dma_buf() => UserSlice::dma_buf(memory),
            _ if is_filled => UserSlice::writable(memory),
            _ => UserSlice::read_only(memory),
        }
    })
}
