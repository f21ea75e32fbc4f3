//! `farblock`'s commands, against `farblockd`.

use std::fs;

use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::initiator::{SPAN, round_trip};
use farblock_tests::run;
use farblock_tests::{KIB, MIB, NQN, Scratch, Serve, Transport, farblock};

#[test]
fn round_trips_to_a_file_with_every_choice_of_digests() {
    let scratch = Scratch::new();
    let file = scratch.file("disk", vec![0; SPAN]);
    let target = Serve::path(&file).start();
    for options in
        ["", "--header-digest", "--data-digest --queues 1", "--header-digest --data-digest"]
    {
        let namespace = format!("{} {options}", target.namespace(Transport::Tcp));
        round_trip(&namespace, || fs::read(&file).unwrap());
    }
}

#[test]
fn writes_what_a_pipe_gives_and_reads_to_the_end() {
    let target = Serve::namespace("memory = '2M'").start();
    let (scratch, data) = (Scratch::new(), pattern(1, MIB + 3));
    let pipe = scratch.path("pipe");
    run(format!("mkfifo {pipe}")).succeeds();
    let source = scratch.file("source", &data);
    let _writer = run(format!("dd if={source} of={pipe} bs=1000")).spawn();
    let write = farblock(format!("write {} --offset 1K", target.tcp()));
    write.input_from(fs::File::open(pipe).unwrap()).succeeds();

    let mut expected = data;
    expected.resize(2 * MIB - KIB, 0);
    assert_same(
        &farblock(format!("read {} --offset 1K", target.tcp())).succeeds().stdout,
        &expected,
    );
}

#[test]
fn info_agrees_with_the_targets_status() {
    let target = Serve::namespace("memory = '8M'\nblock_size = 4096\nread_only = true").start();
    let info = farblock(format!("info {} --json", target.tcp())).succeeds().json();
    assert!(info["nqn"] == NQN && info["nsid"] == 1 && info["read_only"] == true, "{info}");
    assert!(info["size_bytes"] == 8 * MIB && info["block_size"] == 4096, "{info}");
    let subsystem = &target.status()["subsystems"][0];
    assert_eq!(info["serial"], subsystem["serial"]);
    for key in ["uuid", "nguid", "size_bytes", "block_size", "read_only"] {
        assert_eq!(info[key], subsystem["namespaces"][0][key], "{key}");
    }
}

#[test]
fn lists_the_choices_instead_of_guessing_a_namespace() {
    let two = "memory = '1M'\n[[subsystem.namespace]]\nid = 7\nmemory = '1M'";
    let target = Serve::namespace(two).start();
    let write = farblock(format!("write {}", target.tcp())).input(b"data");
    write.fails().says(&[&format!("{NQN}/1"), &format!("{NQN}/7")]);
}

#[test]
fn a_range_past_the_end_is_refused_and_changes_nothing() {
    let (scratch, data) = (Scratch::new(), pattern(1, MIB));
    let file = scratch.file("disk", &data);
    let target = Serve::path(&file).start();
    let namespace = target.namespace(Transport::Tcp);
    let read = farblock(format!("read {namespace} --offset 1023K --length 1025")).fails();
    assert!(read.says(&["end", "1048576", "offset"]).stdout.is_empty());
    let write = farblock(format!("write {namespace} --offset 1023K")).input(&[1; 1025]);
    write.fails().says(&["end", "1048576", "offset"]);
    assert_same(&fs::read(file).unwrap(), &data);
}
