//! The status as text, for `farblockd status` and the log.

pub mod hosts;
pub mod volumes;

use std::collections::{BTreeMap, BTreeSet};

use farblock_fabric::{Size, printable};
use farblock_target_api::status::{
    Caps, Controller, Counters, Drive, Health, Incidents, KeyAge, Listener, Namespace, Referral,
    Reservations, Status, Subsystem,
};
use farblock_target_core::AnaState;
use farblock_target_core::export::{Limits, NamespaceExport};

use self::hosts::Definitions;

/// The names of the RTYPE values, from 1.
const RESERVATION_TYPES: [&str; 6] = [
    "write exclusive",
    "exclusive access",
    "write exclusive, registrants only",
    "exclusive access, registrants only",
    "write exclusive, all registrants",
    "exclusive access, all registrants",
];

/// With more subsystems than this, each gets one line. With more volumes, only those in trouble do.
const MAX_IN_FULL: usize = 20;

/// `in_full` describes every subsystem and volume at length, however many there are.
pub fn status(status: &Status, in_full: bool) -> String {
    let config = status.config.as_ref().map(|file| format!(", configured by {file}"));
    let mut lines = vec![format!("farblockd {}{}", status.version, config.unwrap_or_default())];
    if let Some(error) = &status.reload_error {
        lines.push(format!("the last reload was REFUSED: {error}"));
    }
    let namespaces = status.subsystems.iter().flat_map(|it| &it.namespaces);
    if let offline @ 1.. = namespaces.clone().filter(|it| it.offline.is_some()).count() {
        lines.push(format!("namespaces OFFLINE: {offline} of {}", namespaces.count()));
    }
    let definitions = Definitions::of(status);
    hosts::summary(status, &definitions, &mut lines);
    lines.extend(status.listeners.iter().map(listener));
    for Referral { configured, addresses } in &status.referrals {
        let fault = if addresses.is_empty() { ", whose name is NOT FOUND" } else { "" };
        lines.push(format!("referring to {configured}{fault}"));
    }
    lines.extend(status.metrics_address.map(|it| format!("metrics are at http://{it}/metrics")));
    if status.incidents != Incidents::default() {
        let Incidents { refusals, failed_authentications, expired_keep_alives, empty_discoveries } =
            status.incidents;
        lines.push(format!(
            "refusals {refusals}, failed authentications {failed_authentications}, expired \
             keep-alives {expired_keep_alives}, discoveries with nothing to offer {empty_discoveries}"
        ));
    }
    for Drive { name, model, serial, error, health } in &status.drives {
        lines.push(format!("drive {name}: {model} (serial {serial})"));
        lines.extend(error.iter().map(|error| format!("  its health cannot be read: {error}")));
        lines.extend(health.iter().map(|it| format!("  {}", self::health(it))));
    }
    status.pools.iter().for_each(|pool| volumes::pool(pool, &mut lines));
    let (volumes, own): (Vec<_>, Vec<_>) =
        status.subsystems.iter().partition(|it| it.volume.is_some());
    let is_long = |it: &&Subsystem| {
        in_full || is_troubled(it) || it.volume.is_none() && own.len() <= MAX_IN_FULL
    };
    let (long, mut short): (Vec<_>, Vec<_>) = status.subsystems.iter().partition(is_long);
    for it in long {
        lines.push(String::new());
        subsystem(it, &definitions, &mut lines);
    }
    let is_abridged = !short.is_empty();
    short.retain(|it| it.volume.is_none() || volumes.len() <= MAX_IN_FULL);
    if !short.is_empty() {
        lines.push(String::new());
        lines.extend(table(
            ["NAME", "NAMESPACES", "SIZE", "USED", "CONNECTED"],
            short.into_iter().map(|it| summary(it, &definitions)),
        ));
    }
    if is_abridged {
        lines.extend([
            String::new(),
            "For more, run `farblockd status --all` or `farblockd volume list`.".to_owned(),
        ]);
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn is_troubled(it: &Subsystem) -> bool {
    it.namespaces.iter().any(|it| it.offline.is_some())
        || it.grants.values().any(|it| it.key_error.is_some())
        || !it.withheld.is_empty()
}

fn summary(it: &Subsystem, definitions: &Definitions<'_>) -> [String; 5] {
    let name = it.volume.as_ref().map_or(it.nqn.clone(), ToString::to_string);
    let size = it.namespaces.iter().fold(0, |sum: u64, it| sum.saturating_add(it.size_bytes));
    let hosts = Vec::from_iter(it.connected_hosts.iter().map(|it| definitions.name(&it.nqn)));
    [
        name + &it.role.map(|role| format!(" ({role})")).unwrap_or_default(),
        it.namespaces.len().to_string(),
        Size(size).to_string(),
        optional_size(it.namespaces.first().and_then(|it| it.used_bytes)),
        few_hosts(&hosts),
    ]
}

fn optional_size(bytes: Option<u64>) -> String {
    bytes.map_or("-".to_owned(), |bytes| Size(bytes).to_string())
}

fn few_hosts(hosts: &[&str]) -> String {
    match hosts {
        [] => "-".to_owned(),
        [only] => only.to_string(),
        _ => format!("{} hosts", hosts.len()),
    }
}

fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    farblock_fabric::columns([header.map(str::to_owned)].into_iter().chain(rows))
}

fn listener(listener: &Listener) -> String {
    let address = &listener.address;
    if let Some(reason) = &listener.offline {
        return format!("listener {address} is OFFLINE: {reason}");
    }
    let mut parts = vec![format!("listening on {address}")];
    parts.extend(listener.discovery_only.then(|| "for discovery only".to_owned()));
    parts.extend(listener.tls.then(|| "with TLS".to_owned()));
    parts.extend(listener.tos.map(|tos| format!("tos {tos}")));
    parts.extend(listener.ack_timeout.iter().map(|time| format!("ack_timeout {time}")));
    let groups = listener.ana.iter().filter(|it| *it.1 != AnaState::Optimized.to_string());
    parts.extend(groups.map(|(group, state)| format!("group {group} {state}")));
    parts.join(", ")
}

fn health(health: &Health) -> String {
    let Health { spare_percent, used_percent, power_on_hours, media_errors, .. } = health;
    let warnings = match health.critical_warnings.join(", ") {
        names if names.is_empty() => names,
        names => format!("CRITICAL WARNING: {names}; "),
    };
    let temperature = health.celsius.map(|it| format!("{it} °C, ")).unwrap_or_default();
    format!(
        "{warnings}{temperature}spare {spare_percent}%, worn {used_percent}%, hours \
         {power_on_hours}, media errors {media_errors}"
    )
}

fn subsystem(subsystem: &Subsystem, definitions: &Definitions<'_>, lines: &mut Vec<String>) {
    let role = subsystem.role.map(|role| format!(": {role}")).unwrap_or_default();
    lines.push(format!("{} (serial {}){role}", subsystem.nqn, subsystem.serial));
    lines.extend(subsystem.listeners.iter().map(|all| format!("  only at {}", all.join(", "))));
    if subsystem.allow_any_host {
        lines.push(format!("  allows any host{}", at_most(subsystem.each_host_limits)));
    } else if subsystem.hosts.is_empty() {
        lines.push("  allows no host".to_owned());
    }
    lines.extend(subsystem.groups.iter().map(|group| format!("  allows group {group}")));
    for host in &subsystem.hosts {
        let caps = subsystem.host_limits.get(host).unwrap_or(&subsystem.each_host_limits);
        let own = subsystem.grants.get(host).cloned().unwrap_or_default();
        let (name, grant) = (definitions.name(host), definitions.grant(host, &own));
        lines.push(format!("  allows {name}{grant}{}", at_most(*caps)));
        lines.extend(own.key_error.map(|error| format!("    LOCKED OUT: {error}")));
    }
    lines.extend(subsystem.withheld.iter().map(|reason| format!("  WITHHELD: {reason}")));
    for it in &subsystem.namespaces {
        lines.push(format!("  {}", namespace(it)));
        if let Some(uuid) = it.uuid {
            lines.extend([format!("    uuid {uuid}"), format!("    {}", counters(&it.counters))]);
        }
        if !it.drives.is_empty() {
            lines.push(format!("    on {}", it.drives.join(", ")));
        }
        lines.extend(it.reservations.iter().flat_map(|it| registrants(it, definitions)));
    }
    if subsystem.controllers.is_empty() {
        lines.push("  no host is connected".to_owned());
    }
    lines.extend(
        subsystem.controllers.iter().map(|it| format!("  {}", controller(it, definitions))),
    );
}

/// What a host may do, such as `only read namespaces 1, 2`.
pub(crate) fn rights(namespaces: Option<&BTreeSet<u32>>, read_only: bool) -> String {
    let verb = if read_only { "only read" } else { "use" };
    match namespaces.map(|ids| Vec::from_iter(ids.iter().map(ToString::to_string))).as_deref() {
        None => format!("{verb} every namespace"),
        Some([]) => "use no namespace".to_owned(),
        Some([id]) => format!("{verb} namespace {id}"),
        Some(ids) => format!("{verb} namespaces {}", ids.join(", ")),
    }
}

pub(crate) fn namespace(namespace: &Namespace) -> String {
    let Namespace { id, path, block_size, write_cache, .. } = namespace;
    if let Some(reason) = &namespace.offline {
        return format!("namespace {id}: {path}, OFFLINE: {reason}");
    }
    let size = Size(namespace.size_bytes).exact();
    let mode =
        if namespace.read_only { "read-only".into() } else { format!("write-{write_cache}") };
    let mut text = format!("namespace {id}: {path}, {size} in {block_size}-byte blocks, {mode}");
    text.extend(namespace.used_bytes.map(|bytes| format!(", {} used", Size(bytes))));
    if namespace.ana_group != 1 {
        text += &format!(", group {}", namespace.ana_group);
    }
    text += &at_most(namespace.caps);
    if ![0, NamespaceExport::DEFAULT_MAX_DEPTH.get()].contains(&namespace.max_depth) {
        text += &format!(", max_depth {}", namespace.max_depth);
    }
    match namespace.gateway {
        _ if namespace.active => text,
        Some(number) => format!("{text}, at gateway {number}"),
        None => text + ", on standby",
    }
}

fn counters(counters: &Counters) -> String {
    let Counters { reads, writes, media_errors, .. } = counters;
    let (read, written) = (Size(counters.bytes_read), Size(counters.bytes_written));
    format!("reads {reads} ({read}), writes {writes} ({written}), media errors {media_errors}")
}

fn registrants(
    reservations: &Reservations,
    definitions: &Definitions<'_>,
) -> impl Iterator<Item = String> {
    let rtype = reservations.kind.and_then(|rtype| usize::from(rtype).checked_sub(1));
    let rtype = rtype.and_then(|index| RESERVATION_TYPES.get(index));
    reservations.registrants.iter().map(move |it| {
        let name = it.host_nqn.as_deref().map(|nqn| definitions.name(nqn).to_owned());
        let host = name.unwrap_or_else(|| format!("host ID {}", it.host_id));
        match rtype.filter(|_| it.holder) {
            Some(rtype) => format!("    reserved by {host} with key {}: {rtype}", it.key),
            None => format!("    registered: {host} with key {}", it.key),
        }
    })
}

fn controller(controller: &Controller, definitions: &Definitions<'_>) -> String {
    let Controller { id, host_nqn, transport, peer, io_queues, .. } = controller;
    let name = definitions.name(host_nqn);
    let mut proof = String::from(if controller.encrypted { ", encrypted" } else { "" });
    proof.extend(controller.authenticated.then_some(", authenticated"));
    proof += match controller.key {
        Some(KeyAge::Old) => ", with its OLD key",
        Some(KeyAge::Removed) => ", with a REMOVED key",
        Some(KeyAge::Current) | None => "",
    };
    let text = format!(
        "controller {id}: {name} at {peer} over {transport}{proof}, I/O queues {io_queues}"
    );
    let mut cores = BTreeMap::<usize, usize>::new();
    for queue in controller.queues.iter().filter(|queue| queue.id != 0) {
        *cores.entry(queue.core).or_default() += 1;
    }
    let cores = Vec::from_iter(cores.iter().map(|(core, count)| format!("{count} on core {core}")));
    if cores.is_empty() { text } else { format!("{text} ({})", cores.join(", ")) }
}

/// Such as `100 IOPS and 2 MiB/s`, or `None` if there is no cap.
pub(crate) fn caps(caps: Caps) -> Option<String> {
    let iops = caps.max_iops.map(|iops| format!("{iops} IOPS"));
    let bandwidth = caps.max_bandwidth.map(|bytes| format!("{}/s", Size(bytes.get())));
    iops.into_iter().chain(bandwidth).reduce(|iops, bandwidth| format!("{iops} and {bandwidth}"))
}

/// The sentence for a change of something's caps.
pub(crate) fn limit(name: &str, limits: Limits) -> String {
    match caps(Caps { max_iops: limits.iops, max_bandwidth: limits.bytes_per_second }) {
        None => format!("lift the limits of {name}"),
        Some(caps) => format!("limit {name} to {caps}"),
    }
}

fn at_most(limits: Caps) -> String {
    caps(limits).map(|caps| format!(", at most {caps}")).unwrap_or_default()
}
