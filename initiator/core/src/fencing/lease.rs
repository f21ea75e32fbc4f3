//! What it takes to be sure that a controller can no longer write, even from another process.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_nvme::{CntlId, vendor};

/// One controller's ability to write, from its Connect until it is fenced.
#[derive(Debug)]
pub struct Lease {
    /// The controller's ID.
    pub cntlid: CntlId,
    /// What a Fence command calls the controller, if the target has that command.
    pub name: vendor::Association,
    /// How long the controller can outlive the host's last command to it.
    pub timeout: Duration,
    /// When that time is over, if it is another process's controller.
    pub(crate) expiry: Option<Timestamp>,
    fenced: AtomicBool,
    /// The journal's files that make processes wait for it.
    records: Mutex<Vec<PathBuf>>,
}

impl Lease {
    /// The lease of a controller that is live, or whose time of death is unknown.
    pub fn new(cntlid: CntlId, name: vendor::Association, timeout: Duration) -> Arc<Self> {
        Self::with_expiry(cntlid, name, timeout, None)
    }

    pub(crate) fn with_expiry(
        cntlid: CntlId,
        name: vendor::Association,
        timeout: Duration,
        expiry: Option<Timestamp>,
    ) -> Arc<Self> {
        let (fenced, records) = (false.into(), Mutex::default());
        Arc::new(Self { cntlid, name, timeout, expiry, fenced, records })
    }

    /// Whether the controller can no longer write.
    pub fn is_fenced(&self) -> bool {
        self.fenced.load(Acquire)
    }

    pub(super) fn set_fenced(&self) {
        let mut records = self.records.lock().unwrap();
        records.drain(..).for_each(|path| _ = fs::remove_file(path));
        self.fenced.store(true, Release);
    }

    /// Removes a journal file once the controller is fenced. Another user's file cannot be removed,
    /// and stays until its owner finds that it has expired.
    pub(crate) fn remove_when_fenced(&self, record: PathBuf) {
        let mut records = self.records.lock().unwrap();
        if self.is_fenced() {
            _ = fs::remove_file(record);
        } else if !records.contains(&record) {
            records.push(record);
        }
    }
}

/// Holds one session's writes while an orphaned write can still land.
pub(crate) struct WriteBarrier {
    /// The controllers whose fences it waits for.
    leases: Mutex<Vec<Arc<Lease>>>,
    /// Whether there are any, for a check without the lock.
    is_up: AtomicBool,
    request_fence: Box<dyn Fn(Arc<Lease>) + Send + Sync>,
}

impl WriteBarrier {
    pub(super) fn new(request_fence: impl Fn(Arc<Lease>) + Send + Sync + 'static) -> Self {
        let request_fence = Box::new(request_fence);
        Self { leases: Mutex::default(), is_up: false.into(), request_fence }
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        self.is_up.load(Acquire)
    }

    /// Holds every new write until `lease` is fenced. False if that is nothing new.
    pub(super) fn raise(&self, lease: &Arc<Lease>) -> bool {
        let mut leases = self.leases.lock().unwrap();
        let is_new = !lease.is_fenced() && !leases.iter().any(|known| Arc::ptr_eq(known, lease));
        if is_new {
            leases.push(lease.clone());
            self.is_up.store(true, Release);
        }
        is_new
    }

    /// The same for another session's or process's controller, which this session then fences.
    pub fn adopt(&self, lease: &Arc<Lease>) {
        if self.raise(lease) {
            (self.request_fence)(lease.clone());
        }
    }

    /// Notes that the controller of `lease` can no longer write.
    pub fn mark_fenced(&self, lease: &Lease) {
        let mut leases = self.leases.lock().unwrap();
        lease.set_fenced();
        leases.retain(|lease| !lease.is_fenced());
        self.is_up.store(!leases.is_empty(), Release);
    }
}
