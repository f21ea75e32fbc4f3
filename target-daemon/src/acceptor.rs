//! The thread that takes new connections and deals them out in turn, to the workers near their NIC.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use farblock_fabric::io::Incoming;
use farblock_fabric::{Endpoint, Listener, Reactor, numa};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::mailbox::Mailboxes;
use crate::plan::Plan;

/// How long to leave a listener alone after it has failed.
const REST: Duration = Duration::from_secs(1);

/// More than a machine has, though a wildcard listener takes all of 127.0.0.0/8.
const REMEMBERED_ADDRESSES: usize = 1024;

/// The way to every worker.
#[derive(Clone)]
pub(crate) struct Dealer {
    workers: Vec<SyncSender<Incoming<Reactor>>>,
    plan: Arc<Plan>,
    mailboxes: Arc<Mailboxes>,
    /// For each address that hosts have reached: its workers, with the one that was used last first.
    turns: HashMap<Endpoint, VecDeque<usize>>,
}

impl Dealer {
    pub(crate) fn new(
        workers: Vec<SyncSender<Incoming<Reactor>>>,
        plan: Arc<Plan>,
        mailboxes: Arc<Mailboxes>,
    ) -> Self {
        Self { workers, plan, mailboxes, turns: HashMap::new() }
    }

    /// A connection for which a worker has no room in its line is dropped.
    fn deal(&mut self, incoming: Incoming<Reactor>) {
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
        turns.rotate_left(1);
        _ = self.workers[turns[0]].try_send(incoming);
        self.mailboxes.wake(turns[0]);
    }
}

/// Dropping it closes its listeners.
pub(crate) struct Acceptor {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    pub(crate) fn start(listeners: Vec<Listener>, dealer: Dealer) -> io::Result<Self> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let posts = listeners.into_iter().map(|listener| Post {
            endpoint: listener.endpoint(),
            listener: Some(listener),
            resting: false,
        });
        let (posts, stopped) = (posts.collect(), stop.clone());
        let thread = thread::Builder::new()
            .name("acceptor".into())
            .spawn(move || run(posts, dealer, &stopped))?;
        Ok(Self { stop, thread: Some(thread) })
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
}

impl Post {
    fn accept(&mut self, dealer: &mut Dealer) {
        if self.listener.is_none() {
            self.listener = Listener::bind(self.endpoint).ok();
            self.listener.iter().for_each(|_| tracing::info!("{} is back", self.endpoint));
        }
        let Some(listener) = &self.listener else { return };
        let was_resting = std::mem::take(&mut self.resting);
        match listener.accept() {
            Ok(incoming) => incoming.into_iter().for_each(|incoming| dealer.deal(incoming)),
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

fn run(mut posts: Vec<Post>, mut dealer: Dealer, stop: &OwnedFd) {
    loop {
        let listeners = posts.iter().filter(|post| !post.resting).flat_map(|post| &post.listener);
        let mut watched = vec![PollFd::new(stop, PollFlags::IN)];
        watched.extend(listeners.map(|listener| PollFd::new(listener, PollFlags::IN)));
        let limit = Timespec::try_from(REST).ok().filter(|_| posts.iter().any(|post| post.resting));
        // An interrupted wait only means an early round.
        _ = poll(&mut watched, limit.as_ref());
        if !watched[0].revents().is_empty() {
            return;
        }
        posts.iter_mut().for_each(|post| post.accept(&mut dealer));
    }
}
