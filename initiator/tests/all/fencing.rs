//! A write that the network holds back, and delivers after the host has given up on it.
//!
//! In each test the target sees no connection end, so only the fence keeps that write from landing.

use std::time::{Duration, Instant};

use farblock::{Error, Namespace, Options};
use farblock_nvme::admin::{AdminOpcode, Subject};

use farblock_nvme::vendor::{Association, Fence};
use farblock_nvme::{Status, identify};
use zerocopy::FromBytes;

use crate::fake::{Fake, Pdu};
use crate::model::{Started, start};
use crate::relay::{Relay, Stranded};
use crate::target::{Drive, NQN, Target};
use crate::{
    MIB, SECOND, TIMEOUT, assert_same, connect, connect_with_one_retry, finish, options, wait_until,
};

const OLD: [u8; 512] = [0xa5; 512];
const NEW: [u8; 512] = [0x3c; 512];

/// Long enough for the host to do harm before the target ends the controller by itself.
const KEEP_ALIVE: Duration = Duration::from_secs(3);

/// So long that only the Fence command can end the wait in time.
fn endless_lease() -> Options {
    options().queues(1).keep_alive(10 * TIMEOUT)
}

/// Starts a write of [`OLD`], and breaks the host's side of the path with that on its way.
fn strand_a_write<'a>(disk: &'a Namespace, relay: &Relay) -> (Started<'a>, Stranded) {
    finish(disk.write_at(0, vec![1; 512])).unwrap();
    relay.hold();
    let write = start(disk.write_at(0, OLD.to_vec()));
    wait_until("the write is on its way", || relay.holds(&OLD));
    (write, relay.strand())
}

#[track_caller]
fn assert_a_newer_write_survives(disk: &Namespace, drive: &Drive, stranded: Stranded) {
    wait_until("a newer write succeeds", || match finish(disk.write_at(0, NEW.to_vec())) {
        Err(Error::Deadline { .. }) => false,
        other => other.map(|()| true).unwrap(),
    });
    stranded.release();
    assert_same(&drive.contents()[..512], &NEW);
}

#[test]
fn farblockd_is_asked_to_fence_before_a_write_is_sent_again() {
    let drive = Drive::new(1, MIB, 512);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let relay = Relay::to(&target);
    let disk = connect(&relay.url(1), &endless_lease());
    let (write, stranded) = strand_a_write(&disk, &relay);
    relay.lead_to(&target);
    finish(write).unwrap();
    assert_a_newer_write_survives(&disk, &drive, stranded);
}

#[test]
fn another_target_is_given_the_keep_alive_bound_while_reads_go_on() {
    let drive = Drive::new(1, MIB, 512);
    let fake = Fake::serving(&drive);
    let relay = Relay::to_port(fake.port);
    let disk = connect(&relay.url(1), &options().queues(1).keep_alive(KEEP_ALIVE));
    let before = Instant::now();
    let (write, stranded) = strand_a_write(&disk, &relay);
    relay.lead_to_port(fake.port);
    finish(disk.read_at(4096, 512)).unwrap();
    finish(write).unwrap();
    let waited = before.elapsed();
    assert_a_newer_write_survives(&disk, &drive, stranded);
    assert!(waited >= 2 * KEEP_ALIVE);
}

#[test]
fn a_write_that_was_reported_as_failed_holds_newer_ones_back() {
    let drive = Drive::new(1, MIB, 512);
    let fake = Fake::serving(&drive);
    let relay = Relay::to_port(fake.port);
    let hasty = options().keep_alive(KEEP_ALIVE).deadline(Some(Duration::from_millis(100)));
    let disk = connect(&relay.url(1), &hasty);
    let (write, stranded) = strand_a_write(&disk, &relay);
    assert!(matches!(finish(write), Err(Error::Deadline { .. })));
    relay.lead_to_port(fake.port);
    assert_a_newer_write_survives(&disk, &drive, stranded);
}

#[test]
fn it_holds_back_the_programs_other_connections_too() {
    for connects_first in [true, false] {
        let drive = Drive::new(1, MIB, 512);
        let target = Target::serving(&[(NQN, &[&drive])]);
        let relay = Relay::to(&target);
        let other = || connect(&target.url(1), &options());
        let (first, early) = (connect(&relay.url(1), &endless_lease()), connects_first.then(other));
        let (write, stranded) = strand_a_write(&first, &relay);
        first.close();
        assert!(matches!(finish(write), Err(Error::Closed)));
        drop(first);
        assert_a_newer_write_survives(&early.unwrap_or_else(other), &drive, stranded);
    }
}

#[test]
fn a_write_waits_past_the_bound_while_one_of_two_targets_says_that_it_is_still_writing() {
    let drive = Drive::new(1, MIB, 512);
    let (first, second) = (Fake::serving(&drive), Fake::serving(&drive));
    let answer_fences = |result| {
        first.script(move |asked, answer| {
            if asked.identifies(Subject::CONTROLLER) {
                let identity = identify::Controller::mut_from_bytes(&mut answer[0].data).unwrap();
                identity.association = Association::new([1; 16], asked.controller.into());
            } else if asked.is_admin(AdminOpcode::FENCE) {
                *answer = vec![Pdu::response(asked.id(), Status::SUCCESS, result)];
            }
        })
    };
    answer_fences(Fence::DRAINING);
    let (relay, late) = (Relay::to_port(first.port), Relay::to_port(second.port));
    // Nobody knows where a path that has never worked leads.
    late.cut();
    let disk = connect_with_one_retry(
        &[relay.url(1), late.url(1)],
        &options().queues(1).keep_alive(SECOND),
    );
    let (write, _stranded) = strand_a_write(&disk, &relay);
    relay.lead_to_port(first.port);
    // They are 20 ms apart, so this is well past the bound.
    let fences = || first.seen(|it| it.is_admin(AdminOpcode::FENCE)).len();
    wait_until("many fences", || fences() > 150 || drive.contents()[..512] == OLD);
    assert_ne!(drive.contents()[..512], OLD);
    answer_fences(Fence::DRAINED);
    finish(write).unwrap();
}
