//! Linux's host and target meet ours on both transports, in one boot.
//!
//! `make test` runs these, and `make test-release` runs them on other kernels too. So they must
//! stay quick, and need nothing that Linux 6.1 lacks.

use std::sync::Mutex;

use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::kernel::{self, Host};
use farblock_tests::{HOST, KIB, Load, MIB, NQN, Serve, Transport, farblock, lab, run, wait_until};

/// Runs one case at a time, so that a single guest serves them all.
fn in_the_one_guest(case: impl FnOnce()) {
    static RUNNING: Mutex<()> = Mutex::new(());
    // A case that has failed poisons the lock, which is held all the same.
    let _running = RUNNING.lock();
    lab::in_guest(case);
}

fn linux_uses_farblockd(transport: Transport) {
    let (mut target, drive) = (Serve::path(lab::DRIVE).start(), Direct::open(lab::DRIVE));
    let entries = kernel::discover(target.address(transport), HOST);
    assert!(entries.iter().any(|entry| entry["subnqn"] == NQN), "{entries:?}");

    let host = Host::connect(target.address(transport));
    let path = host.disk(1);
    assert_eq!(kernel::disk_attribute(&path, "size"), "2097152");
    assert_eq!(target.controllers()[0]["transport"], *transport.to_string());

    // Data in the capsule, data outside it, and a transfer that the host splits at MDTS.
    let disk = Direct::open(&path);
    for (seed, length) in (1..).zip([512, 68 * KIB, 2 * MIB]) {
        let data = pattern(seed, length);
        disk.write(8 * MIB, &data);
        drive.assert_holds(8 * MIB, &data);
        disk.assert_holds(8 * MIB, &data);
    }
    run(format!("nvme write-zeroes {path} -s 16384 -c 7")).succeeds();
    run(format!("nvme flush {path}")).succeeds();
    drive.assert_holds(8 * MIB, &[0; 4 * KIB]);
    host.assert_undisturbed();

    let load = Load::start(&path);
    target.kill();
    target.restart();
    load.wait_for_progress();
    drive.assert_holds(0, &load.finish());

    drop((disk, host));
    wait_until("the controller to go", || target.controllers().is_empty());
    target.stop();
}

fn farblock_uses_linux(transport: Transport) {
    let (target, drive) = (kernel::Target::start(lab::DRIVE), Direct::open(lab::DRIVE));
    let found = farblock(format!("discover {} --json", lab::address(transport))).succeeds().json();
    let entries = found["entries"].as_array().unwrap();
    assert!(entries.iter().any(|entry| entry["nqn"] == NQN), "{found}");

    let namespace = target.namespace(transport);
    for (seed, length) in (1..).zip([512, 2 * MIB + 68 * KIB]) {
        let data = pattern(seed, length);
        farblock(format!("write {namespace} --offset 8M")).input(&data).succeeds();
        drive.assert_holds(8 * MIB, &data);
        let read = farblock(format!("read {namespace} --offset 8M --length {length}"));
        assert_same(&read.succeeds().stdout, &data);
    }
}

#[test]
fn linux_uses_farblockd_over_rdma() {
    in_the_one_guest(|| linux_uses_farblockd(Transport::Rdma));
}

#[test]
fn linux_uses_farblockd_over_tcp() {
    in_the_one_guest(|| linux_uses_farblockd(Transport::Tcp));
}

#[test]
fn farblock_uses_linux_over_rdma() {
    in_the_one_guest(|| farblock_uses_linux(Transport::Rdma));
}

#[test]
fn farblock_uses_linux_over_tcp() {
    in_the_one_guest(|| farblock_uses_linux(Transport::Tcp));
}
