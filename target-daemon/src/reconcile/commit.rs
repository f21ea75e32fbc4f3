//! Making a change: all of it, or none.
//!
//! Replacing the configuration file is the commit point. A failure before it undoes everything, and
//! after a crash the next start does so from the intent log. A change that is past it holds, and
//! the next start would finish it.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::drive;
use farblock_fabric::Endpoint;
use farblock_nvme::Nqn;
use farblock_target_api::{Error, Outcome};
use farblock_target_core::NewListeners;
use farblock_target_core::export::{Hosts, NamespaceExport, SubsystemExport};
use tracing::{info, warn};

use super::describe::describe;
use super::load::intent_log::{ExpectedNamespace, IntentLog};
use super::load::{self, CHANGE_DRIVE_TIMEOUT, Loader, OpenDrive, Outage, Trigger};
use super::options::{ChangeOptions, Recheck};
use super::plan::{Plan, plan};
use super::resize::Resize;
use super::served::Served;
use super::start::check_machine;
use super::{Reconciler, host_warnings, hosts};
use crate::config::{Config, File, Listener};
use crate::metrics;
use crate::state::State;
use crate::sys::{copy_command, durable};

impl Reconciler {
    /// Changes from `old` to `config`. `files` are the old and the new configuration file, if the
    /// file is to be rewritten.
    pub(super) fn apply(
        &self,
        old: &Served,
        config: Config,
        files: Option<(&File, &File)>,
        options: &ChangeOptions,
    ) -> Result<Outcome> {
        let (dry_run, is_call) = (options.flags.dry_run, files.is_some());
        if dry_run {
            check_machine(&config)?;
        }
        let mut loader = self.loader(old, &config, options)?;
        loader.trigger = if is_call { Trigger::Call } else { Trigger::Reload };
        let has_folder = !old.has_dropped_root && !dry_run;
        let edited = changed_namespaces(old, &config, &[]);
        let must_save = !edited.is_empty()
            || matches!(options.recheck, Recheck::Drive(..))
            || config.subsystems.iter().flat_map(|it| &it.nqn).any(|it| old.export(it).is_none());
        // A reload needs no intent log: the file has changed already, so a start would finish it.
        if has_folder && must_save && is_call {
            loader.undo.intent_log = Some(IntentLog::new(self.folder.clone(), edited));
        }
        let mut plan = plan(old, Some((&self.target, &self.volumes)), options, &mut loader)?;
        if matches!(options.recheck, Recheck::Retry(_)) && plan.offline.len() == old.offline.len() {
            self.update_outages(plan.offline);
            return Ok(Outcome::default());
        }
        for ended in old.offline.iter().filter(|(name, _)| !plan.offline.contains_key(name)) {
            check_last_copy(ended, &config, options, is_call)?;
            loader.warnings.extend(load::lost_copy(ended));
        }

        let (kept, outgoing) = match_listeners(old, &config);
        let is_reload = matches!(options.recheck, Recheck::Everything);
        let mut new = old.after(&mut loader, &mut plan, is_reload);
        let endpoints =
            |kept: &Option<usize>| kept.map_or(Vec::new(), |it| old.endpoints[it].clone());
        new.endpoints = kept.iter().map(endpoints).collect();
        let volume_settings = new.volume_settings();
        let deleted = options.recheck.deleted_host();
        self.volumes.check_keys(&volume_settings, &config, deleted)?;
        let mut pools =
            self.volumes.prepare_pools(&old.config.pools, &config.pools, options.flags)?;
        let of_hosts = host_warnings::of_change(&old.config, &config);
        let warnings = [take(&mut loader.warnings), take(&mut pools.warnings), of_hosts].concat();
        let mut outcome =
            Outcome { changes: take(&mut pools.changes), warnings, ..Outcome::default() };
        let incoming = config.listeners.iter().zip(&kept).filter(|(_, kept)| kept.is_none());
        let incoming = Vec::from_iter(incoming.map(|(listener, _)| listener.clone()));
        if dry_run {
            incoming.iter().try_for_each(|listener| listener.address.resolve().map(drop))?;
            outcome.changes.extend(describe(old, &new, &kept, &plan));
            if let Some(host) = deleted {
                self.volumes.revoke_all(host, true, &mut outcome.changes)?;
            }
            self.retire(&new, &mut loader.state, options, &mut outcome)?;
            return Ok(outcome);
        }

        let moves_metrics = config.metrics_address != old.config.metrics_address;
        let metrics = moves_metrics.then(|| metrics::bind(config.metrics_address)).transpose()?;
        let listeners = self.target.bind(&incoming, &outgoing)?;
        outcome.warnings.extend(listeners.offline().map(|it| it + ". It opens as soon as it can"));
        let added = new.endpoints.iter_mut().zip(&kept).filter(|(_, kept)| kept.is_none());
        added.zip(listeners.endpoints()).for_each(|((own, _), bound)| own.clone_from(bound));
        if has_folder && !plan.resizes.is_empty() && loader.undo.intent_log.is_none() {
            let expected = changed_namespaces(old, &config, &plan.resizes);
            loader.undo.intent_log = Some(IntentLog::new(self.folder.clone(), expected));
        }
        plan.resizes.iter().try_for_each(|it| it.grow(&mut loader.undo))?;
        // A full state folder must not keep the operator from taking something away.
        match loader.save() {
            Err(error) if !must_save && !loader.has_new_identifiers => warn!("{error:#}"),
            saved => saved?,
        }
        plan.resizes.iter().try_for_each(|it| it.log_shrink(&mut loader.undo))?;
        // After a crash, the host must stay out of the volumes that still have a grant for it.
        if has_folder && deleted.is_some() {
            let keyed = &old.keyed_hosts() | &new.keyed_hosts();
            _ = loader
                .state
                .save_keyed_hosts(&self.folder, keyed)
                .inspect_err(|it| warn!("{it:#}"));
        }
        // This is the commit point.
        let folder = files.map(|(old, new)| new.replace(old)).transpose()?.flatten();

        let intent_log = loader.undo.intent_log.take();
        let (mut state, mut faults) = (loader.finish(), Vec::new());
        outcome.changes.extend(describe(old, &new, &kept, &plan));
        if let Some(Err(error)) = folder.map(|folder| folder.sync_all()) {
            faults.push(format!("the configuration may not outlast a power loss: {error}"));
        }
        let intent_log = intent_log.and_then(IntentLog::commit);
        let mut record_fault =
            |done: Result<()>| faults.extend(done.err().map(|error| format!("{error:#}")));
        if let Some(socket) = metrics {
            self.metrics.send_replace(socket);
        }
        self.commit((old, &new), plan, listeners, options, &mut record_fault);
        drop(intent_log);
        if let Some(host) = deleted {
            record_fault(self.volumes.revoke_all(host, false, &mut outcome.changes));
        }
        record_fault(self.volumes.configure(volume_settings, &mut outcome.changes));
        record_fault(self.volumes.commit_pools(pools));
        let locked_out = new.forget_deleted_hosts(&self.volumes);
        outcome.warnings.extend(locked_out.into_iter().filter(|_| is_reload || deleted.is_some()));
        record_fault(self.target.set_hosts(Hosts::clone(&new.hosts)).map_err(Into::into));
        record_fault(self.retire(&new, &mut state, options, &mut outcome));
        self.served.store(Arc::new(new));
        outcome.changes.iter().for_each(|change| info!("changed: {change}"));
        outcome.warnings.iter().chain(&faults).for_each(|warning| warn!("{warning}"));
        ensure!(faults.is_empty(), Error::unfinished(faults.join("; ")));
        Ok(outcome)
    }

    /// A loader for the change from `old` to `config`.
    fn loader<'a>(
        &'a self,
        old: &Served,
        config: &'a Config,
        options: &ChangeOptions,
    ) -> Result<Loader<'a>> {
        // Nobody waits for a background retry, and it must not hold up other changes.
        let is_retry = matches!(options.recheck, Recheck::Retry(_));
        let timeout = if is_retry { Duration::ZERO } else { CHANGE_DRIVE_TIMEOUT };
        let mut loader = match &self.cached_state {
            Some(state) => Loader::with_state(config, state.clone()),
            None if options.flags.dry_run => Loader::inspecting(config)?,
            None => Loader::locking(config, &self.folder, timeout)?,
        };
        loader.count_volumes(self.volumes.descriptors());
        loader.retry_deadline = is_retry.then(|| Instant::now() + load::SHORT_FLUSH_TIMEOUT);
        // The records lag behind what is served if an earlier change could not save them.
        for (subsystem, export) in old.subsystems() {
            loader.state.add_used_ids(&export.nqn, &old.used_ids[&export.nqn]);
            loader.state.update_grants(&export.nqn, subsystem);
            loader.state.bind_grants(subsystem, export);
        }
        Ok(loader)
    }

    /// Tells the target of a committed change. Of two targets that share a namespace, the one with
    /// the drive's lock is active. So a group's drives are locked before any listener serves the
    /// group, and released after none does.
    fn commit(
        &self,
        (old, new): (&Served, &Served),
        plan: Plan,
        listeners: NewListeners<'_>,
        options: &ChangeOptions,
        record_fault: &mut impl FnMut(Result<()>),
    ) {
        let target = &self.target;
        let hosts = hosts::during_change(&old.hosts, &new.hosts);
        record_fault(target.set_hosts(hosts).map_err(Into::into));
        // The target has the offline namespaces that come back unchanged, and only activates them.
        let mut arrivals = plan.taken_over;
        for SubsystemExport { nqn, namespaces, .. } in &plan.exports {
            for it in namespaces.iter().filter(|it| old.placeholder(nqn, it).is_some()) {
                if !old.returns_changed(nqn, it) && target.absence(nqn, it.id).is_some() {
                    arrivals.push((nqn.clone(), it.id, it.storage.clone()));
                }
            }
        }
        record_fault(self.remove_changed_placeholders(old, new));
        let drained = self.reconfigure(new.with_offline(plan.exports), &new.hosts);
        let sizes = BTreeMap::from_iter(old.online().map(|(_, it)| (it.uuid, it.geometry.bytes())));
        for (_, export) in new.online() {
            let bytes = export.geometry.bytes();
            if sizes.get(&export.uuid).is_some_and(|&before| before != bytes) {
                OpenDrive::of(export).inspect(|drive| drive.resize(bytes));
            }
        }
        if drained.is_ok() {
            plan.resizes.iter().for_each(|it| record_fault(it.shrink()));
        }
        drop(plan.resizes);
        record_fault(drained.map_err(Into::into));
        for (nqn, id, storage) in arrivals {
            let done = match storage {
                Some(storage) => target.activate(&nqn, id, storage),
                None => target.deactivate(&nqn, id),
            };
            record_fault(done.map_err(Into::into));
        }
        record_fault(listeners.open().map_err(Into::into));
        target.refer(&new.referral_endpoints());
        for (listener, endpoints) in new.config.listeners.iter().zip(&new.endpoints) {
            for group in 1..=NamespaceExport::MAX_ANA_GROUP {
                let state = listener.ana.get(&group).copied().unwrap_or_default();
                // Repeating `farblockd ana` waits again for a drain that has failed.
                if matches!(options.recheck, Recheck::Group(it) if it == group)
                    || endpoints.iter().any(|&it| target.ana_state(it, group) != Some(state))
                {
                    record_fault(target.set_ana_state(endpoints, group, state).map_err(Into::into));
                }
            }
        }
        for (nqn, id) in plan.handed_over {
            record_fault(self.hand_over(new, &nqn, id));
        }
    }

    /// Puts a namespace on standby, and waits until the last write to its reservation store has
    /// completed, since the other target must read that.
    fn hand_over(&self, served: &Served, nqn: &Nqn, id: u32) -> Result<()> {
        self.target.deactivate(nqn, id)?;
        let store = served.namespace(nqn, id).and_then(|it| it.0.shared_reservations.as_deref());
        let Some(store) = store else { return Ok(()) };
        drive::await_release(store, CHANGE_DRIVE_TIMEOUT)
            .with_context(|| format!("cannot let go of {}", store.display()))
    }

    /// Removes the offline namespaces that come back so changed that they must be added anew.
    pub(super) fn remove_changed_placeholders(&self, old: &Served, new: &Served) -> Result<()> {
        let mut without = old.clone();
        for (nqn, export) in new.online().filter(|(nqn, it)| old.returns_changed(nqn, it)) {
            without.offline.remove(&(nqn.clone(), export.id));
        }
        if without.offline.len() < old.offline.len() {
            self.reconfigure(without.visible_exports(), &old.hosts)?;
        }
        Ok(())
    }

    fn retire(
        &self,
        new: &Served,
        state: &mut State,
        options: &ChangeOptions,
        outcome: &mut Outcome,
    ) -> Result<()> {
        // Without root the state cannot be saved, so this is left to the next start.
        if new.config.file.is_none() || new.has_dropped_root {
            return Ok(());
        }
        state.retire_all_but(&new.config);
        if !options.flags.dry_run
            && let Err(error) = (state.save(&self.folder))
                .and_then(|()| state.save_keyed_hosts(&self.folder, new.keyed_hosts()))
        {
            outcome.warnings.push(format!("{error:#}. The next change or start tries again"));
        }
        let Recheck::Forget(nqn, id) = &options.recheck else { return Ok(()) };
        for (path, files) in state.retired_files(nqn, *id) {
            for file in files.iter().filter(|_| !options.flags.dry_run) {
                durable::remove(file)
                    .with_context(|| format!("cannot delete {}", file.display()))?;
            }
            outcome.changes.push(format!("forget the identifiers and reservations of {path}"));
        }
        Ok(())
    }
}

/// Refuses to end an outage that holds the last copy of a deleted file, unless the operator has
/// said that there is another copy, or that none is needed. `is_call` is false for a reload.
fn check_last_copy(
    ((nqn, id), outage): (&(Nqn, u32), &Outage),
    config: &Config,
    options: &ChangeOptions,
    is_call: bool,
) -> Result<()> {
    let Some(file) = outage.last_copy() else { return Ok(()) };
    let is_removed = config.subsystem(nqn).and_then(|it| it.namespace(*id)).is_none();
    let adoption = options.adoption(nqn, *id);
    let can_force = adoption.is_some() || is_call && is_removed;
    if adoption.is_some_and(|it| it.keep_identifiers) || can_force && options.flags.force {
        return Ok(());
    }
    let remedy = if can_force {
        "give --force (force=true in the API)"
    } else {
        "leave the namespace as it was configured, and use `farblockd adopt` or `farblockd \
         namespace remove --force`"
    };
    bail!(
        "the daemon has the last copy of the deleted file of namespace {id} of {nqn}, and this \
         would lose it. Save it with {}. Then {remedy}",
        copy_command(file)
    )
}

/// The namespaces that are new in `config`, have another path or size there, or are to be resized.
fn changed_namespaces(old: &Served, config: &Config, resizes: &[Resize]) -> Vec<ExpectedNamespace> {
    let mut expected = Vec::new();
    for subsystem in &config.subsystems {
        let Some(nqn) = &subsystem.nqn else { continue };
        let before = old.config.subsystem(nqn).into_iter().flat_map(|it| &it.namespaces);
        let sources = BTreeMap::from_iter(before.map(|it| (it.id, &it.source)));
        for wanted in &subsystem.namespaces {
            if sources.get(&wanted.id) != Some(&&wanted.source)
                || resizes.iter().any(|it| it.label == wanted.label())
            {
                expected.push(ExpectedNamespace::new(nqn, wanted));
            }
        }
    }
    expected
}

/// For each new listener, the index of the same old one. Also the endpoints of the old listeners
/// that are to close.
fn match_listeners(old: &Served, new: &Config) -> (Vec<Option<usize>>, Vec<Endpoint>) {
    let socket = |it: &Listener| (it.address.clone(), it.network, it.is_discovery_only, it.tls);
    let mut left = Vec::from_iter(0..old.endpoints.len());
    let kept = new.listeners.iter().map(|listener| {
        let found =
            left.iter().position(|&it| socket(&old.config.listeners[it]) == socket(listener));
        found.map(|position| left.remove(position))
    });
    (kept.collect(), left.iter().flat_map(|&it| old.endpoints[it].clone()).collect())
}
