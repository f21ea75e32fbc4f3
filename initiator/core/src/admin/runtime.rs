//! One subsystem's executor, and the connections that it polls.
//!
//! There are few tasks, so every one is polled after every poll of the reactor, and none needs a
//! waker. A future that waits for a time asks for a wake-up each time it is polled.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use farblock_fabric::host::{Connection, HostEvent};
use farblock_fabric::io::{Event, Io};
use farblock_fabric::{Buf, ReadBuffer, Timestamp};
use farblock_nvme::Completion;
use futures_lite::FutureExt;
use slab::Slab;

use super::error::{ControllerError, Result};
use crate::types::thread::read_buffer;

type Task = Pin<Box<dyn Future<Output = ()>>>;

pub(crate) struct AdminRuntime<I> {
    pub(super) connections: RefCell<Connections<I>>,
    spawned: RefCell<Vec<Task>>,
    wake_at: Cell<Timestamp>,
    /// The last try for a buffer has failed.
    pub(super) is_out_of_memory: Cell<bool>,
}

impl<I: Io> AdminRuntime<I> {
    pub fn new(io: I) -> Rc<Self> {
        let connections = Connections {
            io,
            queues: Slab::new(),
            read_buffer: read_buffer(),
            events: VecDeque::new(),
        };
        Rc::new(Self {
            connections: connections.into(),
            spawned: RefCell::default(),
            wake_at: Cell::new(Timestamp::NEVER),
            is_out_of_memory: Cell::new(false),
        })
    }

    pub fn now(&self) -> Timestamp {
        self.connections.borrow().io.now()
    }

    pub fn waker(&self) -> Waker {
        self.connections.borrow().io.waker()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawned.borrow_mut().push(Box::pin(task));
        self.poll_again();
    }

    /// Call this after changing anything that another task may be waiting for.
    pub fn poll_again(&self) {
        self.wake_at.set(Timestamp::default());
    }

    pub async fn sleep_until(&self, time: Timestamp) {
        until(|| {
            let is_due = self.now() >= time;
            self.wake_at.set(self.wake_at.get().min(time));
            is_due.then_some(())
        })
        .await;
    }

    pub async fn sleep(&self, span: Duration) {
        self.sleep_until(self.now() + span).await;
    }

    /// Runs `work`, and fails if it takes longer than `limit`.
    pub async fn timeout<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let start = self.now();
        let too_late = async {
            self.sleep_until(start + limit).await;
            match self.is_out_of_memory.get() {
                true => Err(ControllerError::NoMemory),
                false => Err(ControllerError::Timeout(start)),
            }
        };
        work.or(too_late).await
    }
}

/// Waits until `check` gives something. It is called after every poll of the reactor.
pub(crate) async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| check().map_or(Poll::Pending, Poll::Ready)).await
}

/// Runs one future and the spawned tasks, until that future ends. Dropping it drops them all.
pub struct Executor<'a, I: Io, T> {
    runtime: Rc<AdminRuntime<I>>,
    main: Option<Pin<Box<dyn Future<Output = T> + 'a>>>,
    tasks: Vec<Task>,
}

impl<'a, I: Io, T> Executor<'a, I, T> {
    pub(crate) fn new(runtime: Rc<AdminRuntime<I>>, main: impl Future<Output = T> + 'a) -> Self {
        Self { runtime, main: Some(Box::pin(main)), tasks: Vec::new() }
    }

    /// Polls every task once, and then the connections. The last call gives the outcome.
    pub fn poll(&mut self) -> Option<T> {
        let context = &mut Context::from_waker(Waker::noop());
        if let Poll::Ready(outcome) = self.main.as_mut()?.as_mut().poll(context) {
            self.main = None;
            return Some(outcome);
        }
        self.tasks.append(&mut self.runtime.spawned.borrow_mut());
        self.tasks.retain_mut(|task| task.as_mut().poll(context).is_pending());
        self.runtime.connections.borrow_mut().poll(self.runtime.wake_at.replace(Timestamp::NEVER));
        None
    }

    /// Takes what has come on the connections, and polls no task.
    pub(crate) fn receive(&mut self) {
        self.runtime.connections.borrow_mut().poll(Timestamp::default());
    }

    pub(crate) fn with_io<R>(&self, work: impl FnOnce(&mut I) -> R) -> R {
        work(&mut self.runtime.connections.borrow_mut().io)
    }

    pub(crate) fn run(mut self) -> T {
        loop {
            if let Some(outcome) = self.poll() {
                return outcome;
            }
        }
    }
}

impl<I: Io, T> Drop for Executor<'_, I, T> {
    fn drop(&mut self) {
        drop((self.main.take(), mem::take(&mut self.tasks), self.runtime.spawned.take()));
        // A second panic would end the process.
        if !std::thread::panicking() {
            self.runtime.connections.borrow_mut().poll(Timestamp::default());
        }
    }
}

pub(super) struct Connections<I> {
    pub io: I,
    /// A queue's slot here is its connection's ID too.
    pub queues: Slab<QueueState>,
    read_buffer: Rc<RefCell<ReadBuffer>>,
    pub events: VecDeque<HostEvent>,
}

impl<I: Io> Connections<I> {
    fn poll(&mut self, deadline: Timestamp) {
        let is_busy = self.poll_queues();
        self.io.poll(if is_busy { Timestamp::default() } else { deadline });
        while let Some(event) = self.io.event() {
            if let Event::Connection(id, event) = event
                && let Some(queue) = self.queues.get_mut(id as usize)
            {
                queue.connection.handle(&mut self.io, event, &mut self.events);
                queue.take_events(&mut self.events);
            }
        }
        self.poll_queues();
        self.queues.retain(|_, queue| !(queue.is_closed && queue.is_dropped));
    }

    /// True if any queue has made progress, or would at once.
    fn poll_queues(&mut self) -> bool {
        let mut is_busy = false;
        for (_, queue) in &mut self.queues {
            is_busy |= queue.connection.poll(
                &mut self.io,
                &mut self.read_buffer.borrow_mut(),
                &mut self.events,
            );
            is_busy |= !self.events.is_empty();
            queue.take_events(&mut self.events);
        }
        is_busy
    }
}

/// An admin queue's connection, and what has come on it that no task has taken yet.
pub(super) struct QueueState {
    pub connection: Connection,
    pub error: Option<ControllerError>,
    /// By token.
    pub completions: BTreeMap<u64, (Completion, Option<Buf>)>,
    /// The connection has given its last event.
    is_closed: bool,
    /// No task has a handle to the queue any more.
    pub is_dropped: bool,
}

impl QueueState {
    pub fn new(connection: Connection) -> Self {
        let completions = BTreeMap::new();
        Self { connection, error: None, completions, is_closed: false, is_dropped: false }
    }

    pub fn take_events(&mut self, events: &mut VecDeque<HostEvent>) {
        for event in events.drain(..) {
            match event {
                HostEvent::Completed(token, cqe, buffer) => {
                    self.completions.insert(token, (cqe, buffer));
                }
                HostEvent::Failed(error) => _ = self.error.get_or_insert(error.into()),
                HostEvent::Closed => self.is_closed = true,
                HostEvent::Ready | HostEvent::Abandoned(..) => {}
            }
        }
    }
}
