//! Plain values that any thread may hold, and a few helpers that every layer uses.

mod error;
mod host;
mod info;
mod key;
mod location;
#[expect(unsafe_code)]
mod memory;
mod options;
pub(crate) mod raw;
pub mod reservation;
pub(crate) mod thread;

pub use bytes::Bytes;
pub use farblock_fabric::{Address, AddressError, Transport};
pub use farblock_nvme::{Command, Nqn, NqnError, Status};
pub use uuid::Uuid;

pub(crate) use self::error::Result;
pub use self::error::{Error, is_fenced_off};
pub use self::host::Host;
pub(crate) use self::info::{CopyLimits, NamespaceDigest};
pub use self::info::{
    DiscoveryEntry, EntryKind, NamespaceInfo, PathCounters, PathInfo, PathState, SubsystemInfo,
};
pub use self::key::{DhchapKey, TlsKey};
pub use self::location::{Location, LocationError};
pub use self::memory::{IoBuffer, Loan, Memory};
pub(crate) use self::options::{COMMAND_TIMEOUT, CONNECT_TIMEOUT, Keys, SHUTDOWN_TIMEOUT};
pub use self::options::{ConnectParams, Options, Policy, WriteCache};
pub use self::raw::Response;
