//! Serving `/dev/ngXnY`.

use std::fs;

use farblock_backend::Passthrough;
use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::fixtures::recycling;
use farblock_tests::kernel::{self, Host, disk_attribute, status_of};
use farblock_tests::raw::{self, Data, block_command};
use farblock_tests::{
    HOST, KIB, MIB, NQN, Scratch, Serve, Transport, device, farblock, lab, run, sh, wait_until,
};

const GENERIC: &str = "/dev/ng0n1";

/// Runs `work`, and gives the Write commands that the drive's driver made meanwhile.
fn traced_writes(work: impl FnOnce()) -> Vec<String> {
    let switch = |on| fs::write("/sys/kernel/tracing/events/nvme/nvme_setup_cmd/enable", on);
    sh(
        "cd /sys/kernel; mountpoint -q tracing || mount -t tracefs none tracing; echo >tracing/trace",
    );
    switch("1").unwrap();
    work();
    switch("0").unwrap();
    let trace = fs::read_to_string("/sys/kernel/tracing/trace").unwrap();
    let writes = trace.lines().filter(|it| it.contains("nvme0:") && it.contains("nvme_cmd_write "));
    writes.map(str::to_owned).collect()
}

#[test]
#[ignore = "make test-guest"]
fn transfers_pass_the_block_layer_by_and_are_split_at_the_drives_limit() {
    lab::in_guest(|| {
        let limit: usize = disk_attribute(lab::DRIVE, "queue/max_hw_sectors_kb").parse().unwrap();
        assert!(limit * KIB < MIB, "this drive would need no splitting");
        for (seed, (format, mode)) in (1..).zip([(0, "through"), (4, "back")]) {
            device::format_drive(format);
            let keys = format!("path = '{GENERIC}'\nblock_size = 4096\nwrite_cache = '{mode}'");
            let target = Serve::namespace(&keys).start();
            for (offset, transport) in [4 * KIB, 8 * MIB].into_iter().zip(lab::TRANSPORTS) {
                let (namespace, data) = (target.namespace(transport), pattern(seed, 3 * MIB));
                let before = device::counters(lab::DRIVE).moved_bytes;
                let writes = traced_writes(|| {
                    farblock(format!("write {namespace} --offset {offset}"))
                        .input(&data)
                        .succeeds();
                });
                let read = farblock(format!("read {namespace} --offset {offset} --length 3M"));
                assert_same(&read.succeeds().stdout, &data);
                assert_eq!(device::counters(lab::DRIVE).moved_bytes, before);
                Direct::open(lab::DRIVE).assert_holds(offset, &data);

                let forced = writes.iter().filter(|write| write.contains("ctrl=0x4000")).count();
                assert!(writes.len() > 3, "{writes:#?}");
                assert_eq!(forced, if mode == "through" { writes.len() } else { 0 }, "{writes:#?}");
            }

            let host = Host::connect(target.address(Transport::Rdma));
            let (disk, flushes) = (host.disk(1), device::counters(lab::DRIVE).flushes);
            sh(format!("nvme write-zeroes {disk} -s 1 -c 0; nvme flush {disk}"));
            Direct::open(&disk).assert_holds(4 * KIB, &[0; 4 * KIB]);
            assert!(device::counters(lab::DRIVE).flushes > flushes);
            // No command of a host's reaches the drive, whatever that would make of it.
            let raw = run(format!("nvme io-passthru {disk} -n 1 --opcode 0x04")).output();
            assert_eq!(status_of(&raw), 0x001);
        }
    });
}

#[test]
#[ignore = "make test-guest"]
fn the_block_device_is_claimed_and_gives_the_identity() {
    lab::in_guest(|| {
        let (scratch, drive) = (Scratch::new(), lab::DRIVE);
        let folder = scratch.folder("ext4");
        sh(format!("mkfs.ext4 -q {drive} 16M; mount {drive} {folder}"));
        let (by_block, by_character) = (Serve::path(drive), Serve::path(GENERIC));
        let by_character = by_character.after(&by_block);
        by_character.refused().says(&[GENERIC, "mounted"]);
        sh(format!("umount {folder}"));
        let twice = format!("{drive} {GENERIC} --allow-any-host");
        Serve::arguments(&twice).refused().says(&["already exported"]);
        Serve::path("/dev/nvme0").refused().says(&["a character device"]);

        let uuids = [by_character, by_block].map(|serve| {
            let mut target = serve.start();
            run(format!("mount {drive} {folder}")).output().exited(32).says(&["busy"]);
            let uuid = target.status()["subsystems"][0]["namespaces"][0]["uuid"].clone();
            target.stop();
            uuid.as_str().unwrap().to_owned()
        });
        assert_eq!(uuids[0], uuids[1]);
    });
}

/// The kernel's host, connected to the kernel's target, makes an NVMe drive of any device.
fn drive_over(device: &str) -> (Host, kernel::Target, String) {
    let address = format!("tcp://{}:4421", lab::IP);
    let target = kernel::Target::start_at(device, std::slice::from_ref(&address));
    let host = Host::connect_with(&address, NQN, HOST, "");
    let generic = host.disk(1).replace("nvme", "ng");
    (host, target, generic)
}

#[test]
#[ignore = "make test-guest"]
fn a_restarted_target_waits_for_a_command_that_outlived_its_process() {
    lab::in_guest(|| {
        let (_host, _kernel, generic) = drive_over(&device::slow_to_write(12));
        let mut target = Serve::path(&generic).start();
        let controller = raw::Host::new(target.tcp()).connect();
        let (mut queue, old) = (controller.queue(1, 8), pattern(1, 4 * KIB));
        queue.submit(
            block_command(farblock_nvme::nvm::IoOpcode::WRITE, 0, 8),
            Data::InCapsule(&old),
        );
        wait_until("the write to be held", || device::held_writes() > 0);
        target.kill();
        Direct::open(lab::DRIVE).assert_holds(0, &[0; 4 * KIB]);

        target.restart();
        Direct::open(lab::DRIVE).assert_holds(0, &old);
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_command_that_the_drive_fails_is_never_a_success() {
    lab::in_guest(|| {
        let table = format!("0 65536 linear {0} 0\n65536 8 error\n65544 65528 zero", lab::DRIVE);
        let (_host, _kernel, generic) = drive_over(&device::mapped("faulty", &table));
        // The kernel would let the drive move more or less than a buffer holds.
        let open = |block| Passthrough::new(fs::File::open(&generic).unwrap(), block, 65536);
        assert!(
            open(512).is_ok() && open(4096).unwrap_err().to_string().contains("blocks of 4096")
        );

        let target = recycling::serve(&generic);
        let controller = raw::Host::new(target.tcp()).connect();
        recycling::Owner::connect(&target).stain();
        let reply = controller.queue(1, 8).read(65536 - 1024, MIB);
        assert_eq!((reply.code(), reply.data.len()), (0x281, 0));

        let namespace = target.namespace(Transport::Tcp);
        let write = farblock(format!("write {namespace} --offset 32M")).input(&[1; 4 * KIB]);
        write.fails().says(&["could not be written"]);
        let read = farblock(format!("read {namespace} --offset 32M --length 4K"));
        read.fails().says(&["could not be read"]);
        farblock(format!("write {namespace}")).input(&[1; 4 * KIB]).succeeds();
    });
}
