//! One gateway's reading of the board.

use std::collections::BTreeMap;
use std::time::Duration;

use farblock_fabric::Timestamp;
use uuid::Uuid;

use super::map::{Board, Gateway, GatewayState, Incarnation, MAX_GATEWAYS, Map, Slot};
use super::placement::place;

/// The most by which a wait for Ceph puts off suspecting another gateway. That one has waited too,
/// and may get its answer later.
const MAX_GRACE: Duration = Duration::from_secs(10);

/// Hosts are no longer told of a gateway that has been down for this long, if another can be named.
const ABSENCE: Duration = Duration::from_secs(600);

/// Each setback doubles the time before a gateway gets groups back, this many times at most. A
/// quiet hour forgives them.
const MAX_SETBACKS: u32 = 8;
const FORGIVENESS: Duration = Duration::from_secs(3600);

pub struct Member {
    /// What it joins as next, or has joined as.
    instance: Uuid,
    lease: Duration,
    has_joined: bool,
    /// It never takes another, since its controller IDs follow from this.
    slot: Option<Slot>,
    state: GatewayState,
    /// Each gateway's membership and count of beats, and when this one first saw them.
    seen: BTreeMap<Slot, (Progress, Timestamp)>,
    last_answer: Option<Timestamp>,
    /// No silence before this time counts.
    calm_since: Timestamp,
    steady_at: Timestamp,
    setbacks: u32,
}

type Progress = (Option<Uuid>, Option<u64>);

/// One exchange with Ceph.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    /// Before the first request was sent, and after the board had been read.
    pub start: Timestamp,
    pub end: Timestamp,
    /// The gateway wrote its beat before it read.
    pub has_beaten: bool,
}

#[derive(Debug, Default)]
pub struct Decision {
    /// The lease now lasts until then.
    pub lease_end: Option<Timestamp>,
    /// The membership has ended. Call [`Member::rejoin`].
    pub is_expelled: bool,
    pub proposal: Option<Proposal>,
}

/// The next map. It may be written only if the map and the beats of `silent` are as they were read.
#[derive(Debug)]
pub struct Proposal {
    pub map: Map,
    pub silent: Vec<Uuid>,
}

impl Member {
    pub fn new(instance: Uuid, lease: Duration) -> Self {
        Self {
            instance,
            lease,
            has_joined: false,
            slot: None,
            state: GatewayState::Starting,
            seen: BTreeMap::new(),
            last_answer: None,
            calm_since: Timestamp::default(),
            steady_at: Timestamp::NEVER,
            setbacks: 0,
        }
    }

    /// `None` until the map has it. Only then may it write beats.
    pub fn incarnation(&self) -> Option<Incarnation> {
        Some(Incarnation { slot: self.slot.filter(|_| self.has_joined)?, instance: self.instance })
    }

    pub fn is_steady(&self, now: Timestamp) -> bool {
        now >= self.steady_at
    }

    /// Starts a new membership, under an instance that has never been used.
    pub fn rejoin(&mut self, instance: Uuid) {
        (self.instance, self.has_joined) = (instance, false);
    }

    /// Takes in a board. `own` is what the map should say of this gateway, but for its instance and
    /// its lease.
    pub fn observe(&mut self, board: &Board, round: Round, own: Gateway) -> Decision {
        self.note_times(board, round, own.state);
        let found =
            board.map.incarnations().find(|(incarnation, _)| incarnation.instance == self.instance);
        match found {
            Some((incarnation, _)) => (self.slot, self.has_joined) = (Some(incarnation.slot), true),
            None if self.has_joined => {
                self.set_back(round.end);
                return Decision { is_expelled: true, ..Decision::default() };
            }
            None => {}
        }

        let (mut map, mut silent) = (board.map.clone(), Vec::new());
        for (incarnation, gateway) in
            board.map.incarnations().filter(|it| Some(it.0) != self.incarnation())
        {
            // The two clocks may run at different speeds.
            let lease = Duration::from_millis(gateway.lease_ms.into()) * 17 / 16;
            if round.start > self.seen[&incarnation.slot].1.max(self.calm_since) + lease {
                map.expel(incarnation);
                silent.push(gateway.id);
            }
        }
        if let Some(slot) =
            self.incarnation().map(|it| it.slot).or_else(|| self.free_slot(&map, own.id))
        {
            let (instance, lease_ms) = (Some(self.instance), self.lease.as_millis() as u32);
            // Hosts keep the paths of a gateway that restarts.
            let kept = map.gateways.remove(&slot).filter(|_| own.state == GatewayState::Starting);
            let listeners = kept.map_or(own.listeners, |it| it.listeners);
            map.gateways.insert(slot, Gateway { instance, lease_ms, listeners, ..own });
        }
        let is_long_gone = |slot| {
            let since = self.seen.get(&slot).filter(|(progress, _)| progress.0.is_none());
            since.is_some_and(|&(_, since)| round.end > since + ABSENCE)
        };
        place(&mut map, board, &is_long_gone);

        let is_renewed = round.has_beaten && self.has_joined;
        Decision {
            lease_end: is_renewed.then(|| round.start + self.lease),
            is_expelled: false,
            proposal: (map != board.map).then_some(Proposal { map, silent }),
        }
    }

    fn note_times(&mut self, board: &Board, Round { end: now, .. }: Round, state: GatewayState) {
        let wait = now.since(self.last_answer.replace(now).unwrap_or(now));
        if wait > self.lease / 2 {
            self.calm_since = self.calm_since.max(now + wait.min(MAX_GRACE));
        }
        if wait > self.lease && self.steady_at != Timestamp::NEVER {
            self.steady_at = self.steady_at.max(now + self.lease);
        }
        match (std::mem::replace(&mut self.state, state), state) {
            (GatewayState::Serving, GatewayState::NoListener) => self.set_back(now),
            (_, GatewayState::Serving) if self.steady_at == Timestamp::NEVER && self.has_joined => {
                self.steady_at = now + self.lease * (1 << self.setbacks);
            }
            _ => {}
        }

        self.seen.retain(|slot, _| board.map.gateways.contains_key(slot));
        for (&slot, gateway) in &board.map.gateways {
            let progress = (gateway.instance, board.beat(slot).map(|it| it.count));
            if self.seen.get(&slot).is_none_or(|seen| seen.0 != progress) {
                self.seen.insert(slot, (progress, now));
            }
        }
    }

    /// A gateway that keeps failing must not keep getting groups.
    fn set_back(&mut self, now: Timestamp) {
        let earlier = if now.since(self.steady_at) > FORGIVENESS { 0 } else { self.setbacks };
        (self.setbacks, self.steady_at) = (MAX_SETBACKS.min(earlier + 1), Timestamp::NEVER);
    }

    /// The slot that the gateway with this ID may join in.
    fn free_slot(&self, map: &Map, id: Uuid) -> Option<Slot> {
        let is_free = |slot: &Slot| !map.gateways.contains_key(slot);
        match map.gateways.iter().find(|(_, it)| it.id == id) {
            Some((&slot, own)) => own.instance.is_none().then_some(slot),
            None => {
                (1..=MAX_GATEWAYS).filter(is_free).find(|&it| self.slot.is_none_or(|own| own == it))
            }
        }
        .filter(|&slot| self.slot.is_none_or(|own| own == slot))
    }
}
