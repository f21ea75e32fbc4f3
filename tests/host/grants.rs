//! Hosts that are limited to some namespaces, or to reading.

use std::fs;

use farblock_nvme::log::LogId;
use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::grants::{grant, start};
use farblock_tests::raw::{self, Data, Sharer, block_command, command, copy_sources, fused};
use farblock_tests::{HOST, MIB, NQN, OTHER_HOST, Scratch, Serve};

const INVALID_NAMESPACE: u16 = 0x0b;

const WRITE_PROTECTED: u16 = 0x20;

#[test]
fn a_namespace_that_a_host_may_not_use_does_not_exist_for_it() {
    let target = start("memory = '1M'", "namespaces = [2, 3]");
    let mut host = raw::Host::new(target.tcp()).connect();
    let mut identify =
        |nsid, subject| host.admin.execute(command(0x06, nsid, &[subject]), Data::Expect(4096));
    assert_eq!(identify(0, 2).into_data()[..8], [2, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(identify(1, 0).into_data(), [0; 4096]);
    assert_eq!(identify(1, 3).code(), INVALID_NAMESPACE);
    assert_eq!(host.log(LogId::ANA, 48, 8).into_data(), [2, 0, 0, 0, 0, 0, 0, 0]);
    let health = command(0x02, 1, &[2 | 127 << 16]);
    assert_eq!(host.admin.execute(health, Data::Expect(512)).code(), INVALID_NAMESPACE);
    let mut queue = host.queue(1, 8);
    let statuses = queue.statuses([
        (block_command(IoOpcode::READ, 0, 1), Data::Expect(512)),
        (block_command(IoOpcode::WRITE_ZEROES, 0, 1), Data::None),
        (command(0x00, 1, &[]), Data::None),
        (command(0x0d, 1, &[]), Data::InCapsule(&[1; 16])),
        (command(0x0e, 1, &[15, 1]), Data::Expect(64)),
    ]);
    assert_eq!(statuses, [INVALID_NAMESPACE; 5]);
    queue.execute(command(0x02, 2, &[]), Data::Expect(512)).result();
    assert_eq!(Sharer::connect(target.tcp(), "other-host").register(1), 0);

    // A new namespace gets no ID that a host is waiting for, and an empty list is not every one.
    assert!(target.process.log().contains("may use namespace 3, and there is none"));
    assert!(
        target
            .ask(format!("namespace add {NQN} --memory 1M"))
            .succeeds()
            .text()
            .contains("namespace 4")
    );
    grant(&target, "--namespaces none");
    assert_eq!(queue.execute(command(0x02, 2, &[]), Data::Expect(512)).code(), INVALID_NAMESPACE);
    grant(&target, "--namespaces all");
    queue.read(0, 512).result();
}

#[test]
fn a_host_that_may_only_read_changes_neither_blocks_nor_reservations() {
    let (scratch, data) = (Scratch::new(), pattern(1, MIB));
    let file = scratch.file("disk", &data);
    let target = start(&format!("path = '{file}'\nblock_size = 512"), "read_only = true");
    let mut host = raw::Host::new(target.tcp()).connect();
    let (mut queue, block) = (host.queue(1, 16), |opcode| block_command(opcode, 0, 1));
    let range = [[0, 0, 0, 0, 8, 0, 0, 0], [0; 8]].concat();
    let statuses = queue.statuses([
        (block(IoOpcode::WRITE), Data::InCapsule(&[0; 512])),
        (block(IoOpcode::WRITE), Data::OnRequest(&[0; 512])),
        (block(IoOpcode::WRITE_ZEROES), Data::None),
        (command(0x09, 1, &[0, 4]), Data::InCapsule(&range)),
        (command(0x19, 1, &[8]), Data::InCapsule(&copy_sources(&[(0, 1)]))),
        (command(0x0d, 1, &[]), Data::InCapsule(&[1; 16])),
        (command(0x11, 1, &[1 << 8]), Data::InCapsule(&[1; 16])),
        (command(0x15, 1, &[1]), Data::InCapsule(&[1; 8])),
    ]);
    assert_eq!(statuses, [WRITE_PROTECTED; 8]);
    let pair = queue.statuses([
        (fused(1, block(IoOpcode::COMPARE)), Data::InCapsule(&data[..512])),
        (fused(2, block(IoOpcode::WRITE)), Data::InCapsule(&[0; 512])),
    ]);
    assert!(pair.contains(&WRITE_PROTECTED) && !pair.contains(&0), "{pair:x?}");
    assert_eq!(
        host.admin.execute(command(0x09, 1, &[0x83, 1]), Data::None).code(),
        WRITE_PROTECTED
    );
    let harmless = [
        (command(0x00, 1, &[]), Data::None),
        (block(IoOpcode::COMPARE), Data::InCapsule(&data[..512])),
    ];
    assert_eq!(queue.statuses(harmless), [0; 2]);
    assert_same(&queue.read(0, MIB).into_data(), &data);
    assert_eq!(Sharer::connect(target.tcp(), "other-host").register(1), 0);
}

#[test]
fn a_write_whose_data_comes_after_its_host_was_limited_does_not_land() {
    let target = start("memory = '1M'", "");
    let host = raw::Host::new(target.tcp()).connect();
    let mut queue = host.queue(1, 8);
    for (flags, status) in [("--read-only", WRITE_PROTECTED), ("--namespaces 2", INVALID_NAMESPACE)]
    {
        queue.submit(block_command(IoOpcode::WRITE, 0, 64), Data::OnRequest(&[7; 32 << 10]));
        queue.connection.wait_until_readable();
        grant(&target, flags);
        assert_eq!(queue.next_reply().unwrap().code(), status);
        grant(&target, "--read-write --namespaces all");
        assert_eq!(queue.read(0, 512).into_data(), [0; 512]);
    }
}

#[test]
fn a_grant_does_not_pass_to_the_next_volume_with_its_id() {
    let scratch = Scratch::new();
    let (own, next) = (scratch.file("own", vec![1; MIB]), scratch.path("next"));
    let target = start(&format!("path = '{own}'"), "namespaces = [1, 2]");
    let remove = || _ = target.ask(format!("namespace remove {NQN} 1")).succeeds();
    remove();
    target.ask(format!("namespace add {NQN} {own} --id 1")).succeeds();
    remove();
    let add = format!("namespace add {NQN} {next} --size 1M --id 1");
    let refusal = target.ask(&add).fails().says(&[HOST, "--namespaces 2`", "--force"]).stderr;
    assert!(!fs::exists(&next).unwrap());
    target.ask(format!("{add} --force --dry-run")).succeeds();
    target.ask(refusal.split('`').nth(1).unwrap().strip_prefix("farblockd").unwrap()).succeeds();
    target.ask(&add).succeeds();
}

#[test]
fn disconnecting_a_mistyped_host_fails_even_where_any_host_may_connect() {
    let target = Serve::namespace("memory = '1M'").start();
    let _controller = raw::Host::new(target.tcp()).connect();
    let disconnect = |host| target.ask(format!("host disconnect --all-subsystems {host}"));
    disconnect(OTHER_HOST).fails().says(&["there is no host"]);
    assert!(disconnect(HOST).succeeds().text().contains("disconnect host"));
}
