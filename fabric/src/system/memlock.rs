//! How much memory this process may pin, which registering it with a NIC or a ring does.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::Size;

/// Half of less than this would not even do for one device.
const LEAST_SHARED: u64 = 8 << 20;

/// Raises the limits on pinned memory and on open files as far as the process may. Whatever later
/// runs into one of them names it.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

/// The limit in bytes. `None` if there is none.
pub fn limit() -> Option<u64> {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}

/// How much a process may register with each RDMA device. Memory counts once for each device that
/// it is registered with, and a failover needs room for a second.
pub fn limit_per_device() -> Option<u64> {
    let devices = std::fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count);
    limit().map(|bytes| if devices > 1 { (bytes / 2).max(bytes.min(LEAST_SHARED)) } else { bytes })
}

/// How much more a thread with `pairs` queue pairs pins with pages of `page_bytes` than with pages
/// of 4 KiB, at most. However small a pinned area is, it counts as whole pages.
pub fn rounding_bytes(pairs: usize, page_bytes: usize) -> usize {
    // A pair has capsules to send, capsules to receive, and its provider's queues. The thread has a
    // completion queue, a shared receive queue with its capsules, and a page of doorbells.
    (3 * pairs + 4) * page_bytes.saturating_sub(4096)
}

/// What to tell a user whose limit is too low.
pub fn advice() -> String {
    match limit() {
        Some(bytes) => format!(
            "the memlock limit of {} is too low for RDMA. Raise it with `ulimit -l unlimited`, or \
             with LimitMEMLOCK=infinity in the service's unit",
            Size(bytes)
        ),
        None => "the machine or the RDMA device is out of memory".into(),
    }
}
