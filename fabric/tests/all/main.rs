//! The pool and the TCP connections, each against a model.

mod links;
mod names;
mod pipes;
mod pool;
