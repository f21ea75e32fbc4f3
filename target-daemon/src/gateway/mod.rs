//! Serving a pool in Ceph together with other daemons, each of which is a *gateway*.
//!
//! Every gateway has the subsystem of every volume, and only one has its storage.
//! [`farblock_target_core::cluster`] decides which, and this module does the I/O for that.
//!
//! | Module | Thread | Job |
//! |---|---|---|
//! | `store`, `catalog`, `hosts`, `versioned` | Any | What is kept in RADOS |
//! | `heartbeat` | One | Beats, reads the board, renews the lease, and proposes maps |
//! | `fences` | The same | Passes Fence commands among gateways |
//! | `volumes::follow` | One | Gives the target the catalog's subsystems, and then assigns the groups their duties |
//! | `group`, `holding`, `image` | One for each group | Claims the group, locks its images, and releases it |
//! | `change` | The caller's | The lock on the catalog, and waiting for all gateways |
//! | `paths`, `drain`, `status` | The caller's | What hosts and the operator ask for |
//!
//! The threads meet in one [`State`], whose lock is never held over I/O.

pub mod catalog;
mod change;
mod drain;
mod fences;
mod group;
mod heartbeat;
mod holding;
pub mod hosts;
pub mod image;
mod paths;
mod status;
pub mod store;
#[cfg(test)]
mod tests;
mod versioned;

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use farblock_backend::rbd::Lease;
use farblock_target_core::Target;
use farblock_target_core::cluster::{
    Board, GatewayState, GroupId, Incarnation, Listener, MAX_GATEWAYS,
};
use tracing::info;
use uuid::Uuid;

use self::catalog::Entry;
pub use self::change::ChangeLock;
use self::fences::Fences;
use self::group::GroupReport;
pub use self::paths::GroupPaths;
use self::store::Store;

/// How much longer than the lease of its own last process a gateway tries to join.
const JOIN_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Gateway {
    pub store: Store,
    pub id: Uuid,
    /// The same at all gateways of the pool, and at no other.
    pub pool_id: Uuid,
    /// What the log calls the pool.
    pub pool_name: String,
    lease_time: Duration,
    target: OnceLock<Weak<Target>>,
    state: Mutex<State>,
    changed: Condvar,
    /// Wakes the threads of the groups, which are many, and only for a new epoch.
    assigned: Condvar,
}

#[derive(Default)]
struct State {
    /// As the heartbeat last read it.
    board: Arc<Board>,
    membership: Option<Membership>,
    /// Why the heartbeat's last round failed.
    fault: Option<String>,
    /// The heartbeat should not wait for its next round.
    is_nudged: bool,
    fences: Fences,
    /// What the follower has last found, and last done.
    report: Report,
    assignment: Option<Arc<Assignment>>,
    /// The groups that have a thread.
    groups: BTreeMap<GroupId, GroupReport>,
    /// Until when it leaves some groups to other gateways.
    refusals: BTreeMap<GroupId, Instant>,
    /// The last wait for the other gateways failed.
    is_unconfirmed: bool,
    /// A thread has the lock on the catalog, or is taking it.
    is_changing: bool,
    /// The state that a drain or a stop asks for.
    asked_state: Option<GatewayState>,
    is_stopped: bool,
    takeovers: u64,
    expulsions: u64,
}

#[derive(Clone)]
pub struct Membership {
    pub incarnation: Incarnation,
    lease: Arc<Lease>,
}

/// What the other gateways need to know of this one's target.
#[derive(Clone, Default, PartialEq)]
pub struct Report {
    pub listeners: Vec<Listener>,
    pub state: GatewayState,
    pub connections: BTreeMap<GroupId, usize>,
    pub users: BTreeMap<Uuid, String>,
}

/// A board whose subsystems the target has, and the images that should be open under it.
pub struct Assignment {
    pub board: Arc<Board>,
    pub membership: Option<Membership>,
    pub images: Images,
    pub offline_timeout: Duration,
    /// The last epoch for which no write that it forbids is still running.
    pub applied: u64,
}

/// The images that each group should have open.
pub type Images = Arc<BTreeMap<GroupId, Vec<Arc<Entry>>>>;

impl State {
    fn has_lease(&self) -> bool {
        self.membership.as_ref().is_some_and(|it| it.lease.lasts())
    }
}

impl Gateway {
    /// Returns once the pool's map has this gateway. It takes no group before its first assignment.
    pub fn join(
        store: Store,
        (id, pool_name): (Uuid, &str),
        lease_time: Duration,
    ) -> Result<Arc<Self>> {
        let (read, _) = store.read_all()?;
        let pool_id =
            Uuid::new_v5(&Uuid::NAMESPACE_OID, store.client().pool_identity()?.as_bytes());
        let (target, state, changed, assigned) = Default::default();
        let pool_name = pool_name.to_owned();
        let gateway = Arc::new(Self {
            store,
            id,
            pool_id,
            pool_name,
            lease_time,
            target,
            state,
            changed,
            assigned,
        });
        let own = gateway.clone();
        thread::Builder::new().name("heartbeat".into()).spawn(move || heartbeat::run(&own))?;

        if read.board.map.incarnations().any(|it| it.1.id == id) {
            info!(
                "pool {}: waiting for the lease of this gateway's last process to end",
                gateway.pool_name
            );
        }
        let mut state = gateway.wait(2 * lease_time + JOIN_TIMEOUT, |it| it.membership.is_some());
        if state.membership.is_none() {
            state.is_stopped = true;
            bail!("cannot join its gateways: {}", gateway.why_outside(&state));
        }
        drop(state);
        Ok(gateway)
    }

    fn why_outside(&self, state: &State) -> String {
        let gateways = &state.board.map.gateways;
        match (&state.fault, gateways.iter().find(|(_, it)| it.id == self.id)) {
            (Some(fault), _) => fault.clone(),
            (_, Some((slot, own))) if own.instance.is_some() => format!(
                "gateway {slot} on {} has this one's identity. If this state folder is a copy, \
                 give this daemon a new one",
                own.name
            ),
            _ if gateways.len() >= MAX_GATEWAYS.into() => {
                format!("it has {MAX_GATEWAYS} already. Remove one with `farblockd pool forget`")
            }
            _ => "this gateway has been expelled. If it does not rejoin, restart it".to_owned(),
        }
    }

    /// Gives the gateway the target whose subsystems it serves.
    pub fn attach(&self, target: &Arc<Target>) {
        _ = self.target.set(Arc::downgrade(target));
    }

    /// `None` before [`Gateway::attach`], and once the daemon stops.
    fn target(&self) -> Option<Arc<Target>> {
        self.target.get()?.upgrade()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn has_left(&self) -> bool {
        self.state().is_stopped
    }

    /// Waits until the target has the pool's subsystems, and says whether it has.
    pub fn await_assignment(&self) -> bool {
        self.wait(JOIN_TIMEOUT, |it| it.assignment.is_some()).assignment.is_some()
    }

    /// The board as the heartbeat last read it.
    pub fn board(&self) -> Arc<Board> {
        self.state().board.clone()
    }

    /// Waits until `is_done` or the timeout.
    fn wait(&self, timeout: Duration, is_done: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_timeout_while(self.state(), timeout, |it| !is_done(it)).unwrap().0
    }

    /// Changes the state, and has the other gateways told of that at once.
    fn tell<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        state.is_nudged = true;
        self.changed.notify_all();
        change(&mut state)
    }

    /// The board and the membership, as soon as either differs from the last assignment's, or else after
    /// `timeout`. `None` once the gateway has stopped.
    pub fn next_board(&self, timeout: Duration) -> Option<(Arc<Board>, Option<Membership>)> {
        let incarnation = |it: &Option<Membership>| it.as_ref().map(|it| it.incarnation);
        let state = self.wait(timeout, |state| {
            let is_current = |assignment: &Arc<Assignment>| {
                assignment.board.map.epoch >= state.board.map.epoch
                    && incarnation(&assignment.membership) == incarnation(&state.membership)
            };
            state.is_stopped || !state.assignment.as_ref().is_some_and(is_current)
        });
        (!state.is_stopped).then(|| (state.board.clone(), state.membership.clone()))
    }

    /// Records what the follower has done, and has each group's thread do its part.
    pub fn assign(self: &Arc<Self>, assignment: Assignment, report: Report) -> Result<()> {
        let mut state = self.state();
        let is_news = state.report != report
            || state.assignment.as_ref().is_none_or(|it| it.applied != assignment.applied);
        let (assignment, known) = (Arc::new(assignment), state.assignment.take());
        (state.report, state.assignment) = (report, Some(assignment.clone()));
        state.is_nudged |= is_news;
        if known.as_ref().is_none_or(|it| it.board.map.epoch != assignment.board.map.epoch) {
            self.assigned.notify_all();
        }
        self.changed.notify_all();
        let started = group::start_missing(self, &mut state, &assignment);
        drop((state, known));
        started
    }
}
