//! What the control thread and the queues of one subsystem share.
//!
//! The control thread publishes immutable [`View`]s. A queue compares one number to learn that
//! there is a new one, and sends [`Order`]s the other way. Neither waits for the other.

mod claimed;
mod unflushed;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;
use std::time::Duration;

use farblock_fabric::host::QueueSpec;
use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::fabrics::{Connect, ConnectAttributes, ConnectData, FabricsType};
use farblock_nvme::tcp::Digests;

use slab::Slab;

pub use self::claimed::ClaimState;
pub(crate) use self::unflushed::{Cache, Due, Unflushed, Writes};
use crate::journal::Journal;
use crate::lease::Lease;
use crate::orphans::OrphanRegistry;
use crate::reservation::Notice;
use crate::{Address, Command, Error, Host, NamespaceInfo, Nqn, Options, PathInfo, SubsystemInfo};

/// How long one connection may take to come up.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a target may take over one command.
pub(crate) const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

/// Who connects to what, and how.
#[derive(Clone)]
pub struct ConnectParams {
    pub(crate) host: Host,
    pub(crate) nqn: Nqn,
    pub(crate) options: Options,
    /// The connection is kept alive. One to a discovery service needn't be.
    pub(crate) stays: bool,
}

impl ConnectParams {
    /// To connect to `nqn` with these options.
    pub fn new(nqn: &Nqn, options: &Options) -> Result<Self, Error> {
        if options.dhchap_controller_key.is_some() && options.dhchap_key.is_none() {
            return Err(Error::Key("a controller key needs a key for the host. Give both".into()));
        }
        let (host, stays) = (options.resolved_host()?, !nqn.is_discovery());
        Ok(Self { host, nqn: nqn.clone(), options: options.clone(), stays })
    }

    pub(crate) fn digests(&self) -> Digests {
        Digests::new().with_header(self.options.header_digest).with_data(self.options.data_digest)
    }

    /// The Connect command for a queue, and its data.
    pub(crate) fn connect(&self, spec: &QueueSpec, controller_id: u16) -> (Command, ConnectData) {
        let mut connect = Connect::default();
        connect.queue_id = spec.queue_id.into();
        connect.depth_less_one = (spec.depth - 1).into();
        connect.attributes = ConnectAttributes::new().with_no_flow_control(true);
        if spec.queue_id == 0 && self.stays {
            connect.keep_alive_ms = (self.options.keep_alive.as_millis() as u32).into();
        }
        let data = ConnectData::new(self.host.nqn(), self.host.id(), &self.nqn, controller_id);
        (FabricsType::CONNECT.command(connect), data)
    }
}

/// The most that one command may cover, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub transfer: u64,
    pub write_zeroes: u64,
    pub verify: u64,
    /// In blocks.
    pub discard_blocks: u32,
}

/// One controller at the target, from its Connect until its loss.
pub(crate) struct Association {
    pub endpoint: Endpoint,
    pub lease: Arc<Lease>,
    /// For its I/O queues, but for their IDs.
    pub spec: QueueSpec,
    pub limits: Limits,
    /// It is a `farblockd`'s that has Claim and Hold, and names its caches.
    pub is_farblock: bool,
    /// It reports a volatile write cache.
    pub has_cache: bool,
    /// The one that has been free longest comes first, so the target has seen it go.
    pub free_queue_ids: Mutex<VecDeque<u16>>,
    /// Why it was given up, and since when it had not worked.
    pub loss: OnceLock<(String, Timestamp)>,
    /// Rises whenever its I/O queues are to authenticate again.
    pub renewals: AtomicU64,
}

impl Association {
    pub(crate) fn is_lost(&self) -> bool {
        self.loss.get().is_some()
    }
}

/// How well a controller serves a namespace. Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Preference {
    Optimized,
    Standby,
}

/// A live controller, and the namespaces that it may be used for.
#[derive(Clone)]
pub(crate) struct Route {
    pub path: usize,
    pub association: Arc<Association>,
    pub serves: Arc<BTreeMap<u32, Preference>>,
}

pub(crate) struct NamespaceView {
    pub info: NamespaceInfo,
    /// Since when no route has served it.
    pub down_since: Option<Timestamp>,
}

#[derive(Default)]
pub(crate) struct View {
    pub namespaces: BTreeMap<u32, NamespaceView>,
    /// In the order of their paths.
    pub routes: Vec<Route>,
    pub paths: Vec<PathInfo>,
}

/// A raw admin command's result and data, or why there are none.
pub(crate) type AdminDone = Box<dyn FnOnce(Result<(u64, Vec<u8>), Error>) + Send>;

/// It is given a namespace's ID, and what has happened there.
pub(crate) type Listener = Arc<dyn Fn(u32, Notice) + Send + Sync>;

/// What the control thread can be asked.
pub(crate) enum Order {
    /// Every controller of this path is out of queues.
    MoreQueues(usize),
    /// The target has said something that doesn't fit the view.
    Rescan,
    /// The application wants every queue to authenticate again.
    Reauthenticate,
    /// These are the paths from now on. New ones go last.
    Paths(Vec<Address>),
    /// Another session has lost this controller.
    Fence(Arc<Lease>),
    Admin(Command, Vec<u8>, AdminDone),
}

/// By the IDs of their namespaces.
pub(crate) type Claims = Arc<BTreeMap<u32, Arc<ClaimState>>>;

/// One connected subsystem: what its admin thread and its I/O threads share.
pub struct Session {
    pub(crate) terms: ConnectParams,
    /// The paths that it starts with.
    pub(crate) addresses: Vec<Address>,
    pub(crate) book: Arc<Mutex<OrphanRegistry>>,
    /// `None` in the simulator, which has no files.
    pub(crate) journal: Option<Journal>,
    pub(crate) info: OnceLock<SubsystemInfo>,
    pub(crate) watchers: Mutex<Vec<Arc<dyn Fn() + Send + Sync>>>,
    pub(crate) listeners: Mutex<Vec<Listener>>,
    pub(crate) unflushed: Unflushed,
    claims: Mutex<Claims>,
    view: Mutex<Arc<View>>,
    /// Rises whenever the queues have something new to look at.
    version: AtomicU64,
    /// `None` once the control thread has ended.
    orders: Mutex<Option<Vec<Order>>>,
    pub(crate) control: OnceLock<Waker>,
    pub(crate) queues: Mutex<Slab<Waker>>,
    /// Controllers with writes that were reported as failed, and that can still land.
    orphans: Mutex<Vec<Arc<Lease>>>,
    barred: AtomicBool,
    closed: AtomicBool,
}

impl Session {
    /// A session that is not yet connected. The sessions of one process share one registry.
    pub fn new(
        terms: ConnectParams,
        addresses: Vec<Address>,
        book: Arc<Mutex<OrphanRegistry>>,
    ) -> Self {
        Self {
            terms,
            addresses,
            book,
            journal: None,
            info: OnceLock::new(),
            watchers: Mutex::default(),
            listeners: Mutex::default(),
            unflushed: Unflushed::default(),
            claims: Mutex::default(),
            view: Mutex::default(),
            version: AtomicU64::new(1),
            orders: Mutex::new(Some(Vec::new())),
            control: OnceLock::new(),
            queues: Mutex::default(),
            orphans: Mutex::default(),
            barred: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        }
    }

    /// The namespaces as they are now, in the order of their IDs.
    pub fn namespaces(&self) -> Vec<NamespaceInfo> {
        self.view().namespaces.values().map(|namespace| namespace.info.clone()).collect()
    }

    pub(crate) fn no_such_namespace(&self, id: u32) -> Error {
        Error::NoSuchNamespace { nqn: self.terms.nqn.clone(), id }
    }

    pub(crate) fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.view.lock().unwrap().clone()
    }

    pub(crate) fn publish(&self, view: View) {
        *self.view.lock().unwrap() = Arc::new(view);
        self.stir();
    }

    /// From now on the namespace's I/O goes on only for as long as the host keeps this claim.
    pub fn claim(self: &Arc<Self>, nsid: u32, claimed: ClaimState) -> Arc<ClaimState> {
        let (claimed, session) = (Arc::new(claimed), Arc::downgrade(self));
        Arc::make_mut(&mut self.claims.lock().unwrap()).insert(nsid, claimed.clone());
        let told = claimed.clone();
        self.listeners.lock().unwrap().push(Arc::new(move |id, _| {
            if let Some(session) = session.upgrade().filter(|_| id == nsid) {
                told.note_notice();
                session.stir();
            }
        }));
        self.stir();
        claimed
    }

    pub(crate) fn claims(&self) -> Claims {
        self.claims.lock().unwrap().clone()
    }

    /// Whether no other host can write to the namespace while this session does.
    pub(crate) fn is_claimed(&self, nsid: u32) -> bool {
        self.claims.lock().unwrap().contains_key(&nsid)
    }

    /// Whether the namespace's target is a `farblockd` that has Claim.
    pub(crate) fn is_farblock(&self, nsid: u32) -> bool {
        self.view()
            .routes
            .iter()
            .any(|it| it.serves.contains_key(&nsid) && it.association.is_farblock)
    }

    /// Makes every thread look again.
    pub(crate) fn stir(&self) {
        self.version.fetch_add(1, AcqRel);
        self.queues.lock().unwrap().iter().for_each(|(_, queue)| queue.wake_by_ref());
        self.control.get().into_iter().for_each(Waker::wake_by_ref);
    }

    pub(crate) fn order(&self, order: Order) {
        let mut orders = self.orders.lock().unwrap();
        if let Some(orders) = &mut *orders {
            orders.push(order);
            self.control.get().into_iter().for_each(Waker::wake_by_ref);
        } else if let Order::Admin(_, _, done) = order {
            drop(orders);
            done(Err(Error::Closed));
        }
    }

    /// With `last`, later orders are refused.
    pub(crate) fn take_orders(&self, last: bool) -> Vec<Order> {
        let mut orders = self.orders.lock().unwrap();
        if last { orders.take() } else { orders.as_mut().map(mem::take) }.unwrap_or_default()
    }

    /// Gives a controller up. Every thread stops using it, and its fence begins.
    pub(crate) fn lose(&self, association: &Association, reason: String, since: Timestamp) {
        if association.loss.set((reason, since)).is_ok() {
            self.stir();
        }
    }

    /// Holds every new write until `lease` is fenced. False if that is nothing new.
    pub(crate) fn bar_writes(&self, lease: &Arc<Lease>) -> bool {
        let mut orphans = self.orphans.lock().unwrap();
        let is_new = !lease.is_fenced() && !orphans.iter().any(|it| Arc::ptr_eq(it, lease));
        if is_new {
            orphans.push(lease.clone());
            self.barred.store(true, Release);
        }
        is_new
    }

    pub(crate) fn writes_are_barred(&self) -> bool {
        self.barred.load(Acquire)
    }

    /// The controller of `lease` can no longer write.
    pub(crate) fn fenced(&self, lease: &Lease) {
        let mut orphans = self.orphans.lock().unwrap();
        lease.set_fenced();
        orphans.retain(|orphan| !orphan.is_fenced());
        self.barred.store(!orphans.is_empty(), Release);
        drop(orphans);
        self.stir();
    }

    /// Starts to disconnect.
    pub fn close(&self) {
        self.closed.store(true, Release);
        self.stir();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }
}
