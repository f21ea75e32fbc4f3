//! NVMe/TCP's rules, including those that Linux's host can't see being broken.

use std::collections::HashMap;

use farblock_nvme::Status;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::tcp::Digests;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::tcp::{host_with_digests, memory_target};
use farblock_tests::raw::{Data, Host, block_command};
use farblock_tests::{KIB, MIB};

#[test]
fn data_travels_in_capsules_and_on_request_with_every_choice_of_digests() {
    let target = memory_target();
    for bits in 0..4 {
        let host = Host { digests: Digests::from_bits(bits), ..Host::new(target.tcp()) };
        let mut controller = host.connect();
        assert_eq!(controller.identify().in_capsule_bytes(), 16 * KIB);
        let mut queue = controller.queue(1, 8);
        let mut seeds = u64::from(bits) * 100..;

        for length in [512, 16 * KIB] {
            let data = pattern(seeds.next().unwrap(), length);
            let write = block_command(IoOpcode::WRITE, 1, length as u32 / 512);
            assert_eq!(queue.execute(write, Data::InCapsule(&data)).requested_bytes, 0);
            assert_same(&queue.read(1, length).into_data(), &data);
        }
        for (length, pdu_bytes) in [(512, 512), (1024, 4), (20 * KIB, 4100), (MIB, MIB)] {
            let data = pattern(seeds.next().unwrap(), length);
            queue.pdu_bytes = pdu_bytes.min(queue.connection.max_data_bytes);
            assert_eq!(queue.write(1, &data).requested_bytes, length);
            assert_same(&queue.read(1, length).into_data(), &data);
        }
    }
}

#[test]
fn pdus_may_arrive_in_any_pieces() {
    let target = memory_target();
    let controller = host_with_digests(&target).connect();
    let mut queue = controller.queue(1, 8);
    for piece in [1, 7, 75, 591, 4096] {
        let data = pattern(piece as u64, 4 * 512);
        let mut stream = Vec::new();
        for (start, block) in (0..).zip(data.chunks(512)) {
            let write = block_command(IoOpcode::WRITE, start, 1);
            stream.extend(queue.prepare(write, Data::InCapsule(block)).1);
        }
        stream.chunks(piece).for_each(|piece| queue.connection.send(piece));
        for _ in 0..4 {
            queue.next_reply().unwrap().result();
        }
        assert_same(&queue.read(0, data.len()).into_data(), &data);
    }
}

#[test]
fn a_full_queue_gets_each_answer_once() {
    let target = memory_target();
    let controller = host_with_digests(&target).connect();
    let mut queue = controller.queue(1, 128);
    let data = pattern(1, 127 * 64 * KIB);
    let parts = || (0..).step_by(128).zip(data.chunks(64 * KIB));

    for (start, part) in parts() {
        queue.submit(block_command(IoOpcode::WRITE, start, 128), Data::OnRequest(part));
    }
    for _ in parts() {
        queue.next_reply().unwrap().result();
    }
    let read = |start| block_command(IoOpcode::READ, start, 128);
    let mut expected: HashMap<_, _> = parts()
        .map(|(start, part)| (queue.submit(read(start), Data::Expect(part.len())), part))
        .collect();
    while !expected.is_empty() {
        let reply = queue.next_reply().unwrap();
        let part = expected.remove(&reply.completion.id.get()).unwrap();
        assert_same(&reply.into_data(), part);
    }
}

#[test]
fn the_queues_head_advances_once_for_each_command_and_wraps() {
    let target = memory_target();
    let host = Host::new(target.tcp());
    let controller = host.connect();
    let (mut queue, connected) = host.try_connect(controller.id, 1, 5);
    assert_eq!(connected.completion.queue_head, 1);
    for count in 2..20 {
        // A command that fails takes its slot too.
        let start = if count % 3 == 0 { u64::MAX } else { 0 };
        let completion = queue.read(start, 512).completion;
        assert_eq!((completion.queue_id.get(), completion.queue_head.get()), (1, count % 5));
    }
}

#[test]
fn a_wrong_data_digest_fails_that_write_and_stores_nothing() {
    let target = memory_target();
    let controller = host_with_digests(&target).connect();
    let mut queue = controller.queue(1, 8);
    let write = block_command(IoOpcode::WRITE, 0, 1);
    let (_, mut pdu) = queue.prepare(write, Data::InCapsule(&[1; 512]));
    pdu[200] ^= 1;
    queue.connection.send(&pdu);
    let status = queue.next_reply().unwrap().completion.status();
    assert_eq!(status.kind(), Status::TRANSIENT_TRANSPORT_ERROR);
    assert!(!status.do_not_retry());
    assert_same(&queue.read(0, 512).into_data(), &[0; 512]);
}
