//! What keeps a gateway that has been replaced from doing harm, and that each part is needed.
//!
//! The product has no switch for either, so a case leaves one out by changing what Ceph has.

use std::fs;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::fixtures::volumes::*;
use farblock_tests::raw::{Data, block_command};
use farblock_tests::{Ceph, Gateways, HOST, MIB, Scratch, Signal, wait_until};
use serde_json::Value;

use crate::{INACCESSIBLE, LEASE, connect_served};

/// Gateway 1, with this lease, serves `db`, and gateway 2 stands by.
fn pair(lease: u32) -> Gateways {
    let mut gateways = Gateways::start(Ceph::start(), &[lease]);
    create(&gateways[0], "db --size 8M");
    write(&gateways[0], "db", 0, &[1; 512]);
    gateways.add(LEASE, &[]);
    gateways
}

/// A write is on its way to Ceph when its gateway is cut off, and arrives after the successor's.
/// This gives the byte that is there in the end.
fn byte_after_a_late_write(has_blocklist: bool) -> u8 {
    let mut gateways = pair(LEASE);
    let (_controller, mut old) = connect_served(&gateways[0], "db", HOST);
    gateways.cut_off(0);
    assert_eq!(old.write(0, &[2; 512]).code(), 0x300, "its host is sent elsewhere");
    // It stays frozen, so that only Ceph can stop what its socket still holds.
    gateways[0].process.signal(Signal::STOP);

    let (_controller, mut new) = connect_served(&gateways[1], "db", HOST);
    assert_eq!(new.write(0, &[3; 512]).code(), 0);
    let entries = gateways.ceph.blocklist();
    assert!(
        matches!(&entries[..], [only] if only.contains(" 2100-") || only.contains(" 2099-")),
        "{entries:?}"
    );
    if !has_blocklist {
        gateways.ceph.run("ceph osd blocklist clear").succeeds();
        // A request from a client that has the new map makes the OSD fetch it.
        gateways.ceph.run("rados -p rbd stat farblock").succeeds();
    }
    gateways.reconnect(0);
    wait_until("Ceph to receive the write", || gateways.unsent_bytes(0) == 0);
    gateways[0].process.signal(Signal::CONT);
    // A change waits until every gateway has ended the operations that it must not have.
    gateways.wait_until_serving(0);
    gateways[1].ask("volume label db a=b").succeeds();
    new.read(0, 512).into_data()[0]
}

#[test]
#[ignore = "make test-ceph"]
fn a_replaced_gateways_write_never_lands() {
    Gateways::isolated(|| assert_eq!(byte_after_a_late_write(true), 3));
}

#[test]
#[ignore = "make test-ceph"]
fn without_the_blocklist_it_does() {
    Gateways::isolated(|| assert_eq!(byte_after_a_late_write(false), 2));
}

/// A frozen gateway wakes to a read of an object that its successor has made, before it can hear
/// from Ceph. This gives the read's status and first byte.
fn read_at_a_woken_gateway(is_waited_out: bool) -> (u16, Option<u8>) {
    let mut gateways = pair(if is_waited_out { LEASE } else { 60 });
    let (_controller, mut old) = connect_served(&gateways[0], "db", HOST);
    gateways[0].process.signal(Signal::STOP);
    gateways.cut_off(0);
    if !is_waited_out {
        let (scratch, rados) =
            (Scratch::new(), |line: String| gateways.ceph.run(format!("rados -p rbd {line}")));
        rados(format!("getomapval farblock board.map {}", scratch.path("map"))).succeeds();
        let mut map: Value =
            serde_json::from_slice(&fs::read(scratch.path("map")).unwrap()).unwrap();
        map["value"]["gateways"]["1"]["lease_ms"] = 0.into();
        rados("setomapval farblock board.map".into()).input(map.to_string().as_bytes()).succeeds();
    }

    let (_controller, mut new) = connect_served(&gateways[1], "db", HOST);
    let block = 4 * MIB as u64 / 512;
    assert_eq!(new.write(block, &[3; 512]).code(), 0);
    old.submit(block_command(IoOpcode::READ, block, 1), Data::Expect(512));
    gateways[0].process.signal(Signal::CONT);
    let reply = old.next_reply().unwrap();
    (reply.code(), reply.data.first().copied())
}

#[test]
#[ignore = "make test-ceph"]
fn a_woken_gateway_serves_no_stale_read() {
    Gateways::isolated(|| assert_eq!(read_at_a_woken_gateway(true), (INACCESSIBLE, None)));
}

#[test]
#[ignore = "make test-ceph"]
fn without_the_lease_it_does() {
    Gateways::isolated(|| assert_eq!(read_at_a_woken_gateway(false), (0, Some(0))));
}

#[test]
#[ignore = "make test-ceph"]
fn a_gateway_whose_client_is_blocklisted_by_hand_goes_on_with_another() {
    let gateways = pair(LEASE);
    let path = show(&gateways[0], "db")["path"].as_str().unwrap().to_owned();
    let locks = gateways.ceph.run(format!("rbd lock ls {path} --format json")).succeeds().json();
    gateways
        .ceph
        .run(format!("ceph osd blocklist add {}", locks[0]["address"].as_str().unwrap()))
        .succeeds();
    wait_until("a new client", || {
        write(&gateways[0], "db", 0, &[2; 512]);
        gateways.cluster(0)["takeovers"] == 1
    });
    assert_eq!(read(&gateways[1], "db")[..512], [2; 512]);
}

#[test]
#[ignore = "make test-ceph"]
fn a_gateway_whose_listener_is_dead_yields_and_a_drain_strands_no_host() {
    Gateways::isolated(|| {
        Gateways::ip("address add 203.0.113.1/32 dev lo");
        let mut gateways = Gateways::start(Ceph::start(), &[]);
        gateways.add(LEASE, &["tcp://203.0.113.1:4420"]);
        create(&gateways[0], "db --size 1M");
        let _only_here = connect_served(&gateways[0], "db", HOST);
        gateways.add(LEASE, &[]);
        gateways[0].ask("drain").fails().says(&["db of pool cluster has not moved", "--force"]);

        Gateways::ip("address del 203.0.113.1/32 dev lo");
        connect_served(&gateways[1], "db", HOST);
        assert_eq!(gateways.cluster(1)["gateways"][0]["state"], "no-listener");
        assert_eq!(gateways.ceph.blocklist(), [""; 0]);
    });
}

#[test]
#[ignore = "make test-ceph"]
fn what_a_killed_gateway_was_importing_is_removed_by_another() {
    let mut gateways = pair(LEASE);
    let images =
        |gateways: &Gateways| gateways.ceph.run("rbd ls").succeeds().text().lines().count();
    let (reader, mut writer) = std::io::pipe().unwrap();
    let _import = gateways[0]
        .ask("volume import new")
        .input_from(std::os::fd::OwnedFd::from(reader).into())
        .spawn();
    let number = |it: usize| (it as u64).to_le_bytes();
    let start = [
        b"rbd diff v1\ns",
        &number(64 * MIB)[..],
        b"w",
        &number(0),
        &number(32 * MIB),
        &vec![1; 16 * MIB],
    ];
    std::io::Write::write_all(&mut writer, &start.concat()).unwrap();
    wait_until("the draft", || images(&gateways) == 2);
    gateways[0].kill();
    wait_until("the draft to go", || images(&gateways) == 1);
    assert_eq!(inventory(&gateways[1]).len(), 1);
}

#[test]
#[ignore = "make test-ceph"]
fn a_group_goes_past_a_gateway_that_cannot_take_it() {
    let mut gateways = pair(LEASE);
    let (conf, scratch) = (gateways.ceph.conf(), Scratch::new());
    let own = scratch.file("ceph.conf", fs::read(&conf).unwrap());
    gateways[1].ask("pool remove cluster").succeeds();
    gateways[1].ask(format!("pool add cluster --rbd rbd --lease 10s --ceph-conf {own}")).succeeds();
    gateways.add(LEASE, &[]);
    fs::remove_file(own).unwrap();

    // The host is at the broken one, which is therefore the first choice.
    let _host = connect(&gateways[1], &show(&gateways[1], "db"), HOST);
    gateways[0].kill();
    gateways[1].process.logs(&["group 1", "configuration"]);
    connect_served(&gateways[2], "db", HOST);
}

#[test]
#[ignore = "make test-ceph"]
fn an_image_whose_write_hangs_can_be_deleted_and_its_group_goes_on() {
    let mut gateways = Gateways::start(Ceph::start(), &[LEASE]);
    // The data of this image is in a pool that will not answer.
    for line in ["ceph osd pool create dead 1", "rbd create hung --size 1M --data-pool dead"] {
        gateways.ceph.run(line).succeeds();
    }
    gateways
        .ceph
        .run("ceph auth caps client.farblock mon")
        .args(["profile rbd", "osd", "profile rbd"])
        .succeeds();
    gateways[0].stop();
    gateways[0].restart();
    create(&gateways[0], "db --adopt hung");
    let (_controller, mut queue) = connect_served(&gateways[0], "db", HOST);
    gateways.ceph.run("ceph osd pool set dead size 2").succeeds();
    gateways.ceph.run("ceph osd pool set dead min_size 2").succeeds();
    assert_eq!(queue.write(0, &[1; 512]).code(), 0x300, "it times out");

    gateways[0].ask("volume delete db --force").succeeds();
    assert_eq!(gateways.cluster(0)["takeovers"], 1);
    assert_eq!(create(&gateways[0], "new --size 1M")["group"], 1);
    write(&gateways[0], "new", 0, &[1; 512]);
}
