//! One view of a cluster: hosts that follow referrals and change events.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::referrals::{
    NO_POLLING, files, node, paths, refer, set, subsystems, wait_for_files, wait_for_paths,
};
use farblock_tests::{MIB, Mount, Scratch, Serve, Target};
use farblock_tests::{farblock, farblock_as, lab, wait_until};

/// Only after a restart does a configuration file name the port that was chosen.
fn with_fixed_port(mut node: Target) -> Target {
    node.stop();
    node.restart();
    node
}

pub fn has_fuse() -> bool {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    device.inspect_err(|error| lab::cannot_run(&format!("/dev/fuse: {error}"))).is_ok()
}

fn wait_for_log(mount: &mut Mount, words: &str, times: usize) {
    mount.process.wait_for_log(|log| (log.matches(words).count() >= times).then_some(()));
}

fn open(mount: &Mount, nqn: &str) -> File {
    File::options().read(true).write(true).open(mount.file(nqn, 1)).unwrap()
}

#[test]
fn any_address_leads_to_every_subsystem() {
    let scratch = Scratch::new();
    let [a, b, c, mut dead] = ["a", "b", "c", "d"].map(|name| node(&scratch, name).start());
    let empty = Serve::config("").start();
    dead.kill();
    for (from, to) in [(&a, &b), (&b, &c), (&c, &a), (&b, &a), (&b, &dead), (&empty, &c)] {
        refer(from, to.tcp());
    }
    for first in [&a, &b, &c, &empty] {
        let found = farblock(format!("discover {} --json", first.tcp())).succeeds();
        let found = found.says(&["warning", dead.tcp(), "refused"]);
        assert_eq!(subsystems(&found), set(&["a", "b", "c"]));
        assert_eq!(found.json()["unanswered"][0]["address"], dead.tcp());
    }
    let alone = farblock(format!("discover {} --json --no-referrals", b.tcp())).succeeds();
    assert_eq!((subsystems(&alone), &*alone.stderr), (set(&["b"]), ""));
    farblock(format!("discover {}", dead.tcp())).fails().says(&["refused"]);

    // A target's own subsystem is the one that is meant, and another's is looked up.
    let read = |name: String| farblock(format!("read {name}"));
    assert_same(&read(a.tcp().into()).succeeds().stdout, &pattern(b'a'.into(), MIB));
    assert_same(&read(format!("{}/c", a.tcp())).succeeds().stdout, &pattern(b'c'.into(), MIB));
    read(format!("{}/c --no-referrals", a.tcp())).fails().says(&["has no subsystem c"]);
    read(format!("{}/d", a.tcp())).fails().says(&["has no subsystem d", dead.tcp()]);
}

#[test]
fn a_bare_address_neither_writes_to_another_targets_disk_nor_claims_it() {
    let scratch = Scratch::new();
    let [a, b] = ["a", "b"].map(|name| node(&scratch, name).start());
    let empty = Serve::config("").start();
    refer(&empty, b.tcp());
    refer(&a, b.tcp());
    let write = farblock(format!("write {}", empty.tcp())).input(b"astray");
    write.fails().says(&["offers no namespace"]);
    assert_same(&fs::read(scratch.path("b")).unwrap(), &pattern(b'b'.into(), MIB));

    if has_fuse() {
        let mount = Mount::start(&format!("{} --claim", a.tcp()));
        assert_eq!(files(&mount), set(&["a-n1"]));
        let read = |node: &Target| farblock_as("nqn.stranger", format!("read {}", node.tcp()));
        read(&a).fails().says(&["reserv"]);
        read(&b).succeeds();
        mount.stop();
    }
}

#[test]
fn two_disks_with_one_copied_configuration_are_not_taken_for_two_paths() {
    if !has_fuse() {
        return;
    }
    let scratch = Scratch::new();
    let [mut a, b] = ["a", "b"].map(|name| {
        let copy = Serve::config(&format!(
            "[[subsystem]]\nnqn = 'db'\nserial = '{name}'\nallow_any_host = true\n\
             [[subsystem.namespace]]\nid = 1\n\
             path = '{}'\nuuid = '7c9f0a52-5d1e-4c3b-9a60-2f8e1d4b6c70'",
            scratch.file(name, vec![0; MIB])
        ));
        with_fixed_port(copy.start())
    });
    let mut mount = Mount::start(&format!("{} --deadline 1", a.tcp()));
    refer(&a, b.tcp());
    wait_for_paths(&mount, "db", &[(a.tcp(), "live"), (b.tcp(), "refused")]);
    wait_for_log(&mut mount, "another serial number", 1);
    let info = |line: String| paths(&farblock(format!("info --json {line}")).succeeds().json());
    assert_eq!(info(format!("{} --all-paths", a.tcp()))[1], format!("{} refused", b.tcp()));
    a.ask("ana inaccessible").succeeds();
    let write = farblock(format!("write {} --all-paths --deadline 1", a.tcp())).input(&[1; 512]);
    write.fails().says(&[&format!("{} is refused", b.tcp())]);
    a.ask("ana optimized").succeeds();
    assert_eq!(info(format!("{}/db {}/db", a.tcp(), b.tcp()))[1], format!("{} refused", b.tcp()));

    let file = open(&mount, "db");
    a.stop();
    assert!(file.write_all_at(&[1; 512], 0).is_err());
    assert_same(&fs::read(scratch.path("b")).unwrap(), &vec![0; MIB]);
    a.restart_as_changed();
    wait_for_paths(&mount, "db", &[(a.tcp(), "live"), (b.tcp(), "refused")]);
    file.write_all_at(&[1; 512], 0).unwrap();
}

#[test]
fn a_mount_follows_exports_and_outlasts_dead_nodes() {
    if !has_fuse() {
        return;
    }
    let scratch = Scratch::new();
    let [mut a, mut b, mut c, d] =
        ["a", "b", "c", "d"].map(|name| with_fixed_port(node(&scratch, name).start()));
    refer(&a, b.tcp());
    refer(&b, a.tcp());
    refer(&b, c.tcp());
    c.stop();
    let mut mount = Mount::start(&format!("{} {NO_POLLING}", a.tcp()));
    assert_eq!(files(&mount), set(&["a-n1", "b-n1"]));
    c.restart();
    wait_for_files(&mount, &["a-n1", "b-n1", "c-n1"]);

    // With the first node and the only one that refers to c gone, c's news still comes.
    a.stop();
    b.kill();
    for node in [&a, &b] {
        wait_for_log(&mut mount, &format!("no word from {}", node.tcp()), 1);
    }
    refer(&c, d.tcp());
    wait_for_files(&mount, &["a-n1", "b-n1", "c-n1", "d-n1"]);
    wait_for_paths(&mount, "b", &[(b.tcp(), "connecting")]);
    a.restart_as_changed();
    b.restart_as_changed();
    for name in ["a", "b", "c", "d"] {
        assert_same(
            &fs::read(mount.file(name, 1)).unwrap(),
            &fs::read(scratch.path(name)).unwrap(),
        );
    }

    // An open file outlasts its name, and gets it back.
    let file = open(&mount, "d");
    c.ask(format!("referral remove {}", d.tcp())).succeeds();
    wait_for_files(&mount, &["a-n1", "b-n1", "c-n1"]);
    file.write_all_at(b"still open", 0).unwrap();
    assert_eq!(fs::read(scratch.path("d")).unwrap()[..10], *b"still open");
    refer(&a, d.tcp());
    wait_for_files(&mount, &["a-n1", "b-n1", "c-n1", "d-n1"]);
    assert_eq!(open(&mount, "d").metadata().unwrap().ino(), file.metadata().unwrap().ino());
    a.ask(format!("referral remove {}", d.tcp())).succeeds();
    drop(file);
    wait_for_files(&mount, &["a-n1", "b-n1", "c-n1"]);
    wait_until("the connection to end", || d.controllers().is_empty());

    // Other data may take a name, but never a file that is open.
    let export = || {
        b.ask("subsystem add e --allow-any-host").succeeds();
        b.ask("namespace add e --memory 1M --id 1").succeeds();
        wait_for_files(&mount, &["a-n1", "b-n1", "c-n1", "e-n1"]);
    };
    export();
    let old = open(&mount, "e");
    old.write_all_at(b"old", 0).unwrap();
    b.ask("subsystem remove e --force").succeeds();
    wait_for_files(&mount, &["a-n1", "b-n1", "c-n1"]);
    export();
    wait_for_paths(&mount, "e", &[(b.tcp(), "refused"), (b.tcp(), "live")]);
    assert!(old.write_all_at(b"old", 0).is_err());
    assert_same(&fs::read(mount.file("e", 1)).unwrap(), &vec![0; MIB]);
    drop(old);
    wait_for_paths(&mount, "e", &[(b.tcp(), "live")]);
    mount.stop();
}

#[test]
fn a_pair_is_one_file_whose_paths_come_and_go() {
    if !has_fuse() {
        return;
    }
    let scratch = Scratch::new();
    let (disk, held) = (scratch.file("disk", vec![0; MIB]), scratch.path("held"));
    let [active, mut standby] = ["1, 99", "100, 199"].map(|ids| {
        let half = Serve::config(&format!(
            "[[subsystem]]\nnqn = 'pair'\nserial = 'pair'\nallow_any_host = true\n\
             promotable = true\ncontroller_ids = [{ids}]\n[[subsystem.namespace]]\nid = 1\n\
             path = '{disk}'\nreservations = '{held}'\nsize = '1M'\nblock_size = 512\n\
             uuid = '7c9f0a52-5d1e-4c3b-9a60-2f8e1d4b6c70'"
        ));
        half.start()
    });
    active.ask("promote --init").succeeds();
    let (first, second) = (standby.tcp().to_owned(), active.tcp().to_owned());
    let mut mount = Mount::start(&format!("{first} {NO_POLLING}"));
    let named = Mount::start(&format!("{first}/pair --all-paths {NO_POLLING}"));
    wait_for_paths(&mount, "pair", &[(&first, "inaccessible")]);
    let file = open(&mount, "pair");
    refer(&standby, &second);
    refer(&active, &first);
    let both = [(&*first, "inaccessible"), (&*second, "live")];
    wait_for_paths(&mount, "pair", &both);
    wait_for_paths(&named, "pair", &both);
    assert_eq!(mount.listing()["state"], "live");
    file.write_all_at(b"one", 0).unwrap();
    assert_eq!(files(&mount), set(&["pair-n1"]));

    let info = |line: String| paths(&farblock(format!("info --json {line}")).succeeds().json());
    let [standing_by, live] = both.map(|(path, state)| format!("{path} {state}"));
    assert_eq!(info(format!("{second}/pair")), [&*live]);
    assert_eq!(info(format!("{second}/pair --all-paths")), [&*live, &standing_by]);
    assert_eq!(info(format!("{first} --all-paths")), [&*standing_by, &live]);

    // A path that is withdrawn serves an open file until that is closed.
    standby.ask(format!("referral remove {second}")).succeeds();
    wait_for_paths(&named, "pair", &both[..1]);
    named.stop();
    file.write_all_at(b"two", 3).unwrap();
    drop(file);
    wait_for_paths(&mount, "pair", &both[..1]);
    wait_until("the connection to end", || active.controllers().is_empty());
    refer(&standby, &second);
    wait_for_paths(&mount, "pair", &both);

    let file = open(&mount, "pair");
    active.ask("demote").succeeds();
    standby.ask("promote").succeeds();
    file.write_all_at(b"three", 6).unwrap();
    standby.kill();
    wait_for_log(&mut mount, &format!("no word from {first}"), 1);
    active.ask("promote").succeeds();
    wait_for_paths(&mount, "pair", &[(&first, "connecting"), (&second, "live")]);
    assert_eq!(mount.listing()["state"], "degraded");
    assert_eq!(fs::read(mount.file("pair", 1)).unwrap()[..11], *b"onetwothree");
    drop(file);
    mount.stop();
}

#[test]
fn a_referral_on_a_transport_that_the_host_lacks_is_skipped() {
    let devices = farblock_fabric::survey::devices().unwrap_or_default();
    let scratch = Scratch::new();
    let target = node(&scratch, "a").start();
    let rdma = target.tcp().replace("tcp:", "rdma:");
    refer(&target, &rdma);
    let found = farblock(format!("discover {} --json", target.tcp())).succeeds();
    assert_eq!(subsystems(&found), set(&["a"]));
    // With a device it is tried, and nothing listens there.
    let report = found.json();
    let (skipped, tried) = (&report["skipped"][0], &report["unanswered"][0]["address"]);
    assert_eq!(if devices.values().any(Result::is_ok) { tried } else { skipped }, &*rdma);
}
