//! An NVMe over Fabrics target, over RDMA and TCP.
//!
//! Describe what to serve with [`export`], start a [`Target`], and tell it where to listen.
//!
//! To follow one write through the source, read `worker`, `queue::request`, `commands::media` and
//! `roster`, in that order.

mod acceptor;
mod admission;
mod catalog;
mod commands;
mod context;
mod controller;
pub mod export;
mod mailbox;
mod plan;
mod queue;
mod roster;
#[doc(hidden)]
pub mod stepped;
mod target;
mod worker;

pub use catalog::Counters;
pub use farblock_fabric::{Address, Endpoint, Transport};
pub use farblock_nvme::Nqn;
pub use target::{ControllerInfo, Settings, StartError, StopError, Target};
