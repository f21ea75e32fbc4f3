//! What all of one host's controllers of one subsystem have in common.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, Weak};

use farblock_nvme::Nqn;

use crate::stats::WorkerStats;
use crate::throttle::RateLimiter;

pub(crate) struct Tenant {
    /// A hash of the host's NQN, by which `throttle` tells hosts apart.
    pub key: u64,
    pub stats: WorkerStats,
    /// Enforces the host's caps.
    pub rate_limiter: RateLimiter,
}

/// The hosts that are connected to one subsystem.
pub(crate) struct Tenants {
    all: Mutex<BTreeMap<Nqn, Weak<Tenant>>>,
    workers: usize,
}

impl Tenants {
    pub(crate) fn new(workers: usize) -> Self {
        Self { all: Mutex::default(), workers }
    }

    /// The tenant for `host`, which lasts as long as any of the host's queues.
    pub(crate) fn of(&self, host: &Nqn) -> Arc<Tenant> {
        let mut all = self.all.lock().unwrap();
        all.get(host).and_then(Weak::upgrade).unwrap_or_else(|| {
            let mut hasher = DefaultHasher::new();
            host.hash(&mut hasher);
            let (key, stats) = (hasher.finish(), WorkerStats::new(self.workers));
            let tenant = Arc::new(Tenant { key, stats, rate_limiter: RateLimiter::default() });
            all.retain(|_, tenant| tenant.strong_count() > 0);
            all.insert(host.clone(), Arc::downgrade(&tenant));
            tenant
        })
    }

    pub(crate) fn list(&self) -> Vec<(Nqn, Arc<Tenant>)> {
        let all = self.all.lock().unwrap();
        all.iter().filter_map(|(host, tenant)| Some((host.clone(), tenant.upgrade()?))).collect()
    }
}
