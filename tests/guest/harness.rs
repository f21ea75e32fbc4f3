//! The harness without Farblock, so that its verdicts on Farblock mean something.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::tcp::Digests;
use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::kernel::{self, Host};
use farblock_tests::raw::{self, Data, block_command};
use farblock_tests::{DEADLINE, Fio, Guest, KIB, Load, MIB, Outcome, Transport, lab};

#[test]
#[ignore = "make test-guest"]
fn the_harness_agrees_with_the_kernel_and_notices_damage() {
    lab::in_guest(|| {
        let _target = kernel::Target::start(lab::DRIVE);
        let drive = Direct::open(lab::DRIVE);

        let digests = Digests::new().with_header(true).with_data(true);
        let host = raw::Host { digests, ..raw::Host::new(&lab::address(Transport::Tcp)) };
        let controller = host.connect();
        let mut queue = controller.queue(1, 8);
        let data = pattern(1, 256 * KIB);
        let (small, large) = data.split_at(4 * KIB);
        queue.execute(block_command(IoOpcode::WRITE, 0, 8), Data::InCapsule(small)).result();
        assert_eq!(queue.write(8, large).requested_bytes, large.len());
        assert_same(&queue.read(0, data.len()).into_data(), &data);
        drive.assert_holds(0, &data);

        let host = Host::connect(&lab::address(Transport::Rdma));
        drive.assert_holds(0, &Load::start(&host.disk(1)).finish());
        let job = Fio::new("--offset=8M --size=1M --bsrange=4k-64k --iodepth=8");
        job.write_and_verify(&host.disk(1));
        job.verify(lab::DRIVE);
        host.assert_undisturbed();

        drive.write(8 * MIB + 512 * KIB, &[0; 512]);
        assert!(catch_unwind(AssertUnwindSafe(|| job.verify(lab::DRIVE))).is_err());
    });
}

/// Runs a script that must succeed, and gives its output.
#[track_caller]
fn succeeds(guest: &mut Guest, script: &str) -> String {
    match guest.run(script, 3 * DEADLINE) {
        Outcome::Ended { status: 0, output } => output,
        other => panic!("{other:?}"),
    }
}

#[test]
#[ignore = "make test-guest"]
fn a_case_finds_nothing_of_the_last_and_one_that_changes_the_kernel_is_the_last() {
    if !lab::is_available() {
        return;
    }
    let mut guest = Guest::take("6.12");
    let drive = lab::DRIVE;
    let look = format!(
        "ls -A /etc/nvme /run /run/scratch /dev/shm /mnt /sys/block; wc -l </proc/mounts
         cat /proc/sys/kernel/random/boot_id; grep -lsx sleep /proc/*/comm || true
         tail -c 512 {drive} | cksum"
    );
    let before = succeeds(&mut guest, &look);
    let litter = format!(
        "rm /etc/nvme/hostid; touch /run/a /run/scratch/a /dev/shm/a; mount -t tmpfs none /mnt
         echo data | dd of={drive} bs=512 seek=2097151 conv=fsync
         dmsetup create --noudevsync left --table '0 8 linear {drive} 0'
         mkdir /sys/kernel/config/nullb/left; echo 1 >/sys/kernel/config/nullb/left/power
         setsid sleep 999 &"
    );
    succeeds(&mut guest, &litter);
    assert!(guest.is_reusable());
    assert_eq!(succeeds(&mut guest, &look), before);

    succeeds(&mut guest, "echo 1 >/proc/sys/vm/swappiness");
    assert!(!guest.is_reusable());
}

#[test]
#[ignore = "make test-guest"]
fn a_case_that_hangs_is_ended_with_its_output_and_the_console() {
    if !lab::is_available() {
        return;
    }
    let mut guest = Guest::take("6.12");
    succeeds(&mut guest, "echo '<2>on the console' >/dev/kmsg");
    let outcome = guest.run("echo before the hang; sleep 999", Duration::from_secs(15));
    let Outcome::Lost { log } = outcome else { panic!("{outcome:?}") };
    assert!(log.contains("before the hang") && log.contains("on the console"), "{log}");
    assert!(!guest.is_reusable());
}
