//! The commands that run once and end.

use std::fs::File;
use std::io::{Seek, Write};
use std::process::{Command, Output, Stdio};
use std::thread;

use serde_json::{Value, json};

use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{HOST, MIB, assert_same, noise, wait_until};

pub fn farblock(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farblock"));
    command.args(arguments).stdin(Stdio::null());
    if !["list", "disconnect", "key"].contains(&arguments[0]) && !arguments.contains(&"--host-id") {
        command.args(["--host-nqn", HOST]);
    }
    command
}

#[track_caller]
pub fn succeeded(output: Output) -> Vec<u8> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

#[track_caller]
pub fn failed(output: Output, status: i32, words: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{message}");
    assert!(message.contains(words), "{message}");
    assert!(output.stdout.is_empty());
}

fn run(arguments: &[&str]) -> Output {
    farblock(arguments).output().unwrap()
}

fn piping(data: &[u8], arguments: &[&str]) -> Output {
    let mut command = farblock(arguments);
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    thread::scope(|scope| {
        scope.spawn(move || _ = input.write_all(data));
        child.wait_with_output().unwrap()
    })
}

fn file_of(data: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(data).unwrap();
    file.rewind().unwrap();
    file
}

#[test]
fn any_byte_range_goes_there_and_back() {
    let drive = Drive::new(1, 24 * MIB, 4096);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let (url, mut expected) = (target.url(1), noise(1, 24 * MIB));
    succeeded(farblock(&["write", &url]).stdin(file_of(&expected)).output().unwrap());
    let patch = noise(2, 20 * MIB + 17);
    let digests = ["write", &url, "--offset", "1001", "--header-digest", "--data-digest"];
    succeeded(piping(&patch, &digests));
    expected[1001..][..patch.len()].copy_from_slice(&patch);
    assert_same(&drive.contents(), &expected);

    assert_same(&succeeded(run(&["read", &target.address()])), &expected);
    let part = succeeded(run(&["read", &url, "--offset", "999", "--length", "1.5M"]));
    assert_same(&part, &expected[999..][..3 * MIB / 2]);
    assert_eq!(succeeded(run(&["read", &url, "--offset", "24M"])), b"");
}

#[test]
fn a_file_that_does_not_fit_is_refused_whole_and_a_pipe_is_reported() {
    let target = Target::new();
    let (url, data) = (target.url(1), noise(3, 2 * MIB + 1));
    let write = ["write", &url, "--offset", "6M"];
    failed(farblock(&write).stdin(file_of(&data)).output().unwrap(), 1, "Nothing was written");
    failed(piping(&data[..1025], &["write", &url, "--offset", "8191K"]), 1, "Nothing was written");
    assert_same(&target.drive().contents(), &vec![0; 8 * MIB]);

    failed(piping(&data, &write), 1, "first 2097152 bytes were written");
    assert_same(&target.drive().contents()[6 * MIB..], &data[..2 * MIB]);
    succeeded(piping(&data[1..], &write));
    assert_same(&target.drive().contents()[6 * MIB..], &data[1..]);
}

#[test]
fn a_write_ends_at_its_deadline_when_the_target_is_lost() {
    let target = Target::new();
    let relay = Relay::to(&target);
    let mut command = farblock(&["write", &relay.url(1), "--deadline", "1", "--keep-alive", "1"]);
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    input.write_all(&vec![1; MIB]).unwrap();
    wait_until("the first chunk lands", || target.drive().contents()[MIB - 1] == 1);
    relay.cut();
    input.write_all(b"more").unwrap();
    drop(input);
    failed(child.wait_with_output().unwrap(), 1, "no path to the target worked");
}

#[test]
fn reports_come_as_text_and_as_json() {
    let target = Target::new();
    let (address, url) = (target.address(), target.url(1));
    let report = |arguments| serde_json::from_slice::<Value>(&succeeded(run(arguments))).unwrap();

    let (discover, info) = (["discover", &address, "--json"], ["info", &url, "--json"]);
    let entry = json!({"address": address, "nqn": NQN, "kind": "storage", "requires_tls": false});
    assert!(report(&discover)["entries"].as_array().unwrap().contains(&entry));
    let info = report(&info);
    let expected = json!({
        "nqn": NQN, "nsid": 1, "size_bytes": 8 * MIB, "block_size": 4096, "read_only": false,
        "uuid": target.drive().uuid.to_string(), "nguid": target.drive().uuid.simple().to_string(),
        "paths": [{
            "address": address, "source": "127.0.0.1", "encrypted": false, "state": "live",
            "error": null,
        }],
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&info[key], value));

    let text = |arguments: &[&str]| String::from_utf8(succeeded(run(arguments))).unwrap();
    assert!(text(&["discover", &address]).contains(NQN));
    assert!(text(&["info", &url]).contains("8 MiB (8388608 bytes)"));
}

#[test]
fn two_hosts_hand_a_reservation_back_and_forth() {
    let target = Target::new();
    let url = target.url(1);
    let [a, b] = [1, 2].map(|host| uuid::Uuid::from_bytes([host; 16]).to_string());
    let call = |host: &str, line: &str| {
        let words = Vec::from_iter(line.split(' '));
        run(&[&["reservation"], &words[..], &[&url, "--host-id", host]].concat())
    };
    let state = |host: &str, line: &str| {
        let report = succeeded(call(host, &format!("{line} --json")));
        let report: Value = serde_json::from_slice(&report).unwrap();
        (report["type"].clone(), report["registrants"].as_array().unwrap().clone())
    };
    let entry = |id: &str, key: &str, holds: bool, this_host: bool| json!({"host_id": id, "key": key, "holds": holds, "this_host": this_host});
    assert_eq!(state(&a, "show"), (Value::Null, vec![]));
    failed(call(&a, "preempt"), 1, "no host holds");
    failed(call(&a, "register --key 0"), 2, "no key");
    failed(call(&a, "acquire --type mine"), 2, "write-exclusive");
    assert_eq!(state(&a, "register --key 9").1, [entry(&a, "0x9", false, true)]);
    assert_eq!(state(&a, "register --key 0xa1").1, [entry(&a, "0xa1", false, true)]);
    assert_eq!(state(&a, "acquire --type write-exclusive").0, "write-exclusive");

    let holder = format!("the host {a} (key 0xa1) holds it as write-exclusive");
    failed(call(&b, "acquire"), 1, &holder);
    failed(call(&b, "release"), 1, &holder);
    failed(call(&b, "preempt --victim 5"), 1, "no host has the key 0x5");
    failed(piping(b"x", &["write", &url, "--host-id", &b]), 1, "farblock reservation show");
    assert_eq!(state(&b, "show").1, [entry(&a, "0xa1", true, false)]);
    let text = String::from_utf8(succeeded(call(&a, "show"))).unwrap();
    assert!(text.contains(&format!("{a}  0xa1  yes    this host")), "{text}");

    succeeded(call(&b, "register --key 2"));
    let taken = (json!("exclusive-access"), vec![entry(&b, "0x2", true, true)]);
    assert_eq!(state(&b, "preempt --abort"), taken);
    assert_eq!(state(&b, "release"), (Value::Null, vec![entry(&b, "0x2", false, true)]));
    assert_eq!(state(&b, "unregister"), (Value::Null, vec![]));
    assert_eq!(state(&b, "acquire --type write-exclusive-all-registrants").1.len(), 1);
    assert_eq!(state(&a, "preempt").1[0]["host_id"], a);
    assert_eq!(state(&b, "clear"), (Value::Null, vec![]));
}

#[test]
fn a_wrong_call_exits_with_2_and_a_failure_with_1() {
    let target = Target::new();
    let url = target.url(1);
    failed(run(&["info", "node1/nqn/1"]), 2, "rdma:// or tcp://");
    failed(run(&["read", &url, "--length", "ten"]), 2, "512M");
    failed(run(&["read", &url, "--deadline", "soon"]), 2, "never");
    failed(run(&["read", &url, "--keep-alive", "0"]), 2, "0.1");
    failed(run(&["read", &url, "--queues", "0"]), 2, "--queues");
    failed(run(&["mount", &url, &url]), 2, "folder is missing");

    failed(run(&["read", &url, "--offset", "7M", "--length", "2M"]), 1, "pass the end");
    failed(run(&["read", &url, "--offset", "9M"]), 1, "pass the end");
    failed(run(&["write", &url, "--offset", "9M"]), 1, "past the end");
    failed(run(&["info", &target.url(2)]), 1, "no namespace 2");
    let full = File::options().write(true).open("/dev/full").unwrap();
    failed(farblock(&["read", &url]).stdout(full).output().unwrap(), 1, "No space left");
}
