//! A running daemon, and changes to it.
//!
//! Every change is a new configuration. `request` works that out with `edits`, `plan` gets all that
//! it needs ready in a way that can be undone, and `commit` saves the file and then tells the
//! target. `role` makes the one change that is not saved. One change is made at a time, and the
//! status never waits for one.

mod admission;
mod adopt;
mod commit;
mod describe;
mod edits;
mod fixed;
mod plan;
mod referrals;
mod report;
mod request;
mod resize;
mod reused_ids;
mod role;
pub mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::Context;
use farblock_fabric::Endpoint;
use farblock_nvme::Nqn;
use farblock_target_core::Target;
use farblock_target_core::export::{Absence, NamespaceExport, SubsystemExport};

pub use self::referrals::Referrals;
use crate::config::{Config, Namespace, Subsystem};
use crate::control::Daemon;
use crate::control::calls::{Change, Item, Outcome, Refusal};
use crate::control::status::Status;
use crate::load::{Offline, Outage};
use crate::metrics;
use crate::state::{Folder, State, UsedIds};

pub struct Running {
    pub target: Target,
    pub metrics: metrics::Socket,
    folder: Folder,
    /// What the folder held when the daemon dropped root, since when it can't even be read.
    last_state: Option<State>,
    served: Mutex<Arc<Served>>,
    admission: admission::Admission,
    /// Held during each change, whether it was asked for or not.
    changing: Mutex<()>,
    /// Why the last reload was refused, if it was.
    reload_error: Mutex<Option<String>>,
}

/// A configuration, and what has come of it.
#[derive(Clone)]
pub struct Served {
    pub config: Config,
    /// For each of its listeners.
    pub endpoints: Vec<Vec<Endpoint>>,
    /// For each of its subsystems. The target alone has their storage.
    pub exports: Vec<SubsystemExport>,
    pub offline: Offline,
    pub referrals: Referrals,
    /// The promotable subsystems that are active. This is never saved.
    pub promoted: BTreeSet<Nqn>,
    /// The namespace IDs that each subsystem has or has had.
    pub used_ids: BTreeMap<Nqn, UsedIds>,
}

impl Served {
    /// `exports` without their storage.
    pub fn bare(exports: &[SubsystemExport]) -> Vec<SubsystemExport> {
        let mut exports = exports.to_vec();
        exports.iter_mut().flat_map(|it| &mut it.namespaces).for_each(|it| it.storage = None);
        exports
    }

    /// All that the target is to show to hosts.
    pub fn shown(&self) -> Vec<SubsystemExport> {
        self.with_offline(self.exports.clone())
    }

    /// Adds the offline namespaces that hosts know to `exports`, which are like its own.
    pub fn with_offline(&self, mut exports: Vec<SubsystemExport>) -> Vec<SubsystemExport> {
        // A drive may have gone to another ID.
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

    /// The namespaces that are not offline.
    fn online(&self) -> impl Iterator<Item = (&Nqn, &NamespaceExport)> {
        self.exports.iter().flat_map(|it| it.namespaces.iter().map(move |export| (&it.nqn, export)))
    }

    /// Itself with one more namespace offline.
    fn without(&self, nqn: &Nqn, id: u32, outage: Outage) -> Self {
        let mut new = self.clone();
        new.offline.insert((nqn.clone(), id), outage);
        let own = new.exports.iter_mut().filter(|it| it.nqn == *nqn);
        own.for_each(|it| it.namespaces.retain(|it| it.id != id));
        new
    }

    /// Itself with those of `exports` that are offline back, without their storage.
    fn with_returned(&self, nqn: &Nqn, exports: &[NamespaceExport]) -> Self {
        let mut new = self.clone();
        for export in exports {
            if new.offline.remove(&(nqn.clone(), export.id)).is_some()
                && let Some(position) = self.position(nqn)
            {
                let mut export = export.clone();
                export.storage = None;
                new.exports[position].namespaces.push(export);
            }
        }
        new
    }

    /// What hosts are shown in the place of an offline namespace that comes back as `export`.
    fn stand_in(&self, nqn: &Nqn, export: &NamespaceExport) -> Option<&NamespaceExport> {
        let known = self.offline.get(&(nqn.clone(), export.id))?.known.as_ref();
        known.filter(|it| it.uuid == export.uuid)
    }

    /// Whether an offline namespace comes back so changed that hosts must see it go and come.
    fn returns_changed(&self, nqn: &Nqn, export: &NamespaceExport) -> bool {
        let fixed = |it: &NamespaceExport| {
            (it.nguid, it.geometry.block_bytes, it.read_only, it.write_cache, it.ana_group)
        };
        self.stand_in(nqn, export).is_some_and(|known| fixed(known) != fixed(export))
    }

    /// What `state` knows of the IDs of each of `exports`.
    pub fn used_ids(exports: &[SubsystemExport], state: &State) -> BTreeMap<Nqn, UsedIds> {
        exports.iter().map(|it| (it.nqn.clone(), state.used_ids(&it.nqn))).collect()
    }

    /// An ID for a new namespace, which no host can take for an earlier one's.
    fn unused_id(&self, nqn: &Nqn) -> Result<u32, Refusal> {
        let (_, subsystem) = self.named(nqn)?;
        let mut used = self.used_ids[nqn].clone();
        // An ID that a host is still limited to would give that host the new namespace.
        used.add(subsystem.granted_ids().map(|it| it.1));
        Ok(used.unused().with_context(|| {
            format!("{nqn} has used every namespace ID. Choose a free one with --id")
        })?)
    }

    fn position(&self, nqn: &Nqn) -> Option<usize> {
        self.exports.iter().position(|it| it.nqn == *nqn)
    }

    /// The position and configuration of a subsystem that a call names.
    fn named(&self, nqn: &Nqn) -> Result<(usize, &Subsystem), Refusal> {
        let missing = || Refusal::missing(&Item::Subsystem(nqn.clone()));
        let position = self.position(nqn).ok_or_else(missing)?;
        Ok((position, &self.config.subsystems[position]))
    }

    fn export(&self, nqn: &Nqn) -> Option<&SubsystemExport> {
        Some(&self.exports[self.position(nqn)?])
    }

    /// A namespace as it is configured, and as it is served unless it is offline.
    fn namespace(&self, nqn: &Nqn, id: u32) -> Option<(&Namespace, Option<&NamespaceExport>)> {
        let position = self.position(nqn)?;
        let export = self.exports[position].namespaces.iter().find(|it| it.id == id);
        Some((self.config.subsystems[position].namespace(id)?, export))
    }
}

impl Running {
    pub fn new(
        target: Target,
        (folder, last_state): (Folder, Option<State>),
        served: Served,
        metrics: metrics::Socket,
    ) -> Self {
        Self {
            target,
            metrics,
            folder,
            last_state,
            served: Arc::new(served).into(),
            admission: Default::default(),
            changing: Mutex::default(),
            reload_error: Mutex::default(),
        }
    }

    pub fn served(&self) -> Arc<Served> {
        self.served.lock().unwrap().clone()
    }
}

impl Daemon for Running {
    fn status(&self) -> Status {
        self.report()
    }

    fn change(&self, change: &Change) -> Result<Outcome, Refusal> {
        let _changing = self.changing.lock();
        self.carry_out(change)
    }
}
