//! Choosing among paths, asking each only for what it offers, and carrying on when one fails.

use farblock::polled::{Operation, Queue, Subsystem};
use farblock::{Namespace, PathState, Policy, Status};
use farblock_nvme::admin::{AdminOpcode, Subject};
use farblock_nvme::nvm::{BlockRange, IoOpcode};
use farblock_nvme::{Text, identify};
use fastrand::Rng;
use zerocopy::FromBytes;

use crate::fake::{Asked, Fake, Limits, Pdu};
use crate::model::change;
use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{
    MIB, SECOND, TIMEOUT, assert_same, connect_by, connect_with_one_retry, finish, options,
    wait_until,
};

fn reads(fake: &Fake) -> usize {
    fake.seen(|it| it.is_io(IoOpcode::READ)).len()
}

/// A queue whose connections to all of `fakes` are up.
fn queue(fakes: &[Fake], policy: Policy) -> Queue {
    let addresses = Vec::from_iter(fakes.iter().map(|fake| fake.address().parse().unwrap()));
    let options = options().policy(policy).keep_alive(TIMEOUT);
    let subsystem = Subsystem::connect(&addresses, &NQN.parse().unwrap(), &options).unwrap();
    let mut queue = subsystem.queue().unwrap();
    wait_until("every path has a queue", || {
        queue.poll();
        fakes.iter().all(|fake| !fake.seen(Asked::connects_io_queue).is_empty())
    });
    // Those answers are in their sockets, so they are read no later than this one's.
    queue.submit(1, Operation::Flush, 0);
    next_result(&mut queue).unwrap();
    queue
}

fn submit_read(queue: &mut Queue) {
    let buffer = queue.buffer(512).unwrap();
    queue.submit(1, Operation::Read { offset: 0, buffer }, 0);
}

fn next_result(queue: &mut Queue) -> Result<u64, farblock::Error> {
    let mut done = None;
    wait_until("a completion", || {
        queue.poll();
        done = queue.completion();
        done.is_some()
    });
    done.unwrap().result
}

#[test]
fn each_policy_chooses_as_its_name_says_while_the_first_path_is_slow() {
    let shares = [
        (Policy::Failover, [12, 0, 0]),
        (Policy::RoundRobin, [4, 4, 4]),
        (Policy::LeastQueueDepth, [1, 5, 6]),
    ];
    for (policy, expected) in shares {
        let drive = Drive::new(1, MIB, 512);
        let fakes = [(); 3].map(|()| Fake::serving(&drive));
        fakes[0].script(|asked, answer| answer.retain(|_| !asked.is_io(IoOpcode::READ)));
        let (mut queue, mut completed) = (queue(&fakes, policy), 0);
        for sent in 1..=12 {
            submit_read(&mut queue);
            wait_until("the read is over, or stuck", || {
                queue.poll();
                completed += queue.completion().map_or(0, |done| done.result.map(|_| 1).unwrap());
                completed + reads(&fakes[0]) == sent
            });
        }
        wait_until("all are counted", || fakes.iter().map(reads).sum::<usize>() == 12);
        let mut found = fakes.each_ref().map(reads);
        found[1..].sort_unstable();
        assert_eq!(found, expected, "{policy:?}");
    }
}

#[test]
fn a_command_that_one_path_cannot_serve_takes_another() {
    use Status as S;
    for status in [S::ANA_TRANSITION, S::INTERNAL_PATH_ERROR, S::INVALID_NAMESPACE.permanent()] {
        let drive = Drive::new(1, MIB, 512);
        let fakes = [(); 2].map(|()| Fake::serving(&drive));
        fakes[0].script(move |asked, answer| {
            if asked.is_io(IoOpcode::READ) {
                *answer = vec![Pdu::response(asked.id(), status, 0)];
            }
        });
        let mut queue = queue(&fakes, Policy::Failover);
        submit_read(&mut queue);
        next_result(&mut queue).unwrap();
        wait_until("both were asked", || fakes.iter().all(|fake| reads(fake) > 0));
    }
}

#[test]
fn a_command_that_times_out_on_one_path_takes_another_although_the_first_comes_back() {
    let drive = Drive::new(1, MIB, 512);
    let fakes = [(); 2].map(|()| Fake::serving(&drive));
    fakes[0].script(|asked, answer| answer.retain(|_| !asked.is_io(IoOpcode::WRITE)));
    let options = options().queues(1).keep_alive(SECOND).deadline(Some(6 * SECOND));
    let disk = connect_with_one_retry(&fakes.each_ref().map(Fake::url), &options);
    wait_until("a write has been through both", || {
        finish(disk.write_at(0, vec![1; 512])).unwrap();
        !fakes[0].seen(|it| it.is_io(IoOpcode::WRITE)).is_empty()
    });
    wait_until("the first path is back", || disk.paths()[0].state == PathState::Live);
    (0..200).for_each(|_| finish(disk.write_at(0, vec![2; 512])).unwrap());
    assert_eq!(fakes[0].seen(|it| it.is_io(IoOpcode::WRITE)).len(), 1);
}

#[test]
fn a_namespace_offers_only_what_every_path_can_do() {
    let drive = Drive::new(1, MIB, 512);
    let (able, plain) =
        (Fake::serving(&drive), Fake::limited(&drive, Limits { queues: 8, transfer_bytes: 8192 }));
    able.script(|asked, answer| {
        if asked.identifies(Subject::CONTROLLER) {
            let identity = identify::Controller::mut_from_bytes(&mut answer[0].data).unwrap();
            identity.commands.set_write_zeroes(true);
            identity.commands.set_dataset_management(true);
        }
    });
    let disk = connect_by(&[able.url(), plain.url()], &options());
    wait_until("both work", || disk.paths().iter().all(|path| path.state == PathState::Live));
    let info = disk.info().unwrap();
    assert_eq!((info.can_write_zeroes, info.can_discard), (false, false));
    assert_eq!(info.max_transfer_bytes, 8192);
}

#[test]
fn write_zeroes_deallocates_only_where_the_namespace_offers_that() {
    for offered in [false, true] {
        let fake = Fake::serving(&Drive::new(1, MIB, 512));
        fake.script(move |asked, answer| {
            if asked.identifies(Subject::CONTROLLER) {
                let identity = identify::Controller::mut_from_bytes(&mut answer[0].data).unwrap();
                identity.commands.set_write_zeroes(true);
            } else if asked.identifies(Subject::NAMESPACE) {
                let namespace = identify::Namespace::mut_from_bytes(&mut answer[0].data).unwrap();
                namespace.deallocation.set_by_write_zeroes(offered);
            } else if asked.is_io(IoOpcode::WRITE_ZEROES) {
                let asks = asked.command.arguments::<BlockRange>().control.deallocate();
                let status = if asks == offered { Status::SUCCESS } else { Status::INVALID_FIELD };
                *answer = vec![Pdu::response(asked.id(), status, 0)];
            }
        });
        finish(connect_by(&[fake.url()], &options()).write_zeroes(0, 4096)).unwrap();
    }
}

#[test]
fn a_second_path_to_other_data_carries_nothing() {
    let (ours, theirs) = (Drive::new(1, MIB, 512), Drive::new(1, MIB, 512));
    let fakes = [Fake::serving(&ours), Fake::serving(&theirs)];
    let disk = connect_by(&fakes.each_ref().map(Fake::url), &options().policy(Policy::RoundRobin));
    wait_until("it is refused", || disk.paths()[1].state == PathState::Refused);
    (0..32).for_each(|block| finish(disk.write_at(block * 512, vec![1; 512])).unwrap());
    assert_same(&ours.contents()[..32 * 512], &[1; 32 * 512]);
    assert_same(&theirs.contents(), &vec![0; MIB]);
}

#[test]
fn writes_keep_their_order_while_each_path_goes_silent_in_turn() {
    for policy in [Policy::Failover, Policy::RoundRobin, Policy::LeastQueueDepth] {
        let target = Target::new();
        let relays = [Relay::to(&target), Relay::to(&target)];
        let options = options().keep_alive(SECOND).policy(policy);
        let disk = connect_with_one_retry(&relays.each_ref().map(|relay| relay.url(1)), &options);
        let (mut rng, mut model) = (Rng::with_seed(5), target.drive().contents());
        for (index, relay) in relays.iter().enumerate() {
            let mut writes = Vec::from_iter((0..30).map(|_| change(&disk, &mut model, &mut rng)));
            relay.hold();
            writes.extend((0..30).map(|_| change(&disk, &mut model, &mut rng)));
            writes.into_iter().try_for_each(finish).unwrap();
            wait_until("it is given up", || disk.paths()[index].state == PathState::Connecting);
            assert_same(&target.drive().contents(), &model);
            relay.lead_to(&target);
            wait_until("it is back", || disk.paths()[index].state == PathState::Live);
        }
    }
}

/// Has `fake` give this serial number, and this instance as a `farblockd` would.
fn introduce(fake: &Fake, serial: &'static str, instance: u8) {
    fake.script(move |asked, answer| {
        if asked.identifies(Subject::CONTROLLER) {
            let identity = identify::Controller::mut_from_bytes(&mut answer[0].data).unwrap();
            (identity.serial, identity.instance) = (Text::spaced(serial), [instance; 16]);
        }
    });
}

fn wait_for_states(disk: &Namespace, states: [PathState; 2]) {
    wait_until(&format!("the paths are {states:?}"), || {
        disk.paths().iter().map(|path| path.state).eq(states)
    });
}

#[test]
fn a_serial_number_may_change_but_not_away_from_that_of_another_path() {
    use PathState::{Live, Refused};
    let drive = Drive::new(1, MIB, 512);
    let fakes = ["a", "b"].map(|serial| {
        let fake = Fake::serving(&drive);
        introduce(&fake, serial, 0);
        fake
    });
    let relays = fakes.each_ref().map(|fake| Relay::to_port(fake.port));
    relays[1].cut();
    let disk = connect_by(&relays.each_ref().map(|relay| relay.url(1)), &options());
    for (path, serial, second) in [(1, "b", Refused), (0, "b", Live), (1, "c", Refused)] {
        introduce(&fakes[path], serial, 0);
        relays[path].lead_to_port(fakes[path].port);
        wait_for_states(&disk, [Live, second]);
    }
}

#[test]
fn the_only_path_is_refused_if_farblockd_comes_back_with_another_serial_number() {
    let drive = Drive::new(1, MIB, 512);
    let first = Target::serving(&[(NQN, &[&drive])]);
    // A subsystem's serial number follows from its place in this list.
    let copy = Target::serving(&[("nqn.2026-12.org.example:other", &[]), (NQN, &[&drive])]);
    let relay = Relay::to(&first);
    let disk = connect_by(&[relay.url(1)], &options());
    for (target, state) in [(&copy, PathState::Refused), (&first, PathState::Live)] {
        relay.lead_to(target);
        wait_until(&format!("the path is {state}"), || disk.paths()[0].state == state);
    }
}

#[test]
fn a_second_farblockd_gets_nothing_while_the_first_is_asked_and_all_once_that_is_lost() {
    let drive = Drive::new(1, MIB, 512);
    let fakes = [(); 2].map(|()| Fake::serving(&drive));
    introduce(&fakes[0], "pair", 1);
    introduce(&fakes[1], "pair", 2);
    let [old, new] = fakes.each_ref().map(|fake| Relay::to_port(fake.port));
    new.cut();
    // The successor comes first, so a write would take it if it could.
    let disk = connect_by(&[new.url(1), old.url(1)], &options().queues(1).keep_alive(TIMEOUT));
    fakes[0].script(|asked, answer| answer.retain(|_| !asked.is_admin(AdminOpcode::GET_LOG_PAGE)));
    new.lead_to_port(fakes[1].port);
    wait_for_states(&disk, [PathState::Inaccessible, PathState::Live]);

    let writes = |fake: &Fake| fake.seen(|it| it.is_io(IoOpcode::WRITE)).len();
    (0..8).for_each(|_| finish(disk.write_at(0, vec![1; 512])).unwrap());
    wait_until("all are counted", || writes(&fakes[0]) + writes(&fakes[1]) == 8);
    assert_eq!(writes(&fakes[1]), 0);
    old.cut();
    wait_for_states(&disk, [PathState::Live, PathState::Connecting]);
    finish(disk.write_at(0, vec![2; 512])).unwrap();
    assert_same(&drive.contents()[..512], &[2; 512]);
}
