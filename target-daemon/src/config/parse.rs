//! The keys of the configuration file, and the rules between them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use farblock_backend::drive::{BLOCK_BYTES, is_block_size};
use farblock_fabric::{Address, NetworkOptions, Transport};
use farblock_nvme::Nqn;
use farblock_target_core::export::{Key, NamespaceExport, SubsystemExport};
use toml::de::DeTable;
use uuid::Uuid;

use super::grants::{GRANT, limits, nsid, with_faults, with_hosts};
use super::hosts::{HOST, hosts};
use super::pools::{POOL, pools};
use super::table::{Document, Field, Result, Section, Table, Unique};
use super::{Config, Hosts, Listener, Locations, Namespace, Source, Subsystem};

const TOP: Section = Section {
    name: "the top of the file",
    keys: &[
        "state_dir",
        "control_socket",
        "cores",
        "buffer_memory",
        "max_connections",
        "max_host_connections",
        "metrics_address",
        "offline_timeout",
        "host_timeout",
        "drive_timeout",
        "user",
        "require_keys",
        "listener",
        "referral",
        "pool",
        "host",
        "subsystem",
    ],
};
const LISTENER: Section = Section {
    name: "[[listener]]",
    keys: &[
        "address",
        "discovery_only",
        "tls",
        "tos",
        "ack_timeout",
        "non_optimized",
        "inaccessible",
    ],
};
const REFERRAL: Section = Section { name: "[[referral]]", keys: &["address"] };
const SUBSYSTEM: Section = Section {
    name: "[[subsystem]]",
    keys: &[
        "nqn",
        "serial",
        "model",
        "allow_any_host",
        "listeners",
        "controller_ids",
        "promotable",
        "host_max_iops",
        "host_max_bandwidth",
        "dhchap_hashes",
        "dhchap_groups",
        "host",
        "namespace",
    ],
};
const NAMESPACE: Section = Section {
    name: "[[subsystem.namespace]]",
    keys: &[
        "id",
        "path",
        "memory",
        "size",
        "block_size",
        "uuid",
        "nguid",
        "read_only",
        "write_cache",
        "ana_group",
        "max_iops",
        "max_bandwidth",
        "max_depth",
        "reservations",
    ],
};
pub const SECTIONS: &[&Section] =
    &[&TOP, &LISTENER, &REFERRAL, &POOL, &SUBSYSTEM, &GRANT, &HOST, &NAMESPACE];

/// What no two subsystems or namespaces of a file may share.
#[derive(Default)]
struct Seen {
    nqns: Unique<Nqn>,
    paths: Unique<PathBuf>,
    uuids: Unique<Uuid>,
    nguids: Unique<Uuid>,
    /// The NSIDs of the subsystem that is being read.
    ids: Unique<u32>,
}

/// Reads the contents of `file`, whose path is absolute.
pub fn parse(bytes: &[u8], file: &Path) -> Result<Config> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let document = Document::new(file, bytes, SECTIONS);
    let not_utf8 = |offset| document.error(offset, "this is not UTF-8. Save the file as UTF-8");
    let text = str::from_utf8(bytes).map_err(|error| not_utf8(error.valid_up_to()))?;
    if let Some(offset) = text.find('\0') {
        return Err(not_utf8(offset));
    }
    let root = DeTable::parse(text).map_err(|error| {
        let offset = error.span().unwrap_or_default().start;
        // Escaped, so that a no-break space or a lone carriage return shows.
        let rest = text.get(offset..).and_then(|rest| rest.lines().next()).unwrap_or_default();
        let line = text.lines().nth(document.error(offset, "").line - 1).unwrap_or_default();
        let near: String = rest.chars().take(if Key::is_in(line) { 0 } else { 24 }).collect();
        let near = if near.is_empty() { near } else { format!(", at {near:?}") };
        document.error(offset, format!("this is not valid TOML: {}{near}", error.message()))
    })?;
    let top = document.table(&TOP, root.get_ref(), 0)?;
    let (mut seen, listeners) = (Seen::default(), listeners(&top)?);
    let (listens_by_default, listeners) = (listeners.is_empty(), super::or_loopback(listeners));
    let hosts = hosts(&top)?;
    Ok(Config {
        file: Some(file.to_owned()),
        locations: locations(&top)?,
        cores: top.optional("cores", cores)?.unwrap_or_default(),
        buffer_memory: top.optional("buffer_memory", Field::bytes)?,
        max_connections: top.optional("max_connections", connections)?,
        max_host_connections: top.optional("max_host_connections", connections)?,
        metrics_address: top.optional("metrics_address", socket_address)?,
        offline_timeout: top
            .optional("offline_timeout", |field| field.time(0..=u32::MAX.into()))?,
        host_timeout: top.optional("host_timeout", |field| field.time(1..=86_400))?,
        drive_timeout: top.optional("drive_timeout", |field| field.time(1..=86_400))?,
        user: top.optional("user", |field| field.text().map(str::to_owned))?,
        require_keys: top.flag("require_keys")?,
        referrals: referrals(&top)?,
        pools: pools(&top, &listeners)?,
        subsystems: (top.tables("subsystem", &SUBSYSTEM)?.iter())
            .map(|table| subsystem(table, &listeners, &hosts, &mut seen))
            .collect::<Result<_>>()
            .map(|subsystems| with_faults(subsystems, &hosts))?
            .into_iter()
            .collect(),
        hosts,
        listens_by_default,
        listeners,
    })
}

/// Reads only where the daemon keeps its files, whatever is wrong with the rest of `file`.
pub fn parse_locations(bytes: &[u8], file: &Path) -> Result<Locations> {
    let text = String::from_utf8_lossy(bytes);
    let (root, _mistakes) = DeTable::parse_recoverable(&text);
    let known = root.into_inner().into_iter().filter(|it| TOP.keys.contains(&&**it.0.get_ref()));
    locations(&Document::new(file, text.as_bytes(), SECTIONS).table(&TOP, &known.collect(), 0)?)
}

fn locations(top: &Table<'_>) -> Result<Locations> {
    let state_dir = top.optional("state_dir", Field::path)?;
    Ok(Locations { state_dir, control_socket: top.optional("control_socket", Field::path)? })
}

/// A host needs an admin queue and an I/O queue.
fn connections(field: Field<'_>) -> Result<usize> {
    field.number(2..=1 << 24)
}

fn socket_address(field: Field<'_>) -> Result<SocketAddr> {
    let hint = "give an IP address and a port, as in \"127.0.0.1:9442\" or \"[::]:9442\"";
    field.text()?.parse().map_err(|_| field.error(hint))
}

fn cores(field: Field<'_>) -> Result<Vec<usize>> {
    let (mut seen, last) = (Unique::new(), farblock_fabric::cores::LIMIT - 1);
    let cores = field.list()?.map(|core| core.unique(&mut seen, core.number(0..=last)?));
    let cores = cores.collect::<Result<Vec<_>>>()?;
    if cores.is_empty() {
        return Err(field.error("name at least one core, or remove the key to use them all"));
    }
    Ok(cores)
}

fn listeners(top: &Table<'_>) -> Result<Vec<Listener>> {
    let mut seen = Unique::new();
    let listener = |table: &Table<'_>| {
        let field = table.require("address")?;
        let address = field.parse(Address::of_target)?;
        // Port 0 asks for a free port, so each such listener gets its own.
        let address =
            if address.port() == 0 { address } else { field.unique(&mut seen, address)? };
        let (mut states, mut groups) = (BTreeMap::new(), Unique::new());
        for (key, state) in super::ANA_KEYS {
            for group in table.get(key).map(Field::list).transpose()?.into_iter().flatten() {
                states.insert(group.unique(&mut groups, ana_group(group)?)?, state);
            }
        }
        let network = NetworkOptions {
            tos: table.optional("tos", |field| field.number(0..=u8::MAX))?,
            ack_timeout: table.optional("ack_timeout", |field| field.parse(str::parse))?,
        };
        let tls = table.flag("tls")?;
        if tls && address.transport() == Transport::Rdma {
            return Err(table.require("tls")?.error("RDMA has no TLS. Use a tcp:// address"));
        }
        Ok(Listener {
            tls,
            address,
            ana: states,
            network,
            is_discovery_only: table.flag("discovery_only")?,
        })
    };
    top.tables("listener", &LISTENER)?.iter().map(listener).collect()
}

fn referrals(top: &Table<'_>) -> Result<Vec<Address>> {
    let mut seen = Unique::new();
    let referral = |table: &Table<'_>| {
        let field = table.require("address")?;
        field.unique(&mut seen, field.parse(super::referral)?)
    };
    top.tables("referral", &REFERRAL)?.iter().map(referral).collect()
}

fn ana_group(field: Field<'_>) -> Result<u32> {
    field.number(1..=NamespaceExport::MAX_ANA_GROUP)
}

fn controller_ids(field: Field<'_>) -> Result<RangeInclusive<u16>> {
    let ids = field.list()?.map(|id| id.number(SubsystemExport::CONTROLLER_IDS));
    match ids.collect::<Result<Vec<_>>>()?[..] {
        [first, last] if first <= last => Ok(first..=last),
        _ => Err(field.error("give the first ID and the last, as in [1, 1000]")),
    }
}

/// The listeners that a subsystem is limited to.
fn serving(field: Field<'_>, listeners: &[Listener]) -> Result<Vec<Address>> {
    let one = |field: Field<'_>| {
        let address = field.parse(Address::of_target)?;
        match listeners.iter().any(|it| it.address == address && !it.is_discovery_only) {
            true => Ok(address),
            false => Err(field.error(format!(
                "no [[listener]] serves subsystems at {address}. Give an address as its listener \
                 has it"
            ))),
        }
    };
    Some(field.list()?.map(one).collect::<Result<Vec<_>>>()?)
        .filter(|all| !all.is_empty())
        .ok_or_else(|| field.error("name at least one listener, or remove the key to use them all"))
}

fn subsystem(
    table: &Table<'_>,
    listeners: &[Listener],
    hosts: &Hosts,
    seen: &mut Seen,
) -> Result<Subsystem> {
    let field = table.require("nqn")?;
    let nqn = field.unique(&mut seen.nqns, field.parse(super::subsystem_nqn)?)?;
    let mut subsystem = with_hosts(nqn, table, hosts)?;
    subsystem.serial = table.optional("serial", |field| field.parse(super::serial))?;
    subsystem.listeners = table.optional("listeners", |field| serving(field, listeners))?;
    if listeners.iter().all(|it| it.is_discovery_only) {
        return Err(table.error("has no listener, since all are for discovery only. Add another"));
    }
    subsystem.model = table.optional("model", |field| field.parse(super::model))?;
    subsystem.controller_ids = table.optional("controller_ids", controller_ids)?;
    subsystem.is_promotable = table.flag("promotable")?;
    seen.ids.clear();
    let tables = table.tables("namespace", &NAMESPACE)?;
    subsystem.namespaces =
        tables.iter().map(|own| namespace(own, table, seen)).collect::<Result<_>>()?;
    Ok(subsystem)
}

fn namespace(table: &Table<'_>, subsystem: &Table<'_>, seen: &mut Seen) -> Result<Namespace> {
    let id = table.require("id")?;
    let block_bytes = table.optional("block_size", block_size)?;
    let write_cache = table.optional("write_cache", |field| field.parse(super::write_cache))?;
    let max_depth = table.optional("max_depth", |field| field.number(1..=u16::MAX))?;
    let max_depth = max_depth.and_then(NonZeroU16::new);
    let is_promotable = subsystem.flag("promotable")?;
    if is_promotable && table.get("reservations").is_none() {
        return Err(table.error(
            "is in a promotable subsystem, so its reservations must move with it. Add \
             `reservations`, naming a second volume",
        ));
    }
    Ok(Namespace {
        id: id.unique(&mut seen.ids, nsid(id)?)?,
        source: source(table, block_bytes.unwrap_or(*BLOCK_BYTES.start()), seen)?,
        block_bytes,
        uuid: table.optional("uuid", |field| field.unique(&mut seen.uuids, identifier(field)?))?,
        nguid: table.optional("nguid", |field| match field.text()? {
            "none" => Ok(Uuid::nil()),
            _ => field.unique(&mut seen.nguids, identifier(field)?),
        })?,
        read_only: table.flag("read_only")?,
        write_cache: write_cache.unwrap_or_default(),
        ana_group: table.optional("ana_group", ana_group)?.unwrap_or(1),
        limits: limits(table, ["max_iops", "max_bandwidth"])?,
        max_depth: max_depth.unwrap_or(NamespaceExport::DEFAULT_MAX_DEPTH),
        shared_reservations: table.optional("reservations", |field| {
            check_shared(field, table, subsystem)?;
            field.unique(&mut seen.paths, field.path()?)
        })?,
        is_promotable,
        origin: Some(table.origin()),
    })
}

/// Both targets must describe a shared namespace alike, and the standby cannot open the drive, so
/// everything must be configured.
fn check_shared(field: Field<'_>, namespace: &Table<'_>, subsystem: &Table<'_>) -> Result<()> {
    let own = ["path", "uuid", "size", "block_size"].map(|key| (namespace, key));
    let needed = own.into_iter().chain(["serial", "controller_ids"].map(|key| (subsystem, key)));
    let missing =
        Vec::from_iter(needed.filter(|(table, key)| table.get(key).is_none()).map(|it| it.1));
    if missing.is_empty() {
        return Ok(());
    }
    Err(field.error(format!(
        "this lets another target take the namespace over, so both must be told more. Add `{}`",
        missing.join("`, `")
    )))
}

fn source(table: &Table<'_>, block_bytes: u32, seen: &mut Seen) -> Result<Source> {
    let whole_blocks = |field: Field<'_>| {
        super::whole_blocks(field.bytes()?, block_bytes).map_err(|error| field.error(error))
    };
    match (table.get("path"), table.get("memory"), table.get("size")) {
        (Some(path), None, size) => Ok(Source::Path {
            path: path.unique(&mut seen.paths, path.path()?)?,
            create_bytes: size.map(whole_blocks).transpose()?,
        }),
        (None, Some(memory), None) => Ok(Source::Memory { bytes: whole_blocks(memory)? }),
        (None, Some(_), Some(size)) => Err(size.error("`memory` gives the size. Remove this key")),
        (Some(_), Some(memory), _) => Err(memory.error("give `path` or `memory`, not both")),
        (None, None, _) => Err(table.error("has neither `path` nor `memory`. Add one")),
    }
}

fn block_size(field: Field<'_>) -> Result<u32> {
    let (min, max) = BLOCK_BYTES.into_inner();
    u32::try_from(field.bytes()?).ok().filter(|&bytes| is_block_size(bytes)).ok_or_else(|| {
        field.error(format!("give a power of two from {min} to {max}, usually 512 or 4096"))
    })
}

fn identifier(field: Field<'_>) -> Result<Uuid> {
    match field.text()?.parse::<Uuid>() {
        Ok(id) if id.is_nil() => Err(field.error("hosts take zero to mean none. Give another")),
        Ok(id) => Ok(id),
        Err(_) => Err(field.error("give 32 hexadecimal digits, bare or as uuidgen prints them")),
    }
}
