//! Volumes in a folder without reflinks. The guest's cases have snapshots, on each kind of pool.

use std::fs;

use farblock_nvme::Status;
use farblock_nvme::fabrics::ANY_CONTROLLER;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::volumes::*;
use farblock_tests::{HOST, KIB, MIB, NQN, OTHER_HOST, Run, Scratch, Serve, Target};
use farblock_tests::{binaries, farblock, farblock_as, farblockd, lab, sh, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;

struct Node {
    target: Target,
    serve: Serve,
    folder: String,
    _memory: TempDir,
}

/// A pool in memory, since the usual temporary folder may have reflinks.
fn start(more: &str) -> Node {
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let folder = format!("{}/pool", memory.path().display());
    fs::create_dir(&folder).unwrap();
    let serve = Serve::config(&format!("{more}\n{}", folder_pool(&folder)));
    Node { target: serve.start(), serve, folder, _memory: memory }
}

fn files(folder: &str) -> String {
    sh(format!("find {folder} -type f | sort")).text()
}

fn connect_status(target: &Target, volume: &Value, host: &str) -> Status {
    raw_host(target, volume, host).try_connect(ANY_CONTROLLER, 0, 32).1.status()
}

/// A stream as `rbd export-diff` writes it, of a volume of 1 MiB that has `data` at its start.
fn cephs_stream(data: &[u8]) -> Vec<u8> {
    let [size, offset, length] = [MIB, 0, data.len()].map(|it| (it as u64).to_le_bytes());
    [b"rbd diff v1\ns", &size[..], b"w", &offset, &length, data, b"e"].concat()
}

#[test]
fn a_volume_is_served_by_its_name_and_outlives_the_state_folder() {
    let Node { mut target, serve, _memory, .. } = start("");
    let volume = create(&target, "db --size 4M --label team=web --max-iops 5000");
    assert!(volume["nqn"].as_str().unwrap().ends_with(":db"));
    let data = pattern(1, MIB);
    farblock(format!("write {}/db --offset 1M", target.tcp())).input(&data).succeeds();
    // In memory, the page by which the daemon would notice a truncation counts too.
    let used = || show(&target, "db")["used_bytes"].as_u64().unwrap() as usize;
    wait_until("the space to show", || (MIB..=MIB + 64 * KIB).contains(&used()));
    assert_eq!(connect_status(&target, &volume, OTHER_HOST), Status::CONNECT_INVALID_HOST);
    target.process.logs(&["not allowed"]);
    assert!(!target.process.log().contains("no subsystem"), "a short name is no incident");
    assert_same(&fs::read(volume["path"].as_str().unwrap()).unwrap()[MIB..2 * MIB], &data);

    wait_until_idle(&target, "db");
    let before = show(&target, "db");
    target.kill();
    fs::remove_dir_all(serve.state_dir()).unwrap();
    target.restart();
    assert_eq!(show(&target, "db"), before);
    assert_same(&read(&target, "db"), &[vec![0; MIB], data, vec![0; 2 * MIB]].concat());
    assert_eq!(target.status()["subsystems"][0]["namespaces"][0]["max_iops"], 5000);

    wait_until_idle(&target, "db");
    target.ask("volume delete db").succeeds();
    let again = create(&target, "db --size 4M");
    assert!(again["nqn"] != volume["nqn"] && again["uuid"] != volume["uuid"]);
    assert_same(&read(&target, "db"), &vec![0; 4 * MIB]);
}

#[test]
fn each_call_can_be_repeated_and_a_dry_run_changes_nothing() {
    let Node { target, folder, _memory, .. } = start("");
    for line in [
        format!("volume create db --size 1M --allow-host {HOST}"),
        "volume grow db 2M".to_owned(),
        "volume limit db --max-iops 100 --max-bandwidth 1M".to_owned(),
        "volume limit db --max-iops none".to_owned(),
        "volume label db a=b c=$(d)".to_owned(),
        "volume label db --remove a".to_owned(),
        format!("volume allow db {OTHER_HOST}"),
        format!("volume allow db {HOST} --read-only"),
        format!("volume revoke db {HOST}"),
        "volume delete db".to_owned(),
    ] {
        let look = || {
            let mut volume = target.ask("volume list --json").succeeds().json()[0].clone();
            // This follows by itself, a moment later.
            volume.as_object_mut().map(|it| it.remove("used_bytes"));
            (files(&folder), volume)
        };
        let before = look();
        assert!(changes(&target, &format!("{line} --dry-run")) && look() == before, "{line}");
        assert!(changes(&target, &line) && look() != before, "{line}");
        assert!(!changes(&target, &line), "{line}");
        if line.contains("revoke") {
            let it = show(&target, "db");
            let wanted =
                json!([2 * MIB, null, MIB, {"c": "$(d)"}, {OTHER_HOST: {"read_only": false}}]);
            assert_eq!(
                json!(
                    ["size_bytes", "max_iops", "max_bandwidth", "labels", "hosts"]
                        .map(|key| &it[key])
                ),
                wanted
            );
        }
    }
}

#[test]
fn each_refusal_has_its_code_and_changes_nothing() {
    let Node { target, folder, _memory, .. } = start("");
    let volume = create(&target, "db --size 1M");
    let (_controller, _queue) = connect(&target, &volume, HOST);
    let before = (files(&folder), inventory(&target));
    let two_writers =
        format!(r#"{{"size": "1M", "hosts": {{"{HOST}": {{}}, "{OTHER_HOST}": {{}}}}}}"#);
    for (call, body, code) in [
        ("PUT volumes/db", r#"{"size": "2M"}"#, "already_exists"),
        ("PUT volumes/db", r#"{"size": "1M"}"#, "already_exists"),
        ("PUT volumes/new", "{}", "invalid_request"),
        ("PUT volumes/new", r#"{"size": 100}"#, "invalid_request"),
        ("PUT volumes/new", r#"{"size": "9000P"}"#, "invalid_request"),
        ("PUT volumes/new", r#"{"size": "1M", "hosts": {"*": {}}}"#, "invalid_request"),
        ("PUT volumes/new", r#"{"size": "1M", "labels": {"a": "b\nc"}}"#, "invalid_request"),
        ("PUT volumes/new", &two_writers, "invalid_request"),
        ("PUT volumes/..%2Fa", r#"{"size": "1M"}"#, "invalid_request"),
        ("PUT volumes/new", r#"{"size": "1M", "pool": "slow"}"#, "not_found"),
        ("PUT volumes/new", r#"{"from": "db@monday"}"#, "not_found"),
        ("PATCH volumes/db", r#"{"size": "512K"}"#, "would_shrink"),
        ("PATCH volumes/other", "{}", "not_found"),
        ("DELETE volumes/db", "", "namespace_in_use"),
        ("DELETE pools/fast", "", "namespace_in_use"),
        ("PUT pools/fast", r#"{"directory": "/"}"#, "already_exists"),
        ("POST snapshots", r#"{"names": ["db@monday"]}"#, "snapshots_unsupported"),
        ("GET volumes?label=a", "", "invalid_request"),
        ("POST volumes/new/import", "a letter", "damaged_stream"),
    ] {
        let (method, path) = call.split_once(' ').unwrap();
        let answer = target.http(method, &format!("/v1/{path}"), body);
        assert_eq!(answer["code"], code, "{call} {body}: {answer}");
    }
    target.ask("snapshot create db monday").fails().says(&["no reflinks", "XFS"]);
    let nqn = volume["nqn"].as_str().unwrap();
    target.ask(format!("host add {nqn} {OTHER_HOST}")).fails().says(&["farblockd volume"]);
    target.ask(format!("subsystem add {NQN}")).succeeds();
    let record = volume["path"].as_str().unwrap().replace(".img", ".json");
    target.ask(format!("namespace add {NQN} {record}")).fails().says(&["pool fast"]);
    assert_eq!((files(&folder), inventory(&target)), before);
    target.ask("volume delete db --force").succeeds().says(&[HOST]);
}

#[test]
fn moving_a_volume_fences_its_writer_and_ends_its_claim_while_a_reader_stays() {
    const READER: &str = "nqn.2026-12.org.example:reader";
    let Node { mut target, _memory, .. } = start("");
    let volume = create(&target, &format!("db --size 1M --allow-reader {READER}"));
    let (at, data) = (location(&target, &volume), pattern(2, 4 * KIB));
    farblock(format!("reservation acquire {at} --type write-exclusive")).succeeds();
    target.kill();
    target.restart();
    assert_eq!(target.status()["subsystems"][0]["namespaces"][0]["reservations"]["type"], 1);
    target.ask("volume delete db").fails().says(&["reserved"]);

    let ((_writer, mut writes), (_reader, mut reads)) =
        (connect(&target, &volume, HOST), connect(&target, &volume, READER));
    farblock(format!("write {at}")).input(&data).succeeds();
    assert_same(&writes.read(0, 4 * KIB).into_data(), &data);
    assert_ne!(reads.write(0, &data).status(), Status::SUCCESS);
    let moved = target.ask(format!("volume allow db {OTHER_HOST}")).succeeds().text();
    assert!(moved.contains(&format!("stop allowing host {HOST}")), "{moved}");
    assert!(writes.next_reply().is_none(), "the old writer is still connected");
    assert_eq!(connect_status(&target, &volume, HOST), Status::CONNECT_INVALID_HOST);
    farblock_as(OTHER_HOST, format!("write {at} --offset 4K")).input(&data).succeeds();
    assert_same(&reads.read(0, 8 * KIB).into_data(), &data.repeat(2));

    let shared = create(&target, &format!("both --size 1M --shared --allow-host {OTHER_HOST}"));
    target.ask(format!("volume allow both {READER}")).succeeds();
    for host in [HOST, OTHER_HOST, READER] {
        connect(&target, &shared, host).1.write(0, &data).result();
    }
}

#[test]
fn a_host_that_has_a_key_anywhere_must_prove_it_to_a_volume() {
    let (Node { target, _memory, .. }, scratch) = (start(""), Scratch::new());
    let (at, key) = (location(&target, &create(&target, "db --size 1M")), scratch.path("key"));
    Run::new(binaries().join("farblock")).args(["key", "generate", &key]).succeeds();
    target.ask(format!("subsystem add {NQN}")).succeeds();
    target.ask(format!("host add {NQN} {HOST} --dhchap-key-file {key}")).succeeds();
    farblock(format!("read {at} --length 4K")).fails().says(&["key"]);
    farblock(format!("read {at} --length 4K --dhchap-key-file {key}")).succeeds();
    for line in [format!("subsystem remove {NQN}"), format!("host remove {NQN} {HOST}")] {
        target.ask(line).fails().says(&["last key", "volume revoke db"]);
    }
    target.ask(format!("host add {NQN} {HOST} --dhchap-key-file none")).succeeds();
    farblock(format!("read {at} --length 4K")).succeeds();
}

#[test]
fn hosts_wait_for_a_pool_that_is_not_mounted_and_it_comes_back_unaided() {
    let Node { mut target, folder, _memory, .. } = start("");
    let volume = create(&target, "db --size 1M");
    sh(format!("mv {folder} {folder}.away; mkdir {folder}"));
    for line in ["volume create new --size 1M", "volume delete db", "volume label db a=b"] {
        target.ask(line).fails().says(&["no longer the folder"]);
    }
    target.stop();
    farblockd("check --config").arg(target.config_file()).fails().says(&["Mount its file system"]);
    target.restart();
    assert!(target.ask("status").succeeds().text().contains("pool fast is OFFLINE"));
    assert_eq!(connect_status(&target, &volume, HOST), Status::CONNECT_BUSY);
    for line in
        ["volume create db --size 1M", "volume delete db", &format!("volume revoke db {HOST}")]
    {
        target.ask(line).fails().says(&["pool fast is offline"]);
    }
    target.ask("snapshot list").succeeds().says(&["not listed"]);
    assert_eq!(files(&folder), "");
    // Nor is another pool in its place taken for it.
    fs::write(format!("{folder}/farblock-pool"), volume["uuid"].as_str().unwrap()).unwrap();
    farblockd("check --config").arg(target.config_file()).fails().says(&["held before"]);
    fs::remove_file(format!("{folder}/farblock-pool")).unwrap();
    sh(format!("mv -T {folder}.away {folder}"));
    wait_until("the pool", || pool(&target)["offline"].is_null());
    assert_eq!(read(&target, "db").len(), MIB);

    wait_until_idle(&target, "db");
    target.ask("pool remove fast").succeeds().says(&["stay in"]);
    assert_eq!(connect_status(&target, &volume, HOST), Status::CONNECT_INVALID_PARAMETERS);
    target.ask(format!("pool add other --directory {folder}")).succeeds();
    assert_eq!(show(&target, "db")["uuid"], volume["uuid"]);
}

#[test]
fn a_file_that_is_moved_or_truncated_takes_only_its_own_volume_offline() {
    let Node { mut target, _memory, .. } = start("");
    let [moved, cut, damaged, _] = ["moved", "cut", "damaged", "whole"].map(|name| {
        create(&target, &format!("{name} --size 1M"))["path"].as_str().unwrap().to_owned()
    });
    let offline = |target: &Target, name| show(target, name)["offline"].as_str().map(str::to_owned);
    sh(format!("mv {moved} {moved}.away; truncate -s 0 {cut}; truncate -s 1M {cut}"));
    wait_until("the faults to show", || {
        offline(&target, "moved").and(offline(&target, "cut")).is_some()
    });
    assert!(offline(&target, "cut").unwrap().contains("truncated"));
    sh(format!("mv {moved}.away {moved}"));
    wait_until("its return", || offline(&target, "moved").is_none());
    write(&target, "moved", 0, &[1; 512]);

    target.stop();
    fs::write(damaged.replace(".img", ".json"), "{").unwrap();
    target.restart();
    assert!(pool(&target)["warnings"].to_string().contains("damaged."));
    assert!(fs::exists(&damaged).unwrap(), "an image with a damaged record must be left alone");
    target.ask("volume create damaged --size 1M").fails().says(&["record of damaged"]);
    write(&target, "whole", 0, &[1; 512]);

    fs::remove_file(&moved).unwrap();
    wait_until("the fault to show", || offline(&target, "moved").is_some());
    wait_until_idle(&target, "whole");
    target.ask("pool remove fast").fails().says(&["last copy", "--force"]);
}

#[test]
fn a_revoke_holds_even_if_a_failed_call_has_left_the_host_in_the_pool() {
    let Node { mut target, _memory, .. } = start("");
    let volume = create(&target, "db --size 1M");
    let path = volume["path"].as_str().unwrap().replace(".img", ".json");
    let with_host = fs::read(&path).unwrap();
    target.ask(format!("volume revoke db {HOST}")).succeeds();
    fs::write(&path, with_host).unwrap();
    assert!(!changes(&target, &format!("volume revoke db {HOST}")));
    target.kill();
    target.restart();
    assert_eq!(connect_status(&target, &volume, HOST), Status::CONNECT_INVALID_HOST);
}

#[test]
fn a_name_is_unique_among_pools_and_one_of_several_must_be_chosen() {
    let (Node { target, _memory, .. }, scratch) = (start(""), Scratch::new());
    let slow = scratch.folder("slow");
    target.ask(format!("pool add slow --directory {slow}")).succeeds();
    target.ask("volume create db --size 1M").fails().says(&["--pool", "fast, slow"]);
    assert!(
        create(&target, "db --size 1M --pool slow")["path"].as_str().unwrap().starts_with(&slow)
    );
    target
        .ask(format!("volume create db --size 1M --pool fast --allow-host {HOST}"))
        .fails()
        .says(&["its pool"]);
    target.ask("pool remove slow").succeeds();
    create(&target, "db --size 1M");
    target
        .ask(format!("pool add slow --directory {slow}"))
        .fails()
        .says(&["named db", "pool fast"]);
}

#[test]
fn an_import_is_applied_whole_or_not_at_all() {
    let (Node { target, folder, _memory, .. }, data) = (start(""), pattern(3, 600 * KIB));
    let (stream, import) =
        (cephs_stream(&data), |options| target.ask(format!("volume import db {options}")));
    let old = create(&target, "db --size 2M");
    let before = files(&folder);
    import("").input(&stream).fails().says(&["no checksum"]);
    import("--no-checksum").input(&stream[..stream.len() - 1]).fails().says(&["cut short"]);
    import("--no-checksum").input(&vec![7; 30 * MIB]).fails().says(&["not the output"]);
    write(&target, "db", MIB, &[1; 512]);
    wait_until_idle(&target, "db");
    import("--no-checksum").input(&stream).fails().says(&["holds data", "--overwrite"]);
    assert_eq!(files(&folder), before);

    import("--no-checksum --overwrite").input(&stream).succeeds().says(&["from 2 MiB", "to 1 MiB"]);
    let new = show(&target, "db");
    assert!(new["nqn"] == old["nqn"] && new["uuid"] != old["uuid"] && new["nsid"] == 2, "{new}");
    assert_same(&read(&target, "db"), &[data, vec![0; MIB - 600 * KIB]].concat());
}

#[test]
fn after_a_kill_at_any_step_a_volume_is_whole_or_absent() {
    if !lab::is_available() {
        return;
    }
    let (Node { mut target, folder, _memory, .. }, scratch) = (start(""), Scratch::new());
    let [program, arguments @ ..] = lab::unpacked("strace");
    let arm =
        |target: &Target, step| kill_at_sync(Run::new(&program).args(&arguments), target, step);
    // Each image has two files, and the pool has two of its own.
    let stored = || files(&folder).lines().count().div_ceil(2) - 1;
    let stream = scratch.file("stream", cephs_stream(&[1; 512]));
    let creation =
        |_: &Target, step| format!("volume create a{step} --size 1M --allow-host {HOST}");
    let growth = |target: &Target, step| {
        create(target, &format!("b{step} --size 2M"));
        format!("volume grow b{step} 3M")
    };
    let deletion = |target: &Target, step| {
        target.ask(format!("volume import c{step} {stream} --no-checksum")).succeeds();
        format!("volume delete c{step}")
    };
    survives_each_kill(&mut target, arm, (&creation, 1), stored);
    survives_each_kill(&mut target, arm, (&growth, 0), stored);
    survives_each_kill(&mut target, arm, (&deletion, -1), stored);
}

#[test]
fn a_thousand_volumes_that_come_and_go_leave_nothing_behind() {
    let Node { mut target, serve, folder, _memory } = start("");
    let body = format!(r#"{{"size": "1M", "hosts": {{"{HOST}": {{}}}}}}"#);
    let cycle = |target: &Target, is_used: bool| {
        let volume = &target.http("PUT", "/v1/volumes/db", &body)["volumes"][0];
        // A host that vanishes with a reservation leaves the most.
        if is_used {
            farblock(format!("reservation register {} --key 7", location(target, volume)))
                .succeeds();
            connect(target, volume, HOST).1.write(0, &[1; 512]).result();
        }
        assert!(target.http("DELETE", "/v1/volumes/db?force", "")["changes"][0].is_string());
    };
    (0..50).for_each(|round| cycle(&target, round == 0));
    let look = || (files(&folder), files(&serve.state_dir()));
    let (before, descriptors, memory) =
        (look(), target.process.descriptors(), target.process.memory("RssAnon"));
    (0..1000).for_each(|round| cycle(&target, round % 100 == 0));
    wait_until("its descriptors to close", || target.process.descriptors() <= descriptors);
    assert!(target.process.memory("RssAnon") < memory + 8 * MIB);
    assert_eq!(look(), before);
    target.stop();
    let history = fs::read_to_string(format!("{}/id-history", serve.state_dir())).unwrap();
    assert!(history.lines().next().is_none_or(|line| line.ends_with(" 0")), "{history}");
}

#[test]
fn the_status_of_hundreds_fits_a_screen_and_discovery_lists_them_all() {
    let Node { target, _memory, .. } = start("");
    let body = format!(r#"{{"size": "1M", "hosts": {{"{HOST}": {{}}}}}}"#);
    let names = Vec::from_iter((0..300).map(|number| format!("v{number}")));
    names.iter().for_each(|name| _ = target.http("PUT", &format!("/v1/volumes/{name}"), &body));
    fs::remove_file(show(&target, "v7")["path"].as_str().unwrap()).unwrap();
    wait_until("the fault to show", || !show(&target, "v7")["offline"].is_null());
    let status = target.ask("status").succeeds().text();
    assert!(
        status.lines().count() < 24 && status.contains("volumes 300") && status.contains(":v7 "),
        "{status}"
    );
    let (full, log) = (
        target.ask("status --all").succeeds().text(),
        farblock(format!("discover {}", target.tcp())).succeeds().text(),
    );
    for name in names {
        assert_eq!(
            log.split_whitespace().filter(|it| it.ends_with(&format!(":{name}"))).count(),
            1,
            "{name}"
        );
        assert!(full.contains(&format!(":{name} ")));
    }
}
