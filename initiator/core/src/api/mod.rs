//! What callers hold. [`polled`] is the base: the async and blocking APIs post their requests to
//! `workers`, each of which drives one polled queue.

#[expect(unsafe_code)]
pub mod blocking;
pub(crate) mod claim;
pub(crate) mod names;
mod namespace;
pub(crate) mod paths;
pub mod polled;
pub(crate) mod resolve;
pub(crate) mod shared_thread;
mod stream;
mod transfer;
pub(crate) mod workers;

pub use self::namespace::{Namespace, discover, discover_cluster};
pub use self::stream::Stream;
pub use self::transfer::Transfer;
