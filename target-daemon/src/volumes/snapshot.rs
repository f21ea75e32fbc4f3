//! Taking snapshots of one or several volumes at one instant.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use farblock_target_api::ErrorCode::AlreadyExists;
use farblock_target_api::volume::Name;
use farblock_target_api::{Flags, Outcome};
use uuid::Uuid;

use super::catalog::Image;
use super::draft::{Draft, commit};
use super::{Volumes, invalid};
use crate::pool::Record;

const MAX_AT_ONCE: usize = 256;

/// A later call with the same names is no repeat, and must not pass old data off as new.
const REPEAT_TIME: Duration = Duration::from_secs(600);

impl Volumes {
    pub(super) fn snapshot(&self, names: &[Name], flags: Flags) -> Result<Outcome> {
        let names = BTreeSet::from_iter(names);
        ensure!(
            (1..=MAX_AT_ONCE).contains(&names.len()),
            invalid(format!("name 1 to {MAX_AT_ONCE} snapshots"))
        );
        let (mut volumes, mut existing) = (Vec::new(), Vec::new());
        for &name in &names {
            ensure!(
                name.snapshot().is_some(),
                invalid(format!("name a snapshot, as in {name}@monday"))
            );
            volumes.push(self.get(&name.volume())?);
            existing.extend(self.find(name)?);
        }
        if let [first, ..] = &existing[..] {
            let Record { name, created, .. } = &*first.record;
            let taken = format!(
                "{name} exists already, from {}",
                humantime::format_rfc3339_seconds(*created)
            );
            if existing.len() < names.len()
                || !created.elapsed().is_ok_and(|age| age < REPEAT_TIME)
                || existing.iter().any(|it| it.record.created != *created)
            {
                bail!(AlreadyExists.with(format!("{taken}. Delete it, or choose another name")));
            }
            return Ok(Outcome { warnings: vec![taken], ..self.outcome(Vec::new(), names) });
        }
        volumes
            .iter()
            .try_for_each(|it| it.pool.require_snapshots().and_then(|()| it.require_online()))?;
        if !flags.dry_run {
            let drafts =
                self.copy_at_one_instant(&volumes, &names).context("no snapshot was taken")?;
            self.serve(commit(drafts)?)?;
        }
        let changes = names.iter().map(|name| format!("take snapshot {name}")).collect();
        // As after `snapshot create db logs`, which lacks the snapshot's name.
        let short = names.first().and_then(|it| it.snapshot()?.parse::<Name>().ok());
        let namesake = short.filter(|it| self.catalog().images.contains_key(it));
        let warning = namesake.map(|it| {
            format!("{it} is this snapshot's name, and a volume's too. The name goes last")
        });
        Ok(Outcome { warnings: Vec::from_iter(warning), ..self.outcome(changes, names) })
    }

    fn copy_at_one_instant(
        &self,
        volumes: &[Image],
        names: &BTreeSet<&Name>,
    ) -> Result<Vec<Draft>> {
        let mut drafts = Vec::new();
        for (Image { record, pool, .. }, &name) in volumes.iter().zip(names) {
            let snapshot = snapshot_of(record, name.clone(), Uuid::new_v4());
            drafts.push(Draft::begin_copy(record, snapshot, pool)?);
        }
        let own = volumes.iter().filter(|it| it.pool.shared().is_none());
        let namespaces = Vec::from_iter(own.map(|it| (it.record.nqn(), it.record.nsid())));
        // librbd pauses one image by itself. Several may be at different gateways.
        let close = |should: bool| {
            for pool in self.shared_pools().iter().filter(|_| volumes.len() > 1) {
                let own = volumes.iter().filter(|it| Arc::ptr_eq(&it.pool, pool));
                let uuids = Vec::from_iter(own.map(|it| it.record.uuid));
                if let Some(shared) = pool.shared().filter(|_| !uuids.is_empty()) {
                    shared.gateway.close_images(if should { &uuids } else { &[] })?;
                }
            }
            anyhow::Ok(())
        };
        let copy = || {
            let (mut pairs, now) = (drafts.iter().zip(volumes), SystemTime::now());
            pairs.try_for_each(|(draft, volume)| draft.finish_copy(&volume.record)).map(|()| now)
        };
        close(true)?;
        let created = match namespaces.is_empty() {
            true => copy()?,
            false => self.target.with_writes_paused(&namespaces, copy)??,
        };
        close(false)?;
        drafts.iter_mut().for_each(|draft| draft.record.created = created);
        Ok(drafts)
    }
}

/// The record of a new snapshot. Backups know its contents by `contents`.
pub fn snapshot_of(volume: &Record, name: Name, contents: Uuid) -> Record {
    let mut record = Record::new(name, volume.size_bytes, volume.block_size);
    (record.contents, record.labels) = (Some(contents), volume.labels.clone());
    record
}
