//! An NVMe over Fabrics initiator in userspace, on RDMA and TCP.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), farblock::Error> {
//! # mod t { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/all/target.rs")); }
//! # let target = t::Target::new(); let url = &target.url(1);
//! // `url` is, say, "rdma://node1/nqn.2026-12.org.example:db/1".
//! let disk = farblock::Namespace::connect(url).await?;
//! disk.write_at(4096, "hello").await?;
//! disk.flush().await?;
//! assert_eq!(disk.read_at(4096, 5).await?, "hello");
//! # Ok(()) }
//! ```
//!
//! | API | For | Takes |
//! |---|---|---|
//! | [`Namespace`] | async code | any byte range |
//! | [`blocking::Namespace`] | threads | any byte range |
//! | [`polled::Queue`] | a loop on each core, with no copy on RDMA | whole blocks |
//!
//! All three reconnect, hold I/O meanwhile, and use several paths, as [`Options`] says.
//!
//! The default feature `cli` builds the `farblock` command. A program that uses the library turns
//! it off with `default-features = false`.

mod auth;
pub mod blocking;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod claim;
mod cluster;
mod control;
mod engine;
mod error;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod fuse;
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
mod raw;
pub mod reservation;
mod resolve;
mod runtime_folder;
mod session;
#[doc(hidden)]
pub mod stepped;
mod stream;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod ublk;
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
#[doc(hidden)]
pub use runtime_folder::runtime_folder;
pub use stream::Stream;
pub use uuid::Uuid;
