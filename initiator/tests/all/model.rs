//! Seeded loads, judged by a plain array of bytes and by the target's own memory.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::thread;

use farblock::{Error, Namespace, blocking};
use fastrand::Rng;
use futures_lite::future::block_on;

use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, assert_same, connect, noise, options};

pub type Started<'a> = Pin<Box<dyn Future<Output = Result<(), Error>> + 'a>>;

/// Polls once, which starts the request.
pub fn start<'a>(request: impl Future<Output = Result<(), Error>> + 'a) -> Started<'a> {
    let mut request = Box::pin(request);
    match request.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => Box::pin(async { outcome }),
        Poll::Pending => request,
    }
}

/// Often on or beside a block's edge, often crowded at the start, and sometimes in many pieces.
pub fn range(rng: &mut Rng, size: usize) -> (usize, usize) {
    let mut point = |limit: usize| {
        let point = rng.usize(..=limit);
        let edge = point - point % 4096;
        [point, edge, edge + 1, edge.saturating_sub(1)][rng.usize(..4)].min(limit)
    };
    let (near, small) = (point(64 << 10), point(9000));
    let (far, large) = (point(size), point(3 * MIB));
    let offset = if rng.bool() { near } else { far };
    (offset, (if rng.u8(..16) == 0 { large } else { small }).min(size - offset))
}

/// Starts a random write or zeroing, and applies it to the model at once.
pub fn change<'a>(disk: &'a Namespace, model: &mut [u8], rng: &mut Rng) -> Started<'a> {
    let (offset, length) = range(rng, model.len());
    let (bytes, offset) = (&mut model[offset..][..length], offset as u64);
    rng.fill(bytes);
    match rng.u8(..5) {
        0 => {
            bytes.fill(0);
            start(disk.write_zeroes(offset, length as u64))
        }
        1 => start(disk.write_durable_at(offset, bytes.to_vec())),
        _ => start(disk.write_at(offset, bytes.to_vec())),
    }
}

#[test]
fn overlapping_writes_land_in_the_order_started_and_any_range_reads_back() {
    for (seed, block) in [(1, 512), (2, 4096)] {
        let drive = Drive::new(1, 8 * MIB, block);
        let target = Target::serving(&[(NQN, &[&drive])]);
        // The least memory, so that jobs wait for buffers. Two connections share one order.
        let disks = [(); 2].map(|()| connect(&target.url(1), &options().buffer_memory(0)));
        let (mut rng, mut model) = (Rng::with_seed(seed), vec![0; 8 * MIB]);
        for _round in 0..6 {
            let writes =
                Vec::from_iter((0..200).map(|n| change(&disks[n % 2], &mut model, &mut rng)));
            writes.into_iter().try_for_each(block_on).unwrap();
            assert_same(&drive.contents(), &model);
            for _read in 0..30 {
                let (offset, length) = range(&mut rng, model.len());
                let data = block_on(disks[0].read_at(offset as u64, length)).unwrap();
                assert_same(&data, &model[offset..][..length]);
            }
        }
    }
}

#[test]
fn threads_that_share_blocks_never_undo_each_other() {
    const SLOT: usize = 100;
    let target = Target::new();
    let disk = blocking::Namespace::from(connect(&target.url(1), &options()));
    thread::scope(|scope| {
        for slot in 0..8 {
            let disk = &disk;
            scope.spawn(move || {
                // Slot 4 lies across two blocks.
                let offset = (4096 - 450 + slot * SLOT) as u64;
                for round in 0..100 {
                    let (data, mut back) = (noise(offset * 1000 + round, SLOT), [0; SLOT]);
                    disk.write_at(offset, &data).unwrap();
                    disk.read_at(offset, &mut back).unwrap();
                    assert_same(&back, &data);
                }
            });
        }
    });
}

#[test]
fn a_dropped_write_never_lands_on_a_later_one() {
    let target = Target::new();
    let disk = connect(&target.url(1), &options());
    for round in 0..20 {
        drop(start(async { disk.read_at(0, 4 * MIB).await.map(drop) }));
        drop(start(disk.write_at(0, vec![0xaa; 6 * MIB])));
        let (tail, data) = (6 * MIB - 4096, noise(round, 4096));
        block_on(disk.write_at(tail as u64, data.clone())).unwrap();
        assert_same(&target.drive().contents()[..6 * MIB], &[vec![0xaa; tail], data].concat());
    }
}

#[test]
fn more_requests_than_there_is_room_for_wait_their_turn() {
    let target = Target::new();
    let disk = connect(&target.url(1), &options().queues(1));
    let data = noise(3, 6000 * 512);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let tasks = Vec::from_iter(data.chunks(512).enumerate().map(|(index, chunk)| {
        let (disk, chunk) = (disk.clone(), chunk.to_vec());
        runtime.spawn(async move { disk.write_at(index as u64 * 512, chunk).await })
    }));
    tasks.into_iter().for_each(|task| block_on(task).unwrap().unwrap());
    assert_same(&target.drive().contents()[..data.len()], &data);
}

#[test]
fn writes_keep_their_order_while_each_path_is_cut_in_turn() {
    let target = Target::new();
    let relays = [Relay::to(&target), Relay::to(&target)];
    let paths = relays.each_ref().map(|relay| relay.url(1).parse().unwrap());
    let options = options().keep_alive(std::time::Duration::from_secs(1));
    let disk = blocking::Namespace::connect_with(&paths, &options).unwrap().into();
    let (mut rng, mut model) = (Rng::with_seed(4), target.drive().contents());
    for relay in relays.iter().cycle().take(4) {
        let writes = Vec::from_iter((0..100).map(|_| change(&disk, &mut model, &mut rng)));
        relay.cut();
        writes.into_iter().try_for_each(block_on).unwrap();
        assert_same(&target.drive().contents(), &model);
        relay.lead_to(&target);
    }
}
