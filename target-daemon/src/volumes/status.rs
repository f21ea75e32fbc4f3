//! Reports on pools, volumes and snapshots. None waits for a change or a drive.

use std::path::PathBuf;

use anyhow::Result;
use farblock_target_api::routes::VolumeQuery;
use farblock_target_api::status::{Caps, DefinedHost};
use farblock_target_api::volume::{Name, Pool, Volume};
use farblock_target_api::{Error, Outcome};
use farblock_target_core::export::SubsystemExport;

use super::catalog::{Image, PoolEntry, State};
use super::serve::export;
use super::{Volumes, with_code};
use crate::config::{self, PoolSource};
use crate::pool::Space;

/// The part of a pool's data or metadata from which it is worth a warning.
const NEARLY_FULL: f64 = 0.8;

/// The subsystem of a volume or of an exported snapshot, also as a configuration would describe it.
pub struct ServedVolume {
    pub name: Name,
    pub described: config::Subsystem,
    pub export: SubsystemExport,
    pub offline: Option<String>,
    pub used_bytes: Option<u64>,
    pub gateway: Option<u16>,
}

impl Volumes {
    /// The answer to a call that only reads, as JSON.
    pub fn query(&self, query: &VolumeQuery) -> Result<String, Error> {
        let all = |is_meant: &dyn Fn(&Name) -> bool| {
            let catalog = self.catalog();
            Vec::from_iter(
                catalog.images.iter().filter(|it| is_meant(it.0)).map(|it| self.report(it.1)),
            )
        };
        let json = match query {
            VolumeQuery::Pools => serde_json::to_string_pretty(&self.pools()),
            VolumeQuery::Volumes => {
                serde_json::to_string_pretty(&all(&|it| it.snapshot().is_none()))
            }
            VolumeQuery::Snapshots(None) => {
                serde_json::to_string_pretty(&all(&|it| it.snapshot().is_some()))
            }
            VolumeQuery::Snapshots(Some(volume)) => {
                let snapshots = all(&|it| it.is_snapshot_of(volume));
                if snapshots.is_empty() {
                    self.get_volume(volume).map_err(with_code)?;
                }
                serde_json::to_string_pretty(&snapshots)
            }
            VolumeQuery::One(name) => {
                serde_json::to_string_pretty(&self.report(&self.get(name).map_err(with_code)?))
            }
        };
        Ok(json.expect("every key is text"))
    }

    pub fn pools(&self) -> Vec<Pool> {
        let catalog = self.catalog();
        let pool = |(name, PoolEntry { source, state }): (&String, &PoolEntry)| {
            let mut it =
                Pool { name: name.clone(), offline: state.clone().err(), ..Pool::default() };
            match **source {
                PoolSource::Lvm { .. } => it.lvm = Some(source.to_string()),
                PoolSource::Directory(_) => it.directory = Some(source.to_string()),
                PoolSource::Rbd { .. } => it.rbd = Some(source.to_string()),
            }
            let Ok(pool) = state else { return it };
            let space = pool.space.lock().unwrap().clone();
            (it.size_bytes, it.used_bytes) = (space.size_bytes, space.used_bytes);
            (it.metadata_used_ratio, it.takes_snapshots) =
                (space.metadata_used_ratio, pool.takes_snapshots());
            it.warnings = space_warnings(&space);
            it.warnings.extend(pool.damage.iter().map(|damage| damage.fault.clone()));
            if let Some((cluster, warnings)) = pool.shared().map(|it| it.gateway.status()) {
                it.cluster = Some(cluster);
                it.warnings.extend(warnings);
                let clashes = catalog.clashes.iter().filter(|it| it.0 == *name);
                it.warnings.extend(clashes.filter_map(|it| catalog.clash(&it.1)));
            }
            for Image { record, .. } in catalog.images_in(name) {
                if record.is_snapshot() {
                    it.snapshots += 1;
                } else {
                    it.volumes += 1;
                    it.provisioned_bytes = it.provisioned_bytes.saturating_add(record.size_bytes);
                }
            }
            it
        };
        catalog.pools.iter().map(pool).collect()
    }

    pub fn served(&self) -> Vec<ServedVolume> {
        let served = |image: &Image| {
            let settings = self.settings_of(&image.pool);
            let (mut export, record) = (export(image, &settings)?, &image.record);
            export.namespaces[0].storage = None;
            let source = config::Source::Path { path: image.pool.path(record), create_bytes: None };
            let (read_only, limits) = (record.is_snapshot(), record.limits());
            let namespace = config::Namespace {
                read_only,
                limits,
                ana_group: export.namespaces[0].ana_group,
                ..config::Namespace::new(record.nsid(), source)
            };
            let mut described =
                config::Subsystem::new(Some(export.nqn.clone()), export.access.clone());
            described.namespaces = [namespace].into_iter().collect();
            let groups = record.hosts.keys().filter_map(|it| it.strip_prefix(config::GROUP_PREFIX));
            described.grantees = groups.map(|it| config::Grantee::Group(it.to_owned())).collect();
            for (host, grant) in &export.grants {
                let key_files = settings.keys.get(host).map(|it| it.0.clone()).unwrap_or_default();
                described.grants.insert(
                    host.clone(),
                    config::Grant { key_files, read_only: grant.read_only, ..Default::default() },
                );
            }
            let (offline, used_bytes) = condition(image);
            let (name, gateway) = (record.name.clone(), image.condition().0);
            Some(ServedVolume { name, described, export, offline, used_bytes, gateway })
        };
        self.catalog().images.values().filter_map(served).collect()
    }

    /// The definitions of each pool in Ceph.
    pub fn shared_hosts(&self) -> Vec<DefinedHost> {
        let mut all = Vec::new();
        for pool in self.shared_pools() {
            let settings = self.settings_of(&pool);
            all.extend(settings.hosts.iter().map(|host| {
                let (files, grant) = &settings.keys[&host.nqn];
                let shown =
                    |file: &Option<PathBuf>| file.as_ref().map(|it| it.display().to_string());
                DefinedHost {
                    nqn: host.nqn.to_string(),
                    name: host.name.clone(),
                    groups: host.groups.clone(),
                    key_file: shown(&files.dhchap),
                    controller_key_file: shown(&files.controller),
                    tls_key_file: shown(&files.tls),
                    pool: Some(pool.name.clone()),
                    key_error: grant.suspended.clone(),
                    rotating: grant.keys.is_rotating(),
                    controllers: 0,
                    old_key_controllers: 0,
                }
            }));
        }
        all
    }

    /// A sentence for each deleted file of which the daemon has the last copy.
    pub fn kept_files(&self) -> Vec<String> {
        let catalog = self.catalog();
        let names =
            catalog.images.values().filter(|it| it.has_last_copy()).map(|it| &it.record.name);
        names.map(|name| format!("the deleted file of {name} is no longer kept")).collect()
    }

    /// How many descriptors the volumes have open.
    pub fn descriptors(&self) -> usize {
        self.catalog().open_images()
    }

    /// The answer to a change, with the status of each of `names` that exists.
    pub(super) fn outcome<'a>(
        &self,
        changes: Vec<String>,
        names: impl IntoIterator<Item = &'a Name>,
    ) -> Outcome {
        let catalog = self.catalog();
        let volumes = Vec::from_iter(
            names.into_iter().filter_map(|name| Some(self.report(catalog.images.get(name)?))),
        );
        let offline =
            |it: &Volume| Some(format!("{} is offline: {}", it.name, it.offline.as_ref()?));
        Outcome {
            changes,
            warnings: volumes.iter().filter_map(offline).collect(),
            volumes,
            namespace: None,
        }
    }

    fn report(&self, image: &Image) -> Volume {
        let (Image { record, pool, .. }, (offline, used_bytes)) = (image, condition(image));
        let connected = self.target.connected_hosts(&record.nqn(), record.nsid());
        let settings = self.settings_of(pool);
        let named = |host: &String| {
            Some((host.clone(), settings.hosts.get(&host.parse().ok()?)?.name.clone()?))
        };
        Volume {
            host_names: record.hosts.keys().filter_map(named).collect(),
            name: record.name.clone(),
            pool: pool.name.clone(),
            nqn: record.nqn().to_string(),
            nsid: record.nsid(),
            uuid: record.uuid,
            path: pool.path(record).display().to_string(),
            size_bytes: record.size_bytes,
            used_bytes,
            block_size: record.block_size,
            shared: record.shared,
            hosts: record.hosts.clone(),
            connected_hosts: connected.iter().map(ToString::to_string).collect(),
            caps: Caps { max_iops: record.max_iops, max_bandwidth: record.max_bandwidth },
            labels: record.labels.clone(),
            origin: record.origin.clone(),
            created: humantime::format_rfc3339_seconds(record.created).to_string(),
            group: if let State::Shared(it) = &image.state { Some(it.paths.group) } else { None },
            gateway: image.condition().0,
            offline,
        }
    }
}

/// Why an image is offline, or else what it has allocated.
fn condition(image: &Image) -> (Option<String>, Option<u64>) {
    let used_bytes =
        if let State::Open(device) = &image.state { device.used_bytes() } else { None };
    (image.condition().1, used_bytes)
}

/// These hold no figures, so that each is logged once.
pub fn space_warnings(space: &Space) -> Vec<String> {
    let data = space.used_bytes as f64 / space.size_bytes.max(1) as f64;
    let ratios = [("space", data), ("room for metadata", space.metadata_used_ratio)];
    let nearly_full = ratios.into_iter().filter(|(_, ratio)| *ratio >= NEARLY_FULL);
    let warning =
        |(what, _)| format!("it is running out of {what}. Grow it, or delete snapshots or volumes");
    nearly_full.map(warning).chain(space.fault.clone()).collect()
}
