use std::collections::BTreeMap;

use farblock_fabric::Timestamp;
use farblock_target_core::cluster::{Beat, Board, Gateway, Map, controller_ids};
use farblock_target_core::export::{FenceRequest, Fenced, HostKeys, Key, Keys};
use proptest::prelude::*;
use uuid::Uuid;

use super::catalog::Catalog;
use super::fences::Fences;
use super::hosts::{Definition, Field, SharedHost, Table};
use super::versioned::{decode, encode};

const IMAGE_KEY: &str = "catalog.image.00000000-0000-0000-0000-000000000002";
const IMAGE: &str = r#"{"version":1,"value":{"record":{"version":1,"name":"db@a",
    "id":"00000000-0000-0000-0000-000000000001","uuid":"00000000-0000-0000-0000-000000000002",
    "generation":0,"replaced":null,"awaits":null,"created":{"secs_since_epoch":1,"nanos_since_epoch":2},
    "contents":null,"origin":null,"size_bytes":8192,"block_size":512,"shared":false,"hosts":{},
    "max_iops":null,"max_bandwidth":null,"labels":{}},"stage":"live","image":"vm","snapshot":"a.2",
    "image_id":"10ab","depth":1,"group":32,"clearings":3}}"#;
const HOST: &str = r#"{"version":1,"value":{"definition":{"name":"n","groups":"a\nb"},
    "seen":{"00000000-0000-0000-0000-000000000001":{"own":{"name":7},"inherited":{}}}}}"#;
const MAP: &str = r#"{"version":1,"value":{"epoch":9,"gateways":{"2":{
    "id":"00000000-0000-0000-0000-000000000001","name":"b","instance":null,"client":"192.0.2.2:0/1",
    "lease_ms":2000,"listeners":[{"is_rdma":true,"socket":"192.0.2.2:4420","tls":false}],
    "state":"no_listener"}},"groups":{"1":{"paths":[2],"owner":2,"holder":{"incarnation":{"slot":2,
    "instance":"00000000-0000-0000-0000-000000000003"},"client":"192.0.2.2:0/2","is_abandoned":false}}},
    "former_clients":[],"change":null,"revision":1,"recent_keys":["catalog.host.a"]}}"#;

fn catalog(image: &str, host: &str) -> Catalog {
    Catalog::default()
        .with([(IMAGE_KEY.into(), image.into()), ("catalog.host.a".into(), host.into())].into())
}

#[test]
fn version_one_is_read_whole_and_a_newer_one_is_refused() {
    let (read, plain) =
        (catalog(IMAGE, HOST), |text: &str| text.replace(char::is_whitespace, "").into_bytes());
    assert_eq!(read.images[&Uuid::from_u128(2)].stored(), (IMAGE_KEY.to_owned(), plain(IMAGE)));
    assert_eq!(encode(&*read.hosts[&"a".parse().unwrap()]), plain(HOST));
    assert_eq!(encode(&decode::<Map>(MAP.as_bytes()).unwrap()), plain(MAP));

    let newer = catalog(r#"{"version":2}"#, r#"{"version":2,"value":[]}"#);
    assert!(
        newer.images.is_empty()
            && newer.damage.values().filter(|it| it.contains("Upgrade")).count() == 2
    );
    assert!(newer.definition(&"a".parse().unwrap()).unwrap().grant().suspended.is_some());
}

fn table(groups: &[&str], key: Option<&Key>) -> Definition {
    let dhchap = key.map(|it| Keys { host: it.clone().into(), controller: None });
    Definition::new(
        None,
        &Vec::from_iter(groups.iter().map(|&it| it.to_owned())),
        &HostKeys { dhchap, tls: None },
    )
}

fn own(definition: Definition) -> Table {
    Table { own: definition, ..Table::default() }
}

proptest! {
    #[test]
    fn a_damaged_entry_is_reported_or_can_still_be_served(at in 0..IMAGE.len(), damage in "[0-9@\"}]{0,12}") {
        let mut text = IMAGE.to_owned();
        text.replace_range(at..=at, &damage);
        let read = catalog(&text, HOST);
        prop_assert_eq!(read.images.len() + read.damage.len(), 1);
        prop_assert!(read.images.values().all(|it| (1..=32).contains(&it.group) && it.record.size_bytes >= 512));
    }

    /// Each step sets the groups or the key at one gateway, and every gateway then offers its table.
    #[test]
    fn a_hosts_field_is_what_was_set_last_at_any_gateway(steps in prop::collection::vec((0..3_usize, any::<bool>(), 0..3_usize), 0..12)) {
        let (groups, keys) = ([&[][..], &["a"], &["b", "a"]], [None, Some(Key::generate(None)), Some(Key::generate(None))]);
        let (mut tables, mut last) = (BTreeMap::from([(0, (1, 1))]), (1, 1));
        let definition = |(group, key): (usize, usize)| table(groups[group], keys[key].as_ref());
        let mut host = SharedHost::new(Uuid::nil(), &own(definition(last)));
        for (gateway, is_key, value) in steps {
            for fields in [tables.entry(gateway).or_default(), &mut last] {
                *if is_key { &mut fields.1 } else { &mut fields.0 } = value;
            }
            let given = [if is_key { Field::Dhchap } else { Field::Groups }];
            host.merge(Uuid::from_u128(gateway as u128), &own(definition(tables[&gateway])), &given);
            tables.iter().for_each(|(&id, &it)| host.merge(Uuid::from_u128(id as u128), &own(definition(it)), &[]));
            prop_assert_eq!(&host.definition, &Some(definition(last)));
        }
    }
}

#[test]
fn a_table_that_leaves_a_file_takes_its_groups_and_leaves_its_key() {
    let key = Key::generate(None);
    let mut host = SharedHost::new(Uuid::nil(), &own(table(&["a"], Some(&key))));
    host.lose_table(Uuid::nil());
    assert_eq!(host.definition, Some(table(&[], Some(&key))));
}

#[test]
fn a_key_that_no_call_gave_fills_a_gap_and_never_replaces_or_clears_another() {
    let ([first, second], [a, b]) =
        ([(); 2].map(|()| Key::generate(None)), [1, 2].map(Uuid::from_u128));
    let inherited = |key| Table { inherited: table(&[], key), ..Table::default() };
    let has = |host: &SharedHost, key| assert_eq!(host.definition, Some(table(&[], Some(key))));

    let mut host = SharedHost::new(a, &Table::default());
    host.merge(b, &own(table(&["old"], Some(&first))), &[]);
    for key in [Some(&second), None] {
        host.merge(a, &inherited(key), &[]);
        has(&host, &first);
    }

    let mut host = SharedHost::new(a, &inherited(Some(&first)));
    for key in [Some(&second), None] {
        host.merge(a, &inherited(key), &[]);
        has(&host, &second);
    }
}

#[test]
fn only_a_call_brings_a_deleted_host_back_and_not_into_its_old_groups() {
    let (key, gateway) = (Key::generate(None), Uuid::nil());
    let mut host = SharedHost::new(gateway, &own(table(&["a"], None)));
    host.definition = None;
    host.merge(gateway, &own(table(&["a"], Some(&key))), &[]);
    assert_eq!(host.definition, None);
    host.merge(gateway, &own(table(&["a"], Some(&key))), &[Field::Name]);
    assert_eq!(host.definition, Some(table(&[], Some(&key))));
}

#[test]
fn a_fence_is_answered_only_by_its_gateway_or_by_a_later_board_on_which_that_is_down() {
    let (controller_id, host_id, now) = (*controller_ids(2).start(), Uuid::nil(), Timestamp(1));
    let request =
        FenceRequest { subsystem: "s".into(), controller_id, token: 1, host: "h".into(), host_id };
    let (down, mut up, mut fences) = (Board::default(), Board::default(), Fences::default());
    up.map.gateways.insert(2, Gateway { instance: Some(Uuid::nil()), ..Gateway::default() });

    let earlier = fences.waiting(now);
    assert_eq!(fences.ask(request.clone(), now), None);
    fences.settle(&earlier, &down);
    let mut answer = |board: &Board| {
        assert_eq!(fences.ask(request.clone(), now), None);
        let asked = fences.waiting(now);
        fences.settle(&asked, board);
        fences.ask(request.clone(), now)
    };
    assert_eq!([answer(&up), answer(&down)], [None, Some(Fenced::Drained)]);
    up.beats.insert(
        Uuid::nil(),
        Beat { fenced: vec![(request.clone(), Fenced::Draining)], ..Beat::default() },
    );
    assert_eq!(answer(&up), Some(Fenced::Draining));
}
