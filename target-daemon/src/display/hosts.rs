//! The hosts' definitions as text.

use std::collections::BTreeMap;

use farblock_target_api::status::{DefinedHost, Grant, KeyAge, Status};

use super::{rights, table};

/// The definitions of a status, by NQN.
pub(super) struct Definitions<'a> {
    by_nqn: BTreeMap<&'a str, &'a DefinedHost>,
    require_keys: bool,
}

impl<'a> Definitions<'a> {
    pub fn of(status: &'a Status) -> Self {
        let by_nqn = status.hosts.iter().rev().map(|it| (&*it.nqn, it)).collect();
        Self { by_nqn, require_keys: status.require_keys }
    }

    /// A host's short name, or else its NQN.
    pub fn name<'b>(&'b self, nqn: &'b str) -> &'b str {
        self.by_nqn.get(nqn).and_then(|it| it.name.as_deref()).unwrap_or(nqn)
    }

    /// The words that follow the name of a subsystem's host.
    pub fn grant(&self, nqn: &str, grant: &Grant) -> String {
        let defined = self.by_nqn.get(nqn).filter(|_| !grant.allow_no_key);
        let (dhchap, controller) = match defined {
            Some(it) if grant.key_file.is_none() => (&it.key_file, &it.controller_key_file),
            _ => (&grant.key_file, &grant.controller_key_file),
        };
        let tls = grant.tls_key_file.as_ref().or(defined.and_then(|it| it.tls_key_file.as_ref()));
        let kinds = [
            dhchap.as_ref().map(|_| "a key"),
            controller.as_ref().map(|_| "a controller key"),
            tls.map(|_| "a TLS key"),
        ];
        let keys = match Vec::from_iter(kinds.into_iter().flatten()).join(" and ") {
            kinds if !kinds.is_empty() => format!(", with {kinds}"),
            _ if self.require_keys => ", which is REFUSED for lack of a key".to_owned(),
            _ => String::new(),
        };
        if grant.read_only || grant.namespaces.is_some() {
            format!(" to {}{keys}", rights(grant.namespaces.as_ref(), grant.read_only))
        } else {
            keys
        }
    }
}

/// What `farblockd host list` prints.
pub fn list(hosts: &[DefinedHost]) -> Vec<String> {
    let or_dash = |text: String| if text.is_empty() { "-".to_owned() } else { text };
    let row = |it: &DefinedHost| {
        let kinds = [
            ("dhchap", it.key_file.is_some()),
            ("controller", it.controller_key_file.is_some()),
            ("tls", it.tls_key_file.is_some()),
        ];
        let keys = Vec::from_iter(kinds.into_iter().filter(|it| it.1).map(|it| it.0)).join(",");
        [
            or_dash(it.name.clone().unwrap_or_default()),
            it.nqn.clone(),
            or_dash(it.groups.join(",")),
            or_dash(keys) + if it.rotating { " (rotating)" } else { "" },
            it.controllers.to_string(),
            it.old_key_controllers.to_string(),
        ]
    };
    let header = ["NAME", "NQN", "GROUPS", "KEYS", "CONTROLLERS", "ON AN OLD KEY"];
    let mut lines = Vec::new();
    for some in hosts.chunk_by(|a, b| a.pool == b.pool) {
        lines.extend(
            some[0].pool.iter().map(|pool| format!("in pool {pool}, at all of its gateways:")),
        );
        lines.extend(table(header, some.iter().map(row)));
    }
    if hosts.is_empty() {
        lines = table(header, hosts.iter().map(row));
    }
    lines.extend(hosts.iter().filter_map(locked_out));
    lines
}

fn locked_out(host: &DefinedHost) -> Option<String> {
    let name = host.name.as_ref().unwrap_or(&host.nqn);
    Some(format!("host {name} is LOCKED OUT: {}", host.key_error.as_ref()?))
}

/// The status's lines about all hosts. These show even if no subsystem is described at length.
pub(super) fn summary(status: &Status, definitions: &Definitions<'_>, lines: &mut Vec<String>) {
    lines.extend(status.require_keys.then(|| "every host needs a key".to_owned()));
    lines.extend(status.hosts.iter().filter_map(locked_out));
    let controllers = status.subsystems.iter().flat_map(|it| &it.controllers);
    if let encrypted @ 1.. = controllers.clone().filter(|it| it.encrypted).count() {
        lines.push(format!("controllers with TLS: {encrypted} of {}", controllers.clone().count()));
    }
    for (age, words) in [(KeyAge::Old, "an OLD key"), (KeyAge::Removed, "a REMOVED key")] {
        let aged = controllers.clone().filter(|it| it.key == Some(age));
        let mut names = Vec::from_iter(aged.map(|it| definitions.name(&it.host_nqn)));
        names.sort_unstable();
        names.dedup();
        if !names.is_empty() {
            lines.push(format!("hosts that still use {words}: {}", names.join(", ")));
        }
    }
}
