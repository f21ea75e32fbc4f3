//! The core of Farblock's initiator. Programs use it through the `farblock` crate, which re-exports
//! everything here except [`frontend`] and [`protocol`].

mod auth;
pub mod blocking;
mod claim;
mod cluster;
mod control;
mod engine;
mod error;
pub mod frontend;
mod host;
mod identity;
mod info;
mod journal;
mod lease;
mod location;
mod namespace;
mod options;
mod orphans;
pub mod polled;
pub mod protocol;
mod raw;
pub mod reservation;
mod resolve;
mod runtime_folder;
mod session;
mod stream;
mod workers;

pub use auth::DhchapKey;
pub use bytes::Bytes;
pub use cluster::Cluster;
pub use error::Error;
pub use farblock_fabric::{Address, AddressError, Transport};
pub use farblock_nvme::{Command, Nqn, NqnError, Status};
pub use host::Host;
pub use info::{DiscoveryEntry, EntryKind, NamespaceInfo, PathInfo, PathState, SubsystemInfo};
pub use location::{Location, LocationError};
pub use namespace::{Namespace, Response, discover, discover_cluster};
pub use options::{Options, Policy, WriteCache};
pub use stream::Stream;
pub use uuid::Uuid;
