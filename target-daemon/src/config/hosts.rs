//! The keys that say who may use a subsystem, and how.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::str::FromStr;

use farblock_nvme::Nqn;
use farblock_target_core::export::{Access, HostLimits, Key, Limits, NamespaceExport, Terms};

use super::table::{Field, Result, Section, Table, Unique};
use super::{Grant, KeyFiles, Subsystem};
use crate::sys::quoted;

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

pub struct Hosts {
    pub access: Access,
    pub host_limits: HostLimits,
    pub grants: BTreeMap<Nqn, Grant>,
    pub terms: Terms,
}

impl Hosts {
    pub fn read(subsystem: &Table<'_>) -> Result<Self> {
        let (mut hosts, mut seen, mut grants) = (Vec::new(), Unique::default(), BTreeMap::new());
        let mut host_limits = HostLimits::default();
        host_limits.each = limits(subsystem, ["host_max_iops", "host_max_bandwidth"])?;
        for host in subsystem.tables("host", &HOST)? {
            let nqn = host.require("nqn")?;
            let nqn: Nqn = seen.insert(nqn, nqn.parse(str::parse)?)?;
            let (limits, grant) = (limits(&host, ["max_iops", "max_bandwidth"])?, grant(&host)?);
            host_limits.own.extend((limits != Limits::NONE).then(|| (nqn.clone(), limits)));
            grants.extend((grant != Grant::default()).then(|| (nqn.clone(), grant)));
            hosts.push(nqn);
        }
        let access = match subsystem.get("allow_any_host") {
            Some(any) if any.boolean()? && hosts.is_empty() => Access::AnyHost,
            Some(any) if any.boolean()? => {
                return Err(any.error(
                    "this lets in hosts that are not listed. Set it to false, or remove the \
                     [[subsystem.host]] tables",
                ));
            }
            _ => Access::Hosts(hosts),
        };
        let all = Terms::default();
        let terms = Terms {
            hashes: subsystem.optional("dhchap_hashes", names)?.unwrap_or(all.hashes),
            groups: subsystem.optional("dhchap_groups", names)?.unwrap_or(all.groups),
        };
        Ok(Self { access, host_limits, grants, terms })
    }
}

fn grant(host: &Table<'_>) -> Result<Grant> {
    let key_files =
        match (host.optional("dhchap_key_file", key_file)?, host.get("dhchap_controller_key_file"))
        {
            (Some(host), controller) => {
                Some(KeyFiles { host, controller: controller.map(key_file).transpose()? })
            }
            (None, Some(alone)) => {
                return Err(alone.error(
                    "a target proves itself only to a host that has. Add `dhchap_key_file`",
                ));
            }
            (None, None) => None,
        };
    let allow_no_key = match host.get("allow_no_key") {
        Some(field) if field.boolean()? && key_files.is_some() => {
            return Err(field.error("this host has a `dhchap_key_file`. Remove one of the two"));
        }
        field => field.map_or(Ok(false), Field::boolean)?,
    };
    Ok(Grant {
        key_files,
        allow_no_key,
        namespaces: host.optional("namespaces", ids)?,
        read_only: host.optional("read_only", Field::boolean)?.unwrap_or_default(),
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

fn ids(field: Field<'_>) -> Result<BTreeSet<u32>> {
    field.list()?.map(|id| Ok(id.number(1, NamespaceExport::MAX_ID.into())? as u32)).collect()
}

fn names<T: FromStr<Err: Display>>(field: Field<'_>) -> Result<Vec<T>> {
    let all = field.list()?.map(|name| name.parse(str::parse)).collect::<Result<Vec<_>>>()?;
    if all.is_empty() {
        return Err(field.error("name at least one, or remove the key to allow them all"));
    }
    Ok(all)
}

pub(super) fn limits(table: &Table<'_>, [iops, bandwidth]: [&'static str; 2]) -> Result<Limits> {
    let mut limits = Limits::NONE;
    limits.iops = table.optional(iops, |it| it.number(1, 1_000_000_000))?.and_then(NonZeroU64::new);
    limits.bytes_per_second =
        table.optional(bandwidth, bytes_per_second)?.and_then(NonZeroU64::new);
    Ok(limits)
}

fn bytes_per_second(field: Field<'_>) -> Result<u64> {
    match field.bytes()? {
        // Below this, one large command would keep the next waiting for longer than any host does.
        ..0x1_0000 => {
            Err(field.error("give 64K or more. This is bytes in a second, as in \"200M\""))
        }
        bytes => Ok(bytes),
    }
}
