//! What the C and Python bindings need beyond the library's API. This is not a stable API.

mod code;
mod options;

use std::os::fd::BorrowedFd;

pub use farblock_fabric::fork::{Process, ProcessBound};
pub use farblock_fabric::{RegionCache, Registration, UserSlice};
use farblock_nvme::Nsid;

pub use self::code::Code;
pub use self::options::{parse_deadline, parse_keep_alive, parse_options};
use crate::api::Namespace;
pub use crate::api::Transfer;
use crate::api::polled::{Queue, Subsystem};
pub use crate::api::workers::{Request, Workers};
use crate::io::IoKind;
pub use crate::types::Loan;
pub use crate::types::thread::thread_panicked;
use crate::types::{Error, Location, NamespaceDigest, Result};

/// Refuses a build in which a panic would end the caller's process.
pub fn require_unwinding() -> Result<()> {
    let text = "this library was built to abort on a panic. Build it with `--profile bindings`";
    if cfg!(panic = "unwind") { Ok(()) } else { Err(Error::System(text.into())) }
}

/// Runs `work`, unless the connection is a parent process's or has met a panic. A panic in `work`
/// closes the connection, and becomes an error.
#[inline]
pub fn contain<T>(subsystem: &Subsystem, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let session = subsystem.own_session()?;
    if session.has_panicked() { Err(thread_panicked()) } else { session.contain(work)? }
}

/// Whether a panic has closed the connection.
#[inline]
pub fn has_panicked(subsystem: &Subsystem) -> bool {
    subsystem.session().has_panicked()
}

/// Refuses a request as starting it would.
pub fn check(namespace: &Namespace, request: &Request) -> Result<()> {
    namespace.check(request)
}

/// A name for a namespace's data, which is the same in every process.
pub fn identity(subsystem: &Subsystem, nsid: u32) -> Result<u128> {
    Ok(NamespaceDigest::of(&subsystem.info().nqn, &subsystem.namespace(nsid)?).0.as_u128())
}

/// `locations` with the subsystem's full NQN in place of the names that led to it.
pub fn with_full_nqn(subsystem: &Subsystem, locations: &[String]) -> Result<Vec<String>> {
    let nqn = subsystem.info().nqn;
    let rewrite = |text: &String| {
        let location: Location = text.parse()?;
        Ok(match location.nqn().filter(|name| **name != nqn) {
            Some(_) => location.with_nqn(nqn.clone()).to_string(),
            None => text.clone(),
        })
    };
    locations.iter().map(rewrite).collect()
}

/// Registers memory, which must stay on loan until the result has been dropped.
pub fn register(subsystem: &Subsystem, memory: UserSlice) -> Result<Registration> {
    subsystem.register_slice(memory)
}

/// Registers part of a dma-buf. The result has the addresses that stand for it.
pub fn register_dma_buf(
    subsystem: &Subsystem,
    file: BorrowedFd<'_>,
    offset: u64,
    bytes: usize,
) -> Result<Registration> {
    subsystem.register_file(file, offset, bytes)
}

/// A list of the connection's regions for the calling thread.
pub fn regions(subsystem: &Subsystem) -> RegionCache {
    RegionCache::new(subsystem.session().regions.clone())
}

/// Queues a read into `slices`, or with `durable` a write of them. The queue must not be a parent
/// process's.
#[inline]
pub fn submit(
    queue: &mut Queue,
    (nsid, offset): (u32, u64),
    (slices, durable): (&[UserSlice], Option<bool>),
    token: u64,
) {
    let kind = durable.map_or(IoKind::Read, |durable| IoKind::Write { durable });
    queue.engine.start_with_slices((Nsid(nsid), kind, offset), slices, token);
}
