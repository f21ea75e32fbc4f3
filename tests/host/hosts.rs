//! Hosts that are defined once, with their keys, short names and groups.

use std::fs;

use farblock_nvme::Status;
use farblock_nvme::auth::{Hash, Key, Keys};
use farblock_nvme::fabrics::{ANY_CONTROLLER, Connected};
use farblock_nvme::tls::TlsKey;
use farblock_tests::fixtures::monitoring::{FREE_PORT, metric};
use farblock_tests::fixtures::promotion::Pair;
use farblock_tests::fixtures::volumes::{changes, connect, folder_pool, raw_host, show};
use farblock_tests::raw::{self, Queue};
use farblock_tests::{HOST, NQN, OTHER_HOST, Scratch, Serve, Target, farblock, farblockd};
use serde_json::{Value, json};

use crate::authentication::{enable, prove};

const WRITE_PROTECTED: u16 = 0x20;

/// How a target answers a host that has proved nothing yet.
#[derive(Debug, PartialEq)]
enum Answer {
    LetIn,
    AskedForKey,
    Refused,
}

fn answer(host: raw::Host) -> Answer {
    let reply = host.try_connect(ANY_CONTROLLER, 0, 32).1;
    match reply.status() == Status::SUCCESS {
        true if Connected::from_value(reply.result() as u32).authenticate() => Answer::AskedForKey,
        true => Answer::LetIn,
        false => Answer::Refused,
    }
}

fn at_subsystem(target: &Target, host: &str) -> Answer {
    answer(raw::Host { name: host.to_owned(), ..raw::Host::new(target.tcp()) })
}

fn at_volume(target: &Target, volume: &str, host: &str) -> Answer {
    answer(raw_host(target, &show(target, volume), host))
}

/// An enabled admin queue of [`HOST`] at [`NQN`], unless `key` is refused.
fn log_in(target: &Target, key: &Key) -> Option<Queue> {
    let (mut admin, reply) = raw::Host::new(target.tcp()).try_connect(ANY_CONTROLLER, 0, 32);
    let keys = Keys { host: key.clone().into(), controller: None };
    let is_in = reply.status() == Status::SUCCESS && prove(&mut admin, &keys).is_ok();
    (is_in && enable(&mut admin) == 0).then_some(admin)
}

fn key_file(scratch: &Scratch, name: &str, keys: &[&Key]) -> String {
    scratch.private_file(name, String::from_iter(keys.iter().map(|key| key.reveal() + "\n")))
}

/// [`HOST`] as `node1`, with the key in `file`.
fn definition(file: &str) -> String {
    format!("[[host]]\nnqn = '{HOST}'\nname = 'node1'\ndhchap_key_file = '{file}'\n")
}

fn subsystem(access: &str) -> String {
    format!("[[subsystem]]\nnqn = '{NQN}'\n{access}\nnamespace = [{{ id = 1, memory = '1M' }}]\n")
}

fn pool(scratch: &Scratch) -> String {
    fs::create_dir(scratch.path("pool")).unwrap();
    folder_pool(&scratch.path("pool"))
}

fn config(target: &Target) -> String {
    fs::read_to_string(target.config_file()).unwrap()
}

#[track_caller]
fn edit(target: &Target, from: &str, to: &str) {
    assert!(config(target).contains(from), "{}", config(target));
    fs::write(target.config_file(), config(target).replace(from, to)).unwrap();
}

#[test]
fn one_definition_gives_a_host_its_key_in_every_subsystem_and_volume() {
    let (scratch, [key, other]) = (Scratch::new(), [(); 2].map(|()| Key::generate(None)));
    let [file, other_file] =
        [("a", &key), ("b", &other)].map(|it| key_file(&scratch, it.0, &[it.1]));
    let target = Serve::config(&(pool(&scratch) + &subsystem(""))).start();
    for line in [
        format!("host define {HOST} --name node1 --dhchap-key-file {file}"),
        format!("host add {NQN} node1"),
        "volume create db --size 1M --allow-host node1".to_owned(),
    ] {
        let before = config(&target);
        assert!(changes(&target, &format!("{line} --dry-run")) && config(&target) == before);
        assert!(target.ask(&line).succeeds().text().contains("host node1"), "{line}");
        assert!(!changes(&target, &line), "{line}");
    }
    assert_eq!(config(&target).matches(&file).count(), 1);
    assert_eq!(at_volume(&target, "db", HOST), Answer::AskedForKey);
    farblock(format!("read {}/db --length 4K --dhchap-key-file {file}", target.tcp())).succeeds();
    assert!(log_in(&target, &key).is_some() && log_in(&target, &other).is_none());

    target.ask(format!("host add {NQN} node1 --dhchap-key-file {other_file}")).succeeds();
    assert!(log_in(&target, &key).is_none() && log_in(&target, &other).is_some());
    farblock(format!("read {}/db --length 4K --dhchap-key-file {file}", target.tcp())).succeeds();
    target.ask(format!("host add {NQN} node1 --dhchap-key-file none")).succeeds();
    assert_eq!(at_subsystem(&target, HOST), Answer::LetIn);
    target.ask(format!("host add {NQN} node1 --defined-keys")).succeeds();
    assert!(log_in(&target, &key).is_some() && log_in(&target, &other).is_none());

    for line in [format!("host add {NQN} nod1"), "volume allow db nod1".to_owned()] {
        target.ask(line).fails().says(&["no host has the name nod1"]);
    }
}

#[test]
fn reports_use_the_short_name_and_a_new_one_is_followed() {
    let (scratch, key) = (Scratch::new(), Key::generate(None));
    let file = key_file(&scratch, "key", &[&key]);
    let text = definition(&file) + &subsystem("host = [{ name = 'node1' }]");
    let target = Serve::config(&text).start();
    let _admin = log_in(&target, &key).unwrap();
    for (name, line) in [("node1", "reload"), ("db7", "host define node1 --name db7")] {
        target.ask(line).succeeds();
        for report in ["status", "top --count 1 --interval 100ms"] {
            let text = target.ask(report).succeeds().text();
            assert!(text.contains(name) && !text.contains(HOST), "{text}");
        }
        let listed = target.ask("host list --json").succeeds().json();
        assert_eq!((&listed[0]["name"], &listed[0]["controllers"]), (&json!(name), &json!(1)));
        assert_eq!(target.http("GET", "/v1/hosts", ""), listed);
        assert_eq!(target.http("GET", &format!("/v1/hosts/{name}"), ""), listed[0]);
        assert!(target.ask("host list").succeeds().text().contains(name));
    }
    assert_eq!(target.http("PATCH", "/v1/hosts/node1", "{}")["code"], "not_found");
    target.http("PATCH", "/v1/hosts/db7", r#"{"name": null}"#);
    assert!(!config(&target).contains("db7") && log_in(&target, &key).is_some());
}

#[test]
fn a_group_lets_its_hosts_in_and_a_hosts_own_grant_comes_first() {
    let target = Serve::config(&subsystem("")).start();
    let write = |name: &str| {
        let host = raw::Host { name: name.to_owned(), ..raw::Host::new(target.tcp()) }.connect();
        host.queue(1, 8).write(0, &[1; 512]).code()
    };
    target.ask(format!("host add {NQN} @readers --read-only")).succeeds().says(&["no host is in"]);
    target.ask(format!("host add {NQN} @writers")).succeeds();
    target.ask(format!("host define {HOST} --name a --groups readers,writers")).succeeds();
    assert_eq!(at_subsystem(&target, OTHER_HOST), Answer::Refused);
    target.ask(format!("host define {OTHER_HOST} --name b --groups writers,readers")).succeeds();
    assert_eq!([write(HOST), write(OTHER_HOST)], [WRITE_PROTECTED, 0]);

    target.ask(format!("host add {NQN} a --max-iops 1000")).succeeds();
    assert_eq!(write(HOST), WRITE_PROTECTED, "a new table keeps what the group's said");
    target.ask(format!("host add {NQN} a --read-write")).succeeds();
    assert_eq!(write(HOST), 0);
    target.ask(format!("host remove {NQN} b")).fails().says(&["through group writers"]);

    let mut host = raw::Host { name: OTHER_HOST.into(), ..raw::Host::new(target.tcp()) }.connect();
    target.ask("host define b --groups none").succeeds();
    assert!(host.admin.next_reply().is_none());
    assert_eq!(at_subsystem(&target, OTHER_HOST), Answer::Refused);
    target.ask(format!("host remove {NQN} @writers")).succeeds();
    assert_eq!(target.status()["subsystems"][0]["groups"], json!(["readers"]));
}

#[test]
fn a_group_writes_only_to_a_shared_volume() {
    let scratch = Scratch::new();
    let mut target = Serve::config(&pool(&scratch)).start();
    for (host, name) in [(HOST, "a"), (OTHER_HOST, "b")] {
        target.ask(format!("host define {host} --name {name} --groups web")).succeeds();
    }
    target.ask("volume create db --size 1M --allow-host @web").fails().says(&["only read"]);
    target.ask("volume create db --size 1M --allow-host a --allow-reader @web").succeeds();
    target.ask("volume allow db @web").fails().says(&["only read"]);
    target.ask("volume create all --size 1M --shared --allow-host @web").succeeds();
    let writes = |target: &Target, volume| {
        let volume = show(target, volume);
        [HOST, OTHER_HOST].map(|it| connect(target, &volume, it).1.write(0, &[1; 512]).code())
    };
    assert_eq!([writes(&target, "db"), writes(&target, "all")], [[0, WRITE_PROTECTED], [0, 0]]);

    let (_controller, mut old_writer) = connect(&target, &show(&target, "db"), HOST);
    target.ask("volume allow db b").succeeds();
    assert_eq!(old_writer.write(0, &[2; 512]).code(), WRITE_PROTECTED);
    target.kill();
    target.restart_as_changed();
    assert_eq!(writes(&target, "db"), [WRITE_PROTECTED, 0]);

    target.ask("volume revoke all a").fails().says(&["through group web"]);
    target.ask("host define a --groups none").succeeds();
    assert_eq!(
        ["db", "all"].map(|it| at_volume(&target, it, HOST)),
        [Answer::Refused, Answer::Refused]
    );
}

#[test]
fn a_host_that_is_deleted_is_removed_everywhere_and_disconnected() {
    let (scratch, key) = (Scratch::new(), Key::generate(None));
    let own = definition(&key_file(&scratch, "key", &[&key])) + "groups = ['web']\n";
    let others = "[[subsystem]]\nnqn = 'b'\nhost = [{ name = 'node1' }, { group = 'web' }]\n";
    let text = [own, pool(&scratch), subsystem("allow_any_host = true"), others.to_owned()];
    let target = Serve::config(&text.concat()).start();
    target.ask("volume create db --size 1M --allow-host node1").succeeds();
    target.ask("volume create all --size 1M --allow-reader @web").succeeds();
    let mut admin = log_in(&target, &key).unwrap();

    let planned = target.ask("host delete node1 --dry-run --json").succeeds().json();
    assert_eq!(at_volume(&target, "db", HOST), Answer::AskedForKey);
    let done = target.ask("host delete node1 --json").succeeds().json();
    assert_eq!((&done["changes"], &done["warnings"]), (&planned["changes"], &json!([])));
    assert!(admin.next_reply().is_none());
    assert!(!config(&target).contains("node1") && !config(&target).contains(HOST));
    assert_eq!(show(&target, "db")["hosts"], json!({}));
    assert_eq!(
        ["db", "all"].map(|it| at_volume(&target, it, HOST)),
        [Answer::Refused, Answer::Refused]
    );
    let in_b = raw::Host { subsystem: "b".into(), ..raw::Host::new(target.tcp()) };
    assert_eq!((answer(in_b), &target.status()["hosts"]), (Answer::Refused, &json!([])));
    target.ask(format!("host delete {HOST}")).succeeds().says(&["there was no host"]);
    target.ask("host delete @web").fails().says(&["is a group"]);
}

#[test]
fn a_host_whose_table_is_deleted_by_hand_never_gets_in_without_its_key() {
    for is_listed in [true, false] {
        let scratch = Scratch::new();
        let own = definition(&key_file(&scratch, "key", &[&Key::generate(None)]));
        let mut target =
            Serve::config(&[pool(&scratch), subsystem(""), own.clone()].concat()).start();
        let answer = |target: &Target| match is_listed {
            true => at_subsystem(target, HOST),
            false => at_volume(target, "db", HOST),
        };
        match is_listed {
            true => target.ask(format!("host add {NQN} node1")).succeeds(),
            false => target.ask("volume create db --size 1M --allow-host node1").succeeds(),
        };
        edit(&target, &own, "");
        target.ask("reload").fails().says(&["host node1 has lost", "host delete"]);
        assert_eq!(answer(&target), Answer::AskedForKey);
        for _ in 0..2 {
            target.kill();
            if is_listed {
                farblockd("check --config").arg(target.config_file()).fails().says(&["has lost"]);
            }
            target.restart_as_changed();
            target.ask("reload").succeeds().says(&["is locked out"]);
            assert_eq!(answer(&target), Answer::Refused);
            assert!(target.ask("status").succeeds().text().contains("LOCKED OUT"));
        }
        target.ask(format!("host define {HOST}")).succeeds();
        assert_eq!(answer(&target), Answer::LetIn);
    }
}

#[test]
fn a_host_that_is_deleted_while_a_pool_is_offline_stays_out_of_its_volumes() {
    let scratch = Scratch::new();
    let own = definition(&key_file(&scratch, "key", &[&Key::generate(None)]));
    let mut target = Serve::config(&(pool(&scratch) + &own)).start();
    target.ask("volume create db --size 1M --allow-host node1").succeeds();
    let [here, away] = ["pool", "away"].map(|name| scratch.path(name));
    target.stop();
    fs::rename(&here, &away).unwrap();
    target.restart_as_changed();
    target.ask("host delete node1").succeeds().says(&["is locked out"]);
    target.stop();
    fs::rename(&away, &here).unwrap();
    target.restart_as_changed();
    assert_eq!(at_volume(&target, "db", HOST), Answer::Refused);
    target.ask(format!("host delete {HOST}")).succeeds();
    assert_eq!(
        (&show(&target, "db")["hosts"], &target.status()["hosts"]),
        (&json!({}), &json!([]))
    );
}

#[test]
fn require_keys_refuses_each_host_that_has_none() {
    let (scratch, key) = (Scratch::new(), Key::generate(None));
    let hosts =
        format!("host = [{{ name = 'node1' }}, {{ nqn = '{OTHER_HOST}', allow_no_key = true }}]");
    let text = definition(&key_file(&scratch, "key", &[&key])) + &subsystem(&hosts);
    let target = Serve::config(&format!("require_keys = false\n{text}")).start();
    let mut host = raw::Host { name: OTHER_HOST.into(), ..raw::Host::new(target.tcp()) }.connect();
    edit(&target, "require_keys = false", "require_keys = true");
    assert!(target.ask("reload").succeeds().text().contains("refuse every host that has no key"));
    assert!(host.admin.next_reply().is_none());
    assert_eq!(at_subsystem(&target, OTHER_HOST), Answer::Refused);
    assert!(log_in(&target, &key).is_some());
    assert!(target.ask("status").succeeds().text().contains("REFUSED for lack of a key"));
}

#[test]
fn a_rotation_accepts_both_keys_and_the_status_says_who_has_the_old_one() {
    let (scratch, [old, new]) = (Scratch::new(), [(); 2].map(|()| Key::generate(None)));
    let text =
        definition(&key_file(&scratch, "key", &[&old])) + &subsystem("allow_any_host = true");
    let target = Serve::config(&format!("{FREE_PORT}\n{text}")).start();
    let _admin = log_in(&target, &old).unwrap();
    for (keys, age, words) in [
        (&[&old][..], "current", None),
        (&[&new, &old], "old", Some("an OLD key: node1")),
        (&[&new], "removed", Some("a REMOVED key: node1")),
    ] {
        key_file(&scratch, "key", keys);
        target.ask("reload").succeeds();
        let (status, text) = (target.status(), target.ask("status").succeeds().text());
        assert_eq!(status["subsystems"][0]["controllers"][0]["key"], age);
        assert_eq!(status["hosts"][0]["rotating"], keys.len() == 2);
        assert!(words.map_or(!text.contains("still use"), |it| text.contains(it)), "{text}");
        let count = metric(&target, "farblock_host_old_key_controllers", &[HOST]);
        assert_eq!(count > 0.0, words.is_some());
        for key in [&old, &new] {
            assert_eq!(log_in(&target, key).is_some(), keys.contains(&key));
        }
    }
}

#[test]
fn a_defined_key_that_is_of_no_use_shuts_out_only_its_host() {
    let (scratch, key) = (Scratch::new(), Key::generate(None));
    let text =
        definition(&key_file(&scratch, "key", &[&key])) + &subsystem("allow_any_host = true");
    let mut target = Serve::config(&text).start();
    scratch.private_file("key", TlsKey::generate(Hash::Sha256).reveal());
    target.ask("reload").fails().says(&["host node1", "key file"]);
    farblockd("check --config").arg(target.config_file()).fails().says(&["host node1"]);
    assert!(log_in(&target, &key).is_some());
    target.stop();
    target.restart();
    let answers = [HOST, OTHER_HOST].map(|host| at_subsystem(&target, host));
    assert_eq!(answers, [Answer::Refused, Answer::LetIn]);
    assert!(target.ask("host list").succeeds().text().contains("host node1 is LOCKED OUT"));
    key_file(&scratch, "key", &[&key]);
    target.ask("reload").succeeds();
    assert!(log_in(&target, &key).is_some());
}

#[test]
fn a_listener_is_replaced_when_it_gets_tls_and_a_tls_key_counts_as_a_key() {
    let scratch = Scratch::new();
    let file = scratch.private_file("tls", TlsKey::generate(Hash::Sha256).reveal());
    let hosts = format!("host = [{{ nqn = '{HOST}' }}, {{ nqn = '{OTHER_HOST}' }}]");
    let target = Serve::config(&subsystem(&hosts)).start();
    target.ask(format!("host add {NQN} {HOST} --tls-key-file {file}")).succeeds();
    assert_eq!(at_subsystem(&target, HOST), Answer::Refused);
    target.ask("subsystem add b").succeeds();
    target.ask(format!("host add b {HOST}")).succeeds();
    assert_eq!(target.status()["subsystems"][1]["grants"][HOST]["tls_key_file"], file);
    target.ask(format!("host add b {HOST} --tls-key-file none")).fails().says(&["has a key in"]);

    let mut host = raw::Host { name: OTHER_HOST.into(), ..raw::Host::new(target.tcp()) }.connect();
    let added = target.ask(format!("listener add {} --tls", target.tcp())).succeeds();
    assert!(added.text().contains("with TLS") && host.admin.next_reply().is_none());
    assert_eq!(target.status()["listeners"][0]["tls"], true);
    target.ask("listener add rdma://127.0.0.1 --tls").fails().says(&["RDMA has no TLS"]);
}

#[test]
fn a_pair_rotates_a_defined_key_in_either_order() {
    let (pair, [old, new]) = (Pair::new(), [(); 2].map(|()| Key::generate(None)));
    let files = ["key1", "key2"];
    let nodes = [0, 1].map(|index| {
        let text = pair.config(index as u16 + 1);
        let text = text.replace("allow_any_host = true", "host = [{ name = 'node1' }]");
        Serve::config(&(definition(&key_file(&pair.0, files[index], &[&old])) + &text)).start()
    });
    nodes[0].ask("promote --init").succeeds();
    let set = |index: usize, keys: &[&Key]| {
        key_file(&pair.0, files[index], keys);
        nodes[index].ask("reload").succeeds();
    };
    // Whether the promoted node accepts the old key and the new, and whether it withholds anything.
    let fail_over = |to: usize| {
        nodes[1 - to].ask("demote").succeeds();
        nodes[to].ask("promote").succeeds();
        let withheld = &nodes[to].status()["subsystems"][0]["withheld"];
        (
            [&old, &new].map(|key| log_in(&nodes[to], key).is_some()),
            *withheld != Value::Array(vec![]),
        )
    };
    set(1, &[&new, &old]);
    assert_eq!(fail_over(1), ([true, true], false));
    assert_eq!(fail_over(0), ([true, false], false));
    set(0, &[&new]);
    let mut retired = log_in(&nodes[1], &old).unwrap();
    assert_eq!(fail_over(1), ([false, true], true));
    assert!(retired.next_reply().is_none());
    set(1, &[&new]);
    assert_eq!(nodes[1].status()["subsystems"][0]["withheld"], json!([]));
    set(0, &[&old]);
    assert_eq!(fail_over(0), ([false, false], true));
}

#[test]
fn a_tls_key_in_a_definition_neither_hides_a_subsystems_key_nor_is_lost_with_it() {
    let scratch = Scratch::new();
    let file = key_file(&scratch, "key", &[&Key::generate(None)]);
    let tls = scratch.private_file("tls", TlsKey::generate(Hash::Sha256).reveal());
    let access = format!("host = [{{ nqn = '{HOST}', dhchap_key_file = '{file}' }}]");
    let target = Serve::config(&(subsystem(&access) + &pool(&scratch))).start();
    target.ask(format!("volume create db --size 1M --allow-host {HOST}")).succeeds();
    target.ask(format!("host add {NQN} {HOST} --defined-keys")).fails().says(&["left with none"]);
    target.ask(format!("host define {HOST} --tls-key-file {tls}")).succeeds();
    assert_eq!(at_volume(&target, "db", HOST), Answer::AskedForKey);
    target.ask(format!("host add {NQN} {HOST} --dhchap-key-file none")).succeeds();
    let answers = [at_subsystem(&target, HOST), at_volume(&target, "db", HOST)];
    assert_eq!(answers, [Answer::Refused, Answer::Refused]);
}

#[test]
fn a_reload_is_refused_if_only_the_controller_key_is_in_a_rotation() {
    let (scratch, keys) = (Scratch::new(), [(); 3].map(|()| Key::generate(None)));
    let [own, controller] = [("own", 0), ("controller", 1)]
        .map(|(name, index)| key_file(&scratch, name, &[&keys[index]]));
    let host = definition(&own) + &format!("dhchap_controller_key_file = '{controller}'\n");
    let target = Serve::config(&(host + &subsystem("host = [{ name = 'node1' }]"))).start();
    key_file(&scratch, "controller", &[&keys[2], &keys[1]]);
    target.ask("reload").fails().says(&["Rotate the two files together"]);
}

#[test]
fn a_mistyped_name_defines_no_host_and_a_key_that_does_not_count_gets_a_warning() {
    let scratch = Scratch::new();
    let [first, second] =
        ["first", "second"].map(|name| key_file(&scratch, name, &[&Key::generate(None)]));
    let target =
        Serve::config(&(definition(&first) + &subsystem("host = [{ name = 'node1' }]"))).start();
    target.ask("host define node11 --groups web").fails().says(&["no host has the name node11"]);
    target.ask(format!("host add {NQN} node1 --dhchap-key-file {first}")).succeeds();
    let define =
        |file| target.ask(format!("host define node1 --dhchap-key-file {file}")).succeeds();
    define(&second).says(&["has another key in", "--defined-keys"]);
    assert!(!define(&first).stderr.contains("warning"));
    target
        .ask(format!("host add {NQN} node1 --dhchap-key-file none"))
        .succeeds()
        .says(&["needs no key in"]);
    edit(&target, "state_dir", "require_keys = true\nstate_dir");
    target.ask("reload").succeeds().says(&["require_keys refuses it"]);
}
