use farblock_backend::MemoryDisk;
use proptest::prelude::*;
use uuid::Uuid;

use super::store::{DamagedStore, ReservationStore};
use super::*;

const NAMESPACE: Uuid = Uuid::from_u128(7);

fn action() -> impl Strategy<Value = (HostId, Action)> {
    (1..5u8, 0..9, 1..4u64, 0..4u64, 1..7u8).prop_map(|(host, choice, key, other, kind)| {
        let kind = ReservationType(kind);
        let action = match choice {
            0..3 => Action::Register { new: key },
            3 => Action::Replace { key: Some(key).filter(|_| kind.0 > 2), new: other },
            4 | 5 => Action::Acquire { key, kind },
            6 => Action::Preempt { key, kind, victim: other, abort: true },
            7 => Action::Release { key, kind },
            _ => Action::Clear { key },
        };
        ([host; 16], action)
    })
}

fn open(contents: &[u8]) -> Result<ReservationStore, DamagedStore> {
    ReservationStore::open(std::sync::Arc::new(MemoryDisk::new(1).unwrap()), contents, NAMESPACE)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(512))]

    #[test]
    fn only_registrants_hold_and_whoever_is_removed_is_told(
        actions in prop::collection::vec(action(), 1..80),
    ) {
        let mut state = Reservations::default();
        for (host, action) in actions {
            let before = state.clone();
            let Ok(effects) = state.apply(host, action) else {
                prop_assert_eq!(&state, &before);
                continue;
            };
            prop_assert!(state.held.is_none_or(|(_, holder)| state.keys.contains_key(&holder)));
            prop_assert!(effects.notified.iter().all(|it| it.0 != host && before.keys.contains_key(&it.0)));
            let removed = before.keys.keys().filter(|&it| *it != host && !state.keys.contains_key(it));
            let told = effects.notified.iter().filter(|it| it.1 != NotificationKind::RESERVATION_RELEASED);
            prop_assert!(removed.clone().eq(told.map(|it| &it.0)));
            let is_preempt = matches!(action, Action::Preempt { .. });
            prop_assert!(removed.filter(|_| is_preempt).eq(&effects.aborted));
            let counts = !matches!(action, Action::Acquire { .. } | Action::Release { .. });
            prop_assert_eq!(state.generation, before.generation + u32::from(counts));
        }
    }

    #[test]
    fn a_crash_leaves_the_old_state_or_the_new_and_one_damaged_byte_loses_nothing(
        steps in prop::collection::vec((action(), 0..3usize, 0..200usize), 1..30),
        damage in (0..2usize, 0..160usize, 1..=255u8),
    ) {
        let mut contents = ReservationStore::blank(NAMESPACE);
        for ((host, action), whole_writes, torn_bytes) in steps {
            let store = open(&contents).unwrap();
            let (old, mut new) = (store.loaded.clone(), store.loaded.clone());
            _ = new.apply(host, action);
            let record = store.record(&new);
            for write in 0..2.min(whole_writes + 1) {
                let bytes = if write < whole_writes { record.len() } else { torn_bytes };
                contents[store.spare_offset() as usize..][..bytes].copy_from_slice(&record[..bytes]);
                store.written();
            }
            let found = open(&contents).unwrap().loaded;
            prop_assert!(found == new || whole_writes == 0 && found == old);
            if whole_writes == 2 {
                let mut damaged = contents.clone();
                damaged[damage.0 * ReservationStore::BYTES / 2 + damage.1] ^= damage.2;
                prop_assert_eq!(open(&damaged).unwrap().loaded, new);
            }
        }
    }
}

#[test]
fn a_store_that_is_empty_short_or_another_namespaces_is_refused() {
    let blank = ReservationStore::blank(NAMESPACE);
    for contents in [&[][..], &[0; ReservationStore::BYTES], &blank[..4096]] {
        assert_eq!(open(contents).err(), Some(DamagedStore::Unreadable));
    }
    let other = Uuid::from_u128(8);
    assert_eq!(open(&ReservationStore::blank(other)).err(), Some(DamagedStore::Foreign(other)));
}

#[test]
fn the_first_format_still_opens() {
    let mut slot = b"FarbResv....\x01\0\0\0\x05\0\0\0\0\0\0\0".to_vec();
    slot.extend(NAMESPACE.as_bytes());
    slot.extend([9, 0, 0, 0, 2, 1, 1, 0]);
    slot.extend([[3; 16], [3; 16]].concat());
    slot.extend(0xabcd_u64.to_le_bytes());
    let checksum = crc32c::crc32c(&slot[12..]);
    slot[8..12].copy_from_slice(&checksum.to_le_bytes());
    slot.resize(ReservationStore::BYTES, 0);
    let (keys, held) = ([([3; 16], 0xabcd)].into(), Some((ReservationType(2), [3; 16])));
    assert_eq!(
        open(&slot).unwrap().loaded,
        Reservations { generation: 9, persistent: true, keys, held }
    );
}

#[test]
fn a_store_at_the_last_sequence_number_still_takes_changes() {
    let mut contents = ReservationStore::blank(NAMESPACE);
    contents[16..24].fill(0xff);
    let checksum = crc32c::crc32c(&contents[12..64]);
    contents[8..12].copy_from_slice(&checksum.to_le_bytes());
    let (store, mut state) = (open(&contents).unwrap(), Reservations::default());
    state.apply([1; 16], Action::Register { new: 1 }).unwrap();
    let record = store.record(&state);
    assert_eq!(record[16..24], [0xff; 8], "an older record would outrank it");
    for _ in 0..2 {
        contents[store.spare_offset() as usize..][..record.len()].copy_from_slice(&record);
        store.written();
    }
    assert_eq!(open(&contents).unwrap().loaded, state);
}

#[test]
fn the_registrants_have_a_limit_and_all_of_them_fit_a_slot() {
    let mut state = Reservations { persistent: true, ..Reservations::default() };
    let mut register =
        |host: u128| state.apply(host.to_le_bytes(), Action::Register { new: 1 }).is_ok();
    assert!((1..=1024).all(&mut register) && !register(1025) && register(1024));
    let mut contents = ReservationStore::blank(NAMESPACE);
    let record = open(&contents).unwrap().record(&state);
    contents[..record.len()].copy_from_slice(&record);
    assert_eq!(open(&contents).unwrap().loaded, state);
}
