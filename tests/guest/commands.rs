//! The I/O commands, on each kind of medium.

use std::fs;

use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::fixtures::commands::follows_the_model;
use farblock_tests::fixtures::initiator::{drive_bytes, round_trip};
use farblock_tests::kernel::{self, Host, status_of};
use farblock_tests::{Fio, KIB, MIB, Scratch, Serve, Transport, device, farblock, lab, run, sh};

#[test]
#[ignore = "make test-guest"]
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
#[ignore = "make test-guest"]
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
#[ignore = "make test-guest"]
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
