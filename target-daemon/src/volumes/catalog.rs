//! The pools and their images, in memory, and finding one that a call names.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex, RwLockReadGuard};

use anyhow::{Result, bail, ensure};
use arc_swap::ArcSwapOption;
use farblock_nvme::Nqn;
use farblock_target_api::ErrorCode::{self, NotFound, PoolOffline};
use farblock_target_api::volume::Name;
use farblock_target_api::{Error, Flags};
use uuid::Uuid;

use super::device::{Device, Outage};
use super::follow::Placement;
use super::{Settings, Volumes, invalid};
use crate::config::PoolSource;
use crate::pool::{Damage, Pool, Record, Space};

#[derive(Default)]
pub struct Catalog {
    pub pools: BTreeMap<String, PoolEntry>,
    pub images: BTreeMap<Name, Image>,
    /// The names that a pool in Ceph has too, which are served but cannot be managed here.
    pub clashes: BTreeSet<(String, Name)>,
}

pub struct PoolEntry {
    /// The pool's watcher ends when this is dropped.
    pub source: Arc<PoolSource>,
    /// The pool, or why it is offline.
    pub state: Result<Arc<OpenPool>, String>,
}

#[derive(derive_more::Deref)]
pub struct OpenPool {
    pub name: String,
    #[deref(forward)]
    pub storage: Box<dyn Pool>,
    pub damage: Vec<Damage>,
    pub space: Mutex<Space>,
    /// The drafts and replaced images that could not be deleted yet.
    pub garbage: Mutex<Vec<Record>>,
    /// For a pool in Ceph, its own hosts.
    pub hosts: ArcSwapOption<Settings>,
    /// For a pool in Ceph, its subsystems. Its follower holds this while it changes them.
    pub subsystems: Mutex<HashSet<Nqn>>,
}

/// A volume or a snapshot.
#[derive(Clone)]
pub struct Image {
    pub record: Arc<Record>,
    pub pool: Arc<OpenPool>,
    pub state: State,
}

#[derive(Clone)]
pub enum State {
    /// It has no subsystem, as a snapshot that no host may read.
    Closed,
    Open(Arc<Device>),
    Offline(Arc<Outage>),
    /// Its pool is in Ceph, and the thread of its group opens it at one gateway.
    Shared(Placement),
}

impl Image {
    pub fn closed(record: Record, pool: &Arc<OpenPool>) -> Self {
        Self { record: record.into(), pool: pool.clone(), state: State::Closed }
    }

    /// Whether its file has been deleted, and lives on only while the daemon keeps it open.
    pub fn has_last_copy(&self) -> bool {
        matches!(&self.state, State::Offline(outage) if outage.has_last_copy())
    }

    /// The gateway that serves it, and why hosts cannot use it if they cannot.
    pub fn condition(&self) -> (Option<u16>, Option<String>) {
        match (&self.state, self.pool.shared()) {
            (State::Offline(outage), _) => (None, Some(outage.reason.clone())),
            (State::Shared(it), Some(pool)) => {
                pool.gateway.condition(self.record.uuid, it.paths.group)
            }
            _ => (None, None),
        }
    }

    pub fn require_online(&self) -> Result<()> {
        let Some(reason) = self.condition().1 else { return Ok(()) };
        bail!("{} is offline: {reason}", self.record.name)
    }
}

impl OpenPool {
    pub fn require_snapshots(&self) -> Result<()> {
        let message = format!(
            "the folder of pool {} has no reflinks, so it cannot hold snapshots. Use a folder on XFS \
             or btrfs, or an LVM thin pool",
            self.name
        );
        ensure!(self.takes_snapshots(), ErrorCode::SnapshotsUnsupported.with(message));
        Ok(())
    }
}

impl Catalog {
    pub fn snapshots_of(&self, volume: &Name) -> impl Iterator<Item = &Image> {
        let from_here = self.images.range(volume..).skip_while(move |(name, _)| *name == volume);
        from_here.take_while(|(name, _)| name.is_snapshot_of(volume)).map(|(_, image)| image)
    }

    pub fn images_in(&self, pool: &str) -> impl Iterator<Item = &Image> {
        self.images.values().filter(move |image| image.pool.name == pool)
    }

    /// Adds images of a pool in Ceph, and gives back those whose names another pool has. Another
    /// gateway cannot know this one's own pools.
    pub fn add_shared(
        &mut self,
        pool: &str,
        mut images: BTreeMap<Name, Image>,
    ) -> BTreeMap<Name, Image> {
        let is_foreign = |name: &Name| self.images.get(name).is_some_and(|it| it.pool.name != pool);
        let free = Vec::from_iter(
            images.extract_if(.., |name, _| !is_foreign(name) && !is_foreign(&name.volume())),
        );
        self.images.extend(free);
        self.clashes.retain(|it| it.0 != pool);
        self.clashes.extend(images.keys().map(|name| (pool.to_owned(), name.clone())));
        images
    }

    /// A warning if a pool in Ceph has this name too.
    pub fn clash(&self, name: &Name) -> Option<String> {
        let (pool, _) =
            self.clashes.iter().find(|it| it.1 == *name && self.pools.contains_key(&it.0))?;
        let other = &self.images.get(&name.volume())?.pool.name;
        Some(format!(
            "pools {other} and {pool} both have {name}, and commands here reach only the first. \
             Manage the other at another gateway, or delete one"
        ))
    }

    /// Whether every image of every pool is known.
    pub fn is_whole(&self) -> bool {
        let is_damaged = |pool: &OpenPool| {
            pool.shared().is_some_and(|it| it.gateway.store.catalog().has_damaged_image())
        };
        self.pools.values().all(|it| {
            it.state.as_ref().is_ok_and(|pool| pool.damage.is_empty() && !is_damaged(pool))
        })
    }

    pub fn open_images(&self) -> usize {
        self.images.values().filter(|image| matches!(image.state, State::Open(_))).count()
    }
}

impl Volumes {
    pub(super) fn catalog(&self) -> RwLockReadGuard<'_, Catalog> {
        self.catalog.read().unwrap()
    }

    /// Gives `None` only if there is surely no such image.
    pub(super) fn find(&self, name: &Name) -> Result<Option<Image>> {
        let catalog = self.catalog();
        if let Some(image) = catalog.images.get(name) {
            return Ok(Some(image.clone()));
        }
        let mut damage = catalog.pools.values().flat_map(|it| &it.state).flat_map(|it| &it.damage);
        if let Some(Damage { fault, .. }) = damage.find(|it| it.name.as_ref() == Some(name)) {
            bail!(
                "the record of {name} is damaged: {fault}. Mend it or move the image out of the pool, and restart farblockd"
            );
        }
        // A snapshot is in the pool of its volume.
        let is_placed = catalog.images.contains_key(&name.volume());
        let offline =
            catalog.pools.iter().find_map(|(pool, it)| Some((pool, it.state.as_ref().err()?)));
        match offline.filter(|_| !is_placed) {
            Some((pool, reason)) => bail!(PoolOffline.with(format!(
                "cannot tell whether {name} exists, since pool {pool} is offline: {reason}. If that \
                 pool is gone for good, run `farblockd pool remove {pool}`"
            ))),
            None => Ok(None),
        }
    }

    pub(super) fn get(&self, name: &Name) -> Result<Image> {
        Ok(self.find(name)?.ok_or_else(|| not_found(name))?)
    }

    pub(super) fn get_volume(&self, name: &Name) -> Result<Image> {
        require_volume_name(name)?;
        self.get(name)
    }

    pub(super) fn get_snapshot(&self, name: &Name) -> Result<Image> {
        ensure!(
            name.snapshot().is_some(),
            invalid(format!("name a snapshot, as in {name}@monday"))
        );
        self.get(name)
    }

    /// The pool with this name, or else the only one.
    pub(super) fn pool(&self, name: Option<&str>) -> Result<Arc<OpenPool>> {
        let pools = &self.catalog().pools;
        let (name, entry) = match name {
            Some(name) => pools.get_key_value(name).ok_or_else(|| {
                NotFound.with(format!("there is no pool {name:?}. See `farblockd pool list`"))
            })?,
            None if pools.len() > 1 => {
                let names = Vec::from_iter(pools.keys().cloned()).join(", ");
                bail!(invalid(format!("there are several pools. Give --pool with one of {names}")))
            }
            None => pools.first_key_value().ok_or_else(|| {
                NotFound.with("there is no pool yet. Add one with `farblockd pool add`")
            })?,
        };
        let offline = |reason| PoolOffline.with(format!("pool {name} is offline: {reason}"));
        Ok(entry.state.clone().map_err(offline)?)
    }

    /// Refuses to take an image away from hosts, unless `force` is set. That gives a warning.
    pub(super) fn check_unused(&self, image: &Image, flags: Flags) -> Result<Option<String>> {
        let usage = match (&image.state, image.pool.shared()) {
            (State::Shared(_), Some(pool)) => pool.usage(&image.record)?,
            _ => self.usage_here(&image.record),
        };
        self.check_usage(image, usage, flags)
    }

    /// A host that is connected to an image at this daemon, and whether the image is reserved here.
    pub(super) fn usage_here(&self, record: &Record) -> (Option<String>, bool) {
        let (nqn, nsid) = (record.nqn(), record.nsid());
        let is_reserved = self.target.reservations(&nqn, nsid).is_some_and(|it| it.held.is_some());
        (self.target.connected_hosts(&nqn, nsid).first().map(Nqn::to_string), is_reserved)
    }

    pub(super) fn check_usage(
        &self,
        image: &Image,
        usage: (Option<String>, bool),
        flags: Flags,
    ) -> Result<Option<String>> {
        let name = &image.record.name;
        let user = match usage {
            (Some(host), _) => {
                format!("{}, which is connected", self.settings_of(&image.pool).title(&host))
            }
            (None, true) => "a host that has reserved it".to_owned(),
            (None, false) => return Ok(None),
        };
        let advice = "Detach it there first, or give --force (force=true in the API)";
        let refusal =
            ErrorCode::NamespaceInUse.with(format!("{name} is in use by {user}. {advice}"));
        ensure!(flags.force, refusal);
        Ok(Some(format!("this takes {name} away from {user}")))
    }

    /// Keeps a snapshot from being deleted until the result is dropped. Hold the change lock.
    pub(super) fn pin(&self, snapshot: &Image) -> Arc<Uuid> {
        let (pin, mut pins) = (Arc::new(snapshot.record.uuid), self.pins.lock().unwrap());
        pins.retain(|pin| pin.strong_count() > 0);
        pins.push(Arc::downgrade(&pin));
        pin
    }

    pub(super) fn is_pinned(&self, record: &Record) -> bool {
        self.pins
            .lock()
            .unwrap()
            .iter()
            .any(|pin| pin.upgrade().is_some_and(|it| *it == record.uuid))
    }
}

pub fn require_volume_name(name: &Name) -> Result<()> {
    ensure!(
        name.snapshot().is_none(),
        invalid(format!("{name} is a snapshot's name, and this takes a volume's"))
    );
    Ok(())
}

/// Such as `volume db`.
pub fn titled(name: &Name) -> String {
    format!("{} {name}", kind(name))
}

fn kind(name: &Name) -> &'static str {
    if name.snapshot().is_some() { "snapshot" } else { "volume" }
}

fn not_found(name: &Name) -> Error {
    NotFound.with(format!("there is no {}. See `farblockd {} list`", titled(name), kind(name)))
}
