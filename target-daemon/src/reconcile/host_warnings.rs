//! What an operator may not expect of a change to hosts and their keys.

use std::collections::BTreeSet;

use farblock_nvme::Nqn;
use farblock_target_core::export::Access;

use crate::config::{Config, Grant, KeyFiles};
use crate::sys::quoted;

/// The most warnings of one change, which may concern thousands of subsystems.
const MAX_SHOWN: usize = 10;

/// The warnings that hold for `new`, unless they held for `old` with the same defined keys.
pub fn of_change(old: &Config, new: &Config) -> Vec<String> {
    let [before, after] = [old, new].map(warnings);
    let has_new_keys = |host: &Nqn| key_files(old, host) != key_files(new, host);
    let mut fresh = after.iter().filter(|&it| !before.contains(it) || has_new_keys(it.0));
    let mut shown = Vec::from_iter(fresh.by_ref().take(MAX_SHOWN).map(|it| it.1.clone()));
    if let more @ 1.. = fresh.count() {
        shown.push(format!("there are {more} more such warnings. See `farblockd status --all`"));
    }
    shown
}

fn key_files<'a>(config: &'a Config, host: &Nqn) -> Option<&'a KeyFiles> {
    config.hosts.get(host).map(|it| &it.key_files).filter(|it| !it.is_empty())
}

fn warnings(config: &Config) -> BTreeSet<(&Nqn, String)> {
    let mut all = BTreeSet::new();
    if config.listeners.iter().all(|it| !it.tls) {
        let tls_only = |files: &KeyFiles| files.tls.is_some() && files.dhchap.is_none();
        for host in config.hosts.iter().filter(|it| tls_only(&it.key_files)).map(|it| &it.nqn) {
            let name = config.hosts.name_of(host);
            let warning = format!(
                "host {name} has only a TLS key, and no listener has TLS. Add one with `farblockd \
                 listener add ADDRESS --tls`"
            );
            all.insert((host, warning));
        }
    }
    for subsystem in &config.subsystems {
        let (Some(nqn), Access::Hosts(hosts)) = (&subsystem.nqn, &subsystem.access) else {
            continue;
        };
        for host in hosts {
            let warning = in_subsystem(config, (nqn, host), subsystem.grants.get(host));
            all.extend(warning.map(|warning| (host, warning)));
        }
    }
    all
}

fn in_subsystem(
    config: &Config,
    (nqn, host): (&Nqn, &Nqn),
    grant: Option<&Grant>,
) -> Option<String> {
    let (name, allows_no_key) =
        (config.hosts.name_of(host), grant.is_some_and(|it| it.allow_no_key));
    let own = grant.map(|it| &it.key_files).filter(|it| !it.is_empty());
    let defined = key_files(config, host);
    if config.require_keys && own.is_none() && (defined.is_none() || allows_no_key) {
        return Some(format!("host {name} has no key for {nqn}, so require_keys refuses it there"));
    }
    let defined = defined?;
    let differs = |own: &KeyFiles| {
        [(&own.dhchap, &defined.dhchap), (&own.tls, &defined.tls)]
            .iter()
            .any(|(own, defined)| own.is_some() && defined.is_some() && own != defined)
    };
    let state = match own {
        None if allows_no_key => "needs no key",
        Some(own) if differs(own) => "has another key",
        _ => return None,
    };
    let (nqn, name) = (quoted(nqn.as_str()), quoted(name));
    Some(format!(
        "host {name} {state} in {nqn}, so its defined key does not count there. To change that, \
         run `farblockd host add {nqn} {name} --defined-keys`"
    ))
}
