//! The settings that are fixed when a target starts, and the workers that follow from them.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::{CHUNK_BYTES, PoolSize, Size, Transport, cores, memlock};

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The cores to run a worker on. Empty for all that the process may use.
    pub cores: Vec<usize>,
    /// The most memory for data in transit, over all workers. By default 256 MiB for each.
    pub buffer_memory: Option<u64>,
    /// The most connections of all hosts together. Each queue is one. By default 262,144.
    pub max_connections: Option<usize>,
    /// The most connections of one host, over all subsystems. By default 16,384.
    pub max_host_connections: Option<usize>,
    /// A target that starts with the identity of an earlier one promises hosts that all of that
    /// one's writes are over, so that they resend at once. All zeroes promises nothing.
    pub identity: [u8; 16],
    /// A file, open for reading and writing and empty at first, in which the target keeps what each
    /// namespace ID has stood for. Without one, a host that resends I/O after a restart reaches
    /// whichever namespace has that ID by then.
    pub id_history: Option<Arc<File>>,
    /// How long a host has to connect, to deliver data that it was asked for, or to take any of the
    /// responses that wait for it. By default 30 s.
    pub host_timeout: Option<Duration>,
    /// How long after its arrival a command fails with a path error, and how long a change waits
    /// for the drives. By default 25 s: after 30 s a host would reset the whole controller, and
    /// with it the I/O of every other namespace.
    pub drive_timeout: Option<Duration>,
}

impl Settings {
    pub(crate) fn timeouts(&self) -> Timeouts {
        Timeouts {
            host: self.host_timeout.unwrap_or(Duration::from_secs(30)),
            drive: self.drive_timeout.unwrap_or(Duration::from_secs(25)),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    pub host: Duration,
    pub drive: Duration,
}

const DEFAULT_WORKER_BYTES: u64 = 256 << 20;

/// Two chunks for the largest Compare, and one for capsules.
const MIN_WORKER_BYTES: u64 = 3 * CHUNK_BYTES as u64;

/// As many chunks as a ring can register.
const MAX_WORKER_BYTES: u64 = 16 << 30;

/// What a worker pins besides its pool: its ring, and its queue pairs' own memory.
const PINNED_OVERHEAD_BYTES: u64 = 1 << 20;

/// How many workers there are, where they run, and how much memory each may use.
pub(crate) struct Plan {
    pub cores: Vec<usize>,
    worker_bytes: u64,
    /// How many of the first workers the memlock limit lets use RDMA.
    pub rdma_workers: usize,
    /// How many bytes each RDMA worker may pin.
    pub rdma_bytes: u64,
}

impl Plan {
    pub(crate) fn new(settings: &Settings, memlock: Option<u64>) -> Result<Self, String> {
        let cores = cores(&settings.cores)?;
        let count = cores.len() as u64;
        let worker_bytes = settings.buffer_memory.map_or(DEFAULT_WORKER_BYTES, |all| all / count);
        if worker_bytes < MIN_WORKER_BYTES {
            let least = Size(MIN_WORKER_BYTES * count);
            return Err(format!(
                "buffer_memory is too small for {count} workers. Raise it to {least} or more, or \
                 name fewer cores"
            ));
        }
        let worker_bytes = worker_bytes.min(MAX_WORKER_BYTES);
        let memlock = memlock.unwrap_or(u64::MAX);
        let overhead =
            PINNED_OVERHEAD_BYTES + memlock::rounding_bytes(16, rustix::param::page_size()) as u64;
        let rdma_workers = count.min(memlock / (MIN_WORKER_BYTES + overhead));
        let share = (memlock / rdma_workers.max(1)).saturating_sub(overhead);
        let rdma_bytes = share.min(worker_bytes);
        Ok(Self { cores, worker_bytes, rdma_workers: rdma_workers as usize, rdma_bytes })
    }

    /// The workers that can use `transport` and run on the cores `near`. If there are none, all
    /// workers that can use it.
    pub(crate) fn workers_for(
        &self,
        transport: Transport,
        near: Option<BTreeSet<usize>>,
    ) -> VecDeque<usize> {
        let able =
            0..if transport == Transport::Rdma { self.rdma_workers } else { self.cores.len() };
        let near = near.unwrap_or_default();
        let chosen = VecDeque::from_iter(able.clone().filter(|&it| near.contains(&self.cores[it])));
        if chosen.is_empty() { able.collect() } else { chosen }
    }

    /// Whether the memlock limit costs RDMA workers or memory.
    pub(crate) fn is_limited_by_memlock(&self) -> bool {
        self.rdma_workers < self.cores.len() || self.rdma_bytes < self.worker_bytes
    }

    /// The size of a worker's pool: all of it, or only as much as the worker may pin.
    pub(crate) fn pool(&self, pinned: bool) -> PoolSize {
        let bytes = if pinned { self.rdma_bytes } else { self.worker_bytes };
        let chunks = bytes as usize / CHUNK_BYTES;
        let capsule_chunks = (chunks / 4).max(1);
        PoolSize {
            transfer_bytes: chunks.saturating_sub(capsule_chunks) * CHUNK_BYTES,
            capsule_bytes: capsule_chunks * CHUNK_BYTES,
        }
    }
}

fn cores(named: &[usize]) -> Result<Vec<usize>, String> {
    let allowed = cores::allowed().map_err(|error| format!("cannot list the cores: {error}"))?;
    match named.iter().find(|core| !allowed.contains(core)) {
        Some(core) => {
            Err(format!("this process cannot run on core {core}. Choose cores among {allowed:?}"))
        }
        None if named.is_empty() => Ok(allowed.into_iter().collect()),
        None => Ok(named.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workers_parts_add_up_to_its_share_of_buffer_memory() {
        for (mebibytes, memlock) in (3..300).zip([None, Some(8 << 20)].into_iter().cycle()) {
            let cores = cores(&[]).unwrap()[..1].into();
            let settings =
                Settings { cores, buffer_memory: Some(mebibytes << 20), ..Settings::default() };
            let plan = Plan::new(&settings, memlock).unwrap();
            let [full, pinned] = [false, true].map(|pinned| plan.pool(pinned));
            let all = full.transfer_bytes + full.capsule_bytes;
            assert_eq!(all as u64, mebibytes << 20);
            assert!((CHUNK_BYTES..=full.capsule_bytes).contains(&pinned.capsule_bytes));
            assert!((2 * CHUNK_BYTES..=full.transfer_bytes).contains(&pinned.transfer_bytes));
        }
    }
}
