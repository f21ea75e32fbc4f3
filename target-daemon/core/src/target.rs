//! Starting and stopping a target.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, process, thread};

use farblock_fabric::{Reactor, Role, cores, memlock};
use uuid::Uuid;

use crate::acceptor::{Acceptor, Dealer, Newcomer};
use crate::aside::Room;
use crate::catalog::{Catalog, Contents, Namespace};
use crate::census::Census;
use crate::checks::check;
use crate::export::{Medium, Storage, SubsystemExport};
use crate::id_history::HistoryFile;
use crate::mailbox::Mail;
use crate::plan::Plan;
use crate::verifier::WORKERS_FOR_A_THREAD;
use crate::worker::Worker;

/// How many new connections may wait for one worker.
const LINE: usize = 1024;

/// How many reads and writes each worker gives the kernel at once, for each drive.
const TRANSFERS_AT_ONCE: usize = 256;

/// What each host may overdraw on a worker: over RDMA, 32 of the deepest queues full of small writes.
const OVERDRAFT_BYTES: usize = 32 << 20;

/// How long stopping waits for the drives to finish, and then for them to flush.
const STOP_PATIENCE: Duration = Duration::from_secs(60);

/// How a target uses the machine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// The cores to run a worker on. Empty for all that the process may use.
    pub cores: Vec<usize>,
    /// The most memory for data in transit, over all workers. By default 256 MiB for each.
    pub buffer_memory: Option<u64>,
    /// The most connections of all hosts together. Each queue is one. By default 262,144.
    pub max_connections: Option<usize>,
    /// The most connections of one host, over all subsystems. By default 16,384.
    pub max_host_connections: Option<usize>,
    /// A target that starts with the identity of an earlier one promises hosts that all of that
    /// one's writes are over, so that they resend at once. All zeroes promises nothing.
    pub identity: [u8; 16],
    /// A file, open for reading and writing and empty at first, in which the target keeps what each
    /// namespace ID has stood for. Without one, a host that resends I/O after a restart reaches
    /// whichever namespace has that ID by then.
    pub id_history: Option<Arc<File>>,
}

/// Why a target cannot start or listen. The message names the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(String);

impl StartError {
    pub(crate) fn new(message: impl ToString) -> Self {
        Self(message.to_string())
    }
}

/// Why some data may not be on stable media after a stop.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StopError(String);

/// A running target. Dropping it stops it as [`Target::stop`] does.
pub struct Target {
    pub(crate) catalog: Arc<Catalog>,
    /// Held while the catalog changes, or storage comes or goes.
    pub(crate) changing: Mutex<()>,
    pub(crate) plan: Arc<Plan>,
    pub(crate) dealer: Arc<Mutex<Dealer>>,
    pub(crate) acceptors: Mutex<Vec<Acceptor>>,
    history_file: Option<Arc<HistoryFile>>,
    /// Every worker holds its sender until it ends. `None` once they have been stopped.
    running: Option<Mutex<Receiver<()>>>,
}

impl Target {
    /// Starts the workers. No host can connect before [`Target::listen`].
    pub fn start(exports: Vec<SubsystemExport>, settings: Settings) -> Result<Self, StartError> {
        check(&exports, &Contents::default()).map_err(StartError)?;
        let plan = Arc::new(Plan::new(&settings, memlock::limit())?);
        let identity = if settings.identity == [0; 16] {
            Uuid::new_v4().into_bytes()
        } else {
            settings.identity
        };
        let opened = settings.id_history.clone().map(HistoryFile::open).transpose();
        let (history_file, histories) = opened.map_err(StartError::new)?.unzip();
        let instance = Uuid::new_v4().into_bytes();
        let catalog = Arc::new(Catalog::new(
            exports,
            [identity, instance],
            histories.unwrap_or_default(),
            plan.cores.len(),
        ));
        let (workers, lines): (_, Vec<_>) =
            plan.cores.iter().map(|_| mpsc::sync_channel(LINE)).unzip();
        let census = Census::new(settings.max_connections, settings.max_host_connections);
        let dealer = Dealer::new(workers, census, plan.clone(), catalog.mailboxes.clone());
        let (alive, running) = mpsc::channel();
        let running = Some(Mutex::new(running));
        let target = Self {
            catalog,
            changing: Mutex::default(),
            plan,
            dealer: Arc::new(dealer.into()),
            acceptors: Mutex::default(),
            history_file,
            running,
        };
        let mut lines = lines.into_iter().enumerate();
        let started = lines.try_for_each(|(index, line)| target.spawn(index, line, alive.clone()));
        let mut verifiers = 0..target.plan.cores.len().div_ceil(WORKERS_FOR_A_THREAD);
        let started =
            started.and_then(|()| verifiers.try_for_each(|_| target.spawn_verifier(alive.clone())));
        drop(alive);
        started.map(|()| target).map_err(StartError::new)
    }

    /// Starts a worker, and waits until it can serve.
    fn spawn(
        &self,
        index: usize,
        line: Receiver<Newcomer<Reactor>>,
        alive: Sender<()>,
    ) -> io::Result<()> {
        let (catalog, core) = (self.catalog.clone(), self.plan.cores[index]);
        let (full, pinned) = (self.plan.pool(false), self.plan.pool(true));
        let room = Room { shared: self.plan.aside_bytes(), overdraft: OVERDRAFT_BYTES };
        let (report, started) = mpsc::channel();
        thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
            match cores::pin([core]).and_then(|()| Reactor::new(Role::Target, full, pinned)) {
                Ok(reactor) => {
                    let worker = Worker::new(
                        reactor.with_transfers_at_once(TRANSFERS_AT_ONCE),
                        index,
                        catalog,
                        line,
                        room,
                    );
                    _ = report.send(Ok(()));
                    // Its queues would hold the gate shut for ever, and it may have lost an invariant.
                    panic::catch_unwind(AssertUnwindSafe(|| worker.run()))
                        .unwrap_or_else(|_| process::abort());
                }
                Err(error) => _ = report.send(Err(error)),
            }
            drop(alive);
        })?;
        started.recv().map_err(io::Error::other)?
    }

    fn spawn_verifier(&self, alive: Sender<()>) -> io::Result<()> {
        let catalog = self.catalog.clone();
        let work = move || {
            catalog.verifier.run(&catalog.mailboxes);
            drop((catalog, alive));
        };
        thread::Builder::new().name("verifier".into()).spawn(work).map(drop)
    }

    /// Stops listening, finishes the commands that have begun, closes every connection, and
    /// flushes every drive.
    pub fn stop(mut self) -> Result<(), StopError> {
        self.wind_down()
    }

    fn wind_down(&mut self) -> Result<(), StopError> {
        let Some(running) = self.running.take() else { return Ok(()) };
        self.acceptors.lock().unwrap().clear();
        self.catalog.verifier.stop();
        self.catalog.mailboxes.send_all(|| Mail::Stop);
        let ended = running.into_inner().unwrap().recv_timeout(STOP_PATIENCE);
        let contents = self.catalog.contents();
        let active =
            contents.namespaces().filter_map(|it| Some((it.clone(), it.gate.rules().storage?)));
        let has_ended = !matches!(ended, Err(RecvTimeoutError::Timeout));
        let flushed = flush(active.collect(), has_ended)
            .map_err(|faults| StopError(format!("{faults}. Recent writes may be lost")));
        self.history_file.iter().for_each(|file| file.save());
        if !has_ended {
            return Err(StopError(
                "a drive has not finished its operations. Check the kernel's log".into(),
            ));
        }
        flushed
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.wind_down().unwrap_or_else(|error| tracing::error!("{error}"));
    }
}

/// Flushes drives, on a thread that a dead one may keep. If `are_closed`, no write to them is
/// running or will follow, and the observer of each that could be flushed is told so.
pub(crate) fn flush(
    drives: Vec<(Namespace, Arc<Storage>)>,
    are_closed: bool,
) -> Result<(), String> {
    if drives.is_empty() {
        return Ok(());
    }
    let (done, outcome) = mpsc::channel();
    let work = move || {
        // Each drive is free for another target as soon as the caller lets go of it.
        let faults = drives.into_iter().filter_map(|(namespace, storage)| {
            let flushed = flush_drive(&namespace, &storage);
            match flushed {
                Ok(()) if are_closed => storage.tell(|it| it.closed()),
                Ok(()) => {}
                Err(_) => storage.tell(|it| it.lost_writes()),
            }
            flushed.err()
        });
        _ = done.send(faults.collect::<Vec<_>>().join("; "));
    };
    let faults = match thread::Builder::new().name("flush".into()).spawn(work) {
        Ok(_) => outcome
            .recv_timeout(STOP_PATIENCE)
            .unwrap_or("a drive has not finished its flush".into()),
        Err(error) => format!("cannot start to flush: {error}"),
    };
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}

fn flush_drive(namespace: &Namespace, storage: &Storage) -> Result<(), String> {
    let (Medium::Device(disk) | Medium::File(disk)) = &storage.medium else { return Ok(()) };
    let label = &namespace.export.label;
    if !namespace.caches_writes() {
        Ok(())
    } else if let Err(error) = rustix::fs::fdatasync(disk) {
        // The target may go on serving it, and the kernel reports this only once.
        namespace.gate.note_lost_writes();
        Err(format!("cannot flush {label}: {error}"))
    } else if namespace.gate.has_lost_writes() {
        Err(format!("an earlier flush of {label} failed"))
    } else {
        Ok(())
    }
}
