//! The thread of one group at one gateway. It does the group's [`Duty`], through a RADOS client that
//! serves no other group, and ends when there is none.
//!
//! Every wait here has a deadline. A client that cannot finish in time is *abandoned*: it answers no
//! more, and the group's next holder has it blocklisted. That may be this gateway again.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::Vacant;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farblock_backend::rbd::{Client, Omap};
use farblock_target_core::cluster::{Duty, GroupId, Incarnation, Map};
use tracing::{error, info, warn};
use uuid::Uuid;

use super::holding::Holding;
use super::{Assignment, Gateway, State};

/// How often a lost image is noticed, and what has failed is tried again.
const PERIOD: Duration = Duration::from_secs(1);

/// A gateway that has failed to claim a group for this long leaves it to the others for a while.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(5);
const REFUSAL_TIME: Duration = Duration::from_secs(60);

/// What a group's thread tells the heartbeat.
#[derive(Default)]
pub struct GroupReport {
    /// The epoch whose images it has open. `None` if it has none.
    pub applied: Option<u64>,
    pub fault: Option<String>,
    pub image_faults: BTreeMap<Uuid, String>,
}

struct GroupThread {
    gateway: Arc<Gateway>,
    id: GroupId,
    holding: Option<Holding>,
    failing_since: Option<Instant>,
}

impl Assignment {
    fn duty(&self, group: GroupId) -> Duty<'_> {
        self.membership
            .as_ref()
            .map_or(Duty::Nothing, |it| self.board.map.duty(group, it.incarnation))
    }
}

/// Starts a thread for each group that has a duty and no thread.
pub(super) fn start_missing(
    gateway: &Arc<Gateway>,
    state: &mut State,
    assignment: &Assignment,
) -> Result<()> {
    for &id in
        assignment.board.map.groups.keys().filter(|&&id| assignment.duty(id) != Duty::Nothing)
    {
        if let Vacant(report) = state.groups.entry(id) {
            let group =
                GroupThread { gateway: gateway.clone(), id, holding: None, failing_since: None };
            thread::Builder::new().name(format!("group-{id}")).spawn(|| group.run())?;
            report.insert(GroupReport::default());
        }
    }
    Ok(())
}

impl GroupThread {
    fn run(mut self) {
        // The epoch of the last assignment, and that of this thread's last change to the map.
        let (mut seen, mut written, mut period) = (0, 0, Duration::ZERO);
        loop {
            let is_new =
                |it: &State| it.assignment.as_ref().is_some_and(|it| it.board.map.epoch > seen);
            let waited =
                self.gateway
                    .assigned
                    .wait_timeout_while(self.gateway.state(), period, |it| !is_new(it));
            let mut state = waited.unwrap().0;
            let assignment =
                state.assignment.clone().expect("an assignment has started this thread");
            let duty = if state.is_stopped { Duty::Nothing } else { assignment.duty(self.id) };
            (seen, period) = (assignment.board.map.epoch, PERIOD);
            if duty == Duty::Nothing && self.holding.is_none() {
                state.groups.remove(&self.id);
                return self.gateway.changed.notify_all();
            } else if seen < written && !state.is_stopped {
                continue;
            } else if let Duty::Serve(_) = duty {
                state.groups.entry(self.id).or_default().applied.get_or_insert(seen - 1);
            }
            drop(state);

            let outcome = self.act(duty, &assignment);
            written = written.max(*outcome.as_ref().unwrap_or(&0));
            if duty == Duty::Nothing || self.holding.as_ref().is_some_and(Holding::is_opening) {
                period = Duration::ZERO;
            }
            self.report(outcome.err(), seen);
        }
    }

    /// Gives the epoch of its change to the map, or 0.
    fn act(&mut self, duty: Duty<'_>, assignment: &Assignment) -> Result<u64> {
        let (id, pool) = (self.id, &self.gateway.pool_name);
        let Some(membership) = assignment.membership.as_ref().filter(|_| duty != Duty::Nothing)
        else {
            self.holding = None;
            return Ok(0);
        };
        self.holding
            .take_if(|it| it.membership.incarnation != membership.incarnation || it.is_lost());
        match (duty, &mut self.holding) {
            (Duty::Serve(holder), Some(own)) if own.client.address() == holder => {
                let images = assignment.images.get(&id).map_or(&[][..], Vec::as_slice);
                own.serve(images, assignment).inspect_err(|_| self.holding = None).map(|()| 0)
            }
            (Duty::Release(holder), Some(own)) if own.client.address() == holder => {
                own.close(|_| true).inspect_err(|_| self.holding = None)?;
                let epoch = self.update(|map| map.release(id, holder))?;
                info!("pool {pool}: released group {id}");
                Ok(epoch)
            }
            (Duty::Serve(holder) | Duty::Release(holder), _) => {
                warn!("pool {pool}: the client {holder} can no longer serve group {id}");
                self.holding = None;
                self.update(|map| map.abandon(id, holder))
            }
            (_, holding) => {
                let client = match holding {
                    Some(own) => own.client.clone(),
                    None => {
                        let client = Client::connect(&self.gateway.store.login, None)?;
                        let target = self.gateway.target.get().context("it has no target")?.clone();
                        holding
                            .insert(Holding::new(client, membership.clone(), target))
                            .client
                            .clone()
                    }
                };
                let Duty::Claim(old) = duty else { return Ok(0) };
                self.claim(&client, membership.incarnation, old)
                    .inspect_err(|_| self.holding = None)
            }
        }
    }

    fn update(&self, change: impl Fn(&mut Map)) -> Result<u64> {
        let epoch = self.gateway.store.update(|map, _| {
            change(map);
            Ok(Omap::new())
        });
        self.gateway.tell(|_| epoch)
    }

    fn claim(&self, client: &Client, incarnation: Incarnation, old: Option<&str>) -> Result<u64> {
        let (id, pool) = (self.id, &self.gateway.pool_name);
        if let Some(old) = old {
            client.blocklist(old)?;
            self.gateway.state().takeovers += 1;
            info!(
                "pool {pool}: taking group {id} over from the client {old}, which is blocklisted"
            );
        }
        // Another gateway may have blocklisted a holder since this client connected.
        client.catch_up()?;
        self.update(|map| map.claim(id, incarnation, client.address(), old))
    }

    fn report(&mut self, error: Option<anyhow::Error>, epoch: u64) {
        let (fault, now) = (error.map(|error| format!("{error:#}")), Instant::now());
        self.failing_since = fault.as_ref().map(|_| self.failing_since.unwrap_or(now));
        let image_faults = self.holding.as_ref().map(Holding::faults).unwrap_or_default();

        let mut state = self.gateway.state();
        if self.failing_since.is_some_and(|since| now - since >= CLAIM_TIMEOUT) {
            state.refusals.insert(self.id, now + REFUSAL_TIME);
        }
        let report = state.groups.entry(self.id).or_default();
        // The writes of a client that is abandoned are fenced only once the map says so.
        let applied = match &self.holding {
            _ if fault.is_some() => report.applied,
            Some(holding) if holding.is_opening() => report.applied,
            holding => holding.as_ref().filter(|it| it.has_images()).map(|_| epoch),
        };
        let before =
            std::mem::replace(report, GroupReport { applied, fault: fault.clone(), image_faults });
        if before.applied != applied {
            state.is_nudged = true;
            self.gateway.changed.notify_all();
        }
        drop(state);
        if let Some(reason) = fault.filter(|it| before.fault.as_ref() != Some(it)) {
            error!(reason, "pool {}: group {}: {reason}", self.gateway.pool_name, self.id);
        }
    }
}
