//! How to connect.

use std::collections::HashSet;
use std::num::NonZero;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use farblock_fabric::host::QueueSpec;
use farblock_fabric::{AckTimeout, Endpoint, NetworkOptions};
use farblock_nvme::auth::Names;
use farblock_nvme::fabrics::{Connect, ConnectAttributes, ConnectData, FabricsType};
use farblock_nvme::tcp::Digests;
use farblock_nvme::{CntlId, Command, Nqn, Qid};

use super::Uuid;
use super::error::Error;
use super::host::Host;
use super::key::{DhchapKey, TlsKey};

/// How long one queue may take to come up.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a target may take over one command.
pub(crate) const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a closing connection spends on shutting its controllers down.
pub(crate) const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(500);

/// How commands are spread over the paths that work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// The first path that works, in the order given.
    #[default]
    Failover,
    /// Each path in turn.
    RoundRobin,
    /// The path with the fewest commands in flight.
    LeastQueueDepth,
}

/// When a write ends, on a target other than `farblockd` that reports a volatile cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WriteCache {
    /// Once a flush has put it on stable media.
    #[default]
    Through,
    /// Once the target has it. If its connection is lost before the next flush, every later flush
    /// fails with [`Error::WritesLost`].
    Back,
}

/// How to connect. The defaults suit most programs.
///
/// ```
/// use std::time::Duration;
///
/// let options = farblock::Options::new().queues(2).deadline(Some(Duration::from_secs(30)));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) host: Option<Host>,
    /// Clones share these until one is given a key, so that an attachment can take new ones live.
    keys: Arc<Mutex<Keys>>,
    pub(crate) allow_plain_text: bool,
    pub(crate) network: NetworkOptions,
    pub(crate) queues: usize,
    pub(crate) depth: u16,
    pub(crate) keep_alive: Duration,
    pub(crate) header_digest: bool,
    pub(crate) data_digest: bool,
    pub(crate) deadline: Option<Duration>,
    pub(crate) policy: Policy,
    pub(crate) buffer_memory: usize,
    pub(crate) follow_referrals: bool,
    pub(crate) all_paths: bool,
    pub(crate) only_writer: bool,
    pub(crate) write_cache: WriteCache,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Keys {
    pub host: Option<DhchapKey>,
    pub controller: Option<DhchapKey>,
    pub tls: Option<TlsKey>,
    /// Every path must get a key for TLS from `host`.
    pub concatenates: bool,
}

impl Keys {
    /// A hash of each key by which this host is known, the current one first.
    pub fn digests(&self) -> Vec<Uuid> {
        let tls = || self.tls.as_ref().map(|key| key.source.digests());
        self.host.as_ref().map(|key| key.0.digests()).or_else(tls).unwrap_or_default()
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            host: None,
            keys: Arc::default(),
            allow_plain_text: false,
            network: NetworkOptions::default(),
            queues: thread::available_parallelism().map_or(1, NonZero::get).min(4),
            depth: 128,
            keep_alive: Duration::from_secs(5),
            header_digest: false,
            data_digest: false,
            deadline: Some(Duration::from_secs(600)),
            policy: Policy::default(),
            buffer_memory: 64 << 20,
            follow_referrals: true,
            all_paths: false,
            only_writer: false,
            write_cache: WriteCache::default(),
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Who to connect as. The default is [`Host::of_this_machine`].
    pub fn host(self, host: Host) -> Self {
        Self { host: Some(host), ..self }
    }

    /// The key with which this host proves who it is, on each queue where the target asks it to.
    pub fn dhchap_key(self, key: DhchapKey) -> Self {
        Self { keys: Arc::new(Keys { host: Some(key), ..self.keys() }.into()), ..self }
    }

    /// The key that the target must prove to have. A subsystem that does not is refused, and so is
    /// one that never asks for authentication. It needs [`dhchap_key`](Self::dhchap_key) too.
    pub fn dhchap_controller_key(self, key: DhchapKey) -> Self {
        Self { keys: Arc::new(Keys { controller: Some(key), ..self.keys() }.into()), ..self }
    }

    /// Encrypts every connection with TLS, discovery too, and has both ends prove this key. A path
    /// that has no TLS is refused, and so is RDMA. It needs OpenSSL 3 at run time.
    pub fn tls_key(self, key: TlsKey) -> Self {
        Self { keys: Arc::new(Keys { tls: Some(key), ..self.keys() }.into()), ..self }
    }

    /// Whether to insist on TLS as [`tls_key`](Self::tls_key) does, but with a key that is generated
    /// from [`dhchap_key`](Self::dhchap_key) for each path. When this is off, as it is by default,
    /// that happens only where a target demands it, and from then on at that address.
    pub fn secure_concatenation(self, on: bool) -> Self {
        Self { keys: Arc::new(Keys { concatenates: on, ..self.keys() }.into()), ..self }
    }

    /// Whether a host that has TLS uses RDMA too, and plain TCP where a target has no TLS. Whoever
    /// can alter packets can then turn TLS off. Off by default.
    pub fn allow_plain_text(self, on: bool) -> Self {
        Self { allow_plain_text: on, ..self }
    }

    /// How many threads serve the async and blocking APIs, each with one queue on every path. The
    /// default is one for each core, up to 4, and the least is 1.
    pub fn queues(self, queues: usize) -> Self {
        Self { queues: queues.max(1), ..self }
    }

    /// How many commands each queue has in flight on a path, if the target allows so many. The
    /// default is 128, and the least is 1.
    pub fn depth(self, depth: u16) -> Self {
        Self { depth: depth.max(1), ..self }
    }

    /// How long a path may be silent before either end gives it up. The default is 5 s, and the
    /// least is 100 ms: it cannot be turned off, since it bounds how long a lost write can land.
    pub fn keep_alive(self, timeout: Duration) -> Self {
        let max = Duration::from_millis(u32::MAX.into());
        Self { keep_alive: timeout.clamp(Duration::from_millis(100), max), ..self }
    }

    /// The traffic class of every connection, as the IP header's ToS byte: four times the DSCP. On
    /// RoCE and InfiniBand it holds for both directions. By default the system chooses.
    pub fn tos(self, tos: u8) -> Self {
        Self { network: NetworkOptions { tos: Some(tos), ..self.network }, ..self }
    }

    /// How long a RoCE or InfiniBand card waits for an acknowledgement before it sends again. It is
    /// rounded to what a card can count, from 1 ms to 69 s. By default the system chooses.
    pub fn ack_timeout(self, timeout: Duration) -> Self {
        let ack_timeout = Some(AckTimeout::near(timeout));
        Self { network: NetworkOptions { ack_timeout, ..self.network }, ..self }
    }

    /// Whether TCP checks headers with CRC32C. Off by default.
    pub fn header_digest(self, on: bool) -> Self {
        Self { header_digest: on, ..self }
    }

    /// Whether TCP checks data with CRC32C. Off by default.
    pub fn data_digest(self, on: bool) -> Self {
        Self { data_digest: on, ..self }
    }

    /// How long I/O is held while no path works, before it fails with [`Error::Deadline`]. `None`
    /// holds it for ever. The default is 600 s.
    pub fn deadline(self, deadline: Option<Duration>) -> Self {
        Self { deadline, ..self }
    }

    /// How to choose among several paths. The default is [`Policy::Failover`].
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// The most buffer memory that each queue takes, in bytes. It is taken as it is needed. The
    /// default is 64 MiB, and the least is 2 MiB.
    pub fn buffer_memory(self, bytes: usize) -> Self {
        Self { buffer_memory: bytes.max(2 << 20), ..self }
    }

    /// Whether to ask the discovery services that a target refers to, when it lacks what is looked
    /// for or the whole cluster is. On by default.
    pub fn follow_referrals(self, on: bool) -> Self {
        Self { follow_referrals: on, ..self }
    }

    /// Whether the other addresses at which the cluster lists a namespace's subsystem become paths
    /// too, after those of its [`Location`](crate::Location)s. Every path must then show the same
    /// serial number. Off by default.
    pub fn all_paths(self, on: bool) -> Self {
        Self { all_paths: on, ..self }
    }

    /// Promises that no other host writes to the namespace. A write to part of a block needs that
    /// where the target has no compare-and-write, since it could undo another host's. Off by
    /// default.
    pub fn only_writer(self, on: bool) -> Self {
        Self { only_writer: on, ..self }
    }

    /// When a write of the async and blocking APIs ends. The default is [`WriteCache::Through`]. A
    /// polled queue sends no flush but those that it is given.
    pub fn write_cache(self, write_cache: WriteCache) -> Self {
        Self { write_cache, ..self }
    }

    pub(crate) fn keys(&self) -> Keys {
        self.keys.lock().unwrap().clone()
    }

    /// Whether only a path with TLS will do.
    pub(crate) fn requires_tls(&self) -> bool {
        let Keys { tls, concatenates, .. } = self.keys();
        (concatenates || tls.is_some()) && !self.allow_plain_text
    }

    /// Changes the keys of these options, and of every connection that was made with them.
    pub(crate) fn share_keys(&self, keys: Keys) {
        *self.keys.lock().unwrap() = keys;
    }

    pub(crate) fn resolved_host(&self) -> Result<Host, Error> {
        self.host.clone().map_or_else(Host::of_this_machine, Ok)
    }
}

/// Which host connects to which subsystem, and how.
#[derive(Clone)]
pub struct ConnectParams {
    pub(crate) host: Host,
    pub(crate) nqn: Nqn,
    pub(crate) options: Options,
    /// The controller gets a KATO, and is kept alive. A discovery controller need not be.
    pub(crate) is_persistent: bool,
    /// Where secure concatenation has given TLS so far.
    pub(crate) concatenated_at: Arc<Mutex<HashSet<Endpoint>>>,
}

impl ConnectParams {
    /// To connect to `nqn` with these options.
    pub fn new(nqn: &Nqn, options: &Options) -> Result<Self, Error> {
        let Keys { host, controller, tls, concatenates } = options.keys();
        let refuse = |reason: &str| Err(Error::Key(reason.into()));
        if host.is_none() && controller.is_some() {
            return refuse("a controller key needs a key for the host. Give both");
        } else if concatenates && tls.is_some() {
            return refuse("secure concatenation takes the place of a TLS key. Give only one");
        } else if concatenates && host.is_none() {
            return refuse("secure concatenation needs a DH-HMAC-CHAP key for the host. Give one");
        }
        Ok(Self {
            host: options.resolved_host()?,
            nqn: nqn.clone(),
            options: options.clone(),
            is_persistent: !nqn.is_discovery(),
            concatenated_at: Arc::default(),
        })
    }

    pub(crate) fn names(&self) -> Names {
        Names { host: self.host.nqn().clone(), subsystem: self.nqn.clone() }
    }

    pub(crate) fn digests(&self) -> Digests {
        Digests::new().with_header(self.options.header_digest).with_data(self.options.data_digest)
    }

    /// The Connect command for a queue, and its data.
    pub(crate) fn connect(&self, spec: &QueueSpec, cntlid: CntlId) -> (Command, ConnectData) {
        let mut connect = Connect::default();
        connect.queue_id = spec.queue_id.into();
        connect.depth_less_one = (spec.depth - 1).into();
        connect.attributes = ConnectAttributes::new().with_no_flow_control(true);
        if Qid(spec.queue_id) == Qid::ADMIN && self.is_persistent {
            connect.keep_alive_ms = (self.options.keep_alive.as_millis() as u32).into();
        }
        let data = ConnectData::new(self.host.nqn(), self.host.id(), &self.nqn, cntlid.0);
        (FabricsType::CONNECT.command(connect), data)
    }
}
