//! Reservation stores: opened, and then served to a host that reads and changes them.

use farblock_nvme::Command;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::reservation::{Report, ReservationType, Reserve};
use farblock_sim::world::{self, Drive};
use farblock_sim::{NQN, namespace, subsystem};
use farblock_target_core::export::ReservationStore;

use crate::stage::{HOST, Stage};

const SLOT_BYTES: usize = ReservationStore::BYTES / 2;
const HEADER_BYTES: usize = 64;
const REGISTRANT_BYTES: usize = 24;

/// The first byte says which slots get a right checksum. Each half of the rest starts one slot.
/// True if the store was taken.
pub fn run(input: &[u8]) -> bool {
    let Some((&setting, rest)) = input.split_first() else { return false };
    let mut contents = Vec::new();
    for (half, bit) in <[_; 2]>::from(rest.split_at(rest.len() / 2)).into_iter().zip([1, 2]) {
        let mut slot = half.to_vec();
        slot.resize(SLOT_BYTES, 0);
        let registrants = usize::from(u16::from_le_bytes([slot[46], slot[47]]));
        let checked = slot.get(12..HEADER_BYTES + registrants * REGISTRANT_BYTES);
        if let Some(checksum) = checked.filter(|_| setting & bit == 0).map(crc32c::crc32c) {
            slot[8..12].copy_from_slice(&checksum.to_le_bytes());
        }
        contents.extend(slot);
    }
    let Some((mut stage, line)) = serve(&contents) else { return false };
    // It has the ID and the key of the seeds' first registrant.
    let (keys, kind) = ([1u64, 2].map(u64::to_le_bytes), ReservationType(setting >> 2 & 7));
    for (opcode, action) in [
        (IoOpcode::RESERVATION_REGISTER, setting >> 5 & 3),
        (IoOpcode::RESERVATION_ACQUIRE, setting >> 6),
    ] {
        let command = Command::new(opcode.0, 1, Reserve::new(action, kind));
        stage.call(line, command, keys.as_flattened()).expect("an answer");
    }
    let before = report(&mut stage, line);
    stage.finish();

    let contents = stage.world.borrow_mut().drives[1].sync_and_read();
    let (mut stage, line) = serve(&contents).expect("the target has damaged its store");
    if before.persistent {
        assert_eq!(report(&mut stage, line), before, "a restart has changed the reservations");
    }
    true
}

fn serve(contents: &[u8]) -> Option<(Stage, usize)> {
    let mut export = namespace(1, 0, 1);
    let store = ReservationStore::open(world::backend(1), contents, export.uuid).ok()?;
    export.storage.as_mut().unwrap().reservations = Some(store);
    let drives = vec![Drive::new(1), Drive::holding(contents)];
    let mut stage = Stage::new(0, drives, vec![subsystem(vec![export])]);
    let line = stage.attach(HOST, 1, NQN);
    Some((stage, line))
}

fn report(stage: &mut Stage, line: usize) -> farblock::reservation::Report {
    let room = vec![0; 68 << 10];
    let command = Command::new(IoOpcode::RESERVATION_REPORT.0, 1, Report::new(room.len() as u32));
    let answer = stage.demand(line, command, &room);
    let report = farblock::reservation::Report::decode(&answer.data).unwrap().unwrap();
    let is_held = report.registrants.iter().any(|registrant| registrant.holds);
    assert_eq!(is_held, report.kind.is_some(), "{report:?}");
    report
}

/// A blank store, and one with two registrants and a reservation.
pub fn seeds() -> Vec<Vec<u8>> {
    let blank = ReservationStore::blank(namespace(1, 0, 1).uuid)[..HEADER_BYTES].to_vec();
    let mut held = blank.clone();
    (held[44], held[46]) = (ReservationType::WRITE_EXCLUSIVE.0, 2);
    held[48..].fill(2);
    for host in [1, 2] {
        held.extend([host; 16].into_iter().chain(u64::from(host).to_le_bytes()));
    }
    let input = |setting, slot: &[u8]| [&[setting], slot, slot].concat();
    vec![input(0, &blank), input(0b0100_0100, &held), input(0b1001_0110, &held)]
}
