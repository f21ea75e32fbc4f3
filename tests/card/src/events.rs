//! A queue of events behind a descriptor. The program must acknowledge each event that it takes.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{self, Errno};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::thread::{Pid, gettid};

use crate::report::breach;

/// How long another thread has to acknowledge an event. The real library waits for ever.
const ACK_TIMEOUT: Duration = Duration::from_secs(60);

/// The address of the object that an event is about.
pub type Subject = usize;

pub struct Events<T> {
    /// Readable exactly while an event is waiting.
    fd: OwnedFd,
    writer: OwnedFd,
    queue: Mutex<Queue<T>>,
    acknowledged: Condvar,
}

struct Queue<T> {
    waiting: VecDeque<(Subject, T)>,
    /// The events that are yet to be acknowledged, with the thread that took each.
    taken: Vec<(Subject, Pid)>,
}

impl<T> Events<T> {
    pub fn new() -> io::Result<Self> {
        let queue = Mutex::new(Queue { waiting: VecDeque::new(), taken: Vec::new() });
        let (fd, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        Ok(Self { fd, writer, queue, acknowledged: Condvar::new() })
    }

    pub fn fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    pub fn push(&self, subject: Subject, event: T) {
        let mut queue = self.queue.lock().unwrap();
        queue.waiting.push_back((subject, event));
        if queue.waiting.len() == 1 {
            io::write(&self.writer, &[0]).expect("the program has closed an event channel");
        }
    }

    /// Waits for an event, unless the program has made the descriptor non-blocking.
    pub fn take(&self) -> io::Result<T> {
        loop {
            let mut queue = self.queue.lock().unwrap();
            if let Some((subject, event)) = queue.waiting.pop_front() {
                queue.taken.push((subject, gettid()));
                self.clear_if_empty(&queue);
                return Ok(event);
            }
            drop(queue);
            if fcntl_getfl(&self.fd)?.contains(OFlags::NONBLOCK) {
                return Err(Errno::AGAIN);
            }
            poll(&mut [PollFd::new(&self.fd, PollFlags::IN)], None)?;
        }
    }

    pub fn acknowledge(&self, subject: Subject) {
        let taken = &mut self.queue.lock().unwrap().taken;
        let Some(index) = taken.iter().position(|&(about, _)| about == subject) else {
            breach!("more events were acknowledged than were taken")
        };
        taken.remove(index);
        self.acknowledged.notify_all();
    }

    /// Removes the waiting events of `subject`.
    pub fn withdraw(&self, subject: Subject) -> Vec<T> {
        let mut queue = self.queue.lock().unwrap();
        let (own, others): (VecDeque<_>, _) =
            queue.waiting.drain(..).partition(|&(about, _)| about == subject);
        queue.waiting = others;
        if !own.is_empty() {
            self.clear_if_empty(&queue);
        }
        own.into_iter().map(|(_, event)| event).collect()
    }

    /// Waits until the events of `subject` that were taken are acknowledged, as `call` must.
    pub fn wait_for_acknowledgements(&self, subject: Subject, call: &str) {
        let is_owed = |queue: &Queue<T>| queue.taken.iter().any(|&(about, _)| about == subject);
        let others_owe =
            |queue: &mut Queue<T>| is_owed(queue) && !queue.taken.contains(&(subject, gettid()));
        let queue = self.queue.lock().unwrap();
        if is_owed(&self.acknowledged.wait_timeout_while(queue, ACK_TIMEOUT, others_owe).unwrap().0)
        {
            breach!("{call} would hang, since an event of its object was never acknowledged");
        }
    }

    /// The descriptor must be readable.
    fn clear_if_empty(&self, queue: &Queue<T>) {
        if queue.waiting.is_empty() {
            io::read(&self.fd, &mut [0]).expect("the program has closed an event channel");
        }
    }
}
