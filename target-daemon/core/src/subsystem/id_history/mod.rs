//! Keeping I/O that was meant for one namespace away from the next one with its NSID.
//!
//! A command names only the NSID. So the new namespace is hidden from a controller until the
//! controller cannot have any command for the old one left. Each removal starts a *generation* of
//! the subsystem, and a controller sees a reused NSID once it has [scanned](scan::Scan) the
//! generation that freed it.
//!
//! Linux resends its I/O on a new controller before it scans. So a controller that opens an I/O
//! queue before it identifies any namespace inherits the generation of the last controller on its
//! path. A file keeps those generations across restarts.

pub(crate) mod file;
pub(crate) mod scan;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex};

use farblock_nvme::{Nqn, Nsid};
use uuid::Uuid;

use crate::export::SubsystemExport;
use crate::ids::HostId;

/// How many paths that have no controller stay on record for one subsystem, and how many paths may
/// be added before they are counted again.
const MAX_LOST_PATHS: usize = 3072;
const PATHS_BETWEEN_COUNTS: usize = 1024;

/// A host, and the address at which it reaches the target.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct HostPath {
    host: Nqn,
    host_id: HostId,
    address: String,
}

/// The last namespace that has had an NSID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct LastNamespace {
    uuid: Uuid,
    /// The generation in which the namespace before this one was removed, or 0.
    reused_since: u64,
    /// The generation in which this namespace was removed, or 0.
    removed_in: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Record {
    generation: u64,
    ids: BTreeMap<u32, LastNamespace>,
    /// The paths on which a host may resend I/O, and the generation that each has scanned. Each
    /// controller on a path holds a clone of its `Arc`.
    paths: BTreeMap<Arc<HostPath>, u64>,
}

impl Record {
    /// Drops surplus paths that have no controller. Hosts that vanish must not fill the record, or
    /// push out one that is connected.
    fn forget_lost_paths(&mut self) {
        let mut lost = 0;
        self.paths.retain(|path, _| {
            let is_lost = Arc::strong_count(path) == 1;
            lost += usize::from(is_lost);
            !is_lost || lost <= MAX_LOST_PATHS
        });
    }

    /// Records that these namespaces are served from now on. Says whether that is a change.
    fn serve(&mut self, served: &BTreeMap<u32, Uuid>) -> bool {
        let (before, next) = (self.ids.clone(), self.generation + 1);
        for (id, last) in &mut self.ids {
            if last.removed_in == 0 && served.get(id) != Some(&last.uuid) {
                (last.removed_in, self.generation) = (next, next);
            }
        }
        for (&id, &uuid) in served {
            let reused_since = match self.ids.get(&id) {
                Some(last) if last.uuid == uuid => last.reused_since,
                Some(last) => last.removed_in,
                None => 0,
            };
            self.ids.insert(id, LastNamespace { uuid, reused_since, removed_in: 0 });
        }
        self.ids != before
    }
}

/// What one subsystem's NSIDs have stood for. It outlasts the subsystem's removal.
pub(crate) struct IdHistory {
    record: Mutex<Record>,
    /// Wakes the thread that writes the file.
    changed: Option<SyncSender<()>>,
}

impl IdHistory {
    pub(crate) fn generation(&self) -> u64 {
        self.record.lock().unwrap().generation
    }

    /// The generation that a controller must have scanned to see the namespace with this ID.
    pub(crate) fn reused_since(&self, nsid: Nsid) -> u64 {
        self.record.lock().unwrap().ids.get(&nsid.0).map_or(0, |last| last.reused_since)
    }

    /// Applies `change`, and has the file saved if that returns true.
    fn change(&self, change: impl FnOnce(&mut Record) -> bool) {
        if change(&mut self.record.lock().unwrap())
            && let Some(changed) = &self.changed
        {
            _ = changed.try_send(());
        }
    }

    /// The shared `Arc` of `path`, and the generation that it has scanned: `current` for a new
    /// path.
    fn enter_path(&self, path: HostPath, current: u64) -> (Arc<HostPath>, u64) {
        let mut entry = (Arc::new(path), current);
        self.change(|record| {
            if let Some((known, &earlier)) = record.paths.get_key_value(&entry.0) {
                entry = (known.clone(), earlier.min(current));
                return false;
            }
            record.paths.insert(entry.0.clone(), current);
            if record.paths.len().is_multiple_of(PATHS_BETWEEN_COUNTS) {
                record.forget_lost_paths();
            }
            true
        });
        entry
    }
}

#[derive(Default)]
pub(crate) struct IdHistories {
    all: Mutex<BTreeMap<Nqn, Arc<IdHistory>>>,
    changed: Option<SyncSender<()>>,
}

impl IdHistories {
    pub(crate) fn of(&self, subsystem: &Nqn) -> Arc<IdHistory> {
        let new = || IdHistory { record: Mutex::default(), changed: self.changed.clone() }.into();
        self.all.lock().unwrap().entry(subsystem.clone()).or_insert_with(new).clone()
    }

    /// Records that `exports` are served from now on, and that the subsystems in `gone` are not.
    pub(crate) fn serve(&self, exports: &[SubsystemExport], gone: &[Nqn]) {
        for export in exports {
            let ids = export.namespaces.iter().map(|it| (it.id, it.uuid)).collect();
            self.of(&export.nqn).change(|record| record.serve(&ids) && !record.paths.is_empty());
        }
        for subsystem in gone {
            self.of(subsystem)
                .change(|record| record.serve(&BTreeMap::new()) && !record.paths.is_empty());
        }
        // A history that is served, or that a controller has, has other references.
        let served = BTreeSet::from_iter(exports.iter().map(|it| &it.nqn));
        self.all.lock().unwrap().retain(|subsystem, history| {
            Arc::strong_count(history) > 1
                || served.contains(subsystem)
                || !history.record.lock().unwrap().paths.is_empty()
        });
    }

    /// Drops the history of a subsystem that will never be served again.
    pub(crate) fn forget(&self, subsystem: &Nqn) {
        let history = self.all.lock().unwrap().remove(subsystem);
        history.iter().for_each(|it| it.change(|record| !record.paths.is_empty()));
    }

    /// A copy of each record that has paths, since the others hide nothing after a restart. Its
    /// paths have new `Arc`s, so that the copy is not taken for a controller.
    fn records(&self) -> BTreeMap<Nqn, Record> {
        let copy = |(nqn, history): (&Nqn, &Arc<IdHistory>)| {
            let Record { generation, ids, paths } = &*history.record.lock().unwrap();
            let copies = paths.iter().map(|(path, &it)| (Arc::new(HostPath::clone(path)), it));
            let record =
                || Record { generation: *generation, ids: ids.clone(), paths: copies.collect() };
            (!paths.is_empty() && !ids.is_empty()).then(|| (nqn.clone(), record()))
        };
        self.all.lock().unwrap().iter().filter_map(copy).collect()
    }
}
