//! Namespaces that are configured and not served.

use std::collections::BTreeMap;
use std::time::Instant;
use std::{fmt, process};

use farblock_nvme::Nqn;
use farblock_target::export::{Disk, Geometry, NamespaceExport};

use super::{Loader, export};
use crate::config::Namespace;
use crate::drive::{Refusal, User};

pub type Offline = BTreeMap<(Nqn, u32), Outage>;

#[derive(Clone)]
pub struct Outage {
    pub reason: String,
    pub since: Instant,
    /// Hosts have waited for it long enough, and its I/O fails.
    pub has_timed_out: bool,
    /// Whether it is tried again unasked.
    pub is_retried: bool,
    /// What hosts know it as, if they may know it.
    pub known: Option<NamespaceExport>,
    /// The file that it was served from. If that was deleted, this is the last copy.
    pub kept: Option<Disk>,
}

impl Outage {
    pub fn new(reason: String, known: Option<NamespaceExport>) -> Self {
        let since = Instant::now();
        Self { reason, since, has_timed_out: false, is_retried: true, known, kept: None }
    }

    /// The same outage, after another try has ended in `error`.
    pub fn after(&self, error: &anyhow::Error) -> Self {
        // The first reason says how to save a file that is kept.
        let reason = if self.kept.is_some() { self.reason.clone() } else { format!("{error:#}") };
        // Trying again would take the drive from the other target as soon as that restarts.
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

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl Loader<'_> {
    /// The outage of a namespace that has been refused at the start.
    pub(super) fn outage(&self, nqn: &Nqn, wanted: &Namespace, error: &anyhow::Error) -> Outage {
        let recorded = self.state.last_identity(nqn, wanted.id).filter(|(identity, bytes)| {
            wanted.uuid.is_none_or(|it| it == identity.uuid)
                && wanted.path().is_some()
                && *bytes >= identity.block_bytes.into()
        });
        let known = recorded.map(|(identity, bytes)| {
            export(wanted, identity, None, Geometry::plain(identity.block_bytes, bytes))
        });
        Outage::new(String::new(), known).after(error)
    }
}
