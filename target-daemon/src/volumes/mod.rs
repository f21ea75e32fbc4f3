//! Volumes and snapshots: what the pools hold, and the subsystem that serves each.
//!
//! A volume is in no configuration file. Its pool has its record, and a change touches only that
//! record and that one subsystem, however many there are. One change is made at a time, beside any
//! change of the configuration, and the status never waits for one.
//!
//! | Module | Job |
//! |---|---|
//! | `catalog` | What there is, in memory |
//! | `pools`, `watch` | Opening pools, and keeping an eye on them |
//! | `device`, `serve` | Opening an image, and giving the target its subsystem |
//! | `follow`, `shared` | Pools in Ceph: serving what any gateway changes, and locking for a change |
//! | `definitions` | The names, groups and keys that the configuration gives to hosts |
//! | `draft` | Making new images exist, all of them or none |
//! | `create`, `update`, `hosts`, `snapshot`, `rollback`, `delete` | One kind of call each |
//! | `export`, `import`, `diff` | Backups, and their format |
//! | `status` | Reports |

mod catalog;
mod create;
mod definitions;
mod delete;
mod device;
pub mod diff;
mod draft;
mod export;
mod follow;
mod hosts;
mod import;
mod pools;
mod rollback;
mod serve;
mod shared;
mod snapshot;
mod status;
mod update;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, RwLock, Weak};
use std::time::Duration;

use anyhow::{Result, ensure};
use arc_swap::ArcSwap;
use farblock_nvme::Nqn;
use farblock_target_api::volume::VolumeAction;
use farblock_target_api::{Error, ErrorCode, Flags, Outcome};
use farblock_target_core::Target;
use farblock_target_core::export::{self as target, Grant};
use tracing::{info, warn};
use uuid::Uuid;

use self::catalog::Catalog;
pub use self::pools::{NewPools, inspect_pools};
pub use self::status::ServedVolume;
use crate::config::{Hosts, KeyFiles};

pub struct Volumes {
    target: Arc<Target>,
    state_dir: PathBuf,
    settings: ArcSwap<Settings>,
    /// This is never held over I/O.
    catalog: RwLock<Catalog>,
    /// Held during each change, including those that `watch` makes.
    change_lock: Mutex<()>,
    /// The UUIDs of the snapshots that exports and imports are reading.
    pins: Mutex<Vec<Weak<Uuid>>>,
}

/// What the configuration decides for all volumes.
#[derive(Default, PartialEq)]
pub struct Settings {
    pub hosts: Hosts,
    /// The same hosts, with their keys.
    pub definitions: Arc<target::Hosts>,
    /// The keys of each host that has some in a subsystem, and none in its definition.
    pub keys: BTreeMap<Nqn, (KeyFiles, Grant)>,
    /// If these are the hosts of a pool in Ceph, those that have been deleted from it.
    pub deleted_hosts: Option<BTreeSet<Nqn>>,
    pub offline_timeout: Duration,
    /// How many images fit under the limit on open files.
    pub max_open: usize,
}

impl Volumes {
    /// Volumes with no pools yet.
    pub fn new(target: Arc<Target>, state_dir: PathBuf, settings: Settings) -> Arc<Self> {
        let (catalog, change_lock, pins) = Default::default();
        let settings = ArcSwap::from_pointee(settings);
        Arc::new(Self { target, state_dir, settings, catalog, change_lock, pins })
    }

    pub fn change(&self, action: &VolumeAction, flags: Flags) -> Result<Outcome, Error> {
        answer(self.dispatch(action, flags), flags)
    }

    fn dispatch(&self, action: &VolumeAction, flags: Flags) -> Result<Outcome> {
        use VolumeAction::*;
        let guard = match action {
            Create(name, it) => Some(
                self.lock_for(&Vec::from_iter(it.from.iter().chain([name])), it.pool.as_deref())?,
            ),
            Update(name, _)
            | Allow(name, ..)
            | Revoke(name, _)
            | Rollback(name, _)
            | Delete(name) => Some(self.lock_for(&[name], None)?),
            Snapshot(names) => Some(self.lock_for(&Vec::from_iter(names), None)?),
            Drain | Undrain | ForgetGateway(..) => None,
        };
        let mut outcome = match action {
            Create(name, volume) => self.create(name, volume, flags),
            Update(name, update) => self.update(name, update, flags),
            Allow(name, host, permission) => self.allow(name, host, *permission, flags),
            Revoke(name, host) => self.revoke(name, host, flags),
            Snapshot(names) => self.snapshot(names, flags),
            Rollback(name, rollback) => self.rollback(name, rollback, flags),
            Delete(name) => self.delete(name, flags),
            Drain => self.drain(flags),
            Undrain => Ok(self.undrain(flags)),
            ForgetGateway(pool, number) => self.forget_gateway(pool, *number, flags),
        }?;
        if let Update(name, _) | Allow(name, ..) | Revoke(name, _) | Rollback(name, _) = action
            && let Some(warning) = self.catalog().clash(name)
        {
            // The operator must not think that the host is out of both.
            ensure!(!matches!(action, Revoke(..)) || flags.dry_run, Error::unfinished(&warning));
            outcome.warnings.push(warning);
        }
        let is_repeat = outcome.changes.is_empty() && !flags.dry_run;
        guard.filter(|_| is_repeat).map_or(Ok(()), |it| it.confirm()).map(|()| outcome)
    }
}

/// Logs what a call has done, or gives its error a code.
fn answer(outcome: Result<Outcome>, flags: Flags) -> Result<Outcome, Error> {
    let outcome = outcome.map_err(with_code)?;
    if !flags.dry_run {
        outcome.changes.iter().for_each(|change| info!("changed: {change}"));
        outcome.warnings.iter().for_each(|warning| warn!("{warning}"));
    }
    Ok(outcome)
}

fn with_code(error: anyhow::Error) -> Error {
    let is_full =
        |it: &io::Error| matches!(it.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    let (code, remedy) = match (error.downcast_ref::<Error>(), error.downcast_ref()) {
        (Some(error), _) => (error.code, ""),
        (_, Some(error)) if is_full(error) => {
            (ErrorCode::PoolFull, ". Grow the pool, or delete snapshots or volumes")
        }
        _ => (ErrorCode::Conflict, ""),
    };
    code.with(format!("{error:#}{remedy}"))
}

fn invalid(message: impl ToString) -> Error {
    ErrorCode::InvalidRequest.with(message)
}
