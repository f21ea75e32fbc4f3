//! The protocol code, for a caller that brings its own [`Io`](farblock_fabric::io::Io) and
//! threads. [`polled`](crate::polled) drives it with a reactor, and the simulator in memory.
//!
//! A [`Session`] is one connected subsystem. One thread polls its admin task ([`run_admin`]), and
//! each thread that does I/O polls an [`Engine`]. This is not a stable API.

pub use crate::control::{Executor, attend as run_admin, discovering as read_discovery_log};
pub use crate::engine::Engine;
pub use crate::orphans::OrphanRegistry;
pub use crate::session::{ClaimState, ConnectParams, Session};
