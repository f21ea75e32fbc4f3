//! The harness against the kernel alone, so that its verdicts on Farblock mean something.

use std::panic::{AssertUnwindSafe, catch_unwind};

use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::tcp::Digests;
use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::kernel::{self, Host};
use farblock_tests::raw::{self, Data, block_command};
use farblock_tests::{Fio, KIB, Load, MIB, Transport, lab};

#[test]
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
