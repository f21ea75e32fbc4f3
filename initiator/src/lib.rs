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
//! | [`polled::Queue`] | a loop on each core, or `epoll` | whole blocks |
//!
//! All three reconnect, hold I/O meanwhile, and use several paths, as [`Options`] says. All three
//! read and write the application's own memory. Over RDMA that takes no copy once it is
//! [registered](Namespace::register).
//!
//! The default feature `cli` builds the `farblock` command. A program that uses the library turns
//! it off with `default-features = false`.

#![warn(missing_docs)]

pub use farblock_core::{
    Address, AddressError, Bytes, Cluster, Command, DhchapKey, DiscoveryEntry, EntryKind, Error,
    Host, IoBuffer, Location, LocationError, Memory, Namespace, NamespaceInfo, Nqn, NqnError,
    Options, PathCounters, PathInfo, PathState, Policy, Response, Status, Stream, SubsystemInfo,
    TlsKey, Transport, Uuid, WriteCache, blocking, discover, discover_cluster, polled, reservation,
};
