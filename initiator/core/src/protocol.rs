//! The protocol code, for a caller that brings its own [`Io`](farblock_fabric::io::Io) and
//! threads. [`polled`](crate::polled) drives it with a reactor, and the simulator in memory.
//!
//! A [`Session`] is one connected subsystem. One thread polls its admin task ([`run_admin`]), and
//! each thread that does I/O polls an [`Engine`]. This is not a stable API.

pub use crate::admin::{Executor, run_admin};
pub use crate::discovery::read_discovery_log;
pub use crate::fencing::OrphanRegistry;
pub use crate::io::Engine;
pub use crate::session::{ClaimState, Session};
pub use crate::types::ConnectParams;
