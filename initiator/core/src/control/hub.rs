//! The control thread's executor, and admin queues as futures on it.
//!
//! There are few tasks, so every one is polled after every turn, and none needs a waker. A future
//! that waits for a time says so each time it is polled.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use farblock_fabric::host::{Connection, HostEvent, QueueSpec};
use farblock_fabric::io::{ConnId, Event, Io};
use farblock_fabric::{Buf, ConnectionError, Endpoint, Purpose, ReadBuffer, Timestamp, memlock};
use farblock_nvme::{Command, Completion, Direction};
use futures_lite::FutureExt;
use slab::Slab;

use crate::auth::Refusal;

/// Up to this size, data uses the small part of the pool.
pub(super) const SMALL_BYTES: usize = 16 << 10;

/// Why an admin queue is of no more use.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("{0}")]
    Connection(Rc<ConnectionError>),
    /// Nothing has come since this moment.
    #[error("the target does not answer. Check that it is running, and the network to it")]
    Silence(Timestamp),
    #[error("cannot authenticate: {0}")]
    Refused(#[from] Refusal),
    /// A command could not be sent, for want of a buffer.
    #[error("{}", memlock::advice())]
    NoMemory,
}

impl From<ConnectionError> for Fault {
    fn from(error: ConnectionError) -> Self {
        Self::Connection(error.into())
    }
}

struct Line {
    link: Connection,
    fault: Option<Fault>,
    answers: BTreeMap<u64, (Completion, Option<Buf>)>,
    /// Its link has said its last word.
    closed: bool,
    /// Its [`AdminQueue`] is gone.
    dropped: bool,
}

struct Machine<I> {
    io: I,
    lines: Slab<Line>,
    scratch: ReadBuffer,
    reports: VecDeque<HostEvent>,
}

type Task = Pin<Box<dyn Future<Output = ()>>>;

pub(super) struct Hub<I> {
    machine: RefCell<Machine<I>>,
    spawned: RefCell<Vec<Task>>,
    wake_at: Cell<Timestamp>,
    commands_sent: Cell<u64>,
    /// The last try for a buffer has failed.
    starved: Cell<bool>,
}

impl<I: Io> Hub<I> {
    pub(super) fn new(io: I) -> Rc<Self> {
        let machine = Machine {
            io,
            lines: Slab::new(),
            scratch: ReadBuffer::default(),
            reports: VecDeque::new(),
        };
        Rc::new(Self {
            machine: machine.into(),
            spawned: RefCell::default(),
            wake_at: Cell::new(Timestamp::NEVER),
            commands_sent: Cell::new(0),
            starved: Cell::new(false),
        })
    }

    pub(super) fn now(&self) -> Timestamp {
        self.machine.borrow().io.now()
    }

    pub(super) fn waker(&self) -> Waker {
        self.machine.borrow().io.waker()
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawned.borrow_mut().push(Box::pin(task));
        self.poll_again();
    }

    /// Something has changed that another task may be waiting for.
    pub(super) fn poll_again(&self) {
        self.wake_at.set(Timestamp::default());
    }

    pub(super) async fn sleep_until(&self, moment: Timestamp) {
        until(|| {
            let due = self.now() >= moment;
            self.wake_at.set(self.wake_at.get().min(moment));
            due.then_some(())
        })
        .await;
    }

    pub(super) async fn sleep(&self, span: Duration) {
        self.sleep_until(self.now() + span).await;
    }

    /// `work`, unless it takes longer than `limit`.
    pub(super) async fn within<T, E: From<Fault>>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let start = self.now();
        work.or(async {
            self.sleep_until(start + limit).await;
            Err(if self.starved.get() { Fault::NoMemory } else { Fault::Silence(start) }.into())
        })
        .await
    }
}

/// Runs one future and the spawned tasks, until that future ends. Dropping it drops them all.
pub struct Executor<'a, I: Io, T> {
    hub: Rc<Hub<I>>,
    main: Option<Pin<Box<dyn Future<Output = T> + 'a>>>,
    tasks: Vec<Task>,
}

impl<'a, I: Io, T> Executor<'a, I, T> {
    pub(super) fn new(hub: Rc<Hub<I>>, main: impl Future<Output = T> + 'a) -> Self {
        Self { hub, main: Some(Box::pin(main)), tasks: Vec::new() }
    }

    /// Polls everything once, and then turns the machine. Gives the outcome once.
    pub fn poll(&mut self) -> Option<T> {
        let context = &mut Context::from_waker(Waker::noop());
        if let Poll::Ready(outcome) = self.main.as_mut()?.as_mut().poll(context) {
            self.main = None;
            return Some(outcome);
        }
        self.tasks.append(&mut self.hub.spawned.borrow_mut());
        self.tasks.retain_mut(|task| task.as_mut().poll(context).is_pending());
        self.hub.machine.borrow_mut().turn(self.hub.wake_at.replace(Timestamp::NEVER));
        None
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
        drop((self.main.take(), mem::take(&mut self.tasks), self.hub.spawned.take()));
        self.hub.machine.borrow_mut().turn(Timestamp::default());
    }
}

/// Waits until `check` gives something. It is asked after every turn.
pub(super) async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| check().map_or(Poll::Pending, Poll::Ready)).await
}

impl<I: Io> Machine<I> {
    fn turn(&mut self, deadline: Timestamp) {
        let news = self.poll_lines();
        self.io.poll(if news { Timestamp::default() } else { deadline });
        while let Some(event) = self.io.event() {
            if let Event::Connection(owner, event) = event
                && let Some(line) = self.lines.get_mut(owner as usize)
            {
                line.link.handle(&mut self.io, event, &mut self.reports);
                line.absorb(&mut self.reports);
            }
        }
        self.poll_lines();
        self.lines.retain(|_, line| !(line.closed && line.dropped));
    }

    /// True if that brought news, or would again.
    fn poll_lines(&mut self) -> bool {
        let mut news = false;
        for (_, line) in &mut self.lines {
            news |= line.link.poll(&mut self.io, &mut self.scratch, &mut self.reports);
            news |= !self.reports.is_empty();
            line.absorb(&mut self.reports);
        }
        news
    }
}

impl Line {
    fn absorb(&mut self, reports: &mut VecDeque<HostEvent>) {
        for report in reports.drain(..) {
            match report {
                HostEvent::Completed(token, completion, buffer) => {
                    _ = self.answers.insert(token, (completion, buffer))
                }
                HostEvent::Failed(error) => _ = self.fault.get_or_insert(error.into()),
                HostEvent::Closed => self.closed = true,
                HostEvent::Ready | HostEvent::Abandoned(..) => {}
            }
        }
    }
}

/// One connection for admin commands. Dropping it closes it.
pub(super) struct AdminQueue<I: Io> {
    pub hub: Rc<Hub<I>>,
    line: usize,
}

impl<I: Io> AdminQueue<I> {
    pub(super) fn open(hub: &Rc<Hub<I>>, to: Endpoint, spec: QueueSpec) -> Result<Self, Fault> {
        let Machine { io, lines, .. } = &mut *hub.machine.borrow_mut();
        let link = Connection::connect(io, to, spec, lines.vacant_key() as ConnId)?;
        let line = lines.insert(Line {
            link,
            fault: None,
            answers: BTreeMap::new(),
            closed: false,
            dropped: false,
        });
        Ok(Self { hub: hub.clone(), line })
    }

    /// Waits until `step` gives something, or the queue breaks.
    async fn drive<T>(
        &self,
        mut step: impl FnMut(&mut I, &mut Line) -> Option<T>,
    ) -> Result<T, Fault> {
        until(|| {
            let Machine { io, lines, .. } = &mut *self.hub.machine.borrow_mut();
            let line = &mut lines[self.line];
            step(io, line).map(Ok).or_else(|| line.fault.clone().map(Err))
        })
        .await
    }

    /// Sends a command and waits for its answer, for as long as that takes. `data` is sent or
    /// filled, as the opcode says.
    pub(super) async fn exchange(
        &self,
        command: Command,
        data: &mut [u8],
    ) -> Result<Completion, Fault> {
        let token = self.hub.commands_sent.replace(self.hub.commands_sent.get() + 1);
        let purpose = if data.len() <= SMALL_BYTES { Purpose::Capsule } else { Purpose::Transfer };
        self.drive(|io, line| {
            line.link.has_room().then_some(())?;
            let mut buffer = if data.is_empty() {
                None
            } else {
                let buffer = io.allocate(purpose, data.len());
                self.hub.starved.set(buffer.is_none());
                Some(buffer?)
            };
            buffer.iter_mut().for_each(|buffer| buffer.copy_from_slice(data));
            line.link.submit(io, token, command, buffer, Timestamp::NEVER);
            Some(())
        })
        .await?;
        let (completion, buffer) = self.drive(|_, line| line.answers.remove(&token)).await?;
        if let Some(buffer) = buffer.filter(|_| command.direction() == Direction::ToHost) {
            data.copy_from_slice(&buffer);
            // Another task may be waiting for this memory.
            self.hub.poll_again();
        }
        Ok(completion)
    }

    /// Waits until the queue breaks.
    pub(super) async fn broken(&self) -> Fault {
        let Err(fault) = self.drive(|_, _| None::<std::convert::Infallible>).await;
        fault
    }

    pub(super) fn close(&self) {
        self.close_for(ConnectionError::Closed.into());
    }

    /// Closes it, and gives `fault` as the reason to all who wait on it.
    pub(super) fn close_for(&self, fault: Fault) {
        let Machine { io, lines, reports, .. } = &mut *self.hub.machine.borrow_mut();
        let line = &mut lines[self.line];
        line.fault.get_or_insert(fault);
        line.link.close(io, reports);
        line.absorb(reports);
        self.hub.poll_again();
    }
}

impl<I: Io> Drop for AdminQueue<I> {
    fn drop(&mut self) {
        self.close();
        self.hub.machine.borrow_mut().lines[self.line].dropped = true;
    }
}
