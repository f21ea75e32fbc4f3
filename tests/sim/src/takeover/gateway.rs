//! One gateway's process: the product's [`Member`] and [`Duty`], between steps that take any time.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use farblock::Uuid;
use farblock_fabric::Timestamp;
use farblock_target_core::cluster::{
    Beat, Board, Duty, Gateway, GatewayState, GroupId, Incarnation, Member, Proposal, Round,
};
use fastrand::Rng;

use super::ceph::Ceph;

pub const LEASE_MS: u64 = 2000;
pub const BEAT_PERIOD_MS: u64 = 250;

/// The heartbeat's next step.
enum Step {
    Start,
    Beat(Timestamp),
    Read(Timestamp, bool),
    Observe(Timestamp, bool, Board),
    Swap(Box<Board>, Proposal),
}

pub struct Holding {
    pub client: String,
    incarnation: Incarnation,
    /// The client that this one has had blocklisted.
    fenced: Option<String>,
    /// What librbd believes of the block, once the image is open.
    pub cached: Option<u64>,
    pub is_writing: bool,
    pub is_broken: bool,
}

pub struct Process {
    id: Uuid,
    member: Member,
    step: Step,
    beats: u64,
    pub state: GatewayState,
    board: Board,
    pub lease_end: Timestamp,
    pub holdings: BTreeMap<GroupId, Holding>,
    /// The epoch of its last change to each group.
    written: BTreeMap<GroupId, u64>,
}

impl Process {
    pub fn start(id: Uuid, rng: &mut Rng) -> Self {
        let member = Member::new(Uuid::from_u128(rng.u128(..)), Duration::from_millis(LEASE_MS));
        let (beats, board, lease_end, holdings, written) = Default::default();
        Self {
            id,
            member,
            step: Step::Start,
            beats,
            state: GatewayState::Serving,
            board,
            lease_end,
            holdings,
            written,
        }
    }

    /// Whether the heartbeat's next step is a request to Ceph.
    pub fn needs_ceph(&self) -> bool {
        !matches!(self.step, Step::Start | Step::Observe(..))
    }

    /// Takes the heartbeat's next step. True if that ends a round.
    pub fn beat(&mut self, ceph: &mut Ceph, now: Timestamp, rng: &mut Rng) -> bool {
        self.step = match (mem::replace(&mut self.step, Step::Start), self.member.incarnation()) {
            (Step::Start, _) => Step::Beat(now),
            (Step::Beat(start), Some(Incarnation { instance, .. })) => {
                self.beats += 1;
                let is_steady = self.member.is_steady(now);
                ceph.board.beats.insert(
                    self.id,
                    Beat { instance, count: self.beats, is_steady, ..Beat::default() },
                );
                Step::Read(start, true)
            }
            (Step::Beat(start), None) => Step::Read(start, false),
            (Step::Read(start, has_beaten), _) => {
                Step::Observe(start, has_beaten, ceph.board.clone())
            }
            (Step::Observe(start, has_beaten, board), _) => {
                let own = Gateway { id: self.id, state: self.state, ..Gateway::default() };
                let decision =
                    self.member.observe(&board, Round { start, end: now, has_beaten }, own);
                self.lease_end = decision.lease_end.unwrap_or(self.lease_end);
                if decision.is_expelled {
                    self.member.rejoin(Uuid::from_u128(rng.u128(..)));
                    self.lease_end = Timestamp::default();
                    self.holdings.values_mut().for_each(|it| it.is_broken = true);
                }
                self.board = board.clone();
                decision.proposal.map_or(Step::Start, |proposal| Step::Swap(board.into(), proposal))
            }
            (Step::Swap(read, Proposal { map, silent }), _) => {
                ceph.swap(&read, map, &silent);
                Step::Start
            }
        };
        matches!(self.step, Step::Start)
    }

    /// Takes one step of a group's duty, by the board as it was last read.
    pub fn do_duty(&mut self, group: GroupId, ceph: &mut Ceph, rng: &mut Rng) {
        let (incarnation, map) = (self.member.incarnation(), &self.board.map);
        let duty = incarnation.map_or(Duty::Nothing, |incarnation| map.duty(group, incarnation));
        let written = self.written.entry(group).or_default();
        if map.epoch < *written {
            return;
        }
        let usable = self
            .holdings
            .get_mut(&group)
            .filter(|it| Some(it.incarnation) == incarnation && !it.is_broken);
        match (duty, usable) {
            (Duty::Serve(client), Some(own)) if own.client == client => {
                own.cached = own.cached.or_else(|| ceph.lock(group, client));
            }
            (Duty::Release(client), Some(own)) if own.client == client => {
                if own.cached.take().is_none() && !own.is_writing {
                    ceph.unlock(group, client);
                    *written = ceph.update(|map| map.release(group, client));
                }
            }
            (Duty::Serve(client) | Duty::Release(client), _) => {
                self.holdings.remove(&group);
                *written = ceph.update(|map| map.abandon(group, client));
            }
            (Duty::Claim(old), Some(own)) if own.fenced.as_deref() != old => {
                ceph.blocklist.extend(old.map(str::to_owned));
                own.fenced = old.map(str::to_owned);
            }
            (Duty::Claim(old), Some(own)) => {
                *written = ceph.update(|map| map.claim(group, own.incarnation, &own.client, old))
            }
            (Duty::Prepare, Some(_)) => {}
            (Duty::Claim(_) | Duty::Prepare, None) => {
                let (client, incarnation) =
                    (rng.u64(..).to_string(), incarnation.expect("it has a duty"));
                let holding = Holding {
                    client,
                    incarnation,
                    fenced: None,
                    cached: None,
                    is_writing: false,
                    is_broken: false,
                };
                self.holdings.insert(group, holding);
            }
            (Duty::Nothing, _) => _ = self.holdings.remove(&group),
        }
    }
}
