//! The discovery service, and who is let in.

use std::collections::BTreeSet;

use farblock_nvme::discovery::{Entry, EntryKind, Header};
use farblock_nvme::fabrics::ANY_CONTROLLER;
use farblock_nvme::log::LogId;
use farblock_nvme::{Nqn, Status};
use farblock_tests::fixtures::discovery::{STRANGER, many_subsystems, names, open_to};
use farblock_tests::{HOST, NQN, OTHER_HOST, Scratch, Serve, Target};
use farblock_tests::{farblock, farblock_as, raw};
use zerocopy::FromBytes;

#[test]
fn the_log_reads_the_same_in_any_pages() {
    let target = many_subsystems();
    let host =
        raw::Host { subsystem: Nqn::discovery().to_string(), ..raw::Host::new(target.tcp()) };
    let mut controller = host.connect();
    let mut read = |offset, length| controller.log(LogId::DISCOVERY, offset, length);

    let header = Header::read_from_bytes(&read(0, 1024).into_data()).unwrap();
    let length = 1024 * (1 + header.entries.get() as usize);
    let whole = read(0, length).into_data();
    let entries = <[Entry]>::ref_from_bytes(&whole[1024..]).unwrap();
    let storage = entries.iter().filter(|entry| entry.kind == EntryKind::STORAGE);
    let found: Vec<_> = storage.map(|entry| entry.subsystem.to_string()).collect();
    assert_eq!((found.len(), BTreeSet::from_iter(found)), (40, open_to(HOST)));

    for page in [20, 1028, 4096] {
        let pages = (0..length).step_by(page).flat_map(|offset| read(offset, page).into_data());
        let pages: Vec<_> = pages.collect();
        assert!(pages[..length] == whole, "in pages of {page}");
        assert!(pages[length..].iter().all(|&byte| byte == 0));
    }
    assert_eq!(read(2, 8).status(), Status::INVALID_FIELD);
    assert_eq!(read(length + 1024, 8).status(), Status::INVALID_FIELD);
}

#[test]
fn referrals_follow_the_configuration_and_never_name_the_target_itself() {
    let mut target = Serve::config("referral = [{ address = 'rdma://192.0.2.7' }]").start();
    let connect = |target: &Target| {
        raw::Host { subsystem: Nqn::discovery().to_string(), ..raw::Host::new(target.tcp()) }
            .connect()
    };
    let referrals = |host: &mut raw::Controller| {
        let log = host.log(LogId::DISCOVERY, 0, 4096).into_data();
        let entry = |it: &[u8]| {
            let text =
                |bytes| String::from_utf8_lossy(bytes).trim_end_matches([' ', '\0']).to_owned();
            assert_eq!((it[2], &*text(&it[256..512])), (1, "nqn.2014-08.org.nvmexpress.discovery"));
            format!("{} {} {} {}", it[0], it[1], text(&it[512..768]), text(&it[32..64]))
        };
        Vec::from_iter(log[1024..].chunks(1024).take(log[8].into()).map(entry))
    };
    let (mut host, own) = (connect(&target), target.tcp().to_owned());
    host.admin.execute(raw::command(0x09, 0, &[0x0b, 1 << 31]), raw::Data::None).result();
    let [first, second] = ["1 1 192.0.2.7 4420", "3 2 2001:db8::7 8009"];
    assert_eq!(referrals(&mut host), [first]);
    for (line, expected) in [
        ("add tcp://[2001:db8::7]:8009", &[first, second][..]),
        (&format!("add {own}"), &[first, second]),
        ("remove rdma://192.0.2.7:4420", &[second]),
    ] {
        host.admin.submit(raw::command(0x0c, 0, &[]), raw::Data::None);
        target.ask(format!("referral {line}")).succeeds();
        assert_eq!(host.admin.next_reply().unwrap().result(), 0x70_f002);
        assert_eq!(referrals(&mut host), expected, "{line}");
    }
    target.ask("referral add tcp://0.0.0.0").fails().says(&["cannot connect"]);
    target.kill();
    target.restart_as_changed();
    assert_eq!(target.status()["referrals"][0]["addresses"][0], "tcp://[2001:db8::7]:8009");
    assert!(referrals(&mut connect(&target)).contains(&second.to_owned()));
}

#[test]
fn each_host_finds_and_enters_only_what_is_open_to_it() {
    let target = many_subsystems();
    for host in [HOST, OTHER_HOST, STRANGER] {
        let found =
            farblock_as(host, format!("discover {} --json", target.tcp())).succeeds().json();
        assert_eq!(names(found["entries"].as_array().unwrap(), "nqn"), open_to(host));

        for subsystem in (0..3).map(|index| format!("{NQN}-{index}")) {
            let expected = if open_to(host).contains(&subsystem) { 0 } else { 0x184 };
            let host = raw::Host { subsystem, name: host.into(), ..raw::Host::new(target.tcp()) };
            assert_eq!(host.try_connect(ANY_CONTROLLER, 0, 32).1.status().into_bits(), expected);
        }
    }
}

#[test]
fn the_command_line_lets_no_host_in_unless_it_is_named() {
    let scratch = Scratch::new();
    let file = scratch.file("disk", [0; 4096]);
    Serve::arguments(&file)
        .command()
        .output()
        .exited(2)
        .says(&["--allow-host", "--allow-any-host"]);

    let target = Serve::arguments(&format!("{file} --nqn {NQN} --allow-host {HOST}")).start();
    let info = format!("info {}/{NQN}/1", target.tcp());
    farblock(&info).succeeds();
    farblock_as(STRANGER, &info).fails().says(&[STRANGER, "allowed"]);
}
