//! Why a connection ended.

use std::io;

use farblock_nvme::Cid;
use farblock_nvme::rdma::Rejection;
use farblock_nvme::tcp::{Fatal, Violation};

/// The description in one of TLS's alerts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alert(pub u8);

impl Alert {
    /// From `farblockd`: the key or the cipher suite has another hash than the target's key.
    pub const HANDSHAKE_FAILURE: Self = Self(40);
    /// From OpenSSL 3.0: it has another key for that identity.
    pub const ILLEGAL_PARAMETER: Self = Self(47);
    /// From `farblockd`: it has another key for that identity.
    pub const DECRYPT_ERROR: Self = Self(51);
    /// The target has no key for that identity.
    pub const UNKNOWN_PSK_IDENTITY: Self = Self(115);
}

/// Why TLS has failed. The text speaks of the peer as "it".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TlsError {
    #[error("it has refused the TLS handshake with the alert {}", .0.0)]
    Refused(Alert),
    #[error("it has hung up in the TLS handshake")]
    HungUp,
    #[error("it does not speak TLS")]
    NotTls,
    #[error("it speaks TLS, and this listener does not have `tls = true`")]
    Unexpected,
    /// In OpenSSL's words.
    #[error("TLS has failed: {0}")]
    Broken(String),
}

impl From<TlsError> for io::Error {
    fn from(error: TlsError) -> Self {
        Self::other(error)
    }
}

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
    #[error(transparent)]
    Tls(#[from] TlsError),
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
            _ => error.downcast().map_or_else(Self::Io, Self::Tls),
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
