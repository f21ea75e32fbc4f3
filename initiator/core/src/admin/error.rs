//! Why an admin queue or a controller cannot be used.

use std::rc::Rc;

use farblock_fabric::{ConnectionError, Timestamp, memlock};
use farblock_nvme::admin::AdminOpcode;
use farblock_nvme::{Command, Status};

use crate::auth::AuthError;
use crate::types::{Address, ConnectParams, Error};

/// Why an admin queue is of no more use.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum QueueError {
    #[error("{0}")]
    Connection(Rc<ConnectionError>),
    /// The target has not answered since this time.
    #[error("the target does not answer. Check that it is running, and the network to it")]
    Timeout(Timestamp),
    #[error("cannot authenticate: {0}")]
    Authentication(#[from] AuthError),
    /// A command could not be sent, for want of a buffer.
    #[error("{}", memlock::advice())]
    NoMemory,
}

impl From<ConnectionError> for QueueError {
    fn from(error: ConnectionError) -> Self {
        Self::Connection(error.into())
    }
}

/// Why a controller cannot be used, or used any longer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ControllerError {
    #[error(transparent)]
    Queue(#[from] QueueError),
    #[error("the target failed {opcode:?} on the admin queue: {status}")]
    Status { opcode: AdminOpcode, status: Status },
    #[error("{0}")]
    Other(String),
    #[error("the target has no such subsystem")]
    UnknownSubsystem,
    #[error("the target does not allow this host")]
    HostNotAllowed,
}

impl ControllerError {
    pub fn protocol(what: &'static str) -> Self {
        QueueError::from(ConnectionError::Protocol(what)).into()
    }

    pub(super) fn failed(sqe: &Command, status: Status) -> Self {
        Self::Status { opcode: AdminOpcode(sqe.opcode), status }
    }

    /// Since when the controller has not worked.
    pub(super) fn since(&self, now: Timestamp) -> Timestamp {
        if let Self::Queue(QueueError::Timeout(since)) = self { *since } else { now }
    }

    pub fn into_error(self, address: &Address, params: &ConnectParams) -> Error {
        let (address, nqn, host) = (address.clone(), params.nqn.clone(), params.host.nqn().clone());
        match self {
            Self::UnknownSubsystem => Error::UnknownSubsystem { address, nqn },
            Self::HostNotAllowed => Error::HostNotAllowed { address, nqn, host },
            Self::Queue(QueueError::Authentication(error)) => {
                Error::Authentication { address, nqn, host, reason: error.to_string() }
            }
            Self::Status { status, .. } => Error::Status(status),
            other => Error::Unreachable { address, reason: other.to_string() },
        }
    }
}

/// For a command that a target is free to refuse.
pub(crate) fn optional<T>(
    result: Result<T, ControllerError>,
) -> Result<Option<T>, ControllerError> {
    match result {
        Err(ControllerError::Status { .. }) => Ok(None),
        other => other.map(Some),
    }
}
