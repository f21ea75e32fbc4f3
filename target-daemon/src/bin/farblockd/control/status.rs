//! What `GET /v1/status` answers, and how `farblockd status` shows it.

use std::collections::BTreeMap;
use std::fmt;

use farblock_fabric::{Endpoint, Size};
use farblock_target::AnaState;
use farblock_target::export::{Access, NamespaceExport, SubsystemExport, WriteCache};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::log::printable;

#[derive(Clone, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub listeners: Vec<Listener>,
    pub subsystems: Vec<Subsystem>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Listener {
    pub address: String,
    /// The state of each group that has namespaces.
    pub ana: BTreeMap<u32, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Subsystem {
    pub nqn: String,
    pub serial: String,
    pub allow_any_host: bool,
    pub hosts: Vec<String>,
    pub namespaces: Vec<Namespace>,
    pub controllers: Vec<Controller>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Namespace {
    pub id: u32,
    /// The drive or file, or `memory`.
    pub path: String,
    pub uuid: Uuid,
    pub nguid: String,
    pub size_bytes: u64,
    pub block_size: u32,
    pub read_only: bool,
    pub write_cache: String,
    pub ana_group: u32,
    /// False while its drive is left to another target.
    pub active: bool,
    #[serde(flatten)]
    pub counters: Counters,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counters {
    pub reads: u64,
    pub writes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub media_errors: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Controller {
    pub id: u16,
    pub host_nqn: String,
    pub transport: String,
    pub peer: String,
    pub io_queues: usize,
}

impl Status {
    /// The status of a target that no host has used yet.
    pub fn new(exports: &[SubsystemExport], listeners: &[Endpoint]) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            listeners: listeners
                .iter()
                .map(|it| Listener { address: it.to_string(), ana: BTreeMap::new() })
                .collect(),
            subsystems: exports.iter().map(Subsystem::new).collect(),
        }
    }
}

impl Subsystem {
    fn new(export: &SubsystemExport) -> Self {
        let hosts = match &export.access {
            Access::AnyHost => Vec::new(),
            Access::Hosts(hosts) => hosts.iter().map(ToString::to_string).collect(),
        };
        let mut namespaces: Vec<_> = export.namespaces.iter().map(Namespace::new).collect();
        namespaces.sort_by_key(|namespace| namespace.id);
        Self {
            nqn: export.nqn.to_string(),
            serial: export.serial.clone(),
            allow_any_host: export.access == Access::AnyHost,
            hosts,
            namespaces,
            controllers: Vec::new(),
        }
    }
}

impl Namespace {
    fn new(export: &NamespaceExport) -> Self {
        let write_cache = match export.write_cache {
            WriteCache::Through => "through",
            WriteCache::Back => "back",
        };
        Self {
            id: export.id,
            path: export.label.clone(),
            uuid: export.uuid,
            nguid: Uuid::from_bytes(export.nguid).simple().to_string(),
            size_bytes: export.geometry.bytes(),
            block_size: export.geometry.block_bytes,
            read_only: export.read_only,
            write_cache: write_cache.to_owned(),
            ana_group: export.ana_group,
            active: export.storage.is_some(),
            counters: Counters::default(),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "farblockd {}", self.version)?;
        for listener in &self.listeners {
            write!(f, "listening on {}", listener.address)?;
            for (group, state) in
                listener.ana.iter().filter(|it| *it.1 != AnaState::Optimized.to_string())
            {
                write!(f, ", group {group} {state}")?;
            }
            writeln!(f)?;
        }
        self.subsystems.iter().try_for_each(|subsystem| write!(f, "\n{subsystem}"))
    }
}

impl fmt::Display for Subsystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} (serial {})", self.nqn, self.serial)?;
        if self.hosts.is_empty() {
            writeln!(f, "  allows {} host", if self.allow_any_host { "any" } else { "no" })?;
        }
        for host in &self.hosts {
            writeln!(f, "  allows {host}")?;
        }
        for namespace in &self.namespaces {
            let Counters { reads, writes, media_errors, .. } = namespace.counters;
            let read = Size(namespace.counters.bytes_read);
            let written = Size(namespace.counters.bytes_written);
            writeln!(f, "  {namespace}\n    uuid {}", namespace.uuid)?;
            write!(f, "    reads {reads} ({read}), writes {writes} ({written}), ")?;
            writeln!(f, "media errors {media_errors}")?;
        }
        if self.controllers.is_empty() {
            writeln!(f, "  no host is connected")?;
        }
        for Controller { id, host_nqn, transport, peer, io_queues } in &self.controllers {
            write!(f, "  controller {id}: {host_nqn} at {peer} over {transport}, ")?;
            writeln!(f, "I/O queues {io_queues}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, block_size, write_cache, .. } = self;
        let (path, size) = (printable(&self.path), Size(self.size_bytes));
        write!(f, "namespace {id}: {path}, {size} in {block_size}-byte blocks, ")?;
        if self.read_only {
            write!(f, "read-only")?
        } else {
            write!(f, "write-{write_cache}")?
        }
        if self.ana_group != 1 {
            write!(f, ", group {}", self.ana_group)?;
        }
        f.write_str(if self.active { "" } else { ", on standby" })
    }
}
