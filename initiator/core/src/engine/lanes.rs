//! One engine's I/O queues, one on each path, and the choice among them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use farblock_fabric::host::{Connection, HostEvent, QueueSpec};
use farblock_fabric::io::{ConnId, Io};
use farblock_fabric::{Purpose, Timestamp};
use slab::Slab;
use zerocopy::IntoBytes;

use super::authenticate::Exchange;
use super::claims::Check;
use super::flush::Batch;
use crate::Policy;
use crate::session::{CONNECT_TIMEOUT, Order, Preference, Route, Session, View, Writes};

/// The token of a lane's Connect command.
pub(super) const CONNECT: u64 = u64::MAX;

/// How long to wait before another try, after a queue could not be connected.
const RETRY: Duration = Duration::from_millis(250);

/// The same, after it could not authenticate. Each try costs both ends much arithmetic.
const RETRY_REFUSED: Duration = Duration::from_secs(2);

/// How long a path is avoided for a namespace after it has said that it can't reach it.
const SHUN: Duration = Duration::from_millis(500);

/// How long a path is the last resort after a command has timed out on it. It may well connect
/// again at once, and still not work.
const DISTRUST: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The transport is coming up.
    Opening,
    /// The Connect command is under way, or the authentication that follows it.
    Binding,
    Live,
    Closing,
}

pub(super) struct Lane {
    pub link: Connection,
    pub route: Route,
    pub phase: Phase,
    pub opened: Timestamp,
    /// Why it failed, and whether that was the target's misbehaviour.
    pub fault: Option<(String, bool)>,
    /// The authentication that is under way.
    pub exchange: Option<Box<Exchange>>,
    /// When the last one ended.
    pub authenticated_at: Option<Timestamp>,
    /// How many of its controller's renewals it has followed.
    pub renewals: u64,
    pub batches: Vec<Batch>,
    /// Where it last counted each namespace's volatile writes.
    pub unflushed: BTreeMap<u32, Arc<Writes>>,
    /// For each namespace that is claimed.
    pub checks: BTreeMap<u32, Check>,
    spec: QueueSpec,
    /// Namespaces, and until when.
    shunned: Vec<(u32, Timestamp)>,
}

impl Lane {
    /// How well it serves a namespace, if it may carry that one's I/O now.
    fn preference(&self, nsid: u32, now: Timestamp) -> Option<Preference> {
        self.reaches(nsid, now).filter(|_| !self.is_checking(nsid))
    }

    pub(super) fn reaches(&self, nsid: u32, now: Timestamp) -> Option<Preference> {
        let shunned = self.shunned.iter().any(|&(id, until)| id == nsid && now < until);
        self.route.serves.get(&nsid).copied().filter(|_| !shunned)
    }

    pub(super) fn shun(&mut self, nsid: u32, now: Timestamp) {
        self.shunned.retain(|&(id, until)| id != nsid && now < until);
        self.shunned.push((nsid, now + SHUN));
        self.check_again(nsid);
    }

    /// Sends the Connect command, once the transport is up and there is memory for its data.
    pub(super) fn bind(&mut self, io: &mut impl Io, session: &Session) {
        if self.phase == Phase::Opening && self.link.has_room() {
            let (command, data) = session.terms.connect(&self.spec, self.spec.controller_id);
            if let Some(mut buffer) = io.allocate(Purpose::Capsule, size_of_val(&data)) {
                buffer.copy_from_slice(data.as_bytes());
                self.link.submit(io, CONNECT, command, Some(buffer), Timestamp::NEVER);
                self.phase = Phase::Binding;
            }
        }
    }

    pub(super) fn queue_id(&self) -> u16 {
        self.spec.queue_id
    }

    /// Whether all that keeps it from sending its Connect is a lack of memory.
    pub(super) fn is_starved(&self) -> bool {
        self.phase == Phase::Opening && self.link.has_room()
    }

    pub(super) fn is_connecting(&self) -> bool {
        matches!(self.phase, Phase::Opening | Phase::Binding)
    }

    pub(super) fn is_overdue(&self, now: Timestamp) -> bool {
        now > match &self.exchange {
            Some(exchange) => exchange.deadline.min(self.link.deadline()),
            None if self.is_connecting() => self.opened + CONNECT_TIMEOUT,
            None => self.link.deadline(),
        }
    }

    pub(super) fn close(&mut self, io: &mut impl Io, reports: &mut VecDeque<HostEvent>) {
        (self.phase, self.exchange) = (Phase::Closing, None);
        self.link.close(io, reports);
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.route.association.free_queue_ids.lock().unwrap().push_back(self.spec.queue_id);
    }
}

/// The room that a piece needs on a lane.
#[derive(Clone, Copy)]
pub(super) struct Need {
    pub commands: usize,
    /// A lane with so many in flight is full, even if it has an entry to spare for a pair.
    pub depth: u16,
    /// The only path that will do.
    pub path: Option<usize>,
}

impl Need {
    fn is_met_by(self, lane: &Lane) -> bool {
        lane.exchange.is_none()
            && lane.link.has_room_for(self.commands)
            && lane.link.in_flight() < self.depth.into()
    }
}

/// Where a command can go.
pub(super) enum Choice {
    Lane(usize),
    /// The lanes that it should take are full.
    Busy,
    Nowhere,
}

#[derive(Default)]
pub(super) struct Lanes {
    /// By owner.
    pub all: Slab<Lane>,
    /// The path that was used last.
    last_path: usize,
    /// Until when each path is distrusted.
    distrusted: BTreeMap<usize, Timestamp>,
    retry_at: Timestamp,
    /// Why a queue could not be connected, if the last one could not.
    pub last_failure: Option<String>,
}

impl Lanes {
    /// Follows the view, and opens a lane on every live path that has none. False if some is left.
    pub(super) fn open_missing(
        &mut self,
        io: &mut impl Io,
        session: &Session,
        view: &View,
        now: Timestamp,
    ) -> bool {
        for (_, lane) in &mut self.all {
            let mut routes = view.routes.iter();
            if let Some(route) =
                routes.find(|it| Arc::ptr_eq(&it.association, &lane.route.association))
            {
                lane.route.serves = route.serves.clone();
            }
        }
        // Decided once, so that a path that fails at once does not keep the next from its turn.
        let (mut complete, due) = (true, now >= self.retry_at);
        for path in 0..view.routes.last().map_or(0, |route| route.path + 1) {
            let mut routes = view
                .routes
                .iter()
                .filter(|it| it.path == path && !it.association.is_lost())
                .peekable();
            let has_lane =
                self.all.iter().any(|(_, it)| it.route.path == path && it.phase != Phase::Closing);
            if has_lane || routes.peek().is_none() {
                continue;
            }
            complete = false;
            if !due {
                continue;
            }
            let claim =
                |route: &Route| route.association.free_queue_ids.lock().unwrap().pop_front();
            match routes.find_map(|route| Some((route, claim(route)?))) {
                Some((route, queue_id)) => self.open(io, route, queue_id, now),
                None => session.order(Order::MoreQueues(path)),
            }
        }
        complete
    }

    fn open(&mut self, io: &mut impl Io, route: &Route, queue_id: u16, now: Timestamp) {
        let association = &route.association;
        let spec = QueueSpec { queue_id, ..association.spec };
        match Connection::connect(io, association.endpoint, spec, self.all.vacant_key() as ConnId) {
            Ok(link) => {
                let (route, phase) = (route.clone(), Phase::Opening);
                self.all.insert(Lane {
                    link,
                    route,
                    phase,
                    opened: now,
                    fault: None,
                    exchange: None,
                    authenticated_at: None,
                    renewals: association.renewals.load(Acquire),
                    batches: Vec::new(),
                    unflushed: BTreeMap::new(),
                    checks: BTreeMap::new(),
                    spec,
                    shunned: Vec::new(),
                });
            }
            Err(error) => {
                association.free_queue_ids.lock().unwrap().push_back(queue_id);
                self.could_not_connect(error.to_string(), now);
            }
        }
    }

    pub(super) fn could_not_connect(&mut self, reason: String, now: Timestamp) {
        if self.last_failure.as_ref() != Some(&reason) {
            tracing::warn!("cannot connect an I/O queue: {reason}");
        }
        (self.last_failure, self.retry_at) = (Some(reason), now + RETRY);
    }

    /// Makes the wait before the next try a long one.
    pub(super) fn back_off(&mut self, now: Timestamp) {
        self.retry_at = now + RETRY_REFUSED;
    }

    /// A command has timed out on this lane.
    pub(super) fn distrust(&mut self, owner: usize, now: Timestamp) {
        self.distrusted.insert(self.all[owner].route.path, now + DISTRUST);
    }

    /// Whether a lane for this namespace is coming up, and nothing has gone wrong with that yet.
    pub(super) fn expects(&self, nsid: u32, now: Timestamp) -> bool {
        let mut lanes = self.all.iter().map(|(_, lane)| lane);
        self.last_failure.is_none()
            && lanes.any(|it| {
                (it.is_connecting() || it.is_checking(nsid)) && it.reaches(nsid, now).is_some()
            })
    }

    /// The policy's choice among the lanes that serve the namespace best. The path to `avoid` is
    /// the last resort.
    pub(super) fn choose(
        &mut self,
        nsid: u32,
        need: Need,
        policy: Policy,
        avoid: Option<usize>,
        now: Timestamp,
    ) -> Choice {
        if let (1, Some((owner, only))) = (self.all.len(), self.all.iter().next())
            && only.phase == Phase::Live
            && need.path.is_none()
            && usize::from(only.spec.depth) > need.commands
            && only.preference(nsid, now).is_some()
        {
            return if need.is_met_by(only) { Choice::Lane(owner) } else { Choice::Busy };
        }
        let live = self.all.iter().filter(|(_, lane)| lane.phase == Phase::Live);
        // A path that has come since a pair was taken in may be too shallow for it.
        let able = live.filter(|(_, lane)| usize::from(lane.spec.depth) > need.commands);
        let able = able.filter(|(_, lane)| need.path.is_none_or(|path| path == lane.route.path));
        let ranked = able.filter_map(|(owner, lane)| {
            let (path, full) = (lane.route.path, !need.is_met_by(lane));
            let in_turn = path.wrapping_sub(self.last_path + 1);
            let rank = match policy {
                Policy::Failover => (false, path, 0),
                Policy::RoundRobin => (full, in_turn, 0),
                Policy::LeastQueueDepth => (full, lane.link.in_flight(), in_turn),
            };
            let distrusted = self.distrusted.get(&path).is_some_and(|&until| now < until);
            Some(((avoid == Some(path), distrusted), lane.preference(nsid, now)?, rank, owner))
        });
        match ranked.min().map(|(.., owner)| (owner, &self.all[owner])) {
            Some((owner, lane)) if need.is_met_by(lane) => {
                self.last_path = lane.route.path;
                Choice::Lane(owner)
            }
            Some(_) => Choice::Busy,
            None => Choice::Nowhere,
        }
    }
}
