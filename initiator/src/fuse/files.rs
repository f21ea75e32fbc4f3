//! Which namespace is which file.
//!
//! An inode number is a subsystem's place and a namespace's ID, and the listing is read from the
//! subsystems whenever it is asked for. So the mount follows changes without being told of them.

use std::collections::HashMap;
use std::mem::{self, Discriminant};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use fuser::{Errno, INodeNo};

use super::Served;
use crate::resolve::Selection;
use crate::workers::{Done, Reply, Request, Workers, lock};
use crate::{Error, Namespace, NamespaceInfo, Nqn, Options, Status, Uuid};

/// How long a file's repeated errors go unlogged, so that an outage does not flood the log.
const QUIET: Duration = Duration::from_secs(10);

/// Every file of a mount.
pub(super) struct Files {
    volumes: Vec<Volume>,
    opened: Mutex<HashMap<INodeNo, Arc<File>>>,
}

/// One subsystem of a mount.
pub(super) struct Volume {
    selection: Selection,
    workers: Arc<Workers>,
    /// What the names of its files start with.
    stem: String,
    /// Once it is claimed, no namespace that comes later is shown.
    fixed_ids: OnceLock<Vec<u32>>,
}

/// A file that has been opened at some time.
pub(super) struct File {
    pub name: String,
    pub namespace: Namespace,

    /// How many changes have been acknowledged without being made durable.
    changes: AtomicU64,
    /// How many of those a flush has since covered.
    flushed: AtomicU64,
    in_flight: AtomicUsize,
    /// The kind of error that was last logged, and when.
    logged: Mutex<Option<(Discriminant<Error>, Instant)>>,
}

impl Files {
    pub fn new(selections: Vec<Selection>, options: &Options) -> Result<Self, Error> {
        let nqns = Vec::from_iter(selections.iter().map(|chosen| chosen.subsystem.info().nqn));
        let volumes = selections.into_iter().zip(stems(&nqns)).map(|(selection, stem)| {
            let workers = Workers::start(selection.subsystem.clone(), options)?;
            Ok(Volume { selection, workers, stem, fixed_ids: OnceLock::new() })
        });
        Ok(Self { volumes: volumes.collect::<Result<_, Error>>()?, opened: Mutex::default() })
    }

    pub fn volumes(&self) -> &[Volume] {
        &self.volumes
    }

    pub fn opened(&self) -> Vec<Arc<File>> {
        lock(&self.opened).values().cloned().collect()
    }

    /// Every file, in the order of their inodes.
    pub fn list(&self) -> impl Iterator<Item = (INodeNo, String)> {
        self.volumes.iter().enumerate().flat_map(|(place, volume)| {
            volume.ids().into_iter().map(move |id| (inode(place, id), volume.name(id)))
        })
    }

    /// The inode that `name` has if it exists.
    pub fn find(&self, name: &str) -> Option<INodeNo> {
        let id = name.rsplit_once("-n")?.1.parse().ok()?;
        let place = self.volumes.iter().position(|volume| volume.name(id) == name)?;
        Some(inode(place, id))
    }

    pub fn info(&self, inode: INodeNo) -> Option<NamespaceInfo> {
        let (volume, id) = self.place_of(inode)?;
        volume.selection.subsystem.namespace(id).ok()
    }

    pub fn open(&self, inode: INodeNo) -> Option<Arc<File>> {
        let mut opened = lock(&self.opened);
        if let Some(file) = opened.get(&inode) {
            return Some(file.clone());
        }
        let (volume, id) = self.place_of(inode)?;
        let namespace = Namespace::open(volume.workers.clone(), id).ok()?;
        let file = File {
            name: volume.name(id),

            namespace,
            changes: 0.into(),
            flushed: 0.into(),
            in_flight: 0.into(),
            logged: Mutex::default(),
        };
        Some(opened.entry(inode).or_insert(Arc::new(file)).clone())
    }

    fn place_of(&self, INodeNo(inode): INodeNo) -> Option<(&Volume, u32)> {
        let (place, id) = (((inode >> 32) as usize).checked_sub(1)?, inode as u32);
        Some((self.volumes.get(place).filter(|volume| volume.includes(id))?, id))
    }
}

fn inode(place: usize, id: u32) -> INodeNo {
    INodeNo((place as u64 + 1) << 32 | u64::from(id))
}

impl Volume {
    pub fn describe(&self) -> Served {
        let subsystem = &self.selection.subsystem;
        Served { nqn: subsystem.info().nqn, namespaces: self.ids(), paths: subsystem.paths() }
    }

    pub fn close(&self) {
        self.workers.close();
    }

    /// Its namespaces, which from now on are the only ones.
    pub fn fix(&self) -> impl Iterator<Item = Result<Namespace, Error>> {
        let ids = self.ids();
        self.fixed_ids
            .get_or_init(|| ids)
            .iter()
            .map(|&id| Namespace::open(self.workers.clone(), id))
    }

    fn includes(&self, id: u32) -> bool {
        self.selection.includes(id) && self.fixed_ids.get().is_none_or(|ids| ids.contains(&id))
    }

    fn ids(&self) -> Vec<u32> {
        let all = self.selection.subsystem.namespaces().into_iter().map(|namespace| namespace.id);
        let mut ids = Vec::from_iter(all.filter(|&id| self.includes(id)));
        ids.sort_unstable();
        ids
    }

    fn name(&self, id: u32) -> String {
        format!("{}-n{id}", self.stem)
    }
}

/// The NQNs as parts of file names. Where several look the same, each gets a hash of its own NQN,
/// so that no name depends on the order of the arguments.
fn stems(nqns: &[Nqn]) -> Vec<String> {
    let plain =
        |nqn: &Nqn| nqn.as_str().replace(|c: char| !c.is_alphanumeric() && !".-".contains(c), "_");
    let stem = |nqn: &Nqn| {
        let stem = plain(nqn);
        if nqns.iter().any(|other| other != nqn && plain(other) == stem) {
            let (hash, _) =
                Uuid::new_v5(&Uuid::NAMESPACE_URL, nqn.as_str().as_bytes()).as_u64_pair();
            // No plain stem holds a `+`.
            format!("{stem}+{hash:016x}")
        } else {
            stem
        }
    };
    nqns.iter().map(stem).collect()
}

impl File {
    /// Starts `request`, after waiting for room if need be.
    pub fn submit(
        self: Arc<Self>,
        request: Request,
        done: impl FnOnce(Result<Reply<'_>, Errno>) + Send + Sync + 'static,
    ) {
        let covers = matches!(request, Request::Flush).then(|| self.changes.load(SeqCst));
        let changes =
            matches!(request, Request::Write { durable: false, .. } | Request::WriteZeroes { .. });
        self.in_flight.fetch_add(1, SeqCst);
        let file = self.clone();
        let done = move |outcome: Result<Reply<'_>, Error>| {
            let outcome = match (outcome, covers) {
                // A reservation refuses a flush as it does a write, even with nothing to flush.
                (Err(Error::ReservationConflict), Some(covered))
                    if covered <= file.flushed.load(SeqCst) =>
                {
                    Ok(Reply::default())
                }
                (outcome, _) => outcome,
            };
            match covers {
                Some(covered) if outcome.is_ok() => _ = file.flushed.fetch_max(covered, SeqCst),
                None if changes && outcome.is_ok() && file.has_cache() => {
                    _ = file.changes.fetch_add(1, SeqCst)
                }
                _ => {}
            }
            done(outcome.map_err(|error| file.report(&error)));
            file.in_flight.fetch_sub(1, SeqCst);
        };
        futures_lite::future::block_on(self.namespace.submit(request, Done::call(done)));
    }

    /// Asked at each write, since a target can come back in another mode.
    fn has_cache(&self) -> bool {
        !matches!(self.namespace.info(), Ok(info) if !info.write_cache)
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.load(SeqCst) > 0
    }

    /// Whether the target may hold acknowledged writes in a volatile cache.
    pub fn is_dirty(&self) -> bool {
        self.flushed.load(SeqCst) < self.changes.load(SeqCst)
    }

    /// Logs the message that an errno cannot carry.
    pub fn report(&self, error: &Error) -> Errno {
        let errno = match error {
            Error::ReadOnly => Errno::EROFS,
            Error::OutOfRange { .. } => Errno::ENOSPC,
            Error::Status(status) if status.kind() == Status::CAPACITY_EXCEEDED => Errno::ENOSPC,
            Error::Status(status) if status.kind() == Status::WRITE_PROTECTED => Errno::EROFS,
            _ if error.is_fenced_off() => Errno::from_i32(libc::EBADE),
            _ => Errno::EIO,
        };
        let now = (mem::discriminant(error), Instant::now());
        let mut logged = lock(&self.logged);
        if logged.is_none_or(|(kind, when)| kind != now.0 || now.1 - when > QUIET) {
            *logged = Some(now);
            tracing::warn!("{}: {error}", self.name);
        }
        errno
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stems_of<const N: usize>(nqns: [&str; N]) -> Vec<String> {
        stems(&nqns.map(|nqn| nqn.parse().unwrap()))
    }

    #[test]
    fn a_name_keeps_letters_digits_dots_and_dashes() {
        assert_eq!(stems_of(["nqn.2026-12.org:é/ 1", "b"]), ["nqn.2026-12.org_é__1", "b"]);
    }

    #[test]
    fn names_that_collide_differ_whatever_their_order() {
        let (forward, backward) = (stems_of(["a:b", "a_b", "c"]), stems_of(["c", "a_b", "a:b"]));
        assert_ne!(forward[0], forward[1]);
        assert_eq!(forward[2], "c");
        assert!(forward.iter().eq(backward.iter().rev()));
    }

    #[test]
    fn the_longest_name_fits_a_directory_entry() {
        let [a, b] = [':', '/'].map(|last| format!("{}{last}", "x".repeat(Nqn::MAX_BYTES - 1)));
        assert!(format!("{}-n{}", stems_of([&a, &b])[0], u32::MAX).len() <= 255);
    }
}
