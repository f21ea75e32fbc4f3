//! Turning a call into edits of the configuration file.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use farblock_fabric::Address;
use farblock_nvme::Nqn;
use farblock_target_api::ErrorCode::InvalidRequest;
use farblock_target_api::{Action, AnaChange, Error, Item, Keys};
use farblock_target_core::AnaState;
use farblock_target_core::export::Access;
use serde_json::{Value, json};

use super::host_edits::{self, check_host};
use super::options::Recheck;
use super::served::Served;
use crate::config::{ANA_KEYS, Config, Edit, GROUP_PREFIX, KeyFiles, Listener, Table};
use crate::server::parse_address;

/// A subsystem and an NSID.
type Named = (Nqn, u32);

/// The edits that `action` asks for, and the namespace that it sets, if any. This also decides what
/// the change must `recheck`.
pub fn edits(
    served: &Served,
    action: &Action,
    recheck: &mut Recheck,
) -> Result<(Vec<Edit>, Option<Named>)> {
    let (item, mut keys, must_exist) = match action {
        Action::Reload
        | Action::Disconnect(..)
        | Action::Promote(_)
        | Action::Demote(_)
        | Action::Volume(_) => {
            return Ok((Vec::new(), None));
        }
        Action::Remove(item) => {
            let item = &resolve(served, item);
            match item {
                Item::Listener(address) => {
                    let is_last = listener(served, &parse_address(address)?).is_some()
                        && served.config.listeners.len() == 1;
                    ensure!(!is_last, "{address} is the only listener. Add another first");
                }
                Item::Referral(address) => _ = parse_address(address)?,
                Item::DefinedHost(host) => {
                    *recheck = Recheck::Deleted(host.clone());
                    return Ok((host_edits::deletion(&served.config, host)?, None));
                }
                Item::Host(nqn, host) => {
                    ensure!(
                        served.export(nqn).is_none_or(|it| it.access != Access::AnyHost),
                        "{nqn} lets any host in. Set allow_any_host = false, and list those that \
                         may stay"
                    );
                    host_edits::check_removal(served, nqn, host)?;
                }
                Item::Pool(_) | Item::Subsystem(_) | Item::Namespace(..) => {}
            }
            let found = locate(served, item).ok().filter(|it| it.1);
            // Removing a wildcard or a list must fail, or the operator would think those hosts shut
            // out.
            if let (Item::Host(_, host), None) = (item, found) {
                check_host(host)?;
            }
            return Ok((Vec::from_iter(found.map(|it| Edit::Remove(it.0))), None));
        }
        Action::Ana(ana) => {
            *recheck = Recheck::Group(ana.group);
            return Ok((ana_edits(served, &with_ana(served, ana)?), None));
        }
        Action::Put(item, keys) => (resolve(served, item), keys.clone(), false),
        Action::Patch(item, keys) => (resolve(served, item), keys.clone(), true),
        Action::Append(nqn, keys) => {
            (Item::Namespace(nqn.clone(), id_for(served, nqn, keys)?.into()), keys.clone(), false)
        }
        Action::Resize(nqn, id, size) => {
            let is_memory = served.namespace(nqn, id.0).is_some_and(|it| it.0.path().is_none());
            let key = if is_memory { "memory" } else { "size" };
            *recheck = Recheck::Size { nqn: nqn.clone(), id: id.0, is_given: size.is_some() };
            let keys = Vec::from_iter(size.clone().map(|size| (key.into(), size)));
            (Item::Namespace(nqn.clone(), *id), keys, true)
        }
        Action::Adopt(nqn, id, path, adoption) => {
            *recheck = Recheck::Drive(nqn.clone(), id.0, *adoption);
            let keys = Vec::from_iter(path.as_ref().map(|path| ("path".into(), json!(path))));
            (Item::Namespace(nqn.clone(), *id), keys, true)
        }
    };
    let (table, exists) = locate(served, &item)?;
    let sets_keys = keys.iter().any(|it| KeyFiles::SETTINGS.contains(&&*it.0));
    let (mut fixed, mut others) = (vec!["host", "namespace"], Vec::new());
    match &item {
        Item::Host(nqn, host) => {
            if sets_keys {
                *recheck = Recheck::Keys(Some(nqn.clone()), host.clone());
            }
            if !exists && !must_exist && !host.as_str().starts_with(GROUP_PREFIX) {
                check_host(host)?;
                served.config.hosts.check_known(host).map_err(|it| InvalidRequest.with(it))?;
            }
            host_edits::add_implied(&served.config, (nqn, host), &mut keys, must_exist)?;
            fixed.extend(["nqn", "name", "group"]);
        }
        Item::DefinedHost(host) => {
            if sets_keys {
                *recheck = Recheck::Keys(None, host.clone());
            }
            // Without a name of its own, this is more likely a mistyped one than an odd NQN.
            if !must_exist && !keys.iter().any(|it| it.0 == "name") {
                served.config.hosts.check_known(host).map_err(|it| InvalidRequest.with(it))?;
            }
            others = host_edits::renaming(&served.config, host, &keys);
        }
        _ => {}
    }
    let (name, value) = naming_key(&item)?;
    ensure!(exists || !must_exist, Error::not_found(&item));
    if let Some((key, _)) = keys.iter().find(|it| it.0 == name || fixed.contains(&&*it.0)) {
        let message = format!("{key}: this is set by the call's path, not by its body");
        bail!(InvalidRequest.with(message));
    }
    // An existing table keeps its name, since a call may name a listener by its bound address.
    let name = (!exists).then(|| (name.to_owned(), value));
    let namespace = if let Item::Namespace(nqn, id) = item { Some((nqn, id.0)) } else { None };
    others.push(Edit::Set(table, name.into_iter().chain(keys).collect()));
    Ok((others, namespace))
}

/// `item`, with a host's NQN in place of its short name.
fn resolve(served: &Served, item: &Item) -> Item {
    let nqn_of = |host| served.config.hosts.resolve(host).clone();
    match item {
        Item::DefinedHost(host) => Item::DefinedHost(nqn_of(host)),
        Item::Host(nqn, host) => Item::Host(nqn.clone(), nqn_of(host)),
        other => other.clone(),
    }
}

/// The key that names `item` in its table, with its value.
fn naming_key(item: &Item) -> Result<(&'static str, Value)> {
    Ok(match item {
        Item::Listener(address) | Item::Referral(address) => {
            ("address", json!(parse_address(address)?.to_string()))
        }
        Item::Subsystem(nqn) | Item::DefinedHost(nqn) => ("nqn", json!(nqn.as_str())),
        Item::Host(_, host) => match host.as_str().strip_prefix(GROUP_PREFIX) {
            Some(group) => ("group", json!(group)),
            None => ("nqn", json!(host.as_str())),
        },
        Item::Pool(name) => ("name", json!(name)),
        Item::Namespace(_, id) => ("id", json!(id.0)),
    })
}

/// A warning for a call that has succeeded, but was probably mistyped.
pub fn typo_warning(served: &Served, action: &Action) -> Option<String> {
    let is_odd = |nqn: &Nqn| !nqn.as_str().starts_with("nqn.");
    let is_odd_host = |host: &Nqn| {
        let defined = &served.config.hosts;
        let is_group = host.as_str().starts_with(GROUP_PREFIX);
        is_odd(host) && !is_group && defined.get(defined.resolve(host)).is_none()
    };
    let unusual = |nqn| {
        Some(format!(
            "{nqn} is not in the usual form, such as nqn.2026-12.org.example:name, which some \
             peers demand"
        ))
    };
    match action {
        // A host that has no definition may still have had tables in subsystems.
        Action::Remove(Item::DefinedHost(host))
            if served.config.subsystems.iter().any(|it| it.table_of(host).is_some()) =>
        {
            None
        }
        Action::Remove(item) if !locate(served, &resolve(served, item)).is_ok_and(|it| it.1) => {
            Some(format!("there was no {item}"))
        }
        Action::Put(Item::Subsystem(nqn), _) if is_odd(nqn) => unusual(nqn),
        Action::Put(Item::DefinedHost(host) | Item::Host(_, host), _) if is_odd_host(host) => {
            unusual(host)
        }
        _ => None,
    }
}

/// The table of `item`, and whether the file has it already.
fn locate(served: &Served, item: &Item) -> Result<(Table, bool)> {
    let at = |found: Option<usize>, count, table: &dyn Fn(usize) -> Table| {
        (table(found.unwrap_or(count)), found.is_some())
    };
    Ok(match item {
        Item::Listener(_) if served.config.listens_by_default => (Table::Listener(0), false),
        Item::Listener(address) => {
            at(listener(served, &parse_address(address)?), served.endpoints.len(), &Table::Listener)
        }
        Item::Referral(address) => {
            let (all, address) = (&served.config.referrals, parse_address(address)?);
            at(all.iter().position(|it| *it == address), all.len(), &Table::Referral)
        }
        Item::Pool(name) => {
            at(served.config.pools.position(name), served.config.pools.len(), &Table::Pool)
        }
        Item::DefinedHost(host) => {
            at(served.config.hosts.position(host), served.config.hosts.len(), &Table::DefinedHost)
        }
        Item::Subsystem(nqn) => at(served.position(nqn), served.exports.len(), &Table::Subsystem),
        Item::Host(nqn, host) => {
            let (subsystem, own) = served.named(nqn)?;
            at(own.table_of(host), own.grantees.len(), &|index| Table::Host { subsystem, index })
        }
        Item::Namespace(nqn, id) => {
            let (subsystem, own) = served.named(nqn)?;
            at(own.namespaces.position(&id.0), own.namespaces.len(), &|index| Table::Namespace {
                subsystem,
                index,
            })
        }
    })
}

/// The index of the listener that is configured with this address, or is bound to it.
fn listener(served: &Served, address: &Address) -> Option<usize> {
    served.config.listeners.iter().position(|it| it.address == *address).or_else(|| {
        let meant = address.resolve().ok()?;
        served.endpoints.iter().position(|own| own.iter().any(|it| meant.contains(it)))
    })
}

/// The NSID for a namespace that is added without one: that of the namespace which has this path
/// already, so that the call can be repeated, or else one that was never used.
fn id_for(served: &Served, nqn: &Nqn, keys: &Keys) -> Result<u32> {
    let (_, subsystem) = served.named(nqn)?;
    let folder = served.config.file.as_deref().and_then(Path::parent).unwrap_or(Path::new("/"));
    if let Some((_, Value::String(path))) = keys.iter().find(|it| it.0 == "path") {
        let path = folder.join(path);
        if let Some(same) = subsystem.namespaces.iter().find(|it| it.path() == Some(&path)) {
            return Ok(same.id);
        }
    }
    let (id, configured) = (served.unused_id(nqn)?, subsystem.namespaces.iter().map(|it| it.id));
    let highest = configured.chain(subsystem.granted_ids().map(|it| it.1)).max().unwrap_or(0);
    // The other target of a pair may not know the NSIDs that this one has used.
    if id != highest + 1 && keys.iter().any(|it| it.0 == "reservations") {
        bail!(
            "{nqn} has had other namespaces here, so the other target may choose another ID. Give \
             both the same --id: {id} for a new namespace"
        );
    }
    Ok(id)
}

pub fn with_ana(served: &Served, change: &AnaChange) -> Result<Config> {
    let AnaChange { group, state, listener: address } = change;
    let state: AnaState = state.parse().map_err(|error| InvalidRequest.with(error))?;
    if !served.config.ana_groups().contains(group) {
        bail!("no namespace has ana_group {group}. See `farblockd status`");
    }
    let only = address.as_ref().map(|text| {
        let address = parse_address(text)?;
        listener(served, &address)
            .ok_or_else(|| Error::not_found(&Item::Listener(address.to_string())))
    });
    let (only, mut config) = (only.transpose()?, served.config.clone());
    for (index, Listener { ana: states, is_discovery_only, .. }) in
        config.listeners.iter_mut().enumerate()
    {
        if only.is_none_or(|only| only == index) && !*is_discovery_only {
            states.insert(*group, state);
            states.retain(|_, state| *state != AnaState::Optimized);
        }
    }
    Ok(config)
}

fn ana_edits(served: &Served, new: &Config) -> Vec<Edit> {
    let mut edits = Vec::new();
    for (index, listener @ Listener { address, ana: states, .. }) in
        new.listeners.iter().enumerate()
    {
        if *listener == served.config.listeners[index] {
            continue;
        }
        let address =
            new.listens_by_default.then(|| ("address".into(), json!(address.to_string())));
        let mut keys = Keys::from_iter(address);
        for (key, state) in ANA_KEYS {
            let groups = Vec::from_iter(states.iter().filter(|it| *it.1 == state).map(|it| *it.0));
            keys.push((key.into(), if groups.is_empty() { Value::Null } else { groups.into() }));
        }
        edits.push(Edit::Set(Table::Listener(index), keys));
    }
    edits
}
