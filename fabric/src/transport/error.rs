//! Why a connection ended.

use std::io;

use farblock_nvme::Cid;
use farblock_nvme::rdma::Rejection;
use farblock_nvme::tcp::{Fatal, Violation};

/// Why a connection ended, or never began.
#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error("the peer closed the connection")]
    Closed,
    #[error("connection refused. Check that the target is running and listens on that address")]
    Refused,
    /// The target refused an RDMA connection, and said why.
    #[error("the target rejected the connection: {0}")]
    Rejected(Rejection),
    /// The network or this machine failed.
    #[error("{0}")]
    Io(io::Error),
    #[error("the peer broke the protocol: {0}")]
    Violation(Violation),
    /// The peer sent a termination request, saying that this end broke them.
    #[error("the peer ended the connection, complaining of {0}")]
    Terminated(Violation),
    /// The target sent a CQE or data for a CID that is not outstanding.
    #[error("the peer broke the protocol: it named CID {0}, which is not in flight")]
    UnknownCid(Cid),
    /// The peer broke a rule that no transport has a code for.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
}

impl From<io::Error> for ConnectionError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::Refused,
            io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

impl From<Violation> for ConnectionError {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

impl From<Fatal> for ConnectionError {
    fn from(fatal: Fatal) -> Self {
        Self::Violation(fatal.into())
    }
}
