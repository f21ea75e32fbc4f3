//! What is slow, stalled or gone holds up only what must wait for it.

use std::fs;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::Direct;
use farblock_tests::raw::{self, Data, block_command};
use farblock_tests::{HOST, KIB, MIB, NQN, Serve, device, kernel, lab, run, sh, wait_until};

#[test]
#[ignore = "make test-guest"]
fn a_slow_write_holds_up_neither_its_queue_nor_its_controller() {
    lab::in_guest(|| {
        let target = Serve::path(&device::slow_to_write(8)).start();
        let mut controller = raw::Host::new(target.tcp()).connect();
        let mut queue = controller.queue(1, 8);
        queue.submit(block_command(IoOpcode::WRITE, 0, 8), Data::InCapsule(&[1; 4 * KIB]));
        queue.submit(block_command(IoOpcode::WRITE_ZEROES, 64, 8), Data::None);
        wait_until("both writes to be held", || device::held_writes() == 2);

        queue.read(128, 4 * KIB).result();
        controller.identify();
        assert_eq!(device::held_writes(), 2);
        for _ in 0..2 {
            queue.next_reply().unwrap().result();
        }
    });
}

#[test]
#[ignore = "make test-guest"]
fn a_lost_controllers_write_lands_before_a_later_one_to_its_blocks_starts() {
    lab::in_guest(|| {
        let target = Serve::path(&device::slow_to_write(6)).start();
        let host = raw::Host::new(target.tcp());
        let (lost, next) = (host.connect(), host.connect());
        let (mut first, mut second) = (lost.queue(1, 8), next.queue(1, 8));
        let (drive, old, new) = (Direct::open(lab::DRIVE), [1; 4 * KIB], [2; 4 * KIB]);
        first.submit(block_command(IoOpcode::WRITE, 0, 8), Data::InCapsule(&old));
        wait_until("the write to be held", || device::held_writes() == 1);
        first.connection.finish();
        first.connection.expect_close();

        second.submit(block_command(IoOpcode::WRITE, 4, 8), Data::InCapsule(&new));
        second.read(128, 4 * KIB).result();
        wait_until("the old write to land", || {
            assert!(device::held_writes() <= 1, "both writes were on their way at once");
            drive.read(0, 512) == old[..512]
        });
        second.next_reply().unwrap().result();
        drive.assert_holds(4 * 512, &new);
    });
}

#[test]
#[ignore = "make test-guest"]
fn hosts_that_have_left_leave_no_descriptors_or_queue_pairs() {
    lab::in_guest(|| {
        let target = Serve::namespace("memory = '1M'").start();
        let descriptors =
            || fs::read_dir(format!("/proc/{}/fd", target.process.id())).unwrap().count();
        let visit = || {
            for address in target.addresses() {
                Direct::open(&kernel::Host::connect(address).disk(1)).read(0, MIB);
            }
        };
        let no_pairs = || !sh("rdma resource show qp").text().contains("type RC");
        // The first visit makes each worker open the RDMA device, for good.
        visit();
        wait_until("the queue pairs to go", no_pairs);
        let before = descriptors();
        (0..3).for_each(|_| visit());
        wait_until("the queue pairs to go", no_pairs);
        wait_until("the descriptors to be closed", || descriptors() <= before);
    });
}

#[test]
#[ignore = "make test-guest"]
fn small_writes_behind_a_stalled_drive_leave_room_for_admin_commands() {
    lab::in_guest(|| {
        let drive = device::mapped("held", &format!("0 131072 linear {} 0", lab::DRIVE));
        let config = format!(
            "cores = [0]\nbuffer_memory = '3M'\n[[subsystem]]\nnqn = '{NQN}'\n\
             allow_any_host = true\n[[subsystem.namespace]]\nid = 1\npath = '{drive}'"
        );
        let target = Serve::config(&config).start();
        for (mark, address) in (1..).zip(target.addresses()) {
            let host = kernel::Host::connect_with(address, NQN, HOST, "--queue-size 256");
            let disk = host.disk(1);
            let in_flight = || sh("cat /sys/block/nvme*c*n1/inflight").text();
            // These need more than all the memory for capsules.
            let load = run(format!(
                "fio --name=small --filename={disk} --ioengine=libaio --direct=1 --rw=randwrite \
                 --bs=4k --iodepth=200 --size=800k --numjobs=2 --offset_increment=800k \
                 --cpus_allowed=0,1 --cpus_allowed_policy=split --buffer_pattern={mark}"
            ));
            sh("dmsetup suspend --noudevsync --nolockfs held");
            let mut load = load.spawn();
            wait_until("every write to be sent", || in_flight().ends_with(" 400"));
            for _ in 0..3 {
                host.nvme("id-ctrl").succeeds();
            }
            sh("dmsetup resume --noudevsync held");
            load.wait().exited(0);
            Direct::open(lab::DRIVE).assert_holds(0, &vec![mark; 1600 * KIB]);
            host.assert_undisturbed();
        }
    });
}
