//! Keeping a failover from undoing what the operator took away on the other target.
//!
//! The targets of a pair have a file each. The active one saves whom it admits in a [`Record`],
//! beside the reservations. A target that is promoted serves only what both its file and that record
//! allow, and keeps the difference as [`Withheld`]. It then saves what it does admit, so a host
//! stays out however often the role moves.
//!
//! [`Served`] always says what the file does. The difference is taken out on the way to the target.

mod record;
mod withheld;

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::{Result, anyhow};
use farblock_nvme::Nqn;
use farblock_target_core::ChangeError;
use farblock_target_core::export::SubsystemExport;
use serde_json::Value;
use tracing::{info, warn};

pub use self::record::Record;
pub use self::withheld::Withheld;
use super::{Running, Served};
use crate::control::calls::{Action, Flags, Item, Outcome, Refusal};

/// For each subsystem that is promoted. The lock is never held over I/O, since the status takes it.
#[derive(Default)]
pub struct Admission(Mutex<BTreeMap<Nqn, Promoted>>);

#[derive(Default)]
struct Promoted {
    withheld: Withheld,
    /// The last record that was to be saved, and the namespaces that now have it.
    saved: Option<(Record, Vec<u32>)>,
}

impl Running {
    /// Gives the target `exports`, less what is withheld.
    pub(super) fn reconfigure(&self, mut exports: Vec<SubsystemExport>) -> Result<(), ChangeError> {
        for export in &mut exports {
            self.withheld_from(&export.nqn).narrow(export);
        }
        self.target.reconfigure(exports)
    }

    pub(super) fn withheld_from(&self, nqn: &Nqn) -> Withheld {
        self.admission.0.lock().unwrap().get(nqn).map(|it| it.withheld.clone()).unwrap_or_default()
    }

    /// What is withheld of a subsystem, in sentences.
    pub(super) fn withheld(&self, export: &SubsystemExport) -> Vec<String> {
        self.withheld_from(&export.nqn).reasons(export)
    }

    /// Holds a subsystem to `withheld` from now on, or with `None` to its file alone.
    pub(super) fn withhold(
        &self,
        served: &Served,
        nqn: &Nqn,
        withheld: Option<Withheld>,
    ) -> Result<()> {
        let before = self.withheld_from(nqn);
        let mut all = self.admission.0.lock().unwrap();
        match withheld.clone() {
            Some(withheld) => all.entry(nqn.clone()).or_default().withheld = withheld,
            None => _ = all.remove(nqn),
        }
        drop(all);
        let withheld = withheld.unwrap_or_default();
        if withheld != before {
            self.reconfigure(served.shown())?;
            // They have connected to the standby already.
            for host in served.export(nqn).iter().flat_map(|it| withheld.with_other_keys(it)) {
                self.target.disconnect(nqn, &host)?;
            }
        }
        Ok(())
    }

    /// Saves whom a promoted subsystem admits with its namespaces `ids`, unless they have that.
    pub(super) fn save_admission(&self, served: &Served, nqn: &Nqn, ids: Vec<u32>) -> Result<()> {
        let (position, subsystem) = served.named(nqn)?;
        let record =
            self.withheld_from(nqn).record(&served.exports[position], &subsystem.namespaces);
        let wanted = (record, ids);
        if self.saved(nqn).as_ref() == Some(&wanted) {
            return Ok(());
        }
        let (record, ids) = wanted;
        let store = |&id: &u32| served.namespace(nqn, id)?.0.shared_reservations.as_deref();
        let outcome = record.save(&Vec::from_iter(ids.iter().filter_map(store)));
        let saved = (record, if outcome.is_ok() { ids } else { Vec::new() });
        self.admission.0.lock().unwrap().entry(nqn.clone()).or_default().saved = Some(saved);
        outcome.map_err(|error| {
            anyhow!(
                "the admission record of {nqn} is not saved: {error:#}. Until it is, a failover \
                 goes by an older one, or by the other target's file alone. Check that volume and \
                 its size, and reload"
            )
        })
    }

    fn saved(&self, nqn: &Nqn) -> Option<(Record, Vec<u32>)> {
        self.admission.0.lock().unwrap().get(nqn)?.saved.clone()
    }

    /// Stops withholding what a call that has succeeded adds. `namespace` is the one that it named.
    pub(super) fn admit(
        &self,
        (action, flags): (&Action, Flags),
        namespace: Option<&(Nqn, u32)>,
        outcome: &mut Outcome,
    ) -> Result<(), Refusal> {
        let (Action::Put(
            Item::Subsystem(nqn) | Item::Host(nqn, _) | Item::Namespace(nqn, _),
            keys,
        )
        | Action::Append(nqn, keys)) = action
        else {
            return Ok(());
        };
        let (served, before) = (self.served(), self.withheld_from(nqn));
        let mut withheld = before.clone();
        let item = match (action, namespace) {
            (_, Some(&(_, id))) => {
                withheld.allow_namespace(id);
                Item::Namespace(nqn.clone(), id)
            }
            (Action::Put(item @ Item::Host(_, host), _), _) => {
                withheld.allow_host(host, keys);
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
                self.withhold(&served, nqn, Some(withheld))?;
                namespace.map(|_| self.promote(nqn, flags)).transpose()
            };
            let promoted = allowed().inspect_err(|_: &Refusal| {
                _ = self.withhold(&served, nqn, Some(before)).inspect_err(|it| warn!("{it:#}"));
            })?;
            outcome.warnings.extend(promoted.into_iter().flat_map(|it| it.warnings));
            info!("changed: {change}");
        }
        outcome.changes.push(change);
        Ok(())
    }

    /// Brings the records up to date after a change. A failure to save one is an error if the change
    /// has altered it. Otherwise it has been reported before, and is among the warnings that this gives.
    pub(super) fn follow_admission(&self) -> Result<Vec<String>, Refusal> {
        let (served, mut warnings, mut fault) = (self.served(), Vec::new(), None);
        self.admission.0.lock().unwrap().retain(|nqn, it| {
            served.export(nqn).inspect(|export| it.withheld.forget_agreed(export));
            served.promoted.contains(nqn)
        });
        for nqn in &served.promoted {
            let record = || self.saved(nqn).map(|(record, _)| record);
            let all = served.named(nqn)?.1.namespaces.iter().map(|it| it.id);
            let (before, ids) = (record(), all.filter(|&id| self.target.is_active(nqn, id)));
            if let Err(error) = self.save_admission(&served, nqn, ids.collect()) {
                warn!("{error}");
                match record() == before {
                    true => warnings.push(error.to_string()),
                    false => fault = Some(Refusal::Unfinished(error.to_string())),
                }
            }
        }
        fault.map_or(Ok(warnings), Err)
    }
}
