//! The async API.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use farblock_nvme::Nsid;
use futures_channel::oneshot;

use super::polled::{self, Subsystem};
use super::workers::{Placement, Recipient, Request, Responder, Workers, WriteOrder};
use crate::discovery::Cluster;
use crate::io::IoKind;
use crate::types::reservation::{Action, Notice, Report};
use crate::types::thread::{spawn, thread_panicked};
use crate::types::{
    Address, Bytes, Command, DiscoveryEntry, Error, Host, Location, NamespaceInfo, Options,
    PathCounters, PathInfo, Response, Result, SubsystemInfo,
};

/// Asks the discovery service at `address` what this host may connect to. It follows no referral.
pub async fn discover(address: &Address, options: &Options) -> Result<Vec<DiscoveryEntry>> {
    let (address, options) = (address.clone(), options.clone());
    on_a_thread(move || polled::discover(&address, &options)).await
}

/// Asks the discovery service at `address` and all that its referrals lead to. It fails only if
/// that first one does not answer.
pub async fn discover_cluster(address: &Address, options: &Options) -> Result<Cluster> {
    let (address, options) = (address.clone(), options.clone());
    on_a_thread(move || polled::discover_cluster(&address, &options)).await
}

/// A connection to a namespace, for async code on any runtime.
///
/// Clones share the connection. Offsets and lengths are in bytes and need no alignment: a write to
/// part of a block reads that block first, and undoes no other write to it. On a target without
/// compare-and-write, it therefore needs [`Options::only_writer`]. Requests of any size are split
/// and run in parallel.
///
/// Within this process, overlapping writes take effect in the order in which they were started.
/// **Dropping a future is safe**: its request either never starts or runs to its end, and in both
/// cases it cannot land on top of a later write.
///
/// The connection ends when the last clone is dropped and the last request is over.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), farblock::Error> {
/// # mod t { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/all/target.rs")); }
/// # let target = t::Target::new(); let url = &target.url(1);
/// let disk = farblock::Namespace::connect(url).await?;
/// tokio::try_join!(disk.write_at(0, "far"), disk.write_at(3, "block"))?;
/// disk.write_zeroes(1, 2).await?;
/// assert_eq!(disk.read_at(0, 8).await?, "f\0\0block");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Namespace {
    pub(crate) workers: Arc<Workers>,
    order: Arc<WriteOrder>,
    id: u32,
}

impl Workers {
    /// A handle to one of the subsystem's namespaces.
    pub fn namespace(self: &Arc<Self>, id: u32) -> Result<Namespace> {
        let order = WriteOrder::of(self.subsystem().info().nqn, &self.subsystem().namespace(id)?);
        Ok(Namespace { workers: self.clone(), order, id })
    }
}

impl Namespace {
    /// Connects to a [`Location`] such as `tcp://node1/nqn.2026-12.org.example:db/1`, with the
    /// default options. The NQN and the ID may be left out where there is only one.
    pub async fn connect(location: &str) -> Result<Self> {
        Self::connect_with(&[location.parse()?], &Options::default()).await
    }

    /// Connects to one namespace by one or more paths. It succeeds if any of them works, and keeps
    /// trying the others.
    pub async fn connect_with(paths: &[Location], options: &Options) -> Result<Self> {
        let (paths, options) = (paths.to_vec(), options.clone());
        on_a_thread(move || Self::connect_blocking(&paths, &options)).await
    }

    pub(crate) fn connect_blocking(paths: &[Location], options: &Options) -> Result<Self> {
        let (subsystem, id) = Subsystem::locate(paths, options)?;
        Workers::start(subsystem, options)?.namespace(id)
    }

    /// Another namespace of the same subsystem, on the same connection.
    pub fn sibling(&self, id: u32) -> Result<Self> {
        self.workers.namespace(id)
    }

    /// The namespace as it is now. It fails if the namespace has been removed.
    pub fn info(&self) -> Result<NamespaceInfo> {
        self.workers.subsystem().namespace(self.id)
    }

    /// The subsystem that holds the namespace.
    pub fn subsystem(&self) -> SubsystemInfo {
        self.workers.subsystem().info()
    }

    /// Who this connection is to the target.
    pub fn host(&self) -> &Host {
        self.workers.subsystem().host()
    }

    /// The state of each path.
    pub fn paths(&self) -> Vec<PathInfo> {
        self.workers.subsystem().paths()
    }

    /// What each path has carried.
    pub fn path_counters(&self) -> Vec<(Address, PathCounters)> {
        self.workers.subsystem().path_counters()
    }

    /// Has every queue authenticate again: see [`Subsystem::reauthenticate`].
    pub fn reauthenticate(&self) {
        self.workers.subsystem().reauthenticate();
    }

    /// Reads exactly `length` bytes.
    pub async fn read_at(&self, offset: u64, length: usize) -> Result<Bytes> {
        Ok(self.run(Request::read(offset, length)).await?.data.into())
    }

    /// Writes all of `data`. If the range passes the end, nothing is written. After any other
    /// error, any part of the range may hold the old bytes or the new.
    pub async fn write_at(&self, offset: u64, data: impl Into<Bytes>) -> Result<()> {
        self.run(Request::write(offset, data.into(), false)).await.map(drop)
    }

    /// As [`write_at`](Self::write_at), but ends only once the data is on stable media (FUA).
    pub async fn write_durable_at(&self, offset: u64, data: impl Into<Bytes>) -> Result<()> {
        self.run(Request::write(offset, data.into(), true)).await.map(drop)
    }

    /// Puts every write that has completed on stable media.
    pub async fn flush(&self) -> Result<()> {
        self.run(Request::flush()).await.map(drop)
    }

    /// Tells the target that the whole blocks within the range are unused. What they then read as
    /// is up to the target.
    pub async fn discard(&self, offset: u64, length: u64) -> Result<()> {
        self.run(Request::new(IoKind::Discard, offset, length)).await.map(drop)
    }

    /// Sets the range to zeroes, and lets the target free its space. A target without Write Zeroes
    /// is sent the zeroes.
    pub async fn write_zeroes(&self, offset: u64, length: u64) -> Result<()> {
        self.run(Request::write_zeroes(offset, length, true)).await.map(drop)
    }

    /// Writes `data` only if the blocks hold `expected`, with no other host's write in between.
    ///
    /// Both are the same number of whole blocks, up to
    /// [`max_compare_and_write_bytes`](NamespaceInfo::max_compare_and_write_bytes). It never takes
    /// effect twice, and may end in [`Error::Miscompare`] or [`Error::OutcomeUnknown`].
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), farblock::Error> {
    /// # mod t { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/all/target.rs")); }
    /// # let target = t::Target::new();
    /// # let disk = farblock::Namespace::connect(&target.url(1)).await?;
    /// let (free, taken) = ([0; 4096], [1; 4096]);
    /// disk.compare_and_write(0, &free, &taken).await?;
    /// let again = disk.compare_and_write(0, &free, &taken).await;
    /// assert!(matches!(again, Err(farblock::Error::Miscompare)));
    /// # Ok(()) }
    /// ```
    pub async fn compare_and_write(&self, offset: u64, expected: &[u8], data: &[u8]) -> Result<()> {
        if expected.len() != data.len() || data.is_empty() {
            let text = "what is compared and what is written differ in length, or are empty. Give \
                        the same number of blocks for both";
            return Err(Error::Unsupported(text.into()));
        }
        let request =
            Request::new(IoKind::CompareAndWrite { durable: false }, offset, data.len() as u64);
        self.run(request.with_data([expected, data].concat())).await.map(drop)
    }

    /// Has the target copy `sources`, one after the other, to `offset`. All are whole blocks of
    /// this namespace, and no source may overlap the destination. It is not atomic.
    pub async fn copy(
        &self,
        sources: impl IntoIterator<Item = Range<u64>>,
        offset: u64,
    ) -> Result<()> {
        let (kind, length) = IoKind::copy(sources.into_iter().collect(), offset, false);
        self.run(Request::new(kind, offset, length)).await.map(drop)
    }

    /// Has the target check that the blocks of a range can be read, without sending them.
    pub async fn verify(&self, offset: u64, length: u64) -> Result<()> {
        self.run(Request::new(IoKind::Verify, offset, length)).await.map(drop)
    }

    /// Changes the namespace's reservations. It is ordered as a write to every block.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), farblock::Error> {
    /// # mod t { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/all/target.rs")); }
    /// # let target = t::Target::new();
    /// # let disk = farblock::Namespace::connect(&target.url(1)).await?;
    /// use farblock::reservation::{Action, Kind};
    ///
    /// disk.reserve(Action::Register { key: 7 }).await?;
    /// disk.reserve(Action::Acquire { key: 7, kind: Kind::WriteExclusive }).await?;
    /// let report = disk.reservations().await?;
    /// assert!(report.registrant(disk.host().id()).is_some_and(|this| this.holds));
    /// # Ok(()) }
    /// ```
    pub async fn reserve(&self, action: Action) -> Result<()> {
        self.run(Request::new(IoKind::Reserve { action, persist: false }, 0, 0)).await.map(drop)
    }

    /// Asks who has registered, and who holds the reservation.
    pub async fn reservations(&self) -> Result<Report> {
        let mdts = self.info()?.max_transfer_bytes as usize;
        for length in [mdts.min(4096), mdts] {
            let request = Request::new(IoKind::ReportReservations, 0, 0).with_data(vec![0; length]);
            if let Some(report) = Report::decode(&self.run(request).await?.data)? {
                return Ok(report);
            }
        }
        let text = "the namespace has more registrants than the target can list. Clear them";
        Err(Error::Unsupported(text.into()))
    }

    /// Calls `listener` when another host has changed this one's registration or access, for as
    /// long as the connection lasts. It must not block, and a clone of this namespace in it would
    /// keep the connection open.
    ///
    /// A notice may come once for each path, and not at all if no path worked at the time. So take
    /// it as a reason to ask for the [`reservations`](Self::reservations).
    pub fn on_reservation_notice(&self, listener: impl Fn(Notice) + Send + Sync + 'static) {
        let own = self.id;
        self.workers.subsystem().on_reservation_notice(move |id, notice| {
            if id == own {
                listener(notice);
            }
        });
    }

    /// Sends any I/O command to this namespace. `data`, at most 1 MiB, is sent or filled as the
    /// opcode says. Unless it is filled, the command is ordered as a write to every block.
    pub async fn io_command(&self, mut command: Command, data: Vec<u8>) -> Result<Response> {
        command.nsid = self.id.into();
        self.run(Request::new(IoKind::Raw(command.into()), 0, 0).with_data(data)).await
    }

    /// Sends any admin command. `data` is sent or filled as the opcode says.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), farblock::Error> {
    /// # mod t { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/all/target.rs")); }
    /// # let target = t::Target::new();
    /// # let disk = farblock::Namespace::connect(&target.url(1)).await?;
    /// let identify = farblock::Command::new(0x06, 0, [1, 0, 0, 0, 0, 0].map(Into::into));
    /// let page = disk.admin_command(identify, vec![0; 4096]).await?.data;
    /// assert!(page[4..24].starts_with(disk.subsystem().serial.as_bytes()));
    /// # Ok(()) }
    /// ```
    pub async fn admin_command(&self, command: Command, data: Vec<u8>) -> Result<Response> {
        let (sender, receiver) = oneshot::channel();
        self.workers.subsystem().admin(command, data, move |outcome| _ = sender.send(outcome));
        let (result, data) = receiver.await.map_err(|_| Error::Closed)??;
        Ok(Response { result, data })
    }

    /// Disconnects, which blocks for at most a second. Every request of every clone and sibling,
    /// now or later, fails with [`Error::Closed`]; a write in flight may or may not land.
    pub fn close(&self) {
        self.workers.close();
    }

    pub(crate) fn submit(&self, request: Request, placement: Placement, recipient: Recipient) {
        self.workers.submit((Nsid(self.id), &self.order), request, placement, recipient);
    }

    async fn run(&self, request: Request) -> Result<Response> {
        let (placement, (sender, receiver)) = (self.workers.admit().await, Responder::new());
        self.submit(request, placement, Recipient::Future(sender));
        receiver.await
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nqn = self.subsystem().nqn;
        f.debug_struct("Namespace").field("nqn", &nqn).field("id", &self.id).finish()
    }
}

/// Runs blocking work without holding up the caller's runtime, whichever that is.
async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    spawn("farblock-connect", move || _ = sender.send(work()))?;
    receiver.await.map_err(|_| thread_panicked())?
}
