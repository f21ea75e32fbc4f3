//! The errors of admin queues and controllers.

use std::rc::Rc;

use farblock_fabric::{ConnectionError, Timestamp, memlock};
use farblock_nvme::Status;
use farblock_nvme::admin::AdminOpcode;

use crate::auth::AuthError;
use crate::types::{Address, ConnectParams, Error};

pub(crate) type Result<T, E = ControllerError> = std::result::Result<T, E>;

/// Why a controller cannot be used, or used any longer.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ControllerError {
    #[error("{0}")]
    Connection(Rc<ConnectionError>),
    /// The target has not answered since this time.
    #[error("the target does not answer. Check that it is running, and the network to it")]
    Timeout(Timestamp),
    #[error(
        "its discovery log takes more than {0} s to read. Check the target's load, or name the \
         subsystem"
    )]
    SlowDiscoveryLog(u64),
    #[error("cannot authenticate: {0}")]
    Authentication(#[from] AuthError),
    /// A command could not be sent, for want of a buffer.
    #[error("{}", memlock::advice())]
    NoMemory,
    #[error("the target failed {opcode:?} on the admin queue: {status}")]
    Status { opcode: AdminOpcode, status: Status },
    #[error("{0}")]
    Other(String),
    #[error("the target has no such subsystem")]
    UnknownSubsystem,
    #[error("the target does not allow this host")]
    HostNotAllowed,
}

impl From<ConnectionError> for ControllerError {
    fn from(error: ConnectionError) -> Self {
        Self::Connection(error.into())
    }
}

impl ControllerError {
    pub fn protocol(what: &'static str) -> Self {
        ConnectionError::Protocol(what).into()
    }

    pub fn into_error(self, address: &Address, params: &ConnectParams) -> Error {
        let (address, nqn, host) = (address.clone(), params.nqn.clone(), params.host.nqn().clone());
        match self {
            Self::UnknownSubsystem => {
                let advice = format!("`farblock discover {address}` lists those it has");
                Error::UnknownSubsystem { address, nqn, advice }
            }
            Self::HostNotAllowed => Error::HostNotAllowed { address, nqn, host },
            Self::Authentication(error) => {
                Error::Authentication { address, nqn, host, reason: error.to_string() }
            }
            Self::Status { status, .. } => Error::Status(status),
            other => Error::Unreachable { address, reason: other.to_string() },
        }
    }
}

/// For a command that a target is free to refuse.
pub(crate) fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(ControllerError::Status { .. }) => Ok(None),
        other => other.map(Some),
    }
}
