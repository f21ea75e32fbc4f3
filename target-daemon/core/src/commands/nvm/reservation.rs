//! Parsing the reservation commands, and building the data of Reservation Report.

use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::reservation::{Keys, Registrant, Report, ReportHeader, Reserve};
use farblock_nvme::{Command, PAGE_BYTES, Status};
use zerocopy::{FromZeros, IntoBytes};

use crate::commands::QueueContext;
use crate::reservations::{Action, Reservations};

pub(crate) const CHANGES: [IoOpcode; 4] = [
    IoOpcode::RESERVATION_REGISTER,
    IoOpcode::RESERVATION_ACQUIRE,
    IoOpcode::RESERVATION_RELEASE,
    IoOpcode::CLAIM,
];

/// The action of a Reservation Register, Acquire or Release, or of a Claim, and the PTPL state that
/// it asks for (CPTPL). With empty `data` it checks all but the keys.
pub(crate) fn parse(
    command: &Command,
    data: &[u8],
    context: &QueueContext,
) -> Result<(Action, Option<bool>), Status> {
    let (opcode, Reserve { flags, kind, persistence, .. }) =
        (IoOpcode(command.opcode), command.arguments());
    let least =
        if opcode == IoOpcode::RESERVATION_RELEASE { size_of::<u64>() } else { size_of::<Keys>() };
    if !(least..=PAGE_BYTES).contains(&(command.sgl.length() as usize)) {
        return Err(Status::SGL_LENGTH_INVALID);
    } else if context.controller.host.id == [0; 16] {
        // All hosts with a zero Host Identifier would be one registrant.
        return Err(Status::HOST_ID_MISSING);
    }
    let mut keys = Keys::new_zeroed();
    keys.as_mut_bytes().iter_mut().zip(data).for_each(|(to, from)| *to = *from);
    let (key, other) = (keys.current.get(), keys.other.get());
    if opcode == IoOpcode::RESERVATION_REGISTER {
        let key = (!flags.ignore_key()).then_some(key);
        let action = match flags.action() {
            _ if persistence.persist() && !persistence.change() => {
                return Err(Status::INVALID_FIELD);
            }
            Reserve::REGISTER => Action::Register { new: other },
            Reserve::UNREGISTER => Action::Replace { key, new: 0 },
            Reserve::REPLACE => Action::Replace { key, new: other },
            _ => return Err(Status::INVALID_FIELD),
        };
        return Ok((action, persistence.change().then_some(persistence.persist())));
    }
    let action = match (opcode == IoOpcode::RESERVATION_RELEASE, flags.action()) {
        _ if flags.ignore_key() => return Err(Status::INVALID_FIELD),
        (true, Reserve::CLEAR) => Action::Clear { key },
        _ if !kind.is_valid() => return Err(Status::INVALID_FIELD),
        (true, Reserve::RELEASE) => Action::Release { key, kind },
        (false, Reserve::ACQUIRE) => Action::Acquire { key, kind },
        (false, action @ (Reserve::PREEMPT | Reserve::PREEMPT_AND_ABORT)) => Action::Preempt {
            key,
            kind,
            victim: other,
            abort: action == Reserve::PREEMPT_AND_ABORT,
        },
        _ => return Err(Status::INVALID_FIELD),
    };
    Ok((action, None))
}

pub(crate) fn check_report(command: &Command) -> Result<(), Status> {
    let (report, length) = (command.arguments::<Report>(), command.sgl.length() as usize);
    if report.extended.is_multiple_of(2) {
        Err(Status::HOST_ID_FORMAT)
    } else if length > MAX_TRANSFER_BYTES {
        Err(Status::INVALID_FIELD)
    } else if report.bytes() != length as u64 {
        Err(Status::SGL_LENGTH_INVALID)
    } else {
        Ok(())
    }
}

/// Fills `into` with as much of the report as fits, and zeroes after it.
pub(crate) fn report(reservations: &Reservations, into: &mut [u8]) {
    let mut header = ReportHeader::default();
    header.generation = reservations.generation.into();
    header.kind = reservations.held.unwrap_or_default().0;
    header.registrants = (reservations.keys.len() as u16).into();
    header.persistent = reservations.persistent.into();
    let registrants = Vec::from_iter(reservations.keys.iter().map(|(host, &key)| {
        let mut it = Registrant::default();
        (it.controller_id, it.host_id) = (u16::MAX.into(), *host);
        (it.key, it.holds) = (key.into(), reservations.is_holder(host).into());
        it
    }));
    let mut bytes = [header.as_bytes(), registrants.as_bytes()].concat();
    bytes.resize(into.len(), 0);
    into.copy_from_slice(&bytes);
}
