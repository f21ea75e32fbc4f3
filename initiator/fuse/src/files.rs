//! Which namespace is which file.
//!
//! An inode number is a subsystem's place and a namespace's ID, and the listing is read from the
//! subsystems whenever it is asked for. So the mount follows namespaces without being told of them.
//! No place is used twice, so an inode never comes to stand for other data.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::{self, Discriminant};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use fuser::{Errno, INodeNo, LockOwner, Notifier};

use super::page_cache::Invalidator;
use super::{Served, works};
use farblock_core::frontend::{self, Reply, Request, Workers, lock};
use farblock_core::polled::Subsystem;
use farblock_core::{Address, Error, Namespace, NamespaceInfo, Nqn, Options, Status};

/// How long a file's repeated errors go unlogged, so that an outage does not flood the log.
const QUIET: Duration = Duration::from_secs(10);

/// Every file of a mount.
#[derive(Default)]
pub(super) struct Files {
    /// By place.
    volumes: Mutex<BTreeMap<u32, Arc<Volume>>>,
    /// Locked before `volumes`.
    opened: Mutex<HashMap<INodeNo, Arc<File>>>,
    /// The subsystems that are offered, and could not be attached.
    missing: Mutex<Vec<Served>>,
}

/// One subsystem of a mount.
pub(super) struct Volume {
    place: u32,
    /// The IDs that were asked for. `None` stands for all.
    asked: BTreeSet<Option<u32>>,
    workers: Arc<Workers>,
    /// Its files have names. Those that are open work even without.
    is_shown: AtomicBool,
    /// How many times its files are open.
    users: AtomicUsize,
    /// What the names of its files start with.
    stem: String,
    /// Once it is claimed, no namespace that comes later is shown.
    fixed_ids: OnceLock<Vec<u32>>,
}

/// A file that has been looked up at some time.
pub(super) struct File {
    pub name: String,
    pub namespace: Namespace,
    inode: INodeNo,
    /// When its data may last have changed.
    modified: Mutex<SystemTime>,
    /// Who has written since it was last found flushed. `None` stands for anybody.
    writers: Mutex<BTreeSet<Option<LockOwner>>>,
    /// From the first read through the page cache on.
    invalidator: Mutex<Option<Invalidator>>,
    in_flight: AtomicUsize,
    /// The kind of error that was last logged, and when.
    logged: Mutex<Option<(Discriminant<Error>, Instant)>>,
}

impl Files {
    pub fn add(&self, volume: Volume) -> Arc<Volume> {
        let volume = Arc::new(volume);
        lock(&self.volumes).insert(volume.place, volume.clone());
        volume
    }

    /// Disconnects a volume, unless it is in use. If all that it lacks is a flush, this starts one.
    pub fn remove(&self, volume: &Arc<Volume>) -> bool {
        let mut opened = lock(&self.opened);
        let mut volumes = lock(&self.volumes);
        let files = || opened.iter().filter(|it| place(*it.0) == volume.place).map(|it| it.1);
        if volume.users.load(SeqCst) > 0 || files().any(|file| file.is_busy()) {
            return false;
        }
        let dirty = Vec::from_iter(files().filter(|file| file.is_dirty()).cloned());
        if !dirty.is_empty() {
            drop((volumes, opened));
            let can_flush =
                |it: &Arc<File>| it.namespace.info().is_ok() && works(&it.namespace.paths());
            dirty.into_iter().filter(can_flush).for_each(File::start_flush);
            return false;
        }
        volumes.remove(&volume.place);
        opened.retain(|&inode, _| place(inode) != volume.place);
        drop((volumes, opened));
        // A farewell to a silent target takes time.
        let leaving = volume.clone();
        frontend::spawn("farblock-detach", move || leaving.close())
            .unwrap_or_else(|_| volume.close());
        true
    }

    /// Whether one of its files is open, or has writes that are not yet durable.
    pub fn is_in_use(&self, volume: &Volume) -> bool {
        let opened = lock(&self.opened);
        let mut files = opened.iter().filter(|it| place(*it.0) == volume.place);
        volume.users.load(SeqCst) > 0 || files.any(|(_, file)| file.is_busy() || file.is_dirty())
    }

    /// Keeps the inode's volume until [`Files::release`]. False if it has gone.
    pub fn hold(&self, inode: INodeNo) -> bool {
        lock(&self.volumes).get(&place(inode)).map(|it| it.users.fetch_add(1, SeqCst)).is_some()
    }

    pub fn release(&self, inode: INodeNo) {
        lock(&self.volumes).get(&place(inode)).map(|volume| volume.users.fetch_sub(1, SeqCst));
    }

    pub fn volumes(&self) -> Vec<Arc<Volume>> {
        lock(&self.volumes).values().cloned().collect()
    }

    pub fn set_missing<'a>(&self, all: impl Iterator<Item = (&'a Nqn, Vec<Address>, &'a Error)>) {
        let describe = |(nqn, addresses, error): (&Nqn, Vec<_>, &Error)| {
            let paths = addresses
                .into_iter()
                .map(|address| frontend::failed_path(address, error))
                .collect();
            Served { nqn: nqn.clone(), namespaces: Vec::new(), paths }
        };
        *lock(&self.missing) = all.map(describe).collect();
    }

    /// Every subsystem, attached or not.
    pub fn describe(&self) -> Vec<Served> {
        let missing = lock(&self.missing).clone();
        self.volumes().iter().map(|volume| volume.describe()).chain(missing).collect()
    }

    pub fn opened(&self) -> Vec<Arc<File>> {
        lock(&self.opened).values().cloned().collect()
    }

    /// Every file, in the order of their inodes.
    pub fn list(&self) -> impl Iterator<Item = (INodeNo, String)> {
        self.volumes().into_iter().filter(|volume| volume.is_shown.load(SeqCst)).flat_map(
            |volume| volume.ids().into_iter().map(move |id| (volume.inode(id), volume.name(id))),
        )
    }

    /// The inode that `name` has if it exists.
    pub fn find(&self, name: &str) -> Option<INodeNo> {
        let (stem, id) = name.rsplit_once("-n")?;
        let (id, volumes) = (id.parse().ok()?, lock(&self.volumes));
        let volume = volumes.values().find(|it| it.stem == stem && it.is_shown.load(SeqCst))?;
        (volume.name(id) == name).then(|| volume.inode(id))
    }

    pub fn info(&self, inode: INodeNo) -> Option<NamespaceInfo> {
        let (volume, id) = self.place_of(inode)?;
        volume.subsystem().namespace(id).ok()
    }

    pub fn open(&self, inode: INodeNo) -> Option<Arc<File>> {
        let mut opened = lock(&self.opened);
        if let Some(file) = opened.get(&inode) {
            return Some(file.clone());
        }
        let (volume, id) = self.place_of(inode)?;
        let namespace = volume.workers.namespace(id).ok()?;
        let file = File {
            name: volume.name(id),
            namespace,
            inode,
            modified: SystemTime::now().into(),
            writers: Mutex::default(),
            invalidator: Mutex::default(),
            in_flight: 0.into(),
            logged: Mutex::default(),
        };
        Some(opened.entry(inode).or_insert(Arc::new(file)).clone())
    }

    fn place_of(&self, inode: INodeNo) -> Option<(Arc<Volume>, u32)> {
        let (volume, id) = (lock(&self.volumes).get(&place(inode))?.clone(), inode.0 as u32);
        volume.includes(id).then_some((volume, id))
    }
}

fn place(INodeNo(inode): INodeNo) -> u32 {
    (inode >> 32) as u32
}

impl Volume {
    /// `place` is not 0, which is the folder's.
    pub fn new(
        subsystem: Subsystem,
        place: u32,
        stem: String,
        asked: BTreeSet<Option<u32>>,
        options: &Options,
    ) -> Result<Self, Error> {
        let workers = Workers::start(subsystem, options)?;
        let (is_shown, users, fixed_ids) = (true.into(), 0.into(), OnceLock::new());
        Ok(Self { place, asked, workers, is_shown, users, stem, fixed_ids })
    }

    pub fn subsystem(&self) -> &Subsystem {
        self.workers.subsystem()
    }

    /// Gives its files their names, or takes them away. True if that is a change.
    pub fn show(&self, is_shown: bool) -> bool {
        self.is_shown.swap(is_shown, SeqCst) != is_shown
    }

    fn inode(&self, id: u32) -> INodeNo {
        INodeNo(u64::from(self.place) << 32 | u64::from(id))
    }

    pub fn describe(&self) -> Served {
        let subsystem = self.subsystem();
        Served { nqn: subsystem.info().nqn, namespaces: self.ids(), paths: subsystem.paths() }
    }

    pub fn close(&self) {
        self.workers.close();
    }

    /// Its namespaces, which from now on are the only ones.
    pub fn fix(&self) -> impl Iterator<Item = Result<Namespace, Error>> {
        let ids = self.ids();
        self.fixed_ids.get_or_init(|| ids).iter().map(|&id| self.workers.namespace(id))
    }

    fn includes(&self, id: u32) -> bool {
        (self.asked.contains(&None) || self.asked.contains(&Some(id)))
            && self.fixed_ids.get().is_none_or(|ids| ids.contains(&id))
    }

    fn ids(&self) -> Vec<u32> {
        let all = self.subsystem().namespaces().into_iter().map(|namespace| namespace.id);
        let mut ids = Vec::from_iter(all.filter(|&id| self.includes(id)));
        ids.sort_unstable();
        ids
    }

    fn name(&self, id: u32) -> String {
        format!("{}-n{id}", self.stem)
    }
}

impl File {
    /// Starts `request`, after waiting for room if need be. With an `id`, it can be cancelled.
    pub fn submit(
        self: Arc<Self>,
        request: Request,
        id: Option<u64>,
        done: impl FnOnce(Result<Reply<'_>, Errno>) + Send + Sync + 'static,
    ) {
        let is_needless = request.is_flush() && !self.is_dirty();
        let changes = request.is_write();
        self.in_flight.fetch_add(1, SeqCst);
        let file = self.clone();
        let done = move |outcome: Result<Reply<'_>, Error>| {
            if changes {
                file.touch();
            }
            done(match outcome {
                // A reservation refuses a flush as it does a write, even with nothing to flush.
                Err(Error::ReservationConflict) if is_needless => Ok(Reply::default()),
                outcome => outcome.map_err(|error| file.report(&error)),
            });
            file.in_flight.fetch_sub(1, SeqCst);
        };
        futures_lite::future::block_on(frontend::submit(&self.namespace, request, id, done));
    }

    /// A failure is logged, and the file stays dirty.
    pub fn start_flush(self: Arc<Self>) {
        self.submit(Request::flush(), None, |_| ());
    }

    pub fn modified(&self) -> SystemTime {
        *lock(&self.modified)
    }

    pub fn touch(&self) {
        *lock(&self.modified) = SystemTime::now();
    }

    pub fn invalidator(&self, kernel: &Notifier) -> Result<Invalidator, Errno> {
        match &mut *lock(&self.invalidator) {
            Some(invalidator) => Ok(invalidator.clone()),
            none => match Invalidator::start(kernel.clone(), self.inode) {
                Ok(started) => Ok(none.insert(started).clone()),
                Err(error) => Err(self.report(&error)),
            },
        }
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.load(SeqCst) > 0
    }

    /// Whether acknowledged writes may be in the target's volatile cache, or lost from it.
    pub fn is_dirty(&self) -> bool {
        frontend::has_unflushed_writes(frontend::subsystem_of(&self.namespace), self.inode.0 as u32)
    }

    /// Call this before the write is acknowledged.
    pub fn add_writer(&self, owner: Option<LockOwner>) {
        let mut writers = lock(&self.writers);
        if self.is_dirty() {
            writers.insert(owner);
        }
    }

    /// Whether some of those writes may be this owner's.
    pub fn is_dirty_for(&self, owner: LockOwner) -> bool {
        let mut writers = lock(&self.writers);
        if !self.is_dirty() {
            writers.clear();
        }
        writers.contains(&Some(owner)) || writers.contains(&None)
    }

    /// Logs the message that an errno cannot carry.
    pub fn report(&self, error: &Error) -> Errno {
        let errno = match error {
            Error::ReadOnly => Errno::EROFS,
            Error::Unsupported(_) => Errno::EINVAL,
            Error::OutOfRange { .. } => Errno::ENOSPC,
            Error::Status(status) if status.kind() == Status::CAPACITY_EXCEEDED => Errno::ENOSPC,
            Error::Status(status) if status.kind() == Status::WRITE_PROTECTED => Errno::EROFS,
            _ if frontend::is_fenced_off(error) => Errno::from_i32(libc::EBADE),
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
