//! A PDU that breaks the rules closes its own connection, and harms nothing else.

use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::tcp::{Digests, Fatal, Initialize, PduKind, ResponsePdu, Transfer, Violation};
use farblock_tests::data::{Random, assert_same, pattern};
use farblock_tests::fixtures::tcp::{host_with_digests, memory_target};
use farblock_tests::raw::{Connection, Data, Host, Queue, block_command};
use farblock_tests::{KIB, OTHER_HOST, Target, wait_until};

/// Runs `offend` while another host is connected, whose data and connection must last.
fn beside_another_host(offend: impl FnOnce(&Target)) {
    let mut target = memory_target();
    let bystander = Host { name: OTHER_HOST.into(), ..Host::new(target.tcp()) }.connect();
    let (mut queue, data) = (bystander.queue(1, 8), pattern(1, 64 * KIB));
    queue.write(0, &data).result();
    offend(&target);
    assert_same(&queue.read(0, data.len()).into_data(), &data);
    wait_until("the offenders' controllers to go", || target.controllers().len() == 1);
    target.stop();
}

#[test]
fn a_bad_opening_is_closed() {
    beside_another_host(|target| {
        let damaged = |at: usize, value| {
            let mut connection = Connection::silent(target.tcp());
            let request = Initialize::default();
            let mut pdu = connection.encode(PduKind::INITIALIZE_REQUEST, false, &request, &[]);
            pdu[at] = value;
            connection.send(&pdu);
            connection.expect_close()
        };
        assert_eq!(damaged(2, 24), Some(Violation::field(2)), "HLEN");
        assert_eq!(damaged(4, 129), Some(Violation::field(4)), "PLEN");
        assert_eq!(damaged(8, 1), Some(Violation { fatal: Fatal::UNSUPPORTED, field: 8 }), "PFV");
        assert_eq!(damaged(10, 32), Some(Violation::field(10)), "HPDA");

        let mut browser = Connection::silent(target.tcp());
        browser.send(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
        browser.expect_close();

        let mut hasty = Queue::new(Connection::silent(target.tcp()));
        hasty.submit(block_command(IoOpcode::READ, 0, 1), Data::Expect(512));
        assert_eq!(hasty.connection.expect_close().unwrap().fatal, Fatal::SEQUENCE);
    });
}

#[test]
fn a_bad_command_header_is_closed_and_its_field_named() {
    beside_another_host(|target| {
        let damaged = |host: Host, at: usize, value| {
            let controller = host.connect();
            let mut queue = controller.queue(1, 8);
            let write = block_command(IoOpcode::WRITE, 0, 1);
            let (_, mut pdu) = queue.prepare(write, Data::InCapsule(&[0; 512]));
            pdu[at] = value;
            queue.connection.send(&pdu);
            queue.connection.expect_close().expect("a C2HTermReq")
        };
        for (at, value) in [(0, 8), (0, 0xff), (1, 1), (1, 2), (2, 71), (3, 8)] {
            assert_eq!(damaged(Host::new(target.tcp()), at, value), Violation::field(at));
        }
        let huge = damaged(Host::new(target.tcp()), 7, 0xff);
        assert!([Fatal::LIMIT_EXCEEDED, Fatal::HEADER_FIELD].contains(&huge.fatal), "{huge}");
        assert_eq!(damaged(host_with_digests(target), 20, 1).fatal, Fatal::HEADER_DIGEST);
    });
}

#[test]
fn a_pdu_that_is_not_the_hosts_to_send_is_closed() {
    beside_another_host(|target| {
        let encoders: [fn(&Connection) -> Vec<u8>; 4] = [
            |it| it.encode(PduKind::INITIALIZE_REQUEST, false, &Initialize::default(), &[]),
            |it| it.encode(PduKind::RESPONSE, false, &ResponsePdu::default(), &[]),
            |it| it.encode(PduKind::TARGET_DATA, true, &Transfer::new(0, 0, 0, 512), &[0; 512]),
            |it| it.encode(PduKind::HOST_DATA, true, &Transfer::new(0, 0, 0, 512), &[0; 512]),
        ];
        for encode in encoders {
            let controller = Host::new(target.tcp()).connect();
            let mut connection = controller.queue(1, 8).connection;
            connection.send(&encode(&connection));
            assert!(connection.expect_close().is_some());
        }
    });
}

#[test]
fn data_that_was_not_asked_for_is_closed() {
    beside_another_host(|target| {
        let damages: [fn(&mut Transfer); 6] = [
            |part| part.tag ^= 0x4000,
            |part| part.command_id ^= 1,
            |part| part.offset = 512.into(),
            |part| part.offset = (u32::MAX - 3).into(),
            |part| part.length = 512.into(),
            |part| part.length = 2048.into(),
        ];
        let lengths = [1024, 1024, 1024, 1024, 1024, 2048];
        for (index, (damage, length)) in damages.into_iter().zip(lengths).enumerate() {
            let controller = Host::new(target.tcp()).connect();
            let mut queue = controller.queue(1, 8);
            let id =
                queue.submit(block_command(IoOpcode::WRITE, 0, 2), Data::OnRequest(&[0; 1024]));
            let mut connection = queue.connection;
            let request: Transfer = connection.receive().unwrap().header();
            let mut part = Transfer::new(id, request.tag.get(), 0, 1024);
            damage(&mut part);
            connection.send(&connection.encode(PduKind::HOST_DATA, true, &part, &vec![0; length]));
            assert!(connection.expect_close().is_some(), "case {index}");
        }
    });
}

#[test]
fn a_write_that_is_cut_short_stores_nothing() {
    beside_another_host(|target| {
        for cut in [3, 40, 72, 300, 583] {
            let controller = Host::new(target.tcp()).connect();
            let mut queue = controller.queue(1, 8);
            let write = block_command(IoOpcode::WRITE, 0, 1);
            let (_, pdu) = queue.prepare(write, Data::InCapsule(&[0; 512]));
            queue.connection.send(&pdu[..cut]);
            queue.connection.finish();
            queue.connection.expect_close();
        }
    });
}

#[test]
fn a_command_before_connect_reads_nothing() {
    beside_another_host(|target| {
        let mut queue = Queue::new(Connection::open(target.tcp(), Digests::new()));
        let reply = queue.read(0, 512);
        assert!(!reply.status().is_success() && reply.data.is_empty(), "{reply:?}");
    });
}

#[test]
fn randomly_damaged_commands_never_end_the_target() {
    let mut target = memory_target();
    let mut random = Random::new(1);
    for _ in 0..300 {
        let controller = Host::new(target.tcp()).connect();
        let mut queue =
            if random.below(2) == 0 { controller.queue(1, 32) } else { controller.admin };
        let opcodes = [0x00, 0x01, 0x02, 0x05, 0x06, 0x08, 0x09, 0x0a, 0x0c, 0x18, 0x7f, 0xc0];
        for _ in 0..8 {
            let command = block_command(IoOpcode(opcodes[random.below(opcodes.len())]), 2, 1);
            let payload = pattern(random.word(), 512);
            let data =
                [Data::None, Data::Expect(512), Data::Expect(4096), Data::InCapsule(&payload)];
            let (_, mut pdu) = queue.prepare(command, data[random.below(data.len())]);
            for _ in 0..random.below(4) {
                pdu[random.below(72)] = [0, 1, 0xff, random.word() as u8][random.below(4)];
            }
            queue.connection.send(&pdu);
        }
        queue.connection.finish();
        while queue.connection.receive().is_some() {}
    }
    wait_until("every controller to go", || target.controllers().is_empty());
    target.stop();
}
