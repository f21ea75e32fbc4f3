//! The arguments of the subcommands.

mod changes;
mod common;
mod host;
mod namespace;
mod role;
mod serve;
mod values;

pub use changes::Changing;
pub use common::DaemonArgs;
pub use role::Role;
pub use serve::Serve;
