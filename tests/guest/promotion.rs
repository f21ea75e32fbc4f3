//! A demotion on a slow drive.

use farblock_tests::data::pattern;
use farblock_tests::fixtures::promotion::subsystem;
use farblock_tests::{KIB, Scratch, Serve};
use farblock_tests::{device, kernel, lab, run, wait_until};

#[test]
#[ignore = "make test-guest"]
fn a_demotion_waits_for_the_writes_that_the_drive_has() {
    lab::in_guest(|| {
        let (drive, scratch) = (device::slow_to_write(3), Scratch::new());
        let size = run(format!("blockdev --getsize64 {drive}")).succeeds().text();
        let own = format!(
            "[[subsystem.namespace]]\nid = 1\npath = '{drive}'\nsize = {size}\nblock_size = 512\n\
             uuid = '5e1f0c52-7b0d-4c55-9d53-0a6f3c1b2d41'\nreservations = '{}'",
            scratch.path("held")
        );
        let node = Serve::config(&(subsystem(1) + &own)).start();
        node.ask("promote --init").succeeds();
        let host = kernel::Host::connect(node.address(farblock_tests::Transport::Rdma));
        let data = pattern(1, 4 * KIB);
        let mut write =
            run(format!("dd of={} bs=4K oflag=direct", host.disk(1))).input(&data).spawn();
        wait_until("the drive to have the write", || device::held_writes() > 0);

        node.ask("demote").succeeds();
        farblock_tests::data::Direct::open(lab::DRIVE).assert_holds(0, &data);
        // The kernel refuses this while anybody has the device open.
        device::dmsetup(&format!("remove {drive}")).succeeds();
        write.wait().exited(0);
        host.wait_for_ana_state("inaccessible");
        host.assert_undisturbed();
    });
}
