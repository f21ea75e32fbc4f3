//! Pools: the storage that volumes are carved from. LVM, a file system or Ceph does the allocating.
//!
//! A pool holds *images*. Each is a volume or a snapshot: a logical volume, a file or an RBD image,
//! with a [`Record`] beside it. An image starts as a *draft*, and saving its record is the one step
//! that makes it exist. Opening a pool deletes the drafts that a crash has left, and nothing else.

mod directory;
mod extents;
mod image_file;
mod lvm;
mod rbd;
mod record;

use std::fs::{File, TryLockError};
use std::ops::Range;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use farblock_backend::drive::DriveInfo;
use farblock_target_api::volume::Name;
use uuid::Uuid;

pub use self::directory::is_own_file;
pub use self::image_file::ImageFile;
pub use self::rbd::{Given, RbdPool, Tables};
pub use self::record::Record;
use crate::config::PoolSource;

/// How long a pool may stay locked by a daemon that has died, or by its last LVM command.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// A pool, which this process has to itself unless it is [shared](Pool::shared). Every method that
/// can fail may block.
pub trait Pool: Send + Sync {
    /// An ID that stays the same if the pool is renamed or moved.
    fn id(&self) -> Uuid;

    /// The pool, if other gateways serve it too. Only its follower then tells the target of it.
    fn shared(&self) -> Option<&RbdPool> {
        None
    }

    /// Whether [`Pool::copy`] works.
    fn takes_snapshots(&self) -> bool;

    /// Where an image's bytes are, once it has been activated.
    fn path(&self, image: &Record) -> PathBuf;

    fn activate(&self, _image: &Record) -> Result<()> {
        Ok(())
    }

    /// Opens an image that is activated, for a backup or a comparison.
    fn open_image(&self, image: &Record, writable: bool) -> Result<Box<dyn ImageFile>> {
        Ok(Box::new(image_file::open(&self.path(image), writable)?))
    }

    /// The block size that an image gets: that which is `asked`, or else the smallest that works.
    fn block_size(&self, image: &Record, asked: Option<u32>) -> Result<u32> {
        let info = DriveInfo::inspect(&self.path(image), false)?;
        Ok(info.geometry(asked.unwrap_or(info.min_block_bytes))?.block_bytes)
    }

    /// Makes a draft that reads as zeroes.
    fn create(&self, draft: &Record) -> Result<()>;

    /// Does the part of a copy for which `from` need not stand still.
    fn prepare_copy(&self, _from: &Record, _draft: &Record) -> Result<()> {
        Ok(())
    }

    /// Makes a prepared draft hold what `from` does, sharing its blocks.
    fn copy(&self, from: &Record, draft: &Record) -> Result<()>;

    /// Gives an image room for `bytes`. What is added reads as zeroes.
    fn resize(&self, image: &Record, bytes: u64) -> Result<()>;

    /// Replaces an image's record, durably, and whole or not at all.
    fn save(&self, image: &Record) -> Result<()>;

    /// Deletes an image or a draft, if it is there. After an error the image is still whole.
    fn delete(&self, image: &Record) -> Result<()>;

    /// Deletes a draft, or an image that has been replaced.
    fn delete_unused(&self, image: &Record) -> Result<()> {
        self.delete(image)
    }

    /// Where `image` may differ from `base`, or without a base from zeroes.
    fn changes(&self, base: Option<&Record>, image: &Record) -> Result<Changes>;

    fn space(&self) -> Result<Space>;

    /// What an open image has allocated. This may be as old as the last call of [`Pool::space`].
    fn used_bytes(&self, image: &Record, file: &File) -> Option<u64>;
}

/// Ranges of bytes, each list in order.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub data: Vec<Range<u64>>,
    /// These are allocated only in the base.
    pub holes: Vec<Range<u64>>,
}

impl Changes {
    /// Leaves out what lies beyond an image of `bytes`.
    fn within(self, bytes: u64) -> Self {
        let clip = |ranges: Vec<Range<u64>>| {
            ranges
                .into_iter()
                .filter(|it| it.start < bytes)
                .map(|it| it.start..it.end.min(bytes))
                .collect()
        };
        Self { data: clip(self.data), holes: clip(self.holes) }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Space {
    pub size_bytes: u64,
    pub used_bytes: u64,
    pub metadata_used_ratio: f64,
    /// What is wrong with the pool, as the kernel reports it.
    pub fault: Option<String>,
}

/// A pool, and what it held when it was opened.
pub struct Opened {
    pub pool: Box<dyn Pool>,
    pub records: Vec<Record>,
    pub damage: Vec<Damage>,
}

/// An image that is not served because of its record. It is left alone, and keeps its name.
pub struct Damage {
    pub name: Option<Name>,
    pub uuid: Uuid,
    pub fault: String,
}

/// Locks a pool and reads it. `marker` is a file in the state folder that gets the ID of a folder's
/// pool, so that its bare mount point is not taken for it. For Ceph it gets this gateway's ID.
pub fn open(name: &str, source: &PoolSource, marker: PathBuf) -> Result<Opened> {
    match source {
        PoolSource::Lvm { group, pool } => lvm::open(group, pool),
        PoolSource::Directory(folder) => directory::open(folder, &marker),
        PoolSource::Rbd { login, lease } => rbd::open(name, login, *lease, &marker),
    }
}

/// Refuses what [`open`] would, as far as that shows without locking or changing anything.
pub fn inspect(source: &PoolSource, marker: PathBuf) -> Result<()> {
    match source {
        PoolSource::Lvm { group, pool } => lvm::inspect(group, pool),
        PoolSource::Directory(folder) => directory::inspect(folder, &marker),
        PoolSource::Rbd { login, .. } => rbd::inspect(login),
    }
}

fn lock(file: File) -> Result<File> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => bail!("cannot lock it: {error}"),
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(20)),
            Err(_) => bail!("it is in use by another farblockd, or as another pool of this one"),
        }
    }
}

/// Adds `next` to ranges that are in order, joining it to the last if they touch.
fn push_range(ranges: &mut Vec<Range<u64>>, next: Range<u64>) {
    match ranges.last_mut() {
        _ if next.is_empty() => {}
        Some(last) if last.end == next.start => last.end = next.end,
        _ => ranges.push(next),
    }
}
