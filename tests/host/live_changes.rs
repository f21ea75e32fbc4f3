//! Changing a running target, as its operator sees it: the file, refusals, and the control API.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;

use farblock_tests::data::{assert_same, pattern};
use farblock_tests::{
    MIB, NQN, Scratch, Serve, Signal, Target, farblock, farblockd, raw, sh, wait_until,
};
use serde_json::{Value, json};

fn memory() -> Target {
    Serve::namespace("memory = '1M'   # scratch space\n\n# More to come.\n").start()
}

fn namespaces(target: &Target) -> Vec<Value> {
    target.status()["subsystems"][0]["namespaces"].as_array().unwrap().clone()
}

fn edit(target: &Target, change: impl FnOnce(String) -> String) {
    let file = target.config_file();
    fs::write(&file, change(fs::read_to_string(&file).unwrap())).unwrap();
}

fn table(id: u32, keys: &str) -> String {
    format!("\n[[subsystem.namespace]]\nid = {id}\n{keys}\n")
}

/// The status code and the answer, by a client that shares nothing with the daemon.
fn call(target: &Target, line: &str, body: Value) -> (u16, Value) {
    let (mut stream, body) =
        (UnixStream::connect(target.control_socket()).unwrap(), body.to_string());
    write!(stream, "{line} HTTP/1.1\r\nhost: x\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.parse().unwrap())
}

#[test]
fn a_reload_shows_its_difference_and_makes_it() {
    let (mut target, scratch) = (memory(), Scratch::new());
    let (file, before) = (scratch.path("new"), target.status());
    edit(&target, |text| {
        text.replace("'1M'", "'2M'") + &table(5, &format!("path = '{file}'\nsize = '4M'"))
    });
    let expected = format!(
        "resize namespace 1 of {NQN} from 1 MiB to 2 MiB\nadd namespace 5 of {NQN}: {file}, 4 MiB"
    );
    assert_eq!(target.ask("reload --dry-run").succeeds().text(), expected);
    assert!(target.status() == before && !fs::exists(&file).unwrap());
    target.ask(format!("namespace remove {NQN} 1")).fails().says(&["has been edited", "reload"]);

    assert_eq!(target.ask("reload").succeeds().text(), expected);
    assert_eq!(target.ask("reload").succeeds().says(&["nothing to change"]).text(), "");
    let data = pattern(1, 2 * MIB);
    for id in [1, 5] {
        let namespace = format!("{}/{NQN}/{id}", target.tcp());
        farblock(format!("write {namespace}")).input(&data).succeeds();
        assert_same(&farblock(format!("read {namespace} --length 2M")).succeeds().stdout, &data);
    }

    edit(&target, |text| {
        text.split("\n[[subsystem.namespace]]\nid = 5").next().unwrap().to_owned()
    });
    target.process.signal(Signal::HUP);
    wait_until("the namespace to go", || namespaces(&target).len() == 1);
    assert_same(&fs::read(&file).unwrap()[..2 * MIB], &data);
}

#[test]
fn a_refused_change_leaves_the_target_its_files_and_its_state_as_they_were() {
    let (scratch, taken) = (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (old, new) = (scratch.file("old", pattern(1, 2 * MIB)), scratch.path("new"));
    let link = scratch.path("link");
    symlink(&old, &link).unwrap();
    let serve = Serve::namespace(&format!("path = '{old}'\nsize = '2M'"));
    let target = serve.start();
    let text = fs::read_to_string(target.config_file()).unwrap();
    let files = || {
        sh(format!(
            "find {} {} -type f | sort | xargs sha256sum",
            serve.state_dir(),
            scratch.path("")
        ))
        .text()
    };
    let before =
        (files(), target.status()["subsystems"].take(), target.status()["listeners"].take());

    // Each comes with changes that would work.
    let fine = text.replace("'2M'", "'3M'") + &table(2, &format!("path = '{new}'\nsize = '1M'"));
    for (edited, words) in [
        (fine.clone() + &table(3, "path = '/no/such'"), "does not exist"),
        (fine.clone() + &table(3, &format!("path = '{link}'")), "already exported"),
        (
            format!("{fine}[[listener]]\naddress = 'tcp://{}'", taken.local_addr().unwrap()),
            "in use",
        ),
        (fine.replace("'3M'", "'1M'"), "--allow-shrink"),
        (fine.replace("'3M'", "'3M'\nread_only = true"), "`read_only`"),
        (fine.replace(&old, &new.replace("new", "other")), "not the same drive"),
        (format!("buffer_memory = '64M'\n{fine}"), "restart"),
        (fine.clone() + "sise = 1", "line"),
        (String::new(), "empty"),
    ] {
        edit(&target, |_| edited);
        target.ask("reload").fails().says(&[words]);
        let mut status = target.status();
        assert!(status["reload_error"].as_str().unwrap().to_lowercase().contains(words));
        assert_eq!(
            (files(), status["subsystems"].take(), status["listeners"].take()),
            before,
            "{words}"
        );
    }
    edit(&target, |_| text.clone());
    target.ask("reload").succeeds();
    assert_eq!(target.status()["reload_error"], Value::Null);

    // The last step of all fails.
    fs::create_dir(target.config_file().replace("farblock.toml", ".farblock.toml.new")).unwrap();
    for line in [format!("add {NQN} {new} --size 1M"), format!("resize {NQN} 1 3M")] {
        target.ask(format!("namespace {line}")).fails().says(&["cannot save"]);
        assert_eq!(
            (files(), target.status()["subsystems"].take()),
            (before.0.clone(), before.1.clone())
        );
    }
    assert_eq!(fs::read_to_string(target.config_file()).unwrap(), text);
}

#[test]
fn subcommands_keep_the_file_as_its_author_wrote_it_and_can_be_repeated() {
    let (mut target, scratch) = (memory(), Scratch::new());
    let (file, real) = (target.config_file(), scratch.path("real.toml"));
    let text = format!("\u{feff}{}", fs::read_to_string(&file).unwrap().replace('\n', "\r\n"));
    fs::write(&real, &text).unwrap();
    fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
    fs::remove_file(&file).and_then(|()| symlink(&real, &file)).unwrap();

    let (nqn, disk) = (r#"a/../"b"'#%\é"#, scratch.path("it's \"new\"\n# a"));
    let twice = |words: &[&str]| {
        let changes = || {
            farblockd("")
                .args(words)
                .args(["--json", "--control", &target.control_socket()])
                .succeeds()
                .json()["changes"]
                .take()
        };
        assert_eq!([changes() == json!([]), changes() == json!([])], [false, true], "{words:?}");
    };
    twice(&["subsystem", "add", nqn]);
    twice(&["host", "add", nqn, nqn, "--max-iops", "500"]);
    twice(&["namespace", "add", nqn, &disk, "--size", "1M"]);
    twice(&["namespace", "resize", nqn, "1", "2M"]);
    twice(&["namespace", "limit", nqn, "1", "--max-bandwidth", "10M"]);
    twice(&["ana", "non-optimized"]);
    let before = target.status();
    target.kill();
    target.restart_as_changed();
    let after = target.status();
    assert_eq!(after["subsystems"][1], before["subsystems"][1]);
    let added = &after["subsystems"][1];
    assert_eq!(
        [&added["nqn"], &added["hosts"][0], &added["namespaces"][0]["path"]],
        [nqn, nqn, &disk]
    );
    assert_eq!(
        [&added["namespaces"][0]["size_bytes"], &added["host_limits"][nqn]["max_iops"]],
        [2 * MIB, 500]
    );
    assert_eq!(after["listeners"][0]["ana"]["1"], "non-optimized");

    target.ana("optimized").succeeds();
    target.ask(format!("subsystem remove {nqn}")).succeeds();
    assert_eq!(fs::read_to_string(&real).unwrap(), text);
    assert_eq!(
        (fs::metadata(&real).unwrap().mode() & 0o777, fs::read_link(file).is_ok()),
        (0o640, true)
    );
}

#[test]
fn a_call_that_may_not_do_what_was_meant_says_so() {
    let (target, scratch) = (memory(), Scratch::new());
    let file = scratch.file("disk", [0; 8192]);
    target.ask(format!("host remove {NQN} nqn.a")).fails().says(&["lets any host in"]);
    target.ask("host remove typo nqn.a").fails().says(&["there is no subsystem typo"]);
    target.ask("subsystem add db").succeeds().says(&["usual form"]);
    target.ask("host remove db nqn.a").succeeds().says(&["there was no host nqn.a in db"]);
    target.ask(format!("namespace add db {file} --size 1M")).fails().says(&["exists already"]);
    target.ask(format!("namespace add db {file}")).succeeds();
    fs::rename(&file, scratch.path("renamed")).unwrap();
    target.ask("reload").succeeds().says(&[&file, "no longer leads"]);
    let listener = "/v1/listeners/tcp:%2F%2F127.0.0.1:0";
    assert_eq!(
        ["PUT", "GET"].map(|it| call(&target, &format!("{it} {listener}"), json!({})).0),
        [200; 2]
    );
}

#[test]
fn without_a_file_changes_are_refused_with_the_reason() {
    let scratch = Scratch::new();
    let target = Serve::path(&scratch.file("disk", [0; 4096])).start();
    for line in ["reload", "subsystem add b", &format!("namespace remove {NQN} 1")] {
        target.ask(line).fails().says(&["without --config", "lost"]);
    }
    assert_eq!(namespaces(&target).len(), 1);
}

#[test]
fn a_provisioner_makes_and_deletes_volumes_over_http() {
    let (scratch, serve) = (Scratch::new(), Serve::config(""));
    let (target, file) = (serve.start(), scratch.path("volume"));
    let call =
        |method, path, body| call(&target, &format!("{method} /v1/subsystems/a%2Fb{path}"), body);
    let keys = json!({"path": file, "size": "1M"});
    assert_eq!(call("PUT", "/namespaces/7", keys.clone()).0, 404);
    assert_eq!(call("PUT", "", json!({"allow_any_host": true})).0, 200);
    assert_eq!(call("PATCH", "/namespaces/7", keys.clone()).0, 404);
    for wrong in [
        json!({"pat": file}),
        json!({"path": file, "size": 1.5}),
        json!({"id": 8, "memory": "1M"}),
        json!([]),
    ] {
        assert_eq!(call("PUT", "/namespaces/7", wrong).0, 400);
    }
    assert_eq!(call("PUT", "", json!({"namespace": []})).0, 400);
    assert_eq!(call("PUT", "/namespaces/7?dry_run=true", keys.clone()).0, 200);
    assert_eq!(call("GET", "/namespaces/7", json!({})).0, 404);

    let uuid = |(code, answer): (u16, Value)| {
        assert_eq!((code, &answer["namespace"]["id"]), (200, &json!(7)), "{answer}");
        answer["namespace"]["uuid"].clone()
    };
    let first = uuid(call("PUT", "/namespaces/7", keys.clone()));
    assert_eq!(uuid(call("POST", "/namespaces", keys.clone())), first);
    assert_eq!(call("PUT", "/namespaces/8", keys.clone()).0, 400);
    assert_eq!(call("PUT", "/namespaces/7", json!({"size": "512K"})).0, 409);

    assert_eq!(call("DELETE", "/namespaces/7", json!({})).0, 200);
    assert_eq!(call("PUT", "/namespaces/7", keys.clone()).0, 409, "it may be another tenant's");
    assert_eq!(uuid(call("PUT", "/namespaces/7", json!({"path": file}))), first, "the same file");
    assert_eq!(call("DELETE", "/namespaces/7", json!({})).0, 200);
    fs::remove_file(&file).unwrap();
    assert_ne!(uuid(call("PUT", "/namespaces/7", keys)), first, "another at its path");

    let records = || {
        ["drives", "reservations"]
            .map(|it| fs::read_dir(format!("{}/{it}", serve.state_dir())).unwrap().count())
    };
    assert_eq!(records(), [2, 2]);
    assert_eq!(call("DELETE", "/namespaces/7", json!({})).0, 200);
    for changes in [2, 0] {
        assert_eq!(
            call("DELETE", "/namespaces/7?forget=true", json!({})).1["changes"]
                .as_array()
                .unwrap()
                .len(),
            changes
        );
    }
    assert_eq!((records(), fs::exists(file).unwrap()), ([0, 0], true));
}

#[test]
fn two_hundred_exports_made_in_parallel_all_exist_after_a_kill() {
    let (mut target, scratch) =
        (Serve::config(&format!("[[subsystem]]\nnqn = '{NQN}'")).start(), Scratch::new());
    let add = |index| {
        target
            .ask(format!(
                "namespace add {NQN} {} --size 1M --json",
                scratch.path(&format!("{index}"))
            ))
            .spawn()
    };
    let clients = Vec::from_iter((0..200).map(add));
    let mut made = Vec::from_iter(
        clients.into_iter().map(|mut it| it.wait().exited(0).json()["namespace"].take()),
    );
    target.kill();
    target.restart_as_changed();
    made.sort_by_key(|it| it["id"].as_u64());
    assert_eq!(namespaces(&target), made);
    assert!(made.iter().zip(1..).all(|(it, id)| it["id"] == id && it["active"] == true));
}

#[test]
fn a_kill_in_the_middle_of_changes_loses_none_that_was_confirmed() {
    let (mut target, scratch) =
        (Serve::config(&format!("[[subsystem]]\nnqn = '{NQN}'")).start(), Scratch::new());
    let add = |target: &Target, id: usize| {
        target.ask(format!(
            "namespace add {NQN} {} --id {id} --size 1M --json",
            scratch.path(&id.to_string())
        ))
    };
    for round in 0..5 {
        let ids = round * 10 + 1..round * 10 + 11;
        let clients = Vec::from_iter(ids.clone().map(|id| add(&target, id).spawn()));
        wait_until("a change", || namespaces(&target).len() >= ids.start + round);
        target.kill();
        let answers = Vec::from_iter(clients.into_iter().map(|mut it| it.wait()));
        target.restart_as_changed();
        let served = namespaces(&target);
        assert!(served.iter().all(|it| it["active"] == true), "{served:?}");
        assert!(
            answers
                .iter()
                .filter(|it| it.status.success())
                .all(|it| served.contains(&it.json()["namespace"]))
        );
        ids.for_each(|id| _ = add(&target, id).succeeds());
    }
    assert_eq!(namespaces(&target).len(), 50);
}

#[test]
fn a_thousand_namespaces_start_and_are_listed() {
    let scratch = Scratch::new();
    let one = |id: u32| {
        table(3 * id, &format!("path = '{}'\nsize = {}", scratch.path(&id.to_string()), 4096 * id))
    };
    let text = format!(
        "[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\n{}",
        String::from_iter((1..=1000).rev().map(one))
    );
    let target = Serve::config(&text).start();
    let served = namespaces(&target);
    assert_eq!(target.ask("status").succeeds().text().matches("  namespace ").count(), 1000);

    let mut host = raw::Host::new(target.tcp()).connect();
    let mut identify = |nsid, subject| {
        let command = raw::command(0x06, nsid, &[subject]);
        host.admin.execute(command, raw::Data::Expect(4096)).into_data()
    };
    let listed = identify(0, 2);
    assert_eq!(served.len(), 1000);
    for ((id, status), listed) in (1..=1000u32).zip(&served).zip(listed.chunks(4)) {
        assert_eq!(
            (listed, &status["id"], &status["size_bytes"]),
            (&(3 * id).to_le_bytes()[..], &json!(3 * id), &json!(4096 * id))
        );
        let data = identify(3 * id, 0);
        let nguid = String::from_iter(data[104..120].iter().map(|byte| format!("{byte:02x}")));
        assert_eq!(status["nguid"], nguid);
        assert_eq!(
            u64::from_le_bytes(data[..8].try_into().unwrap()) << data[130],
            u64::from(4096 * id)
        );
    }
}
