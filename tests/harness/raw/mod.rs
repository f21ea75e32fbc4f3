//! A plain, blocking NVMe/TCP host, for what real hosts never send or never check.
//!
//! [`Connection`] handles PDUs, [`Queue`] commands and [`Controller`] the handshakes. All of
//! them check what the target sends: digests, offsets, lengths and flags. [`RdmaHost`] is a smaller
//! one for RDMA.

mod connection;
mod controller;
mod queue;
mod rdma;
mod sharer;

pub use connection::{Connection, Pdu};
pub use controller::{Controller, Host};
pub use queue::{Data, Queue, Reply, block_command, command, copy_sources, fused};
pub use rdma::{Pair, RdmaHost};
pub use sharer::{Report, Sharer};
