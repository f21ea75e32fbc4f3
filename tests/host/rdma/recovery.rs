//! Either end goes away while data is moving.

use std::fs::{self, File};
use std::thread;
use std::time::Duration;

use farblock::polled::{Operation, Subsystem};
use farblock_tests::Transport::Rdma;
use farblock_tests::data::{Direct, assert_same};
use farblock_tests::fixtures::teardown;
use farblock_tests::{Load, NQN, OTHER_HOST, Scratch, Serve, Signal};
use farblock_tests::{card, farblock, farblock_as, on_each_card, wait_for, wait_until};

use super::{connect, patient};

/// The path of a sparse file of 1 GiB.
fn large_file(scratch: &Scratch) -> String {
    let path = scratch.path("disk");
    File::create(&path).unwrap().set_len(1 << 30).unwrap();
    path
}

on_each_card! {
    fn each_end_outlives_the_other() {
        let scratch = Scratch::new();
        let mut target = Serve::path(&large_file(&scratch)).start();
        teardown::each_end_outlives_the_other(&mut target, Rdma);
    }

    fn no_write_is_lost_when_the_target_is_killed_or_stopped_under_load() {
        let scratch = Scratch::new();
        let file = scratch.file("disk", vec![0; Load::BYTES]);
        let mut target = Serve::path(&file).start();
        let load = Load::on(&connect(&target, &patient()));
        for round in 0..4 {
            if round % 2 == 0 {
                target.kill();
            } else {
                target.stop();
            }
            target.restart();
            load.wait_for_progress();
        }
        let model = load.finish();
        assert_same(&fs::read(&file).unwrap(), &model);
    }

    fn a_killed_host_is_dropped_at_once_and_disturbs_no_other() {
        let scratch = Scratch::new();
        let file = large_file(&scratch);
        let target = Serve::path(&file).start();
        let load = Load::on(&connect(&target, &patient().queues(1)));
        let (disk, namespace) = (Direct::open(&file), target.namespace(Rdma));
        for _ in 0..3 {
            // Only the lost connection can end its controller within the test's deadline.
            let line = format!("write {namespace} --offset 4M --queues 1 --keep-alive 3600");
            let (before, noise) = (disk.read(Load::BYTES, 4096), File::open("/dev/urandom"));
            let mut victim = farblock_as(OTHER_HOST, line).input_from(noise.unwrap()).spawn();
            wait_until("its writes to arrive", || disk.read(Load::BYTES, 4096) != before);
            victim.signal(Signal::KILL);
            assert_eq!(victim.wait().status.code(), None);
            wait_until("its controller to go", || target.controllers().len() == 1);
            wait_until("its queue pairs to go", || target.process.rdma_connections() == 2);
            load.wait_for_progress();
        }
        disk.assert_holds(0, &load.finish());
    }

    fn an_address_with_no_listener_or_with_another_is_named() {
        let info = farblock(format!("info rdma://127.0.0.1/{NQN}/1"));
        info.fails().says(&["rdma://127.0.0.1:4420", "refused"]);
        let target = Serve::namespace("memory = '1M'").start();
        let taken = Serve::namespace("memory = '1M'").listen(&[target.address(Rdma)]);
        taken.refused().says(&[target.address(Rdma), "in use"]);
    }
}

#[test]
fn answers_that_have_come_are_not_late_however_long_the_program_did_not_poll() {
    card::run(card::Profile::Roce, || {
        let (target, timeout) = (Serve::namespace("memory = '8M'").start(), Duration::from_secs(5));
        let paths = [target.namespace(Rdma).parse().unwrap()];
        let options = patient().keep_alive(timeout).deadline(Some(timeout));
        let (subsystem, nsid) = Subsystem::locate(&paths, &options).unwrap();
        let mut queue = subsystem.queue().unwrap();
        let mut read = |count, pause| {
            for token in 0..count {
                let buffer = queue.buffer(4096).unwrap();
                queue.submit(nsid, Operation::Read { offset: 0, buffer }, token);
            }
            queue.poll();
            thread::sleep(pause);
            for _ in 0..count {
                let completed = wait_for("a read", || {
                    queue.completion().or_else(|| {
                        queue.wait(Some(Duration::from_millis(100)));
                        queue.completion()
                    })
                });
                completed.result.unwrap();
            }
        };
        read(1, Duration::ZERO);
        read(100, timeout + Duration::from_secs(1));
        assert_eq!(target.process.log().matches("connected").count(), 1, "a path was lost");
    });
}
