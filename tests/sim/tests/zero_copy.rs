//! Over RDMA, neither end allocates memory for an I/O or copies its data.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;

use farblock::polled::{Buffer, Operation};
use farblock::{Address, Host, Options};
use farblock_sim::initiator::{Engine, Subsystem};
use farblock_sim::target::Target;
use farblock_sim::world::{BLOCK, Drive, Machine, Shared, World};
use farblock_sim::{Counting, NQN, namespace, pool, subsystem};

const IOS: usize = 640;
const BLOCKS: usize = 8192;

#[global_allocator]
static ALLOCATOR: Counting = Counting::new();

struct Rig {
    world: Shared,
    target: Target<Machine>,
    queue: Engine<Machine>,
    writes: bool,
    /// The buffers that are not in flight, and how many I/Os are still to start.
    idle: Vec<Buffer>,
    unsent: usize,
}

fn drive_queue(Rig { queue, writes, idle, unsent, .. }: &mut Rig) {
    while *unsent > 0
        && let Some(buffer) = idle.pop()
    {
        *unsent -= 1;
        let offset = (*unsent * buffer.len() % (BLOCKS * BLOCK)) as u64;
        let operation = match writes {
            true => Operation::Write { offset, buffer, durable: false },
            false => Operation::Read { offset, buffer },
        };
        queue.submit(1, operation, 0);
    }
    queue.wait_once(farblock_fabric::Timestamp::NEVER);
    while let Some(done) = queue.completion() {
        done.result.expect("nothing fails here");
        idle.extend(done.buffer);
    }
}

fn move_everything(world: &Shared, target: &Target<Machine>) {
    let (world, mut moves) = (&mut *world.borrow_mut(), Vec::new());
    while let Some(&next) = {
        moves.clear();
        world.moves(&mut moves);
        moves.first()
    } {
        world.make(next);
    }
    world.accepted.drain(..).for_each(|incoming| target.deal(0, incoming));
}

/// Does the I/Os, and says how often the two ends allocated.
fn run(rig: &mut Rig) -> usize {
    let turns: [fn(&mut Rig); 2] = [drive_queue, |rig| rig.target.turn(0)];
    let (depth, mut allocations) = (rig.idle.len(), 0);
    rig.unsent = IOS;
    while rig.unsent > 0 || rig.idle.len() < depth {
        for turn in turns {
            let before = ALLOCATOR.allocations();
            turn(rig);
            allocations += ALLOCATOR.allocations() - before;
            move_everything(&rig.world, &rig.target);
        }
    }
    allocations
}

/// Counts the allocations and the payload copies.
fn measure(writes: bool, bytes: usize, depth: usize) -> Result<(usize, isize), Box<dyn Error>> {
    let world = World::new(0, vec![Drive::new(BLOCKS)]);
    let machine = || Machine::new(&world, pool(16));
    let exports = vec![subsystem(vec![namespace(1, 0, BLOCKS)])];
    let address: Address = "rdma://192.0.2.1".parse()?;
    let mut target = Target::new(exports, [1; 16], &address.resolve()?, vec![machine()]);
    let (paths, host) = (vec![address], Host::from_id([1; 16]));
    let mut control = Subsystem::connect(machine(), paths, host, NQN.parse()?, Options::new());
    while control.connected().is_none() {
        control.turn();
        target.turn(0);
        move_everything(&world, &target);
    }
    let mut queue = control.queue(machine());
    let idle = Vec::from_iter((0..depth).map_while(|_| queue.buffer(bytes)));
    let owned = BTreeSet::from_iter(idle.iter().map(|buffer| buffer.as_ptr().addr()));
    let mut rig = Rig { world: world.clone(), target, queue, writes, idle, unsent: 0 };
    run(&mut rig);
    world.borrow_mut().touched = Some(Vec::new());
    let allocations = run(&mut rig);

    // Data is copied if a NIC uses other memory than the application's, or than the disk's.
    let touched = world.borrow_mut().touched.take().unwrap_or_default();
    let by = |who: &'static str| touched.iter().filter(move |it| it.0 == who).map(|it| it.1);
    assert!(["host NIC", "target NIC", "disk"].into_iter().all(|who| by(who).count() == IOS));
    let mut surplus = BTreeMap::<usize, isize>::new();
    for (who, sign) in [("target NIC", 1), ("disk", -1)] {
        by(who).for_each(|address| *surplus.entry(address).or_default() += sign);
    }
    let copies = by("host NIC").filter(|address| !owned.contains(address)).count() as isize
        + surplus.values().filter(|&&count| count > 0).sum::<isize>();
    Ok((allocations, copies))
}

#[test]
fn steady_io_allocates_nothing_and_copies_nothing() {
    for (bytes, depth) in [(4 << 10, 32), (128 << 10, 32), (4 << 10, 1)] {
        for writes in [false, true] {
            let counts = measure(writes, bytes, depth).unwrap();
            assert_eq!(counts, (0, 0), "{bytes} bytes at depth {depth}, writes: {writes}");
        }
    }
}
