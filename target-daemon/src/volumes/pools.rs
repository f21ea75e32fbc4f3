//! Opening the configured pools, and letting go of those that leave the configuration.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use farblock_target_api::Flags;
use tracing::{info, warn};
use uuid::Uuid;

use super::Volumes;
use super::catalog::{Image, OpenPool, PoolEntry};
use super::status::space_warnings;
use crate::config::{PoolSource, Pools, VOLUME_PREFIX};
use crate::pool::{self, Damage, Opened, Record};
use crate::state::POOLS;
use crate::sys::durable;

/// How long a start waits for its pools. Those that take longer come online afterwards.
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// A pool that has been opened, and the images that count in it.
pub type Contents = (Arc<OpenPool>, Vec<Record>);

/// The pools that a change of the configuration adds and removes.
#[derive(Default)]
pub struct NewPools {
    added: Vec<(PoolSource, Contents)>,
    removed: Vec<String>,
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
}

/// Refuses pools that a start could not open, and changes nothing.
pub fn inspect_pools(pools: &Pools, state_dir: &Path) -> Result<()> {
    pools.iter().try_for_each(|it| {
        pool::inspect(&it.source, marker(state_dir, &it.source))
            .with_context(|| cannot_use(&it.name, &it.source))
    })
}

fn marker(state_dir: &Path, source: &PoolSource) -> PathBuf {
    let name = Uuid::new_v5(&Uuid::NAMESPACE_OID, source.to_string().as_bytes());
    state_dir.join(POOLS).join(format!("{name}.used"))
}

fn is_same_ceph_pool(a: &PoolSource, b: &PoolSource) -> bool {
    matches!((a, b), (PoolSource::Rbd { .. }, PoolSource::Rbd { .. }))
        && a.to_string() == b.to_string()
}

fn cannot_use(name: &str, source: &PoolSource) -> String {
    format!("cannot use {source} as pool {name}")
}

/// Opens a pool, and deletes what an interrupted change has left in it.
pub fn open(name: &str, source: &PoolSource, state_dir: &Path) -> Result<Contents> {
    let Opened { pool, records, mut damage } = pool::open(name, source, marker(state_dir, source))?;
    let (records, garbage) = sort_out(records, &mut damage);
    let space = Mutex::new(pool.space()?);
    let (name, (kept, hosts, subsystems)) = (name.to_owned(), Default::default());
    let pool = OpenPool { name, storage: pool, damage, space, garbage: kept, hosts, subsystems };
    for record in garbage {
        info!("deleting {}, which an interrupted change has left", pool.path(&record).display());
        pool.discard(&record);
    }
    Ok((pool.into(), records))
}

/// The records that count, and those that were replaced or whose change was never committed.
fn sort_out(records: Vec<Record>, damage: &mut Vec<Damage>) -> (Vec<Record>, Vec<Record>) {
    let uuids = records.iter().map(|it| it.uuid).chain(damage.iter().map(|it| it.uuid));
    let uuids = HashSet::<_>::from_iter(uuids);
    let is_uncommitted = |it: &Record| it.awaits.is_some_and(|uuid| !uuids.contains(&uuid));
    let (mut garbage, mut records): (Vec<_>, Vec<_>) =
        records.into_iter().partition(is_uncommitted);
    records.sort_by_key(|it| (it.created, it.generation));
    let mut newest = BTreeMap::new();
    for record in records.into_iter().rev() {
        match newest.entry(record.name.clone()) {
            Entry::Vacant(entry) => _ = entry.insert(record),
            Entry::Occupied(it)
                if it.get().id == record.id && it.get().generation > record.generation =>
            {
                garbage.push(record)
            }
            Entry::Occupied(it) => {
                let (name, uuid) = (it.key(), record.uuid);
                let fault = format!("the image {} is an older one named {name}", uuid.simple());
                damage.push(Damage { name: Some(name.clone()), uuid, fault });
            }
        }
    }
    (newest.into_values().collect(), garbage)
}

impl Volumes {
    /// Opens `pools`, each on its own thread. One that cannot be opened is offline until it can.
    pub fn start(self: &Arc<Self>, pools: &Pools) -> Result<()> {
        let ((tried, all_tried), deadline) = (mpsc::channel(), Instant::now() + START_TIMEOUT);
        let guard = self.change_lock.lock();
        for it in pools.iter() {
            self.add_pool(&it.name, it.source.clone(), Some(tried.clone()))?;
        }
        drop((guard, tried));
        _ = all_tried.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        Ok(())
    }

    /// Enters a pool as offline, and starts its watcher, which drops `tried` after its first try.
    fn add_pool(
        self: &Arc<Self>,
        name: &str,
        source: PoolSource,
        tried: Option<mpsc::Sender<()>>,
    ) -> Result<()> {
        let entry =
            PoolEntry { source: source.into(), state: Err("it is being opened".to_owned()) };
        let source = Arc::downgrade(&entry.source);
        self.catalog.write().unwrap().pools.insert(name.to_owned(), entry);
        self.update_awaited();
        self.watch(name, source, tried).context("cannot start a thread")
    }

    /// Does all that can be refused of the change from `old` to `new`, and nothing that a host
    /// could notice.
    pub fn prepare_pools(&self, old: &Pools, new: &Pools, flags: Flags) -> Result<NewPools> {
        let mut pools = NewPools::default();
        for it in old.iter().filter(|it| new.get(&it.name) != Some(it)) {
            let images = Vec::from_iter(self.catalog().images_in(&it.name).cloned());
            for image in &images {
                let name = &image.record.name;
                ensure!(
                    flags.force || !image.has_last_copy(),
                    "the daemon has the last copy of the deleted file of {name}, and this would lose \
                     it. Save it as `farblockd volume show {name}` says. Then run `farblockd pool \
                     remove {} --force`",
                    it.name
                );
                pools.warnings.extend(self.check_usage(
                    image,
                    self.usage_here(&image.record),
                    flags,
                )?);
            }
            let kept = format!(
                "the volumes of pool {} are no longer served, and stay in {}",
                it.name, it.source
            );
            pools.warnings.extend((!images.is_empty()).then_some(kept));
            pools.changes.push(format!("remove pool {}", it.name));
            pools.removed.push(it.name.clone());
        }
        for it in new.iter().filter(|it| old.get(&it.name) != Some(it)) {
            let failed = || cannot_use(&it.name, &it.source);
            pools.changes.push(format!("add pool {}: {}", it.name, it.source));
            if let Some(old) = old.iter().find(|old| old.source == it.source) {
                bail!("{} is pool {}. To rename that, remove it first", it.source, old.name);
            } else if let Some(old) =
                old.iter().find(|old| is_same_ceph_pool(&old.source, &it.source))
            {
                bail!(
                    "{} is pool {}. Its name, ceph_conf, ceph_user and lease change only at a restart",
                    it.source,
                    old.name
                );
            } else if flags.dry_run {
                pool::inspect(&it.source, marker(&self.state_dir, &it.source))
                    .with_context(failed)?;
                continue;
            }
            let contents = open(&it.name, &it.source, &self.state_dir).with_context(failed)?;
            self.check_names(&contents.1, &pools.removed).with_context(failed)?;
            pools.warnings.extend(contents.0.require_snapshots().err().map(|it| it.to_string()));
            pools.added.push((it.source.clone(), contents));
        }
        Ok(pools)
    }

    pub fn commit_pools(self: &Arc<Self>, NewPools { added, removed, .. }: NewPools) -> Result<()> {
        if added.is_empty() && removed.is_empty() {
            return Ok(());
        }
        let (_guard, mut outcome) = (self.change_lock.lock(), Ok(()));
        for name in removed {
            let shared = self.shared_pools().into_iter().find(|it| it.name == name);
            outcome = outcome.and(shared.map_or(Ok(()), |pool| self.remove_shared(&pool)));
            let records =
                Vec::from_iter(self.catalog().images_in(&name).map(|it| it.record.clone()));
            outcome = outcome.and(self.stop_serving(&records));
            let entry = self.catalog.write().unwrap().pools.remove(&name);
            // Pools of one name in two Ceph clusters share the file with this gateway's ID.
            let local = entry.iter().filter(|it| !matches!(*it.source, PoolSource::Rbd { .. }));
            local.for_each(|it| _ = durable::remove(&marker(&self.state_dir, &it.source)));
        }
        self.update_awaited();
        for (source, contents) in added {
            outcome = outcome
                .and(self.add_pool(&contents.0.name, source, None))
                .and(self.bring_online(contents));
        }
        outcome
    }

    /// Refuses images whose names are taken, other than in the pools that are `leaving`.
    pub(super) fn check_names(&self, records: &[Record], leaving: &[String]) -> Result<()> {
        let catalog = self.catalog();
        let mut others = records
            .iter()
            .flat_map(|it| [it.name.clone(), it.name.volume()])
            .filter_map(|it| catalog.images.get(&it));
        let Some(other) = others.find(|it| !leaving.contains(&it.pool.name)) else { return Ok(()) };
        bail!(
            "it has a volume named {}, and so has pool {}",
            other.record.name.volume(),
            other.pool.name
        )
    }

    /// Serves the images of a pool that has been opened. Hold the change lock.
    pub(super) fn bring_online(self: &Arc<Self>, (pool, records): Contents) -> Result<()> {
        self.check_names(&records, &[])?;
        if let Some(shared) = pool.shared() {
            let twin = self.shared_pools().into_iter().find(|it| it.id() == pool.id());
            ensure!(
                twin.is_none(),
                "it is pool {} too",
                twin.map(|it| it.name.clone()).unwrap_or_default()
            );
            self.follow(&pool, &shared.gateway).context("cannot start a thread")?;
            if !shared.gateway.await_assignment() {
                self.remove_shared(&pool)?;
                self.catalog.write().unwrap().images.retain(|_, it| !Arc::ptr_eq(&it.pool, &pool));
                bail!("its volumes cannot be read in time. See the log");
            }
        }
        pool.damage.iter().for_each(|damage| warn!("pool {}: {}", pool.name, damage.fault));
        space_warnings(&pool.space.lock().unwrap())
            .iter()
            .for_each(|it| warn!("pool {}: {it}", pool.name));
        if pool.damage.is_empty() {
            self.delete_other_stores(&pool, &records);
        }
        let served = self.serve(records.into_iter().map(|it| Image::closed(it, &pool)).collect());
        let count =
            self.catalog().images_in(&pool.name).filter(|it| !it.record.is_snapshot()).count();
        info!("pool {} is online, with volumes: {count}", pool.name);
        let mut catalog = self.catalog.write().unwrap();
        catalog.pools.entry(pool.name.clone()).and_modify(|entry| entry.state = Ok(pool));
        drop(catalog);
        self.update_awaited();
        served
    }

    fn delete_other_stores(&self, pool: &OpenPool, records: &[Record]) {
        let names = HashSet::<_>::from_iter(records.iter().map(|it| it.uuid.to_string()));
        for entry in fs::read_dir(self.stores(pool)).into_iter().flatten().flatten() {
            if !names.contains(&*entry.file_name().to_string_lossy()) {
                _ = fs::remove_file(entry.path());
            }
        }
    }

    /// While some volumes are unknown, a host that asks for an unknown one must wait. A refusal
    /// would make Linux give up its device.
    pub(super) fn update_awaited(&self) {
        let are_all_known = self.catalog().is_whole();
        self.target.await_subsystems((!are_all_known).then_some(VOLUME_PREFIX));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_replaced_and_uncommitted_images_are_garbage() {
        let new = |name: &str| Record::new(name.parse().unwrap(), 512, 512);
        let awaiting = |name, uuid| {
            let mut record = new(name);
            record.awaits = Some(uuid);
            record
        };
        let (first, namesake) = (new("a"), new("b"));
        let (second, newer) = (first.replaced_by(new("a")), new("b"));
        let (committed, uncommitted) = (awaiting("a@x", second.uuid), awaiting("a@y", Uuid::max()));
        let mut damage = vec![Damage { name: None, uuid: Uuid::new_v4(), fault: String::new() }];
        let unsure = awaiting("c@x", damage[0].uuid);
        let all = [&second, &first, &namesake, &newer, &committed, &uncommitted, &unsure]
            .map(Record::clone);
        let sorted = sort_out(all.into(), &mut damage);
        assert_eq!(
            (sorted, damage.len()),
            ((vec![second, committed, newer, unsure], vec![uncommitted, first]), 2)
        );
    }
}
