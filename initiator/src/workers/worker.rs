//! One thread, one queue, and the jobs that it was given.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use farblock_fabric::memlock;
use slab::Slab;

use super::answer::Wakeups;
use super::job::{Job, Piece, Step};
use super::lock;
use crate::Error;
use crate::polled::{Buffer, Completed, Operation, Queue};

/// How long a job waits for a buffer while none is in flight. By then no buffer is going to come.
const STARVATION: Duration = Duration::from_secs(10);

#[expect(clippy::large_enum_variant, reason = "nearly every message is a job")]
pub(super) enum Message {
    Start(Job),
    /// The earlier writes that this job waited for are over.
    Granted(usize),
    /// Fail what waits, since the subsystem is closed.
    Close,
    /// No more jobs will come: end after the last.
    Retire,
}

/// How other threads reach a worker.
pub(super) struct Mailbox {
    messages: Mutex<Vec<Message>>,
    waker: Waker,
    /// The weight of the jobs that were posted and have not ended.
    load: AtomicUsize,
}

impl Mailbox {
    pub fn post(&self, message: Message) {
        if let Message::Start(job) = &message {
            self.load.fetch_add(job.weight(), Relaxed);
        }
        let mut messages = lock(&self.messages);
        messages.push(message);
        let is_first = messages.len() == 1;
        drop(messages);
        // The worker takes all messages at once, so one wake serves a whole batch.
        if is_first {
            self.waker.wake_by_ref();
        }
    }

    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }
}

pub(super) struct Worker {
    queue: Queue,
    mailbox: Arc<Mailbox>,
    /// Each job, and whether it is in `ready`.
    jobs: Slab<(Job, bool)>,
    /// Jobs that take turns to start a piece.
    ready: VecDeque<usize>,
    /// The operations in flight, by token, each with its job.
    pieces: Slab<(usize, Piece)>,
    wakeups: Arc<Wakeups>,
    /// Since when there has been no buffer for a job, and nothing in flight.
    starved_since: Option<Instant>,
    closed: bool,
    retired: bool,
}

impl Drop for Worker {
    /// After a panic, tasks may have their answers and not know it.
    fn drop(&mut self) {
        self.wakeups.wake_all();
    }
}

impl Worker {
    pub fn new(queue: Queue) -> Self {
        let mailbox = Mailbox { messages: Mutex::default(), waker: queue.waker(), load: 0.into() };
        Self {
            queue,
            mailbox: Arc::new(mailbox),
            jobs: Slab::new(),
            ready: VecDeque::new(),
            pieces: Slab::new(),
            wakeups: Arc::default(),
            starved_since: None,
            closed: false,
            retired: false,
        }
    }

    pub fn mailbox(&self) -> Arc<Mailbox> {
        self.mailbox.clone()
    }

    pub fn run(mut self) {
        let mut messages = Vec::new();
        loop {
            mem::swap(&mut messages, &mut lock(&self.mailbox.messages));
            messages.drain(..).for_each(|message| self.receive(message));
            self.start_pieces();
            self.wakeups.wake_all();
            if self.retired && self.jobs.is_empty() {
                return;
            }
            // With nothing in flight, no completion would say that buffers are free again.
            let starved = self.pieces.is_empty() && !self.ready.is_empty();
            self.queue.wait(starved.then_some(Duration::from_millis(1)));
            while let Some(completed) = self.queue.completion() {
                self.complete(completed);
            }
            self.wakeups.wake_all();
        }
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Start(job) => {
                let key = self.jobs.insert((job, false));
                let job = &mut self.jobs[key].0;
                let notice = || {
                    let mailbox = self.mailbox.clone();
                    move || mailbox.post(Message::Granted(key))
                };
                if self.closed {
                    job.fail(Error::Closed);
                    self.advance(key, None);
                } else if job.claim.as_ref().is_none_or(|claim| claim.granted_or(notice)) {
                    self.advance(key, None);
                }
            }
            // Closing has ended that job, and its key may have been reused.
            Message::Granted(_) if self.closed => {}
            Message::Granted(key) => self.advance(key, None),
            Message::Close => {
                self.closed = true;
                self.ready.clear();
                for key in Vec::from_iter(self.jobs.iter().map(|(key, _)| key)) {
                    let (job, is_ready) = &mut self.jobs[key];
                    *is_ready = false;
                    job.fail(Error::Closed);
                    self.advance(key, None);
                }
            }
            Message::Retire => self.retired = true,
        }
    }

    fn start_pieces(&mut self) {
        while self.pieces.len() < Queue::CAPACITY
            && let Some(&key) = self.ready.front()
        {
            let (job, is_ready) = &mut self.jobs[key];
            let next = job.has_piece().then(|| job.next_piece(&mut self.queue));
            if let Some(None) = next {
                let is_hopeless = self.pieces.is_empty()
                    && self.starved_since.get_or_insert_with(Instant::now).elapsed() > STARVATION;
                if !is_hopeless {
                    // It keeps its turn, or small jobs would take every buffer as it comes free.
                    return;
                }
                job.fail(Error::System(memlock::advice()));
            }
            *is_ready = false;
            self.ready.pop_front();
            if let Some((piece, operation)) = next.flatten() {
                self.submit(key, piece, operation);
            }
            self.advance(key, None);
        }
    }

    fn submit(&mut self, key: usize, piece: Piece, operation: Operation) {
        let token = self.pieces.insert((key, piece));
        self.starved_since = None;
        self.queue.submit(self.jobs[key].0.nsid, operation, token as u64);
    }

    fn complete(&mut self, Completed { token, result, buffer, .. }: Completed) {
        let (key, piece) = self.pieces.remove(token as usize);
        match self.jobs[key].0.step(piece, result, buffer) {
            Step::Continue(piece, operation) => self.submit(key, piece, operation),
            Step::Over(lent) => self.advance(key, lent),
        }
    }

    /// Ends the job if it is over, and lines it up if it can start a piece.
    fn advance(&mut self, key: usize, lent: Option<Buffer>) {
        let (job, is_ready) = &mut self.jobs[key];
        if *is_ready {
            // It is looked at again in its turn.
        } else if job.is_over() {
            self.mailbox.load.fetch_sub(job.weight(), Relaxed);
            self.jobs.remove(key).0.finish(lent, &self.wakeups);
        } else if job.has_piece() {
            *is_ready = true;
            self.ready.push_back(key);
        }
    }
}
