//! What a target serves, with every drive open and every identifier known.

pub use farblock_fabric::{Disk, Medium, MemoryDisk, Passthrough};
use farblock_nvme::Nqn;
use uuid::Uuid;

/// A set of namespaces, and the hosts that may use them.
#[derive(Clone, Debug)]
pub struct SubsystemExport {
    /// Its name.
    pub nqn: Nqn,
    /// Its serial number: at most 20 ASCII characters.
    pub serial: String,
    /// Who may connect.
    pub access: Access,
    /// Its namespaces, in any order, each with its own ID.
    pub namespaces: Vec<NamespaceExport>,
}

/// Which hosts may connect to a subsystem.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// Whoever can reach a listener.
    AnyHost,
    /// Those that give one of these names.
    Hosts(Vec<Nqn>),
}

impl Access {
    /// Whether `host` may connect.
    pub fn allows(&self, host: &Nqn) -> bool {
        match self {
            Self::AnyHost => true,
            Self::Hosts(hosts) => hosts.contains(host),
        }
    }
}

/// One drive, file or piece of memory.
#[derive(Clone, Debug)]
pub struct NamespaceExport {
    /// Its ID, from 1 to [`NamespaceExport::MAX_ID`].
    pub id: u32,
    /// What to call it in logs: its path, or `memory`.
    pub label: String,
    /// Its UUID.
    pub uuid: Uuid,
    /// Its NGUID.
    pub nguid: [u8; 16],
    /// Where its blocks are.
    pub medium: Medium,
    /// Its size and granularity.
    pub geometry: Geometry,
    /// Whether writes are refused.
    pub read_only: bool,
    /// When a write becomes durable.
    pub write_cache: WriteCache,
}

impl NamespaceExport {
    /// The highest namespace ID.
    pub const MAX_ID: u32 = 65_536;
}

/// The size and granularity of a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The size of a block: a power of two, 512 or more, that the medium can do I/O in.
    pub block_bytes: u32,
    /// How many blocks there are.
    pub blocks: u64,
    /// The smallest write that the medium needs no read for. A multiple of the block.
    pub physical_block_bytes: u32,
    /// The medium's best size for large writes, or 0 if it names none.
    pub optimal_write_bytes: u32,
    /// The unit in which the medium frees space, or 0 if it can't.
    pub discard_bytes: u32,
}

impl Geometry {
    /// The size of the namespace.
    pub fn bytes(&self) -> u64 {
        self.blocks * u64::from(self.block_bytes)
    }
}

/// When a write becomes durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WriteCache {
    /// Before it completes.
    #[default]
    Through,
    /// At the next Flush, or before it completes if it has FUA set.
    Back,
}
