//! Keeping a pool's copy of the hosts' definitions up with this gateway's tables.

use std::collections::BTreeMap;

use anyhow::Result;
use farblock_backend::rbd::Omap;
use farblock_nvme::Nqn;

use super::RbdPool;
use crate::gateway::catalog::{Catalog, Entry};
use crate::gateway::hosts::{Field, SharedHost, Table};

/// What this gateway's file says of each host. `None` while the host's keys cannot be read.
pub type Tables = BTreeMap<Nqn, Option<Table>>;

/// A host, and the fields that a call has set.
pub type Given<'a> = Option<(&'a Nqn, &'a [Field])>;

impl RbdPool {
    /// The hosts whose entries must change. A name that another host has is left out.
    fn merged(
        &self,
        catalog: &Catalog,
        tables: &Tables,
        given: Given<'_>,
    ) -> BTreeMap<Nqn, SharedHost> {
        let (id, mut changed) = (self.gateway.id, BTreeMap::new());
        let names = catalog
            .hosts
            .iter()
            .filter_map(|(nqn, it)| Some((it.definition.as_ref()?.name()?, nqn)));
        let names = BTreeMap::from_iter(names);
        for (nqn, table) in tables.iter().filter_map(|(nqn, it)| Some((nqn, it.as_ref()?))) {
            let old = catalog.hosts.get(nqn).map(|it| &**it);
            let mut new = old.cloned().unwrap_or_else(|| SharedHost::new(id, table));
            // Any call that defines a deleted host brings it back, even one that sets nothing.
            if new.is_deleted() && given.is_some_and(|it| it.0 == nqn) {
                new.merge(id, table, &[Field::Name]);
            }
            new.merge(id, table, given.filter(|it| it.0 == nqn).map_or(&[], |it| it.1));
            let namesake = new.definition.as_ref().and_then(|it| names.get(it.name()?));
            if namesake.is_some_and(|&other| other != nqn) {
                new.drop_name();
            }
            if old != Some(&new)
                && (given.is_some_and(|it| it.0 == nqn) || !catalog.is_damaged(nqn))
            {
                changed.insert(nqn.clone(), new);
            }
        }
        for (nqn, old) in
            catalog.hosts.iter().filter(|it| it.1.has_table_at(id) && !tables.contains_key(it.0))
        {
            changed.entry(nqn.clone()).or_insert(SharedHost::clone(old)).lose_table(id);
        }
        changed
    }

    /// Whether the tables have changed since the pool took them in. This does not block.
    pub fn lags_behind(&self, tables: &Tables) -> bool {
        !self.merged(&self.gateway.store.catalog(), tables, None).is_empty()
    }

    /// Returns once every gateway goes by the changes, and gives each field that they alter,
    /// with whether it is set now. Hold the lock.
    pub fn take_in(&self, tables: &Tables, given: Given<'_>) -> Result<Vec<(Nqn, Field, bool)>> {
        let mut altered = Vec::new();
        self.gateway.change(|_, catalog| {
            let merged = self.merged(catalog, tables, given);
            altered.clear();
            for (nqn, host) in &merged {
                let [old, new] = [catalog.definition(nqn), host.definition.as_ref()]
                    .map(|it| it.cloned().unwrap_or_default());
                altered
                    .extend(old.changes(&new).map(|(field, is_set)| (nqn.clone(), field, is_set)));
            }
            Ok(merged.iter().map(|(nqn, host)| host.stored(nqn)).collect())
        })?;
        self.gateway.settle().map(|_| altered)
    }

    /// Removes a host's definition and its grants at one instant. Hold the lock.
    pub fn delete_host(&self, host: &Nqn) -> Result<()> {
        self.gateway.change(|_, catalog| {
            let mut keys = Omap::new();
            for entry in catalog.live().filter(|it| it.record.hosts.contains_key(host.as_str())) {
                let mut entry = Entry::clone(entry);
                entry.record.hosts.remove(host.as_str());
                keys.extend([entry.stored()]);
            }
            if let Some(old) = catalog.hosts.get(host) {
                let mut deleted = SharedHost::clone(old);
                deleted.definition = None;
                keys.extend([deleted.stored(host)]);
            }
            Ok(keys)
        })?;
        self.gateway.settle().map(drop)
    }
}
