//! Keeping a failover from undoing what the operator took away on the other target.
//!
//! Each target of a pair has its own configuration file. The active one saves whom it admits in an
//! [`AdmissionRecord`], beside the reservations. A target that is promoted serves only what both
//! its file and that record allow, and keeps the difference as [`Withheld`]. It then saves what it
//! does admit, so a host stays out however often the role moves.
//!
//! `Served` always follows the file. What is withheld is taken out on the way to the target.

mod record;
mod withheld;

use anyhow::{Result, anyhow};
use farblock_nvme::Nqn;
use farblock_target_api::{Action, Error, Flags, Item, Outcome};
use farblock_target_core::ChangeError;
use farblock_target_core::export::{Hosts, KeyAge, SubsystemExport};
use serde_json::Value;
use tracing::{info, warn};

pub use self::record::AdmissionRecord;
pub use self::withheld::Withheld;
use self::withheld::apply_definitions;
use super::Reconciler;
use super::served::Served;
use crate::config::{GROUP_PREFIX, is_volume};

#[derive(Default)]
pub struct Promoted {
    withheld: Withheld,
    /// The last record that a save was tried for, and the NSIDs whose stores have it.
    saved: Option<(AdmissionRecord, Vec<u32>)>,
}

impl Served {
    /// A subsystem's export, with its hosts' definitions folded in.
    pub(super) fn effective_export(&self, nqn: &Nqn) -> Option<SubsystemExport> {
        let mut export = self.export(nqn)?.clone();
        apply_definitions(&mut export, &self.hosts);
        Some(export)
    }
}

impl Reconciler {
    /// Gives the target `exports`, less what is withheld.
    pub(super) fn reconfigure(
        &self,
        mut exports: Vec<SubsystemExport>,
        hosts: &Hosts,
    ) -> Result<(), ChangeError> {
        for export in &mut exports {
            let withheld = self.withheld_from(&export.nqn);
            if withheld != Withheld::default() {
                apply_definitions(export, hosts);
                withheld.narrow(export);
            }
        }
        self.target.reconfigure(exports, |nqn| !is_volume(nqn))
    }

    pub(super) fn withheld_from(&self, nqn: &Nqn) -> Withheld {
        let all = self.pair_access.lock().unwrap();
        all.get(nqn).map(|it| it.withheld.clone()).unwrap_or_default()
    }

    pub(super) fn withheld_reasons(&self, served: &Served, nqn: &Nqn) -> Vec<String> {
        let withheld = self.withheld_from(nqn);
        let export = (withheld != Withheld::default()).then(|| served.effective_export(nqn));
        export.flatten().map_or(Vec::new(), |it| withheld.reasons(&it, &served.config.hosts))
    }

    /// Applies `withheld` to a subsystem from now on. With `None`, its file alone counts.
    pub(super) fn withhold(&self, nqn: &Nqn, withheld: Option<Withheld>) -> Result<()> {
        let (served, before) = (self.served(), self.withheld_from(nqn));
        let mut all = self.pair_access.lock().unwrap();
        match withheld.clone() {
            Some(withheld) => all.entry(nqn.clone()).or_default().withheld = withheld,
            None => _ = all.remove(nqn),
        }
        drop(all);
        let withheld = withheld.unwrap_or_default();
        if withheld != before {
            self.reconfigure(served.visible_exports(), &served.hosts)?;
            // These hosts may have connected while this target was on standby.
            let export = served.effective_export(nqn);
            let hosts = export.map(|it| withheld.with_other_keys(&it)).unwrap_or_default();
            for it in self.target.controllers().iter().filter(|it| it.subsystem == *nqn) {
                let is_accepted = matches!(it.key, Some(KeyAge::Current | KeyAge::Old));
                if hosts.contains(&it.host) && !is_accepted {
                    self.target.disconnect(nqn, &it.host)?;
                }
            }
        }
        Ok(())
    }

    /// Saves the admission record of a promoted subsystem in the stores of its active namespaces
    /// and of those that are `arriving`, unless they have it already.
    pub(super) fn save_admission_record(&self, nqn: &Nqn, arriving: Vec<u32>) -> Result<()> {
        let served = self.served();
        let (_, subsystem) = served.named(nqn)?;
        let export = served.effective_export(nqn).expect("it is served");
        let record = self.withheld_from(nqn).record(&export, &subsystem.namespaces);
        let all = subsystem.namespaces.iter().map(|it| it.id);
        let ids = Vec::from_iter(all.filter(|&id| self.target.is_active(nqn, id)).chain(arriving));
        if self.saved(nqn).is_some_and(|saved| saved.0 == record && saved.1 == ids) {
            return Ok(());
        }
        let store = |&id: &u32| served.namespace(nqn, id)?.0.shared_reservations.as_deref();
        let outcome = record.save(&Vec::from_iter(ids.iter().filter_map(store)));
        let saved = (record, if outcome.is_ok() { ids } else { Vec::new() });
        self.pair_access.lock().unwrap().entry(nqn.clone()).or_default().saved = Some(saved);
        outcome.map_err(|error| {
            anyhow!(
                "the admission record of {nqn} is not saved: {error:#}. Until it is, a failover \
                 goes by an older one, or by the other target's file alone. Check that volume and \
                 its size, and reload"
            )
        })
    }

    fn saved(&self, nqn: &Nqn) -> Option<(AdmissionRecord, Vec<u32>)> {
        self.pair_access.lock().unwrap().get(nqn)?.saved.clone()
    }

    /// Stops withholding the item that a successful call has added. `namespace` is the one that the
    /// call set, if any.
    pub(super) fn stop_withholding(
        &self,
        (action, flags): (&Action, Flags),
        namespace: Option<&(Nqn, u32)>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let (nqn, keys) = match action {
            Action::Put(Item::Subsystem(nqn) | Item::Host(nqn, _), keys) => (nqn, keys),
            Action::Put(Item::Namespace(nqn, _), keys) | Action::Append(nqn, keys) => (nqn, keys),
            _ => return Ok(()),
        };
        let before = self.withheld_from(nqn);
        let mut withheld = before.clone();
        let item = match (action, namespace) {
            (_, Some(&(_, id))) => {
                withheld.namespaces.remove(&id);
                Item::Namespace(nqn.clone(), id.into())
            }
            (Action::Put(item @ Item::Host(_, host), _), _) => {
                let defined = &self.served().config.hosts;
                let group = host.as_str().strip_prefix(GROUP_PREFIX);
                let members =
                    defined.iter().filter(|it| it.groups.iter().any(|it| Some(&**it) == group));
                for host in members.map(|it| &it.nqn).chain([defined.resolve(host)]) {
                    withheld.allow_host(host, keys);
                }
                item.clone()
            }
            _ if keys.contains(&("allow_any_host".to_owned(), Value::Bool(true))) => {
                withheld.allow_any_host();
                Item::Subsystem(nqn.clone())
            }
            _ => return Ok(()),
        };
        if withheld == before {
            return Ok(());
        }
        let change = format!("go by this target's file for {item}");
        if !flags.dry_run {
            let allowed = || {
                self.withhold(nqn, Some(withheld))?;
                namespace.map(|_| self.promote(nqn, flags)).transpose()
            };
            let promoted = allowed().inspect_err(|_: &anyhow::Error| {
                _ = self.withhold(nqn, Some(before)).inspect_err(|it| warn!("{it:#}"));
            })?;
            outcome.warnings.extend(promoted.into_iter().flat_map(|it| it.warnings));
            info!("changed: {change}");
        }
        outcome.changes.push(change);
        Ok(())
    }

    /// Saves the admission records after a change. A failed save is an error if the change has
    /// altered that record. Otherwise the failure has been reported before, and is returned as a
    /// warning.
    pub(super) fn update_admission_records(&self) -> Result<Vec<String>> {
        let (served, mut warnings, mut fault) = (self.served(), Vec::new(), None);
        self.pair_access.lock().unwrap().retain(|nqn, it| {
            served.effective_export(nqn).inspect(|export| it.withheld.forget_agreed(export));
            served.promoted.contains(nqn)
        });
        for nqn in &served.promoted {
            let record = || self.saved(nqn).map(|(record, _)| record);
            let before = record();
            if let Err(error) = self.save_admission_record(nqn, Vec::new()) {
                warn!("{error}");
                match record() == before {
                    true => warnings.push(error.to_string()),
                    false => fault = Some(Error::unfinished(error)),
                }
            }
        }
        fault.map_or(Ok(warnings), |fault| Err(fault.into()))
    }
}
