//! Starting, inspecting and stopping a target.

use std::collections::BTreeSet;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, process, thread};

use farblock_fabric::io::Incoming;
use farblock_fabric::{Address, Endpoint, Listener, Reactor, Role, Size, Transport, memlock};
use farblock_nvme::Nqn;
use rustix::thread::{CpuSet, sched_setaffinity};
use uuid::Uuid;

use crate::acceptor::{Acceptor, Dealer};
use crate::catalog::{Catalog, Counters};
use crate::export::{Medium, NamespaceExport, SubsystemExport};
use crate::mailbox::Mail;
use crate::plan::Plan;
use crate::worker::Worker;

/// How many new connections may wait for one worker.
const LINE: usize = 1024;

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
    /// A target that starts with the identity of an earlier one promises hosts that all of that
    /// one's writes are over, so that they resend at once. All zeroes promises nothing.
    pub identity: [u8; 16],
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

/// A host's association with a subsystem.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ControllerInfo {
    /// The subsystem.
    pub subsystem: Nqn,
    /// The controller's ID.
    pub id: u16,
    /// The host.
    pub host: Nqn,
    /// Where its admin queue comes from.
    pub peer: Endpoint,
    /// How many I/O queues it has.
    pub io_queues: usize,
}

/// A running target. Dropping it stops it as [`Target::stop`] does.
pub struct Target {
    catalog: Arc<Catalog>,
    plan: Arc<Plan>,
    dealer: Dealer,
    acceptors: Vec<Acceptor>,
    /// Every worker holds its sender until it ends. `None` once they have been stopped.
    running: Option<Mutex<Receiver<()>>>,
}

impl Target {
    /// Starts the workers. No host can connect before [`Target::listen`].
    pub fn start(exports: Vec<SubsystemExport>, settings: Settings) -> Result<Self, StartError> {
        check(&exports)?;
        let plan = Arc::new(Plan::new(&settings, memlock::limit())?);
        let identity = if settings.identity == [0; 16] {
            Uuid::new_v4().into_bytes()
        } else {
            settings.identity
        };
        let catalog = Arc::new(Catalog::new(exports, identity, plan.cores.len()));
        let (workers, lines): (_, Vec<_>) =
            plan.cores.iter().map(|_| mpsc::sync_channel(LINE)).unzip();
        let dealer = Dealer::new(workers, plan.clone(), catalog.mailboxes.clone());
        let (alive, running) = mpsc::channel();
        let running = Some(Mutex::new(running));
        let target = Self { catalog, plan, dealer, acceptors: Vec::new(), running };
        let mut lines = lines.into_iter().enumerate();
        let started = lines.try_for_each(|(index, line)| target.spawn(index, line, alive.clone()));
        drop(alive);
        started.map(|()| target).map_err(StartError::new)
    }

    /// Starts a worker, and waits until it can serve.
    fn spawn(
        &self,
        index: usize,
        line: Receiver<Incoming<Reactor>>,
        alive: Sender<()>,
    ) -> io::Result<()> {
        let (catalog, core) = (self.catalog.clone(), self.plan.cores[index]);
        let (full, pinned) = (self.plan.pool(false), self.plan.pool(true));
        let (report, started) = mpsc::channel();
        thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
            match pin(core).and_then(|()| Reactor::new(Role::Target, full, pinned)) {
                Ok(reactor) => {
                    let worker = Worker::new(reactor, index, catalog, line);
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

    /// Listens at all of `addresses` or at none, and says where. Port 0 picks a free port.
    pub fn listen(&mut self, addresses: &[Address]) -> Result<Vec<Endpoint>, StartError> {
        let mut listeners = Vec::new();
        for address in addresses {
            let failed = |error| StartError(format!("cannot listen on {address}: {error}"));
            for endpoint in address.resolve().map_err(failed)? {
                listeners.push(Listener::bind(endpoint).map_err(failed)?);
            }
            if address.transport() == Transport::Rdma && self.plan.rdma_workers == 0 {
                return Err(failed(io::Error::other(memlock::advice())));
            }
        }
        let endpoints: Vec<_> = listeners.iter().map(Listener::endpoint).collect();
        if self.plan.is_cramped()
            && endpoints.iter().any(|endpoint| endpoint.transport == Transport::Rdma)
        {
            let (workers, bytes) = (self.plan.rdma_workers, Size(self.plan.rdma_bytes));
            tracing::warn!(
                "the memlock limit keeps RDMA to {workers} of the workers, with {bytes} of buffers \
                 each. For full speed, raise it with `ulimit -l unlimited` or LimitMEMLOCK=infinity"
            );
        }
        self.catalog.endpoints.write().unwrap().extend(&endpoints);
        self.acceptors
            .push(Acceptor::start(listeners, self.dealer.clone()).map_err(StartError::new)?);
        Ok(endpoints)
    }

    /// The hosts that are connected now, other than to the discovery service.
    pub fn controllers(&self) -> Vec<ControllerInfo> {
        let mut all = Vec::new();
        for subsystem in self.catalog.subsystems.values().filter(|it| !it.nqn.is_discovery()) {
            all.extend(subsystem.roster.list().into_iter().map(|(controller, io_queues)| {
                ControllerInfo {
                    subsystem: subsystem.nqn.clone(),
                    id: controller.id,
                    host: controller.host.nqn.clone(),
                    peer: controller.host.peer,
                    io_queues,
                }
            }));
        }
        all
    }

    /// What a namespace has done. `None` if there is no such namespace.
    pub fn counters(&self, subsystem: &Nqn, nsid: u32) -> Option<Counters> {
        let subsystem = self.catalog.subsystems.get(subsystem)?;
        Some(Counters::sum(&subsystem.namespaces[subsystem.position(nsid).ok()?..][..1]))
    }

    /// Stops listening, finishes the commands that have begun, closes every connection, and
    /// flushes every drive.
    pub fn stop(mut self) -> Result<(), StopError> {
        self.wind_down()
    }

    fn wind_down(&mut self) -> Result<(), StopError> {
        let Some(running) = self.running.take() else { return Ok(()) };
        self.acceptors.clear();
        (0..self.plan.cores.len())
            .for_each(|worker| self.catalog.mailboxes.send(worker, Mail::Stop));
        let ended = running.into_inner().unwrap().recv_timeout(STOP_PATIENCE);
        let flushed = flush(self.catalog.clone());
        if matches!(ended, Err(RecvTimeoutError::Timeout)) {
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

fn pin(core: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(core);
    Ok(sched_setaffinity(None, &set)?)
}

/// Flushes every drive, on a thread that a dead one may keep.
fn flush(catalog: Arc<Catalog>) -> Result<(), StopError> {
    let (done, outcome) = mpsc::channel();
    let work = move || {
        let faults =
            catalog.namespaces.iter().filter(|it| it.caches_writes()).filter_map(|namespace| {
                let (Medium::Device(disk) | Medium::File(disk)) = &namespace.export.medium else {
                    return None;
                };
                let label = &namespace.export.label;
                match rustix::fs::fdatasync(disk) {
                    Err(error) => Some(format!("cannot flush {label}: {error}")),
                    Ok(()) => namespace
                        .has_lost_writes()
                        .then(|| format!("an earlier flush of {label} failed")),
                }
            });
        let faults = faults.collect::<Vec<_>>().join("; ");
        // The drives are free for another target as soon as the caller lets go of them.
        drop(catalog);
        _ = done.send(faults);
    };
    let faults = match thread::Builder::new().name("flush".into()).spawn(work) {
        Ok(_) => outcome
            .recv_timeout(STOP_PATIENCE)
            .unwrap_or("a drive has not finished its flush".into()),
        Err(error) => format!("cannot start to flush: {error}"),
    };
    if faults.is_empty() {
        Ok(())
    } else {
        Err(StopError(format!("{faults}. Recent writes may be lost")))
    }
}

/// Refuses exports that no host could use, or that would reach past their memory.
fn check(exports: &[SubsystemExport]) -> Result<(), StartError> {
    let mut names = BTreeSet::from([Nqn::discovery()]);
    for SubsystemExport { nqn, namespaces, .. } in exports {
        if !names.insert(nqn.clone()) {
            return Err(StartError(format!(
                "the name {nqn} is taken. Give each subsystem its own"
            )));
        }
        let mut ids = BTreeSet::new();
        for NamespaceExport { id, geometry, medium, .. } in namespaces {
            let room = if let Medium::Memory(memory) = medium {
                memory.size() as u64
            } else {
                i64::MAX as u64
            };
            let fault = if !(1..=NamespaceExport::MAX_ID).contains(id) || !ids.insert(id) {
                "needs an ID of its own, from 1 to 65536"
            } else if !geometry.block_bytes.is_power_of_two() || geometry.block_bytes < 512 {
                "needs a block size that is a power of two, 512 or more"
            } else if !(1..=room / u64::from(geometry.block_bytes)).contains(&geometry.blocks) {
                "needs at least one block, and no more than its medium holds"
            } else {
                continue;
            };
            return Err(StartError(format!("namespace {id} of {nqn} {fault}")));
        }
    }
    Ok(())
}
