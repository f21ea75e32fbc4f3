//! The checks of how paths use the network: their traffic class, and whether they share a cable.

use farblock::{Address, PathInfo, PathState, Transport};
use farblock_core::frontend;
use farblock_fabric::NetworkOptions;

use super::hardware::{LinkLayer, Port};
use super::network::Exit;
use super::report::{Finding, Level};
use super::system::System;
use crate::attach::socket::Peer;
use crate::sysfs::text;

/// The class in which a connection travels. One over RDMA leaves by `port`.
pub fn class(network: NetworkOptions, port: Option<&Port>) -> Finding {
    let roce = port.filter(|it| it.layer == LinkLayer::Roce);
    let default = roce.and_then(|Port { device, number, .. }| {
        text(format!("/sys/kernel/config/rdma_cm/{device}/ports/{number}/default_roce_tos"))
            .parse()
            .ok()
    });
    let (tos, origin) = match (network.tos, default) {
        (Some(tos), _) => (tos, "from --tos"),
        (None, Some(tos)) => (tos, "from the port's default_roce_tos"),
        (None, None) => (0, "by default"),
    };
    let mut message = format!("ToS {tos}, which is DSCP {}, {origin}", tos >> 2);
    message.extend(port.and(network.ack_timeout).map(|it| format!(", and an ACK timeout of {it}")));
    match roce {
        _ if tos % 4 != 0 && network.tos.is_some() => Finding::new(Level::Note, "class", message)
            .advice(format!("Its last two bits are ECN's. For DSCP {tos}, give four times that.")),
        Some(_) if tos == 0 => Finding::new(Level::Note, "class", message)
            .advice("If the switches keep a lossless class for RoCE, give it with --tos."),
        _ => Finding::new(Level::Ok, "class", message),
    }
}

/// A warning if there are several paths, and all leave by one interface.
pub fn shared_source(paths: &[Address], system: &System) -> Option<Finding> {
    let leaves_by = |address: &Address| {
        let exit = exit(address, system)?;
        let route = exit.route.ok()?;
        match route.is_local {
            true => route.source.map(|ip| ip.to_string()),
            false => Some(exit.interface?.name.clone()),
        }
    };
    let names = paths.iter().map(leaves_by).collect::<Option<Vec<_>>>()?;
    let name = names.get(1).filter(|&name| names.iter().all(|other| other == name))?;
    let message =
        format!("all {} paths share the source {name}, so one cable cuts them all", paths.len());
    let advice = "Give each path an interface of its own, as INTERFACE@HOST in its address.";
    Some(Finding::new(Level::Warn, "source", message).advice(advice))
}

/// Whether a volume in Ceph is served now, and would be after a failover.
pub fn of_gateways(paths: &[PathInfo]) -> Finding {
    let listed = |state| {
        let meant = paths.iter().filter(|path| path.state == state);
        Vec::from_iter(meant.map(|path| path.address.to_string())).join(", ")
    };
    let [active, spare, down] =
        [PathState::Live, PathState::Inaccessible, PathState::Connecting].map(listed);
    let see = "See `farblockd status` on a gateway.";
    if !frontend::has_usable_path(paths) {
        Finding::fail("gateways", "none that this host reaches serves it now").advice(see)
    } else if !down.is_empty() {
        let advice =
            format!("A failover to it would stop this host's I/O. Check the network. {see}");
        Finding::new(Level::Warn, "gateways", format!("this host cannot reach {down}"))
            .advice(advice)
    } else if spare.is_empty() {
        let message = format!("this host knows only {active}, so nothing can take over");
        Finding::new(Level::Warn, "gateways", message).advice("Add a gateway to the pool.")
    } else {
        Finding::new(
            Level::Ok,
            "gateways",
            format!("served at {active}, and {spare} can take over"),
        )
    }
}

/// The class of each mount and device that is attached, and whether its paths share a source.
pub fn of_attachments(system: &System) -> Vec<Finding> {
    let mut findings = Vec::new();
    for report in Peer::all().into_iter().flatten().map(|peer| peer.report) {
        let all = Vec::from_iter(report.subsystems.iter().map(|subsystem| {
            Vec::<Address>::from_iter(
                subsystem.paths.iter().filter_map(|path| path.address.parse().ok()),
            )
        }));
        let rdma = all.iter().flatten().find(|it| it.transport() == Transport::Rdma);
        let port = rdma.and_then(|it| system.hardware.port_of(exit(it, system)?.interface?));
        let class = class(NetworkOptions { tos: report.tos, ack_timeout: None }, port);
        let shared = all.iter().find_map(|paths| shared_source(paths, system));
        findings.extend([class].into_iter().chain(shared).map(|it| it.about(&report.path)));
    }
    findings
}

fn exit<'a>(address: &Address, system: &'a System) -> Option<Exit<'a>> {
    Exit::towards(address.resolve().ok()?[0], address.source(), system).ok()
}
