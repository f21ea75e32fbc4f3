//! Get Log Page.

use farblock_nvme::admin::{AdminOpcode, GetLogPage};
use farblock_nvme::log::{Effect, Effects, ErrorEntry, Firmware, Health, LogId};
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::{ALL_NAMESPACES, Command, Status, Text};
use zerocopy::IntoBytes;

use super::admin::Scene;
use super::connect::Binding;
use super::discovery;
use super::identify::FIRMWARE;
use crate::catalog::Counters;
use crate::controller::ERROR_ENTRIES;

/// Any dword-aligned part of a log, with zeroes past its end.
pub(super) fn read(command: &Command, scene: Scene<'_>) -> Result<Vec<u8>, Status> {
    let (arguments, binding): (GetLogPage, _) = (command.arguments(), scene.binding);
    if arguments.bytes() != u64::from(command.sgl.length()) {
        return Err(Status::SGL_LENGTH_INVALID);
    }
    let log: Vec<u8> = match (arguments.log, binding.subsystem.nqn.is_discovery()) {
        (LogId::DISCOVERY, true) => discovery::log(scene),
        (LogId::ERRORS, false) => {
            let mut entries = binding.controller.errors();
            entries.resize(ERROR_ENTRIES, ErrorEntry::default());
            entries.as_bytes().into()
        }
        (LogId::HEALTH, false) => health(command.nsid.get(), binding)?.as_bytes().into(),
        (LogId::FIRMWARE, false) => {
            let mut firmware = Firmware::default();
            (firmware.active, firmware.versions[0]) = (1, Text::spaced(FIRMWARE));
            firmware.as_bytes().into()
        }
        // Namespaces don't change while a target runs, so the list is empty.
        (LogId::CHANGED_NAMESPACES, false) => vec![0; 4096],
        (LogId::EFFECTS, false) => effects().as_bytes().into(),
        _ => return Err(Status::INVALID_LOG_PAGE),
    };
    let offset = usize::try_from(arguments.offset.get()).ok().filter(|offset| offset % 4 == 0);
    let mut part =
        offset.and_then(|offset| log.get(offset..)).ok_or(Status::INVALID_FIELD)?.to_vec();
    part.resize(command.sgl.length() as usize, 0);
    Ok(part)
}

fn health(nsid: u32, Binding { subsystem, controller, .. }: &Binding) -> Result<Health, Status> {
    let namespaces = match nsid {
        0 | ALL_NAMESPACES => &subsystem.namespaces[..],
        _ => &subsystem.namespaces[subsystem.position(nsid)?..][..1],
    };
    let counters = Counters::sum(namespaces);
    let wide = |count: u64| u128::from(count).into();
    let mut health = Health::default();
    health.warnings.set_reliability_degraded(namespaces.iter().any(|it| it.has_lost_writes()));
    health.spare_percent = 100;
    health.data_units_read = wide(counters.bytes_read.div_ceil(512_000));
    health.data_units_written = wide(counters.bytes_written.div_ceil(512_000));
    (health.reads, health.writes) = (wide(counters.reads), wide(counters.writes));
    health.media_errors = wide(counters.media_errors);
    health.error_entries = wide(controller.errors().first().map_or(0, |last| last.count.get()));
    Ok(health)
}

fn effects() -> Effects {
    use AdminOpcode as A;
    let (mut effects, supported) = (Effects::default(), Effect::new().with_supported(true));
    let features = [A::GET_FEATURES, A::SET_FEATURES];
    let others =
        [A::GET_LOG_PAGE, A::IDENTIFY, A::ABORT, A::EVENT_REQUEST, A::KEEP_ALIVE, A::FENCE];
    for opcode in features.into_iter().chain(others) {
        effects.admin[usize::from(opcode.0)] = supported;
    }
    for opcode in [IoOpcode::FLUSH, IoOpcode::READ, IoOpcode::COMPARE] {
        effects.io[usize::from(opcode.0)] = supported;
    }
    for opcode in [IoOpcode::WRITE, IoOpcode::WRITE_ZEROES, IoOpcode::DATASET_MANAGEMENT] {
        effects.io[usize::from(opcode.0)] = supported.with_changes_blocks(true);
    }
    effects
}
