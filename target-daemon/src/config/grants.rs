//! The keys that say who may use a subsystem, and how.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroU64;
use std::str::FromStr;

use farblock_nvme::Nqn;
use farblock_target_api::volume::check_word;
use farblock_target_core::export::{Access, HostLimits, Limits, NamespaceExport, Terms};

use super::key_files::key_files;
use super::table::{Field, Result, Section, Table, Unique};
use super::{Grant, Grantee, Hosts, KeyFiles, Subsystem};
use crate::sys::quoted;

pub const MAX_IOPS: u64 = 1_000_000_000;

/// Below this, one large command would keep the next waiting for longer than any host does.
pub const MIN_BANDWIDTH: u64 = 65_536;

pub const GRANT: Section = Section {
    name: "[[subsystem.host]]",
    keys: &[
        "nqn",
        "name",
        "group",
        "dhchap_key_file",
        "dhchap_controller_key_file",
        "tls_key_file",
        "allow_no_key",
        "namespaces",
        "read_only",
        "max_iops",
        "max_bandwidth",
    ],
};

/// The subsystem `nqn`, with only the keys of `table` that are about its hosts. Each group is
/// replaced by its hosts.
pub fn with_hosts(nqn: Nqn, table: &Table<'_>, defined: &Hosts) -> Result<Subsystem> {
    let (mut grantees, mut seen) = (Vec::new(), Unique::new());
    let (mut admitted, mut groups) = (Vec::new(), BTreeMap::new());
    for own in table.tables("host", &GRANT)? {
        let grantee = grantee(&own, defined, &mut seen)?;
        let rights = (grant(&own)?, limits(&own, ["max_iops", "max_bandwidth"])?);
        match &grantee {
            Grantee::Nqn(host) | Grantee::Name(host) => admitted.push((host.clone(), rights)),
            Grantee::Group(group) => _ = groups.insert(group.clone(), rights),
        }
        grantees.push(grantee);
    }
    for host in defined.iter().filter(|_| !groups.is_empty()) {
        if !seen.contains_key(&Grantee::Nqn(host.nqn.clone()))
            && let Some(rights) = host.groups.iter().find_map(|group| groups.get(group))
        {
            admitted.push((host.nqn.clone(), rights.clone()));
        }
    }
    let (mut hosts, mut grants) = (Vec::new(), BTreeMap::new());
    let each = limits(table, ["host_max_iops", "host_max_bandwidth"])?;
    let mut host_limits = HostLimits { each, own: BTreeMap::new() };
    for (host, (grant, limits)) in admitted {
        host_limits.own.extend((limits != Limits::NONE).then(|| (host.clone(), limits)));
        grants.extend((grant != Grant::default()).then(|| (host.clone(), grant)));
        hosts.push(host);
    }
    let allows_any = table.flag("allow_any_host")?;
    if allows_any && !grantees.is_empty() {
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
    Ok(Subsystem { host_limits, grantees, grants, terms, ..Subsystem::new(Some(nqn), access) })
}

/// Whom a table lets in. `seen` has each host by its NQN, however its table names it.
fn grantee(table: &Table<'_>, defined: &Hosts, seen: &mut Unique<Grantee>) -> Result<Grantee> {
    match (table.get("nqn"), table.get("name"), table.get("group")) {
        (Some(field), None, None) => {
            if defined.named(field.text()?).is_some() {
                return Err(field.error("this is a host's short name. Give it as `name`"));
            }
            field.unique(seen, Grantee::Nqn(field.parse(str::parse)?))
        }
        (None, Some(field), None) => {
            let unknown =
                || field.error("no [[host]] has this name. Add one, or remove this table");
            let host = defined.named(field.text()?).ok_or_else(unknown)?;
            field.unique(seen, Grantee::Nqn(host.clone()))?;
            Ok(Grantee::Name(host.clone()))
        }
        (None, None, Some(field)) => {
            let mut settings = KeyFiles::SETTINGS.into_iter().chain(["allow_no_key"]);
            if let Some(setting) = settings.find_map(|setting| table.get(setting)) {
                return Err(setting.error("a group has no keys. Put each host's in its [[host]]"));
            }
            field.unique(seen, Grantee::Group(field.parse(check_word)?))
        }
        (None, None, None) => Err(table.error("has no `nqn`, `name` or `group`. Add one")),
        _ => Err(table.error("has more than one of `nqn`, `name` and `group`. Keep one")),
    }
}

fn grant(host: &Table<'_>) -> Result<Grant> {
    let (key_files, allow_no_key) = (key_files(host)?, host.flag("allow_no_key")?);
    if allow_no_key && let Some((setting, _)) = key_files.iter().next() {
        let field = host.require("allow_no_key")?;
        return Err(field.error(format!("this host has a `{setting}`. Remove one of the two")));
    }
    Ok(Grant {
        key_files,
        allow_no_key,
        namespaces: host.optional("namespaces", |field| field.list()?.map(nsid).collect())?,
        read_only: host.flag("read_only")?,
        fault: None,
    })
}

/// Sets `fault` for each host whose NQN is a wildcard or a list, and for each that has a key in one
/// subsystem and lacks one in another. A key in its definition counts for all.
pub fn with_faults(mut subsystems: Vec<Subsystem>, defined: &Hosts) -> Vec<Subsystem> {
    let mut keyed = BTreeMap::new();
    for subsystem in &subsystems {
        for (host, _) in subsystem.grants.iter().filter(|it| !it.1.key_files.is_empty()) {
            keyed.extend(subsystem.nqn.clone().map(|nqn| (host.clone(), nqn)));
        }
    }
    keyed.retain(|host, _| !defined.has_keys(host));
    for Subsystem { nqn, access, grants, .. } in &mut subsystems {
        let (Some(nqn), Access::Hosts(hosts)) = (nqn, access) else { continue };
        for host in hosts {
            let other =
                keyed.get(host).filter(|_| !grants.get(host).is_some_and(Grant::decides_keys));
            let fault = match (super::host_nqn(host.as_str()), other) {
                (Err(fault), _) => fault,
                (_, Some(other)) => format!(
                    "it has a key in {other}, but whoever gives its name would get into {nqn} with \
                     none. Give it a `dhchap_key_file` or `tls_key_file` there too, or in a \
                     [[host]]. If it is to need none there, set allow_no_key = true, or run \
                     `farblockd host add {} {} --dhchap-key-file none`",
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
