//! The difference between what is served and what will be, a line for each thing.

use std::collections::BTreeSet;

use farblock_fabric::Size;
use farblock_nvme::Nqn;
use farblock_target_core::export::{
    Access, Grant, HostKeys, Limits, NamespaceExport, SubsystemExport,
};

use super::plan::Plan;
use super::served::Served;
use crate::config::{Host, Listener, Subsystem};
use crate::display::{self, limit};

/// `kept` has, for each new listener, the index of the same old one.
pub fn describe(old: &Served, new: &Served, kept: &[Option<usize>], plan: &Plan) -> Vec<String> {
    let mut lines = Vec::new();
    definitions(old, new, &mut lines);
    let title = |host: &Nqn| {
        let defined = if new.config.hosts.get(host).is_some() { new } else { old };
        format!("host {}", defined.config.hosts.name_of(host))
    };
    for export in old.exports.iter().filter(|it| new.export(&it.nqn).is_none()) {
        lines.push(format!("remove subsystem {}", export.nqn));
    }
    for (subsystem, SubsystemExport { nqn, .. }) in old.subsystems() {
        for it in subsystem.namespaces.iter().filter(|it| new.namespace(nqn, it.id).is_none()) {
            lines.push(format!("remove namespace {} of {nqn}: {}", it.id, it.label()));
        }
    }
    for (subsystem, export) in new.subsystems() {
        let (before, first) = (old.export(&export.nqn), lines.len());
        lines.extend(before.is_none().then(|| format!("add subsystem {}", export.nqn)));
        let earlier = old.config.subsystem(&export.nqn);
        groups(earlier, subsystem, &export.nqn, &mut lines);
        hosts((before, export), new, &title, &mut lines);
        for (host, _) in subsystem.grants.iter().filter(|it| it.1.allow_no_key) {
            let line = keyless(&format!("{} of {}", title(host), export.nqn));
            let was_so =
                earlier.and_then(|it| it.grants.get(host)).is_some_and(|it| it.allow_no_key);
            lines.extend((!was_so && !lines[first..].contains(&line)).then_some(line));
        }
        namespaces((old, new), &export.nqn, subsystem, &mut lines);
    }
    for (nqn, id, _) in &plan.taken_over {
        lines.push(format!("take over namespace {id} of {nqn}"));
    }
    listeners(old, new, kept, &mut lines);
    for (verb, own, other) in [("remove", old, new), ("add", new, old)] {
        let differing =
            own.config.referrals.iter().filter(|it| !other.config.referrals.contains(it));
        lines.extend(differing.map(|address| format!("{verb} referral {address}")));
    }
    match new.config.metrics_address {
        address if address == old.config.metrics_address => {}
        Some(address) => lines.push(format!("serve metrics at {address}")),
        None => lines.push("stop serving metrics".to_owned()),
    }
    for (nqn, id) in &plan.handed_over {
        lines.push(format!("flush and let go of namespace {id} of {nqn}"));
    }
    lines
}

fn listeners(old: &Served, new: &Served, kept: &[Option<usize>], lines: &mut Vec<String>) {
    let name = |served: &Served, index: usize| match &served.endpoints[index][..] {
        [endpoint] => endpoint.to_string(),
        _ => served.config.listeners[index].address.to_string(),
    };
    let gone = (0..old.endpoints.len()).filter(|&it| !kept.contains(&Some(it)));
    lines.extend(gone.map(|index| format!("remove listener {}", name(old, index))));
    for (index, (kept, listener @ Listener { ana: states, .. })) in
        kept.iter().zip(&new.config.listeners).enumerate()
    {
        let name = name(new, index);
        let before = kept.map(|it| old.config.listeners[it].ana.clone()).unwrap_or_default();
        lines.extend(kept.is_none().then(|| format!("add listener {name}{}", settings(listener))));
        for group in BTreeSet::from_iter(before.keys().chain(states.keys())) {
            if before.get(group) != states.get(group) {
                let state = states.get(group).copied().unwrap_or_default();
                lines.push(format!("make group {group} {state} at {name}"));
            }
        }
    }
}

/// The settings of a listener that only a new socket can change.
fn settings(Listener { network, is_discovery_only, tls, .. }: &Listener) -> String {
    let mut text = String::from(if *is_discovery_only { ", for discovery only" } else { "" });
    text.extend(tls.then_some(", with TLS"));
    text.extend(network.tos.map(|tos| format!(", tos {tos}")));
    text.extend(network.ack_timeout.map(|time| format!(", ack_timeout {time}")));
    text
}

fn definitions(old: &Served, new: &Served, lines: &mut Vec<String>) {
    let (before, after) = (&old.config.hosts, &new.config.hosts);
    match (old.config.require_keys, new.config.require_keys) {
        (false, true) => lines.push("refuse every host that has no key".to_owned()),
        (true, false) => lines.push("stop refusing hosts that have no key".to_owned()),
        _ => {}
    }
    for Host { nqn, .. } in before.iter().filter(|it| after.get(&it.nqn).is_none()) {
        lines.push(format!("remove host {}", before.name_of(nqn)));
    }
    for host @ Host { nqn, .. } in after.iter() {
        let (name, earlier) = (format!("host {}", after.name_of(nqn)), before.get(nqn));
        match earlier {
            None if host.name.is_none() => lines.push(format!("define {name}")),
            None => lines.push(format!("define {name}: {nqn}")),
            Some(earlier) if earlier.name != host.name => {
                lines.push(format!("rename host {} to {}", before.name_of(nqn), after.name_of(nqn)))
            }
            Some(_) => {}
        }
        if before.groups_of(nqn) != host.groups {
            let groups = match &host.groups[..] {
                [] => "no group".to_owned(),
                [only] => format!("group {only}"),
                all => format!("groups {}", all.join(", ")),
            };
            lines.push(format!("put {name} in {groups}"));
            let left = before.groups_of(nqn).iter().filter(|it| !host.groups.contains(it));
            lines.extend(left.map(|group| format!("take {name} out of group {group}")));
        }
        let [was, is] = [old, new].map(|it| it.hosts.by_nqn.get(nqn).cloned().unwrap_or_default());
        let has_moved = earlier.is_some_and(|it| it.key_files != host.key_files);
        let moved = has_moved.then(|| format!("read the keys of {name} from other files"));
        lines.extend(keys(&name, (&was.keys, &was.suspended), (&is.keys, &is.suspended)).or(moved));
    }
}

fn groups(old: Option<&Subsystem>, new: &Subsystem, nqn: &Nqn, lines: &mut Vec<String>) {
    let before = BTreeSet::from_iter(old.into_iter().flat_map(Subsystem::groups));
    let after = BTreeSet::from_iter(new.groups());
    let removed = before.difference(&after);
    lines.extend(removed.map(|group| format!("stop allowing group {group} to use {nqn}")));
    lines.extend(after.difference(&before).map(|it| format!("allow group {it} to use {nqn}")));
}

/// `served` has `new`, and `title` gives words such as `host node1`.
fn hosts(
    (old, new): (Option<&SubsystemExport>, &SubsystemExport),
    served: &Served,
    title: &dyn Fn(&Nqn) -> String,
    lines: &mut Vec<String>,
) {
    let allowed = |access: &Access| match access {
        Access::AnyHost => BTreeSet::from([None]),
        Access::Hosts(hosts) => hosts.iter().cloned().map(Some).collect(),
    };
    let name = |host: &Option<Nqn>| host.as_ref().map_or("any host".into(), title);
    let (nqn, before, after) =
        (&new.nqn, old.map(|it| allowed(&it.access)).unwrap_or_default(), allowed(&new.access));
    let removed = before.difference(&after);
    lines.extend(removed.map(|it| format!("stop allowing {} to use {nqn}", name(it))));
    lines.extend(after.difference(&before).map(|it| format!("allow {} to use {nqn}", name(it))));
    if old.and_then(|it| it.listeners.as_ref()) != new.listeners.as_ref() {
        let named =
            new.listeners.as_ref().map(|all| Vec::from_iter(all.iter().map(ToString::to_string)));
        let place = named.map_or("every listener".into(), |all| all.join(" and ") + " only");
        lines.push(format!("serve {nqn} at {place}"));
    }
    if old.is_some_and(|it| it.terms != new.terms) {
        lines.push(format!("change the hashes and groups of {nqn}"));
    }
    for host in after.iter().flatten() {
        let of = |it: &SubsystemExport| it.grants.get(host).cloned().unwrap_or_default();
        let (name, is_defined) =
            (format!("{} of {nqn}", title(host)), served.config.hosts.has_keys(host));
        grant(&name, (old.map(of).unwrap_or_default(), of(new)), is_defined, lines);
    }
    let (old, new) = (old.map(|it| it.host_limits.clone()).unwrap_or_default(), &new.host_limits);
    lines.extend((old.each != new.each).then(|| limit(&format!("each host of {nqn}"), new.each)));
    for host in after.iter().flatten().filter(|&it| old.own.get(it) != new.own.get(it)) {
        lines.push(limit(&format!("{} of {nqn}", title(host)), new.of(host)));
    }
}

/// With `is_defined`, the host has keys in its definition.
fn grant(name: &str, (old, new): (Grant, Grant), is_defined: bool, lines: &mut Vec<String>) {
    let inherits = |it: &Grant| it.keys.is_empty() && it.suspended.is_none() && !it.allow_no_key;
    if is_defined && inherits(&new) {
        lines.extend((!inherits(&old)).then(|| format!("make {name} prove its defined keys")));
    } else {
        lines.extend(keys(name, (&old.keys, &old.suspended), (&new.keys, &new.suspended)));
    }
    if (&old.namespaces, old.read_only) != (&new.namespaces, new.read_only) {
        let rights = display::rights(new.namespaces.as_ref(), new.read_only);
        lines.push(format!("let {name} {rights}"));
    }
}

/// A host's keys, and why it is locked out if it is.
type KeyState<'a> = (&'a HostKeys, &'a Option<String>);

fn keys(name: &str, (old, old_fault): KeyState<'_>, (new, fault): KeyState<'_>) -> Option<String> {
    match (old.is_empty(), new.is_empty()) {
        (true, false) => Some(format!("make {name} prove its key")),
        (false, false) => (old != new).then(|| format!("change the keys of {name}")),
        (true, true) if old_fault.is_none() => None,
        (_, true) => fault.is_none().then(|| keyless(name)),
    }
}

fn keyless(name: &str) -> String {
    format!("let {name} in without a key")
}

fn namespaces(
    (old, new): (&Served, &Served),
    nqn: &Nqn,
    wanted: &Subsystem,
    lines: &mut Vec<String>,
) {
    for it in &wanted.namespaces {
        let (id, before) = (it.id, old.namespace(nqn, it.id));
        let (name, label) = (format!("namespace {id} of {nqn}"), it.label());
        let size =
            new.namespace(nqn, id).and_then(|it| it.1).map(|it| Size(it.geometry.bytes()).exact());
        match (before, size.as_ref()) {
            (None, Some(size)) => lines.push(format!("add {name}: {label}, {size}")),
            (Some((_, None)), Some(size)) => {
                lines.push(format!("bring {name} online: {label}, {size}"))
            }
            (Some((before, export)), size) => {
                lines.extend((before.label() != label).then(|| format!("find {name} at {label}")));
                let sizes = export
                    .map(|it| Size(it.geometry.bytes()).exact())
                    .zip(size)
                    .filter(|it| it.0 != *it.1);
                lines.extend(sizes.map(|(from, to)| format!("resize {name} from {from} to {to}")));
            }
            (None, None) => {}
        }
        if before.map_or(Limits::NONE, |it| it.0.limits) != it.limits {
            lines.push(limit(&name, it.limits));
        }
        if before.map_or(NamespaceExport::DEFAULT_MAX_DEPTH, |it| it.0.max_depth) != it.max_depth {
            lines.push(format!("set the max_depth of {name} to {}", it.max_depth));
        }
    }
}
