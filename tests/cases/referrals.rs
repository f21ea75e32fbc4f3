//! One view of a cluster: hosts that follow referrals and change events.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};

use farblock::Address;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::{HOST, MIB, Mount, NQN, Output, Scratch, Serve, Target, Transport};
use farblock_tests::{farblock, farblock_as, kernel, lab, run, sh, wait_until};
use serde_json::Value;

/// A target whose subsystem `name` keeps its data and identifiers through a restart.
fn node(scratch: &Scratch, name: &str) -> Serve {
    let path = scratch.file(name, pattern(name.as_bytes()[0].into(), MIB));
    Serve::config(&format!(
        "[[subsystem]]\nnqn = '{name}'\nallow_any_host = true\n\
         [[subsystem.namespace]]\nid = 1\npath = '{path}'"
    ))
}

/// Only after a restart does a configuration file name the port that was chosen.
fn with_fixed_port(mut node: Target) -> Target {
    node.stop();
    node.restart();
    node
}

fn refer(from: &Target, to: &str) {
    from.ask(format!("referral add {to}")).succeeds();
}

/// The subsystems in what `discover --json` has printed.
fn subsystems(found: &Output) -> BTreeSet<String> {
    let entries = found.json()["entries"].as_array().unwrap().clone();
    let storage = entries.iter().filter(|entry| entry["kind"] == "storage");
    storage.map(|entry| entry["nqn"].as_str().unwrap().to_owned()).collect()
}

fn set(names: &[&str]) -> BTreeSet<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}

/// Each path in a report, as `ADDRESS STATE`.
fn paths(report: &Value) -> Vec<String> {
    let text = |path: &Value| ["address", "state"].map(|key| path[key].as_str().unwrap()).join(" ");
    report["paths"].as_array().into_iter().flatten().map(text).collect()
}

fn has_fuse() -> bool {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    device.inspect_err(|error| lab::cannot_run(&format!("/dev/fuse: {error}"))).is_ok()
}

fn files(mount: &Mount) -> BTreeSet<String> {
    let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
    fs::read_dir(mount.folder()).unwrap().flatten().map(name).collect()
}

#[track_caller]
fn wait_for_files(mount: &Mount, names: &[&str]) {
    wait_until(&format!("the files to be {names:?}"), || files(mount) == set(names));
}

#[track_caller]
fn wait_for_paths(mount: &Mount, nqn: &str, expected: &[(&str, &str)]) {
    let expected = Vec::from_iter(expected.iter().map(|(path, state)| format!("{path} {state}")));
    wait_until(&format!("the paths of {nqn} to be {expected:?}"), || {
        let subsystems = &mount.listing()["subsystems"];
        let subsystems = subsystems.as_array().unwrap().iter().filter(|it| it["nqn"] == nqn);
        Vec::from_iter(subsystems.flat_map(paths)) == expected
    });
}

fn wait_for_log(mount: &mut Mount, words: &str, times: usize) {
    mount.process.wait_for_log(|log| (log.matches(words).count() >= times).then_some(()));
}

fn open(mount: &Mount, nqn: &str) -> File {
    File::options().read(true).write(true).open(mount.file(nqn, 1)).unwrap()
}

/// So long that only an event can bring news in time.
const NO_POLLING: &str = "--keep-alive 600 --deadline 120 --queues 1";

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

fn at(transport: Transport, port: u16) -> String {
    format!("{transport}://{}:{port}", lab::IP)
}

/// What the kernel's host is connected to over fabrics, once for each controller.
fn kernel_controllers() -> Vec<String> {
    let folders = fs::read_dir("/sys/class/nvme-fabrics/ctl").unwrap().flatten();
    let nqn = |folder: fs::DirEntry| fs::read_to_string(folder.path().join("subsysnqn")).ok();
    let mut nqns = Vec::from_iter(folders.filter_map(nqn).map(|nqn| nqn.trim().to_owned()));
    nqns.sort();
    nqns
}

fn linux_follows_farblockd(transport: Transport, first: &Target) {
    const ID: &str = "3b1c6e0a-41f7-4d52-8c19-6a5d2e7f9b04";
    let nvme =
        |verb| run(format!("nvme {verb} -t {transport} -a {} -s 4430 -q {HOST} -I {ID}", lab::IP));
    nvme("connect-all").succeeds().says(&["failed to write"]);
    assert_eq!(kernel_controllers(), ["a", "b", "c"]);
    run("nvme disconnect-all").succeeds();

    nvme("discover --persistent").succeeds();
    let mut monitor = run("bash -c").arg("exec udevadm monitor --kernel --property >&2").spawn();
    monitor.wait_for_log(|log| log.contains("KERNEL - ").then_some(()));
    refer(first, &at(transport, 4438));
    monitor.wait_for_log(|log| log.contains("NVME_AEN=0x70f002").then_some(()));
    assert!(nvme("discover").succeeds().text().contains("4438"));
    first.ask(format!("referral remove {}", at(transport, 4438))).succeeds();
    run("nvme disconnect-all").succeeds();
}

/// Has port `port` of the kernel's target refer to `address`, and gives the referral's folder.
fn kernel_referral(port: usize, address: &str) -> String {
    let address: Address = address.parse().unwrap();
    let folder = format!("/sys/kernel/config/nvmet/ports/{port}/referrals/{}", address.port());
    fs::create_dir(&folder).unwrap();
    for (name, value) in [
        ("addr_trtype", &*address.transport().to_string()),
        ("addr_adrfam", "ipv4"),
        ("addr_traddr", address.host()),
        ("addr_trsvcid", &address.port().to_string()),
        ("enable", "1"),
    ] {
        fs::write(format!("{folder}/{name}"), value).unwrap();
    }
    folder
}

fn farblock_follows_linux(port: usize, transport: Transport, nodes: &[Target]) {
    let (address, own) = (lab::address(transport), "nqn.2026-12.org.example_test-n1");
    let mount = Mount::start(&format!("{address} {NO_POLLING}"));
    assert_eq!(files(&mount), set(&[own]));
    let referral = kernel_referral(port, nodes[1].address(transport));
    wait_for_files(&mount, &[own, "a-n1", "b-n1", "c-n1"]);
    wait_for_paths(&mount, "c", &[(nodes[2].address(transport), "live")]);
    assert_same(&fs::read(mount.file("c", 1)).unwrap(), &pattern(b'c'.into(), MIB));

    let found = farblock(format!("discover {address} --json --keep-alive 60")).succeeds();
    assert_eq!(subsystems(&found), set(&[NQN, "a", "b", "c"]));
    assert_eq!(found.json()["unanswered"].as_array().unwrap().len(), 2, "{found}");

    fs::remove_dir(referral).unwrap();
    wait_for_files(&mount, &[own]);
    // To this host the guest's own address is as good as another machine's.
    let referrals = ["0.0.0.0:4431", "127.0.0.1:4439"]
        .map(|place| kernel_referral(port, &format!("{transport}://{place}")));
    wait_for_files(&mount, &[own, "a-n1", "b-n1", "c-n1"]);
    let alone = farblock(format!("discover {address} --no-referrals")).succeeds().text();
    assert!(alone.contains(&at(transport, 4431)) && !alone.contains(":4439"), "{alone}");
    referrals.iter().for_each(|referral| fs::remove_dir(referral).unwrap());
    wait_for_files(&mount, &[own]);
    let link = format!("/sys/kernel/config/nvmet/ports/{port}/subsystems/more");
    symlink("/sys/kernel/config/nvmet/subsystems/more", &link).unwrap();
    wait_for_files(&mount, &[own, "more-n1"]);
    fs::remove_file(link).unwrap();
    wait_for_files(&mount, &[own]);
    mount.stop();
}

#[test]
fn linux_and_farblock_follow_each_others_referrals_and_events() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let nodes = [("a", 4430), ("b", 4431), ("c", 4432)].map(|(name, port)| {
            let [rdma, tcp] = lab::TRANSPORTS.map(|transport| at(transport, port));
            node(&scratch, name).listen(&[&rdma, &tcp]).start()
        });
        // A ring, a short loop, and a dead node that comes before a live one.
        for (from, port) in [(0, 4431), (1, 4429), (1, 4430), (1, 4432), (2, 4430)] {
            lab::TRANSPORTS.iter().for_each(|&transport| refer(&nodes[from], &at(transport, port)));
        }
        lab::TRANSPORTS.iter().for_each(|&transport| linux_follows_farblockd(transport, &nodes[0]));

        let _target = kernel::Target::start(lab::DRIVE);
        sh(format!(
            "cd /sys/kernel/config/nvmet/subsystems; mkdir more more/namespaces/1
             echo 1 > more/attr_allow_any_host; cd more/namespaces/1
             echo -n {} > device_path; echo 1 > buffered_io; echo 1 > enable",
            scratch.file("more", vec![0; MIB])
        ));
        for (port, transport) in lab::TRANSPORTS.into_iter().enumerate() {
            farblock_follows_linux(port, transport, &nodes);
        }
    });
}
