//! A thread that polls many members, each with a reactor of its own.
//!
//! A member that has nothing to do sleeps until its descriptor is readable or its time has come,
//! and costs the others nothing meanwhile.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;

use farblock_fabric::Timestamp;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use slab::Slab;

use crate::types::thread::spawn;
use crate::types::{Error, Result};

/// The epoll tokens that are not a member's key.
const INBOX: u64 = u64::MAX;
const DEVICE: u64 = u64::MAX - 1;

/// What has come of polling a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Its work has moved on.
    Busy,
    /// Nothing has happened, and it must be polled again.
    Idle,
    /// It needs no poll until this time, or until its notifier is readable.
    Asleep(Timestamp),
    /// Its work is over, and no more will come.
    Ended,
}

/// The way to send messages to such a thread.
pub struct SharedThread<M> {
    /// `None` only during the drop.
    sender: Option<Sender<M>>,
    waker: Arc<OwnedFd>,
}

impl<M: Send + 'static> SharedThread<M> {
    /// Starts a thread that gives `run` an empty set.
    pub fn start<T>(name: &str, run: impl FnOnce(PollSet<T, M>) + Send + 'static) -> Result<Self> {
        let ((sender, receiver), (epoll, waker)) =
            (mpsc::channel(), descriptors().map_err(cannot_wait)?);
        let inbox = Some((receiver, waker.clone()));
        spawn(name, move || {
            let (has_messages, members, awake, asleep) = Default::default();
            let events = Vec::with_capacity(64);
            run(PollSet { epoll, events, inbox, has_messages, members, awake, asleep });
        })?;
        Ok(Self { sender: Some(sender), waker })
    }
}

impl<M> SharedThread<M> {
    /// Sends a message, or drops it if the thread has ended.
    pub fn send(&self, message: M) {
        _ = self.sender.as_ref().map(|sender| sender.send(message));
        self.wake();
    }

    fn wake(&self) {
        // This fails only when the count is about to overflow 64 bits.
        _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }
}

impl<M> Drop for SharedThread<M> {
    fn drop(&mut self) {
        self.sender = None;
        self.wake();
    }
}

/// One thread's members, and its messages.
pub struct PollSet<T, M> {
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    /// With the descriptor that announces a message. `None` once no more can come.
    inbox: Option<(Receiver<M>, Arc<OwnedFd>)>,
    has_messages: bool,
    /// Each with the time until which it sleeps, if it does.
    members: Slab<(T, Option<Timestamp>)>,
    awake: Vec<usize>,
    asleep: BTreeSet<(Timestamp, usize)>,
}

impl<T, M> PollSet<T, M> {
    /// Whether it has no member, and no message can come.
    pub fn is_finished(&self) -> bool {
        self.inbox.is_none() && self.members.is_empty()
    }

    /// Whether the next [`Self::wait`] may sleep.
    pub fn is_asleep(&self) -> bool {
        self.awake.is_empty() && !self.has_messages
    }

    /// Watches the notifier of the member that will be [inserted](Self::insert) next.
    pub fn watch_next(&self, notifier: impl AsFd) -> Result<()> {
        let key = self.members.vacant_key() as u64;
        watch(&self.epoll, notifier, key, EventFlags::empty()).map_err(cannot_wait)
    }

    /// Adds a member, which is awake.
    pub fn insert(&mut self, member: T) {
        self.awake.push(self.members.insert((member, None)));
    }

    /// Watches a device that several threads read. A request there wakes only one that sleeps.
    pub fn watch_device(&self, device: impl AsFd) -> Result<()> {
        watch(&self.epoll, device, DEVICE, EventFlags::EXCLUSIVE).map_err(cannot_wait)
    }

    /// Stops watching the device.
    pub fn unwatch_device(&self, device: impl AsFd) {
        _ = epoll::delete(&self.epoll, device);
    }

    /// Wakes the members whose notifiers are readable, and sleeps for one unless there is work
    /// to do. True if the device is readable.
    pub fn wait(&mut self) -> bool {
        let limit = match (self.is_asleep(), self.asleep.first()) {
            (false, _) => Duration::ZERO,
            (true, first) => first.map_or(Timestamp::NEVER, |it| it.0).since(Timestamp::now()),
        };
        let limit = Timespec::try_from(limit.min(Duration::from_secs(3600))).ok();
        // An interrupted wait only makes the caller's loop go round early.
        _ = epoll::wait(&self.epoll, spare_capacity(&mut self.events), limit.as_ref());
        let mut is_readable = false;
        while let Some(event) = self.events.pop() {
            match event.data.u64() {
                INBOX => self.has_messages = true,
                DEVICE => is_readable = true,
                key => self.wake(key as usize),
            }
        }
        is_readable
    }

    /// The next message. Take one after each wait, so that a flood of them starves no member.
    pub fn message(&mut self) -> Option<M> {
        let received = self.inbox.as_ref().filter(|_| self.has_messages)?.0.try_recv();
        self.has_messages = received.is_ok();
        self.inbox.take_if(|_| matches!(received, Err(TryRecvError::Disconnected)));
        received.ok()
    }

    fn wake(&mut self, key: usize) {
        if let Some(until) = self.members.get_mut(key).and_then(|(_, until)| until.take()) {
            self.asleep.remove(&(until, key));
            self.awake.push(key);
        }
    }

    /// Polls once each member that is awake or due, and tells it whether it is the only such one.
    /// True if any was busy.
    pub fn poll(&mut self, now: Timestamp, mut poll: impl FnMut(&mut T, bool) -> Activity) -> bool {
        while let Some(&(_, key)) = self.asleep.first().filter(|(until, _)| *until <= now) {
            self.wake(key);
        }
        let (mut is_busy, is_alone) = (false, self.awake.len() == 1);
        self.awake.retain(|&key| match poll(&mut self.members[key].0, is_alone) {
            Activity::Asleep(until) => {
                self.members[key].1 = Some(until);
                self.asleep.insert((until, key));
                false
            }
            Activity::Ended => {
                self.members.remove(key);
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
