//! One engine's I/O queues, one on each path, and the choice among them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_fabric::host::{Connection, QueueSpec};
use farblock_fabric::io::{ConnId, Io};
use farblock_nvme::{Nsid, Qid};
use slab::Slab;

use super::queue::{IoQueue, QueueState};
use crate::session::{ControlMessage, Route, Session, Snapshot};
use crate::types::Policy;

/// How long to wait before another try, after a queue could not be connected.
const RECONNECT_DELAY: Duration = Duration::from_millis(250);

/// The same, after it could not authenticate. Each try costs both ends much arithmetic.
const AUTH_RETRY_DELAY: Duration = Duration::from_secs(2);

/// How long a path is the last resort after a command has timed out on it. It may well connect
/// again at once, and still not work.
const DEGRADED_TIME: Duration = Duration::from_secs(300);

/// What a request needs of a queue.
#[derive(Clone, Copy)]
pub(super) struct Requirements {
    pub nsid: Nsid,
    /// How many SQ entries it takes.
    pub commands: usize,
    /// A queue with so many commands in flight is full, even if it has a spare entry for fusing.
    pub depth: u16,
    /// The only path that will do.
    pub path: Option<usize>,
}

impl Requirements {
    /// Whether the queue would do if it were empty. One on a path that came after a fused pair was
    /// accepted may be too shallow for it.
    #[inline]
    fn suits(self, queue: &IoQueue) -> bool {
        queue.state == QueueState::Live
            && usize::from(queue.spec.depth) > self.commands
            && self.path.is_none_or(|path| path == queue.route.path)
    }

    #[inline]
    fn has_room(self, queue: &IoQueue) -> bool {
        queue.handshake.is_none()
            && queue.connection.has_room_for(self.commands)
            && queue.connection.in_flight() < self.depth.into()
    }
}

/// Where a command can go.
pub(super) enum Choice {
    /// To the queue in this slot.
    Queue(usize),
    /// The queues that it should take are full.
    Full,
    NoPath,
}

#[derive(Default)]
pub(super) struct IoQueues {
    /// A queue's slot here is its connection's [`ConnId`] too.
    pub all: Slab<IoQueue>,
    last_path: usize,
    /// Until when each path is degraded.
    degraded: BTreeMap<usize, Timestamp>,
    reconnect_at: Timestamp,
    /// Why a queue could not be connected, if the last one could not.
    pub connect_error: Option<String>,
}

impl IoQueues {
    pub fn for_paths(count: usize) -> Self {
        Self { all: Slab::with_capacity(count), ..Self::default() }
    }

    /// Takes up the snapshot's routes, and opens a queue on every live path that has none. True if
    /// no queue was missing.
    pub fn open_missing(
        &mut self,
        io: &mut impl Io,
        session: &Session,
        snapshot: &Snapshot,
        now: Timestamp,
    ) -> bool {
        let routes = &snapshot.routes;
        for (_, queue) in &mut self.all {
            let own = &queue.route.association;
            if let Some(route) = routes.iter().find(|it| Arc::ptr_eq(&it.association, own)) {
                queue.route.serves = route.serves.clone();
            }
        }
        // Decided once, so that a path that fails at once does not delay the paths after it.
        let may_connect = now >= self.reconnect_at;
        let mut is_complete = true;
        for path in 0..routes.last().map_or(0, |route| route.path + 1) {
            let mut live =
                routes.iter().filter(|it| it.path == path && !it.association.is_lost()).peekable();
            let is_open = |it: &IoQueue| it.route.path == path && it.state != QueueState::Closing;
            if self.all.iter().any(|(_, queue)| is_open(queue)) || live.peek().is_none() {
                continue;
            }
            is_complete = false;
            if may_connect {
                let take_qid = |it: &Route| it.association.free_qids.lock().unwrap().pop_front();
                match live.find_map(|route| Some((route, take_qid(route)?))) {
                    Some((route, qid)) => self.open(io, route, qid, now),
                    None => session.send(ControlMessage::MoreQueues(path)),
                }
            }
        }
        is_complete
    }

    fn open(&mut self, io: &mut impl Io, route: &Route, qid: Qid, now: Timestamp) {
        let association = &route.association;
        let spec = QueueSpec { queue_id: qid.0, ..association.spec };
        let slot = self.all.vacant_entry();
        let psk = association.credentials.psk.as_ref();
        match Connection::connect(io, association.endpoint, spec, psk, slot.key() as ConnId) {
            Ok(connection) => _ = slot.insert(IoQueue::new(connection, route.clone(), spec, now)),
            Err(error) => {
                association.free_qids.lock().unwrap().push_back(qid);
                self.connect_failed(error.to_string(), now);
            }
        }
    }

    pub fn connect_failed(&mut self, reason: String, now: Timestamp) {
        if self.connect_error.as_ref() != Some(&reason) {
            tracing::warn!("cannot connect an I/O queue: {reason}");
        }
        self.connect_error = Some(reason);
        self.reconnect_at = now + RECONNECT_DELAY;
    }

    pub fn back_off_after_auth_failure(&mut self, now: Timestamp) {
        self.reconnect_at = now + AUTH_RETRY_DELAY;
    }

    /// Makes a queue's path the last resort, since a command has timed out on it.
    pub fn mark_degraded(&mut self, slot: usize, now: Timestamp) {
        self.degraded.insert(self.all[slot].route.path, now + DEGRADED_TIME);
    }

    /// Whether a queue for this namespace is coming up, and no connection has failed.
    pub fn expects_queue_for(&self, nsid: Nsid, now: Timestamp) -> bool {
        self.connect_error.is_none()
            && self.all.iter().any(|(_, queue)| {
                (queue.is_connecting() || queue.is_checking_claim(nsid))
                    && queue.reaches(nsid, now).is_some()
            })
    }

    /// The policy's choice among the queues that serve the namespace best. The path to `avoid` is
    /// the last resort.
    #[inline(always)]
    pub fn choose(
        &mut self,
        needs: Requirements,
        policy: Policy,
        avoid: Option<usize>,
        now: Timestamp,
    ) -> Choice {
        if let (1, Some((slot, only))) = (self.all.len(), self.all.iter().next())
            && needs.suits(only)
            && only.preference(needs.nsid, now).is_some()
        {
            return if needs.has_room(only) { Choice::Queue(slot) } else { Choice::Full };
        }
        self.rank(needs, policy, avoid, now)
    }

    #[inline(never)]
    fn rank(
        &mut self,
        needs: Requirements,
        policy: Policy,
        avoid: Option<usize>,
        now: Timestamp,
    ) -> Choice {
        let suitable = self.all.iter().filter(|(_, queue)| needs.suits(queue));
        let ranked = suitable.filter_map(|(slot, queue)| {
            let (path, is_full) = (queue.route.path, !needs.has_room(queue));
            let rotation = path.wrapping_sub(self.last_path + 1);
            let rank = match policy {
                Policy::Failover => (false, path, 0),
                Policy::RoundRobin => (is_full, rotation, 0),
                Policy::LeastQueueDepth => (is_full, queue.connection.in_flight(), rotation),
            };
            let is_degraded = self.degraded.get(&path).is_some_and(|&until| now < until);
            let preference = queue.preference(needs.nsid, now)?;
            Some(((avoid == Some(path), is_degraded), preference, rank, slot))
        });
        match ranked.min().map(|(.., slot)| (slot, &self.all[slot])) {
            Some((slot, queue)) if needs.has_room(queue) => {
                self.last_path = queue.route.path;
                Choice::Queue(slot)
            }
            Some(_) => Choice::Full,
            None => Choice::NoPath,
        }
    }
}
