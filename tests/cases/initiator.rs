//! `farblock`'s commands, against `farblockd` and the kernel's target.

use std::fs;

use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::{KIB, MIB, NQN, Scratch, Serve, Transport, farblock, kernel, lab};
use farblock_tests::{over_each_transport, run};

/// How much of the start of a namespace [`round_trip`] uses.
const SPAN: usize = 8 * MIB;

/// Writes and reads ranges of every shape. `stored` gives the medium's own first [`SPAN`] bytes.
pub fn round_trip(namespace: &str, stored: impl Fn() -> Vec<u8>) {
    let mut model = stored();
    let ranges = [
        (0, SPAN),
        (4096, 4096),
        (8193, 1),
        (511, 2),
        (MIB - 7, 3 * MIB + 1234),
        (SPAN - 700, 700),
    ];
    for (offset, length) in ranges {
        // Seeded from what is there, so that each trip changes the medium.
        let data = pattern(crc32c::crc32c(&model[offset..][..length]).into(), length);
        // Linux's target has no compare-and-write.
        let write = farblock(format!("write {namespace} --offset {offset} --only-writer"));
        write.input(&data).succeeds();
        model[offset..][..length].copy_from_slice(&data);
    }
    assert_same(&stored(), &model);
    for (offset, length) in [(0, SPAN), (8193, 1), (777, 2 * MIB + 5)] {
        let read = farblock(format!("read {namespace} --offset {offset} --length {length}"));
        assert_same(&read.succeeds().stdout, &model[offset..][..length]);
    }
}

/// The start of the guest's drive, for [`round_trip`].
pub fn drive_bytes() -> Vec<u8> {
    Direct::open(lab::DRIVE).read(0, SPAN)
}

fn uses_the_drive_at(transport: Transport) {
    let address = lab::address(transport);
    let found = farblock(format!("discover {address} --json")).succeeds().json();
    let entries = found["entries"].as_array().unwrap();
    assert!(entries.iter().any(|it| it["nqn"] == NQN && it["address"] == *address), "{found}");

    let info = farblock(format!("info {address}/{NQN}/1 --json")).succeeds().json();
    assert!(info["size_bytes"] == 1 << 30 && info["block_size"] == 512, "{info}");

    round_trip(&format!("{address}/{NQN}/1"), drive_bytes);
    let digests = if transport == Transport::Tcp { "--header-digest --data-digest" } else { "" };
    round_trip(&format!("{address}/{NQN}/1 --queues 2 {digests}"), drive_bytes);
}

over_each_transport! {
    fn round_trips_through_the_kernels_target(transport) {
        let _target = kernel::Target::start(lab::DRIVE);
        uses_the_drive_at(transport);
    }

    fn round_trips_through_farblockd(transport) {
        let _target = Serve::path(lab::DRIVE).start();
        uses_the_drive_at(transport);
    }
}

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
