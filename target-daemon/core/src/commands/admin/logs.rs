//! Get Log Page.

use std::collections::BTreeSet;
use std::net::IpAddr;

use farblock_fabric::{Endpoint, Transport};
use farblock_nvme::admin::{AdminOpcode, GetLogPage};
use farblock_nvme::discovery::{
    AddressFamily, Entry, EntryKind, Header, Requirements, TransportType,
};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ANY_CONTROLLER};
use farblock_nvme::log::{
    AnaGroup, AnaHeader, Effect, Effects, ErrorEntry, Firmware, Health, LogId,
};
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::vendor::OtherWriter;
use farblock_nvme::{ALL_NAMESPACES, Command, Nqn, Nsid, Status, Text};
use zerocopy::IntoBytes;

use super::identify::FIRMWARE;
use super::{AdminContext, AdminState};
use crate::commands::QueueContext;
use crate::commands::nvm::reservation;
use crate::export::NamespaceExport;
use crate::ids::Host;
use crate::namespace::MAX_REPORTED_GROUP;
use crate::stats::{Counters, Incident};
use crate::subsystem::ana::Port;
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
            let entries = discovery(cx);
            if is_new && entries.iter().all(|it| it.kind != EntryKind::STORAGE) {
                log_empty_discovery(cx, !entries.is_empty());
            }
            let mut header = Header::default();
            header.generation = cx.config.generation.into();
            header.entries = (entries.len() as u64).into();
            // A host reads a long log in many parts, so only the entries in this part are encoded.
            // The header is as long as an entry.
            let first = (offset / size_of::<Entry>()).min(entries.len());
            let (count, header) = (length / size_of::<Entry>() + 2, header.as_bytes());
            let entries = entries[first.saturating_sub(1)..].iter().take(count);
            let entries = Vec::from_iter(entries.map(discovery_entry));
            start = first * size_of::<Entry>();
            [if first == 0 { header } else { &[] }, entries.as_bytes()].concat()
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

fn log_empty_discovery(cx: AdminContext<'_>, has_referrals: bool) {
    let Host { nqn: host, name, peer, .. } = &*cx.context.controller.host;
    let reason = "it is allowed to use no subsystem at a listener that it can reach. To let it in, \
                  use `farblockd host add`";
    if has_referrals {
        // In a fleet that is usual, since the host's storage is on some other node.
        tracing::info!(%host, %peer, "discovery offers only referrals to {name} at {peer}");
        return;
    }
    cx.shared.incidents.count(Incident::EmptyDiscovery);
    tracing::warn!(%host, %peer, reason, "discovery offers nothing to {name} at {peer}: {reason}");
}

/// What an entry of the Discovery log says.
struct Offer {
    kind: EntryKind,
    subsystem: Nqn,
    port_id: u16,
    listener: Endpoint,
    tls: bool,
}

/// The Discovery log's entries, which depend on the host that reads it and on the address it used.
fn discovery(cx: AdminContext<'_>) -> Vec<Offer> {
    let (host, local) = (&cx.context.controller.host, cx.local.socket.ip());
    let ports = cx.config.ports.iter().map(|(port, _)| port);
    let listeners = ports.filter_map(|port| Some((port, reachable(port.endpoint, local)?)));
    let listeners = Vec::from_iter(listeners);
    let mut entries = Vec::new();
    for subsystem in cx.config.subsystems.values() {
        if !subsystem.nqn.is_discovery() && subsystem.export.access.allows(&host.nqn) {
            // A listener with TLS is always listed, which tells a host without a key what it lacks.
            let is_usable = |port: &Port| {
                port.offers(&subsystem.export)
                    && (port.tls || cx.config.demand(subsystem, &host.nqn, port).is_ok())
            };
            for &(port, listener) in listeners.iter().filter(|it| is_usable(it.0)) {
                let (kind, subsystem) = (EntryKind::STORAGE, subsystem.nqn.clone());
                entries.push(Offer { kind, subsystem, port_id: port.id, listener, tls: port.tls });
            }
        }
    }
    let others = cx.config.referrals.iter().filter_map(|&it| reachable(it, local));
    let others = others.filter(|other| listeners.iter().all(|(_, own)| own != other));
    let (kind, port_id) = (EntryKind::REFERRAL, 0);
    entries.extend(others.map(|listener| Offer {
        kind,
        subsystem: Nqn::discovery(),
        port_id,
        listener,
        tls: false,
    }));
    entries
}

/// The address by which a host that is connected to `local` can reach `endpoint`, if there is one.
fn reachable(mut endpoint: Endpoint, local: IpAddr) -> Option<Endpoint> {
    let ip = endpoint.socket.ip();
    if ip.is_unspecified() {
        endpoint.socket.set_ip(local);
        (ip.is_ipv4() == local.is_ipv4()).then_some(endpoint)
    } else {
        // To a host elsewhere, a loopback address would mean its own machine.
        (!ip.is_loopback() || local.is_loopback()).then_some(endpoint)
    }
}

fn discovery_entry(&Offer { kind, ref subsystem, port_id, listener, tls }: &Offer) -> Entry {
    let ip = listener.socket.ip();
    let mut entry = Entry::default();
    (entry.transport, entry.details) = match listener.transport {
        Transport::Rdma => (TransportType::RDMA, Entry::RDMA_DETAILS),
        Transport::Tcp if tls => (TransportType::TCP, Entry::TLS_DETAILS),
        Transport::Tcp => (TransportType::TCP, [0; 3]),
    };
    entry.family = if ip.is_ipv4() { AddressFamily::IPV4 } else { AddressFamily::IPV6 };
    (entry.kind, entry.subsystem, entry.port_id) = (kind, subsystem.to_wire(), port_id.into());
    // Without TLS, TREQ's secure channel stays "not specified". Given "not required", nvme-cli takes
    // TLS to be on offer and asks for it.
    let secure_channel = if tls { Requirements::REQUIRED } else { 0 };
    entry.requirements =
        Requirements::new().with_secure_channel(secure_channel).with_optional_flow_control(true);
    entry.controller_id = ANY_CONTROLLER.into();
    entry.admin_depth = ADMIN_QUEUE_DEPTH.into();
    entry.service = Text::spaced(&listener.socket.port().to_string());
    entry.address = Text::spaced(&ip.to_string());
    entry
}
