//! Namespaces that are configured and not served.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::process;
use std::sync::Arc;
use std::time::Instant;

use farblock_backend::drive::{Refusal, User};
use farblock_nvme::Nqn;
use farblock_target_core::export::NamespaceExport;
use tracing::error;

use super::open_drive::is_deleted;
use super::{Loader, export};
use crate::config::Namespace;

pub type Offline = BTreeMap<(Nqn, u32), Outage>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Outage {
    pub reason: String,
    pub since: Instant,
    /// Hosts have waited for it long enough, and its I/O fails.
    pub has_timed_out: bool,
    /// Whether the daemon retries it in the background.
    pub is_retried: bool,
    /// No record can tell whether a file at its path is complete, so such a file is not retried in
    /// the background.
    pub awaits_new_file: bool,
    /// How hosts last saw the namespace, if they may know it.
    pub known: Option<NamespaceExport>,
    /// The file that it was served from. If that was deleted, this is the last copy.
    pub kept: Option<Arc<File>>,
}

impl Outage {
    pub fn new(reason: String, known: Option<NamespaceExport>) -> Self {
        Self {
            reason,
            since: Instant::now(),
            has_timed_out: false,
            is_retried: true,
            awaits_new_file: false,
            known,
            kept: None,
        }
    }

    pub fn log(&self, nqn: &Nqn, id: u32) {
        let reason = &self.reason;
        error!(subsystem = %nqn, namespace = id, reason, "namespace {id} of {nqn} is offline: {reason}");
    }

    /// The file that is kept, if it has been deleted.
    pub fn last_copy(&self) -> Option<&Arc<File>> {
        self.kept.as_ref().filter(|file| is_deleted(file))
    }

    /// The same outage, after another try has ended in `error`.
    pub fn after(&self, error: &anyhow::Error) -> Self {
        let reason = if self.kept.is_some() {
            // Keep the first reason, which says how to save the file.
            self.reason.clone()
        } else if self.awaits_new_file {
            format!("{error:#}. Once the file is ready, run `farblockd reload`")
        } else {
            format!("{error:#}")
        };
        // A retry would take the drive from the other target as soon as that restarts.
        let is_exported = match error.downcast_ref() {
            Some(Refusal::InUse(User::Locker { name, pid })) => {
                name == "farblockd" && *pid != process::id()
            }
            Some(Refusal::InUse(User::KernelTarget) | Refusal::ActiveElsewhere { .. }) => true,
            _ => false,
        };
        Self { reason, is_retried: self.is_retried && !is_exported, ..self.clone() }
    }
}

impl Loader<'_> {
    /// The outage of a namespace that has been refused at the start.
    pub fn outage(&self, nqn: &Nqn, wanted: &Namespace, error: &anyhow::Error) -> Outage {
        let recorded = self.state.last_identity(nqn, wanted.id).filter(|(identity, bytes)| {
            wanted.uuid.is_none_or(|it| it == identity.uuid)
                && wanted.path().is_some()
                && *bytes >= identity.block_bytes.into()
        });
        let known = recorded.map(|(identity, bytes)| export(wanted, identity, bytes));
        let is_recorded = known.is_some() && self.state.expects_drive_at(&wanted.label());
        let awaits_new_file = !is_recorded && wanted.path().is_some_and(may_be_file);
        Outage { awaits_new_file, ..Outage::new(String::new(), known) }.after(error)
    }
}

/// What is lost when the daemon closes the file that an outage has kept, if anything is.
pub fn lost_copy(((nqn, id), outage): (&(Nqn, u32), &Outage)) -> Option<String> {
    outage.last_copy().map(|_| lost_file(nqn, *id))
}

pub fn lost_file(nqn: &Nqn, id: u32) -> String {
    format!("the deleted file of namespace {id} of {nqn} is no longer kept")
}

fn may_be_file(path: &Path) -> bool {
    match path.metadata() {
        Ok(metadata) => metadata.is_file(),
        Err(_) => !path.starts_with("/dev") || path.starts_with("/dev/shm"),
    }
}
