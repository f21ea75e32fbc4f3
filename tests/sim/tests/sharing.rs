//! Caps and `max_depth`, end to end and in simulated time, so that the machine's speed plays no part.
//!
//! Real initiators keep a fixed number of commands queued at the real target. Its drive takes the
//! same time for every command, works on a fixed number of them at once, and queues the rest.

use std::num::{NonZeroU16, NonZeroU64};
use std::time::Duration;

use farblock::polled::{Buffer, Operation};
use farblock::{Address, Host, Options};
use farblock_fabric::{PoolSize, Timestamp};
use farblock_sim::initiator::{Engine, Subsystem};
use farblock_sim::target::Target;
use farblock_sim::world::{Drive, Machine, Shared, ThreadId, World};
use farblock_sim::{NQN, namespace, pool, subsystem};
use farblock_target_core::export::{Limits, NamespaceExport, SubsystemExport};

const KIB: usize = 1 << 10;
const BLOCKS: usize = 256;
const WORKERS: usize = 3;

/// The time that the drive takes for one command.
const SERVICE_TIME: Duration = Duration::from_millis(4);

/// The time that passes between two turns of a thread. A round trip takes about two.
const STEP: Duration = Duration::from_micros(200);

/// The depth at which the drive is saturated, unless a test says otherwise.
const DRIVE_DEPTH: u32 = 32;

const DEFAULT: u16 = NamespaceExport::DEFAULT_MAX_DEPTH.get();

/// One queue of one host, which sends a new command for each that ends.
#[derive(Clone, Copy)]
struct Load {
    host: u8,
    worker: usize,
    depth: usize,
    bytes: usize,
    writes: bool,
}

/// Reads of 4 KiB, on the worker with the host's number.
fn reads(host: u8, depth: usize) -> Load {
    Load { host, worker: host.into(), depth, bytes: 4 * KIB, writes: false }
}

struct Runner {
    load: Load,
    control: Subsystem<Machine>,
    queue: Engine<Machine>,
    idle: Vec<Buffer>,
    completed: u32,
    is_paused: bool,
}

impl Runner {
    fn turn(&mut self) {
        self.control.turn();
        self.queue.wait_once(Timestamp::NEVER);
        while let Some(done) = self.queue.completion() {
            done.result.unwrap();
            self.idle.extend(done.buffer);
            self.completed += 1;
        }
        while !self.is_paused
            && let Some(buffer) = self.idle.pop()
        {
            let operation = match self.load.writes {
                true => Operation::Write { offset: 0, buffer, durable: false },
                false => Operation::Read { offset: 0, buffer },
            };
            self.queue.submit(1, operation, 0);
        }
        self.queue.wait_once(Timestamp::NEVER);
    }
}

struct Rig {
    world: Shared,
    target: Target<Machine>,
    workers: Vec<ThreadId>,
    address: Address,
    runners: Vec<Runner>,
}

fn export(max_depth: u16) -> SubsystemExport {
    let mut namespace = namespace(1, 0, BLOCKS);
    namespace.max_depth = NonZeroU16::new(max_depth).unwrap();
    subsystem(vec![namespace])
}

impl Rig {
    fn new(transport: &str, export: SubsystemExport, drive_depth: u32, loads: &[Load]) -> Self {
        let world =
            World::new(0, vec![Drive::new(BLOCKS).with_pipeline(drive_depth, SERVICE_TIME)]);
        let address: Address = format!("{transport}://192.0.2.1").parse().unwrap();
        let size = PoolSize { transfer_bytes: 48 << 20, capsule_bytes: 16 << 20 };
        let machines = Vec::from_iter((0..WORKERS).map(|_| Machine::new(&world, size)));
        let workers = machines.iter().map(|machine| machine.id).collect();
        let target = Target::new(vec![export], [1; 16], &address.resolve().unwrap(), machines);
        let mut rig = Self { world, target, workers, address, runners: Vec::new() };
        loads.iter().for_each(|&load| rig.connect(load));
        rig.runners.iter_mut().for_each(|runner| runner.is_paused = false);
        rig
    }

    /// Adds a load, and pauses it once its queue has connected to its worker.
    fn connect(&mut self, load: Load) {
        let machine = || Machine::new(&self.world, pool(16));
        let (for_control, for_queue) = (machine(), machine());
        let (paths, host) = (vec![self.address.clone()], Host::from_id([load.host + 1; 16]));
        let options = Options::new().depth(255);
        let mut control =
            Subsystem::connect(for_control, paths, host, NQN.parse().unwrap(), options);
        while control.connected().is_none() {
            control.turn();
            self.step(load.worker);
        }
        let mut queue = control.queue(for_queue);
        let idle = (0..load.depth).map(|_| queue.buffer(load.bytes).unwrap()).collect();
        queue.submit(1, Operation::Flush, 0);
        while queue.completion().is_none() {
            control.turn();
            queue.wait_once(Timestamp::NEVER);
            self.step(load.worker);
        }
        self.runners.push(Runner { load, control, queue, idle, completed: 0, is_paused: true });
    }

    /// Runs the hosts, and each worker until it would sleep. New connections go to `worker`.
    fn step(&mut self, worker: usize) {
        let now = self.world.borrow().now;
        for (index, &thread) in self.workers.iter().enumerate() {
            while self.world.borrow().due(thread) <= now {
                self.target.turn(index);
            }
        }
        self.runners.iter_mut().for_each(Runner::turn);
        let (world, mut moves) = (&mut *self.world.borrow_mut(), Vec::new());
        world.now = world.now + STEP;
        loop {
            moves.clear();
            world.moves(&mut moves);
            let Some(&next) = moves.first() else { break };
            world.make(next);
        }
        world.accepted.drain(..).for_each(|incoming| self.target.deal(worker, incoming));
    }

    fn run(&mut self, span: Duration) {
        (0..span.as_micros() / STEP.as_micros()).for_each(|_| self.step(0));
    }

    /// Each load's commands in a second, once things have settled.
    fn rates(&mut self) -> Vec<f64> {
        const SPAN: Duration = Duration::from_millis(400);
        self.run(Duration::from_millis(100));
        self.runners.iter_mut().for_each(|runner| runner.completed = 0);
        self.run(SPAN);
        self.runners.iter().map(|it| f64::from(it.completed) / SPAN.as_secs_f64()).collect()
    }
}

/// The commands that a saturated drive does in a second.
fn capacity(drive_depth: u32) -> f64 {
    f64::from(drive_depth) / SERVICE_TIME.as_secs_f64()
}

/// What the first load gets of what the others get together, and how much of the drive all use.
fn share_and_total(
    transport: &str,
    max_depth: u16,
    drive_depth: u32,
    loads: &[Load],
) -> (f64, f64) {
    let rates = Rig::new(transport, export(max_depth), drive_depth, loads).rates();
    let total: f64 = rates.iter().sum();
    let (share, total) = (rates[0] / (total - rates[0]), total / capacity(drive_depth));
    println!("{transport}, max_depth {max_depth}: share {share:.2}, total {total:.2}");
    (share, total)
}

#[track_caller]
fn assert_near(actual: f64, expected: f64) {
    assert!((actual / expected - 1.0).abs() <= 0.03, "{actual} is not within 3% of {expected}");
}

#[test]
fn a_smaller_max_depth_evens_out_shares_until_it_leaves_the_drive_idle() {
    let measure =
        |depth| share_and_total("rdma", depth, DRIVE_DEPTH, &[reads(0, 16), reads(1, 128)]);
    let figures = [u16::MAX, 64, 48, 40, 32, 24].map(measure);
    assert!(figures.is_sorted_by(|a, b| a.0 <= b.0 && a.1 >= b.1 - 0.01), "{figures:?}");
    assert!(figures[0].0 < 0.15 && figures[0].1 > 0.97, "unlimited, depth decides the shares");
    assert!(figures[4].0 >= 0.8 && figures[4].1 >= 0.9, "tuned to the drive");
    assert!(figures[5].1 < 0.9, "below the drive's own depth");
}

#[test]
fn a_shallow_host_gets_half_of_a_deep_ones_share_and_the_total_holds() {
    let writes = |load| Load { writes: true, ..load };
    let long = |load| Load { bytes: 128 * KIB, ..load };
    for transport in ["rdma", "tcp"] {
        for (max_depth, drive_depth, shallow) in [(DEFAULT, 64, 32), (40, DRIVE_DEPTH, 16)] {
            for (drive_depth, loads) in [
                (drive_depth, [reads(0, shallow), reads(1, 128)]),
                (drive_depth, [reads(0, shallow), Load { worker: 0, ..reads(1, 128) }]),
                (drive_depth, [reads(0, 32), reads(1, 255)].map(writes)),
                (8, [reads(0, 8), reads(1, 64)].map(long)),
            ] {
                let (share, total) = share_and_total(transport, max_depth, drive_depth, &loads);
                assert!(share >= 0.5 && total >= 0.9, "share {share}, total {total}");
            }
        }
    }
}

#[test]
fn a_host_gains_nothing_by_using_more_workers() {
    let deep = |worker| Load { worker, ..reads(1, 64) };
    let (share, total) =
        share_and_total("rdma", 36, DRIVE_DEPTH, &[reads(0, 64), deep(0), deep(1), deep(2)]);
    assert_near(share, 1.0);
    assert!(total >= 0.9);
}

#[test]
fn max_depth_binds_only_while_several_hosts_compete_and_changes_at_once() {
    let mut rig = Rig::new("rdma", export(8), 64, &[reads(0, 128), reads(1, 128)]);
    let total = |rig: &mut Rig| rig.rates().iter().sum::<f64>();
    assert!(total(&mut rig) <= capacity(8));
    rig.target.reconfigure(vec![export(16)]);
    assert!((capacity(14)..=capacity(16)).contains(&total(&mut rig)));
    rig.runners[1].is_paused = true;
    assert_near(total(&mut rig), capacity(64));
}

#[test]
fn a_host_that_asks_for_little_leaves_the_rest_to_the_other() {
    let (_, total) = share_and_total("rdma", DEFAULT, DRIVE_DEPTH, &[reads(0, 1), reads(1, 128)]);
    assert_near(total, 1.0);
}

#[test]
fn a_stalled_path_does_not_keep_its_hosts_part_of_the_depth() {
    let stalled = Load { bytes: 64 * KIB, writes: true, ..reads(0, 64) };
    let mut rig = Rig::new("tcp", export(8), 8, &[stalled, reads(0, 16), reads(1, 16)]);
    rig.run(Duration::from_millis(50));
    // Its writes are asked for their data, which never comes.
    let _stalled = rig.runners.remove(0);
    rig.run(Duration::from_secs(1));
    let rates = rig.rates();
    assert!(rates[0] >= 0.8 * rates[1], "{rates:?}");
}

/// Caps that each allow 2000 commands of 4 KiB in a second.
fn caps() -> [Limits; 2] {
    let (mut iops, mut bandwidth) = (Limits::NONE, Limits::NONE);
    iops.iops = NonZeroU64::new(2000);
    bandwidth.bytes_per_second = NonZeroU64::new(2000 * 4096);
    [iops, bandwidth]
}

#[test]
fn a_namespaces_cap_is_reached_but_not_passed_and_is_shared_equally() {
    for (transport, limits) in ["rdma", "tcp"].into_iter().zip(caps()) {
        let mut export = export(DEFAULT);
        export.namespaces[0].limits = limits;
        let deep = |worker| Load { worker, writes: true, ..reads(1, 128) };
        let rates =
            Rig::new(transport, export, DRIVE_DEPTH, &[reads(0, 8), deep(0), deep(1)]).rates();
        assert_near(rates.iter().sum(), 2000.0);
        assert_near(rates[0], 1000.0);
    }
}

#[test]
fn a_hosts_cap_is_reached_but_not_passed_by_all_of_its_controllers_together() {
    for (transport, limits) in ["tcp", "rdma"].into_iter().zip(caps()) {
        let mut export = export(DEFAULT);
        export.host_limits.each = limits;
        let loads = [reads(0, 64), Load { worker: 2, ..reads(0, 64) }, reads(1, 64)];
        let rates = Rig::new(transport, export, DRIVE_DEPTH, &loads).rates();
        assert_near(rates[0] + rates[1], 2000.0);
        assert_near(rates[2], 2000.0);
    }
}
