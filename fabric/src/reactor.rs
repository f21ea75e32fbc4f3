//! The real [`Io`]: one ring, one pool and the RDMA devices, driven by one thread.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use farblock_nvme::tls::Psk;

use crate::rdma::verbs::{ConnectRequest, Rdma};
use crate::system::fork::Uninherited;
use crate::system::ring::{ForeignCqe, Ring, Source, UserData};
use crate::system::spin::Spin;
use crate::system::waker::EventFdWaker;
use crate::tcp::sockets::{self, SocketTable, Stream};
use crate::transport::io::{
    ConnId, ConnectionEvent, Event, Io, QpId, RemoteBuffer, SocketId, Sockets, Verbs, WorkRequest,
};
use crate::{
    Buf, CHUNK_BYTES, ConnectOptions, Pool, PoolSize, Purpose, Regions, Role, Timestamp, UserSlice,
    memlock,
};

/// How long the pool must go unused before it gives empty chunks back to the kernel.
const TRIM_AFTER: Duration = Duration::from_secs(5);

/// How much of each part of the pool stays registered while there are RDMA connections, so that
/// I/O after an idle spell need not wait for a registration.
const RDMA_FLOOR_BYTES: usize = 2 << 20;

/// How many of the reactors that share a thread may start their pools with a huge page at one time.
/// It speeds large transfers up, but a single small one takes all of it.
const MAX_HUGE_PAGE_PERMITS: usize = 4;

thread_local! {
    /// Each clone is a permit.
    static HUGE_PAGE_PERMITS: Rc<()> = Rc::default();
}

/// How often a spinning thread looks for work between two readings of the clock.
const STEPS_PER_READING: usize = 8;

/// One thread's ring, buffers, sockets and queue pairs.
pub struct Reactor {
    // The pool comes last, because the others refer to its memory until they are dropped.
    rdma: Rdma,
    ring: Ring,
    waker: Arc<EventFdWaker>,
    events: VecDeque<Event>,
    foreign: VecDeque<ForeignCqe>,
    spin: Spin,
    waited_until: Timestamp,
    /// While the caller sleeps in the reactor's place: until when it may.
    deferred_sleep: Option<Timestamp>,
    sockets: SocketTable,
    /// The limits that apply once RDMA pins the pool.
    pinned: PoolSize,
    /// The part of the pool whose next chunks the control thread is registering.
    growing: Option<Purpose>,
    /// A NIC has refused a chunk, so no other is tried before the next trim.
    growth_failed: bool,
    huge_page_permit: Option<Rc<()>>,
    used_since_check: bool,
    trim_at: Timestamp,
    pool: Pool,
}

impl Reactor {
    /// A reactor for the calling thread. Its pool may grow to `size`, but from its first use of
    /// RDMA, which pins all of it, only to `pinned`.
    pub fn new(role: Role, size: PoolSize, pinned: PoolSize) -> io::Result<Self> {
        Self::on(Ring::new(false)?, role, size, pinned)
    }

    /// The same for a thread that waits for other things too, and so [defers](Self::defer_sleep) its
    /// sleeps. Dropping it waits for no device, so its buffers must all be dropped with it.
    ///
    /// A thread may have thousands of these, so one takes little memory until it is busy.
    pub fn sharing_its_thread(role: Role, size: PoolSize, pinned: PoolSize) -> io::Result<Self> {
        let mut reactor = Self::on(Ring::new(true)?, role, size, pinned)?;
        reactor.rdma.shares_thread = true;
        reactor.pool.mapping().start_with_huge_page(false);
        Ok(reactor)
    }

    fn on(mut ring: Ring, role: Role, size: PoolSize, pinned: PoolSize) -> io::Result<Self> {
        let (waker, pool) = (EventFdWaker::new()?, Pool::new(size)?);
        ring.watch(waker.fd(), libc::POLLIN, UserData(Source::Waker, 0));
        // The ring's registrations count against the limit that RDMA can't do without.
        let ample = |limit| limit / 64 >= (pool.chunk_count() * CHUNK_BYTES) as u64;
        if role == Role::Target && memlock::limit().is_none_or(ample) {
            ring.enable_registration(pool.chunk_count());
        }
        Ok(Self {
            rdma: Rdma::new(role),
            ring,
            waker,
            events: VecDeque::new(),
            foreign: VecDeque::new(),
            spin: Spin::default(),
            waited_until: Timestamp::default(),
            deferred_sleep: None,
            sockets: SocketTable::default(),
            pinned,
            growing: None,
            growth_failed: false,
            huge_page_permit: None,
            used_since_check: false,
            trim_at: Timestamp::NEVER,
            pool,
        })
    }

    /// Uses ordinary memory for its buffers: small pages, not registered with the ring.
    pub fn with_plain_memory(mut self) -> Self {
        self.pool.use_huge_pages(false);
        self.ring.disable_registration();
        self
    }

    /// Lets its RDMA peers reach `regions`. This must come before its first connection.
    pub fn with_regions(mut self, regions: Arc<Regions>) -> Self {
        self.rdma.regions = Some(regions);
        self
    }

    /// Makes it sleep as soon as it has nothing to do.
    pub fn without_spinning(mut self) -> Self {
        self.spin = Spin::never();
        self
    }

    /// Whether `buffer` came from this reactor. No other's can be used with its disks or NICs.
    #[inline]
    pub fn owns(&self, buffer: &Buf) -> bool {
        self.pool.owns(buffer)
    }

    /// The ring, for entries of the caller's own.
    pub fn ring(&mut self) -> &mut Ring {
        &mut self.ring
    }

    /// A descriptor that becomes readable when a [deferred sleep](Self::defer_sleep) should end.
    pub fn notifier(&self) -> BorrowedFd<'_> {
        self.ring.descriptor()
    }

    /// As [`Io::allocate`], but waits while memory is being registered. It is not for an I/O loop.
    pub fn allocate_waiting(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        loop {
            let buffer = self.allocate(purpose, bytes);
            if buffer.is_some() || self.growing.is_none() || !self.rdma.wait_for_outcome() {
                return buffer;
            }
            self.take_outcomes();
        }
    }

    /// Makes the next poll only get ready to sleep. [`Self::take_deferred_sleep`] must follow it.
    pub fn defer_sleep(&mut self) {
        self.deferred_sleep = Some(Timestamp::default());
    }

    /// Until when the caller may wait for the [notifier](Self::notifier) before it polls
    /// again. That is in the past if the poll would not have slept.
    pub fn take_deferred_sleep(&mut self) -> Timestamp {
        self.deferred_sleep.take().unwrap_or_default()
    }

    /// Posts and submits what is queued, and collects every completion. Gives what `submit` gives.
    fn step(&mut self, submit: impl FnOnce(&mut Ring) -> bool) -> bool {
        if self.rdma.is_active() {
            self.rdma.advance_teardowns(&mut self.events);
            let is_short = !self.rdma.refill(&mut self.pool, &mut self.events);
            self.rdma.ring_doorbells(&mut self.events);
            if is_short {
                self.grow(Purpose::Capsule);
            }
            if !is_short || self.growing.is_none() {
                self.rdma.start_new_pairs();
            }
        }
        let (has_work, left_over) = (submit(&mut self.ring), self.events.len());
        self.ring.submit();
        self.ring.release_files();
        while let Some(cqe) = self.ring.next_cqe() {
            match cqe.user_data.0 {
                Source::Socket => self.sockets.completed(cqe, &mut self.ring, &mut self.events),
                Source::ConnectionManager => self.rdma.cm_channel_ready(cqe, &mut self.ring),
                Source::CompletionChannel => self.rdma.channel_ready(cqe, &mut self.ring),
                Source::Foreign => {
                    let (token, result) = (cqe.user_data.1 as u64, cqe.result);
                    self.foreign.push_back(ForeignCqe { token, result });
                }
                Source::Waker if !cqe.more => {
                    self.ring.watch(self.waker.fd(), libc::POLLIN, cqe.user_data);
                }
                Source::Waker | Source::Ignored => {}
            }
        }
        self.rdma.poll(left_over, &mut self.events);

        let freed = self.rdma.had_completions() && !self.has_events();
        if self.waker.take_wake() {
            self.take_outcomes();
            self.events.push_back(Event::Woken);
        } else if freed {
            self.events.push_back(Event::Freed);
        }
        has_work
    }

    fn has_events(&self) -> bool {
        !self.events.is_empty() || !self.foreign.is_empty()
    }

    /// Acts on what the control thread has done.
    fn take_outcomes(&mut self) {
        let registered = self.rdma.take_outcomes(&mut self.ring, &mut self.events);
        let Some((count, outcome)) = registered else { return };
        let purpose = self.growing.take().expect("only `grow` registers");
        (0..count).for_each(|_| self.activate(purpose));
        if let Err(error) = outcome {
            tracing::warn!("cannot add buffer memory: {error}");
            self.growth_failed = true;
        }
    }

    /// Spins and then sleeps, until there is an event or `deadline` has passed.
    fn wait(&mut self, deadline: Timestamp) {
        let (idle_since, mut slept) = (Timestamp::now(), false);
        let mut now = idle_since;
        if self.deferred_sleep.is_some() {
            let until = self.prepare_to_sleep(now, deadline).filter(|_| self.ring.is_quiet());
            self.deferred_sleep = Some(until.unwrap_or(now));
            return;
        }
        while now < deadline {
            let spins = self.spin.goes_on(now, idle_since);
            if spins {
                now = self.spin.pause(now, now.since(idle_since));
            } else {
                if let Some(until) = self.prepare_to_sleep(now, deadline) {
                    self.ring.sleep(until.since(now));
                }
                slept = true;
            }
            let has_event = (0..if spins { STEPS_PER_READING } else { 1 }).any(|_| {
                self.step(|_| false);
                self.has_events()
            });
            if has_event {
                break;
            }
            now = Timestamp::now();
        }
        if slept {
            now = Timestamp::now();
            self.spin.woke_after(now.since(idle_since));
        }
        self.waited_until = now;
    }

    /// Asks for a wake-up at the next event, and says until when to sleep. `None` if the thread
    /// must look for work once more.
    fn prepare_to_sleep(&mut self, now: Timestamp, deadline: Timestamp) -> Option<Timestamp> {
        if now >= self.trim_at {
            self.trim(now);
        }
        // A completion that came before the queues were armed raises no event.
        let may_sleep = !self.rdma.arm() && self.waker.prepare_to_sleep();
        may_sleep.then(|| deadline.min(self.trim_at).min(self.rdma.deadline()))
    }

    /// Adds to a part of the pool, if that is possible. True if the memory is there already, and not
    /// on its way from the control thread.
    #[cold]
    fn grow(&mut self, purpose: Purpose) -> bool {
        // A quarter at a time, so that a burst does not wait for one registration after another.
        let count = (self.pool.active_bytes(purpose) / 4).div_ceil(CHUNK_BYTES).max(1);
        let chunks = self.pool.inactive_chunks(purpose).take(count);
        let chunks =
            Vec::from_iter(chunks.filter(|_| !self.growth_failed && self.growing.is_none()));
        if chunks.is_empty() {
            return false;
        }
        self.trim_at = self.trim_at.min(Timestamp::now() + TRIM_AFTER);
        let is_first = purpose == Purpose::Transfer && self.pool.active_bytes(purpose) == 0;
        if is_first && self.rdma.shares_thread {
            self.ask_for_huge_page();
        }
        if self.rdma.is_started() {
            self.growing = Some(purpose);
            self.rdma.register(chunks);
            return false;
        }
        self.activate(purpose);
        true
    }

    fn ask_for_huge_page(&mut self) {
        let take =
            |all: &Rc<()>| (Rc::strong_count(all) <= MAX_HUGE_PAGE_PERMITS).then(|| all.clone());
        self.huge_page_permit =
            self.huge_page_permit.take().or_else(|| HUGE_PAGE_PERMITS.with(take));
        self.pool.mapping().start_with_huge_page(self.huge_page_permit.is_some());
    }

    fn activate(&mut self, purpose: Purpose) {
        let chunk = self.pool.grow(purpose).expect("the pool has room for it");
        self.ring.register(chunk, Some(self.pool.chunk(chunk)));
    }

    /// Grows the pool until it has room for a buffer, if it can.
    #[cold]
    fn grow_for(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        while bytes <= self.pool.limit_bytes(purpose) && self.grow(purpose) {
            if let Some(buffer) = self.pool.take(purpose, bytes) {
                return Some(buffer);
            }
        }
        None
    }

    fn shrink(&mut self, purpose: Purpose) -> bool {
        let Some(chunk) = self.pool.shrink(purpose) else { return false };
        self.rdma.deregister(chunk);
        self.ring.register(chunk, None);
        true
    }

    /// At the first use of RDMA, keeps the pool to what may be pinned.
    fn start_rdma(&mut self) {
        if self.rdma.is_started() {
            return;
        }
        self.pool.lower_limits(self.pinned);
        for purpose in [Purpose::Transfer, Purpose::Capsule] {
            while self.pool.exceeds_limit(purpose) && self.shrink(purpose) {}
        }
        self.rdma.start(&self.pool, self.waker());
    }

    fn trim(&mut self, now: Timestamp) {
        if mem::take(&mut self.used_since_check) || self.growing.is_some() {
            self.trim_at = now + TRIM_AFTER;
        } else {
            let floor = if self.rdma.is_active() { RDMA_FLOOR_BYTES } else { 0 };
            for purpose in [Purpose::Transfer, Purpose::Capsule] {
                while self.pool.active_bytes(purpose) > floor && self.shrink(purpose) {}
            }
            self.growth_failed = false;
            self.huge_page_permit.take_if(|_| self.pool.active_bytes(Purpose::Transfer) == 0);
            let idle = self.pool.active_chunks().next().is_none();
            self.trim_at = if idle { Timestamp::NEVER } else { now + TRIM_AFTER };
        }
    }
}

impl Io for Reactor {
    #[inline]
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn waited_until(&self) -> Timestamp {
        self.waited_until
    }

    #[inline(always)]
    fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        let buffer = self.pool.take(purpose, bytes).or_else(|| self.grow_for(purpose, bytes))?;
        self.used_since_check = true;
        Some(buffer)
    }

    #[inline]
    fn lend(&mut self, memory: UserSlice, region: Option<u16>) -> Buf {
        self.pool.lend(memory, region)
    }

    fn is_growing(&self) -> bool {
        self.growing.is_some()
    }

    #[inline]
    fn capacity(&self, purpose: Purpose) -> usize {
        self.pool.limit_bytes(purpose)
    }

    fn poll(&mut self, deadline: Timestamp) {
        self.poll_with(deadline, |_| false);
    }

    fn poll_with(&mut self, deadline: Timestamp, submit: impl FnOnce(&mut Ring) -> bool) {
        let has_work = self.step(submit);
        let is_idle = !has_work && !self.has_events() && deadline > Timestamp::default();
        self.sockets.busy_poll(is_idle, &mut self.spin, &mut self.ring, &mut self.events);
        if is_idle && !self.has_events() {
            self.wait(deadline);
        }
    }

    /// Inlined, this would have the compiler take a capsule apart, byte by byte.
    #[inline(never)]
    fn event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    #[inline]
    fn foreign_completion(&mut self) -> Option<ForeignCqe> {
        self.foreign.pop_front()
    }

    fn waker(&self) -> Waker {
        self.waker.clone().into()
    }
}

impl Sockets for Reactor {
    type Stream = Stream;

    fn add_socket(&mut self, Stream { socket, tls }: Stream, conn: ConnId) -> io::Result<SocketId> {
        self.sockets.add((Uninherited::open(|| Ok(socket))?, tls), conn, &mut self.ring)
    }

    fn connect_socket(
        &mut self,
        to: SocketAddr,
        options: ConnectOptions,
        conn: ConnId,
    ) -> io::Result<SocketId> {
        let socket = Uninherited::open(|| sockets::connect(to, options))?;
        self.sockets.add((socket, None), conn, &mut self.ring)
    }

    fn start_tls(&mut self, socket: SocketId, psk: &Psk) -> io::Result<()> {
        self.sockets.start_tls(socket, psk)
    }

    fn socket_source(&self, socket: SocketId) -> Option<SocketAddr> {
        self.sockets.source(socket)
    }

    fn receive(&mut self, socket: SocketId, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.sockets.receive(socket, into, &self.spin, &mut self.ring)
    }

    fn send(&mut self, socket: SocketId, from: &[IoSlice<'_>]) -> io::Result<usize> {
        self.sockets.send(socket, from)
    }

    fn close_socket(&mut self, socket: SocketId, abort: bool) {
        let closed = self.sockets.close(socket, abort, &mut self.ring);
        // The caller may give that number to another connection before it has taken every event.
        self.events.retain(|event| {
            !matches!(event, Event::Connection(conn, ConnectionEvent::Socket { .. }) if Some(*conn) == closed)
        });
    }
}

impl Verbs for Reactor {
    type Request = ConnectRequest;

    fn accept(
        &mut self,
        request: ConnectRequest,
        depth: u16,
        private_data: &[u8],
        conn: ConnId,
    ) -> QpId {
        self.start_rdma();
        self.rdma.accept(request, (depth, private_data), conn, &mut self.events)
    }

    fn reject(&mut self, request: ConnectRequest, private_data: &[u8]) {
        self.start_rdma();
        self.rdma.reject(request, private_data);
    }

    fn connect(
        &mut self,
        to: SocketAddr,
        options: ConnectOptions,
        depth: u16,
        private_data: &[u8],
        conn: ConnId,
    ) -> QpId {
        self.start_rdma();
        self.rdma.connect((to, options), depth, private_data, conn)
    }

    fn pair_source(&self, pair: QpId) -> Option<SocketAddr> {
        self.rdma.source(pair)
    }

    fn in_capsule_bytes(&self, pair: QpId) -> usize {
        self.rdma.in_capsule_bytes(pair)
    }

    #[inline(always)]
    fn post(&mut self, pair: QpId, work: WorkRequest) {
        self.rdma.post(pair, work);
    }

    #[inline]
    fn backlog(&self, pair: QpId) -> usize {
        self.rdma.backlog(pair)
    }

    fn progress(&self, pair: QpId) -> Option<u64> {
        self.rdma.progress(pair)
    }

    #[inline]
    fn remote_buffer(&self, pair: QpId, buffer: &Buf) -> RemoteBuffer {
        self.rdma.remote_buffer(pair, buffer)
    }

    fn disconnect(&mut self, pair: QpId) {
        self.rdma.disconnect(pair);
    }
}
