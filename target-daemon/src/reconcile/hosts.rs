//! The hosts' definitions, as the target gets them.
//!
//! A grant names only an NQN, and outlasts the `[[host]]` table that has the host's keys. So the
//! state folder lists the hosts whose table has a key. One that loses its table is a *deleted
//! host*, and stays locked out for as long as a subsystem or a volume may grant it anything.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use farblock_nvme::Nqn;
use farblock_target_core::export::{Access, HostExport, Hosts};

use super::keys;
use super::load::Loader;
use super::options::Recheck;
use super::served::Served;
use crate::config::{Config, Grant};
use crate::sys::quoted;
use crate::volumes::Volumes;

/// The definitions of the configuration of `loader`, and one that locks out each deleted host. At a
/// start there are no `volumes` yet.
pub fn plan(
    served: &Served,
    volumes: Option<&Volumes>,
    recheck: &Recheck,
    loader: &mut Loader<'_>,
) -> Result<Hosts> {
    let config = loader.config;
    let mut hosts = Hosts { require_keys: config.require_keys, ..Hosts::default() };
    for wanted in config.hosts.iter() {
        let host = keys::definition(served, wanted, recheck, &mut loader.warnings)?;
        hosts.by_nqn.insert(wanted.nqn.clone(), host);
    }
    let mut deleted = match recheck {
        Recheck::Start { .. } => loader.state.keyed_hosts.clone(),
        _ => served.keyed_hosts(),
    };
    deleted.extend(recheck.deleted_host().cloned());
    // A key in any subsystem protects a host in the other subsystems, and in volumes.
    deleted.retain(|host| config.hosts.get(host).is_none() && !has_key_in_subsystem(config, host));
    for host in deleted {
        let is_accepted = recheck.may_lock_out()
            || recheck.deleted_host() == Some(&host)
            || served.deleted_hosts().any(|(nqn, _)| *nqn == host);
        let (name, advice) = (served.config.hosts.name_of(&host), advice(&host));
        let subsystem = relying_subsystem(config, &host).map(ToString::to_string);
        let user = subsystem.or_else(|| Some(volumes?.granting(&host)?.to_string()));
        if let Some(user) = user.filter(|_| !is_accepted) {
            bail!(
                "host {name} has lost the [[host]] table that had its keys, so anyone who gives \
                 its NQN could use {user}. {advice}"
            );
        }
        if volumes.is_none() && !is_accepted && !config.pools.is_empty() {
            loader.warnings.push(format!(
                "host {name} has lost the [[host]] table that had its keys. If a volume allows it, \
                 a reload is refused and a start locks it out. {advice}"
            ));
        }
        let reason = format!("it has lost the [[host]] table that had its keys. {advice}");
        hosts.by_nqn.insert(host, HostExport { suspended: Some(reason), ..HostExport::default() });
    }
    Ok(hosts)
}

/// Those of `hosts` that the state folder should list: the deleted ones, and those with a key.
pub fn keyed(config: &Config, hosts: &Hosts) -> BTreeSet<Nqn> {
    let is_keyed = |host: &&Nqn| config.hosts.get(host).is_none() || config.hosts.has_keys(host);
    hosts.by_nqn.keys().filter(is_keyed).cloned().collect()
}

fn advice(host: &Nqn) -> String {
    let host = quoted(host.as_str());
    format!(
        "Put that back. Or remove the host everywhere with `farblockd host delete {host}`. If it \
         is to need no key, give it a table without one"
    )
}

fn has_key_in_subsystem(config: &Config, host: &Nqn) -> bool {
    config
        .subsystems
        .iter()
        .any(|it| it.grants.get(host).is_some_and(|it| !it.key_files.is_empty()))
}

/// A subsystem that lists `host`, and leaves its keys to its definition.
fn relying_subsystem<'a>(config: &'a Config, host: &Nqn) -> Option<&'a Nqn> {
    let found = config.subsystems.iter().find(|it| {
        matches!(&it.access, Access::Hosts(hosts) if hosts.contains(host))
            && !it.grants.get(host).is_some_and(Grant::decides_keys)
    });
    found?.nqn.as_ref()
}

/// What the target goes by while subsystems and volumes change from `old` to `new`. It demands
/// every key that either does, so no host is let in without one in between.
pub fn during_change(old: &Hosts, new: &Hosts) -> Hosts {
    let mut both = Hosts { require_keys: old.require_keys || new.require_keys, ..new.clone() };
    for (nqn, old) in &old.by_nqn {
        let own = both.by_nqn.entry(nqn.clone()).or_insert_with(|| old.clone());
        if own.keys.is_empty() && own.suspended.is_none() {
            own.suspended.clone_from(&old.suspended);
        }
        own.keys.dhchap = own.keys.dhchap.take().or_else(|| old.keys.dhchap.clone());
        own.keys.tls = own.keys.tls.take().or_else(|| old.keys.tls.clone());
    }
    both
}

impl Served {
    /// Each deleted host, with the reason that it is given.
    pub fn deleted_hosts(&self) -> impl Iterator<Item = (&Nqn, &String)> {
        let deleted = self.hosts.by_nqn.iter().filter(|it| self.config.hosts.get(it.0).is_none());
        deleted.filter_map(|(nqn, it)| Some((nqn, it.suspended.as_ref()?)))
    }

    pub fn keyed_hosts(&self) -> BTreeSet<Nqn> {
        keyed(&self.config, &self.hosts)
    }

    /// Forgets the deleted hosts that are surely granted nothing. Gives a warning for each other.
    pub fn forget_deleted_hosts(&mut self, volumes: &Volumes) -> Vec<String> {
        let (mut gone, mut warnings) = (Vec::new(), Vec::new());
        for (host, reason) in self.deleted_hosts() {
            if relying_subsystem(&self.config, host).is_some() || volumes.may_grant(host) {
                warnings.push(format!("{host} is locked out: {reason}"));
            } else {
                gone.push(host.clone());
            }
        }
        for host in gone {
            Arc::make_mut(&mut self.hosts).by_nqn.remove(&host);
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use farblock_target_core::export::{HostKeys, Key, Keys};

    use super::*;

    #[test]
    fn a_change_demands_the_keys_of_both_sides_until_it_is_over() {
        let keyed = || {
            let dhchap = Some(Keys { host: Key::generate(None).into(), controller: None });
            HostExport { keys: HostKeys { dhchap, tls: None }, ..HostExport::default() }
        };
        let (first, second, keyless) = (keyed(), keyed(), HostExport::default());
        let locked = HostExport { suspended: Some("why".into()), ..HostExport::default() };
        let hosts = |host: Option<&HostExport>, require_keys| Hosts {
            by_nqn: host.map(|it| ("a".parse().unwrap(), it.clone())).into_iter().collect(),
            require_keys,
        };
        for (old, new, during) in [
            (None, Some(&first), &first),
            (Some(&first), None, &first),
            (Some(&first), Some(&keyless), &first),
            (Some(&first), Some(&second), &second),
            (Some(&locked), Some(&keyless), &locked),
            (Some(&locked), Some(&first), &first),
        ] {
            let both = during_change(&hosts(old, true), &hosts(new, false));
            assert_eq!(both, hosts(Some(during), true));
        }
    }
}
