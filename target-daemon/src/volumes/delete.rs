//! Deleting a volume or a snapshot.

use std::slice;

use anyhow::{Context, Result, ensure};
use farblock_target_api::volume::Name;
use farblock_target_api::{Error, ErrorCode, Flags, Outcome};

use super::Volumes;
use super::catalog::{Image, titled};
use crate::pool::Record;

impl Volumes {
    pub(super) fn delete(&self, name: &Name, flags: Flags) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let Some(image) = self.find(name)? else {
            outcome.warnings.push(format!("there was no {}", titled(name)));
            return Ok(outcome);
        };
        let mut images = Vec::new();
        if !image.record.is_snapshot() {
            images.extend(self.catalog().snapshots_of(name).cloned());
        }
        ensure!(
            images.is_empty() || flags.with_snapshots,
            ErrorCode::HasSnapshots.with(format!(
                "{name} has snapshots, such as {}. Delete them first, or give --with-snapshots \
                 (with_snapshots=true in the API)",
                images[0].record.name
            ))
        );
        // The volume goes last, so that a crash leaves no snapshot without it.
        images.push(image);
        for image @ Image { record, .. } in &images {
            let busy = format!(
                "an export or an import is reading {}. Wait for it, or stop it",
                record.name
            );
            ensure!(!self.is_pinned(record), ErrorCode::DriveInUse.with(busy));
            outcome.warnings.extend(self.check_unused(image, flags)?);
            outcome.changes.push(format!("delete {}", titled(&record.name)));
        }
        for (index, image) in images.into_iter().enumerate().filter(|_| !flags.dry_run) {
            let failed = format!("cannot delete {}", image.record.name);
            match self.delete_image(image, flags).context(failed) {
                Err(error) if index > 0 => {
                    return Err(Error::unfinished(format!("only in part: {error:#}")).into());
                }
                deleted => deleted?,
            }
        }
        Ok(outcome)
    }

    fn delete_image(&self, image: Image, flags: Flags) -> Result<()> {
        self.tidy(&image.pool)?;
        // A host may have come while its snapshots were deleted.
        self.check_unused(&image, flags)?;
        let Image { record, pool, state } = image;
        drop(state);
        if let Some(shared) = pool.shared() {
            pool.delete(&record)?;
            return shared.gateway.settle().map(drop);
        }
        let stopped = self.stop_serving(slice::from_ref(&record));
        if let Err(error) = stopped.and_then(|()| pool.delete(&record)) {
            let record = Record { awaits: None, ..Record::clone(&record) };
            return self.serve(vec![Image::closed(record, &pool)]).and(Err(error));
        }
        self.target.forget(&record.nqn());
        self.delete_store(&pool, &record);
        Ok(())
    }
}
