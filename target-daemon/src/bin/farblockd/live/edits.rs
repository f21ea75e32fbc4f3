//! The edits of the configuration file that a call comes to.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use farblock_fabric::Address;
use farblock_nvme::Nqn;
use farblock_target_core::AnaState;
use farblock_target_core::export::Access;
use serde_json::{Value, json};

use super::Served;
use super::plan::Review;
use crate::config::{self, ANA_KEYS, Config, Edit, Keys, Listener, Table};
use crate::control::calls::{Action, AnaChange, Item, Refusal};

/// A subsystem and a namespace ID.
type Named = (Nqn, u32);

/// The edits that `action` comes to, and the namespace that it is about.
pub fn edits(
    served: &Served,
    action: &Action,
    review: &mut Review,
) -> Result<(Vec<Edit>, Option<Named>), Refusal> {
    let (item, keys, must_exist) = match action {
        Action::Reload | Action::Disconnect(..) | Action::Promote(_) | Action::Demote(_) => {
            return Ok((Vec::new(), None));
        }
        Action::Remove(item) => {
            if let Item::Listener(address) = item
                && served.config.listeners.len() == 1
                && listener(served, address).is_some()
            {
                return Err(anyhow!("{address} is the only listener. Add another first").into());
            }
            if let Item::Host(nqn, _) = item
                && served.export(nqn).is_some_and(|it| it.access == Access::AnyHost)
            {
                return Err(anyhow!(
                    "{nqn} lets any host in. Set allow_any_host = false, and list those that may \
                     stay"
                )
                .into());
            }
            let found = locate(served, item).ok().filter(|it| it.1);
            // Success would say that the hosts which it stands for are shut out.
            if let (Item::Host(_, host), None) = (item, found) {
                check_host(host)?;
            }
            return Ok((Vec::from_iter(found.map(|it| Edit::Remove(it.0))), None));
        }
        Action::Ana(ana) => {
            *review = Review::Group(ana.group);
            return Ok((ana_edits(served, &with_ana(served, ana)?), None));
        }
        Action::Put(item, keys) => (item.clone(), keys.clone(), false),
        Action::Patch(item, keys) => (item.clone(), keys.clone(), true),
        Action::Append(nqn, keys) => {
            (Item::Namespace(nqn.clone(), id_for(served, nqn, keys)?), keys.clone(), false)
        }
        Action::Resize(nqn, id, size) => {
            let is_memory = served.namespace(nqn, *id).is_some_and(|it| it.0.path().is_none());
            let key = if is_memory { "memory" } else { "size" };
            *review = Review::Size { nqn: nqn.clone(), id: *id, is_given: size.is_some() };
            (
                Item::Namespace(nqn.clone(), *id),
                Vec::from_iter(size.clone().map(|it| (key.into(), it))),
                true,
            )
        }
        Action::Adopt(nqn, id, path, adoption) => {
            *review = Review::Drive { nqn: nqn.clone(), id: *id, adoption: *adoption };
            (
                Item::Namespace(nqn.clone(), *id),
                Vec::from_iter(path.as_ref().map(|it| ("path".into(), json!(it)))),
                true,
            )
        }
    };
    if let Item::Host(nqn, host) = &item
        && keys.iter().any(|it| it.0.starts_with("dhchap_"))
    {
        *review = Review::Keys(nqn.clone(), host.clone());
    }
    let (table, exists) = locate(served, &item)?;
    let mut keys = keys;
    if let Item::Host(nqn, host) = &item {
        if !exists {
            check_host(host)?;
        }
        keys.extend(implied_keys(served, (nqn, host), &keys, must_exist));
    }
    let (name, value) = item.key();
    if must_exist && !exists {
        return Err(Refusal::missing(&item));
    } else if let Some((key, _)) =
        keys.iter().find(|it| [name, "host", "namespace"].contains(&&*it.0))
    {
        return Err(Refusal::Invalid(format!(
            "{key}: this is set by the call's path, not by its body"
        )));
    }
    // A listener may be named by where it has been bound.
    let name = (!exists).then(|| (name.to_owned(), value));
    let namespace = if let Item::Namespace(nqn, id) = item { Some((nqn, id)) } else { None };
    Ok((vec![Edit::Set(table, name.into_iter().chain(keys).collect())], namespace))
}

fn check_host(host: &Nqn) -> Result<(), Refusal> {
    let checked = config::host_nqn(host.as_str());
    checked.map(drop).map_err(|fault| Refusal::Invalid(format!("host {host}: {fault}")))
}

/// What follows from the keys that a call gives to a host's table. A host that is added with no
/// word on its key gets the key files that it has in other subsystems, if those agree.
fn implied_keys(served: &Served, (nqn, host): (&Nqn, &Nqn), keys: &Keys, is_patch: bool) -> Keys {
    const CONTROLLER: &str = "dhchap_controller_key_file";
    let given = |name: &str| keys.iter().find(|it| it.0 == name).map(|it| &it.1);
    match (given("dhchap_key_file"), given("allow_no_key")) {
        (Some(Value::String(_)), None) => return vec![("allow_no_key".into(), Value::Null)],
        (None, None) if !is_patch => {}
        _ => return Keys::new(),
    }
    let own = served.config.subsystem(nqn).and_then(|it| it.grants.get(host));
    let mut others = served.config.key_files_of(host);
    let Some(files) = others.next().filter(|&first| others.all(|it| it == first)) else {
        return Keys::new();
    };
    if own.is_some_and(|it| it.key_files.is_some() || it.allow_no_key) {
        return Keys::new();
    }
    let controller = files.controller.as_ref().filter(|_| given(CONTROLLER).is_none());
    let paths = [("dhchap_key_file", Some(&files.host)), (CONTROLLER, controller)];
    let key = |(name, path): (&str, Option<&PathBuf>)| {
        Some((name.to_owned(), path?.to_string_lossy().into()))
    };
    paths.into_iter().filter_map(key).collect()
}

/// What suggests that a call which has succeeded was mistyped.
pub fn doubt(served: &Served, action: &Action) -> Option<String> {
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
fn locate(served: &Served, item: &Item) -> Result<(Table, bool), Refusal> {
    let at = |found: Option<usize>, count, table: &dyn Fn(usize) -> Table| {
        (table(found.unwrap_or(count)), found.is_some())
    };
    Ok(match item {
        Item::Listener(_) if served.config.listens_by_default => (Table::Listener(0), false),
        Item::Listener(address) => {
            at(listener(served, address), served.endpoints.len(), &Table::Listener)
        }
        Item::Referral(address) => {
            let all = &served.config.referrals;
            at(all.iter().position(|it| it == address), all.len(), &Table::Referral)
        }
        Item::Subsystem(nqn) => at(served.position(nqn), served.exports.len(), &Table::Subsystem),
        Item::Host(nqn, host) => {
            let (subsystem, own) = served.named(nqn)?;
            let hosts = if let Access::Hosts(hosts) = &own.access { &hosts[..] } else { &[] };
            at(hosts.iter().position(|it| it == host), hosts.len(), &|index| Table::Host {
                subsystem,
                index,
            })
        }
        Item::Namespace(nqn, id) => {
            let (subsystem, own) = served.named(nqn)?;
            let found = own.namespaces.iter().position(|it| it.id == *id);
            at(found, own.namespaces.len(), &|index| Table::Namespace { subsystem, index })
        }
    })
}

/// The listener that was given this address, or is bound to it.
fn listener(served: &Served, address: &Address) -> Option<usize> {
    served.config.listeners.iter().position(|it| it.0 == *address).or_else(|| {
        let meant = address.resolve().ok()?;
        served.endpoints.iter().position(|own| own.iter().any(|it| meant.contains(it)))
    })
}

/// The ID of the namespace that has this path already, so that the call can be repeated. Or else
/// one that was never used.
fn id_for(served: &Served, nqn: &Nqn, keys: &Keys) -> Result<u32, Refusal> {
    let (_, subsystem) = served.named(nqn)?;
    let folder = served.config.file.as_deref().and_then(Path::parent).unwrap_or(Path::new("/"));
    let path = keys
        .iter()
        .find(|it| it.0 == "path")
        .and_then(|it| it.1.as_str())
        .map(|it| folder.join(it));
    let same =
        subsystem.namespaces.iter().find(|it| path.is_some() && it.path() == path.as_deref());
    if let Some(same) = same {
        return Ok(same.id);
    }
    let (id, configured) = (served.unused_id(nqn)?, subsystem.namespaces.iter().map(|it| it.id));
    let highest = configured.chain(subsystem.granted_ids().map(|it| it.1)).max().unwrap_or(0);
    // The other target may not know the IDs that this one once had.
    if id != highest + 1 && keys.iter().any(|it| it.0 == "reservations") {
        return Err(anyhow!(
            "{nqn} has had other namespaces here, so the other target may choose another ID. Give \
             both the same --id: {id} for a new namespace"
        )
        .into());
    }
    Ok(id)
}

pub fn with_ana(
    served: &Served,
    AnaChange { group, state, listener: address }: &AnaChange,
) -> Result<Config, Refusal> {
    let state: AnaState = state.parse().map_err(Refusal::Invalid)?;
    if served.config.namespaces().all(|it| it.ana_group != *group) {
        return Err(anyhow!("no namespace has ana_group {group}. See `farblockd status`").into());
    }
    let only = address.as_ref().map(|text| {
        let address = text.parse().map_err(|error| Refusal::Invalid(format!("{error}")))?;
        listener(served, &address).ok_or_else(|| Refusal::missing(&Item::Listener(address)))
    });
    let (only, mut config) = (only.transpose()?, served.config.clone());
    for (index, (_, states)) in config.listeners.iter_mut().enumerate() {
        if only.is_none_or(|only| only == index) {
            states.insert(*group, state);
            states.retain(|_, state| *state != AnaState::Optimized);
        }
    }
    Ok(config)
}

fn ana_edits(served: &Served, new: &Config) -> Vec<Edit> {
    let pairs = served.config.listeners.iter().zip(&new.listeners).enumerate();
    let edit = |(index, (_, (address, states))): (usize, (_, &Listener))| {
        let groups = |state| {
            let groups = Vec::from_iter(states.iter().filter(|it| *it.1 == state).map(|it| *it.0));
            if groups.is_empty() { Value::Null } else { groups.into() }
        };
        let address =
            new.listens_by_default.then(|| ("address".into(), json!(address.to_string())));
        Edit::Set(
            Table::Listener(index),
            address
                .into_iter()
                .chain(ANA_KEYS.map(|(key, state)| (key.into(), groups(state))))
                .collect(),
        )
    };
    pairs.filter(|(_, (old, new))| old != new).map(edit).collect()
}
