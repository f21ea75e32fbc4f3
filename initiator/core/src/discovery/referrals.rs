//! Asking the nodes of a graph, all on one thread, and staying connected to hear of changes.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use async_lock::Semaphore;
use farblock_fabric::io::Io;
use farblock_fabric::survey;
use farblock_nvme::admin::EventMask;
use futures_lite::FutureExt;

use super::graph::{DiscoveryGraph, Log};
use super::log::{self, MAX_ENTRIES};
use crate::admin::{AdminRuntime, Controller, ControllerError, Executor, MIN_SCAN_INTERVAL, until};
use crate::types::{Address, COMMAND_TIMEOUT, ConnectParams, EntryKind, Transport};

/// How many nodes are being connected to at once.
pub(super) const MAX_CONNECTING: usize = 256;

/// The longest log of a node that the user did not name.
const MAX_REFERRED_ENTRIES: u64 = 1 << 13;

/// The least time that such a node gets, and the least between two polls of one without events.
const MIN_NODE_TIMEOUT: Duration = Duration::from_secs(1);

const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

/// Asks every node that `roots` lead to: once, or for as long as this runs if the connections are
/// persistent. It ends after `limit`, or when `is_done` says so. That is called after each poll of
/// the reactor, with the graph if that has changed.
pub(super) fn follow_referrals<I: Io>(
    io: I,
    roots: &[Address],
    mut params: ConnectParams,
    limit: Duration,
    mut is_done: impl FnMut(Option<&DiscoveryGraph>) -> bool,
) -> DiscoveryGraph {
    let runtime = AdminRuntime::new(io);
    let node_timeout = params.options.keep_alive.max(MIN_NODE_TIMEOUT);
    // A thousand hosts may stay connected to one node, so their KATO is three times a path's.
    params.options = params.options.keep_alive(3 * node_timeout);
    let mut graph = DiscoveryGraph::new(roots, params.options.follow_referrals);
    let (keys, requires_tls) = (params.options.keys(), params.options.requires_tls());
    let has_no_key = keys.host.is_none() && keys.tls.is_none();
    graph.uses_tls = (requires_tls || has_no_key).then_some(requires_tls);
    let follower = Follower {
        runtime: runtime.clone(),
        graph: graph.into(),
        params,
        node_timeout,
        has_changed: true.into(),
        connecting: Semaphore::new(MAX_CONNECTING),
    };
    // Each node's task, until that has ended.
    let mut tasks = HashMap::<Address, Option<_>>::new();
    let following = poll_fn(|context| {
        for task in tasks.values_mut() {
            task.take_if(|task: &mut Pin<Box<_>>| FutureExt::poll(task, context).is_ready());
        }
        let has_changed = follower.has_changed.take();
        let mut graph = follower.graph.borrow_mut();
        if has_changed {
            graph.update_nodes();
            tasks.retain(|node, _| graph.has(node));
            for node in graph.nodes() {
                let start = || Some(Box::pin(follower.run_node(node.clone())));
                tasks.entry(node.clone()).or_insert_with(start);
            }
            runtime.poll_again();
        }
        if is_done(has_changed.then_some(&graph)) { Poll::Ready(()) } else { Poll::Pending }
    });
    Executor::new(runtime.clone(), following.or(runtime.sleep(limit))).run();
    drop(tasks);
    // Dropping an executor polls the reactor once, which ends the connections just closed.
    drop(Executor::new(runtime, async {}));
    follower.graph.into_inner()
}

/// What the nodes' tasks share.
struct Follower<I> {
    runtime: Rc<AdminRuntime<I>>,
    params: ConnectParams,
    /// How long a referred node may take, and how often one without events is asked.
    node_timeout: Duration,
    graph: RefCell<DiscoveryGraph>,
    has_changed: Cell<bool>,
    connecting: Semaphore,
}

impl<I: Io> Follower<I> {
    async fn run_node(&self, node: Address) {
        let mut delay = MIN_RETRY_DELAY;
        loop {
            let start = self.runtime.now();
            match self.run_connection(&node).await {
                Ok(()) => delay = self.node_timeout,
                Err(error) => {
                    self.record(&node, Err(error));
                    if self.runtime.now() > start + 3 * self.node_timeout {
                        delay = MIN_RETRY_DELAY;
                    }
                }
            }
            if !self.params.is_persistent {
                return;
            }
            self.runtime.sleep(delay).await;
            delay = (delay * 2).min(MAX_RETRY_DELAY);
        }
    }

    /// Reads the node's log, and again after each event. It ends without an error if no events are
    /// wanted, or the node has none.
    async fn run_connection(&self, node: &Address) -> Result<(), ControllerError> {
        let (timeout, max_entries) = match self.graph.borrow().is_root(node) {
            true => (COMMAND_TIMEOUT, MAX_ENTRIES),
            false => (self.node_timeout, MAX_REFERRED_ENTRIES),
        };
        let read = async |controller: &Controller<I>| {
            let entries = log::read(controller, node, max_entries).await?;
            let reached = Address::from(controller.endpoint).with_source(node.source());
            self.record(node, Ok(Log { reached, entries }));
            Ok::<_, ControllerError>(())
        };

        let permit = until(|| self.connecting.try_acquire()).await;
        let first_read = async {
            let controller = self.connect(node).await?;
            // Events are enabled before the log is read, so that no change falls in between.
            let has_events = controller.queue.params.is_persistent
                && controller.id_ctrl.events.discovery_changed()
                && controller.enable_events(EventMask::new().with_discovery_changed(true)).await?;
            read(&controller).await.map(|()| Some(controller).filter(|_| has_events))
        };
        let outcome = self.runtime.timeout(timeout, first_read).await;
        drop(permit);
        self.runtime.poll_again();
        let Some(controller) = outcome? else { return Ok(()) };

        let follow_events = async {
            while controller.next_event().await?.is_some() {
                self.runtime.sleep(MIN_SCAN_INTERVAL).await;
                self.runtime.timeout(timeout, read(&controller)).await?;
            }
            Ok(())
        };
        follow_events.or(controller.keep_alive()).await
    }

    async fn connect(&self, node: &Address) -> Result<Controller<I>, ControllerError> {
        match Controller::connect(&self.runtime, node, &self.params).await {
            // A service without persistent connections may refuse a Connect that has a KATO.
            Err(ControllerError::Other(_)) if self.params.is_persistent => {
                let params = ConnectParams { is_persistent: false, ..self.params.clone() };
                Controller::connect(&self.runtime, node, &params).await
            }
            outcome => outcome,
        }
    }

    fn record(&self, node: &Address, outcome: Result<Log, ControllerError>) {
        let mut graph = self.graph.borrow_mut();
        // Looking for devices loads RDMA's libraries, which a root's own entries do not justify.
        let mut entries = outcome.iter().flat_map(|log| &log.entries);
        let gains_rdma = !graph.has_rdma
            && entries.any(|entry| {
                entry.address.transport() == Transport::Rdma
                    && (entry.kind == EntryKind::Referral || !graph.is_root(node))
            })
            && survey::devices().is_ok_and(|devices| devices.values().any(Result::is_ok));
        graph.has_rdma |= gains_rdma;
        let outcome = outcome.map_err(|error| error.into_error(node, &self.params));
        if graph.record(node, outcome) || gains_rdma {
            self.has_changed.set(true);
        }
    }
}
