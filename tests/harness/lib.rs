//! The harness of Farblock's end-to-end tests.
//!
//! Everything here panics instead of returning an error, waits no longer than [`DEADLINE`], and
//! cleans up when it is dropped. `docs/internals/testing.md` shows how to write a test.

#![warn(missing_docs)]

mod binaries;
mod bindings;
mod block_device;
mod cable;
pub mod card;
mod ceph;
pub mod data;
pub mod device;
mod fio;
pub mod fixtures;
mod gateways;
mod guest;
mod initiator;
pub mod kernel;
pub mod lab;
mod load;
mod process;
pub mod raw;
mod systemd;
mod target;
mod usage;
mod wait;
mod write_log;

pub use binaries::{binaries, repository};
pub use bindings::{CProgram, python};
pub use block_device::BlockDevice;
pub use cable::Cable;
pub use ceph::Ceph;
pub use farblock_fabric::Transport;
pub use fio::{Fio, fio, fio_engine};
pub use gateways::Gateways;
pub use guest::{Guest, Outcome};
pub use initiator::{Mount, farblock, farblock_as};
pub use load::Load;
pub use process::{Output, Process, Run, Scratch, Signal, run, sh};
pub use systemd::Systemd;
pub use target::{Serve, Target, farblockd};
pub use wait::{DEADLINE, wait_for, wait_until};
pub use write_log::WriteLog;

/// The subsystem that tests serve unless they name another.
pub const NQN: &str = "nqn.2026-12.org.example:test";

/// The host that tests connect as unless they name another.
pub const HOST: &str = "nqn.2026-12.org.example:host";

/// A host that is on no allow-list unless a test puts it there.
pub const OTHER_HOST: &str = "nqn.2026-12.org.example:other-host";

/// Bytes in a kibibyte.
pub const KIB: usize = 1 << 10;

/// Bytes in a mebibyte.
pub const MIB: usize = 1 << 20;
