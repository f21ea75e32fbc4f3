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

    pub(crate) fn set_fenced(&self) {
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
