//! libfarblock. The comments of its public items become those of `include/farblock.h`.
//!
//! No panic leaves it: each call runs within [`error::call`], and any work on a connection within
//! [`contain`](farblock_core::bindings::contain), which closes that connection.

// The whole crate implements a C interface.
#![expect(unsafe_code)]
#![expect(clippy::missing_safety_doc, reason = "the header says once what pointers must be")]

mod arguments;
pub mod disk;
pub mod error;

// The header has the modules in this order.
pub mod blocking;
pub mod queue;

/// For a write: end only once the data is on stable media (FUA).
pub const FARBLOCK_DURABLE: u32 = 1;

/// For a registration: the memory is only ever written to the disk, so the target cannot change it.
pub const FARBLOCK_READ_ONLY: u32 = 2;

/// For writing zeroes: keep the blocks' space allocated.
pub const FARBLOCK_NO_DEALLOCATE: u32 = 4;
