//! `farblock` authenticates to `farblockd`.

use std::fs;

use farblock::blocking::Namespace;
use farblock_nvme::auth::Key;
use farblock_tests::Transport::Tcp;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::farblock;
use farblock_tests::fixtures::authenticating::mutual;
use farblock_tests::{HOST, KIB, NQN, Scratch, Serve};

#[test]
fn to_farblockd_before_and_after_a_change_of_keys() {
    let scratch = Scratch::new();
    let make_keys = || {
        ["host", "controller"].map(|name| scratch.private_file(name, Key::generate(None).reveal()))
    };
    let ([host, controller], drive) = (make_keys(), scratch.file("drive", [0; 64 * KIB]));
    let mut target = Serve::config(&format!(
        "[[subsystem]]\nnqn = '{NQN}'\n[[subsystem.namespace]]\nid = 1\npath = '{drive}'\n\
         [[subsystem.host]]\nnqn = '{HOST}'\n\
         dhchap_key_file = '{host}'\ndhchap_controller_key_file = '{controller}'"
    ))
    .start();
    let namespace = target.namespace(Tcp);
    let info = |flags: String| farblock(format!("info {namespace} {flags}"));
    info(format!("--dhchap-key-file {host}")).succeeds();
    info(String::new()).fails().says(&["demands a key"]);
    info(format!("--dhchap-key-file {controller}")).fails().says(&["refused this host's key"]);
    let failures = || target.status()["incidents"]["failed_authentications"].clone();
    farblock_tests::wait_until("both to be counted", || failures().as_u64() >= Some(2));

    let options = mutual(&host, &controller);
    let disk = Namespace::connect_with(&[namespace.parse().unwrap()], &options).unwrap();
    let blocks = [0, 1, 2].map(|seed| pattern(seed, 4 * KIB));
    disk.write_at(0, &blocks[0]).unwrap();
    disk.reauthenticate();
    disk.compare_and_write(0, &blocks[0], &blocks[1]).unwrap();

    target.stop();
    make_keys();
    target.restart();
    disk.write_at(0, &blocks[2]).unwrap();
    assert_same(&fs::read(drive).unwrap()[..4 * KIB], &blocks[2]);
}
