//! Making new images exist, all of them or none.
//!
//! Saving one record is the commit point. The images that go with it are saved first, each marked
//! as awaiting it, and a start that finds them without it deletes them.

use std::mem;
use std::sync::Arc;

use anyhow::{Context, Result};
use tracing::warn;

use super::Volumes;
use super::catalog::{Image, OpenPool};
use crate::pool::Record;

/// An image that does not exist yet. Dropping it deletes whatever it has in its pool.
pub struct Draft {
    pub record: Record,
    pub pool: Arc<OpenPool>,
    is_committed: bool,
}

impl Draft {
    fn new(record: Record, pool: &Arc<OpenPool>) -> Self {
        Self { record, pool: pool.clone(), is_committed: false }
    }

    /// A draft that reads as zeroes.
    pub fn empty(record: Record, pool: &Arc<OpenPool>) -> Result<Self> {
        let draft = Self::new(record, pool);
        pool.create(&draft.record).map(|()| draft)
    }

    /// A copy of an image that may still be changing, which [`Draft::finish_copy`] completes.
    pub fn begin_copy(from: &Record, record: Record, pool: &Arc<OpenPool>) -> Result<Self> {
        pool.require_snapshots()?;
        let draft = Self::new(record, pool);
        pool.prepare_copy(from, &draft.record).map(|()| draft)
    }

    pub fn finish_copy(&self, from: &Record) -> Result<()> {
        self.pool.copy(from, &self.record)
    }

    /// A copy of an image that nothing writes to.
    pub fn copy(from: &Record, record: Record, pool: &Arc<OpenPool>) -> Result<Self> {
        let draft = Self::begin_copy(from, record, pool)?;
        draft.finish_copy(from).map(|()| draft)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_committed {
            self.pool.discard(&self.record);
        }
    }
}

/// Makes the drafts exist. The last one in each pool is that pool's commit point, but Ceph takes
/// all of its own at once.
pub fn commit(mut drafts: Vec<Draft>) -> Result<Vec<Image>> {
    for index in 0..drafts.len() {
        let pool = &drafts[index].pool;
        if let Some(shared) = pool.shared() {
            let is_in_pool = |it: &&Draft| Arc::ptr_eq(&it.pool, pool);
            if !drafts[..index].iter().any(|it| is_in_pool(&it)) {
                shared.commit(&Vec::from_iter(
                    drafts.iter().filter(is_in_pool).map(|it| &it.record),
                ))?;
            }
            continue;
        }
        let [draft, later @ ..] = &mut drafts[index..] else { unreachable!("it is in range") };
        let last = later.iter().rfind(|it| Arc::ptr_eq(&it.pool, &draft.pool));
        draft.record.awaits = last.map(|it| it.record.uuid);
        let name = &draft.record.name;
        draft
            .pool
            .save(&draft.record)
            .with_context(|| format!("cannot save the record of {name}"))?;
    }
    let image = |mut draft: Draft| {
        draft.is_committed = true;
        let settled = Record { awaits: None, ..draft.record.clone() };
        let is_settled = draft.record.awaits.is_some() && draft.pool.save(&settled).is_ok();
        Image::closed(if is_settled { settled } else { draft.record.clone() }, &draft.pool)
    };
    Ok(drafts.into_iter().map(image).collect())
}

impl OpenPool {
    /// Deletes an image that no longer counts, now or else later.
    pub fn discard(&self, record: &Record) {
        if let Err(error) = self.delete_unused(record) {
            warn!("cannot delete {} yet: {error:#}", self.path(record).display());
            self.garbage.lock().unwrap().push(record.clone());
        }
    }
}

impl Volumes {
    /// Finishes what earlier changes have left. No image may be deleted before this has succeeded,
    /// since a start would then bring back one that it replaced, or delete one that awaits it.
    pub(super) fn tidy(&self, pool: &OpenPool) -> Result<()> {
        let garbage = mem::take(&mut *pool.garbage.lock().unwrap());
        for (index, record) in garbage.iter().enumerate() {
            pool.delete_unused(record)
                .inspect_err(|_| pool.garbage.lock().unwrap().extend_from_slice(&garbage[index..]))
                .with_context(|| {
                    format!("cannot delete the leftover {}", pool.path(record).display())
                })?;
        }
        let catalog = self.catalog();
        let awaiting = catalog.images_in(&pool.name).filter(|it| it.record.awaits.is_some());
        let awaiting = Vec::from_iter(awaiting.cloned());
        drop(catalog);
        for image in awaiting {
            let record = Record { awaits: None, ..Record::clone(&image.record) };
            self.save(image, record)?;
        }
        Ok(())
    }

    /// Gives an image a new record, and serves it by that.
    pub(super) fn save(&self, image: Image, record: Record) -> Result<()> {
        image
            .pool
            .save(&record)
            .with_context(|| format!("cannot save the record of {}", record.name))?;
        self.serve(vec![Image { record: record.into(), ..image }])
    }
}
