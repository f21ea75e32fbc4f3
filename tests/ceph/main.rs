//! Gateways on a real Ceph cluster. `make test-ceph` runs the cases that break things.

mod failover;
mod fencing;
mod hosts;
mod linux;
mod volumes;

use farblock_tests::fixtures::volumes::{connect, show};
use farblock_tests::raw::{Controller, Queue};
use farblock_tests::{Target, wait_until};

/// A lease that a busy machine does not miss.
const LEASE: u32 = 10;

/// ANA Inaccessible, and Reservation Conflict.
const INACCESSIBLE: u16 = 0x302;
const CONFLICT: u16 = 0x83;

/// A queue at a gateway, once that serves the volume.
#[track_caller]
fn connect_served(gateway: &Target, volume: &str, host: &str) -> (Controller, Queue) {
    let (controller, mut queue) = connect(gateway, &show(gateway, volume), host);
    wait_until("the gateway to serve it", || queue.read(0, 512).code() != INACCESSIBLE);
    (controller, queue)
}
