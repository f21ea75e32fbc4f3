//! Bad input gets a message that names the cause and the remedy, and nothing is lost.

use std::fs;
use std::net::TcpListener;

use farblock_tests::data::{assert_same, pattern};
use farblock_tests::{HOST, MIB, NQN, Scratch, Serve, Target, Transport};
use farblock_tests::{binaries, device, farblock, farblockd, lab, run, sh};

fn memory() -> Serve {
    Serve::namespace("memory = '1M'")
}

fn carries_data(target: &Target, transport: Transport) {
    let (namespace, data) = (target.namespace(transport), pattern(1, MIB));
    farblock(format!("write {namespace}")).input(&data).succeeds();
    assert_same(&farblock(format!("read {namespace} --length 1M")).succeeds().stdout, &data);
}

#[test]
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
fn a_file_that_is_already_exported_is_refused() {
    let scratch = Scratch::new();
    let (file, alias) = (scratch.file("disk", vec![0; MIB]), scratch.path("alias"));
    fs::hard_link(&file, &alias).unwrap();
    Serve::arguments(&format!("{file} {alias} --allow-any-host"))
        .refused()
        .says(&[&alias, "already exported"]);

    let first = Serve::path(&file).start();
    Serve::path(&alias).refused().says(&[&alias, "already exported", "stop"]);
    carries_data(&first, Transport::Tcp);
}

#[test]
fn an_existing_file_is_never_resized_and_a_missing_one_needs_a_size() {
    let (scratch, data) = (Scratch::new(), pattern(1, 2 * MIB));
    let file = scratch.file("disk", &data);
    for size in ["1M", "4M"] {
        let mut target = Serve::path(&format!("{file} --size {size}")).start();
        assert_eq!(target.status()["subsystems"][0]["namespaces"][0]["size_bytes"], 2 * MIB);
        target.stop().says(&[&file, "keeps its 2 MiB"]);
        assert_same(&fs::read(&file).unwrap(), &data);
    }
    let missing = scratch.path("missing");
    Serve::path(&missing).refused().says(&[&missing, "--size"]);
    assert!(!fs::exists(missing).unwrap());
}

#[test]
fn a_bad_configuration_gives_its_line() {
    let scratch = Scratch::new();
    let check = |last_line: &str| {
        let text = format!(
            "state_dir = 'state'\n[[listener]]\naddress = 'tcp://127.0.0.1:0'\n\
             [[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\n\
             [[subsystem.namespace]]\nid = 1\nmemory = '1M'\n{last_line}\n"
        );
        farblockd("check --config").arg(scratch.file("farblock.toml", text)).output()
    };
    check("read_only = true").exited(0);
    for (line, remedy) in [
        ("read_onyl = true", "read_only"),
        ("write_cache = 'around'", "through"),
        ("block_size = 1000", "512"),
        ("read_only = ", ""),
    ] {
        check(line).exited(1).says(&["farblock.toml", "line 10", remedy]);
    }
}

#[test]
fn a_port_in_use_and_a_port_with_no_target_each_say_so() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", taken.local_addr().unwrap());
    memory().listen(&[&address]).refused().says(&[&address, "in use", "port"]);

    let mut target = memory().start();
    target.stop();
    farblock(format!("discover {}", target.tcp())).fails().says(&[target.tcp(), "refused"]);
}

#[test]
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
            memory().listen(&[bare]).refused().says(&[bare, "no RDMA device", "tcp://"]);
            farblock(format!("discover {bare}")).fails().says(&[bare, "RDMA device"]);
        }
        farblock(format!("discover {rdma}")).fails().says(&[&rdma]);
    });
}

#[test]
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
fn io_uring_being_disabled_is_named() {
    lab::in_guest(|| {
        let target = memory().start();
        sh("echo 2 >/proc/sys/kernel/io_uring_disabled");
        let words = ["io_uring", "kernel.io_uring_disabled"];
        memory().listen(&["tcp://127.0.0.1:0"]).refused().says(&words);
        farblock(format!("info {}", target.namespace(Transport::Tcp))).fails().says(&words);
    });
}
