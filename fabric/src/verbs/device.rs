//! What one reactor has on one RDMA device.
//!
//! As a rule its queue pairs share one protection domain, in which the pool is registered chunk by
//! chunk. A target on iWARP can't have that: it must let a host write to the destination of an RDMA
//! READ, and a key is good for every pair of its domain. There each pair has a domain of its own,
//! in which a buffer is registered only while that pair's request has it.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use super::inbox::Inbox;
use super::objects::{Access, CompletionChannel, CompletionQueue, Context, Domain, Region};
use super::sys;
use crate::io::{RDMA_IN_CAPSULE_BYTES, RemoteBuffer};
use crate::{Buf, Pool, Purpose, Role};

/// The most receives in a shared receive queue. Up to this, it has one for every command that its
/// pairs can send, so that no sender has to try again.
const SHARED_RECEIVES: usize = 4096;

/// The pool's chunks, as one device knows them.
pub(super) struct Keys(Vec<Option<Region>>);

impl Keys {
    fn region(&self, buffer: &Buf) -> &Region {
        self.0[buffer.chunk()].as_ref().expect("every active chunk is registered")
    }

    /// Names `buffer` by its own region if it has one, and otherwise by its chunk's.
    pub(super) fn segment(&self, buffer: &Buf, own: Option<&Region>) -> sys::ibv_sge {
        let lkey = own.unwrap_or_else(|| self.region(buffer)).local_key;
        sys::ibv_sge { addr: buffer.pointer().as_ptr() as u64, length: buffer.len() as u32, lkey }
    }

    pub(super) fn remote(&self, buffer: &Buf) -> RemoteBuffer {
        RemoteBuffer {
            address: buffer.pointer().as_ptr() as u64,
            key: self.region(buffer).remote_key,
        }
    }
}

/// The protection domain of a queue pair.
#[derive(Clone)]
pub(super) struct Scope {
    pub domain: Rc<Domain>,
    /// It is this pair's alone, and has none of the pool's chunks.
    is_private: bool,
}

impl Scope {
    /// The region that `buffer` needs for one request, if its chunk's won't do.
    #[inline]
    pub(super) fn admit(
        &self,
        buffer: &mut Buf,
        access: Access,
    ) -> io::Result<Option<Box<Region>>> {
        if !self.is_private {
            return Ok(None);
        }
        // On iWARP the peer says where each segment goes, and a device needn't notice a gap.
        if access != Access::Nothing {
            buffer.fill(0);
        }
        Region::of_buffer(&self.domain, buffer, access).map(|region| Some(region.into()))
    }
}

/// It lives for as long as it has a queue pair.
pub(super) struct Device {
    pub context: Context,
    pub limits: sys::ibv_device_attr,
    /// Tells this device's watch on the ring from those of earlier ones.
    pub serial: usize,
    /// Each queue pair's place in the reactor, by its number.
    pub pairs: BTreeMap<u32, usize>,
    /// The sum of their depths.
    pub depth: usize,
    /// On a target, where the device can share receives and a sender can wait for one.
    pub shared: Option<Inbox>,
    /// Another is added whenever none has room for a new pair, since not every device can resize.
    pub queues: Vec<CompletionQueue>,
    pub channel: Rc<CompletionChannel>,
    pub keys: Keys,
    /// What its pairs share. `None` for a target on iWARP.
    common: Option<Scope>,
    role: Role,
}

impl Device {
    /// The device takes one part in `sharers` of the memory for shared receives.
    pub(super) fn open(
        (context, is_iwarp): (Context, bool),
        role: Role,
        serial: usize,
        pool: &Pool,
        sharers: usize,
    ) -> io::Result<Self> {
        let limits = context.limits()?;
        if limits.max_sge < 2 {
            return Err(io::Error::other("the RDMA device cannot gather from two buffers"));
        }
        let common = match (role, is_iwarp) {
            (Role::Target, true) => None,
            _ => Some(Scope { domain: Domain::new(context)?, is_private: false }),
        };
        let mut device = Self {
            context,
            limits,
            serial,
            pairs: BTreeMap::new(),
            depth: 0,
            shared: None,
            queues: Vec::new(),
            channel: CompletionChannel::new(context)?,
            keys: Keys((0..pool.chunk_count()).map(|_| None).collect()),
            common,
            role,
        };
        pool.active_chunks().try_for_each(|chunk| device.register(pool, chunk))?;
        // iWARP could not share receives anyway: a message that finds none ends its connection.
        if role == Role::Target
            && let Some(scope) = &device.common
            && limits.max_srq > 0
            && limits.max_srq_sge > 1
        {
            // Requests keep up to a quarter of that memory, and admin commands need some too.
            let entries =
                (pool.limit_bytes(Purpose::Capsule) / RDMA_IN_CAPSULE_BYTES * 5 / 8 / sharers)
                    .min(SHARED_RECEIVES)
                    .min(limits.max_srq_wr as usize)
                    .min(limits.max_cqe as usize / 2);
            device.shared = Some(Inbox::shared(context, scope, entries)?);
        }
        Ok(device)
    }

    pub(super) fn register(&mut self, pool: &Pool, chunk: usize) -> io::Result<()> {
        if let Some(Scope { domain, .. }) = &self.common {
            let access = match self.role {
                Role::Host => Access::PeerReadsAndWrites,
                Role::Target => Access::Fill,
            };
            self.keys.0[chunk] = Some(Region::of_chunk(domain, pool, chunk, access)?);
        }
        Ok(())
    }

    /// The domain for a new pair.
    pub(super) fn scope(&self) -> io::Result<Scope> {
        match &self.common {
            Some(common) => Ok(common.clone()),
            None => Ok(Scope { domain: Domain::new(self.context)?, is_private: true }),
        }
    }

    pub(super) fn deregister(&mut self, chunk: usize) {
        self.keys.0[chunk] = None;
    }

    /// Soft-iWARP says that it can, but refuses the request. A host then invalidates its own key.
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
        let shared = self.shared.as_ref().map_or(0, Inbox::entries);
        let wanted = shared + (4096 << self.queues.len().min(4)) - 1;
        let size = (entries + shared).max(wanted.min(self.limits.max_cqe as usize));
        let mut queue = CompletionQueue::new(self.context, &self.channel, self.queues.len(), size)?;
        queue.room -= shared;
        self.queues.push(queue);
        Ok(self.queues.len() - 1)
    }
}
