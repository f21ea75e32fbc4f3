//! One queue, and the jobs that it was given. It has a thread to itself, or shares a front end's.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use farblock_fabric::{Timestamp, memlock};
use slab::Slab;

use super::job::{Job, Part, PartProgress};
use super::responder::Wakeups;
use crate::api::polled::Queue;
use crate::api::shared_thread::Activity;
use crate::fencing::RangeLock;
use crate::io::{BlockIo, Buffer, Completed};
use crate::types::Error;
use crate::types::thread::lock;

/// How long a job waits for a buffer while none is in flight. By then no buffer is going to come.
const BUFFER_TIMEOUT: Duration = Duration::from_secs(10);

/// How often to look again at what no event announces: a free buffer, or another process's lock.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[expect(clippy::large_enum_variant, reason = "nearly every message is a job")]
pub(super) enum Message {
    Start(Job),
    /// The earlier writes that this job waited for are over.
    Granted(usize),
    /// Nobody wants the jobs with this ID any more. A queue that has not answered their commands
    /// within the time, if one is given, is closed.
    Cancel(u64, Option<Duration>),
    /// Fail what waits, since the subsystem is closed.
    Close,
    /// No more jobs will come: end after the last.
    Drain,
}

pub(super) struct Mailbox {
    /// `None` once its worker has ended.
    messages: Mutex<Option<Vec<Message>>>,
    waker: Waker,
    /// The weight of the jobs that were posted and have not ended.
    load: AtomicUsize,
}

impl Mailbox {
    pub fn post(&self, message: Message) {
        if let Message::Start(job) = &message {
            self.load.fetch_add(job.weight(), Relaxed);
        }
        let mut guard = lock(&self.messages);
        // Dropping a job answers its caller, and may post to this mailbox.
        let Some(messages) = &mut *guard else { return drop((guard, message)) };
        messages.push(message);
        let is_first = messages.len() == 1;
        drop(guard);
        // The worker takes all messages at once, so one wake serves a whole batch.
        if is_first {
            self.waker.wake_by_ref();
        }
    }

    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum JobState {
    /// It waits for the earlier writes of this process.
    WaitsForPermit,
    /// It waits for those of other processes, in `locking`.
    WaitsForLock,
    /// It waits for its turn, in `ready`.
    Ready,
    /// It waits for its own parts.
    Running,
}

/// Runs the jobs that are posted to it, on one polled queue.
pub struct Worker {
    /// It is dropped before the jobs, whose memory a target can reach until then.
    queue: Queue,
    pub(super) mailbox: Arc<Mailbox>,
    /// Empty between two turns. It takes turns with the mailbox's list, so neither is made afresh.
    messages: Vec<Message>,
    jobs: Slab<(Job, JobState)>,
    /// Jobs that wait for another process, and since when.
    locking: Vec<(usize, Instant)>,
    /// How long a job may wait for another process.
    deadline: Option<Duration>,
    /// Jobs that take turns to start a part.
    ready: VecDeque<usize>,
    /// The operations in flight, by token, each with its job.
    parts: Slab<(usize, Part)>,
    wakeups: Arc<Wakeups>,
    /// Since when there has been no buffer for a job, and nothing in flight.
    starved_since: Option<Instant>,
    is_closed: bool,
    is_draining: bool,
}

impl Drop for Worker {
    /// After a panic, jobs may be in the mailbox, and tasks may not have been woken.
    fn drop(&mut self) {
        let unread = lock(&self.mailbox.messages).take();
        drop(unread);
        self.wakeups.wake_all();
    }
}

impl Worker {
    pub(super) fn new(queue: Queue, deadline: Option<Duration>) -> Self {
        let mailbox =
            Mailbox { messages: Some(Vec::new()).into(), waker: queue.waker(), load: 0.into() };
        Self {
            queue,
            mailbox: Arc::new(mailbox),
            messages: Vec::new(),
            jobs: Slab::new(),
            locking: Vec::new(),
            deadline,
            ready: VecDeque::new(),
            parts: Slab::new(),
            wakeups: Arc::default(),
            starved_since: None,
            is_closed: false,
            is_draining: false,
        }
    }

    /// Serves on a thread of its own, until it has ended.
    pub(super) fn run(mut self) {
        let session = self.queue.subsystem.session().clone();
        _ = session.contain(|| while self.turn(Queue::wait) != Activity::Ended {});
    }

    /// Does what there is to do, and never waits. If it `may_sleep`, it gets ready for that.
    pub fn poll(&mut self, may_sleep: bool) -> Activity {
        let mut until = Timestamp::default();
        let activity = self.turn(|queue, limit| match may_sleep {
            true => until = queue.prepare_to_sleep(limit),
            false => queue.poll(),
        });
        match activity {
            Activity::Idle if may_sleep && until > Timestamp::now() => Activity::Asleep(until),
            activity => activity,
        }
    }

    /// The descriptor on which to wait while it is asleep.
    pub fn notifier(&self) -> BorrowedFd<'_> {
        self.queue.engine.io.notifier()
    }

    /// Starts what has been posted, calls `poll` with the longest that it may wait, and takes the
    /// completions.
    fn turn(&mut self, poll: impl FnOnce(&mut Queue, Option<Duration>)) -> Activity {
        let mut messages = mem::take(&mut self.messages);
        lock(&self.mailbox.messages).iter_mut().for_each(|posted| mem::swap(&mut messages, posted));
        let mut activity = if messages.is_empty() { Activity::Idle } else { Activity::Busy };
        messages.drain(..).for_each(|message| self.receive(message));
        self.messages = messages;
        self.retry_locks();
        self.start_parts();
        self.wakeups.wake_all();
        if self.is_draining && self.jobs.is_empty() {
            return Activity::Ended;
        }
        // With nothing in flight, no completion would say that buffers are free again.
        let starved = self.parts.is_empty() && !self.ready.is_empty();
        poll(&mut self.queue, (starved || !self.locking.is_empty()).then_some(POLL_INTERVAL));
        while let Some(completed) = self.queue.completion() {
            self.complete(completed);
            activity = Activity::Busy;
        }
        self.wakeups.wake_all();
        activity
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Start(job) => {
                let key = self.jobs.insert((job, JobState::WaitsForPermit));
                if self.is_closed { self.fail(key, Error::Closed) } else { self.admit(key) }
            }
            // If that job has been failed meanwhile, its key may be free or another's.
            Message::Granted(key) => {
                if self.jobs.get(key).is_some_and(|(_, state)| *state == JobState::WaitsForPermit) {
                    self.admit(key);
                }
            }
            Message::Cancel(id, grace) => {
                let (jobs, parts) = (&self.jobs, &self.parts);
                let is_chosen = |key: usize| jobs[key].0.id == Some(id);
                let chosen =
                    Vec::from_iter(jobs.iter().map(|it| it.0).filter(|&key| is_chosen(key)));
                if !chosen.is_empty() {
                    self.queue.engine.cancel(|token| is_chosen(parts[token as usize].0), grace);
                }
                chosen.into_iter().for_each(|key| self.fail(key, Error::Cancelled));
            }
            Message::Close => {
                self.is_closed = true;
                for key in Vec::from_iter(self.jobs.iter().map(|(key, _)| key)) {
                    self.fail(key, Error::Closed);
                }
            }
            Message::Drain => self.is_draining = true,
        }
    }

    /// Starts a job, unless it must wait for other writes.
    fn admit(&mut self, key: usize) {
        let (job, state) = &mut self.jobs[key];
        let on_granted = || {
            let mailbox = self.mailbox.clone();
            move || mailbox.post(Message::Granted(key))
        };
        if !job.permit.as_ref().is_none_or(|permit| permit.granted_or(on_granted)) {
            return;
        }
        if job.lock.as_mut().is_none_or(RangeLock::try_acquire) {
            self.advance(key, None);
        } else {
            *state = JobState::WaitsForLock;
            self.locking.push((key, Instant::now()));
        }
    }

    fn retry_locks(&mut self) {
        for (key, since) in mem::take(&mut self.locking) {
            if self.jobs[key].0.lock.as_mut().is_none_or(RangeLock::try_acquire) {
                self.advance(key, None);
            } else if let Some(deadline) = self.deadline.filter(|&it| since.elapsed() > it) {
                let text = format!(
                    "another process of this host has been writing to the same blocks for \
                     {deadline:?}, so nothing was written. If it is stopped, continue it or end it"
                );
                self.fail(key, Error::System(text));
            } else {
                self.locking.push((key, since));
            }
        }
    }

    /// Takes a job out of whatever line it is in, and ends it once its parts are over.
    fn fail(&mut self, key: usize, error: Error) {
        let (job, state) = &mut self.jobs[key];
        job.fail(error);
        match mem::replace(state, JobState::Running) {
            JobState::WaitsForLock => self.locking.retain(|(other, _)| *other != key),
            JobState::Ready => self.ready.retain(|other| *other != key),
            JobState::WaitsForPermit | JobState::Running => {}
        }
        self.advance(key, None);
    }

    fn start_parts(&mut self) {
        while self.parts.len() < Queue::CAPACITY
            && let Some(&key) = self.ready.front()
        {
            let (job, state) = &mut self.jobs[key];
            let next = job.can_start_part().then(|| job.next_part(&mut self.queue));
            if let Some(None) = next {
                let mut waited = || self.starved_since.get_or_insert_with(Instant::now).elapsed();
                if !self.parts.is_empty() || waited() <= BUFFER_TIMEOUT {
                    // It keeps its turn, or small jobs would take every buffer as it comes free.
                    return;
                }
                job.fail(Error::System(memlock::advice()));
            }
            *state = JobState::Running;
            self.ready.pop_front();
            if let Some((part, operation)) = next.flatten() {
                self.submit(key, part, operation);
            }
            self.advance(key, None);
        }
    }

    fn submit(&mut self, key: usize, part: Part, operation: BlockIo) {
        let token = self.parts.insert((key, part));
        self.starved_since = None;
        self.queue.engine.start(self.jobs[key].0.nsid, operation, token as u64);
    }

    fn complete(&mut self, Completed { token, result, buffer, .. }: Completed) {
        let (key, part) = self.parts.remove(token as usize);
        match self.jobs[key].0.part_completed(part, result, buffer) {
            PartProgress::Continues(part, operation) => self.submit(key, part, operation),
            PartProgress::Finished(lent) => self.advance(key, lent),
        }
    }

    /// Ends the job if it is over, and lines it up if it can start a part.
    fn advance(&mut self, key: usize, lent: Option<Buffer>) {
        let (job, state) = &mut self.jobs[key];
        if *state == JobState::Ready {
            // It is looked at again in its turn.
        } else if job.is_finished() {
            self.mailbox.load.fetch_sub(job.weight(), Relaxed);
            self.jobs.remove(key).0.finish(lent, &self.wakeups);
        } else if job.can_start_part() {
            *state = JobState::Ready;
            self.ready.push_back(key);
        }
    }
}
