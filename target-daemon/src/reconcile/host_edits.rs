//! What a call about a host means for the configuration file, beyond the keys that it gives.

use anyhow::{Result, bail, ensure};
use farblock_nvme::Nqn;
use farblock_target_api::ErrorCode::InvalidRequest;
use farblock_target_api::{Error, Keys};
use serde_json::{Value, json};

use super::served::Served;
use crate::config::{self, Config, Edit, Grantee, Subsystem, Table};
use crate::sys::quoted;

pub fn check_host(host: &Nqn) -> Result<(), Error> {
    let checked = config::host_nqn(host.as_str());
    checked.map(drop).map_err(|fault| InvalidRequest.with(format!("host {host}: {fault}")))
}

/// Refuses to take a host out of a subsystem that would still let it in through a group.
pub fn check_removal(served: &Served, nqn: &Nqn, host: &Nqn) -> Result<()> {
    let (hosts, (_, subsystem)) = (&served.config.hosts, served.named(nqn)?);
    let is_granted = |group: &&String| subsystem.groups().any(|it| it == *group);
    let Some(group) = hosts.groups_of(host).iter().find(is_granted) else { return Ok(()) };
    let (name, nqn) = (quoted(hosts.name_of(host)), quoted(nqn.as_str()));
    bail!(
        "host {name} would still get into {nqn} through group {group}. Take it out of that with \
         `farblockd host define {name} --groups`, or run `farblockd host add {nqn} {name} \
         --namespaces none`"
    )
}

/// The edits that remove a host's definition, and its table in every subsystem.
pub fn deletion(config: &Config, host: &Nqn) -> Result<Vec<Edit>> {
    let own =
        config.subsystems.iter().enumerate().filter_map(|(subsystem, it)| {
            Some(Table::Host { subsystem, index: it.table_of(host)? })
        });
    let tables = Vec::from_iter(own.chain(config.hosts.position(host).map(Table::DefinedHost)));
    let advice = format!("{host} is a group. It ends when its last host leaves it");
    ensure!(!host.as_str().starts_with(config::GROUP_PREFIX), InvalidRequest.with(advice));
    if tables.is_empty() {
        check_host(host)?;
    }
    Ok(tables.into_iter().map(Edit::Remove).collect())
}

/// The edits that keep the subsystems' tables pointing at a host whose short name `keys` set.
pub fn renaming(config: &Config, host: &Nqn, keys: &Keys) -> Vec<Edit> {
    let Some(name) = given(keys, "name") else { return Vec::new() };
    let mut keys = vec![("name".to_owned(), name.clone())];
    keys.extend(name.is_null().then(|| ("nqn".to_owned(), json!(host.as_str()))));
    let grantee = Grantee::Name(host.clone());
    let edit = |(subsystem, it): (usize, &Subsystem)| {
        let index = it.grantees.iter().position(|it| *it == grantee)?;
        Some(Edit::Set(Table::Host { subsystem, index }, keys.clone()))
    };
    config.subsystems.iter().enumerate().filter_map(edit).collect()
}

/// Adds to `keys`, which are for a subsystem's host, those that they imply.
pub fn add_implied(
    config: &Config,
    (nqn, host): (&Nqn, &Nqn),
    keys: &mut Keys,
    is_patch: bool,
) -> Result<()> {
    let Some(subsystem) = config.subsystem(nqn) else { return Ok(()) };
    let own = subsystem.grants.get(host).cloned().unwrap_or_default();
    let (dhchap, tls) = (given(keys, "dhchap_key_file"), given(keys, "tls_key_file"));
    let (gets_key, drops_dhchap) =
        ([dhchap, tls].iter().flatten().any(|it| it.is_string()), dhchap == Some(&Value::Null));
    let has_defined_tls = config.hosts.get(host).is_some_and(|it| it.key_files.tls.is_some());
    let keeps_tls = tls.is_none() && (own.key_files.tls.is_some() || has_defined_tls);
    let takes_defined = [dhchap, tls, given(keys, "allow_no_key")] == [Some(&Value::Null); 3];
    ensure!(
        !takes_defined || own.key_files.is_empty() || config.hosts.has_keys(host),
        "host {} has no key in a [[host]] table, so it would be left with none. Give it its key \
         with `farblockd host define` first",
        config.hosts.name_of(host)
    );
    let is_silent = dhchap.or(tls).or(given(keys, "allow_no_key")).is_none();
    let mut implied = Keys::new();
    if gets_key {
        implied.push(("allow_no_key".into(), Value::Null));
    } else if drops_dhchap && keeps_tls {
        // `--dhchap-key-file none` asks for this too, which is meant only if no key is left.
        keys.retain(|it| it.0 != "allow_no_key");
        implied.push(("allow_no_key".into(), Value::Null));
    } else if is_silent && !is_patch && !own.decides_keys() && !config.hosts.has_keys(host) {
        implied.extend(key_files_elsewhere(config, host));
    }
    // A host's own table takes the place of its group's, and must not widen what it may do.
    if subsystem.table_of(host).is_none() {
        let limits = subsystem.host_limits.own.get(host);
        let inherited = [
            ("namespaces", json!(own.namespaces)),
            ("read_only", json!(own.read_only.then_some(true))),
            ("max_iops", json!(limits.and_then(|it| it.iops))),
            ("max_bandwidth", json!(limits.and_then(|it| it.bytes_per_second))),
        ];
        let inherited = inherited.into_iter().filter(|it| !it.1.is_null());
        implied.extend(inherited.map(|(key, value)| (key.to_owned(), value)));
    }
    implied.retain(|it| given(keys, &it.0).is_none());
    keys.extend(implied);
    Ok(())
}

/// The key files that a host has in other subsystems, if those agree.
fn key_files_elsewhere(config: &Config, host: &Nqn) -> Keys {
    let all = config.subsystems.iter().filter_map(|it| Some(&it.grants.get(host)?.key_files));
    let mut others = all.filter(|files| !files.is_empty());
    let agreed = others.next().filter(|&first| others.all(|it| it == first));
    let files = agreed.into_iter().flat_map(|files| files.iter());
    files.map(|(setting, path)| (setting.to_owned(), path.to_string_lossy().into())).collect()
}

fn given<'a>(keys: &'a Keys, name: &str) -> Option<&'a Value> {
    keys.iter().find(|it| it.0 == name).map(|it| &it.1)
}
