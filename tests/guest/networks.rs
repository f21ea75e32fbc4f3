//! Addresses and devices that come and go, sources and classes, and a block device that follows.

use std::fs;

use farblock_nvme::auth::Key;
use farblock_tests::Transport::{Rdma, Tcp};
use farblock_tests::data::{Direct, pattern};
use farblock_tests::kernel::Host;
use farblock_tests::{BlockDevice, HOST, KIB, Load, NQN, Run, Scratch, Serve, Target};
use farblock_tests::{binaries, farblock, lab, repository, run, sh, wait_until};

const ADD_CARD: &str = "ip link add eth1 type dummy; ip link set eth1 mtu 9000 up
    ip address add 198.51.100.1/24 dev eth1; rdma link add rxe1 type rxe netdev eth1";

fn offline(target: &Target) -> Vec<bool> {
    let status = target.status();
    status["listeners"].as_array().unwrap().iter().map(|it| it["offline"].is_string()).collect()
}

#[test]
#[ignore = "make test-guest"]
fn listeners_open_when_their_card_comes_and_a_card_in_use_can_be_removed() {
    lab::in_guest(|| {
        let late = ["rdma://198.51.100.1:4420", "tcp://198.51.100.1:4420"];
        let listeners = late.map(|it| format!("[[listener]]\naddress = '{it}'\n")).concat();
        let target = Serve::namespace(&format!("path = '{}'\n{listeners}", lab::DRIVE)).start();
        assert_eq!(offline(&target), [true, true, false, false]);
        sh(ADD_CARD);
        wait_until("the listeners to open", || offline(&target) == [false; 4]);
        late.into_iter().for_each(|it| drop(Host::connect(it)));

        let disk = BlockDevice::connect(&format!("{}/{NQN}/1 {}", late[0], target.namespace(Rdma)));
        let load = Load::start(&disk.path);
        for _ in 0..2 {
            // This returns only once every process has closed the device.
            sh("rdma link delete rxe1");
            wait_until("the listener to go", || offline(&target) == [true, false, false, false]);
            load.wait_for_progress();
            sh("rdma link add rxe1 type rxe netdev eth1");
            wait_until("the path to come back", || disk.listed()["state"] == "live");
            load.wait_for_progress();
        }
        Direct::open(lab::DRIVE).assert_holds(0, &load.finish());
        disk.disconnect().succeeds();
        sh("ip link set eth1 down");
        assert_eq!(offline(&target), [true, true, false, false]);
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_listener_opens_when_the_interface_of_its_zone_comes() {
    lab::in_guest(|| {
        let late = "tcp://[fe80::78%eth1]:4420";
        let keys = format!("memory = '8M'\n[[listener]]\naddress = '{late}'");
        let target = Serve::namespace(&keys).start();
        assert_eq!(offline(&target), [true, false, false]);
        sh(format!("{ADD_CARD}; ip address add fe80::78/64 dev eth1 nodad"));
        wait_until("the listener to open", || offline(&target) == [false; 3]);
        farblock(format!("info {late}/{NQN}/1")).succeeds();
    });
}

#[test]
#[ignore = "make test-guest"]
fn nvme_cli_finds_discovery_without_a_port_gets_one_path_and_reads_the_ana_log() {
    lab::in_guest(|| {
        let discovery =
            format!("[[listener]]\naddress = 'tcp://{}:8009'\ndiscovery_only = true", lab::IP);
        let serve = Serve::namespace(&format!("memory = '8M'\n{discovery}"));
        let serve = serve.listen(&[&lab::address(Tcp)]);
        let mut process = serve.command().spawn();
        process.logs(&["listening on", ":4420"]);
        let nvme = |verb| run(format!("nvme {verb} -t tcp -a {} -q {HOST}", lab::IP)).succeeds();
        assert_eq!(nvme("discover").text().matches(NQN).count(), 1);
        nvme("connect-all");
        let names = sh(format!("grep -lx {NQN} /sys/class/nvme/*/subsysnqn | cut -d/ -f5")).text();
        let [name] = Vec::from_iter(names.lines())[..] else { panic!("controllers: {names}") };
        assert!(sh(format!("nvme ana-log /dev/{name}")).text().contains("optimized"));
        sh(format!("nvme disconnect -n {NQN}"));
    });
}

#[test]
#[ignore = "make test-guest"]
fn link_local_addresses_work_by_discovery_and_a_good_port_is_found_behind_many_dead_ones() {
    lab::in_guest(|| {
        sh("ip address add fe80::77/64 dev eth0 nodad");
        let dead = (1..=40).map(|it| format!("[[listener]]\naddress = 'tcp://203.0.113.{it}'\n"));
        let keys = format!(
            "memory = '8M'\n{}[[listener]]\naddress = 'tcp://[fe80::77%eth0]:8009'\ndiscovery_only = true",
            String::from_iter(dead)
        );
        let serve = Serve::namespace(&keys).listen(&["tcp://[fe80::77%eth0]:4420"]);
        let mut process = serve.command().spawn();
        process.logs(&["listening on", ":4420"]);
        let data = pattern(1, 64 * KIB);
        farblock("write tcp://[fe80::77%eth0]:8009").input(&data).succeeds();
        let read =
            farblock(format!("read tcp://eth0@[fe80::77]:8009/{NQN}/1 --all-paths --length 64K"));
        assert!(read.succeeds().stdout == data);
    });
}

#[test]
#[ignore = "make test-guest"]
fn each_path_leaves_by_its_source_and_in_its_class() {
    lab::in_guest(|| {
        sh(format!("{ADD_CARD}; ip address add 192.0.2.9/24 dev eth0"));
        let target = Serve::namespace("memory = '8M'").listener_keys("tos = 32").start();
        let from = |transport, source: &str| {
            target.namespace(transport).replace("//", &format!("//{source}@"))
        };
        let disk = BlockDevice::connect(&format!(
            "{} {} --tos 104 --ack-timeout 1s",
            from(Rdma, "192.0.2.9"),
            from(Tcp, "198.51.100.1")
        ));
        Direct::open(&disk.path).write(0, &pattern(1, 64 * KIB));
        let mut peers =
            Vec::from_iter(target.controllers().iter().map(|it| it["peer"].to_string()));
        peers.sort();
        assert!(peers[0].contains("192.0.2.9:") && peers[1].contains("198.51.100.1:"), "{peers:?}");
        assert_eq!(disk.listed()["subsystems"][0]["paths"][0]["source"], "192.0.2.9");
        for (end, class) in [("dport", "tos:0x68"), ("sport", "tos:0x20")] {
            let sockets = sh(format!("ss -tnH --tos state established {end} = 4420")).text();
            assert!(
                sockets.lines().count() > 1 && sockets.lines().all(|it| it.contains(class)),
                "{sockets}"
            );
        }
        disk.disconnect().succeeds();
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_block_device_under_load_changes_its_path_and_takes_a_key() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let target = Serve::config(&format!(
            "[[subsystem]]\nnqn = '{NQN}'\nhost = [{{ nqn = '{HOST}' }}]\n\
             namespace = [{{ id = 1, path = '{}' }}, {{ id = 2, memory = '1M' }}]",
            lab::DRIVE
        ))
        .start();
        let disk = BlockDevice::connect(&target.namespace(Tcp));
        let load = Load::start(&disk.path);
        farblock(format!("connect --update {}/{NQN}/2", target.tcp())).fails().says(&["no device"]);

        let key = scratch.private_file("key", Key::generate(None).reveal());
        farblock(format!("connect --update {} --dhchap-key-file {key}", target.namespace(Rdma)))
            .succeeds();
        target.ask(format!("host add {NQN} {HOST} --dhchap-key-file {key}")).succeeds();
        wait_until(
            "one authenticated path over RDMA",
            || matches!(&target.controllers()[..], [it] if it["authenticated"] == true && it["transport"] == "rdma"),
        );
        load.wait_for_progress();
        Direct::open(lab::DRIVE).assert_holds(0, &load.finish());
        assert_eq!(disk.listed()["pid"], disk.pid());
        disk.disconnect().succeeds();
    });
}

/// `make test-kernels` runs this on an old kernel and on the newest.
#[test]
fn a_block_device_grows_with_its_namespace_where_the_kernel_can() {
    lab::in_guest(|| {
        let target =
            Serve::namespace("path = 'disk'\nsize = '8M'").listen(&[&lab::address(Tcp)]).start();
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        let version =
            Vec::from_iter(release.split(['.', '-']).take(2).map(|it| it.parse::<u32>().unwrap()));
        if version < vec![6, 12] {
            let refusal = farblock(format!("connect {}", target.namespace(Tcp))).fails();
            refusal.says(&["ublk"]);
            return;
        }
        let disk = BlockDevice::connect(&target.namespace(Tcp));
        let open = Direct::open(&disk.path);
        target.ask(format!("namespace resize {NQN} 1 16M")).succeeds();
        if version < vec![6, 16] {
            disk.wait_for_log("cannot resize");
            assert_eq!(disk.attribute("size"), "16384");
        } else {
            wait_until("the device to grow", || disk.attribute("size") == "32768");
            let data = pattern(1, 64 * KIB);
            open.write(12 << 20, &data);
            let read =
                farblock(format!("read {} --offset 12M --length 64K", target.namespace(Tcp)));
            assert!(read.succeeds().stdout == data);
        }
        drop(open);
        disk.disconnect().succeeds();
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_card_is_qualified_by_one_command() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let report = scratch.path("report");
        let qualify =
            Run::new(repository().join("scripts/qualify")).arg(binaries()).args([&report, lab::IP]);
        let short = "-- --rounds 1 --seconds 1 --only randwrite".split(' ');
        let output = qualify.args(short).deadline(4 * farblock_tests::DEADLINE).output();
        let report = fs::read_to_string(report).unwrap();
        assert!(output.text().contains("Failed: 0. Not run: 0"), "{report}");
        assert!(report.contains("rxe0") && report.contains("kernel + farblock-bench"), "{report}");
    });
}
