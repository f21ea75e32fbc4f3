//! One namespace as a file.

use std::collections::BTreeSet;
use std::mem::{self, Discriminant};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use farblock_core::frontend::{self, Reply, Request, lock};
use farblock_core::{Error, Namespace, Status};
use futures_lite::future::block_on;
use rustix::io::Errno;

use crate::inodes::Inode;
use crate::page_cache::PageCache;
use crate::writeback::write_changes;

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
    pub page_cache: PageCache,
    in_flight: AtomicUsize,
    /// The kind of error that was last logged, and when.
    logged: Mutex<Option<(Discriminant<Error>, Instant)>>,
}

impl File {
    pub fn new(name: String, namespace: Namespace, inode: Inode) -> Self {
        let (writers, in_flight, logged) = Default::default();
        let (modified, page_cache) = (SystemTime::now().into(), PageCache::new(inode));
        Self { name, namespace, inode, modified, writers, page_cache, in_flight, logged }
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

    /// Writes back pages of a shared mapping. That takes several steps, and so a thread.
    pub fn write_back(
        self: Arc<Self>,
        (offset, after): (u64, Vec<u8>),
        done: impl Fn(Result<Reply<'_>, Errno>) + Clone + Send + 'static,
    ) {
        self.in_flight.fetch_add(1, SeqCst);
        let changes = (self.page_cache.exchange(offset, &after), after);
        let (namespace, changes) = (self.namespace.clone(), Arc::new(changes));
        let attempted = changes.clone();
        let finish = move |outcome: Result<(), Error>| {
            if outcome.is_err() {
                self.page_cache.fail_writeback(offset, &attempted.0, &attempted.1);
            }
            self.touch();
            self.add_writer(None);
            done(outcome.map(|()| Reply::default()).map_err(|error| self.report(&error)));
            self.in_flight.fetch_sub(1, SeqCst);
        };
        let fail = finish.clone();
        let write =
            move || finish(block_on(write_changes(&namespace, offset, &changes.0, &changes.1)));
        frontend::spawn("farblock-pages", write).unwrap_or_else(|error| fail(Err(error)));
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
