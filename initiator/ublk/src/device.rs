//! A device's life cycle: creating or recovering it, following its namespace, and removing it.

use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use farblock_core::frontend::{self, Claim, Lease, Workers, lock};
use farblock_core::polled::{Operation, Subsystem};
use farblock_core::{Error, NamespaceInfo};

use crate::abi::feature;
use crate::control::{Control, char_path, disk_path};
use crate::record::{self, Identity, Record};
use crate::registry::DeviceLock;
use crate::spec::DeviceSpec;
use crate::worker::{self, Shared};
use crate::{create, recovery};

/// The longest that [`Device::remove`] waits for the target.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// How long the kernel may take to read the partition table.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// If a process dies holding every tag of a queue, the driver notices only when a request times
/// out. While the process lives, a timeout has no effect.
const REQUEST_TIMEOUT_MS: &str = "2000";

/// Each queue's buffer pool. It is allocated at the start and locked, so it never shrinks.
const POOL_BYTES: usize = 16 << 20;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The namespace may have changed: call [`Device::follow`].
    Changed,
    /// The device should go: call [`Device::remove`].
    Stop,
}

/// A block device that this process serves. If it is dropped, its I/O waits for the next process.
pub struct Device {
    control: Control,
    device_lock: Arc<DeviceLock>,
    subsystem: Subsystem,
    shared: Arc<Shared>,
    /// The controllers that version 0.1, which had no journal, left in the record.
    inherited: Vec<Arc<Lease>>,
    claim: Option<Claim>,
    workers: Mutex<Vec<JoinHandle<()>>>,
    /// The namespace's size at the last check. `None` while it is missing.
    last_size_bytes: Mutex<Option<u64>>,
    /// Whether the namespace was read-only for this host at the last check.
    was_read_only: AtomicBool,
    is_recovery: bool,
}

impl Device {
    /// Connects, and either adds a device or checks that a dead process's device can be recovered.
    pub fn prepare(
        control: Control,
        device_lock: Arc<DeviceLock>,
        spec: &DeviceSpec,
        runtime_folder: &Path,
    ) -> Result<Self> {
        // The dead process's leases start to run out only once the kernel has released it.
        let orphan = recovery::wait_for_orphan(&control, &device_lock)?;
        let nsid = spec.namespace.id;
        let inherited = device_lock.record().leases(record::now());
        let options = spec.options.clone().buffer_memory(POOL_BYTES);
        let subsystem = frontend::connect_after(&spec.addresses, &spec.nqn, &options, &inherited)?;
        frontend::set_paths(&subsystem, spec.addresses.clone());
        let namespace = subsystem.namespace(nsid)?;
        ensure!(
            Identity::of(&subsystem, &namespace).is_same(&device_lock.record().identity),
            "the namespace has just been replaced by other data. Check the target, and connect again"
        );
        let workers = Workers::start(subsystem.clone(), &options.clone().queues(1))?;
        let to_claim = workers.namespace(nsid)?;
        let (info, claim) = if let Some(info) = orphan {
            let record = device_lock.record();
            recovery::check_compatible(info.number, &record, &namespace)?;
            (info, recovery::resume_claim(&record, info.number, to_claim, runtime_folder)?)
        } else {
            let writes = !spec.settings.read_only && !namespace.read_only;
            let claim = spec.settings.sharing.take_claim(to_claim, writes, runtime_folder)?;
            let info = create::add(&control, &device_lock, spec, &namespace, claim.is_some())
                .inspect_err(|_| {
                    _ = device_lock.remove_device(&control, false);
                    _ = claim.as_ref().map(Claim::release);
                })?;
            (info, claim)
        };
        device_lock.update(|record| record.claim_key = claim.as_ref().map_or(0, Claim::key))?;
        recovery::persist_caches(&subsystem, nsid, &device_lock);
        let Record { read_only, size_bytes, .. } = device_lock.record();
        let (is_recovery, encoding) = (orphan.is_some(), control.encoding);
        let has_written = (is_recovery && !read_only).into();
        Ok(Self {
            control,
            device_lock,
            subsystem,
            shared: Arc::new(Shared { nsid, read_only, info, encoding, has_written }),
            inherited,
            claim,
            workers: Mutex::default(),
            last_size_bytes: Mutex::new(Some(size_bytes)),
            was_read_only: false.into(),
            is_recovery,
        })
    }

    /// Starts to serve. The block device exists once this returns.
    pub fn start(&self, events: &Sender<Event>) -> Result<()> {
        let (number, path) = (self.number(), self.path());
        if self.is_recovery {
            self.serve(events)?;
            self.control.end_recovery(number).with_context(|| format!("cannot recover {path}"))?;
            tracing::info!(
                "recovered {path}. Its writes go on once the last process's can no longer land"
            );
        } else {
            self.serve(events).inspect_err(|_| {
                _ = self.device_lock.remove_device(&self.control, true);
                _ = self.claim.as_ref().map(Claim::release);
            })?;
            // The kernel reads the partition table through the workers, uninterruptibly.
            let deadline = Instant::now() + START_TIMEOUT;
            let (started, in_time) =
                self.with_watchdog(|| Instant::now() < deadline, || self.control.start(number));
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

    /// Starts the workers. The driver copes badly with a recovery that stops halfway, so no worker
    /// talks to it until all have their queues and buffers.
    fn serve(&self, events: &Sender<Event>) -> Result<()> {
        let mut workers = lock(&self.workers);
        let mut starters = Vec::new();
        for index in 0..self.shared.info.queues {
            let events = events.clone();
            let stopped = move || _ = events.send(Event::Stop);
            let (thread, starter) = worker::spawn(&self.subsystem, &self.shared, index, stopped)?;
            workers.push(thread);
            starters.push(starter);
        }
        if self.is_recovery {
            recovery::start(&self.control, self.number())?;
        }
        let path = char_path(self.number());
        let device = File::options().read(true).write(true).open(&path);
        let hint = || format!("cannot open {path}. /dev must be the host's");
        let device = Arc::new(device.with_context(hint)?);
        starters.into_iter().for_each(|starter| _ = starter.send(device.clone()));
        Ok(())
    }

    /// Runs `work`, which waits for I/O. If `keep_waiting` turns false first, that I/O and all
    /// later I/O fails, and the second result is false.
    fn with_watchdog<T>(
        &self,
        keep_waiting: impl Fn() -> bool + Send,
        work: impl FnOnce() -> T,
    ) -> (T, bool) {
        let (working, done) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let watchdog = scope.spawn(move || {
                while done.recv_timeout(POLL_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                    if !keep_waiting() {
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

    pub fn number(&self) -> u32 {
        self.shared.info.number
    }

    pub fn path(&self) -> String {
        disk_path(self.number())
    }

    pub fn namespace(&self) -> (&Subsystem, u32) {
        (&self.subsystem, self.shared.nsid)
    }

    pub fn has_lost_claim(&self) -> bool {
        self.claim.as_ref().is_some_and(Claim::is_lost)
    }

    pub fn is_reachable(&self) -> bool {
        frontend::has_usable_path(&self.subsystem.paths())
    }

    /// Grows the device with its namespace. Any other change is logged, with what to do about it.
    pub fn follow(&self) {
        let found = self.subsystem.namespace(self.shared.nsid);
        if let Ok(NamespaceInfo { read_only, .. }) = found.as_ref()
            && !self.shared.read_only
            && self.was_read_only.swap(*read_only, SeqCst) != *read_only
        {
            match (read_only, self.path()) {
                (true, path) => tracing::warn!(
                    "writes to {path} fail, since the target has made it read-only for this host"
                ),
                (false, path) => tracing::info!("{path} can be written again"),
            }
        }
        let found = found.map(|it| it.size_bytes);
        let mut seen = lock(&self.last_size_bytes);
        if std::mem::replace(&mut *seen, found.clone().ok()) == *seen {
            return;
        }
        let (path, size) = (self.path(), self.device_lock.record().size_bytes);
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

    fn grow(&self, bytes: u64) -> Result<()> {
        let is_supported = self.shared.info.features & feature::UPDATE_SIZE != 0;
        ensure!(is_supported, "this kernel cannot resize a live ublk device (Linux 6.16 can)");
        // Recorded first, so that no recovery accepts a namespace that is smaller than the disk.
        self.device_lock.update(|record| record.size_bytes = bytes)?;
        Ok(self.control.resize(self.number(), bytes)?)
    }

    /// Lets the requests in flight end, removes the device, flushes, releases the claim and
    /// disconnects. It does not wait for a target that is unreachable. `in_use` says whether
    /// anything has the device open.
    pub fn remove(&self, in_use: bool) -> Result<()> {
        let (deadline, path) = (Instant::now() + STOP_TIMEOUT, self.path());
        let keep_waiting = || Instant::now() < deadline && self.is_reachable();
        let (ended, _) = self.with_watchdog(keep_waiting, || {
            self.control.stop(self.number()).with_context(|| format!("cannot stop {path}"))?;
            let mut workers = lock(&self.workers);
            workers.drain(..).for_each(|worker| _ = worker.join());
            anyhow::Ok((self.flush(), self.claim.as_ref().filter(|claim| !claim.release())))
        });
        self.subsystem.close();
        let (flushed, unreleased) = ended?;
        if self.inherited.iter().all(|it| it.is_fenced()) {
            self.device_lock
                .update(|record| (record.leases, record.idle_since) = (Vec::new(), None))?;
        }
        self.device_lock.remove(&self.control, in_use)?;
        if let Some(advice) = unreleased.map(Claim::advice) {
            // Leaving a default claim costs no data, and this host's next device resumes it.
            let is_explicit = !self.device_lock.record().lets_others_read && flushed.is_ok();
            ensure!(!is_explicit && !self.has_lost_claim(), "{path} is gone, but {advice}");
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
