//! An NVMe over Fabrics target, over RDMA and TCP.
//!
//! Describe what to serve with [`export`], start a [`Target`], and tell it where to listen.
//!
//! To follow one write through the source, read `worker`, `queue::request`, `commands::media` and
//! `queue::disk`, in that order. `roster` and `gate` decide when it may start.

mod acceptor;
mod admission;
mod ana;
mod catalog;
mod changes;
mod commands;
mod context;
mod controller;
pub mod export;
mod gate;
mod mailbox;
mod plan;
mod queue;
mod reservations;
mod roster;
#[doc(hidden)]
pub mod stepped;
mod target;
mod worker;

pub use ana::AnaState;
pub use catalog::Counters;
pub use changes::ChangeError;
pub use farblock_fabric::{Address, Endpoint, Transport};
pub use farblock_nvme::Nqn;
pub use target::{ControllerInfo, Settings, StartError, StopError, Target};

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(cases) }
}
