//! Holding one session's writes while an orphaned write can still land.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use super::lease::Lease;

pub(crate) struct WriteBarrier {
    /// The controllers whose fences it waits for.
    leases: Mutex<Vec<Arc<Lease>>>,
    /// Whether there are any, for a check without the lock.
    is_up: AtomicBool,
    request_fence: Box<dyn Fn(Arc<Lease>) + Send + Sync>,
}

impl WriteBarrier {
    pub(super) fn new(request_fence: impl Fn(Arc<Lease>) + Send + Sync + 'static) -> Self {
        Self {
            leases: Mutex::default(),
            is_up: false.into(),
            request_fence: Box::new(request_fence),
        }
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
