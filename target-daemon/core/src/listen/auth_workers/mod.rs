//! The threads that do the arithmetic of DH-HMAC-CHAP, so that no worker does.
//!
//! Each uses at most half of a core, after a first burst. Source addresses are served round-robin.
//! An I/O queue has priority if its admin queue has authenticated from the same address. So when a
//! whole cluster connects at once, hosts get in one after another, rather than all timing out
//! together.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::{Condvar, Mutex, Weak};

use farblock_nvme::auth::{ControllerExchange, Keys, Names, Terms};

use super::budget::Budget;
use crate::ids::QueueHandle;
use crate::mailbox::{AuthResult, Mailboxes, Message};

/// There is one authentication thread for this many workers.
pub(crate) const WORKERS_PER_AUTH_THREAD: usize = 4;

/// How many priority jobs may run in a row: the messages of a controller with 128 I/O queues.
const MAX_PRIORITY_RUN: u32 = 256;

/// The names, keys and allowed algorithms of one exchange.
pub(crate) struct AuthParams {
    pub names: Names,
    pub keys: Keys,
    pub terms: Terms,
}

/// One message from a host, to be checked and answered. A queue has at most one job at a time.
pub(crate) struct AuthJob {
    pub handle: QueueHandle,
    pub tag: u16,
    /// Cannot be upgraded once the queue has closed.
    pub params: Weak<AuthParams>,
    pub exchange: ControllerExchange,
    pub message: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct AuthWorkers {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

#[derive(Default)]
struct Waiting {
    priority: FairQueue,
    others: FairQueue,
    priority_run: u32,
    is_stopped: bool,
}

#[derive(Default)]
struct FairQueue {
    by_address: BTreeMap<IpAddr, VecDeque<AuthJob>>,
    rotation: VecDeque<IpAddr>,
}

impl AuthWorkers {
    pub(crate) fn submit(&self, job: AuthJob, from: IpAddr, has_priority: bool) {
        let waiting = &mut *self.waiting.lock().unwrap();
        if has_priority { &mut waiting.priority } else { &mut waiting.others }.push(from, job);
        self.changed.notify_all();
    }

    pub(crate) fn stop(&self) {
        self.waiting.lock().unwrap().is_stopped = true;
        self.changed.notify_all();
    }

    pub(crate) fn run(&self, mailboxes: &Mailboxes) {
        let mut budget = Budget::new();
        loop {
            let pause = budget.charge(|| _ = self.run_one(mailboxes));
            let waiting = self.waiting.lock().unwrap();
            let waiting =
                self.changed.wait_timeout_while(waiting, pause, |it| !it.is_stopped).unwrap().0;
            let waiting = self.changed.wait_while(waiting, |it| !it.is_stopped && it.is_empty());
            if waiting.unwrap().is_stopped {
                return;
            }
        }
    }

    /// Runs the next job. False if there is none.
    pub(crate) fn run_one(&self, mailboxes: &Mailboxes) -> bool {
        let next = self.waiting.lock().unwrap().next();
        let Some(AuthJob { handle, tag, params, mut exchange, message }) = next else {
            return false;
        };
        if let Some(params) = params.upgrade() {
            let outcome = exchange.advance(&message, &params.names, &params.keys, &params.terms);
            let result = Box::new(AuthResult { tag, exchange, outcome });
            mailboxes.send(handle.worker, Message::AuthResult(handle, result));
        }
        true
    }
}

impl Waiting {
    fn is_empty(&self) -> bool {
        self.priority.rotation.is_empty() && self.others.rotation.is_empty()
    }

    fn next(&mut self) -> Option<AuthJob> {
        if self.priority_run < MAX_PRIORITY_RUN && !self.priority.rotation.is_empty() {
            self.priority_run += 1;
            return self.priority.pop();
        }
        self.priority_run = 0;
        self.others.pop().or_else(|| self.priority.pop())
    }
}

impl FairQueue {
    fn push(&mut self, from: IpAddr, job: AuthJob) {
        let jobs = self.by_address.entry(from).or_default();
        if jobs.is_empty() {
            self.rotation.push_back(from);
        }
        jobs.retain(|it| it.params.strong_count() > 0);
        jobs.push_back(job);
    }

    fn pop(&mut self) -> Option<AuthJob> {
        let from = self.rotation.pop_front()?;
        let jobs = self.by_address.get_mut(&from)?;
        let job = jobs.pop_front();
        if jobs.is_empty() {
            self.by_address.remove(&from);
        } else {
            self.rotation.push_back(from);
        }
        job
    }
}

#[cfg(test)]
mod tests;
