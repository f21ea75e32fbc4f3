//! What it takes to be sure that a controller can no longer write, even from another process.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use farblock_nvme::vendor;

/// One controller's power to write, from its Connect until its fence.
#[derive(Debug)]
pub(crate) struct Lease {
    pub controller_id: u16,
    /// The target's name for it, if the target is one that can fence.
    pub name: vendor::Association,
    /// How long it can outlive our last word to it.
    pub bound: Duration,
    fenced: AtomicBool,
}

impl Lease {
    pub(crate) fn new(controller_id: u16, name: vendor::Association, bound: Duration) -> Arc<Self> {
        Arc::new(Self { controller_id, name, bound, fenced: AtomicBool::new(false) })
    }

    pub(crate) fn is_fenced(&self) -> bool {
        self.fenced.load(Acquire)
    }

    pub(crate) fn set_fenced(&self) {
        self.fenced.store(true, Release);
    }
}

/// Saves the leases that are not fenced, in place of those that it saved before.
pub(crate) type Journal = Box<dyn Fn(&[Arc<Lease>]) -> io::Result<()> + Send + Sync>;

/// How one process takes over from another that died with writes in flight.
#[derive(Default)]
pub(crate) struct Succession {
    /// What the dead process saved last. No write is sent until all of these are fenced.
    pub inherited: Vec<Arc<Lease>>,
    /// Called before a new controller carries any I/O. If it fails, the controller is not used.
    pub journal: Option<Journal>,
}
