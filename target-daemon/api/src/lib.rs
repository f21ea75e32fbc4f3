//! The control API of `farblockd`: JSON over HTTP on a Unix socket.
//!
//! A [`Client`] reads the [`Status`] of a daemon and sends it a [`Change`]. When the daemon
//! refuses a call, the [`Error`] has an [`ErrorCode`] that a program can act on.
//! `examples/add_volume.rs` shows all of this.

mod change;
mod client;
pub mod cluster;
mod error;
pub mod pipe;
pub mod routes;
pub mod socket;
pub mod status;
pub mod volume;

pub use farblock_nvme::{Nqn, Nsid};

pub use change::{Action, Adoption, AnaChange, Change, Flags, Item, Keys, Outcome};
pub use client::{CHANGE_TIMEOUT, Client, ClientError, Export, REQUEST_TIMEOUT};
pub use error::{Error, ErrorCode};
pub use status::Status;
