//! Taking a namespace away from a host that depends on it.

use std::fs;

use farblock_tests::raw::Sharer;
use farblock_tests::{HOST, NQN, OTHER_HOST, Serve, Signal, Target, wait_until};

const WRITE_EXCLUSIVE: u8 = 1;

const FIRST: &str = "[[subsystem.namespace]]\nid = 1\nmemory = '1M'\n";

/// Namespaces 1 and 2, for [`HOST`] and [`OTHER_HOST`].
fn start() -> Target {
    Serve::config(&format!(
        "[[subsystem]]\nnqn = '{NQN}'\nhost = [{{ nqn = '{HOST}' }}, {{ nqn = '{OTHER_HOST}' }}]\n\
         {FIRST}[[subsystem.namespace]]\nid = 2\nmemory = '1M'\n"
    ))
    .start()
}

/// The ways to take namespace 1 from [`HOST`].
fn removals() -> [String; 4] {
    [
        format!("namespace remove {NQN} 1"),
        format!("subsystem remove {NQN}"),
        format!("host add {NQN} {HOST} --namespaces 2"),
        format!("host add {NQN} {HOST} --namespaces none"),
    ]
}

fn edit(target: &Target, from: &str, to: &str) {
    let file = target.config_file();
    fs::write(&file, fs::read_to_string(&file).unwrap().replace(from, to)).unwrap();
}

#[test]
fn a_namespace_that_is_reserved_or_in_use_is_taken_away_only_by_force() {
    let uses: [(fn(&mut Sharer), _, _); 3] = [
        (|host| _ = host.queue.read(0, 512).result(), "is reading", false),
        (|host| _ = host.queue.write(0, &[1; 512]).result(), "has written", true),
        (
            |host| assert_eq!([host.register(7), host.acquire(7, WRITE_EXCLUSIVE)], [0, 0]),
            "has reserved",
            true,
        ),
    ];
    for ((use_it, words, needs_to_write), forced) in uses.into_iter().zip(removals()) {
        let target = start();
        let text = fs::read_to_string(target.config_file()).unwrap();
        let mut host = Sharer::connect(target.tcp(), "host");
        for line in removals() {
            target.ask(line + " --dry-run").succeeds();
        }
        use_it(&mut host);
        for line in removals().into_iter().flat_map(|it| [it.clone() + " --dry-run", it]) {
            target.ask(line).fails().says(&["namespace 1 of", HOST, words, "--force"]);
        }
        let read_only = target.ask(format!("host add {NQN} {HOST} --read-only --dry-run"));
        match needs_to_write {
            true => read_only.fails().says(&["the right to write to namespace 1", HOST]),
            false => read_only.succeeds(),
        };
        assert_eq!(fs::read_to_string(target.config_file()).unwrap(), text);

        // None of these takes anything that is used.
        target.ask(format!("host add {NQN} {HOST} --namespaces 1")).succeeds();
        target.ask(format!("host add {NQN} {OTHER_HOST} --namespaces none")).succeeds();
        target.ask(format!("namespace remove {NQN} 2")).succeeds();
        target.ask(format!("host remove {NQN} {HOST} --dry-run")).succeeds();
        target.ask(forced + " --force").succeeds().says(&["this takes namespace 1", HOST]);
    }
}

#[test]
fn a_reload_takes_nothing_from_a_host_that_stays_and_may_revoke_any() {
    let mut target = start();
    let mut host = Sharer::connect(target.tcp(), "host");
    host.queue.write(0, &[1; 512]).result();
    edit(&target, FIRST, "");
    target.ask("reload").fails().says(&["namespace 1 of", HOST, "--force"]);
    target.process.signal(Signal::HUP);
    target
        .process
        .wait_for_log(|log| (log.matches("reload is refused").count() == 2).then_some(()));
    assert_eq!(host.queue.read(0, 512).into_data(), [1; 512]);

    edit(&target, &format!("{{ nqn = '{HOST}' }},"), "");
    target.ask("reload").succeeds();
    assert!(host.queue.next_reply().is_none());

    let target = start();
    let mut host = Sharer::connect(target.tcp(), "host");
    host.queue.write(0, &[1; 512]).result();
    edit(&target, FIRST, "");
    target.ask("reload --force").succeeds().says(&["this takes namespace 1", HOST]);
    assert_eq!(host.queue.read(0, 512).code(), 0x0b);
}

#[test]
fn a_reservation_counts_while_its_holder_is_away_and_earlier_writes_do_not() {
    let target = start();
    let leave = |host: Sharer| {
        drop(host);
        target.ask(format!("host disconnect {NQN} {HOST}")).succeeds();
        wait_until("the host to be gone", || target.controllers().is_empty());
    };
    let mut host = Sharer::connect(target.tcp(), "host");
    host.queue.write(0, &[1; 512]).result();
    leave(host);
    target.ask(format!("namespace remove {NQN} 1 --dry-run")).succeeds();

    let mut host = Sharer::connect(target.tcp(), "host");
    assert_eq!([host.register(7), host.acquire(7, WRITE_EXCLUSIVE)], [0, 0]);
    leave(host);
    let registrants =
        &target.status()["subsystems"][0]["namespaces"][0]["reservations"]["registrants"];
    let id = registrants[0]["host_id"].as_str().unwrap();
    for line in removals() {
        target.ask(line).fails().says(&[id, "has reserved", "--force"]);
    }
    // A host that is connected under another ID is not the holder.
    let _other = Sharer::connect(target.tcp(), "other-host");
    target.ask(format!("host add {NQN} {OTHER_HOST} --namespaces 2")).succeeds();
    target.ask(format!("host remove {NQN} {HOST}")).succeeds();
}

#[test]
fn a_mistyped_subsystem_is_a_failure_and_a_repeated_removal_is_not() {
    let target = start();
    for line in [
        "subsystem remove typo".to_owned(),
        "namespace remove typo 1".to_owned(),
        "namespace remove typo 1 --forget".to_owned(),
        format!("host remove typo {HOST}"),
    ] {
        target.ask(line).fails().says(&["there is no subsystem typo"]);
    }
    for line in [
        format!("host remove {NQN} {HOST}"),
        format!("namespace remove {NQN} 1"),
        format!("subsystem remove {NQN}"),
    ] {
        target.ask(&line).succeeds();
        target.ask(&line).succeeds().says(&["there was no"]);
    }
    target.ask(format!("host remove {NQN} {HOST}")).fails().says(&["there is no subsystem"]);
    target.ask(format!("namespace remove {NQN} 2 --forget")).succeeds();
}
