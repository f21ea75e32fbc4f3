//! Letting connections in. Each listener has an acceptor thread, which also does its TLS handshakes,
//! and DH-HMAC-CHAP has a few threads of its own.

pub(crate) mod acceptor;
pub(crate) mod auth_workers;
mod budget;
mod handshakes;
pub(crate) mod limits;
mod tls_keys;
