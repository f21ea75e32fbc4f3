//! Why a host is not let in with its keys.

use farblock_fabric::tls::{Alert, TlsError};
use farblock_nvme::Status;
use farblock_nvme::auth::{Failure, Reason};
use farblock_nvme::fabrics::FabricsType;

/// Each message gives the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum AuthError {
    #[error(
        "the target demands a key, and none was given. Give this host's with --dhchap-key-file"
    )]
    NoKey,
    #[error("the target refused this host's key. Give the key that the target has for this host")]
    WrongKey,
    /// Targets give the same reason for both.
    #[error(
        "the target refused this host's key, or has no controller key to prove itself with. Give \
         both ends the same two keys"
    )]
    WrongKeyOrNoProof,
    #[error(
        "the target hung up instead of accepting this host's key. Give both ends the same keys, \
         and see the target's log"
    )]
    HungUp,
    #[error(
        "the target failed to prove the controller key, so it has another or is an impostor. \
         Check the address, and give both ends the same controller key"
    )]
    Impostor,
    #[error(
        "a controller key was given, but the target did not ask for authentication, so it has \
         proved nothing. Check the address, and give the target both keys for this host"
    )]
    NeverAsked,
    #[error(
        "the target has no hash in common with this host. Allow SHA-256, SHA-384 or SHA-512 there"
    )]
    Hash,
    #[error(
        "the target has no Diffie-Hellman group in common with this host. Allow one of ffdhe2048 \
         to ffdhe8192 there, or the null group"
    )]
    Group,
    #[error(
        "the target demands TLS or a key of this host at that address. Give --tls-key-file for a \
         listener with TLS, or --dhchap-key-file, and see the target's log"
    )]
    KeyRequired,
    #[error(
        "the target does not take secure concatenation there, so the path would have no TLS. Use a \
         listener with TLS, where the target has this host's DH-HMAC-CHAP key"
    )]
    Concatenation,
    #[error(
        "the target has not taken the TLS key that secure concatenation generated. See its log. \
         Linux's target fails so whenever the host has a controller key"
    )]
    GeneratedKey,
    #[error("RDMA has no TLS. Use a tcp:// address, or add --allow-plain-text")]
    RdmaIsPlain,
    #[error(
        "the target does not speak TLS at that address. Use a listener that has TLS, or add \
         --allow-plain-text"
    )]
    NoTls,
    #[error(
        "the target hung up in the TLS handshake, so it has no TLS at that address, or not this key \
         for this host and subsystem. See its log"
    )]
    HungUpInTls,
    #[error(
        "the target has no TLS key for this host's identity. Check both NQNs, and see the \
         target's log"
    )]
    UnknownIdentity,
    #[error("the target has a different TLS key for this host. Give both ends the same key")]
    WrongTlsKey,
    #[error(
        "the target has no TLS key with this identity and the hash of this host's key. Give both \
         ends the same key, and see the target's log"
    )]
    TlsHash,
    #[error("TLS with the target broke down: {0}. See its log")]
    Tls(TlsError),
    #[error("the target does not take DH-HMAC-CHAP. Turn that on there")]
    Protocol,
    #[error("the target failed the authentication command {0:?}: {1}. See its log")]
    Status(FabricsType, Status),
    #[error("the exchange with the target broke down: {0}. See its log")]
    Broken(Failure),
    #[error("{0}")]
    System(String),
}

impl AuthError {
    pub(super) fn of(failure: Failure, is_mutual: bool) -> Self {
        match failure {
            Failure::Refused(Reason::FAILED) if is_mutual => Self::WrongKeyOrNoProof,
            Failure::Refused(Reason::FAILED) => Self::WrongKey,
            Failure::WrongKey | Failure::NoControllerKey => Self::Impostor,
            Failure::Hash | Failure::Refused(Reason::HASH) => Self::Hash,
            Failure::Group | Failure::Refused(Reason::GROUP) => Self::Group,
            Failure::Refused(Reason::SECURE_CHANNEL) => Self::Concatenation,
            Failure::Refused(Reason::PROTOCOL) => Self::Protocol,
            other => Self::Broken(other),
        }
    }

    /// Whether the other DH-HMAC-CHAP key of a rotation may fare better.
    pub fn is_dhchap_mismatch(&self) -> bool {
        matches!(self, Self::WrongKey | Self::WrongKeyOrNoProof | Self::HungUp | Self::Impostor)
    }
}

impl From<TlsError> for AuthError {
    fn from(error: TlsError) -> Self {
        match error {
            TlsError::NotTls => Self::NoTls,
            TlsError::HungUp => Self::HungUpInTls,
            TlsError::Refused(Alert::UNKNOWN_PSK_IDENTITY) => Self::UnknownIdentity,
            TlsError::Refused(Alert::DECRYPT_ERROR | Alert::ILLEGAL_PARAMETER) => Self::WrongTlsKey,
            TlsError::Refused(Alert::HANDSHAKE_FAILURE) => Self::TlsHash,
            other => Self::Tls(other),
        }
    }
}
