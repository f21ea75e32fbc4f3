//! Farblock's per-core reactor, its buffers, and the RDMA and TCP transports for both ends.
//!
//! [`io::Io`] divides protocol code from the machine. [`Reactor`] implements it with io_uring and
//! the verbs library, and the simulator implements it with neither. [`target::Connection`] and
//! [`host::Connection`] move capsules and data through it, and touch no socket or clock themselves.
//!
//! Each folder uses only those above it:
//!
//! | Folder | Holds |
//! |---|---|
//! | `memory` | A thread's buffer pool, and slices of an application's own memory |
//! | `system` | The ring, the clock, cores, limits, and files that both programs read |
//! | `transport` | What the transports share: addresses, errors, events and `Io` |
//! | `tcp`, `rdma` | One transport each, for the host and the target |
//! | `reactor` | The event loop |
//! | `connection` | One connection or listener, on either transport |
//!
//! This crate serves `farblock` and `farblock-target`. Only what they re-export is stable.

mod connection;
mod memory;
mod rdma;
mod reactor;
mod system;
mod tcp;
mod transport;

pub use connection::listener::Listener;
pub use connection::{host, target};
pub use memory::buffer::{Account, Buf, CHUNK_BYTES, Purpose, SplitBuffer};
pub use memory::mapping::Mapping;
pub use memory::pool::{Pool, PoolSize};
pub use memory::user::UserSlice;
pub use rdma::verbs::regions::{MAX_REGIONS, Region, RegionCache, Regions, Registration};
pub use rdma::verbs::survey;
pub use reactor::Reactor;
pub use system::blocking::{BlockingJob, BlockingPool};
pub use system::printable::{columns, printable};
pub use system::ring::{ForeignCqe, KeptFile, Ring};
pub use system::size::{Size, SizeError};
pub use system::spin::Spin;
pub use system::time::{Timestamp, parse_time};
pub use system::{cores, fork, key_file, memlock, numa};
pub use tcp::sockets::Stream;
pub use tcp::{ReadBuffer, tls};
pub use transport::address::{Address, AddressError, Endpoint, Transport};
pub use transport::error::ConnectionError;
pub use transport::lookup::Lookup;
pub use transport::network::{
    AckTimeout, ConnectOptions, NetworkOptions, Source, address_fault, interface_with, parse_tos,
};
pub use transport::{Role, io};
