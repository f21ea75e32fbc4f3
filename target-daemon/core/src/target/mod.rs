//! The [`Target`] that the library's user holds: starting, changing, inspecting and stopping it.
//! All of this runs on the caller's thread.

mod changes;
mod checks;
mod flush;
mod gateway;
pub(crate) mod inspect;
pub(crate) mod listeners;
mod pause;
#[cfg(test)]
mod tests;

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::{io, process, thread};

use farblock_fabric::{Reactor, Role, cores, memlock};
use uuid::Uuid;

use self::checks::check_exports;
use self::flush::{STOP_TIMEOUT, flush};
use crate::admission::HOST_SPILL_BYTES;
use crate::export::SubsystemExport;
use crate::listen::acceptor::{Acceptor, Dispatcher, Fault, NewConnection};
use crate::listen::auth_workers::WORKERS_PER_AUTH_THREAD;
use crate::listen::limits::ConnectionLimits;
use crate::mailbox::Message;
use crate::settings::{Plan, Settings};
use crate::subsystem::config::{ConfigSnapshot, SharedConfig};
use crate::worker::Worker;

const MAX_PENDING_CONNECTIONS: usize = 1024;

/// Why a target cannot start, listen, change or stop. The message says what holds now, or names the
/// remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ChangeError(String);

impl ChangeError {
    fn new(message: impl ToString) -> Self {
        Self(message.to_string())
    }
}

/// A running target. Dropping it stops it as [`Target::stop`] does.
pub struct Target {
    shared: Arc<SharedConfig>,
    /// Held while the configuration changes, or storage comes or goes.
    changing: Mutex<()>,
    plan: Arc<Plan>,
    dispatcher: Arc<Mutex<Dispatcher>>,
    acceptors: Mutex<Vec<Acceptor>>,
    /// Kept apart from `acceptors`, which a change holds while it waits for the drives.
    listener_faults: Mutex<Vec<Fault>>,
    /// Disconnects when every thread has exited and dropped its sender. `None` after a stop.
    running: Option<Mutex<Receiver<()>>>,
}

impl Target {
    /// Starts the workers. No host can connect before [`Target::listen`].
    pub fn start(
        exports: Vec<SubsystemExport>,
        mut settings: Settings,
    ) -> Result<Self, ChangeError> {
        check_exports(&exports, &ConfigSnapshot::default()).map_err(ChangeError)?;
        let plan =
            Arc::new(Plan::new(&settings, memlock::limit_per_device()).map_err(ChangeError)?);
        if settings.identity == [0; 16] {
            settings.identity = Uuid::new_v4().into_bytes();
        }
        let instance = Uuid::new_v4().into_bytes();
        let shared = SharedConfig::new(exports, &settings, instance, plan.cores.len());
        let shared = Arc::new(shared.map_err(ChangeError::new)?);
        let (workers, receivers): (_, Vec<_>) =
            plan.cores.iter().map(|_| mpsc::sync_channel(MAX_PENDING_CONNECTIONS)).unzip();
        let limits = ConnectionLimits::new(settings.max_connections, settings.max_host_connections);
        let dispatcher = Dispatcher::new(workers, limits, plan.clone(), shared.clone());
        let (alive, running) = mpsc::channel();
        let target = Self {
            shared,
            changing: Mutex::default(),
            plan,
            dispatcher: Arc::new(dispatcher.into()),
            acceptors: Mutex::default(),
            listener_faults: Mutex::default(),
            running: Some(Mutex::new(running)),
        };
        target.spawn_threads(receivers, alive).map_err(ChangeError::new)?;
        Ok(target)
    }

    fn spawn_threads(
        &self,
        receivers: Vec<Receiver<NewConnection<Reactor>>>,
        alive: Sender<()>,
    ) -> io::Result<()> {
        for (index, incoming) in receivers.into_iter().enumerate() {
            self.spawn(index, incoming, alive.clone())?;
        }
        for _ in 0..self.plan.cores.len().div_ceil(WORKERS_PER_AUTH_THREAD) {
            let (shared, alive) = (self.shared.clone(), alive.clone());
            thread::Builder::new().name("verifier".into()).spawn(move || {
                shared.auth_workers.run(&shared.mailboxes);
                drop((shared, alive));
            })?;
        }
        Ok(())
    }

    fn spawn(
        &self,
        index: usize,
        incoming: Receiver<NewConnection<Reactor>>,
        alive: Sender<()>,
    ) -> io::Result<()> {
        let (shared, core) = (self.shared.clone(), self.plan.cores[index]);
        let (full, pinned) = (self.plan.pool(false), self.plan.pool(true));
        let (report, started) = mpsc::channel();
        thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
            match cores::pin([core]).and_then(|()| Reactor::new(Role::Target, full, pinned)) {
                Ok(reactor) => {
                    let worker = Worker::new(reactor, index, shared, incoming, HOST_SPILL_BYTES);
                    _ = report.send(Ok(()));
                    // A worker that panics may have lost an invariant, and its open queues would
                    // hold the gate shut for ever.
                    panic::catch_unwind(AssertUnwindSafe(|| worker.run()))
                        .unwrap_or_else(|_| process::abort());
                }
                Err(error) => _ = report.send(Err(error)),
            }
            drop(alive);
        })?;
        started.recv().map_err(io::Error::other)?
    }

    /// Stops listening, finishes the commands that have begun, closes every connection, and
    /// flushes every drive.
    pub fn stop(mut self) -> Result<(), ChangeError> {
        self.shut_down()
    }

    fn shut_down(&mut self) -> Result<(), ChangeError> {
        let Some(running) = self.running.take() else { return Ok(()) };
        self.acceptors.lock().unwrap().clear();
        self.shared.auth_workers.stop();
        self.shared.mailboxes.send_all(|| Message::Stop);
        let ended = running.into_inner().unwrap().recv_timeout(STOP_TIMEOUT);
        let config = self.shared.snapshot();
        let active =
            config.namespaces().filter_map(|it| Some((it.clone(), it.state.access().storage?)));
        let has_ended = !matches!(ended, Err(RecvTimeoutError::Timeout));
        let flushed = flush(active.collect(), has_ended)
            .map_err(|faults| ChangeError(format!("{faults}. Recent writes may be lost")));
        self.shared.history_file.iter().for_each(|file| file.save());
        if !has_ended {
            let message =
                "a drive has not finished its operations. Check the kernel's log, or `ceph status`";
            return Err(ChangeError::new(message));
        }
        flushed
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.shut_down().unwrap_or_else(|error| tracing::error!("{error}"));
    }
}
