//! `farblockd`, the NVMe over Fabrics target daemon, as a library.
//!
//! It serves the `farblockd` program and its fuzzer, and is not a stable interface. To control a
//! daemon from Rust, use `farblock-target-api`. The data path is in `farblock-target-core`.
//!
//! | Module | Job |
//! |---|---|
//! | [`daemon`] | The life of the process: start, serve, stop. |
//! | [`config`] | What the operator asks for. |
//! | [`state`] | What hosts know each drive as, kept in the state folder. |
//! | [`reconcile`] | Makes the target serve a configuration, at the start and at each change. |
//! | [`volumes`], [`pool`] | Volumes and snapshots, and the storage that they are carved from. |
//! | `gateway` | Serving a pool in Ceph together with other daemons. |
//! | `server`, `metrics` | The control API and Prometheus metrics. |
//! | [`display`], [`log`] | Text for people. |
//! | [`import`] | Converts the configuration of the kernel's target. |

#![forbid(unsafe_code)]

pub mod config;
pub mod daemon;
pub mod display;
mod gateway;
pub mod import;
pub mod log;
mod metrics;
pub mod pool;
mod privileges;
pub mod reconcile;
mod server;
pub mod state;
pub mod sys;
pub mod volumes;
