//! The thread that keeps a gateway in its pool's map. It waits for nothing but Ceph.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use farblock_backend::rbd::Omap;
use farblock_fabric::Timestamp;
use farblock_target_core::cluster::{self, Beat, Board, Decision, Map, Member, Proposal, Round};
use tracing::{info, warn};
use uuid::Uuid;

use super::store::OBJECT;
use super::{Gateway, Membership, Report, State};

const BEAT_PERIOD: Duration = Duration::from_millis(250);

/// One change of the map is usually followed by others, so for a while it is read more often.
const BUSY_PERIOD: Duration = Duration::from_millis(25);
const BUSY_TIME: Duration = Duration::from_secs(1);

struct Heartbeat<'a> {
    gateway: &'a Gateway,
    member: Member,
    name: String,
    /// The last beat that was written, and when.
    beat: Beat,
    beaten_at: Timestamp,
    busy_until: Instant,
}

pub(super) fn run(gateway: &Gateway) {
    let mut heartbeat = Heartbeat {
        gateway,
        member: Member::new(Uuid::new_v4(), gateway.lease_time),
        name: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        beat: Beat::default(),
        beaten_at: Timestamp::default(),
        busy_until: Instant::now(),
    };
    let mut period = Duration::ZERO;
    loop {
        let mut state = gateway.wait(period, |it| it.is_nudged || it.is_stopped);
        if state.is_stopped {
            return;
        }
        state.is_nudged = false;
        drop(state);

        let fault = heartbeat.round().err().map(|error| format!("{error:#}"));
        let mut state = gateway.state();
        let is_busy = Instant::now() < heartbeat.busy_until || state.fences.is_waiting();
        period = if is_busy && fault.is_none() { BUSY_PERIOD } else { BEAT_PERIOD };
        let before = mem::replace(&mut state.fault, fault.clone());
        drop(state);
        match &fault {
            _ if fault == before => {}
            Some(reason) => warn!(reason, "pool {}: {reason}", gateway.pool_name),
            None => info!("pool {}: Ceph answers again", gateway.pool_name),
        }
    }
}

impl Heartbeat<'_> {
    fn round(&mut self) -> Result<()> {
        let (gateway, start) = (self.gateway, Timestamp::now());
        let (before, asked) = {
            let mut state = gateway.state();
            (state.board.clone(), state.fences.waiting(start))
        };
        let beat = self
            .next_beat(&before, start)
            .map(|it| Beat { fences: super::fences::to_pass_on(&asked, &before), ..it });
        let beat = beat.filter(|it| *it != self.beat || start >= self.beaten_at + BEAT_PERIOD);
        let has_beaten = beat.is_some();
        if let Some(beat) = beat {
            self.beat = Beat { count: beat.count + 1, ..beat };
            gateway.store.write_beat(gateway.id, &self.beat)?;
            self.beaten_at = start;
        }

        let read = gateway.store.read_board()?;
        let board = &read.board;
        ensure!(
            board.map.epoch >= before.map.epoch,
            "the object {OBJECT} has been removed or replaced. Restore it, and restart every gateway"
        );
        let round = Round { start, end: Timestamp::now(), has_beaten };
        let mut decision = self.member.observe(board, round, self.own_entry());
        let needs_announcement =
            self.publish(board, &decision) || has_new_paths(&before.map, &board.map);
        gateway.state().fences.settle(&asked, board);
        if let Some(target) = gateway.target().filter(|_| needs_announcement) {
            target.announce();
        }
        if board.map.epoch != before.map.epoch {
            self.busy_until = Instant::now() + BUSY_TIME;
        }

        let is_own = |it: &cluster::Change| Some(it.incarnation) == self.member.incarnation();
        if board.map.change.as_ref().is_some_and(is_own) && !gateway.state().is_changing {
            let unchanged = || Proposal { map: board.map.clone(), silent: Vec::new() };
            decision.proposal.get_or_insert_with(unchanged).map.change = None;
        }
        let Some(Proposal { map, silent }) = decision.proposal else { return Ok(()) };
        // A gateway that has left must not join again.
        if !gateway.state().is_stopped && gateway.store.swap(&read, map, &silent, Omap::new())? {
            for (slot, it) in board.map.gateways.iter().filter(|(_, it)| silent.contains(&it.id)) {
                warn!(
                    "pool {}: gateway {slot} on {} has fallen silent, and is expelled",
                    gateway.pool_name, it.name
                );
            }
            gateway.tell(|_| ());
        }
        Ok(())
    }

    /// `None` unless this gateway is in the map.
    fn next_beat(&self, board: &Board, now: Timestamp) -> Option<Beat> {
        let incarnation = self.member.incarnation()?;
        let fenced = self
            .gateway
            .target()
            .map(|target| super::fences::carry_out(board, incarnation.slot, &target));
        let state = self.gateway.state();
        let assignment = state
            .assignment
            .as_ref()
            .filter(|it| it.membership.as_ref().is_some_and(|it| it.incarnation == incarnation));
        let followed = assignment.map_or(0, |it| it.applied);
        let Report { connections, users, .. } = state.report.clone();
        let groups = state.groups.iter();
        Some(Beat {
            instance: incarnation.instance,
            count: self.beat.count,
            applied: groups.clone().filter_map(|(_, it)| it.applied).fold(followed, u64::min),
            is_steady: self.member.is_steady(now),
            connections,
            users,
            refused: state
                .refusals
                .iter()
                .filter(|it| Instant::now() < *it.1)
                .map(|it| *it.0)
                .collect(),
            image_faults: groups
                .clone()
                .flat_map(|(_, it)| it.image_faults.clone())
                .take(256)
                .collect(),
            group_faults: groups.filter_map(|(&id, it)| Some((id, it.fault.clone()?))).collect(),
            fences: Vec::new(),
            fenced: fenced.unwrap_or_default(),
        })
    }

    fn own_entry(&self) -> cluster::Gateway {
        let client = self.gateway.store.client().address().to_owned();
        let state = self.gateway.state();
        cluster::Gateway {
            id: self.gateway.id,
            name: self.name.clone(),
            client,
            listeners: state.report.listeners.clone(),
            state: state.own_state(),
            ..cluster::Gateway::default()
        }
    }

    /// Gives the other threads the board. True if a lease that had lapsed now lasts again.
    fn publish(&mut self, board: &Board, decision: &Decision) -> bool {
        let (gateway, board) = (self.gateway, Arc::new(board.clone()));
        let joined = self.member.incarnation().filter(|_| gateway.state().membership.is_none());
        if decision.is_expelled && !gateway.has_left() {
            warn!(
                "pool {}: this gateway was silent for too long, and has been expelled",
                gateway.pool_name
            );
        } else if let Some(incarnation) = joined {
            info!("pool {}: joined as gateway {}", gateway.pool_name, incarnation.slot);
        }

        let mut state = gateway.state();
        if decision.is_expelled {
            state.membership.take().inspect(|it| _ = it.lease.set_end(Timestamp::default()));
            (state.expulsions, state.is_nudged) = (state.expulsions + 1, true);
            self.member.rejoin(Uuid::new_v4());
        } else if let Some(incarnation) = joined {
            (state.membership, state.is_nudged) =
                (Some(Membership { incarnation, lease: Arc::default() }), true);
        }
        state.board = board;
        self.gateway.changed.notify_all();
        let renewal =
            state.membership.as_ref().zip(decision.lease_end).filter(|_| !state.is_stopped);
        renewal.is_some_and(|(it, end)| it.lease.set_end(end))
    }
}

impl State {
    fn own_state(&self) -> cluster::GatewayState {
        use cluster::GatewayState::{Draining, NoListener};
        match (self.asked_state, self.report.state) {
            (Some(Draining), NoListener) => NoListener,
            (asked, found) => asked.unwrap_or(found),
        }
    }
}

fn has_new_paths(old: &Map, new: &Map) -> bool {
    let [old_paths, new_paths] =
        [old, new].map(|map| map.groups.iter().map(|(id, it)| (id, &it.paths)));
    let [old, new] =
        [old, new].map(|map| map.gateways.iter().map(|(slot, it)| (slot, &it.listeners)));
    !old_paths.eq(new_paths) || !old.eq(new)
}
