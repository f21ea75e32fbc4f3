//! The Discovery log page, and a gateway's Paths log page, which has the same form.

use std::net::IpAddr;

use farblock_fabric::{Endpoint, Transport};
use farblock_nvme::discovery::{
    AddressFamily, Entry, EntryKind, Header, Requirements, TransportType,
};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ANY_CONTROLLER};
use farblock_nvme::vendor::MAX_PATHS;
use farblock_nvme::{Nqn, Text};
use zerocopy::IntoBytes;

use super::AdminContext;
use crate::export::GatewayPath;
use crate::ids::Host;
use crate::stats::Incident;
use crate::subsystem::Subsystem;

/// The part of a log that covers `length` bytes from `offset`, and where in the log it starts. A
/// host reads a long log in many parts, so only the entries in this one are encoded.
pub(super) fn encode(
    generation: u64,
    offers: &[Offer],
    offset: usize,
    length: usize,
) -> (usize, Vec<u8>) {
    let mut header = Header::default();
    (header.generation, header.entries) = (generation.into(), (offers.len() as u64).into());
    // The header is as long as an entry.
    let first = (offset / size_of::<Entry>()).min(offers.len());
    let offers = offers[first.saturating_sub(1)..].iter().take(length / size_of::<Entry>() + 2);
    let entries = Vec::from_iter(offers.map(discovery_entry));
    let header = if first == 0 { header.as_bytes() } else { &[] };
    (first * size_of::<Entry>(), [header, entries.as_bytes()].concat())
}

/// `None` unless the target is one of the subsystem's gateways.
pub(super) fn paths(cx: AdminContext<'_>) -> Option<Vec<u8>> {
    let subsystem = &cx.context.subsystem;
    let (generation, paths) = subsystem.export.gateways.as_ref()?.paths();
    let offers = Vec::from_iter(offers_at(cx, subsystem, &paths).take(MAX_PATHS));
    Some(encode(generation, &offers, 0, MAX_PATHS * size_of::<Entry>()).1)
}

pub(super) fn log_if_empty(cx: AdminContext<'_>, offers: &[Offer]) {
    if offers.iter().any(|it| it.kind == EntryKind::STORAGE) {
        return;
    }
    let Host { nqn: host, name, peer, .. } = &*cx.context.controller.host;
    let reason = "it is allowed to use no subsystem at a listener that it can reach. To let it in, \
                  use `farblockd host add`";
    if !offers.is_empty() {
        // In a fleet that is usual, since the host's storage is on some other node.
        tracing::info!(%host, %peer, "discovery offers only referrals to {name} at {peer}");
        return;
    }
    cx.shared.incidents.count(Incident::EmptyDiscovery);
    tracing::warn!(%host, %peer, reason, "discovery offers nothing to {name} at {peer}: {reason}");
}

/// What an entry of the Discovery log says.
pub(super) struct Offer {
    kind: EntryKind,
    subsystem: Nqn,
    port_id: u16,
    listener: Endpoint,
    tls: bool,
}

/// The Discovery log's entries, which depend on the host that reads it and on the address it used.
pub(super) fn offers(cx: AdminContext<'_>) -> Vec<Offer> {
    let (host, local) = (&cx.context.controller.host, cx.local.socket.ip());
    let ports = cx.config.ports.iter().map(|(port, _)| port);
    let mut entries = Vec::new();
    for subsystem in cx.config.subsystems.values() {
        if subsystem.nqn.is_discovery() || !subsystem.export.access.allows(&host.nqn) {
            continue;
        }
        let own = ports.clone().filter(|port| port.offers(&subsystem.export));
        let own = own.map(|it| GatewayPath { endpoint: it.endpoint, port_id: it.id, tls: it.tls });
        let paths =
            subsystem.export.gateways.as_ref().map_or_else(|| own.collect(), |it| it.paths().1);
        entries.extend(offers_at(cx, subsystem, &paths));
    }
    let listeners = Vec::from_iter(ports.filter_map(|port| reachable(port.endpoint, local)));
    let others = cx.config.referrals.iter().filter_map(|&it| reachable(it, local));
    let others = others.filter(|other| !listeners.contains(other));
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

/// Those of `paths` that the host can reach and use. A listener with TLS is always listed, which
/// tells a host without a key what it lacks.
fn offers_at(
    cx: AdminContext<'_>,
    subsystem: &Subsystem,
    paths: &[GatewayPath],
) -> impl Iterator<Item = Offer> {
    let may_be_plain = cx.config.demand(subsystem, &cx.context.controller.host.nqn, false).is_ok();
    let usable = paths.iter().filter(move |it| it.tls || may_be_plain);
    usable.filter_map(move |&GatewayPath { endpoint, port_id, tls }| {
        let listener = reachable(endpoint, cx.local.socket.ip())?;
        let (kind, subsystem) = (EntryKind::STORAGE, subsystem.nqn.clone());
        Some(Offer { kind, subsystem, port_id, listener, tls })
    })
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
