//! Get Log Page.

use std::collections::BTreeSet;

use farblock_nvme::admin::{AdminOpcode, GetLogPage};
use farblock_nvme::log::{
    AnaGroup, AnaHeader, Effect, Effects, ErrorEntry, Firmware, Health, LogId,
};
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::vendor::OtherWriter;
use farblock_nvme::{ALL_NAMESPACES, Command, Nsid, Status, Text};
use zerocopy::IntoBytes;

use super::identify::FIRMWARE;
use super::{AdminContext, AdminState, discovery};
use crate::commands::QueueContext;
use crate::commands::nvm::reservation;
use crate::export::NamespaceExport;
use crate::namespace::MAX_REPORTED_GROUP;
use crate::stats::Counters;
use crate::subsystem::controller::ERROR_ENTRIES;

/// Reads a log page from any dword-aligned offset (LPO), with zeroes past its end.
pub(super) fn read(
    admin: &mut AdminState,
    command: &Command,
    cx: AdminContext<'_>,
) -> Result<Vec<u8>, Status> {
    let (arguments, context): (GetLogPage, _) = (command.arguments(), cx.context);
    if arguments.bytes() != u64::from(command.sgl.length()) {
        return Err(Status::SGL_LENGTH_INVALID);
    }
    let offset = usize::try_from(arguments.offset.get()).ok().filter(|offset| offset % 4 == 0);
    let length = command.sgl.length() as usize;
    // Where in the log page the bytes of `log` start.
    let (offset, mut start) = (offset.unwrap_or(usize::MAX), 0);
    let log: Vec<u8> = match (arguments.log, context.subsystem.nqn.is_discovery()) {
        (LogId::DISCOVERY, true) if context.controller.lacks_tls() => {
            return Err(Status::AUTHENTICATION_REQUIRED);
        }
        (LogId::DISCOVERY, true) => {
            let is_new = admin.discovery_seen.replace(cx.config.generation).is_none();
            let offers = discovery::offers(cx);
            if is_new {
                discovery::log_if_empty(cx, &offers);
            }
            let part;
            (start, part) = discovery::encode(cx.config.generation, &offers, offset, length);
            part
        }
        (LogId::ERRORS, false) => {
            let mut entries = context.controller.errors();
            entries.resize(ERROR_ENTRIES, ErrorEntry::default());
            entries.as_bytes().into()
        }
        (LogId::HEALTH, false) => health(Nsid::from(command.nsid), context)?.as_bytes().into(),
        (LogId::FIRMWARE, false) => {
            let mut firmware = Firmware::default();
            (firmware.active, firmware.versions[0]) = (1, Text::spaced(FIRMWARE));
            firmware.as_bytes().into()
        }
        (LogId::CHANGED_NAMESPACES, false) => {
            let log = changed_namespaces(&admin.changed_namespaces);
            admin.changed_namespaces.retain(|_| arguments.flags.retain_event());
            if !arguments.flags.retain_event() {
                context.end_scan(cx.now);
            }
            log
        }
        (LogId::EFFECTS, false) => effects().as_bytes().into(),
        (LogId::ANA, false) => {
            admin.ana_seen = context.ana_changes;
            ana(context, arguments.flags.specific() % 2 == 1)
        }
        (LogId::RESERVATIONS, false) => {
            context.controller.notices.lock().unwrap().take().as_bytes().into()
        }
        (LogId::OTHER_WRITER, false) => {
            other_writer(Nsid::from(command.nsid), cx)?.as_bytes().into()
        }
        (LogId::PATHS, false) => discovery::paths(cx).ok_or(Status::INVALID_LOG_PAGE)?,
        _ => return Err(Status::INVALID_LOG_PAGE),
    };
    // The ANA log page is as long as it could be by Identify, and nvme-cli reads all of that.
    let end = if arguments.log == LogId::ANA { MAX_ANA_BYTES } else { log.len() };
    let offset = Some(offset - start).filter(|&it| it <= end).ok_or(Status::INVALID_FIELD)?;
    let mut part = log.get(offset..).unwrap_or_default().to_vec();
    part.resize(length, 0);
    admin.masked.retain(|&log| log != arguments.log || arguments.flags.retain_event());
    Ok(part)
}

fn other_writer(nsid: Nsid, cx: AdminContext<'_>) -> Result<OtherWriter, Status> {
    let QueueContext { subsystem, controller, .. } = cx.context;
    let found = subsystem.other_writer(subsystem.namespace(nsid)?, controller, cx.now);
    let page = found.map(|(host_id, host)| OtherWriter { host_id, host: host.to_wire() });
    Ok(page.unwrap_or_default())
}

fn changed_namespaces(ids: &BTreeSet<Nsid>) -> Vec<u8> {
    const BYTES: usize = 4096;
    let mut log = Vec::from_iter(ids.iter().flat_map(|id| id.0.to_le_bytes()));
    if log.len() > BYTES {
        log = ALL_NAMESPACES.to_le_bytes().into();
    }
    log.resize(BYTES, 0);
    log
}

/// nvme-cli takes the most namespaces from NN, and Linux from MNAN, which is never more.
const MAX_ANA_BYTES: usize = size_of::<AnaHeader>()
    + MAX_REPORTED_GROUP as usize * size_of::<AnaGroup>()
    + NamespaceExport::MAX_ID as usize * size_of::<u32>();

fn ana(context: &QueueContext, groups_only: bool) -> Vec<u8> {
    let groups = context.subsystem.ana_groups(&context.ana_states);
    let (changes, mut header) = (context.ana_changes, AnaHeader::default());
    (header.changes, header.groups) = (changes.into(), (groups.len() as u16).into());
    let mut log = header.as_bytes().to_vec();
    for (id, (state, namespaces)) in groups {
        let listed = if groups_only { &[] } else { &namespaces[..] };
        let mut group = AnaGroup::default();
        (group.id, group.namespaces) = (id.into(), (listed.len() as u32).into());
        (group.changes, group.state) = (changes.into(), state.code().0);
        log.extend(group.as_bytes());
        log.extend(listed.iter().flat_map(|id| id.0.to_le_bytes()));
    }
    log
}

fn health(nsid: Nsid, context: &QueueContext) -> Result<Health, Status> {
    let QueueContext { subsystem, controller, .. } = context;
    let namespaces = subsystem.namespaces_named(if nsid == Nsid(0) { Nsid::ALL } else { nsid })?;
    let counters = Counters::sum(namespaces.iter().map(|it| &it.stats));
    let wide = |count: u64| u128::from(count).into();
    let mut health = crate::namespace::health::of(namespaces);
    health.data_units_read = wide(counters.bytes_read.div_ceil(512_000));
    health.data_units_written = wide(counters.bytes_written.div_ceil(512_000));
    (health.reads, health.writes) = (wide(counters.reads), wide(counters.writes));
    health.media_errors =
        health.media_errors.get().saturating_add(counters.media_errors.into()).into();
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
    let reads = [IoOpcode::READ, IoOpcode::COMPARE, IoOpcode::VERIFY, IoOpcode::RESERVATION_REPORT];
    let others = [IoOpcode::FLUSH, IoOpcode::HOLD];
    for opcode in reads.into_iter().chain(reservation::CHANGES).chain(others) {
        effects.io[usize::from(opcode.0)] = supported;
    }
    for opcode in
        [IoOpcode::WRITE, IoOpcode::WRITE_ZEROES, IoOpcode::DATASET_MANAGEMENT, IoOpcode::COPY]
    {
        effects.io[usize::from(opcode.0)] = supported.with_changes_blocks(true);
    }
    effects
}
