//! An image while it is served: its locked storage, and its reservation store.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farblock_backend::drive::{DriveInfo, TruncationWatch};
use farblock_backend::{Geometry, OnDemandStore};
use farblock_fabric::Size;
use farblock_target_core::export::{ReservationStore, Storage};
use uuid::Uuid;

use super::catalog::OpenPool;
use crate::pool::Record;
use crate::sys::{copy_command, descriptor_path, durable};

pub struct Device {
    pub storage: Storage,
    pub geometry: Geometry,
    truncation: Option<TruncationWatch>,
}

/// Why an image that should be served is not.
pub struct Outage {
    pub reason: String,
    pub since: Instant,
    pub remedy: Remedy,
}

#[derive(Clone)]
pub enum Remedy {
    /// Opening it again may work.
    Retry,
    /// This file has lost its name, and may be the last copy. It is served again if it gets that back.
    PutBack(Arc<File>),
    /// Only the operator can tell what it should hold.
    Operator,
}

impl Outage {
    pub fn new(reason: String, remedy: Remedy) -> Self {
        Self { reason, since: Instant::now(), remedy }
    }

    pub fn has_last_copy(&self) -> bool {
        matches!(&self.remedy, Remedy::PutBack(file) if file.metadata().is_ok_and(|it| it.nlink() == 0))
    }

    pub fn is_worth_retrying(&self, path: &Path) -> bool {
        match &self.remedy {
            Remedy::Retry => true,
            Remedy::PutBack(file) => leads_to(path, file),
            Remedy::Operator => false,
        }
    }
}

impl Device {
    /// Locks an image, waiting up to `timeout` for the writes of a daemon that has died.
    pub fn open(pool: &OpenPool, record: &Record, store: &Path, timeout: Duration) -> Result<Self> {
        pool.activate(record)?;
        let path = pool.path(record);
        let opened = farblock_backend::open(&path, record.is_snapshot(), timeout);
        let (backend, info) = opened.with_context(|| format!("cannot open {}", path.display()))?;
        ensure!(
            info.bytes >= record.size_bytes,
            "{} holds only {} of its {}. Roll it back or restore it",
            path.display(),
            Size(info.bytes),
            Size(record.size_bytes)
        );
        if info.is_device && !record.is_snapshot() {
            // A daemon that was killed may have left writes in a cache, where hosts would read them.
            backend.flush().with_context(|| format!("cannot flush {}", path.display()))?;
        }
        let storage = Storage {
            drives: backend.watch_health(),
            reservations: Some(open_store(store, record.uuid)?),
            used_bytes: Some(Arc::default()),
            ..Storage::new(backend)
        };
        let device = Self::new(storage, &info, record)?;
        device.measure(pool, record);
        Ok(device)
    }

    fn new(storage: Storage, info: &DriveInfo, record: &Record) -> Result<Self> {
        let geometry = info.geometry(record.block_size)?;
        Ok(Self { storage, geometry, truncation: None }.resized(record.size_bytes))
    }

    /// The same device, of which `bytes` are served.
    pub fn resized(&self, bytes: u64) -> Self {
        let (storage, mut geometry) = (self.storage.clone(), self.geometry);
        geometry.blocks = bytes / u64::from(geometry.block_bytes);
        let watch = |file| TruncationWatch::new(file, bytes, Uuid::new_v4().into_bytes()).ok();
        Self { truncation: storage.backend.regular_file().and_then(watch), storage, geometry }
    }

    /// Brings the count of allocated bytes up to date.
    pub fn measure(&self, pool: &OpenPool, record: &Record) {
        let used = self.storage.backend.descriptor().and_then(|file| pool.used_bytes(record, file));
        if let Some((count, used)) = self.storage.used_bytes.as_ref().zip(used) {
            count.store(used.min(record.size_bytes), Relaxed);
        }
    }

    pub fn used_bytes(&self) -> Option<u64> {
        self.storage.used_bytes.as_ref().map(|count| count.load(Relaxed))
    }

    /// Why a file must no longer be served, if another program has got at it.
    pub fn fault(&self, path: &Path) -> Option<Outage> {
        let (file, shown) = (self.storage.backend.regular_file()?, path.display());
        if self.truncation.as_ref().is_some_and(TruncationWatch::is_truncated) {
            let reason =
                format!("{shown} was truncated while it was served. Roll it back or restore it");
            return Some(Outage::new(reason, Remedy::Operator));
        } else if leads_to(path, file) {
            return None;
        }
        // Opened anew, it has no lock.
        let kept = File::open(descriptor_path(file)).map_or(file.clone(), Arc::new);
        let reason = format!(
            "{shown} was deleted, moved or replaced while it was served. Move it back, or mount \
             its file system. If it was deleted, save it with {} \
             before the daemon stops, put it in its place, and restart",
            copy_command(&kept)
        );
        Some(Outage::new(reason, Remedy::PutBack(kept)))
    }
}

/// A path that cannot be looked at, as on a failing file system, is no evidence.
fn leads_to(path: &Path, file: &File) -> bool {
    match (fs::metadata(path), file.metadata()) {
        (Ok(there), Ok(own)) => (there.dev(), there.ino()) == (own.dev(), own.ino()),
        (Err(error), _) => error.kind() != ErrorKind::NotFound,
        _ => true,
    }
}

/// A store that does not exist holds no reservations, and is created by its first write.
pub fn open_store(path: &Path, uuid: Uuid) -> Result<ReservationStore> {
    let own = PathBuf::from(path);
    let backend =
        Arc::new(OnDemandStore::new(ReservationStore::BYTES as u64, move |bytes, offset| {
            if !own.try_exists()? {
                durable::create_folder(own.parent().unwrap_or(&own))?;
                durable::write(&own, &ReservationStore::blank(uuid))?;
            }
            let file = File::options().write(true).open(&own)?;
            file.write_all_at(bytes, offset).and_then(|()| file.sync_data())
        }));
    let opened = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Ok(ReservationStore::empty(backend, uuid))
        }
        Err(error) => Err(anyhow::Error::from(error)),
        Ok(contents) => ReservationStore::open(backend, &contents, uuid).map_err(Into::into),
    };
    opened.with_context(|| {
        format!(
            "cannot use its reservations in {}. To start with none, stop every host that they keep \
             out, and delete that file",
            path.display()
        )
    })
}
