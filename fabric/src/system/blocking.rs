//! Threads for calls that can block for minutes, and so must not run on a polling thread.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;

const MAX_WAITING: usize = 1 << 16;
const STACK_BYTES: usize = 256 << 10;

pub type BlockingJob = Box<dyn FnOnce() + Send>;

/// A few threads that nobody waits for. They start when there is a job, and end when there is none.
#[derive(Clone)]
pub struct BlockingPool {
    name: &'static str,
    max_threads: usize,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<BlockingJob>,
    threads: usize,
}

impl BlockingPool {
    /// `max_threads` jobs can block before later ones wait for them. With 1, jobs run in order.
    pub fn new(name: &'static str, max_threads: usize) -> Self {
        Self { name, max_threads, state: Arc::default() }
    }

    /// Runs `job` soon. Gives it back if the process is out of threads, or the pool is far behind.
    pub fn run(&self, job: BlockingJob) -> Result<(), BlockingJob> {
        let (mut state, pool) = (self.state.lock().unwrap(), self.clone());
        let builder = thread::Builder::new().name(self.name.into()).stack_size(STACK_BYTES);
        if state.threads < self.max_threads
            && let Ok(thread) = builder.spawn(move || pool.work())
        {
            // The lock keeps it from ending meanwhile.
            super::cores::release_from_real_time(&thread);
            state.threads += 1;
        }
        if state.threads == 0 || state.waiting.len() >= MAX_WAITING {
            return Err(job);
        }
        state.waiting.push_back(job);
        Ok(())
    }

    fn work(&self) {
        while let Some(job) = self.next() {
            job();
        }
    }

    /// After `None`, the calling thread no longer counts.
    fn next(&self) -> Option<BlockingJob> {
        let mut state = self.state.lock().unwrap();
        let next = state.waiting.pop_front();
        state.threads -= usize::from(next.is_none());
        next
    }
}

#[test]
fn a_job_that_is_stuck_holds_up_neither_its_caller_nor_the_jobs_after_it() {
    use std::sync::mpsc;
    let ((report, ended), (hold, held)) = (mpsc::channel(), mpsc::channel::<()>());
    thread::spawn(move || {
        let (pool, mut held) = (BlockingPool::new("test", 16), Some(held));
        for number in 0..100 {
            let (held, report) = (held.take(), report.clone());
            let job = move || {
                _ = held.map(|held| held.recv());
                report.send(number).unwrap();
            };
            assert!(pool.run(Box::new(job)).is_ok());
            assert!(pool.state.lock().unwrap().threads <= 16);
        }
    });
    let next = || ended.recv_timeout(std::time::Duration::from_secs(60)).unwrap();
    assert_eq!((1..100).map(|_| next()).sum::<usize>(), (1..100).sum());
    drop(hold);
    assert_eq!(next(), 0);
}
