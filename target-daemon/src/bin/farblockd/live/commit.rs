//! Making a change: all of it, or none.
//!
//! Replacing the configuration file is the step that decides. Until then a failure undoes
//! everything, and after a crash the next start does, by the journal. From then on the change holds,
//! and the next start would finish it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use farblock_fabric::Endpoint;
use farblock_nvme::Nqn;
use farblock_target_core::NewListeners;
use farblock_target_core::export::{NamespaceExport, Storage, SubsystemExport};
use tracing::{info, warn};

use super::describe::describe;
use super::plan::{Plan, Review, Wish};
use super::resize::Resize;
use super::reused_ids::ReusedId;
use super::{Running, Served, watch};
use crate::config::{Config, File};
use crate::control::calls::{Outcome, Refusal};
use crate::load::journal::{Goal, Journal};
use crate::load::{
    self, BRIEF_PATIENCE, LIVE_PATIENCE, Loader, Occasion, OpenDrive, Outage, copy_command,
};
use crate::state::{self, State};
use crate::{drive, metrics};

impl Running {
    /// `files` are the old configuration file and the new one, if that is to be written.
    pub(super) fn apply(
        &self,
        old: &Served,
        config: Config,
        files: Option<(&File, &File)>,
        wish: &Wish,
    ) -> Result<Outcome, Refusal> {
        if wish.flags.dry_run {
            load::check_machine(&config)?;
        }
        // Nobody is waiting for a retry, and other changes must not wait for it.
        let is_retry = matches!(wish.review, Review::Retry(_));
        let patience = if is_retry { Duration::ZERO } else { LIVE_PATIENCE };
        let mut loader = match &self.last_state {
            Some(state) => Loader::with(&config, self.folder.path(), state.clone()),
            None if wish.flags.dry_run => Loader::looking(&config)?,
            None => Loader::claiming(&config, &self.folder, patience)?,
        };
        loader.turn_end = is_retry.then(|| Instant::now() + BRIEF_PATIENCE);
        old.used_ids.iter().for_each(|(nqn, ids)| loader.state.note_used(nqn, ids));
        loader.occasion = if files.is_some() { Occasion::Call } else { Occasion::Reload };
        let has_folder = self.last_state.is_none() && !wish.flags.dry_run;
        let goals_of_edits = goals(old, &config, &[]);
        let must_save = !goals_of_edits.is_empty()
            || matches!(wish.review, Review::Drive { .. })
            || config.subsystems.iter().flat_map(|it| &it.nqn).any(|it| old.export(it).is_none());
        // After a reload the file has decided, and a start does all that is left.
        if has_folder && must_save && files.is_some() {
            loader.undo.journal = Some(Journal::new(&self.folder, goals_of_edits));
        }
        let reused_ids = ReusedId::find(old, &config, &loader.state);
        let mut plan = self.plan(old, &config, wish, &mut loader)?;
        if is_retry && plan.offline.len() == old.offline.len() {
            self.note_outages(plan.offline);
            return Ok(Outcome::default());
        }
        let dropped = old.offline.iter().filter(|it| !plan.offline.contains_key(it.0));
        dropped.clone().try_for_each(|it| check_dropped(it, &config, wish, files.is_some()))?;
        plan.warnings.extend(Vec::from_iter(dropped.filter_map(watch::loss)));
        let (kept, outgoing) = match_listeners(old, &config);
        let mut new = Served {
            endpoints: Vec::from_iter(
                kept.iter().map(|it| it.map(|it| old.endpoints[it].clone()).unwrap_or_default()),
            ),
            exports: Served::bare(&plan.exports),
            offline: std::mem::take(&mut plan.offline),
            referrals: std::mem::take(&mut plan.referrals),
            promoted: old
                .promoted
                .iter()
                .filter(|it| config.subsystem(it).is_some())
                .cloned()
                .collect(),
            used_ids: Served::used_ids(&plan.exports, &loader.state),
            config: config.clone(),
        };
        if !wish.flags.force {
            reused_ids.iter().try_for_each(|it| it.check(&new))?;
        }
        let outcome = |new: &Served, plan: &Plan| Outcome {
            changes: describe(old, new, &kept, plan),
            warnings: plan.warnings.clone(),
            namespace: None,
        };
        if wish.flags.dry_run {
            let mut outcome = outcome(&new, &plan);
            self.retire(&new.config, &mut loader.state, wish, &mut outcome)?;
            return Ok(outcome);
        }
        let moves_metrics = config.metrics_address != old.config.metrics_address;
        let metrics = moves_metrics.then(|| metrics::bind(config.metrics_address)).transpose()?;
        let incoming =
            config.listeners.iter().zip(&kept).filter(|it| it.1.is_none()).map(|it| it.0.clone());
        let listeners =
            self.target.bind(&Vec::from_iter(incoming), &outgoing).map_err(anyhow::Error::from)?;
        let unbound = new.endpoints.iter_mut().filter(|it| it.is_empty());
        unbound.zip(listeners.endpoints()).for_each(|(own, bound)| own.clone_from(bound));
        if has_folder && !plan.resizes.is_empty() && loader.undo.journal.is_none() {
            let goals = goals(old, &config, &plan.resizes);
            loader.undo.journal = Some(Journal::new(&self.folder, goals));
        }
        plan.resizes.iter().try_for_each(|it| it.grow(&mut loader.undo))?;
        // A full state folder must not keep the operator from taking something away.
        match loader.save() {
            Err(error) if !must_save && !loader.has_new_identifiers => warn!("{error:#}"),
            saved => saved?,
        }
        plan.resizes.iter().try_for_each(|it| it.promise_shrink(&mut loader.undo))?;
        let folder = files.map(|(old, new)| new.replace(old)).transpose()?.flatten();

        let journal = loader.undo.journal.take();
        let (mut state, mut outcome) = (loader.finish(), outcome(&new, &plan));
        let mut faults = Vec::from_iter(
            folder
                .and_then(|it| it.sync_all().err())
                .map(|error| format!("the configuration may not outlast a power loss: {error}")),
        );
        let journal = journal.and_then(Journal::decided);
        let mut note =
            |done: Result<()>| faults.extend(done.err().map(|error| format!("{error:#}")));
        if let Some(socket) = metrics {
            self.metrics.send_replace(socket);
        }
        self.commit((old, &new), plan, listeners, wish, &mut note);
        drop(journal);
        note(self.retire(&new.config, &mut state, wish, &mut outcome));
        *self.served.lock().unwrap() = Arc::new(new);
        outcome.changes.iter().for_each(|change| info!("changed: {change}"));
        outcome.warnings.iter().chain(&faults).for_each(|warning| warn!("{warning}"));
        if faults.is_empty() { Ok(outcome) } else { Err(Refusal::Unfinished(faults.join("; "))) }
    }

    /// Of two targets that can serve a namespace, the one that has claimed its drive is active. So
    /// a group's drives are claimed before any listener serves it, and let go when none does.
    fn commit(
        &self,
        (old, new): (&Served, &Served),
        plan: Plan,
        listeners: NewListeners<'_>,
        wish: &Wish,
        note: &mut impl FnMut(Result<()>),
    ) {
        let target = &self.target;
        let returned = self.make_way(old, &plan.exports, note);
        let drained = self.reconfigure(new.with_offline(plan.exports));
        let sizes = BTreeMap::from_iter(old.online().map(|(_, it)| (it.uuid, it.geometry.bytes())));
        for (_, export) in new.online() {
            let bytes = export.geometry.bytes();
            if sizes.get(&export.uuid).is_some_and(|&before| before != bytes) {
                OpenDrive::of(export).inspect(|drive| drive.resize(bytes));
            }
        }
        if drained.is_ok() {
            plan.resizes.iter().for_each(|it| note(it.shrink()));
        }
        drop(plan.resizes);
        note(drained.map_err(Into::into));
        for (nqn, id, storage) in plan.taken_over {
            storage
                .into_iter()
                .for_each(|it| note(target.activate(&nqn, id, it).map_err(Into::into)));
        }
        for (nqn, id, storage) in returned {
            let done = match storage {
                Some(storage) => target.activate(&nqn, id, storage),
                None => target.deactivate(&nqn, id),
            };
            note(done.map_err(Into::into));
        }
        note(listeners.open().map_err(Into::into));
        target.refer(&new.referrals.endpoints());
        for ((_, states), endpoints) in new.config.listeners.iter().zip(&new.endpoints) {
            for group in 1..=NamespaceExport::MAX_ANA_GROUP {
                let state = states.get(&group).copied().unwrap_or_default();
                // Asking again waits again for a drain that has failed.
                if matches!(wish.review, Review::Group(it) if it == group)
                    || endpoints.iter().any(|&it| target.ana_state(it, group) != Some(state))
                {
                    note(target.set_ana_state(endpoints, group, state).map_err(Into::into));
                }
            }
        }
        for (nqn, id) in plan.handed_over {
            note(self.hand_over(new, &nqn, id));
        }
    }

    /// The other target may have a namespace only once the last write to its store has landed too.
    fn hand_over(&self, served: &Served, nqn: &Nqn, id: u32) -> Result<()> {
        self.target.deactivate(nqn, id)?;
        let store = served.namespace(nqn, id).and_then(|it| it.0.shared_reservations.as_deref());
        let Some(store) = store else { return Ok(()) };
        drive::await_release(store, LIVE_PATIENCE)
            .with_context(|| format!("cannot let go of {}", store.display()))
    }

    /// Of the offline namespaces that come back in `exports`, removes those that have changed, and
    /// gives the storage of the rest: the target has those already, and only activates them.
    pub(super) fn make_way(
        &self,
        old: &Served,
        exports: &[SubsystemExport],
        note: &mut impl FnMut(Result<()>),
    ) -> Vec<(Nqn, u32, Option<Storage>)> {
        let (mut returned, mut without) = (Vec::new(), None::<Served>);
        for SubsystemExport { nqn, namespaces, .. } in exports {
            for it in namespaces.iter().filter(|it| old.stand_in(nqn, it).is_some()) {
                if old.returns_changed(nqn, it) {
                    without
                        .get_or_insert_with(|| old.clone())
                        .offline
                        .remove(&(nqn.clone(), it.id));
                } else if self.target.absence(nqn, it.id).is_some() {
                    returned.push((nqn.clone(), it.id, it.storage.clone()));
                }
            }
        }
        if let Some(without) = without {
            note(self.reconfigure(without.shown()).map_err(Into::into));
        }
        returned
    }

    fn retire(
        &self,
        config: &Config,
        state: &mut State,
        wish: &Wish,
        outcome: &mut Outcome,
    ) -> Result<()> {
        // Without root, the next start does it.
        if config.file.is_none() || self.last_state.is_some() {
            return Ok(());
        }
        state.retire_all_but(config);
        if !wish.flags.dry_run
            && let Err(error) = state.save(&self.folder)
        {
            outcome.warnings.push(format!("{error:#}. The next change or start tries again"));
        }
        let Review::Remains(nqn, id) = &wish.review else { return Ok(()) };
        for (path, files) in state.remains(nqn, *id) {
            for file in files.iter().filter(|_| !wish.flags.dry_run) {
                state::remove(file).with_context(|| format!("cannot delete {}", file.display()))?;
            }
            outcome.changes.push(format!("forget the identifiers and reservations of {path}"));
        }
        Ok(())
    }
}

/// Refuses to end an outage that has the last copy of a deleted file, unless the operator has said
/// that there is another, or that none is needed. `is_call` is false for a reload.
fn check_dropped(
    ((nqn, id), outage): (&(Nqn, u32), &Outage),
    config: &Config,
    wish: &Wish,
    is_call: bool,
) -> Result<()> {
    let Some(file) = outage.last_copy() else { return Ok(()) };
    let is_removed = config.subsystem(nqn).and_then(|it| it.namespace(*id)).is_none();
    let remedy = match wish.adoption(nqn, *id) {
        Some(adoption) if adoption.keep_identifiers || wish.flags.force => return Ok(()),
        Some(_) => "give --force",
        None if is_call && is_removed && wish.flags.force => return Ok(()),
        None if is_call && is_removed => "give --force",
        None => {
            "leave the namespace as it was configured, and use `farblockd adopt` or `farblockd \
             namespace remove --force`"
        }
    };
    bail!(
        "the daemon has the last copy of the deleted file of namespace {id} of {nqn}, and this \
         would lose it. Save it with {}. Then {remedy}",
        copy_command(file)
    )
}

/// The namespaces that are new in `config`, have another path or size there, or are to be resized.
fn goals(old: &Served, config: &Config, resizes: &[Resize]) -> Vec<Goal> {
    let mut goals = Vec::new();
    for subsystem in &config.subsystems {
        let Some(nqn) = &subsystem.nqn else { continue };
        let before = old.config.subsystem(nqn).into_iter().flat_map(|it| &it.namespaces);
        let sources = BTreeMap::from_iter(before.map(|it| (it.id, &it.source)));
        for wanted in &subsystem.namespaces {
            if sources.get(&wanted.id) != Some(&&wanted.source)
                || resizes.iter().any(|it| it.is_of(&wanted.label()))
            {
                goals.push(Goal::new(nqn, wanted));
            }
        }
    }
    goals
}

/// For each new listener the old one that it is, and where the other old ones are bound.
fn match_listeners(old: &Served, new: &Config) -> (Vec<Option<usize>>, Vec<Endpoint>) {
    let mut left = Vec::from_iter(0..old.endpoints.len());
    let kept = new.listeners.iter().map(|listener| {
        let found = left.iter().position(|&it| old.config.listeners[it].0 == listener.0);
        found.map(|position| left.remove(position))
    });
    (kept.collect(), left.iter().flat_map(|&it| old.endpoints[it].clone()).collect())
}
