//! One host's association with one subsystem, as all of its queues see it.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::Nqn;
use farblock_nvme::log::ErrorEntry;

use crate::ana::Port;
use crate::holds::Holds;
use crate::id_history::Scan;
use crate::reservations::Notices;

/// A queue restarts the keep-alive timer at most this often. So the timer can run out that much
/// early, and never late: by then Linux's host may be sending the same writes on another path.
pub(crate) const KEEP_ALIVE_STEP: Duration = Duration::from_millis(10);

const SHORTEST_KEEP_ALIVE_MS: u32 = 1000;

/// How many entries the error log keeps.
pub(crate) const ERROR_ENTRIES: usize = 64;

/// The host behind a controller.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    pub nqn: Nqn,
    pub id: [u8; 16],
    pub peer: Endpoint,
}

impl Host {
    /// Whether both claim to be the same host, from wherever.
    pub(crate) fn is(&self, other: &Self) -> bool {
        (&self.nqn, self.id) == (&other.nqn, other.id)
    }
}

pub(crate) struct Controller {
    pub id: u16,
    /// Tells it from every other controller on this machine since it started.
    pub token: u64,
    pub host: Host,
    /// The listener of its admin queue.
    pub port: Arc<Port>,
    /// Unset until its admin queue has been let in. Then whether that has proved a key.
    pub is_authenticated: OnceLock<bool>,
    pub notices: Mutex<Notices>,
    pub holds: Mutex<Holds>,
    pub scan: Scan,
    /// The host has turned the write cache off.
    pub write_through: AtomicBool,
    /// The host has shut it down, and has not enabled it again.
    pub is_shut_down: AtomicBool,
    keep_alive_ms: AtomicU32,
    /// A [`Timestamp`]. Once it has passed, it never moves later again.
    expiry: AtomicU64,
    errors: Mutex<VecDeque<ErrorEntry>>,
}

impl Controller {
    pub(crate) fn new(id: u16, token: u64, host: Host, port: Arc<Port>) -> Self {
        Self {
            id,
            token,
            host,
            port,
            is_authenticated: OnceLock::new(),
            notices: Mutex::default(),
            holds: Mutex::default(),
            scan: Scan::default(),
            write_through: AtomicBool::new(false),
            is_shut_down: AtomicBool::new(false),
            keep_alive_ms: AtomicU32::new(0),
            expiry: AtomicU64::new(Timestamp::NEVER.0),
            errors: Mutex::default(),
        }
    }

    /// Whether its host has been let in, and is still using it.
    pub(crate) fn is_live(&self, now: Timestamp) -> bool {
        self.is_authenticated.get().is_some()
            && !self.is_shut_down.load(SeqCst)
            && now < self.expiry()
    }

    /// 0 if it never expires.
    pub(crate) fn keep_alive_ms(&self) -> u32 {
        self.keep_alive_ms.load(Relaxed)
    }

    /// Only the roster may call this, since it must know of an expiry that moves earlier.
    pub(crate) fn set_keep_alive_ms(&self, asked: u32, now: Timestamp) {
        let granted = if asked == 0 { 0 } else { asked.max(SHORTEST_KEEP_ALIVE_MS) };
        self.keep_alive_ms.store(granted, Relaxed);
        self.expiry.store(self.expiry_from(now).0, Release);
    }

    fn expiry_from(&self, now: Timestamp) -> Timestamp {
        match self.keep_alive_ms() {
            0 => Timestamp::NEVER,
            ms => now + Duration::from_millis(ms.into()),
        }
    }

    pub(crate) fn expiry(&self) -> Timestamp {
        Timestamp(self.expiry.load(Acquire))
    }

    /// A command has come. False if that is too late.
    pub(crate) fn feed(&self, now: Timestamp) -> bool {
        let later = |expiry: u64| (now.0 < expiry).then(|| expiry.max(self.expiry_from(now).0));
        self.expiry.fetch_update(AcqRel, Acquire, later).is_ok()
    }

    /// Enters a failed command in the error log.
    pub(crate) fn note_error(&self, mut entry: ErrorEntry) {
        let mut errors = self.errors.lock().unwrap();
        entry.count = errors.front().map_or(1.into(), |last| last.count + 1);
        errors.truncate(ERROR_ENTRIES - 1);
        errors.push_front(entry);
    }

    /// The error log, newest first.
    pub(crate) fn errors(&self) -> Vec<ErrorEntry> {
        self.errors.lock().unwrap().iter().copied().collect()
    }
}
