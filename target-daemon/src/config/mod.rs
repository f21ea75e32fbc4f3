//! What the operator asked for, in a file or on the command line.

mod edit;
mod file;
mod grants;
mod hosts;
mod indexed;
mod key_files;
mod parse;
mod pools;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use farblock_backend::drive::generic;
use farblock_fabric::{Address, Endpoint, Transport};
use farblock_nvme::{Nqn, NqnError};
use farblock_target_core::AnaState;
use farblock_target_core::export::{
    Access, HostLimits, Limits, NamespaceExport, Terms, WriteCache,
};
use uuid::Uuid;

pub use farblock_target_core::export::ListenerExport as Listener;

pub use self::edit::{Edit, Table, string};
pub use self::file::File;
pub use self::grants::{MAX_IOPS, MIN_BANDWIDTH};
pub use self::hosts::{GROUP_PREFIX, Host, Hosts, host_name};
use self::indexed::{Indexed, Keyed};
pub use self::key_files::KeyFiles;
pub use self::pools::{Pool, PoolSource, Pools, VOLUME_PREFIX, ceph_name, thin_pool};

/// Everything that one daemon serves. Its paths are absolute.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    /// The file that it comes from, if any.
    pub file: Option<PathBuf>,
    pub locations: Locations,
    /// The cores for workers. Empty for every core that the process may use.
    pub cores: Vec<usize>,
    pub buffer_memory: Option<u64>,
    pub max_connections: Option<usize>,
    pub max_host_connections: Option<usize>,
    pub metrics_address: Option<SocketAddr>,
    /// How long hosts wait for an offline namespace before its I/O fails, if not the default.
    pub offline_timeout: Option<Duration>,
    /// How long a host may take to connect, to send requested data, or to take responses.
    pub host_timeout: Option<Duration>,
    /// How long a command may wait before its host gets a path error.
    pub drive_timeout: Option<Duration>,
    /// The user to become once the drives are open.
    pub user: Option<String>,
    /// A host that has no key is refused everywhere.
    pub require_keys: bool,
    pub listeners: Vec<Listener>,
    /// No listener was configured, so `listeners` has the default one.
    pub listens_by_default: bool,
    /// The other targets that discovery leads to.
    pub referrals: Vec<Address>,
    pub pools: Pools,
    pub hosts: Hosts,
    pub subsystems: Indexed<Subsystem>,
}

/// The keys of a listener that list the groups in each state other than optimized.
pub const ANA_KEYS: [(&str, AnaState); 2] =
    [("non_optimized", AnaState::NonOptimized), ("inaccessible", AnaState::Inaccessible)];

#[derive(Clone, Debug, PartialEq)]
pub struct Subsystem {
    /// `None` for the generated name that the state folder keeps.
    pub nqn: Option<Nqn>,
    pub serial: Option<String>,
    pub model: Option<String>,
    /// Whom each of its `[[subsystem.host]]` tables names, in the order of the file.
    pub grantees: Vec<Grantee>,
    /// This has the hosts of its groups too.
    pub access: Access,
    /// The only listeners that serve it. `None` for all.
    pub listeners: Option<Vec<Address>>,
    pub controller_ids: Option<RangeInclusive<u16>>,
    /// It starts on standby, and only `farblockd promote` makes it active.
    pub is_promotable: bool,
    pub host_limits: HostLimits,
    /// An entry for each host that has keys, or may use only part of the subsystem.
    pub grants: BTreeMap<Nqn, Grant>,
    pub terms: Terms,
    pub namespaces: Indexed<Namespace>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Grantee {
    Nqn(Nqn),
    /// The table gives the short name of the host with this NQN.
    Name(Nqn),
    Group(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    /// Each takes the place of the same kind of key in the host's definition.
    pub key_files: KeyFiles,
    /// The host needs no key here, even if it has one in its definition or in another subsystem.
    pub allow_no_key: bool,
    pub namespaces: Option<BTreeSet<u32>>,
    pub read_only: bool,
    /// Why the host must not be let in as configured. This is not an error of the whole file, so
    /// that a start locks out only this host.
    pub fault: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Namespace {
    pub id: u32,
    pub source: Source,
    pub block_bytes: Option<u32>,
    pub uuid: Option<Uuid>,
    /// Nil for none.
    pub nguid: Option<Uuid>,
    pub read_only: bool,
    pub write_cache: WriteCache,
    pub ana_group: u32,
    pub limits: Limits,
    /// The most commands under way while several hosts compete.
    pub max_depth: NonZeroU16,
    /// Where its reservations are kept, if another target can take it over.
    pub shared_reservations: Option<PathBuf>,
    /// Its subsystem is promotable.
    pub is_promotable: bool,
    /// The file and line of its table, if it comes from a file.
    pub origin: Option<String>,
}

/// A block device or file, which is created with `create_bytes` if it is missing, or else memory.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Path { path: PathBuf, create_bytes: Option<u64> },
    Memory { bytes: u64 },
}

/// Where a daemon keeps its own files, as far as the operator said.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Locations {
    pub state_dir: Option<PathBuf>,
    pub control_socket: Option<PathBuf>,
}

impl Config {
    /// Whether a start leaves this namespace's drive to another target.
    pub fn starts_on_standby(&self, nqn: &Nqn, namespace: &Namespace) -> bool {
        let is_closed =
            || self.subsystem(nqn).is_some_and(|it| self.closes(it, namespace.ana_group));
        namespace.is_promotable || namespace.is_shared() && is_closed()
    }

    /// Whether an ANA group is inaccessible at every listener that serves `subsystem`.
    pub fn closes(&self, subsystem: &Subsystem, group: u32) -> bool {
        let is_closed = |it: &Listener| it.ana.get(&group) == Some(&AnaState::Inaccessible);
        let named = subsystem.listeners.as_ref();
        let serves = |it: &&Listener| {
            !it.is_discovery_only && named.is_none_or(|all| all.contains(&it.address))
        };
        self.listeners.iter().filter(serves).all(is_closed)
    }

    /// Why the listeners would keep hosts from part of a subsystem, if they would.
    pub fn closed_group(&self, subsystem: &Subsystem) -> Option<String> {
        let mut groups = subsystem.namespaces.iter().map(|it| it.ana_group);
        let group = groups.find(|&group| self.closes(subsystem, group))?;
        Some(format!(
            "group {group} is inaccessible at every listener. Run `farblockd ana optimized --group \
             {group}`"
        ))
    }

    /// Reads and validates a file, without looking at any drive.
    pub fn read(file: &Path) -> Result<Self> {
        Ok(File::read(file)?.parse()?)
    }

    /// Whether both ask for the same, ignoring line numbers.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        let mut both = [self.clone(), other.clone()];
        for subsystem in both.iter_mut().flat_map(|config| config.subsystems.iter_mut()) {
            subsystem.namespaces.iter_mut().for_each(|namespace| namespace.origin = None);
        }
        both[0] == both[1]
    }

    pub fn subsystem(&self, nqn: &Nqn) -> Option<&Subsystem> {
        self.subsystems.get(&Some(nqn.clone()))
    }

    /// The ANA groups that are in use. Volumes are in the first.
    pub fn ana_groups(&self) -> BTreeSet<u32> {
        self.namespaces().map(|it| it.ana_group).chain(self.pools.first().map(|_| 1)).collect()
    }

    pub fn key_files(&self) -> impl Iterator<Item = &PathBuf> {
        let grants = self.subsystems.iter().flat_map(|subsystem| subsystem.grants.values());
        let files = grants.map(|it| &it.key_files).chain(self.hosts.iter().map(|it| &it.key_files));
        files.flat_map(KeyFiles::iter).map(|(_, file)| file)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.subsystems.iter().flat_map(|it| &it.namespaces)
    }
}

impl Keyed for Subsystem {
    type Key = Option<Nqn>;

    fn key(&self) -> Option<Nqn> {
        self.nqn.clone()
    }
}

impl Keyed for Namespace {
    type Key = u32;

    fn key(&self) -> u32 {
        self.id
    }
}

impl Subsystem {
    /// A subsystem with no namespaces, and every optional key left out.
    pub fn new(nqn: Option<Nqn>, access: Access) -> Self {
        Self {
            nqn,
            serial: None,
            model: None,
            grantees: Vec::new(),
            access,
            listeners: None,
            controller_ids: None,
            is_promotable: false,
            host_limits: HostLimits::default(),
            grants: BTreeMap::new(),
            terms: Default::default(),
            namespaces: Indexed::default(),
        }
    }

    /// Each host that is limited to certain NSIDs, with each of those, whether it is in use or not.
    pub fn granted_ids(&self) -> impl Iterator<Item = (&Nqn, u32)> {
        let grants = self.grants.iter();
        grants.flat_map(|(host, it)| it.namespaces.iter().flatten().map(move |&id| (host, id)))
    }

    pub fn namespace(&self, id: u32) -> Option<&Namespace> {
        self.namespaces.get(&id)
    }

    /// The index of the table that names `host` itself, or the group that it names as `@GROUP`.
    pub fn table_of(&self, host: &Nqn) -> Option<usize> {
        self.grantees.iter().position(|grantee| match grantee {
            Grantee::Nqn(own) | Grantee::Name(own) => own == host,
            Grantee::Group(own) => host.as_str().strip_prefix(GROUP_PREFIX) == Some(own),
        })
    }

    /// The groups that it lets in.
    pub fn groups(&self) -> impl Iterator<Item = &String> {
        self.grantees.iter().filter_map(|grantee| match grantee {
            Grantee::Group(group) => Some(group),
            Grantee::Nqn(_) | Grantee::Name(_) => None,
        })
    }
}

impl Grant {
    /// Whether it has a key of its own, or says that none is needed.
    pub fn decides_keys(&self) -> bool {
        !self.key_files.is_empty() || self.allow_no_key
    }
}

impl Namespace {
    /// A namespace with every optional key left out.
    pub fn new(id: u32, source: Source) -> Self {
        Self {
            id,
            source,
            block_bytes: None,
            uuid: None,
            nguid: None,
            read_only: false,
            write_cache: WriteCache::default(),
            ana_group: 1,
            limits: Limits::NONE,
            max_depth: NamespaceExport::DEFAULT_MAX_DEPTH,
            shared_reservations: None,
            is_promotable: false,
            origin: None,
        }
    }

    /// Whether another target can take it over.
    pub fn is_shared(&self) -> bool {
        self.shared_reservations.is_some()
    }

    pub fn is_passthrough(&self) -> bool {
        self.path().is_some_and(|path| matches!(generic::block_device_of(path), Ok(Some(_))))
    }

    pub fn bytes(&self) -> Option<u64> {
        match self.source {
            Source::Path { create_bytes, .. } => create_bytes,
            Source::Memory { bytes } => Some(bytes),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match &self.source {
            Source::Path { path, .. } => Some(path),
            Source::Memory { .. } => None,
        }
    }

    pub fn at_origin(&self, message: &str) -> String {
        self.origin.as_ref().map_or(message.to_owned(), |origin| format!("{origin}: {message}"))
    }

    /// Its path, or `memory`.
    pub fn label(&self) -> String {
        self.path().map_or("memory".to_owned(), |path| path.display().to_string())
    }
}

impl Locations {
    pub fn state_dir(&self) -> Result<PathBuf> {
        if let Some(dir) = &self.state_dir {
            return Ok(dir.clone());
        }
        if is_root() {
            return Ok("/var/lib/farblock".into());
        }
        let base = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        base.or_else(|| Some(env::home_dir()?.join(".local/state")))
            .map(|base| base.join("farblock"))
            .ok_or_else(|| anyhow!("this user has no home folder. Give --state-dir or state_dir"))
    }

    /// A daemon with a state folder of its own gets a socket of its own.
    pub fn control_socket(&self) -> Result<PathBuf> {
        match &self.control_socket {
            Some(socket) => Ok(socket.clone()),
            None if self.state_dir.is_none() && is_root() => Ok("/run/farblock/control".into()),
            None => Ok(self.state_dir()?.join("control")),
        }
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// `listeners`, or TCP on loopback if there are none.
pub fn or_loopback(mut listeners: Vec<Listener>) -> Vec<Listener> {
    if listeners.is_empty() {
        let socket = (Ipv4Addr::LOCALHOST, Address::DEFAULT_PORT).into();
        listeners.push(Address::from(Endpoint { transport: Transport::Tcp, socket }).into());
    }
    listeners
}

pub fn subsystem_nqn(text: &str) -> Result<Nqn, String> {
    match text.parse::<Nqn>() {
        Ok(nqn) if nqn.is_discovery() => {
            Err("that NQN belongs to the discovery service. Choose another".to_owned())
        }
        Ok(nqn) if is_volume(&nqn) => {
            Err("NQNs of that form belong to volumes. See `farblockd volume --help`".to_owned())
        }
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

/// Whether a subsystem serves a volume or a snapshot, and so is in no configuration.
pub fn is_volume(nqn: &Nqn) -> bool {
    nqn.as_str().starts_with(VOLUME_PREFIX)
}

pub fn new_subsystem_nqn(text: &str) -> Result<Nqn, String> {
    let nqn = subsystem_nqn(text)?;
    nqn.check_input().map(|()| nqn).map_err(|error| error.to_string())
}

/// Reads the name of a host that is to be let in.
pub fn host_nqn(text: &str) -> Result<Nqn, String> {
    const EVERYONE: &str = "To let in every host, use --allow-any-host or allow_any_host";
    match Nqn::from_input(text) {
        Ok(nqn) if ["all", "any"].iter().any(|it| nqn.as_str().eq_ignore_ascii_case(it)) => {
            Err(format!("this would let in only a host that calls itself {nqn}. {EVERYONE}"))
        }
        Err(error @ NqnError::Wildcard) => Err(format!("{error}. {EVERYONE}")),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

pub fn referral(text: &str) -> Result<Address, String> {
    let address = Address::of_target(text).map_err(|error| error.to_string())?;
    let is_wildcard = address.host().parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified());
    if is_wildcard || address.port() == 0 {
        let advice = "Give the other target's own address and port";
        return Err(format!("hosts cannot connect to {address}. {advice}"));
    }
    Ok(address)
}

pub fn write_cache(text: &str) -> Result<WriteCache, String> {
    match text.strip_prefix("write-").unwrap_or(text) {
        "through" => Ok(WriteCache::Through),
        "back" => Ok(WriteCache::Back),
        _ => Err(format!("{text:?} is not a mode. Give \"through\" or \"back\"")),
    }
}

pub fn write_cache_name(mode: WriteCache) -> &'static str {
    if mode == WriteCache::Back { "back" } else { "through" }
}

/// Rounds a size down to whole blocks.
pub fn whole_blocks(bytes: u64, block_bytes: u32) -> Result<u64, String> {
    match bytes - bytes % u64::from(block_bytes) {
        0 => Err(format!("give at least one block, which is {block_bytes} bytes")),
        bytes => Ok(bytes),
    }
}

/// Reads a serial number, which Identify pads with spaces to 20 ASCII characters.
pub fn serial(text: &str) -> Result<String, String> {
    padded(text, 20)
}

/// Reads a model name, which Identify pads to 40 characters.
pub fn model(text: &str) -> Result<String, String> {
    padded(text, 40)
}

fn padded(text: &str, most: usize) -> Result<String, String> {
    let printable = text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    if printable && (1..=most).contains(&text.len()) && text.trim() == text {
        Ok(text.to_owned())
    } else {
        Err(format!("give 1 to {most} printable ASCII characters, with no space at either end"))
    }
}
