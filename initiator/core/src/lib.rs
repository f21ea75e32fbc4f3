//! The core of Farblock's initiator. Programs use it through the `farblock` crate, which re-exports
//! everything here except [`bindings`], [`frontend`] and [`protocol`].
//!
//! # Folders
//!
//! Each folder imports only those above it.
//!
//! | Folder | Belongs to | Holds |
//! |---|---|---|
//! | `types/` | Any thread | Names, options, errors, reservations, and the application's memory |
//! | `auth/` | A thread for each handshake | DH-HMAC-CHAP, and the keys that a controller uses |
//! | `fencing/` | All threads and processes | What keeps a lost write from landing on a later one |
//! | `session/` | All threads of a subsystem | What the admin thread publishes, and its mailbox |
//! | `io/` | Each I/O thread | I/O queues, splitting, multipath, retries and flushes |
//! | `admin/` | An admin thread | Admin queues, keep-alive, scans, reconnection, fences |
//! | `discovery/` | The caller, or a watcher | Discovery logs, referrals, and the paths that they give |
//! | `api/` | The caller, and the workers | The polled, async and blocking APIs, and claims |
//!
//! # One write, from the caller to the wire and back
//!
//! | Step | File |
//! |---|---|
//! | [`Namespace::write_at`] makes a request of any size and alignment | `api/namespace.rs` |
//! | It takes its place behind overlapping writes, and is posted to a worker | `api/workers/mod.rs` |
//! | The worker cuts it into parts of whole blocks | `api/workers/job.rs` |
//! | The engine checks each of those. A [`polled::Queue`] starts here | `io/mod.rs`, `io/operation.rs` |
//! | It chooses a path | `io/multipath.rs` |
//! | It splits at that path's MDTS, and builds the SQE | `io/request.rs` |
//! | The transport sends it, and brings the CQE | `farblock_fabric::host` |
//! | After a success, it may wait for a Flush | `io/flush.rs` |
//! | After a failure, it is retried, or waits for a fence | `io/recovery.rs` |
//! | The caller's task is woken | `api/workers/responder.rs` |

#![warn(missing_docs)]

mod admin;
mod api;
mod auth;
pub mod bindings;
mod discovery;
mod fencing;
pub mod frontend;
mod io;
pub mod protocol;
mod session;
mod types;

pub use crate::api::{Namespace, Stream, blocking, discover, discover_cluster, polled};
pub use crate::discovery::Cluster;
pub use crate::types::{
    Address, AddressError, Bytes, Command, DhchapKey, DiscoveryEntry, EntryKind, Error, Host,
    IoBuffer, Location, LocationError, Memory, NamespaceInfo, Nqn, NqnError, Options, PathCounters,
    PathInfo, PathState, Policy, Response, Status, SubsystemInfo, TlsKey, Transport, Uuid,
    WriteCache, reservation,
};
