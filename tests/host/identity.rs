//! Identifiers survive restarts, and never move to other data.

use std::collections::BTreeSet;
use std::fs;

use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::identity::identifiers;
use farblock_tests::{MIB, NQN, Scratch, Serve, Target, farblock};

#[test]
fn identifiers_are_unique_and_the_same_after_a_kill() {
    let scratch = Scratch::new();
    let namespace = |id, name| {
        format!("[[subsystem.namespace]]\nid = {id}\npath = '{}'\n", scratch.file(name, [0; 4096]))
    };
    let subsystem = |name| format!("[[subsystem]]\nnqn = '{name}'\nallow_any_host = true\n");
    let config = [
        subsystem("a"),
        namespace(1, "a1"),
        namespace(2, "a2"),
        subsystem("b"),
        namespace(1, "b1"),
    ];
    let mut target = Serve::config(&config.concat()).start();
    let all = |target: &Target| {
        ["a/1", "a/2", "b/1"].map(|name| identifiers(&format!("{}/{name}", target.tcp())))
    };

    let before = all(&target);
    let distinct = |field: usize| BTreeSet::from_iter(before.iter().map(|it| &it[field])).len();
    assert_eq!([1, 2, 3].map(distinct), [2, 3, 3]);
    target.kill();
    target.restart();
    assert_eq!(all(&target), before);
}

#[test]
fn a_generated_nqn_and_a_created_file_are_kept() {
    let scratch = Scratch::new();
    let file = scratch.path("new");
    let mut target = Serve::arguments(&format!("{file} --size 2M --allow-any-host")).start();
    assert_eq!(fs::metadata(&file).unwrap().len(), 2 << 20);
    let (before, data) = (identifiers(target.tcp()), pattern(1, 2 * MIB));
    farblock(format!("write {}", target.tcp())).input(&data).succeeds();

    target.kill();
    target.restart();
    assert_eq!(identifiers(target.tcp()), before);
    assert_same(&farblock(format!("read {}", target.tcp())).succeeds().stdout, &data);
}

#[test]
fn memory_gets_new_identifiers_unless_they_are_configured() {
    let uuid = "6f1c1f0e-8d1b-4c55-9a55-0123456789ab";
    let second = format!("[[subsystem.namespace]]\nid = 2\nmemory = '1M'\nuuid = '{uuid}'");
    let mut target = Serve::namespace(&format!("memory = '1M'\n{second}")).start();
    let both =
        |target: &Target| [1, 2].map(|id| identifiers(&format!("{}/{NQN}/{id}", target.tcp())));
    let [fresh, configured] = both(&target);
    assert_eq!(configured[2], uuid);

    target.kill();
    target.restart();
    let after = both(&target);
    assert!(after[0][2] != fresh[2] && after[0][3] != fresh[3]);
    assert_eq!(after[1], configured);
}

#[test]
fn a_path_that_leads_to_another_file_is_refused() {
    let scratch = Scratch::new();
    let (file, aside) = (scratch.file("disk", [1; 4096]), scratch.path("aside"));
    let serve = Serve::path(&file);
    let before = identifiers(serve.start().tcp());

    fs::rename(&file, &aside).unwrap();
    fs::write(&file, [2; 4096]).unwrap();
    serve.refused().says(&[&file, "different"]);
    fs::rename(&aside, &file).unwrap();
    assert_eq!(identifiers(serve.start().tcp()), before);
}

#[test]
fn a_block_size_other_than_the_recorded_one_is_refused() {
    let scratch = Scratch::new();
    let file = scratch.file("disk", vec![0; MIB]);
    let with = |size| Serve::namespace(&format!("path = '{file}'\nblock_size = {size}"));
    let first = with(4096);
    first.start().stop();
    with(512).after(&first).start().offline(0).says(&["block", "512", "4096"]);
}

#[test]
fn a_namespace_id_is_never_chosen_twice() {
    let scratch = Scratch::new();
    let mut target = Serve::namespace("memory = '1M'").start();
    let add = |target: &Target, what: &str| {
        let added = target.ask(format!("namespace add {NQN} {what} --json")).succeeds().json();
        added["namespace"]["id"].as_u64().unwrap()
    };
    target.ask(format!("namespace remove {NQN} 1")).succeeds();
    assert_eq!(add(&target, &format!("{} --size 1M", scratch.path("disk"))), 2);
    target.ask(format!("namespace remove {NQN} 2 --forget")).succeeds();
    assert_eq!(add(&target, "--memory 1M"), 3);
    target.ask(format!("subsystem remove {NQN} --forget")).succeeds();
    target.kill();
    target.restart_as_changed();
    target.ask(format!("subsystem add {NQN}")).succeeds();
    assert_eq!(add(&target, "--memory 1M"), 4);
    assert_eq!(add(&target, "--memory 1M --id 65536"), 65536);
    assert_eq!(add(&target, "--memory 1M"), 5);
}
