//! Fused Compare and Write.

use std::thread;

use farblock::blocking::Namespace;
use farblock::{Error, Host, Options};
use farblock_tests::data::Direct;
use farblock_tests::{Serve, Transport, lab};

/// Has eight hosts each add 1 to the number in block 0 `each` times. Gives how often one lost a race.
fn count_together(namespace: &str, each: u64) -> u64 {
    let disks = Vec::from_iter((0..8).map(|index| {
        let host = Host::from_nqn(format!("nqn.2026-12.org.example:{index}").parse().unwrap());
        let options =
            Options::new().host(host).queues(1).depth(8).keep_alive(farblock_tests::DEADLINE);
        Namespace::connect_with(&[namespace.parse().unwrap()], &options).unwrap()
    }));
    let count = |disk: &Namespace| {
        let (mut block, mut won, mut lost) = ([0; 512], 0, 0);
        while won < each {
            disk.read_at(0, &mut block).unwrap();
            let number = u64::from_le_bytes(block[..8].try_into().unwrap());
            match disk.compare_and_write(0, &block, &(number + 1).to_le_bytes().repeat(64)) {
                Ok(()) => won += 1,
                Err(Error::Miscompare) => lost += 1,
                Err(error) => panic!("{error}"),
            }
        }
        lost
    };
    thread::scope(|scope| {
        let hosts = Vec::from_iter(disks.iter().map(|disk| scope.spawn(|| count(disk))));
        hosts.into_iter().map(|host| host.join().unwrap()).sum()
    })
}

#[test]
#[ignore = "make test-guest"]
fn eight_hosts_on_several_cores_increment_one_counter_exactly() {
    lab::in_guest(|| {
        let target = Serve::config(&format!(
            "cores = [0, 1]\n[[subsystem]]\nnqn = '{}'\nallow_any_host = true\n\
             [[subsystem.namespace]]\nid = 1\npath = '{}'",
            farblock_tests::NQN,
            lab::DRIVE
        ))
        .start();
        let lost = count_together(&target.namespace(Transport::Rdma), 50);
        assert!(lost > 0, "the hosts never raced");
        Direct::open(lab::DRIVE).assert_holds(0, &400u64.to_le_bytes().repeat(64));
    });
}
