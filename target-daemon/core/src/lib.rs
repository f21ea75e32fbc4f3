//! An NVMe over Fabrics target, over RDMA and TCP.
//!
//! Describe what to serve with [`export`], start a [`Target`], and tell it where to listen.
//! [`Target::reconfigure`] and [`Target::bind`] change it while it runs.
//!
//! # One write, from wire to disk and back
//!
//! | Step | File |
//! |---|---|
//! | The worker polls a connection, and hands the SQE to its queue | `worker.rs` |
//! | The command is parsed, waits for its turn, and gets memory and data | `queue/lifecycle.rs` |
//! | It passes the gate, and goes to the disk | `queue/disk.rs` |
//! | The disk's result becomes a status | `commands/nvm/mod.rs` |
//! | The CQE is sent | `queue/lifecycle.rs` |
//!
//! The gate asks three things. `queue/channel.rs` knows whether the host may write,
//! `subsystem/controller_table/` whether a dead controller's queue is still open, and
//! `namespace/range_lock.rs` whether an earlier write to the same blocks must land first.
//!
//! # Which thread owns what
//!
//! A module uses only those below it in this table.
//!
//! | Module | Owner | Holds |
//! |---|---|---|
//! | `target/` | The caller | [`Target`]: starting, changing, inspecting and stopping |
//! | `worker.rs` | One core | The event loop |
//! | `queue/` | One core | A queue pair and its requests |
//! | `admission/` | One core | The requests that wait for memory, a cap or `max_depth` |
//! | `commands/` | One core | The meaning of the Fabrics, admin and NVM commands |
//! | `subsystem/` | Shared among cores | The configuration snapshot, subsystems and controllers |
//! | `namespace/` | Shared among cores | A namespace's storage, locks and users |
//! | `throttle/` | Shared among cores | Caps, and each host's part of a namespace's `max_depth` |
//! | `listen/` | Its own threads | Acceptors, connection limits, and the arithmetic of TLS and DH-HMAC-CHAP |
//! | `mailbox.rs` | Shared among cores | Messages to workers, and drains |
//! | `cluster/` | Any thread | Which gateway serves what, as a state machine with no I/O |
//! | `export.rs`, `reservations/` | Any thread | Plain data: what is served, and who reserved it |

#![forbid(unsafe_code)]

mod admission;
pub mod cluster;
mod commands;
pub mod export;
mod ids;
mod listen;
mod mailbox;
mod namespace;
mod queue;
mod reservations;
mod settings;
mod stats;
mod subsystem;
mod target;
mod throttle;
mod worker;

pub use farblock_fabric::{Address, Endpoint, Transport};
pub use farblock_nvme::Nqn;
pub use reservations::Reservations;
pub use settings::Settings;
pub use stats::{Counters, HostCounters, Incident, Latency};
pub use subsystem::ana::AnaState;
pub use target::inspect::{ControllerInfo, QueueInfo};
pub use target::listeners::NewListeners;
pub use target::{ChangeError, Target};

/// The parts that a [`Target`] is built from, for running workers on another
/// [`Io`](farblock_fabric::io::Io), or on threads that the caller owns.
pub mod parts {
    pub use crate::listen::acceptor::NewConnection;
    pub use crate::listen::limits::{
        ConnectionLimits, ConnectionPermit, Descriptors, LimitReached,
    };
    pub use crate::mailbox::Draining;
    pub use crate::subsystem::config::{RemovedStorage, SharedConfig};
    pub use crate::worker::Worker;
}
