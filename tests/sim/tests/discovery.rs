//! Reading a long discovery log, in simulated time.

use std::collections::BTreeSet;
use std::time::Duration;

use farblock::{Address, DiscoveryEntry, EntryKind, Error, Host, Options};
use farblock_sim::target::Target;
use farblock_sim::world::{Machine, World};
use farblock_sim::{NQN, initiator, pool};
use farblock_target_core::export::{Access, SubsystemExport};

const SUBSYSTEMS: usize = 2048;

/// Well past the initiator's own limit, so that a hang fails the test.
const DEADLINE: Duration = Duration::from_secs(300);

fn nqn(index: usize) -> String {
    format!("{NQN}-{index}")
}

/// Reads the log while `step` passes between any two turns. Gives the outcome, and the time taken.
fn discover(step: Duration) -> (Result<Vec<DiscoveryEntry>, Error>, Duration) {
    let world = World::new(0, Vec::new());
    let machine = || Machine::new(&world, pool(16));
    let exports = Vec::from_iter((0..SUBSYSTEMS).map(|index| {
        let nqn = nqn(index).parse().unwrap();
        SubsystemExport::new(nqn, index.to_string(), Access::AnyHost, Vec::new())
    }));
    let address: Address = "tcp://192.0.2.1".parse().unwrap();
    let mut target = Target::new(exports, [1; 16], &address.resolve().unwrap(), vec![machine()]);
    let options = Options::new().host(Host::from_id([1; 16]));
    let mut discovery = initiator::discover(machine(), address, &options);
    let start = world.borrow().now;
    loop {
        let elapsed = world.borrow().now.since(start);
        assert!(elapsed < DEADLINE, "discovery has not ended");
        if let Some(outcome) = discovery.poll() {
            return (outcome, elapsed);
        }
        target.turn(0);
        let (world, mut moves) = (&mut *world.borrow_mut(), Vec::new());
        world.now = world.now + step;
        loop {
            moves.clear();
            world.moves(&mut moves);
            let Some(&next) = moves.first() else { break };
            world.make(next);
        }
        world.accepted.drain(..).for_each(|incoming| target.deal(0, incoming));
    }
}

#[test]
fn a_long_log_is_read_whole() {
    let (entries, _) = discover(Duration::from_millis(1));
    let storage = entries.unwrap().into_iter().filter(|entry| entry.kind == EntryKind::Storage);
    let names = Vec::from_iter(storage.map(|entry| entry.nqn.to_string()));
    assert_eq!(names.len(), SUBSYSTEMS);
    assert_eq!(BTreeSet::from_iter(names), BTreeSet::from_iter((0..SUBSYSTEMS).map(nqn)));
}

#[test]
fn a_log_that_comes_too_slowly_is_given_up_after_a_minute_and_not_called_silent() {
    let (outcome, elapsed) = discover(Duration::from_millis(300));
    let Err(Error::Unreachable { reason, .. }) = outcome else {
        panic!("after {elapsed:?}: {:?}", outcome.map(|entries| entries.len()));
    };
    assert_eq!(
        reason,
        "its discovery log takes more than 60 s to read. Check the target's load, or name the \
         subsystem"
    );
    assert!((Duration::from_secs(60)..=Duration::from_secs(75)).contains(&elapsed), "{elapsed:?}");
}
