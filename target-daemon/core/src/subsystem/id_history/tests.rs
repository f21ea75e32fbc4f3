use proptest::prelude::*;

use super::file::{decode, encode};
use super::*;

/// Three IDs, each of which is free or has one of three namespaces.
fn layouts() -> impl Strategy<Value = Vec<BTreeMap<u32, Uuid>>> {
    let uuid = (0..3u128).prop_map(Uuid::from_u128);
    prop::collection::vec(prop::collection::btree_map(1..4u32, uuid, 0..=3), 1..12)
}

proptest! {
    #[test]
    fn a_host_sees_a_namespace_unless_its_id_has_meant_another_since_the_host_scanned(
        layouts in layouts(),
    ) {
        let (mut record, mut generations) = (Record::default(), Vec::new());
        for (now, layout) in layouts.iter().enumerate() {
            record.serve(layout);
            generations.push(record.generation);
            for (id, uuid) in layout {
                for scanned in 0..=now {
                    let mut since = layouts[scanned..].iter().take(now + 1 - scanned);
                    let meant_another = since.any(|it| it.get(id).is_some_and(|it| it != uuid));
                    let is_hidden = record.ids[id].reused_since > generations[scanned];
                    prop_assert_eq!(is_hidden, meant_another);
                }
            }
        }
    }

    #[test]
    fn the_file_keeps_a_history_whole_and_damage_to_it_cannot_hide_a_namespace_for_ever(
        layouts in layouts(),
        at: prop::sample::Index,
        damage in "[ \n0-9a-z]{0,3}",
    ) {
        let mut record = Record::default();
        layouts.iter().for_each(|layout| _ = record.serve(layout));
        let address = "tcp://[::1]:4420".into();
        let path = HostPath { host: "(unnamed)".parse().unwrap(), host_id: [7; 16], address };
        record.paths.insert(path.into(), record.generation);
        let records = BTreeMap::from([("subsystem".parse().unwrap(), record)]);
        let mut text = encode(&records);
        prop_assert_eq!(decode(&text), Some(records));

        let at = at.index(text.len());
        text.replace_range(at..=at, &damage);
        for record in decode(&text).unwrap_or_default().values() {
            prop_assert!(record.ids.values().all(|it| it.reused_since <= record.generation));
        }
    }
}

#[test]
fn hosts_that_vanish_neither_fill_the_record_nor_push_out_one_that_is_connected() {
    let history = IdHistories::default().of(&"subsystem".parse().unwrap());
    let path = |number: u128| HostPath {
        host: "host".parse().unwrap(),
        host_id: number.to_be_bytes(),
        address: String::new(),
    };
    let _connected = history.enter_path(path(u128::MAX), 1);
    (0..20_000).for_each(|number| drop(history.enter_path(path(number), 2)));
    assert!(history.record.lock().unwrap().paths.len() <= MAX_LOST_PATHS + PATHS_BETWEEN_COUNTS);
    assert_eq!(history.enter_path(path(u128::MAX), 2).1, 1);
}
