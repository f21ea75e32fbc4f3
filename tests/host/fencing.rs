//! Keeping a host's writes out: by another host's reservation, or because its time has run out.

use std::fs;
use std::time::{Duration, Instant};

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::tcp::memory_target;
use farblock_tests::raw::{self, Data, Sharer, block_command};
use farblock_tests::wait_until;
use farblock_tests::{KIB, MIB, Scratch, Serve, Signal};

#[test]
fn a_victim_that_stalls_mid_transfer_neither_delays_nor_outlives_its_preemption() {
    for registers_again in [false, true] {
        let target = memory_target();
        let [mut victim, mut other] =
            ["victim", "other"].map(|it| Sharer::connect(target.tcp(), it));
        assert_eq!([victim.register(1), other.register(2), victim.acquire(1, 3)], [0; 3]);
        let mut stalled = victim.controller.queue(2, 8);
        let pdu = stalled.begin_write(&pattern(1, 4 * KIB));
        stalled.connection.send(&pdu[..2 * KIB]);

        assert_eq!(other.preempt_and_abort(2, 3, 1), 0);
        let kept = pattern(2, 4 * KIB);
        other.queue.write(0, &kept).result();
        if registers_again {
            // It may write again, but what was aborted stays so.
            assert_eq!(victim.register(1), 0);
            victim.queue.write(8, &kept).result();
        }
        stalled.connection.send(&pdu[2 * KIB..]);
        // Had the preemption waited for the target to give up on it, there would be no answer.
        let status = stalled.next_reply().expect("the connection is open").code();
        assert!(status == 0x1b || status == 0x83 && !registers_again, "{status:#x}");
        assert_same(&other.queue.read(0, 4 * KIB).into_data(), &kept);
    }
}

#[test]
fn a_target_paused_past_a_keep_alive_writes_nothing_for_that_controller() {
    let (scratch, old) = (Scratch::new(), pattern(1, MIB));
    let file = scratch.file("disk", &old);
    let mut target = Serve::namespace(&format!("path = '{file}'\nblock_size = 512")).start();
    let mut bystander = Sharer::connect(target.tcp(), "bystander");
    let host = raw::Host { keep_alive_ms: 3000, ..raw::Host::new(target.tcp()) };
    let (mut controller, new) = (host.connect(), pattern(2, 4 * KIB));
    let (mut midway, mut fresh) = (controller.queue(1, 8), controller.queue(2, 8));
    let rest = midway.begin_write(&new);

    target.process.signal(Signal::STOP);
    wait_until("every thread to stop", || {
        let threads = fs::read_dir(format!("/proc/{}/task", target.process.id())).unwrap();
        let mut states = threads.flat_map(|it| fs::read_to_string(it?.path().join("stat")));
        states.all(|it| it.contains(") T "))
    });
    let paused = Instant::now();
    // All of this is waiting in its sockets when it wakes, and none of it is a sign of life.
    controller.admin.submit(raw::command(0x18, 0, &[]), Data::None);
    midway.connection.send(&rest);
    fresh.submit(block_command(IoOpcode::WRITE, 8, 8), Data::InCapsule(&new));
    fresh.submit(block_command(IoOpcode::WRITE_ZEROES, 16, 8), Data::None);
    fresh.submit(raw::command(0x0d, 1, &[]), Data::InCapsule(&[1; 16]));
    wait_until("the keep-alive to run out", || paused.elapsed() > Duration::from_secs(4));
    target.process.signal(Signal::CONT);

    for queue in [&mut midway, &mut fresh] {
        while let Some(reply) = queue.next_reply() {
            assert_ne!(reply.code(), 0);
        }
    }
    wait_until("the controller to go", || target.controllers().len() == 1);
    assert_eq!(bystander.report().keys, []);
    bystander.queue.write(64, &old[64 * 512..][..512]).result();
    target.stop();
    assert_same(&fs::read(file).unwrap(), &old);
}
