//! `farblock connect`. In the guest, which has ublk.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use farblock_tests::Transport::{Rdma, Tcp};
use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::device::{counters, format_drive, null_block};
use farblock_tests::{
    BlockDevice, Cable, Fio, KIB, Load, MIB, NQN, Process, Run, Scratch, Serve, Signal, binaries,
    farblock, kernel, lab, run, sh, wait_until,
};

/// So that a busy machine loses no path unless the test says so.
const LONG_KATO: &str = "--keep-alive 60";

const KERNEL_SUBSYSTEMS: &str = "/sys/kernel/config/nvmet/subsystems";

/// A process that writes a file of 64 KiB to the start of a disk, in one request and no flush.
fn writer(from: &str, disk: &str) -> Process {
    run(format!("dd if={from} of={disk} bs=64k oflag=direct conv=nocreat")).spawn()
}

fn loop_over(path: &str) -> String {
    sh(format!("modprobe loop; losetup --find --show {path}")).text()
}

fn survives_the_death_of_either_end(make: &str, check: &str) {
    let (scratch, stop) = (Scratch::new(), Arc::new(AtomicBool::new(false)));
    let folder = scratch.folder("mount");
    let mut target = Serve::path(lab::DRIVE).start();
    let mut device = BlockDevice::connect(&format!("{} {LONG_KATO}", target.namespace(Rdma)));
    let (checked, modelled) = (format!("{folder}/checked"), format!("{folder}/modelled"));
    sh(format!("{make} {0}; mount {0} {folder}; truncate -s 8M {checked} {modelled}", device.path));

    // Each round has its own pattern, so a write that is lost or late shows.
    let job = |round: u32| {
        Fio::new(&format!(
            "--size=8M --bssplit=4k/50:68k/45:1m/5 --iodepth=16 --fsync=32 --verify_pattern={round:#010x}"
        ))
    };
    let (file, stopped) = (checked.clone(), stop.clone());
    let fio = thread::spawn(move || {
        (1..).find(|&round| {
            job(round).write_and_verify(&file);
            stopped.load(Relaxed)
        })
    });
    wait_until("fio to write", || fs::read(&checked).unwrap().iter().any(|&byte| byte != 0));
    let load = Load::start(&modelled);
    for _ in 0..2 {
        device.wait_for_writes_in_flight(1);
        target.kill();
        target.restart();
        load.wait_for_progress();

        device.wait_for_writes_in_flight(1);
        device.signal(Signal::KILL);
        device.connect_again();
        load.wait_for_progress();
    }
    stop.store(true, Relaxed);
    let model = load.finish();
    let last_round = fio.join().unwrap().unwrap();
    sh(format!("umount {folder}"));
    device.disconnect().succeeds();
    device.assert_gone();
    target.stop();

    sh(format!("{check} {0}; mount {0} {folder}", lab::DRIVE));
    job(last_round).verify(&checked);
    Direct::open(&modelled).assert_holds(0, &model);
    sh(format!("umount {folder}"));
    let log = run("dmesg").succeeds().text();
    assert!(!log.contains("error, dev ublk") && !log.contains("WARNING"), "{log}");
}

#[test]
#[ignore = "make test-guest"]
fn ext4_survives_the_death_of_either_end() {
    lab::in_guest(|| survives_the_death_of_either_end("mkfs.ext4 -q -J size=4", "e2fsck -fn"));
}

#[test]
#[ignore = "make test-guest"]
fn xfs_survives_the_death_of_either_end() {
    lab::in_guest(|| survives_the_death_of_either_end("mkfs.xfs -q", "xfs_repair -n"));
}

#[test]
#[ignore = "make test-guest"]
fn a_target_that_cannot_fence_is_waited_out_and_resizing_is_reported() {
    lab::in_guest(|| {
        let (scratch, keep_alive) = (Scratch::new(), Duration::from_secs(10));
        let (before, data) = (pattern(1, 64 * KIB), pattern(2, 64 * KIB));
        let (backing, source) = (scratch.file("disk", &before), scratch.file("source", &data));
        let resize = |size: &str| sh(format!("truncate -s {size} {backing}"));
        resize("8M");
        let drive = loop_over(&backing);
        let [cable, _] = Cable::pair();
        let _target = kernel::Target::start_at(&drive, &[cable.address()]);
        // One tag, so that the process dies with all that its queue has.
        let line = format!("{} --keep-alive 10 --queues 1 --depth 1", cable.namespace());
        farblock(format!("connect {line}")).fails().says(&[
            "no reservations",
            "--only-writer",
            "--shared",
        ]);
        let line = line + " --only-writer";
        let mut device = BlockDevice::connect(&line);
        let disk = Direct::open(&device.path);

        disk.assert_holds(0, &before);
        cable.black_hole();
        let mut write = writer(&source, &device.path);
        wait_until("the write to be sent", || sh("ls /dev/shm").text().contains(".lease"));
        device.wait_for_writes_in_flight(1);
        device.signal(Signal::KILL);
        let killed = Instant::now();
        cable.restore();
        device.connect_again();
        // The write is held by the second process now, which dies with it too.
        device.wait_for_writes_in_flight(1);
        Direct::open(&drive).assert_holds(0, &before);
        device.signal(Signal::KILL);
        device.connect_again();
        write.wait().exited(0);
        assert!(killed.elapsed() >= 2 * keep_alive, "written after {:?}", killed.elapsed());
        disk.assert_holds(0, &data);

        let namespace = format!("{KERNEL_SUBSYSTEMS}/{NQN}/namespaces/1");
        for (size, words) in [("16M", "cannot resize a live ublk device"), ("4M", "has shrunk")] {
            resize(size);
            sh(format!("losetup --set-capacity {drive}; echo 1 >{namespace}/revalidate_size"));
            device.wait_for_log(words);
            assert_eq!(device.attribute("size"), "16384");
        }
        disk.assert_holds(0, &data);
        assert!(disk.try_read(6 * MIB, 4096).is_err() && disk.try_write(6 * MIB, &data).is_err());

        sh(format!("echo 0 >{namespace}/enable"));
        device.wait_for_log("has no namespace 1");
        assert!(disk.try_read(0, 4096).is_err());
        assert_eq!(device.listed()["state"], "missing");
    });
}

#[test]
#[ignore = "make test-guest"]
fn the_device_has_the_limits_and_commands_of_its_namespace() {
    lab::in_guest(|| {
        format_drive(4);
        let (drive, data) = (Direct::open(lab::DRIVE), pattern(1, 4 * MIB));
        // A partition table with one entry, of 256 blocks from block 256.
        let mut table = vec![0; 4096];
        table[446..462].copy_from_slice(&[0, 0, 0, 0, 0x83, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0]);
        table[510..512].copy_from_slice(&[0x55, 0xaa]);
        drive.write(0, &table);
        let target =
            Serve::namespace(&format!("path = '{}'\nwrite_cache = 'back'", lab::DRIVE)).start();
        let paths = format!("{} {}", target.namespace(Rdma), target.namespace(Tcp));
        let mut device = BlockDevice::connect(&format!("{paths} {LONG_KATO}"));
        let (path, pid) = (device.path.clone(), device.pid());
        device.connect_again();
        assert_eq!(device.pid(), pid);
        let listed = device.listed();
        assert_eq!((&listed["kind"], &listed["state"]), (&"device".into(), &"live".into()));
        assert_eq!(listed["device"], device.attribute("dev"));
        assert_eq!(listed["subsystems"][0]["paths"].as_array().unwrap().len(), 2);
        for (name, value) in [
            ("size", "2097152"),
            ("ro", "0"),
            ("queue/logical_block_size", "4096"),
            ("queue/write_cache", "write back"),
            ("queue/fua", "1"),
            ("queue/rotational", "0"),
            ("mq/1/nr_tags", "128"),
            ("ublkb0p1/size", "2048"),
        ] {
            assert_eq!(device.attribute(name), value, "{name}");
        }

        // More at once than the pools hold.
        Fio::new("--offset=64M --size=48M --bs=1m --iodepth=48").write_and_verify(&path);
        let disk = Direct::open(&path);
        disk.write(4 * MIB, &data);
        let before = counters(lab::DRIVE);
        File::open(&path).unwrap().sync_all().unwrap();
        assert!(counters(lab::DRIVE).flushes > before.flushes);

        sh(format!("blkdiscard --force --zeroout --offset 4M --length 1M {path}"));
        sh(format!("fallocate --punch-hole --offset 5M --length 1M {path}"));
        drive.assert_holds(4 * MIB, &[&[0; 2 * MIB], &data[2 * MIB..]].concat());
        let before = counters(lab::DRIVE);
        sh(format!("blkdiscard --force --offset 6M --length 1M {path}"));
        assert_eq!(counters(lab::DRIVE).discarded_bytes - before.discarded_bytes, MIB);
        drive.assert_holds(7 * MIB, &data[3 * MIB..]);

        drop(disk);
        let before = counters(lab::DRIVE);
        device.disconnect().succeeds();
        assert!(counters(lab::DRIVE).flushes > before.flushes);
        device.assert_gone();

        let device = BlockDevice::connect(&format!("{paths} {LONG_KATO} --read-only"));
        assert_eq!(device.attribute("ro"), "1");
        assert!(Direct::open(&device.path).try_write(7 * MIB, &table).is_err());
        Direct::open(&device.path).assert_holds(7 * MIB, &data[3 * MIB..]);
    });
}

#[test]
#[ignore = "make test-guest"]
fn fua_and_unmapping_reach_the_target_only_when_asked_for() {
    lab::in_guest(|| {
        // Without FUA of its own, this drive counts a flush for each durable write.
        let drive = null_block("cached", "size=16 cache_size=8 fua=0");
        let (scratch, data) = (Scratch::new(), pattern(1, 2 * MIB));
        let backing = scratch.file("disk", &data);
        let more = |id, keys: &str| format!("\n[[subsystem.namespace]]\nid = {id}\n{keys}");
        let keys = format!("path = '{drive}'\nwrite_cache = 'back'")
            + &more(2, &format!("path = '{backing}'"))
            + &more(3, "memory = '1M'\nread_only = true");
        let target = Serve::namespace(&keys).start();
        let connect =
            |id| BlockDevice::connect(&format!("{}/{NQN}/{id} {LONG_KATO}", target.tcp()));

        let (device, block) = (connect(1), scratch.file("block", &data[..4096]));
        let flushes_for = |flags: &str| {
            let before = [&drive, &device.path].map(|disk| counters(disk).flushes);
            sh(format!("dd if={block} of={} bs=4k oflag={flags}", device.path));
            (counters(&drive).flushes - before[0], counters(&device.path).flushes - before[1])
        };
        assert_eq!(flushes_for("direct"), (0, 0));
        let (at_the_drive, at_the_device) = flushes_for("direct,dsync");
        assert!(at_the_drive > at_the_device, "FUA was dropped");

        let path = connect(2).path;
        let allocated =
            || sh(format!("stat -c %b {backing}")).text().parse::<usize>().unwrap() * 512;
        sh(format!("fallocate --zero-range --length 1M {path}"));
        assert_eq!(allocated(), 2 * MIB);
        sh(format!("fallocate --punch-hole --offset 1M --length 1M {path}"));
        assert_eq!(allocated(), MIB);
        assert_same(&fs::read(&backing).unwrap(), &[0; 2 * MIB]);

        assert_eq!(connect(3).attribute("ro"), "1");
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_device_in_use_goes_only_by_force_or_signal_and_keeps_what_was_cached() {
    lab::in_guest(|| {
        let (scratch, data) = (Scratch::new(), pattern(1, MIB));
        let (backing, folder) = (scratch.file("disk", vec![0; 16 * MIB]), scratch.folder("mount"));
        let target = Serve::path(&backing).start();
        let line = format!("{} {LONG_KATO}", target.namespace(Tcp));
        let device = BlockDevice::connect(&line);
        farblock(format!("connect {line} --read-only")).fails().says(&["is writable"]);

        let looped = loop_over(&device.path);
        device.disconnect().fails().says(&["in use by loop", "--force"]);
        sh(format!("losetup --detach {looped}"));
        let open = File::options().write(true).open(&device.path).unwrap();
        open.write_all_at(&data, 0).unwrap();
        device.disconnect().fails().says(&["is open in process", "--force"]);
        device.disconnect().arg("--force").succeeds();
        device.assert_gone();
        assert_same(&fs::read(&backing).unwrap()[..MIB], &data);
        drop(open);

        let device = BlockDevice::connect(&line);
        sh(format!("mkfs.ext4 -q {0}; mount {0} {folder}", device.path));
        device.disconnect().fails().says(&["is mounted at", &folder, "--force"]);
        fs::write(format!("{folder}/file"), &data).unwrap();
        device.signal(Signal::TERM);
        device.assert_gone();
        sh(format!("umount {folder}; mount -o loop {backing} {folder}"));
        assert_same(&fs::read(format!("{folder}/file")).unwrap(), &data);
        sh(format!("umount {folder}"));

        let connect = format!("{} connect {line}", binaries().join("farblock").display());
        let others = ["farblock mount", "nvme connect"];
        run(format!("setpriv --bounding-set=-sys_admin {connect}"))
            .fails()
            .says(&["root"])
            .says(&others);
        sh("rmmod ublk_drv");
        run(connect).fails().says(&["modprobe ublk_drv"]).says(&others);
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_dead_process_leaves_a_device_that_takes_no_other_data_and_can_be_forced_off() {
    lab::in_guest(|| {
        let (scratch, data) = (Scratch::new(), pattern(1, 64 * KIB));
        let (backing, source) =
            (scratch.file("disk", vec![0; 2 * MIB]), scratch.file("source", &data));
        let serve = |keys: &str| {
            let uuid = "uuid = '00000000-0000-4000-8000-000000000001'";
            Serve::namespace(&format!("{uuid}\n{keys}")).start()
        };
        let mut target = serve(&format!("path = '{backing}'\nblock_size = 512"));
        let line = format!("{} {LONG_KATO}", target.namespace(Tcp));
        let device = BlockDevice::connect(&line);
        device.signal(Signal::KILL);
        let mut write = writer(&source, &device.path);
        wait_until("the list to show it", || device.listed()["state"] == "dead");
        device.disconnect().fails().says(&["dead", "farblock connect", "--force"]);
        target.stop();

        let refused = |words| farblock(format!("connect {line}")).fails().says(&[words, "--force"]);
        for (keys, words) in [
            ("memory = '1M'\nblock_size = 512", "has shrunk"),
            ("memory = '2M'\nblock_size = 4096", "blocks of 4096 bytes"),
            ("memory = '2M'\nblock_size = 512\nread_only = true", "read-only"),
        ] {
            let mut changed = serve(keys);
            refused(words);
            changed.stop();
        }
        let _target = Serve::path(&backing).start();
        refused("other data");
        assert!(write.is_running());

        sh(format!("cp -a /run/farblock-initiator {}", scratch.path("stale")));
        device.disconnect().arg("--force").fails().says(&["is gone", "may be lost"]);
        write.wait().exited(1);
        device.assert_gone();
        assert_same(&fs::read(&backing).unwrap(), &[0; 2 * MIB]);

        // The stale record names this number, which is another device's now.
        let other = BlockDevice::connect(&line);
        assert_eq!(other.path, device.path);
        other.signal(Signal::STOP);
        let stale = |command: Run| command.env("FARBLOCK_RUNTIME_DIR", scratch.path("stale"));
        stale(other.disconnect()).arg("--force").fails().says(&["not a Farblock device"]);
        let mut write = writer(&source, &other.path);
        other.wait_for_writes_in_flight(1);
        other.disconnect().arg("--force").fails().says(&["is gone", "may be lost"]);
        write.wait().exited(1);
        other.assert_gone();
    });
}

#[test]
#[ignore = "make test-guest"]
fn with_the_target_gone_for_good_everything_ends() {
    lab::in_guest(|| {
        let (scratch, data) = (Scratch::new(), pattern(1, 64 * KIB));
        let (source, folder) = (scratch.file("source", &data), scratch.folder("mount"));
        let keys = format!(
            "memory = '16M'\n[[subsystem.namespace]]\nid = 2\npath = '{}'\nwrite_cache = 'back'",
            lab::DRIVE
        );
        let mut target = Serve::namespace(&keys).start();
        let connect = |id, deadline| {
            let address = target.address(Rdma);
            BlockDevice::connect(&format!(
                "{address}/{NQN}/{id} --keep-alive 10 --deadline {deadline}"
            ))
        };
        let (bounded, endless) = (connect(1, "5"), connect(2, "never"));
        sh(format!("mkfs.ext4 -q {0}; mount {0} {folder}", bounded.path));
        writer(&source, &endless.path).wait().exited(0);
        target.kill();

        let mut write = writer(&source, &endless.path);
        run(format!("dd if={source} of={folder}/file conv=fsync")).fails().says(&["error"]);
        sh(format!("umount {folder}"));
        assert_eq!(bounded.listed()["state"], "connecting");
        bounded.disconnect().succeeds();
        bounded.assert_gone();

        assert!(write.is_running());
        endless.disconnect().arg("--force").fails().says(&["could not be flushed"]);
        write.wait().exited(1);
        endless.assert_gone();
    });
}

#[test]
#[ignore = "make test-guest"]
fn writeback_goes_on_when_the_writer_and_the_server_share_little_memory() {
    lab::in_guest(|| {
        let (scratch, data) = (Scratch::new(), pattern(1, 96 * MIB));
        let (source, folder) = (scratch.file("source", &data), scratch.folder("mount"));
        let target = Serve::path(lab::DRIVE).start();
        let device =
            BlockDevice::connect(&format!("{} {LONG_KATO} --deadline 60", target.namespace(Tcp)));
        let (pid, group) = (device.pid(), "/sys/fs/cgroup/tight");

        // PF_MEMALLOC_NOIO, in the ninth field.
        for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
            let Ok(stat) = fs::read_to_string(thread.unwrap().path().join("stat")) else {
                continue;
            };
            let flags = stat.rsplit_once(')').unwrap().1.split_whitespace().nth(6).unwrap();
            assert!(flags.parse::<u32>().unwrap() & 0x8_0000 != 0, "{stat}");
        }
        sh(format!("grep -E 'VmLck:\\s+[1-9]' /proc/{pid}/status"));

        // If every page of a group is dirty, the kernel kills its writer rather than wait for a
        // slow device. With half of them, the writer waits for the server instead.
        sh("echo 16777216 >/proc/sys/vm/dirty_bytes");
        sh(format!(
            "mkfs.ext4 -q -J size=4 {0}; mount {0} {folder}
             mount -t cgroup2 none /sys/fs/cgroup; echo +memory >/sys/fs/cgroup/cgroup.subtree_control
             mkdir {group}; echo 32M >{group}/memory.max; echo {pid} >{group}/cgroup.procs
             echo $$ >{group}/cgroup.procs; dd if={source} of={folder}/file bs=1M conv=fsync
             grep -E '^max [1-9]' {group}/memory.events; grep -x 'oom_kill 0' {group}/memory.events",
            device.path
        ));
        sh(format!("umount {folder}"));
        device.disconnect().succeeds();
        drop(target);
        sh(format!("mount {} {folder}; cmp {source} {folder}/file; umount {folder}", lab::DRIVE));
    });
}
