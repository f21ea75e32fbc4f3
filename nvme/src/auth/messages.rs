//! The layouts of the messages, and the ways in which an exchange fails.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

/// The first two bytes of a message.
pub(super) type Kind = [u8; 2];

pub(super) const NEGOTIATE: Kind = [0, 0];
pub(super) const CHALLENGE: Kind = [1, 1];
pub(super) const REPLY: Kind = [1, 2];
pub(super) const SUCCESS_1: Kind = [1, 3];
pub(super) const SUCCESS_2: Kind = [1, 4];
pub(super) const FAILURE_1: Kind = [0, 0xf1];
pub(super) const FAILURE_2: Kind = [0, 0xf0];

wire! {
    /// How every message starts.
    pub struct Header: 6 {
        pub kind: Kind,
        reserved_2: [u8; 2],
        pub transaction: U16,
    }
}

codes! {
    /// SC_C: whether an exchange is to generate a key for TLS.
    pub struct SecureChannel {
        /// It only authenticates.
        NONE = 0,
        /// It runs in plain text, and TLS is to follow.
        NEW_PSK = 2,
        /// It runs over TLS, and makes the key for the connections that come later.
        REPLACE_PSK = 3,
    }
}

wire! {
    /// The offers follow.
    pub struct Negotiate: 2 {
        pub secure_channel: SecureChannel,
        pub offers: u8,
    }
}

wire! {
    /// What a host can do in one protocol.
    pub struct Offer: 64 {
        pub protocol: u8,
        reserved_1: u8,
        pub hash_count: u8,
        pub group_count: u8,
        pub hashes: [u8; 30],
        pub groups: [u8; 30],
    }
}

impl Offer {
    pub(super) const DH_HMAC_CHAP: u8 = 1;
}

wire! {
    /// The challenge and the public value follow.
    pub struct Challenge: 10 {
        pub hash_bytes: u8,
        reserved_1: u8,
        pub hash: u8,
        pub group: u8,
        pub public_bytes: U16,
        pub sequence: U32,
    }
}

wire! {
    /// The proof, the place for a challenge and the public value follow.
    pub struct Reply: 10 {
        pub hash_bytes: u8,
        reserved_1: u8,
        pub has_challenge: u8,
        reserved_3: u8,
        pub public_bytes: U16,
        pub sequence: U32,
    }
}

wire! {
    /// The proof follows, if there is one.
    pub struct Success: 10 {
        pub hash_bytes: u8,
        reserved_1: u8,
        pub has_proof: u8,
        reserved_3: [u8; 7],
    }
}

codes! {
    /// What a failure message says of its cause.
    pub struct Reason {
        /// A proof was wrong, or could not be given.
        FAILED = 1,
        /// No protocol is common to both.
        PROTOCOL = 2,
        /// They disagree on whether TLS is to follow.
        SECURE_CHANNEL = 3,
        /// No hash is common to both.
        HASH = 4,
        /// No group is common to both.
        GROUP = 5,
        /// A message was malformed.
        PAYLOAD = 6,
        /// A message came out of turn.
        MESSAGE = 7,
    }
}

/// Why an exchange has failed. The text speaks of the other side as "it".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The other side's proof was made with another key, or for other names.
    #[error("it has a different key")]
    WrongKey,
    /// The host wants a proof, and the controller has no key or gave none.
    #[error(
        "the host asks the target to prove itself, and the target has no controller key for it"
    )]
    NoControllerKey,
    /// No protocol is common to both.
    #[error("it does not offer DH-HMAC-CHAP")]
    Protocol,
    /// One side wants to go on to TLS, and the other does not.
    #[error("the two sides differ on whether TLS is to follow")]
    SecureChannel,
    /// No hash is common to both.
    #[error("no hash is allowed on both sides")]
    Hash,
    /// No group is common to both.
    #[error("no Diffie-Hellman group is allowed on both sides")]
    Group,
    /// A message was malformed.
    #[error("it sent a malformed authentication message")]
    Malformed,
    /// A message came out of turn.
    #[error("it sent an authentication message out of turn")]
    OutOfTurn,
    /// The other side has ended the exchange.
    #[error("it has refused ({0:?})")]
    Refused(Reason),
}

impl Failure {
    /// The message that tells the other side. `None` if that has ended the exchange itself.
    pub(super) fn message(self, kind: Kind, transaction: u16) -> Option<Vec<u8>> {
        let reason = match self {
            Self::WrongKey | Self::NoControllerKey => Reason::FAILED,
            Self::Protocol => Reason::PROTOCOL,
            Self::SecureChannel => Reason::SECURE_CHANNEL,
            Self::Hash => Reason::HASH,
            Self::Group => Reason::GROUP,
            Self::Malformed => Reason::PAYLOAD,
            Self::OutOfTurn => Reason::MESSAGE,
            Self::Refused(_) => return None,
        };
        Some(write(kind, transaction, &[&[1, reason.0]]))
    }
}

pub(super) fn write(kind: Kind, transaction: u16, parts: &[&[u8]]) -> Vec<u8> {
    let header = Header { kind, transaction: transaction.into(), ..Header::default() };
    [header.as_bytes(), &parts.concat()].concat()
}

/// What is left of a message. Whatever follows its end is padding.
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    /// Reads the header of a message that should be of this kind and transaction.
    pub(super) fn open(message: &'a [u8], kind: Kind, transaction: u16) -> Result<Self, Failure> {
        let mut reader = Self(message);
        let header: Header = reader.read()?;
        if [FAILURE_1, FAILURE_2].contains(&header.kind) {
            Err(Failure::Refused(reader.read::<[Reason; 2]>()?[1]))
        } else if header.kind != kind || header.transaction != transaction {
            Err(Failure::OutOfTurn)
        } else {
            Ok(reader)
        }
    }

    pub(super) fn read<T: FromBytes>(&mut self) -> Result<T, Failure> {
        T::read_from_bytes(self.bytes(size_of::<T>())?).map_err(|_| Failure::Malformed)
    }

    pub(super) fn bytes(&mut self, count: usize) -> Result<&'a [u8], Failure> {
        self.0.split_off(..count).ok_or(Failure::Malformed)
    }
}
