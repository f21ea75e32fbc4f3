//! Starting, inspecting and stopping a target.

use std::collections::{BTreeMap, BTreeSet};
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
use crate::ana::{AnaState, Port};
use crate::catalog::{Catalog, Counters, Namespace};
use crate::changes::check_group;
use crate::export::{Medium, NamespaceExport, ReservationStore, Storage, SubsystemExport};
use crate::mailbox::Mail;
use crate::plan::Plan;
use crate::worker::Worker;

/// How many new connections may wait for one worker.
const LINE: usize = 1024;

/// How many reads and writes each worker gives the kernel at once, for each drive.
const TRANSFERS_AT_ONCE: usize = 256;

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
    pub(crate) catalog: Arc<Catalog>,
    /// Held while storage comes or goes.
    pub(crate) changing: Mutex<()>,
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
        let target = Self {
            catalog,
            changing: Mutex::default(),
            plan,
            dealer,
            acceptors: Vec::new(),
            running,
        };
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
                    let worker = Worker::new(
                        reactor.with_transfers_at_once(TRANSFERS_AT_ONCE),
                        index,
                        catalog,
                        line,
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

    /// Listens at all of `addresses` or at none, and says where. Port 0 picks a free port.
    pub fn listen(&mut self, addresses: &[Address]) -> Result<Vec<Endpoint>, StartError> {
        let plain =
            Vec::from_iter(addresses.iter().map(|address| (address.clone(), BTreeMap::new())));
        self.listen_with_ana(&plain)
    }

    /// The same, with the states that each address starts in. Other groups are optimized.
    pub fn listen_with_ana(
        &mut self,
        addresses: &[(Address, BTreeMap<u32, AnaState>)],
    ) -> Result<Vec<Endpoint>, StartError> {
        let (mut listeners, mut ports) = (Vec::new(), Vec::new());
        for (address, states) in addresses {
            states.keys().try_for_each(|&group| check_group(group)).map_err(StartError)?;
            let failed = |error| StartError(format!("cannot listen on {address}: {error}"));
            for endpoint in address.resolve().map_err(failed)? {
                let listener = Listener::bind(endpoint).map_err(failed)?;
                let port = Port::new(listener.endpoint());
                states.iter().for_each(|(&group, &state)| port.set_state(group, state));
                listeners.push(listener);
                ports.push(Arc::new(port));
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
        self.catalog.ports.write().unwrap().extend(ports);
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
        let active = self
            .catalog
            .namespaces
            .iter()
            .filter_map(|it| Some((it.clone(), it.gate.rules().storage?)));
        let flushed = flush(active.collect())
            .map_err(|faults| StopError(format!("{faults}. Recent writes may be lost")));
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

/// Flushes drives, on a thread that a dead one may keep.
pub(crate) fn flush(drives: Vec<(Arc<Namespace>, Arc<Storage>)>) -> Result<(), String> {
    let (done, outcome) = mpsc::channel();
    let work = move || {
        // Each drive is free for another target as soon as the caller lets go of it.
        let faults = drives.into_iter().filter(|it| it.0.caches_writes()).filter_map(
            |(namespace, storage)| {
                let (Medium::Device(disk) | Medium::File(disk)) = &storage.medium else {
                    return None;
                };
                let label = &namespace.export.label;
                match rustix::fs::fdatasync(disk) {
                    Err(error) => Some(format!("cannot flush {label}: {error}")),
                    Ok(()) => namespace
                        .has_lost_writes()
                        .then(|| format!("an earlier flush of {label} failed")),
                }
            },
        );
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

/// Refuses exports that no host could use, or that would reach past their memory.
fn check(exports: &[SubsystemExport]) -> Result<(), StartError> {
    let mut names = BTreeSet::from([Nqn::discovery()]);
    for SubsystemExport { nqn, namespaces, controller_ids, .. } in exports {
        let is_valid = |id| SubsystemExport::CONTROLLER_IDS.contains(id);
        if controller_ids.is_empty()
            || !is_valid(controller_ids.start())
            || !is_valid(controller_ids.end())
        {
            return Err(StartError(format!("{nqn} needs controller IDs within 1 to 65519")));
        }
        if !names.insert(nqn.clone()) {
            return Err(StartError(format!(
                "the name {nqn} is taken. Give each subsystem its own"
            )));
        }
        let mut ids = BTreeSet::new();
        for export @ NamespaceExport { id, .. } in namespaces {
            let unique = ids.insert(id).then_some(()).ok_or("needs an ID of its own");
            unique
                .and_then(|()| check_namespace(export, export.storage.as_ref()))
                .map_err(|fault| StartError(format!("namespace {id} of {nqn} {fault}")))?;
        }
    }
    Ok(())
}

pub(crate) fn check_namespace(
    export: &NamespaceExport,
    storage: Option<&Storage>,
) -> Result<(), &'static str> {
    let NamespaceExport { id, geometry, ana_group, .. } = export;
    let room = match storage.map(|storage| &storage.medium) {
        Some(Medium::Memory(memory)) => memory.size() as u64,
        _ => i64::MAX as u64,
    };
    if !(1..=NamespaceExport::MAX_ID).contains(id) {
        Err("needs an ID from 1 to 65536")
    } else if check_group(*ana_group).is_err() {
        Err("needs an ANA group from 1 to 128")
    } else if !geometry.block_bytes.is_power_of_two()
        || !(512..=65_536).contains(&geometry.block_bytes)
    {
        Err("needs a block size that is a power of two, from 512 to 65536")
    } else if !(1..=room / u64::from(geometry.block_bytes)).contains(&geometry.blocks) {
        Err("needs at least one block, and no more than its medium holds")
    } else if let Some(Storage { reservations: Some(store), .. }) = storage
        && let Medium::Memory(memory) = &store.medium
        && memory.size() < ReservationStore::BYTES
    {
        Err("needs a larger store for its reservations")
    } else {
        Ok(())
    }
}
