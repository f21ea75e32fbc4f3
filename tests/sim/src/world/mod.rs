//! Everything below the seam: threads, clock, networks and drives.
//!
//! A [`Machine`] only queues what it is asked to do. Whoever owns the [`World`] decides when each
//! of those things happens, by taking its [`Move`]s.

mod backend;
mod drives;
mod machine;
mod sockets;
mod verbs;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;

use farblock_fabric::io::{ConnId, ConnectionEvent, Event, Incoming};
use farblock_fabric::{Buf, Endpoint, Pool, PoolSize, Purpose, Timestamp};
use fastrand::Rng;
use slab::Slab;

pub use self::backend::backend;
pub use self::drives::{BLOCK, Drive, Landing, Sector};
pub use self::machine::Machine;

/// A simulated thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ThreadId(usize);

/// A connection on either transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    /// TCP.
    Stream(usize),
    /// RDMA.
    Pairs(usize),
}

/// Something that can happen next.
#[derive(Clone, Copy, Debug)]
pub enum Move {
    /// A connection carries something from its host (0) or its target (1).
    Carry(Wire, usize),
    /// A disk operation gets on.
    Disk(usize),
}

#[derive(Default)]
struct Bell(AtomicBool);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

struct Thread {
    pool: Pool,
    events: VecDeque<Event>,
    bell: Arc<Bell>,
    /// When it has something to do without an event.
    due: Timestamp,
    alive: bool,
}

impl Thread {
    fn allocate(&mut self, purpose: Purpose, bytes: usize) -> Option<Buf> {
        loop {
            match self.pool.take(purpose, bytes) {
                None => _ = self.pool.grow(purpose)?,
                buffer => return buffer,
            }
        }
    }
}

/// The state that all machines share.
pub struct World {
    /// The clock.
    pub now: Timestamp,
    /// The one source of chance.
    pub rng: Rng,
    /// Whether bytes and blocks move in pieces.
    pub splits: bool,
    /// Whether connections are taken.
    pub listening: bool,
    /// Connections that a listener has taken and no worker has yet.
    pub accepted: VecDeque<Incoming<Machine>>,
    /// See [`backend()`].
    pub drives: Vec<Drive>,
    /// If it is set, what a NIC or disk has touched: who, and the address of the memory.
    pub touched: Option<Vec<(&'static str, usize)>>,
    this: Weak<RefCell<Self>>,
    threads: Vec<Thread>,
    streams: Vec<sockets::Stream>,
    pairs: Vec<verbs::Pairs>,
    /// The connections that either end still has, and until when each carries nothing.
    wires: Vec<(Wire, Timestamp)>,
    operations: Slab<drives::Operation>,
}

/// The world, as machines hold it.
pub type Shared = Rc<RefCell<World>>;

impl World {
    /// A world with these drives, and nothing else yet.
    pub fn new(seed: u64, drives: Vec<Drive>) -> Shared {
        Rc::new_cyclic(|this| {
            RefCell::new(Self {
                this: this.clone(),
                now: Timestamp(1_000_000_000),
                rng: Rng::with_seed(seed),
                splits: false,
                listening: true,
                accepted: VecDeque::new(),
                drives,
                touched: None,
                threads: Vec::new(),
                streams: Vec::new(),
                pairs: Vec::new(),
                wires: Vec::new(),
                operations: Slab::new(),
            })
        })
    }

    fn spawn(&mut self, size: PoolSize) -> ThreadId {
        let pool = Pool::new(size).expect("address space for a pool");
        pool.use_huge_pages(false);
        let (events, bell, due) = Default::default();
        self.threads.push(Thread { pool, events, bell, due, alive: true });
        ThreadId(self.threads.len() - 1)
    }

    /// When a thread next has something to do, if nothing happens to it before.
    pub fn due(&self, ThreadId(thread): ThreadId) -> Timestamp {
        let Thread { events, bell, due, .. } = &self.threads[thread];
        if events.is_empty() && !bell.0.load(Relaxed) { *due } else { Timestamp::default() }
    }

    /// The memory that a thread's buffers hold.
    pub fn used_bytes(&self, ThreadId(thread): ThreadId) -> usize {
        self.threads[thread].pool.used_bytes()
    }

    /// Ends a thread at once. Its connections close, and its disk operations go on.
    pub fn kill(&mut self, thread: ThreadId) {
        self.threads[thread.0].alive = false;
        self.threads[thread.0].events.clear();
        self.streams.iter_mut().for_each(|stream| stream.abandon(thread));
        self.pairs.iter_mut().for_each(|pairs| pairs.abandon(thread));
    }

    /// Adds to `moves` all that can happen now, and says when something else can.
    pub fn moves(&mut self, moves: &mut Vec<Move>) -> Timestamp {
        let mut later = Timestamp::NEVER;
        let mut offer = |next, from: Timestamp| match from <= self.now {
            true => moves.push(next),
            false => later = later.min(from),
        };
        self.wires.retain(|&(wire, _)| match wire {
            Wire::Stream(index) => self.streams[index].is_in_use(),
            Wire::Pairs(index) => self.pairs[index].is_in_use(),
        });
        for &(wire, stalled_until) in &self.wires {
            for side in 0..2 {
                let from = match wire {
                    Wire::Stream(index) => {
                        self.streams[index].has_cargo(side).then_some(stalled_until)
                    }
                    Wire::Pairs(index) => self.pairs[index].ready_at(side, stalled_until),
                };
                from.into_iter().for_each(|from| offer(Move::Carry(wire, side), from));
            }
        }
        for (index, operation) in &self.operations {
            offer(Move::Disk(index), operation.not_before);
        }
        later
    }

    /// Makes one of those happen.
    pub fn make(&mut self, next: Move) {
        match next {
            Move::Carry(Wire::Stream(index), side) => self.carry_bytes(index, side),
            Move::Carry(Wire::Pairs(index), side) => self.carry_work(index, side),
            Move::Disk(index) => self.advance_operation(index),
        }
    }

    /// The connections that are in use, and where each leads.
    pub fn wires(&self) -> Vec<(Wire, Endpoint)> {
        let describe = |&(wire, _): &(Wire, Timestamp)| match wire {
            Wire::Stream(index) => (wire, self.streams[index].to),
            Wire::Pairs(index) => (wire, self.pairs[index].to),
        };
        self.wires.iter().map(describe).collect()
    }

    /// Makes a connection carry nothing before `until`. What it holds comes afterwards.
    pub fn stall(&mut self, wire: Wire, until: Timestamp) {
        self.wires.iter_mut().filter(|it| it.0 == wire).for_each(|it| it.1 = until);
    }

    /// Makes one end find its connection broken. The other hears of it after what is on its way.
    pub fn reset(&mut self, wire: Wire, side: usize) {
        match wire {
            Wire::Stream(index) => self.reset_stream(index, side),
            Wire::Pairs(index) => self.fail_pair(index, side),
        }
    }

    fn tell(&mut self, to: Option<(ThreadId, ConnId)>, event: ConnectionEvent) {
        if let Some((thread, owner)) = to {
            self.deliver(thread, Event::Connection(owner, event));
        }
    }

    fn deliver(&mut self, ThreadId(thread): ThreadId, event: Event) {
        if self.threads[thread].alive {
            self.threads[thread].events.push_back(event);
        }
    }

    fn touch(&mut self, who: &'static str, memory: &[u8]) {
        self.touched.iter_mut().for_each(|touched| touched.push((who, memory.as_ptr().addr())));
    }

    /// How much of `most` moves in one step.
    fn portion(&mut self, most: usize) -> usize {
        match self.rng.u8(..4) {
            _ if !self.splits || most <= 1 => most,
            0 => self.rng.usize(1..=most.min(80)),
            1 => self.rng.usize(1..=most),
            _ => most,
        }
    }
}

/// What the target takes for a host's address.
fn peer_of(to: Endpoint) -> Endpoint {
    Endpoint { socket: ([192, 0, 2, 99], 1).into(), ..to }
}
