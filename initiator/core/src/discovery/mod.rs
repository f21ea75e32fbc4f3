//! One view of many targets: the discovery services that referrals lead to, and what they list.
//!
//! `graph` decides which services to ask, `referrals` asks them with `log`, and `plan` makes paths
//! of the answers. All of it runs on the caller's thread, or on that of a [`DiscoveryWatcher`].

mod addresses;
mod graph;
mod log;
mod plan;
mod referrals;

use std::slice;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_fabric::{CHUNK_BYTES, PoolSize, Reactor, Role, memlock};

pub use self::graph::{Cluster, DiscoveryGraph};
use self::log::READ_BYTES;
pub(crate) use self::log::read_paths;
pub use self::log::{DISCOVERY_TIMEOUT, read_discovery_log};
pub use self::plan::{ProbeResults, SubsystemPlan, plan};
use self::referrals::{MAX_CONNECTING, follow_referrals};
use crate::types::thread::{spawn, thread_panicked};
use crate::types::{Address, ConnectParams, Error, Nqn, Options, Result};

/// What discovery pins where locked memory is scarce, since the I/O queues need it more.
const SCARCE_PINNED_BYTES: usize = 256 << 10;

/// Lists what the discovery service at `address` and those that it refers to offer this host. It
/// fails only if that first one does not answer. Blocks, for a bounded time.
pub fn discover_cluster(address: &Address, options: &Options) -> Result<Cluster> {
    let graph = discover_graph(slice::from_ref(address), options)?;
    graph.failure(address).cloned().map_or_else(|| Ok(graph.cluster()), Err)
}

/// Asks each node that `roots` lead to, once.
pub fn discover_graph(roots: &[Address], options: &Options) -> Result<DiscoveryGraph> {
    let params = ConnectParams::new(&Nqn::discovery(), options)?;
    let is_done = |graph: Option<&DiscoveryGraph>| graph.is_some_and(DiscoveryGraph::is_settled);
    Ok(follow_referrals(reactor()?, roots, params, DISCOVERY_TIMEOUT, is_done))
}

/// A thread that stays connected to every node. Dropping this ends it.
pub struct DiscoveryWatcher {
    alive: Option<Arc<()>>,
    waker: Waker,
}

impl DiscoveryWatcher {
    /// Gives `on_change` the graph whenever it has changed.
    pub fn start(
        roots: &[Address],
        options: &Options,
        on_change: impl Fn(DiscoveryGraph) + Send + 'static,
    ) -> Result<Self> {
        let mut params = ConnectParams::new(&Nqn::discovery(), options)?;
        params.is_persistent = true;
        let (roots, alive) = (roots.to_vec(), Arc::new(()));
        let owner = Arc::downgrade(&alive);
        let (started, waker) = mpsc::channel();
        spawn("farblock-watch", move || match reactor() {
            Ok(reactor) => {
                _ = started.send(Ok(reactor.waker()));
                follow_referrals(reactor, &roots, params, Duration::MAX, |graph| {
                    graph.cloned().into_iter().for_each(&on_change);
                    owner.strong_count() == 0
                });
            }
            Err(error) => _ = started.send(Err(error)),
        })?;
        Ok(Self { alive: Some(alive), waker: waker.recv().map_err(|_| thread_panicked())?? })
    }
}

impl Drop for DiscoveryWatcher {
    fn drop(&mut self) {
        self.alive = None;
        self.waker.wake_by_ref();
    }
}

/// A reactor with a buffer for each node that is being asked, so that a silent one starves no
/// other.
fn reactor() -> Result<Reactor> {
    let size = |capsule_bytes| PoolSize { transfer_bytes: CHUNK_BYTES, capsule_bytes };
    let ample = MAX_CONNECTING * READ_BYTES;
    let is_scarce = memlock::limit().is_some_and(|limit| limit < 16 * ample as u64);
    Reactor::new(Role::Host, size(ample), size(if is_scarce { SCARCE_PINNED_BYTES } else { ample }))
        .map(|reactor| reactor.with_plain_memory().without_spinning())
        .map_err(|error| Error::System(error.to_string()))
}
