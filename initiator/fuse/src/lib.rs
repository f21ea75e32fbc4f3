//! Namespaces as files, for `farblock mount`. It is not a stable API.
//!
//! FUSE's threads turn each request into a job and go back for the next. The reply is sent by the
//! worker that ends the job, so the number of requests in flight does not depend on threads.

mod callers;
mod files;
mod filesystem;
mod follow;
mod names;
mod page_cache;

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};
use std::{io, mem};

use fuser::{Config, MountOption, Session, SessionACL};
use futures_lite::future::block_on;

use self::callers::Callers;
use self::files::{File, Files};
use self::filesystem::Filesystem;
use self::follow::{Follower, News};
use farblock_core::frontend::Claim;
use farblock_core::{Error, Location, Nqn, Options, PathInfo, PathState, frontend};

/// The source that the mount table shows.
pub const SOURCE: &str = "farblock";

/// The longest that [`Mount::finish`] waits for a target that still answers.
pub const FINISH_LIMIT: Duration = Duration::from_secs(20);

const STEP: Duration = Duration::from_millis(10);

/// How the files appear.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Refuse writes.
    pub read_only: bool,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The files' permissions.
    pub mode: u16,
    /// Let in other users than the one who mounted.
    pub allow_other: bool,
    /// Let the kernel cache what it reads.
    pub cache: bool,
}

/// Which subsystems an address without an NQN stands for. Paths come from the cluster either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Those of the target at that address.
    Given,
    /// Those of every target that it leads to.
    Cluster,
}

/// One subsystem of a mount, as it is now.
#[derive(Clone, Debug)]
pub struct Served {
    /// Its name.
    pub nqn: Nqn,
    /// The namespaces that are shown.
    pub namespaces: Vec<u32>,
    /// The ways to it.
    pub paths: Vec<PathInfo>,
}

/// What [`Mount::finish`] could not do.
#[derive(Debug)]
pub struct Leftovers {
    /// The files with acknowledged writes that may not be durable.
    pub unflushed: Vec<String>,
    /// What to do about each claim that is still in place.
    pub unreleased: Vec<String>,
}

/// The connections behind a mount. Unmounting is up to the caller.
#[derive(Clone)]
pub struct Mount {
    files: Arc<Files>,
    callers: Arc<Callers>,
    claims: Arc<Mutex<Vec<Arc<Claim>>>>,
    /// Until it gets a thread of its own, when the folder is mounted.
    follower: Arc<Mutex<Option<Follower>>>,
    post: Sender<News>,
}

impl Mount {
    /// Connects to every namespace that `locations` match. A subsystem that none of them names may
    /// fail, and is tried again once the folder is mounted.
    pub fn connect(locations: &[Location], options: &Options, reach: Reach) -> Result<Self, Error> {
        let files = Arc::<Files>::default();
        let follower = Follower::start(locations, options, reach, files.clone())?;
        let (post, follower) = (follower.post.clone(), Arc::new(Some(follower).into()));
        Ok(Self { files, callers: Callers::start()?, claims: Arc::default(), follower, post })
    }

    /// Keeps other hosts out of every namespace until [`Mount::finish`], which must follow even
    /// if this fails. Subsystems and namespaces that come later are not shown.
    pub fn claim(&self, runtime_folder: &Path) -> anyhow::Result<()> {
        frontend::lock(&self.follower).iter_mut().try_for_each(Follower::fix)?;
        for namespace in self.files.volumes().iter().flat_map(|volume| volume.fix()) {
            let claim = Claim::take(namespace?, runtime_folder)?;
            frontend::lock(&self.claims).push(claim.into());
        }
        Ok(())
    }

    /// Whether any namespace was claimed, and is no longer.
    pub fn has_lost_claim(&self) -> bool {
        frontend::lock(&self.claims).iter().any(|claim| claim.is_lost())
    }

    /// Mounts on `folder`, and serves on other threads. They call `ended` once it is unmounted.
    pub fn serve(
        &self,
        folder: &Path,
        settings: Settings,
        threads: usize,
        ended: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        let mut config = Config::default();
        config.n_threads = Some(threads);
        config.acl = if settings.allow_other { SessionACL::All } else { SessionACL::Owner };
        config.mount_options = vec![
            MountOption::FSName(SOURCE.into()),
            MountOption::DefaultPermissions,
            MountOption::NoAtime,
            if settings.read_only { MountOption::RO } else { MountOption::RW },
        ];
        let filesystem = Filesystem::new(self.files.clone(), self.callers.clone(), settings);
        if let Some(follower) = frontend::lock(&self.follower).take() {
            frontend::spawn("farblock-follow", move || follower.run())?;
        }
        let kernel = filesystem.kernel.clone();
        let session = Session::new(filesystem, folder, &config)?;
        kernel.get_or_init(|| session.notifier());
        Ok(frontend::spawn("farblock-fuse", move || ended(session.run()))?)
    }

    /// The names of the files.
    pub fn names(&self) -> Vec<String> {
        self.files.list().map(|(_inode, name)| name).collect()
    }

    /// The subsystems and the state of their paths.
    pub fn subsystems(&self) -> Vec<Served> {
        self.files.describe()
    }

    /// Refuses new requests, lets those in flight end, flushes, releases the claims, and
    /// disconnects. It does not wait for a target that is gone.
    pub fn finish(&self) -> Leftovers {
        let limit = Instant::now() + FINISH_LIMIT;
        self.callers.refuse_more();
        _ = self.post.send(News::Stop);
        let files = self.files.opened();
        let is_busy = |file: &Arc<File>| file.is_busy() && works(&file.namespace.paths());
        while files.iter().any(is_busy) && Instant::now() < limit - FINISH_LIMIT / 2 {
            sleep(STEP);
        }

        let dirty = files.into_iter().filter(|file| file.is_dirty());
        let flush = |file: &File| block_on(file.namespace.flush()).is_ok();
        let unflushed = failures(dirty, flush, |file| file.namespace.paths(), limit);
        let claims = mem::take(&mut *frontend::lock(&self.claims));
        let unreleased = failures(claims, Claim::release, Claim::paths, limit);
        // All at once, since the farewell to each silent target takes time.
        let volumes = self.files.volumes();
        thread::scope(|scope| {
            for volume in &volumes {
                if thread::Builder::new().spawn_scoped(scope, || volume.close()).is_err() {
                    volume.close();
                }
            }
        });
        Leftovers {
            unflushed: unflushed.iter().map(|file| file.name.clone()).collect(),
            unreleased: unreleased.iter().map(|claim| claim.advice()).collect(),
        }
    }
}

fn works(paths: &[PathInfo]) -> bool {
    paths.iter().any(|path| matches!(path.state, PathState::Live | PathState::Standby))
}

/// The items on which `work` has not succeeded by `limit`, or by when none of their `paths` works.
fn failures<T: Send + Sync + 'static>(
    items: impl IntoIterator<Item = Arc<T>>,
    work: fn(&T) -> bool,
    paths: fn(&T) -> Vec<PathInfo>,
    limit: Instant,
) -> Vec<Arc<T>> {
    let started = Vec::from_iter(items.into_iter().map(|item| {
        let ((done, outcome), shared) = (mpsc::channel(), item.clone());
        // On a thread, since behind a dead target even the wait for room has no end.
        _ = frontend::spawn("farblock-finish", move || _ = done.send(work(&shared)));
        (item, outcome)
    }));
    let failed = started.into_iter().filter(|(item, outcome)| {
        loop {
            match outcome.recv_timeout(STEP) {
                Err(RecvTimeoutError::Timeout) if Instant::now() < limit && works(&paths(item)) => {
                }
                outcome => break outcome != Ok(true),
            }
        }
    });
    failed.map(|(item, _)| item).collect()
}
