//! The application's own memory: when it is copied, and when a target can reach it.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use farblock::blocking::Namespace;
use farblock::polled::{Completed, Operation, Queue, Subsystem};
use farblock::{Error, Memory};
use farblock_tests::Transport::{Rdma, Tcp};
use farblock_tests::card::{self, Profile};
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::{KIB, MIB, NQN, Scratch, Serve, Signal, Target, on_each_card};
use farblock_tests::{wait_for, wait_until};

use super::{connect, patient};

/// No pool has a region of this size.
const BYTES: usize = 3 * MIB;

fn serve(scratch: &Scratch) -> (Serve, String) {
    let file = scratch.file("disk", pattern(0, BYTES));
    (Serve::namespace(&format!("path = '{file}'\nblock_size = 4096")), file)
}

fn queue_of(target: &Target, options: &farblock::Options) -> (Subsystem, Queue) {
    let paths = [target.namespace(Rdma).parse().unwrap()];
    let (subsystem, _) = Subsystem::locate(&paths, options).unwrap();
    let queue = subsystem.queue().unwrap();
    (subsystem, queue)
}

fn run(queue: &mut Queue, operation: Operation) -> Completed {
    queue.submit(1, operation, 0);
    wait_for("the operation", || {
        queue.wait(Some(Duration::from_millis(100)));
        queue.completion()
    })
}

/// A copy would need a chunk of some pool.
fn has_copied() -> bool {
    card::regions_of(MIB).0 > 0
}

on_each_card! {
    fn registered_memory_is_pinned_once_and_never_copied() {
        let scratch = Scratch::new();
        let (serve, file) = serve(&scratch);
        let target = serve.start();
        let disk = connect(&target, &patient().queues(2));
        let mut arena = Memory::new(vec![0; BYTES]);
        disk.register(&arena).unwrap();
        disk.read_at(0, &mut arena).unwrap();
        assert_same(&arena, &pattern(0, BYTES));
        // The first goes in its capsule.
        let mut pieces = [4 * KIB, MIB, BYTES - MIB - 4 * KIB].map(|bytes| arena.split_to(bytes));
        pieces.reverse();
        let expected = pieces.each_ref().map(|piece| &piece[..]).concat();
        disk.write_from(0, &mut Vec::from(pieces)).unwrap();
        assert_same(&fs::read(&file).unwrap(), &expected);
        assert_eq!((card::regions_of(BYTES).0, has_copied()), (1, false));

        drop(arena);
        wait_until("the memory to be unregistered", || card::regions_of(BYTES).0 == 0);
        let mut plain = vec![0; BYTES];
        disk.read_at(0, &mut plain).unwrap();
        assert_same(&plain, &expected);
        assert_eq!((card::regions_of(BYTES).0, has_copied()), (0, true));
    }

    fn memory_that_has_come_back_is_out_of_a_stalled_targets_reach() {
        let scratch = Scratch::new();
        let mut target = serve(&scratch).0.start();
        let options = patient().keep_alive(Duration::from_secs(3)).deadline(Some(Duration::ZERO));
        let (subsystem, mut queue) = queue_of(&target, &options);
        let arena = Memory::new(vec![0; BYTES]);
        subsystem.register(&arena).unwrap();
        let memory = run(&mut queue, Operation::ReadInto { offset: 0, memory: vec![arena] }).memory;
        target.process.signal(Signal::STOP);
        let mut failed = run(&mut queue, Operation::ReadInto { offset: 0, memory });
        assert!(matches!(failed.result, Err(Error::Deadline { .. })), "{failed:?}");
        failed.memory[0].fill(7);
        drop((queue, subsystem));
        target.process.signal(Signal::CONT);
        wait_until("the target to give up", || target.process.rdma_connections() == 0);
        assert_same(&failed.memory[0], &vec![7; BYTES]);
    }
}

#[test]
fn a_region_outlasts_a_restart_and_follows_a_failover_to_another_device() {
    card::run(Profile::ConnectxRoce, || {
        let scratch = Scratch::new();
        let mut target = serve(&scratch).0.listen(&[card::ADDRESS, "rdma://127.1.0.1:0"]).start();
        let paths = target.addresses().iter().map(|it| format!("{it}/{NQN}/1").parse().unwrap());
        card::tell(target.process.id(), "down 1");
        let disk = Namespace::connect_with(&Vec::from_iter(paths), &patient().queues(1)).unwrap();
        let mut arena = Memory::new(vec![0; BYTES]);
        disk.register(&arena).unwrap();
        let mut read = || {
            arena.fill(0);
            disk.read_at(0, &mut arena).unwrap();
            assert_same(&arena, &pattern(0, BYTES));
        };
        read();
        target.kill();
        target.restart();
        read();
        wait_until("both paths", || disk.paths().iter().all(|it| it.controller_id.is_some()));
        let journal = card::journal_of(std::process::id());
        assert_eq!(journal.iter().filter(|it| **it == format!("registered {BYTES}")).count(), 2);
        card::tell(std::process::id(), "remove 0");
        read();
        wait_until("the device to be let go", || card::regions_of(BYTES).0 == 1);
        assert!(!has_copied());
    });
}

#[test]
fn unregistered_memory_gets_through_while_the_application_holds_the_whole_pool() {
    card::run(Profile::Roce, || {
        let scratch = Scratch::new();
        let target = serve(&scratch).0.start();
        let (_subsystem, mut queue) = queue_of(&target, &patient().buffer_memory(2 * MIB));
        let held = Vec::from_iter(std::iter::from_fn(|| queue.buffer(MIB)));
        let memory = vec![Memory::new(vec![0; BYTES])];
        let read = run(&mut queue, Operation::ReadInto { offset: 0, memory });
        assert!(read.result.is_ok() && held.len() == 2, "{read:?}");
        assert_same(&read.memory[0], &pattern(0, BYTES));
    });
}

#[test]
fn a_dma_buf_is_read_and_written_unmapped_and_only_over_rdma() {
    card::run(Profile::ConnectxIb, || {
        let scratch = Scratch::new();
        let (serve, file) = serve(&scratch);
        let target = serve.start();
        let device = scratch.file("device", pattern(1, 512 + BYTES));
        let device = File::options().read(true).write(true).open(device).unwrap();
        let disk = connect(&target, &patient());
        let mut memory = disk.register_dma_buf(device.as_fd(), 512, BYTES).unwrap();
        let refused = disk.register_dma_buf(device.as_fd(), 0, 2 * BYTES).unwrap_err();
        assert!(refused.to_string().contains("dma-buf of that size"), "{refused}");

        // It would fit in a capsule, and the card aborts if it is put in one.
        let mut block = memory.split_to(4 * KIB);
        disk.write_from(0, &mut block).unwrap();
        assert_same(
            &fs::read(&file).unwrap()[..4 * KIB],
            &pattern(1, 512 + BYTES)[512..][..4 * KIB],
        );
        disk.read_into(4096, &mut memory).unwrap();
        let mut filled = vec![0; memory.len()];
        device.read_exact_at(&mut filled, 512 + 4096).unwrap();
        assert_same(&filled, &pattern(0, BYTES)[4 * KIB..]);
        assert!(matches!(disk.read_into(1, &mut block), Err(Error::Unaligned { .. })));
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains(&scratch.path("device")));

        let tcp = Namespace::connect_with(&[target.namespace(Tcp).parse().unwrap()], &patient());
        let (tcp, other) = (tcp.unwrap(), connect(&target, &patient()));
        let says = |error: Error, words| assert!(error.to_string().contains(words), "{error}");
        says(tcp.register_dma_buf(device.as_fd(), 0, 4096).unwrap_err(), "TCP cannot");
        says(tcp.read_into(0, &mut block).unwrap_err(), "TCP cannot");
        says(other.write_from(0, &mut block).unwrap_err(), "not registered with this connection");

        // The addresses that stand for it must not come to stand for another.
        block.unregister();
        let _next = disk.register_dma_buf(device.as_fd(), 512, BYTES).unwrap();
        says(disk.read_into(0, &mut block).unwrap_err(), "not registered with this connection");
    });
}
