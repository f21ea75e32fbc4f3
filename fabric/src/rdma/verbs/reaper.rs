//! Dropping things whose end can block, on threads that nobody waits for.
//!
//! The kernel does not destroy a connection's ID until its last message to the peer is settled.
//! When both ends disconnect at once that can take over a minute, and no other host may wait for
//! it.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::thread;

/// How many drops can block before later ones wait for them.
const MAX_THREADS: usize = 16;

/// With more than this waiting, the caller does the drop itself.
const MAX_WAITING: usize = 1 << 16;

const STACK_BYTES: usize = 256 << 10;

/// Its threads end when there is nothing to do.
pub(super) struct Reaper<T>(Mutex<WorkRequest<T>>);

struct WorkRequest<T> {
    waiting: VecDeque<T>,
    threads: usize,
}

impl<T: Send> Reaper<T> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(WorkRequest { waiting: VecDeque::new(), threads: 0 }))
    }

    /// Drops `thing` soon. Only a process that is out of threads, or far behind, does so at once.
    pub(super) fn take(&'static self, thing: T) {
        let mut work = self.0.lock().unwrap();
        let builder = || thread::Builder::new().name("rdma-reaper".into()).stack_size(STACK_BYTES);
        if work.threads < MAX_THREADS && builder().spawn(|| self.run()).is_ok() {
            work.threads += 1;
        }
        if work.threads > 0 && work.waiting.len() < MAX_WAITING {
            work.waiting.push_back(thing);
        }
    }

    fn run(&self) {
        while let Some(thing) = self.next() {
            drop(thing);
        }
    }

    /// After `None`, the calling thread no longer counts.
    fn next(&self) -> Option<T> {
        let mut work = self.0.lock().unwrap();
        let next = work.waiting.pop_front();
        work.threads -= usize::from(next.is_none());
        next
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Receiver, Sender};
    use std::time::Duration;

    use super::*;

    /// Its end waits until the receiver's sender is gone, and then says its number.
    struct Slow(usize, Receiver<()>, Sender<usize>);

    impl Drop for Slow {
        fn drop(&mut self) {
            _ = self.1.recv();
            _ = self.2.send(self.0);
        }
    }

    #[test]
    fn one_that_is_stuck_holds_up_neither_its_owner_nor_those_after_it() {
        static REAPER: Reaper<Slow> = Reaper::new();
        let ((report, ended), (hold, unparsed)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || {
            REAPER.take(Slow(0, unparsed, report.clone()));
            (1..100)
                .for_each(|number| REAPER.take(Slow(number, mpsc::channel().1, report.clone())));
        });
        let next = || ended.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!((1..100).map(|_| next()).sum::<usize>(), (1..100).sum());
        drop(hold);
        assert_eq!(next(), 0);
    }
}
