//! Reading and writing an RBD image for a backup, and finding where two differ.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use farblock_backend::rbd::Image;

use super::RbdPool;
use crate::gateway::Gateway;
use crate::gateway::catalog::Entry;
use crate::pool::{Changes, ImageFile, Record};

pub struct Contents {
    image: Image,
    entry: Arc<Entry>,
    gateway: Arc<Gateway>,
}

impl RbdPool {
    pub(super) fn contents(&self, image: &Record, writable: bool) -> Result<Contents> {
        let entry = self.entry(image)?;
        Ok(Contents {
            image: self.open_entry(&entry, writable)?,
            entry,
            gateway: self.gateway.clone(),
        })
    }

    /// Ceph knows the changes only since an earlier snapshot of the same RBD image. Across a rollback
    /// or an import, all that either has allocated counts as changed.
    pub(super) fn compare(&self, base: Option<&Record>, record: &Record) -> Result<Changes> {
        let (image, base) =
            (self.contents(record, false)?, base.map(|it| self.contents(it, false)).transpose()?);
        let mut ranges = match &base {
            Some(base)
                if base.entry.name.image == image.entry.name.image && base.precedes(&image)? =>
            {
                image.image.changes(base.entry.name.snapshot.as_deref())?
            }
            Some(base) => [image.image.changes(None)?, base.image.changes(None)?].concat(),
            None => image.image.changes(None)?,
        };
        base.iter().chain([&image]).try_for_each(Contents::sync)?;

        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            last.end = if touches { last.end.max(next.end) } else { last.end };
            touches
        });
        Ok(Changes { data: ranges, holes: Vec::new() }.within(record.size_bytes))
    }
}

impl Contents {
    /// Snapshots are numbered in order, and gateways' clocks may not agree.
    fn precedes(&self, other: &Self) -> io::Result<bool> {
        let number = |it: &Self| {
            it.entry.name.snapshot.as_ref().map_or(Ok(u64::MAX), |name| it.image.snapshot_id(name))
        };
        Ok(number(self)? <= number(other)?)
    }
}

impl ImageFile for Contents {
    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.image.read(into, offset)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.image.write(bytes, offset)
    }

    fn zero(&self, range: Range<u64>) -> io::Result<()> {
        self.image.zero(range)
    }

    /// Another gateway may have deleted the image, which then reads as zeroes.
    fn sync(&self) -> Result<()> {
        let (Entry { record, stage, .. }, catalog) =
            (&*self.entry, self.gateway.store.read_all()?.1);
        ensure!(catalog.entry(record)?.stage == *stage, "{} has been deleted", record.name);
        Ok(())
    }
}
