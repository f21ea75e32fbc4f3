//! Farblock's per-core reactor, its buffers, and the RDMA and TCP transports for both ends.

mod address;
mod disk;
mod mapping;
mod size;

pub use address::{Address, AddressError, Endpoint, Transport};
pub use disk::{Disk, MemoryDisk};
pub use size::{Size, SizeError};
