//! Refusing exports that no host could use, that would reach past their memory, or that would change
//! what a connected host relies on.

use std::collections::BTreeSet;

use farblock_nvme::Nqn;

use crate::export::{NamespaceExport, Storage, SubsystemExport};
use crate::namespace::Namespace;
use crate::reservations::store::ReservationStore;
use crate::subsystem::config::ConfigSnapshot;

pub(crate) fn check_exports(
    exports: &[SubsystemExport],
    served: &ConfigSnapshot,
) -> Result<(), String> {
    let mut names = BTreeSet::from([Nqn::discovery()]);
    for SubsystemExport { nqn, model, namespaces, controller_ids, terms, .. } in exports {
        let is_valid = |id| SubsystemExport::CONTROLLER_IDS.contains(id);
        let before = served.subsystems.get(nqn);
        let has_valid_ends = is_valid(controller_ids.start()) && is_valid(controller_ids.end());
        if controller_ids.is_empty() || !has_valid_ends {
            return Err(format!("{nqn} needs controller IDs within 1 to 65519"));
        } else if terms.hashes.is_empty() || terms.groups.is_empty() {
            return Err(format!("{nqn} needs at least one hash and one group"));
        } else if !names.insert(nqn.clone()) {
            return Err(format!("the name {nqn} is taken. Give each subsystem its own"));
        } else if let Some(old) = before.map(|it| &it.export)
            && (&old.model, &old.controller_ids) != (model, controller_ids)
        {
            return Err(format!("{nqn} must keep its model and controller IDs while it is served"));
        }
        let mut ids = BTreeSet::new();
        for export @ NamespaceExport { id, .. } in namespaces {
            let checked = match before.and_then(|it| it.same_as(export)) {
                _ if !ids.insert(id) => Err("needs an ID of its own"),
                Some(before) => check_change(before, export),
                None => check_namespace(export, export.storage.as_ref()),
            };
            checked.map_err(|fault| format!("namespace {id} of {nqn} {fault}"))?;
        }
    }
    Ok(())
}

fn check_change(before: &Namespace, export: &NamespaceExport) -> Result<(), &'static str> {
    let fixed = |it: &NamespaceExport| {
        (it.nguid, it.geometry.block_bytes, it.read_only, it.write_cache, it.ana_group)
    };
    if fixed(&before.export) != fixed(export) {
        return Err("can change only in label, size and limits while it is served");
    }
    check_namespace(export, before.state.access().storage.as_deref())
}

pub(crate) fn check_namespace(
    export: &NamespaceExport,
    storage: Option<&Storage>,
) -> Result<(), &'static str> {
    let NamespaceExport { id, geometry, ana_group, .. } = export;
    let max_bytes = storage.and_then(|storage| storage.backend.abilities().max_bytes);
    let room = max_bytes.unwrap_or(i64::MAX as u64);
    let store_bytes =
        storage.and_then(|it| it.reservations.as_ref()?.backend.abilities().max_bytes);
    if !(1..=NamespaceExport::MAX_ID).contains(id) {
        Err("needs an ID from 1 to 65536")
    } else if check_group(*ana_group).is_err() {
        Err("needs an ANA group from 1 to 128")
    } else if !geometry.block_bytes.is_power_of_two()
        || !(512..=65_536).contains(&geometry.block_bytes)
    {
        Err("needs a block size that is a power of two, from 512 to 65536")
    } else if !(1..=room / u64::from(geometry.block_bytes)).contains(&geometry.blocks) {
        Err("needs at least one block, and no more than its storage holds")
    } else if store_bytes.is_some_and(|bytes| bytes < ReservationStore::BYTES as u64) {
        Err("needs a larger store for its reservations")
    } else {
        Ok(())
    }
}

pub(crate) fn check_group(group: u32) -> Result<(), String> {
    let max = NamespaceExport::MAX_ANA_GROUP;
    if !(1..=max).contains(&group) {
        return Err(format!("ANA groups go from 1 to {max}, not {group}"));
    }
    Ok(())
}
