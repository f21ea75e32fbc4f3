//! The threads that serve a mount.
//!
//! Each has one worker of every subsystem. It reads a request from the kernel, runs it on its own
//! worker and sends the reply, so no request passes from one thread to another.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;

use farblock_core::frontend::{self, Activity, NewWorker, Worker, Workers};
use farblock_core::polled::Subsystem;
use farblock_core::{Error, Options};
use farblock_fabric::{Spin, Timestamp};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use slab::Slab;

use crate::device::{REQUEST_BYTES, Received};
use crate::filesystem::Filesystem;

/// How many requests a thread reads before it sends them on, and how much of their data.
const BATCH_REQUESTS: usize = 32;
const BATCH_BYTES: usize = 1 << 20;

/// The epoll tokens that are not a worker's key.
const INBOX: u64 = u64::MAX;
const DEVICE: u64 = u64::MAX - 1;

enum Message {
    Adopt(NewWorker),
    Serve(Arc<Filesystem>),
}

/// The way to each thread. A thread ends once this and its workers are gone.
pub struct Threads(Vec<(Sender<Message>, Arc<OwnedFd>)>);

impl Threads {
    /// Starts one for each of [`Options::queues`].
    pub fn start(options: &Options) -> Result<Arc<Self>, Error> {
        let start = |index| {
            let (sender, inbox) = mpsc::channel();
            let (epoll, waker) = descriptors().map_err(cannot_wait)?;
            let own = waker.clone();
            let run = move || Thread::new(index, epoll, (inbox, own)).run();
            frontend::spawn(&format!("farblock-io-{index}"), run).map(|()| (sender, waker))
        };
        Ok(Arc::new(Self((0..frontend::queues(options)).map(start).collect::<Result<_, _>>()?)))
    }

    /// Gives each thread a worker of `subsystem`.
    pub fn adopt(&self, subsystem: Subsystem, options: &Options) -> Result<Arc<Workers>, Error> {
        Workers::start_with(subsystem, options, |index, new| {
            self.send(index, Message::Adopt(new));
            Ok(())
        })
    }

    pub fn serve(&self, filesystem: &Arc<Filesystem>) {
        (0..self.0.len()).for_each(|index| self.send(index, Message::Serve(filesystem.clone())));
    }

    fn send(&self, index: usize, message: Message) {
        let (sender, waker) = &self.0[index];
        _ = sender.send(message);
        wake(waker);
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        for (sender, waker) in self.0.drain(..) {
            drop(sender);
            wake(&waker);
        }
    }
}

fn wake(waker: &OwnedFd) {
    // This fails only when the count is about to overflow 64 bits.
    _ = rustix::io::write(waker, &1u64.to_ne_bytes());
}

fn descriptors() -> io::Result<(OwnedFd, Arc<OwnedFd>)> {
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    watch(&epoll, &waker, INBOX, EventFlags::ET)?;
    Ok((epoll, waker.into()))
}

fn watch(epoll: &OwnedFd, file: impl AsFd, token: u64, flags: EventFlags) -> io::Result<()> {
    Ok(epoll::add(epoll, file, EventData::new_u64(token), EventFlags::IN | flags)?)
}

fn cannot_wait(error: io::Error) -> Error {
    Error::System(format!("cannot set up a thread's events: {error}. Check `ulimit -n`"))
}

struct Thread {
    index: usize,
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    /// With the descriptor that announces a message. `None` once no more can come.
    inbox: Option<(Receiver<Message>, Arc<OwnedFd>)>,
    filesystem: Option<Arc<Filesystem>>,
    request: Vec<u8>,
    /// Each with the time until which it sleeps, if it does.
    workers: Slab<(Worker, Option<Timestamp>)>,
    awake: Vec<usize>,
    asleep: BTreeSet<(Timestamp, usize)>,
}

impl Thread {
    fn new(index: usize, epoll: OwnedFd, inbox: (Receiver<Message>, Arc<OwnedFd>)) -> Self {
        let (events, request) = (Vec::with_capacity(64), vec![0; REQUEST_BYTES]);
        let (filesystem, workers, awake, asleep) = Default::default();
        let inbox = Some(inbox);
        Self { index, epoll, events, inbox, filesystem, request, workers, awake, asleep }
    }

    fn run(mut self) {
        let (mut spin, mut idle_since, mut has_slept) = (Spin::default(), Timestamp::now(), false);
        while self.inbox.is_some() || self.filesystem.is_some() || !self.workers.is_empty() {
            has_slept |= self.awake.is_empty();
            let has_requests = self.wait();
            let now = Timestamp::now();
            let spins = has_requests || spin.goes_on(now, idle_since);
            if self.poll_workers(now, !spins) || has_requests {
                if std::mem::take(&mut has_slept) {
                    spin.woke_after(now.since(idle_since));
                }
                idle_since = Timestamp::now();
            } else if spins {
                spin.pause(now, now.since(idle_since));
            }
        }
    }

    /// Handles the descriptors that are readable, and sleeps for one unless a worker is awake.
    /// True if the kernel had requests.
    fn wait(&mut self) -> bool {
        let limit = match (self.awake.is_empty(), self.asleep.first()) {
            (false, _) => Duration::ZERO,
            (true, first) => first.map_or(Timestamp::NEVER, |it| it.0).since(Timestamp::now()),
        };
        let limit = Timespec::try_from(limit.min(Duration::from_secs(3600))).ok();
        // An interrupted wait only makes the loop go round early.
        _ = epoll::wait(&self.epoll, spare_capacity(&mut self.events), limit.as_ref());
        let mut has_requests = false;
        while let Some(event) = self.events.pop() {
            match event.data.u64() {
                INBOX => self.read_inbox(),
                DEVICE => has_requests = self.read_requests(),
                key => self.rouse(key as usize),
            }
        }
        has_requests
    }

    fn read_inbox(&mut self) {
        while let Some((inbox, _)) = &self.inbox {
            match inbox.try_recv() {
                Ok(Message::Adopt(new)) => self.adopt(new),
                Ok(Message::Serve(filesystem)) => {
                    // A request wakes only one of the threads that sleep.
                    match watch(&self.epoll, &filesystem.device, DEVICE, EventFlags::EXCLUSIVE) {
                        Ok(()) => self.filesystem = Some(filesystem),
                        Err(error) => tracing::error!("{}", cannot_wait(error)),
                    }
                }
                Err(TryRecvError::Empty) => return,
                Err(TryRecvError::Disconnected) => self.inbox = None,
            }
        }
    }

    fn adopt(&mut self, new: NewWorker) {
        let key = self.workers.vacant_key();
        let prepare = |worker: &Worker| {
            watch(&self.epoll, worker.notifier(), key as u64, EventFlags::empty())
                .map_err(cannot_wait)
        };
        if let Some(worker) = new.build(prepare) {
            self.awake.push(self.workers.insert((worker, None)));
        }
    }

    fn read_requests(&mut self) -> bool {
        let Some(filesystem) = &self.filesystem else { return false };
        let (mut count, mut bytes) = (0, 0);
        while count < BATCH_REQUESTS && bytes < BATCH_BYTES {
            match filesystem.device.receive(&mut self.request) {
                Received::Request(header, body) => {
                    filesystem.serve(self.index, &header, body);
                    (count, bytes) = (count + 1, bytes + body.len());
                }
                Received::Nothing => break,
                Received::Ended => {
                    _ = epoll::delete(&self.epoll, &filesystem.device);
                    self.filesystem = None;
                    break;
                }
            }
        }
        count > 0
    }

    fn rouse(&mut self, key: usize) {
        if let Some(until) = self.workers.get_mut(key).and_then(|(_, until)| until.take()) {
            self.asleep.remove(&(until, key));
            self.awake.push(key);
        }
    }

    /// Polls the workers that are awake or due. True if any was busy.
    fn poll_workers(&mut self, now: Timestamp, may_sleep: bool) -> bool {
        while let Some(&(_, key)) = self.asleep.first().filter(|(until, _)| *until <= now) {
            self.rouse(key);
        }
        // With one subsystem busy, the others need not wait for the thread to be idle.
        let (mut is_busy, may_sleep) = (false, may_sleep || self.awake.len() > 1);
        self.awake.retain(|&key| match self.workers[key].0.poll(may_sleep) {
            Activity::Asleep(until) => {
                self.workers[key].1 = Some(until);
                self.asleep.insert((until, key));
                false
            }
            Activity::Ended => {
                let subsystem = self.workers.remove(key).0.into_subsystem();
                _ = frontend::spawn("farblock-detach", move || drop(subsystem));
                false
            }
            activity => {
                is_busy |= activity == Activity::Busy;
                true
            }
        });
        is_busy
    }
}
