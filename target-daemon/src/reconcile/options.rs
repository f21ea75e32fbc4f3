//! What a change asks for, besides its new configuration.

use std::collections::BTreeSet;

use farblock_nvme::Nqn;
use farblock_target_api::{Adoption, Flags};

#[derive(Clone, Default)]
pub struct ChangeOptions {
    pub flags: Flags,
    pub recheck: Recheck,
}

/// What a change examines again, even if its configuration is as it was.
#[derive(Clone, Default)]
pub enum Recheck {
    #[default]
    Nothing,
    /// This is a start, so everything is new.
    Start {
        /// Any fault fails the start. Otherwise it takes one namespace offline, or locks out one host.
        is_strict: bool,
        /// The operator gave `--keep-identifiers`.
        keep_identifiers: bool,
    },
    /// Offline namespaces, the sizes of drives, and every key file.
    Everything,
    /// All offline namespaces.
    Offline,
    /// These offline namespaces, which the daemon is retrying by itself.
    Retry(BTreeSet<(Nqn, u32)>),
    /// The key files of a host in a subsystem, or with `None` in its definition.
    Keys(Option<Nqn>, Nqn),
    /// The volumes of a host that is removed everywhere.
    Deleted(Nqn),
    /// The retired drives of a subsystem, or of one NSID, whose state files are to be deleted.
    Forget(Nqn, Option<u32>),
    /// Whether this target should have the drives of an ANA group.
    Group(u32),
    /// The size of a namespace: the configured one with `is_given`, and otherwise its drive's.
    Size { nqn: Nqn, id: u32, is_given: bool },
    /// The drive that a namespace is to adopt.
    Drive(Nqn, u32, Adoption),
}

impl Recheck {
    /// Whether to read the key files of a host in a subsystem, or with `None` in its definition.
    pub fn rereads_keys(&self, subsystem: Option<&Nqn>, host: &Nqn) -> bool {
        match self {
            Self::Keys(nqn, named) => (nqn.as_ref(), named) == (subsystem, host),
            other => matches!(other, Self::Everything),
        }
    }

    /// A start locks out only the host that has a fault. A live change that adds one is refused.
    pub fn may_lock_out(&self) -> bool {
        matches!(self, Self::Start { is_strict: false, .. })
    }

    pub fn deleted_host(&self) -> Option<&Nqn> {
        if let Self::Deleted(host) = self { Some(host) } else { None }
    }
}

impl From<Recheck> for ChangeOptions {
    fn from(recheck: Recheck) -> Self {
        Self { flags: Flags::default(), recheck }
    }
}

impl ChangeOptions {
    /// How this namespace is to adopt its drive, if it is.
    pub fn adoption(&self, subsystem: &Nqn, nsid: u32) -> Option<Adoption> {
        let Recheck::Drive(nqn, id, adoption) = &self.recheck else { return None };
        (nqn == subsystem && *id == nsid).then_some(*adoption)
    }

    /// If this namespace is to be resized, whether a size has been given.
    pub fn resize(&self, subsystem: &Nqn, nsid: u32) -> Option<bool> {
        let Recheck::Size { nqn, id, is_given } = &self.recheck else { return None };
        (nqn == subsystem && *id == nsid).then_some(*is_given)
    }
}
