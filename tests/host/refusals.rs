//! Bad input gets a message that names the cause and the remedy, and nothing is lost.

use std::fs;
use std::net::TcpListener;

use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::refusals::{carries_data, memory};
use farblock_tests::{MIB, NQN, Scratch, Serve, Transport};
use farblock_tests::{farblock, farblockd};

#[test]
fn a_file_that_is_already_exported_is_refused() {
    let scratch = Scratch::new();
    let (file, alias) = (scratch.file("disk", vec![0; MIB]), scratch.path("alias"));
    fs::hard_link(&file, &alias).unwrap();
    Serve::arguments(&format!("{file} {alias} --allow-any-host"))
        .refused()
        .says(&[&alias, "already exported"]);

    let first = Serve::path(&file).start();
    Serve::path(&alias).refused().says(&[&alias, "already exported", "stop"]);
    carries_data(&first, Transport::Tcp);
}

#[test]
fn an_existing_file_is_never_resized_and_a_missing_one_needs_a_size() {
    let (scratch, data) = (Scratch::new(), pattern(1, 2 * MIB));
    let file = scratch.file("disk", &data);
    for size in ["1M", "4M"] {
        let mut target = Serve::path(&format!("{file} --size {size}")).start();
        assert_eq!(target.status()["subsystems"][0]["namespaces"][0]["size_bytes"], 2 * MIB);
        target.stop().says(&[&file, "keeps its 2 MiB"]);
        assert_same(&fs::read(&file).unwrap(), &data);
    }
    let missing = scratch.path("missing");
    Serve::path(&missing).refused().says(&[&missing, "--size"]);
    assert!(!fs::exists(missing).unwrap());
}

#[test]
fn a_bad_configuration_gives_its_line() {
    let scratch = Scratch::new();
    let check = |last_line: &str| {
        let text = format!(
            "state_dir = 'state'\n[[listener]]\naddress = 'tcp://127.0.0.1:0'\n\
             [[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\n\
             [[subsystem.namespace]]\nid = 1\nmemory = '1M'\n{last_line}\n"
        );
        farblockd("check --config").arg(scratch.file("farblock.toml", text)).output()
    };
    check("read_only = true").exited(0);
    for (line, remedy) in [
        ("read_onyl = true", "read_only"),
        ("write_cache = 'around'", "through"),
        ("block_size = 1000", "512"),
        ("read_only = ", ""),
    ] {
        check(line).exited(1).says(&["farblock.toml", "line 10", remedy]);
    }
}

#[test]
fn a_port_in_use_and_a_port_with_no_target_each_say_so() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", taken.local_addr().unwrap());
    memory().listen(&[&address]).refused().says(&[&address, "in use", "port"]);

    let mut target = memory().start();
    target.stop();
    farblock(format!("discover {}", target.tcp())).fails().says(&[target.tcp(), "refused"]);
}
