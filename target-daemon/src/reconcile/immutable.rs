//! The keys that cannot change while the daemon runs.

use anyhow::{Result, bail, ensure};
use farblock_target_core::export::{NamespaceExport, SubsystemExport};
use uuid::Uuid;

use super::served::Served;
use crate::config::{Config, Namespace, Subsystem};

/// The first key that differs.
fn changed<const N: usize>(keys: [(&'static str, bool); N]) -> Option<&'static str> {
    keys.into_iter().find(|it| it.1).map(|it| it.0)
}

pub fn check_top(old: &Config, new: &Config) -> Result<()> {
    if let Some((old, new)) = old.metrics_address.zip(new.metrics_address) {
        ensure!(
            old == new || old.port() != new.port() || old.port() == 0,
            "`metrics_address` cannot keep its port and change its address at once. Remove the \
             key and reload first"
        );
    }
    let keys = [
        ("state_dir", old.locations.state_dir()? != new.locations.state_dir()?),
        ("control_socket", old.locations.control_socket()? != new.locations.control_socket()?),
        ("cores", old.cores != new.cores),
        ("buffer_memory", old.buffer_memory != new.buffer_memory),
        ("max_connections", old.max_connections != new.max_connections),
        ("max_host_connections", old.max_host_connections != new.max_host_connections),
        ("host_timeout", old.host_timeout != new.host_timeout),
        ("drive_timeout", old.drive_timeout != new.drive_timeout),
        ("user", old.user != new.user),
    ];
    let Some(key) = changed(keys) else { return Ok(()) };
    bail!("`{key}` cannot change while the daemon runs. Restart it, or undo that edit")
}

pub fn check_subsystem(all: &Served, served: &SubsystemExport, wanted: &Subsystem) -> Result<()> {
    let was_promotable = all.config.subsystem(&served.nqn).is_some_and(|it| it.is_promotable);
    let ids = wanted.controller_ids.as_ref().unwrap_or(&SubsystemExport::CONTROLLER_IDS);
    let keys = [
        ("serial", wanted.serial.as_ref().is_some_and(|serial| *serial != served.serial)),
        ("model", wanted.model != served.model),
        ("controller_ids", *ids != served.controller_ids),
        ("promotable", wanted.is_promotable != was_promotable),
    ];
    let Some(key) = changed(keys) else { return Ok(()) };
    bail!(
        "the `{key}` of {} cannot change while it is served. Remove it and add it again, or \
         restart",
        served.nqn
    )
}

pub fn check_namespace(old: &Namespace, export: &NamespaceExport, new: &Namespace) -> Result<()> {
    let keys = [
        ("block_size", new.block_bytes.is_some_and(|it| it != export.geometry.block_bytes)),
        ("uuid", new.uuid.is_some_and(|it| it != export.uuid)),
        ("nguid", new.nguid.is_some_and(|it| it != Uuid::from_bytes(export.nguid))),
        ("read_only", new.read_only != old.read_only),
        ("write_cache", new.write_cache != old.write_cache),
        ("ana_group", new.ana_group != old.ana_group),
        ("reservations", new.shared_reservations != old.shared_reservations),
    ];
    let Some(key) = changed(keys) else { return Ok(()) };
    bail!("hosts rely on its `{key}`. Remove it and add it again, or restart")
}
