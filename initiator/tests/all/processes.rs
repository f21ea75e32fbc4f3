//! Writes from several processes of one host. This process is one of them.

use std::io::{Seek, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use farblock::{Error, Namespace};
use farblock_nvme::nvm::IoOpcode;

use crate::command::{failed, farblock, succeeded};
use crate::fake::Fake;
use crate::model::start;
use crate::relay::{Relay, Stranded};
use crate::target::{Drive, NQN, Target};
use crate::{MIB, TIMEOUT, assert_same, connect, finish, options, wait_until};

const OLD: [u8; 512] = [0xa5; 512];
const NEW: [u8; 512] = [0x3c; 512];

/// So long that no test could wait it out.
const ENDLESS: &str = "--keep-alive=600";

/// `farblock write`, with `data` in a file.
pub fn write(url: &str, flags: &[&str], data: &[u8]) -> Command {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(data).and_then(|()| input.rewind()).unwrap();
    let mut command = farblock(&[&["write", url], flags].concat());
    command.stdin(input);
    command
}

fn kill(mut child: Child) {
    child.kill().and_then(|()| child.wait()).unwrap();
}

/// Starts a process whose write of `data` is held in the network.
fn stall(relay: &Relay, flags: &[&str], data: &[u8]) -> Child {
    relay.hold_from(data);
    let writer = write(&relay.url(1), flags, data).spawn().unwrap();
    wait_until("the write is on its way", || relay.holds(data));
    writer
}

/// Kills such a process, unseen by the target.
fn kill_a_writer(relay: &Relay, keep_alive: &str) -> Stranded {
    let writer = stall(relay, &[keep_alive], &OLD);
    relay.hold();
    kill(writer);
    relay.strand()
}

#[test]
fn a_killed_writers_write_cannot_land_on_that_of_a_new_or_a_connected_process() {
    for (can_fence, is_connected) in [(true, false), (true, true), (false, false), (false, true)] {
        let drive = Drive::new(1, MIB, 512);
        let (target, fake) = (Target::serving(&[(NQN, &[&drive])]), Fake::serving(&drive));
        let (url, port, keep_alive) = match can_fence {
            true => (target.url(1), target.port, ENDLESS),
            false => (fake.url(), fake.port, "--keep-alive=3"),
        };
        let connected = is_connected.then(|| connect(&url, &options()));
        connected.iter().for_each(|disk| finish(disk.write_at(0, vec![1; 512])).unwrap());
        let stranded = kill_a_writer(&Relay::to_port(port), keep_alive);
        match connected {
            Some(disk) => finish(disk.write_at(0, NEW.to_vec())).unwrap(),
            None => drop(succeeded(write(&url, &[], &NEW).output().unwrap())),
        }
        stranded.release();
        assert_same(&drive.contents()[..512], &NEW);
    }
}

#[test]
fn a_write_that_was_reported_as_failed_holds_another_process_back() {
    let drive = Drive::new(1, MIB, 512);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let relay = Relay::to(&target);
    let hasty = options().keep_alive(10 * TIMEOUT).deadline(Some(Duration::from_millis(100)));
    let disk = connect(&relay.url(1), &hasty.queues(1));
    finish(disk.write_at(0, vec![1; 512])).unwrap();
    relay.hold();
    let old = start(disk.write_at(0, OLD.to_vec()));
    wait_until("the write is on its way", || relay.holds(&OLD));
    let stranded = relay.strand();
    assert!(matches!(finish(old), Err(Error::Deadline { .. })));
    succeeded(write(&target.url(1), &[], &NEW).output().unwrap());
    stranded.release();
    assert_same(&drive.contents()[..512], &NEW);
}

#[test]
fn only_a_write_in_flight_costs_a_wait_and_only_to_writers_of_its_namespace() {
    let drives = [(); 2].map(|()| Drive::new(1, 4 * MIB, 512));
    let [fake, other] = drives.each_ref().map(Fake::serving);
    let disk = connect(&fake.url(), &options());
    let goes_on = |disk: &Namespace| finish(disk.write_at(0, NEW.to_vec())).unwrap();

    succeeded(write(&fake.url(), &[ENDLESS], &OLD).output().unwrap());
    goes_on(&disk);

    let mut read = farblock(&["read", &fake.url(), ENDLESS]);
    let reader = read.stdout(Stdio::piped()).spawn().unwrap();
    wait_until("it reads", || !fake.seen(|it| it.is_io(IoOpcode::READ)).is_empty());
    kill(reader);
    goes_on(&disk);

    let _stranded = kill_a_writer(&Relay::to_port(fake.port), "--keep-alive=60");
    assert_eq!(finish(disk.read_at(0, 512)).unwrap(), NEW[..]);
    goes_on(&connect(&other.url(), &options()));
    let held = write(&fake.url(), &["--deadline=0.2"], &NEW).output().unwrap();
    failed(held, 1, "could still land");
}

#[test]
fn a_runtime_folder_that_cannot_exist_stops_no_write_and_no_fence() {
    let drive = Drive::new(1, MIB, 512);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let stranded = kill_a_writer(&Relay::to(&target), ENDLESS);
    let mut next = write(&target.url(1), &[], &NEW);
    succeeded(next.env("FARBLOCK_RUNTIME_DIR", "/dev/null/none").output().unwrap());
    stranded.release();
    assert_same(&drive.contents()[..512], &NEW);
}

#[test]
fn part_of_a_block_is_refused_without_compare_and_write_unless_this_host_is_the_only_writer() {
    let drive = Drive::new(1, 4 * MIB, 512);
    let fake = Fake::serving(&drive);
    let disk = connect(&fake.url(), &options().only_writer(false));
    for outcome in [finish(disk.write_at(0, vec![1; 513])), finish(disk.write_zeroes(1, 512))] {
        assert!(outcome.unwrap_err().to_string().contains("only_writer"));
    }
    for (offset, length) in [("--offset=1", 2 * MIB), ("--offset=0", 2 * MIB + 1)] {
        let refused = write(&fake.url(), &[offset], &vec![1; length]).output().unwrap();
        failed(refused, 1, "Nothing was written. If no other host writes");
    }
    assert!(fake.seen(|it| it.is_io(IoOpcode::WRITE)).is_empty());

    let mut piped = farblock(&["write", &fake.url()]);
    let mut piped = piped.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    piped.stdin.take().unwrap().write_all(&[2; 700]).unwrap();
    failed(piped.wait_with_output().unwrap(), 1, "Its first 512 bytes were written");
    let allowed = write(&fake.url(), &["--offset=511", "--only-writer"], &[3, 3]).output();
    succeeded(allowed.unwrap());
    assert_same(&drive.contents()[510..514], &[2, 3, 3, 0]);
}

#[test]
fn without_compare_and_write_a_write_to_part_of_a_block_undoes_no_other_process() {
    for (offset, data) in [(0, &NEW[..]), (300, &NEW[..100])] {
        let drive = Drive::new(1, MIB, 512);
        let fake = Fake::serving(&drive);
        let (relay, disk) = (Relay::to_port(fake.port), connect(&fake.url(), &options().queues(1)));
        // It has read the block, and its write is held.
        let mut first = stall(&relay, &["--only-writer", ENDLESS], &OLD[..100]);
        let second = start(disk.write_at(offset as u64, data.to_vec()));
        // Other blocks go on. By the second of these, a write that did not wait would be over.
        (0..2).for_each(|_| finish(disk.write_at(512, NEW.to_vec())).unwrap());
        let hasty = write(&fake.url(), &["--deadline=0.1"], &NEW).output().unwrap();
        failed(hasty, 1, "another process of this host");
        relay.let_go();
        assert!(first.wait().unwrap().success());
        finish(second).unwrap();
        let mut expected = [&OLD[..100], &[0; 412]].concat();
        expected[offset..][..data.len()].copy_from_slice(data);
        assert_same(&drive.contents()[..512], &expected);
    }
}
