//! A device's life: making or recovering it, following its namespace, and taking it away.

use std::fs::{self, File};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::process;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, iter};

use anyhow::{Context, anyhow, bail, ensure};
use farblock_fabric::CHUNK_BYTES;

use super::abi::{DeviceInfo, feature, state};
use super::creation::add;
use super::record::{self, Identity};
use super::sharing::resume_claim;
use super::wanted::check_fit;
use super::worker::{Shared, Worker};
use super::{Control, Tenure, Wanted, char_path, disk_path};
use farblock_core::frontend::Claim;
use farblock_core::frontend::Lease;
use farblock_core::polled::{Operation, Queue, Subsystem};

use farblock_core::frontend::{self, Workers};
use farblock_core::{Error, NamespaceInfo, PathInfo, PathState};

/// The longest that [`Device::remove`] waits for the target.
pub const STOP_LIMIT: Duration = Duration::from_secs(20);

/// How long the kernel may take to read the partition table, or to notice that a process has died.
const KERNEL_LIMIT: Duration = Duration::from_secs(60);

/// If a process dies with every tag of a queue, the driver notices only when a request times out.
/// While the process lives, a time-out has no effect.
const REQUEST_TIMEOUT_MS: &str = "2000";

/// Each queue's pool. It is taken at the start and locked, so it never shrinks.
const POOL_BYTES: usize = 16 << 20;

const STEP: Duration = Duration::from_millis(10);

/// What the owner of a [`Device`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The namespace may have changed: call [`Device::follow`].
    Changed,
    /// It is time to call [`Device::remove`].
    Stop,
}

/// A block device that this process serves. If it is dropped, its I/O waits for the next process.
pub struct Device {
    control: Control,
    tenure: Arc<Tenure>,
    subsystem: Subsystem,
    info: DeviceInfo,
    shared: Arc<Shared>,
    /// The controllers that an earlier version, which had no journal, left in the record.
    inherited: Vec<Arc<Lease>>,
    claim: Option<Claim>,
    workers: Mutex<Vec<JoinHandle<()>>>,
    /// The namespace's size when it was last looked at. `None` while it is missing.
    seen_bytes: Mutex<Option<u64>>,
    /// Whether the target last refused this host's writes.
    seen_read_only: AtomicBool,
    recovers: bool,
}

impl Device {
    /// Connects, and either adds a device or makes sure that a dead process's may be taken over.
    pub fn prepare(
        control: Control,
        tenure: Arc<Tenure>,
        wanted: &Wanted,
        runtime_folder: &Path,
    ) -> anyhow::Result<Self> {
        // The dead process's leases only start to run out once it is truly gone.
        let orphan = await_orphan(&control, &tenure)?;
        let nsid = wanted.namespace.id;
        let inherited = tenure.record().leases(record::now());
        let options = wanted.options.clone().buffer_memory(POOL_BYTES);
        let subsystem =
            frontend::connect_after(&wanted.addresses, &wanted.nqn, &options, &inherited)?;
        let namespace = subsystem.namespace(nsid)?;
        ensure!(
            Identity::of(&subsystem, &namespace).is_same(&tenure.record().identity),
            "the namespace has just been replaced by other data. Check the target, and connect again"
        );
        let workers = Workers::start(subsystem.clone(), &options.clone().queues(1))?;
        let to_claim = workers.namespace(nsid)?;
        let (info, claim) = if let Some(info) = orphan {
            check_fit(info.number, &tenure.record(), &namespace)?;
            (info, resume_claim(&tenure.record(), info.number, to_claim, runtime_folder)?)
        } else {
            let writes = !wanted.read_only && !namespace.read_only;
            let claim = wanted.sharing.claim(to_claim, writes, runtime_folder)?;
            let info =
                add(&control, &tenure, wanted, &namespace, claim.is_some()).inspect_err(|_| {
                    _ = tenure.remove_device(&control, false);
                    _ = claim.as_ref().map(Claim::release);
                })?;
            (info, claim)
        };
        tenure.update(|record| record.claim_key = claim.as_ref().map_or(0, Claim::key))?;
        record_caches(&subsystem, nsid, &tenure);
        let (record, recovers) = (tenure.record(), orphan.is_some());
        let shared = Arc::new(Shared {
            nsid,
            read_only: record.read_only,
            queues: info.queues,
            depth: info.depth,
            encoding: control.encoding,

            has_written: (recovers && !record.read_only).into(),
        });
        let (workers, seen_bytes) = (Mutex::default(), Mutex::new(Some(record.size_bytes)));
        Ok(Self {
            control,
            tenure,
            subsystem,
            info,
            shared,
            inherited,
            claim,
            workers,
            seen_bytes,
            seen_read_only: false.into(),
            recovers,
        })
    }

    /// Starts to serve. The block device exists once this returns.
    pub fn start(&self, events: &Sender<Event>) -> anyhow::Result<()> {
        let (number, path) = (self.number(), self.path());
        if self.recovers {
            self.serve(events)?;
            self.control.end_recovery(number).with_context(|| format!("cannot recover {path}"))?;
            tracing::info!(
                "recovered {path}. Its writes go on once the last process's can no longer land"
            );
        } else {
            self.serve(events).inspect_err(|_| {
                _ = self.tenure.remove_device(&self.control, true);
                _ = self.claim.as_ref().map(Claim::release);
            })?;
            // The kernel reads the partition table through the workers, and no signal ends that.
            let limit = Instant::now() + KERNEL_LIMIT;
            let (started, in_time) =
                self.bounded(|| Instant::now() < limit, || self.control.start(number));
            if started.is_err() || !in_time {
                _ = self.remove(false);
                started.with_context(|| format!("cannot start {path}. `dmesg` may say why"))?;
                bail!("the target did not answer the first reads. Check it, and connect again");
            }
            _ = fs::write(format!("/sys/block/ublkb{number}/queue/io_timeout"), REQUEST_TIMEOUT_MS);
            tracing::info!("connected {path}");
        }
        let events = events.clone();
        self.subsystem.on_change(move || _ = events.send(Event::Changed));
        self.follow();
        Ok(())
    }

    /// Starts the workers. The driver copes badly with a recovery that stops halfway, so none of
    /// them turns to it before all have what they need.
    fn serve(&self, events: &Sender<Event>) -> anyhow::Result<()> {
        let mut workers = self.workers.lock().unwrap_or_else(PoisonError::into_inner);
        let mut starters = Vec::new();
        for index in 0..self.info.queues {
            let ((ready, is_ready), (starter, start)) =
                (mpsc::channel(), mpsc::channel::<Arc<File>>());
            let (subsystem, shared, events) =
                (self.subsystem.clone(), self.shared.clone(), events.clone());
            let work = move || {
                let queue = frontend::confirming_queue(&subsystem).map(with_resident_pool);
                _ = ready.send(queue.as_ref().map(drop).map_err(Clone::clone));
                if let (Ok(queue), Ok(device)) = (queue, start.recv()) {
                    let mut worker = or_exit(|| Worker::new(queue, &shared, &device, index));
                    or_exit(|| worker.run());
                    _ = events.send(Event::Stop);
                }
            };
            let thread = thread::Builder::new().name("farblock-ublk".into()).spawn(work);
            workers.push(thread.context("cannot start a thread. Use fewer queues")?);
            is_ready.recv()??;
            starters.push(starter);
        }
        if self.recovers {
            self.start_recovery()?;
        }
        let path = char_path(self.number());
        let device = File::options().read(true).write(true).open(&path);
        let device = Arc::new(
            device.with_context(|| format!("cannot open {path}. /dev must be the host's"))?,
        );
        starters.into_iter().for_each(|starter| _ = starter.send(device.clone()));
        Ok(())
    }

    fn start_recovery(&self) -> anyhow::Result<()> {
        let limit = Instant::now() + KERNEL_LIMIT;
        loop {
            let Err(error) = self.control.start_recovery(self.number()) else { return Ok(()) };
            match error.raw_os_error() {
                // The dead process's rings are still being taken apart.
                Some(libc::EBUSY) if Instant::now() < limit => thread::sleep(STEP),
                // An earlier attempt got this far.
                Some(libc::EINVAL) => return Ok(()),
                _ => bail!("cannot recover {}: {error}. Connect again", self.path()),
            }
        }
    }

    /// Runs `work`, which waits for I/O. If `patient` turns false first, that I/O is failed, with
    /// all that follows it, and the second result is false.
    fn bounded<T>(&self, patient: impl Fn() -> bool + Send, work: impl FnOnce() -> T) -> (T, bool) {
        let (working, done) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let watchdog = scope.spawn(move || {
                while done.recv_timeout(STEP) == Err(mpsc::RecvTimeoutError::Timeout) {
                    if !patient() {
                        self.subsystem.close();
                        return false;
                    }
                }
                true
            });
            let outcome = work();
            drop(working);
            (outcome, watchdog.join().unwrap_or(false))
        })
    }

    /// The N of `/dev/ublkbN`.
    pub fn number(&self) -> u32 {
        self.info.number
    }

    /// The block device's path.
    pub fn path(&self) -> String {
        disk_path(self.number())
    }

    /// The subsystem, and the namespace's ID in it.
    pub fn namespace(&self) -> (&Subsystem, u32) {
        (&self.subsystem, self.shared.nsid)
    }

    /// Whether the device had a claim, and has lost it.
    pub fn has_lost_claim(&self) -> bool {
        self.claim.as_ref().is_some_and(Claim::is_lost)
    }

    /// Whether any path works.
    pub fn is_reachable(&self) -> bool {
        let works = |path: &PathInfo| matches!(path.state, PathState::Live | PathState::Standby);
        self.subsystem.paths().iter().any(works)
    }

    /// Grows the device with its namespace, or logs what has happened and what to do.
    pub fn follow(&self) {
        let found = self.subsystem.namespace(self.shared.nsid);
        if let Ok(NamespaceInfo { read_only, .. }) = found.as_ref()
            && !self.shared.read_only
            && self.seen_read_only.swap(*read_only, SeqCst) != *read_only
        {
            match (read_only, self.path()) {
                (true, path) => tracing::warn!(
                    "writes to {path} fail, since the target has made it read-only for this host"
                ),
                (false, path) => tracing::info!("{path} can be written again"),
            }
        }
        let found = found.map(|it| it.size_bytes);
        let mut seen = self.seen_bytes.lock().unwrap_or_else(PoisonError::into_inner);
        if std::mem::replace(&mut *seen, found.clone().ok()) == *seen {
            return;
        }
        let (path, size) = (self.path(), self.tenure.record().size_bytes);
        match found {
            Err(error) => tracing::warn!("I/O on {path} fails: {error}"),
            Ok(bytes) if bytes == size => tracing::info!("the namespace of {path} is whole again"),
            Ok(bytes) if bytes < size => tracing::warn!(
                "the namespace of {path} has shrunk from {size} to {bytes} bytes, and I/O past its \
                 end fails. Restore its size, or disconnect and connect again"
            ),
            Ok(bytes) => match self.grow(bytes) {
                Ok(()) => tracing::info!("{path} has grown to {bytes} bytes"),
                Err(error) => tracing::warn!(
                    "the namespace has grown to {bytes} bytes, but {path} keeps its {size}: \
                     {error}. To use the rest, disconnect and connect again"
                ),
            },
        }
    }

    fn grow(&self, bytes: u64) -> anyhow::Result<()> {
        let is_able = self.info.features & feature::UPDATE_SIZE != 0;
        ensure!(is_able, "this kernel cannot resize a live ublk device (Linux 6.16 can)");
        // Recorded first, so that no successor accepts a namespace that is smaller than the disk.
        self.tenure.update(|record| record.size_bytes = bytes)?;
        Ok(self.control.resize(self.number(), bytes)?)
    }

    /// Lets the requests in flight end, removes the device, flushes, releases the claim and
    /// disconnects. It does not wait for a target that is gone. `in_use` says whether anything has
    /// the device open.
    pub fn remove(&self, in_use: bool) -> anyhow::Result<()> {
        let (limit, path) = (Instant::now() + STOP_LIMIT, self.path());
        let patient = || Instant::now() < limit && self.is_reachable();
        let (ended, _) = self.bounded(patient, || {
            self.control.stop(self.number()).with_context(|| format!("cannot stop {path}"))?;
            let mut workers = self.workers.lock().unwrap_or_else(PoisonError::into_inner);
            workers.drain(..).for_each(|worker| _ = worker.join());
            anyhow::Ok((self.flush(), self.claim.as_ref().filter(|claim| !claim.release())))
        });
        self.subsystem.close();
        let (flushed, unreleased) = ended?;
        if self.inherited.iter().all(|it| it.is_fenced()) {
            self.tenure.update(|record| record.forget_leases())?;
        }
        self.tenure.retire(&self.control, in_use)?;
        if let Some(advice) = unreleased.map(Claim::advice) {
            // A default claim that stays costs no data, and this host's next device takes it up.
            let is_asked_for = !self.tenure.record().lets_others_read && flushed.is_ok();
            ensure!(!is_asked_for && !self.has_lost_claim(), "{path} is gone, but {advice}");
            tracing::warn!("{advice}");
        }
        flushed.map_err(|error| match error {
            Error::WritesLost => anyhow!("{path} is gone, and {error}"),
            _ => anyhow!(
                "{path} is gone, but its last writes could not be flushed. If the target has lost \
                 power, write them again"
            ),
        })
    }

    /// Fails if acknowledged writes are lost, or may be left in a volatile cache.
    fn flush(&self) -> Result<(), Error> {
        if !frontend::has_unflushed_writes(&self.subsystem, self.shared.nsid) {
            return Ok(());
        }
        let mut queue = self.subsystem.queue()?;
        queue.submit(self.shared.nsid, Operation::Flush, 0);
        loop {
            match queue.completion() {
                Some(completed) => return completed.result.map(drop),
                None => queue.wait(None),
            }
        }
    }
}

/// A flush must cover the writes that a dead process has acknowledged, and so must the next one's.
fn record_caches(subsystem: &Subsystem, nsid: u32, tenure: &Arc<Tenure>) {
    let journal = Arc::downgrade(tenure);
    frontend::persist_cache_epochs(subsystem, nsid, tenure.record().caches, move |caches| {
        if let Some(Err(error)) = journal.upgrade().map(|it| it.update(|it| it.caches = caches)) {
            tracing::warn!("cannot record the target's cache for recovery: {error}");
        }
    });
}

/// Touches the whole pool. By the time that writeback needs it, there may be no memory to be had.
fn with_resident_pool(mut queue: Queue) -> Queue {
    let mut chunks = Vec::from_iter(iter::from_fn(|| queue.buffer(CHUNK_BYTES)));
    chunks.iter_mut().for_each(|chunk| chunk.fill(0));
    queue
}

/// A device cannot go on without one of its queues, but it can be recovered without its process.
fn or_exit<T>(step: impl FnOnce() -> io::Result<T>) -> T {
    let outcome = panic::catch_unwind(AssertUnwindSafe(step));
    outcome.unwrap_or_else(|_| Err(io::Error::other("a bug"))).unwrap_or_else(|error| {
        tracing::error!("a queue has failed: {error}. Run `farblock connect` again");
        process::exit(1)
    })
}

/// The disk that the record's last process has left, once the kernel holds its I/O.
fn await_orphan(control: &Control, tenure: &Tenure) -> anyhow::Result<Option<DeviceInfo>> {
    let limit = Instant::now() + KERNEL_LIMIT;
    while let Some(info) = tenure.record().device(control)? {
        match info.state {
            state::QUIESCED => return Ok(Some(info)),
            state::DEAD => return tenure.remove_device(control, true).map(|()| None),
            _ if Instant::now() < limit => thread::sleep(STEP),
            _ => bail!(
                "the kernel has not yet let go of the last process of {}. Connect again",
                disk_path(info.number)
            ),
        }
    }
    Ok(None)
}
