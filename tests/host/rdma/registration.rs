//! How memory is registered with the card, and for how long.

use std::time::Duration;

use farblock::polled::{Operation, Subsystem};
use farblock_tests::Transport::Rdma;
use farblock_tests::card::{self, Profile};
use farblock_tests::{MIB, Serve, wait_for, wait_until};

use super::patient;

#[test]
fn an_idle_queue_keeps_two_mebibytes_registered_with_relaxed_ordering() {
    card::run(Profile::Roce, || {
        let target = Serve::namespace("memory = '8M'").start();
        let paths = [target.namespace(Rdma).parse().unwrap()];
        let (subsystem, nsid) = Subsystem::locate(&paths, &patient().queues(1)).unwrap();
        let mut queue = subsystem.queue().unwrap();
        let mut buffers = Vec::from_iter((0..3).map(|_| queue.buffer(MIB).unwrap()));
        queue.submit(nsid, Operation::Read { offset: 0, buffer: buffers.remove(0) }, 0);
        let read = wait_for("the read", || {
            queue.wait(Some(Duration::from_millis(100)));
            queue.completion()
        });
        assert!(read.result.is_ok(), "{read:?}");
        assert_eq!(card::strictly_ordered_regions(), 0);

        let registered = || card::regions_of(MIB).0;
        let while_busy = registered();
        drop((read, buffers));
        wait_until("the pool to shrink", || {
            queue.wait(Some(Duration::from_millis(100)));
            registered() < while_busy
        });
        assert_eq!(registered(), while_busy - 1);
    });
}
