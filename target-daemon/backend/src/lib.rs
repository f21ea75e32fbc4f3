//! The storage behind a namespace.
//!
//! A [`Backend`] is shared among cores, and holds the lock on its storage for as long as it lives.
//! Each worker does its I/O through a [`Channel`] of its own, and keeps those in [`Channels`].
//!
//! | Storage | File | Its I/O |
//! |---|---|---|
//! | A block device | `block_device` | io_uring, with O_DIRECT |
//! | A regular file | `file` | io_uring, with O_DIRECT |
//! | Either, without O_DIRECT | `buffered` | io_uring, and a sync after each durable write |
//! | An NVMe character device | `passthrough` | NVMe commands on io_uring |
//! | A volume's reservation store | `on_demand` | A write and a sync, on a thread |
//! | Memory | `memory` | A copy |
//! | An image in Ceph | [`rbd`] | librbd's own threads |
//!
//! All but the last share `queued`, which orders and bounds one channel's operations. [`drive`] probes
//! and locks local drives and files.

mod backend;
mod block_device;
mod buffered;
mod channel;
mod channels;
pub mod drive;
mod file;
mod geometry;
mod in_flight;
#[expect(unsafe_code)]
mod ioctls;
mod kernel;
mod memory;
mod on_demand;
mod open;
mod passthrough;
#[expect(unsafe_code)]
mod queued;
#[expect(unsafe_code)]
pub mod rbd;

pub use backend::{Abilities, Backend};
pub use channel::{
    Channel, CompletionPort, Completions, DiskCompletion, DiskOperation, DiskRequest, DiskResult,
    LEASE_LAPSED, LEASE_LOST, TOO_LATE,
};
pub use channels::{ChannelId, Channels};
pub use geometry::Geometry;
pub use memory::MemoryDisk;
pub use on_demand::OnDemandStore;
pub use open::{from_file, open};
pub use passthrough::Passthrough;
pub use rustix::io::Errno;
