//! The checks of this machine: io_uring, RDMA, NUMA, FUSE and ublk.

use std::io::ErrorKind;

use farblock::Transport;
use farblock_fabric::cores::listed;

use super::hardware::Interface;
use super::rdma;
use super::remedy::{Problem, Remedy};
use super::report::{Finding, Level};
use super::system::{DeviceFile, FUSE, System, UBLK};

const OLDEST_KERNEL: (u32, u32) = (6, 1);

/// Runs the checks. `transport` is that of the address that the user gave, if any.
pub fn check(system: &System, transport: Option<Transport>) -> Vec<Finding> {
    let mut findings = vec![io_uring(system)];
    if transport != Some(Transport::Tcp) {
        findings.extend(rdma::check(system, transport.is_some()));
    }
    findings.extend(numa(system));
    findings.extend([fuse(system), ublk(system)]);
    findings
}

fn io_uring(system: &System) -> Finding {
    let release = &system.release;
    let Some(error) = &system.ring_error else {
        return Finding::new(Level::Ok, "io_uring", format!("works on Linux {release}"));
    };
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse);
    let is_old = numbers.next().zip(numbers.next()).is_some_and(|it| it < OLDEST_KERNEL);
    let is_disabled = system.ring_disabled > u8::from(system.is_admin);
    let (message, remedy) = match error.kind() {
        _ if is_old => {
            (format!("Linux {release} is too old"), Remedy::advice("Boot Linux 6.1 or later."))
        }
        ErrorKind::PermissionDenied if is_disabled => (
            format!("kernel.io_uring_disabled is {}", system.ring_disabled),
            system.as_root(&["sysctl kernel.io_uring_disabled=0"]),
        ),
        // Some filters answer as if the kernel lacked the call.
        ErrorKind::PermissionDenied | ErrorKind::Unsupported if system.has_seccomp_filter => (
            "it is refused, and this process is under a seccomp filter".into(),
            Remedy::advice(
                "Allow io_uring_setup, io_uring_enter and io_uring_register in the container's \
                 profile, or give the service SystemCallFilter=@aio.",
            ),
        ),
        ErrorKind::PermissionDenied => (
            "a security module refuses it".into(),
            Remedy::advice("Allow io_uring in the SELinux or AppArmor policy. See the audit log."),
        ),
        ErrorKind::Unsupported => (
            format!("Linux {release} was built without it"),
            Remedy::advice("Boot a kernel that has CONFIG_IO_URING."),
        ),
        ErrorKind::OutOfMemory if system.memlock_bytes.is_some() => {
            ("the memlock limit leaves no room for a ring".into(), system.raise_memlock())
        }
        _ => (error.to_string(), Remedy::default()),
    };
    Finding::fail("io_uring", message).remedy(remedy)
}

fn fuse(system: &System) -> Finding {
    let lacks_helper = !system.is_admin && !system.has_fusermount;
    let helper = || ("fusermount3 is missing".into(), system.install("fuse3", "fuse3"));
    let problem = system.device_file_problem(&system.fuse, FUSE, "fuse");
    front_end("fuse", "mount", problem.or(lacks_helper.then(helper)))
}

fn ublk(system: &System) -> Finding {
    if let (DeviceFile::Denied, _) | (DeviceFile::Opens, false) = (&system.ublk, system.is_admin) {
        return Finding::new(Level::Note, "ublk", "`farblock connect` needs root (CAP_SYS_ADMIN)");
    }
    front_end("ublk", "connect", system.device_file_problem(&system.ublk, UBLK, "ublk_drv"))
}

fn front_end(check: &'static str, command: &str, problem: Option<Problem>) -> Finding {
    let Some((cause, remedy)) = problem else {
        return Finding::new(Level::Ok, check, format!("ready for `farblock {command}`"));
    };
    Finding::new(Level::Warn, check, format!("`farblock {command}` will fail: {cause}"))
        .remedy(remedy)
}

fn numa(system: &System) -> Vec<Finding> {
    let hardware = &system.hardware;
    if hardware.nodes.len() < 2 {
        return vec![Finding::new(Level::Ok, "numa", "one node, so placement does not matter")];
    }
    // Where RDMA is in use, the other NICs are unlikely to carry storage.
    let in_use = hardware.interfaces.iter().filter(|it| it.is_up && !it.addresses.is_empty());
    let (rdma, plain): (Vec<&Interface>, _) = in_use.partition(|it| hardware.port_of(it).is_some());
    let nics = if rdma.is_empty() { plain } else { rdma };

    let any_nic = nics.iter().any(|nic| nic.node.is_some());
    let mut findings = Vec::new();
    for (&node, cores) in &hardware.nodes {
        let near = nics.iter().filter(|it| it.node == Some(node)).map(|it| it.name.as_str());
        let has_nic = near.clone().next().is_some();
        let drives = hardware.drives.iter().filter(|(_, drive_node)| *drive_node == Some(node));
        let names = Vec::from_iter(near.chain(drives.map(|(name, _)| name.as_str()))).join(", ");
        let finding = |level, rest| {
            Finding::new(level, "numa", format!("{names}{rest}")).about(format!("node {node}"))
        };
        findings.push(if names.is_empty() {
            continue;
        } else if !has_nic && any_nic {
            let advice =
                "Exports from there cross nodes. For full speed, use slots on the NIC's node.";
            finding(Level::Note, ", with no NIC in use on that node".into()).advice(advice)
        } else if has_nic && listed(cores).is_some_and(|it| it.is_disjoint(&system.cores)) {
            finding(Level::Warn, format!(", but this process may not run on its cores, {cores}"))
                .remedy(Remedy::command(format!("taskset -pc {cores} $$")))
        } else {
            finding(Level::Ok, format!(", near cores {cores}"))
        });
    }
    if findings.is_empty() {
        let message = format!("{} nodes, and no NIC or drive is placed", hardware.nodes.len());
        findings.push(Finding::new(Level::Note, "numa", message));
    }
    findings
}
