//! The C functions, as rdma-core's manual pages describe them. Only those that Farblock and SPDK
//! call are here.
//!
//! # Safety
//! Each function requires what its manual page does: above all, that its pointers are valid.

#![expect(clippy::missing_safety_doc, reason = "the manual pages document them")]

mod cm;
mod device;
mod hooks;
mod objects;
pub(crate) mod operations;
mod unused;

use std::ffi::c_int;
use std::ptr;

use rustix::io;

pub use self::cm::*;
pub use self::device::*;
pub use self::hooks::*;
pub use self::objects::*;

/// The result of a call that returns 0, or -1 with `errno` set.
fn status(outcome: io::Result<()>) -> c_int {
    let Err(error) = outcome else { return 0 };
    // SAFETY: each thread has its own `errno`.
    unsafe { *libc::__errno_location() = error.raw_os_error() };
    -1
}

/// The result of a call that returns an object, or null with `errno` set.
fn created<T>(outcome: io::Result<*mut T>) -> *mut T {
    status(outcome.map(drop));
    outcome.unwrap_or(ptr::null_mut())
}
