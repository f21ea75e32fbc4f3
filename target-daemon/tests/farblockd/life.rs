//! Starting, asking and stopping.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use rustix::process::Signal;
use tempfile::tempdir;

use crate::daemon::{Daemon, command, subsystem};

#[test]
fn a_wrong_call_exits_with_2_and_makes_nothing() {
    let dir = tempdir().unwrap();
    for (arguments, words) in [
        ("serve a --size 1M --state-dir s", "--allow-host"),
        ("serve a --state-dir s --allow-host h --allow-any-host", "cannot be used with"),
        ("serve --state-dir s --allow-any-host", "PATH"),
        ("serve a --config f", "cannot be used with"),
        ("serve a --state-dir s --allow-any-host --size 0", "above zero"),
        ("serve a --state-dir s --allow-any-host --listen node1", "rdma:// or tcp://"),
        ("check", "--config"),
    ] {
        Daemon::run(dir.path(), arguments).exits(2, words);
    }
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn a_restart_straight_after_a_kill_serves_the_same_subsystem() {
    let dir = tempdir().unwrap();
    let start = || Daemon::serve(dir.path(), "a b --size 1M").ready();
    let mut daemon = start();
    let before = subsystem(dir.path());
    assert_eq!(before["namespaces"][1]["size_bytes"], 1 << 20);
    for _ in 0..5 {
        let _unreaped = daemon.signal(Signal::KILL);
        daemon = start();
        assert_eq!(subsystem(dir.path()), before);
    }
}

#[test]
fn sigterm_and_sigint_stop_it_and_sighup_does_not() {
    let dir = tempdir().unwrap();
    for signal in [Signal::TERM, Signal::INT] {
        let daemon = Daemon::serve(dir.path(), "a --size 1M").ready();
        daemon.signal(Signal::HUP).logs("SIGHUP is ignored").signal(signal).exits(0, "stopped");
        assert!(!dir.path().join("state/control").exists());
        Daemon::run(dir.path(), "status --state-dir state").exits(1, "no daemon is running");
    }
}

#[test]
fn a_second_daemon_gets_neither_the_drive_nor_the_state_nor_the_socket() {
    let (dir, other) = (tempdir().unwrap(), tempdir().unwrap());
    let _first = Daemon::serve(dir.path(), "a --size 1M").ready();
    let at = dir.path().display();
    Daemon::serve(other.path(), &format!("{at}/a")).exits(1, "already exported by process");
    Daemon::serve(dir.path(), "b --size 1M").exits(1, "each daemon needs its own");
    Daemon::serve(other.path(), &format!("b --size 1M --control {at}/state/control"))
        .exits(1, "a running process is listening");
    assert!(!dir.path().join("b").exists() && !other.path().join("b").exists());
    assert_eq!(subsystem(dir.path())["namespaces"][0]["id"], 1);
}

#[test]
fn a_port_in_use_leaves_no_file_behind() {
    let (dir, taken) = (tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let listen = format!("--listen tcp://{}", taken.local_addr().unwrap());
    Daemon::serve(dir.path(), &format!("a --size 1M {listen}")).exits(1, "in use");
    assert!(!dir.path().join("a").exists());
    Daemon::serve(dir.path(), "a --size 1M").ready();
}

#[test]
fn a_mistyped_state_folder_is_pointed_out() {
    let dir = tempdir().unwrap();
    let example = include_str!("../../../configs/scratch.toml").replace(":4420", ":0");
    fs::write(dir.path().join("f.toml"), &example).unwrap();
    fs::write(dir.path().join("typo.toml"), example.replace("\"state\"", "\"stat\"")).unwrap();
    let warns = |file: &str| {
        let output = command(dir.path(), &format!("check --config {file}")).output().unwrap();
        String::from_utf8(output.stderr).unwrap().contains("correct state_dir")
    };
    assert!(!warns("f.toml"));
    drop(Daemon::run(dir.path(), "serve --config f.toml").ready());
    assert!(!warns("f.toml") && warns("typo.toml"));
}

#[test]
fn check_changes_nothing_and_works_beside_the_daemon() {
    let dir = tempdir().unwrap();
    let example = include_str!("../../../configs/scratch.toml").replace(":4420", ":0");
    fs::write(dir.path().join("f.toml"), &example).unwrap();
    fs::write(dir.path().join("rival.toml"), example.replace("\"state\"", "\"other\"")).unwrap();
    Daemon::run(dir.path(), "check --config f.toml").exits(0, "is valid");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
    fs::write(dir.path().join("empty.toml"), "state_dir = 'state'").unwrap();
    Daemon::run(dir.path(), "check --config empty.toml").exits(0, "nothing to serve");
    let _daemon = Daemon::run(dir.path(), "serve --config f.toml").ready();
    Daemon::run(dir.path(), "check --config f.toml").exits(0, "is valid");
    Daemon::run(dir.path(), "check --config rival.toml").exits(1, "already exported");
    let shown = command(dir.path(), "status --config f.toml").output().unwrap().stdout;
    assert!(String::from_utf8(shown).unwrap().contains("namespace 2: memory, 256 MiB"));
}

#[test]
fn damaged_state_stops_the_start_and_is_left_alone() {
    let dir = tempdir().unwrap();
    Daemon::serve(dir.path(), "a --size 1M").ready();
    let file = dir.path().join("state/target.json");
    for (contents, words) in [("", "damaged"), (r#"{"version": 2}"#, "newer")] {
        fs::write(&file, contents).unwrap();
        Daemon::serve(dir.path(), "a").exits(1, words);
        assert_eq!(fs::read_to_string(&file).unwrap(), contents);
    }
}

#[test]
fn names_stay_text_in_the_log() {
    let dir = tempdir().unwrap();
    let config = r#"
        state_dir = "state"
        listener = [{ address = "tcp://127.0.0.1:0" }]
        [[subsystem]]
        nqn = "it's $x"
        host = [{ nqn = "a;b" }]
        namespace = [{ id = 1, path = "a\nerror: b", size = "1M" }]
    "#;
    fs::write(dir.path().join("f.toml"), config).unwrap();
    let daemon = Daemon::run(dir.path(), "serve --config f.toml").ready();
    let line = daemon.log.lines().find_map(|line| line.split_once(" -n ")).unwrap().1;
    let words = Command::new("sh").arg("-c").arg(format!("printf '[%s]' {line}")).output().unwrap();
    assert_eq!(String::from_utf8(words.stdout).unwrap(), "[it's $x][-q][a;b]");
    assert!(daemon.log.contains(r"a\nerror: b") && !daemon.log.contains("\nerror: b"));
}
