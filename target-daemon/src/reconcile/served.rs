//! A configuration, and what the daemon has made of it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farblock_fabric::{Address, Endpoint, Lookup};
use farblock_nvme::Nqn;
use farblock_target_api::{Error, ErrorCode, Item};
use farblock_target_core::export::{Absence, Grant, Hosts, NamespaceExport, SubsystemExport};

use super::load::{Loader, Offline, Outage, spare_descriptors};
use super::plan::Plan;
use super::unresolved::Unresolved;
use crate::config::{Config, KeyFiles, Namespace, Subsystem, is_volume};
use crate::state::UsedIds;
use crate::volumes;

/// How long all lookups together may take. A promotion or demotion may be waiting behind them.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// Linux's default `ctrl_loss_tmo`.
const DEFAULT_OFFLINE_TIMEOUT: Duration = Duration::from_secs(600);

/// The other targets that discovery leads to, each with what its name last resolved to.
type Referrals = Vec<(Address, Vec<Endpoint>)>;

/// What is served at one moment. A change publishes a new value, and never edits the current one.
#[derive(Clone, Default)]
pub struct Served {
    pub config: Config,
    /// Where each listener of `config` is bound. That is nowhere while it is `unresolved`.
    pub endpoints: Vec<Vec<Endpoint>>,
    pub unresolved: Unresolved,
    /// The export of each subsystem of `config`, without storage, which only the target holds.
    /// Its namespaces are sorted by NSID.
    pub exports: Vec<SubsystemExport>,
    /// The definitions of `config` with their keys, and those that lock out deleted hosts.
    pub hosts: Arc<Hosts>,
    pub offline: Offline,
    pub referrals: Referrals,
    /// The promotable subsystems that are active. This is never saved.
    pub promoted: BTreeSet<Nqn>,
    /// The namespace IDs that each subsystem has or has had.
    pub used_ids: BTreeMap<Nqn, UsedIds>,
    pub has_dropped_root: bool,
}

impl Served {
    /// What a daemon with the top-level settings of `config` serves before it has started.
    pub fn nothing(config: &Config) -> Self {
        Self {
            config: Config { subsystems: Default::default(), ..config.clone() },
            ..Self::default()
        }
    }

    /// What is served after the change that `loader` has prepared, apart from the endpoints.
    pub fn after(&self, loader: &mut Loader<'_>, plan: &mut Plan, is_reload: bool) -> Self {
        let (config, state) = (loader.config, &loader.state);
        let mut exports = plan.exports.clone();
        exports.iter_mut().flat_map(|it| &mut it.namespaces).for_each(|it| it.storage = None);
        exports.iter_mut().for_each(|it| it.namespaces.sort_by_key(|it| it.id));
        let promoted = self.promoted.iter().filter(|nqn| config.subsystem(nqn).is_some());
        Self {
            config: config.clone(),
            promoted: promoted.cloned().collect(),
            used_ids: exports.iter().map(|it| (it.nqn.clone(), state.used_ids(&it.nqn))).collect(),
            exports,
            hosts: plan.hosts.clone(),
            offline: take(&mut plan.offline),
            referrals: self.resolve(&config.referrals, is_reload, &mut loader.warnings),
            has_dropped_root: self.has_dropped_root,
            endpoints: Vec::new(),
            unresolved: self.unresolved.clone(),
        }
    }

    /// Resolves the referrals that are new, or with `again` all of them. A failure is only a
    /// warning and keeps the old endpoints, since another node's name must not keep this node from
    /// serving.
    fn resolve(&self, wanted: &[Address], again: bool, warnings: &mut Vec<String>) -> Referrals {
        let deadline = Instant::now() + LOOKUP_TIMEOUT;
        let (mut referrals, mut lookups) = (Vec::new(), Vec::new());
        for address in wanted {
            let known = self.referrals.iter().find(|it| it.0 == *address).map(|it| it.1.clone());
            lookups.push((again || known.is_none()).then(|| Lookup::start(address, || ())));
            referrals.push((address.clone(), known.unwrap_or_default()));
        }
        for ((address, endpoints), lookup) in referrals.iter_mut().zip(lookups) {
            let Some(lookup) = lookup else { continue };
            match lookup.finish(deadline) {
                Ok(found) => *endpoints = found,
                Err(error) => warnings.push(format!("referral {address}: {error}, and reload")),
            }
        }
        referrals
    }

    pub fn offline_timeout(&self) -> Duration {
        self.config.offline_timeout.unwrap_or(DEFAULT_OFFLINE_TIMEOUT)
    }

    /// Of each kind of key that a host has only in subsystems, volumes demand the first. Otherwise
    /// whoever gives its name would get in there.
    pub fn volume_settings(&self) -> volumes::Settings {
        let mut keys = BTreeMap::<_, (KeyFiles, Grant)>::new();
        for (subsystem, export) in self.subsystems() {
            for (host, wanted) in &subsystem.grants {
                let own = &wanted.key_files;
                let defined = self.config.hosts.get(host).map(|it| &it.key_files);
                let known = || defined.into_iter().chain(keys.get(host).map(|it| &it.0));
                let takes_dhchap = own.dhchap.is_some() && known().all(|it| it.dhchap.is_none());
                let takes_tls = own.tls.is_some() && known().all(|it| it.tls.is_none());
                if !takes_dhchap && !takes_tls {
                    continue;
                }
                let ((files, grant), from) =
                    (keys.entry(host.clone()).or_default(), &export.grants[host]);
                if takes_dhchap {
                    (files.dhchap, files.controller) = (own.dhchap.clone(), own.controller.clone());
                    grant.keys.dhchap.clone_from(&from.keys.dhchap);
                }
                if takes_tls {
                    (files.tls, grant.keys.tls) = (own.tls.clone(), from.keys.tls.clone());
                }
                grant.suspended = grant.suspended.take().or_else(|| from.suspended.clone());
            }
        }
        volumes::Settings {
            hosts: self.config.hosts.clone(),
            definitions: self.hosts.clone(),
            deleted_hosts: None,
            keys,
            offline_timeout: self.offline_timeout(),
            max_open: spare_descriptors(&self.config),
        }
    }

    pub fn referral_endpoints(&self) -> Vec<Endpoint> {
        self.referrals.iter().flat_map(|it| &it.1).copied().collect()
    }

    /// Each subsystem, as it is configured and as it is served.
    pub fn subsystems(&self) -> impl Iterator<Item = (&Subsystem, &SubsystemExport)> {
        self.config.subsystems.iter().zip(&self.exports)
    }

    /// Whether this target should leave the drive of a namespace to another under `config`. This
    /// covers both kinds of standby: a promotable subsystem that is not promoted, and shared
    /// reservations in an ANA group that is inaccessible at every listener.
    pub fn is_standby(&self, config: &Config, nqn: &Nqn, namespace: &Namespace) -> bool {
        config.starts_on_standby(nqn, namespace) && !self.promoted.contains(nqn)
    }

    /// Refuses to do `task`, such as "add a namespace", if the daemon has dropped root.
    pub fn require_root(&self, task: &str) -> Result<()> {
        let advice = "Edit its configuration, and restart it";
        let message = format!("the daemon has dropped root, so it cannot {task}. {advice}");
        ensure!(!self.has_dropped_root, ErrorCode::RootDropped.with(message));
        Ok(())
    }

    /// Everything that hosts are to see, including the offline namespaces that they know.
    pub fn visible_exports(&self) -> Vec<SubsystemExport> {
        self.with_offline(self.exports.clone())
    }

    /// Adds the offline namespaces that hosts know to `exports`, which is in the order of `config`.
    pub fn with_offline(&self, mut exports: Vec<SubsystemExport>) -> Vec<SubsystemExport> {
        // The drive of an offline namespace may now be served under another NSID.
        let mut uuids = BTreeSet::from_iter(self.online().map(|(_, it)| it.uuid));
        for ((nqn, _), outage) in &self.offline {
            let known = outage.known.clone().filter(|it| uuids.insert(it.uuid));
            if let Some((mut known, position)) = known.zip(self.position(nqn)) {
                known.absence =
                    if outage.has_timed_out { Absence::Failed } else { Absence::Offline };
                exports[position].namespaces.push(known);
            }
        }
        exports
    }

    pub fn online(&self) -> impl Iterator<Item = (&Nqn, &NamespaceExport)> {
        self.exports.iter().flat_map(|it| it.namespaces.iter().map(move |export| (&it.nqn, export)))
    }

    /// A copy in which one more namespace is offline.
    pub fn without(&self, nqn: &Nqn, id: u32, outage: Outage) -> Self {
        let mut new = self.clone();
        new.offline.insert((nqn.clone(), id), outage);
        let own = new.exports.iter_mut().filter(|it| it.nqn == *nqn);
        own.for_each(|it| it.namespaces.retain(|it| it.id != id));
        new
    }

    /// A copy in which the offline namespaces among `exports` are back, without their storage.
    pub fn with_returned(&self, nqn: &Nqn, exports: &[NamespaceExport]) -> Self {
        let mut new = self.clone();
        let position = self.position(nqn).expect("it is served");
        for mut export in exports.iter().cloned() {
            if new.offline.remove(&(nqn.clone(), export.id)).is_some() {
                export.storage = None;
                new.exports[position].namespaces.push(export);
            }
        }
        new.exports[position].namespaces.sort_by_key(|it| it.id);
        new
    }

    /// What hosts have been shown while the namespace that comes back as `export` was offline.
    pub fn placeholder(&self, nqn: &Nqn, export: &NamespaceExport) -> Option<&NamespaceExport> {
        let known = self.offline.get(&(nqn.clone(), export.id))?.known.as_ref();
        known.filter(|it| it.uuid == export.uuid)
    }

    /// Whether an offline namespace comes back so changed that hosts must see it removed and added.
    pub fn returns_changed(&self, nqn: &Nqn, export: &NamespaceExport) -> bool {
        let fixed = |it: &NamespaceExport| {
            (it.nguid, it.geometry.block_bytes, it.read_only, it.write_cache, it.ana_group)
        };
        self.placeholder(nqn, export).is_some_and(|known| fixed(known) != fixed(export))
    }

    /// An NSID for a new namespace, which no host can mistake for an earlier namespace's.
    pub fn unused_id(&self, nqn: &Nqn) -> Result<u32> {
        let (_, subsystem) = self.named(nqn)?;
        let mut used = self.used_ids[nqn].clone();
        // A host that is still granted an NSID would get the new namespace.
        used.add(subsystem.granted_ids().map(|it| it.1));
        used.unused().with_context(|| {
            format!(
                "{nqn} has used every namespace ID. Choose a free one with --id, or PUT to that ID"
            )
        })
    }

    pub fn position(&self, nqn: &Nqn) -> Option<usize> {
        // A command line's only subsystem may have a generated name.
        let all = &self.config.subsystems;
        let position = all.position(&Some(nqn.clone())).or_else(|| all.position(&None))?;
        self.exports.get(position).filter(|it| it.nqn == *nqn).map(|_| position)
    }

    /// The position and configuration of a subsystem that a call names.
    pub fn named(&self, nqn: &Nqn) -> Result<(usize, &Subsystem)> {
        let advice = format!("{nqn} is a volume's subsystem. Change it with `farblockd volume`");
        ensure!(!is_volume(nqn), ErrorCode::InvalidRequest.with(advice));
        let missing = || Error::not_found(&Item::Subsystem(nqn.clone()));
        let position = self.position(nqn).ok_or_else(missing)?;
        Ok((position, &self.config.subsystems[position]))
    }

    pub fn export(&self, nqn: &Nqn) -> Option<&SubsystemExport> {
        Some(&self.exports[self.position(nqn)?])
    }

    /// A namespace as it is configured, and as it is served unless it is offline.
    pub fn namespace(&self, nqn: &Nqn, id: u32) -> Option<(&Namespace, Option<&NamespaceExport>)> {
        let position = self.position(nqn)?;
        let online = &self.exports[position].namespaces;
        let export = online.binary_search_by_key(&id, |it| it.id).ok().map(|index| &online[index]);
        Some((self.config.subsystems[position].namespace(id)?, export))
    }
}
