//! Letting connections in. Each listener has an acceptor thread, and authentication has a few
//! threads of its own.

pub(crate) mod acceptor;
pub(crate) mod auth_workers;
pub(crate) mod limits;
