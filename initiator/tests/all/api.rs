//! Naming a namespace, the edges of its range, raw commands, and the end of a connection.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use farblock::{Command, EntryKind, Error, Namespace, Status, Stream, blocking};
use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use futures_lite::future::block_on;

use crate::model::start;
use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, assert_same, connect, connect_with_one_retry, noise, options, wait_until};

fn try_connect(urls: &[&str]) -> Result<Namespace, Error> {
    let paths = Vec::from_iter(urls.iter().map(|url| url.parse().unwrap()));
    block_on(Namespace::connect_with(&paths, &options()))
}

fn choices(urls: &[&str]) -> Vec<String> {
    match try_connect(urls) {
        Err(Error::Ambiguous { choices, .. }) => choices.iter().map(ToString::to_string).collect(),
        other => panic!("{other:?}"),
    }
}

const _: fn() = || {
    fn shareable<T: Send + Sync + Unpin + 'static>() {}
    shareable::<(Namespace, Stream, blocking::Namespace, blocking::Stream, Error)>();
};

#[test]
fn parts_may_be_left_out_where_there_is_one_choice() {
    let drive = Drive::new(7, MIB, 512);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let address = target.address();
    for url in [address.clone(), format!("{address}/7"), format!("{address}/{NQN}")] {
        let info = try_connect(&[&url]).unwrap().info().unwrap();
        assert_eq!((info.id, info.uuid, info.size_bytes), (7, Some(drive.uuid), MIB as u64));
    }
}

#[test]
fn several_choices_are_listed_and_each_can_be_used_as_shown() {
    let drives = [1, 2, 1].map(|id| Drive::new(id, MIB, 512));
    let target = Target::serving(&[(NQN, &[&drives[0], &drives[1]]), ("a/b", &[&drives[2]])]);
    let address = target.address();
    let mut subsystems = choices(&[&address]);
    subsystems.sort();
    assert_eq!(subsystems, [format!("{address}/a%2Fb"), format!("{address}/{NQN}")]);
    assert_eq!(choices(&[&subsystems[1]]), [target.url(1), target.url(2)]);
    assert_eq!(choices(&[&target.url(2), &target.url(1)]), [target.url(1), target.url(2)]);

    let uuid = |disk: Namespace| disk.info().unwrap().uuid.unwrap();
    assert_eq!(uuid(try_connect(&[&subsystems[0]]).unwrap()), drives[2].uuid);
    assert_eq!(uuid(try_connect(&[&target.url(1)]).unwrap().sibling(2).unwrap()), drives[1].uuid);

    let entries = block_on(farblock::discover(&address.parse().unwrap(), &options())).unwrap();
    assert_eq!(entries.iter().filter(|entry| entry.kind == EntryKind::Storage).count(), 2);
}

#[test]
fn what_is_missing_is_named() {
    let (target, empty) = (Target::new(), Target::serving(&[]));
    assert!(matches!(try_connect(&[&target.url(9)]), Err(Error::NoSuchNamespace { id: 9, .. })));
    let other = format!("{}/other/1", target.address());
    assert!(matches!(try_connect(&[&other]), Err(Error::UnknownSubsystem { .. })));
    assert!(matches!(try_connect(&[&empty.address()]), Err(Error::NothingFound { .. })));
    assert!(matches!(try_connect(&[]), Err(Error::Location(_))));
}

#[test]
fn the_given_addresses_are_the_paths_even_if_one_is_down() {
    let target = Target::new();
    let (down, up) = (Relay::to(&target), Relay::to(&target));
    down.cut();
    let paths = try_connect(&[&down.address(), &up.address()]).unwrap().paths();
    let paths = Vec::from_iter(paths.iter().map(|path| format!("{} {}", path.address, path.state)));
    assert_eq!(paths, [format!("{} connecting", down.address()), format!("{} live", up.address())]);
}

#[tokio::test]
async fn a_range_that_passes_the_end_changes_nothing() {
    let target = Target::new();
    let disk = connect(&target.url(1), &options());
    let size = disk.info().unwrap().size_bytes;
    let before = noise(1, size as usize);
    disk.write_at(0, before.clone()).await.unwrap();
    for outcome in [
        disk.write_at(size - 3 * MIB as u64, vec![1; 3 * MIB + 1]).await,
        disk.write_at(u64::MAX, "ab").await,
        disk.write_zeroes(1, size).await,
        disk.discard(1, u64::MAX).await,
        disk.read_at(size, 1).await.map(drop),
        disk.read_at(0, usize::MAX).await.map(drop),
    ] {
        assert!(matches!(outcome, Err(Error::OutOfRange { .. })), "{outcome:?}");
    }
    disk.write_at(size, "").await.unwrap();
    assert_eq!(disk.read_at(size, 0).await.unwrap(), "");
    assert_same(&target.drive().contents(), &before);
}

#[tokio::test]
async fn a_discard_spares_the_blocks_that_it_covers_in_part() {
    let target = Target::new();
    let disk = connect(&target.url(1), &options());
    let mut expected = noise(2, 4 * 4096);
    disk.write_at(0, expected.clone()).await.unwrap();
    disk.discard(1, 100).await.unwrap();
    disk.discard(1, 4 * 4096 - 2).await.unwrap();
    // This target's memory reads as zeroes once discarded.
    expected[4096..3 * 4096].fill(0);
    assert_same(&target.drive().contents()[..expected.len()], &expected);
}

#[tokio::test]
async fn a_read_only_namespace_refuses_every_change() {
    let drive = Drive { read_only: true, ..Drive::new(1, MIB, 512) };
    let target = Target::serving(&[(NQN, &[&drive])]);
    let disk = connect(&target.url(1), &options());
    let outcomes =
        tokio::join!(disk.write_at(1, "a"), disk.write_zeroes(0, 512), disk.discard(0, 512));
    assert!(matches!(outcomes, (Err(Error::ReadOnly), Err(Error::ReadOnly), Err(Error::ReadOnly))));
    assert_eq!(disk.read_at(1, 1).await.unwrap(), "\0");
}

#[tokio::test]
async fn raw_commands_carry_data_both_ways_and_give_the_status() {
    let target = Target::new();
    let disk = connect(&target.url(1), &options());
    let command =
        |opcode: IoOpcode| Command::new(opcode.0, 0, BlockRange::new(2, 1, Control::new()));
    let data = noise(3, 4096);
    disk.io_command(command(IoOpcode::WRITE), data.clone()).await.unwrap();
    assert_same(&target.drive().contents()[8192..][..4096], &data);
    assert_same(
        &disk.io_command(command(IoOpcode::READ), vec![0; 4096]).await.unwrap().data,
        &data,
    );
    match disk.io_command(command(IoOpcode::COMPARE), vec![0; 4096]).await {
        Err(Error::Status(status)) => assert_eq!(status.kind(), Status::COMPARE_FAILURE),
        other => panic!("{other:?}"),
    }
}

#[test]
fn closing_fails_what_is_held_for_a_dead_target() {
    let target = Target::new();
    let relay = Relay::to(&target);
    let disk = connect(&relay.url(1), &options().deadline(None).buffer_memory(0));
    relay.cut();
    // Some are in flight, some wait for buffers, and some for each other.
    let held =
        Vec::from_iter((0..24).map(|n| start(disk.write_at(n % 8 * MIB as u64, vec![1; MIB]))));
    disk.close();
    for outcome in held.into_iter().map(block_on).chain([block_on(disk.flush())]) {
        assert!(matches!(outcome, Err(Error::Closed)), "{outcome:?}");
    }
}

#[test]
fn queued_requests_share_one_deadline_and_the_path_can_come_back() {
    let target = Target::new();
    let relay = Relay::to(&target);
    let second = Duration::from_secs(1);
    let disk = connect_with_one_retry(
        &[relay.url(1)],
        &options().deadline(Some(second)).keep_alive(second),
    );
    relay.cut();
    // One after the other, each with a deadline of its own, these would outlast the timeout.
    let mut held = Vec::from_iter((0..200).map(|_| start(disk.write_at(1, "a"))));
    wait_until("every write fails", || {
        held.retain_mut(|write| {
            match write.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Err(Error::Deadline { .. })) => false,
                Poll::Ready(other) => panic!("{other:?}"),
                Poll::Pending => true,
            }
        });
        held.is_empty()
    });
    relay.lead_to(&target);
    wait_until("a write succeeds", || block_on(disk.write_at(1, "b")).is_ok());
    assert_eq!(target.drive().contents()[1], b'b');
}

#[test]
fn the_blocking_api_works_inside_a_runtime() {
    let target = Target::new();
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let disk = blocking::Namespace::from(connect(&target.url(1), &options()));
        // More calls than tokio lets a task make without yielding.
        (0..300).try_for_each(|offset| disk.write_at(offset, &[7])).unwrap();
    });
    assert_same(&target.drive().contents()[..300], &[7; 300]);
}
