//! Error codes and their messages.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use farblock_core::Error;
use farblock_core::bindings::{Code, has_panicked, thread_panicked};
use farblock_core::polled::Subsystem;

pub(crate) struct Failure {
    pub code: Code,
    pub message: CString,
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn new(code: Code, message: impl ToString) -> Self {
        let message = CString::new(message.to_string().replace('\0', "")).unwrap_or_default();
        Self { code, message }
    }

    #[cold]
    pub fn invalid(message: impl ToString) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// For an error on this connection.
    #[cold]
    pub fn on(subsystem: &Subsystem, error: &Error) -> Self {
        Self::new(Code::of(error, has_panicked(subsystem)), error)
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs the body of a call, and gives what the call returns.
#[inline(always)]
pub(crate) fn call_counting(body: impl FnOnce() -> Result<c_int>) -> c_int {
    let panicked = |_| Err(Failure::new(Code::Panicked, thread_panicked()));
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked).unwrap_or_else(report)
}

/// The same for a call that returns 0 on success.
#[inline(always)]
pub(crate) fn call(body: impl FnOnce() -> Result<()>) -> c_int {
    call_counting(|| body().map(|()| 0))
}

#[cold]
fn report(Failure { code, message }: Failure) -> c_int {
    // A thread that is ending has no message any more.
    _ = MESSAGE.try_with(|own| own.replace(message));
    code as c_int
}

/// The cause of the calling thread's last failed call, and its remedy. It is valid until the next.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_error_message() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// A few constant words for an error code.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_strerror(code: c_int) -> *const c_char {
    let words = match Code::from_repr(code) {
        None if code >= 0 => c"success",
        None => c"unknown error",
        Some(Code::InvalidArgument) => c"invalid argument",
        Some(Code::NotFound) => c"no such subsystem or namespace",
        Some(Code::Unreachable) => c"the target is unreachable",
        Some(Code::AccessDenied) => c"this host is not let in",
        Some(Code::OutOfRange) => c"past the end of the namespace",
        Some(Code::Unaligned) => c"not whole blocks",
        Some(Code::ReadOnly) => c"the namespace is read-only",
        Some(Code::Unsupported) => c"not supported",
        Some(Code::QueueFull) => c"the queue is full",
        Some(Code::Target) => c"the target failed the command",
        Some(Code::NoSpace) => c"the target is out of space",
        Some(Code::ReservationConflict) => c"reservation conflict",
        Some(Code::Miscompare) => c"the blocks held other data",
        Some(Code::OutcomeUnknown) => c"the outcome is unknown",
        Some(Code::WritesLost) => c"acknowledged writes may be lost",
        Some(Code::Deadline) => c"no path worked in time",
        Some(Code::Closed) => c"the connection is closed",
        Some(Code::Forked) => c"the handle is the parent process's",
        Some(Code::System) => c"a failure on this machine",
        Some(Code::Panicked) => c"a bug has closed the connection",
    };
    words.as_ptr()
}

/// The errno that comes closest to an error code, or 0 for a success.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_errno(code: c_int) -> c_int {
    Code::from_repr(code).map_or(if code >= 0 { 0 } else { libc::EIO }, Code::errno)
}
