//! What one I/O costs each end over simulated verbs: instructions, allocations and payload copies.
//!
//! With no arguments it runs itself under callgrind for each work, and prints a table.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::process::Command;
use std::{env, hint};

use farblock::polled::{Buffer, Operation};
use farblock::{Address, Host, Options};
use farblock_sim::initiator::{Engine, Subsystem};
use farblock_sim::target::Target;
use farblock_sim::world::{BLOCK, Drive, Machine, Shared, World};
use farblock_sim::{Counting, NQN, namespace, pool, subsystem};

const IOS: usize = 3200;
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

/// Callgrind counts within this function, or within the next.
#[inline(never)]
fn counted_target(rig: &mut Rig) {
    hint::black_box("target");
    rig.target.turn(0);
}

#[inline(never)]
fn counted_initiator(rig: &mut Rig) {
    hint::black_box("initiator");
    drive_queue(rig);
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

/// Does the I/Os, and says how often the turns allocated.
fn run(rig: &mut Rig, turns: [fn(&mut Rig); 2]) -> usize {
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

/// Prints the allocations and the payload copies.
fn measure(writes: bool, bytes: usize, depth: usize) -> Result<(), Box<dyn Error>> {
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
    run(&mut rig, [drive_queue, |rig| rig.target.turn(0)]);
    world.borrow_mut().touched = Some(Vec::new());
    let allocations = run(&mut rig, [counted_initiator, counted_target]);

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
    println!("{} | {}", allocations as f64 / IOS as f64, copies as f64 / IOS as f64);
    Ok(())
}

/// The instructions of one end for each I/O, and what `measure` printed.
fn count(end: &str, work: &[String]) -> Result<(usize, String), Box<dyn Error>> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg(format!("--toggle-collect=*counted_{end}*"))
        .arg(env::current_exe()?)
        .args(work)
        .output()
        .map_err(|error| format!("cannot run valgrind: {error}"))?;
    let log = String::from_utf8(output.stderr)?;
    let total = log.split("Collected :").nth(1).filter(|_| output.status.success());
    let total: usize = total.and_then(|it| it.split_whitespace().next()).ok_or(&*log)?.parse()?;
    Ok((total / IOS, String::from_utf8(output.stdout)?))
}

fn main() -> Result<(), Box<dyn Error>> {
    if let [verb, kibibytes, depth] = &Vec::from_iter(env::args().skip(1))[..] {
        return measure(verb == "write", kibibytes.parse::<usize>()? << 10, depth.parse()?);
    }
    println!("| Work | Target's instructions | Initiator's | Allocations | Payload copies |");
    println!("|---|--:|--:|--:|--:|");
    for (kibibytes, depth) in [(4, 32), (128, 32), (4, 1)] {
        for verb in ["read", "write"] {
            let work = [verb.to_owned(), kibibytes.to_string(), depth.to_string()];
            let ((target, rest), (initiator, _)) =
                (count("target", &work)?, count("initiator", &work)?);
            println!(
                "| {kibibytes}K {verb}, depth {depth} | {target} | {initiator} | {} |",
                rest.trim()
            );
        }
    }
    Ok(())
}
