//! The keys that say who may use a subsystem, and how.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use farblock_nvme::Nqn;
use farblock_target::export::{Access, HostLimits, Key, Limits, NamespaceExport, Terms};

use super::parse::limits;
use super::table::{Field, Result, Section, Table, Unique};
use super::{Grant, KeyFiles};

pub const HOST: Section = Section {
    name: "[[subsystem.host]]",
    keys: &[
        "nqn",
        "dhchap_key_file",
        "dhchap_controller_key_file",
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
            let nqn: Nqn = seen.admit(nqn, nqn.parse(str::parse)?)?;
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
    let read_only = host.optional("read_only", Field::boolean)?.unwrap_or_default();
    Ok(Grant { key_files, namespaces: host.optional("namespaces", ids)?, read_only })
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
