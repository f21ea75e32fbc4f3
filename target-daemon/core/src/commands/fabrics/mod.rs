//! The Fabrics commands that let a queue in: Connect, and Authentication Send and Receive.

pub(crate) mod auth;
pub(crate) mod connect;
