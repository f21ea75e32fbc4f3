//! DH-HMAC-CHAP, by which a host and a controller prove that they have a key.
//!
//! The host sends Negotiate, the controller a Challenge, the host a Reply with its proof, and the
//! controller Success1. If the Reply had a challenge too, Success1 has the controller's proof, and
//! the host ends with Success2. [`HostExchange`] and [`ControllerExchange`] make and check them.
//! After a [`Failure`], that side's `failure` gives the message to send instead.
//!
//! With secure concatenation, the exchange also gives both sides a [`Psk`](crate::tls::Psk), with
//! which the host then connects again over TLS.
//!
//! With a [`Group`] other than the null one, making a Challenge or a Reply, and checking a Reply,
//! take from a millisecond to some tens. Random numbers come from the operating system.

mod controller;
mod group;
mod hash;
mod host;
pub(crate) mod key;
mod messages;
mod proof;
mod secret;

pub use self::controller::{Concatenation, ControllerExchange, Progress};
pub use self::group::Group;
pub use self::hash::Hash;
pub use self::host::HostExchange;
pub use self::key::{Key, KeyError};
pub use self::messages::{Failure, Reason, SecureChannel};
pub(crate) use self::secret::Secret;
use crate::{KeySet, Nqn};

/// Room for any message.
pub const MESSAGE_BYTES: usize = 4096;

/// The keys of one host for one subsystem.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Keys {
    /// What the host proves that it has.
    pub host: KeySet<Key>,
    /// What the controller proves that it has, if the host asks.
    pub controller: Option<KeySet<Key>>,
}

impl Keys {
    /// Keys that are not being rotated.
    pub fn new(host: Key, controller: Option<Key>) -> Self {
        Self { host: host.into(), controller: controller.map(KeySet::from) }
    }
}

/// Between whom an exchange is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    /// The host, as it named itself in Connect.
    pub host: Nqn,
    /// The subsystem, as the host named it.
    pub subsystem: Nqn,
}

/// The hashes and groups that one side accepts. A controller takes its first that the host offers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terms {
    /// Never empty, if anyone is to authenticate.
    pub hashes: Vec<Hash>,
    /// Likewise.
    pub groups: Vec<Group>,
}

impl Default for Terms {
    /// All of them.
    fn default() -> Self {
        Self { hashes: Hash::ALL.into(), groups: Group::ALL.into() }
    }
}

impl Terms {
    /// Those of them with which an exchange can generate a key for TLS.
    fn for_tls(mut self) -> Self {
        self.hashes.retain(|&hash| hash != Hash::Sha512);
        self.groups.retain(|&group| group != Group::Null);
        self
    }
}

/// A name that no [`Hash`](enum@Hash) or [`Group`] has. It lists those that there are.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("choose among {0}")]
pub struct UnknownName(String);

fn by_name<T: Copy + ToString>(all: &[T], name: &str) -> Result<T, UnknownName> {
    let found = all.iter().find(|it| it.to_string().eq_ignore_ascii_case(name.trim()));
    found
        .copied()
        .ok_or_else(|| UnknownName(Vec::from_iter(all.iter().map(T::to_string)).join(", ")))
}

fn random(bytes: usize) -> zeroize::Zeroizing<Vec<u8>> {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random).expect("Linux gives random numbers to whoever waits");
    random.into()
}
