//! This process's view of the other processes' records.
//!
//! The kernel queues an inotify event for a record's last close before anybody can learn that its
//! owner has died. So one look at that queue is enough to know that the view is up to date.

use std::collections::HashSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, RwLock, RwLockReadGuard, RwLockWriteGuard};

use farblock_fabric::Timestamp;
use farblock_fabric::fork::ProcessLocal;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{Access, access};

use super::lease_record::orphan_in;
use super::record::{Credentials, Kind, Name, PeerRecord, Record};
use crate::fencing::lease::Lease;
use crate::fencing::runtime_folder::runtime_folder;
use crate::types::Uuid;

/// Every user can add files here, none can remove another's, and it is empty at each start.
const SHARED_FOLDER: &str = "/dev/shm";

pub(super) struct PeerWatcher {
    folders: Vec<PathBuf>,
    /// See [`Name::process`].
    process: u64,
    serial: AtomicU64,
    /// Without it, each look reads the folders.
    inotify: Option<OwnedFd>,
    peers: RwLock<Peers>,
}

/// The records that matter, of the namespaces that this process writes to.
#[derive(Default)]
pub(super) struct Peers {
    topics: HashSet<u128>,
    /// Abandoned controllers.
    pub orphans: Vec<(Name, PeerRecord, Arc<Lease>)>,
    /// Rises with each new orphan.
    pub version: u64,
    /// The ranges of processes that are alive.
    pub ranges: Vec<(Name, PeerRecord)>,
}

impl PeerWatcher {
    /// Watches the shared folder and the runtime folder: a container has a shared folder of its
    /// own, but may have been given the host's runtime folder.
    pub fn of_this_process() -> Arc<Self> {
        static WATCHER: ProcessLocal<OnceLock<Arc<PeerWatcher>>> = ProcessLocal::new(OnceLock::new);

        let start = || {
            let folders = [SHARED_FOLDER.into(), runtime_folder()];
            if access(SHARED_FOLDER, Access::WRITE_OK).is_err() {
                _ = DirBuilder::new().recursive(true).mode(0o700).create(&folders[1]);
            }
            Self::of(folders.into())
        };
        WATCHER.get_or_init(start).clone()
    }

    pub fn of(mut folders: Vec<PathBuf>) -> Arc<Self> {
        folders.dedup();
        folders.retain(|folder| access(folder, Access::READ_OK).is_ok());
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::DELETE;
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let inotify = inotify.filter(|inotify| {
            folders.iter().all(|folder| inotify::add_watch(inotify, folder, events).is_ok())
        });
        if inotify.is_none() && !folders.is_empty() {
            tracing::warn!(
                "cannot use inotify, so writes are slower. Raise fs.inotify.max_user_instances"
            );
        }
        let (high, low) = Uuid::new_v4().as_u64_pair();
        let (process, serial, peers) = (high ^ low, 0.into(), RwLock::default());
        Arc::new(Self { folders, process, serial, inotify, peers })
    }

    /// Makes a record of this process.
    pub fn create(&self, kind: Kind, credentials: &Credentials, body: &[u8]) -> io::Result<Record> {
        let serial = self.serial.fetch_add(1, Relaxed);
        let name = Name { topic: credentials.topic(), process: self.process, serial, kind };
        Record::create(&self.folders, name, credentials, body)
    }

    /// From now on the view includes this topic.
    pub fn follow(&self, topic: u128) {
        let mut peers = self.peers.write().unwrap();
        if peers.topics.insert(topic) {
            self.scan(&mut peers);
        }
    }

    /// The view, with all that has happened before this call.
    pub fn peers(&self) -> RwLockReadGuard<'_, Peers> {
        let peers = self.peers.read().unwrap();
        if self.inotify.as_ref().is_some_and(|it| rustix::io::ioctl_fionread(it) == Ok(0)) {
            return peers;
        }
        drop(peers);
        let mut peers = self.peers.write().unwrap();
        if !self.take_events(&mut peers) {
            self.scan(&mut peers);
        }
        RwLockWriteGuard::downgrade(peers)
    }

    /// Applies the inotify events that are queued. False if some were lost.
    fn take_events(&self, peers: &mut Peers) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let (mut buffer, mut is_complete) = ([MaybeUninit::uninit(); 4096], true);
        // Only those that are there now, since other programs may add more without end.
        let queued_bytes = rustix::io::ioctl_fionread(inotify).unwrap_or(u64::MAX);
        let mut reads = queued_bytes / (buffer.len() as u64 / 2) + 1;
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while reads > 0 {
            let Ok(event) = events.next() else { break };
            is_complete &= !event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            let name = event.file_name().and_then(|name| Name::parse(name.to_str().ok()?));
            if let Some(name) = name.filter(|name| peers.topics.contains(&name.topic)) {
                // The event comes just before the kernel drops the lock.
                let is_closed = event.events().contains(ReadFlags::CLOSE_WRITE);
                peers.ranges.retain(|(known, _)| *known != name);
                for folder in self.folders.iter().filter(|_| name.process != self.process) {
                    peers.examine(&folder.join(name.to_string()), name, is_closed);
                }
            }
            reads -= u64::from(events.is_buffer_empty());
        }
        is_complete
    }

    fn scan(&self, peers: &mut Peers) {
        peers.ranges.clear();
        for entry in self.folders.iter().flat_map(fs::read_dir).flatten().flatten() {
            let name = entry.file_name().to_str().and_then(Name::parse);
            if let Some(name) = name.filter(|name| name.process != self.process) {
                peers.examine(&entry.path(), name, false);
            }
        }
    }
}

impl Peers {
    /// Adds a record to the view if it matters. If it never will, removes its file, where this user
    /// may.
    fn examine(&mut self, path: &Path, name: Name, is_closed: bool) {
        let Some(record) = PeerRecord::open(path) else { return };
        let (is_followed, now) = (self.topics.contains(&name.topic), Timestamp::now());
        if !is_closed && !record.is_abandoned() {
            let is_new = self.ranges.iter().all(|(known, _)| *known != name);
            if name.kind == Kind::Ranges && is_followed && is_new {
                self.ranges.push((name, record));
            }
            return;
        }
        self.orphans.retain(|(_, _, lease)| lease.expiry.is_some_and(|expiry| now < expiry));
        let known = self.orphans.iter().find(|(known, ..)| *known == name);
        let orphan = (name.kind == Kind::Lease).then(|| orphan_in(&record, now)).flatten();
        match (known, orphan) {
            (_, None) => _ = fs::remove_file(path),
            (Some((_, _, lease)), _) => lease.remove_when_fenced(path.into()),
            (None, Some(lease)) if is_followed => {
                lease.remove_when_fenced(path.into());
                self.orphans.push((name, record, lease));
                self.version += 1;
            }
            (None, Some(_)) => {}
        }
    }
}
