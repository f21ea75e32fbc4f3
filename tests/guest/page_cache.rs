//! A medium without O_DIRECT, whose errors the kernel reports late and only once.

use std::fs::File;
use std::os::fd::OwnedFd;

use farblock_fabric::io::{DiskOperation, Disks, Event, Io};
use farblock_fabric::{CHUNK_BYTES, Medium, PoolSize, Purpose, Reactor, Role, Timestamp};
use farblock_tests::{device, lab, wait_for};

fn succeeded(io: &mut Reactor) -> bool {
    wait_for("a disk operation to end", || {
        io.poll(Timestamp::default());
        match io.event()? {
            Event::Disk { result, .. } => Some(result.is_ok()),
            _ => None,
        }
    })
}

#[test]
#[ignore = "make test-guest"]
fn a_failed_write_back_fails_every_later_sync_on_every_worker() {
    lab::in_guest(|| {
        let path =
            device::mapped("half", &format!("0 2048 linear {} 0\n2048 2048 error", lab::DRIVE));
        let medium =
            Medium::Device(OwnedFd::from(File::options().write(true).open(path).unwrap()).into());
        let size = PoolSize { transfer_bytes: CHUNK_BYTES, capsule_bytes: 0 };
        let mut workers = [(); 2].map(|()| Reactor::new(Role::Target, size, size).unwrap());
        let disks = workers.each_mut().map(|io| io.attach(&medium));
        let write = |io: &mut Reactor, disk, offset, durable| {
            let buffer = io.allocate(Purpose::Transfer, 4096).unwrap();
            io.start(disk, DiskOperation::Write { offset, buffer, durable }, 0);
            succeeded(io)
        };
        assert!(write(&mut workers[0], disks[0], 0, true));
        assert!(write(&mut workers[0], disks[0], 1 << 20, false), "the cache takes it");

        for (io, disk) in workers.iter_mut().zip(disks) {
            (0..4).for_each(|token| io.start(disk, DiskOperation::Flush, token));
            assert_eq!([(); 4].map(|()| succeeded(io)), [false; 4]);
            assert!(!write(io, disk, 0, true));
        }
    });
}
