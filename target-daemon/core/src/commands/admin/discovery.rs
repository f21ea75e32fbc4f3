//! The Discovery log page, which depends on the host that reads it and on the address that it used.

use std::net::IpAddr;

use farblock_fabric::{Endpoint, Transport};
use farblock_nvme::discovery::{
    AddressFamily, Entry, EntryKind, Header, Requirements, TransportType,
};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ANY_CONTROLLER};
use farblock_nvme::{Nqn, Text};
use zerocopy::IntoBytes;

use crate::commands::admin_state::AdminContext;

pub(super) fn log(cx: AdminContext<'_>) -> Vec<u8> {
    let (host, local) = (&cx.context.controller.host, cx.local.socket.ip());
    let listeners = Vec::from_iter(
        cx.config
            .ports
            .iter()
            .filter_map(|(port, _)| Some((port.id, reachable(port.endpoint, local)?))),
    );
    let mut entries = Vec::new();
    for subsystem in cx.config.subsystems.values() {
        if !subsystem.nqn.is_discovery() && subsystem.access.allows(&host.nqn) {
            entries
                .extend(listeners.iter().map(|&it| entry(EntryKind::STORAGE, &subsystem.nqn, it)));
        }
    }
    let others = cx.config.referrals.iter().filter_map(|&it| reachable(it, local));
    let others = others.filter(|other| listeners.iter().all(|(_, own)| own != other));
    entries.extend(others.map(|it| entry(EntryKind::REFERRAL, &Nqn::discovery(), (0, it))));
    let mut header = Header::default();
    header.generation = cx.config.generation.into();
    header.entries = (entries.len() as u64).into();
    [header.as_bytes(), entries.as_bytes()].concat()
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

fn entry(kind: EntryKind, subsystem: &Nqn, (port_id, listener): (u16, Endpoint)) -> Entry {
    let ip = listener.socket.ip();
    let mut entry = Entry::default();
    (entry.transport, entry.details) = match listener.transport {
        Transport::Rdma => (TransportType::RDMA, Entry::RDMA_DETAILS),
        Transport::Tcp => (TransportType::TCP, [0; 3]),
    };
    entry.family = if ip.is_ipv4() { AddressFamily::IPV4 } else { AddressFamily::IPV6 };
    (entry.kind, entry.subsystem, entry.port_id) = (kind, subsystem.to_wire(), port_id.into());
    // TREQ's secure channel stays "not specified". Given "not required", nvme-cli takes TLS to be
    // on offer and asks for it.
    entry.requirements = Requirements::new().with_optional_flow_control(true);
    entry.controller_id = ANY_CONTROLLER.into();
    entry.admin_depth = ADMIN_QUEUE_DEPTH.into();
    entry.service = Text::spaced(&listener.socket.port().to_string());
    entry.address = Text::spaced(&ip.to_string());
    entry
}
