//! A drive while it is served: its cache epoch, its writers, and whether its file is still whole
//! and at its path.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{array, io, mem, thread};

use anyhow::{Context, Result};
use farblock_backend::drive::{Modified, TruncationWatch, with_timeout};
use farblock_target_core::export::{NamespaceExport, StorageObserver};
use rustix::fs::{fstat, fsync};
use rustix::io::Errno;
use tracing::{debug, warn};
use uuid::Uuid;

use super::{SHORT_FLUSH_TIMEOUT, Undo};
use crate::state::session::{Phase, Session, Writers};
use crate::sys::descriptor_path;

/// The open drives, by the UUID of their namespace. Each is owned by that namespace's storage.
static OPEN: Mutex<BTreeMap<Uuid, Weak<OpenDrive>>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
pub struct OpenDrive {
    itself: Weak<Self>,
    uuid: Uuid,
    label: String,
    /// `None` for a device.
    file: Option<Arc<File>>,
    store: Arc<File>,
    session: Mutex<Session>,
    /// The newest list of writers, which the next save takes, and whether such a save is pending.
    writers: Mutex<(Writers, bool)>,
    truncation: Mutex<Option<TruncationWatch>>,
    /// Hosts were connected when the daemon stopped, so they expect the contents that they left.
    has_hosts: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Deleted,
    /// It has another name now, and its path leads to another file.
    Replaced,
    Truncated,
}

impl OpenDrive {
    /// Flushes the drive of `export`, gives it its cache epoch, and records that it is being
    /// served. `last` is its previous session, if the drive still holds what that session wrote.
    pub fn begin(
        export: &mut NamespaceExport,
        last: Option<Session>,
        timeout: Duration,
        undo: &mut Undo,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let Some(storage) = &mut export.storage else { return Ok(()) };
        let store = storage.reservations.as_ref().and_then(|store| store.backend().descriptor());
        let Some(store) = store.cloned() else { return Ok(()) };
        let (label, size_bytes) = (export.label.clone(), export.geometry.bytes());
        // If the attachment cannot be named, use a name that no later start will match.
        let attachment = storage.backend.cache_id().unwrap_or_else(Uuid::new_v4);
        let mut epoch = last.and_then(|it| it.surviving_epoch(attachment));
        // A daemon that was killed may have left writes in a cache, where hosts would read them.
        let (flushed, noted, read_only) =
            (storage.backend.clone(), store.clone(), export.read_only);
        let flush = move || match flushed.flush() {
            // A read-only file system may have no flush.
            Err(error) if !read_only => {
                // The kernel reports lost writes only once, so this record outlasts an undone
                // change.
                _ = Session::save(last.map(|it| Session { phase: Phase::LostWrites, ..it }), noted);
                Err(error)
            }
            _ => Ok(()),
        };
        let late = |what| format!("{what} has not finished a flush in {timeout:?}. See `dmesg`");
        if let Err(error) = with_timeout(timeout, flush).with_context(|| late("it"))? {
            warnings.push(format!("cannot flush {label}: {error}. Earlier writes may be lost"));
            epoch = None;
        }
        let cache_epoch = epoch.unwrap_or(storage.cache_epoch);
        let phase = Phase::Open { attachment };
        let writers = last.map(|it| it.writers).unwrap_or_default();
        let mut session = Session { cache_epoch, size_bytes, phase, writers };
        let (before, undone, opened) = (Session::read(&store), store.clone(), store.clone());
        undo.push(move || {
            _ = with_timeout(SHORT_FLUSH_TIMEOUT, move || Session::save(before, undone))
        });
        let saved = with_timeout(timeout, move || Session::save(Some(session), opened));
        if let Err(error) = saved.with_context(|| late("its reservation store"))? {
            warnings.push(format!("cannot save the cache epoch of {label}: {error}"));
            // The old record may remain, and its epoch must not cover the writes from now on.
            session.cache_epoch = storage.cache_epoch;
        }
        let drive = Arc::new_cyclic(|itself| Self {
            itself: itself.clone(),
            uuid: export.uuid,
            label,
            file: storage.backend.regular_file().cloned(),
            store,
            session: session.into(),
            writers: (writers, false).into(),
            truncation: Mutex::default(),
            has_hosts: false.into(),
        });
        drive.watch(size_bytes);
        OPEN.lock().unwrap().insert(export.uuid, Arc::downgrade(&drive));
        storage.cache_epoch = session.cache_epoch;
        storage.observer = Some(drive);
        storage.writers = writers.into_iter().flatten().collect();
        Ok(())
    }

    /// The drive of a namespace, if this target has it. The drive stays locked while this is held.
    pub fn of(export: &NamespaceExport) -> Option<Arc<Self>> {
        OPEN.lock().unwrap().get(&export.uuid)?.upgrade()
    }

    /// The file, opened anew without the lock, so that the lock ends with the last write. A daemon
    /// that has dropped root may be unable to open it, and then keeps the lock too.
    pub fn keep_file(&self) -> Option<Arc<File>> {
        let file = self.file.as_ref()?;
        Some(File::open(descriptor_path(file)).map_or(file.clone(), Arc::new))
    }

    /// The daemon is stopping while hosts are connected.
    pub fn mark_hosts_connected(&self) {
        self.has_hosts.store(true, SeqCst);
    }

    /// Records the namespace's new size. Call this after growing its file, and before shrinking it.
    pub fn resize(&self, size_bytes: u64) {
        // Growing the file must not hide a truncation.
        if size_bytes < self.size_bytes() || !self.is_truncated() {
            self.watch(size_bytes);
        }
        self.save(move |session| session.size_bytes = size_bytes);
    }

    /// Why the file can no longer be served as `path`, if it cannot. A rename is no fault.
    pub fn fault(&self, path: &Path) -> Option<Fault> {
        let file = self.file.as_ref()?;
        if self.is_truncated() {
            Some(Fault::Truncated)
        } else if is_deleted(file) {
            Some(Fault::Deleted)
        } else {
            let own = fstat(file).ok()?;
            let is_other = |it: Metadata| (it.dev(), it.ino()) != (own.st_dev, own.st_ino);
            fs::metadata(path).is_ok_and(is_other).then_some(Fault::Replaced)
        }
    }

    /// Keeps the file from being served again until the operator has accepted it.
    pub fn record_truncation(&self) {
        self.save(|session| session.phase = Phase::Truncated);
    }

    fn size_bytes(&self) -> u64 {
        self.session.lock().unwrap().size_bytes
    }

    fn is_truncated(&self) -> bool {
        let bytes = self.file.as_ref().and_then(|file| Some(fstat(file).ok()?.st_size as u64));
        bytes.is_some_and(|bytes| bytes < self.size_bytes())
            || self.truncation.lock().unwrap().as_ref().is_some_and(TruncationWatch::is_truncated)
    }

    fn watch(&self, size_bytes: u64) {
        let Some(file) = &self.file else { return };
        let watch = TruncationWatch::new(file, size_bytes, Uuid::new_v4().into_bytes());
        let failed = |error: &_| debug!("only the size of {} is watched: {error}", self.label);
        *self.truncation.lock().unwrap() = watch.inspect_err(failed).ok();
    }

    fn write(&self, change: impl FnOnce(&mut Session)) -> io::Result<()> {
        let mut session = self.session.lock().unwrap();
        change(&mut session);
        let mut writers = self.writers.lock().unwrap();
        (session.writers, writers.1) = (writers.0, false);
        drop(writers);
        Session::write(Some(*session), &self.store)
    }

    fn save(&self, change: impl FnOnce(&mut Session) + Send + 'static) {
        self.save_with(|drive| drive.write(change));
    }

    /// Runs `write` and then syncs the store, without the session's lock, which a worker may need.
    /// A save that times out keeps the store locked until it ends.
    fn save_with(&self, write: impl FnOnce(&Self) -> io::Result<()> + Send + 'static) {
        let drive = self.itself.upgrade().expect("it is in use");
        let work = move || write(&drive).and_then(|()| Ok(fsync(&drive.store)?));
        let late =
            || Err(io::Error::other(format!("no answer in {SHORT_FLUSH_TIMEOUT:?}. See `dmesg`")));
        if let Err(error) = with_timeout(SHORT_FLUSH_TIMEOUT, work).unwrap_or_else(late) {
            warn!("cannot record how {} was left: {error}", self.label);
        }
    }

    /// The file's modification time. It is synced first, or a power loss would make the file look
    /// rewritten.
    fn modified(&self) -> Option<Modified> {
        let file = self.file.as_ref().filter(|_| self.has_hosts.load(SeqCst))?;
        _ = fsync(file);
        Modified::of(file)
    }
}

impl Drop for OpenDrive {
    fn drop(&mut self) {
        let mut open = OPEN.lock().unwrap();
        // The namespace may have another drive by now.
        if open.get(&self.uuid).is_some_and(|it| it.ptr_eq(&self.itself)) {
            open.remove(&self.uuid);
        }
    }
}

impl StorageObserver for OpenDrive {
    /// This need not be durable, since no other boot or machine continues an open session.
    fn lost_writes(&self) {
        _ = self.write(|session| {
            if session.phase != Phase::Truncated {
                session.phase = Phase::LostWrites;
            }
        });
    }

    fn note_writers(&self, hosts: &[Uuid]) {
        let (new, mut writers) =
            (array::from_fn(|index| hosts.get(index).copied()), self.writers.lock().unwrap());
        if mem::replace(&mut writers.0, new) != new && !writers.1 {
            let drive = self.itself.upgrade().expect("it is in use");
            let thread = thread::Builder::new().name("save-writers".into());
            writers.1 = thread.spawn(move || drive.save(|_| ())).is_ok();
        }
    }

    fn closed(&self) {
        let deadline = Instant::now() + SHORT_FLUSH_TIMEOUT;
        self.save_with(move |drive| {
            let (is_truncated, modified) = (drive.is_truncated(), drive.modified());
            drive.write(|session| match session.phase {
                _ if is_truncated => session.phase = Phase::Truncated,
                Phase::Open { .. } if Instant::now() < deadline => {
                    session.phase = Phase::Closed { modified }
                }
                _ => {}
            })
        });
    }
}

/// Whether an open file has lost its last name.
pub(super) fn is_deleted(file: &File) -> bool {
    let links = match fstat(file) {
        Ok(own) => own.st_nlink,
        Err(errno) => return errno == Errno::STALE,
    };
    // NFS and FUSE give a hidden name to a file that is deleted while it is open.
    let name = fs::read_link(descriptor_path(file)).unwrap_or_default();
    let name = name.file_name().unwrap_or_default().to_string_lossy();
    let is_hidden = [".nfs", ".fuse_hidden"].iter().any(|start| {
        let number = name.strip_prefix(start).unwrap_or_default();
        number.len() >= 16 && number.bytes().all(|it| it.is_ascii_hexdigit())
    });
    links == 0 || is_hidden
}
