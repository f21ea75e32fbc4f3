//! Backing files that change under the target, or between two of its runs.

use std::fs;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::fixtures::backing_files::{epoch, epoch_at, first};
use farblock_tests::raw::{Data, Sharer, block_command, command};
use farblock_tests::{
    KIB, MIB, NQN, Scratch, Serve, Signal, Target, farblockd, sh, wait_for, wait_until,
};

const INACCESSIBLE: u16 = 0x302;

/// A file of ones as namespace 1, beside memory as namespace 2.
fn file_target() -> (Scratch, String, Serve) {
    let scratch = Scratch::new();
    let path = scratch.file("disk", vec![1; MIB]);
    let keys = format!("path = '{path}'\nblock_size = 512\nwrite_cache = 'back'");
    let serve =
        Serve::namespace(&format!("{keys}\n[[subsystem.namespace]]\nid = 2\nmemory = '1M'"));
    (scratch, path, serve)
}

fn wait_until_offline(target: &Target) -> String {
    wait_for("the namespace to go offline", || first(target)["offline"].as_str().map(str::to_owned))
}

#[test]
fn a_deleted_or_replaced_file_takes_no_more_writes_and_can_be_saved_and_served_again() {
    for accident in ["rm disk", "cp disk new; mv new disk", "mv disk old; cp old disk"] {
        let (scratch, path, serve) = file_target();
        let target = serve.start();
        let (uuid, mut host) =
            (first(&target)["uuid"].take(), Sharer::connect(target.tcp(), "host"));
        host.queue.write(0, &[2; 512]).result();
        sh(format!("cd {}; {accident}", scratch.path("")));
        let reason = wait_until_offline(&target);
        assert_eq!(host.queue.write(1, &[3; 512]).code(), INACCESSIBLE, "{accident}");
        host.queue.execute(command(IoOpcode::FLUSH.0, 2, &[]), Data::None).result();
        target.ask("reload").succeeds().says(&["still offline"]);

        let commands = Vec::from_iter(reason.split('`').skip(1).step_by(2));
        sh(commands[0].replace("NEW_FILE", &scratch.path("saved")));
        fs::rename(scratch.path("saved"), &path).unwrap();
        target.ask(commands[1].strip_prefix("farblockd").unwrap()).succeeds();
        assert_eq!(host.queue.read(0, KIB).into_data(), [[2; 512], [1; 512]].concat());
        assert_eq!(first(&target)["uuid"], uuid);
    }
}

#[test]
fn a_file_that_is_moved_back_is_served_again_unaided() {
    let (scratch, _, serve) = file_target();
    let target = serve.start();
    let mut host = Sharer::connect(target.tcp(), "host");
    let before = epoch(&mut host.queue);
    sh(format!("cd {}; mv disk old; touch disk", scratch.path("")));
    wait_until_offline(&target);
    sh(format!("cd {}; mv old disk", scratch.path("")));
    wait_until("the namespace to come back", || first(&target)["offline"].is_null());
    assert_eq!(epoch(&mut host.queue), before);
}

#[test]
fn a_truncated_file_stays_offline_until_it_is_accepted_even_if_it_has_its_size_again() {
    for accident in ["truncate -s 512K disk", "truncate -s 0 disk; truncate -s 1M disk"] {
        let (scratch, _, serve) = file_target();
        let mut target = serve.start();
        let (uuid, mut host) =
            (first(&target)["uuid"].take(), Sharer::connect(target.tcp(), "host"));
        let before = epoch(&mut host.queue);
        sh(format!("cd {}; {accident}", scratch.path("")));
        assert!(wait_until_offline(&target).contains("truncated"));
        assert_eq!(host.queue.read(0, 512).code(), INACCESSIBLE, "{accident}");
        target.ask("reload").succeeds().says(&["still offline"]);
        target.kill();
        target.restart();
        target.offline(0).says(&["--keep-identifiers"]);
        target.ask(format!("adopt {NQN} 1")).fails();
        target.ask(format!("adopt {NQN} 1 --keep-identifiers")).succeeds();
        assert_ne!(epoch_at(&target), before);
        target.stop();
        target.restart();
        assert_eq!(first(&target)["uuid"], uuid);
    }
}

#[test]
fn renames_resizes_and_zeroing_are_no_fault() {
    let (scratch, path, serve) = file_target();
    let mut target = serve.start();
    let mut host = Sharer::connect(target.tcp(), "host");
    let witness = scratch.path("witness");
    target.ask(format!("namespace add {NQN} {witness} --size 1M")).succeeds();
    for size in ["2M", "512K --allow-shrink"] {
        target.ask(format!("namespace resize {NQN} 1 {size}")).succeeds();
    }
    host.queue.write(1023, &[2; 512]).result();
    host.queue.execute(block_command(IoOpcode::WRITE_ZEROES, 512, 512), Data::None).result();
    sh(format!("fallocate -p -o 0 -l 512K {path}; chmod 640 {path}; mv {path} {path}.new"));
    // By the time that the daemon misses this file, it has checked namespace 1's again.
    fs::remove_file(&witness).unwrap();
    target.process.logs(&["namespace 3", "offline"]);
    host.queue.write(0, &[2; 512]).result();

    target.process.signal(Signal::TERM);
    let stopped = target.process.wait().exited(1).says(&["deleted file of namespace 3", "lost"]);
    assert!(!stopped.stderr.contains("every write flushed"));
    sh(format!("sed -i 's|{path}|{path}.new|' {}", target.config_file()));
    target.restart_as_changed();
    assert_eq!(first(&target)["size_bytes"], 512 * KIB);
}

#[test]
fn a_start_refuses_a_file_that_has_shrunk_or_was_rewritten_under_its_hosts_unless_told() {
    let (scratch, path, _) = file_target();
    let serve = Serve::path(&path);
    let told = Serve::arguments(&format!("{path} --nqn {NQN} --allow-any-host --keep-identifiers"))
        .after(&serve);
    let change = |line: &str| sh(format!("cd {}; {line}", scratch.path("")));
    let rewrite = "echo other | dd of=disk conv=notrunc status=none";
    let mut target = serve.start();
    let uuid = first(&target)["uuid"].take();
    target.stop();
    change(rewrite);

    for (line, words) in [
        (rewrite, "rewritten"),
        ("truncate -s 512K disk", "had 1 MiB"),
        ("cp disk copy; mv copy disk", "different drive"),
    ] {
        let mut target = serve.start();
        let _host = Sharer::connect(target.tcp(), "host");
        target.stop();
        // A start that fails, here at its listener, forgets nothing.
        let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        serve.clone().listen(&[&format!("tcp://{}", taken.local_addr().unwrap())]).refused();
        change(line);
        serve.refused().says(&[&path, words, "--keep-identifiers"]);
        let mut target = told.start();
        assert_eq!(first(&target)["uuid"], uuid);
        target.stop();
    }
}

#[test]
fn a_size_never_serves_an_earlier_tenants_file() {
    let scratch = Scratch::new();
    let (path, serve) = (scratch.path("volume"), Serve::namespace("memory = '1M'"));
    let mut target = serve.start();
    let add = format!("namespace add {NQN} {path} --size 1M");
    target.ask(&add).succeeds();
    target.ask(&add).succeeds().says(&["nothing to change"]);
    sh(format!("echo secret | dd of={path} conv=notrunc status=none"));
    let refusal = [&path, "earlier tenant"];
    for flag in ["", "--forget"] {
        target.ask(format!("namespace remove {NQN} 2 {flag}")).succeeds();
        for rest in ["", "--id 2", "--dry-run"] {
            target.ask(format!("{add} {rest}")).fails().says(&refusal);
        }
        let (file, table) = (target.config_file(), "[[subsystem.namespace]]\nid = 9\nsize = '1M'");
        let text = fs::read_to_string(&file).unwrap();
        fs::write(&file, format!("{text}\n{table}\npath = '{path}'")).unwrap();
        target.ask("reload").fails().says(&refusal);
        target.stop();
        target.restart_as_changed();
        target.offline(1).says(&refusal);
        fs::write(&file, text).unwrap();
        target.ask("reload").succeeds();
    }
    target.ask(format!("namespace add {NQN} {path}")).succeeds();
}

#[test]
fn a_size_never_serves_a_file_that_changed_hands_while_the_daemon_was_stopped() {
    let scratch = Scratch::new();
    let (path, file) = (scratch.path("volume"), |target: &Target| target.config_file());
    let mut target = Serve::namespace(&format!("path = '{path}'\nsize = '1M'")).start();
    let uuid = first(&target)["uuid"].take();
    sh(format!("echo secret | dd of={path} conv=notrunc status=none"));
    let own = fs::read_to_string(file(&target)).unwrap();
    let other = own.replace(NQN, "nqn.2026-12.org.example:bob").replace("id = 1", "id = 7");
    let refusal = ["earlier tenant", "renumbered", "leave out the size"];
    let restart = |target: &mut Target, text: &str| {
        target.stop();
        fs::write(file(target), text).unwrap();
        target.restart_as_changed();
    };
    fs::write(file(&target), &other).unwrap();
    farblockd("check --config").arg(file(&target)).fails().says(&refusal);
    for _ in 0..2 {
        restart(&mut target, &other);
        target.ask("reload").succeeds();
        target.offline(0).says(&refusal);
    }
    for text in [own, other.replace("size = '1M'", "")] {
        restart(&mut target, &text);
        assert_eq!((&first(&target)["active"], &first(&target)["uuid"]), (&true.into(), &uuid));
    }
}

#[test]
fn a_volume_that_was_copied_elsewhere_is_refused_with_a_remedy_that_keeps_it() {
    let scratch = Scratch::new();
    let [old, new] = ["old", "new"].map(|name| scratch.path(name));
    let mut target = Serve::namespace(&format!("path = '{old}'\nsize = '1M'")).start();
    let uuid = first(&target)["uuid"].take();
    target.stop();
    sh(format!("echo data | dd of={old} conv=notrunc status=none; cp {old} {new}; rm {old}"));
    sh(format!("sed -i 's|{old}|{new}|' {}", target.config_file()));
    target.restart_as_changed();
    let reason = wait_until_offline(&target);
    assert!(!reason.contains("delete"), "{reason}");
    target.ask(reason.split('`').nth(1).unwrap().strip_prefix("farblockd").unwrap()).succeeds();
    assert_eq!((&first(&target)["active"], &first(&target)["uuid"]), (&true.into(), &uuid));
}

#[test]
fn enlarging_does_not_mend_a_file_that_was_truncated_while_no_daemon_ran() {
    for size in ["0", "512K"] {
        let (_scratch, path, serve) = file_target();
        let mut target = serve.start();
        target.kill();
        sh(format!("truncate -s {size} {path}"));
        target.restart();
        target.offline(0).says(&["had 1 MiB", "--keep-identifiers"]);
        sh(format!("truncate -s 1M {path}"));
        target.ask("reload").succeeds().says(&["still offline", "truncated"]);
        target.ask(format!("adopt {NQN} 1 --keep-identifiers")).succeeds();
        drop(target);

        let serve = Serve::path(&path);
        serve.start().kill();
        for (size, words) in [(size, "had 1 MiB"), ("1M", "truncated")] {
            sh(format!("truncate -s {size} {path}"));
            serve.refused().says(&[words, "--keep-identifiers"]);
        }
    }
}

#[test]
fn the_last_copy_of_a_deleted_file_is_dropped_only_by_force() {
    let (remove, adopt) = (format!("namespace remove {NQN} 1"), format!("adopt {NQN} 1"));
    for line in [&remove, &adopt, &format!("subsystem remove {NQN}")] {
        let (scratch, path, serve) = file_target();
        let target = serve.start();
        fs::rename(scratch.file("new", vec![2; MIB]), &path).unwrap();
        let reason = wait_until_offline(&target);
        let copy = reason.split('`').nth(1).unwrap();
        let text = fs::read_to_string(target.config_file()).unwrap();
        let elsewhere = text.replace(&path, &scratch.file("other", vec![3; MIB]));
        for edited in [elsewhere, text.replace("id = 1", "id = 5").replace("/disk", "/other")] {
            fs::write(target.config_file(), edited).unwrap();
            target.ask("reload --force").fails().says(&["last copy", copy]);
        }
        fs::write(target.config_file(), text).unwrap();
        target.ask(line).fails().says(&["last copy", copy, "--force"]);
        sh(copy.replace("NEW_FILE", &scratch.path("saved")));
        assert!(fs::read(scratch.path("saved")).unwrap() == vec![1; MIB]);
        target.ask(format!("{line} --force")).succeeds().says(&["no longer kept"]);
    }
}

#[test]
fn the_cache_epoch_outlasts_a_stop_and_a_kill_but_not_a_boot_after_a_kill() {
    let (_scratch, _, serve) = file_target();
    let mut target = serve.start();
    let before = epoch_at(&target);
    // A reboot changes only the boot ID that the reservation store has recorded.
    let reboot = || {
        let store = sh(format!("ls {}/reservations/*", serve.state_dir())).text();
        let mut bytes = fs::read(store.trim()).unwrap();
        if let Some(key) = bytes.windows(13).position(|it| it == b"attachment\":\"") {
            bytes[key + 13..][..8].copy_from_slice(b"00000000");
        }
        fs::write(store.trim(), bytes).unwrap();
    };
    target.kill();
    target.restart();
    assert_eq!(epoch_at(&target), before);
    target.stop();
    reboot();
    target.restart();
    assert_eq!(epoch_at(&target), before);
    target.kill();
    reboot();
    target.restart();
    assert_ne!(epoch_at(&target), before);
}

#[test]
fn the_cache_epoch_follows_a_pairs_role() {
    let (scratch, path, _) = file_target();
    let node = |number| {
        let config = format!(
            "[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\nserial = 's'\npromotable = true\n\
             controller_ids = [{number}00, {number}99]\n[[subsystem.namespace]]\nid = 1\n\
             path = '{path}'\nsize = '1M'\nblock_size = 512\nwrite_cache = 'back'\n\
             uuid = '5e1f0c52-7b0d-4c55-9d53-0a6f3c1b2d41'\nreservations = '{}'",
            scratch.path("held")
        );
        Serve::config(&config).start()
    };
    let (a, b) = (node(1), node(2));
    a.ask("promote --init").succeeds();
    let before = epoch_at(&a);
    a.ask("demote").succeeds();
    let store = fs::read(scratch.path("held")).unwrap();
    assert!(store.windows(6).any(|it| it == b"closed"), "another machine would not keep it");
    b.ask("promote").succeeds();
    assert_eq!(epoch_at(&b), before);
}
