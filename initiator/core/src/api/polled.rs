//! The polled API: one [`Queue`] for each thread, on buffers that the NIC knows.
//!
//! It makes no copy on RDMA and allocates nothing for an I/O. Everything else in this crate is
//! built on it.
//!
//! ```
//! # fn main() -> Result<(), farblock::Error> {
//! # mod t { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/all/target.rs")); }
//! # let target = t::Target::new(); let location: farblock::Location = target.url(1).parse()?;
//! use farblock::Options;
//! use farblock::polled::{Operation, Subsystem};
//!
//! let (subsystem, nsid) = Subsystem::locate(&[location], &Options::new())?;
//! let mut queue = subsystem.queue()?;
//! let buffer = queue.buffer(4096).expect("the pool is not empty");
//! queue.submit(nsid, Operation::Read { offset: 0, buffer }, 7);
//! let done = loop {
//!     queue.wait(None);
//!     if let Some(done) = queue.completion() {
//!         break done;
//!     }
//! };
//! done.result?;
//! assert_eq!((done.token, done.buffer.unwrap().len()), (7, 4096));
//! # Ok(()) }
//! ```

use std::fmt;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread::{self, ThreadId};
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_fabric::{CHUNK_BYTES, PoolSize, Purpose, Reactor, Role, Timestamp, memlock};
use farblock_nvme::Nsid;

use crate::admin::run_admin;
pub use crate::discovery::discover_cluster;
use crate::discovery::read_discovery_log;
use crate::fencing::{Journal, Lease, OrphanRegistry};
use crate::io::{BlockIo, Engine, IoKind, MAX_OPERATIONS};
pub use crate::io::{Buffer, Completed, Operation};
use crate::session::{AdminCallback, ControlMessage, Session};
use crate::types::reservation::Notice;
use crate::types::{
    Address, Command, ConnectParams, DiscoveryEntry, Error, Host, NamespaceInfo, Nqn, Options,
    PathCounters, PathInfo, Result, SHUTDOWN_TIMEOUT, SubsystemInfo, raw,
};

/// For Connect data, lists of ranges and answers to Identify.
const CAPSULE_BYTES: usize = 256 << 10;

/// What a thread pins besides its transfers, with pages of 4 KiB: its capsules, its ring and its
/// queue pairs.
const PINNED_OVERHEAD_BYTES: usize = 512 << 10;

/// The transfers that each of `queues` may pin, with a queue pair on each of `paths`. The admin
/// thread has a chunk too.
fn pinned_share(limit: usize, queues: usize, paths: usize, page_bytes: usize) -> usize {
    let overhead = PINNED_OVERHEAD_BYTES + memlock::rounding_bytes(paths, page_bytes);
    let for_queues = limit.saturating_sub(CHUNK_BYTES + overhead);
    (for_queues / queues).saturating_sub(overhead).max(CHUNK_BYTES)
}

/// One of the constructors of a reactor.
pub(crate) type NewReactor = fn(Role, PoolSize, PoolSize) -> std::io::Result<Reactor>;

fn reactor(new: NewReactor, transfer_bytes: usize, pinned_bytes: usize) -> Result<Reactor> {
    let size = |transfer_bytes| PoolSize { transfer_bytes, capsule_bytes: CAPSULE_BYTES };
    new(Role::Host, size(transfer_bytes), size(pinned_bytes))
        .map_err(|error| Error::System(error.to_string()))
}

/// The life of a session's admin thread.
fn admin_thread(reactor: Reactor, session: &Arc<Session>, connected: impl FnOnce(Result<()>)) {
    let mut executor = run_admin(reactor, session.clone(), connected);
    while executor.poll().is_none() {
        session.fencing.journal.iter().for_each(Journal::renew);
    }
    session.fencing.journal.iter().for_each(Journal::retire);
}

/// Lists what the discovery service at `address` offers this host, and follows no referral.
/// Blocks, for a bounded time.
pub fn discover(address: &Address, options: &Options) -> Result<Vec<DiscoveryEntry>> {
    let reactor = reactor(Reactor::new, CHUNK_BYTES, CHUNK_BYTES)?;
    read_discovery_log(reactor, address.clone(), ConnectParams::new(&Nqn::discovery(), options)?)
        .run()
}

/// A connection to one subsystem, over one or more paths.
///
/// A thread of its own keeps the paths alive and brings lost ones back. Clones share it, and it
/// disconnects when the last clone and the last [`Queue`] are dropped.
#[derive(Clone)]
pub struct Subsystem(Arc<Handle>);

struct Handle {
    session: Arc<Session>,
    thread: ThreadId,
    /// The admin thread has the sender, so this is disconnected when that thread ends.
    running: Mutex<Receiver<Result<()>>>,
}

impl Handle {
    fn close(&self) {
        self.session.close();
        if thread::current().id() != self.thread {
            _ = self.running.lock().unwrap().recv_timeout(2 * SHUTDOWN_TIMEOUT);
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.close();
    }
}

impl Subsystem {
    /// Connects to `nqn` through each of `addresses`. Blocks, for a bounded time, and succeeds if
    /// one of them works. The others are tried again in the background.
    pub fn connect(addresses: &[Address], nqn: &Nqn, options: &Options) -> Result<Self> {
        Self::connect_after(addresses, nqn, options, &[])
    }

    /// Connects, and holds every write until the controllers of `inherited` are fenced too.
    pub(crate) fn connect_after(
        addresses: &[Address],
        nqn: &Nqn,
        options: &Options,
        inherited: &[Arc<Lease>],
    ) -> Result<Self> {
        if nqn.is_discovery() {
            let text = "the discovery service has no namespaces. Name a subsystem that it lists";
            return Err(Error::Unsupported(text.into()));
        }
        let params = ConnectParams::new(nqn, options)?;
        let mut session = Session::new(params, addresses.into(), OrphanRegistry::of_this_process());
        session.fencing.journal = Some(Journal::new(&session.params));
        let session = Arc::new(session);
        for lease in inherited {
            session.fencing.barrier.adopt(lease);
        }
        let (shared, (report, running)) = (session.clone(), mpsc::channel());
        let spawned = thread::Builder::new().name("farblock-admin".into()).spawn(move || {
            match reactor(Reactor::new, CHUNK_BYTES, CHUNK_BYTES) {
                Ok(reactor) => admin_thread(reactor, &shared, |outcome| _ = report.send(outcome)),
                Err(error) => _ = report.send(Err(error)),
            }
        });
        let failed = |error| Error::System(format!("cannot start a thread: {error}"));
        let thread = spawned.map_err(failed)?.thread().id();
        running.recv().unwrap_or(Err(Error::Closed))?;
        Ok(Self(Arc::new(Handle { session, thread, running: running.into() })))
    }

    pub(crate) fn session(&self) -> &Arc<Session> {
        &self.0.session
    }

    /// A queue for the calling thread. It connects to each path as it is polled.
    pub fn queue(&self) -> Result<Queue> {
        self.queue_on(Reactor::new)
    }

    pub(crate) fn queue_on(&self, new: NewReactor) -> Result<Queue> {
        let options = &self.session().params.options;
        let paths = self.session().addresses.len();
        // RDMA pins its buffers, so the queues that are expected share what may be pinned.
        let share = memlock::limit_per_device().map_or(usize::MAX, |limit| {
            pinned_share(limit as usize, options.queues, paths, rustix::param::page_size())
        });
        let reactor = reactor(new, options.buffer_memory, share)?;
        Ok(Queue { engine: Engine::new(reactor, self.session().clone()), subsystem: self.clone() })
    }

    /// What the subsystem says of itself.
    pub fn info(&self) -> SubsystemInfo {
        self.0.session.info.get().expect("it is known once connected").clone()
    }

    /// Who this connection is to the target.
    pub fn host(&self) -> &Host {
        &self.0.session.params.host
    }

    /// Its namespaces as they are now, in the order of their IDs.
    pub fn namespaces(&self) -> Vec<NamespaceInfo> {
        self.0.session.namespaces()
    }

    /// One namespace as it is now. An ID that has come to stand for other data counts as missing.
    pub fn namespace(&self, id: u32) -> Result<NamespaceInfo> {
        self.0.session.namespace(Nsid(id))
    }

    /// The state of each path, in the order in which they were given.
    pub fn paths(&self) -> Vec<PathInfo> {
        self.0.session.snapshot().paths.clone()
    }

    /// What each path has carried, in the order of [`paths`](Self::paths).
    pub fn path_counters(&self) -> Vec<(Address, PathCounters)> {
        let snapshot = self.0.session.snapshot();
        let counters = snapshot.counters.iter().map(|it| *it.lock().unwrap());
        snapshot.paths.iter().map(|it| it.address.clone()).zip(counters).collect()
    }

    /// Has every queue that has authenticated do so again, with the keys as they are now. It
    /// returns at once. A queue holds its I/O meanwhile, and a path that is refused is lost, with
    /// the reason in [`paths`](Self::paths).
    pub fn reauthenticate(&self) {
        self.0.session.send(ControlMessage::Reauthenticate);
    }

    /// Calls `watcher` whenever the namespaces or the paths have changed. It runs on the thread
    /// that keeps the paths alive, so it must not block.
    pub fn on_change(&self, watcher: impl Fn() + Send + Sync + 'static) {
        self.0.session.change_listeners.lock().unwrap().push(Arc::new(watcher));
    }

    /// Calls `listener` with a namespace's ID when another host has changed this one's registration
    /// or access there. It runs on the thread that keeps the paths alive, so it must not block.
    ///
    /// A notice may come once for each path, and not at all if no path worked at the time.
    pub fn on_reservation_notice(&self, listener: impl Fn(u32, Notice) + Send + Sync + 'static) {
        let mut listeners = self.0.session.notice_listeners.lock().unwrap();
        listeners.push(Arc::new(move |nsid, notice| listener(nsid.0, notice)));
    }

    /// Sends a raw admin command, once. `data` is sent or filled as the opcode says, and comes
    /// back with the command's result. `done` must not block.
    pub fn admin(
        &self,
        command: Command,
        data: Vec<u8>,
        done: impl FnOnce(Result<(u64, Vec<u8>)>) + Send + 'static,
    ) {
        let sqe = raw::sanitize(&command, command.nsid.into());
        self.0.session.send(ControlMessage::RawCommand(sqe, data, AdminCallback::new(done)));
    }

    /// Disconnects. Every request that is under way, and every later one, fails with
    /// [`Error::Closed`]. This takes at most a second, even if the target is dead.
    pub fn close(&self) {
        self.0.close();
    }
}

impl fmt::Debug for Subsystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Session { params, addresses, .. } = &*self.0.session;
        f.debug_struct("Subsystem").field("nqn", &params.nqn).field("paths", addresses).finish()
    }
}

/// One thread's way to a [`Subsystem`], with an I/O queue on each path.
///
/// Nothing is sent or received except in [`Queue::poll`] and [`Queue::wait`].
pub struct Queue {
    pub(crate) engine: Engine<Reactor>,
    pub(crate) subsystem: Subsystem,
}

impl Queue {
    /// How many operations may be under way at once.
    pub const CAPACITY: usize = MAX_OPERATIONS;

    /// A page-aligned buffer of `bytes` bytes, with unspecified contents. `None` while the pool
    /// has no room: see [`Options::buffer_memory`]. Under a low
    /// memlock limit, RDMA may leave it as little as 1 MiB.
    ///
    /// When the pool has to grow, this waits until the RDMA device has registered the new memory.
    pub fn buffer(&mut self, bytes: usize) -> Option<Buffer> {
        self.engine.io.allocate_waiting(Purpose::Transfer, bytes).map(Buffer)
    }

    /// Queues an operation. It ends in one [`Completed`] with this `token`, even if it is invalid.
    #[inline(always)]
    pub fn submit(&mut self, nsid: u32, operation: Operation, token: u64) {
        // Reads and writes each get a copy of the code, without the branches of other operations.
        match operation {
            Operation::Read { offset, buffer } => {
                self.start(nsid, BlockIo::transfer(IoKind::Read, offset, buffer), token);
            }
            Operation::Write { offset, buffer, durable } => {
                self.start(
                    nsid,
                    BlockIo::transfer(IoKind::Write { durable }, offset, buffer),
                    token,
                );
            }
            other => self.start_other(nsid, other, token),
        }
    }

    #[inline(never)]
    fn start_other(&mut self, nsid: u32, operation: Operation, token: u64) {
        self.start(nsid, operation.into(), token);
    }

    #[inline(always)]
    fn start(&mut self, nsid: u32, operation: BlockIo, token: u64) {
        if operation.buffer.as_ref().is_some_and(|buffer| !self.engine.io.owns(&buffer.0)) {
            let text = "the buffer is another queue's. Use this queue's own";
            return self.engine.complete_unsent(
                operation.buffer,
                token,
                Err(Error::Unsupported(text.into())),
            );
        }
        self.engine.start(Nsid(nsid), operation, token);
    }

    /// Sends what it can, and receives a batch of what has come, without waiting.
    pub fn poll(&mut self) {
        self.engine.poll(Timestamp::default());
    }

    /// Sends and receives until a completion is ready, the [waker](Queue::waker) is used, or
    /// `limit` has passed. It may also return early. It spins briefly before it sleeps.
    pub fn wait(&mut self, limit: Option<Duration>) {
        let deadline = deadline_after(limit);
        while !self.engine.wait_once(deadline) {}
    }

    /// Polls once. Where [`Queue::wait`] would sleep, it says until when the caller may wait for the
    /// reactor's notifier instead.
    pub(crate) fn prepare_to_sleep(&mut self, limit: Option<Duration>) -> Timestamp {
        self.engine.io.defer_sleep();
        self.engine.wait_once(deadline_after(limit));
        self.engine.io.take_deferred_sleep()
    }

    /// The next operation that is over.
    #[inline(always)]
    pub fn completion(&mut self) -> Option<Completed> {
        self.engine.completion()
    }

    /// Lets any thread end the current [`Queue::wait`], or else the next.
    pub fn waker(&self) -> Waker {
        self.engine.io.waker()
    }
}

fn deadline_after(limit: Option<Duration>) -> Timestamp {
    limit.map_or(Timestamp::NEVER, |limit| Timestamp::now() + limit)
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.subsystem).finish()
    }
}

#[test]
fn full_pools_leave_room_for_the_queue_pairs_with_any_pages() {
    for page in [4 << 10, 16 << 10, 64 << 10] {
        for (limit, queues, paths) in [(8 << 20, 1, 1), (8 << 20, 1, 4), (64 << 20, 4, 8)] {
            // Capsules to send and to receive, and a NIC's queues, at the default depth.
            let pair: usize =
                [8usize << 10, 8 << 10, 12 << 10].map(|it| it.next_multiple_of(page)).iter().sum();
            let pool = pinned_share(limit, queues, paths, page) / CHUNK_BYTES * CHUNK_BYTES;
            let pinned =
                queues * pool + CHUNK_BYTES + (queues + 1) * (CAPSULE_BYTES + paths * pair);
            assert!(pinned <= limit, "{pinned} bytes with {paths} paths and pages of {page}");
            assert!(pinned > limit / 2, "only {pinned} bytes of {limit} are used");
        }
    }
}
