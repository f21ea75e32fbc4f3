//! The threads that do the arithmetic of authentication, so that no worker does.
//!
//! Each uses half of a core at most, after a first burst. Each address waits in a line of its own, and
//! the lines take turns. I/O queues from where an admin queue has authenticated go first. So when a
//! whole cluster connects at once, hosts get in one after another, rather than all timing out together.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::{Condvar, Mutex, Weak};
use std::time::{Duration, Instant};

use farblock_nvme::auth::{ControllerExchange, Failure, Keys, Names, Progress, Terms};
use rustix::time::{ClockId, clock_gettime};

use crate::mailbox::{Mail, Mailboxes, Place};

/// How many workers there are for each of these threads.
pub(crate) const WORKERS_FOR_A_THREAD: usize = 4;

/// For how long one may use a whole core, after a rest.
const BURST: Duration = Duration::from_secs(1);

/// How many messages may go first in a row: those of a controller with 128 I/O queues.
const STREAK: u32 = 256;

/// What an exchange is about.
pub(crate) struct Case {
    pub names: Names,
    pub keys: Keys,
    pub terms: Terms,
}

/// One message of a host. A queue has one here at most.
pub(crate) struct Errand {
    pub place: Place,
    pub tag: u16,
    /// Gone once the queue has closed.
    pub case: Weak<Case>,
    pub exchange: ControllerExchange,
    pub message: Vec<u8>,
}

/// What has come of an [`Errand`].
pub(crate) struct Verdict {
    pub tag: u16,
    pub exchange: ControllerExchange,
    pub outcome: Result<Progress, Failure>,
}

#[derive(Default)]
pub(crate) struct Verifier {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

#[derive(Default)]
struct Waiting {
    first: Lines,
    others: Lines,
    streak: u32,
    is_stopped: bool,
}

#[derive(Default)]
struct Lines {
    lines: BTreeMap<IpAddr, VecDeque<Errand>>,
    turns: VecDeque<IpAddr>,
}

impl Verifier {
    pub(crate) fn ask(&self, errand: Errand, from: IpAddr, goes_first: bool) {
        let waiting = &mut *self.waiting.lock().unwrap();
        if goes_first { &mut waiting.first } else { &mut waiting.others }.push(from, errand);
        self.changed.notify_all();
    }

    pub(crate) fn stop(&self) {
        self.waiting.lock().unwrap().is_stopped = true;
        self.changed.notify_all();
    }

    /// Works until it is stopped.
    pub(crate) fn run(&self, mailboxes: &Mailboxes) {
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let (start, mut budget) = (Instant::now(), Budget::default());
        loop {
            let before = used();
            self.work(mailboxes);
            let rest = budget.spend(used() - before, start.elapsed());
            let waiting = self.waiting.lock().unwrap();
            let waiting =
                self.changed.wait_timeout_while(waiting, rest, |it| !it.is_stopped).unwrap().0;
            if self
                .changed
                .wait_while(waiting, |it| !it.is_stopped && it.is_empty())
                .unwrap()
                .is_stopped
            {
                return;
            }
        }
    }

    /// Does the next errand. False if there is none.
    pub(crate) fn work(&self, mailboxes: &Mailboxes) -> bool {
        let next = self.waiting.lock().unwrap().next();
        let Some(Errand { place, tag, case, mut exchange, message }) = next else { return false };
        if let Some(case) = case.upgrade() {
            let outcome = exchange.advance(&message, &case.names, &case.keys, &case.terms);
            let verdict = Box::new(Verdict { tag, exchange, outcome });
            mailboxes.send(place.worker, Mail::Verdict(place, verdict));
        }
        true
    }
}

impl Waiting {
    fn is_empty(&self) -> bool {
        self.first.turns.is_empty() && self.others.turns.is_empty()
    }

    fn next(&mut self) -> Option<Errand> {
        if self.streak < STREAK && !self.first.turns.is_empty() {
            self.streak += 1;
            return self.first.pop();
        }
        self.streak = 0;
        self.others.pop().or_else(|| self.first.pop())
    }
}

impl Lines {
    fn push(&mut self, from: IpAddr, errand: Errand) {
        let line = self.lines.entry(from).or_default();
        if line.is_empty() {
            self.turns.push_back(from);
        }
        line.retain(|it| it.case.strong_count() > 0);
        line.push_back(errand);
    }

    fn pop(&mut self) -> Option<Errand> {
        let from = self.turns.pop_front()?;
        let line = self.lines.get_mut(&from)?;
        let errand = line.pop_front();
        if line.is_empty() {
            self.lines.remove(&from);
        } else {
            self.turns.push_back(from);
        }
        errand
    }
}

/// When all work so far will have been paid for, at two seconds for each.
#[derive(Default)]
struct Budget(Duration);

impl Budget {
    /// How long to rest after `work`.
    fn spend(&mut self, work: Duration, now: Duration) -> Duration {
        self.0 = self.0.max(now.saturating_sub(work)) + 2 * work;
        self.0.saturating_sub(now + BURST)
    }
}

#[cfg(test)]
mod tests;
