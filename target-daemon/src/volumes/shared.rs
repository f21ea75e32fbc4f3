//! What a call needs when its pool is in Ceph, where other gateways make changes too.

use std::sync::{Arc, MutexGuard};

use anyhow::{Context, Result, bail, ensure};
use farblock_nvme::Nqn;
use farblock_target_api::volume::Name;
use farblock_target_api::{Error, ErrorCode, Flags, Keys, Outcome};

use super::catalog::OpenPool;
use super::{Settings, Volumes, invalid};
use crate::config::PoolSource;
use crate::gateway::ChangeLock;
use crate::gateway::hosts::{Definition, Field, Table};
use crate::pool::{Given, RbdPool, Tables};

/// What goes before the reason why a change of hosts has not reached a pool in Ceph.
pub const NOT_SHARED: &str =
    "it may not hold for the volumes in Ceph, so repeat the command once this is mended";

/// The right to make one change.
pub struct ChangeGuard<'a> {
    _local: MutexGuard<'a, ()>,
    shared: Vec<ChangeLock>,
}

impl ChangeGuard<'_> {
    /// A call that changes nothing may be the repeat of one that some gateway has yet to follow.
    pub fn confirm(&self) -> Result<()> {
        self.shared.iter().try_for_each(|lock| lock.settle().map(drop))
    }
}

impl Settings {
    /// Each host's table, with the keys that it has only in subsystems.
    pub(super) fn tables(&self) -> Tables {
        let hosts = self.hosts.iter().map(|it| &it.nqn).chain(self.keys.keys());
        Tables::from_iter(hosts.map(|nqn| {
            let defined = self.definitions.by_nqn.get(nqn).cloned().unwrap_or_default();
            let other = self.keys.get(nqn).map(|it| it.1.clone()).unwrap_or_default();
            let table = || Table {
                own: Definition::new(
                    defined.name.as_deref(),
                    self.hosts.groups_of(nqn),
                    &defined.keys,
                ),
                inherited: Definition::new(None, &[], &other.keys),
            };
            (nqn.clone(), (defined.suspended.is_none() && other.suspended.is_none()).then(table))
        }))
    }
}

impl Volumes {
    /// The hosts that a pool's volumes go by.
    pub(super) fn settings_of(&self, pool: &OpenPool) -> Arc<Settings> {
        pool.hosts.load_full().unwrap_or_else(|| self.settings.load_full())
    }

    /// The pools in Ceph that are online.
    pub(super) fn shared_pools(&self) -> Vec<Arc<OpenPool>> {
        let catalog = self.catalog();
        catalog
            .pools
            .values()
            .flat_map(|it| &it.state)
            .filter(|it| it.shared().is_some())
            .cloned()
            .collect()
    }

    /// The same, for a change that must reach every one of them.
    pub(super) fn all_shared_pools(&self) -> Result<Vec<Arc<OpenPool>>> {
        for (name, entry) in &self.catalog().pools {
            if let (PoolSource::Rbd { .. }, Err(reason)) = (&*entry.source, &entry.state) {
                bail!(ErrorCode::PoolOffline.with(format!("pool {name} is offline: {reason}")));
            }
        }
        Ok(self.shared_pools())
    }

    /// Locks for a change to the volumes of these names, or to a new one in `pool`.
    pub(super) fn lock_for(&self, names: &[&Name], pool: Option<&str>) -> Result<ChangeGuard<'_>> {
        let catalog = self.catalog();
        let find = |name: &&Name| catalog.images.get(*name).or(catalog.images.get(&name.volume()));
        let found = Vec::from_iter(names.iter().filter_map(find).map(|it| it.pool.name.clone()));
        drop(catalog);
        // A gateway that is out of touch cannot tell that a name does not exist.
        let is_meant = |it: &Arc<OpenPool>| {
            found.contains(&it.name) || pool.map_or(found.is_empty(), |pool| pool == it.name)
        };
        self.lock(self.shared_pools().into_iter().filter(is_meant).collect())
    }

    /// Every gateway takes the pools' locks in one order, and its own last.
    pub(super) fn lock(&self, mut pools: Vec<Arc<OpenPool>>) -> Result<ChangeGuard<'_>> {
        pools.sort_by_key(|pool| pool.id());
        let mut locks = Vec::new();
        for shared in pools.iter().filter_map(|pool| pool.shared()) {
            locks.push(shared.gateway.lock()?);
            // No grant may come before its host's keys.
            let tables = self.settings.load().tables();
            if shared.lags_behind(&tables) {
                shared.take_in(&tables, None)?;
            }
        }
        Ok(ChangeGuard { _local: self.change_lock.lock().unwrap(), shared: locks })
    }

    /// Gives the pools in Ceph what has changed in the tables, and with it the `given` fields. This
    /// gives a line for each definition that it alters.
    pub(super) fn share_hosts(&self, given: Given<'_>) -> Result<Vec<String>> {
        let pools = self.shared_pools();
        let changes = Vec::from_iter(pools.iter().map(|pool| self.share_hosts_with(pool, given)));
        Ok(changes.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    pub(super) fn share_hosts_with(
        &self,
        pool: &OpenPool,
        given: Given<'_>,
    ) -> Result<Vec<String>> {
        let tables = || self.settings.load().tables();
        let is_due = |it: &&RbdPool| {
            given.is_some() || it.gateway.is_unconfirmed() || it.lags_behind(&tables())
        };
        let Some(shared) = pool.shared().filter(is_due) else { return Ok(Vec::new()) };
        let _lock = shared.gateway.lock()?;
        let altered = shared.take_in(&tables(), given)?;
        Ok(altered
            .iter()
            .map(|(host, field, is_set)| self.describe(pool, host, (*field, *is_set)))
            .collect())
    }

    fn describe(&self, pool: &OpenPool, host: &Nqn, (field, is_set): (Field, bool)) -> String {
        let (verb, title) =
            (if is_set { "set" } else { "remove" }, self.settings_of(pool).title(host.as_str()));
        format!("in pool {}, {verb} the {field} of {title}", pool.name)
    }

    /// Ends a host's controllers at every gateway, in one subsystem or with `None` in all.
    pub fn disconnect_shared(
        &self,
        host: &Nqn,
        only: Option<&Nqn>,
        dry_run: bool,
    ) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        for pool in self.shared_pools() {
            let is_meant = only.is_none_or(|nqn| pool.subsystems.lock().unwrap().contains(nqn));
            let Some(shared) = pool.shared().filter(|_| is_meant) else { continue };
            if !dry_run {
                shared.gateway.lock()?.disconnect(host, only)?;
            }
            let title = self.settings_of(&pool).title(host.as_str());
            changes.push(format!("disconnect {title} at every gateway of pool {}", pool.name));
        }
        Ok(changes)
    }

    /// The NQN of a host that only a pool in Ceph knows by this short name.
    pub fn shared_host(&self, name: &Nqn) -> Option<Nqn> {
        let is_local = self.settings.load().hosts.named(name.as_str()).is_some();
        let mut pools = self.shared_pools().into_iter().filter(|_| !is_local);
        pools.find_map(|pool| self.settings_of(&pool).hosts.named(name.as_str()).cloned())
    }

    /// Refuses to give a host a short name that another has in a pool in Ceph.
    pub fn check_definition(&self, host: &Nqn, keys: &Keys) -> Result<()> {
        let name = keys.iter().find(|it| it.0 == "name").and_then(|it| it.1.as_str());
        for pool in self.shared_pools() {
            let settings = self.settings_of(&pool);
            if let Some((name, other)) = name.and_then(|it| Some((it, settings.hosts.named(it)?))) {
                ensure!(
                    other == host,
                    invalid(format!("in pool {}, {name} is the name of {other}", pool.name))
                );
            }
        }
        Ok(())
    }

    /// Gives the pools in Ceph the fields that a call has set, even if this gateway's table had them.
    pub fn share_definition(&self, host: &Nqn, keys: &Keys, dry_run: bool) -> Result<Vec<String>> {
        let value = |field: Field| keys.iter().find(|it| it.0 == field.setting()).map(|it| &it.1);
        let given = Field::ALL.into_iter().filter_map(|it| Some((it, !value(it)?.is_null())));
        if dry_run {
            let lines = |pool: &Arc<OpenPool>| {
                Vec::from_iter(given.clone().map(|it| self.describe(pool, host, it)))
            };
            return Ok(self.shared_pools().iter().flat_map(lines).collect());
        }
        let shared = self.share_hosts(Some((host, &Vec::from_iter(given.map(|it| it.0)))));
        let shared = shared.and_then(|changes| self.all_shared_pools().map(|_| changes));
        Ok(shared.context(NOT_SHARED).map_err(|error| Error::unfinished(format!("{error:#}")))?)
    }

    pub(super) fn drain(&self, flags: Flags) -> Result<Outcome> {
        let (pools, mut outcome) = (self.all_shared_pools()?, Outcome::default());
        ensure!(!pools.is_empty(), invalid("this daemon has no pool in Ceph, so it is no gateway"));
        for (name, RbdPool { gateway }) in
            pools.iter().filter_map(|it| Some((&it.name, it.shared()?)))
        {
            let (was_drained, moved) = (gateway.is_drained(), gateway.drain(flags)?);
            let change =
                format!("drain pool {name}, and move {moved} of its groups to other gateways");
            outcome.changes.extend((!was_drained || moved > 0).then_some(change));
        }
        Ok(outcome)
    }

    pub(super) fn undrain(&self, flags: Flags) -> Outcome {
        let mut outcome = Outcome::default();
        for pool in self.shared_pools() {
            let Some(RbdPool { gateway }) = pool.shared().filter(|it| it.gateway.is_drained())
            else {
                continue;
            };
            if !flags.dry_run {
                gateway.undrain();
            }
            outcome.changes.push(format!("take groups of pool {} again", pool.name));
        }
        outcome
    }

    pub(super) fn forget_gateway(&self, pool: &str, number: u16, flags: Flags) -> Result<Outcome> {
        let found = self.pool(Some(pool))?;
        let Some(shared) = found.shared() else {
            bail!(invalid(format!("pool {pool} is not in Ceph")))
        };
        let name = shared.gateway.forget(number, flags.dry_run)?;
        let changes = vec![format!("forget gateway {number} of pool {pool}, on {name}")];
        Ok(Outcome { changes, ..Outcome::default() })
    }

    /// Hands every group to another gateway, before the target stops.
    pub fn leave_pools(&self) {
        self.shared_pools()
            .iter()
            .filter_map(|it| it.shared())
            .for_each(|it| it.gateway.leave(false));
    }

    /// Leaves a pool in Ceph for good, and removes its subsystems.
    pub(super) fn remove_shared(&self, pool: &OpenPool) -> Result<()> {
        pool.shared().iter().for_each(|it| it.gateway.leave(true));
        let subsystems = pool.subsystems.lock().unwrap();
        Ok(self.target.reconfigure(Vec::new(), |nqn| subsystems.contains(nqn))?)
    }
}
