//! Changing a running target, as its hosts see it.

use std::fs;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::raw::{self, Data, block_command};
use farblock_tests::{HOST, Load, MIB, Mount, NQN, OTHER_HOST, Scratch, Serve, Transport};
use farblock_tests::{device, kernel, lab, sh, wait_until};

#[test]
#[ignore = "make test-guest"]
fn linux_under_load_sees_a_namespace_appear_grow_and_disappear() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let target = Serve::config(&format!(
            "[[subsystem]]\nnqn = '{NQN}'\nhost = [{{ nqn = '{HOST}' }}]\n\
             [[subsystem.namespace]]\nid = 1\npath = '{}'\n\
             [[subsystem.namespace]]\nid = 2\nmemory = '8M'",
            lab::DRIVE
        ))
        .start();
        let host = kernel::Host::connect(target.address(Transport::Rdma));
        let disks = [1, 2].map(|id| host.disk(id));
        let loads = disks.each_ref().map(|disk| Load::start(disk));
        let change = |line: String| {
            target.ask(line).succeeds();
            loads.iter().for_each(Load::wait_for_progress);
        };
        let wait_for_size = |disk: &str, bytes: usize| {
            wait_until("the new size", || {
                kernel::disk_attribute(disk, "size") == (bytes / 512).to_string()
            });
        };

        let (file, data) = (scratch.path("volume"), pattern(1, MIB));
        change(format!("namespace add {NQN} {file} --size 8M --ana-group 2"));
        let disk = host.disk(3);
        let third = Load::start(&disk);
        change(format!("namespace resize {NQN} 3 16M"));
        wait_for_size(&disk, 16 * MIB);
        Direct::open(&disk).write(15 * MIB, &data);
        assert_same(&fs::read(&file).unwrap()[15 * MIB..], &data);
        target.ask(format!("namespace resize {NQN} 3 12M")).fails().says(&["--allow-shrink"]);
        change(format!("namespace resize {NQN} 3 12M --allow-shrink"));
        wait_for_size(&disk, 12 * MIB);
        let model = third.finish();
        change(format!("namespace remove {NQN} 3 --force"));
        wait_until("the disk to go", || !fs::exists(&disk).unwrap());
        let left = fs::read(&file).unwrap();
        assert_eq!(left.len(), 12 * MIB);
        assert_same(&left[..model.len()], &model);

        // A device is resized by its own tools, and a reload takes that up.
        let backing = device::null_block("backing", "size=64");
        let volume = device::mapped("volume", &format!("0 16384 linear {backing} 0"));
        change(format!("namespace add {NQN} {volume} --id 3"));
        let disk = host.disk(3);
        device::remap("volume", &format!("0 32768 linear {backing} 0"));
        target.ask(format!("namespace resize {NQN} 3 32M")).fails().says(&["the device itself"]);
        change("reload".into());
        wait_for_size(&disk, 16 * MIB);
        Direct::open(&disk).write(15 * MIB, &data);
        change(format!("namespace remove {NQN} 3 --force"));
        wait_until("the disk to go", || !fs::exists(&disk).unwrap());
        device::dmsetup("remove volume").succeeds();

        // Another host, and a listener of its own, come and go.
        let address = "rdma://192.0.2.1:4421";
        change(format!("listener add {address}"));
        change(format!("host add {NQN} {OTHER_HOST}"));
        let other = kernel::Host::connect_with(address, NQN, OTHER_HOST, "");
        change(format!("host remove {NQN} {OTHER_HOST}"));
        wait_until("the kernel to give up", || !fs::exists(other.device()).unwrap());
        change(format!("listener remove {address}"));

        host.assert_undisturbed();
        for (disk, load) in disks.iter().zip(loads) {
            Direct::open(disk).assert_holds(0, &load.finish());
        }
        let errors =
            format!("dmesg | grep -E 'I/O error.*({}|{})' || true", &disks[0][5..], &disks[1][5..]);
        assert_eq!(sh(errors).text(), "");
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_removal_waits_for_the_writes_that_it_forbids() {
    lab::in_guest(|| {
        let drive = device::slow_to_write(2);
        let config = format!(
            "[[subsystem]]\nnqn = '{NQN}'\n[[subsystem.host]]\nnqn = '{HOST}'\n\
             [[subsystem.namespace]]\nid = 1\npath = '{drive}'"
        );
        let target = Serve::config(&config).start();
        for (seed, line) in (1..)
            .zip([format!("host remove {NQN} {HOST}"), format!("namespace remove {NQN} 1 --force")])
        {
            let (host, data) = (raw::Host::new(target.tcp()).connect(), pattern(seed, 4096));
            let mut queue = host.queue(1, 8);
            queue.submit(block_command(IoOpcode::WRITE, 0, 8), Data::InCapsule(&data));
            wait_until("the write to reach the drive", || device::held_writes() > 0);
            target.ask(line).succeeds();
            Direct::open(lab::DRIVE).assert_holds(0, &data);
            target.ask(format!("host add {NQN} {HOST}")).succeeds();
        }
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_host_that_was_told_of_no_cache_gets_durable_writes_from_a_later_one() {
    lab::in_guest(|| {
        let target = Serve::namespace("memory = '1M'").start();
        let early = raw::Host::new(target.tcp()).connect();
        let drive = device::null_block("cached", "size=64 cache_size=16 fua=0");
        target.ask(format!("namespace add {NQN} {drive} --write-cache back")).succeeds();
        let late = raw::Host::new(target.tcp()).connect();
        let flushes = [early, late].map(|host| {
            let (before, mut write) =
                (device::counters(&drive).flushes, block_command(IoOpcode::WRITE, 0, 8));
            write.nsid = 2.into();
            host.queue(1, 8).execute(write, Data::InCapsule(&[1; 4096])).result();
            device::counters(&drive).flushes - before
        });
        assert!(flushes[0] > 0 && flushes[1] == 0, "{flushes:?}");
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_mount_follows_its_namespaces() {
    lab::in_guest(|| {
        let target = Serve::namespace("memory = '1M'").start();
        let mount = Mount::start(target.tcp());
        let size = |id| fs::metadata(mount.file(NQN, id)).map(|it| it.len()).ok();
        for (line, expected) in
            [("add", Some(1 << 20)), ("resize", Some(2 << 20)), ("remove", None)]
        {
            let rest = match line {
                "add" => "--memory 1M",
                "resize" => "2 2M",
                _ => "2",
            };
            target.ask(format!("namespace {line} {NQN} {rest}")).succeeds();
            wait_until(line, || size(2) == expected);
        }
        assert_eq!(fs::read(mount.file(NQN, 1)).unwrap().len(), MIB);
    });
}
