//! Losing the only path: what is held, what fails, and what may have changed afterwards.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use farblock::{Command, Error, Namespace, PathState, Status};
use farblock_nvme::fabrics::FabricsType;
use farblock_nvme::nvm::IoOpcode;
use futures_lite::future::poll_once;

use crate::fake::{Asked, Fake, Limits, Pdu};
use crate::model::{Started, start};
use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{
    MIB, SECOND, assert_same, connect, connect_with_one_retry, finish, noise, options, wait_until,
};

#[test]
fn tries_come_ever_more_slowly_and_without_a_deadline_io_waits_for_them() {
    let target = Target::new();
    let relay = Relay::to(&target);
    let brief = Duration::from_millis(300);
    let disk = connect_with_one_retry(
        &[relay.url(1)],
        &options().queues(1).deadline(None).keep_alive(brief),
    );
    finish(disk.write_at(0, "old")).unwrap();
    relay.cut();
    let before = relay.arrivals().len();
    let mut write = start(disk.write_at(0, "new"));
    wait_until("seven tries", || relay.arrivals().len() >= before + 7);
    // The pauses double from 50 ms, so the sixth is 1.6 s at least.
    let tries = &relay.arrivals()[before..];
    assert!(tries[6] - tries[0] > 2 * SECOND, "{tries:?}");
    assert!(finish(poll_once(&mut write)).is_none());
    assert_eq!(disk.paths()[0].state, PathState::Connecting);

    relay.lead_to(&target);
    finish(write).unwrap();
    assert_eq!(&target.drive().contents()[..3], b"new");
}

fn one_of_each_call(disk: &Namespace) -> Vec<Started<'_>> {
    let command =
        |opcode, dword: u32| Command::new(opcode, 0, [dword, 0, 0, 0, 0, 0].map(Into::into));
    vec![
        start(async { disk.read_at(0, 3 * MIB).await.map(drop) }),
        start(disk.write_at(0, vec![1; 3 * MIB])),
        start(disk.write_durable_at(3 * MIB as u64 + 1, "part of a block")),
        start(disk.write_zeroes(4 << 20, 4096)),
        start(disk.discard(5 << 20, 4096)),
        start(disk.flush()),
        start(async move { disk.io_command(command(2, 0), vec![0; 4096]).await.map(drop) }),
        start(async move { disk.admin_command(command(6, 1), vec![0; 4096]).await.map(drop) }),
    ]
}

#[test]
fn with_the_target_gone_every_call_fails_at_its_deadline_and_not_before() {
    for lose in [Relay::cut, Relay::hold] {
        let target = Target::new();
        let relay = Relay::to(&target);
        let disk = connect_with_one_retry(
            &[relay.url(1)],
            &options().deadline(Some(2 * SECOND)).keep_alive(SECOND),
        );
        wait_until("every call works", || {
            one_of_each_call(&disk).into_iter().all(|it| finish(it).is_ok())
        });
        let lost = Instant::now();
        lose(&relay);
        for (index, call) in one_of_each_call(&disk).into_iter().enumerate() {
            match finish(call) {
                Err(Error::Deadline { after, .. }) => assert_eq!(after, 2 * SECOND),
                // A raw command is never sent twice.
                Err(Error::Unreachable { .. }) if index >= 6 => {}
                other => panic!("call {index}: {other:?}"),
            }
            // An outage counts from the unanswered keep-alive, which may have been under way.
            assert!(lost.elapsed() > SECOND);
        }
        for call in one_of_each_call(&disk) {
            assert!(matches!(finish(call), Err(Error::Deadline { .. })));
        }
        disk.close();
    }
}

#[test]
fn a_target_may_come_back_with_fewer_queues_and_smaller_transfers() {
    let drive = Drive::new(1, 4 * MIB, 512);
    let (roomy, cramped) =
        (Fake::serving(&drive), Fake::limited(&drive, Limits { queues: 1, transfer_bytes: 8192 }));
    let relay = Relay::to_port(roomy.port);
    let disk = connect_with_one_retry(&[relay.url(1)], &options().queues(3).keep_alive(SECOND));
    let data = noise(1, 4 * MIB);

    // These are cut to the first target's size, and then left unanswered.
    roomy.script(|asked, answer| answer.retain(|_| !asked.is_io(IoOpcode::WRITE)));
    let quarters = data.chunks(MIB).zip((0..).step_by(MIB));
    let writes = Vec::from_iter(quarters.map(|(part, at)| start(disk.write_at(at, part.to_vec()))));
    wait_until("all are in flight", || roomy.seen(|it| it.is_io(IoOpcode::WRITE)).len() >= 32);
    relay.lead_to_port(cramped.port);
    writes.into_iter().try_for_each(finish).unwrap();

    assert_same(&drive.contents(), &data);
    assert_same(&finish(disk.read_at(0, 4 * MIB)).unwrap(), &data);
    assert_eq!(disk.info().unwrap().max_transfer_bytes, 8192);
    let writers = cramped.seen(|it| it.is_io(IoOpcode::WRITE));
    assert!(BTreeSet::from_iter(writers.iter().map(|it| it.controller)).len() >= 3);
}

#[test]
fn a_target_that_refuses_more_controllers_is_not_hammered() {
    let fake = Fake::limited(&Drive::new(1, MIB, 512), Limits { queues: 1, ..Limits::default() });
    let is_admin_connect =
        |it: &Asked| it.queue == 0 && it.command.fabrics_type() == Some(FabricsType::CONNECT);
    fake.script(move |asked, answer| {
        if is_admin_connect(asked) && asked.controller > 1 {
            *answer = vec![Pdu::response(asked.id(), Status::CONNECT_BUSY, 0)];
        }
    });
    let started = Instant::now();
    let _disk = connect(&fake.url(), &options().queues(2).keep_alive(60 * SECOND));
    wait_until("three refusals", || fake.seen(is_admin_connect).len() > 3);
    assert!(started.elapsed() > 2 * SECOND);
}

#[test]
fn a_path_that_comes_back_with_other_data_is_refused_until_the_first_returns() {
    let target = Target::new();
    let other = Drive::new(1, 8 * MIB, 4096);
    let reformatted = Drive { uuid: target.drive().uuid, ..Drive::new(1, 8 * MIB, 512) };
    let relay = Relay::to(&target);
    let disk = connect_with_one_retry(&[relay.url(1)], &options().keep_alive(SECOND));
    for drive in [other, reformatted] {
        let impostor = Target::serving(&[(NQN, &[&drive])]);
        relay.cut();
        let held = start(disk.write_at(0, vec![1; 4096]));
        relay.lead_to(&impostor);
        assert!(matches!(finish(held), Err(Error::NoSuchNamespace { id: 1, .. })));
        let path = &disk.paths()[0];
        assert_eq!(path.state, PathState::Refused);
        assert!(path.error.as_ref().unwrap().contains("other identifiers"));
        assert_same(&drive.contents(), &vec![0; 8 * MIB]);

        relay.lead_to(&target);
        wait_until("the namespace is back", || disk.info().is_ok());
        finish(disk.write_at(0, "mine")).unwrap();
    }
}
