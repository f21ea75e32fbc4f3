//! One namespace as a file.

use std::collections::BTreeSet;
use std::mem::{self, Discriminant};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use farblock_core::frontend::{self, Reply, Request, lock};
use farblock_core::{Error, Namespace, Status};
use fuser::{INodeNo, Notifier};
use rustix::io::Errno;

use crate::inodes::Inode;

/// How often a file's repeated error is logged, so that an outage does not flood the log.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The state of a file, from its first lookup until its subsystem is detached.
pub struct File {
    pub name: String,
    pub namespace: Namespace,
    inode: Inode,
    /// When its data may last have changed.
    modified: Mutex<SystemTime>,
    /// The lock owners that have written since the file was last seen clean. `None` is an unknown writer.
    writers: Mutex<BTreeSet<Option<u64>>>,
    /// Started by the first read through the page cache.
    invalidator: Mutex<Option<Sender<Range<u64>>>>,
    in_flight: AtomicUsize,
    /// The kind of error that was last logged, and when.
    logged: Mutex<Option<(Discriminant<Error>, Instant)>>,
}

impl File {
    pub fn new(name: String, namespace: Namespace, inode: Inode) -> Self {
        let (writers, invalidator, in_flight, logged) = Default::default();
        let modified = SystemTime::now().into();
        Self { name, namespace, inode, modified, writers, invalidator, in_flight, logged }
    }

    /// Starts `request` on the worker with this index. With an `id`, it can be cancelled.
    pub fn submit(
        self: Arc<Self>,
        (request, worker): (Request, usize),
        id: Option<u64>,
        done: impl FnOnce(Result<Reply<'_>, Errno>) + Send + Sync + 'static,
    ) {
        let (is_write, is_empty_flush) =
            (request.is_write(), request.is_flush() && !self.is_dirty());
        self.in_flight.fetch_add(1, SeqCst);
        let file = self.clone();
        let done = move |outcome: Result<Reply<'_>, Error>| {
            if is_write {
                file.touch();
            }
            done(match outcome {
                // A reservation refuses a flush as it does a write, even with nothing to flush.
                Err(Error::ReservationConflict) if is_empty_flush => Ok(Reply::default()),
                outcome => outcome.map_err(|error| file.report(&error)),
            });
            file.in_flight.fetch_sub(1, SeqCst);
        };
        frontend::submit(&self.namespace, (request, worker), id, done);
    }

    /// Flushes in the background. A failure is logged, and the file stays dirty.
    pub fn start_flush(self: Arc<Self>) {
        self.submit((Request::flush(), 0), None, |_| ());
    }

    pub fn modified(&self) -> SystemTime {
        *lock(&self.modified)
    }

    pub fn touch(&self) {
        *lock(&self.modified) = SystemTime::now();
    }

    /// The thread that drops byte ranges of the file from the kernel's page cache. It blocks on any
    /// other read of the same pages, so it cannot be a worker, or serve a file of another target.
    ///
    /// Even with FOPEN_DIRECT_IO, `readahead` and private mappings read through that cache. So do
    /// `sendfile`, `splice` and `copy_file_range`, on kernels whose `fuse_splice_read` ignores that
    /// flag. Cached pages would hide later writes, so they are invalidated as soon as they have
    /// been filled. It cannot be done before the reader goes on: invalidation needs the lock of
    /// each page, which the reply releases, and the reader makes no further request to hold back.
    pub fn invalidator(&self, notifier: &Notifier) -> Result<Sender<Range<u64>>, Errno> {
        let mut invalidator = lock(&self.invalidator);
        if let Some(sender) = &*invalidator {
            return Ok(sender.clone());
        }
        let (sender, ranges) = mpsc::channel::<Range<u64>>();
        let (notifier, inode) = (notifier.clone(), INodeNo(self.inode.0));
        let invalidate = move || {
            for Range { start, end } in ranges {
                // It fails only if the kernel has forgotten the file, and its pages with it.
                _ = notifier.inval_inode(inode, start as i64, (end - start) as i64);
            }
        };
        frontend::spawn("farblock-inval", invalidate).map_err(|error| self.report(&error))?;
        Ok(invalidator.insert(sender).clone())
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.load(SeqCst) > 0
    }

    pub fn is_reachable(&self) -> bool {
        frontend::has_usable_path(&self.namespace.paths())
    }

    /// Whether acknowledged writes may be in the target's volatile cache, or lost from it.
    pub fn is_dirty(&self) -> bool {
        frontend::has_unflushed_writes(frontend::subsystem_of(&self.namespace), self.inode.0 as u32)
    }

    /// Records who has written. Call this before the write is acknowledged.
    pub fn add_writer(&self, owner: Option<u64>) {
        let mut writers = lock(&self.writers);
        if self.is_dirty() {
            writers.insert(owner);
        }
    }

    /// Whether any unflushed write may be this owner's.
    pub fn is_dirty_for(&self, owner: u64) -> bool {
        let mut writers = lock(&self.writers);
        if !self.is_dirty() {
            writers.clear();
        }
        writers.contains(&Some(owner)) || writers.contains(&None)
    }

    /// Converts an error to an errno, and logs the message that the errno cannot carry.
    pub fn report(&self, error: &Error) -> Errno {
        let (kind, now) = (mem::discriminant(error), Instant::now());
        let mut logged = lock(&self.logged);
        if logged.is_none_or(|(last, when)| last != kind || now - when > LOG_INTERVAL) {
            *logged = Some((kind, now));
            tracing::warn!("{}: {error}", self.name);
        }
        match error {
            Error::ReadOnly => Errno::ROFS,
            Error::Unsupported(_) => Errno::INVAL,
            Error::OutOfRange { .. } => Errno::NOSPC,
            Error::Status(status) if status.kind() == Status::CAPACITY_EXCEEDED => Errno::NOSPC,
            Error::Status(status) if status.kind() == Status::WRITE_PROTECTED => Errno::ROFS,
            _ if frontend::is_fenced_off(error) => Errno::BADE,
            _ => Errno::IO,
        }
    }
}
