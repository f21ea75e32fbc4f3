//! How `farblockd status` shows the status.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use farblock_fabric::{Size, printable};
use farblock_target_core::AnaState;

use super::status::{
    Caps, Controller, Counters, Drive, Grant, Health, Namespace, Referral, Reservations, Role,
    Status, Subsystem,
};

/// By NVMe's numbers, from 1.
const RESERVATION_TYPES: [&str; 6] = [
    "write exclusive",
    "exclusive access",
    "write exclusive, registrants only",
    "exclusive access, registrants only",
    "write exclusive, all registrants",
    "exclusive access, all registrants",
];

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config =
            self.config.as_deref().map(|file| format!(", configured by {}", printable(file)));
        writeln!(f, "farblockd {}{}", self.version, config.unwrap_or_default())?;
        if let Some(error) = &self.reload_error {
            writeln!(f, "the last reload was REFUSED: {}", printable(error))?;
        }
        let all = self.subsystems.iter().flat_map(|it| &it.namespaces);
        if let offline @ 1.. = all.clone().filter(|it| it.offline.is_some()).count() {
            writeln!(f, "namespaces OFFLINE: {offline} of {}", all.count())?;
        }
        for listener in &self.listeners {
            write!(f, "listening on {}", listener.address)?;
            for (group, state) in
                listener.ana.iter().filter(|it| *it.1 != AnaState::Optimized.to_string())
            {
                write!(f, ", group {group} {state}")?;
            }
            writeln!(f)?;
        }
        for Referral { configured, addresses } in &self.referrals {
            let doubt = if addresses.is_empty() { ", whose name is NOT FOUND" } else { "" };
            writeln!(f, "referring to {configured}{doubt}")?;
        }
        if let Some(address) = self.metrics_address {
            writeln!(f, "metrics are at http://{address}/metrics")?;
        }
        self.drives.iter().try_for_each(|drive| write!(f, "{drive}"))?;
        self.subsystems.iter().try_for_each(|subsystem| write!(f, "\n{subsystem}"))
    }
}

impl fmt::Display for Drive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (model, serial) = (printable(&self.model), printable(&self.serial));
        writeln!(f, "drive {}: {model} (serial {serial})", self.name)?;
        if let Some(error) = &self.error {
            writeln!(f, "  its health cannot be read: {error}")?;
        }
        self.health.iter().try_for_each(|health| writeln!(f, "  {health}"))
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { spare_percent, used_percent, power_on_hours, media_errors, .. } = self;
        if !self.critical_warnings.is_empty() {
            write!(f, "CRITICAL WARNING: {}; ", self.critical_warnings.join(", "))?;
        }
        if let Some(celsius) = self.celsius {
            write!(f, "{celsius} °C, ")?;
        }
        write!(f, "spare {spare_percent}%, worn {used_percent}%, ")?;
        write!(f, "hours {power_on_hours}, media errors {media_errors}")
    }
}

impl fmt::Display for Subsystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = self.role.map(|role| format!(": {role}")).unwrap_or_default();
        writeln!(f, "{} (serial {}){role}", self.nqn, self.serial)?;
        if self.allow_any_host {
            writeln!(f, "  allows any host{}", at_most(self.each_host_limits))?;
        } else if self.hosts.is_empty() {
            writeln!(f, "  allows no host")?;
        }
        for host in &self.hosts {
            let caps = self.host_limits.get(host).unwrap_or(&self.each_host_limits);
            let grant = self.grants.get(host).cloned().unwrap_or_default();
            writeln!(f, "  allows {host}{grant}{}", at_most(*caps))?;
            if let Some(error) = &grant.key_error {
                writeln!(f, "    LOCKED OUT: {}", printable(error))?;
            }
        }
        self.withheld.iter().try_for_each(|it| writeln!(f, "  WITHHELD: {}", printable(it)))?;
        for namespace in &self.namespaces {
            writeln!(f, "  {namespace}")?;
            if let Some(uuid) = namespace.uuid {
                writeln!(f, "    uuid {uuid}\n    {}", namespace.counters)?;
            }
            if !namespace.drives.is_empty() {
                writeln!(f, "    on {}", namespace.drives.join(", "))?;
            }
            namespace.reservations.iter().try_for_each(|it| write!(f, "{it}"))?;
        }
        if self.controllers.is_empty() {
            writeln!(f, "  no host is connected")?;
        }
        self.controllers.iter().try_for_each(|controller| writeln!(f, "  {controller}"))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Active { "active" } else { "standby" })
    }
}

/// What follows a host's name.
impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.read_only || self.namespaces.is_some() {
            write!(f, " to {}", rights(self.namespaces.as_ref(), self.read_only))?;
        }
        f.write_str(match (&self.key_file, &self.controller_key_file) {
            (None, _) => "",
            (_, None) => ", with a key",
            _ => ", with a key and a controller key",
        })
    }
}

/// Such as `only read namespaces 1, 2`.
pub fn rights(namespaces: Option<&BTreeSet<u32>>, read_only: bool) -> String {
    let verb = if read_only { "only read" } else { "use" };
    match namespaces.map(|ids| Vec::from_iter(ids.iter().map(u32::to_string))).as_deref() {
        None => format!("{verb} every namespace"),
        Some([]) => "use no namespace".to_owned(),
        Some([id]) => format!("{verb} namespace {id}"),
        Some(ids) => format!("{verb} namespaces {}", ids.join(", ")),
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, block_size, write_cache, .. } = self;
        let (path, size) = (printable(&self.path), Size(self.size_bytes));
        if let Some(reason) = &self.offline {
            return write!(f, "namespace {id}: {path}, OFFLINE: {}", printable(reason));
        }
        write!(f, "namespace {id}: {path}, {size} in {block_size}-byte blocks, ")?;
        if self.read_only {
            write!(f, "read-only")?
        } else {
            write!(f, "write-{write_cache}")?
        }
        if self.ana_group != 1 {
            write!(f, ", group {}", self.ana_group)?;
        }
        write!(f, "{}{}", at_most(self.caps), if self.active { "" } else { ", on standby" })
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { reads, writes, media_errors, .. } = self;
        let (read, written) = (Size(self.bytes_read), Size(self.bytes_written));
        write!(
            f,
            "reads {reads} ({read}), writes {writes} ({written}), media errors {media_errors}"
        )
    }
}

impl fmt::Display for Reservations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind =
            self.kind.and_then(|kind| RESERVATION_TYPES.get(usize::from(kind).checked_sub(1)?));
        for it in &self.registrants {
            let host = it.host_nqn.clone().unwrap_or_else(|| format!("host ID {}", it.host_id));
            match kind.filter(|_| it.holder) {
                Some(kind) => writeln!(f, "    reserved by {host} with key {}: {kind}", it.key)?,
                None => writeln!(f, "    registered: {host} with key {}", it.key)?,
            }
        }
        Ok(())
    }
}

impl fmt::Display for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, host_nqn, transport, peer, io_queues, .. } = self;
        let proof = if self.authenticated { ", authenticated" } else { "" };
        write!(
            f,
            "controller {id}: {host_nqn} at {peer} over {transport}{proof}, I/O queues {io_queues}"
        )?;
        let mut cores = BTreeMap::<usize, usize>::new();
        self.queues
            .iter()
            .filter(|it| it.id != 0)
            .for_each(|it| *cores.entry(it.core).or_default() += 1);
        let cores =
            Vec::from_iter(cores.iter().map(|(core, count)| format!("{count} on core {core}")));
        if cores.is_empty() { Ok(()) } else { write!(f, " ({})", cores.join(", ")) }
    }
}

/// Empty if there are none.
impl fmt::Display for Caps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let iops = self.max_iops.map(|iops| format!("{iops} IOPS"));
        let bandwidth = self.max_bandwidth.map(|bytes| format!("{}/s", Size(bytes.get())));
        f.write_str(&Vec::from_iter(iops.into_iter().chain(bandwidth)).join(" and "))
    }
}

fn at_most(caps: Caps) -> String {
    if caps == Caps::default() { String::new() } else { format!(", at most {caps}") }
}
