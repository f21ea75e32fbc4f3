//! A namespace ID that is given to other data.

use std::fs;

use farblock::blocking::Namespace;
use farblock_nvme::fabrics::Configuration;
use farblock_nvme::log::LogId;
use farblock_tests::fixtures::reused_ids::{assert_blank, replace, replace_and_restart, serve};
use farblock_tests::raw::{Data, Host, Sharer, command};
use farblock_tests::{Scratch, Transport, wait_until};

const NO_SUCH_NAMESPACE: u16 = 0x400b;

fn write(host: &mut Sharer) -> u16 {
    host.queue.write(0, &[1; 512]).completion.status().into_bits()
}

fn listed(host: &mut Sharer) -> Vec<u8> {
    let list = host.controller.admin.execute(command(0x06, 0, &[2]), Data::Expect(4096));
    list.into_data().into_iter().step_by(4).take_while(|&id| id != 0).collect()
}

/// What Linux does: it waits for the event, reads the log, and lists the namespaces.
fn scan(host: &mut Sharer) -> Vec<u8> {
    host.controller.admin.execute(command(0x09, 0, &[0x0b, 1 << 8]), Data::None).result();
    assert_eq!(
        host.controller.admin.execute(command(0x0c, 0, &[]), Data::None).result(),
        0x04_0002
    );
    assert_eq!(host.controller.log(LogId(4), 0, 4096).into_data()[..4], [1, 0, 0, 0]);
    listed(host)
}

#[test]
fn a_host_reaches_the_new_namespace_only_after_it_has_seen_the_old_one_go() {
    let scratch = Scratch::new();
    let (target, new) = (serve(&scratch).start(), scratch.path("new"));
    let [mut live, lost, mut gone] =
        ["live", "lost", "gone"].map(|it| Sharer::connect(target.tcp(), it));
    gone.controller.configure(Configuration::STANDARD.with_enable(true).with_shutdown(1));
    let late = live.queue.begin_write(&[1; 512]);
    drop(lost);
    replace(&target, &new);

    live.queue.connection.send(&late);
    assert_eq!(live.queue.next_reply().unwrap().code(), 0x0b);
    let mut hosts = [live, Sharer::connect(target.tcp(), "lost")];
    for host in &mut hosts {
        assert_eq!(write(host), NO_SUCH_NAMESPACE);
        assert_eq!([scan(host), listed(host)], [[2], [2]]);
        host.queue = host.controller.queue(2, 16);
        assert_eq!(write(host), NO_SUCH_NAMESPACE);
        host.queue.execute(command(0x08, 2, &[]), Data::None).result();
    }
    assert_blank(&new);
    for host in &mut hosts {
        assert_eq!((scan(host), write(host)), (vec![1, 2], 0));
    }
    for name in ["live", "lost", "gone", "stranger"] {
        assert_eq!(write(&mut Sharer::connect(target.tcp(), name)), 0, "{name}");
    }
}

#[test]
fn a_restart_forgets_neither_who_knew_the_old_namespace_nor_who_knows_the_new() {
    let scratch = Scratch::new();
    let (mut target, new) = (serve(&scratch).start(), scratch.path("new"));
    let _before = ["early", "late"].map(|name| Sharer::connect(target.tcp(), name));
    target.stop();
    replace_and_restart(&mut target, [&scratch.path("old"), &new]);
    let mut early = Sharer::connect(target.tcp(), "early");
    assert_eq!(write(&mut early), NO_SUCH_NAMESPACE);
    assert_blank(&new);
    assert_eq!([scan(&mut early), scan(&mut early)], [vec![2], vec![1, 2]]);

    // A controller that asks before it opens an I/O queue resends nothing, and vouches for no other.
    let mut careful = Host::named(target.tcp(), "late").connect();
    careful.admin.execute(command(0x06, 1, &[3]), Data::Expect(4096)).result();
    careful.queue(1, 16).read(0, 512).result();
    careful.configure(Configuration::STANDARD.with_enable(true).with_shutdown(1));
    target.stop();
    target.restart_as_changed();
    let codes = ["early", "late"].map(|name| write(&mut Sharer::connect(target.tcp(), name)));
    assert_eq!(codes, [0, NO_SUCH_NAMESPACE]);
}

#[test]
fn a_host_that_checks_identifiers_gets_the_new_namespace_only_on_a_new_controller() {
    let scratch = Scratch::new();
    let (target, new) = (serve(&scratch).start(), scratch.path("new"));
    let connect = || Namespace::connect(&target.namespace(Transport::Tcp)).unwrap();
    let old = connect();
    let (other, first) = (old.sibling(2).unwrap(), target.controllers()[0]["id"].clone());
    old.write_at(0, &[1; 512]).unwrap();
    replace(&target, &new);
    wait_until("a new controller", || {
        assert!(old.write_at(0, &[1; 512]).is_err());
        other.write_at(0, &[2; 512]).unwrap();
        target.controllers().iter().any(|it| it["id"] != first && it["io_queues"] != 0)
    });
    assert!(old.write_at(0, &[1; 512]).is_err());
    assert_blank(&new);
    connect().write_at(0, &[3; 512]).unwrap();
    assert_eq!(fs::read(&new).unwrap()[..512], [3; 512]);
}
