//! One subsystem of a mount, and which of its namespaces are files.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use farblock_core::frontend::Workers;
use farblock_core::polled::Subsystem;
use farblock_core::{Address, Error, Namespace, Nqn, PathCounters, PathInfo};

#[derive(Clone, Debug)]
pub struct SubsystemStatus {
    pub nqn: Nqn,
    pub namespaces: Vec<u32>,
    pub paths: Vec<PathInfo>,
    pub counters: Vec<(Address, PathCounters)>,
}

pub struct MountedSubsystem {
    /// The high half of its files' inode numbers. It is never 0, which the folder has.
    pub index: u32,
    /// What the names of its files start with.
    pub prefix: String,
    pub workers: Arc<Workers>,
    pub open_count: AtomicUsize,
    /// The NSIDs that were asked for. `None` stands for all.
    requested: BTreeSet<Option<u32>>,
    /// Its files are listed and can be looked up. Open files work even when they are not.
    is_visible: AtomicBool,
    /// The namespaces that were claimed. No later one is shown.
    frozen: OnceLock<Vec<u32>>,
}

impl MountedSubsystem {
    pub fn new(
        workers: Arc<Workers>,
        index: u32,
        prefix: String,
        requested: BTreeSet<Option<u32>>,
    ) -> Self {
        let (open_count, is_visible, frozen) = (0.into(), true.into(), OnceLock::new());
        Self { index, prefix, workers, open_count, requested, is_visible, frozen }
    }

    pub fn subsystem(&self) -> &Subsystem {
        self.workers.subsystem()
    }

    /// Whether each of its files is read-only, or can be written at any byte.
    pub fn can_write_any_bytes(&self) -> bool {
        let mut infos = self.nsids().into_iter().flat_map(|nsid| self.subsystem().namespace(nsid));
        infos.all(|info| info.read_only || self.workers.can_write_partial_blocks(&info))
    }

    pub fn is_visible(&self) -> bool {
        self.is_visible.load(SeqCst)
    }

    /// Returns whether this is a change.
    pub fn set_visible(&self, is_visible: bool) -> bool {
        self.is_visible.swap(is_visible, SeqCst) != is_visible
    }

    pub fn status(&self) -> SubsystemStatus {
        let (nqn, paths) = (self.subsystem().info().nqn, self.subsystem().paths());
        SubsystemStatus {
            nqn,
            namespaces: self.nsids(),
            paths,
            counters: self.subsystem().path_counters(),
        }
    }

    /// Limits the files to the present namespaces, and opens those.
    pub fn freeze(&self) -> impl Iterator<Item = Result<Namespace, Error>> {
        let nsids = self.nsids();
        self.frozen.get_or_init(|| nsids).iter().map(|&nsid| self.workers.namespace(nsid))
    }

    pub fn includes(&self, nsid: u32) -> bool {
        (self.requested.contains(&None) || self.requested.contains(&Some(nsid)))
            && self.frozen.get().is_none_or(|nsids| nsids.contains(&nsid))
    }

    pub fn nsids(&self) -> Vec<u32> {
        let all = self.subsystem().namespaces().into_iter().map(|namespace| namespace.id);
        all.filter(|&nsid| self.includes(nsid)).collect()
    }

    pub fn file_name(&self, nsid: u32) -> String {
        format!("{}-n{nsid}", self.prefix)
    }
}
