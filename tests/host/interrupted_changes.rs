//! A daemon that dies in the middle of a change, or has no room for one.

use std::fs;

use farblock_tests::fixtures::interrupted_changes::{active, namespaces, table};
use farblock_tests::{KIB, NQN, Scratch, Serve, Target, farblockd, run, sh, wait_until};

/// One namespace of 64 KiB, in a configuration file that is longer than `padding`.
fn start(scratch: &Scratch, padding: usize) -> (Serve, Target) {
    let (path, comment) = (scratch.path("disk"), "#".repeat(padding));
    let serve = Serve::namespace(&format!("path = '{path}'\nsize = '64K'\n{comment}"));
    let target = serve.start();
    (serve, target)
}

/// Has the kernel kill the daemon when `line` first makes it write beyond `limit` in any file.
fn dies_in(target: &mut Target, line: &str, limit: usize) {
    run(format!("prlimit --pid {} --fsize={limit} --core=0", target.process.id())).succeeds();
    target.ask(line).fails();
    assert_eq!(target.process.wait().status.code(), None, "it was not killed");
    farblockd("check --config").arg(target.config_file()).succeeds();
    target.restart_as_changed();
}

#[test]
fn the_next_start_undoes_a_change_that_the_configuration_does_not_have() {
    let scratch = Scratch::new();
    let (serve, mut target) = start(&scratch, 256 * KIB);
    let (new, copy) = (scratch.path("new"), scratch.file("copy", [0; 64 * KIB]));
    let files = || {
        let (state, data) = (serve.state_dir(), scratch.path(""));
        sh(format!("find {state} {data} -type f -printf '%p %s\\n' | grep -v history | sort"))
            .text()
    };
    let (files_before, before) = (files(), namespaces(&target));
    let add = format!("namespace add {NQN} {new} --size 32K");
    // At the new file, at its reservations, and at the configuration, which comes last.
    for (line, limit) in [
        (add.clone(), 16),
        (add.clone(), 48),
        (add.clone(), 200),
        (format!("namespace resize {NQN} 1 128K"), 200),
        (format!("namespace resize {NQN} 1 32K --allow-shrink"), 200),
        (format!("adopt {NQN} 1 {copy} --keep-identifiers"), 200),
        (format!("adopt {NQN} 1 {copy}"), 200),
    ] {
        dies_in(&mut target, &line, limit * KIB);
        assert_eq!(
            (files(), namespaces(&target)),
            (files_before.clone(), before.clone()),
            "{line}"
        );
    }
    target.ask(add).succeeds();
}

#[test]
fn the_next_start_finishes_a_shrink_that_the_configuration_has() {
    let scratch = Scratch::new();
    let (_, mut target) = start(&scratch, 0);
    // The reservation store is written between the configuration and the file.
    dies_in(&mut target, &format!("namespace resize {NQN} 1 32K --allow-shrink"), 16 * KIB);
    target.process.logs(&["finishing the change"]);
    assert_eq!(fs::metadata(scratch.path("disk")).unwrap().len(), 32 << 10);
    assert_eq!(namespaces(&target)[0]["size_bytes"], 32 * KIB);
}

#[test]
fn what_fits_under_the_descriptor_limit_is_served_and_no_more_is_added() {
    let scratch = Scratch::new();
    let tables = String::from_iter((2..=150).map(|id| table(id, &scratch.path(&id.to_string()))));
    let limited = ["prlimit", "--nofile=256"];
    let keys = format!("path = '{}'\nsize = '8K'\n{tables}", scratch.path("1"));
    let target = Serve::namespace(&keys).through(&limited).start();
    let served = active(&target);
    assert!((8..128).contains(&served), "{served} are served");
    target.offline(served).says(&["limit of 256 open files"]);
    let program = farblock_tests::binaries().join("farblockd");
    let check = run(limited.join(" ")).arg(program).args(["check", "--config"]);
    let refused = format!("{}:", scratch.path(&(served + 1).to_string()));
    check.arg(target.config_file()).fails().says(&[&refused, "limit of 256 open files"]);
    farblock_tests::raw::Sharer::connect(target.tcp(), "host").queue.read(0, 4096).result();

    let add = format!("namespace add {NQN} {} --size 8K", scratch.path("more"));
    target.ask(add).fails().says(&["limit of 256 open files"]);
    assert!(!fs::exists(scratch.path("more")).unwrap());
}

#[test]
fn a_state_folder_that_refuses_a_save_keeps_only_new_namespaces_offline() {
    let scratch = Scratch::new();
    let (serve, mut target) = start(&scratch, 0);
    target.stop();
    sh(format!("cd {}/subsystems; mkdir $(ls).new", serve.state_dir()));
    let more = table(2, &scratch.path("new")) + "[[subsystem.namespace]]\nid = 3\nmemory = '1M'";
    sh(format!("echo \"{more}\" >> {}", target.config_file()));
    target.restart_as_changed();
    target.offline(1).says(&["cannot be recorded"]);
    assert_eq!(active(&target), 2);
    target.ask(format!("namespace remove {NQN} 3")).succeeds();
    sh(format!("rmdir {}/subsystems/*.new", serve.state_dir()));
    wait_until("the new namespace", || active(&target) == 2);
    let added = target.ask(format!("namespace add {NQN} --memory 1M --json")).succeeds().json();
    assert_eq!(added["namespace"]["id"], 4, "3 was used, though that could not be saved");
}
