//! The async API.

use std::fmt;
use std::ops::Range;
use std::os::fd::BorrowedFd;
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
    Address, Bytes, Command, DiscoveryEntry, Error, Host, IoBuffer, Loan, Location, Memory,
    NamespaceInfo, Options, PathCounters, PathInfo, Response, Result, SubsystemInfo,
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
/// The connection ends when the last clone is dropped and the last request is over. It stays with
/// the process that made it: in a forked child, connect again.
///
/// # Errors
/// Each call names its own errors. Any call that needs the target can also end in these:
///
/// | Error | When |
/// |---|---|
/// | [`Deadline`](Error::Deadline) | No path has worked for as long as [`Options::deadline`] allows. |
/// | [`Status`](Error::Status), [`Protocol`](Error::Protocol) | The target has failed the command, or has misbehaved. |
/// | [`ReservationConflict`](Error::ReservationConflict) | Another host's reservation forbids it. |
/// | [`NoSuchNamespace`](Error::NoSuchNamespace) | The namespace has been removed. |
/// | [`Closed`](Error::Closed), [`Forked`](Error::Forked) | The handle has been closed, or is a parent process's. |
/// | [`System`](Error::System) | This machine is out of memory, or of memory that may be pinned. |
///
/// # Example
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
        let namespace = self.subsystem().namespace(id)?;
        let order = WriteOrder::of(self.subsystem().info().nqn, &namespace);
        Ok(Namespace { workers: self.clone(), order, id })
    }
}

impl Namespace {
    /// Connects to a [`Location`] such as `tcp://node1/nqn.2026-12.org.example:db/1`, with the
    /// default options. The NQN may be a short name, as in `tcp://node1/db`. It and the ID may be
    /// left out where there is only one.
    ///
    /// # Errors
    /// [`Error::Location`] for text that is no location, and those of
    /// [`connect_with`](Self::connect_with).
    pub async fn connect(location: &str) -> Result<Self> {
        Self::connect_with(&[location.parse()?], &Options::default()).await
    }

    /// Connects to one namespace by one or more paths. It succeeds if any of them works, and keeps
    /// trying the others.
    ///
    /// # Errors
    /// - [`Error::Unreachable`] if no path answers.
    /// - [`Error::UnknownSubsystem`], [`Error::NoSuchNamespace`], [`Error::NothingFound`] or
    ///   [`Error::Ambiguous`] unless the locations lead to exactly one namespace.
    /// - [`Error::HostNotAllowed`], [`Error::Authentication`] or [`Error::Key`] if this host is
    ///   not let in.
    /// - [`Error::System`] if this machine has no io_uring, or no thread to spare.
    pub async fn connect_with(paths: &[Location], options: &Options) -> Result<Self> {
        let (paths, options) = (paths.to_vec(), options.clone());
        on_a_thread(move || Self::connect_blocking(&paths, &options)).await
    }

    pub(crate) fn connect_blocking(paths: &[Location], options: &Options) -> Result<Self> {
        let (subsystem, id) = Subsystem::locate(paths, options)?;
        Workers::start(subsystem, options)?.namespace(id)
    }

    /// Another namespace of the same subsystem, on the same connection.
    ///
    /// # Errors
    /// [`Error::NoSuchNamespace`].
    pub fn sibling(&self, id: u32) -> Result<Self> {
        self.workers.namespace(id)
    }

    /// The namespace as it is now.
    ///
    /// # Errors
    /// [`Error::NoSuchNamespace`] if it has been removed.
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

    /// Lets RDMA move the data of `memory` with no copy, in any call on this connection. That covers
    /// all pieces of the same allocation, and every slice of them.
    ///
    /// **This opens the memory to the target**, which can read and write all of it at any time, until
    /// it is [unregistered](Memory::unregister) or dropped. It is pinned meanwhile, and counts
    /// against `ulimit -l` once for each RDMA device. The call blocks while it pins. With only TCP
    /// paths it changes nothing, since TCP uses any memory where it is.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the memory is empty or is registered already, or if the connection
    /// has 4096 regions. [`Error::System`] if it cannot be pinned.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), farblock::Error> {
    /// # mod t { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/all/target.rs")); }
    /// # let target = t::Target::new();
    /// # let disk = farblock::Namespace::connect(&target.url(1)).await?;
    /// let mut arena = farblock::Memory::new(vec![7; 1 << 20]);
    /// disk.register(&arena)?;
    /// let (read, page) = disk.read_into(0, arena.split_to(4096)).await;
    /// read?;
    /// assert_eq!(page[..], [0; 4096]);
    /// # Ok(()) }
    /// ```
    pub fn register(&self, memory: &Memory) -> Result<()> {
        self.workers.subsystem().register(memory)
    }

    /// Registers `bytes` of a dma-buf, such as a GPU's memory, from `offset` on. That opens them to
    /// the target as [`register`](Self::register) does. The descriptor may be closed afterwards.
    ///
    /// The processor never touches this memory, so its transfers must be whole blocks.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if any path is TCP, if the card takes no dma-buf, or if the descriptor
    /// is not one of that size.
    pub fn register_dma_buf(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        bytes: usize,
    ) -> Result<Memory> {
        self.workers.subsystem().register_dma_buf(file, offset, bytes)
    }

    /// Fills all of `buffer`, and gives it back, after an error too. By then nothing touches it. If
    /// the future is dropped, the buffer is freed once the read is over.
    ///
    /// # Errors
    /// [`Error::OutOfRange`], and [`Error::Unaligned`] for a dma-buf. After any other error, any part
    /// of the buffer may have been filled.
    pub async fn read_into<B: IoBuffer>(&self, offset: u64, buffer: B) -> (Result<()>, B) {
        self.run_on(buffer, |memory| Request::read_into(offset, memory)).await
    }

    /// Writes all of `buffer` as [`write_at`](Self::write_at) does, and gives it back as
    /// [`read_into`](Self::read_into) does.
    ///
    /// # Errors
    /// Those of `write_at`, and [`Error::Unaligned`] for a dma-buf.
    pub async fn write_from<B: IoBuffer>(&self, offset: u64, buffer: B) -> (Result<()>, B) {
        self.run_on(buffer, |memory| Request::write(offset, memory, false)).await
    }

    /// Reads exactly `length` bytes.
    ///
    /// # Errors
    /// [`Error::OutOfRange`].
    pub async fn read_at(&self, offset: u64, length: usize) -> Result<Bytes> {
        Ok(self.run(Request::read(offset, length)).await?.data.into())
    }

    /// Writes all of `data`.
    ///
    /// # Errors
    /// Nothing is written after [`Error::OutOfRange`] or [`Error::ReadOnly`], or after
    /// [`Error::Unsupported`] for part of a block that could undo another host's write. After any
    /// other error, any part of the range may hold the old bytes or the new.
    pub async fn write_at(&self, offset: u64, data: impl Into<Bytes>) -> Result<()> {
        self.run(Request::write(offset, data.into(), false)).await.map(drop)
    }

    /// As [`write_at`](Self::write_at), but ends only once the data is on stable media (FUA).
    pub async fn write_durable_at(&self, offset: u64, data: impl Into<Bytes>) -> Result<()> {
        self.run(Request::write(offset, data.into(), true)).await.map(drop)
    }

    /// Puts every write that has completed on stable media.
    ///
    /// # Errors
    /// [`Error::WritesLost`] if the target may have lost one.
    pub async fn flush(&self) -> Result<()> {
        self.run(Request::flush()).await.map(drop)
    }

    /// Tells the target that the whole blocks within the range are unused. What they then read as
    /// is up to the target.
    ///
    /// # Errors
    /// [`Error::OutOfRange`], [`Error::ReadOnly`], and [`Error::Unsupported`] if the target cannot.
    pub async fn discard(&self, offset: u64, length: u64) -> Result<()> {
        self.run(Request::discard(offset, length)).await.map(drop)
    }

    /// Sets the range to zeroes, and lets the target free its space. A target without Write Zeroes
    /// is sent the zeroes.
    ///
    /// # Errors
    /// Those of [`write_at`](Self::write_at).
    pub async fn write_zeroes(&self, offset: u64, length: u64) -> Result<()> {
        self.run(Request::write_zeroes(offset, length, true)).await.map(drop)
    }

    /// Writes `data` only if the blocks hold `expected`, with no other host's write in between.
    ///
    /// Both are the same number of whole blocks, up to
    /// [`max_compare_and_write_bytes`](NamespaceInfo::max_compare_and_write_bytes). It never takes
    /// effect twice.
    ///
    /// # Errors
    /// [`Error::Miscompare`] if the blocks differ, and [`Error::OutcomeUnknown`] if the path is lost.
    /// [`Error::Unaligned`], [`Error::OutOfRange`], [`Error::ReadOnly`], and [`Error::Unsupported`]
    /// for a length that the target does not take.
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
        self.run(Request::compare_and_write(offset, expected, data)?).await.map(drop)
    }

    /// Has the target copy `sources`, one after the other, to `offset`. All are whole blocks of
    /// this namespace, and no source may overlap the destination. It is not atomic.
    ///
    /// # Errors
    /// [`Error::Unaligned`], [`Error::OutOfRange`], [`Error::ReadOnly`], and [`Error::Unsupported`]
    /// for an overlap or a target that cannot copy.
    pub async fn copy(
        &self,
        sources: impl IntoIterator<Item = Range<u64>>,
        offset: u64,
    ) -> Result<()> {
        let (kind, length) = IoKind::copy(sources.into_iter().collect(), offset, false);
        self.run(Request::new(kind, offset, length)).await.map(drop)
    }

    /// Has the target check that the blocks of a range can be read, without sending them.
    ///
    /// # Errors
    /// [`Error::Status`] for a block that cannot. [`Error::OutOfRange`], and [`Error::Unsupported`]
    /// if the target cannot check.
    pub async fn verify(&self, offset: u64, length: u64) -> Result<()> {
        self.run(Request::new(IoKind::Verify, offset, length)).await.map(drop)
    }

    /// Changes the namespace's reservations. It is ordered as a write to every block.
    ///
    /// # Errors
    /// [`Error::ReservationConflict`] if the change is refused, [`Error::OutcomeUnknown`] if the path
    /// is lost, and [`Error::Unsupported`] if the namespace has no reservations.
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
        self.run(Request::reserve(action)).await.map(drop)
    }

    /// Asks who has registered, and who holds the reservation.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the namespace has no reservations.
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
    ///
    /// # Errors
    /// [`Error::Unreachable`] if the path is lost, since the command is never sent twice.
    /// [`Error::Unsupported`] for more data than one command carries.
    pub async fn io_command(&self, mut command: Command, data: Vec<u8>) -> Result<Response> {
        command.nsid = self.id.into();
        self.run(Request::new(IoKind::Raw(command.into()), 0, 0).with_data(data)).await
    }

    /// Sends any admin command. `data` is sent or filled as the opcode says.
    ///
    /// # Errors
    /// Those of [`io_command`](Self::io_command).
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

    pub(crate) fn check(&self, request: &Request) -> Result<()> {
        self.workers.check(Nsid(self.id), request).map(drop)
    }

    /// Starts a request, which can be cancelled if it has an ID.
    pub(crate) fn submit(
        &self,
        request: (Request, Option<u64>),
        placement: Placement,
        recipient: Recipient,
    ) {
        self.workers.submit((Nsid(self.id), &self.order), request, placement, recipient);
    }

    async fn run(&self, request: Request) -> Result<Response> {
        let (placement, (sender, receiver)) = (self.workers.admit().await?, Responder::new());
        self.submit((request, None), placement, Recipient::Future(sender));
        receiver.await
    }

    async fn run_on<B: IoBuffer>(
        &self,
        buffer: B,
        request: impl FnOnce(Loan) -> Request,
    ) -> (Result<()>, B) {
        let (loan, lent) = Loan::of(buffer);
        let outcome = self.run(request(loan)).await.map(drop);
        (outcome, lent.reclaim())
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
