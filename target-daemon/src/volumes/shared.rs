//! What a call needs when its pool is in Ceph, where other gateways make changes too.

use std::sync::{Arc, MutexGuard};

use anyhow::{Result, bail, ensure};
use farblock_nvme::Nqn;
use farblock_target_api::volume::Name;
use farblock_target_api::{Error, ErrorCode, Flags, Keys, Outcome};
use tracing::warn;

use super::catalog::OpenPool;
use super::{Settings, Volumes, invalid};
use crate::config::PoolSource;
use crate::gateway::ChangeLock;
use crate::gateway::hosts::{Definition, Field};
use crate::pool::{Given, RbdPool, Tables};

/// The right to make one change. Dropping it removes what the change has deleted from Ceph.
pub struct ChangeGuard<'a> {
    local: Option<MutexGuard<'a, ()>>,
    shared: Vec<(Arc<OpenPool>, ChangeLock)>,
}

impl Drop for ChangeGuard<'_> {
    fn drop(&mut self) {
        self.local = None;
        for (pool, _) in &self.shared {
            let swept = pool.shared().map_or(Ok(()), RbdPool::sweep);
            swept.unwrap_or_else(|error| warn!("pool {}: {error:#}", pool.name));
        }
    }
}

impl Settings {
    /// Each host's table, with the keys that it has only in subsystems.
    pub(super) fn tables(&self) -> Tables {
        let hosts = self.hosts.iter().map(|it| &it.nqn).chain(self.keys.keys());
        Tables::from_iter(hosts.map(|nqn| {
            let defined = self.definitions.by_nqn.get(nqn).cloned().unwrap_or_default();
            let (mut keys, other) =
                (defined.keys, self.keys.get(nqn).map(|it| it.1.clone()).unwrap_or_default());
            (keys.dhchap, keys.tls) =
                (keys.dhchap.or(other.keys.dhchap), keys.tls.or(other.keys.tls));
            let is_readable = defined.suspended.or(other.suspended).is_none();
            let table =
                || Definition::new(defined.name.as_deref(), self.hosts.groups_of(nqn), &keys);
            (nqn.clone(), is_readable.then(table))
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
        let mut guard = ChangeGuard { local: None, shared: Vec::new() };
        for pool in pools {
            let Some(shared) = pool.shared() else { continue };
            guard.shared.push((pool.clone(), shared.gateway.lock()?));
            // No grant may come before its host's keys.
            let tables = self.settings.load().tables();
            if shared.lags_behind(&tables) {
                shared.take_in(&tables, None)?;
            }
        }
        guard.local = self.change_lock.lock().ok();
        Ok(guard)
    }

    /// Gives the pools in Ceph what has changed in the tables, and with it the `given` fields. This
    /// gives a line for each definition that it alters.
    pub(super) fn share_hosts(&self, given: Given<'_>) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        for pool in self.shared_pools() {
            let tables = || self.settings.load().tables();
            let Some(shared) =
                pool.shared().filter(|it| given.is_some() || it.lags_behind(&tables()))
            else {
                continue;
            };
            let _lock = shared.gateway.lock()?;
            let altered = shared.take_in(&tables(), given)?;
            let (settings, pool) = (self.settings_of(&pool), &pool.name);
            changes.extend(altered.iter().map(|it| {
                format!("give pool {pool} the definition of {}", settings.title(it.as_str()))
            }));
        }
        Ok(changes)
    }

    /// The NQN of a host that only a pool in Ceph knows by this short name.
    pub fn shared_host(&self, name: &Nqn) -> Option<Nqn> {
        let is_local = self.settings.load().hosts.named(name.as_str()).is_some();
        let mut pools = self.shared_pools().into_iter().filter(|_| !is_local);
        pools.find_map(|pool| self.settings_of(&pool).hosts.named(name.as_str()).cloned())
    }

    /// Refuses a call about a host's definition that could not reach every gateway.
    pub fn check_definition(&self, host: &Nqn, keys: &Keys) -> Result<()> {
        let name = keys.iter().find(|it| it.0 == "name").and_then(|it| it.1.as_str());
        for pool in self.all_shared_pools()? {
            pool.shared().map(|it| it.gateway.seat()).transpose()?;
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
    pub fn share_definition(&self, host: &Nqn, keys: &Keys) -> Result<Vec<String>> {
        let fields =
            Field::ALL.into_iter().filter(|field| keys.iter().any(|it| it.0 == field.setting()));
        let shared = self.share_hosts(Some((host, &Vec::from_iter(fields))));
        Ok(shared.map_err(|error| Error::unfinished(format!("only at this gateway: {error:#}")))?)
    }

    pub(super) fn drain(&self, flags: Flags) -> Result<Outcome> {
        let (pools, mut outcome) = (self.all_shared_pools()?, Outcome::default());
        ensure!(!pools.is_empty(), invalid("this daemon has no pool in Ceph, so it is no gateway"));
        for (name, RbdPool { gateway }) in
            pools.iter().filter_map(|it| Some((&it.name, it.shared()?)))
        {
            let (was_drained, moved) = (gateway.is_drained(), gateway.drain(flags)?);
            let change = format!("drain pool {name}, with groups: {moved}");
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
