//! Where the work of a connection is done.

use std::fs;

use farblock_tests::data::pattern;
use farblock_tests::{MIB, Serve, farblock, lab, sh};

/// One field of the status of the first of a process's threads that has this name.
fn thread_status(pid: u32, name: &str, field: &str) -> String {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let mut statuses = threads.flat_map(|it| fs::read_to_string(it.unwrap().path().join("status")));
    let status = statuses.find(|it| it.starts_with(&format!("Name:\t{name}\n"))).unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().to_owned()
}

/// The guest has one node, so sysfs is made to show two, and the NIC on each in turn.
#[test]
#[ignore = "make test-guest"]
fn connections_go_to_the_cores_near_their_nic() {
    lab::in_guest(|| {
        sh("cd /sys/devices/system; mount -t tmpfs none node; mkdir node/node0 node/node1
            echo 0 >node/node0/cpulist; echo 1 >node/node1/cpulist
            mount -t tmpfs none /sys/devices/virtual/net/eth0; mkdir /sys/class/net/eth0/device");
        for near in [0, 1] {
            fs::write("/sys/class/net/eth0/device/numa_node", near.to_string()).unwrap();
            let target = Serve::namespace("memory = '64M'").start();
            for transport in lab::TRANSPORTS {
                let write = farblock(format!("write {}", target.namespace(transport)));
                write.input(&pattern(1, 8 * MIB)).succeeds();
            }
            let threads = fs::read_dir(format!("/proc/{}/task", target.process.id())).unwrap();
            let faults = |stat: &str| stat.split(' ').nth(9).unwrap().parse::<usize>().unwrap();
            for stat in threads.flat_map(|it| fs::read_to_string(it.unwrap().path().join("stat"))) {
                // Whoever has written the namespace has touched each of its pages first.
                if stat.contains("(worker-") {
                    let is_near = stat.contains(&format!("(worker-{near})"));
                    assert_eq!(faults(&stat) > 1000, is_near, "{stat}");
                }
            }

            let address = target.tcp().parse().unwrap();
            let options = farblock::Options::new().queues(1);
            let _disk = farblock::blocking::Namespace::connect_with(&[address], &options).unwrap();
            let cores = thread_status(std::process::id(), "farblock-io-0", "Cpus_allowed_list:");
            assert_eq!(cores, near.to_string());
        }
    });
}
