//! Bad input gets a message that names the cause and the remedy, and nothing is lost.

use farblock_tests::fixtures::refusals::{carries_data, memory};
use farblock_tests::{HOST, Scratch, Serve, Transport};
use farblock_tests::{binaries, device, farblock, lab, run, sh};

#[test]
#[ignore = "make test-guest"]
fn a_drive_that_is_in_use_or_unsuitable_is_refused() {
    lab::in_guest(|| {
        let (drive, scratch) = (lab::DRIVE, Scratch::new());
        let folder = scratch.folder("data");
        sh(format!("mkfs.ext4 -q {drive} 16M; mount {drive} {folder}"));
        Serve::path(drive).refused().says(&[drive, "mounted", &folder, "unmount"]);
        sh(format!("umount {folder}; e2fsck -fn {drive}"));

        let mut first = Serve::path(drive).start();
        let second = Serve::path(drive).listen(&["tcp://127.0.0.1:0"]);
        second.refused().says(&[drive, "already exported", "stop"]);
        carries_data(&first, Transport::Rdma);
        first.stop();

        let zoned = device::null_block("zoned", "size=64 zoned=1 zone_size=4");
        Serve::path(&zoned).refused().says(&[&zoned, "is zoned"]);

        device::format_drive(4);
        let small = Serve::namespace(&format!("path = '{drive}'\nblock_size = 512"));
        small.start().offline(0).says(&[drive, "block", "512", "4096"]);

        device::format_drive(1);
        Serve::path(drive).refused().says(&[drive, "metadata", "format"]);
    });
}

#[test]
#[ignore = "make test-guest"]
fn an_address_without_an_rdma_device_or_target_is_named_and_tcp_never_stands_in() {
    lab::in_guest(|| {
        let rdma = lab::address(Transport::Rdma);
        let mut first = memory().start();
        memory().listen(&[&rdma]).refused().says(&[&rdma, "in use", "port"]);
        first.stop();

        // TCP listens at each of these addresses, so a fall-back would succeed.
        sh("ip link add eth1 type dummy; ip link set eth1 up
            ip address add 198.51.100.1/24 dev eth1");
        let _tcp = memory().listen(&["tcp://0.0.0.0:4420"]).start();
        for bare in ["rdma://198.51.100.1:4420", "rdma://127.0.0.1:4420"] {
            let only = Serve::path(lab::DRIVE).listen(&[bare]);
            only.refused().says(&[bare, "no RDMA device", "tcp://"]);
            farblock(format!("discover {bare}")).fails().says(&[bare, "RDMA device"]);
        }
        farblock(format!("discover {rdma}")).fails().says(&[&rdma]);
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_low_memlock_limit_or_a_missing_library_is_named_and_stops_only_rdma() {
    lab::in_guest(|| {
        // Root may lock any amount, unless it gives up that right.
        let limited = ["setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=65536"];
        memory().through(&limited).refused().says(&["memlock", "ulimit -l"]);
        let only_tcp = memory().listen(&[&lab::address(Transport::Tcp)]);
        carries_data(&only_tcp.clone().through(&limited).start(), Transport::Tcp);

        // The initiator has no room for its commands' data, or none for a transfer.
        let target = memory().start();
        let readers = [256, 1024].map(|kib| {
            let (program, namespace) =
                (binaries().join("farblock"), target.namespace(Transport::Rdma));
            run(format!("setpriv --bounding-set=-ipc_lock prlimit --memlock={}", kib << 10))
                .arg(program)
                .args(["read", &namespace, "--host-nqn", HOST])
                .spawn()
        });
        for mut reader in readers {
            let said = reader.wait().exited(1).stderr;
            let error = said.lines().last().unwrap();
            assert!(error.starts_with("error") && error.contains("memlock limit of"), "{said}");
        }
        drop(target);

        // The guest's changes to its files are thrown away.
        sh("rm /usr/lib/x86_64-linux-gnu/lib{ibverbs,rdmacm}.so*");
        memory().refused().says(&["RDMA library", "install rdma-core"]);
        let discover = farblock(format!("discover {}", lab::address(Transport::Rdma)));
        discover.fails().says(&["RDMA library", "install rdma-core"]);
        carries_data(&only_tcp.start(), Transport::Tcp);
    });
}

#[test]
#[ignore = "make test-guest"]
fn io_uring_being_disabled_is_named() {
    lab::in_guest(|| {
        let target = memory().start();
        sh("echo 2 >/proc/sys/kernel/io_uring_disabled");
        let words = ["io_uring", "kernel.io_uring_disabled"];
        memory().listen(&["tcp://127.0.0.1:0"]).refused().says(&words);
        farblock(format!("info {}", target.namespace(Transport::Tcp))).fails().says(&words);
    });
}
