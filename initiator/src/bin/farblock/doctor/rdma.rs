//! The checks of this machine's RDMA: libraries, devices, ports, addresses and locked memory.

use std::collections::BTreeSet;
use std::net::IpAddr;

use farblock_fabric::Size;

use super::hardware::{Interface, LinkLayer, Port};
use super::remedy::{Problem, Remedy, quoted};
use super::report::{Finding, Level};
use super::system::{CONNECTION_MANAGER, System};

/// The bytes of an Ethernet MTU that the kernel sets aside for RoCE's headers.
const ROCE_HEADER_BYTES: u32 = 96;
const ROCE_PAYLOADS: [u32; 5] = [4096, 2048, 1024, 512, 256];

/// The memory that a worker of `farblockd` pins: at least, and with the default `buffer_memory`.
const MIN_LOCKED_BYTES: u64 = 4 << 20;
const DEFAULT_LOCKED_BYTES: u64 = 257 << 20;

/// Runs the checks. RDMA `is_needed` if the user gave an RDMA address.
pub fn check(system: &System, is_needed: bool) -> Vec<Finding> {
    let ports = &system.hardware.ports;
    if ports.is_empty() {
        let finding = Finding::new(Level::Note, "rdma", "no device, so only tcp:// addresses work");
        return vec![finding.remedy(load_driver(system).unwrap_or_default())];
    }
    let mut findings = Vec::new();
    if let Some((cause, remedy)) = library_problem(system) {
        let level = if is_needed { Level::Fail } else { Level::Warn };
        findings.push(Finding::new(level, "verbs", cause).remedy(remedy));
    } else {
        let devices = BTreeSet::from_iter(ports.iter().map(|port| port.device.as_str()));
        for &device in &devices {
            findings.extend(device_problem(system, device).map(|(cause, remedy)| {
                Finding::new(Level::Warn, "verbs", cause).about(device).remedy(remedy)
            }));
        }
        if findings.is_empty() {
            let message = format!("rdma-core opens {}", Vec::from_iter(devices).join(", "));
            findings.push(Finding::new(Level::Ok, "verbs", message));
        }
    }
    // Many cards have a second port that nobody has cabled.
    let has_good_port = ports.iter().any(|port| port_problem(system, port).is_none());
    for port in ports {
        let Some((cause, remedy)) = port_problem(system, port) else {
            findings.extend(working_port(system, port));
            continue;
        };
        let is_spare = has_good_port && addresses(system, port).is_empty();
        let level = if is_spare { Level::Note } else { Level::Warn };
        let message = format!("{}, but {cause}", layer(port));
        findings.push(Finding::new(level, "port", message).about(port.name()).remedy(remedy));
    }
    findings.push(memlock(system));
    findings
}

pub fn is_ready(system: &System) -> bool {
    let works = |port: &Port| problem(system, port).is_none();
    system.hardware.ports.iter().any(works) && !is_short_of_memlock(system)
}

fn is_short_of_memlock(system: &System) -> bool {
    system.memlock_bytes.is_some_and(|bytes| bytes < MIN_LOCKED_BYTES)
}

/// The first problem that keeps a port from being used.
pub fn problem(system: &System, port: &Port) -> Option<Problem> {
    library_problem(system)
        .or_else(|| device_problem(system, &port.device))
        .or_else(|| port_problem(system, port))
}

/// How to load the RDMA driver of an installed card, if there is such a card.
pub fn load_driver(system: &System) -> Option<Remedy> {
    let mut remedy = system.load(system.hardware.unloaded.first()?);
    remedy.advice.get_or_insert("A card here may do RDMA with its driver:".into());
    Some(remedy)
}

fn library_problem(system: &System) -> Option<Problem> {
    if system.verbs.is_none() {
        let remedy = system.install("librdmacm1 ibverbs-providers", "librdmacm libibverbs");
        return Some(("librdmacm and libibverbs cannot be loaded".into(), remedy));
    }
    system.device_file_problem(&system.connection_manager, CONNECTION_MANAGER, "rdma_ucm")
}

fn device_problem(system: &System, device: &str) -> Option<Problem> {
    let opened = system.verbs.as_ref()?.get(device);
    if let Some(Ok(())) = opened {
        return None;
    }
    let Some((path, file)) = system.verbs_files.get(device) else {
        return Some(("the kernel offers it to no program".into(), system.load("ib_uverbs")));
    };
    let problem = if let Some(Err(error)) = opened {
        let advice = "See `dmesg`. The provider may not match the kernel's driver.";
        (format!("rdma-core cannot open it: {error}"), Remedy::advice(advice))
    } else {
        (
            "rdma-core has no provider for it".into(),
            system.install("ibverbs-providers", "libibverbs"),
        )
    };
    system.device_file_problem(file, path, "ib_uverbs").or(Some(problem))
}

fn port_problem(system: &System, port: &Port) -> Option<Problem> {
    let interfaces = Vec::from_iter(system.hardware.interfaces_of(port));
    let is_infiniband = port.layer == LinkLayer::InfiniBand;
    if port.layer == LinkLayer::Other {
        return Some(("NVMe needs InfiniBand, RoCE or iWARP".into(), Remedy::default()));
    }
    if is_infiniband && !port.is_active() {
        return Some(inactive_infiniband(system, port));
    }
    // Report on an interface that has an address, and of those one that is up.
    let Some(interface) = interfaces.iter().min_by_key(|it| (it.addresses.is_empty(), !it.is_up))
    else {
        return Some(if is_infiniband {
            ("it has no IPoIB interface, which addresses need".into(), system.load("ib_ipoib"))
        } else {
            let advice = "Run this in the network namespace that has its interface.";
            ("it has no interface here".into(), Remedy::advice(advice))
        });
    };
    let name = &interface.name;
    // A VLAN can be up only once the interface beneath it is, which sorts first.
    if !interface.is_up {
        let lowest = interfaces.iter().find(|it| !it.is_up && name.starts_with(&it.name));
        let name = &lowest.unwrap_or(interface).name;
        return Some((format!("{name} is down"), system.bring_up(name)));
    }
    if !port.is_active() {
        return Some((format!("{name} has no link"), check_cable()));
    }
    if interface.addresses.is_empty() {
        let command = format!("ip address add ADDRESS/PREFIX dev {}", quoted(name));
        return Some((format!("{name} has no IP address"), system.as_root(&[&command])));
    }
    if port.layer == LinkLayer::Roce {
        if !addresses(system, port).iter().any(|(_, ip)| port.gids.contains_key(ip)) {
            let advice = "Enable RoCE on the card. `devlink dev param show` has enable_roce.";
            return Some((format!("no address of {name} has a GID"), Remedy::advice(advice)));
        }
        if roce_payload(interface.mtu).is_none() {
            let cause = format!("{name}'s MTU of {} is too small", interface.mtu);
            return Some((cause, system.set_mtu(name, 1500)));
        }
    }
    None
}

pub fn check_cable() -> Remedy {
    Remedy::advice("Check the cable, and the port at its other end.")
}

fn inactive_infiniband(system: &System, port: &Port) -> Problem {
    let (device, number) = (quoted(&port.device), port.number);
    match &*port.physical_state {
        "LinkUp" => (
            format!("it is in state {}: no subnet manager has set it up", port.state),
            system.as_root(&["systemctl start opensm"]).with_advice(
                "Enable the switch's subnet manager, or run one (package opensm) on some node:",
            ),
        ),
        "Disabled" => (
            "it is disabled".into(),
            system.as_root(&[&format!("ibportstate -C {device} -P {number} -D 0 {number} enable")]),
        ),
        state => (format!("it has no link ({state})"), check_cable()),
    }
}

fn working_port(system: &System, port: &Port) -> Vec<Finding> {
    let finding = |level, check, message| Finding::new(level, check, message).about(port.name());
    let addresses = addresses(system, port);
    let own = Vec::from_iter(addresses.iter().map(|(it, ip)| format!("{ip} on {}", it.name)));
    let summary = format!("{}, active, {}, {}", layer(port), port.rate, own.join(", "));
    let mut findings = vec![finding(Level::Ok, "port", summary)];
    if port.layer != LinkLayer::Roce {
        return findings;
    }
    for (_, ip) in addresses {
        let (message, advice) = match port.gids.get(&ip) {
            Some(true) => continue,
            Some(false) => (
                format!("{ip} has only a RoCE v1 GID"),
                "That is not routed, and peers must use v1 too. Enable v2 if the card has it.",
            ),
            None => (
                format!("{ip} has no GID, so RDMA cannot use it"),
                "Use another address, or remove some: the card's table may be full.",
            ),
        };
        findings.push(finding(Level::Warn, "gid", message).advice(advice));
    }
    for it in system.hardware.interfaces_of(port).filter(|it| it.is_up && !it.addresses.is_empty())
    {
        let (name, mtu, payload) = (&it.name, it.mtu, roce_payload(it.mtu).unwrap_or(0));
        let message = format!("{name}'s MTU of {mtu} allows packets of {payload} bytes");
        findings.push(if payload == ROCE_PAYLOADS[0] {
            finding(Level::Ok, "mtu", message)
        } else {
            let advice = "4096 is faster. Once the switches and all peers take jumbo frames:";
            finding(Level::Note, "mtu", message)
                .remedy(system.set_mtu(name, 9000).with_advice(advice))
        });
    }
    findings
}

fn memlock(system: &System) -> Finding {
    let Some(bytes) = system.memlock_bytes else {
        return Finding::new(Level::Ok, "memlock", "no limit");
    };
    let effect = if is_short_of_memlock(system) {
        "is too low to serve RDMA, and may be too low to use it"
    } else if bytes < DEFAULT_LOCKED_BYTES * system.cores.len() as u64 {
        "keeps RDMA to few queues and small buffers"
    } else {
        return Finding::new(Level::Ok, "memlock", Size(bytes));
    };
    Finding::new(Level::Warn, "memlock", format!("the limit of {} {effect}", Size(bytes)))
        .remedy(system.raise_memlock())
}

fn addresses<'a>(system: &'a System, port: &'a Port) -> Vec<(&'a Interface, IpAddr)> {
    let interfaces = system.hardware.interfaces_of(port);
    interfaces.flat_map(|it| it.addresses.iter().map(move |&(ip, _)| (it, ip))).collect()
}

fn roce_payload(mtu: u32) -> Option<u32> {
    ROCE_PAYLOADS.into_iter().find(|payload| payload + ROCE_HEADER_BYTES <= mtu)
}

fn layer(port: &Port) -> &'static str {
    match port.layer {
        LinkLayer::InfiniBand => "InfiniBand",
        LinkLayer::Roce if port.gids.values().any(|&is_v2| is_v2) => "RoCE v2",
        LinkLayer::Roce => "RoCE",
        LinkLayer::Iwarp => "iWARP",
        LinkLayer::Other => "an unknown link layer",
    }
}
