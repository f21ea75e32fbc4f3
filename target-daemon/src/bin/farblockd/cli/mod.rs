//! The arguments of the subcommands.

mod backup;
pub mod changes;
pub mod common;
pub mod host;
mod namespace;
pub mod pool;
pub mod role;
pub mod serve;
pub mod snapshot;
mod values;
pub mod volume;
