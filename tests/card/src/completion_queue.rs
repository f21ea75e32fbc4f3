//! A completion queue, with the queue pairs that complete on it.

use std::collections::VecDeque;
use std::mem::{self, MaybeUninit};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use slab::Slab;

use crate::completions::{CompletionChannel, Completions, Frees, PairId};
use crate::device::{self, Device};
use crate::memory::Protection;
use crate::object::Object;
use crate::profile::Leftovers;
use crate::queue_pair::{QueuePair, ReceiveQueue};
use crate::report::breach;
use crate::settings::SETTINGS;
use crate::sys;

pub type CompletionQueue = Object<sys::ibv_cq, Shared>;

/// Every completion queue, for the card's thread.
static QUEUES: Mutex<Vec<Arc<CompletionQueue>>> = Mutex::new(Vec::new());

pub struct Shared {
    pub channel: Option<Arc<CompletionChannel>>,
    locked: Mutex<Locked>,
}

struct Locked {
    completions: Completions,
    pairs: Slab<QueuePair>,
    /// It has, or is going to get, a completion that points to a pair which is gone.
    is_dangling: bool,
}

impl CompletionQueue {
    pub fn create(raw: sys::ibv_cq, channel: Option<Arc<CompletionChannel>>) -> Arc<Self> {
        let completions =
            Completions { entries: VecDeque::new(), capacity: raw.cqe as usize, armed: None };
        let locked = Mutex::new(Locked { completions, pairs: Slab::new(), is_dangling: false });
        let queue = Self::new(raw, Shared { channel, locked });
        QUEUES.lock().unwrap().push(queue.clone());
        queue
    }

    /// Prepares for its destruction.
    pub fn retire(&self) {
        QUEUES.lock().unwrap().retain(|queue| queue.raw() != self.raw());
        if let Some(channel) = &self.channel {
            channel.withdraw(self.raw() as usize);
            channel.wait_for_acknowledgements(self.raw() as usize, "ibv_destroy_cq");
        }
    }

    /// False if it holds more completions than that.
    pub fn resize(&self, capacity: usize) -> bool {
        let completions = &mut self.locked.lock().unwrap().completions;
        let fits = completions.entries.len() <= capacity;
        if fits {
            completions.capacity = capacity;
        }
        fits
    }

    /// Fills the start of `into`, and says how much of it.
    pub fn poll(&self, into: &mut [MaybeUninit<sys::ibv_wc>]) -> usize {
        let Locked { completions, pairs, is_dangling } = &mut *self.locked.lock().unwrap();
        if *is_dangling {
            breach!("a poll has met a completion of a queue pair that was destroyed too early");
        }
        // A real card's poll costs no more for many queue pairs than for one.
        if SETTINGS.checks || completions.entries.len() < into.len() {
            pairs.iter_mut().for_each(|(_, pair)| pair.progress(completions));
        }
        let count = into.len().min(completions.entries.len());
        for wc in &mut into[..count] {
            let completion = completions.entries.pop_front().unwrap();
            wc.write(completion.to_wc());
            if !matches!(completion.frees, Frees::Nothing) {
                pairs[completion.pair.index as usize].free(completion.frees);
            }
        }
        count
    }

    /// Asks for one event, at the next new completion.
    pub fn arm(&self) {
        let Some(channel) = self.channel.clone() else {
            breach!("a completion queue that has no channel was armed")
        };
        let Locked { completions, pairs, .. } = &mut *self.locked.lock().unwrap();
        // What has arrived by now raises no event: the program must poll once more to find it.
        for (_, pair) in pairs.iter_mut() {
            pair.ask_for_doorbell();
            pair.progress(completions);
        }
        completions.armed = Some((channel, self.raw() as usize));
    }
}

/// Does, for the card's thread, the work of every queue pair. True if it must do so again soon.
pub fn progress_all() -> bool {
    let mut again = false;
    for queue in QUEUES.lock().unwrap().iter() {
        let Locked { completions, pairs, .. } = &mut *queue.locked.lock().unwrap();
        for (_, pair) in pairs.iter_mut() {
            // Without checks, a program that is not waiting for an event is left to poll.
            if SETTINGS.checks || completions.armed.is_some() {
                pair.ask_for_doorbell();
            }
            pair.progress(completions);
            again |= pair.check_timers(completions);
        }
    }
    again
}

/// What the program holds of a queue pair.
pub type PairHandle = Object<sys::ibv_qp, PairLocation>;

pub struct PairLocation {
    queue: Arc<CompletionQueue>,
    index: usize,
    device: &'static Device,
    /// `None` if it shares a receive queue.
    pub own_receives: Option<Arc<ReceiveQueue>>,
}

impl PairHandle {
    pub fn create(
        raw: sys::ibv_qp,
        queue: Arc<CompletionQueue>,
        protection: Protection,
        receives: Arc<ReceiveQueue>,
        wanted: &sys::ibv_qp_init_attr,
    ) -> Arc<Self> {
        static NEXT_NUMBER: AtomicU32 = AtomicU32::new(2);
        let pairs = &mut queue.locked.lock().unwrap().pairs;
        let (number, index) = (NEXT_NUMBER.fetch_add(1, Relaxed), pairs.vacant_key());
        let own_receives = wanted.srq.is_null().then(|| receives.clone());
        let device = device::of(raw.context);
        let location = PairLocation { queue: queue.clone(), index, device, own_receives };
        let handle = Self::new(sys::ibv_qp { qp_num: number, ..raw }, location);
        let id = PairId { number, index: index as u32 };
        pairs.insert(QueuePair::new(
            id,
            (device, handle.raw() as usize),
            protection,
            receives,
            wanted,
        ));
        handle
    }

    #[inline]
    pub fn with<T>(&self, act: impl FnOnce(&mut QueuePair, &mut Completions) -> T) -> T {
        let Locked { completions, pairs, .. } = &mut *self.queue.locked.lock().unwrap();
        act(&mut pairs[self.index], completions)
    }

    /// Destroys the queue pair. Requests that have not been flushed never complete.
    pub fn retire(&self) {
        let mut locked = self.queue.locked.lock().unwrap();
        let mut pair = locked.pairs.remove(self.index);
        pair.fail();
        let leftovers = SETTINGS.profile.leftovers;
        let has_leftovers =
            pair.abandon() || locked.completions.entries.iter().any(|it| it.pair == pair.id);
        locked.is_dangling |= has_leftovers && leftovers == Leftovers::Dangling;
        locked.completions.entries.retain_mut(|completion| {
            let is_own = completion.pair == pair.id;
            if is_own {
                pair.free(mem::replace(&mut completion.frees, Frees::Nothing));
            }
            !(is_own && leftovers == Leftovers::Discarded)
        });
        drop(locked);
        self.device.events.withdraw(self.raw() as usize);
        self.device.events.wait_for_acknowledgements(self.raw() as usize, "rdma_destroy_qp");
    }
}
