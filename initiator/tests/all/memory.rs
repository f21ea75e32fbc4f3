//! Reading and writing the application's own memory, and waiting on a queue's descriptor.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::time::Duration;

use farblock::polled::{Completed, Operation, Queue, Subsystem};
use farblock::{Error, Memory, Options, blocking};
use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::model::range;
use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, SECOND, TIMEOUT, assert_same, connect, finish, noise, options, wait_until};

/// Lengths that add up to `total`: whole blocks, odd ones and empty ones.
fn lengths(rng: &mut Rng, mut total: usize) -> Vec<usize> {
    let mut lengths = Vec::new();
    while total > 0 {
        let choices = [0, rng.usize(..700), 4096 * rng.usize(..40), total];
        lengths.push(rng.choice(choices).unwrap().min(total));
        total -= lengths[lengths.len() - 1];
    }
    lengths
}

#[test]
fn vectors_and_ranges_of_any_shape_agree_with_a_model() {
    for (seed, block) in [(1, 512), (2, 4096)] {
        let (drive, mut rng) = (Drive::new(1, 4 * MIB, block), Rng::with_seed(seed));
        let target = Target::serving(&[(NQN, &[&drive])]);
        let shared = connect(&target.url(1), &options());
        let (disk, mut model) = (blocking::Namespace::from(shared.clone()), vec![0; 4 * MIB]);
        for round in 0..150 {
            let (offset, length) = range(&mut rng, model.len());
            let parts = lengths(&mut rng, length).into_iter().map(|it| noise(rng.u64(..), it));
            let mut parts = Vec::from_iter(parts);
            model[offset..][..length].copy_from_slice(&parts.concat());
            if round % 2 == 0 {
                let slices = Vec::from_iter(parts.iter().map(|it| IoSlice::new(it)));
                disk.write_vectored_at(offset as u64, &slices).unwrap();
            } else {
                finish(shared.write_from(offset as u64, parts)).0.unwrap();
            }

            let (offset, length) = range(&mut rng, model.len());
            parts = lengths(&mut rng, length).into_iter().map(|it| vec![9; it]).collect();
            if round % 2 == 0 {
                let mut slices = Vec::from_iter(parts.iter_mut().map(|it| IoSliceMut::new(it)));
                disk.read_vectored_at(offset as u64, &mut slices).unwrap();
            } else {
                let outcome;
                (outcome, parts) = finish(shared.read_into(offset as u64, parts));
                outcome.unwrap();
            }
            assert_same(&parts.concat(), &model[offset..][..length]);

            let ranges = [(); 3].map(|()| range(&mut rng, model.len()));
            let expected = ranges.map(|(offset, length)| &model[offset..][..length]).concat();
            let ranges = ranges.map(|(offset, length)| offset as u64..(offset + length) as u64);
            let mut read = vec![9; expected.len()];
            disk.read_ranges(&ranges, &mut read).unwrap();
            assert_same(&read, &expected);
        }
        assert_same(&drive.contents(), &model);
    }
}

#[test]
fn a_buffer_comes_back_after_an_error() {
    let target = Target::new();
    let disk = connect(&target.url(1), &options());
    let (outcome, buffer) = finish(disk.read_into(8 * MIB as u64, vec![7; 3]));
    assert!(matches!(outcome, Err(Error::OutOfRange { .. })) && buffer == [7; 3]);
    disk.close();
    let (outcome, buffer) = finish(disk.write_from(0, buffer));
    assert!(matches!(outcome, Err(Error::Closed)) && buffer == [7; 3]);
}

/// Says when it is freed.
struct Watched(Vec<u8>, #[expect(dead_code, reason = "it is only held")] mpsc::Sender<()>);

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[test]
fn the_buffer_of_a_dropped_future_lives_until_its_write_is_over() {
    let target = Target::new();
    let (relay, data, (alive, freed)) = (Relay::to(&target), noise(1, 4096), mpsc::channel());
    let disk = connect(&relay.url(1), &options().queues(1));
    finish(disk.flush()).unwrap();
    relay.hold_from(&data);
    let mut write = Box::pin(disk.write_from(0, Memory::new(Watched(data.clone(), alive))));
    assert!(write.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    drop(write);
    wait_until("the write is sent", || relay.holds(&data));
    assert_eq!(freed.try_recv(), Err(mpsc::TryRecvError::Empty));
    relay.let_go();
    assert_eq!(freed.recv_timeout(TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
    assert_same(&target.drive().contents()[..4096], &data);
}

fn queue_at(url: &str, options: &Options) -> (Queue, OwnedFd) {
    let (subsystem, _) = Subsystem::locate(&[url.parse().unwrap()], options).unwrap();
    let mut queue = subsystem.queue().unwrap();
    let descriptor = queue.descriptor().unwrap();
    (queue, descriptor)
}

fn is_readable(descriptor: &OwnedFd, limit: Duration) -> bool {
    let limit = Timespec::try_from(limit).unwrap();
    poll(&mut [PollFd::new(descriptor, PollFlags::IN)], Some(&limit)).unwrap() == 1
}

/// Waits on nothing but the descriptor.
fn run((queue, descriptor): &mut (Queue, OwnedFd), operation: Operation) -> Completed {
    queue.submit(1, operation, 0);
    loop {
        queue.arm();
        assert!(is_readable(descriptor, TIMEOUT), "it never became readable");
        if let Some(completed) = queue.completion() {
            return completed;
        }
    }
}

#[test]
fn a_polled_queue_takes_pieces_of_whole_blocks_and_gives_them_back() {
    let target = Target::new();
    let (mut queue, data) = (queue_at(&target.url(1), &options()), noise(1, 3 * MIB));
    let mut arena = Memory::new(data.clone());
    let memory = [4096, 0, 2 * MIB, MIB - 4096].map(|bytes| arena.split_to(bytes)).into();
    let written = run(&mut queue, Operation::WriteFrom { offset: 4096, memory, durable: false });
    written.result.unwrap();
    assert_same(&target.drive().contents()[4096..][..3 * MIB], &data);

    let memory = Vec::from_iter(written.memory.into_iter().rev());
    let read = run(&mut queue, Operation::ReadInto { offset: 4096, memory });
    assert_same(&Vec::from_iter(read.memory.iter().map(|it| &it[..])).concat(), &data);

    let memory = [100, 3996].map(|bytes| Memory::new(vec![0; bytes])).into();
    let refused = run(&mut queue, Operation::ReadInto { offset: 0, memory });
    assert!(matches!(refused.result, Err(Error::Unaligned { .. })) && refused.memory.len() == 2);
}

#[test]
fn the_descriptor_is_quiet_while_idle_and_announces_wakers_and_deadlines() {
    let target = Target::new();
    let relay = Relay::to(&target);
    let mut both = queue_at(&relay.url(1), &options().deadline(Some(SECOND)));
    run(&mut both, Operation::Flush).result.unwrap();
    let (queue, descriptor) = &mut both;
    wait_until("it is quiet", || {
        queue.arm();
        !is_readable(descriptor, SECOND / 5)
    });
    queue.waker().wake();
    assert!(is_readable(descriptor, TIMEOUT));
    relay.cut();
    assert!(matches!(run(&mut both, Operation::Flush).result, Err(Error::Deadline { .. })));
}
