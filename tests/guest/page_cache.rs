//! A backend without O_DIRECT, whose errors the kernel reports late and only once.

use std::fs::File;

use farblock_backend::{ChannelId, Channels, DiskOperation, DiskRequest};
use farblock_fabric::io::Io;
use farblock_fabric::{CHUNK_BYTES, PoolSize, Purpose, Reactor, Role, Timestamp};
use farblock_tests::{device, lab, wait_for};

struct Worker {
    io: Reactor,
    channels: Channels,
    channel: ChannelId,
}

impl Worker {
    fn submit(&mut self, operation: DiskOperation) {
        self.channels
            .submit(self.channel, DiskRequest { operation, token: 0, deadline: Timestamp::NEVER });
    }

    fn succeeded(&mut self) -> bool {
        wait_for("a disk operation to end", || {
            self.channels.poll(&mut self.io, Timestamp::default());
            Some(self.channels.completion()?.result.is_ok())
        })
    }

    fn write(&mut self, offset: u64, durable: bool) -> bool {
        let buffer = self.io.allocate(Purpose::Transfer, 4096).unwrap();
        self.submit(DiskOperation::Write { offset, buffer, durable });
        self.succeeded()
    }
}

#[test]
#[ignore = "make test-guest"]
fn a_failed_write_back_fails_every_later_sync_on_every_worker() {
    lab::in_guest(|| {
        let path =
            device::mapped("half", &format!("0 2048 linear {} 0\n2048 2048 error", lab::DRIVE));
        let backend =
            farblock_backend::from_file(File::options().write(true).open(path).unwrap()).unwrap();
        let size = PoolSize { transfer_bytes: CHUNK_BYTES, capsule_bytes: 0 };
        let mut workers = [(); 2].map(|()| {
            let io = Reactor::new(Role::Target, size, size).unwrap();
            let mut channels = Channels::new(io.waker(), usize::MAX);
            Worker { channel: channels.open(&*backend), io, channels }
        });
        assert!(workers[0].write(0, true));
        assert!(workers[0].write(1 << 20, false), "the cache takes it");
        for worker in &mut workers {
            (0..4).for_each(|_| worker.submit(DiskOperation::Flush));
            assert_eq!([(); 4].map(|()| worker.succeeded()), [false; 4]);
            assert!(!worker.write(0, true));
        }
    });
}
