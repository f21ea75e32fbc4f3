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

use super::options::Recheck;
use super::served::Served;
use crate::config::{self, ANA_KEYS, Config, Edit, Listener, Table};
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
            match item {
                Item::Listener(address) => {
                    let is_last = listener(served, &parse_address(address)?).is_some()
                        && served.config.listeners.len() == 1;
                    ensure!(!is_last, "{address} is the only listener. Add another first");
                }
                Item::Referral(address) => _ = parse_address(address)?,
                Item::Host(nqn, _) => ensure!(
                    served.export(nqn).is_none_or(|it| it.access != Access::AnyHost),
                    "{nqn} lets any host in. Set allow_any_host = false, and list those that may \
                     stay"
                ),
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
        Action::Put(item, keys) => (item.clone(), keys.clone(), false),
        Action::Patch(item, keys) => (item.clone(), keys.clone(), true),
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
    if let Item::Host(nqn, host) = &item {
        if keys.iter().any(|it| it.0.starts_with("dhchap_")) {
            *recheck = Recheck::Keys(nqn.clone(), host.clone());
        }
        if !exists {
            check_host(host)?;
        }
        keys.extend(implied_keys(served, (nqn, host), &keys, must_exist));
    }
    let (name, value) = naming_key(&item)?;
    ensure!(exists || !must_exist, Error::not_found(&item));
    if let Some((key, _)) = keys.iter().find(|it| [name, "host", "namespace"].contains(&&*it.0)) {
        let message = format!("{key}: this is set by the call's path, not by its body");
        bail!(InvalidRequest.with(message));
    }
    // An existing table keeps its name, since a call may name a listener by its bound address.
    let name = (!exists).then(|| (name.to_owned(), value));
    let namespace = if let Item::Namespace(nqn, id) = item { Some((nqn, id.0)) } else { None };
    Ok((vec![Edit::Set(table, name.into_iter().chain(keys).collect())], namespace))
}

/// The key that names `item` in its table, with its value.
fn naming_key(item: &Item) -> Result<(&'static str, Value)> {
    Ok(match item {
        Item::Listener(address) | Item::Referral(address) => {
            ("address", json!(parse_address(address)?.to_string()))
        }
        Item::Subsystem(nqn) | Item::Host(_, nqn) => ("nqn", json!(nqn.as_str())),
        Item::Pool(name) => ("name", json!(name)),
        Item::Namespace(_, id) => ("id", json!(id.0)),
    })
}

fn check_host(host: &Nqn) -> Result<(), Error> {
    let checked = config::host_nqn(host.as_str());
    checked.map(drop).map_err(|fault| InvalidRequest.with(format!("host {host}: {fault}")))
}

/// Further keys for a host's table that `keys` imply. A host that is added without saying whether
/// it has a key gets the key files that it has in other subsystems, if those agree.
fn implied_keys(served: &Served, (nqn, host): (&Nqn, &Nqn), keys: &Keys, is_patch: bool) -> Keys {
    const CONTROLLER: &str = "dhchap_controller_key_file";
    let given = |name: &str| keys.iter().find(|it| it.0 == name).map(|it| &it.1);
    match (given("dhchap_key_file"), given("allow_no_key")) {
        (Some(Value::String(_)), None) => return vec![("allow_no_key".into(), Value::Null)],
        (None, None) if !is_patch => {}
        _ => return Keys::new(),
    }
    let own = served.config.subsystem(nqn).and_then(|it| it.grants.get(host));
    let mut others =
        served.config.subsystems.iter().filter_map(|it| it.grants.get(host)?.key_files.as_ref());
    let Some(files) = others.next().filter(|&first| others.all(|it| it == first)) else {
        return Keys::new();
    };
    if own.is_some_and(|it| it.key_files.is_some() || it.allow_no_key) {
        return Keys::new();
    }
    let controller = files.controller.as_ref().filter(|_| given(CONTROLLER).is_none());
    let key = |name: &str, path: &Path| (name.to_owned(), path.to_string_lossy().into());
    let mut implied = vec![key("dhchap_key_file", &files.host)];
    implied.extend(controller.map(|path| key(CONTROLLER, path)));
    implied
}

/// A warning for a call that has succeeded, but was probably mistyped.
pub fn typo_warning(served: &Served, action: &Action) -> Option<String> {
    match action {
        Action::Remove(item) if !locate(served, item).is_ok_and(|it| it.1) => {
            Some(format!("there was no {item}"))
        }
        Action::Put(Item::Subsystem(nqn) | Item::Host(_, nqn), _)
            if !nqn.as_str().starts_with("nqn.") =>
        {
            Some(format!(
                "{nqn} is not in the usual form, such as nqn.2026-12.org.example:name, which some \
                 peers demand"
            ))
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
        Item::Subsystem(nqn) => at(served.position(nqn), served.exports.len(), &Table::Subsystem),
        Item::Host(nqn, host) => {
            let (subsystem, own) = served.named(nqn)?;
            let hosts = if let Access::Hosts(hosts) = &own.access { &hosts[..] } else { &[] };
            let found = hosts.iter().position(|it| it == host);
            at(found, hosts.len(), &|index| Table::Host { subsystem, index })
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
