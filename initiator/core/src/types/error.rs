//! What can go wrong, and what to do about it.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::location::{Location, LocationError};
use super::{Address, Nqn, Status};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Every message names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text does not name a namespace.
    #[error(transparent)]
    Location(#[from] LocationError),
    /// One namespace was needed, and the locations match several.
    #[error(
        "more than one namespace matches. Name one of these:{}",
        choices.iter().map(|choice| format!("\n  {choice}")).collect::<String>()
    )]
    #[non_exhaustive]
    Ambiguous {
        /// What matches.
        choices: Vec<Location>,
    },
    /// The target shows this host nothing that matches.
    #[error(
        "{location} offers no namespace to the host {host}. Export one there, and add that name \
         to its allowed hosts. If the host is limited to some namespaces, check that list. For \
         a subsystem of another target, add its NQN"
    )]
    #[non_exhaustive]
    NothingFound {
        /// What was asked for.
        location: Location,
        /// The name that this host gave.
        host: Nqn,
    },
    /// No connection could be made.
    #[error("cannot reach {address}: {reason}")]
    #[non_exhaustive]
    Unreachable {
        /// What was tried.
        address: Address,
        /// The cause and the remedy.
        reason: String,
    },
    /// The target has no subsystem of that name, and none that the name is short for.
    #[error("{address} has no subsystem {nqn}. {advice}")]
    #[non_exhaustive]
    UnknownSubsystem {
        /// The target.
        address: Address,
        /// The name that was asked for.
        nqn: Nqn,
        /// The remedy, and for a short name what discovery lists.
        advice: String,
    },
    /// The subsystem does not let this host in.
    #[error(
        "{address} does not let the host {host} use {nqn}. Add that name to the subsystem's \
         allowed hosts on the target, or connect under a name that is allowed"
    )]
    #[non_exhaustive]
    HostNotAllowed {
        /// The target.
        address: Address,
        /// The subsystem.
        nqn: Nqn,
        /// The name that this host gave.
        host: Nqn,
    },
    /// The target did not accept this host's key, or did not prove that it has its own.
    #[error("cannot authenticate the host {host} with {nqn} at {address}: {reason}")]
    #[non_exhaustive]
    Authentication {
        /// The target.
        address: Address,
        /// The subsystem.
        nqn: Nqn,
        /// The name that this host gave.
        host: Nqn,
        /// The cause and the remedy.
        reason: String,
    },
    /// A key cannot be read, is malformed, or lacks the key that it goes with.
    #[error("{0}")]
    Key(String),
    /// The namespace does not exist, was removed, or was replaced by other data.
    #[error(
        "{nqn} has no namespace {id}, or it now holds other data. Check the target's \
         configuration, and connect again"
    )]
    #[non_exhaustive]
    NoSuchNamespace {
        /// The subsystem.
        nqn: Nqn,
        /// The namespace's ID.
        id: u32,
    },
    /// The target failed the command.
    #[error("the target failed the command: {0}. The target's log may say more")]
    Status(Status),
    /// A compare-and-write found other data than it expected, and wrote nothing.
    #[error(
        "the blocks held other data than was expected, so nothing was written. Read them again"
    )]
    Miscompare,
    /// The connection was lost under a command that must not run twice. Either it has taken
    /// effect, or it won't. Only if [`Options::deadline`](crate::Options::deadline) has passed can
    /// it still do so, and this process's later writes then wait until it can't.
    #[error(
        "the connection was lost, and the command may or may not have been carried out. Look at \
         what it was to change before you repeat it"
    )]
    OutcomeUnknown,
    /// A reservation keeps this host out, or a reservation command named the wrong key.
    #[error(
        "reservation conflict: another host has reserved the namespace, or this one is not \
         registered with that key. `farblock reservation show` names the holder. Have it release \
         the namespace, or preempt it"
    )]
    ReservationConflict,
    /// The namespace was claimed, and another host may have written to it since.
    #[error("{0}. Another host may have written since, so disconnect it")]
    ClaimLost(String),
    /// A flush cannot vouch for writes that were acknowledged before it. Nor can any later flush of
    /// this connection.
    #[error(
        "writes that were acknowledged may be lost, since the target's cache may not have outlasted \
         a restart or a failover. Connect again, and repeat what was written since the last flush"
    )]
    WritesLost,
    /// The target misbehaved.
    #[error("the target broke the protocol: {0}. Check the target and the network")]
    Protocol(String),
    /// No path worked for as long as [`Options::deadline`](crate::Options::deadline) allows. A
    /// write may or may not have landed.
    #[error(
        "no path to the target worked for {after:?} ({reason}). Bring the target back, or allow \
         a longer deadline. A write may or may not have landed"
    )]
    #[non_exhaustive]
    Deadline {
        /// How long the request was held.
        after: Duration,
        /// The last thing that went wrong.
        reason: String,
    },
    /// The range does not lie within the namespace.
    #[error(
        "{length} bytes at offset {offset} pass the end of the namespace, which has {size} bytes. \
         Use a smaller offset or length"
    )]
    #[non_exhaustive]
    OutOfRange {
        /// The first byte.
        offset: u64,
        /// How many bytes.
        length: u64,
        /// The size of the namespace in bytes.
        size: u64,
    },
    /// A call that takes whole blocks was given part of one.
    #[error(
        "{length} bytes at offset {offset} are not whole blocks. Use multiples of {block_size}"
    )]
    #[non_exhaustive]
    Unaligned {
        /// The first byte.
        offset: u64,
        /// How many bytes.
        length: u64,
        /// The size of a block in bytes.
        block_size: u32,
    },
    /// The namespace cannot be written.
    #[error("the namespace is read-only. To write to it, export it as writable for this host")]
    ReadOnly,
    /// The target or the namespace cannot do what was asked.
    #[error("{0}")]
    Unsupported(String),
    /// The queue holds as many requests as it can.
    #[error("the queue is full. Take some completions before submitting more")]
    QueueFull,
    /// The connection was closed from this side.
    #[error("the connection was closed by this program. Connect again")]
    Closed,
    /// The request was given up before it had ended. A write may have landed in part.
    #[error("the request was cancelled. If it was a write, any part of it may have landed")]
    Cancelled,
    /// The handle was made before a `fork`, and this is the child.
    #[error("the connection belongs to the process that forked this one. Connect again here")]
    Forked,
    /// Something failed on this machine.
    #[error("{0}")]
    System(String),
}

/// Whether a reservation has refused the command, or aborted it.
pub fn is_fenced_off(error: &Error) -> bool {
    matches!(error, Error::ReservationConflict | Error::ClaimLost(_))
        || matches!(error, Error::Status(status) if status.kind() == Status::PREEMPTED)
}

impl Error {
    /// The error for an I/O command that the target has failed with `status`.
    pub(crate) fn from_io_status(status: Status) -> Self {
        match status.kind() {
            Status::RESERVATION_CONFLICT => Self::ReservationConflict,
            _ => Self::Status(status),
        }
    }
}

/// The [`Error`] stays inside, for [`io::Error::downcast`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Location(_) | Error::Ambiguous { .. } | Error::Key(_) => ErrorKind::InvalidInput,
            Error::NothingFound { .. } => ErrorKind::NotFound,
            Error::Unreachable { .. } => ErrorKind::HostUnreachable,
            Error::UnknownSubsystem { .. } | Error::NoSuchNamespace { .. } => ErrorKind::NotFound,
            Error::HostNotAllowed { .. } | Error::Authentication { .. } => {
                ErrorKind::PermissionDenied
            }
            Error::Status(status) => match status.kind() {
                Status::CAPACITY_EXCEEDED => ErrorKind::StorageFull,
                Status::WRITE_PROTECTED => ErrorKind::ReadOnlyFilesystem,
                Status::ACCESS_DENIED => ErrorKind::PermissionDenied,
                Status::INVALID_OPCODE => ErrorKind::Unsupported,
                _ => ErrorKind::Other,
            },
            Error::Miscompare | Error::OutcomeUnknown | Error::WritesLost => ErrorKind::Other,
            Error::ReservationConflict | Error::ClaimLost(_) => ErrorKind::ResourceBusy,
            Error::Protocol(_) => ErrorKind::InvalidData,
            Error::Deadline { .. } => ErrorKind::TimedOut,
            Error::OutOfRange { .. } | Error::Unaligned { .. } => ErrorKind::InvalidInput,
            Error::ReadOnly => ErrorKind::ReadOnlyFilesystem,
            Error::Unsupported(_) => ErrorKind::Unsupported,
            Error::QueueFull => ErrorKind::WouldBlock,
            Error::Closed | Error::Forked => ErrorKind::NotConnected,
            Error::Cancelled | Error::System(_) => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
