//! Listeners that are offline, that serve discovery alone, or that serve only some subsystems.

use std::fs;

use farblock_nvme::Status;
use farblock_nvme::fabrics::ANY_CONTROLLER;
use farblock_tests::fixtures::monitoring::{FREE_PORT, metric};
use farblock_tests::{HOST, NQN, OTHER_HOST, Serve, Target, farblock, farblock_as, raw};

/// No machine has this address, and nothing is sent to it.
const MISSING: &str = "tcp://[2001:db8:fa2b::1]:4420";

fn subsystem(nqn: &str, keys: &str) -> String {
    format!("[[subsystem]]\nnqn = '{nqn}'\n{keys}\nnamespace = [{{ id = 1, memory = '1M' }}]\n")
}

fn listener(target: &Target, index: usize) -> String {
    target.status()["listeners"][index]["address"].as_str().unwrap().to_owned()
}

/// The addresses at which discovery at `address` lists `nqn`.
fn listed(address: &str, nqn: &str) -> Vec<String> {
    let text = farblock(format!("discover {address}")).succeeds().text();
    let words = text.lines().filter(|line| line.contains(nqn)).flat_map(str::split_whitespace);
    let addresses = words.filter(|word| word.starts_with("tcp://"));
    addresses.map(|it| it.trim_end_matches(nqn).trim_end_matches('/').to_owned()).collect()
}

#[test]
fn a_listener_without_its_address_is_offline_and_the_others_serve() {
    let config = format!(
        "{FREE_PORT}\n[[listener]]\naddress = '{MISSING}'\n{}",
        subsystem(NQN, "allow_any_host = true")
    );
    let mut target = Serve::config(&config).start();
    farblock(format!("info {}/{NQN}/1", target.tcp())).succeeds();
    target.process.logs(&[MISSING, "offline", "no such address"]);
    assert!(target.ask("status").succeeds().text().contains(&format!("{MISSING} is OFFLINE")));
    let offline = |address| metric(&target, "farblock_listener_offline", &[address]);
    assert_eq!([offline(MISSING), offline(target.tcp())], [1.0, 0.0]);

    let text = fs::read_to_string(target.config_file()).unwrap();
    fs::write(
        target.config_file(),
        text.replace(FREE_PORT, "metrics_address = '[2001:db8:fa2b::1]:9442'"),
    )
    .unwrap();
    target.ask("reload").succeeds();
    target.ask(format!("listener remove {MISSING}")).succeeds();
    target.ask(format!("listener add {MISSING}")).succeeds().says(&["no such address"]);
    let only = Serve::arguments("missing --size 1M --allow-any-host").listen(&[MISSING]);
    let folder = farblock_tests::Scratch::new();
    only.command().within(folder.path("")).output().exited(1).says(&[MISSING, "no such address"]);
}

#[test]
fn a_listener_that_does_not_resolve_is_offline_at_a_start_and_refused_in_a_change() {
    // The resolver fails a zone without asking any name server.
    let [late, mistyped] = [1, 2].map(|it| format!("tcp://[fe80::1%nowhere{it}]:4420"));
    let open = subsystem(NQN, "allow_any_host = true");
    let mut target =
        Serve::config(&format!("{FREE_PORT}\n[[listener]]\naddress = '{late}'\n{open}")).start();
    target.process.logs(&[&late, "offline", "cannot find"]);
    assert_eq!(metric(&target, "farblock_listener_offline", &[&late]), 1.0);
    for flags in ["", "--dry-run"] {
        target.ask(format!("listener add {mistyped} {flags}")).fails().says(&["cannot find"]);
        target.ask(format!("listener add tcp://127.0.0.1:0 {flags}")).succeeds();
    }
    assert!(target.ask("status").succeeds().text().contains(&format!("{late} is OFFLINE")));
    farblock(format!("info {}/{NQN}/1", listener(&target, 2))).succeeds();
    target.ask(format!("listener remove {late}")).succeeds();
    assert_eq!(listener(&target, 0), target.tcp());
    Serve::arguments("disk --size 1M --allow-any-host").listen(&[&late]).refused();
}

#[test]
fn a_listener_for_discovery_leads_to_the_others_and_is_no_path_itself() {
    let target = Serve::namespace("memory = '1M'").start();
    target.ask("listener add tcp://127.0.0.1:0 --discovery-only --tos 0x68").succeeds();
    let discovery = listener(&target, 1);
    assert!(target.ask("status").succeeds().text().contains("for discovery only, tos 104"));
    assert_eq!(listed(&discovery, NQN), [target.tcp()]);

    let (_, reply) = raw::Host::new(&discovery).try_connect(ANY_CONTROLLER, 0, 32);
    assert_eq!(reply.status().kind(), Status::CONNECT_INVALID_PARAMETERS);
    assert_eq!(target.status()["incidents"]["refusals"], 1);
    for location in [discovery.clone(), format!("{discovery}/{NQN}/1")] {
        let info = farblock(format!("info {location} --json")).succeeds().json();
        assert_eq!(info["paths"].as_array().unwrap().len(), 1, "{info}");
        assert_eq!(info["paths"][0]["address"], target.tcp());
    }
    let last = target.ask(format!("listener remove {}", target.tcp()));
    last.fails().says(&["all are for discovery only"]);
}

#[test]
fn a_subsystem_is_found_and_served_only_at_its_own_listeners() {
    let [first, second] = ["tcp://127.0.0.1:0", "tcp://127.0.0.2:0"];
    let limit = |address| format!("allow_any_host = true\nlisteners = ['{address}']");
    let config = subsystem(NQN, &limit(first)) + &subsystem("everywhere", "allow_any_host = true");
    let target = Serve::config(&config).listen(&[first, second]).start();
    let bound = [listener(&target, 0), listener(&target, 1)];
    let admits = |address: &String| {
        raw::Host::new(address).try_connect(ANY_CONTROLLER, 0, 32).1.status().is_success()
    };
    assert_eq!(listed(&bound[1], NQN), bound[..1]);
    assert_eq!(listed(&bound[1], "everywhere"), bound);
    assert_eq!(bound.each_ref().map(admits), [true, false]);
    target.ask(format!("listener remove {first}")).fails().says(&["listeners", first]);

    let controller = raw::Host::new(&bound[0]).connect();
    let mut queue = controller.queue(1, 8);
    let text = fs::read_to_string(target.config_file()).unwrap();
    fs::write(target.config_file(), text.replace(&limit(first), &limit(second))).unwrap();
    assert!(target.ask("reload").succeeds().text().contains(&format!("at {second} only")));
    assert!(queue.next_reply().is_none());
    assert_eq!(bound.each_ref().map(admits), [false, true]);
}

#[test]
fn a_host_that_discovery_offers_nothing_is_logged_and_counted() {
    let mut target =
        Serve::config(&subsystem(NQN, &format!("host = [{{ nqn = '{HOST}' }}]"))).start();
    farblock(format!("discover {}", target.tcp())).succeeds();
    assert_eq!(target.status()["incidents"]["empty_discoveries"], 0);
    farblock_as(OTHER_HOST, format!("info {}", target.tcp())).fails();
    target.process.logs(&["discovery offers nothing", OTHER_HOST, "host add"]);
    assert_eq!(target.status()["incidents"]["empty_discoveries"], 1);
}

#[test]
fn a_namespace_is_added_as_people_type_it() {
    let target = Serve::config(&subsystem(NQN, "allow_any_host = true")).start();
    let line = format!("namespace add {NQN} --memory 3.84MB --write-cache write-back");
    // 3.84 * 2**20 is 7864.32 blocks of 512 bytes.
    assert!(target.ask(line).succeeds().text().contains("3.84 MiB (4026368 bytes)"));
    assert_eq!(target.status()["subsystems"][0]["namespaces"][1]["write_cache"], "back");
}
