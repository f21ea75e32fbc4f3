//! The threads that take new connections and deal them out in turn, to the workers near their NIC.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::mpsc::{SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use farblock_fabric::io::{Accepted, Errno, Incoming};
use farblock_fabric::{Endpoint, Listener, Reactor, numa};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::process::{Resource, getrlimit};

use crate::census::{Census, Descriptors, Full, Seat};
use crate::mailbox::Mailboxes;
use crate::plan::Plan;

/// How long to leave a listener alone after it has failed.
const REST: Duration = Duration::from_secs(1);

/// More than a machine has, though a wildcard listener takes all of 127.0.0.0/8.
const REMEMBERED_ADDRESSES: usize = 1024;

/// A connection that has been given a place.
pub(crate) type Newcomer<I> = (Incoming<I>, Seat);

/// The way to every worker.
pub(crate) struct Dealer {
    workers: Vec<SyncSender<Newcomer<Reactor>>>,
    census: Arc<Census>,
    plan: Arc<Plan>,
    mailboxes: Arc<Mailboxes>,
    /// For each address that hosts have reached: its workers, with the one that was used last first.
    turns: HashMap<Endpoint, VecDeque<usize>>,
}

impl Dealer {
    pub(crate) fn new(
        workers: Vec<SyncSender<Newcomer<Reactor>>>,
        census: Arc<Census>,
        plan: Arc<Plan>,
        mailboxes: Arc<Mailboxes>,
    ) -> Self {
        Self { workers, census, plan, mailboxes, turns: HashMap::new() }
    }

    fn deal(&mut self, incoming: Incoming<Reactor>) {
        let own = match &incoming.origin {
            Accepted::Tcp(stream) => Some(stream.as_raw_fd() as usize),
            Accepted::Rdma(..) => None,
        };
        let descriptors = Descriptors { limit: most_descriptors(), own };
        let seat = match self.census.admit(incoming.peer.socket.ip(), descriptors) {
            Ok(seat) => seat,
            Err(full) => return refuse(incoming, &full),
        };
        if self.turns.len() == REMEMBERED_ADDRESSES {
            self.turns.clear();
        }
        let (local, known) = (incoming.local, self.turns.len());
        let turns = self.turns.entry(local).or_insert_with(|| {
            let mut workers =
                self.plan.workers_for(local.transport, numa::cores_near(local.socket.ip()));
            if workers.len() < self.workers.len() {
                let cores = Vec::from_iter(workers.iter().map(|&worker| self.plan.cores[worker]));
                tracing::info!("hosts at {local} are served on the cores {cores:?}");
            }
            // Addresses start at different workers.
            workers.rotate_left(known % workers.len());
            workers
        });
        let mut newcomer = (incoming, seat);
        for _ in 0..turns.len() {
            turns.rotate_left(1);
            match self.workers[turns[0]].try_send(newcomer) {
                Ok(()) => return self.mailboxes.wake(turns[0]),
                Err(TrySendError::Full(back) | TrySendError::Disconnected(back)) => newcomer = back,
            }
        }
        refuse(newcomer.0, &"new connections are coming faster than the workers can take them");
    }
}

/// Read afresh, so that `prlimit` can raise it.
fn most_descriptors() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

fn refuse(incoming: Incoming<Reactor>, reason: &dyn Display) {
    let peer = incoming.peer;
    tracing::warn!(%peer, %reason, "refused a connection from {peer}: {reason}");
    incoming.refuse();
}

/// Dropping it closes its listener.
pub(crate) struct Acceptor {
    pub endpoint: Endpoint,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    pub(crate) fn start(
        endpoint: Endpoint,
        listener: Option<Listener>,
        dealer: Arc<Mutex<Dealer>>,
    ) -> io::Result<Self> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let post = Post { endpoint, resting: listener.is_none(), listener, spare: spare() };
        let stopped = stop.clone();
        let thread = thread::Builder::new()
            .name("acceptor".into())
            .spawn(move || run(post, &dealer, &stopped))?;
        Ok(Self { endpoint, stop, thread: Some(thread) })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

/// An address to listen at.
struct Post {
    endpoint: Endpoint,
    /// `None` while its device or address is away.
    listener: Option<Listener>,
    resting: bool,
    /// Makes way for a connection when there is no other descriptor, so that it can be refused.
    spare: Option<OwnedFd>,
}

fn spare() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

impl Post {
    fn accept(&mut self, dealer: &Mutex<Dealer>) {
        if self.listener.is_none() {
            self.listener = Listener::bind(self.endpoint).ok();
            self.listener.iter().for_each(|_| tracing::info!("{} is back", self.endpoint));
        }
        let Some(listener) = &self.listener else { return };
        let was_resting = std::mem::take(&mut self.resting);
        let mut accepted = listener.accept();
        let errno = accepted.as_ref().err().and_then(Errno::from_io_error);
        if errno == Some(Errno::MFILE) && self.spare.take().is_some() {
            let full = Full::Descriptors(most_descriptors());
            accepted = listener.accept().map(|incoming| {
                incoming.into_iter().for_each(|it| refuse(it, &full));
                None
            });
        }
        self.spare = self.spare.take().or_else(spare);
        match accepted {
            Ok(incoming) => incoming.into_iter().for_each(|it| dealer.lock().unwrap().deal(it)),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted
                ) => {}
            Err(error) => {
                if !was_resting {
                    tracing::warn!("cannot accept hosts at {} for now: {error}", self.endpoint);
                }
                self.resting = true;
                self.listener.take_if(|_| error.kind() == io::ErrorKind::NetworkDown);
            }
        }
    }
}

fn run(mut post: Post, dealer: &Mutex<Dealer>, stop: &OwnedFd) {
    loop {
        let listener = post.listener.as_ref().filter(|_| !post.resting);
        let mut watched = vec![PollFd::new(stop, PollFlags::IN)];
        watched.extend(listener.map(|listener| PollFd::new(listener, PollFlags::IN)));
        let limit = Timespec::try_from(REST).ok().filter(|_| post.resting);
        // An interrupted wait only means an early round.
        _ = poll(&mut watched, limit.as_ref());
        if !watched[0].revents().is_empty() {
            return;
        }
        post.accept(dealer);
    }
}
