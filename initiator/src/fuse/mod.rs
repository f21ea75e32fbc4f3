//! Namespaces as files, for `farblock mount`. This module is not part of the library's API.
//!
//! FUSE's threads turn each request into a job and go back for the next. The reply is sent by the
//! worker that ends the job, so the number of requests in flight does not depend on threads.

mod callers;
mod files;
mod filesystem;

use std::io;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fuser::{Config, MountOption, Session, SessionACL};

use self::callers::Callers;
use self::files::{File, Files};
use self::filesystem::Filesystem;
use crate::resolve::Selection;
use crate::{Error, Location, Nqn, Options, PathInfo, PathState, blocking, workers};

/// The source that the mount table shows.
pub const SOURCE: &str = "farblock";

/// The longest that [`Mount::finish`] waits for a target that still answers.
pub const FINISH_LIMIT: Duration = Duration::from_secs(20);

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

/// The connections behind a mount. Unmounting is up to the caller.
#[derive(Clone)]
pub struct Mount {
    files: Arc<Files>,
    callers: Arc<Callers>,
}

impl Mount {
    /// Connects to every namespace that `locations` match.
    pub fn connect(locations: &[Location], options: &Options) -> Result<Self, Error> {
        let files = Files::new(Selection::all(locations, options)?, options)?;
        Ok(Self { files: Arc::new(files), callers: Callers::start()? })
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
        let session = Session::new(filesystem, folder, &config)?;
        Ok(workers::spawn("farblock-fuse", move || ended(session.run()))?)
    }

    /// The names of the files.
    pub fn names(&self) -> Vec<String> {
        self.files.list().map(|(_inode, name)| name).collect()
    }

    /// The subsystems and the state of their paths.
    pub fn subsystems(&self) -> Vec<Served> {
        self.files.volumes().iter().map(|volume| volume.describe()).collect()
    }

    /// Refuses new requests, lets those in flight end, flushes, and disconnects. It does not wait
    /// for a target that is gone. Gives the files with acknowledged writes that may not be durable.
    pub fn finish(&self) -> Vec<String> {
        let limit = Instant::now() + FINISH_LIMIT;
        self.callers.refuse_more();
        let files = self.files.opened();
        let waits_for = |file: &File, until| {
            let works =
                |path: &PathInfo| matches!(path.state, PathState::Live | PathState::Standby);
            Instant::now() < until && file.namespace.paths().iter().any(works)
        };
        let step = Duration::from_millis(10);
        while files.iter().any(|file| file.is_busy() && waits_for(file, limit - FINISH_LIMIT / 2)) {
            sleep(step);
        }

        let unflushed = files.iter().filter(|file| file.is_dirty());
        let flushes = Vec::from_iter(unflushed.map(|file| {
            let (done, flushed) = mpsc::channel();
            // On a thread, since behind a dead target even the wait for room has no end.
            let namespace = blocking::Namespace::from(file.namespace.clone());
            _ = workers::spawn("farblock-flush", move || _ = done.send(namespace.flush().is_ok()));
            (file, flushed)
        }));
        let failed = flushes.into_iter().filter(|(file, flushed)| {
            loop {
                match flushed.recv_timeout(step) {
                    Err(mpsc::RecvTimeoutError::Timeout) if waits_for(file, limit) => {}
                    outcome => break outcome != Ok(true),
                }
            }
        });
        let failed = failed.map(|(file, _)| file.name.clone()).collect();
        self.files.volumes().iter().for_each(|volume| volume.close());
        failed
    }
}
