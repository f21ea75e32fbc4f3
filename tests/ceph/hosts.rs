//! Hosts, their keys and their reservations, which every gateway must know alike.

use farblock_nvme::admin::AdminOpcode;
use farblock_nvme::vendor::Fence;
use farblock_tests::data::pattern;
use farblock_tests::fixtures::volumes::*;
use farblock_tests::raw::Sharer;
use farblock_tests::{Ceph, Gateways, HOST, OTHER_HOST, Scratch, Target, farblock, wait_for};

use crate::{CONFLICT, LEASE, connect_served};

#[test]
fn a_definition_holds_at_every_gateway_and_no_old_table_undoes_a_change() {
    let (mut gateways, scratch) = (Gateways::start(Ceph::start(), &[LEASE; 2]), Scratch::new());
    let [old, new] = ["old", "new"].map(|name| {
        let key = farblock_nvme::auth::Key::generate(None).reveal();
        scratch.private_file(name, key)
    });
    gateways[0].ask(format!("host define {HOST} --name node --dhchap-key-file {old}")).succeeds();
    gateways[1].ask("volume create db --size 4K --allow-reader @web").succeeds();
    gateways[1].ask("host define node --groups web").succeeds();
    let volume = show(&gateways[0], "db");
    let keys_that_work = |gateways: &Gateways| {
        let works = |gateway: &Target, flag: &str| {
            let line = format!("info --no-referrals {} {flag}", location(gateway, &volume));
            farblock(line).output().status.success()
        };
        let flags =
            [String::new(), format!("--dhchap-key-file {old}"), format!("--dhchap-key-file {new}")];
        let [first, second] =
            [0, 1].map(|index| flags.each_ref().map(|it| works(&gateways[index], it)));
        assert_eq!(first, second);
        first
    };
    assert_eq!(keys_that_work(&gateways), [false, true, false]);
    gateways[1].ask(format!("host define {OTHER_HOST} --name node")).fails().says(&["name of"]);

    let restart_first = |gateways: &mut Gateways| {
        gateways[0].stop();
        gateways[0].restart_as_changed();
        gateways.wait_until_serving(0);
        gateways[0].ask("volume label db restarted=yes").succeeds();
    };
    gateways[1].ask(format!("host define node --dhchap-key-file {new}")).succeeds();
    restart_first(&mut gateways);
    assert_eq!(keys_that_work(&gateways), [false, false, true]);
    let listed = gateways[1].ask("host list").succeeds().text();
    assert!(listed.contains("in pool cluster") && !listed.contains("DHHC"), "{listed}");

    for flag in ["--dry-run", ""] {
        let said = gateways[0].ask(format!("host define node --groups none {flag}")).succeeds();
        assert!(said.text().contains("in pool cluster, remove the groups of host node"), "{said}");
    }
    assert_eq!(keys_that_work(&gateways), [false; 3]);
    gateways[0].ask("volume allow db node").succeeds();
    assert_eq!(keys_that_work(&gateways), [false, false, true]);
    gateways[1].ask("host delete node").succeeds();
    restart_first(&mut gateways);
    assert_eq!(keys_that_work(&gateways), [false; 3]);
    gateways[0].ask("volume allow db node").fails().says(&["has been deleted"]);
    gateways[1].ask(format!("volume allow db {HOST}")).fails().says(&["has been deleted"]);
    gateways[1].ask(format!("host define {HOST}")).succeeds();
    gateways[1].ask(format!("volume allow db {HOST}")).succeeds();
    assert!(keys_that_work(&gateways)[0]);
}

#[test]
fn a_new_writer_fences_the_old_one_and_clears_its_reservation_at_another_gateway() {
    let gateways = Gateways::start(Ceph::start(), &[LEASE; 2]);
    create(&gateways[0], "db --size 1M");
    let server = gateways.server_of(0, "db");
    let (server, other) = (&gateways[server], &gateways[1 - server]);
    let (controller, queue) = connect_served(server, "db", HOST);
    let mut holder = Sharer { id: [0; 16], controller, queue };
    assert_eq!([holder.register(1), holder.acquire(1, 2)], [0, 0]);
    other.ask(format!("volume allow db {OTHER_HOST} --read-only")).succeeds();
    assert_eq!(connect_served(server, "db", OTHER_HOST).1.read(0, 512).code(), CONFLICT);

    other.ask(format!("volume allow db {OTHER_HOST}")).succeeds();
    assert!(holder.queue.next_reply().is_none());
    let (_controller, mut queue) = connect_served(server, "db", OTHER_HOST);
    assert_eq!(queue.write(0, &pattern(1, 512)).code(), 0);
    other.ask(format!("host disconnect --all-subsystems {OTHER_HOST}")).succeeds();
    assert!(queue.next_reply().is_none());
}

#[test]
fn a_fence_at_one_gateway_ends_a_controller_at_another_but_only_the_hosts_own() {
    let gateways = Gateways::start(Ceph::start(), &[LEASE; 2]);
    let volume = create(&gateways[0], &format!("db --size 1M --allow-reader {OTHER_HOST}"));
    let (mut lost, mut queue) = connect(&gateways[0], &volume, HOST);
    let name = lost.identify().association;
    let fence = |host| {
        let mut controller = raw_host(&gateways[1], &volume, host).connect();
        assert!(controller.identify().association.can_fence(&name) && controller.id != lost.id);
        wait_for("an answer", || {
            let reply = controller.execute(AdminOpcode::FENCE, Fence::new(lost.id, &name));
            let is_over = reply.code() != 0x21 && reply.completion.result == Fence::DRAINED;
            is_over.then(|| reply.code())
        })
    };
    assert_eq!(fence(OTHER_HOST), 0x286);
    queue.read(0, 512);
    assert_eq!(fence(HOST), 0);
    assert!(queue.next_reply().is_none());
}
