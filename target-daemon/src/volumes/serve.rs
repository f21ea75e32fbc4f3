//! Giving the target the subsystem of each image, and taking it away.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use farblock_nvme::Nqn;
use farblock_target_api::Error;
use farblock_target_core::cluster::controller_ids;
use farblock_target_core::export::{
    Absence, Access, Geometry, Grant, NamespaceExport, SubsystemExport,
};
use tracing::{error, warn};

use super::catalog::{Image, OpenPool, State};
use super::device::{Device, Outage, Remedy};
use super::{Settings, Volumes};
use crate::pool::Record;
use crate::state::{POOLS, nguid_of};
use crate::sys::durable;

/// How long opening images waits for the writes of a daemon that has died. The watcher tries again.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub const NO_DESCRIPTORS: &str = "the limit on open files has no room for another volume. Raise it with \
    `ulimit -n` or LimitNOFILE, and restart";

impl Volumes {
    /// The folder with the reservation stores of a pool's images.
    pub(super) fn stores(&self, pool: &OpenPool) -> PathBuf {
        self.state_dir.join(POOLS).join(pool.id().to_string())
    }

    pub(super) fn store(&self, pool: &OpenPool, record: &Record) -> PathBuf {
        self.stores(pool).join(record.uuid.to_string())
    }

    /// Deletes the store of an image that is gone. If that fails, the next start does it.
    pub(super) fn delete_store(&self, pool: &OpenPool, record: &Record) {
        let store = self.store(pool, record);
        durable::remove(&store)
            .unwrap_or_else(|error| warn!("cannot delete {}: {error}", store.display()));
    }

    /// How many more images can be opened.
    pub(super) fn room(&self) -> usize {
        self.settings.load().max_open.saturating_sub(self.catalog().open_images())
    }

    pub(super) fn check_room(&self) -> Result<()> {
        ensure!(self.room() > 0, NO_DESCRIPTORS);
        Ok(())
    }

    /// Makes the catalog and the target follow these images. Each that is closed and needs a
    /// subsystem is opened, or else is offline. This returns once no host can do what they forbid.
    pub(super) fn serve(&self, mut images: Vec<Image>) -> Result<()> {
        let shared = images.extract_if(.., |it| it.pool.shared().is_some()).map(|it| it.pool);
        let shared = BTreeMap::from_iter(shared.map(|pool| (pool.id(), pool)));
        let served = self.serve_here(images);
        let mut gateways = shared.values().filter_map(|pool| pool.shared());
        served.and(gateways.try_for_each(|it| it.gateway.settle().map(drop)))
    }

    fn serve_here(&self, mut images: Vec<Image>) -> Result<()> {
        let (deadline, mut room) = (Instant::now() + LOCK_TIMEOUT, self.room());
        let mut closed = HashSet::new();
        for image in &mut images {
            if image.record.is_snapshot() && image.record.hosts.is_empty() {
                image.state = State::Closed;
                closed.insert(image.record.nqn());
            } else if let State::Closed = image.state {
                let timeout = deadline.saturating_duration_since(Instant::now());
                image.state = match self.open(image, timeout, &mut room) {
                    Ok(device) => State::Open(device.into()),
                    Err(error) => {
                        offline(&image.record, Outage::new(format!("{error:#}"), Remedy::Retry))
                    }
                };
            }
        }
        let settings = self.settings.load();
        let exports = Vec::from_iter(images.iter().filter_map(|image| export(image, &settings)));
        let entries = images.into_iter().map(|image| (image.record.name.clone(), image));
        self.catalog.write().unwrap().images.extend(entries);
        Ok(self
            .target
            .reconfigure(exports, |nqn| closed.contains(nqn))
            .map_err(Error::unfinished)?)
    }

    fn open(&self, image: &Image, timeout: Duration, room: &mut usize) -> Result<Device> {
        ensure!(*room > 0, NO_DESCRIPTORS);
        let Image { record, pool, .. } = image;
        Device::open(pool, record, &self.store(pool, record), timeout).inspect(|_| *room -= 1)
    }

    /// Removes images from the catalog and the target, which closes them.
    pub(super) fn stop_serving(&self, records: &[Arc<Record>]) -> Result<()> {
        let mut catalog = self.catalog.write().unwrap();
        let removed = Vec::from_iter(records.iter().map(|it| catalog.images.remove(&it.name)));
        drop(catalog);
        drop(removed);
        let nqns = HashSet::<Nqn>::from_iter(records.iter().map(|it| it.nqn()));
        Ok(self.target.reconfigure(Vec::new(), |nqn| nqns.contains(nqn))?)
    }

    /// Makes hosts wait for an image, and lets go of its storage.
    pub(super) fn take_offline(&self, image: Image, outage: Outage) -> Result<()> {
        self.target.take_offline(&image.record.nqn(), image.record.nsid())?;
        self.serve(vec![Image { state: offline(&image.record, outage), ..image }])
    }
}

fn offline(record: &Record, outage: Outage) -> State {
    let (name, reason) = (&record.name, &outage.reason);
    error!(subsystem = %record.nqn(), reason, "{name} is offline: {reason}");
    State::Offline(outage.into())
}

/// BlueStore allocates 4 KiB at a time, and librbd skips a discard of less than 64 KiB.
fn rbd_geometry(record: &Record) -> Geometry {
    let mut geometry = Geometry::plain(record.block_size, record.size_bytes);
    (geometry.physical_block_bytes, geometry.discard_bytes) =
        (record.block_size.max(4 << 10), 64 << 10);
    geometry
}

/// The subsystem of an image, unless it is closed.
pub fn export(
    Image { record, pool, state }: &Image,
    settings: &Settings,
) -> Option<SubsystemExport> {
    let (storage, geometry) = match state {
        State::Closed => return None,
        State::Open(device) => (Some(device.storage.clone()), device.geometry),
        State::Offline(_) => (None, Geometry::plain(record.block_size, record.size_bytes)),
        State::Shared(_) => (None, rbd_geometry(record)),
    };
    let namespace = NamespaceExport {
        label: pool.path(record).display().to_string(),
        nguid: nguid_of(record.uuid).into_bytes(),
        read_only: record.is_snapshot(),
        limits: record.limits(),
        absence: Absence::Offline,
        ..NamespaceExport::new(record.nsid(), record.uuid, storage, geometry)
    };
    let hosts = settings.admitted(record);
    let access = Access::Hosts(hosts.keys().cloned().collect());
    let serial = record.id.simple().to_string().split_off(12);
    let mut export = SubsystemExport::new(record.nqn(), serial, access, vec![namespace]);
    if let State::Shared(placement) = state {
        let namespace = &mut export.namespaces[0];
        (namespace.absence, namespace.ana_group) = (Absence::Standby, placement.ana_group());
        export.controller_ids = controller_ids(placement.slot);
        export.gateways = Some(placement.paths.clone());
    }
    for (host, permission) in hosts {
        let keyed = settings.keys.get(&host).map(|(_, grant)| grant.clone()).unwrap_or_default();
        let grant = Grant { read_only: permission.read_only, ..keyed };
        export.grants.extend((grant != Grant::default()).then_some((host, grant)));
    }
    Some(export)
}
