//! The thread of each pool. It opens the pool, measures its space, and takes images offline and
//! brings them back.
//!
//! A dead pool can block it for ever. So it holds neither a lock nor the daemon while it only looks.

use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use anyhow::Result;
use farblock_target_core::export::Absence;
use tracing::{debug, error, info, warn};

use super::catalog::{Image, OpenPool, State};
use super::device::{Device, Outage};
use super::serve::NO_DESCRIPTORS;
use super::status::space_warnings;
use super::{Volumes, pools};
use crate::config::PoolSource;
use crate::pool::{Record, Space};

/// The thread pauses for this many times as long as its last round took, within these bounds.
const IDLE_FACTOR: u32 = 100;
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(10);

struct Watcher {
    volumes: Weak<Volumes>,
    name: String,
    /// This is gone once the pool has left the configuration.
    source: Weak<PoolSource>,
    state_dir: PathBuf,
}

enum Finding {
    /// An open image must no longer be served.
    Fault(Outage),
    Opened(Arc<Device>),
    StillOffline(String),
}

impl Volumes {
    pub(super) fn watch(
        self: &Arc<Self>,
        name: &str,
        source: Weak<PoolSource>,
        mut tried: Option<Sender<()>>,
    ) -> io::Result<()> {
        let (volumes, state_dir) = (Arc::downgrade(self), self.state_dir.clone());
        let watcher = Watcher { volumes, name: name.to_owned(), source, state_dir };
        let run = move || {
            // The first round waits for the change that has added the pool.
            watcher.under_lock(|_| ())?;
            loop {
                let start = Instant::now();
                watcher.round()?;
                let is_first = tried.take().is_some();
                let pause = (start.elapsed() * IDLE_FACTOR).clamp(MIN_PAUSE, MAX_PAUSE);
                thread::sleep(if is_first { MIN_PAUSE } else { pause });
            }
        };
        thread::Builder::new().name("watch-pool".into()).spawn::<_, Option<()>>(run).map(drop)
    }

    /// Acts on what the watcher has found, unless the image has changed since.
    fn mend(&self, record: &Arc<Record>, finding: Finding) -> Result<()> {
        let (nqn, nsid, name) = (record.nqn(), record.nsid(), record.name.clone());
        let image = self.get(&name)?;
        let (outage, reason) = match (&image.state, finding) {
            _ if !Arc::ptr_eq(&image.record, record) => return Ok(()),
            (State::Open(_), Finding::Fault(outage)) => return self.take_offline(image, outage),
            (State::Offline(_), Finding::Opened(device)) => {
                let storage = device.storage.clone();
                let served = self.serve(vec![Image { state: State::Open(device), ..image }]);
                self.target.activate(&nqn, nsid, storage)?;
                info!("{name} is online again");
                return served;
            }
            (State::Offline(outage), Finding::StillOffline(reason)) => (outage, reason),
            _ => return Ok(()),
        };
        let has_timed_out = outage.since.elapsed() >= self.settings.load().offline_timeout;
        if has_timed_out && self.target.absence(&nqn, nsid) != Some(Absence::Failed) {
            self.target.fail_offline(&nqn, nsid)?;
            error!(subsystem = %nqn, "{name} has been offline for too long, so its I/O now fails");
        }
        let outage = Outage { reason, since: outage.since, remedy: outage.remedy.clone() };
        self.catalog
            .write()
            .unwrap()
            .images
            .insert(name, Image { state: State::Offline(outage.into()), ..image });
        Ok(())
    }
}

/// Each method gives `None` once the daemon or the pool is gone.
impl Watcher {
    fn under_lock(&self, work: impl FnOnce(&Arc<Volumes>)) -> Option<()> {
        let volumes = self.volumes.upgrade()?;
        let _guard = volumes.change_lock.lock();
        (self.source.strong_count() > 0).then(|| work(&volumes))
    }

    fn round(&self) -> Option<()> {
        let source = PoolSource::clone(&*self.source.upgrade()?);
        let state = self.volumes.upgrade()?.catalog().pools.get(&self.name)?.state.clone();
        match state {
            Ok(pool) => self.look_at(&pool),
            Err(_) => self.open(&source),
        }
    }

    fn open(&self, source: &PoolSource) -> Option<()> {
        let (name, opened) = (&self.name, pools::open(&self.name, source, &self.state_dir));
        self.under_lock(|volumes| {
            let Err(error) = opened.and_then(|contents| volumes.bring_online(contents)) else {
                return;
            };
            let (reason, mut catalog) =
                (format!("{source}: {error:#}"), volumes.catalog.write().unwrap());
            if let Some(Err(old)) = catalog.pools.get_mut(name).map(|entry| &mut entry.state)
                && mem::replace(old, reason.clone()) != reason
            {
                error!(reason, "pool {name} is offline: {reason}");
            }
        })
    }

    fn look_at(&self, pool: &Arc<OpenPool>) -> Option<()> {
        let (measured, mut space) = (pool.space(), pool.space.lock().unwrap());
        let new = measured
            .unwrap_or_else(|error| Space { fault: Some(format!("{error:#}")), ..space.clone() });
        let (before, after) = (space_warnings(&space), space_warnings(&new));
        after
            .iter()
            .filter(|it| !before.contains(it))
            .for_each(|it| warn!("pool {}: {it}", self.name));
        *space = new;
        drop(space);

        let note = |done: Result<()>| done.unwrap_or_else(|error| debug!("{error:#}"));
        if let Some(shared) = pool.shared() {
            note(self.volumes.upgrade()?.share_hosts_with(pool, None).map(drop));
            shared.sweep().unwrap_or_else(|error| warn!("pool {}: {error:#}", self.name));
        }
        let volumes = self.volumes.upgrade()?;
        let catalog = volumes.catalog();
        let names = Vec::from_iter(catalog.images_in(&self.name).map(|it| it.record.name.clone()));
        let is_awaiting = catalog.images_in(&self.name).any(|it| it.record.awaits.is_some());
        drop(catalog);
        let mut room = volumes.room();
        drop(volumes);
        if is_awaiting || !pool.garbage.lock().unwrap().is_empty() {
            self.under_lock(|volumes| note(volumes.tidy(pool)))?;
        }
        // One image at a time, since none can be deleted or opened anew while it is held here.
        for name in names {
            let Some(image) = self.volumes.upgrade()?.catalog().images.get(&name).cloned() else {
                continue;
            };
            let record = image.record.clone();
            if let Some(finding) = self.examine(image, &mut room) {
                self.under_lock(|volumes| note(volumes.mend(&record, finding)))?;
            }
        }
        Some(())
    }

    /// Also gives `None` if all is well. `room` is how many more images may be opened.
    fn examine(&self, Image { record, pool, state }: Image, room: &mut usize) -> Option<Finding> {
        let path = pool.path(&record);
        Some(match state {
            State::Closed | State::Shared(_) => return None,
            State::Open(device) => {
                device.measure(&pool, &record);
                Finding::Fault(device.fault(&path)?)
            }
            State::Offline(outage) if !outage.is_worth_retrying(&path) => {
                Finding::StillOffline(outage.reason.clone())
            }
            State::Offline(_) if *room == 0 => Finding::StillOffline(NO_DESCRIPTORS.into()),
            State::Offline(_) => {
                let store = self.volumes.upgrade()?.store(&pool, &record);
                match Device::open(&pool, &record, &store, Duration::ZERO).inspect(|_| *room -= 1) {
                    Ok(device) => Finding::Opened(device.into()),
                    Err(error) => Finding::StillOffline(format!("{error:#}")),
                }
            }
        })
    }
}
