//! An NVMe over Fabrics target, over RDMA and TCP.
//!
//! Describe what to serve with [`export`], start a [`Target`], and tell it where to listen.
//! [`Target::reconfigure`] and [`Target::bind`] change it while it runs.
//!
//! To follow one write through the source, read `worker`, `queue::request`, `commands::media` and
//! `queue::disk`, in that order. `roster` and `gate` decide when it may start.

#![forbid(unsafe_code)]

mod acceptor;
mod admission;
mod ana;
mod aside;
mod catalog;
mod census;
mod changes;
mod checks;
mod commands;
mod context;
mod controller;
pub mod export;
mod gate;
mod health;
mod holds;
mod id_history;
mod inspect;
mod listeners;
mod mailbox;
mod offline;
mod pacing;
mod plan;
mod queue;
mod reservations;
mod roster;
#[doc(hidden)]
pub mod stepped;
mod tally;
mod target;
mod tenant;
mod usage;
mod verifier;
mod worker;

pub use ana::AnaState;
pub use changes::ChangeError;
pub use farblock_fabric::{Address, Endpoint, Transport};
pub use farblock_nvme::Nqn;
pub use inspect::{ControllerInfo, QueueInfo, Registrant, ReservationInfo};
pub use listeners::NewListeners;
pub use tally::{Counters, Latency};
pub use target::{Settings, StartError, StopError, Target};
