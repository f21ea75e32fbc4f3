//! The Fabrics commands: Connect, Property Get and Set, and Authentication Send and Receive.

pub(crate) mod auth;
pub(crate) mod connect;
pub(crate) mod properties;
