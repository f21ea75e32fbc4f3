//! Wire formats and names of NVMe over Fabrics. No I/O and no `unsafe`.
//!
//! Every structure has the exact bytes of the wire, so [`zerocopy`] reads and writes it in place.
//! Codes are open: a value that this crate has no name for is still a legal value.
//!
//! Not covered: PCIe, Fibre Channel, metadata and protection information, and the zoned and
//! key-value command sets.

#![warn(missing_docs)]
#![forbid(unsafe_code)]

#[macro_use]
mod macros;

pub mod admin;
pub mod auth;
mod command;
pub mod discovery;
pub mod fabrics;
pub mod identify;
mod ids;
mod key_set;
pub mod log;
mod nqn;
pub mod nvm;
pub mod rdma;
pub mod reservation;
mod sgl;
mod status;
pub mod tcp;
mod text;
pub mod tls;
pub mod vendor;

pub use command::{Arguments, Command, CommandFlags, Completion, Direction};
pub use ids::{Cid, CntlId, Lba, Nsid, Qid};
pub use key_set::{KeyAge, KeyKind, KeySet};
pub use nqn::{Nqn, NqnError};
pub use sgl::{Sgl, SglKind};
pub use status::Status;
pub use text::Text;

/// The namespace ID that stands for every namespace.
pub const ALL_NAMESPACES: u32 = u32::MAX;

/// The unit of transfer limits, in bytes. It is the protocol's page, whatever the machine's is.
pub const PAGE_BYTES: usize = 4096;
