//! The threads that take new connections and deal them out in turn, to the workers near their NIC.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex};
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
        let (post, stopped) =
            (Post { endpoint, resting: listener.is_none(), listener }, stop.clone());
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
}

impl Post {
    fn accept(&mut self, dealer: &Mutex<Dealer>) {
        if self.listener.is_none() {
            self.listener = Listener::bind(self.endpoint).ok();
            self.listener.iter().for_each(|_| tracing::info!("{} is back", self.endpoint));
        }
        let Some(listener) = &self.listener else { return };
        let was_resting = std::mem::take(&mut self.resting);
        match listener.accept() {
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
