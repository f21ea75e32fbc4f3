//! The server of the control API, on a Unix socket that only its owner may use.
//! `farblock-target-api` has the routes, the types and the client.

pub mod control;
pub mod http;
mod service;
mod socket;
mod streams;
#[cfg(test)]
mod tests;

pub use service::{CallQueue, Service, parse_address};
pub use socket::Socket;
