//! The keys that say who may use a subsystem, and how.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::str::FromStr;

use farblock_nvme::Nqn;
use farblock_target_core::export::{Access, HostLimits, Key, Limits, NamespaceExport, Terms};

use super::table::{Field, Result, Section, Table, Unique};
use super::{Grant, KeyFiles, Subsystem};
use crate::sys::quoted;

pub const MAX_IOPS: u64 = 1_000_000_000;

/// Below this, one large command would keep the next waiting for longer than any host does.
pub const MIN_BANDWIDTH: u64 = 65_536;

pub const HOST: Section = Section {
    name: "[[subsystem.host]]",
    keys: &[
        "nqn",
        "dhchap_key_file",
        "dhchap_controller_key_file",
        "allow_no_key",
        "namespaces",
        "read_only",
        "max_iops",
        "max_bandwidth",
    ],
};

/// The subsystem `nqn`, with only the keys of `table` that are about its hosts.
pub fn with_hosts(nqn: Nqn, table: &Table<'_>) -> Result<Subsystem> {
    let (mut hosts, mut seen, mut grants) = (Vec::new(), Unique::new(), BTreeMap::new());
    let each = limits(table, ["host_max_iops", "host_max_bandwidth"])?;
    let mut host_limits = HostLimits { each, own: BTreeMap::new() };
    for host in table.tables("host", &HOST)? {
        let field = host.require("nqn")?;
        let name: Nqn = field.unique(&mut seen, field.parse(str::parse)?)?;
        let (limits, grant) = (limits(&host, ["max_iops", "max_bandwidth"])?, grant(&host)?);
        host_limits.own.extend((limits != Limits::NONE).then(|| (name.clone(), limits)));
        grants.extend((grant != Grant::default()).then(|| (name.clone(), grant)));
        hosts.push(name);
    }
    let allows_any = table.flag("allow_any_host")?;
    if allows_any && !hosts.is_empty() {
        return Err(table.require("allow_any_host")?.error(
            "this lets in hosts that are not listed, so the subsystem can have no list. Set it to \
             false, or list no host",
        ));
    }
    let access = if allows_any { Access::AnyHost } else { Access::Hosts(hosts) };
    let all = Terms::default();
    let terms = Terms {
        hashes: table.optional("dhchap_hashes", names)?.unwrap_or(all.hashes),
        groups: table.optional("dhchap_groups", names)?.unwrap_or(all.groups),
    };
    Ok(Subsystem { host_limits, grants, terms, ..Subsystem::new(Some(nqn), access) })
}

fn grant(host: &Table<'_>) -> Result<Grant> {
    let own = host.optional("dhchap_key_file", key_file)?;
    let controller = host.optional("dhchap_controller_key_file", |field| {
        let alone = "a target proves itself only to a host that has. Add `dhchap_key_file`";
        if own.is_some() { key_file(field) } else { Err(field.error(alone)) }
    })?;
    let allow_no_key = host.flag("allow_no_key")?;
    if allow_no_key && own.is_some() {
        let field = host.require("allow_no_key")?;
        return Err(field.error("this host has a `dhchap_key_file`. Remove one of the two"));
    }
    Ok(Grant {
        key_files: own.map(|host| KeyFiles { host, controller }),
        allow_no_key,
        namespaces: host.optional("namespaces", |field| field.list()?.map(nsid).collect())?,
        read_only: host.flag("read_only")?,
        fault: None,
    })
}

/// Sets `fault` for each host whose NQN is a wildcard or a list, and for each that has a key in one
/// subsystem and lacks one in another.
pub fn with_faults(mut subsystems: Vec<Subsystem>) -> Vec<Subsystem> {
    let mut keyed = BTreeMap::new();
    for subsystem in &subsystems {
        for (host, _) in subsystem.grants.iter().filter(|it| it.1.key_files.is_some()) {
            keyed.extend(subsystem.nqn.clone().map(|nqn| (host.clone(), nqn)));
        }
    }
    for Subsystem { nqn, access, grants, .. } in &mut subsystems {
        let (Some(nqn), Access::Hosts(hosts)) = (nqn, access) else { continue };
        for host in hosts {
            let is_explicit = |it: &Grant| it.key_files.is_some() || it.allow_no_key;
            let other = keyed.get(host).filter(|_| !grants.get(host).is_some_and(is_explicit));
            let fault = match (super::host_nqn(host.as_str()), other) {
                (Err(fault), _) => fault,
                (_, Some(other)) => format!(
                    "it has a key in {other}, but whoever gives its name would get into {nqn} with \
                     none. Give it a `dhchap_key_file` there too. If it is to need none there, set \
                     allow_no_key = true, or run `farblockd host add {} {} --dhchap-key-file none`",
                    quoted(nqn.as_str()),
                    quoted(host.as_str())
                ),
                (Ok(_), None) => continue,
            };
            grants.entry(host.clone()).or_default().fault = Some(fault);
        }
    }
    subsystems
}

fn key_file(field: Field<'_>) -> Result<PathBuf> {
    if Key::is_in(field.text()?) {
        return Err(field.error("give the name of a file that has the key, not the key itself"));
    }
    field.path()
}

pub fn nsid(field: Field<'_>) -> Result<u32> {
    field.number(1..=NamespaceExport::MAX_ID)
}

fn names<T: FromStr<Err: Display>>(field: Field<'_>) -> Result<Vec<T>> {
    let all = field.list()?.map(|name| name.parse(str::parse)).collect::<Result<Vec<_>>>()?;
    if all.is_empty() {
        return Err(field.error("name at least one, or remove the key to allow them all"));
    }
    Ok(all)
}

pub fn limits(table: &Table<'_>, [iops, bandwidth]: [&'static str; 2]) -> Result<Limits> {
    let iops = table.optional(iops, |field| field.number(1..=MAX_IOPS))?;
    let bytes = table.optional(bandwidth, |field| match field.bytes()? {
        ..MIN_BANDWIDTH => {
            Err(field.error("give 64K or more. This is bytes in a second, as in \"200M\""))
        }
        bytes => Ok(bytes),
    })?;
    let cap = |value: Option<u64>| value.and_then(NonZeroU64::new);
    Ok(Limits { iops: cap(iops), bytes_per_second: cap(bytes) })
}
