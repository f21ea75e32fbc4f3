//! The handle to a connected subsystem.

use std::fmt;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use farblock_fabric::{CHUNK_BYTES, Endpoint, PoolSize, Reactor, Role, memlock};

use super::Queue;
use crate::control::{self, FAREWELL};
use crate::engine::Engine;
use crate::journal::Journal;
use crate::lease::Lease;
use crate::orphans::OrphanRegistry;
use crate::reservation::Notice;
use crate::session::{ConnectParams, Order, Session};
use crate::{
    Address, Command, DiscoveryEntry, Error, Host, NamespaceInfo, Nqn, Options, PathInfo,
    SubsystemInfo, raw,
};

/// For Connect data, lists of ranges and answers to Identify.
const CAPSULE_BYTES: usize = 256 << 10;

/// What a thread pins besides its transfers, with pages of 4 KiB: those capsules, its ring and its
/// queue pairs.
const PINNED_OVERHEAD_BYTES: usize = 512 << 10;

/// The transfers that each of `queues` may pin, with a queue pair on each of `paths`. The control
/// thread has a chunk too.
fn pinned_share(limit: usize, queues: usize, paths: usize, page_bytes: usize) -> usize {
    let overhead = PINNED_OVERHEAD_BYTES + memlock::rounding_bytes(paths, page_bytes);
    let for_queues = limit.saturating_sub(CHUNK_BYTES + overhead);
    (for_queues / queues).saturating_sub(overhead).max(CHUNK_BYTES)
}

fn reactor(transfer_bytes: usize, pinned_bytes: usize) -> Result<Reactor, Error> {
    let size = |transfer_bytes| PoolSize { transfer_bytes, capsule_bytes: CAPSULE_BYTES };
    Reactor::new(Role::Host, size(transfer_bytes), size(pinned_bytes))
        .map_err(|error| Error::System(error.to_string()))
}

/// The life of a session's control thread.
fn attend(reactor: Reactor, session: &Arc<Session>, connected: impl FnOnce(Result<(), Error>)) {
    let mut control = control::attend(reactor, session.clone(), connected);
    while control.poll().is_none() {
        session.journal.iter().for_each(Journal::renew);
    }
    session.journal.iter().for_each(Journal::retire);
}

/// Lists what the discovery service at `address` offers this host, and follows no referral.
/// Blocks, for a bounded time.
pub fn discover(address: &Address, options: &Options) -> Result<Vec<DiscoveryEntry>, Error> {
    control::discover(
        reactor(CHUNK_BYTES, CHUNK_BYTES)?,
        address,
        &ConnectParams::new(&Nqn::discovery(), options)?,
    )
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
    /// Disconnected when that thread ends.
    running: Mutex<Receiver<Result<(), Error>>>,
}

impl Handle {
    fn close(&self) {
        self.session.close();
        if thread::current().id() != self.thread {
            _ = self.running.lock().unwrap().recv_timeout(2 * FAREWELL);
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
    pub fn connect(addresses: &[Address], nqn: &Nqn, options: &Options) -> Result<Self, Error> {
        Self::succeed(addresses, nqn, options, &[])
    }

    /// Connects, and holds every write until the controllers of `inherited` are fenced too.
    pub(crate) fn succeed(
        addresses: &[Address],
        nqn: &Nqn,
        options: &Options,
        inherited: &[Arc<Lease>],
    ) -> Result<Self, Error> {
        if nqn.is_discovery() {
            let text = "the discovery service has no namespaces. Name a subsystem that it lists";
            return Err(Error::Unsupported(text.into()));
        }
        let terms = ConnectParams::new(nqn, options)?;
        let mut session = Session::new(terms, addresses.into(), OrphanRegistry::of_this_process());
        session.journal = Some(Journal::new(&session.terms));
        let session = Arc::new(session);
        for lease in inherited {
            session.bar_writes(lease);
            session.order(Order::Fence(lease.clone()));
        }
        let (shared, (report, running)) = (session.clone(), mpsc::channel());
        let spawned = thread::Builder::new().name("farblock-admin".into()).spawn(move || {
            match reactor(CHUNK_BYTES, CHUNK_BYTES) {
                Ok(reactor) => attend(reactor, &shared, |outcome| _ = report.send(outcome)),
                Err(error) => _ = report.send(Err(error)),
            }
        });
        let thread = spawned
            .map_err(|error| Error::System(format!("cannot start a thread: {error}")))?
            .thread()
            .id();
        running.recv().unwrap_or(Err(Error::Closed))?;
        Ok(Self(Arc::new(Handle { session, thread, running: running.into() })))
    }

    pub(crate) fn session(&self) -> &Arc<Session> {
        &self.0.session
    }

    /// What the subsystem says of itself.
    pub fn info(&self) -> SubsystemInfo {
        self.0.session.info.get().expect("it is known once connected").clone()
    }

    /// Who this connection is to the target.
    pub fn host(&self) -> &Host {
        &self.0.session.terms.host
    }

    /// Its namespaces as they are now, in the order of their IDs.
    pub fn namespaces(&self) -> Vec<NamespaceInfo> {
        self.0.session.namespaces()
    }

    /// One namespace as it is now. An ID that has come to stand for other data counts as missing.
    pub fn namespace(&self, id: u32) -> Result<NamespaceInfo, Error> {
        let found =
            self.0.session.view().namespaces.get(&id).map(|namespace| namespace.info.clone());
        found.ok_or_else(|| self.0.session.no_such_namespace(id))
    }

    /// The state of each path, in the order in which they were given.
    pub fn paths(&self) -> Vec<PathInfo> {
        self.0.session.view().paths.clone()
    }

    /// Has every queue that has authenticated do so again, with the keys as they are now. It
    /// returns at once. A queue holds its I/O meanwhile, and a path that is refused is lost, with
    /// the reason in [`paths`](Self::paths).
    pub fn reauthenticate(&self) {
        self.0.session.order(Order::Reauthenticate);
    }

    /// Where the paths that work now lead.
    pub(crate) fn endpoints(&self) -> Vec<Endpoint> {
        self.0.session.view().routes.iter().map(|route| route.association.endpoint).collect()
    }

    /// Calls `watcher` whenever the namespaces or the paths have changed. It runs on the thread
    /// that keeps the paths alive, so it must not block.
    pub fn on_change(&self, watcher: impl Fn() + Send + Sync + 'static) {
        self.0.session.watchers.lock().unwrap().push(Arc::new(watcher));
    }

    /// Calls `listener` with a namespace's ID when another host has changed this one's standing
    /// there. It runs on the thread that keeps the paths alive, so it must not block.
    ///
    /// A notice may come once for each path, and not at all if no path worked at the time.
    pub fn on_reservation_notice(&self, listener: impl Fn(u32, Notice) + Send + Sync + 'static) {
        self.0.session.listeners.lock().unwrap().push(Arc::new(listener));
    }

    /// Sends a raw admin command, once. `data` is sent or filled as the opcode says, and comes
    /// back with the command's result. `done` must not block.
    pub fn admin(
        &self,
        command: Command,
        data: Vec<u8>,
        done: impl FnOnce(Result<(u64, Vec<u8>), Error>) + Send + 'static,
    ) {
        let clean = raw::cleaned(&command, command.nsid.get());
        self.0.session.order(Order::Admin(clean, data, Box::new(done)));
    }

    /// A queue for the calling thread. It connects to each path as it is polled.
    pub fn queue(&self) -> Result<Queue, Error> {
        let options = &self.0.session.terms.options;
        let paths = self.0.session.addresses.len();
        // RDMA pins its buffers, so the queues that are expected share what may be pinned.
        let share = memlock::limit().map_or(usize::MAX, |limit| {
            pinned_share(limit as usize, options.queues, paths, rustix::param::page_size())
        });
        let reactor = reactor(options.buffer_memory, share)?;
        Ok(Queue::new(Engine::new(reactor, self.0.session.clone()), self.clone()))
    }

    /// Disconnects. Every request that is under way, and every later one, fails with
    /// [`Error::Closed`]. This takes at most a second, even if the target is dead.
    pub fn close(&self) {
        self.0.close();
    }
}

impl fmt::Debug for Subsystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Session { terms, addresses, .. } = &*self.0.session;
        f.debug_struct("Subsystem").field("nqn", &terms.nqn).field("paths", addresses).finish()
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
