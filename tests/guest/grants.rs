//! Hosts that are limited to some namespaces, or to reading.

use std::fs;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::Transport;
use farblock_tests::data::{Direct, pattern};
use farblock_tests::fixtures::grants::{grant, start};
use farblock_tests::raw::{self, Data, block_command};
use farblock_tests::{device, kernel, lab, wait_until};

#[test]
#[ignore = "make test-guest"]
fn linux_follows_what_it_is_granted_and_a_change_waits_for_the_writes_that_it_forbids() {
    lab::in_guest(|| {
        let target = start(&format!("path = '{}'", device::slow_to_write(2)), "");
        let raw = raw::Host::new(target.tcp()).connect();
        let mut queue = raw.queue(1, 8);
        for (seed, flags) in (1..).zip(["--read-only", "--read-write --namespaces 2"]) {
            let data = pattern(seed, 4096);
            grant(&target, "--read-write");
            queue.submit(block_command(IoOpcode::WRITE, 0, 8), Data::InCapsule(&data));
            wait_until("the write to reach the drive", || device::held_writes() > 0);
            grant(&target, flags);
            Direct::open(lab::DRIVE).assert_holds(0, &data);
            queue.next_reply().unwrap().result();
        }

        let host = kernel::Host::connect(target.address(Transport::Rdma));
        let second = host.disk(2);
        assert_eq!(host.report("list-ns")["nsid_list"].as_array().unwrap().len(), 1);
        Direct::open(&second).write(0, &pattern(3, 4096));
        grant(&target, "--read-only");
        wait_until("the disk to be read-only", || kernel::disk_attribute(&second, "ro") == "1");
        grant(&target, "--read-write --namespaces 1");
        Direct::open(&host.disk(1)).assert_holds(0, &pattern(2, 4096));
        wait_until("the disk to go", || !fs::exists(&second).unwrap());
        host.assert_undisturbed();
    });
}
