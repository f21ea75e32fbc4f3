//! The real target in the simulator's world, where time passes only when nothing else can happen.

use std::time::Duration;

use farblock_fabric::io::{Incoming, Io, Sockets};
use farblock_fabric::{Endpoint, Timestamp, Transport};
use farblock_nvme::fabrics::{
    ANY_CONTROLLER, Configuration, Connect, ConnectData, FabricsType, Property,
};
use farblock_nvme::{Command, Direction};
use farblock_sim::pool;
use farblock_sim::target::Target;
use farblock_sim::world::{Drive, Machine, Move, Shared, ThreadId, World};
use farblock_target_core::AnaState;
use farblock_target_core::export::SubsystemExport;
use zerocopy::IntoBytes;

use crate::line::{Exchange, Line};

/// Code that takes this many steps is going round in circles.
const MOST_STEPS: usize = 2_000_000;

/// The name of a host, where one is enough.
pub const HOST: &str = "nqn.2026-12.org.example:host";

/// Those that an operator can set.
pub const ANA_STATES: [AnaState; 3] =
    [AnaState::Optimized, AnaState::NonOptimized, AnaState::Inaccessible];

/// Where the target listens. Like every address here, it exists only in the simulator.
pub fn listener(transport: Transport) -> Endpoint {
    Endpoint { transport, socket: ([192, 0, 2, 1], 4420).into() }
}

/// The data of a Connect.
pub fn caller(host: &str, id: u8, subsystem: &str, controller: u16) -> ConnectData {
    ConnectData::new(&host.parse().unwrap(), [id; 16], &subsystem.parse().unwrap(), controller)
}

/// The arguments of a Connect.
pub fn queue(id: u16, depth: u16) -> Connect {
    let mut connect = Connect::default();
    (connect.queue_id, connect.depth_less_one) = (id.into(), (depth - 1).into());
    connect
}

/// The command that enables a controller.
pub fn enable() -> Command {
    let value = Configuration::STANDARD.with_enable(true).value();
    FabricsType::PROPERTY_SET.command(Property::new(Property::CONFIGURATION, value.into()))
}

pub struct Stage {
    pub world: Shared,
    pub target: Target<Machine>,
    workers: Vec<ThreadId>,
    /// The machine of the `lines`.
    pub machine: Machine,
    pub lines: Vec<Line>,
    /// New connections to other addresses than the target's.
    pub strays: Vec<Incoming<Machine>>,
    moves: Vec<Move>,
    steps: usize,
}

impl Stage {
    /// The lowest bit of `setting` gives a second worker, and the next moves bytes in pieces.
    pub fn new(setting: u8, drives: Vec<Drive>, exports: Vec<SubsystemExport>) -> Self {
        let world = World::new(setting.into(), drives);
        world.borrow_mut().splits = setting & 2 != 0;
        let machines = Vec::from_iter((0..=setting & 1).map(|_| Machine::new(&world, pool(2))));
        let listeners = [Transport::Tcp, Transport::Rdma].map(listener);
        Self {
            workers: machines.iter().map(|machine| machine.id).collect(),
            target: Target::new(exports, [1; 16], &listeners, machines),
            machine: Machine::new(&world, pool(1)),
            world,
            lines: Vec::new(),
            strays: Vec::new(),
            moves: Vec::new(),
            steps: 0,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.world.borrow().now
    }

    /// Makes one thing happen and gives the present, or else says when something can.
    fn step(&mut self) -> Timestamp {
        let (now, mut world) = (self.now(), self.world.borrow_mut());
        self.moves.clear();
        let later = world.moves(&mut self.moves);
        let (due, worker) = self.workers.iter().map(|&it| world.due(it)).zip(0..).min().unwrap();
        if world.due(self.machine.id) <= now && world.rng.bool() {
            drop(world);
            self.pump();
        } else if due <= now && (self.moves.is_empty() || world.rng.bool()) {
            drop(world);
            self.target.turn(worker);
        } else if !self.moves.is_empty() {
            let choice = world.rng.usize(..self.moves.len());
            world.make(self.moves[choice]);
            if let Some(incoming) = world.accepted.pop_front() {
                match incoming.local == listener(incoming.local.transport) {
                    true => self.target.deal(world.rng.usize(..self.workers.len()), incoming),
                    false => self.strays.push(incoming),
                }
            }
        } else {
            return later.min(due).min(world.due(self.machine.id));
        }
        now
    }

    fn pump(&mut self) {
        while self.machine.event().is_some() {}
        self.machine.poll(Timestamp::NEVER);
        self.lines.iter_mut().for_each(|line| line.pump(&mut self.machine));
    }

    /// Lets `span` pass, and then all come to rest. `others` does as [`Self::step`] does.
    pub fn run_with(&mut self, span: Duration, mut others: impl FnMut(&mut Self) -> Timestamp) {
        let limit = self.now() + span;
        self.pump();
        loop {
            self.steps += 1;
            assert!(self.steps < MOST_STEPS, "it never comes to rest");
            // Both are asked, and both again if either has done something.
            let (now, next) = (self.now(), others(self).min(self.step()));
            if next > now && next > limit {
                return self.world.borrow_mut().now = limit.max(now);
            }
            self.world.borrow_mut().now = next.max(now + Duration::from_nanos(100));
        }
    }

    pub fn run(&mut self, span: Duration) {
        self.run_with(span, |_| Timestamp::NEVER);
    }

    /// A new line, which has sent nothing yet.
    pub fn dial(&mut self) -> usize {
        let socket = self
            .machine
            .connect_socket(listener(Transport::Tcp).socket, Default::default(), 0)
            .unwrap();
        self.lines.push(Line::new(socket));
        self.lines.len() - 1
    }

    /// Sends a command with `data`, or with room for as much, and waits for its answer.
    pub fn call(&mut self, line: usize, command: Command, data: &[u8]) -> Option<Exchange> {
        let in_capsule = command.direction() == Direction::ToTarget && data.len() <= 8192;
        self.lines[line].submit(command, data.len() as u32, data, in_capsule);
        let id = self.lines[line].open.last().unwrap().0.id;
        for pause in [0, 1, 1000] {
            self.run(Duration::from_millis(pause));
            if let Some(answer) = self.lines[line].answered.pop_if(|it| it.command.id == id) {
                return Some(answer);
            }
        }
        None
    }

    /// The same, for a command that must succeed.
    pub fn demand(&mut self, line: usize, command: Command, data: &[u8]) -> Exchange {
        let answer = self.call(line, command, data).expect("a healthy host has no answer");
        assert!(answer.completion.status().is_success(), "{}", answer.completion.status());
        answer
    }

    /// Connects a host as it should be done, and gives the line of its I/O queue.
    pub fn attach(&mut self, host: &str, id: u8, subsystem: &str) -> usize {
        let (mut controller, mut line) = (ANY_CONTROLLER, 0);
        for queue_id in [0, 1] {
            line = self.dial();
            self.lines[line].greet(0, 0);
            let data = caller(host, id, subsystem, controller);
            let connect = FabricsType::CONNECT.command(queue(queue_id, 32));
            controller = self.demand(line, connect, data.as_bytes()).completion.result.get() as u16;
            if queue_id == 0 {
                self.demand(line, enable(), &[]);
            }
        }
        line
    }

    /// Closes every line. The target must then let go of every buffer, and go to sleep for good.
    pub fn finish(&mut self) {
        self.lines.iter_mut().for_each(|line| line.pipe.close(&mut self.machine));
        self.run(Duration::from_secs(300));
        let mut world = self.world.borrow_mut();
        for &worker in &self.workers {
            assert_eq!(world.used_bytes(worker), 0, "a buffer has not come back");
            assert_eq!(world.due(worker), Timestamp::NEVER, "a queue has outlived its connection");
        }
        world.moves(&mut Vec::new());
        assert_eq!(world.wires(), [], "a connection is still open");
    }
}
