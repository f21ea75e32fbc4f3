//! Acknowledged writes, and caches that may lose them.

use std::collections::BTreeSet;

use std::sync::{Arc, Mutex};

use farblock::polled::{Operation, Subsystem};
use farblock::{Error, Namespace, Options, Policy, Status, WriteCache};
use farblock_nvme::admin::Subject;
use farblock_nvme::identify;
use farblock_nvme::nvm::{BlockRange, IoOpcode};
use zerocopy::FromBytes;

use crate::fake::{Fake, Pdu};
use crate::model::start;
use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{
    MIB, SECOND, TIMEOUT, connect, connect_by, connect_with_one_retry, finish, options, wait_until,
};

const DATA: [u8; 512] = [0x5a; 512];

/// Another maker's target. It ignores FUA, and a Flush covers its own controller's writes alone.
struct Caching {
    fake: Fake,
    cache: Arc<Mutex<Cache>>,
}

#[derive(Default)]
struct Cache {
    /// Controllers and blocks.
    volatile: BTreeSet<(u16, u64)>,
    durable: BTreeSet<u64>,
    flushes: usize,
    /// The connection breaks in place of the next Flush.
    loses_power: bool,
    /// The next Flush fails, and the cache forgets what it could not write.
    drops_writes: bool,
}

impl Caching {
    fn start() -> Self {
        let fake = Fake::serving(&Drive::new(1, MIB, 512));
        let cache = Arc::<Mutex<Cache>>::default();
        let shared = cache.clone();
        fake.script(move |asked, pdus| {
            let Cache { volatile, durable, flushes, loses_power, drops_writes } =
                &mut *shared.lock().unwrap();
            if asked.identifies(Subject::CONTROLLER) {
                let it = identify::Controller::mut_from_bytes(&mut pdus[0].data).unwrap();
                it.write_cache.set_present(true);
            } else if asked.is_io(IoOpcode::WRITE) {
                let block = asked.command.arguments::<BlockRange>().start.get();
                volatile.insert((asked.controller, block));
            } else if asked.is_io(IoOpcode::FLUSH) {
                *flushes += 1;
                if std::mem::take(loses_power) {
                    volatile.clear();
                    pdus[0].cut_after = Some(0);
                } else if std::mem::take(drops_writes) {
                    volatile.clear();
                    *pdus = vec![Pdu::response(asked.id(), Status::WRITE_FAULT.permanent(), 0)];
                } else {
                    durable.extend(
                        volatile.extract_if(.., |it| it.0 == asked.controller).map(|it| it.1),
                    );
                }
            }
        });
        Self { fake, cache }
    }

    fn is_durable(&self, block: u64) -> bool {
        self.cache.lock().unwrap().durable.contains(&block)
    }

    fn flushes(&self) -> usize {
        self.cache.lock().unwrap().flushes
    }
}

fn write(disk: &Namespace, block: u64) -> impl Future<Output = Result<(), Error>> {
    disk.write_at(block * 512, DATA.to_vec())
}

fn back() -> Options {
    options().queues(1).write_cache(WriteCache::Back)
}

#[test]
fn a_write_to_another_target_ends_after_a_flush_that_it_shares_with_others() {
    let target = Caching::start();
    let relay = Relay::to_port(target.fake.port);
    let disk = connect(&relay.url(1), &options().queues(1).keep_alive(TIMEOUT));
    finish(write(&disk, 0)).unwrap();
    assert!(target.is_durable(0) && target.flushes() == 1);

    relay.hold();
    let mut writes = Vec::from_iter((1..32).map(|block| start(write(&disk, block))));
    writes.push(start(disk.write_at(32 * 512, vec![0xc3; 512])));
    wait_until("all are on their way", || relay.holds(&[0xc3; 512]));
    relay.let_go();
    for (block, write) in (1..).zip(writes) {
        finish(write).unwrap();
        assert!(target.is_durable(block));
    }
    // The target has them all before the first Flush, and answers in order.
    assert!(target.flushes() <= 3, "{} flushes", target.flushes());
}

#[test]
fn a_write_whose_flush_is_cut_off_is_sent_again_and_one_whose_flush_fails_fails() {
    let target = Caching::start();
    let disk =
        connect_with_one_retry(&[target.fake.url()], &options().queues(1).keep_alive(SECOND));
    target.cache.lock().unwrap().loses_power = true;
    finish(write(&disk, 0)).unwrap();
    assert!(target.is_durable(0));
    finish(disk.flush()).unwrap();

    target.cache.lock().unwrap().drops_writes = true;
    assert!(matches!(finish(write(&disk, 1)), Err(Error::Status(_))));
}

#[test]
fn with_write_back_a_flush_reaches_each_controller_and_only_fua_waits_for_one() {
    let target = Caching::start();
    let second = Relay::to_port(target.fake.port);
    let disk = connect_by(&[target.fake.url(), second.url(1)], &back().policy(Policy::RoundRobin));
    let mut blocks = 0..0;
    wait_until("both paths have taken a write", || {
        finish(write(&disk, blocks.end)).unwrap();
        blocks.end += 1;
        let cache = target.cache.lock().unwrap();
        cache.volatile.first().unwrap().0 != cache.volatile.last().unwrap().0
    });
    assert_eq!(target.flushes(), 0);
    finish(disk.flush()).unwrap();
    assert!(blocks.clone().all(|block| target.is_durable(block)));

    finish(disk.write_durable_at(blocks.end * 512, DATA.to_vec())).unwrap();
    assert!(target.is_durable(blocks.end));
}

#[test]
fn with_write_back_every_flush_fails_once_a_controller_has_gone_with_unflushed_writes() {
    let target = Caching::start();
    let relay = Relay::to_port(target.fake.port);
    let disk = connect(&relay.url(1), &back());
    let reconnect = || {
        let before = disk.paths()[0].controller_id;
        relay.lead_to_port(target.fake.port);
        wait_until("it is back", || ![None, before].contains(&disk.paths()[0].controller_id));
    };
    finish(write(&disk, 0)).unwrap();
    finish(disk.flush()).unwrap();
    reconnect();
    finish(disk.flush()).unwrap();

    finish(write(&disk, 1)).unwrap();
    reconnect();
    for _ in 0..2 {
        assert!(matches!(finish(disk.flush()), Err(Error::WritesLost)));
    }
}

#[test]
fn a_target_that_reports_a_failed_flush_only_once_gets_no_lost_write_acknowledged() {
    let target = Caching::start();
    let disk = connect(&target.fake.url(), &back());
    finish(write(&disk, 0)).unwrap();
    target.cache.lock().unwrap().drops_writes = true;
    assert!(matches!(finish(disk.flush()), Err(Error::Status(_))));
    assert!(matches!(finish(disk.flush()), Err(Error::WritesLost)));

    let disk = connect(&target.fake.url(), &options().queues(1));
    for round in 1..20 {
        target.cache.lock().unwrap().drops_writes = true;
        let blocks = round * 32..(round + 1) * 32;
        let writes = Vec::from_iter(blocks.clone().map(|block| start(write(&disk, block))));
        for (block, write) in blocks.zip(writes) {
            assert!(finish(write).is_err() || target.is_durable(block), "block {block}");
        }
    }
}

#[test]
fn a_polled_queue_sends_no_flush_of_its_own() {
    let target = Caching::start();
    let (subsystem, nsid) =
        Subsystem::locate(&[target.fake.url().parse().unwrap()], &options()).unwrap();
    let mut queue = subsystem.queue().unwrap();
    for durable in [false, true] {
        let buffer = queue.buffer(512).unwrap();
        queue.submit(nsid, Operation::Write { offset: 0, buffer, durable }, 0);
        wait_until("it ends", || {
            queue.poll();
            queue.completion().map(|it| it.result.unwrap()).is_some()
        });
    }
    assert_eq!(target.flushes(), 0);
}

#[test]
fn a_flush_on_farblockd_fails_only_if_its_cache_has_not_survived() {
    for write_back in [true, false] {
        let drive = Drive { write_back, ..Drive::new(1, MIB, 512) };
        let first = Target::serving(&[(NQN, &[&drive])]);
        let relay = Relay::to(&first);
        let disk = connect_with_one_retry(&[relay.url(1)], &options().keep_alive(SECOND));
        finish(write(&disk, 0)).unwrap();
        relay.lead_to(&first);
        finish(disk.flush()).unwrap();

        // A target that is given no epoch makes one up, as after a loss of power.
        finish(write(&disk, 1)).unwrap();
        drop(first);
        let second = Target::serving(&[(NQN, &[&drive])]);
        relay.lead_to(&second);
        match finish(disk.flush()) {
            Err(Error::WritesLost) => assert!(write_back),
            other => assert!(other.is_ok() && !write_back, "{other:?}"),
        }
    }
}
