//! What one reactor has on one RDMA device.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use super::inbox::{Destination, Inbox};
use super::objects::{CompletionChannel, CompletionQueue, Context, Domain, Region, SharedQueue};
use super::sys;
use crate::io::{RDMA_IN_CAPSULE_BYTES, Remote};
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

    pub(super) fn segment(&self, buffer: &Buf) -> sys::ibv_sge {
        let addr = buffer.pointer().as_ptr() as u64;
        sys::ibv_sge { addr, length: buffer.len() as u32, lkey: self.region(buffer).local_key }
    }

    pub(super) fn remote(&self, buffer: &Buf) -> Remote {
        Remote { address: buffer.pointer().as_ptr() as u64, key: self.region(buffer).remote_key }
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
    pub shared: Option<(SharedQueue, Inbox)>,
    /// Another is added whenever none has room for a new pair, since not every device can resize.
    pub queues: Vec<CompletionQueue>,
    pub channel: Rc<CompletionChannel>,
    pub keys: Keys,
    pub domain: Rc<Domain>,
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
            domain: Domain::new(context)?,
            role,
        };
        pool.active_chunks().try_for_each(|chunk| device.register(pool, chunk))?;
        // On iWARP, a message that finds no receive ends its connection.
        if role == Role::Target
            && !context.is_iwarp()
            && limits.max_srq > 0
            && limits.max_srq_sge > 1
        {
            // Requests keep up to a quarter of that memory, and admin commands need some too.
            let entries =
                (pool.limit_bytes(Purpose::Capsule) / RDMA_IN_CAPSULE_BYTES * 5 / 8 / sharers)
                    .min(SHARED_RECEIVES)
                    .min(limits.max_srq_wr as usize)
                    .min(limits.max_cqe as usize / 2);
            let queue = SharedQueue::new(&device.domain, entries)?;
            let inbox = Inbox::new(&device, Destination::Shared(queue.raw), entries, true)?;
            device.shared = Some((queue, inbox));
        }
        Ok(device)
    }

    pub(super) fn register(&mut self, pool: &Pool, chunk: usize) -> io::Result<()> {
        let remote = match self.role {
            Role::Host => sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE,
            // iWARP delivers the answer to an RDMA READ as a write by the peer.
            Role::Target if self.context.is_iwarp() => sys::IBV_ACCESS_REMOTE_WRITE,
            Role::Target => 0,
        };
        let access = sys::IBV_ACCESS_LOCAL_WRITE | remote;
        self.keys.0[chunk] = Some(Region::new(&self.domain, pool.chunk(chunk), access)?);
        Ok(())
    }

    pub(super) fn deregister(&mut self, chunk: usize) {
        self.keys.0[chunk] = None;
    }

    pub(super) fn can_invalidate(&self) -> bool {
        self.limits.device_cap_flags & sys::IBV_DEVICE_MEM_MGT_EXTENSIONS != 0
    }

    /// A completion queue that has room for `entries` more, so that it can never overflow.
    pub(super) fn queue_with_room(&mut self, entries: usize) -> io::Result<usize> {
        if let Some(found) = self.queues.iter().position(|queue| queue.room >= entries) {
            return Ok(found);
        }
        // Every shared receive could complete on this one queue.
        let shared = self.shared.as_ref().map_or(0, |(_, inbox)| inbox.entries());
        let wanted = shared + (4096 << self.queues.len().min(4)) - 1;
        let size = (entries + shared).max(wanted.min(self.limits.max_cqe as usize));
        let mut queue = CompletionQueue::new(self.context, &self.channel, self.queues.len(), size)?;
        queue.room -= shared;
        self.queues.push(queue);
        Ok(self.queues.len() - 1)
    }
}
