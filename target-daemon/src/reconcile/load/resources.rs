//! Whether one more namespace fits: in the state folder, and under the limit on open files.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use farblock_target_core::export::ReservationStore;
use rustix::process::{Resource, geteuid, getrlimit};

use super::Loader;
use crate::config::{Config, Namespace};

/// The space that a record and its draft take on a file system.
const RECORD_BYTES: u64 = 8 << 10;

/// The descriptors that the daemon itself keeps open, and that each worker does.
const OWN_DESCRIPTORS: u64 = 16;
const WORKER_DESCRIPTORS: u64 = 4;

/// Namespaces may have this many descriptors, however low the limit is.
const MIN_DESCRIPTORS: u64 = 16;

/// What the namespaces that a loader has accepted take up.
#[derive(Default)]
pub struct ResourceUse {
    descriptors: u64,
    /// The files that the state folder is yet to get, and their size.
    planned_files: u64,
    planned_bytes: u64,
}

impl Loader<'_> {
    /// Counts the descriptors of a namespace that is served.
    pub fn count_descriptors(&mut self, wanted: &Namespace) {
        self.resources.descriptors += descriptors(wanted);
    }

    pub fn count_volumes(&mut self, descriptors: usize) {
        self.resources.descriptors += descriptors as u64;
    }

    /// Refuses a namespace that would leave no descriptors for hosts and the control socket.
    pub(super) fn check_descriptors(&self, wanted: &Namespace) -> Result<()> {
        let (limit, needed) = (descriptor_limit(), descriptors(wanted));
        ensure!(
            needed == 0
                || self.resources.descriptors + needed <= for_namespaces(self.config, limit),
            "the limit of {limit} open files has no room for another namespace. Raise it with \
             `ulimit -n` or LimitNOFILE, and restart"
        );
        Ok(())
    }

    pub(super) fn check_space(&self) -> Result<()> {
        if let Some(failure) = &self.save_failure {
            bail!("its identifiers cannot be recorded: {failure}");
        }
        let Some((files, bytes)) = free_space(&self.state.dir) else { return Ok(()) };
        // Room for its store and record, its subsystem's record, and the intent log.
        let needed =
            self.resources.planned_bytes + ReservationStore::BYTES as u64 + 3 * RECORD_BYTES;
        ensure!(
            bytes >= needed && files >= self.resources.planned_files + 8,
            "the state folder {} is full, so its identifiers cannot be recorded. Free some space \
             there",
            self.state.dir.display()
        );
        Ok(())
    }

    /// Counts the files of a namespace whose identifiers are new. A loader that only inspects has
    /// not created the reservation store, and so counts that too.
    pub(super) fn count_space(&mut self) {
        let stores = u64::from(self.folder.is_none());
        self.resources.planned_files += 1 + stores;
        self.resources.planned_bytes += RECORD_BYTES + stores * ReservationStore::BYTES as u64;
        self.has_new_identifiers = true;
    }
}

/// How many descriptors the namespaces of `config` leave for volumes.
pub fn spare_descriptors(config: &Config) -> usize {
    let used = config.namespaces().map(descriptors).sum();
    for_namespaces(config, descriptor_limit()).saturating_sub(used) as usize
}

fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX)
}

/// The descriptors for a namespace's drive and reservation store. A standby counts them too, since
/// it must be able to take over.
fn descriptors(wanted: &Namespace) -> u64 {
    wanted.path().map_or(0, |_| 2 + u64::from(wanted.is_passthrough()))
}

/// How many descriptors namespaces may have. The target holds back an eighth of the limit from
/// connections, and connections get at least as many again.
fn for_namespaces(config: &Config, limit: u64) -> u64 {
    let workers = match config.cores.len() {
        0 => farblock_fabric::cores::allowed().map_or(1, |cores| cores.len()),
        count => count,
    };
    let (reserve, connections) = ((limit / 8).clamp(48, 2048), (limit / 8).clamp(32, 2048));
    let others = reserve + connections + OWN_DESCRIPTORS + WORKER_DESCRIPTORS * workers as u64;
    limit.saturating_sub(others).max(MIN_DESCRIPTORS)
}

/// How many files and bytes this process may add to `folder`, which need not exist.
fn free_space(folder: &Path) -> Option<(u64, u64)> {
    let space = folder.ancestors().find_map(|it| rustix::fs::statvfs(it).ok())?;
    let blocks = if geteuid().is_root() { space.f_bfree } else { space.f_bavail };
    // A file system with no limit has a total of zero.
    let unless_unlimited = |total, free| if total == 0 { u64::MAX } else { free };
    let files = unless_unlimited(space.f_files, space.f_favail);
    Some((files, unless_unlimited(space.f_blocks, blocks.saturating_mul(space.f_frsize))))
}
