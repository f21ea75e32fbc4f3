//! The pool, the disks and the TCP links, each against a model.

mod disks;
mod links;
mod names;
mod pipes;
mod pool;
