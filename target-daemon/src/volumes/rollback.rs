//! Replacing what a volume holds, by a rollback or an import.
//!
//! The new contents are a new image, with the volume's NQN, the next NSID and a new UUID. So no
//! host goes on with its old view, and the old image stays whole until the new one exists.

use anyhow::{Context, Result, ensure};
use farblock_fabric::Size;
use farblock_target_api::volume::{Name, Rollback};
use farblock_target_api::{Flags, Outcome};

use super::catalog::Image;
use super::device::{Outage, Remedy};
use super::draft::{Draft, commit};
use super::{Volumes, invalid};
use crate::pool::{Changes, Record};

const COMPARE_BYTES: u64 = 1 << 20;

impl Volumes {
    pub(super) fn rollback(&self, name: &Name, asked: &Rollback, flags: Flags) -> Result<Outcome> {
        let volume = self.get_volume(name)?;
        let snapshot = self.get(&name.at(&asked.snapshot).map_err(invalid)?)?.record;
        let own = &volume.record;
        let is_repeat = own.replaced.is_some()
            && own.contents == snapshot.contents
            && match asked.uuid {
                Some(uuid) => own.replaced == Some(uuid),
                None => volume.require_online().is_ok() && holds(&volume, Some(&snapshot))?,
            };
        if is_repeat {
            return Ok(self.outcome(Vec::new(), [name]));
        }
        ensure!(
            asked.uuid.is_none_or(|it| it == own.uuid),
            "{name} has the UUID {} by now",
            own.uuid
        );
        let warnings = [self.check_unused(&volume, flags)?, describe_new_shape(own, &snapshot)];
        let warnings = warnings.into_iter().flatten().collect();
        if !flags.dry_run {
            let record = own.replaced_by(Record::copy_of(&snapshot, name.clone()));
            let draft = Draft::copy(&snapshot, record, &volume.pool);
            self.replace(
                volume,
                vec![draft.with_context(|| format!("cannot roll {name} back"))?],
                |volume| self.check_unused(volume, flags).map(drop),
            )?;
        }
        let change = format!("roll {name} back to {}, as a new namespace", snapshot.name);
        Ok(Outcome { warnings, ..self.outcome(vec![change], [name]) })
    }

    /// Commits `drafts`, the last of which takes the place of `old`. `check` can still refuse that,
    /// once nothing writes to `old`.
    pub(super) fn replace(
        &self,
        old: Image,
        drafts: Vec<Draft>,
        check: impl FnOnce(&Image) -> Result<()>,
    ) -> Result<()> {
        let (record, pool) = (old.record.clone(), old.pool.clone());
        self.tidy(&pool)?;
        if let Some(shared) = pool.shared() {
            shared.gateway.close_images(&[record.uuid])?;
            return self.serve(check(&old).and_then(|()| commit(drafts))?);
        }
        let storage = self.target.take_offline(&record.nqn(), record.nsid())?;
        let images = match check(&old).and_then(|()| commit(drafts)) {
            Ok(images) => images,
            // If the new image could be neither saved nor deleted, a start may find that it counts.
            Err(error) if pool.garbage.lock().unwrap().iter().any(|it| it.id == record.id) => {
                let reason =
                    format!("its pool has failed during a change: {error:#}. Restart farblockd");
                return self
                    .take_offline(old, Outage::new(reason, Remedy::Operator))
                    .and(Err(error));
            }
            Err(error) => {
                storage
                    .map(|it| self.target.activate(&record.nqn(), record.nsid(), it))
                    .transpose()?;
                return Err(error);
            }
        };
        drop((old, storage));
        let served = self.serve(images);
        pool.discard(&record);
        self.delete_store(&pool, &record);
        served
    }
}

/// A warning if new contents give a volume another size or block size.
pub fn describe_new_shape(old: &Record, new: &Record) -> Option<String> {
    let [before, after] = [old, new]
        .map(|it| format!("{} in {}-byte blocks", Size(it.size_bytes).exact(), it.block_size));
    (before != after).then(|| format!("{} goes from {before} to {after}", old.name))
}

/// Whether a volume holds just what `base` does, or without a base only zeroes.
pub fn holds(Image { record, pool, .. }: &Image, base: Option<&Record>) -> Result<bool> {
    if base.is_some_and(|base| base.size_bytes != record.size_bytes) {
        return Ok(false);
    }
    let Changes { data, holes } = pool.changes(base, record)?;
    let file = pool.open_image(record, false)?;
    let base = base.map(|base| pool.open_image(base, false)).transpose()?;
    let mut buffers = [(); 2].map(|()| vec![0; COMPARE_BYTES as usize]);
    for range in data.into_iter().chain(holes) {
        for offset in range.clone().step_by(COMPARE_BYTES as usize) {
            let length = COMPARE_BYTES.min(range.end - offset) as usize;
            let [own, other] = buffers.each_mut().map(|buffer| &mut buffer[..length]);
            file.read(own, offset)?;
            base.iter().try_for_each(|base| base.read(other, offset))?;
            if own != other {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
