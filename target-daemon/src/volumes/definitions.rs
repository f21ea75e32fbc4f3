//! What the configuration's hosts mean for volumes: their names, their groups and their keys.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use farblock_nvme::Nqn;
use farblock_target_api::volume::{Name, Permission};

use super::catalog::{Image, OpenPool};
use super::hosts::describe_removal;
use super::shared::NOT_SHARED;
use super::{Settings, Volumes};
use crate::config::{Config, GROUP_PREFIX, PoolSource};
use crate::pool::Record;

impl Settings {
    /// What a record has for the host or group that a call names.
    pub(super) fn resolve(&self, host: &str) -> String {
        self.hosts.named(host).map_or(host, Nqn::as_str).to_owned()
    }

    /// What messages call a record's host or group.
    pub(super) fn title(&self, host: &str) -> String {
        match (host.strip_prefix(GROUP_PREFIX), host.parse()) {
            (Some(group), _) => format!("group {group}"),
            (None, Ok(nqn)) => format!("host {}", self.hosts.name_of(&nqn)),
            (None, Err(_)) => format!("host {host}"),
        }
    }

    /// The first of a host's groups that may use an image, and what that may do.
    pub(super) fn group_grant(&self, record: &Record, host: &Nqn) -> Option<(&str, Permission)> {
        self.hosts.groups_of(host).iter().find_map(|group| {
            let granted = record.hosts.get(&format!("{GROUP_PREFIX}{group}"))?;
            Some((&**group, Permission { read_only: granted.read_only || !record.shared }))
        })
    }

    /// Each host that may use an image, by a grant of its own or else through a group.
    pub(super) fn admitted(&self, record: &Record) -> BTreeMap<Nqn, Permission> {
        let mut all = BTreeMap::new();
        if record.has_groups() {
            for host in self.hosts.iter().map(|it| &it.nqn) {
                all.extend(self.group_grant(record, host).map(|(_, it)| (host.clone(), it)));
            }
        }
        let own = record.hosts.iter().filter(|(host, _)| !host.starts_with(GROUP_PREFIX));
        all.extend(own.filter_map(|(host, it)| Some((host.parse().ok()?, *it))));
        all
    }

    /// A warning if `host` names a group that has no hosts.
    pub(super) fn empty_group(&self, host: &str) -> Option<String> {
        self.hosts.empty_group(host.strip_prefix(GROUP_PREFIX)?)
    }

    fn memberships(&self) -> impl Iterator<Item = (&Nqn, &Vec<String>)> {
        self.hosts.iter().filter(|it| !it.groups.is_empty()).map(|it| (&it.nqn, &it.groups))
    }
}

impl Volumes {
    /// A volume or snapshot that has a grant for this very host.
    pub fn granting(&self, host: &Nqn) -> Option<Name> {
        let catalog = self.catalog();
        let found = catalog.images.iter().find(|it| it.1.record.hosts.contains_key(host.as_str()));
        found.map(|(name, _)| name.clone())
    }

    /// Whether there is one, or there may be one among those that cannot be read now.
    pub fn may_grant(&self, host: &Nqn) -> bool {
        let is_whole = self.catalog().is_whole();
        !is_whole || self.granting(host).is_some()
    }

    /// Takes a host's own grants out of every volume and snapshot, and adds a line to `changes` for
    /// each. After a failure it still does the others.
    pub fn revoke_all(&self, host: &Nqn, dry_run: bool, changes: &mut Vec<String>) -> Result<()> {
        let guard = self.change_lock.lock();
        let (title, mut outcome) = (self.settings.load().title(host.as_str()), Ok(()));
        for image in self.granted_to(host).into_iter().filter(|it| it.pool.shared().is_none()) {
            let mut record = Record::clone(&image.record);
            record.hosts.remove(host.as_str());
            let change = describe_removal(&record.name, &title);
            let saved = if dry_run { Ok(()) } else { self.save(image, record) };
            outcome = outcome.and(saved.map(|()| changes.push(change)));
        }
        drop(guard);
        for pool in self.shared_pools() {
            let deleted = self.delete_shared_host(&pool, host, dry_run).context(NOT_SHARED);
            outcome = outcome.and(deleted.map(|lines| changes.extend(lines)));
        }
        outcome.and(self.all_shared_pools().context(NOT_SHARED).map(drop))
    }

    fn granted_to(&self, host: &Nqn) -> Vec<Image> {
        let is_granting = |image: &&Image| image.record.hosts.contains_key(host.as_str());
        self.catalog().images.values().filter(is_granting).cloned().collect()
    }

    fn delete_shared_host(
        &self,
        pool: &Arc<OpenPool>,
        host: &Nqn,
        dry_run: bool,
    ) -> Result<Vec<String>> {
        let _guard = self.lock(vec![pool.clone()])?;
        let settings = self.settings_of(pool);
        let title = settings.title(host.as_str());
        let own = self.granted_to(host).into_iter().filter(|it| Arc::ptr_eq(&it.pool, pool));
        let mut lines = Vec::from_iter(own.map(|it| describe_removal(&it.record.name, &title)));
        lines.extend(
            settings.hosts.get(host).map(|_| format!("delete {title} from pool {}", pool.name)),
        );
        pool.shared().filter(|_| !dry_run).map_or(Ok(()), |it| it.delete_host(host)).map(|()| lines)
    }

    /// Refuses to let a volume's host in without the key that it has in a subsystem, unless
    /// `config` says so of that host, or the host is being `deleted`.
    pub fn check_keys(&self, new: &Settings, config: &Config, deleted: Option<&Nqn>) -> Result<()> {
        let grants = config.subsystems.iter().flat_map(|it| &it.grants);
        let keyless = grants.filter(|it| it.1.allow_no_key).map(|it| it.0);
        let keyless = BTreeSet::from_iter(keyless.chain(deleted));
        let has_key = |host| new.keys.contains_key(host) || new.hosts.has_keys(host);
        let old = self.settings.load();
        let lost =
            Vec::from_iter(old.keys.keys().filter(|&it| !has_key(it) && !keyless.contains(it)));
        // A pool in Ceph keeps the key.
        let is_meant = |it: &&Image| !lost.is_empty() && it.pool.shared().is_none();
        for Image { record, .. } in self.catalog().images.values().filter(is_meant) {
            let admitted = new.admitted(record);
            if let Some(host) = lost.iter().find(|it| admitted.contains_key(it)) {
                let (name, host) = (&record.name, new.hosts.name_of(host));
                bail!(
                    "this drops the last key of host {host}, so anyone who gives that name could \
                     use {name}. Run `farblockd volume revoke {name} {host}` first, or give it a \
                     key with `farblockd host define`. Or give the host allow_no_key = true, as \
                     `farblockd host add` does with --dhchap-key-file none"
                );
            }
        }
        Ok(())
    }

    /// Takes up a new configuration, and serves anew the images whose hosts it changes.
    pub fn configure(&self, settings: Settings, changes: &mut Vec<String>) -> Result<()> {
        let has_ceph =
            self.catalog().pools.values().any(|it| matches!(*it.source, PoolSource::Rbd { .. }));
        let has_new_tables = has_ceph && self.settings.load().tables() != settings.tables();
        let configured = self.configure_here(settings);
        let mut shared = || {
            changes.extend(self.share_hosts(None)?);
            if has_new_tables { self.all_shared_pools().map(drop) } else { Ok(()) }
        };
        configured.and(shared().context(NOT_SHARED))
    }

    fn configure_here(&self, settings: Settings) -> Result<()> {
        let old = self.settings.load_full();
        let has_new_keys = old.keys != settings.keys;
        // This must not wait for a slow change of volumes unless it has to.
        if !has_new_keys && old.memberships().eq(settings.memberships()) {
            self.settings.store(Arc::new(settings));
            return Ok(());
        }
        let _guard = self.change_lock.lock();
        self.settings.store(Arc::new(settings));
        let is_affected = |Image { record, pool, .. }: &&Image| {
            pool.shared().is_none()
                && (record.has_groups() || has_new_keys && !record.hosts.is_empty())
        };
        let images = self.catalog().images.values().filter(is_affected).cloned().collect();
        self.serve(images)
    }
}
