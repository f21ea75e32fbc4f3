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
use tracing::{debug, error, info, warn};

use super::catalog::{Image, OpenPool, State};
use super::device::Outage;
use super::status::space_warnings;
use super::{Volumes, pools};
use crate::config::PoolSource;
use crate::pool::Space;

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

    /// Takes an image offline if its file has a fault, or tries to bring it back.
    fn mend(&self, image: Image) -> Result<()> {
        let (record, path) = (&image.record, image.pool.path(&image.record));
        let (nqn, nsid, name) = (record.nqn(), record.nsid(), record.name.clone());
        let outage = match &image.state {
            State::Closed => return Ok(()),
            State::Open(device) => {
                return device
                    .fault(&path)
                    .map_or(Ok(()), |it| self.take_offline(image.clone(), it));
            }
            State::Offline(outage) => outage,
        };
        let retry = || self.open(&image, Duration::ZERO, &mut self.room());
        let reason = match outage.is_worth_retrying(&path).then(retry) {
            Some(Ok(device)) => {
                let storage = device.storage.clone();
                self.serve(vec![Image { state: State::Open(device.into()), ..image }])?;
                self.target.activate(&nqn, nsid, storage)?;
                info!("{name} is online again");
                return Ok(());
            }
            Some(Err(error)) => format!("{error:#}"),
            None => outage.reason.clone(),
        };
        let has_timed_out = outage.since.elapsed() >= self.settings.load().offline_timeout;
        if has_timed_out && !outage.has_timed_out {
            self.target.fail_offline(&nqn, nsid)?;
            error!(subsystem = %nqn, "{name} has been offline for too long, so its I/O now fails");
        }
        let outage =
            Outage { reason, has_timed_out, since: outage.since, remedy: outage.remedy.clone() };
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
    fn under_lock(&self, work: impl FnOnce(&Volumes)) -> Option<()> {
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

    fn look_at(&self, pool: &OpenPool) -> Option<()> {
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

        let images =
            Vec::from_iter(self.volumes.upgrade()?.catalog().images_in(&self.name).cloned());
        let mut has_leftovers = !pool.garbage.lock().unwrap().is_empty();
        let mut troubled = Vec::new();
        for Image { record, state, .. } in images {
            has_leftovers |= record.awaits.is_some();
            let is_troubled = match state {
                State::Closed => false,
                State::Offline(_) => true,
                State::Open(device) => {
                    device.measure(pool, &record);
                    device.fault(&pool.path(&record)).is_some()
                }
            };
            troubled.extend(is_troubled.then(|| record.name.clone()));
        }
        let note = |done: Result<()>| done.unwrap_or_else(|error| debug!("{error:#}"));
        if has_leftovers {
            self.under_lock(|volumes| note(volumes.tidy(pool)))?;
        }
        troubled.iter().try_for_each(|name| {
            self.under_lock(|volumes| note(volumes.get(name).and_then(|image| volumes.mend(image))))
        })
    }
}
