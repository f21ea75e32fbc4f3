//! What the block device, the FUSE mount and the command need beyond the library's API.
//!
//! These are functions and not methods, so that they stay out of the `farblock` crate, which
//! re-exports the types that they take. This is not a stable API.

use std::sync::Arc;

use farblock_fabric::Reactor;
use farblock_nvme::Nsid;

use crate::api::Namespace;
pub use crate::api::claim::{Claim, ClaimOptions, default_key, is_claim_key};
pub use crate::api::names::{may_be_short, named, resolve_names};
pub use crate::api::paths::{
    PathChange, addresses_of, has_gateways, has_usable_path, replace_paths, set_paths,
};
pub use crate::api::polled::admin_thread::AdminThread;
use crate::api::polled::{Buffer, Queue, Subsystem};
pub use crate::api::resolve::{connect_in_cluster, nothing_found};
pub use crate::api::shared_thread::{Activity, PollSet, SharedThread};
pub use crate::api::workers::{MAX_CHILD_IO_BYTES, NewWorker, Reply, Request, Worker, Workers};
use crate::api::workers::{Placement, Recipient};
pub use crate::discovery::{
    DISCOVERY_TIMEOUT, DiscoveryGraph, DiscoveryWatcher, ProbeResults, SubsystemPlan,
    discover_graph, plan,
};
pub use crate::fencing::{Lease, runtime_folder};
use crate::session::Cache;
pub use crate::session::describe_holder;
pub use crate::types::is_fenced_off;
use crate::types::reservation::{Kind, Report};
pub use crate::types::thread::{lock, spawn};
use crate::types::{
    Address, Error, Host, Keys, Nqn, Options, PathInfo, PathState, Result, Uuid, WriteCache,
};

/// The identity that a name, an ID or both stand for.
pub fn host_of(nqn: Option<Nqn>, id: Option<Uuid>) -> Option<Host> {
    match (nqn, id.map(Uuid::into_bytes)) {
        (Some(nqn), Some(id)) => Some(Host::new(nqn, id)),
        (Some(nqn), None) => Some(Host::from_nqn(nqn)),
        (None, id) => id.map(Host::from_id),
    }
}

/// What [`Options::queues`] has set.
pub fn queues(options: &Options) -> usize {
    options.queues
}

/// What [`Options::depth`] has set.
pub fn depth(options: &Options) -> u16 {
    options.depth
}

/// What [`Options::tos`] has set.
pub fn tos(options: &Options) -> Option<u8> {
    options.network.tos
}

/// What [`Options::all_paths`] has set.
pub fn all_paths(options: &Options) -> bool {
    options.all_paths
}

/// Connects to the subsystem with exactly this NQN, and holds every write until the controllers of
/// a dead process, `inherited`, are fenced.
pub fn connect_after(
    addresses: &[Address],
    nqn: &Nqn,
    options: &Options,
    inherited: &[Arc<Lease>],
) -> Result<Subsystem> {
    Subsystem::start(addresses, nqn, options, inherited, None)
}

/// Gives the keys that `new` has to every connection that was made with `options`, for its next
/// authentication. They get their old keys back if `check` then fails.
pub fn with_keys<E>(
    options: &Options,
    new: &Options,
    check: impl FnOnce() -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let (old, new) = (options.keys(), new.keys());
    let Keys { host, controller, tls, concatenates } = old.clone();
    let (host, controller) = (new.host.or(host), new.controller.or(controller));
    let (tls, concatenates) = (new.tls.or(tls), new.concatenates || concatenates);
    options.share_keys(Keys { host, controller, tls, concatenates });
    check().inspect_err(|_| options.share_keys(old))
}

/// Describes a path to a subsystem that could not be connected.
pub fn failed_path(address: Address, error: &Error) -> PathInfo {
    let error = Some(error.to_string());
    PathInfo {
        address,
        source: None,
        is_encrypted: false,
        state: PathState::Connecting,
        controller_id: None,
        error,
    }
}

/// Whether the target is a `farblockd`, whose serial number outlasts a restart.
pub fn has_stable_serial(subsystem: &Subsystem) -> bool {
    subsystem.session().snapshot().routes.iter().any(|it| it.association.lease.name.is_farblock())
}

/// The connection that a namespace uses.
pub fn subsystem_of(namespace: &Namespace) -> &Subsystem {
    namespace.workers.subsystem()
}

/// Whether part of a block can be written without undoing another host's write.
pub fn can_write_any_bytes(namespace: &Namespace) -> Result<bool> {
    Ok(namespace.workers.can_write_partial_blocks(&namespace.info()?))
}

/// Starts `request` on the worker with this index. `done` is called once, on any thread, and must
/// not wait for another request. A request with an `id` can be [cancelled](cancel).
pub fn submit(
    namespace: &Namespace,
    (request, worker): (Request, usize),
    id: Option<u64>,
    done: impl FnOnce(Result<Reply<'_>>) + Send + Sync + 'static,
) {
    namespace.submit((request, id), Placement::Worker(worker), Recipient::Callback(Box::new(done)));
}

/// Sends no more of the request with this `id`. It fails once none of its commands is in flight.
pub fn cancel(namespace: &Namespace, id: u64) {
    namespace.workers.cancel(id, None);
}

/// A polled queue whose writes complete as [`Options::write_cache`] says.
pub fn confirming_queue(subsystem: &Subsystem) -> Result<Queue> {
    let mut queue = subsystem.queue()?;
    queue.engine.confirm_writes();
    Ok(queue)
}

/// The queue's reactor, for a front end that submits its own entries to the same ring.
pub fn reactor(queue: &mut Queue) -> &mut Reactor {
    &mut queue.engine.io
}

/// The token and result of the next of those entries to complete.
pub fn foreign_completion(queue: &mut Queue) -> Option<(u32, i32)> {
    queue.engine.foreign.pop_front()
}

/// As [`Queue::buffer`], but never waits. The queue is woken when its pool has grown.
pub fn buffer(queue: &mut Queue, bytes: usize) -> Option<Buffer> {
    queue.engine.buffer(bytes)
}

/// Shortens a buffer to its first `bytes`.
pub fn truncate(buffer: &mut Buffer, bytes: usize) {
    buffer.0.truncate(bytes);
}

/// Whether a confirming queue flushes each write, if the target has a volatile cache.
pub fn flushes_each_write(subsystem: &Subsystem) -> bool {
    let session = subsystem.session();
    let routes = &session.snapshot().routes;
    session.params.options.write_cache == WriteCache::Through
        && !routes.is_empty()
        && routes.iter().all(|route| !route.association.has_extensions)
}

/// Whether an acknowledged write to the namespace may be in a volatile cache, or lost from one.
pub fn has_unflushed_writes(subsystem: &Subsystem, nsid: u32) -> bool {
    subsystem.session().unflushed.any(Nsid(nsid))
}

/// Carries unflushed writes from one process to the next. Flushes must cover the caches with the
/// `inherited` epochs too, and `save` is given the epochs for the next process when they change.
pub fn persist_cache_epochs(
    subsystem: &Subsystem,
    nsid: u32,
    inherited: Vec<u64>,
    save: impl Fn(Vec<u64>) + Send + Sync + 'static,
) {
    let unflushed = &subsystem.session().unflushed;
    for epoch in inherited {
        unflushed.add(&unflushed.writes(Nsid(nsid), Cache::Epoch(epoch)));
    }
    _ = unflushed.save_epochs.set(Box::new(save));
}

/// Whether the reservation lets a host read, or with `writes` write.
pub fn reservation_allows(report: &Report, host_id: [u8; 16], writes: bool) -> bool {
    report.kind.map(Kind::code).is_none_or(|kind| {
        !writes && kind.lets_anyone_read()
            || report.registrant(host_id).is_some_and(|it| it.holds || kind.admits_registrants())
    })
}
