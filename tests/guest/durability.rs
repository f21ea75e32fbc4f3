//! When writes reach stable media, and what hosts are told when they can't.

use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use farblock_nvme::{Command, Status};
use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::kernel::{self, Host, status_of};
use farblock_tests::raw::{self, Data, block_command};
use farblock_tests::{KIB, MIB, Scratch, Serve, device, farblock, lab, run, sh, wait_until};

/// Serves `path` in each mode, and watches the flushes of the `disk` that it is on.
fn flushes_when_it_must(path: &str, disk: &str) {
    let flushes = || device::counters(disk).flushes;
    let block = Data::InCapsule(&[1; 4 * KIB]);
    for (mode, cached) in [("through", false), ("back", true)] {
        let keys = format!("path = '{path}'\nblock_size = 512\nwrite_cache = '{mode}'");
        let mut target = Serve::namespace(&keys).start();
        let host = Host::connect(target.tcp());
        assert_eq!(
            kernel::disk_attribute(&host.disk(1), "queue/write_cache"),
            format!("write {mode}")
        );
        drop(host);

        let controller = raw::Host::new(target.tcp()).connect();
        let mut queue = controller.queue(1, 8);
        let mut flushed_by = |opcode: IoOpcode, forced, data| {
            let range = BlockRange::new(0, 8, Control::new().with_force_unit_access(forced));
            let range = if opcode == IoOpcode::FLUSH { BlockRange::default() } else { range };
            let before = flushes();
            queue.execute(Command::new(opcode.0, 1, range), data).result();
            flushes() > before
        };
        for (opcode, data) in [(IoOpcode::WRITE, block), (IoOpcode::WRITE_ZEROES, Data::None)] {
            assert_eq!(flushed_by(opcode, false, data), !cached, "{opcode:?}, {mode}, {path}");
            assert!(flushed_by(opcode, true, data), "{opcode:?} with FUA, {mode}, {path}");
        }
        if cached {
            flushed_by(IoOpcode::WRITE, false, block);
            assert!(flushed_by(IoOpcode::FLUSH, false, Data::None), "Flush, {path}");
            flushed_by(IoOpcode::WRITE, false, block);
            let before = flushes();
            target.stop();
            assert!(flushes() > before, "SIGTERM, {path}");
        }
    }
}

#[test]
#[ignore = "make test-guest"]
fn each_cache_mode_flushes_exactly_when_it_must() {
    lab::in_guest(|| {
        // Without FUA of its own, only a flush makes this disk's writes durable.
        let disk = device::null_block("cached", "size=64 cache_size=16 fua=0");
        flushes_when_it_must(&disk, &disk);

        let scratch = Scratch::new();
        let folder = scratch.folder("ext4");
        sh(format!(
            "mkfs.ext4 -qF -E lazy_itable_init=0 {disk}; mount -o commit=900 {disk} {folder}"
        ));
        let file = scratch.file("ext4/disk", pattern(1, MIB));
        sh(format!("sync -f {folder}"));
        flushes_when_it_must(&file, &disk);
    });
}

#[test]
#[ignore = "make test-guest"]
fn sigterm_lets_a_write_in_flight_finish() {
    lab::in_guest(|| {
        let slow = device::slow_to_write(4);
        let mut target = Serve::path(&slow).start();
        let controller = raw::Host::new(target.tcp()).connect();
        let (mut writer, mut reader) = (controller.queue(1, 8), controller.queue(2, 8));
        let data = pattern(1, 4 * KIB);
        writer.submit(block_command(IoOpcode::WRITE, 0, 8), Data::InCapsule(&data));
        wait_until("the write to be held", || device::held_writes() > 0);
        reader.read(64, 512).result();

        target.stop();
        assert_eq!(device::held_writes(), 0);
        Direct::open(lab::DRIVE).assert_holds(0, &data);
        assert_eq!(writer.next_reply().map(|reply| reply.status()), Some(Status::SUCCESS));
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_media_error_fails_that_command_alone() {
    lab::in_guest(|| {
        let drive = lab::DRIVE;
        let table = format!("0 2048 linear {drive} 0\n2048 8 error\n2056 2040 linear {drive} 2056");
        let target = Serve::path(&device::mapped("faulty", &table)).start();
        for (seed, transport) in (1..).zip(lab::TRANSPORTS) {
            let host = Host::connect(target.address(transport));
            let disk = host.disk(1);
            // Only the end of this range is bad: part of a transfer is not a success.
            let nvme = |verb| run(format!("nvme {verb} {disk} -s 2040 -c 15 -z 8192 -d /dev/zero"));
            assert_eq!(status_of(&nvme("read").output()), 0x281);
            assert_eq!(status_of(&nvme("write").output()), 0x280);
            assert_eq!(status_of(&nvme("compare").output()), 0x281);
            let zeroes = run(format!("nvme write-zeroes {disk} -s 2040 -c 15")).output();
            assert_eq!(status_of(&zeroes), 0x280);

            let namespace = target.namespace(transport);
            farblock(format!("read {namespace}")).fails().says(&["could not be read"]);
            let write = farblock(format!("write {namespace} --offset 1M")).input(&[1; 4 * KIB]);
            write.fails().says(&["could not be written"]);

            let data = pattern(seed, 64 * KIB);
            Direct::open(&disk).write(0, &data);
            Direct::open(drive).assert_holds(0, &data);
            host.assert_undisturbed();
        }
        let errors = &target.status()["subsystems"][0]["namespaces"][0]["media_errors"];
        assert!(errors.as_u64().unwrap() >= 12, "{errors}");
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_full_disk_fails_the_write_until_there_is_room() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let (drive, folder) = (lab::DRIVE, scratch.folder("ext4"));
        sh(format!("mkfs.ext4 -q -m 0 {drive} 16M; mount {drive} {folder}"));
        let (file, kept) = (scratch.file("ext4/sparse", pattern(1, MIB)), pattern(1, MIB));
        sh(format!("truncate -s 64M {file}"));
        let target = Serve::namespace(&format!("path = '{file}'\nblock_size = 512")).start();
        run(format!("dd if=/dev/zero of={folder}/filler bs=64K oflag=direct")).fails();

        for transport in lab::TRANSPORTS {
            let host = Host::connect(target.address(transport));
            let write =
                format!("nvme write {} -s 8192 -c 511 -z 262144 -d /dev/zero", host.disk(1));
            assert_eq!(status_of(&run(write).output()), 0x81);
            let write = farblock(format!("write {} --offset 8M", target.namespace(transport)));
            write.input(&kept).fails().says(&["no space"]);
            Direct::open(&host.disk(1)).assert_holds(0, &kept);
            host.assert_undisturbed();
        }

        sh(format!("rm {folder}/filler; sync -f {folder}"));
        farblock(format!("write {} --offset 8M", target.tcp())).input(&kept).succeeds();
        assert_same(&Direct::open(&file).read(8 * MIB, MIB), &kept);
    });
}
