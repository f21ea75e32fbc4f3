//! Namespaces as files, for `farblock mount`. It is not a stable API.
//!
//! A few `threads` read the kernel's requests from the `device`, and `filesystem` answers them. A
//! read, write or flush becomes a job in `transfers`, which the same thread runs and replies to
//! later. So the number of requests in flight does not depend on the number of threads. One more
//! thread, `follow`, attaches and detaches subsystems as the cluster's discovery logs change.

mod abi;
mod device;
mod file;
mod filesystem;
mod follow;
mod inodes;
mod names;
mod page_cache;
mod pending;
mod settings;
mod subsystem;
mod threads;
mod transfers;
mod writeback;

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use std::{io, mem, thread};

use anyhow::Context;
use farblock_core::frontend::{Claim, has_usable_path, lock, spawn};
use farblock_core::{Error, Location, Options};
use futures_lite::future::block_on;

use self::device::Device;
use self::file::File;
use self::filesystem::Filesystem;
pub use self::follow::Scope;
use self::follow::{Event, Follower};
use self::inodes::InodeTable;
use self::pending::PendingRequests;
pub use self::settings::Settings;
use self::subsystem::MountedSubsystem;
pub use self::subsystem::SubsystemStatus;
use self::threads::Threads;

pub const SOURCE: &str = "farblock";

/// The longest that [`Mount::shut_down`] waits for a target that still answers.
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What [`Mount::shut_down`] could not do.
pub struct ShutdownFailures {
    pub unflushed: Vec<String>,
    /// For each claim that is still in place, what the user should do about it.
    pub unreleased: Vec<String>,
}

/// The connections behind a mount. Unmounting is up to the caller.
#[derive(Clone)]
pub struct Mount {
    threads: Arc<Threads>,
    inodes: Arc<InodeTable>,
    pending: Arc<PendingRequests>,
    claims: Arc<Mutex<Vec<Arc<Claim>>>>,
    /// The follower, until the folder is mounted and it moves to its own thread.
    follower: Arc<Mutex<Option<Follower>>>,
    events: Sender<Event>,
}

impl Mount {
    /// Connects to every namespace that `locations` match. A subsystem that no location names may
    /// fail, and is tried again once the folder is mounted.
    pub fn connect(locations: &[Location], options: &Options, scope: Scope) -> Result<Self, Error> {
        let (inodes, threads) = (Arc::<InodeTable>::default(), Threads::start(options)?);
        let follower = Follower::start(locations, options, scope, inodes.clone(), threads.clone())?;
        let (events, follower) = (follower.sender.clone(), Arc::new(Some(follower).into()));
        let pending = PendingRequests::start()?;
        Ok(Self { threads, inodes, pending, claims: Arc::default(), follower, events })
    }

    /// Reaches the same namespaces by the addresses of `locations` from now on. This blocks.
    pub fn set_locations(&self, locations: &[Location]) -> anyhow::Result<()> {
        let (done, outcome) = mpsc::channel();
        _ = self.events.send(Event::Relocate(locations.into(), done));
        outcome.recv().context("it is being unmounted")?
    }

    pub fn has_open_files(&self) -> bool {
        self.inodes.subsystems().iter().any(|mounted| mounted.open_count.load(SeqCst) > 0)
    }

    /// Keeps other hosts out of every namespace until [`Mount::shut_down`], which must be called
    /// even if this fails. Subsystems and namespaces that appear later are not shown.
    pub fn claim(&self, runtime_folder: &Path) -> anyhow::Result<()> {
        lock(&self.follower).iter_mut().try_for_each(Follower::freeze)?;
        for namespace in self.inodes.subsystems().iter().flat_map(|mounted| mounted.freeze()) {
            let claim = Claim::take(namespace?, runtime_folder)?;
            lock(&self.claims).push(claim.into());
        }
        Ok(())
    }

    pub fn has_lost_claim(&self) -> bool {
        lock(&self.claims).iter().any(|claim| claim.is_lost())
    }

    /// Mounts on `folder`, and serves on other threads. They call `ended` once it is unmounted.
    pub fn serve(
        &self,
        folder: &Path,
        settings: Settings,
        ended: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        if let Some(follower) = lock(&self.follower).take() {
            spawn("farblock-follow", move || follower.run())?;
        }
        let (inodes, pending) = (self.inodes.clone(), self.pending.clone());
        // The kernel lets all files have shared mappings, or none.
        let can_map = |mounted: &Arc<MountedSubsystem>| mounted.can_write_any_bytes();
        let is_safe = settings.read_only || inodes.subsystems().iter().all(can_map);
        let device = Device::mount(folder, &settings, is_safe && !settings.cache, Box::new(ended))?;
        if !device.has_shared_mappings && !settings.cache {
            let remedy = match is_safe {
                true => "Use Linux 6.6 or later, or add --cache",
                false => {
                    "The target has no compare-and-write, so add --read-only, --claim or --only-writer"
                }
            };
            tracing::info!(
                "a shared mmap of these files, such as numpy.memmap's, will fail with \"No such \
                 device\". {remedy}. A private one works, such as mode=\"c\""
            );
        }
        let mounted_at = SystemTime::now();
        self.threads.serve(&Arc::new(Filesystem { device, inodes, pending, settings, mounted_at }));
        Ok(())
    }

    pub fn names(&self) -> Vec<String> {
        self.inodes.list(0).map(|(_inode, name)| name).collect()
    }

    pub fn subsystems(&self) -> Vec<SubsystemStatus> {
        let unattached = lock(&self.inodes.unattached).clone();
        self.inodes.subsystems().iter().map(|mounted| mounted.status()).chain(unattached).collect()
    }

    /// Refuses new requests, lets those in flight end, flushes, releases the claims, and
    /// disconnects. It does not wait for a target that is unreachable.
    pub fn shut_down(&self) -> ShutdownFailures {
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        self.pending.close();
        _ = self.events.send(Event::Stop);
        let files = self.inodes.files();
        let is_busy = |file: &Arc<File>| file.is_busy() && file.is_reachable();
        while files.iter().any(is_busy) && Instant::now() < deadline - SHUTDOWN_TIMEOUT / 2 {
            thread::sleep(POLL_INTERVAL);
        }

        let dirty = files.into_iter().filter(|file| file.is_dirty());
        let flush = |file: &File| block_on(file.namespace.flush()).is_ok();
        let unflushed = run_on_each(dirty, flush, File::is_reachable, deadline);
        let claims = mem::take(&mut *lock(&self.claims));
        let is_reachable = |claim: &Claim| has_usable_path(&claim.paths());
        let unreleased = run_on_each(claims, Claim::release, is_reachable, deadline);
        // All at once, since disconnecting from a silent target waits for a timeout.
        let subsystems = self.inodes.subsystems();
        subsystems.iter().for_each(|mounted| mounted.workers.start_closing());
        subsystems.iter().for_each(|mounted| mounted.workers.close());
        ShutdownFailures {
            unflushed: unflushed.iter().map(|file| file.name.clone()).collect(),
            unreleased: unreleased.iter().map(|claim| claim.advice()).collect(),
        }
    }
}

/// Runs `work` on all items at once. Returns those on which it has not succeeded by the `deadline`,
/// or by the time that their target is unreachable.
fn run_on_each<T: Send + Sync + 'static>(
    items: impl IntoIterator<Item = Arc<T>>,
    work: fn(&T) -> bool,
    is_reachable: fn(&T) -> bool,
    deadline: Instant,
) -> Vec<Arc<T>> {
    let started = Vec::from_iter(items.into_iter().map(|item| {
        let ((done, outcome), shared) = (mpsc::channel(), item.clone());
        // On a thread, since with a dead target even submitting a request can block.
        _ = spawn("farblock-finish", move || _ = done.send(work(&shared)));
        (item, outcome)
    }));
    let failed = started.into_iter().filter(|(item, outcome)| {
        loop {
            match outcome.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout)
                    if Instant::now() < deadline && is_reachable(item) => {}
                outcome => break outcome != Ok(true),
            }
        }
    });
    failed.map(|(item, _)| item).collect()
}
