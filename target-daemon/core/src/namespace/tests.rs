use farblock_backend::MemoryDisk;
use farblock_nvme::Status;
use uuid::Uuid;

use super::AccessState;
use crate::export::{Absence, Storage};
use crate::reservations::store::ReservationStore;
use crate::reservations::{Action, Reservations};

#[test]
fn reservations_that_do_not_persist_end_with_a_restart_and_not_with_a_move() {
    let mut state = Reservations::default();
    state.apply([1; 16], Action::Register { new: 1 }).unwrap();
    assert_eq!(state.apply([2; 16], Action::Nothing), Err(Status::RESERVATION_CONFLICT));
    let open = |bytes: &[u8]| {
        ReservationStore::open(std::sync::Arc::new(MemoryDisk::new(1).unwrap()), bytes, Uuid::nil())
    };
    let mut bytes = ReservationStore::blank(Uuid::nil());
    let record = open(&bytes).unwrap().record(&state);
    bytes[..record.len()].copy_from_slice(&record);
    let store = open(&bytes).unwrap();
    let storage = Storage { reservations: Some(store.clone()), ..Storage::new(store.backend) };
    for (absence, expected) in [(Absence::Standby, state), (Absence::Offline, Default::default())] {
        let mut access = AccessState::at_start(None, absence);
        access.activate(storage.clone());
        assert_eq!(*access.reservations, expected);
    }
    let restarted = AccessState::at_start(Some(storage), Absence::Standby);
    assert_eq!(*restarted.reservations, Reservations::default());
}
