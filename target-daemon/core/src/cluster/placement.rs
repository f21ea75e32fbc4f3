//! Choosing each group's paths and its owner.
//!
//! Every gateway works this out from the same board, so they all propose the same. A host that
//! knows only some gateways would hang if its group went elsewhere. So paths change seldom, and a
//! group that need not move does so only to a gateway that its hosts are connected to.

use std::cmp::Reverse;

use super::map::{Board, GatewayState, GroupId, Map, Slot};

const PATHS: usize = 3;

struct Placement<'a> {
    map: &'a mut Map,
    board: &'a Board,
}

/// Brings `map` one step closer to serving every group, and then to an even spread.
pub(super) fn place(map: &mut Map, board: &Board, is_long_gone: &dyn Fn(Slot) -> bool) {
    let groups = Vec::from_iter(map.groups.keys().copied());
    let mut placement = Placement { map, board };
    for &group in &groups {
        placement.fill_paths(group, is_long_gone);
        placement.rescue(group);
    }
    // A move pauses hosts for less time if it is the only one.
    if !placement.map.has_move() {
        _ = placement.drain(&groups).or_else(|| placement.balance(&groups));
    }
}

impl Placement<'_> {
    /// `None` for a gateway that is down.
    fn state(&self, slot: Slot) -> Option<GatewayState> {
        self.map.gateways.get(&slot).filter(|it| it.instance.is_some()).map(|it| it.state)
    }

    fn serves(&self, slot: Slot) -> bool {
        self.state(slot) == Some(GatewayState::Serving)
    }

    fn serving(&self) -> impl Iterator<Item = Slot> {
        self.map.gateways.keys().copied().filter(|&slot| self.serves(slot))
    }

    fn load(&self, slot: Slot) -> usize {
        self.map.groups.values().filter(|it| it.owner == Some(slot)).count()
    }

    fn listings(&self, slot: Slot) -> usize {
        self.map.groups.values().filter(|it| it.paths.contains(&slot)).count()
    }

    fn is_path(&self, group: GroupId, slot: Slot) -> bool {
        self.map.groups[&group].paths.contains(&slot)
    }

    fn is_steady(&self, slot: Slot) -> bool {
        self.board.beat(slot).is_some_and(|it| it.is_steady)
    }

    fn connections(&self, group: GroupId, slot: Slot) -> usize {
        self.board.beat(slot).and_then(|it| it.connections.get(&group).copied()).unwrap_or(0)
    }

    fn refuses(&self, group: GroupId, slot: Slot) -> bool {
        self.board.beat(slot).is_some_and(|it| it.refused.contains(&group))
    }

    /// Whether the group's hosts seem to be connected to `slot` too.
    fn is_ready(&self, group: GroupId, slot: Slot) -> bool {
        let needed =
            self.map.groups[&group].owner.map_or(0, |owner| self.connections(group, owner));
        self.board.beat(slot).is_some()
            && !self.refuses(group, slot)
            && self.connections(group, slot) >= needed
    }

    fn fill_paths(&mut self, group: GroupId, is_long_gone: &dyn Fn(Slot) -> bool) {
        let Map { gateways, groups, .. } = &mut *self.map;
        groups.entry(group).or_default().paths.retain(|slot| gateways.contains_key(slot));
        loop {
            let paths = &self.map.groups[&group].paths;
            let spares = self.serving().filter(|slot| !paths.contains(slot));
            let is_needed = paths.len() < PATHS
                || paths.iter().filter(|&&slot| self.serves(slot)).count() < 2
                || paths.iter().any(|&slot| self.state(slot).is_none() && is_long_gone(slot));
            match spares.min_by_key(|&slot| self.listings(slot)).filter(|_| is_needed) {
                Some(spare) => self.add_path(group, spare),
                None => return,
            }
            // The next round goes on from here, if more must change.
            if self.map.groups[&group].paths.len() == PATHS {
                return;
            }
        }
    }

    /// Makes room, if need be, by dropping the path that is of least use.
    fn add_path(&mut self, id: GroupId, slot: Slot) {
        let group = &self.map.groups[&id];
        if group.paths.contains(&slot) {
            return;
        }
        let dropped =
            group.paths.iter().copied().filter(|_| group.paths.len() >= PATHS).min_by_key(|&it| {
                let is_up = self.state(it).is_some();
                (
                    is_up && group.owner == Some(it),
                    is_up,
                    self.serves(it),
                    Reverse(self.listings(it)),
                )
            });
        let paths = &mut self.map.groups.entry(id).or_default().paths;
        paths.retain(|&it| Some(it) != dropped);
        paths.push(slot);
    }

    fn give(&mut self, group: GroupId, slot: Slot) {
        self.add_path(group, slot);
        self.map.groups.entry(group).or_default().owner = Some(slot);
    }

    /// Finds another owner for a group whose own cannot keep it.
    fn rescue(&mut self, id: GroupId) {
        let group = &self.map.groups[&id];
        let can_wait = match group.owner.and_then(|owner| self.state(owner)) {
            Some(GatewayState::Stopping) | None => false,
            Some(_) if group.owner.is_some_and(|owner| self.refuses(id, owner)) => true,
            Some(GatewayState::Serving | GatewayState::Draining) => return,
            Some(_) => true,
        };
        // Even a gateway that no host can reach must have the old holder blocklisted.
        let is_able = |&slot: &Slot| match self.state(slot) {
            Some(GatewayState::Serving) if !self.refuses(id, slot) => true,
            Some(GatewayState::Stopping) | None => false,
            Some(_) => !can_wait,
        };
        let best = self.map.gateways.keys().copied().filter(is_able).max_by_key(|&slot| {
            let is_listening =
                self.serves(slot) || self.state(slot) == Some(GatewayState::Draining);
            let holds_it = self.map.server(group) == Some(slot);
            let reach = (self.connections(id, slot), self.is_path(id, slot));
            (
                self.serves(slot),
                is_listening,
                holds_it,
                reach,
                Reverse(self.load(slot)),
                self.is_steady(slot),
            )
        });
        match best {
            Some(slot) => self.give(id, slot),
            None if can_wait => {}
            None => self.map.groups.entry(id).or_default().owner = None,
        }
    }

    /// Moves one group off a gateway that is being drained. `None` if none can move.
    fn drain(&mut self, groups: &[GroupId]) -> Option<()> {
        let (group, slot) = groups.iter().find_map(|&group| {
            let owner = self.map.groups[&group].owner?;
            let is_draining = self.state(owner) == Some(GatewayState::Draining);
            let ready = self.serving().filter(|&slot| is_draining && self.is_ready(group, slot));
            Some((group, ready.min_by_key(|&slot| (!self.is_path(group, slot), self.load(slot)))?))
        })?;
        self.give(group, slot);
        Some(())
    }

    /// Moves one group to a gateway that has two fewer than its owner, or else tells a group's
    /// hosts of the gateway that it should go to.
    fn balance(&mut self, groups: &[GroupId]) -> Option<()> {
        let mut takers = Vec::from_iter(self.serving().filter(|&slot| self.is_steady(slot)));
        takers.sort_by_cached_key(|&slot| self.load(slot));
        let owner_load =
            |group: &GroupId| self.map.groups[group].owner.map_or(0, |it| self.load(it));
        let mut loads = Vec::from_iter(groups.iter().map(|it| (*it, owner_load(it))));
        loads.sort_by_key(|&(_, load)| Reverse(load));
        let surplus = |slot| {
            let least = self.load(slot) + 2;
            loads.iter().take_while(move |it| it.1 >= least).map(|it| it.0)
        };

        let is_due = |group, slot| self.is_path(group, slot) && self.is_ready(group, slot);
        let due = takers
            .iter()
            .find_map(|&slot| Some((surplus(slot).find(|&it| is_due(it, slot))?, slot)));
        let idlest = *takers.first()?;
        let untold =
            surplus(idlest).next().filter(|_| !surplus(idlest).any(|it| self.is_path(it, idlest)));
        match due {
            Some((group, slot)) => self.give(group, slot),
            None => self.add_path(untold?, idlest),
        }
        Some(())
    }
}
