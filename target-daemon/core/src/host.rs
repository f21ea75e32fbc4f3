//! How a host identifies itself.

use farblock_fabric::Endpoint;
use farblock_nvme::Nqn;

/// The 128-bit Host Identifier (HOSTID). Reservations know a host by it, across all its
/// controllers.
pub(crate) type HostId = [u8; 16];

/// The host behind a controller.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    pub nqn: Nqn,
    pub id: HostId,
    pub peer: Endpoint,
}

impl Host {
    pub(crate) fn key(&self) -> HostKey {
        (self.id, self.nqn.clone())
    }

    /// Whether both give the same HOSTNQN and HOSTID, from whatever address.
    pub(crate) fn is(&self, other: &Self) -> bool {
        (&self.nqn, self.id) == (&other.nqn, other.id)
    }
}

/// A host's ID and NQN, which together identify it.
pub(crate) type HostKey = (HostId, Nqn);
