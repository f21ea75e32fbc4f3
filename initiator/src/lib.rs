//! An NVMe over Fabrics initiator in userspace, on RDMA and TCP.

mod control;
mod engine;
mod error;
mod host;
mod info;
mod options;
pub mod polled;
mod session;

pub use bytes::Bytes;
pub use error::Error;
pub use farblock_fabric::{Address, Transport};
pub use farblock_nvme::{Command, Nqn, Status};
pub use host::Host;
pub use info::{DiscoveryEntry, EntryKind, NamespaceInfo, PathInfo, PathState, SubsystemInfo};
pub use options::{Options, Policy};
pub use uuid::Uuid;
