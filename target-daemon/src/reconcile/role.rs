//! Promotion and demotion: which of a replicated pair serves a subsystem.
//!
//! The role is a cluster manager's decision, so it lives in memory only, and a new process is always
//! the standby. Neither change reads the configuration file, or needs to write to the state folder:
//! a half-made edit or a full disk must not stand in the way of a failover.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use farblock_backend::drive;
use farblock_nvme::Nqn;
use farblock_target_api::{Adoption, Error, Flags, Outcome};
use farblock_target_core::export::NamespaceExport;
use tracing::{info, warn};

use super::Reconciler;
use super::load::{CHANGE_DRIVE_TIMEOUT, Loader, lost_copy};
use super::pair_access::{AdmissionRecord, Withheld};
use super::served::Served;
use crate::config::{Namespace, Subsystem};
use crate::state::LoadRequest;

impl Reconciler {
    /// Locks and checks every drive of the subsystem, including those of offline namespaces, before
    /// it serves any. Whatever the last active target did not admit is withheld.
    pub(super) fn promote(&self, nqn: &Nqn, flags: Flags) -> Result<Outcome> {
        let Flags { dry_run, init, .. } = flags;
        let old = self.served();
        let (served, subsystem) = (&*old, promotable(&old, nqn)?);
        let (mut withheld, was_promoted) = (self.withheld_from(nqn), served.promoted.contains(nqn));
        let is_inactive =
            |it: &&Namespace| !self.target.is_active(nqn, it.id) && !withheld.has_namespace(it.id);
        let inactive = Vec::from_iter(subsystem.namespaces.iter().filter(is_inactive));
        if inactive.is_empty() && was_promoted {
            return Ok(Outcome::default());
        }
        served.require_root("promote a subsystem")?;
        let closed = served.config.closed_group(subsystem);
        // A cluster manager would count this node as serving, though no host could use it.
        if let Some(reason) = &closed
            && subsystem.namespaces.iter().all(|it| served.config.closes(subsystem, it.ana_group))
        {
            bail!("cannot promote {nqn}: {reason}");
        }
        let mut loader = match dry_run {
            true => Loader::inspecting(&served.config)?,
            false => Loader::locking(&served.config, &self.folder, CHANGE_DRIVE_TIMEOUT)?,
        };
        for (own, export) in served.online() {
            if own != nqn || self.target.is_active(nqn, export.id) {
                loader.state.keep(export);
            }
        }
        loader.reserve_drives(&self.target, &served.exports);
        let (locked, record) = take_over_all(&mut loader, served, (nqn, &inactive), init)?;
        let served = old.with_returned(nqn, &locked);
        let returned =
            Vec::from_iter(old.offline.iter().filter(|it| !served.offline.contains_key(it.0)));
        let mut warnings = std::mem::take(&mut loader.warnings);
        warnings.extend(closed);
        warnings.extend(returned.iter().copied().filter_map(lost_copy));
        match record.as_ref().zip(served.effective_export(nqn)) {
            Some((record, export)) => {
                withheld = Withheld::new(&export, record, init);
                warnings.extend(withheld.reasons(&export, &served.config.hosts));
                let missing =
                    record.namespaces.keys().filter(|&&it| subsystem.namespace(it).is_none());
                warnings.extend(missing.map(|id| {
                    format!(
                        "the last active target served namespace {id} of {nqn}, and this target's \
                         file lacks it. Add it with `farblockd namespace add`, without --init"
                    )
                }));
            }
            None if was_promoted || init || inactive.is_empty() => {}
            None => warnings.push(format!(
                "{nqn} has no admission record yet, so this target's file alone says who gets in. \
                 Check its hosts in `farblockd status`"
            )),
        }
        let admitted = locked.into_iter().filter(|it| !withheld.has_namespace(it.id));
        let locked = Vec::from_iter(admitted.filter_map(|it| Some((it.id, it.storage?))));
        let mut outcome =
            Outcome { changes: vec![format!("promote {nqn}")], warnings, ..Outcome::default() };
        if dry_run {
            return Ok(outcome);
        }
        if !returned.is_empty() {
            // The target gets the namespaces that were offline, still without their storage.
            self.remove_changed_placeholders(&old, &served)?;
            self.reconfigure(served.visible_exports(), &served.hosts)?;
            self.served.store(Arc::new(served.clone()));
        }
        if !was_promoted {
            self.withhold(nqn, Some(withheld)).inspect_err(|_| self.stand_by(nqn))?;
        }
        if !was_promoted || !returned.is_empty() {
            let saved = self.save_admission_record(nqn, locked.iter().map(|it| it.0).collect());
            outcome.warnings.extend(saved.err().map(|error| error.to_string()));
        }
        // Every identifier is configured, so the records only serve to notice a replaced drive.
        if let Err(error) = loader.save() {
            outcome.warnings.push(format!("the drives of {nqn} are not on record: {error:#}"));
        }
        loader.finish();
        self.set_promoted(nqn, true);
        for (id, storage) in locked {
            self.target.activate(nqn, id, storage).map_err(Error::unfinished)?;
        }
        outcome.warnings.iter().for_each(|warning| warn!("{warning}"));
        info!("promoted {nqn}");
        Ok(outcome)
    }

    /// Succeeds only once every drive is flushed and closed. Until then the subsystem counts as active.
    pub(super) fn demote(&self, nqn: &Nqn, dry_run: bool) -> Result<Outcome> {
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
                    drive::await_release(path, CHANGE_DRIVE_TIMEOUT)
                        .with_context(|| path.display().to_string())
                })
            };
            release()
                .with_context(|| format!("cannot demote {nqn}"))
                .inspect_err(|error| warn!("{error:#}"))?;
            self.stand_by(nqn);
            info!("demoted {nqn}");
        }
        Ok(Outcome { changes: vec![format!("demote {nqn}")], ..Outcome::default() })
    }

    /// A standby lets hosts connect by its own file, so that they have a path when it is promoted.
    fn stand_by(&self, nqn: &Nqn) {
        self.set_promoted(nqn, false);
        self.withhold(nqn, None).unwrap_or_else(|error| warn!("{error:#}"));
    }

    fn set_promoted(&self, nqn: &Nqn, is_promoted: bool) {
        let mut served = Served::clone(&self.served());
        let promoted = &mut served.promoted;
        _ = if is_promoted { promoted.insert(nqn.clone()) } else { promoted.remove(nqn) };
        self.served.store(Arc::new(served));
    }
}

/// Takes over `namespaces`, and reads the admission record unless this target is active already. A
/// namespace that the record lacks is allowed to fail: it was removed on the other target, and its
/// volumes may be gone.
fn take_over_all(
    loader: &mut Loader<'_>,
    served: &Served,
    (nqn, namespaces): (&Nqn, &[&Namespace]),
    init: bool,
) -> Result<(Vec<NamespaceExport>, Option<AdmissionRecord>)> {
    let was_promoted = served.promoted.contains(nqn);
    let (mut locked, mut stores, mut refused) = (Vec::new(), Vec::new(), Vec::new());
    for &wanted in namespaces {
        // With --init, the operator accepts a file that changed while it was served.
        let outage = served.offline.get(&(nqn.clone(), wanted.id)).filter(|it| it.kept.is_some());
        let adoption = Adoption { keep_identifiers: true, reset_reservations: false };
        let adoption = (init && outage.is_some()).then_some(adoption);
        let request =
            LoadRequest { adoption, overrides_grants: true, ..LoadRequest::new(nqn, wanted) };
        let taken = loader.take_over(request, init).map_err(|error| match outage {
            Some(outage) => anyhow!("{error:#}. It is offline because {outage}"),
            None => error,
        });
        match taken {
            Ok(export) => {
                locked.push(export);
                stores.extend(wanted.shared_reservations.as_deref().filter(|it| it.exists()));
            }
            Err(error) if init || was_promoted => return Err(error),
            Err(error) => refused.push((wanted, error)),
        }
    }
    if was_promoted {
        return Ok((locked, None));
    }
    let record = AdmissionRecord::newest(nqn, &stores, &mut loader.warnings);
    for (wanted, error) in refused {
        if record.as_ref().is_none_or(|record| record.mentions(wanted)) {
            return Err(error);
        }
        loader.warnings.push(format!("{error:#}"));
    }
    Ok((locked, record))
}

fn promotable<'a>(served: &'a Served, nqn: &Nqn) -> Result<&'a Subsystem> {
    let subsystem = Some(served.named(nqn)?.1).filter(|it| it.is_promotable);
    subsystem.with_context(|| format!("{nqn} has no role, since it lacks promotable = true"))
}
