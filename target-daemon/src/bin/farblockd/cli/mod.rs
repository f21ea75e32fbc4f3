//! The arguments of the subcommands.

pub mod changes;
pub mod common;
mod host;
mod namespace;
pub mod role;
pub mod serve;
mod values;
