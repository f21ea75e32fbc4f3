//! The names by which the target refers to a queue, a request or a host.

use farblock_fabric::Endpoint;
use farblock_fabric::io::ConnId;
use farblock_nvme::Nqn;

/// Names a queue among those of all workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueHandle {
    pub worker: usize,
    pub conn_id: ConnId,
    /// Distinguishes the queue from earlier ones that had the same `conn_id` on this worker.
    pub serial: u64,
}

/// Names a request among those of one worker. The tag is its slot in its queue, and not its CID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId {
    pub conn_id: ConnId,
    pub tag: u16,
}

impl RequestId {
    #[inline]
    pub(crate) fn token(self) -> u64 {
        u64::from(self.conn_id) << 16 | u64::from(self.tag)
    }

    #[inline]
    pub(crate) fn from_token(token: u64) -> Self {
        Self { conn_id: (token >> 16) as ConnId, tag: token as u16 }
    }
}

/// The 128-bit Host Identifier (HOSTID). Reservations know a host by it, across all its
/// controllers.
pub(crate) type HostId = [u8; 16];

/// The host behind a controller.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    pub nqn: Nqn,
    /// What the log calls it: its short name when it connected, or else its NQN.
    pub name: String,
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
