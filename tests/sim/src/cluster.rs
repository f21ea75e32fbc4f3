//! The target and the hosts, and the order in which their threads and the world take steps.

use std::collections::BTreeMap;
use std::mem;
use std::num::NonZeroU16;
use std::time::Duration;

use farblock::{Address, Host, Options, Policy, Uuid};
use farblock_fabric::{Endpoint, Timestamp};
use farblock_target_core::export::{NamespaceExport, ReservationStore, WriteCache};
use fastrand::Rng;

use crate::checks::Judge;
use crate::initiator::Subsystem;
use crate::target::Target;
use crate::workload::Application;
use crate::world::{self, Drive, Machine, Move, Shared, ThreadId, World};
use crate::{NQN, namespace, pool, subsystem};

pub const NAMESPACES: usize = 2;
pub const BLOCKS: usize = 48;
pub const LISTENERS: [&str; 4] =
    ["rdma://192.0.2.1", "tcp://192.0.2.1", "rdma://192.0.2.2", "tcp://192.0.2.2"];

/// Code that runs this long without the clock getting anywhere is going round in circles.
const MOST_STEPS: u64 = 3_000_000;

pub fn listener(index: usize) -> Endpoint {
    LISTENERS[index].parse::<Address>().unwrap().resolve().unwrap()[0]
}

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Worker(usize),
    Control(usize),
    Application(usize),
}

pub struct Cluster {
    pub world: Shared,
    pub rng: Rng,
    pub judge: Judge,
    /// `None` while it is down.
    pub target: Option<Target<Machine>>,
    /// From when it starts again, and whether it is then the same boot.
    pub restart: (Timestamp, bool),
    boot: u8,
    /// The epoch of every namespace's cache.
    epoch: u64,
    workers: usize,
    pub hosts: Vec<Subsystem<Machine>>,
    pub applications: Vec<Application>,
    /// Each thread, and until when it is paused.
    pub threads: BTreeMap<ThreadId, (Role, Timestamp)>,
    /// Listeners that have been made inaccessible, and what says that they have drained.
    pub draining: BTreeMap<usize, Box<dyn Fn() -> bool>>,
    pub steps: u64,
    moves: Vec<Move>,
    ready: Vec<Role>,
}

impl Cluster {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let write_back = [(); NAMESPACES].map(|()| rng.bool());
        let data = write_back.map(|forgets| {
            let mut drive = Drive::new(BLOCKS);
            (drive.forgets, drive.landings) = (forgets, Some(Vec::new()));
            drive
        });
        let stores = (1..=NAMESPACES as u128)
            .map(|id| Drive::holding(&ReservationStore::blank(Uuid::from_u128(id))));
        let world = World::new(rng.u64(..), data.into_iter().chain(stores).collect());
        world.borrow_mut().splits = rng.u8(..4) > 0;
        let mut cluster = Self {
            world,
            judge: Judge::new(write_back, rng.u8(..3) > 0),
            target: None,
            restart: (Timestamp::default(), false),
            boot: 0,
            epoch: 0,
            workers: rng.usize(1..=3),
            hosts: Vec::new(),
            applications: Vec::new(),
            threads: BTreeMap::new(),
            draining: BTreeMap::new(),
            steps: 0,
            moves: Vec::new(),
            ready: Vec::new(),
            rng,
        };
        cluster.start_target();
        (0..cluster.rng.usize(2..=3)).for_each(|_| cluster.add_host());
        cluster
    }

    pub fn now(&self) -> Timestamp {
        self.world.borrow().now
    }

    pub fn spawn(&mut self, role: Role) -> Machine {
        let machine = Machine::new(&self.world, pool(2));
        self.threads.insert(machine.id, (role, Timestamp::default()));
        machine
    }

    pub fn namespaces(&self) -> Vec<NamespaceExport> {
        let export = |index: usize| {
            let mut export = namespace(index as u32 + 1, index, BLOCKS);
            // One namespace makes hosts wait for each other as often as it can.
            if index == 0 {
                export.max_depth = NonZeroU16::MIN;
            }
            if self.judge.write_back[index] {
                export.write_cache = WriteCache::Back;
            }
            export
        };
        (0..NAMESPACES).map(export).collect()
    }

    fn start_target(&mut self) {
        // As `farblockd` does, it starts an epoch unless it knows that nothing has been lost.
        self.epoch += u64::from(!self.restart.1 || self.judge.has_faulty_drive);
        let namespaces = self.namespaces().into_iter().enumerate().map(|(index, mut export)| {
            let contents = self.world.borrow_mut().drives[NAMESPACES + index].sync_and_read();
            let store =
                ReservationStore::open(world::backend(NAMESPACES + index), &contents, export.uuid);
            let storage = export.storage.as_mut().unwrap();
            storage.reservations = Some(store.expect("no crash may damage a store"));
            storage.cache_epoch = self.epoch;
            export
        });
        let exports = vec![subsystem(namespaces.collect())];
        self.boot += u8::from(!self.restart.1);
        let machines = (0..self.workers).map(|index| self.spawn(Role::Worker(index))).collect();
        let listeners = Vec::from_iter((0..LISTENERS.len()).map(listener));
        let instance = [self.judge.is_farblock.into(); 16];
        self.target =
            Some(Target::with_instance(exports, [self.boot; 16], instance, &listeners, machines));
        self.world.borrow_mut().listening = true;
    }

    fn add_host(&mut self) {
        let (index, rng) = (self.hosts.len(), &mut self.rng);
        let count = rng.usize(1..=2);
        let paths = rng.choose_multiple(0..LISTENERS.len(), count);
        let deadline = (rng.u8(..5) == 0).then(|| Duration::from_millis(rng.u64(200..3000)));
        let options = Options::new()
            .keep_alive(Duration::from_millis(rng.u64(1000..3000)))
            .deadline(deadline)
            .depth(rng.choice([1, 2, 8, 128]).unwrap())
            .header_digest(rng.bool())
            .data_digest(rng.bool())
            .policy(
                rng.choice([Policy::Failover, Policy::RoundRobin, Policy::LeastQueueDepth])
                    .unwrap(),
            );
        let addresses = paths.iter().map(|&path| LISTENERS[path].parse().unwrap()).collect();
        let host = Host::from_id([index as u8 + 1; 16]);
        let machine = self.spawn(Role::Control(index));
        self.hosts.push(Subsystem::connect(
            machine,
            addresses,
            host,
            NQN.parse().unwrap(),
            options,
        ));
        self.judge.add_host(paths, deadline.is_some(), self.rng.bool());
    }

    /// Gives a host that has connected one more thread.
    pub fn add_application(&mut self, host: usize) {
        let application = self.application(host, self.applications.len());
        self.applications.push(application);
    }

    pub fn application(&mut self, host: usize, index: usize) -> Application {
        let machine = self.spawn(Role::Application(index));
        let mut queue = self.hosts[host].queue(machine);
        if self.judge.confirms(host) {
            queue.confirm_writes();
        }
        Application::new(host, queue)
    }

    /// Ends the target's process, or with `power_too` its machine.
    pub fn crash(&mut self, power_too: bool, down_for: Duration) {
        let workers = self.threads.extract_if(.., |_, (role, _)| matches!(role, Role::Worker(_)));
        workers.for_each(|(thread, _)| self.world.borrow_mut().kill(thread));
        let accepted = mem::take(&mut self.world.borrow_mut().accepted);
        drop((accepted, self.target.take()));
        self.draining.clear();
        self.restart = (self.now() + down_for, !power_too);
        let world = &mut *self.world.borrow_mut();
        world.listening = false;
        if power_too {
            world.lose_power();
        }
        self.judge.crashed(power_too.then_some(&world.drives));
    }

    /// One thread takes a turn, or the world makes a move. If none can, the clock goes on to when
    /// one can, or to `limit`.
    pub fn step(&mut self, limit: Timestamp) {
        self.steps += 1;
        assert!(self.steps < MOST_STEPS, "the cluster never comes to rest");
        let now = self.now();
        let is_down = self.target.is_none() && !self.world.borrow().disks_are_busy();
        if is_down && now >= self.restart.0 {
            return self.start_target();
        }
        self.moves.clear();
        self.ready.clear();
        let mut later = self.world.borrow_mut().moves(&mut self.moves).min(limit);
        if is_down {
            later = later.min(self.restart.0);
        }
        for (&thread, &(role, paused_until)) in &self.threads {
            let has_work =
                matches!(role, Role::Application(it) if self.applications[it].has_submitted);
            match paused_until.max(if has_work { now } else { self.world.borrow().due(thread) }) {
                due if due <= now => self.ready.push(role),
                due => later = later.min(due),
            }
        }
        let choices = self.moves.len() + self.ready.len();
        if choices == 0 {
            self.world.borrow_mut().now = later.max(now);
            return;
        }
        let choice = self.rng.usize(..choices);
        match self.moves.get(choice) {
            Some(&next) => self.make(next),
            None => self.turn(self.ready[choice - self.moves.len()]),
        }
        self.world.borrow_mut().now = now + Duration::from_micros(self.rng.u64(..20));
        let drained = self.draining.extract_if(.., |_, is_over| is_over());
        drained.for_each(|(listener, _)| self.judge.closed[listener] = true);
    }

    fn make(&mut self, next: Move) {
        let world = &mut *self.world.borrow_mut();
        world.make(next);
        for (namespace, drive) in world.drives[..NAMESPACES].iter_mut().enumerate() {
            drive
                .landings
                .as_mut()
                .unwrap()
                .drain(..)
                .for_each(|it| self.judge.landed(namespace, &it));
        }
        if let Some(target) = &self.target {
            world.accepted.drain(..).for_each(|it| target.deal(self.rng.usize(..self.workers), it));
        }
    }

    fn turn(&mut self, role: Role) {
        match role {
            Role::Worker(index) => self.target.as_mut().expect("it has threads").turn(index),
            Role::Control(index) => {
                if self.hosts[index].turn() {
                    self.threads
                        .retain(|_, (role, _)| !matches!(role, Role::Control(it) if *it == index));
                }
            }
            Role::Application(index) => self.applications[index].turn(&mut self.judge),
        }
    }

    /// Steps until `is_done`, for `span` at most. Says whether it is.
    pub fn run_until(&mut self, span: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let limit = self.now() + span;
        while !is_done(self) && self.now() < limit {
            self.step(limit);
        }
        is_done(self)
    }
}
