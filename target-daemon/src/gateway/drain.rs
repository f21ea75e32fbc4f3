//! Moving a gateway's groups to the others, and leaving the pool.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::rbd::Omap;
use farblock_fabric::Timestamp;
use farblock_target_api::{ErrorCode, Flags};
use farblock_target_core::cluster::{GatewayState, GroupId, Slot};
use tracing::warn;

use super::{Gateway, State};

/// How long a drain waits for the next group to move. Linux tries a lost path every 10 s.
const MOVE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a stop waits for its groups to be released. The others take them over after that.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);

impl State {
    /// The groups that this gateway serves, or is about to.
    fn own_groups(&self) -> Vec<GroupId> {
        let (map, slot) = (&self.board.map, self.membership.as_ref().map(|it| it.incarnation.slot));
        let own = map
            .groups
            .iter()
            .filter(|(_, it)| slot.is_some() && [it.owner, map.server(it)].contains(&slot));
        own.map(|(&id, _)| id).collect()
    }

    /// Whether the map says of this gateway what has been asked of it.
    fn has_asked(&self) -> bool {
        let own = self
            .membership
            .as_ref()
            .and_then(|it| self.board.map.gateways.get(&it.incarnation.slot));
        own.is_none_or(|it| ![GatewayState::Serving, GatewayState::Starting].contains(&it.state))
    }
}

impl Gateway {
    /// Returns once other gateways serve every group, and says how many have moved. This one gets
    /// none until it restarts or is undrained.
    pub fn drain(&self, Flags { force, dry_run, .. }: Flags) -> Result<usize> {
        let (incarnation, pool) = (self.incarnation()?, &self.pool_name);
        let mut state = self.state();
        let moving = state.own_groups();
        let has_other = |state: &State| {
            state
                .board
                .map
                .incarnations()
                .any(|it| it.0 != incarnation && it.1.state == GatewayState::Serving)
        };
        ensure!(
            has_other(&state) || moving.is_empty(),
            "no other gateway of pool {pool} can take its groups"
        );
        if dry_run {
            return Ok(moving.len());
        }
        let before = state.asked_state.replace(if force {
            GatewayState::DrainingNow
        } else {
            GatewayState::Draining
        });
        drop(state);
        self.tell(|_| ());

        let left = |it: &State| {
            let map = &it.board.map;
            let is_unserved =
                |id: &&GroupId| map.groups.get(id).is_some_and(|it| map.server(it).is_none());
            let mut left = it.own_groups();
            left.extend(
                moving.iter().filter(is_unserved).filter(|id| !it.own_groups().contains(id)),
            );
            left
        };
        let mut count = usize::MAX;
        while count > 0 {
            let mut state = self.wait(MOVE_TIMEOUT, |it| it.has_asked() && left(it).len() < count);
            let (rest, has_asked) = (left(&state), state.has_asked());
            if rest.len() >= count || !has_asked {
                state.asked_state = before;
                let catalog = self.store.catalog();
                let kept = catalog.live().find(|it| rest.contains(&it.group));
                let kept =
                    kept.map_or("a group".to_owned(), |it| it.record.name.volume().to_string());
                let advice = match has_other(&state) {
                    true => {
                        "Its hosts must be connected to another gateway too: see `farblockd status` there. To move it anyway, give --force"
                    }
                    false => "No other gateway is serving. Drain one at a time",
                };
                bail!(ErrorCode::NamespaceInUse.with(format!(
                    "{kept} of pool {pool} has not moved, so the drain is undone. {advice}"
                )));
            }
            count = rest.len();
        }
        Ok(moving.len())
    }

    pub fn is_drained(&self) -> bool {
        self.state().asked_state.is_some()
    }

    pub fn undrain(&self) {
        self.tell(|state| state.asked_state = None);
    }

    /// Releases the groups and goes down, so that nobody waits for its lease or blocklists it. With
    /// `for_good` the map forgets this gateway.
    pub fn leave(&self, for_good: bool) {
        if self.tell(|state| {
            state.is_stopped
                || state.asked_state.replace(GatewayState::Stopping) == Some(GatewayState::Stopping)
        }) {
            return;
        }
        let is_done =
            |it: &State| it.has_asked() && it.own_groups().is_empty() && it.groups.is_empty();
        let mut state = self.wait(STOP_TIMEOUT, |it| is_done(it) || !it.has_lease());
        let membership = state.membership.clone().filter(|_| state.has_lease());
        let has_listened = state.report.state != GatewayState::Starting;
        state.is_stopped = true;
        state.membership.iter().for_each(|it| _ = it.lease.set_end(Timestamp::default()));
        drop(state);
        self.changed.notify_all();

        let Some(incarnation) = membership.map(|it| it.incarnation) else { return };
        let left = self.store.update(|map, _| {
            let is_new = !has_listened
                && map.groups.values().all(|it| !it.paths.contains(&incarnation.slot));
            let is_forgotten = (for_good || is_new) && map.is_up(incarnation);
            map.expel(incarnation);
            map.gateways.retain(|&slot, _| !(is_forgotten && slot == incarnation.slot));
            Ok(Omap::new())
        });
        left.map(drop)
            .unwrap_or_else(|error| warn!("cannot leave pool {}: {error:#}", self.pool_name));
    }

    /// Takes a gateway that is down out of the map, and gives its name.
    pub fn forget(&self, slot: Slot, dry_run: bool) -> Result<String> {
        let (pool, mut name) = (&self.pool_name, String::new());
        self.incarnation()?;
        self.store.update(|map, _| {
            let missing = || {
                ErrorCode::NotFound
                    .with(format!("pool {pool} has no gateway {slot}. See `farblockd status`"))
            };
            let gateway = map.gateways.get(&slot).with_context(missing)?;
            name.clone_from(&gateway.name);
            ensure!(
                gateway.instance.is_none(),
                "gateway {slot} is up, or its lease has yet to end. Run `farblockd pool remove` on {name}, or wait"
            );
            map.gateways.retain(|&other, _| dry_run || other != slot);
            Ok(Omap::new())
        })?;
        self.tell(|_| ());
        Ok(name)
    }
}
