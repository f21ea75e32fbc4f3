//! What one reactor has on one RDMA device.
//!
//! As a rule its queue pairs share one protection domain, in which the pool is registered chunk by
//! chunk. A host's reactors for one subsystem share that domain too: see `regions`.
//!
//! A target on iWARP can't have that: it must let a host write to the destination of an RDMA
//! READ, and a key is good for every pair of its domain. There each pair has a domain of its own,
//! and its data passes through `staging`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::adapter::Adapter;
use super::control::Outbox;
use super::objects::{
    Access, CapsuleSlots, CompletionChannel, CompletionQueue, MemoryRegion, ProtectionDomain,
    SharedRecvQueue,
};
use super::sys;
use crate::transport::io::RemoteBuffer;
use crate::{Buf, CHUNK_BYTES, Mapping, Regions, Role};

/// A protection domain, and the keys that a pool and an application's regions have in it.
#[derive(Clone)]
pub(super) struct QpDomain {
    pub domain: Arc<ProtectionDomain>,
    /// The rkey and the lkey of each chunk. They are set before the pool takes the chunk into use.
    chunk_keys: Arc<[AtomicU64]>,
    /// The same for each region.
    region_keys: Arc<[AtomicU64]>,
}

impl QpDomain {
    /// A new domain, or else the one in which `regions` are registered on this device.
    pub(super) fn new(
        adapter: &Arc<Adapter>,
        pool: &Mapping,
        regions: Option<&Arc<Regions>>,
    ) -> io::Result<Self> {
        let chunk_keys = (0..pool.bytes().div_ceil(CHUNK_BYTES)).map(|_| 0.into()).collect();
        let (domain, region_keys) = match regions {
            Some(regions) => regions.domain(adapter)?,
            None => (ProtectionDomain::new(adapter)?, Arc::default()),
        };
        Ok(Self { domain, chunk_keys, region_keys })
    }

    /// Registers the first `bytes` of a chunk.
    pub(super) fn register(
        &self,
        pool: &Arc<Mapping>,
        (chunk, bytes): (usize, usize),
        access: Access,
    ) -> io::Result<MemoryRegion> {
        let range = chunk * CHUNK_BYTES..(chunk * CHUNK_BYTES + bytes).min(pool.bytes());
        let region = MemoryRegion::new(&self.domain, (pool, range), access)?;
        self.chunk_keys[chunk].store(region.keys(), Relaxed);
        Ok(region)
    }

    #[inline(always)]
    fn keys(&self, buffer: &Buf) -> u64 {
        match buffer.region() {
            None => self.chunk_keys[buffer.chunk()].load(Relaxed),
            Some(index) => self.region_keys[index].load(Relaxed),
        }
    }

    #[inline(always)]
    pub(super) fn segment(&self, buffer: &Buf) -> sys::ibv_sge {
        let lkey = self.keys(buffer) as u32;
        sys::ibv_sge { addr: buffer.pointer().as_ptr() as u64, length: buffer.len() as u32, lkey }
    }

    #[inline]
    pub(super) fn remote(&self, buffer: &Buf) -> RemoteBuffer {
        let key = (self.keys(buffer) >> 32) as u32;
        RemoteBuffer { address: buffer.pointer().as_ptr() as u64, key }
    }
}

/// A reactor's pool, as its control thread knows it.
pub(super) struct PoolMap {
    pub mapping: Arc<Mapping>,
    /// The chunks that every device has registered.
    pub chunks: BTreeSet<usize>,
    /// How many shared receives the pool has buffers for, on all devices together.
    pub receive_budget: usize,
    pub regions: Option<Arc<Regions>>,
}

/// The objects that a reactor's queue pairs on one device have in common.
pub(super) struct Device {
    /// No other device of the process has this number.
    pub serial: usize,
    pub adapter: Arc<Adapter>,
    pub channel: Arc<CompletionChannel>,
    /// The protection domain that its queue pairs share. `None` for a target on iWARP.
    pub common: Option<QpDomain>,
    /// The shared receive queue and its capsules: on a target, if the device is fit for that.
    pub srq: Option<(Arc<SharedRecvQueue>, CapsuleSlots)>,
}

/// A device, with what only the control thread uses. It is closed when its last pair is destroyed.
pub(super) struct OpenDevice {
    pub device: Arc<Device>,
    /// How many connections it has.
    pub users: usize,
    /// It has failed, and gets no new connection.
    pub is_retired: bool,
    /// The memory region of each of the pool's chunks.
    pub regions: BTreeMap<usize, MemoryRegion>,
    /// One is added whenever none has room for a new pair, since not every device can resize.
    queues: Vec<Arc<CompletionQueue>>,
    access: Access,
}

impl OpenDevice {
    pub(super) fn open(
        adapter: Arc<Adapter>,
        role: Role,
        pool: &PoolMap,
        outbox: &Arc<Outbox>,
    ) -> io::Result<Self> {
        static OPENED: AtomicUsize = AtomicUsize::new(0);
        if adapter.limits.max_sge < 2 {
            return Err(io::Error::other("the RDMA device cannot gather from two buffers"));
        }
        let common = match (role, adapter.context.is_iwarp()) {
            (Role::Target, true) => None,
            _ => Some(QpDomain::new(&adapter, &pool.mapping, pool.regions.as_ref())?),
        };
        let mut srq = None;
        if let Some(QpDomain { domain, .. }) = common.as_ref().filter(|_| role == Role::Target) {
            let create = |entries| SharedRecvQueue::new(domain, entries);
            let entries = adapter.shared_receives(pool.receive_budget, |it| create(it).is_ok());
            if let entries @ 1.. = entries.min(pool.receive_budget) {
                srq = Some((create(entries)?.into(), CapsuleSlots::new(domain, entries)?));
            }
        }
        let (serial, channel) = (OPENED.fetch_add(1, Relaxed), CompletionChannel::new(&adapter)?);
        adapter.subscribe(serial, outbox);
        let mut open = Self {
            device: Arc::new(Device { serial, adapter, channel, common, srq }),
            users: 0,
            is_retired: false,
            regions: BTreeMap::new(),
            queues: Vec::new(),
            access: if role == Role::Host { Access::RemoteReadWrite } else { Access::Local },
        };
        pool.chunks.iter().try_for_each(|&chunk| open.register(&pool.mapping, chunk))?;
        Ok(open)
    }

    pub(super) fn register(&mut self, pool: &Arc<Mapping>, chunk: usize) -> io::Result<()> {
        if let Some(common) = &self.device.common {
            self.regions.insert(chunk, common.register(pool, (chunk, CHUNK_BYTES), self.access)?);
        }
        Ok(())
    }

    /// Reserves `entries` in a completion queue, so that it can never overflow.
    pub(super) fn reserve(&mut self, entries: usize) -> io::Result<Reservation> {
        let found = self.queues.iter().find(|queue| queue.room.load(Relaxed) >= entries).cloned();
        let queue = found.map_or_else(|| self.add_queue(entries), Ok)?;
        queue.room.fetch_sub(entries, Relaxed);
        Ok(Reservation { queue, entries })
    }

    fn add_queue(&mut self, entries: usize) -> io::Result<Arc<CompletionQueue>> {
        let Device { adapter, channel, srq, .. } = &*self.device;
        // Every shared receive could complete on this one queue.
        let shared = srq.as_ref().map_or(0, |(_, capsules)| capsules.count());
        let wanted = shared + (4096 << self.queues.len().min(4)) - 1;
        let size = (entries + shared).max(wanted.min(adapter.limits.max_cqe as usize));
        let queue = Arc::new(CompletionQueue::new(channel, self.queues.len(), size)?);
        queue.room.fetch_sub(shared, Relaxed);
        self.queues.push(queue.clone());
        Ok(queue)
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        self.device.adapter.unsubscribe(self.device.serial);
    }
}

/// A queue pair's entries in its completion queue.
pub(super) struct Reservation {
    pub queue: Arc<CompletionQueue>,
    entries: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.queue.room.fetch_add(self.entries, Relaxed);
    }
}
