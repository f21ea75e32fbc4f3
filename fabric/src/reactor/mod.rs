//! The real [`Io`]: one ring, one pool and the RDMA devices, driven by one thread.

mod blocking;
#[expect(unsafe_code)]
mod disks;
mod operation;
mod passthrough;
#[expect(unsafe_code)]
pub(crate) mod ring;
mod sockets;
mod spin;
mod waker;

use std::collections::VecDeque;
use std::io;
use std::mem;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use slab::Slab;

use self::ring::{Label, Ring, Source};
use self::spin::Spin;
use self::waker::Bell;
use crate::io::{ConnId, Event, Io, QpId, RemoteBuffer, Verbs, WorkRequest};
use crate::mapping::Mapping;
use crate::verbs::{ConnectRequest, Rdma};
use crate::{Buf, CHUNK_BYTES, Pool, PoolSize, Purpose, Timestamp, memlock};

/// How long the pool must go unused before its empty chunks go back to the kernel.
const TRIM_AFTER: Duration = Duration::from_secs(5);

/// Which end a reactor serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Peers cannot reach its pool, and disks use it.
    Target,
    /// Its RDMA peers can read and write all of its pool, and nothing else.
    Host,
}

/// One thread's ring, buffers, sockets, queue pairs and disks.
pub struct Reactor {
    // The pool comes last, because the others refer to its memory until they are dropped.
    rdma: Rdma,
    ring: Ring,
    bell: Arc<Bell>,
    events: VecDeque<Event>,
    spin: Spin,
    sockets: Slab<sockets::Socket>,
    /// The sockets that are tried in every turn.
    hot: Vec<usize>,
    disks: Slab<disks::Attached>,
    running: Slab<operation::Running>,
    /// Those of them that need an entry on the ring.
    unsent: VecDeque<usize>,
    calls: blocking::CallLimit,
    transfers_at_once: usize,
    zeroes: Rc<Mapping>,
    memory: Memory,
    /// Which chunks are registered with the ring.
    fixed: Vec<bool>,
    pool: Pool,
}

/// When the pool may grow and shrink.
struct Memory {
    pinned: PoolSize,
    use_fixed: bool,
    /// A NIC has refused a chunk, so no other is tried before the next trim.
    stunted: bool,
    used_since_check: bool,
    trim_at: Timestamp,
}

impl Reactor {
    /// A reactor for the calling thread. Its pool may grow to `size`, but from its first use of
    /// RDMA, which pins all of it, only to `pinned`.
    pub fn new(role: Role, size: PoolSize, pinned: PoolSize) -> io::Result<Self> {
        let (mut ring, bell, pool) = (Ring::new()?, Bell::new()?, Pool::new(size)?);
        ring.watch(bell.fd(), libc::POLLIN, Label(Source::Waker, 0));
        // The ring's registrations count against the limit that RDMA can't do without.
        let ample = |limit| limit / 64 >= (pool.chunk_count() * CHUNK_BYTES) as u64;
        let use_fixed = role == Role::Target
            && memlock::limit().is_none_or(ample)
            && ring.reserve_buffers(pool.chunk_count()).is_ok();
        Ok(Self {
            rdma: Rdma::new(role),
            ring,
            bell,
            events: VecDeque::new(),
            spin: Spin::default(),
            hot: Vec::new(),
            sockets: Slab::new(),
            disks: Slab::new(),
            running: Slab::new(),
            unsent: VecDeque::new(),
            calls: blocking::CallLimit::default(),
            transfers_at_once: usize::MAX,
            zeroes: Rc::new(Mapping::new(operation::ZEROES_BYTES)?),
            memory: Memory {
                pinned,
                use_fixed,
                stunted: false,
                used_since_check: false,
                trim_at: Timestamp::NEVER,
            },
            fixed: vec![false; pool.chunk_count()],
            pool,
        })
    }

    /// Makes its buffers like any program's: in small pages, and not registered with the ring.
    pub fn with_plain_memory(mut self) -> Self {
        self.pool.use_huge_pages(false);
        self.memory.use_fixed = false;
        self
    }

    /// Makes it sleep as soon as it has nothing to do.
    pub fn without_spinning(mut self) -> Self {
        self.spin = Spin::never();
        self
    }

    /// Gives the kernel at most `count` reads and writes of each medium at once. The rest wait here,
    /// so that a stalled drive cannot hold a thread of the kernel's for each.
    pub fn with_transfers_at_once(mut self, count: usize) -> Self {
        self.transfers_at_once = count;
        self
    }

    /// Makes it treat every RDMA device as it does one for iWARP, for tests on machines that have
    /// none.
    #[doc(hidden)]
    pub fn as_if_on_iwarp(mut self) -> Self {
        self.rdma.all_are_iwarp = true;
        self
    }

    /// Whether `buffer` came from this reactor. No other's can be used with its disks or NICs.
    pub fn owns(&self, buffer: &Buf) -> bool {
        self.pool.owns(buffer)
    }

    /// One pass over everything that can have news.
    fn step(&mut self) {
        if self.rdma.is_active() {
            self.rdma.settle(&mut self.ring, &mut self.events);
            self.refill_receives();
            self.rdma.ring_doorbells(&mut self.events);
        }
        self.send_operations();
        self.ring.submit();
        while let Some(reaped) = self.ring.reap() {
            match reaped.label.0 {
                Source::Disk => self.disk_completed(reaped),
                Source::Socket => self.socket_changed(reaped),
                Source::ConnectionManager => {
                    self.rdma.manager_ready(
                        reaped,
                        &mut self.ring,
                        &mut self.pool,
                        &mut self.events,
                    );
                }
                Source::CompletionChannel => self.rdma.channel_ready(reaped, &mut self.ring),
                Source::Foreign => {
                    let (token, result) = (reaped.label.1 as u32, reaped.result);
                    self.events.push_back(Event::Foreign { token, result });
                }
                Source::Waker if !reaped.more => {
                    self.ring.watch(self.bell.fd(), libc::POLLIN, reaped.label);
                }
                Source::Waker | Source::Nobody => {}
            }
        }
        self.rdma.poll(&mut self.events);

        let freed = self.rdma.is_stirred() && self.events.is_empty();
        if self.bell.has_rung() {
            self.events.push_back(Event::Woken);
        } else if freed {
            self.events.push_back(Event::Freed);
        }
    }

    /// Posts the receives that have been used, growing the pool for them as far as it can.
    fn refill_receives(&mut self) {
        while !self.rdma.refill(&mut self.pool, &mut self.events) && self.grow(Purpose::Capsule) {}
    }

    fn sleep(&mut self, now: Timestamp, deadline: Timestamp) {
        if now >= self.memory.trim_at {
            self.trim(now);
        }
        // A completion that came before the queues were armed raises no event, so look once more.
        if self.rdma.arm() || !self.unsent.is_empty() {
            return;
        }
        if self.bell.fall_asleep() {
            self.ring.sleep(deadline.min(self.memory.trim_at).min(self.rdma.deadline()).since(now));
        }
    }

    /// Activates and registers one more chunk, if that is possible.
    fn grow(&mut self, purpose: Purpose) -> bool {
        if self.memory.stunted {
            return false;
        }
        let Some(chunk) = self.pool.grow(purpose) else { return false };
        self.memory.trim_at = self.memory.trim_at.min(Timestamp::now() + TRIM_AFTER);
        if let Err(error) = self.rdma.register(&self.pool, chunk) {
            tracing::warn!("cannot add buffer memory: {error}");
            self.memory.stunted = true;
            self.shrink(purpose);
            return false;
        }
        let memory = Some(self.pool.chunk(chunk));
        self.fixed[chunk] = self.memory.use_fixed && self.ring.register(chunk, memory).is_ok();
        true
    }

    fn shrink(&mut self, purpose: Purpose) -> bool {
        let Some(chunk) = self.pool.shrink(purpose) else { return false };
        self.rdma.deregister(chunk);
        if mem::take(&mut self.fixed[chunk]) {
            _ = self.ring.register(chunk, None);
        }
        true
    }

    /// Keeps the pool to what may be pinned.
    fn confine(&mut self) {
        self.pool.confine(self.memory.pinned);
        for purpose in [Purpose::Transfer, Purpose::Capsule] {
            while self.pool.is_overgrown(purpose) && self.shrink(purpose) {}
        }
    }

    fn trim(&mut self, now: Timestamp) {
        if mem::take(&mut self.memory.used_since_check) {
            self.memory.trim_at = now + TRIM_AFTER;
        } else {
            while self.shrink(Purpose::Transfer) || self.shrink(Purpose::Capsule) {}
            self.memory.stunted = false;
            let idle = self.pool.active_chunks().next().is_none();
            self.memory.trim_at = if idle { Timestamp::NEVER } else { now + TRIM_AFTER };
        }
    }
}

impl Io for Reactor {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        loop {
            if let Some(buffer) = self.pool.take(purpose, bytes) {
                self.memory.used_since_check = true;
                return Some(buffer);
            }
            if bytes > self.pool.limit_bytes(purpose) || !self.grow(purpose) {
                return None;
            }
        }
    }

    fn capacity(&self, purpose: Purpose) -> usize {
        self.pool.limit_bytes(purpose)
    }

    fn poll(&mut self, deadline: Timestamp) {
        self.step();
        let is_idle = self.events.is_empty() && deadline > Timestamp::default();
        if !self.hot.is_empty() {
            self.try_hot_sockets(is_idle);
        }
        if !is_idle || !self.events.is_empty() {
            return;
        }
        let (idle_since, mut slept) = (Timestamp::now(), false);
        let mut now = idle_since;
        while self.events.is_empty() && now < deadline {
            if now.since(idle_since) < self.spin.span && self.spin.is_allowed(now) {
                self.spin.pause(now, now.since(idle_since));
            } else {
                self.sleep(now, deadline);
                slept = true;
            }
            self.step();
            now = Timestamp::now();
        }
        if slept {
            self.spin.woke_after(now.since(idle_since));
        }
    }

    fn event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn waker(&self) -> Waker {
        self.bell.clone().into()
    }
}

impl Verbs for Reactor {
    type Request = ConnectRequest;

    fn accept(
        &mut self,
        request: ConnectRequest,
        depth: u16,
        private_data: &[u8],
        owner: ConnId,
    ) -> io::Result<QpId> {
        self.confine();
        let pair = self.rdma.adopt(request, depth, owner, &mut self.ring, &self.pool)?;
        self.refill_receives();
        self.rdma.accept(pair, private_data, &mut self.events);
        Ok(pair)
    }

    fn reject(&mut self, request: ConnectRequest, private_data: &[u8]) {
        request.reject(private_data);
    }

    fn connect(
        &mut self,
        to: SocketAddr,
        depth: u16,
        private_data: &[u8],
        owner: ConnId,
    ) -> io::Result<QpId> {
        self.confine();
        self.rdma.connect(to, depth, private_data, owner, &mut self.ring)
    }

    fn post(&mut self, pair: QpId, work: WorkRequest) {
        self.rdma.post(pair, work);
    }

    fn backlog(&self, pair: QpId) -> usize {
        self.rdma.backlog(pair)
    }

    fn progress(&self, pair: QpId) -> Option<u64> {
        self.rdma.progress(pair)
    }

    fn remote_buffer(&self, pair: QpId, buffer: &Buf) -> RemoteBuffer {
        self.rdma.remote_buffer(pair, buffer)
    }

    fn disconnect(&mut self, pair: QpId) {
        self.rdma.disconnect(pair);
    }
}
