//! Farblock's additions to the protocol, and offline namespaces, with the target as a library.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use farblock::Uuid;
use farblock_backend::Backend;
use farblock_nvme::fabrics::Configuration;
use farblock_target_core::export::{
    Absence, Access, Geometry, NamespaceExport, ReservationStore, Storage, SubsystemExport,
    WriteCache,
};
use farblock_target_core::{Nqn, Settings, Target};
use farblock_tests::fixtures::promotion::Pair;
use farblock_tests::raw::{Data, Queue, Sharer, command, fused};
use farblock_tests::{MIB, NQN, Scratch, Serve, wait_until};

const CONFLICT: u16 = 0x83;

const DENIED: u16 = 0x286;

const INACCESSIBLE: u16 = 0x302;

const EPOCH: u64 = 0x1122_3344_5566_7788;

fn nqn() -> Nqn {
    NQN.parse().unwrap()
}

fn file(contents: &[u8]) -> Arc<dyn Backend> {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(contents, 0).unwrap();
    farblock_backend::from_file(file).unwrap()
}

/// A write-back namespace on a file, with a store for its reservations.
fn namespace(id: u32) -> NamespaceExport {
    let uuid = Uuid::from_u128(id.into());
    let (mut storage, blank) = (Storage::new(file(&[0; MIB])), ReservationStore::blank(uuid));
    storage.reservations = Some(ReservationStore::open(file(&blank), &blank, uuid).unwrap());
    storage.cache_epoch = EPOCH;
    let mut export = NamespaceExport::new(id, uuid, Some(storage), Geometry::plain(512, 1 << 20));
    export.write_cache = WriteCache::Back;
    export
}

/// A target, and its address.
fn serve(namespaces: Vec<NamespaceExport>) -> (Target, String) {
    let export = SubsystemExport::new(nqn(), "serial".into(), Access::AnyHost, namespaces);
    let cores = farblock_fabric::cores::allowed().unwrap().into_iter().take(2).collect();
    let target = Target::start(vec![export], Settings { cores, ..Settings::default() }).unwrap();
    let endpoints = target.listen(&["tcp://127.0.0.1:0".parse().unwrap()]).unwrap();
    (target, endpoints[0].to_string())
}

fn registered(address: &str, name: &str, key: u64) -> Sharer {
    let mut host = Sharer::connect(address, name);
    assert_eq!(host.register(key), 0);
    host
}

fn claim(host: &mut Sharer, key: u64) -> u16 {
    host.send(0x81, 1 << 8, &[key, 0])
}

fn hold(queue: &mut Queue) {
    queue.execute(command(0x80, 1, &[]), Data::None).result();
}

fn write(queue: &mut Queue) -> u16 {
    queue.write(0, &[1; 512]).code()
}

fn shut_down(mut host: Sharer) {
    host.controller.configure(Configuration::STANDARD.with_enable(true).with_shutdown(1));
}

/// The host ID and the end of the name in the log page of the other writer.
fn other_writer(host: &mut Sharer) -> ([u8; 16], String) {
    let read = command(0x02, 1, &[0xc0 | (272 / 4 - 1) << 16]);
    let page = host.controller.admin.execute(read, Data::Expect(272)).into_data();
    let name = str::from_utf8(&page[16..]).unwrap().trim_end_matches('\0');
    (page[..16].try_into().unwrap(), name.rsplit(':').next().unwrap().into())
}

fn names(hosts: Vec<Nqn>) -> Vec<String> {
    hosts.iter().map(|host| host.as_str().rsplit(':').next().unwrap().into()).collect()
}

#[test]
fn a_claim_is_refused_while_a_host_that_has_written_is_connected() {
    let (target, address) = serve(vec![namespace(1), namespace(2)]);
    let (mut newcomer, mut writer) =
        (registered(&address, "new", 2), Sharer::connect(&address, "old"));
    let has_controllers =
        |count| wait_until("controllers to end", || target.controllers().len() == count);
    assert_eq!(target.users(&nqn(), 1), []);
    writer.queue.read(0, 512).result();
    writer.queue.execute(command(0x00, 1, &[]), Data::None).result();
    writer.queue.execute(command(0x08, 2, &[]), Data::None).result();
    assert_eq!(writer.queue.write(1 << 30, &[1; 512]).code(), 0x80);
    assert_eq!(names(target.users(&nqn(), 1)), ["old"]);
    assert_eq!([target.writers(&nqn(), 1).len(), target.writers(&nqn(), 2).len()], [0, 1]);
    assert_eq!(other_writer(&mut newcomer), ([0; 16], String::new()));

    assert_eq!([write(&mut writer.queue), write(&mut newcomer.queue)], [0, 0]);
    assert_eq!(claim(&mut newcomer, 2), DENIED);
    assert_eq!(other_writer(&mut newcomer), (writer.id, "old".into()));
    assert_eq!((newcomer.report().kind, write(&mut writer.queue)), (0, 0));

    // Another of its paths comes and goes, and then it loses the one that wrote.
    shut_down(Sharer::connect(&address, "old"));
    assert_eq!(claim(&mut newcomer, 2), DENIED);
    drop(writer);
    has_controllers(1);
    assert_eq!(names(target.writers(&nqn(), 1)), ["new"]);
    let reconnected = Sharer::connect(&address, "old");
    assert_eq!(claim(&mut newcomer, 2), DENIED);
    shut_down(reconnected);

    // It stays connected, but shuts down the controller that wrote.
    let [_idle, mut writer] = ["old"; 2].map(|name| Sharer::connect(&address, name));
    assert_eq!(other_writer(&mut newcomer).1, "");
    assert_eq!([write(&mut writer.queue), claim(&mut newcomer, 2)], [0, DENIED]);
    shut_down(writer);
    assert_eq!([claim(&mut newcomer, 2), claim(&mut newcomer, 2)], [0, 0]);
    assert_eq!(newcomer.report().keys, [(2, true)]);
}

#[test]
fn a_writer_is_still_one_when_it_has_reconnected_to_a_restarted_target() {
    let scratch = Scratch::new();
    let keys = format!("path = '{}'\nsize = '1M'\nblock_size = 512", scratch.path("disk"));
    let mut target = Serve::namespace(&keys).start();
    let [mut stays, mut leaves] =
        ["stays", "leaves"].map(|name| Sharer::connect(target.tcp(), name));
    assert_eq!([write(&mut stays.queue), write(&mut leaves.queue)], [0, 0]);
    shut_down(leaves);
    target.stop();
    target.restart();
    let [stays, _back] = ["stays", "leaves"].map(|name| Sharer::connect(target.tcp(), name));
    let mut newcomer = registered(target.tcp(), "new", 1);
    assert_eq!(claim(&mut newcomer, 1), DENIED);
    shut_down(stays);
    assert_eq!(claim(&mut newcomer, 1), 0);
}

#[test]
fn a_writer_is_still_one_after_a_switch_and_after_a_failover() {
    for is_killed in [false, true] {
        let pair = Pair::new();
        let [mut first, second] = [1, 2].map(|node| pair.node(node));
        first.ask("promote --init").succeeds();
        let [mut before, idle] =
            [&first, &second].map(|node| Sharer::connect(node.tcp(), "writer"));
        let _reader = Sharer::connect(second.tcp(), "reader");
        assert_eq!(write(&mut before.queue), 0);
        if is_killed {
            let store =
                || String::from_utf8_lossy(&fs::read(pair.0.path("held1")).unwrap()).into_owned();
            wait_until("the writer is on record", || store().contains(r#""writers":[""#));
            first.kill();
        } else {
            first.ask("demote").succeeds();
        }
        second.ask("promote").succeeds();
        let mut newcomer = registered(second.tcp(), "new", 1);
        assert_eq!(claim(&mut newcomer, 1), DENIED);
        shut_down(idle);
        assert_eq!(claim(&mut newcomer, 1), 0);
    }
}

#[test]
fn of_a_claim_and_a_first_write_that_race_only_one_succeeds() {
    let (_target, address) = serve(vec![namespace(1)]);
    let mut claimant = registered(&address, "claimant", 1);
    for round in 0..60 {
        let mut writer = Sharer::connect(&address, "writer");
        let keys = [1u64, 0].map(u64::to_le_bytes).concat();
        let mut sends = [
            (&mut claimant.queue, command(0x81, 1, &[1 << 8]), &keys[..]),
            (&mut writer.queue, command(0x01, 1, &[0, 0, 1 << 30]), &[1; 512]),
        ];
        sends.rotate_left(round % 2);
        sends.into_iter().for_each(|(queue, it, data)| _ = queue.submit(it, Data::InCapsule(data)));
        let codes = [&mut claimant, &mut writer].map(|it| it.queue.next_reply().unwrap().code());
        assert!(matches!(codes, [0, CONFLICT] | [DENIED, 0]), "{codes:x?}");
        assert_eq!(claimant.release(1, 1), 0);
        shut_down(writer);
    }
}

#[test]
fn a_hold_that_is_lost_stays_lost_and_its_host_is_no_longer_a_writer() {
    let (_target, address) = serve(vec![namespace(1), namespace(2)]);
    for by_clearing in [false, true] {
        let [mut first, mut second] =
            [("a", 1), ("b", 2)].map(|it| registered(&address, it.0, it.1));
        assert_eq!(claim(&mut first, 1), 0);
        let mut idle = first.controller.queue(2, 16);
        [&mut first.queue, &mut idle].into_iter().for_each(hold);
        assert_eq!(write(&mut first.queue), 0);
        let mut copy = Sharer::connect(&address, "a");
        assert_eq!([claim(&mut first, 1), claim(&mut copy, 1)], [0, DENIED]);
        assert_eq!(other_writer(&mut copy), (first.id, "a".into()));
        let late = first.queue.begin_write(&[9; 512]);

        if by_clearing {
            assert_eq!([second.clear(2), second.register(2)], [0, 0]);
        } else {
            assert_eq!([second.preempt(2, 1, 1), second.release(2, 1)], [0, 0]);
        }
        first.queue.connection.send(&late);
        assert_eq!(first.queue.next_reply().unwrap().code(), CONFLICT);
        assert_eq!(first.queue.read(0, 512).into_data(), [1; 512]);
        first.queue.execute(command(0x08, 2, &[]), Data::None).result();
        assert_eq!([claim(&mut second, 2), second.release(2, 1)], [0, 0]);

        // Neither a new reservation nor a second Hold revives it, on a queue that saw none of that.
        assert_eq!([copy.register(1), claim(&mut copy, 1), claim(&mut copy, 1)], [0, 0, 0]);
        hold(&mut idle);
        hold(&mut copy.queue);
        assert_eq!([write(&mut idle), write(&mut copy.queue)], [CONFLICT, 0]);
        assert_eq!(copy.clear(1), 0);
        hold(&mut second.queue);
        assert_eq!(write(&mut second.queue), CONFLICT, "it was no holder at its Hold");
        [first, second, copy].into_iter().for_each(shut_down);
    }
}

#[test]
fn a_hold_without_the_storage_goes_by_the_reservations_that_come_with_that() {
    let (target, address) = serve(vec![namespace(1)]);
    let [mut holder, mut other] = [("a", 1), ("b", 2)].map(|it| registered(&address, it.0, it.1));
    assert_eq!(claim(&mut holder, 1), 0);
    hold(&mut holder.queue);
    let storage = target.take_offline(&nqn(), 1).unwrap().unwrap();
    let mut later = holder.controller.queue(2, 16);
    [&mut later, &mut other.queue].into_iter().for_each(hold);
    target.activate(&nqn(), 1, storage).unwrap();
    assert_eq!([write(&mut holder.queue), write(&mut later), holder.release(1, 1)], [0, 0, 0]);
    assert_eq!([write(&mut later), write(&mut other.queue)], [CONFLICT; 2]);
}

#[test]
fn what_may_still_be_in_the_cache_is_answered_with_its_epoch() {
    let mut through = namespace(2);
    through.write_cache = WriteCache::Through;
    let (_target, address) = serve(vec![namespace(1), through]);
    let mut host = Sharer::connect(&address, "host");
    let (block, one_range) =
        (Data::InCapsule(&[0; 512]), [0, 8u64, 0, 0].map(u64::to_le_bytes).concat());
    let discarded = [1u64 << 32, 0].map(u64::to_le_bytes).concat();
    for (nsid, fua, epoch) in [(1, 0, EPOCH), (1, 1 << 30, 0), (2, 0, 0)] {
        for (opcode, data) in
            [(0x01, block), (0x08, Data::None), (0x19, Data::InCapsule(&one_range))]
        {
            let reply = host.queue.execute(command(opcode, nsid, &[0, 0, fua]), data);
            assert_eq!(reply.result(), epoch, "opcode {opcode} on {nsid}");
        }
        host.queue.submit(fused(1, command(0x05, nsid, &[])), block);
        host.queue.submit(fused(2, command(0x01, nsid, &[0, 0, fua])), block);
        assert_eq!([(); 2].map(|()| host.queue.next_reply().unwrap().result()), [0, epoch]);
        assert_eq!(host.queue.execute(command(0x00, nsid, &[]), Data::None).result(), EPOCH);
    }
    let discard = host.queue.execute(command(0x09, 1, &[0, 4]), Data::InCapsule(&discarded));
    assert_eq!([discard.result(), host.queue.read(0, 512).result()], [EPOCH, 0]);

    let (_other, elsewhere) = serve(vec![namespace(1)]);
    let instance = |address| Sharer::connect(address, "host").controller.identify().instance;
    let [first, again, other] = [&address, &address, &elsewhere].map(|it| instance(it));
    assert!(first == again && first != other && first != [0; 16]);
}

#[test]
fn an_offline_namespace_makes_only_its_own_hosts_wait_then_fails_and_can_come_back() {
    let offline = |id: u32| {
        let mut export = namespace(1);
        (export.id, export.uuid) = (id, Uuid::from_u128(id.into()));
        (export.storage, export.absence) = (None, Absence::Offline);
        export
    };
    let (target, address) =
        serve([namespace(1), namespace(2)].into_iter().chain((3..300).map(offline)).collect());
    let mut host = registered(&address, "host", 1);
    let limits = host.controller.identify();
    // The group and the state of a namespace, by a log of the size that Linux reads.
    let group_of = |host: &mut Sharer, nsid: u32| {
        let bytes = 16 + 32 * limits.ana_groups.get() + 4 * limits.max_namespaces.get();
        let groups = crate::ana::groups_within(host, bytes as usize);
        assert!(groups.len() <= limits.ana_groups.get() as usize);
        assert!(groups.iter().all(|it| it.0 <= limits.max_ana_group.get() && it.2.is_sorted()));
        let (group, state, _) = groups.into_iter().find(|it| it.2.contains(&nsid)).unwrap();
        let identify = host.controller.admin.execute(command(0x06, nsid, &[]), Data::Expect(4096));
        assert_eq!(identify.into_data()[92..96], group.to_le_bytes());
        (group, state)
    };
    assert_eq!([1, 3, 299].map(|nsid| group_of(&mut host, nsid)), [(1, 1), (131, 3), (171, 3)]);
    assert_eq!([host.acquire(1, 1), write(&mut host.queue)], [0, 0]);
    assert!(target.fail_offline(&nqn(), 1).is_err());

    host.controller.admin.execute(command(0x09, 0, &[0x0b, 1 << 11]), Data::None).result();
    let expect = |host: &mut Sharer, group, status: u16| {
        assert_eq!(
            host.controller.admin.execute(command(0x0c, 0, &[]), Data::None).result(),
            0x0c_0302
        );
        assert_eq!([group_of(host, 1), group_of(host, 2)], [group, (1, 1)]);
        let flush = host.queue.execute(command(0x00, 1, &[]), Data::None);
        for reply in [flush, host.queue.read(0, 512), host.queue.write(1, &[2; 512])] {
            assert_eq!(reply.completion.status().into_bits(), status);
        }
        host.queue.execute(command(0x08, 2, &[]), Data::None).result();
    };
    let storage = target.take_offline(&nqn(), 1).unwrap().unwrap();
    expect(&mut host, (129, 3), INACCESSIBLE);
    target.fail_offline(&nqn(), 1).unwrap();
    expect(&mut host, (1, 1), 0x4082);
    target.activate(&nqn(), 1, storage).unwrap();
    expect(&mut host, (1, 1), 0);
    assert_eq!(host.report().keys, [(1, true)]);
    assert_eq!(host.queue.read(0, 512).into_data(), [1; 512]);

    target.fail_offline(&nqn(), 3).unwrap();
    target.deactivate_all(&nqn()).unwrap();
    assert_eq!([1, 3, 4].map(|nsid| target.absence(&nqn(), nsid)), [Some(Absence::Standby); 3]);
    assert_eq!(group_of(&mut host, 3), (1, 3));
}
