//! Hosts that must not get in by accident.

use std::fs;

use farblock_nvme::auth::Key;
use farblock_nvme::fabrics::{ANY_CONTROLLER, Connected};
use farblock_tests::fixtures::admission::{host, listing, switch};
use farblock_tests::fixtures::promotion::Pair;
use farblock_tests::raw::{self, Data, Sharer, command};
use farblock_tests::{HOST, KIB, NQN, OTHER_HOST, Scratch, Serve, Target, farblock, farblockd};

const SECOND: &str = "nqn.2026-12.org.example:second";

const INVALID_NAMESPACE: u16 = 0x0b;

const WRITE_PROTECTED: u16 = 0x20;

/// What a host that only gives its name is told.
#[derive(Debug, PartialEq)]
enum Answer {
    LetIn,
    AskedForKey,
    ToldToWait,
    Refused,
}

use Answer::{AskedForKey, LetIn, Refused, ToldToWait};

fn raw_host(target: &Target, subsystem: &str, name: &str) -> raw::Host {
    raw::Host { subsystem: subsystem.into(), name: name.into(), ..raw::Host::new(target.tcp()) }
}

#[track_caller]
fn answer(target: &Target, subsystem: &str, name: &str) -> Answer {
    let (_queue, reply) = raw_host(target, subsystem, name).try_connect(ANY_CONTROLLER, 0, 32);
    match reply.code() {
        0 if Connected::from_value(reply.result() as u32).authenticate() => AskedForKey,
        0 => LetIn,
        0x181 => ToldToWait,
        0x184 => Refused,
        code => panic!("Connect has failed with {code:#x}"),
    }
}

fn new_key(scratch: &Scratch, name: &str) -> String {
    scratch.private_file(name, Key::generate(None).reveal())
}

/// [`NQN`] and [`SECOND`], with these lists of hosts.
fn two_subsystems(first: &str, second: &str) -> Serve {
    let table = |nqn, hosts| {
        format!(
            "[[subsystem]]\nnqn = '{nqn}'\nhost = [{hosts}]\nnamespace = [{{ id = 1, memory = '1M' }}]\n"
        )
    };
    Serve::config(&(table(NQN, first) + &table(SECOND, second)))
}

fn keyed(file: &str) -> String {
    host(HOST, &format!("dhchap_key_file = '{file}'"))
}

#[test]
fn a_host_is_added_with_the_key_that_it_has_unless_told_otherwise() {
    let scratch = Scratch::new();
    let [key, controller, other] = ["key", "controller", "other"].map(|it| new_key(&scratch, it));
    let keys = format!("dhchap_key_file = '{key}', dhchap_controller_key_file = '{controller}'");
    let target = two_subsystems(&host(HOST, &keys), "").start();
    target.ask(format!("host add {SECOND} {HOST}")).succeeds();
    assert_eq!(answer(&target, SECOND, HOST), AskedForKey);
    let flags = format!("--dhchap-key-file {key} --dhchap-controller-key-file {controller}");
    farblock(format!("info {}/{SECOND}/1 {flags}", target.tcp())).succeeds();

    let none = "--dhchap-key-file none --dhchap-controller-key-file none";
    target.ask(format!("host add {SECOND} {HOST} {none}")).succeeds();
    target.ask(format!("host add {SECOND} {HOST}")).succeeds().says(&["nothing to change"]);
    farblockd("check --config").arg(target.config_file()).succeeds();
    assert_eq!([NQN, SECOND].map(|it| answer(&target, it, HOST)), [AskedForKey, LetIn]);

    // Of two keys, none is guessed.
    target.ask(format!("host add {SECOND} {HOST} --dhchap-key-file {other}")).succeeds();
    target.ask("subsystem add third").succeeds();
    target.ask(format!("host add third {HOST}")).fails().says(&["it has a key in", "third"]);
    assert_eq!([SECOND, "third"].map(|it| answer(&target, it, HOST)), [AskedForKey, Refused]);
}

#[test]
fn no_change_leaves_a_host_with_a_key_in_only_some_subsystems() {
    let scratch = Scratch::new();
    let key = new_key(&scratch, "key");
    let target = two_subsystems(&host(HOST, ""), &host(HOST, "read_only = true")).start();
    let give = |nqn| target.ask(format!("host add {nqn} {HOST} --dhchap-key-file {key}"));
    let refusal = give(NQN).fails().says(&[HOST, SECOND]).stderr;
    let remedy = refusal.split("`farblockd ").nth(1).unwrap().split('`').next().unwrap();
    assert!(target.ask(remedy).succeeds().text().contains("without a key"));
    give(NQN).succeeds();
    give(SECOND).succeeds();

    let file = target.config_file();
    let text = fs::read_to_string(&file).unwrap();
    assert!(!text.contains("allow_no_key"), "{text}");
    let (start, rest) = text.split_once("dhchap_key_file").unwrap();
    let without = format!("{start}max_iops = 9999 }}{}", rest.split_once('}').unwrap().1);
    fs::write(&file, without).unwrap();
    target.ask("reload").fails().says(&["it has a key in", "allow_no_key"]);
    assert_eq!([NQN, SECOND].map(|it| answer(&target, it, HOST)), [AskedForKey, AskedForKey]);
}

#[test]
fn a_start_locks_out_only_the_hosts_whose_tables_are_at_fault() {
    let scratch = Scratch::new();
    let second = [HOST, OTHER_HOST, "a,b", "*"].map(|name| host(name, "")).concat();
    let target = two_subsystems(&keyed(&new_key(&scratch, "key")), &second).start();
    let answers = || [HOST, OTHER_HOST, "*", "a"].map(|name| answer(&target, SECOND, name));
    assert_eq!(answers(), [ToldToWait, LetIn, ToldToWait, Refused]);
    assert_eq!(answer(&target, NQN, HOST), AskedForKey);
    assert_eq!(target.ask("status").succeeds().text().matches("LOCKED OUT").count(), 3);
    let check = || farblockd("check --config").arg(target.config_file());
    check().fails();

    // They stand in the way of no other change, and each can be mended by itself.
    target.ask("reload").succeeds().says(&["locked out"]);
    for line in [
        format!("remove {SECOND} a,b"),
        format!("remove {SECOND} *"),
        format!("add {SECOND} {HOST}"),
    ] {
        target.ask(format!("host {line}")).succeeds();
    }
    assert_eq!(answers(), [AskedForKey, LetIn, Refused, Refused]);
    check().succeeds();
}

#[test]
fn a_list_or_a_wildcard_is_never_taken_for_a_name_and_a_byte_order_mark_is_no_part_of_one() {
    let target = two_subsystems(&host(&format!("\u{feff}{HOST}"), ""), "").start();
    target.ask(format!("host add {SECOND} \u{feff}{HOST}")).succeeds();
    assert_eq!([NQN, SECOND].map(|it| answer(&target, it, HOST)), [LetIn, LetIn]);

    let file = target.config_file();
    let text = fs::read_to_string(&file).unwrap();
    for (name, words) in [("a,b", "a list"), ("nqn.a nqn.b", "a list"), ("*", "in full")] {
        for line in ["serve /nowhere --allow-host", "serve /nowhere --allow-any-host --nqn"] {
            farblockd(line).arg(name).output().exited(2).says(&[words]);
        }
        for line in [&format!("host add {NQN}"), "subsystem add"] {
            target.ask(line).arg(name).output().exited(2).says(&[words]);
        }
        target.ask(format!("host remove {NQN}")).arg(name).fails().says(&[words]);
        for old in [HOST, SECOND] {
            fs::write(&file, text.replace(old, name)).unwrap();
            target.ask("reload").fails().says(&[words]);
        }
        fs::write(&file, &text).unwrap();
    }
    farblockd("serve /nowhere --allow-host ALL").output().exited(2).says(&["--allow-any-host"]);
}

#[test]
fn a_host_is_disconnected_from_all_subsystems_at_once() {
    let hosts = host(HOST, "") + &host(OTHER_HOST, "");
    let target = two_subsystems(&hosts, &hosts).start();
    let [mut own, mut others] = [HOST, OTHER_HOST]
        .map(|name| [NQN, SECOND].map(|nqn| raw_host(&target, nqn, name).connect()));
    let line = format!("host disconnect --all-subsystems {HOST}");
    assert_eq!(target.ask(format!("{line} --dry-run")).succeeds().text().lines().count(), 2);
    assert!(own.iter_mut().all(|it| it.status().ready()));
    assert_eq!(target.ask(line).succeeds().text().lines().count(), 2);
    assert!(own.iter_mut().all(|it| it.admin.next_reply().is_none()));
    assert!(others.iter_mut().all(|it| it.status().ready()));
    target.ask("host disconnect --all-subsystems typo").fails().says(&["there is no host typo"]);
    target.ask(format!("host disconnect {NQN}")).output().exited(2);
}

/// A node of `pair` with this list of hosts and these namespaces.
fn node(pair: &Pair, number: u16, hosts: &str, ids: &[u32]) -> Target {
    let head = listing(number, hosts);
    Serve::config(&(head + &String::from_iter(ids.iter().map(|&id| pair.namespace(id))))).start()
}

/// Two nodes with the same hosts, of which the first is active.
fn alike(pair: &Pair, hosts: &str) -> [Target; 2] {
    let nodes = [1, 2].map(|number| node(pair, number, hosts, &[1, 2]));
    nodes[0].ask("promote --init").succeeds();
    nodes
}

/// Runs the command with which the status says to allow the one thing that is withheld.
#[track_caller]
fn allow(target: &Target) {
    let withheld = || target.status()["subsystems"][0]["withheld"].as_array().unwrap().clone();
    let [reason] = &withheld()[..] else { panic!("{:?}", withheld()) };
    let reason = reason.as_str().unwrap();
    assert!(target.ask("status").succeeds().text().contains(reason));
    let line = reason.split("`farblockd ").nth(1).unwrap().trim_end_matches('`');
    assert!(target.ask(format!("{line} --dry-run")).succeeds().text().contains("go by this"));
    assert_eq!(withheld().len(), 1);
    target.ask(line).succeeds();
    assert!(withheld().is_empty());
}

fn read_code(host: &mut Sharer, id: u32) -> u16 {
    host.queue.execute(command(0x02, id, &[]), Data::Expect(512)).code()
}

#[test]
fn a_host_that_was_removed_on_one_node_stays_out_until_it_is_added_again() {
    let pair = Pair::new();
    let [mut first, mut second] = alike(&pair, &(host(HOST, "") + &host(OTHER_HOST, "")));
    let [mut removed, mut kept] =
        ["host", "other-host"].map(|it| Sharer::connect(second.tcp(), it));
    first.ask(format!("host remove {NQN} {HOST}")).succeeds();
    first.kill();
    second.ask("promote --dry-run").succeeds().says(&[HOST, "shut out"]);
    assert_eq!(answer(&second, NQN, HOST), LetIn);
    second.ask("promote").succeeds().says(&[HOST, "shut out"]);
    assert!(removed.queue.next_reply().is_none());
    assert_eq!(read_code(&mut kept, 1), 0);

    for line in [
        "reload".into(),
        "promote --init".into(),
        format!("host limit {NQN} {HOST} --max-iops 999"),
    ] {
        second.ask(&line).succeeds();
        assert_eq!(answer(&second, NQN, HOST), Refused, "{line}");
    }
    second.kill();
    second.restart_as_changed();
    second.ask("promote").succeeds();
    assert_eq!(answer(&second, NQN, HOST), Refused);

    allow(&second);
    assert_eq!(read_code(&mut Sharer::connect(second.tcp(), "host"), 1), 0);
    // The admission record never lets in a host that the node's own configuration lacks.
    first.restart_as_changed();
    switch(&second, &first);
    assert_eq!(answer(&first, NQN, HOST), Refused);
    first.ask(format!("host add {NQN} {HOST}")).succeeds();
    assert_eq!(switch(&first, &second), "");
    assert_eq!(answer(&second, NQN, HOST), LetIn);
}

#[test]
fn a_limit_that_was_set_on_one_node_holds_on_the_other() {
    let pair = Pair::new();
    let [first, second] = alike(&pair, &host(HOST, ""));
    let mut host = Sharer::connect(second.tcp(), "host");
    first.ask(format!("host add {NQN} {HOST} --namespaces 1 --read-only")).succeeds();
    assert!(switch(&first, &second).contains("may only read namespace 1"));
    let mut codes = || {
        [read_code(&mut host, 1), read_code(&mut host, 2), host.queue.write(0, &[1; 512]).code()]
    };
    assert_eq!(codes(), [0, INVALID_NAMESPACE, WRITE_PROTECTED]);
    second.ask(format!("host add {NQN} {HOST} --read-write")).succeeds();
    assert_eq!(codes(), [0, INVALID_NAMESPACE, 0]);
    allow(&second);
    assert_eq!(codes(), [0; 3]);
}

#[test]
fn a_key_that_was_changed_on_one_node_opens_neither_and_is_not_in_the_record() {
    let (pair, scratch) = (Pair::new(), Scratch::new());
    let [old, new] = [(); 2].map(|()| Key::generate(None).reveal());
    let [own, stale, leaked] = ["own", "stale", "leaked"].map(|it| scratch.private_file(it, &old));
    let [first, second] =
        [(1, &own), (2, &stale)].map(|(at, key)| node(&pair, at, &keyed(key), &[1]));
    let read = |node: &Target, key: &str| {
        farblock(format!("read {}/{NQN}/1 --dhchap-key-file {key}", node.tcp())).output()
    };
    first.ask("promote --init").succeeds();
    fs::write(&own, &new).unwrap();
    first.ask("reload").succeeds();
    let stored = String::from_utf8_lossy(&fs::read(pair.0.path("held1")).unwrap()).into_owned();
    assert!(stored.contains(HOST) && [&old, &new].iter().all(|key| !stored.contains(&key[10..20])));

    assert!(switch(&first, &second).contains("Copy its key file here"));
    assert_eq!(answer(&second, NQN, HOST), ToldToWait);
    assert_eq!(switch(&second, &first), "");
    read(&first, &own).exited(0);
    switch(&first, &second);
    fs::write(&stale, &new).unwrap();
    second.ask("reload").succeeds();
    read(&second, &own).exited(0);
    read(&second, &leaked).exited(1).says(&["refused this host's key"]);

    // The active node can change it again.
    new_key(&scratch, "stale");
    second.ask("reload").succeeds();
    read(&second, &stale).exited(0);
}

#[test]
fn a_node_that_asks_for_less_proof_than_the_last_does_not_keep_its_hosts() {
    let (pair, scratch) = (Pair::new(), Scratch::new());
    let hosts = keyed(&new_key(&scratch, "key")) + &host(OTHER_HOST, "");
    let first = node(&pair, 1, &hosts, &[1, 2]);
    first.ask("promote --init").succeeds();
    let keyless = node(&pair, 2, &(host(HOST, "") + &host(OTHER_HOST, "")), &[1, 2]);
    for other in [keyless, pair.node(2)] {
        let mut impostor = Sharer::connect(other.tcp(), "host");
        switch(&first, &other);
        assert!(impostor.queue.next_reply().is_none());
        let answers = || [HOST, OTHER_HOST, "stranger"].map(|name| answer(&other, NQN, name));
        assert_eq!(answers(), [ToldToWait, LetIn, Refused]);
        assert_eq!(switch(&other, &first), "");
        assert_eq!(answer(&other, NQN, HOST), LetIn);
    }
    let open = pair.node(2);
    switch(&first, &open);
    allow(&open);
    assert_eq!(answer(&open, NQN, "stranger"), LetIn);
}

#[test]
fn a_namespace_that_only_one_node_has_is_reported_and_the_rest_is_promoted() {
    let pair = Pair::new();
    let [first, second] =
        [(1, &[1, 2][..]), (2, &[1])].map(|(at, ids)| node(&pair, at, &host(HOST, ""), ids));
    first.ask("promote --init").succeeds();
    assert!(switch(&first, &second).contains("served namespace 2"));
    assert_eq!(read_code(&mut Sharer::connect(second.tcp(), "host"), 1), 0);

    let mut host = Sharer::connect(first.tcp(), "host");
    assert!(switch(&second, &first).contains("namespace 2 is not served"));
    for line in ["reload", "promote"] {
        first.ask(line).succeeds();
        assert_eq!([1, 2].map(|id| read_code(&mut host, id)), [0, INVALID_NAMESPACE]);
    }
    allow(&first);
    assert_eq!([1, 2].map(|id| read_code(&mut host, id)), [0, 0]);

    // Its volumes may be deleted once the active node has let go of them.
    switch(&first, &second);
    ["data2", "held2"].iter().for_each(|it| fs::remove_file(pair.0.path(it)).unwrap());
    assert!(switch(&second, &first).contains("does not exist"));
    first.ask(format!("namespace add {NQN} {}", pair.0.path("data2"))).fails();
    assert_eq!([1, 2].map(|id| read_code(&mut host, id)), [0, INVALID_NAMESPACE]);
}

#[test]
fn any_one_copy_of_the_record_counts_and_none_at_all_is_only_reported() {
    let pair = Pair::new();
    let [first, second] = alike(&pair, &host(HOST, ""));
    // As the first release left them.
    let drop_record = |name| {
        let file = fs::File::options().write(true).open(pair.0.path(name)).unwrap();
        file.set_len(68 * KIB as u64).unwrap();
    };
    first.ask(format!("host remove {NQN} {HOST}")).succeeds();
    drop_record("held1");
    switch(&first, &second);
    assert_eq!(answer(&second, NQN, HOST), Refused);

    second.ask("demote").succeeds();
    ["held1", "held2"].into_iter().for_each(drop_record);
    second.ask("promote").succeeds().says(&["no admission record"]);
    assert_eq!(read_code(&mut Sharer::connect(second.tcp(), "host"), 1), 0);
}

#[test]
fn a_revocation_that_cannot_be_recorded_holds_and_is_no_success() {
    let pair = Pair::new();
    let [first, second] = alike(&pair, &host(HOST, ""));
    let rename = |from: &str, to: &str| {
        let path = |name, id| pair.0.path(&format!("{name}{id}"));
        (1..=2).for_each(|id| fs::rename(path(from, id), path(to, id)).unwrap());
    };
    rename("held", "aside");
    first.ask(format!("host remove {NQN} {HOST}")).fails().says(&["has been made", "not saved"]);
    assert_eq!(answer(&first, NQN, HOST), Refused);
    first.ask("reload").succeeds().says(&["not saved"]);
    rename("aside", "held");
    first.ask("reload").succeeds();
    switch(&first, &second);
    assert_eq!(answer(&second, NQN, HOST), Refused);
}
