//! The target's timeouts: each as a setting, and `drive_timeout` once at its default.
//!
//! `stalling` waits out the default of `host_timeout`. Any other test should set a short one.

use std::ops::Range;
use std::time::Instant;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::NQN;
use farblock_tests::fixtures::misbehaving::serve;
use farblock_tests::raw::{Connection, Data, Host, block_command};

const INTERNAL_PATH_ERROR: u16 = 0x300;

#[test]
fn a_silent_connection_is_closed_after_the_configured_host_timeout() {
    let mut target = serve("host_timeout = 2").start();
    let start = Instant::now();
    Connection::silent(target.tcp()).expect_close();
    let seconds = start.elapsed().as_secs_f64();
    assert!((1.9..15.0).contains(&seconds), "closed after {seconds} s");
    target.process.logs(&["did not connect", " 2 s"]);
}

/// Sends more reads than a cap lets through in a minute, and expects the first path error within
/// this range of seconds.
#[track_caller]
fn assert_waiting_commands_fail(keys: &str, expected: Range<f64>) {
    let target = serve(keys).start();
    target.ask(format!("namespace limit {NQN} 1 --max-iops 1")).succeeds();
    let controller = Host::new(target.tcp()).connect();
    let mut queue = controller.queue(1, 128);

    let start = Instant::now();
    for _ in 0..60 {
        queue.submit(block_command(IoOpcode::READ, 0, 1), Data::Expect(512));
    }
    let mut statuses = (0..60).map(|_| queue.next_reply().unwrap().completion.status());
    let failure = statuses.find(|status| !status.is_success()).expect("no command failed");
    let seconds = start.elapsed().as_secs_f64();
    assert_eq!(failure.into_bits(), INTERNAL_PATH_ERROR, "DNR must be clear");
    assert!(expected.contains(&seconds), "failed after {seconds} s");
}

#[test]
fn a_waiting_command_gets_a_path_error_after_the_configured_drive_timeout() {
    assert_waiting_commands_fail("drive_timeout = 2", 1.9..15.0);
}

/// After 30 s, Linux would reset the whole controller.
#[test]
fn by_default_a_waiting_command_gets_a_path_error_before_linux_would_time_out() {
    assert_waiting_commands_fail("", 24.9..30.0);
}
