//! What the admin thread publishes: the namespaces, and the controllers that lead to them.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};

use farblock_fabric::host::QueueSpec;
use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::{Nsid, Qid};

use crate::auth::Credentials;
use crate::fencing::Lease;
use crate::types::{Address, NamespaceInfo, PathCounters, PathInfo};

#[derive(Default)]
pub(crate) struct Snapshot {
    pub namespaces: BTreeMap<Nsid, NamespaceState>,
    /// In the order of their paths.
    pub routes: Vec<Route>,
    pub paths: Vec<PathInfo>,
    /// The paths that nobody gave, but gateways have named.
    pub learned_paths: Vec<Address>,
    pub has_gateways: bool,
    /// One for each of `paths`.
    pub counters: Vec<Arc<Mutex<PathCounters>>>,
}

impl Snapshot {
    pub fn infos(&self) -> impl Iterator<Item = &NamespaceInfo> {
        self.namespaces.values().map(|namespace| &namespace.info)
    }

    /// What is wrong with the paths, for an error message.
    pub fn describe_paths(&self) -> String {
        let describe = |PathInfo { address, state, error, .. }: &PathInfo| match error {
            Some(error) => format!("{address}: {error}"),
            None => format!("{address} is {state}"),
        };
        Vec::from_iter(self.paths.iter().map(describe)).join("; ")
    }
}

pub(crate) struct NamespaceState {
    pub info: NamespaceInfo,
    /// Since when no route has served the namespace.
    pub down_since: Option<Timestamp>,
}

/// A live controller, and the namespaces that it may be used for.
#[derive(Clone)]
pub(crate) struct Route {
    /// The number of its path.
    pub path: usize,
    pub address: Address,
    pub association: Arc<Association>,
    pub counters: Arc<Mutex<PathCounters>>,
    pub serves: Arc<BTreeMap<Nsid, Preference>>,
}

/// The ANA states in which a controller serves a namespace. Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Preference {
    Optimized,
    NonOptimized,
}

/// One controller at the target, from its Connect until its loss.
pub(crate) struct Association {
    pub endpoint: Endpoint,
    pub source: Option<IpAddr>,
    pub credentials: Credentials,
    pub lease: Arc<Lease>,
    /// The parameters of its I/O queues, except for their QIDs.
    pub spec: QueueSpec,
    pub limits: Limits,
    /// The target is a `farblockd` that has the Claim and Hold commands, and cache epochs.
    pub has_extensions: bool,
    /// The controller reports a volatile write cache (VWC).
    pub has_volatile_cache: bool,
    /// The QID that has been free longest comes first, so the target has seen its queue close.
    pub free_qids: Mutex<VecDeque<Qid>>,
    pub loss: OnceLock<Loss>,
    /// Rises whenever the controller's I/O queues are to authenticate again.
    pub reauthentications: AtomicU64,
}

impl Association {
    pub fn is_lost(&self) -> bool {
        self.loss.get().is_some()
    }
}

/// Why a controller was given up, and since when it had not worked.
pub(crate) struct Loss {
    pub reason: String,
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub mdts_bytes: u64,
    /// WZSL.
    pub write_zeroes_bytes: u64,
    /// VSL.
    pub verify_bytes: u64,
    /// DMRSL.
    pub discard_blocks: u32,
}
