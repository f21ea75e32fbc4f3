//! What the admin thread and the I/O threads of one subsystem share.
//!
//! The admin thread publishes immutable [`Snapshot`]s, and an I/O thread compares one number to
//! learn that there is a new one. [`ControlMessage`]s go the other way. Neither thread waits for
//! the other.

mod claim_state;
mod mailbox;
mod snapshot;
mod unflushed;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use farblock_fabric::{Regions, Timestamp};
use farblock_nvme::Nsid;
use slab::Slab;

pub use self::claim_state::{ClaimState, describe_holder};
use self::mailbox::Mailbox;
pub(crate) use self::mailbox::{AdminCallback, ControlMessage};
pub(crate) use self::snapshot::{
    Association, Limits, Loss, NamespaceState, Preference, Route, Snapshot,
};
use self::unflushed::Unflushed;
pub(crate) use self::unflushed::{Cache, CacheWrites, FlushGoal};
use crate::fencing::{Fencing, OrphanRegistry};
use crate::types::reservation::Notice;
use crate::types::thread::{lock, thread_panicked};
use crate::types::{Address, ConnectParams, Error, NamespaceInfo, Result, SubsystemInfo};

type ChangeListener = Arc<dyn Fn() + Send + Sync>;
type NoticeListener = Arc<dyn Fn(Nsid, Notice) + Send + Sync>;

pub(crate) type Claims = Arc<BTreeMap<Nsid, Arc<ClaimState>>>;

/// One connected subsystem: what its admin thread and its I/O threads share.
pub struct Session {
    pub(crate) params: ConnectParams,
    /// The paths that it starts with.
    pub(crate) addresses: Vec<Address>,
    pub(crate) info: OnceLock<SubsystemInfo>,
    pub(crate) fencing: Fencing,
    pub(crate) unflushed: Unflushed,
    pub(crate) regions: Arc<Regions>,
    pub(crate) change_listeners: Mutex<Vec<ChangeListener>>,
    pub(crate) notice_listeners: Mutex<Vec<NoticeListener>>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) io_wakers: Mutex<Slab<Waker>>,
    claims: Mutex<Claims>,
    snapshot: Mutex<Arc<Snapshot>>,
    /// Rises whenever the I/O threads have something new to look at.
    version: AtomicU64,
    is_closed: AtomicBool,
    has_panicked: AtomicBool,
}

impl Session {
    /// A session that is not yet connected. The sessions of one process share one registry.
    pub fn new(
        params: ConnectParams,
        addresses: Vec<Address>,
        orphans: Arc<Mutex<OrphanRegistry>>,
    ) -> Self {
        let mailbox = Arc::new(Mailbox::new());
        let admin = mailbox.clone();
        Self {
            params,
            addresses,
            info: OnceLock::new(),
            fencing: Fencing::new(orphans, move |lease| admin.send(ControlMessage::Fence(lease))),
            unflushed: Unflushed::default(),
            regions: Arc::default(),
            change_listeners: Mutex::default(),
            notice_listeners: Mutex::default(),
            mailbox,
            io_wakers: Mutex::default(),
            claims: Mutex::default(),
            snapshot: Mutex::default(),
            version: AtomicU64::new(1),
            is_closed: AtomicBool::new(false),
            has_panicked: AtomicBool::new(false),
        }
    }

    /// The namespaces as they are now, in the order of their IDs.
    pub fn namespaces(&self) -> Vec<NamespaceInfo> {
        self.snapshot().infos().cloned().collect()
    }

    pub(crate) fn namespace(&self, nsid: Nsid) -> Result<NamespaceInfo> {
        let info = self.snapshot().namespaces.get(&nsid).map(|namespace| namespace.info.clone());
        info.ok_or_else(|| self.no_such_namespace(nsid))
    }

    pub(crate) fn no_such_namespace(&self, nsid: Nsid) -> Error {
        Error::NoSuchNamespace { nqn: self.params.nqn.clone(), id: nsid.0 }
    }

    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.lock().unwrap().clone()
    }

    pub(crate) fn publish(&self, snapshot: Snapshot) {
        *self.snapshot.lock().unwrap() = Arc::new(snapshot);
        self.notify();
    }

    /// From now on the namespace's I/O goes on only for as long as the host keeps this claim.
    pub fn claim(self: &Arc<Self>, nsid: u32, claim: ClaimState) -> Arc<ClaimState> {
        let (nsid, claim) = (Nsid(nsid), Arc::new(claim));
        Arc::make_mut(&mut self.claims.lock().unwrap()).insert(nsid, claim.clone());
        let (session, noticed) = (Arc::downgrade(self), claim.clone());
        self.notice_listeners.lock().unwrap().push(Arc::new(move |id, _| {
            if let Some(session) = session.upgrade().filter(|_| id == nsid) {
                noticed.count_notice();
                session.notify();
            }
        }));
        self.notify();
        claim
    }

    pub(crate) fn claims(&self) -> Claims {
        self.claims.lock().unwrap().clone()
    }

    /// Makes every thread look at the session again.
    pub(crate) fn notify(&self) {
        self.version.fetch_add(1, AcqRel);
        lock(&self.io_wakers).iter().for_each(|(_, waker)| waker.wake_by_ref());
        self.mailbox.wake();
    }

    pub(crate) fn send(&self, message: ControlMessage) {
        self.mailbox.send(message);
    }

    /// Gives a controller up. Every thread stops using it, and its fence begins.
    pub(crate) fn mark_lost(&self, association: &Association, reason: String, since: Timestamp) {
        if association.loss.set(Loss { reason, since }).is_ok() {
            self.notify();
        }
    }

    /// Starts to disconnect.
    pub fn close(&self) {
        self.is_closed.store(true, Release);
        self.notify();
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }

    /// Runs some of the session's work. A panic there closes the session, and goes no further.
    #[inline]
    pub(crate) fn contain<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).map_err(|_| {
            self.has_panicked.store(true, Release);
            self.close();
            thread_panicked()
        })
    }

    #[inline]
    pub(crate) fn has_panicked(&self) -> bool {
        self.has_panicked.load(Acquire)
    }

    /// What a request fails with once the session is closed.
    pub(crate) fn closed_error(&self) -> Error {
        if self.has_panicked() { thread_panicked() } else { Error::Closed }
    }
}
