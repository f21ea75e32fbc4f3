//! Farblock's per-core reactor, its buffers, and the RDMA and TCP transports for both ends.
//!
//! [`io::Io`] is the seam. Below it, [`Reactor`] drives io_uring and the verbs library. Above it,
//! [`target::Connection`] and [`host::Connection`] move capsules and data without touching a socket, a disk or
//! a clock themselves.
//!
//! This crate serves `farblock` and `farblock-target`. Only what they re-export is stable.

mod address;
#[expect(unsafe_code)]
mod buffer;
#[expect(unsafe_code)]
mod calls;
pub mod cores;
mod disk;
mod error;
pub mod host;
pub mod io;
mod kernel;
pub mod key_file;
mod listener;
mod lookup;
#[expect(unsafe_code)]
mod mapping;
pub mod memlock;
pub mod numa;
mod pool;
mod printable;
mod reactor;
mod size;
pub mod smart;
pub mod target;
mod tcp;
mod time;
#[expect(unsafe_code)]
mod truncation;
mod verbs;

pub use address::{Address, AddressError, Endpoint, Transport};
pub use buffer::{Account, Buf, SplitBuffer};
pub use disk::{Disk, Medium, Passthrough};
pub use error::ConnectionError;
pub use listener::Listener;
pub use lookup::Lookup;
pub use mapping::MemoryDisk;
pub use pool::{CHUNK_BYTES, Pool, PoolSize, Purpose};
pub use printable::printable;
pub use reactor::{Reactor, Role};
pub use size::{Size, SizeError};
pub use tcp::ReadBuffer;
pub use time::Timestamp;
pub use truncation::TruncationWatch;
pub use verbs::survey;
