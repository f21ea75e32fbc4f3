//! What one reactor has on one RDMA device.
//!
//! As a rule its queue pairs share one protection domain, in which the pool is registered chunk by
//! chunk. A target on iWARP can't have that: it must let a host write to the destination of an RDMA
//! READ, and a key is good for every pair of its domain. There each pair has a domain of its own,
//! in which a buffer is registered only while that pair's request has it.

use std::cell::Cell;
use std::io;
use std::ptr::NonNull;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::objects::{
    Access, CompletionChannel, CompletionQueue, Context, MemoryRegion, ProtectionDomain,
};
use super::recv_queue::RecvQueue;
use super::sys;
use crate::transport::io::{RDMA_IN_CAPSULE_BYTES, RemoteBuffer};
use crate::{Buf, Pool, Purpose, Role};

/// The most receives in a shared receive queue. Up to this, it has one for every command that its
/// pairs can send, so that no sender has to try again.
const SHARED_RECEIVES: usize = 4096;

#[derive(Clone, Copy)]
struct Keys {
    local: u32,
    remote: u32,
}

#[derive(Clone)]
pub(super) struct QpDomain {
    pub domain: Rc<ProtectionDomain>,
    /// The keys of each of the pool's chunks that is registered. A private domain has no entries:
    /// only one queue pair uses it, and the pool is not registered in it.
    chunk_keys: Rc<[Cell<Option<Keys>>]>,
}

impl QpDomain {
    fn new(context: Context, chunks: usize) -> io::Result<Self> {
        let chunk_keys = vec![Cell::new(None); chunks].into();
        Ok(Self { domain: ProtectionDomain::new(context)?, chunk_keys })
    }

    #[inline]
    pub(super) fn is_private(&self) -> bool {
        self.chunk_keys.is_empty()
    }

    #[inline(always)]
    fn keys(&self, buffer: &Buf) -> Keys {
        self.chunk_keys[buffer.chunk()].get().expect("every active chunk is registered")
    }

    /// The SGE of `buffer`, with the lkey of its own region if it has one, or else of its chunk's.
    #[inline(always)]
    pub(super) fn segment(&self, buffer: &Buf, own: Option<&MemoryRegion>) -> sys::ibv_sge {
        let lkey = if let Some(region) = own { region.lkey } else { self.keys(buffer).local };
        sys::ibv_sge { addr: buffer.pointer().as_ptr() as u64, length: buffer.len() as u32, lkey }
    }

    #[inline]
    pub(super) fn remote(&self, buffer: &Buf) -> RemoteBuffer {
        RemoteBuffer { address: buffer.pointer().as_ptr() as u64, key: self.keys(buffer).remote }
    }

    /// Registers `buffer` for one work request, if the domain is private. The region must be
    /// dropped before the buffer is used again.
    #[inline]
    pub(super) fn register_privately(
        &self,
        buffer: &mut Buf,
        access: Access,
    ) -> io::Result<Option<Box<MemoryRegion>>> {
        if !self.is_private() {
            return Ok(None);
        }
        // On iWARP the peer says where each segment goes, and a device needn't notice a gap.
        if access != Access::LocalRead {
            buffer.fill(0);
        }
        let memory = NonNull::slice_from_raw_parts(buffer.pointer(), buffer.len());
        Ok(Some(MemoryRegion::new(&self.domain, memory, access)?.into()))
    }
}

/// An open device. It is closed when its last queue pair is destroyed.
pub(super) struct Device {
    pub context: Context,
    pub limits: sys::ibv_device_attr,
    /// Tells this device's watch on the ring from those of earlier ones.
    pub serial: usize,
    /// The reactor's index of each queue pair, by its QP number.
    pub pairs: FxHashMap<u32, usize>,
    /// The sum of their depths.
    pub depth: usize,
    /// The shared receive queue: on a target, if the device has SRQs and RNR retries.
    pub srq: Option<RecvQueue>,
    /// The completion queues. One is added whenever none has room for a new pair, since not every
    /// device can resize.
    pub queues: Vec<CompletionQueue>,
    pub channel: Rc<CompletionChannel>,
    /// The memory region of each of the pool's chunks.
    regions: Vec<Option<MemoryRegion>>,
    /// The protection domain that its queue pairs share. `None` for a target on iWARP.
    common: Option<QpDomain>,
    role: Role,
}

impl Device {
    /// The device takes one part in `sharers` of the memory for shared receives.
    pub(super) fn open(
        context: Context,
        role: Role,
        serial: usize,
        pool: &Pool,
        sharers: usize,
    ) -> io::Result<Self> {
        let limits = context.limits()?;
        if limits.max_sge < 2 {
            return Err(io::Error::other("the RDMA device cannot gather from two buffers"));
        }
        let common = match (role, context.is_iwarp()) {
            (Role::Target, true) => None,
            _ => Some(QpDomain::new(context, pool.chunk_count())?),
        };
        let mut device = Self {
            context,
            limits,
            serial,
            pairs: FxHashMap::default(),
            depth: 0,
            srq: None,
            queues: Vec::new(),
            channel: CompletionChannel::new(context)?,
            regions: (0..pool.chunk_count()).map(|_| None).collect(),
            common,
            role,
        };
        pool.active_chunks().try_for_each(|chunk| device.register(pool, chunk))?;
        // iWARP could not share receives anyway: a message that finds none ends its connection.
        if role == Role::Target
            && let Some(qp_domain) = &device.common
            && limits.max_srq > 0
            && limits.max_srq_sge > 1
        {
            // Of the memory for capsules, requests may hold a quarter and TCP's partial capsules a
            // thirty-second. With these five eighths, some is always left to receive a keep-alive.
            let entries =
                (pool.limit_bytes(Purpose::Capsule) / RDMA_IN_CAPSULE_BYTES * 5 / 8 / sharers)
                    .min(SHARED_RECEIVES)
                    .min(limits.max_srq_wr as usize)
                    .min(limits.max_cqe as usize / 2);
            device.srq = Some(RecvQueue::shared(qp_domain, entries)?);
        }
        Ok(device)
    }

    pub(super) fn register(&mut self, pool: &Pool, chunk: usize) -> io::Result<()> {
        if let Some(QpDomain { domain, chunk_keys }) = &self.common {
            let access = match self.role {
                Role::Host => Access::RemoteReadWrite,
                Role::Target => Access::LocalWrite,
            };
            let region = MemoryRegion::new(domain, pool.chunk(chunk), access)?;
            chunk_keys[chunk].set(Some(Keys { local: region.lkey, remote: region.rkey }));
            self.regions[chunk] = Some(region);
        }
        Ok(())
    }

    pub(super) fn qp_domain(&self) -> io::Result<QpDomain> {
        match &self.common {
            Some(common) => Ok(common.clone()),
            None => QpDomain::new(self.context, 0),
        }
    }

    pub(super) fn deregister(&mut self, chunk: usize) {
        self.common.iter().for_each(|common| common.chunk_keys[chunk].set(None));
        self.regions[chunk] = None;
    }

    /// Whether SEND_WITH_INV works. Soft-iWARP advertises it, but refuses the request. Without it,
    /// a host invalidates its own key.
    pub(super) fn can_invalidate(&self) -> bool {
        self.common.is_some()
            && self.limits.device_cap_flags & sys::IBV_DEVICE_MEM_MGT_EXTENSIONS != 0
    }

    /// A completion queue that has room for `entries` more, so that it can never overflow.
    pub(super) fn queue_with_room(&mut self, entries: usize) -> io::Result<usize> {
        if let Some(found) = self.queues.iter().position(|queue| queue.room >= entries) {
            return Ok(found);
        }
        // Every shared receive could complete on this one queue.
        let srq = self.srq.as_ref().map_or(0, RecvQueue::entries);
        let wanted = srq + (4096 << self.queues.len().min(4)) - 1;
        let size = (entries + srq).max(wanted.min(self.limits.max_cqe as usize));
        let mut queue = CompletionQueue::new(self.context, &self.channel, self.queues.len(), size)?;
        queue.room -= srq;
        self.queues.push(queue);
        Ok(self.queues.len() - 1)
    }
}
