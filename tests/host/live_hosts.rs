//! Changing a running target, as its hosts see it.

use std::fs;
use std::net::TcpStream;

use farblock_nvme::log::LogId;
use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::assert_same;
use farblock_tests::raw::{self, Data, Sharer, block_command, command};
use farblock_tests::{HOST, MIB, NQN, OTHER_HOST, Scratch, Serve};
use farblock_tests::{farblock, farblock_as};

#[test]
fn a_write_whose_data_comes_late_cannot_reach_what_has_been_taken_away() {
    let scratch = Scratch::new();
    let file = scratch.path("disk");
    let target =
        Serve::namespace(&format!("path = '{file}'\nsize = '2M'\nblock_size = 512")).start();
    let host = raw::Host::new(target.tcp()).connect();
    let mut queue = host.queue(1, 8);
    for (line, start, status) in [("resize", 3072, 0x80), ("remove", 0, 0x0b)] {
        // The host sends the data only when it next reads.
        queue.submit(block_command(IoOpcode::WRITE, start, 64), Data::OnRequest(&[7; 32 << 10]));
        queue.connection.wait_until_readable();
        let size = if line == "resize" { "1M --allow-shrink" } else { "--force" };
        target.ask(format!("namespace {line} {NQN} 1 {size}")).succeeds();
        assert_eq!(queue.next_reply().unwrap().code(), status);
        assert_same(&fs::read(&file).unwrap(), &vec![0; MIB]);
    }
}

#[test]
fn memory_that_comes_back_after_a_shrink_holds_zeroes() {
    let target = Serve::namespace("memory = '1M'").start();
    farblock(format!("write {}", target.tcp())).input(&[1; MIB]).succeeds();
    target.ask(format!("namespace resize {NQN} 1 1536 --allow-shrink")).succeeds();
    target.ask(format!("namespace resize {NQN} 1 2M")).succeeds();
    let mut expected = vec![1; 1536];
    expected.resize(2 * MIB, 0);
    assert_same(&farblock(format!("read {}", target.tcp())).succeeds().stdout, &expected);
    target.ask(format!("namespace resize {NQN} 1 17G")).fails().says(&["16 GiB"]);
}

#[test]
fn events_name_the_namespaces_that_changed_and_stay_masked_until_the_log_is_read() {
    let target = Serve::namespace("memory = '1M'").start();
    let mut host = raw::Host::new(target.tcp()).connect();
    host.admin.execute(command(0x09, 0, &[0x0b, 1 << 8]), Data::None).result();
    for (lines, ids) in [
        (&["add --memory 1M --id 9", "add --memory 1M --id 4"][..], &[4u8, 9][..]),
        (&["limit 4 --max-iops 10", "resize 9 2M"], &[9]),
        (&["remove 1"], &[1]),
    ] {
        host.admin.submit(command(0x0c, 0, &[]), Data::None);
        for (verb, rest) in lines.iter().filter_map(|line| line.split_once(' ')) {
            target.ask(format!("namespace {verb} {NQN} {rest}")).succeeds();
        }
        assert_eq!(host.admin.next_reply().unwrap().result(), 0x04_0002);
        let mut expected = Vec::from_iter(ids.iter().flat_map(|&id| [id, 0, 0, 0]));
        expected.resize(4096, 0);
        assert_eq!(host.log(LogId(4), 0, 4096).into_data(), expected);
    }
}

#[test]
fn a_persistent_discovery_controller_hears_of_each_change_of_its_log() {
    let target = Serve::namespace("memory = '1M'").start();
    let mut host = raw::Host::new(target.tcp());
    host.subsystem = "nqn.2014-08.org.nvmexpress.discovery".into();
    let mut host = host.connect();
    host.admin.execute(command(0x09, 0, &[0x0b, 1 << 31]), Data::None).result();
    let mut generation = 0;
    for (line, entries) in [
        ("subsystem add b --allow-any-host", 1),
        ("listener add tcp://127.0.0.1:0", 2),
        ("subsystem remove b", 4),
        ("", 2),
    ] {
        let header = host.log(LogId(0x70), 0, 16).into_data();
        let [now, count] =
            [0, 8].map(|at| u64::from_le_bytes(header[at..][..8].try_into().unwrap()));
        assert!(std::mem::replace(&mut generation, now) < now && count == entries, "{line}");
        if !line.is_empty() {
            host.admin.submit(command(0x0c, 0, &[]), Data::None);
            target.ask(line).succeeds();
            assert_eq!(host.admin.next_reply().unwrap().result(), 0x70_f002);
        }
    }
}

#[test]
fn a_host_that_is_removed_is_disconnected_and_the_log_says_why() {
    let config = format!(
        "[[subsystem]]\nnqn = '{NQN}'\nhost = [{{ nqn = '{HOST}' }}, {{ nqn = '{OTHER_HOST}' }}]\nnamespace = [{{ id = 1, memory = '1M' }}]"
    );
    let mut target = Serve::config(&config).start();
    let [mut a, mut b] = ["host", "other-host"].map(|name| Sharer::connect(target.tcp(), name));
    assert_eq!([b.register(0xbeef), b.acquire(0xbeef, 1)], [0, 0]);
    assert!(
        target
            .ask("status")
            .succeeds()
            .text()
            .contains(&format!("reserved by {OTHER_HOST} with key 0xbeef: write exclusive"))
    );

    target.ask(format!("host remove {NQN} {HOST}")).succeeds();
    assert!(a.queue.next_reply().is_none() && a.controller.admin.next_reply().is_none());
    target.process.wait_for_log(|log| log.contains("no longer allowed").then_some(()));
    farblock_as(HOST, format!("info {}/{NQN}/1", target.tcp())).fails();
    b.queue.read(0, 512).result();

    target.ask(format!("subsystem remove {NQN} --force")).succeeds();
    assert!(b.queue.next_reply().is_none());
    target.process.wait_for_log(|log| log.contains("its subsystem has been removed").then_some(()));
}

#[test]
fn a_listener_can_give_its_port_to_another_and_gets_it_back_if_that_fails() {
    let target = Serve::namespace("memory = '1M'").start();
    let (old, text) = (target.tcp().to_owned(), fs::read_to_string(target.config_file()).unwrap());
    let (ip, port) = old["tcp://".len()..].split_once(':').unwrap();
    let mut host = Sharer::connect(&old, "host");
    target.ask(format!("listener remove {old}")).fails().says(&["only listener"]);

    // The address as it is bound takes the place of the one that asked for any port.
    let replaced = text.replace(&format!("{ip}:0"), &format!("{ip}:{port}"));
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let in_use = format!("\n[[listener]]\naddress = 'tcp://{}'", taken.local_addr().unwrap());
    fs::write(target.config_file(), replaced.clone() + &in_use).unwrap();
    target.ask("reload").fails().says(&["in use"]);
    host.queue.read(0, 512).result();
    Sharer::connect(&old, "host").queue.read(0, 512).result();

    fs::write(target.config_file(), replaced).unwrap();
    target.ask("reload").succeeds();
    assert!(host.queue.next_reply().is_none());
    Sharer::connect(&old, "host").queue.read(0, 512).result();
    target.ask(format!("listener add tcp://{ip}:0")).succeeds();
    target.ask(format!("listener remove {old}")).succeeds();
    assert!(TcpStream::connect(format!("{ip}:{port}")).is_err());
}
