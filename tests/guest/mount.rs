//! `farblock mount`. In the guest, because FUSE is not allowed everywhere.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::thread;

use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::device::{held_writes, slow_to_write};
use farblock_tests::kernel::{self, Host};
use farblock_tests::{Fio, HOST, MIB, Mount, NQN, OTHER_HOST, Scratch, Serve, Signal, Transport};
use farblock_tests::{binaries, farblock, lab, over_each_transport, run, sh, wait_until};

over_each_transport! {
    fn fio_verifies_while_a_second_host_reads(transport) {
        let (drive, steady) = (Direct::open(lab::DRIVE), pattern(1, MIB));
        drive.write(64 * MIB, &steady);
        let target = Serve::path(lab::DRIVE).start();
        let mount = Mount::start(&target.namespace(transport));
        let file = mount.file(NQN, 1);
        assert_eq!(fs::metadata(&file).unwrap().len(), 1 << 30);
        let second = Host::connect_with(target.address(transport), NQN, OTHER_HOST, "");
        let disk = second.disk(1);
        assert_eq!(target.controllers().len(), 2);

        let jobs = [
            Fio::new("--size=24M --bssplit=512/20:4k/30:68k/30:1m/15:4m/5 --iodepth=32"),
            Fio::new("--offset=32M --size=2M --bsrange=1k-64k --ioengine=psync --direct=0"),
        ];
        thread::scope(|scope| {
            let writer = scope.spawn(|| jobs.iter().for_each(|job| job.write_and_verify(&file)));
            let (reader, mut reads) = (Direct::open(&disk), 0);
            while !writer.is_finished() {
                reader.assert_holds(64 * MIB, &steady);
                reader.read(reads % 24 * MIB, MIB / 16);
                reads += 1;
            }
            assert!(reads > 1, "the second host was held up");
        });
        jobs.iter().for_each(|job| job.verify(&disk));
        assert_same(&Direct::open(&disk).read(0, 4 * MIB), &drive.read(0, 4 * MIB));

        // No cache may hide another host's write from the mount.
        let (open, mut seen) = (fs::File::open(&file).unwrap(), vec![0; 4096]);
        for seed in 2..4 {
            Direct::open(&disk).write(0, &pattern(seed, 4096));
            open.read_exact_at(&mut seen, 0).unwrap();
            assert_same(&seen, &pattern(seed, 4096));
        }
        drop(open);
        second.assert_undisturbed();
        mount.stop();
    }
}

#[test]
#[ignore = "make test-guest"]
fn each_namespace_is_a_file_that_keeps_its_size() {
    lab::in_guest(|| {
        let (scratch, mut model) = (Scratch::new(), pattern(1, MIB));
        let backing = scratch.file("disk", &model);
        let second = "[[subsystem.namespace]]\nid = 7\nmemory = '2M'\nread_only = true";
        let target = Serve::namespace(&format!("path = '{backing}'\n{second}")).start();
        let mount = Mount::start(&format!("{}/{NQN}", target.tcp()));
        assert_eq!(fs::read_dir(mount.folder()).unwrap().count(), 2);
        assert_same(&fs::read(mount.file(NQN, 7)).unwrap(), &vec![0; 2 * MIB]);
        assert!(fs::write(mount.file(NQN, 7), "data").is_err());

        let file = fs::OpenOptions::new().write(true).open(mount.file(NQN, 1)).unwrap();
        file.write_all_at(b"across a block", 505).unwrap();
        model[505..519].copy_from_slice(b"across a block");
        assert_eq!(file.write_at(b"x", MIB as u64).unwrap_err().kind(), ErrorKind::StorageFull);
        let _ = file.set_len(0);
        assert!(fs::remove_file(mount.file(NQN, 1)).is_err());
        file.sync_all().unwrap();
        drop(file);
        assert_same(&fs::read(mount.file(NQN, 1)).unwrap(), &model);
        assert_same(&fs::read(backing).unwrap(), &model);
        mount.stop();
    });
}

#[test]
#[ignore = "make test-guest"]
fn on_the_kernels_target_another_users_killed_write_is_waited_out() {
    lab::in_guest(|| {
        let (target, scratch) = (kernel::Target::start(&slow_to_write(4)), Scratch::new());
        let namespace = target.namespace(Transport::Tcp);
        let (home, [old, new]) = (scratch.folder("home"), [1, 2].map(|seed| pattern(seed, 4096)));
        sh(format!("cd {home}; chmod 755 . ..; cp {}/farblock .", binaries().display()));
        let write_as = |user: u32, flags: &str| {
            run(format!("setpriv --reuid={user} --regid={user} --clear-groups env -i ./farblock"))
                .args(format!("write {namespace} --host-nqn {HOST} {flags}").split_whitespace())
                .within(&home)
        };
        let mut killed = write_as(1001, "--keep-alive 3").input(&old).spawn();
        wait_until("the write to be at the drive", || held_writes() == 1);
        killed.signal(Signal::KILL);
        let mut next = write_as(1002, "").input(&new).spawn();
        wait_until("the next write to end", || {
            assert!(held_writes() < 2, "both writes are at the drive, and either may land last");
            !next.is_running()
        });
        next.wait().exited(0);
        Direct::open(lab::DRIVE).assert_holds(0, &new);

        // With nowhere to keep a record.
        write_as(1002, "").input(b"part").fails().says(&["compare-and-write", "--only-writer"]);
        sh("mount -o remount,ro /dev/shm; mount -t tmpfs -o ro tmpfs /mnt");
        let write = farblock(format!("write {namespace} --only-writer")).input(b"part");
        write.env("FARBLOCK_RUNTIME_DIR", "/mnt").succeeds().says(&["/dev/shm", "writable"]);
        Direct::open(lab::DRIVE).assert_holds(0, &[b"part", &new[4..]].concat());
    });
}
