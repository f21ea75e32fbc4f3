//! The kinds of error that the bindings tell apart.

use rustix::io::Errno;

use crate::types::{Error, Status, is_fenced_off};

/// Why a call has failed. The numbers never change, and later versions may add more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::IntoStaticStr)]
#[repr(i32)]
pub enum Code {
    /// An argument or an option is wrong.
    InvalidArgument = -1,
    /// The subsystem or the namespace does not exist.
    NotFound = -2,
    /// No connection could be made.
    Unreachable = -3,
    /// The target does not let this host in.
    AccessDenied = -4,
    /// The range passes the end of the namespace.
    OutOfRange = -5,
    /// The request must be whole blocks.
    Unaligned = -6,
    /// The namespace is read-only.
    ReadOnly = -7,
    /// The target, the transport or the card cannot do that.
    Unsupported = -8,
    /// The queue holds as many requests as it can.
    QueueFull = -9,
    /// The target failed the command, or broke the protocol.
    Target = -10,
    /// The target is out of space.
    NoSpace = -11,
    /// Another host's reservation forbids it.
    ReservationConflict = -12,
    /// The blocks held other data, so nothing was written.
    Miscompare = -13,
    /// The command may or may not have been carried out.
    OutcomeUnknown = -14,
    /// Writes that were acknowledged may be lost.
    WritesLost = -15,
    /// No path worked before the deadline.
    Deadline = -16,
    /// The connection has been closed.
    Closed = -17,
    /// The handle belongs to the process that forked this one.
    Forked = -18,
    /// Something failed on this machine.
    System = -19,
    /// A bug in Farblock has closed the connection.
    Panicked = -20,
}

impl Code {
    /// The code of an error on a connection that has, or has not, met a panic.
    pub fn of(error: &Error, has_panicked: bool) -> Self {
        match error {
            Error::System(_) | Error::Closed if has_panicked => Self::Panicked,
            _ if is_fenced_off(error) => Self::ReservationConflict,
            Error::Location(_) | Error::Ambiguous { .. } | Error::Key(_) => Self::InvalidArgument,
            Error::NothingFound { .. } | Error::UnknownSubsystem { .. } => Self::NotFound,
            Error::NoSuchNamespace { .. } => Self::NotFound,
            Error::Unreachable { .. } => Self::Unreachable,
            Error::HostNotAllowed { .. } | Error::Authentication { .. } => Self::AccessDenied,
            Error::OutOfRange { .. } => Self::OutOfRange,
            Error::Unaligned { .. } => Self::Unaligned,
            Error::ReadOnly => Self::ReadOnly,
            Error::Unsupported(_) => Self::Unsupported,
            Error::QueueFull => Self::QueueFull,
            Error::Status(status) if status.kind() == Status::CAPACITY_EXCEEDED => Self::NoSpace,
            Error::Status(status) if status.kind() == Status::WRITE_PROTECTED => Self::ReadOnly,
            Error::Status(_) | Error::Protocol(_) => Self::Target,
            Error::ReservationConflict | Error::ClaimLost(_) => Self::ReservationConflict,
            Error::Miscompare => Self::Miscompare,
            Error::OutcomeUnknown => Self::OutcomeUnknown,
            Error::WritesLost => Self::WritesLost,
            Error::Deadline { .. } => Self::Deadline,
            Error::Closed | Error::Cancelled => Self::Closed,
            Error::Forked => Self::Forked,
            Error::System(_) => Self::System,
        }
    }

    /// The `errno` that comes closest.
    pub fn errno(self) -> i32 {
        let errno = match self {
            Self::InvalidArgument | Self::OutOfRange | Self::Unaligned => Errno::INVAL,
            Self::NotFound => Errno::NOENT,
            Self::Unreachable => Errno::HOSTUNREACH,
            Self::AccessDenied => Errno::ACCESS,
            Self::ReadOnly => Errno::ROFS,
            Self::Unsupported => Errno::OPNOTSUPP,
            Self::QueueFull => Errno::AGAIN,
            Self::NoSpace => Errno::NOSPC,
            Self::ReservationConflict => Errno::BADE,
            Self::Miscompare => Errno::ILSEQ,
            Self::Deadline => Errno::TIMEDOUT,
            Self::Closed | Self::Forked => Errno::NOTCONN,
            Self::Panicked => Errno::NOTRECOVERABLE,
            Self::Target | Self::OutcomeUnknown | Self::WritesLost | Self::System => Errno::IO,
        };
        errno.raw_os_error()
    }
}
