//! `farblock`'s commands, against `farblockd` and the kernel's target.

use farblock_tests::fixtures::initiator::{drive_bytes, round_trip};
use farblock_tests::over_each_transport;
use farblock_tests::{NQN, Serve, Transport, farblock, kernel, lab};

fn uses_the_drive_at(transport: Transport) {
    let address = lab::address(transport);
    let found = farblock(format!("discover {address} --json")).succeeds().json();
    let entries = found["entries"].as_array().unwrap();
    assert!(entries.iter().any(|it| it["nqn"] == NQN && it["address"] == *address), "{found}");

    let info = farblock(format!("info {address}/{NQN}/1 --json")).succeeds().json();
    assert!(info["size_bytes"] == 1 << 30 && info["block_size"] == 512, "{info}");

    round_trip(&format!("{address}/{NQN}/1"), drive_bytes);
    let digests = if transport == Transport::Tcp { "--header-digest --data-digest" } else { "" };
    round_trip(&format!("{address}/{NQN}/1 --queues 2 {digests}"), drive_bytes);
}

over_each_transport! {
    fn round_trips_through_the_kernels_target(transport) {
        let _target = kernel::Target::start(lab::DRIVE);
        uses_the_drive_at(transport);
    }

    fn round_trips_through_farblockd(transport) {
        let _target = Serve::path(lab::DRIVE).start();
        uses_the_drive_at(transport);
    }
}
