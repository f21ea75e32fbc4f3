//! Promotion and demotion: which of a replicated pair serves a subsystem.
//!
//! The role is a cluster manager's decision, so it lives in memory only, and a new process is always
//! the standby. Neither change reads the configuration file, or needs to write to the state folder:
//! a half-made edit or a full disk must not stand in the way of a failover.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use farblock_nvme::Nqn;
use farblock_target_core::export::NamespaceExport;
use tracing::{info, warn};

use super::admission::{Record, Withheld};
use super::{Running, Served, watch};
use crate::config::{Config, Namespace, Subsystem};
use crate::control::calls::{Flags, Outcome, Refusal};
use crate::drive;
use crate::load::{LIVE_PATIENCE, Loader};
use crate::state::{Adoption, Subject};

impl Running {
    /// Claims and checks every drive of the subsystem, and only then serves any. What the last
    /// active target did not admit is withheld. Namespaces that are offline are tried too.
    pub(super) fn promote(&self, nqn: &Nqn, flags: Flags) -> Result<Outcome, Refusal> {
        let Flags { dry_run, init, .. } = flags;
        let old = self.served();
        let (served, subsystem) = (&*old, promotable(&old, nqn)?);
        let (mut withheld, was_promoted) = (self.withheld_from(nqn), served.promoted.contains(nqn));
        let is_lacking =
            |it: &&Namespace| !self.target.is_active(nqn, it.id) && !withheld.has_namespace(it.id);
        let lacking = Vec::from_iter(subsystem.namespaces.iter().filter(is_lacking));
        if lacking.is_empty() && was_promoted {
            return Ok(Outcome::default());
        }
        self.needs_root("promote a subsystem")?;
        let closed = closed_group(&served.config, subsystem);
        // A cluster manager would take such a node for one that serves.
        if let Some(reason) = &closed
            && subsystem.namespaces.iter().all(|it| served.config.closes(it.ana_group))
        {
            return Err(anyhow!("cannot promote {nqn}: {reason}").into());
        }
        let mut loader = match dry_run {
            true => Loader::looking(&served.config)?,
            false => Loader::claiming(&served.config, &self.folder, LIVE_PATIENCE)?,
        };
        for subsystem in &served.exports {
            let others = subsystem
                .namespaces
                .iter()
                .filter(|it| subsystem.nqn != *nqn || self.target.is_active(nqn, it.id));
            others.for_each(|it| loader.state.keep(it));
        }
        self.reserve_drives(served, &mut loader);
        let (claimed, record) = claim(&mut loader, served, (nqn, &lacking), init)?;
        let served = old.with_returned(nqn, &claimed);
        let returned =
            Vec::from_iter(old.offline.iter().filter(|it| !served.offline.contains_key(it.0)));
        let mut warnings = std::mem::take(&mut loader.warnings);
        warnings.extend(closed);
        warnings.extend(returned.iter().copied().filter_map(watch::loss));
        match record.as_ref().zip(served.export(nqn)) {
            Some((record, export)) => {
                withheld = Withheld::new(export, record, init);
                warnings.extend(withheld.reasons(export));
                let missing =
                    record.namespaces.keys().filter(|&&it| subsystem.namespace(it).is_none());
                warnings.extend(missing.map(|id| {
                    format!(
                        "the last active target served namespace {id} of {nqn}, and this target's \
                         file lacks it. Add it with `farblockd namespace add`, without --init"
                    )
                }));
            }
            None if was_promoted || init || lacking.is_empty() => {}
            None => warnings.push(format!(
                "{nqn} has no admission record yet, so this target's file alone says who gets in. \
                 Check its hosts in `farblockd status`"
            )),
        }
        let admitted = claimed.into_iter().filter(|it| !withheld.has_namespace(it.id));
        let claimed = Vec::from_iter(admitted.filter_map(|it| Some((it.id, it.storage?))));
        let mut outcome =
            Outcome { changes: vec![format!("promote {nqn}")], warnings, namespace: None };
        if dry_run {
            return Ok(outcome);
        }
        if !returned.is_empty() {
            self.end_outages(&old, &served)?;
        }
        if !was_promoted {
            self.withhold(&served, nqn, Some(withheld))
                .inspect_err(|_| self.stand_by(&served, nqn))?;
            let saved = self.save_admission(&served, nqn, claimed.iter().map(|it| it.0).collect());
            outcome.warnings.extend(saved.err().map(|error| error.to_string()));
        } else if !returned.is_empty() {
            let active = subsystem.namespaces.iter().map(|it| it.id);
            let active = active.filter(|&id| self.target.is_active(nqn, id));
            let ids = active.chain(claimed.iter().map(|it| it.0)).collect();
            let saved = self.save_admission(&served, nqn, ids);
            outcome.warnings.extend(saved.err().map(|error| error.to_string()));
        }
        // Every identifier is configured, so the records serve only to notice a replaced drive.
        if let Err(error) = loader.save() {
            outcome.warnings.push(format!("the drives of {nqn} are not on record: {error:#}"));
        }
        loader.finish();
        self.set_promoted(nqn, true);
        for (id, storage) in claimed {
            self.target
                .activate(nqn, id, storage)
                .map_err(|it| Refusal::Unfinished(it.to_string()))?;
        }
        outcome.warnings.iter().for_each(|warning| warn!("{warning}"));
        info!("promoted {nqn}");
        Ok(outcome)
    }

    /// Gives the target the namespaces that were offline in `old`, still without their storage.
    fn end_outages(&self, old: &Served, new: &Served) -> anyhow::Result<()> {
        let mut made_way = Ok(());
        self.make_way(old, &new.exports, &mut |done| made_way = done);
        made_way?;
        self.reconfigure(new.shown())?;
        *self.served.lock().unwrap() = Arc::new(new.clone());
        Ok(())
    }

    /// Succeeds only once every drive is flushed and closed. Until then the subsystem counts as active.
    pub(super) fn demote(&self, nqn: &Nqn, dry_run: bool) -> Result<Outcome, Refusal> {
        let served = self.served();
        let namespaces = &promotable(&served, nqn)?.namespaces;
        if !served.promoted.contains(nqn) {
            return Ok(Outcome::default());
        } else if !dry_run {
            let release = || {
                self.target.deactivate_all(nqn)?;
                let paths =
                    namespaces.iter().flat_map(|it| [it.path(), it.shared_reservations.as_deref()]);
                paths.flatten().try_for_each(|path| {
                    drive::await_release(path, LIVE_PATIENCE)
                        .with_context(|| path.display().to_string())
                })
            };
            release()
                .with_context(|| format!("cannot demote {nqn}"))
                .inspect_err(|error| warn!("{error:#}"))?;
            self.stand_by(&served, nqn);
            info!("demoted {nqn}");
        }
        Ok(Outcome { changes: vec![format!("demote {nqn}")], ..Outcome::default() })
    }

    /// A standby lets hosts connect by its own file, so that they have a path when it is promoted.
    fn stand_by(&self, served: &Served, nqn: &Nqn) {
        self.set_promoted(nqn, false);
        self.withhold(served, nqn, None).unwrap_or_else(|error| warn!("{error:#}"));
    }

    fn set_promoted(&self, nqn: &Nqn, is_promoted: bool) {
        let mut served = self.served.lock().unwrap();
        let promoted = &mut Arc::make_mut(&mut served).promoted;
        _ = if is_promoted { promoted.insert(nqn.clone()) } else { promoted.remove(nqn) };
    }
}

/// Takes over `namespaces`, and reads the record of the last active target unless that is this one.
/// A namespace that the record does not mention may fail, since its volumes may be gone with it.
fn claim(
    loader: &mut Loader<'_>,
    served: &Served,
    (nqn, namespaces): (&Nqn, &[&Namespace]),
    init: bool,
) -> anyhow::Result<(Vec<NamespaceExport>, Option<Record>)> {
    let was_promoted = served.promoted.contains(nqn);
    let (mut claimed, mut stores, mut refused) = (Vec::new(), Vec::new(), Vec::new());
    for &wanted in namespaces {
        // With --init, the operator accepts a file that changed while it was served.
        let outage = served.offline.get(&(nqn.clone(), wanted.id)).filter(|it| it.kept.is_some());
        let adoption = Adoption { keep_identifiers: true, reset_reservations: false };
        let adoption = (init && outage.is_some()).then_some(adoption);
        let taken = loader.take_over(Subject { nqn, wanted, adoption, may_shrink: false }, init);
        let taken = taken.map_err(|error| match outage {
            Some(outage) => anyhow!("{error:#}. It is offline because {outage}"),
            None => error,
        });
        match taken {
            Ok(export) => {
                claimed.push(export);
                stores.extend(wanted.shared_reservations.as_deref().filter(|it| it.exists()));
            }
            Err(error) if init || was_promoted => return Err(error),
            Err(error) => refused.push((wanted, error)),
        }
    }
    let record =
        if was_promoted { None } else { Record::newest(nqn, &stores, &mut loader.warnings) };
    for (wanted, error) in refused {
        if record.as_ref().is_none_or(|record| record.mentions(wanted)) {
            return Err(error);
        }
        loader.warnings.push(format!("{error:#}"));
    }
    Ok((claimed, record))
}

fn promotable<'a>(served: &'a Served, nqn: &Nqn) -> Result<&'a Subsystem, Refusal> {
    let subsystem = Some(served.named(nqn)?.1).filter(|it| it.is_promotable);
    Ok(subsystem.with_context(|| format!("{nqn} has no role, since it lacks promotable = true"))?)
}

/// Why the listeners would keep hosts from some of a subsystem, if they would.
pub(super) fn closed_group(config: &Config, subsystem: &Subsystem) -> Option<String> {
    let mut groups = subsystem.namespaces.iter().map(|it| it.ana_group);
    let group = groups.find(|&group| config.closes(group))?;
    Some(format!(
        "group {group} is inaccessible at every listener. Run `farblockd ana optimized --group \
         {group}`"
    ))
}
