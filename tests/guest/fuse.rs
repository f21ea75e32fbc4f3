//! What people put on a mount: fio's engines, a file system, and other users.

use std::fs;

use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::device::{held_writes, slow_to_write};
use farblock_tests::{Fio, MIB, Mount, NQN, Run, Scratch, Serve, Transport};
use farblock_tests::{binaries, lab, run, sh, wait_until};

const ENGINES: [&str; 3] = ["psync", "libaio", "io_uring"];

#[test]
#[ignore = "make test-guest"]
fn every_engine_of_fio_verifies_and_keeps_32_requests_in_flight() {
    lab::in_guest(|| {
        let mut target = Serve::path(lab::DRIVE).start();
        let mount = Mount::start(&target.namespace(Transport::Rdma));
        for (index, engine) in ENGINES.iter().enumerate() {
            let shape = format!("--bsrange=512-32k --size=3M --offset={}M", 4 * index);
            let depth = if *engine == "psync" { 1 } else { 32 };
            let job = Fio::new(&format!("--ioengine={engine} --iodepth={depth} {shape}"));
            job.write_and_verify(&mount.file(NQN, 1));
            job.verify(lab::DRIVE);
        }
        mount.stop();
        target.stop();

        let target = Serve::path(&slow_to_write(2)).start();
        let mount = Mount::start(&target.namespace(Transport::Rdma));
        let shape = "--bs=4k --size=1M --offset_increment=1M --thread --verify=0 --loops=1000";
        for engine in ENGINES {
            // psync has one request to a thread.
            let depth = if engine == "psync" { "--numjobs=32" } else { "--iodepth=32" };
            let job = Fio::new(&format!("--ioengine={engine} {depth} {shape}"));
            let fio = job.command(&mount.file(NQN, 1)).spawn();
            wait_until("32 writes at the drive", || held_writes() == 32);
            drop(fio);
            wait_until("them to land", || held_writes() == 0);
        }
    });
}

#[test]
#[ignore = "make test-guest"]
fn ext4_on_a_loop_device_takes_a_verified_load_and_checks_clean() {
    lab::in_guest(|| {
        let (target, scratch) = (Serve::path(lab::DRIVE).start(), Scratch::new());
        let mount = Mount::start(&target.namespace(Transport::Rdma));
        let (file, folder) = (mount.file(NQN, 1), scratch.folder("ext4"));
        let device =
            sh(format!("modprobe loop; losetup --find --show --direct-io=on {file}")).text();
        sh(format!("mkfs.ext4 -q {device} 64M; mount {device} {folder}; touch {folder}/data"));
        let jobs = [
            Fio::new("--size=8M --bsrange=4k-256k --iodepth=32"),
            Fio::new("--offset=8M --size=2M --bs=16k --ioengine=psync --direct=0 --fsync=16"),
        ];
        run(format!("truncate --size=10M {folder}/data")).succeeds();
        jobs.iter().for_each(|job| job.write_and_verify(&format!("{folder}/data")));
        sh(format!("fstrim {folder}; umount {folder}; losetup --detach {device}"));
        mount.stop();
        drop(target);

        sh(format!("e2fsck -fn {0}; mount {0} {folder}", lab::DRIVE));
        jobs.iter().for_each(|job| job.verify(&format!("{folder}/data")));
        run("umount").arg(&folder).succeeds();
    });
}

#[test]
#[ignore = "make test-guest"]
fn an_ordinary_user_mounts_and_decides_who_else_gets_in() {
    lab::in_guest(|| {
        let (target, scratch) = (Serve::path(lab::DRIVE).start(), Scratch::new());
        let (home, data) = (scratch.folder("home"), pattern(1, 2 * MIB));
        // An account, and what a distribution's packages set up.
        sh(format!(
            "chmod 666 /dev/fuse /dev/infiniband/*; : >/etc/fuse.conf; cd {home}; chmod 755 ..
             echo user:x:1001:1001::{home}:/bin/bash >>/etc/passwd
             mkdir bin far; chown 1001:1001 . far; cp {}/farblock bin
             install -m 4755 $(command -v fusermount3) bin",
            binaries().display()
        ));
        let as_user = |id: u32, line: &str| -> Run {
            run(format!("prlimit --memlock={} setpriv --reuid={id} --regid={id}", 8 * MIB))
                .args(["--clear-groups", "env", "-i", "bash", "-c"])
                .arg(format!("export HOME={home} PATH={home}/bin:/usr/bin; {line}"))
                .within(&home)
        };
        let file = format!("far/{}-n1", NQN.replace(':', "_"));
        let mount = |transport, options: &str| {
            let namespace = target.namespace(transport);
            as_user(1001, &format!("farblock mount {namespace} far --background {options}"))
        };
        let head = |id| as_user(id, &format!("head -c {} {file}", data.len()));
        let disconnect = || as_user(1001, "farblock disconnect far").succeeds();

        mount(Transport::Rdma, "--mode 644").succeeds();
        as_user(1001, &format!("dd of={file} bs=1M conv=notrunc,fsync")).input(&data).succeeds();
        Direct::open(lab::DRIVE).assert_holds(0, &data);
        assert_same(&head(1001).succeeds().stdout, &data);
        head(1002).fails().says(&["permission denied"]);
        disconnect();

        mount(Transport::Tcp, "--allow-other").fails().says(&["user_allow_other", "fuse.conf"]);
        fs::write("/etc/fuse.conf", "user_allow_other\n").unwrap();
        mount(Transport::Tcp, "--allow-other --mode 644").succeeds();
        assert_same(&head(1002).succeeds().stdout, &data);
        let write = as_user(1002, &format!("dd of={file} conv=notrunc")).input(b"x");
        write.fails().says(&["permission denied"]);
        disconnect();
        assert_eq!(fs::read_dir(format!("{home}/far")).unwrap().count(), 0);
    });
}
