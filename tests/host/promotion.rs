//! The roles of a replicated pair. Here both targets open the same files, in place of DRBD.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use farblock::{Host, Options, PathState, blocking};
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::promotion::{Pair, subsystem};
use farblock_tests::raw::Sharer;
use farblock_tests::{HOST, KIB, MIB, NQN, Serve, Target};
use farblock_tests::{farblockd, sh, wait_until};

use crate::offline::with_slow_call;

const INACCESSIBLE: u16 = 0x302;

#[track_caller]
fn role(target: &Target) -> String {
    target.ask("role").succeeds().text().trim().to_owned()
}

#[test]
fn the_data_and_its_reservations_follow_the_role() {
    let pair = Pair::new();
    let nodes = [pair.node(1), pair.node(2)];
    let connect = |name| nodes.each_ref().map(|it| Sharer::connect(it.tcp(), name));
    let (mut owner, mut stranger) = (connect("owner"), connect("stranger"));
    nodes[0].ask("promote").fails().says(&["held1", "--init"]);
    pair.0.file("held1", vec![0; 68 * KIB]);
    nodes[0].ask("promote").fails().says(&["held1", "blank", "--init"]);
    nodes[0].ask("promote --init").succeeds();
    assert_eq!([owner[0].register(7), owner[0].acquire(7, 1)], [0, 0]);
    owner[0].queue.write(0, &pattern(0, 512)).result();

    for (round, (old, new)) in (1..).zip([(0, 1), (1, 0), (0, 1)]) {
        nodes[new].ask("promote").fails().says(&[&nodes[old].process.id().to_string()]);
        assert_eq!(
            [old, new].map(|it| (role(&nodes[it]), pair.opened_by(&nodes[it]))),
            [("active".into(), 4), ("standby".into(), 0)]
        );
        assert_eq!(owner[new].queue.write(0, &[1; 512]).code(), INACCESSIBLE);

        for _ in 0..2 {
            nodes[old].ask("demote").succeeds();
            assert_eq!(pair.opened_by(&nodes[old]), 0);
            File::open(pair.0.path("data1")).unwrap().try_lock().unwrap();
        }
        assert_eq!(owner[old].queue.read(0, 512).code(), INACCESSIBLE);
        // Neither asking again nor --init forgets anything.
        nodes[new].ask(format!("promote {NQN} --init")).succeeds();
        nodes[new].ask("promote").succeeds();
        assert_eq!(stranger[new].queue.write(0, &[1; 512]).code(), 0x83);
        assert_same(&owner[new].queue.read(0, 512).into_data(), &pattern(round - 1, 512));
        owner[new].queue.write(0, &pattern(round, 512)).result();
    }
}

#[test]
fn nothing_but_a_promotion_makes_a_node_active() {
    let pair = Pair::new();
    let mut node = pair.node(1);
    node.ask("promote --init").succeeds();
    for line in ["reload", "ana inaccessible", "ana optimized"] {
        let answer = node.ask(line).succeeds();
        assert_eq!(answer.stderr.contains("stays active"), line.ends_with("inaccessible"));
        assert_eq!((role(&node), pair.opened_by(&node)), ("active".into(), 4), "{line}");
    }
    node.kill();
    assert_eq!(role(&node), "absent");
    node.ask("demote").fails().says(&["no daemon"]);
    node.restart_as_changed();
    for line in ["status", "reload", "ana inaccessible", "ana optimized", "promote --dry-run"] {
        node.ask(line).succeeds();
        assert_eq!((role(&node), pair.opened_by(&node)), ("standby".into(), 0), "{line}");
    }
    node.ask("ana inaccessible").succeeds();
    node.ask("promote").fails().says(&["inaccessible at every listener", "ana optimized"]);
    node.ask("ana optimized").succeeds();
    node.ask(format!("adopt {NQN} 1")).fails().says(&["promotable"]);
    assert_eq!(node.ask("role nqn.other --json").succeeds().json()["role"], "absent");

    let file = node.config_file();
    let text = fs::read_to_string(&file).unwrap();
    fs::write(&file, text.replace("promotable = true", "")).unwrap();
    node.ask("reload").fails().says(&["`promotable`", "cannot change"]);
    // A file that is half edited does not stand in the way of a failover.
    fs::write(&file, "[[subsys").unwrap();
    node.ask("promote").succeeds();
    node.ask("demote --dry-run").succeeds();
    assert_eq!(node.status()["subsystems"][0]["role"], "active");
    node.ask("demote").succeeds();
    assert_eq!(role(&node), "standby");
}

#[test]
fn a_node_that_would_describe_the_disk_otherwise_is_not_promoted() {
    let pair = Pair::new();
    let first = pair.set_up();
    let (head, own) = (subsystem(2) + &pair.namespace(1), pair.namespace(2));
    for (right, wrong, words) in [
        ("block_size = 512", "block_size = 4096", "block_size = 512, and this target has 4096"),
        ("size = '1M'", "size = '2M'", "it holds 1048576 bytes"),
        ("2d42'", "2d43'", "2d42. Check the path, and give both targets the same `uuid`"),
        ("id = 2", "id = 3", "id = 2, and this target has 3"),
        ("id = 2", "id = 2\nnguid = 'none'", "nguid"),
        ("/data2", "/typo", "does not exist"),
    ] {
        let node = Serve::config(&(head.clone() + &own.replace(right, wrong))).start();
        for line in ["promote", "promote --init", "promote --dry-run"] {
            node.ask(line).fails().says(&[words]);
            assert_eq!((role(&node), pair.opened_by(&node)), ("standby".into(), 0), "{wrong}");
        }
        assert_eq!(Sharer::connect(node.tcp(), "host").queue.read(0, 512).code(), INACCESSIBLE);
    }
    Serve::config(&pair.config(2).replace(NQN, "other"))
        .start()
        .ask("promote")
        .fails()
        .says(&[NQN]);

    let held = pair.0.path("held2");
    let whole = fs::read(&held).unwrap();
    for (label, words) in
        [(&b""[..], "--init"), (b"{\"version\":2}", "newer"), (b"data", "damaged")]
    {
        fs::write(&held, [&whole[..64 * KIB], label].concat()).unwrap();
        first.ask("promote").fails().says(&[words]);
    }
    // Version 1 of the label, which every later release must read.
    let label = format!(
        r#"{{"block_size":512,"id":2,"nguid":"947dcdea-89c5-57ad-89e2-c249991bda67","nqn":"{NQN}","path":"/dev/drbd0","version":1}}"#
    );
    fs::write(&held, [&whole[..64 * KIB], label.as_bytes(), &[0; 99]].concat()).unwrap();
    first.ask("promote").succeeds();
}

#[test]
fn a_write_that_was_on_its_way_at_a_demotion_never_lands() {
    let pair = Pair::new();
    let [first, second] = [pair.node(1), pair.node(2)];
    first.ask("promote --init").succeeds();
    let mut host = Sharer::connect(first.tcp(), "host");
    let pdu = host.queue.begin_write(&pattern(1, 4 * KIB));
    host.queue.connection.send(&pdu[..2 * KIB]);

    first.ask("demote").succeeds();
    second.ask("promote").succeeds();
    let newer = pattern(2, 4 * KIB);
    Sharer::connect(second.tcp(), "host").queue.write(0, &newer).result();
    second.ask("demote").succeeds();
    first.ask("promote").succeeds();

    host.queue.connection.send(&pdu[2 * KIB..]);
    assert_eq!(host.queue.next_reply().expect("it has not been evicted").code(), INACCESSIBLE);
    assert_same(&host.queue.read(0, 4 * KIB).into_data(), &newer);
}

#[test]
fn a_new_namespace_takes_the_role_of_its_subsystem() {
    let pair = Pair::new();
    let nodes = [1, 2].map(|node| Serve::config(&(subsystem(node) + &pair.namespace(1))).start());
    nodes[0].ask("promote --init").succeeds();
    for (node, opened, reload) in [(&nodes[0], 4, "reload --init"), (&nodes[1], 0, "reload")] {
        let file = node.config_file();
        fs::write(&file, fs::read_to_string(&file).unwrap() + &pair.namespace(2)).unwrap();
        farblockd("check --config").arg(&file).succeeds();
        node.ask(reload).succeeds();
        assert_eq!(pair.opened_by(node), opened);
    }
    nodes[0].ask("demote").succeeds();
    nodes[1].ask("promote").succeeds();
    assert_eq!(pair.opened_by(&nodes[1]), 4);

    // The role does not outlast its subsystem.
    let file = nodes[1].config_file();
    let text = fs::read_to_string(&file).unwrap();
    nodes[1].ask(format!("subsystem remove {NQN}")).succeeds();
    fs::write(&file, text).unwrap();
    nodes[1].ask("reload").succeeds();
    assert_eq!((role(&nodes[1]), pair.opened_by(&nodes[1])), ("standby".into(), 0));
}

#[test]
fn a_namespace_that_is_added_must_bring_its_data_and_its_reservations() {
    let pair = Pair::new();
    let [first, second] = [1, 2].map(|node| Serve::config(&subsystem(node)).start());
    let [data, held, typo] = ["data1", "held1", "typo"].map(|name| pair.0.path(name));
    let add_any = |node: &Target, data: &str, reservations: &str| {
        node.ask(format!(
            "namespace add {NQN} {data} --size 1M --block-size 512 --reservations {reservations} \
             --uuid 5e1f0c52-7b0d-4c55-9d53-0a6f3c1b2d41"
        ))
    };
    let add = |node, data, reservations| add_any(node, data, reservations).args(["--id", "1"]);
    add(&first, &data, &held).arg("--init").fails().says(&["on standby", "active target first"]);
    first.ask("promote").succeeds();
    add(&first, &data, &held).fails().says(&["held1", "--init"]);
    add_any(&first, &data, &held).arg("--init").succeeds().says(&["held1", "no reservations"]);
    let mut owner = Sharer::connect(first.tcp(), "owner");
    assert_eq!([owner.register(7), owner.acquire(7, 1)], [0, 0]);

    // One has served it before, and the other has never heard of it.
    second.ask("promote").succeeds();
    for (old, new) in [(&first, &first), (&first, &second)] {
        old.ask(format!("namespace remove {NQN} 1 --force")).succeeds();
        add_any(old, &data, &held).fails().says(&["the same --id"]);
        add(new, &data, &typo).fails().says(&["typo", "does not exist"]);
        add(new, &typo, &held).arg("--init").fails().says(&["typo", "does not exist"]);
        assert!(!fs::exists(&typo).unwrap());
        add(new, &data, &held).succeeds();
        assert_eq!(Sharer::connect(new.tcp(), "stranger").queue.write(0, &[1; 512]).code(), 0x83);
    }

    second.ask("demote").succeeds();
    fs::remove_file(&held).unwrap();
    second.ask("promote --init").succeeds().says(&["held1", "starts with no reservations"]);
}

#[test]
fn a_node_that_has_the_drives_swapped_is_not_promoted() {
    let pair = Pair::new();
    let first = pair.set_up();
    let swapped = pair.config(2).replace("data1", "data0").replace("data2", "data1");
    let swapped = Serve::config(&swapped.replace("data0", "data2")).start();
    for line in ["promote", "promote --init"] {
        swapped.ask(line).fails().says(&["data1", "data2", "another namespace's drive"]);
        assert_eq!(pair.opened_by(&swapped), 0);
    }

    // One that knows its drive may have another name for it.
    symlink("data1", pair.0.path("alias")).unwrap();
    let file = first.config_file();
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("/data1", "/alias")).unwrap();
    first.ask("reload").succeeds();
    first.ask("promote").succeeds();
}

#[test]
fn a_host_goes_by_the_active_node_and_not_by_a_standbys_configuration() {
    let pair = Pair::new();
    let active = pair.node(1);
    active.ask("promote --init").succeeds();
    let open = |right: &str, wrong: &str| {
        let standby = Serve::config(&pair.config(2).replace(right, wrong)).start();
        let paths = [&standby, &active].map(|it| format!("{}/{NQN}/1", it.tcp()).parse().unwrap());
        let options = Options::new().host(Host::from_nqn(HOST.parse().unwrap()));
        (blocking::Namespace::connect_with(&paths, &options).unwrap(), standby)
    };
    let states =
        |disk: &blocking::Namespace| Vec::from_iter(disk.paths().iter().map(|it| it.state));
    let (disk, _standby) = open("2d41", "2d43");
    assert_eq!(states(&disk)[1], PathState::Live);
    disk.write_at(0, &[1; 512]).unwrap();

    let (disk, _standby) = open("size = '1M'", "size = '512K'\nread_only = true");
    active.ask("demote").succeeds();
    wait_until("the host to notice", || states(&disk) == [PathState::Inaccessible; 2]);
    let info = disk.info().unwrap();
    assert_eq!((info.size_bytes, info.read_only), (MIB as u64, false));
}

#[test]
fn a_node_that_lacks_promotable_does_not_serve_a_pairs_drive() {
    let pair = Pair::new();
    let _first = pair.set_up();
    let second = Serve::config(&pair.config(2).replace("promotable = true", "")).start();
    second.offline(0).says(&["replicated pair", "promotable = true", "zero the label"]);
    assert_eq!(pair.opened_by(&second), 0);

    let held = pair.0.path("held1");
    fs::write(&held, [&fs::read(&held).unwrap()[..64 * KIB], &[0; 4 * KIB]].concat()).unwrap();
    second.ask("reload").succeeds();
    Sharer::connect(second.tcp(), "host").queue.write(0, &[1; 512]).result();
}

#[test]
fn a_state_folder_that_cannot_be_written_does_not_stop_a_failover() {
    let pair = Pair::new();
    let _first = pair.set_up();
    let serve = Serve::config(&pair.config(2));
    let second = serve.start();
    // Unlike a mode, a link that leads nowhere stops root too.
    for folder in ["drives", "reservations"] {
        symlink("nowhere/at/all", format!("{}/{folder}", serve.state_dir())).unwrap();
    }
    second.ask("promote").succeeds().says(&["not on record", "cannot save"]);
    Sharer::connect(second.tcp(), "host").queue.write(0, &[1; 512]).result();
    second.ask("demote").succeeds();
}

#[test]
fn a_drive_that_was_replaced_on_one_node_is_refused_with_a_remedy_that_works() {
    let pair = Pair::new();
    let node = pair.set_up();
    pair.0.file("copy", vec![0; MIB]);
    let file = node.config_file();
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("/data1", "/copy")).unwrap();
    node.ask("reload").succeeds();

    let refusal = node.ask("promote").fails().says(&["different drive"]).stderr;
    fs::remove_file(refusal.split_once("on purpose, delete ").unwrap().1.trim()).unwrap();
    node.ask("promote").succeeds();
}

#[test]
fn a_promotion_takes_up_a_file_that_went_offline_on_this_node() {
    for (accident, is_demoted) in [
        ("truncate -s 0 data1; truncate -s 1M data1", true),
        ("cp data1 new; mv new data1", true),
        ("cp data1 new; mv new data1", false),
        ("mv data1 old; cp old data1", true),
    ] {
        let pair = Pair::new();
        let mut node = pair.node(1);
        node.ask("promote --init").succeeds();
        let mut host = Sharer::connect(node.tcp(), "host");
        sh(format!("cd {}; {accident}", pair.0.path("")));
        node.process.logs(&["namespace 1", "offline"]);
        if is_demoted {
            node.ask("demote").succeeds();
        }
        if accident.starts_with("cp") {
            node.ask("reload").succeeds().says(&["still offline", "last copy"]);
        }
        if accident.starts_with("mv") {
            fs::rename(pair.0.path("old"), pair.0.path("data1")).unwrap();
            node.ask("promote").succeeds();
        } else {
            node.ask("promote").fails().says(&["data1", "promote --init"]);
            node.ask("promote --init --dry-run").succeeds();
            node.offline(0);
            node.ask("promote --init").succeeds();
        }
        host.queue.write(0, &[1; 512]).result();
        node.ask("demote").succeeds();
        assert_eq!(pair.opened_by(&node), 0, "{accident}");
        node.ask("promote").succeeds();
        assert_eq!(host.queue.read(0, 512).into_data(), [1; 512]);
    }
}

#[test]
fn a_demotion_stops_waiting_for_a_late_save_which_keeps_the_other_node_out() {
    let pair = Pair::new();
    let other = pair.set_up();
    let mut node =
        with_slow_call(Serve::config(&pair.config(2)), "fsync", &pair.0.path("held1")).start();
    node.ask("promote").succeeds();
    let mut demotion = node.ask("demote").spawn();
    node.process.logs(&["cannot record how", "no answer in 5s"]);
    let is_locked = File::open(pair.0.path("held1")).unwrap().try_lock().is_err();
    assert!(is_locked && demotion.is_running());
    demotion.wait().exited(0);
    other.ask("promote").succeeds();
}
