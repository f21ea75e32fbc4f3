//! Promotion and demotion: which of a replicated pair serves a subsystem.
//!
//! The role is a cluster manager's decision, so it lives in memory only, and a new process is always
//! the standby. Neither change reads the configuration file, or needs to write to the state folder:
//! a half-made edit or a full disk must not stand in the way of a failover.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use farblock_nvme::Nqn;
use tracing::{info, warn};

use super::{Running, Served};
use crate::config::{Config, Subsystem};
use crate::control::calls::{Flags, Outcome, Refusal};
use crate::drive;
use crate::load::{LIVE_PATIENCE, Loader};
use crate::state::Subject;

impl Running {
    /// Claims and checks every drive of the subsystem, and only then serves any.
    pub(super) fn promote(&self, nqn: &Nqn, flags: Flags) -> Result<Outcome, Refusal> {
        let Flags { dry_run, init, .. } = flags;
        let served = self.served();
        let subsystem = promotable(&served, nqn)?;
        if let Some(((_, id), reason)) = served.offline.iter().find(|it| it.0.0 == *nqn) {
            return Err(anyhow!("namespace {id} of {nqn} is offline: {reason}").into());
        }
        let lacking = Vec::from_iter(
            subsystem.namespaces.iter().filter(|it| !self.target.is_active(nqn, it.id)),
        );
        if lacking.is_empty() && served.promoted.contains(nqn) {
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
        self.reserve_drives(&served, &mut loader);
        let mut claimed = Vec::new();
        for wanted in lacking {
            let subject = Subject { nqn, wanted, adoption: None, may_shrink: false };
            claimed.extend(loader.take_over(subject, init)?.storage.map(|it| (wanted.id, it)));
        }
        let mut warnings = std::mem::take(&mut loader.warnings);
        warnings.extend(closed);
        let mut outcome =
            Outcome { changes: vec![format!("promote {nqn}")], warnings, namespace: None };
        if dry_run {
            return Ok(outcome);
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
            self.set_promoted(nqn, false);
            info!("demoted {nqn}");
        }
        Ok(Outcome { changes: vec![format!("demote {nqn}")], ..Outcome::default() })
    }

    fn set_promoted(&self, nqn: &Nqn, is_promoted: bool) {
        let mut served = self.served.lock().unwrap();
        let promoted = &mut Arc::make_mut(&mut served).promoted;
        _ = if is_promoted { promoted.insert(nqn.clone()) } else { promoted.remove(nqn) };
    }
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
