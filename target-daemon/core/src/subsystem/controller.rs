//! A controller: one host's association with one subsystem, which all of its queues share.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_nvme::log::ErrorEntry;
use farblock_nvme::reservation::{Notification, NotificationKind};
use farblock_nvme::{CntlId, Nsid};

use super::ana::Port;
use super::id_history::scan::Scan;
use super::keys::ProvedKey;
use crate::ids::Host;
use crate::namespace::holds::Holds;

/// A queue restarts the keep-alive timer at most this often. So KATO can run out that much early,
/// but never late: by then a Linux host may be sending the same writes on another path.
pub(crate) const KEEP_ALIVE_STEP: Duration = Duration::from_millis(10);

const MIN_KATO_MS: u32 = 1000;

/// How many entries the Error Information log page keeps: ELPE + 1.
pub(crate) const ERROR_ENTRIES: usize = 64;

pub(crate) struct Controller {
    pub id: CntlId,
    /// Distinguishes the controller from every other on this machine since boot, which a CNTLID
    /// does not.
    pub token: u64,
    pub host: Arc<Host>,
    /// The listener of the admin queue, whose ANA states apply to all of the controller's queues.
    pub port: Arc<Port>,
    /// Unset until the admin queue has been let in. Then whether that queue has authenticated.
    pub is_authenticated: OnceLock<bool>,
    /// The key that the admin queue has last proved.
    pub key: Mutex<Option<ProvedKey>>,
    /// The admin queue has TLS.
    pub is_encrypted: AtomicBool,
    pub notices: Mutex<Notices>,
    pub holds: Mutex<Holds>,
    pub scan: Scan,
    /// The host has turned the volatile write cache off, or was never shown one.
    pub write_through: AtomicBool,
    /// The host has set CC.SHN, and has not set CC.EN again since.
    pub is_shut_down: AtomicBool,
    kato_ms: AtomicU32,
    /// The [`Timestamp`] at which KATO runs out. Once that has passed, it is never extended.
    expiry: AtomicU64,
    errors: Mutex<VecDeque<ErrorEntry>>,
}

impl Controller {
    pub(crate) fn new(id: CntlId, token: u64, host: Host, port: Arc<Port>) -> Self {
        Self {
            id,
            token,
            host: Arc::new(host),
            port,
            is_authenticated: OnceLock::new(),
            key: Mutex::default(),
            is_encrypted: AtomicBool::new(false),
            notices: Mutex::default(),
            holds: Mutex::default(),
            scan: Scan::default(),
            write_through: AtomicBool::new(false),
            is_shut_down: AtomicBool::new(false),
            kato_ms: AtomicU32::new(0),
            expiry: AtomicU64::new(Timestamp::NEVER.0),
            errors: Mutex::default(),
        }
    }

    /// Whether the host has been let in, and is still using the controller.
    pub(crate) fn is_live(&self, now: Timestamp) -> bool {
        self.is_authenticated.get().is_some()
            && !self.is_shut_down.load(SeqCst)
            && now < self.expiry()
    }

    /// Whether it has only served for secure concatenation, at a listener that requires TLS. Some
    /// hosts enable and identify such a controller before they connect again.
    pub(crate) fn lacks_tls(&self) -> bool {
        self.port.tls && !self.is_encrypted.load(Relaxed)
    }

    /// KATO, or 0 if the controller never expires.
    pub(crate) fn kato_ms(&self) -> u32 {
        self.kato_ms.load(Relaxed)
    }

    /// Only the controller table may call this, because it must know if the expiry moves earlier.
    pub(crate) fn set_kato_ms(&self, asked: u32, now: Timestamp) {
        let granted = if asked == 0 { 0 } else { asked.max(MIN_KATO_MS) };
        self.kato_ms.store(granted, Relaxed);
        self.expiry.store(self.expiry_from(now).0, Release);
    }

    fn expiry_from(&self, now: Timestamp) -> Timestamp {
        match self.kato_ms() {
            0 => Timestamp::NEVER,
            ms => now + Duration::from_millis(ms.into()),
        }
    }

    pub(crate) fn expiry(&self) -> Timestamp {
        Timestamp(self.expiry.load(Acquire))
    }

    /// Restarts the keep-alive timer, as any command does (TBKAS). False if KATO has already run
    /// out.
    pub(crate) fn reset_keep_alive(&self, now: Timestamp) -> bool {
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

/// The most notifications that are kept. Newer ones are lost, which shows as a gap in their counts.
const MAX_NOTICES: usize = 256;

/// One controller's Reservation Notification log page.
#[derive(Debug, Default)]
pub(crate) struct Notices {
    /// The Reservation Notification Mask of each namespace, by NSID.
    pub masks: BTreeMap<Nsid, u8>,
    records: VecDeque<Notification>,
    count: u64,
}

impl Notices {
    pub(crate) fn add(&mut self, nsid: Nsid, kind: NotificationKind) {
        if self.masks.get(&nsid).is_some_and(|mask| mask & 1 << kind.0 != 0) {
            return;
        }
        self.count += 1;
        let mut record = Notification::default();
        (record.count, record.kind, record.nsid) = (self.count.into(), kind, nsid.into());
        self.records.push_back(record);
        self.records.truncate(MAX_NOTICES);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(crate) fn take(&mut self) -> Notification {
        let mut oldest = self.records.pop_front().unwrap_or_default();
        oldest.remaining = self.records.len() as u8;
        oldest
    }
}
