//! What the two transports have in common.

pub(crate) mod address;
pub(crate) mod error;
pub(crate) mod host;
pub mod io;
pub(crate) mod lookup;
pub(crate) mod network;
pub(crate) mod slots;
pub(crate) mod target;

/// Which end of its connections a reactor serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Peers cannot reach its pool, and disks use it.
    Target,
    /// Its RDMA peers can read and write all of its pool and of its [`Regions`](crate::Regions).
    Host,
}
