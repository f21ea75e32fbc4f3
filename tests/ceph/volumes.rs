//! The volume and snapshot commands, each given at another gateway than the last.

use std::fs;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::volumes::*;
use farblock_tests::raw::{Data, block_command, command, copy_sources, fused};
use farblock_tests::{Ceph, Gateways, HOST, KIB, MIB, Scratch, Signal, farblock, wait_until};

use crate::{INACCESSIBLE, LEASE, connect_served};

/// A volume or a snapshot as `rbd` reads it.
#[track_caller]
fn exported(gateways: &Gateways, name: &str) -> Vec<u8> {
    let path = show(&gateways[0], name)["path"].as_str().unwrap().to_owned();
    gateways.ceph.run(format!("rbd export {path} -")).succeeds().stdout
}

#[track_caller]
fn images(gateways: &Gateways) -> usize {
    ["rbd ls", "rbd trash ls"]
        .map(|it| gateways.ceph.run(it).succeeds().text().lines().count())
        .iter()
        .sum()
}

#[test]
fn every_io_command_reaches_the_image_and_only_its_gateway_serves_it() {
    let gateways = Gateways::start(Ceph::start(), &[LEASE; 2]);
    let volume = create(&gateways[0], "db --size 8M");
    let server = gateways.server_of(0, "db");
    let (_controller, mut queue) = connect_served(&gateways[server], "db", HOST);
    let (mut model, data) = (vec![0; 8 * MIB], pattern(1, 256 * KIB));

    // Across the end of the first object.
    let start = 4 * MIB - 128 * KIB;
    assert_eq!(queue.write(start as u64 / 512, &data).code(), 0);
    model[start..][..data.len()].copy_from_slice(&data);
    let zeroes = block_command(IoOpcode::WRITE_ZEROES, start as u64 / 512 + 1, 3);
    model[start + 512..][..1536].fill(0);
    let copy = copy_sources(&[(8192, 16)]);
    model.copy_within(4 * MIB..4 * MIB + 8 * KIB, 0);
    let flush = command(0, 1, &[]);
    let commands = [
        (zeroes, Data::None),
        (command(0x19, 1, &[]), Data::InCapsule(&copy)),
        (flush, Data::None),
    ];
    assert_eq!(queue.statuses(commands), [0; 3]);

    let (old, new) = (model[..4 * KIB].to_vec(), pattern(2, 4 * KIB));
    let mut swap = || {
        queue.statuses([
            (fused(1, block_command(IoOpcode::COMPARE, 0, 8)), Data::InCapsule(&old)),
            (fused(2, block_command(IoOpcode::WRITE, 0, 8)), Data::InCapsule(&new)),
        ])
    };
    assert_eq!([swap(), swap()], [[0, 0], [0x285, 0x09]]);
    model[..4 * KIB].copy_from_slice(&new);
    assert_same(&exported(&gateways, "db"), &model);

    // One address is enough, even that of a gateway that does not serve it.
    let other = &gateways[1 - server];
    assert_same(&read(other, "db"), &model);
    assert_eq!(connect(other, &volume, HOST).1.read(0, 512).code(), INACCESSIBLE);
    let doctor = farblock(format!("doctor {}/db", other.tcp())).succeeds().text();
    assert!(doctor.contains(&format!("{} can take over", other.tcp())), "{doctor}");
    let top = other.ask("top --count 1 --interval 0.1").succeeds().text();
    assert!(top.contains(&format!("at gateway {}", server + 1)), "{top}");

    let objects =
        || gateways.ceph.run("rados -p rbd ls").succeeds().text().matches("rbd_data").count();
    assert_eq!(objects(), 2);
    let everything = [0, 16_384, 0, 0].map(u32::to_le_bytes).concat();
    assert_eq!(queue.execute(command(0x09, 1, &[0, 4]), Data::InCapsule(&everything)).code(), 0);
    assert_eq!(objects(), 0);
}

#[test]
fn snapshots_clones_and_backups_hold_at_every_gateway_and_leave_nothing_behind() {
    let gateways = Gateways::start(Ceph::start(), &[LEASE; 2]);
    let (a, b, scratch) = (&gateways[0], &gateways[1], Scratch::new());
    create(a, "db --size 6M");
    create(b, "logs --size 1M --block-size 4K");
    gateways.wait_until_even();
    assert!(!changes(b, &format!("volume create db --size 6M --allow-host {HOST}")));
    let mut first = [pattern(1, 5 * MIB), vec![0; MIB]].concat();
    write(b, "db", 0, &first[..5 * MIB]);
    write(a, "logs", 0, &pattern(2, MIB));
    a.ask("snapshot create db logs one").succeeds();

    b.ask("volume grow db 9M").succeeds();
    a.ask("volume label db team=web").succeeds();
    b.ask("volume limit db --max-iops 9000").succeeds();
    assert_eq!(
        (&show(a, "db")["max_iops"], &show(b, "db")["labels"]["team"]),
        (&9000.into(), &"web".into())
    );
    let mut second = [&first[..], &vec![0; 3 * MIB]].concat();
    second[8 * MIB..][..4 * KIB].copy_from_slice(&pattern(3, 4 * KIB));
    write(a, "db", 8 * MIB, &pattern(3, 4 * KIB));
    b.ask("snapshot create db two").succeeds();
    b.ask(format!("volume allow logs@one {HOST}")).succeeds();
    assert_same(&read(a, "logs@one"), &pattern(2, MIB));
    assert_same(&exported(&gateways, "db@one"), &first);

    let [full, diff, back] = ["full", "diff", "back"].map(|it| scratch.path(it));
    a.ask(format!("volume export db@one {full}")).succeeds();
    b.ask(format!("volume export db@two {diff} --since one")).succeeds();
    assert!(fs::metadata(&diff).unwrap().len() < 8 * KIB as u64);
    a.ask(format!("volume import copy {full}")).succeeds();
    b.ask(format!("volume import copy {diff}")).succeeds();
    assert_same(&exported(&gateways, "copy"), &second);
    // Backwards, and across two images.
    a.ask(format!("volume export db@one {back} --since two")).succeeds();
    a.ask("snapshot delete copy one").succeeds();
    b.ask(format!("volume import copy {back}")).succeeds();
    assert_same(&exported(&gateways, "copy"), &first);

    // A host at one gateway stands in the way at the other.
    wait_until_idle(a, "db");
    let host = connect(b, &show(b, "db"), HOST);
    a.ask("volume rollback db one").fails().says(&["in use", HOST]);
    a.ask("volume delete db --with-snapshots").fails().says(&["in use"]);
    drop(host);
    wait_until_idle(b, "db");
    create(b, "clone --from db@two");
    a.ask("volume rollback db one").succeeds();
    assert!(!changes(b, "volume rollback db one"));
    assert_same(&read(b, "db"), &first);
    first[..512].fill(7);
    write(b, "db", 0, &first[..512]);
    assert_same(&exported(&gateways, "db"), &first);
    assert_eq!(inventory(a), inventory(b));

    for name in ["db", "logs", "copy"] {
        a.ask(format!("volume delete {name} --with-snapshots --force")).succeeds();
    }
    assert_same(&read(a, "clone"), &second);
    b.ask("volume delete clone --force").succeeds();
    assert!(inventory(a).is_empty());
    wait_until("the images to go", || images(&gateways) == 0);
    assert_eq!(gateways.ceph.blocklist(), [""; 0]);
}

#[test]
fn a_long_chain_of_rollbacks_does_not_make_a_long_chain_of_images() {
    let gateways = Gateways::start(Ceph::start(), &[LEASE]);
    let gateway = &gateways[0];
    create(gateway, "db --size 4K");
    write(gateway, "db", 0, &[1; 4 * KIB]);
    for _ in 0..9 {
        gateway.ask("snapshot create db last").succeeds();
        let uuid = show(gateway, "db")["uuid"].as_str().unwrap().to_owned();
        gateway.ask(format!("volume rollback db last --force --uuid {uuid}")).succeeds();
        gateway.ask("snapshot delete db last").succeeds();
    }
    assert_eq!(read(gateway, "db"), [1; 4 * KIB]);
    wait_until("the old images to go", || images(&gateways) == 1);
}

#[test]
fn an_image_is_adopted_as_it_is_and_never_taken_from_another_client() {
    let mut gateways = Gateways::start(Ceph::start(), &[LEASE]);
    let (data, scratch) = (pattern(1, MIB), Scratch::new());
    let rbd = |gateways: &Gateways, line: &str| {
        gateways.ceph.run(format!("rbd {line}")).succeeds().text()
    };
    let adopt = |gateways: &Gateways, line: &str| {
        gateways[0].ask(format!("volume create {line} --allow-host {HOST}"))
    };
    rbd(&gateways, &format!("import {} vm", scratch.file("image", &data)));
    rbd(&gateways, "create plain --size 1M --image-feature layering");
    adopt(&gateways, "a --adopt none").fails().says(&["no image none"]);
    adopt(&gateways, "a --adopt plain").fails().says(&["exclusive-lock"]);
    rbd(&gateways, "create flat --size 1M --image-feature exclusive-lock");
    adopt(&gateways, "a --adopt flat").fails().says(&["layering"]);
    gateways.ceph.run("ceph osd pool create other 1").succeeds();
    rbd(&gateways, "create far --size 1M --data-pool other");
    adopt(&gateways, "a --adopt far").fails().says(&["pool of its data"]);
    rbd(&gateways, "config image set vm rbd_cache true");
    adopt(&gateways, "a --adopt vm").fails().says(&["rbd_cache"]);
    rbd(&gateways, "config image remove vm rbd_cache");

    rbd(&gateways, "create busy --size 1M");
    let bench = "rbd bench busy --io-type write --io-total 1T --io-threads 1 --rbd-cache=false";
    let mut writer = gateways.ceph.run(bench).spawn();
    wait_until("it to be locked", || !rbd(&gateways, "lock ls busy").is_empty());
    adopt(&gateways, "a --adopt busy").fails().says(&["locked by"]);
    writer.signal(Signal::KILL);

    adopt(&gateways, "a --adopt vm").succeeds();
    adopt(&gateways, "a --adopt rbd/vm").succeeds();
    adopt(&gateways, "b --adopt vm").fails().says(&["belongs to a"]);
    assert_same(&read(&gateways[0], "a"), &data);
    gateways.ceph.run("rbd bench vm --io-type write --io-total 4K --rbd-cache=false").output();
    assert_same(&read(&gateways[0], "a"), &data);

    // What happens to it while no gateway runs.
    let offline = |gateways: &Gateways, words: &str| {
        let reason = || show(&gateways[0], "a")["offline"].as_str().map(str::to_owned);
        wait_until(&format!("{words:?}"), || reason().is_some_and(|it| it.contains(words)));
    };
    gateways[0].stop();
    rbd(&gateways, "lock add vm mine");
    gateways[0].restart();
    offline(&gateways, "locked by");
    gateways[0].stop();
    let locks = gateways.ceph.run("rbd lock ls vm --format json").succeeds().json();
    let locker = locks[0]["locker"].as_str().unwrap();
    rbd(&gateways, &format!("lock rm vm mine {locker} --rbd-blocklist-on-break-lock=false"));
    rbd(&gateways, "rename vm old");
    gateways[0].restart();
    offline(&gateways, "renamed");
    rbd(&gateways, "create vm --size 1M");
    offline(&gateways, "another image");
    gateways[0].ask("volume delete a").succeeds();
    let keys = || gateways.ceph.run("rados -p rbd listomapkeys farblock").succeeds().text();
    wait_until("its entry to go", || !keys().contains("catalog.image"));
    assert_eq!(rbd(&gateways, "ls"), "busy\nfar\nflat\nold\nplain\nvm");
    assert_eq!(gateways.ceph.blocklist(), [""; 0]);
}

#[test]
fn a_gateway_drains_leaves_and_is_forgotten_without_any_blocklisting() {
    let mut gateways = Gateways::start(Ceph::start(), &[LEASE]);
    for name in ["a", "b"] {
        create(&gateways[0], &format!("{name} --size 1M"));
        write(&gateways[0], name, 0, &pattern(1, MIB));
    }
    gateways[0].ask("drain").fails().says(&["no other gateway"]);
    gateways.add(LEASE, &[]);
    gateways.add(LEASE, &[]);
    gateways[0].ask("drain").succeeds();
    assert_eq!(gateways.cluster(0)["gateways"][0]["groups"], serde_json::json!([]));
    assert!(!changes(&gateways[0], "drain") && changes(&gateways[0], "drain --undo"));

    gateways[0].ask("pool forget cluster 2").fails().says(&["is up"]);
    gateways[1].stop();
    gateways[2].ask("pool remove cluster").succeeds();
    wait_until("the others to be gone", || {
        gateways[0].ask("status").succeeds().text().contains("DOWN, groups 0")
    });
    gateways[0].ask("pool forget cluster 2").succeeds();
    assert_same(&read(&gateways[0], "a"), &pattern(1, MIB));
    wait_until("one gateway", || gateways.cluster(0)["gateways"].as_array().unwrap().len() == 1);
    assert_eq!((inventory(&gateways[2]), gateways.ceph.blocklist()), (Vec::new(), Vec::new()));

    let add = |options: &str| {
        gateways[2].ask(format!("pool add cluster --ceph-conf {} {options}", gateways.ceph.conf()))
    };
    add("--rbd none").fails().says(&["ceph osd pool ls"]);
    add("--rbd rbd --ceph-user nobody").fails().says(&["ceph_user"]);
    add("--rbd rbd --ceph-user client.farblock --lease 10s").succeeds();
    assert_same(&read(&gateways[2], "b"), &pattern(1, MIB));
}

#[test]
fn a_name_that_a_gateways_own_pool_has_too_is_reported_until_one_is_deleted() {
    let (gateways, scratch) = (Gateways::start(Ceph::start(), &[LEASE; 2]), Scratch::new());
    let (a, b) = (&gateways[0], &gateways[1]);
    a.ask(format!("pool add files --directory {}", scratch.folder("pool"))).succeeds();
    create(a, "db --size 1M --pool files");
    create(b, "db --size 2M");
    assert!(a.ask("status").succeeds().text().contains("both have db"));
    a.ask(format!("volume revoke db {HOST}")).fails().says(&["both have db"]);

    a.ask("volume delete db").succeeds();
    wait_until("the other to show", || a.ask("volume show db").output().status.success());
    assert_eq!(
        (show(a, "db")["size_bytes"].clone(), &pool(a)["warnings"]),
        ((2 * MIB).into(), &serde_json::json!([]))
    );
}

#[test]
#[ignore = "make test-ceph"]
fn a_gateway_that_stops_while_its_clients_come_or_go_exits_cleanly() {
    let mut gateways = Gateways::start(Ceph::start(), &[LEASE]);
    (0..8).for_each(|it| _ = create(&gateways[0], &format!("v{it} --size 1M")));
    for _ in 0..10 {
        gateways[0].stop();
        gateways[0].restart();
    }
}
