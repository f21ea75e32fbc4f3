//! This machine's block devices and files: what they are, who uses them, and locking them.
//!
//! Everything here can block, so no worker calls it.

pub(crate) mod cache;
mod extent;
pub mod generic;
pub mod health;
mod info;
mod lock;
mod refusal;
mod sysfs;
#[cfg(test)]
mod tests;
mod timeout;
#[expect(unsafe_code)]
mod truncation;
mod users;
mod zero;

pub use extent::{Extent, ExtentMap};
pub use info::{
    BLOCK_BYTES, DriveInfo, Fingerprint, Modified, check_kind, is_block_size, is_hole_from,
};
pub use lock::{LOCK_TIMEOUT, await_release, create, draft_of, lock};
pub use refusal::Refusal;
pub use timeout::with_timeout;
pub use truncation::TruncationWatch;
pub use users::{User, Users, is_dying};
pub use zero::{is_zero, zero};
