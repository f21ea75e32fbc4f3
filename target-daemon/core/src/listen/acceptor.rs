//! The threads that accept connections and assign them, round-robin, to the workers near their NIC.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::io;
use std::io::ErrorKind::{ConnectionAborted, Interrupted, NetworkDown};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::mpsc::{SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use farblock_fabric::io::{Accepted, Incoming};
use farblock_fabric::{Endpoint, Listener, NetworkOptions, Reactor, address_fault, numa};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::budget::Budget;
use super::handshakes::Handshakes;
use super::limits::{ConnectionLimits, ConnectionPermit, Descriptors, LimitReached};
use crate::settings::Plan;
use crate::stats::Incident;
use crate::subsystem::config::SharedConfig;

/// How long to leave a listener alone after it has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The most local addresses whose workers are remembered. A machine has fewer, but a wildcard
/// listener can be reached at all of 127.0.0.0/8.
const MAX_ADDRESSES: usize = 1024;

/// An accepted connection that is within the limits, on its way to a worker.
pub type NewConnection<I> = (Incoming<I>, ConnectionPermit);

/// Chooses the worker for each new connection. All acceptors share it.
pub(crate) struct Dispatcher {
    workers: Vec<SyncSender<NewConnection<Reactor>>>,
    limits: Arc<ConnectionLimits>,
    plan: Arc<Plan>,
    shared: Arc<SharedConfig>,
    /// The workers of each local address. The one that was used last is at the front.
    rotation: HashMap<Endpoint, VecDeque<usize>>,
}

impl Dispatcher {
    pub(crate) fn new(
        workers: Vec<SyncSender<NewConnection<Reactor>>>,
        limits: Arc<ConnectionLimits>,
        plan: Arc<Plan>,
        shared: Arc<SharedConfig>,
    ) -> Self {
        Self { workers, limits, plan, shared, rotation: HashMap::new() }
    }

    /// Refuses a connection that is past the limits.
    fn admit(&self, incoming: Incoming<Reactor>) -> Option<NewConnection<Reactor>> {
        let own = match &incoming.origin {
            Accepted::Tcp(stream) => Some(stream.as_raw_fd() as usize),
            Accepted::Rdma(..) => None,
        };
        let descriptors = Descriptors { limit: max_descriptors(), own };
        match self.limits.admit(incoming.peer.socket.ip(), descriptors) {
            Ok(permit) => return Some((incoming, permit)),
            Err(full) => self.refuse(incoming, &full),
        }
        None
    }

    fn assign(&mut self, (incoming, permit): NewConnection<Reactor>) {
        if self.rotation.len() == MAX_ADDRESSES {
            self.rotation.clear();
        }
        let (local, known) = (incoming.local, self.rotation.len());
        let rotation = self.rotation.entry(local).or_insert_with(|| {
            let mut workers =
                self.plan.workers_for(local.transport, numa::cores_near(local.socket.ip()));
            if workers.len() < self.workers.len() {
                let cores = Vec::from_iter(workers.iter().map(|&worker| self.plan.cores[worker]));
                tracing::info!("hosts at {local} are served on the cores {cores:?}");
            }
            // Each address starts at a different worker.
            workers.rotate_left(known % workers.len());
            workers
        });
        let mut connection = (incoming, permit);
        for _ in 0..rotation.len() {
            rotation.rotate_left(1);
            match self.workers[rotation[0]].try_send(connection) {
                Ok(()) => return self.shared.mailboxes.wake(rotation[0]),
                Err(TrySendError::Full(back) | TrySendError::Disconnected(back)) => {
                    connection = back
                }
            }
        }
        self.refuse(
            connection.0,
            &"new connections are coming faster than the workers can take them",
        );
    }

    fn refuse(&self, incoming: Incoming<Reactor>, reason: &dyn Display) {
        let peer = incoming.peer;
        self.shared.incidents.count(Incident::Refusal);
        tracing::warn!(%peer, %reason, "refused a connection from {peer}: {reason}");
        incoming.refuse();
    }
}

/// The limit on open files. It is read each time, so that `prlimit` can raise it.
fn max_descriptors() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Tells any thread why no host can connect at a listener.
#[derive(Clone)]
pub(crate) struct Fault {
    pub endpoint: Endpoint,
    /// Why it is not bound, if it is not.
    unbound: Arc<Mutex<Option<String>>>,
}

impl Fault {
    /// A TCP socket stays bound when its address or its link goes, so this looks at those too.
    pub(crate) fn get(&self) -> Option<String> {
        let unbound = self.unbound.lock().unwrap().clone();
        unbound.or_else(|| address_fault(self.endpoint.socket.ip()))
    }
}

/// The thread of one listener. Dropping this stops the thread and closes the listener.
pub(crate) struct Acceptor {
    pub endpoint: Endpoint,
    pub options: NetworkOptions,
    pub fault: Fault,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    /// If `listener` could not be bound, the thread goes on trying.
    pub(crate) fn start(
        (endpoint, options): (Endpoint, NetworkOptions),
        listener: io::Result<Listener>,
        dispatcher: Arc<Mutex<Dispatcher>>,
    ) -> io::Result<Self> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let unbound = listener.as_ref().err().map(ToString::to_string);
        let (fault, stopped) =
            (Fault { endpoint, unbound: Arc::new(unbound.into()) }, stop.clone());
        let state = ListenerState {
            endpoint,
            options,
            fault: fault.clone(),
            is_backing_off: listener.is_err(),
            spare: spare(),
            listener: listener.ok(),
            handshakes: Handshakes::new()?,
            shared: dispatcher.lock().unwrap().shared.clone(),
        };
        let work = move || run(state, &dispatcher, &stopped);
        let thread = thread::Builder::new().name("acceptor".into()).spawn(work)?;
        Ok(Self { endpoint, options, fault, stop, thread: Some(thread) })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

struct ListenerState {
    endpoint: Endpoint,
    options: NetworkOptions,
    /// `None` while the device or the address is missing.
    listener: Option<Listener>,
    fault: Fault,
    is_backing_off: bool,
    /// A descriptor to close when the process has run out, so that a connection can be accepted and
    /// refused.
    spare: Option<OwnedFd>,
    handshakes: Handshakes,
    shared: Arc<SharedConfig>,
}

fn spare() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

impl ListenerState {
    fn set_listener(&mut self, listener: io::Result<Listener>) {
        let (endpoint, fault) = (self.endpoint, listener.as_ref().err().map(ToString::to_string));
        match (std::mem::replace(&mut *self.fault.unbound.lock().unwrap(), fault.clone()), fault) {
            (None, Some(fault)) => tracing::warn!("the listener {endpoint} is offline: {fault}"),
            (Some(_), None) => tracing::info!("the listener {endpoint} is online"),
            _ => {}
        }
        (self.is_backing_off, self.listener) = (listener.is_err(), listener.ok());
    }

    fn accept(&mut self, dispatcher: &Mutex<Dispatcher>) {
        if self.listener.is_none() {
            self.set_listener(Listener::bind(self.endpoint, self.options));
        }
        let Some(listener) = &self.listener else { return };
        let was_backing_off = std::mem::take(&mut self.is_backing_off);
        let mut accepted = listener.accept();
        let errno = accepted.as_ref().err().and_then(Errno::from_io_error);
        if errno == Some(Errno::MFILE) && self.spare.take().is_some() {
            let full = LimitReached::Descriptors(max_descriptors());
            accepted = listener.accept().map(|incoming| {
                incoming.into_iter().for_each(|it| dispatcher.lock().unwrap().refuse(it, &full));
                None
            });
        }
        self.spare = self.spare.take().or_else(spare);
        match accepted {
            Ok(Some(incoming)) => {
                let mut dispatcher = dispatcher.lock().unwrap();
                let admitted = dispatcher.admit(incoming);
                if let Some(plain) = admitted.and_then(|it| self.handshakes.start(it, &self.shared))
                {
                    dispatcher.assign(plain);
                }
            }
            Ok(None) => {}
            Err(error) if matches!(error.kind(), ConnectionAborted | Interrupted) => {}
            Err(error) if error.kind() == NetworkDown => self.set_listener(Err(error)),
            Err(error) => {
                if !was_backing_off {
                    tracing::warn!("cannot accept hosts at {} for now: {error}", self.endpoint);
                }
                self.is_backing_off = true;
            }
        }
    }
}

fn run(mut state: ListenerState, dispatcher: &Mutex<Dispatcher>, stop: &OwnedFd) {
    let (mut budget, mut pause) = (Budget::new(), Duration::ZERO);
    loop {
        let listener = state.listener.as_ref().filter(|_| !state.is_backing_off);
        let mut watched = vec![PollFd::new(stop, PollFlags::IN)];
        // An interrupted wait only makes the loop go round early.
        if !pause.is_zero() {
            _ = poll(&mut watched, Timespec::try_from(pause).ok().as_ref());
        }
        watched.push(PollFd::new(&state.handshakes, PollFlags::IN));
        watched.extend(listener.map(|listener| PollFd::new(listener, PollFlags::IN)));
        let retry = state.is_backing_off.then_some(RETRY_INTERVAL);
        let limit = retry.into_iter().chain(state.handshakes.timeout()).min();
        _ = poll(&mut watched, limit.and_then(|it| Timespec::try_from(it).ok()).as_ref());
        if !watched[0].revents().is_empty() {
            return;
        }
        state.accept(dispatcher);
        pause = budget.charge(|| {
            for connection in state.handshakes.advance(&state.shared) {
                dispatcher.lock().unwrap().assign(connection);
            }
        });
    }
}
