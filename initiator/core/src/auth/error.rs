//! Why authentication fails, as a host's user needs to hear it.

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
    #[error("the target demands TLS, which Farblock lacks. Allow this host without it")]
    Tls,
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
            Failure::Refused(Reason::SECURE_CHANNEL) => Self::Tls,
            Failure::Refused(Reason::PROTOCOL) => Self::Protocol,
            other => Self::Broken(other),
        }
    }
}
