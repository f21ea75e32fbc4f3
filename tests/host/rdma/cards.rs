//! What differs from one make of card to the next, and what takes long on any.

use std::process;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::Transport::Rdma;
use farblock_tests::card::{self, Profile};
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::raw::{Host, RdmaHost, block_command};
use farblock_tests::{KIB, Load, MIB, OTHER_HOST, Serve, Signal, Target};
use farblock_tests::{farblock, farblock_as, on_each_card, wait_until};

use super::{connect, patient};

/// With one worker, so that whatever holds that up shows.
fn serve(keys: &str) -> Target {
    let core = farblock_fabric::cores::allowed().unwrap().pop_first().unwrap();
    Serve::config(&format!(
        "cores = [{core}]\n{keys}\n[[subsystem]]\nnqn = '{}'\nallow_any_host = true\n\
         [[subsystem.namespace]]\nid = 1\nmemory = '8M'\nblock_size = 512",
        farblock_tests::NQN
    ))
    .start()
}

fn count(journal: Vec<String>, start: &str) -> usize {
    journal.iter().filter(|line| line.starts_with(start)).count()
}

on_each_card! {
    fn a_host_that_freezes_is_dropped_without_holding_up_the_worker() {
        let mut target = serve("");
        let load = Load::on(&connect(&target, &patient().queues(1)));
        let line = format!("write {} --offset 4M --keep-alive 2", target.namespace(Rdma));
        let (input, _open) = std::io::pipe().unwrap();
        let input = std::os::fd::OwnedFd::from(input).into();
        let mut frozen = farblock_as(OTHER_HOST, line).input_from(input).spawn();
        wait_until("its controller", || target.controllers().len() == 2);
        frozen.signal(Signal::STOP);
        target.process.logs(&["no keep-alive"]);
        wait_until("its queue pairs to go", || target.process.rdma_connections() == 2);
        load.wait_for_progress();
        load.finish();
        assert_eq!(count(target.process.card_journal(), "waits for its peer"), 0);
        assert_ne!(target.status()["incidents"]["expired_keep_alives"], 0);
    }

    fn io_goes_on_while_the_card_is_slow_to_make_a_queue_pair() {
        let target = serve("");
        let load = Load::on(&connect(&target, &patient().queues(1)));
        target.process.tell_card("hold");
        let line = format!("info {}", target.namespace(Rdma));
        let mut newcomers = [(); 4].map(|()| farblock_as(OTHER_HOST, &line).spawn());
        wait_until("a call to be held", || count(target.process.card_journal(), "held") > 0);
        load.wait_for_progress();
        target.process.tell_card("release");
        newcomers.iter_mut().for_each(|it| _ = it.wait().exited(0));
        load.finish();
    }

    fn no_memory_is_registered_for_an_io() {
        let target = serve("");
        let (disk, data) = (connect(&target, &patient().queues(1)), pattern(1, 256 * KIB));
        let registrations = || {
            let journals = [target.process.card_journal(), card::journal_of(process::id())];
            count(journals.concat(), "registered")
        };
        let round = || {
            let mut read = vec![0; data.len()];
            disk.write_at(0, &data).and_then(|()| disk.read_at(0, &mut read)).unwrap();
            assert_same(&read, &data);
        };
        round();
        let before = registrations();
        (0..50).for_each(|_| round());
        // A pool may still grow by a chunk.
        assert!(registrations() <= before + 2, "{} after {before}", registrations());
    }
}

fn without_shared_receives_a_worker_carries_300_deep_queues_in_little_memory() {
    let target = serve("buffer_memory = '4M'\nmax_connections = 400");
    let mut host = RdmaHost::new(Host::new(target.address(Rdma)));
    let queues = Vec::from_iter((0..150).map(|_| host.connect(128)));
    assert_eq!(target.process.rdma_connections(), 300);
    let journal = target.process.card_journal();
    let sizes =
        journal.iter().filter_map(|it| it.strip_prefix("registered ")?.parse::<usize>().ok());
    // Besides the pool, each connection has its capsules, and on iWARP one region for its data.
    let (staging, rest): (Vec<_>, Vec<_>) = sizes.partition(|&bytes| bytes == 192 * KIB);
    assert!(staging.len() <= 300 && rest.iter().sum::<usize>() <= 4 * MIB + 300 * 24 * KIB);
    for (mark, [_admin, queue]) in (1..).zip(&queues) {
        host.buffer[..512].fill(mark);
        host.execute(queue, block_command(IoOpcode::WRITE, mark.into(), 1), 512);
    }
    host.execute(&queues[0][1], block_command(IoOpcode::READ, 0, 151), 151 * 512);
    assert_same(&host.buffer[..151 * 512], &Vec::from_iter((0..=150).flat_map(|it| [it; 512])));
}

on_each_card!(
    without_shared_receives_a_worker_carries_300_deep_queues_in_little_memory:
    e810_roce E810Roce, e810_iwarp E810Iwarp
);

#[test]
fn queue_pairs_that_come_and_go_take_no_shared_receives_with_them() {
    card::run(Profile::ConnectxIb, || {
        // The worker has fewer shared receives than there are visits.
        let target = serve("buffer_memory = '3M'");
        let mut host = RdmaHost::new(Host::new(target.address(Rdma)));
        // The receives would start afresh if the last connection closed.
        let _lasting = host.connect(2);
        for _ in 0..20 {
            let pairs = Vec::from_iter((0..8).flat_map(|_| host.connect(2)));
            pairs.into_iter().for_each(|pair| host.close(pair));
        }
        let data = pattern(1, MIB);
        farblock(format!("write {}", target.namespace(Rdma))).input(&data).succeeds();
    });
}
