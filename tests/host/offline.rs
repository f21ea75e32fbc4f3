//! A missing drive or damaged state takes only its own namespace offline, until it is mended.

use std::fs;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::raw::{Data, Host, Sharer, command};
use farblock_tests::{NQN, Scratch, Serve, Target, lab, sh, wait_until};
use serde_json::Value;

/// Two files, whose bytes are all 1 and all 2. The first is reserved with key 7.
struct Setup {
    scratch: Scratch,
    serve: Serve,
    uuids: [Value; 2],
}

fn uuids(target: &Target) -> [Value; 2] {
    [0, 1].map(|index| target.status()["subsystems"][0]["namespaces"][index]["uuid"].take())
}

fn first_byte(target: &Target, id: u32) -> Option<u8> {
    let controller = Host::new(target.tcp()).connect();
    let block_size =
        target.status()["subsystems"][0]["namespaces"][id as usize - 1]["block_size"].take();
    let length = block_size.as_u64().filter(|&it| it > 0).unwrap_or(4096) as usize;
    let reply =
        controller.queue(1, 8).execute(command(IoOpcode::READ.0, id, &[]), Data::Expect(length));
    reply.data.first().copied()
}

fn keys(target: &Target) -> Vec<(u64, bool)> {
    Sharer::connect(target.tcp(), "host").report().keys
}

impl Setup {
    fn new() -> Self {
        let scratch = Scratch::new();
        let [a, b] = [("a", 1), ("b", 2)].map(|(name, fill)| scratch.file(name, [fill; 8192]));
        let serve = Serve::namespace(&format!(
            "path = '{a}'\nsize = '8K'\nblock_size = 4096\n[[subsystem.namespace]]\nid = 2\npath = '{b}'"
        ));
        let target = serve.start();
        let mut host = Sharer::connect(target.tcp(), "host");
        assert_eq!([host.register(7), host.acquire(7, 1)], [0, 0]);
        Self { uuids: uuids(&target), scratch, serve }
    }

    /// Starts, and expects only the first to be offline.
    #[track_caller]
    fn start_without_first(&self, words: &[&str]) -> Target {
        let target = self.serve.start();
        target.offline(0).says(words);
        assert_eq!([first_byte(&target, 1), first_byte(&target, 2)], [None, Some(2)]);
        target
    }

    #[track_caller]
    fn assert_whole(&self, target: &Target) {
        assert_eq!((uuids(target), keys(target)), (self.uuids.clone(), vec![(7, true)]));
    }

    fn replace_first(&self, fill: u8) {
        fs::rename(self.scratch.file("draft", [fill; 8192]), self.scratch.path("a")).unwrap();
    }

    fn record_of_first(&self) -> String {
        sh(format!("grep -l {} {}/drives/*", self.uuids[0], self.serve.state_dir())).text()
    }
}

#[test]
fn a_missing_drive_is_offline_until_it_is_back() {
    let setup = Setup::new();
    let (path, aside) = (setup.scratch.path("a"), setup.scratch.path("aside"));
    fs::rename(&path, &aside).unwrap();
    let target = setup.start_without_first(&[&path, "missing", "adopt"]);
    target.ask("reload").succeeds().says(&["still offline"]);
    target.ask(format!("namespace add {NQN} --memory 1M")).succeeds();
    target.ask(format!("namespace add {NQN} {path}.typo/a --id 1")).fails();
    target.ask(format!("namespace resize {NQN} 1 1M")).fails().says(&["offline"]);
    assert!(!fs::exists(&path).unwrap());

    fs::rename(&aside, &path).unwrap();
    wait_until("it to come back", || first_byte(&target, 1) == Some(1));
    setup.assert_whole(&target);
}

#[test]
fn hosts_wait_for_a_missing_drive_until_the_timeout_and_it_may_come_back_changed() {
    let setup = Setup::new();
    let (path, aside) = (setup.scratch.path("a"), setup.scratch.path("aside"));
    fs::rename(&path, &aside).unwrap();
    let target = setup.serve.start();
    let mut host = Sharer::connect(target.tcp(), "host");
    let mut read =
        || host.queue.execute(command(IoOpcode::READ.0, 1, &[]), Data::Expect(4096)).code();
    assert_eq!(read(), 0x302, "ANA Inaccessible");
    let edit = |script: &str| {
        sh(format!("sed -i '{script}' {}", target.config_file()));
        target.ask("reload").succeeds();
    };
    edit("1i offline_timeout = 1");
    wait_until("its I/O to fail", || read() == 0x082);

    edit("/^block_size/a read_only = true");
    fs::rename(&aside, &path).unwrap();
    wait_until("it to come back", || first_byte(&target, 1) == Some(1));
    setup.assert_whole(&target);
    assert_eq!(target.status()["subsystems"][0]["namespaces"][0]["read_only"], true);
}

#[test]
fn a_drive_that_another_daemon_has_is_not_taken_from_it_unasked() {
    let setup = Setup::new();
    let mut other = Serve::path(&setup.scratch.path("a")).start();
    let (late, aside) = (setup.scratch.path("b"), setup.scratch.path("aside"));
    fs::rename(&late, &aside).unwrap();
    let target = setup.serve.start();
    other.stop();
    fs::rename(&aside, &late).unwrap();
    wait_until("the second to come back", || first_byte(&target, 2) == Some(2));
    target.offline(0).says(&["already exported"]);
    target.ask("reload").succeeds();
    setup.assert_whole(&target);
}

#[test]
fn a_replaced_drive_is_served_only_once_it_is_adopted() {
    let setup = Setup::new();
    setup.replace_first(3);
    let mut target =
        setup.start_without_first(&["different drive", &format!("farblockd adopt {NQN} 1")]);
    target.ask(format!("adopt {NQN} 1 --keep-identifiers --dry-run")).succeeds();
    target.offline(0);
    target.ask(format!("adopt {NQN} 1 --keep-identifiers")).succeeds();
    setup.assert_whole(&target);

    // While the old one is still served, and at another path.
    let copy = setup.scratch.file("copy", [4; 8192]);
    let (short, draft) = (
        setup.scratch.file("short", [4; 4096]),
        target.config_file().replace("farblock.toml", ".farblock.toml.new"),
    );
    let refused = |rest: String, words| {
        _ = target.ask(format!("adopt {NQN} 1 {rest}")).fails().says(&[words])
    };
    let host = Sharer::connect(target.tcp(), "host");
    refused(copy.clone(), "has not failed");
    drop(host);
    wait_until("the hosts to go", || target.controllers().is_empty());
    refused(format!("{copy}.typo"), "does not exist");
    refused(format!("{short} --keep-identifiers"), "--allow-shrink");
    fs::create_dir(&draft).unwrap();
    refused(format!("{copy} --keep-identifiers"), "cannot save");
    fs::remove_dir(&draft).unwrap();
    setup.assert_whole(&target);
    assert_eq!(first_byte(&target, 1), Some(3));
    wait_until("the hosts to go", || target.controllers().is_empty());
    target.ask(format!("adopt {NQN} 1 {copy} --keep-identifiers")).succeeds();
    setup.assert_whole(&target);
    assert_eq!(first_byte(&target, 1), Some(4));

    setup.replace_first(5);
    wait_until("the hosts to go", || target.controllers().is_empty());
    let adopt = format!("adopt {NQN} 1 --force {}", setup.scratch.path("a"));
    target.ask(&adopt).succeeds();
    let adopted = uuids(&target);
    target.ask(&adopt).succeeds().says(&["nothing to change"]);
    target.kill();
    target.restart_as_changed();
    assert_eq!(
        (uuids(&target), keys(&target), first_byte(&target, 1)),
        (adopted.clone(), vec![], Some(5))
    );
    assert_ne!(adopted[0], setup.uuids[0]);
}

#[test]
fn a_damaged_or_lost_record_never_costs_a_drive_its_identifiers_or_reservations() {
    let setup = Setup::new();
    let record = setup.record_of_first();
    let backup = fs::read(&record).unwrap();
    fs::write(&record, &backup[..30]).unwrap();
    let target = setup.start_without_first(&[&record, "damaged", "backup"]);
    assert_eq!(fs::read(&record).unwrap(), backup[..30]);
    fs::write(&record, &backup).unwrap();
    target.ask("reload").succeeds();
    setup.assert_whole(&target);
    drop(target);

    fs::remove_file(&record).unwrap();
    let target = setup.start_without_first(&["cannot be found", "--keep-identifiers"]);
    target.ask(format!("adopt {NQN} 1 --keep-identifiers")).succeeds();
    setup.assert_whole(&target);
}

#[test]
fn a_damaged_subsystem_record_takes_its_drives_offline_until_one_is_adopted() {
    let setup = Setup::new();
    sh(format!("truncate -s 9 {}/subsystems/*", setup.serve.state_dir()));
    let mut target = setup.serve.start();
    (0..2).for_each(|index| _ = target.offline(index).says(&["damaged", "serial"]));
    target.ask(format!("adopt {NQN} 1")).succeeds();
    setup.assert_whole(&target);
    let serial = target.status()["subsystems"][0]["serial"].take();
    target.kill();
    target.restart();
    assert_eq!(target.status()["subsystems"][0]["serial"], serial);
}

#[test]
fn a_subsystem_record_that_is_restored_brings_its_serial_back() {
    let setup = Setup::new();
    let serial = |target: &Target| target.status()["subsystems"][0]["serial"].take();
    let (before, state) = (serial(&setup.serve.start()), setup.serve.state_dir());
    sh(format!("cd {state}; cp -r subsystems ../backup; truncate -s 9 subsystems/*"));
    let target = setup.serve.start();
    sh(format!("cd {state}; cp ../backup/* subsystems"));
    target.ask("reload").succeeds();
    setup.assert_whole(&target);
    assert_eq!(serial(&target), before);
}

#[test]
fn removing_and_adding_a_namespace_is_no_way_to_lose_its_reservations_unawares() {
    let setup = Setup::new();
    let (target, path) = (setup.serve.start(), setup.scratch.path("a"));
    let store =
        format!("{}/reservations/{}", setup.serve.state_dir(), setup.uuids[0].as_str().unwrap());
    let (remove, add) =
        (format!("namespace remove {NQN} 1 --force"), format!("namespace add {NQN} {path} --id 1"));
    target.ask(&remove).succeeds();
    fs::rename(&store, setup.scratch.path("aside")).unwrap();
    target.ask(&add).fails().says(&[&store, "missing", &setup.record_of_first()]);
    fs::rename(setup.scratch.path("aside"), &store).unwrap();
    target.ask(&add).succeeds();
    assert_eq!(keys(&target), [(7, true)]);

    target.ask(&remove).succeeds();
    let renamed = format!("{add} --uuid 6f1c1f0e-8d1b-4c55-9a55-0123456789ab");
    target.ask(renamed).succeeds().says(&["different disk", "reservations"]);
}

#[test]
fn the_backup_that_the_manual_describes_restores_everything() {
    let setup = Setup::new();
    let (state, backup) = (setup.serve.state_dir(), setup.scratch.path("backup.tgz"));
    let target = setup.serve.start();
    sh(format!("tar -C / -czf {backup} {}", &state[1..]));
    drop(target);
    sh(format!("rm -r {state}; tar -C / -xzf {backup}"));
    setup.assert_whole(&setup.serve.start());
}

#[test]
fn a_file_that_was_never_served_waits_for_a_reload() {
    let setup = Setup::new();
    let [a, b, aside, new] = ["a", "b", "aside", "new"].map(|name| setup.scratch.path(name));
    let third = setup.scratch.path("third");
    fs::rename(&a, &aside).unwrap();
    // The second has a record, but of another path.
    let serve = Serve::namespace(&format!(
        "path = '{a}'\n[[subsystem.namespace]]\nid = 2\npath = '{new}'\n\
         [[subsystem.namespace]]\nid = 3\npath = '{third}'"
    ));
    let target = serve.after(&setup.serve).start();
    sh(format!("cp {b} {new}; cp {b} {third}; mv {aside} {a}"));
    wait_until("the first to come back", || first_byte(&target, 1) == Some(1));
    (1..3).for_each(|index| _ = target.offline(index).says(&["farblockd reload"]));
    target.ask("reload").succeeds();
    assert_eq!(target.status()["subsystems"][0]["namespaces"][1]["active"], true);
    assert_eq!(first_byte(&target, 3), Some(2));
}

#[test]
fn a_drive_whose_flush_hangs_holds_up_no_change_for_long() {
    let setup = Setup::new();
    let (path, aside) = (setup.scratch.path("a"), setup.scratch.path("aside"));
    fs::rename(&path, &aside).unwrap();
    let mut target = with_slow_call(setup.serve.clone(), "fdatasync", &path).start();
    fs::rename(&aside, &path).unwrap();
    target.process.logs(&["has not finished a flush in 5s"]);
    target.ask(format!("namespace add {NQN} --memory 1M")).succeeds();
    assert_eq!(first_byte(&target, 1), None);
}

/// Makes each system call of one kind on `path` take 8 s, which is longer than the daemon waits.
pub fn with_slow_call(serve: Serve, call: &str, path: &str) -> Serve {
    let (trace, delay) = (format!("--trace={call}"), format!("--inject={call}:delay_enter=8s"));
    let [env, libraries, strace] = lab::unpacked("strace");
    serve.through(&[
        &env,
        &libraries,
        &strace,
        "-Dfqq",
        "-o",
        "/dev/null",
        "-P",
        path,
        &trace,
        &delay,
    ])
}
