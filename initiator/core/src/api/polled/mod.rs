//! The polled API: one [`Queue`] for each thread, on its own buffers or on the application's
//! [`Memory`].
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

pub(crate) mod admin_thread;
mod queue;

use std::os::fd::BorrowedFd;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::{fmt, io};

use farblock_fabric::fork::ProcessBound;
use farblock_fabric::{CHUNK_BYTES, PoolSize, Reactor, Registration, Role, UserSlice, memlock};
use farblock_nvme::Nsid;

use self::admin_thread::{AdminThread, NewTask};
pub use self::queue::Queue;
use super::names::{Offers, may_be_short};
pub use crate::discovery::discover_cluster;
use crate::discovery::read_discovery_log;
use crate::fencing::{Journal, Lease, OrphanRegistry};
pub use crate::io::{Buffer, Completed, Operation};
use crate::io::{Engine, unreachable_dma_buf};
use crate::session::{AdminCallback, ControlMessage, Session, Snapshot};
use crate::types::reservation::Notice;
use crate::types::thread::thread_panicked;
use crate::types::{
    Address, Command, ConnectParams, DiscoveryEntry, Error, Host, Memory, NamespaceInfo, Nqn,
    Options, PathCounters, PathInfo, Result, SHUTDOWN_TIMEOUT, SubsystemInfo, Transport, raw,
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
pub(crate) type NewReactor = fn(Role, PoolSize, PoolSize) -> io::Result<Reactor>;

fn reactor(new: NewReactor, transfer_bytes: usize, pinned_bytes: usize) -> Result<Reactor> {
    let size = |transfer_bytes| PoolSize { transfer_bytes, capsule_bytes: CAPSULE_BYTES };
    new(Role::Host, size(transfer_bytes), size(pinned_bytes))
        .map_err(|error| Error::System(error.to_string()))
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
///
/// It stays with the process that made it. In a forked child it has no paths and no namespaces, its
/// calls fail with [`Error::Forked`], and closing or dropping it does nothing.
#[derive(Clone)]
pub struct Subsystem(Arc<ProcessBound<Handle>>);

struct Handle {
    session: Arc<Session>,
    thread: ThreadId,
    shares_thread: bool,
    /// The admin task has the sender, so this is disconnected when that task ends.
    running: Mutex<Receiver<Result<ThreadId>>>,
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
    /// Where threads are shared, the last owner may serve other subsystems, and must not wait.
    fn drop(&mut self) {
        if self.shares_thread { self.session.close() } else { self.close() }
    }
}

impl Subsystem {
    /// Connects to `nqn` through each of `addresses`. Blocks, for a bounded time, and succeeds if
    /// one of them works. The others are tried again in the background.
    ///
    /// `nqn` may be [short](crate::Location) for an NQN that those addresses list.
    pub fn connect(addresses: &[Address], nqn: &Nqn, options: &Options) -> Result<Self> {
        match Self::connect_exactly(addresses, nqn, options) {
            Err(unknown @ Error::UnknownSubsystem { .. }) if may_be_short(nqn) => {
                let offers = Offers::at(addresses, &options.clone().follow_referrals(false))?;
                Self::connect_exactly(addresses, &offers.resolve(nqn, unknown)?, options)
            }
            connected => connected,
        }
    }

    /// The same for a full NQN.
    pub(crate) fn connect_exactly(
        addresses: &[Address],
        nqn: &Nqn,
        options: &Options,
    ) -> Result<Self> {
        Self::start(addresses, nqn, options, &[], None)
    }

    /// Connects, and holds every write until the controllers of `inherited` are fenced too.
    pub(crate) fn start(
        addresses: &[Address],
        nqn: &Nqn,
        options: &Options,
        inherited: &[Arc<Lease>],
        shared: Option<&AdminThread>,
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
        let (report, running) = mpsc::sync_channel(1);
        let task = NewTask { session: session.clone(), report };
        match shared {
            Some(shared) => shared.0.send(task),
            None => task.run_on_own_thread()?,
        }
        let thread = running.recv().map_err(|_| thread_panicked())??;
        let (running, shares_thread) = (running.into(), shared.is_some());
        Ok(Self(Arc::new(ProcessBound::new(Handle { session, thread, shares_thread, running }))))
    }

    pub(crate) fn session(&self) -> &Arc<Session> {
        &self.0.session
    }

    /// The session, unless this is a forked child, where its locks may be held for ever.
    #[inline]
    pub(crate) fn own_session(&self) -> Result<&Arc<Session>> {
        if self.0.is_inherited() { Err(Error::Forked) } else { Ok(&self.0.session) }
    }

    fn snapshot(&self) -> Arc<Snapshot> {
        self.own_session().map(|session| session.snapshot()).unwrap_or_default()
    }

    /// Registers memory for every queue: see [`Namespace::register`](crate::Namespace::register).
    pub fn register(&self, memory: &Memory) -> Result<()> {
        self.own_session()?;
        memory.register(|whole| self.register_slice(whole))
    }

    /// Registers part of a dma-buf for every queue: see
    /// [`Namespace::register_dma_buf`](crate::Namespace::register_dma_buf).
    pub fn register_dma_buf(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        bytes: usize,
    ) -> Result<Memory> {
        self.register_file(file, offset, bytes).map(Memory::of_dma_buf)
    }

    pub(crate) fn register_slice(&self, memory: UserSlice) -> Result<Registration> {
        self.own_session()?.regions.register(memory).map_err(unregistered)
    }

    pub(crate) fn register_file(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        bytes: usize,
    ) -> Result<Registration> {
        if self.paths().iter().any(|path| path.address.transport() == Transport::Tcp) {
            return Err(unreachable_dma_buf(false));
        }
        self.own_session()?.regions.register_dma_buf(file, offset, bytes).map_err(unregistered)
    }

    /// A queue for the calling thread. It connects to each path as it is polled.
    ///
    /// # Errors
    /// [`Error::System`] if it cannot have an io_uring or its memory.
    pub fn queue(&self) -> Result<Queue> {
        self.queue_on(Reactor::new)
    }

    pub(crate) fn queue_on(&self, new: NewReactor) -> Result<Queue> {
        let options = &self.own_session()?.params.options;
        let paths = self.session().addresses.len();
        // RDMA pins its buffers, so the queues that are expected share what may be pinned.
        let share = memlock::limit_per_device().map_or(usize::MAX, |limit| {
            pinned_share(limit as usize, options.queues, paths, rustix::param::page_size())
        });
        let (reactor, session) = (reactor(new, options.buffer_memory, share)?, self.session());
        let engine = Engine::new(reactor.with_regions(session.regions.clone()), session.clone());
        Ok(Queue { engine: ProcessBound::new(engine), subsystem: self.clone() })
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
        self.snapshot().infos().cloned().collect()
    }

    /// One namespace as it is now. An ID that has come to stand for other data counts as missing.
    pub fn namespace(&self, id: u32) -> Result<NamespaceInfo> {
        self.own_session()?.namespace(Nsid(id))
    }

    /// The state of each path, in the order in which they were given.
    pub fn paths(&self) -> Vec<PathInfo> {
        self.snapshot().paths.clone()
    }

    /// What each path has carried, in the order of [`paths`](Self::paths).
    pub fn path_counters(&self) -> Vec<(Address, PathCounters)> {
        let snapshot = self.snapshot();
        let counters = snapshot.counters.iter().map(|it| *it.lock().unwrap());
        snapshot.paths.iter().map(|it| it.address.clone()).zip(counters).collect()
    }

    /// Has every queue that has authenticated do so again, with the keys as they are now. It
    /// returns at once. A queue holds its I/O meanwhile, and a path that is refused is lost, with
    /// the reason in [`paths`](Self::paths).
    pub fn reauthenticate(&self) {
        _ = self.own_session().map(|session| session.send(ControlMessage::Reauthenticate));
    }

    /// Calls `watcher` whenever the namespaces or the paths have changed. It runs on the thread
    /// that keeps the paths alive, so it must not block.
    pub fn on_change(&self, watcher: impl Fn() + Send + Sync + 'static) {
        let Ok(session) = self.own_session() else { return };
        session.change_listeners.lock().unwrap().push(Arc::new(watcher));
    }

    /// Calls `listener` with a namespace's ID when another host has changed this one's registration
    /// or access there. It runs on the thread that keeps the paths alive, so it must not block.
    ///
    /// A notice may come once for each path, and not at all if no path worked at the time.
    pub fn on_reservation_notice(&self, listener: impl Fn(u32, Notice) + Send + Sync + 'static) {
        let Ok(session) = self.own_session() else { return };
        let mut listeners = session.notice_listeners.lock().unwrap();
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
        match self.own_session() {
            Ok(session) => {
                session.send(ControlMessage::RawCommand(sqe, data, AdminCallback::new(done)))
            }
            Err(error) => done(Err(error)),
        }
    }

    /// Disconnects. Every request that is under way, and every later one, fails with
    /// [`Error::Closed`]. This takes at most a second, even if the target is dead.
    pub fn close(&self) {
        if !self.0.is_inherited() {
            self.0.close();
        }
    }
}

fn unregistered(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported => {
            Error::Unsupported(error.to_string())
        }
        _ => Error::System(error.to_string()),
    }
}

impl fmt::Debug for Subsystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Session { params, addresses, .. } = &*self.0.session;
        f.debug_struct("Subsystem").field("nqn", &params.nqn).field("paths", addresses).finish()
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
