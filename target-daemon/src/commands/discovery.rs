//! The discovery log, as one host at one address is to see it.

use std::net::IpAddr;

use farblock_fabric::{Endpoint, Transport};
use farblock_nvme::Text;
use farblock_nvme::discovery::{
    AddressFamily, Entry, EntryKind, Header, Requirements, TransportType,
};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ANY_CONTROLLER};
use zerocopy::IntoBytes;

use super::admin::Scene;

pub(super) fn log(scene: Scene<'_>) -> Vec<u8> {
    let host = &scene.binding.controller.host;
    let mut entries = Vec::new();
    for subsystem in scene.contents.subsystems.values() {
        if subsystem.nqn.is_discovery() || !subsystem.access.allows(&host.nqn) {
            continue;
        }
        for (port_id, listener) in scene.contents.ports.iter().map(|it| (it.id, it.endpoint)) {
            if let Some(ip) = reachable_at(listener.socket.ip(), scene.local.socket.ip()) {
                let mut entry = entry(listener, ip);
                (entry.port_id, entry.subsystem) = (port_id.into(), subsystem.nqn.to_wire());
                entries.push(entry);
            }
        }
    }
    let mut header = Header::default();
    header.generation = scene.contents.generation.into();
    header.entries = (entries.len() as u64).into();
    [header.as_bytes(), entries.as_bytes()].concat()
}

/// The address by which a host that has reached `local` can reach a listener.
fn reachable_at(listener: IpAddr, local: IpAddr) -> Option<IpAddr> {
    if listener.is_unspecified() {
        (listener.is_ipv4() == local.is_ipv4()).then_some(local)
    } else {
        // To a host elsewhere, a loopback address would mean its own machine.
        (!listener.is_loopback() || local.is_loopback()).then_some(listener)
    }
}

fn entry(listener: Endpoint, ip: IpAddr) -> Entry {
    let mut entry = Entry::default();
    (entry.transport, entry.details) = match listener.transport {
        Transport::Rdma => (TransportType::RDMA, Entry::RDMA_DETAILS),
        Transport::Tcp => (TransportType::TCP, [0; 3]),
    };
    entry.family = if ip.is_ipv4() { AddressFamily::IPV4 } else { AddressFamily::IPV6 };
    entry.kind = EntryKind::STORAGE;
    entry.requirements =
        Requirements::new().with_secure_channel(2).with_optional_flow_control(true);
    entry.controller_id = ANY_CONTROLLER.into();
    entry.admin_depth = ADMIN_QUEUE_DEPTH.into();
    entry.service = Text::spaced(&listener.socket.port().to_string());
    entry.address = Text::spaced(&ip.to_string());
    entry
}
