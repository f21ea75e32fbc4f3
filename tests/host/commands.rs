//! The I/O commands, on each kind of medium.

use std::fs;

use farblock_nvme::Status;
use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::commands::{deallocate, follows_the_model};
use farblock_tests::raw::{self, Data, block_command};
use farblock_tests::{MIB, Scratch, Serve, farblock};

#[test]
fn memory_follows_the_model() {
    follows_the_model(Serve::namespace("memory = '1M'\nblock_size = 512").start().tcp());
}

#[test]
fn a_file_follows_the_model_in_both_cache_modes() {
    for mode in ["through", "back"] {
        let scratch = Scratch::new();
        let file = scratch.file("disk", vec![0xff; MIB]);
        let keys = format!("path = '{file}'\nblock_size = 512\nwrite_cache = '{mode}'");
        let model = follows_the_model(Serve::namespace(&keys).start().tcp());
        assert_same(&fs::read(file).unwrap(), &model);
    }
}

#[test]
fn a_read_only_namespace_refuses_every_change() {
    let (scratch, data) = (Scratch::new(), pattern(1, MIB));
    let file = scratch.file("disk", &data);
    let keys = format!("path = '{file}'\nblock_size = 512\nread_only = true");
    let target = Serve::namespace(&keys).start();
    let controller = raw::Host::new(target.tcp()).connect();
    let mut queue = controller.queue(1, 8);

    assert_eq!(queue.write(0, &[0; 512]).status(), Status::WRITE_PROTECTED);
    let zeroes = queue.execute(block_command(IoOpcode::WRITE_ZEROES, 0, 8), Data::None);
    assert_eq!(zeroes.status(), Status::WRITE_PROTECTED);
    assert_eq!(deallocate(&mut queue, &[(0, 2048)]), Status::WRITE_PROTECTED);
    farblock(format!("write {}", target.tcp())).input(b"data").fails().says(&["read-only"]);
    assert_same(&queue.read(0, MIB).into_data(), &data);
    assert_same(&fs::read(file).unwrap(), &data);
}

#[test]
fn an_invalid_command_fails_alone_and_changes_nothing() {
    let (scratch, data) = (Scratch::new(), pattern(1, 2 * MIB));
    let file = scratch.file("disk", &data);
    let target = Serve::namespace(&format!("path = '{file}'\nblock_size = 512")).start();
    let controller = raw::Host::new(target.tcp()).connect();
    let mut queue = controller.queue(1, 8);

    for start in [4095, 4096, 1 << 55, u64::MAX] {
        for (opcode, data) in [
            (IoOpcode::READ, Data::Expect(1024)),
            (IoOpcode::WRITE, Data::InCapsule(&[0; 1024])),
            (IoOpcode::WRITE, Data::OnRequest(&[0; 1024])),
            (IoOpcode::COMPARE, Data::InCapsule(&[0; 1024])),
            (IoOpcode::WRITE_ZEROES, Data::None),
        ] {
            let status = queue.execute(block_command(opcode, start, 2), data).status();
            assert_eq!(status, Status::LBA_OUT_OF_RANGE, "{opcode:?} at {start}");
        }
        assert_eq!(deallocate(&mut queue, &[(0, 64), (start, 2)]), Status::LBA_OUT_OF_RANGE);
    }

    let write = block_command(IoOpcode::WRITE, 0, 2);
    assert_eq!(
        queue.execute(write, Data::InCapsule(&[0; 512])).status(),
        Status::SGL_LENGTH_INVALID
    );
    for nsid in [0, 2, u32::MAX] {
        let mut elsewhere = write;
        elsewhere.nsid = nsid.into();
        let status = queue.execute(elsewhere, Data::InCapsule(&[0; 1024])).status();
        assert_eq!(status, Status::INVALID_NAMESPACE, "namespace {nsid}");
    }
    let unknown = block_command(IoOpcode(0x7c), 0, 1);
    assert_eq!(queue.execute(unknown, Data::None).status(), Status::INVALID_OPCODE);
    assert_eq!(queue.write(0, &vec![0; MIB + 512]).status(), Status::INVALID_FIELD, "above MDTS");

    assert_same(&queue.read(4095, 512).into_data(), &data[2 * MIB - 512..]);
    assert_same(&fs::read(file).unwrap(), &data);
}
