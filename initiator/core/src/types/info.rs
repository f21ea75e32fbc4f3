//! What a target says about itself.

use std::net::IpAddr;
use std::time::Duration;

use super::{Address, Nqn, Uuid};

/// A subsystem: a named group of namespaces.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SubsystemInfo {
    /// Its name.
    pub nqn: Nqn,
    /// Its serial number.
    pub serial: String,
    /// Its model.
    pub model: String,
    /// Its firmware revision.
    pub firmware: String,
}

/// A namespace: one run of blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NamespaceInfo {
    /// Its number within the subsystem.
    pub id: u32,
    /// Its UUID, if it has one.
    pub uuid: Option<Uuid>,
    /// Its globally unique identifier, if it has one.
    pub nguid: Option<[u8; 16]>,
    /// Its IEEE identifier, if it has one.
    pub eui64: Option<[u8; 8]>,
    /// Its size in bytes.
    pub size_bytes: u64,
    /// The smallest unit that the target reads or writes, in bytes.
    pub block_size: u32,
    /// The smallest write that the medium takes without reading first, in bytes.
    pub physical_block_size: u32,
    /// The size of transfer that the target prefers, in bytes, or 0 if it names none.
    pub optimal_io_bytes: u32,
    /// The unit in which a discard frees space, in bytes.
    pub discard_granularity: u32,
    /// The most data in one command, in bytes. Larger requests are split.
    pub max_transfer_bytes: u32,
    /// Whether writes are refused.
    pub read_only: bool,
    /// Whether a completed write needs a flush to be durable.
    pub write_cache: bool,
    /// Whether the target takes discards.
    pub can_discard: bool,
    /// Whether the target can zero blocks without being sent the zeroes.
    pub can_write_zeroes: bool,
    /// The most that one compare-and-write covers, in bytes, or 0 if the target has none.
    pub max_compare_and_write_bytes: u32,
    /// Whether the target can copy blocks within the namespace.
    pub can_copy: bool,
    /// Whether the target can check that blocks are readable without sending them.
    pub can_verify: bool,
    /// Whether the namespace has [reservations](crate::reservation).
    pub can_reserve: bool,
    /// Whether they can outlast a restart of the target.
    pub can_persist_reservations: bool,
    /// Whether zeroed blocks may be freed too. Some targets fail the command otherwise.
    pub(crate) zeroes_can_deallocate: bool,
    pub(crate) copy_limits: CopyLimits,
}

/// A digest of a namespace's best identifier. It is the same for the same data, however
/// that was reached and by whichever process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NamespaceDigest(pub Uuid);

impl NamespaceDigest {
    pub fn of(nqn: &Nqn, namespace: &NamespaceInfo) -> Self {
        let identifier = (namespace.uuid.map(|uuid| uuid.as_bytes().to_vec()))
            .or(namespace.nguid.map(Vec::from))
            .or(namespace.eui64.map(Vec::from))
            .unwrap_or_else(|| format!("{nqn}/{}", namespace.id).into_bytes());
        Self(Uuid::new_v5(&Uuid::NAMESPACE_OID, &identifier))
    }
}

/// The most that one Copy command takes: MSRC, MSSRL and MCL. None of these is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CopyLimits {
    pub ranges: usize,
    pub range_bytes: u64,
    pub total_bytes: u64,
}

/// One way to a subsystem.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathInfo {
    /// Where it leads.
    pub address: Address,
    /// The address of this machine from which it is connected, while it is.
    pub source: Option<IpAddr>,
    /// Whether it is connected with TLS.
    pub is_encrypted: bool,
    /// Whether it carries I/O.
    pub state: PathState,
    /// The target's number for the connection, while there is one.
    pub controller_id: Option<u16>,
    /// Why it does not work, if it doesn't.
    pub error: Option<String>,
}

/// What a path has carried since it was added. A busy queue reports 20 times a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathCounters {
    /// Read commands that have succeeded.
    pub reads: u64,
    /// Write commands that have succeeded.
    pub writes: u64,
    /// The data of those reads.
    pub bytes_read: u64,
    /// The data of those writes.
    pub bytes_written: u64,
    /// Commands that the target has answered with an error.
    pub errors: u64,
    /// How often it has come back after a loss.
    pub reconnections: u64,
    /// The time from sending to answer, of all reads and writes together.
    pub(crate) nanos: u64,
}

impl PathCounters {
    /// The mean time of a read or write, from when it was sent. `None` before the first.
    pub fn mean_latency(&self) -> Option<Duration> {
        self.nanos.checked_div(self.reads + self.writes).map(Duration::from_nanos)
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.reads += other.reads;
        self.writes += other.writes;
        self.bytes_read += other.bytes_read;
        self.bytes_written += other.bytes_written;
        self.errors += other.errors;
        self.nanos = self.nanos.wrapping_add(other.nanos);
    }
}

/// Whether a path carries I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum PathState {
    /// It works.
    Live,
    /// It works, but the target prefers another (ANA non-optimized).
    Standby,
    /// It is connected, but the target serves no I/O on it.
    Inaccessible,
    /// It is down, and is being tried again.
    Connecting,
    /// It leads to other data than the rest, so it is not used.
    Refused,
}

/// One line of a discovery service's list.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DiscoveryEntry {
    /// Where to connect.
    pub address: Address,
    /// The name to ask for there.
    pub nqn: Nqn,
    /// What is there.
    pub kind: EntryKind,
    /// Whether a host must use TLS there.
    pub requires_tls: bool,
}

/// What a [`DiscoveryEntry`] points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum EntryKind {
    /// A subsystem with namespaces.
    Storage,
    /// Another discovery service.
    Referral,
    /// The discovery service that gave the list.
    Discovery,
}
