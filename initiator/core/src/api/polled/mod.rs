//! The polled API: one [`Queue`] for each thread, on buffers that the NIC knows.
//!
//! It makes no copy on RDMA and allocates nothing for an I/O. Everything else in this crate is
//! built on it.
//!
//! ```
//! # fn main() -> Result<(), farblock::Error> {
//! # mod t { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/all/target.rs")); }
//! # let target = t::Target::new(); let location: farblock::Location = target.url(1).parse()?;
//! use farblock::Options;
//! use farblock::polled::{Operation, Subsystem};
//!
//! let (subsystem, nsid) = Subsystem::locate(&[location], &Options::new())?;
//! let mut queue = subsystem.queue()?;
//! let buffer = queue.buffer(4096).expect("the pool is not empty");
//! queue.submit(nsid, Operation::Read { offset: 0, buffer }, 7);
//! let done = loop {
//!     queue.wait(None);
//!     if let Some(done) = queue.completion() {
//!         break done;
//!     }
//! };
//! done.result?;
//! assert_eq!((done.token, done.buffer.unwrap().len()), (7, 4096));
//! # Ok(()) }
//! ```

mod queue;
mod subsystem;

pub use self::queue::Queue;
pub use self::subsystem::{Subsystem, discover};
pub use crate::discovery::discover_cluster;
pub use crate::io::{Buffer, Completed, Operation};
