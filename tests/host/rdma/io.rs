//! Data arrives as it was sent.

use std::fs;

use farblock_nvme::SglKind;
use farblock_nvme::nvm::IoOpcode;
use farblock_tests::Transport::Rdma;
use farblock_tests::card::{self, Profile};
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::initiator::{SPAN, round_trip};
use farblock_tests::raw::{Host, RdmaHost, block_command};
use farblock_tests::{HOST, KIB, Load, MIB, NQN, Run, Scratch, Serve, Target};
use farblock_tests::{binaries, farblock, on_each_card, wait_until};

use super::{connect, patient};

on_each_card! {
    fn the_commands_discover_a_file_and_round_trip_to_it() {
        let scratch = Scratch::new();
        let file = scratch.file("disk", vec![0; SPAN]);
        let mut target = Serve::path(&file).start();
        let found = farblock(format!("discover {}", target.address(Rdma))).succeeds().text();
        assert!(found.contains(NQN) && found.contains(target.address(Rdma)), "{found}");
        round_trip(&target.namespace(Rdma), || fs::read(&file).unwrap());
        wait_until("the queue pairs to go", || target.process.rdma_connections() == 0);
        target.stop();
    }

    fn every_size_arrives_intact() {
        let (scratch, mut model) = (Scratch::new(), pattern(0, 3 * MIB));
        let file = scratch.file("disk", &model);
        let target = Serve::namespace(&format!("path = '{file}'\nblock_size = 512")).start();
        let disk = connect(&target, &patient());
        // Around the sizes of a block, of in-capsule data and of the largest transfer.
        let sizes = [512, 4 * KIB, 32 * KIB, 128 * KIB, MIB].map(|it| [it - 1, it, it + 512]);
        for (seed, length) in (1..).zip(sizes.concat().into_iter().chain([1, 2 * MIB + 512])) {
            let (offset, data) = (seed * 1536, pattern(seed as u64, length));
            disk.write_at(offset as u64, &data).unwrap();
            model[offset..][..length].copy_from_slice(&data);
            let mut read = vec![0; length + 1024];
            disk.read_at(offset as u64 - 512, &mut read).unwrap();
            assert_same(&read, &model[offset - 512..][..read.len()]);
        }
        disk.compare_and_write(0, &model[..512], &[7; 512]).unwrap();
        model[..512].fill(7);
        assert_same(&fs::read(&file).unwrap(), &model);
        assert_eq!(target.process.log().matches("connected").count(), 1, "a path was lost");
    }

    fn more_writers_than_a_queue_holds_take_turns() {
        let scratch = Scratch::new();
        let file = scratch.file("disk", vec![0; Load::BYTES]);
        let target = Serve::path(&file).start();
        let load = Load::on(&connect(&target, &patient().queues(1).depth(2)));
        load.wait_for_progress();
        let model = load.finish();
        assert_same(&fs::read(&file).unwrap(), &model);
    }

    fn the_benchmark_verifies_deep_queues_of_mixed_sizes() {
        let target = Serve::namespace("memory = '8M'\nblock_size = 512").start();
        // Its buffers fit the usual memlock limit of 8 MiB.
        let job = format!(
            "--host-nqn={HOST} --output-format=json --name=mixed --filename={} --rw=randwrite \
             --bssplit=512/30:4k/40:8k/30 --iodepth=128 --size=8M --verify=crc32c",
            target.namespace(Rdma)
        );
        let bench = Run::new(binaries().join("farblock-bench")).args(job.split_whitespace());
        let job = &bench.succeeds().json()["jobs"][0];
        assert!(job["error"] == 0 && job["read"]["io_bytes"].as_u64() > Some(0), "{job}");
        assert_eq!(job["read"]["io_bytes"], job["write"]["io_bytes"]);
    }
}

/// Reads twice with one key, which the first read asks the target to invalidate, as Linux's host
/// does. Says whether the second succeeded, unless the first did not.
fn key_survives_invalidation(target: &Target) -> Option<bool> {
    let mut host = RdmaHost::new(Host::new(target.address(Rdma)));
    let [_admin, queue] = host.connect(8);
    let (read, sgl) = (block_command(IoOpcode::READ, 0, 1), host.sgl(&queue, 512));
    let mut invalidating = sgl;
    invalidating.kind = SglKind::KEYED_INVALIDATE;
    host.submit(&queue, read, invalidating);
    assert!(host.next_reply(&queue)?.status().is_success());
    host.submit(&queue, read, sgl);
    Some(host.next_reply(&queue).is_some())
}

fn small_target() -> Target {
    Serve::namespace("memory = '1M'\nblock_size = 512").start()
}

#[test]
fn a_card_that_refuses_an_invalidation_is_not_asked_again() {
    card::run(Profile::Rebranded, || {
        let target = small_target();
        assert_eq!([(); 2].map(|()| key_survives_invalidation(&target)), [None, Some(true)]);
    });
}

/// Linux's host asks for an invalidation with every command, so it must not cost the connection.
fn where_the_card_cannot_invalidate_the_target_leaves_that_to_the_host() {
    assert_eq!(key_survives_invalidation(&small_target()), Some(true));
}

on_each_card!(
    where_the_card_cannot_invalidate_the_target_leaves_that_to_the_host:
    broadcom Broadcom, e810_iwarp E810Iwarp, chelsio Chelsio,
    marvell_iwarp MarvellIwarp
);

#[test]
fn on_roce_the_target_invalidates_a_key_when_asked() {
    card::run(Profile::Roce, || {
        assert_eq!(key_survives_invalidation(&small_target()), Some(false));
        card::expect_faults(&["lacks the right"]);
    });
}
