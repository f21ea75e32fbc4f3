//! The I/O commands, on each kind of medium.

use std::fs;

use farblock_nvme::nvm::{BlockRange, Control, DatasetManagement, DatasetRange, IoOpcode};
use farblock_nvme::{Command, Status};
use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::kernel::{self, Host, status_of};
use farblock_tests::raw::{self, Data, Queue, block_command};
use farblock_tests::{Fio, KIB, MIB, Scratch, Serve, Transport, device, farblock, lab, run, sh};
use zerocopy::IntoBytes;

use crate::initiator::{drive_bytes, round_trip};

/// Deallocates ranges of namespace 1, each given as its first block and its count.
fn deallocate(queue: &mut Queue, ranges: &[(u64, u32)]) -> Status {
    let list: Vec<_> = ranges
        .iter()
        .map(|&(start, blocks)| DatasetRange {
            context: 0.into(),
            blocks: blocks.into(),
            start: start.into(),
        })
        .collect();
    let arguments = DatasetManagement::deallocate(ranges.len());
    let command = Command::new(IoOpcode::DATASET_MANAGEMENT.0, 1, arguments);
    queue.execute(command, Data::InCapsule(list.as_bytes())).status()
}

fn flush(queue: &mut Queue) -> Status {
    queue.execute(Command::new(IoOpcode::FLUSH.0, 1, BlockRange::default()), Data::None).status()
}

/// Holds namespace 1, of 1 MiB or more in blocks of 512 bytes, to a model. Gives its first MiB.
fn follows_the_model(address: &str) -> Vec<u8> {
    let controller = raw::Host::new(address).connect();
    let mut queue = controller.queue(1, 8);
    let mut model = pattern(1, MIB);
    queue.write(0, &model).result();

    for (start, blocks, deallocate) in [(3, 1, false), (9, 300, false), (401, 300, true)] {
        let range = BlockRange::new(start, blocks, Control::new().with_deallocate(deallocate));
        queue.execute(Command::new(IoOpcode::WRITE_ZEROES.0, 1, range), Data::None).result();
        model[start as usize * 512..][..blocks as usize * 512].fill(0);
    }

    // Deallocated blocks may read as anything, but their neighbours must not change.
    let ranges = [(1025, 200), (1501, 3)];
    assert_eq!(deallocate(&mut queue, &ranges), Status::SUCCESS);
    for (start, blocks) in ranges {
        let now = queue.read(start, blocks as usize * 512).into_data();
        model[start as usize * 512..][..now.len()].copy_from_slice(&now);
    }

    let mut compare = |data: &[u8]| {
        queue.execute(block_command(IoOpcode::COMPARE, 0, 2048), Data::OnRequest(data)).status()
    };
    assert_eq!(compare(&model), Status::SUCCESS);
    let mut other = model.clone();
    other[MIB - 1] ^= 1;
    assert_eq!(compare(&other), Status::COMPARE_FAILURE);

    assert_eq!(flush(&mut queue), Status::SUCCESS);
    assert_same(&queue.read(0, MIB).into_data(), &model);
    model
}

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
fn a_file_system_without_direct_io_works_with_a_notice() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        sh(format!("mount -t ramfs ramfs {}", scratch.folder("ramfs")));
        let file = scratch.file("ramfs/disk", vec![0xff; MIB]);
        run(format!("dd if={file} of=/dev/null iflag=direct")).fails();

        let mut target = Serve::namespace(&format!("path = '{file}'\nblock_size = 512")).start();
        let model = follows_the_model(target.tcp());
        let read = farblock(format!("read {}", target.namespace(Transport::Rdma)));
        assert_same(&read.succeeds().stdout, &model);
        target.stop().says(&["O_DIRECT"]);
        assert_same(&fs::read(file).unwrap(), &model);
    });
}

#[test]
fn a_drive_follows_the_model_and_takes_every_command_from_nvme_cli() {
    lab::in_guest(|| {
        let target = Serve::path(lab::DRIVE).start();
        let (drive, scratch) = (Direct::open(lab::DRIVE), Scratch::new());
        drive.assert_holds(0, &follows_the_model(target.tcp()));

        for (seed, transport) in (2..).zip(lab::TRANSPORTS) {
            let host = Host::connect(target.address(transport));
            let disk = host.disk(1);
            let nvme = |verb, options: &str| run(format!("nvme {verb} {disk} {options}"));
            let mut model = pattern(seed, 64 * KIB);
            let range = format!("-s 0 -c 127 -z 65536 -d {}", scratch.file("data", &model));
            nvme("write", &format!("{range} --force-unit-access")).succeeds();
            nvme("compare", &range).succeeds();
            nvme("write-zeroes", "-s 5 -c 2").succeeds();
            model[5 * 512..8 * 512].fill(0);
            assert_eq!(status_of(&nvme("compare", &range).output()), 0x285);
            nvme("flush", "").succeeds();
            drive.assert_holds(0, &model);

            let before = device::counters(lab::DRIVE).discarded_bytes;
            nvme("dsm", "--ad -s 2048,8192 -b 2048,4096").succeeds();
            assert_eq!(device::counters(lab::DRIVE).discarded_bytes - before, 3 * MIB);
            let past_the_end = nvme("read", "-s 2097151 -c 1 -z 1024").output();
            assert_eq!(status_of(&past_the_end), 0x80);
            host.assert_undisturbed();
        }
    });
}

#[test]
fn a_drive_with_4_kib_sectors_is_served_in_them() {
    lab::in_guest(|| {
        device::format_drive(4);
        let target = Serve::path(lab::DRIVE).start();
        for (index, transport) in lab::TRANSPORTS.into_iter().enumerate() {
            let host = Host::connect(target.address(transport));
            let disk = host.disk(1);
            assert_eq!(kernel::disk_attribute(&disk, "queue/logical_block_size"), "4096");
            assert_eq!(kernel::disk_attribute(&disk, "size"), "2097152");
            let place = format!("--offset={}M --size=4M", 1020 - index * 4);
            let job = Fio::new(&format!("{place} --bsrange=4k-128k --iodepth=16"));
            job.write_and_verify(&disk);
            job.verify(lab::DRIVE);

            round_trip(&target.namespace(transport), drive_bytes);
            let mut model = drive_bytes();
            sh(format!("nvme write-zeroes {disk} -s 1 -c 1"));
            model[4 * KIB..12 * KIB].fill(0);
            assert_same(&drive_bytes(), &model);
            host.assert_undisturbed();
        }
    });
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
